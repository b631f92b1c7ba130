"""How scores change along checkpoints that were all scored on the same examples: as a whole, and node by node.

Scores from the same examples have their noise in common, which would pass for likeness. So the blocks of examples are
split into two halves, and Spearman's ρ is only ever taken across the split:

    L(A, B)   = ½ (ρ(A₀, B₁) + ρ(A₁, B₀))
    corrected = L(A, B) / √(L(A, A) · L(B, B))

L(A, A) is what noise alone leaves of a checkpoint's likeness to itself. The pairing still helps: the same noise lowers
all three terms, so it largely cancels in `corrected`, which is exactly 1 between copies. Intervals are the jackknife's.

With x and y a node's score in one block of examples, before and after,

    d = log(y / x) − the median of that over the block's nodes.

The ratio cancels what the examples themselves do to a node's score, and the median cancels a change of overall scale.
A share of the total would not do: when a large node shrinks, every other node's share grows.

Any change to the weights moves every node a little, and pairing would show that with enough examples. So a node is
named only if the mean of d is surely beyond ± log MARGIN, by Student's t over blocks and Holm's correction over nodes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtr, stdtrit

from edgewise.circuits.graph import Graph
from edgewise.circuits.soft import NO_NODE_SCORES
from edgewise.errors import EdgewiseError
from edgewise.options.groups import DEFAULT
from edgewise.records import IfPresent, Number, Record
from edgewise.stats.estimates import LEVEL, Estimate, Floats, Interval, StandardError, deviations
from edgewise.stats.similarity import Kernel, Scores
from edgewise.stats.subtasks import Subtasks, blocks_of, overlapping_pairs, pool, probabilities

_MOST_GROUPS = 10
_SPEARMAN = Kernel(DEFAULT)
MARGIN = 1.25
LARGEST_FACTOR = 1000.0
"""A greater change counts as this one, so that a node which falls to zero has a finite d."""
NEGLIGIBLE = 1e-8
"""A node with a smaller share at both checkpoints is never named, since its score may be nothing but rounding."""
_ORDER_POWER = 0.25
"""Changes are ordered by how far the fourth root of the node's share moves. Shares themselves would put every wobble of
a large node before the loss of a small head, and their logarithms would put nodes first that never mattered."""
FORMED = 0.8
"""Scores have settled once their corrected likeness to the last stays this far along the way from the first's to 1."""
_UNLIKE = 0.999  # two checkpoints' scores differ if their corrected likeness is surely below this
_MOST_IMPORTANT, _MOST_FADED = 15, 5


@dataclass(frozen=True, eq=False)
class NodeBlocks:
    """Each node's score in each independent block of examples, over all subtasks."""

    scores: Floats
    """[block, node]: the size of the node's score, which is that of all the edges out of it together."""
    weights: Floats
    """[block]: its share of the whole task."""

    @staticmethod
    def of(subtasks: Subtasks, graph: Graph) -> "NodeBlocks":
        subtasks = independent(subtasks)
        rows = [nodes for each in subtasks if (nodes := each.blocks.by_node(graph)) is not None]
        if len(rows) < len(subtasks):
            raise EdgewiseError(NO_NODE_SCORES)
        return NodeBlocks(np.abs(np.concatenate(rows)), block_weights(subtasks))

    @cached_property
    def shares(self) -> Floats:
        """Each node's share of all nodes' scores. It is taken within each block, so that no one block dominates."""
        totals = self.scores.sum(axis=1, keepdims=True)
        return np.asarray(self.weights @ (self.scores / np.where(totals > 0, totals, 1)))


def independent(subtasks: Subtasks) -> Subtasks:
    """Subtasks that have rows in common are pooled, which puts such rows into one block."""
    return [pool(subtasks, "all")] if any(overlapping_pairs(blocks_of(subtasks))) else subtasks


def block_weights(subtasks: Subtasks) -> Floats:
    """The share of the whole task in each block, subtask by subtask."""
    weighted = zip(probabilities(subtasks), blocks_of(subtasks), strict=True)
    return np.concatenate([weight * blocks.counts / blocks.n for weight, blocks in weighted])


class Likeness(Estimate):
    corrected: Estimate


class SplitCircuit:
    """A circuit's ranks on each half of its examples. With a single block it has no halves, and no likeness."""

    def __init__(self, subtasks: Subtasks) -> None:
        sums, weights = _grouped(independent(subtasks))
        self._weights = [weights[0::2], weights[1::2]] if len(weights) > 1 else []
        # Row 0 is the whole half. Each later row leaves out one group. Ranks need no division by the weight.
        self._ranks = [
            _SPEARMAN.embed([half.sum(0), *(np.delete(half, i, 0).sum(0) for i in range(len(half)))])
            for half in ([sums[0::2], sums[1::2]] if self._weights else [])
        ]

    def likeness(self, other: "SplitCircuit") -> Likeness:
        """`other` must have been scored on the same blocks of examples."""
        if not self._ranks:
            return Likeness(corrected=Estimate())
        across, ours, theirs = self._across(other), self._across(self), other._across(other)
        corrected = across / np.sqrt(np.where((ours > 0) & (theirs > 0), ours * theirs, np.nan))
        return Likeness(**dict(self._estimate(across)), corrected=self._estimate(corrected))

    def likeness_to(self, scores: Scores) -> float:
        """To a circuit from other examples. Like L, it is from half of ours at a time."""
        ranks = _SPEARMAN.features(scores)
        return float(np.mean([half[0] @ ranks for half in self._ranks])) if self._ranks else np.nan

    def _across(self, other: "SplitCircuit") -> Floats:
        """L, and then L without each group of the first half, and without each group of the second."""
        (a0, a1), (b0, b1) = self._ranks, other._ranks
        return np.concatenate([a0 @ b1[0] + b0 @ a1[0], a1[1:] @ b0[0] + b1[1:] @ a0[0]]) / 2

    def _estimate(self, figures: Floats) -> Estimate:
        halves = zip(np.split(figures[1:, None], [len(self._weights[0])]), self._weights, strict=True)
        error = StandardError(deviations(left_out, weights)[:, 0] for left_out, weights in halves)
        return error.interval(float(figures[0].clip(-1, 1).round(12)), (-1, 1))


def _grouped(subtasks: Subtasks) -> tuple[Floats, Floats]:
    """The blocks' weighted scores, summed into a few groups that each mix the subtasks; and the groups' weights."""
    weights, most = block_weights(subtasks), max(len(each.blocks.counts) for each in subtasks)
    n_groups = min(_MOST_GROUPS, most if most >= 4 else len(weights))
    groups, sums = np.arange(len(weights)) % n_groups, np.zeros((n_groups, subtasks[0].blocks.scores.shape[1]))
    rows = (row for each in subtasks for row in each.blocks.scores)
    for group, weight, row in zip(groups, weights, rows, strict=True):
        sums[group] += weight * row
    return sums, np.bincount(groups, weights).astype(float)


class NodeChange(Record):
    node: str
    before: float
    """The node's share of all nodes' scores."""
    after: float
    factor: Interval
    """What its score was multiplied by in a typical block, beyond the factor of the median node."""
    p_value: float
    """After Holm's correction."""


class Changes(Record):
    scale: Number
    """What the median node's score was multiplied by."""
    nodes: list[NodeChange]
    """Those that changed beyond noise, largest change first."""


def changes_between(before: NodeBlocks, after: NodeBlocks, names: tuple[str, ...]) -> Changes:
    """With a single block there is no test, and no node is named."""
    weights, larger_shares = before.weights, np.maximum(before.shares, after.shares)
    tested = np.flatnonzero(larger_shares > NEGLIGIBLE)
    d, log_scales = _log_ratios(before.scores[:, tested], after.scores[:, tested])
    scale = math.exp(weights @ log_scales)
    if len(weights) < 2:
        return Changes(scale=scale, nodes=[])

    means = weights @ d
    left_out = (means - weights[:, None] * d) / (1 - weights[:, None])
    errors = np.linalg.norm(deviations(left_out, weights), axis=0).clip(min=1e-12)
    df, margin = max(1 / (weights @ weights) - 1, 1), math.log(MARGIN)
    p = _holm(stdtr(df, (margin - np.abs(means)) / errors) + stdtr(df, (-margin - np.abs(means)) / errors))

    sizes = larger_shares[tested] ** _ORDER_POWER * -np.expm1(-_ORDER_POWER * np.abs(means))
    reaches = stdtrit(df, 1 - LEVEL / 2) * errors
    nodes = [
        NodeChange(
            node=names[tested[i]],
            before=before.shares[tested[i]],
            after=after.shares[tested[i]],
            factor=Interval(
                value=np.exp(means[i]), low=np.exp(means[i] - reaches[i]), high=np.exp(means[i] + reaches[i])
            ),
            p_value=p[i],
        )
        for i in np.argsort(-sizes, kind="stable").tolist()
        if p[i] <= LEVEL
    ]
    return Changes(scale=scale, nodes=nodes)


def _log_ratios(before: Floats, after: Floats) -> tuple[Floats, Floats]:
    """d, as [block, node]; and each block's median, over the nodes that have a score on both sides."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.log(after / before)
    medians = np.ma.median(np.ma.masked_invalid(ratios), axis=1).filled(0) if ratios.size else np.zeros(len(ratios))
    limit = math.log(LARGEST_FACTOR)
    return np.nan_to_num((ratios - medians[:, None]).clip(-limit, limit)), medians


def _holm(p: Floats) -> Floats:
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1)


class Stage(Record):
    """What is known of one checkpoint without the others."""

    name: str
    label: str
    """What sentences and charts call it. No two checkpoints have the same."""
    step: int | None
    accuracy: Number
    accuracy_low: Number = None
    accuracy_high: Number = None
    subtask_accuracy: dict[str, Number]
    stability: Interval | None
    shared: IfPresent[Estimate] = None
    """The mean likeness of scores between its subtasks."""


class Point(Stage):
    """A checkpoint, and how its scores compare with the others'."""

    likeness_to_first: Likeness
    likeness_to_last: Likeness
    likeness_to_itself: Number
    shares: list[float]
    """Of each of the series' `nodes`."""
    changed: list[str]
    """The nodes that differ beyond noise from the checkpoint before, largest change first."""
    changes: list[NodeChange]
    scale: Number
    """What the median node's score was multiplied by since the checkpoint before."""


class ImportantNode(Record):
    node: str
    share: float
    """At the last checkpoint."""
    appears: int | None
    """The number of the checkpoint from which on it has at least half that share. None for a node that has faded."""


class Series(Record):
    nodes: list[str]
    blocks: int
    """How many independent blocks of examples the changes are judged by."""
    checkpoints: Sequence[Point]
    overall: Changes
    """From the first checkpoint to the last."""
    important: list[ImportantNode]
    formed: int | None
    """The number of the checkpoint from which on the scores are near the last. None if the first are too."""

    @property
    def settled(self) -> Point | None:
        """The checkpoint that is `formed`, unless it is the last, which is always near itself."""
        is_early = self.formed is not None and self.formed < len(self.checkpoints) - 1
        return self.checkpoints[self.formed or 0] if is_early else None

    def in_order(self, nodes: Iterable[str]) -> list[str]:
        """The one order of all lists of nodes: by their change from first to last, and the rest by their last share."""
        changed = {change.node: place for place, change in enumerate(self.overall.nodes)}
        shares = dict(zip(self.nodes, self.checkpoints[-1].shares, strict=True))
        return sorted(nodes, key=lambda node: (changed.get(node, len(changed)), -shares[node]))


def measure_series(graph: Graph, checkpoints: Iterable[tuple[Stage, Subtasks]], last: Subtasks) -> Series:
    """`checkpoints` end with the one whose scores are `last`. Of those between, only one is held at a time."""
    last_circuit, points, nodes = SplitCircuit(last), list[Point](), list[NodeBlocks]()
    first_circuit = None
    for stage, subtasks in checkpoints:
        circuit = SplitCircuit(subtasks)
        first_circuit = first_circuit or circuit
        nodes.append(NodeBlocks.of(subtasks, graph))
        since = changes_between(nodes[-2], nodes[-1], graph.sources) if points else Changes(scale=None, nodes=[])
        point = Point(
            **dict(stage),
            likeness_to_first=circuit.likeness(first_circuit),
            likeness_to_last=circuit.likeness(last_circuit),
            likeness_to_itself=circuit.likeness(circuit).value,
            shares=nodes[-1].shares.tolist(),
            changed=[change.node for change in since.nodes],
            changes=since.nodes,
            scale=since.scale,
        )
        points.append(point)
    return Series(
        nodes=list(graph.sources),
        blocks=len(nodes[0].weights),
        checkpoints=points,
        overall=changes_between(nodes[0], nodes[-1], graph.sources),
        important=_important_nodes(np.array([each.shares for each in nodes]), graph.sources),
        formed=_formed(points),
    )


def _important_nodes(shares: Floats, names: Sequence[str]) -> list[ImportantNode]:
    """The largest nodes at the end, and then any that were once as large. `shares` is [checkpoint, node]."""
    final, peaks = shares[-1], shares.max(axis=0)
    largest = [node for node in np.argsort(-final, kind="stable")[:_MOST_IMPORTANT].tolist() if final[node] > 0]
    has_faded = (peaks > 2 * final) & (peaks >= final[largest].min(initial=np.inf))
    faded = [node for node in np.argsort(-peaks, kind="stable").tolist() if has_faded[node] and node not in largest]
    appears = {node: _from_which_on(shares[:, node] >= final[node] / 2) for node in largest}
    return [
        ImportantNode(node=names[node], share=final[node], appears=appears.get(node))
        for node in (*largest, *faded[:_MOST_FADED])
    ]


def _formed(points: Sequence[Point]) -> int | None:
    start = points[0].likeness_to_last.corrected
    if start.value is None or start.high is None or start.high >= _UNLIKE:
        return None
    needed = start.value + FORMED * (1 - start.value)
    return _from_which_on([(point.likeness_to_last.corrected.value or 0) >= needed for point in points])


def _from_which_on(holds: Iterable[bool]) -> int:
    return max((number + 1 for number, each in enumerate(holds) if not each), default=0)


def interval_of(estimate: Estimate) -> Interval:
    """Without the other figures that a subclass has."""
    return Interval(value=estimate.value, low=estimate.low, high=estimate.high)
