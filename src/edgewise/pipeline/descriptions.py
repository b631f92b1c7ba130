"""Describing the nodes that matter, so that a run says what they do and not only how much.

The page and the findings get the largest nodes of the task, or of each subtask in a study, on a few examples. Where two
subtasks differ, the nodes that their own edges start from are described on both.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from math import prod

import numpy as np

from edgewise.circuits.soft import node_values
from edgewise.engine.batches import in_turns
from edgewise.engine.pairs import Pair
from edgewise.engine.positions import TokenNames, by_role
from edgewise.errors import EdgewiseError
from edgewise.methods.describe import describe_nodes
from edgewise.methods.experiment import Experiment
from edgewise.models.tensors import Outputs
from edgewise.pipeline.examples import SubtaskExamples
from edgewise.pipeline.plan import Plan
from edgewise.pipeline.positions import has_spans, name_tokens
from edgewise.progress import ProgressCallback
from edgewise.stats.descriptions import Described, Named, NodeDescription, own_nodes
from edgewise.stats.results import PairTest
from edgewise.stats.verdicts import clearest, judge_pairs
from edgewise.store.folder import Piece
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.store.store import Work
from edgewise.workers.pool import StoredJobs
from edgewise.workers.scorer import Scorer

FEWEST_EXAMPLES = 8
"""A smaller run stores no descriptions, since they would take longer than its scores."""
_OF_A_SUBTASK, _OF_THE_TASK = (8, 8), (16, 12)
"""The most nodes to describe, and the most examples to describe them on."""
_MOST_DESCRIPTIONS = 500
_LEAST_SHARE = 0.01


def describe_circuits(
    run: RunScores, plan: Plan, drawn: Sequence[SubtaskExamples], tests: Sequence[PairTest], jobs: StoredJobs
) -> list[Described] | None:
    scored, examples = run.scored(), {each.name: each for each in drawn}
    if run.summary.n < FEWEST_EXAMPLES or run.arguments.edges:
        return None
    asked: dict[str | None, tuple[list[str], int]] = {}
    most, n = _sizes(len(scored) if plan.analysis else 1, sum(result.blocks.n for result in scored))
    if plan.analysis and len(scored) > 1:
        telling = _telling_nodes(tests, plan.analysis.margin)
        for name in (result.name for result in scored if result.blocks.n >= FEWEST_EXAMPLES):
            nodes = list(dict.fromkeys([*_largest(run, name, most), *telling.get(name, ())]))
            asked[name] = nodes, _OF_A_SUBTASK[1] if name in telling else n
    else:
        asked[None] = _largest(run, None, most), n
    work = {}
    for subtask, (nodes, n) in asked.items():
        results = run.scored(subtask)
        pairs, means = pairs_to_describe(results, n), pairs_of_means(run, results)
        own = [examples[name].subset([pair.index for pair in some]) for name, some in _by_subtask(pairs).items()]
        inputs = [nodes, pairs, means, [list(each.examples.values()) for each in own]]
        if nodes:
            describe = partial(describe_on, nodes, pairs, own, means)
            work[subtask] = Work(inputs, partial(_piece, describe), len(nodes) * len(pairs))
    pieces = jobs.map("Describing the nodes that matter", "descriptions", list(work.values()))
    return [Described(subtask=name, **piece.record) for name, piece in zip(work, pieces, strict=True)]


def patched_pairs(n_subtasks: int, n: int) -> int:
    """About how many pairs `describe_circuits` runs with one node patched."""
    return n_subtasks * prod(_sizes(n_subtasks, n))


def _sizes(n_subtasks: int, n: int) -> tuple[int, int]:
    """The nodes and examples for each subtask. They cost little beside the scoring of the run's `n` examples."""
    nodes, examples = _OF_A_SUBTASK if n_subtasks > 1 else _OF_THE_TASK
    affordable = max(FEWEST_EXAMPLES // 2, 2 * n // (nodes * n_subtasks))
    return min(nodes, _MOST_DESCRIPTIONS // n_subtasks), min(examples, affordable)


def _largest(run: RunScores, subtask: str | None, most: int) -> list[str]:
    """If neurons were scored, they have the last quarter of the places, so that describing takes no longer."""
    graph, scores = run.graph, node_values(circuit := run.circuit(subtask))
    sizes = np.abs(scores[graph.n_inputs :]) if scores is not None else np.zeros(0)
    neurons = circuit.top_neurons(most // 4) if circuit._neurons and most >= 4 else []
    largest = np.argsort(-sizes, kind="stable")[: most - len(neurons)].tolist()
    least = _LEAST_SHARE * sizes[largest[min(2, len(largest) - 1)]] if largest else 0  # the first may dwarf the rest
    return [*(graph.sources[graph.n_inputs + i] for i in largest if sizes[i] > least), *neurons]


def _telling_nodes(tests: Sequence[PairTest], margin: float) -> dict[str, list[str]]:
    """For both subtasks of the clearest difference, the nodes that either one's own edges start from."""
    verdicts = zip(tests, judge_pairs(tests, margin), strict=True)
    if not (different := [test for test, verdict in verdicts if verdict == "different"]):
        return {}
    test = clearest(different)
    return {name: [node for side in test.sides for node in own_nodes(side.edges)] for name in test.names}


def pairs_to_describe(results: Sequence[SubtaskResult], n: int) -> list[Pair]:
    """Independent pairs, evenly from the subtasks. Those of the blocks that chose no edges to knock out come first."""

    def independent(result: SubtaskResult) -> Iterable[Pair]:
        choosing, firsts = set(result.block_numbers[::2].tolist()), dict[int, Pair]()
        for pair in sorted(result.record.pairs, key=lambda pair: pair.block in choosing):
            firsts.setdefault(pair.cluster, pair)
        return firsts.values()

    even = [results[i * len(results) // n] for i in range(n)] if len(results) > n else results
    return list(islice(in_turns(map(independent, even)), n))


def pairs_of_means(run: RunScores, results: Sequence[SubtaskResult]) -> dict[str, list[Pair]]:
    """Under mean ablation, each subtask's pairs."""
    return {result.name: result.record.pairs for result in results} if run.arguments.ablation == "mean" else {}


def describe_on(
    nodes: Sequence[str],
    pairs: Sequence[Pair],
    drawn: Sequence[SubtaskExamples],
    means: Mapping[str, Sequence[Pair]],
    scorer: Scorer,
    on_progress: ProgressCallback,
) -> list[NodeDescription]:
    """`drawn` has the pairs' examples, for their spans. Without it, tokens are named by their roles alone."""
    places, by_subtask = _places(scorer, pairs, drawn), _by_subtask(pairs)
    named = {pair: Named(places[pair], scorer.engine.tokens_of(pair)) for pair in pairs}
    of_subtasks: dict[str, Outputs | None] = {
        name: scorer.measure(means[name], lambda each, _: each.constant) for name in by_subtask if means
    }

    def describe(whole: Experiment, on_progress: ProgressCallback) -> list[NodeDescription]:
        kept = _by_subtask(whole.pairs)
        parts = [replace(whole, pairs=kept[name], constant=mean) for name, mean in of_subtasks.items() if name in kept]
        return describe_nodes(scorer.engine, parts or [whole], nodes, named, on_progress)

    return scorer.measure(pairs, describe, on_progress, next(iter(of_subtasks.values()), None))


def _piece(describe: Callable[..., list[NodeDescription]], scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    return Piece({}, {"nodes": [each.to_json() for each in describe(scorer, on_progress)]})


def _places(scorer: Scorer, pairs: Sequence[Pair], drawn: Sequence[SubtaskExamples]) -> Mapping[Pair, TokenNames]:
    """Spans that do not fit the model's tokens are no reason to refuse a run that did not ask for positions."""
    if scorer.engine.tokens_of(pairs[0]) and has_spans(drawn):
        try:
            by_subtask = _by_subtask(pairs)
            named = (name_tokens(scorer, each, by_subtask[each.name], use_spans=True) for each in drawn)
            return {pair: names for each in named for pair, names in each.items()}
        except EdgewiseError:
            pass
    return by_role(pairs)


def _by_subtask(pairs: Iterable[Pair]) -> dict[str, list[Pair]]:
    in_order = sorted(pairs, key=lambda pair: pair.subtask)
    return {name: list(some) for name, some in groupby(in_order, lambda pair: pair.subtask)}
