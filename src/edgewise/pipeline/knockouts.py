"""Testing whether subtasks share a circuit. The figures and the rules are in stats/verdicts.py.

1. Every other block of a subtask's examples chooses edges, and the rest are held out (held_out.py).
2. For each pair, knock out each one's own edges on the held-out examples of both. If that does not tell them
   apart, try the edges of a second search too.
3. Where D is surely below the margin, find how many edges each needs to do its own job, on examples that chose.
4. Run both circuits alone, at the larger of those sizes, on the held-out examples of both.
5. With many subtasks, only a tree of pairs was tested, and a chain of alike pairs can drift from one circuit to
   another. So test each subtask against the least like it in its group, and do so again in the groups that result.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import ceil
from statistics import fmean
from typing import NamedTuple

import numpy as np

from edgewise.circuits.compact import stored_blocks
from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask
from edgewise.circuits.soft import Blocks
from edgewise.engine.batches import chunks
from edgewise.engine.pairs import Pair
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import Edges, Intervention, intervene, knocked_out, run_alone
from edgewise.methods.scoring import score_blocks
from edgewise.pipeline.held_out import Halves, count_once, count_together, halve
from edgewise.pipeline.pieces import tokens_per_piece
from edgewise.pipeline.plan import Plan
from edgewise.progress import ProgressCallback
from edgewise.records import digest
from edgewise.stats.estimates import Floats
from edgewise.stats.results import PairTest
from edgewise.stats.verdicts import (
    FIRST_RATIO,
    HIGH_RATIO,
    LOW_RATIO,
    HeldOut,
    KnockedOut,
    Outcome,
    circuit_groups,
    dissociate,
    is_saturated,
    judge_pairs,
    least_alike,
    may_be_alike,
    own_edges,
    pairs_to_test,
    stronger,
)
from edgewise.store.folder import Piece
from edgewise.store.scores import RunScores
from edgewise.store.store import Work
from edgewise.workers.pool import StoredJobs
from edgewise.workers.scorer import Scorer

_MOST_ROUNDS = 4
_LITTLE_DAMAGE, _LEAST_OWN_SHARE = 0.5, 0.15
SMALL_CIRCUITS = {0.02: 0.7, 0.06: 0.7, 0.18: 0.6}
"""Sizes as shares of all edges, each with how much of its subtask's prediction such a circuit must keep to be taken."""
SIZING_EXAMPLES = 8


EdgeSets = Mapping[Halves, Mapping[Hashable, Edges]]
"""For each subtask, the sets of edges to try on its held-out pairs, each under some key."""


class HeldOutRuns(NamedTuple):
    """What some runs gave on a subtask's held-out pairs."""

    subtask: Halves
    pairs: Sequence[Pair]
    values: Mapping[Hashable, Floats]
    """By a set's key, or "clean" or "corrupted": the distances and the grades, as [2, pair]."""

    def unseen_by(self, other: Halves) -> "HeldOutRuns":
        """Without the pairs that have a prompt on which either subtask's edges were chosen."""
        kept = np.flatnonzero(self.subtask.are_unseen(self.pairs, other)).tolist()
        values = {key: each[:, kept] for key, each in self.values.items()}
        return HeldOutRuns(self.subtask, [self.pairs[i] for i in kept], values)

    def examples(self) -> HeldOut:
        return HeldOut(self.values["corrupted"][0], count_once(self.pairs, self.subtask.linking))

    def outcome(self, key: Hashable) -> Outcome:
        return Outcome(*self.values[key])


def run_on_held_out(
    description: str, intervention: Intervention, sets: EdgeSets, jobs: StoredJobs, forced: bool = False
) -> dict[Halves, HeldOutRuns]:
    """A piece of work is all of a subtask's sets, on some of its pairs."""
    work = {}
    for subtask, by_key in sets.items():
        edges = list(by_key.values())
        mean_of = [*subtask.choosing, *subtask.held_out] if jobs.options.ablation == "mean" else []
        is_forced = forced or subtask.forced
        about, cost = digest([edges, is_forced, mean_of]), partial(_cost, len(edges) + 2)
        work[subtask] = [
            Work(
                [about, some],
                partial(_run_piece, some, mean_of, intervention, edges, is_forced),
                sum(map(cost, some)),
            )
            for some in chunks(subtask.held_out, cost, tokens_per_piece(jobs.workers.model, 0))
        ]
    pieces, runs = jobs.map_each(description, intervention.__name__.replace("_", "-"), work), {}
    for subtask, by_key in sets.items():
        parts = [np.zeros((len(by_key) + 2, 2, 0)), *(piece.tensors["values"] for piece in pieces[subtask])]
        values = dict(zip(("clean", "corrupted", *by_key), np.concatenate(parts, -1), strict=True))
        runs[subtask] = HeldOutRuns(subtask, subtask.held_out, values)
    return runs


def _cost(n_runs: int, pair: Pair) -> float:
    return pair.start + n_runs * (len(pair.clean) - pair.start)


def _run_piece(
    pairs: Sequence[Pair],
    mean_of: Sequence[Pair],
    intervention: Intervention,
    sets: Sequence[Edges],
    forced: bool,
    scorer: Scorer,
    on_progress: ProgressCallback,
) -> Piece:
    def run(experiment: Experiment, on_progress: ProgressCallback) -> Floats:
        return intervene(experiment, intervention, sets, forced, on_progress).numpy()

    mean = scorer.measure(mean_of, lambda experiment, _: experiment.constant) if mean_of else None
    values = scorer.measure(pairs, run, on_progress, mean)
    # Such a pair goes on with the model's own text, or has a label that is none of the classes, so nothing is right.
    has_no_answer = scorer.options.metric == "joint-kl" or scorer.options.is_own_response
    values[:, 1, [has_no_answer or not pair.is_graded for pair in pairs]] = np.nan
    return Piece({"values": values}, {})


SubtaskPair = tuple[Halves, Halves]


def dissociate_subtasks(run: RunScores, plan: Plan, jobs: StoredJobs) -> list[PairTest]:
    assert plan.analysis
    margin, scored = plan.analysis.margin, [result for result in run.scored() if len(result.blocks.counts) > 1]
    subtasks = [halve(result, plan.scoring, partial(_score_again, result.record.pairs, jobs)) for result in scored]
    names, shares = [each.name for each in subtasks], [each.shares for each in subtasks]
    asked = (sorted(map(names.index, pair)) for pair in plan.tested_pairs if {*pair} <= {*names})
    numbers, tests = pairs_to_test(shares) | {(a, b) for a, b in asked}, dict[tuple[int, int], PairTest]()
    for _ in range(_MOST_ROUNDS):
        if not (new := sorted(numbers - tests.keys())):
            break
        tests.update(zip(new, _test([(subtasks[a], subtasks[b]) for a, b in new], margin, plan, jobs), strict=True))
        groups = circuit_groups(names, [*tests.values()], judge_pairs([*tests.values()], margin))
        numbers = least_alike(shares, [list(map(names.index, group)) for group in groups])
    return [tests[pair] for pair in sorted(tests)]


def _score_again(of_subtask: Sequence[Pair], jobs: StoredJobs, choosing: Sequence[Pair]) -> Blocks:
    mean_of = of_subtask if jobs.options.ablation == "mean" else []
    work = Work([choosing, mean_of], partial(_score_piece, choosing, mean_of))
    return stored_blocks(jobs.map("Scoring the examples that choose edges", "choosing", [work])[0].tensors)


def _score_piece(
    pairs: Sequence[Pair], mean_of: Sequence[Pair], scorer: Scorer, on_progress: ProgressCallback
) -> Piece:
    mean = scorer.measure(mean_of, lambda experiment, _: experiment.constant) if mean_of else None
    (found,) = scorer.measure(
        pairs, lambda each, step: score_blocks(each, scorer.options, step), on_progress, mean
    ).values()
    return Piece(found.blocks.tensors() | {"numbers": found.numbers}, {})


def _test(pairs: Sequence[SubtaskPair], margin: float, plan: Plan, jobs: StoredJobs) -> list[PairTest]:
    tests = dict(zip(pairs, knock_out_pairs(pairs, margin, jobs, plan.task.prompting.forced), strict=True))
    tests |= _with_circuits({pair: test for pair, test in tests.items() if may_be_alike(test, margin)}, jobs)
    return list(tests.values())


def knock_out_pairs(pairs: Sequence[SubtaskPair], margin: float, jobs: StoredJobs, forced: bool) -> list[PairTest]:
    tests = _search(pairs, FIRST_RATIO, "Knocking out each subtask's own edges", jobs, forced)
    ratios = {pair: _second_ratio(pair, test, margin) for pair, test in tests.items()}
    for ratio, which in (LOW_RATIO, "uses more"), (HIGH_RATIO, "alone uses"):
        left = [pair for pair in pairs if ratios[pair] == ratio]
        again = _search(left, ratio, f"Knocking out the edges that one subtask {which}", jobs, forced)
        tests |= {pair: stronger(tests[pair], test, margin) for pair, test in again.items()}
    return list(tests.values())


def _second_ratio(pair: SubtaskPair, test: PairTest, margin: float) -> float | None:
    """None if the first search has told the two apart, or if a stricter one would find next to nothing."""
    if test.dissociation.low is None or test.dissociation.low > margin:
        return None
    if is_saturated(test, margin):
        return HIGH_RATIO
    if fmean(side.own.damage.value or 0 for side in test.sides) < _LITTLE_DAMAGE:
        return LOW_RATIO
    share = sum(a.shares.mean[own_edges(a.shares, b.shares, HIGH_RATIO)].sum() for a, b in (pair, pair[::-1]))
    return HIGH_RATIO if share >= _LEAST_OWN_SHARE else None


def _search(
    pairs: Sequence[SubtaskPair], ratio: float, description: str, jobs: StoredJobs, forced: bool
) -> dict[SubtaskPair, PairTest]:
    graph, sets = jobs.workers.model.graph, defaultdict[Halves, dict[Hashable, Indices]](dict)
    for a, b in pairs:
        own: dict[Hashable, Indices] = {(x, y): own_edges(x.shares, y.shares, ratio) for x, y in ((a, b), (b, a))}
        sets[a] |= own
        sets[b] |= own
    for subtask, own_sets in sets.items():
        rng = np.random.default_rng([jobs.options.seed, _control_seed(subtask.held_out[:1])])
        own_sets["random"] = rng.choice(graph.n_edges, max(map(len, own_sets.values())), replace=False)
    runs = run_on_held_out(description, knocked_out, sets, jobs, forced)

    def side(x: Halves, y: Halves) -> KnockedOut:
        kept = runs[x].unseen_by(y)
        return KnockedOut(
            name=x.name,
            edges=list(map(graph.edge_name, sets[x][x, y].tolist())),
            n=len({pair.index for pair in kept.pairs}),
            examples=kept.examples(),
            clean=kept.outcome("clean"),
            own=kept.outcome((x, y)),
            other=kept.outcome((y, x)),
            random_edges=len(sets[x]["random"]),
            random=kept.outcome("random"),
        )

    def test(a: Halves, b: Halves) -> PairTest:
        own = [side(a, b), side(b, a)]
        kept = [runs[a].unseen_by(b).pairs, runs[b].unseen_by(a).pairs]
        for i, clusters in enumerate(count_together(kept, [each.examples.clusters for each in own]) or ()):
            own[i] = own[i]._replace(examples=replace(own[i].examples, clusters=clusters, is_joint=True))
        found = dissociate(*own)
        both = zip(found.sides, (a, b), strict=True)
        sides = (each.model_copy(update={"forced": subtask.forced or None}) for each, subtask in both)
        return found.model_copy(update={"sides": tuple(sides)})

    return {(a, b): test(a, b) for a, b in pairs}


def _control_seed(pairs: Sequence[Pair]) -> int:
    """Any digest of the pairs would do, but this one gives the random edges of every recorded figure."""

    def contents(pair: Pair) -> dict[str, object]:
        names = "index", "clean", "corrupted", "answer", "wrong", "right", "resized", "merged"
        unit, prompts = (pair.cluster, pair.prompts or None) if pair.is_row else (None, ())
        return {name: getattr(pair, name) for name in names} | {"unit": unit, "prompts": prompts}

    return int(digest(list(map(contents, pairs))), 16)


def _with_circuits(tests: Mapping[SubtaskPair, PairTest], jobs: StoredJobs) -> dict[SubtaskPair, PairTest]:
    own_sizes = _circuit_sizes(dict.fromkeys(subtask for pair in tests for subtask in pair), jobs)
    sizes = {pair: max(map(own_sizes.__getitem__, pair)) for pair in tests}
    sets, circuit = defaultdict[Halves, dict[Hashable, Mask]](dict), cache(Halves.circuit)
    for (a, b), size in sizes.items():
        for subtask in a, b:
            sets[subtask] |= {(each, size): circuit(each, size) for each in (a, b)}
    runs = run_on_held_out("Running circuits alone", run_alone, sets, jobs)

    def completed(pair: SubtaskPair, test: PairTest) -> PairTest:
        sides = []
        for side, (x, y) in zip(test.sides, (pair, pair[::-1]), strict=True):
            kept, size = runs[x].unseen_by(y), sizes[pair]
            alone = kept.examples().alone(size, kept.outcome((x, size)), kept.outcome((y, size)))
            sides.append(side.model_copy(update={"alone": alone}))
        return test.model_copy(update={"sides": tuple(sides)})

    return {pair: completed(pair, test) for pair, test in tests.items()}


def _circuit_sizes(subtasks: Iterable[Halves], jobs: StoredJobs) -> dict[Halves, int]:
    """The smallest size that keeps enough of each one's prediction. A small or dense graph may need half its edges."""
    n_edges = jobs.workers.model.graph.n_edges
    needed = {ceil(share * n_edges): kept for share, kept in SMALL_CIRCUITS.items()}
    trials = {each: replace(each, held_out=each.choosing[:SIZING_EXAMPLES]) for each in subtasks}
    sets: EdgeSets = {trial: {size: trial.circuit(size) for size in needed} for trial in trials.values()}
    runs = run_on_held_out("Finding the circuits' sizes", run_alone, sets, jobs)

    def is_enough(trial: HeldOutRuns, size: int) -> bool:
        return 1 - trial.examples().share_of_corruption(trial.outcome(size).distances).value >= needed[size]

    return {
        subtask: next((size for size in needed if is_enough(runs[trial], size)), ceil(n_edges / 2))
        for subtask, trial in trials.items()
    }
