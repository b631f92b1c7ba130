"""The time, memory and disk that a study will take, before it is run.

Each kind of run is timed on a few examples of a subtask of middling cost. The other subtasks count as so many of that
one's examples, going by their tokens. How much is knocked out depends on the verdicts, so that time is a range.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil, comb
from statistics import fmean
from time import perf_counter
from typing import NamedTuple

import numpy as np

from edgewise.circuits.compact import n_sampled, scores_bytes
from edgewise.circuits.graph import is_large
from edgewise.engine.pairs import Pair
from edgewise.engine.responses import LONG_RESPONSE
from edgewise.methods.interventions import Edges, Intervention, intervene, knocked_out, run_alone
from edgewise.methods.scoring import BUCKETS
from edgewise.models.quantised import stored_bytes
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.descriptions import FEWEST_EXAMPLES, patched_pairs
from edgewise.pipeline.examples import SubtaskExamples
from edgewise.pipeline.knockouts import SIZING_EXAMPLES, SMALL_CIRCUITS
from edgewise.pipeline.neurons import check_neurons
from edgewise.pipeline.pairs import make_pairs, response_limit
from edgewise.pipeline.pieces import cut_subtask, has_large_batches, score_piece, time_exact_patching
from edgewise.pipeline.plan import Plan
from edgewise.progress import ignore_progress
from edgewise.stats.similarity import ranks
from edgewise.stats.verdicts import MOST_FOR_ALL_PAIRS, OWN_EDGES
from edgewise.workers.pool import ModelWorkers
from edgewise.workers.scorer import ModelInfo, Scorer

_TRIAL_SIZES = (1, 4, 16, 64, 256)  # examples in each trial of speed; the first only warms up
_ENOUGH_SECONDS = 5
_PARTNERS_IN_A_TREE = 4  # two by its joins, and two more where a group is tested again
_RANKINGS = 60  # of each subtask's scores, with what else the statistics do to them
_PASSES = 4  # over every edge, for each subtask and each pair, as a share of the time of ranking them
_PAGE_SECONDS, _PAGE_BYTES = 2, 2**20
_BYTES_AT_WORK = 40  # for each edge of a large graph, while a batch is scored or the statistics are taken


class Time(NamedTuple):
    """On one device."""

    stages: dict[str, float]
    """The seconds of each. Those of the knockouts hold if the first search tells every pair apart."""
    if_alike: float
    """How many more seconds they take if no pair is told apart."""


class _Speeds(NamedTuple):
    """The seconds that one example takes."""

    scoring: float
    knocked_out: float
    alone: float


@dataclass(frozen=True, eq=False)
class Study:
    plan: Plan
    workers: ModelWorkers
    subtasks: Sequence[SubtaskExamples]
    floor: SubtaskExamples | None

    @property
    def n_edges(self) -> int:
        return len(self.plan.scoring.edges) or self.workers.model.graph.n_edges

    def time(self, loading: float) -> Time:
        plan, options, model, n_subtasks = self.plan, self.plan.scoring, self.workers.model, len(self.subtasks)
        costs = {drawn: _cost(drawn, options, model) for drawn in self.subtasks}
        typical = sorted(costs, key=lambda drawn: costs[drawn] / len(drawn.to_score))[n_subtasks // 2]
        of_example, has_tests = costs[typical] / len(typical.usable()), plan.knockouts and n_subtasks > 1
        intervenes = bool(has_tests or plan.transfer or plan.verify or options.refine)
        speeds = self.workers.call(_speeds, _first(typical, _TRIAL_SIZES[-1]), model, intervenes)

        examples, passes = sum(costs.values()) / of_example, options.passes(model.graph)
        of_floor = self.floor.known_pairs() if self.floor else []
        partners = n_subtasks - 1 if n_subtasks <= MOST_FOR_ALL_PAIRS else _PARTNERS_IN_A_TREE
        search = has_tests * examples / 2 * (2 * partners + 3) * speeds.knocked_out
        sizing = min(examples / 2, SIZING_EXAMPLES * n_subtasks) * len(SMALL_CIRCUITS)
        alone = has_tests * (sizing + examples / 2 * (partners + 1)) * speeds.alone
        exact_edge = examples * speeds.knocked_out / 2  # its run starts at its destination
        is_described = examples >= FEWEST_EXAMPLES and not options.edges
        described = is_described * patched_pairs(n_subtasks if plan.analysis else 1, round(examples))
        stages = {
            "loading": loading,
            "the scores": examples * speeds.scoring,
            "the floor": sum(p.start + passes * (len(p.clean) - p.start) for p in of_floor)
            / of_example
            * speeds.scoring,
            "the knockouts": search,
            "--refine": options.refine * (n_subtasks if plan.analysis else 1) * exact_edge,
            "--positions": plan.positions * examples * speeds.scoring,
            "--verify": 2 * plan.verify * exact_edge,
            "--transfer": plan.transfer * examples * (n_subtasks + 2) * speeds.alone,
            "the report": described * speeds.knocked_out + self._report_seconds(),
        }
        return Time({stage: seconds for stage, seconds in stages.items() if seconds}, search + alone)

    def _report_seconds(self) -> float:
        n_subtasks, n_ranked = len(self.subtasks), n_sampled(self.n_edges)
        per_edge = _seconds(partial(ranks, np.random.default_rng(0).random(n_ranked))) / n_ranked
        ranked = _RANKINGS * (n_subtasks if self.plan.analysis else 1) * n_ranked
        passed = _PASSES / _RANKINGS * (n_subtasks + min(comb(n_subtasks, 2), 66)) * self.n_edges
        return _PAGE_SECONDS + per_edge * (ranked + passed)

    def memory(self) -> dict[str, int]:
        options = self.plan.scoring
        response_tokens = response_limit(options, self.plan.task.prompting) or LONG_RESPONSE * options.chat
        lengths = [_lengths(drawn, response_tokens) for drawn in self.subtasks]
        memory = self.workers.call(_model_memory, lengths)
        memory["the scores"] = self._scores_bytes
        if is_large(self.n_edges):
            positions = max(run for own in lengths for run, _ in own) if self.plan.positions else 1
            memory["work on every edge"] = (_BYTES_AT_WORK + 4 * len(self.subtasks)) * positions * self.n_edges
        return memory

    def disk(self) -> int:
        """Beside the blocks' scores, each example has its nodes' scores, its sketch, its tokens and its text."""
        options, graph = self.plan.scoring, self.workers.model.graph
        of_sketch = 2 * min(BUCKETS, n_sampled(self.n_edges)) * options.has_floor
        of_example = 4 * (len(options.edges) or len(graph.sources)) + of_sketch
        total = self._scores_bytes + _PAGE_BYTES
        for drawn in filter(None, [*self.subtasks, self.floor]):
            pairs = drawn.known_pairs()
            tokens = fmean(len(pair.clean) for pair in pairs) if pairs else LONG_RESPONSE
            total += len(drawn.usable()) * ceil(of_example + 400 + 18 * tokens * options.samples)
            if self.plan.positions and drawn is not self.floor:
                n_pieces = len(list(cut_subtask(drawn, options, self.workers.model)))
                total += n_pieces * 4 * self.n_edges * max(run for run, _ in _lengths(drawn, LONG_RESPONSE))
        return total

    @cached_property
    def _scores_bytes(self) -> int:
        has_profiles = self.plan.scoring.has_floor
        n_neurons = self.workers.call(check_neurons) if self.plan.scoring.neurons else 0
        return 4 * n_neurons * sum(drawn.n_filled_blocks() for drawn in self.subtasks) + sum(
            scores_bytes(self.n_edges, drawn.n_filled_blocks(), has_profiles, drawn.keeps_every_edge)
            for drawn in filter(None, [*self.subtasks, self.floor])
        )


def _cost(drawn: SubtaskExamples, options: ScoringOptions, model: ModelInfo) -> float:
    return sum(cost for _, cost in cut_subtask(drawn, options, model))


def _first(drawn: SubtaskExamples, n_pairs: int) -> SubtaskExamples:
    """As many of the first examples as give this many pairs."""
    stop = drawn.usable()[:n_pairs][-1] + 1
    return drawn.subset(drawn.to_score[:stop], drawn.to_grade[:stop])


def _speeds(scorer: Scorer, drawn: SubtaskExamples, model: ModelInfo, intervenes: bool) -> _Speeds:
    """Trials grow, since a batch that does not fill the device overstates the time.

    On a CPU, one example of a large graph is a whole batch, beside which warming up is nothing.
    """
    scorer, n_edges = scorer.with_options(examples="all"), model.graph.n_edges
    is_filled_by_one = is_large(n_edges) and not has_large_batches(model)
    for n in _TRIAL_SIZES[: 1 if is_filled_by_one else 2 if scorer.options.is_exact else None]:
        trial = _first(drawn, n)
        if scorer.options.is_exact:
            seconds = time_exact_patching(scorer, trial) * len(trial.to_score)
        else:
            seconds = _seconds(partial(score_piece, trial, None, scorer, ignore_progress))
        if n > 1 and (seconds > _ENOUGH_SECONDS or n >= len(drawn.usable())):
            break
    share = _cost(drawn, scorer.options, model) / _cost(trial, scorer.options, model)
    scoring, held_out = seconds * share / len(drawn.usable()), min(max(n, 2), ceil(len(drawn.usable()) / 2))
    if not (intervenes and (pairs := make_pairs(scorer, _first(drawn, held_out))[0])):
        return _Speeds(scoring, scoring / scorer.options.passes(model.graph), 0)
    rng = np.random.default_rng(0)
    own = [rng.integers(n_edges, size=OWN_EDGES) for _ in range(3)]
    circuit = np.resize(rng.random(2**16 - 1) < max(SMALL_CIRCUITS), n_edges)
    knockouts, alone = _run_seconds(scorer, pairs, knocked_out, own), _run_seconds(scorer, pairs, run_alone, [circuit])
    of_run = knockouts / (len(own) + 2)  # with the clean run and the corrupted one
    return _Speeds(scoring, of_run / held_out, max(alone - 2 * of_run, of_run) / held_out)


def _run_seconds(scorer: Scorer, pairs: Sequence[Pair], intervention: Intervention, sets: Sequence[Edges]) -> float:
    return _seconds(lambda: scorer.measure(pairs, lambda experiment, _: intervene(experiment, intervention, sets)))


def _seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def _lengths(drawn: SubtaskExamples, response_tokens: int) -> list[tuple[int, int]]:
    """How many tokens of each pair are run, and how many are scored. A response is taken to be as long as it may be."""
    known = [(len(pair.clean) - pair.start, len(pair.answer)) for pair in drawn.known_pairs()]
    return known or [(response_tokens, response_tokens)] * len(drawn.to_score)


def _model_memory(scorer: Scorer, subtasks: Sequence[Sequence[tuple[int, int]]]) -> dict[str, int]:
    """A batch fills its budget if its subtask can, and holds one pair whatever the budget."""
    model, options, tokens = scorer.model.network, scorer.options, 0.0
    always_fills = options.is_exact or options.ablation != "corrupted"  # with edges, or with whole prompts
    for lengths in subtasks:
        per_token = model.cost_of(1)
        costs = [run * per_token + scored * model.scored_cost for run, scored in lengths]
        filled = scorer.batch_tokens if always_fills else min(sum(costs) * options.samples, scorer.batch_tokens)
        tokens = max(tokens, filled, *costs)
    weights = sum(stored_bytes(weight) for weight in scorer.model.source.parameters())
    return {"the weights": weights, "a batch": int(tokens * model.bytes_per_token)}
