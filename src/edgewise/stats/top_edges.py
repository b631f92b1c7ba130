"""The largest edges of circuits: which they are, which of them all subtasks share, and where two circuits differ.

    difference(e) = c_A(e) / S_A − c_B(e) / S_B,        S = Σ |c(e)| over the top edges of either circuit

Dividing by S keeps a subtask with a larger metric from differing everywhere. The sum leaves out the many
small edges, whose magnitudes are mostly noise. A head's score is that of all the edges out of it together, and a
layer's is the sum of its heads'. Standard errors are the jackknife's, with S recomputed as each block is left out.

By position, the largest nodes are compared in the same way:

    share(n, p) = c(n, p) / Σ |c|

c(n, p) is the score of all the edges out of node n at position p, and the denominator runs over the nodes that are
shown. It keeps a subtask with a larger metric from differing everywhere. Errors are the jackknife's.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations, zip_longest
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.soft import Blocks, PositionSums, mean_circuit
from edgewise.options.groups import DEFAULT, AnalysisOptions
from edgewise.progress import steps
from edgewise.records import IfPresent, Matrix, Number, Record
from edgewise.stats.estimates import LEVEL, ROUNDING, Estimate, Floats, StandardError, deviations, leave_one_out
from edgewise.stats.results import (
    CircuitOutline,
    CoreEdge,
    Differences,
    EdgeScore,
    EdgeTable,
    Gap,
    NamedOutline,
    PairGaps,
    SharedCore,
    SideBySide,
)
from edgewise.stats.similarity import top_k
from edgewise.stats.subtasks import Pair, Subtasks, SubtaskScores, check_edges, merge_blocks, probabilities

DRAWN_EDGES = 200
OVERLAID_EDGES = 100
LISTED_GAPS = 10

_EDGES_OF_A_NODE = 3  # in, and as many out
_MOST_TABLE_CELLS = 100_000  # which take about 1 MB

SHOWN_NODES = 30
_MOST_OTHER_CELLS = 100_000


def outline(scores: Floats, graph: Graph, edges: Indices | None = None, nodes: Floats | None = None) -> CircuitOutline:
    """`edges` are those that were scored, if not all were. `nodes` are the sources' scores, if they are known."""
    top = np.argsort(-np.abs(scores), kind="stable") if len(scores) <= DRAWN_EDGES else top_k(scores, DRAWN_EDGES)
    if edges is None and not scores.any():
        top = top[:0]
    return CircuitOutline(
        top_edges=[EdgeScore(edge=graph.edge_name(i if edges is None else edges[i]), score=scores[i]) for i in top],
        node_scores=None if nodes is None else nodes.tolist(),
    )


def outline_of(blocks: Blocks, graph: Graph) -> CircuitOutline:
    nodes = blocks.by_node(graph)
    return outline(blocks.mean(), graph, nodes=None if nodes is None else blocks.counts / blocks.n @ nodes)


def node_edges(scores: Floats, graph: Graph) -> dict[str, float]:
    """The few largest edges into and out of every node, largest first, with their scores to four digits."""
    edges = _largest_of_each_node(scores, graph)
    return dict(zip(map(graph.edge_name, edges), four_digits(scores[edges]), strict=True))


def _largest_of_each_node(scores: Floats, graph: Graph) -> Indices:
    candidates = _candidates_of_each_node(scores, graph)
    by_size = candidates[top_k(scores[candidates], len(candidates))]
    is_chosen, (sources, destinations) = np.zeros(len(by_size), dtype=bool), graph.ends_of(by_size)
    for ends in sources, graph.destination_nodes[destinations]:
        by_node = np.argsort(ends, kind="stable")
        places = np.arange(len(ends)) - np.searchsorted(ends[by_node], ends[by_node])
        is_chosen[by_node[places < _EDGES_OF_A_NODE]] = True
    return by_size[is_chosen]


def _candidates_of_each_node(scores: Floats, graph: Graph) -> Indices:
    """The edges that are among the few largest of their destination, or of their source so far. This sorts nothing."""
    few, candidates = _EDGES_OF_A_NODE, []
    out_of = np.zeros((few, len(graph.sources)))
    for edges, destinations, sources in reversed(graph.bundles):
        sizes = np.abs(scores[edges]).reshape(len(destinations), -1)
        out_of[:, sources] = np.partition(np.vstack([out_of[:, sources], sizes]), -few, axis=0)[-few:]
        into = np.partition(np.pad(sizes, ((0, 0), (few, 0))), -few, axis=1)[:, -few, None]
        candidates.append(edges.start + np.flatnonzero((sizes >= np.minimum(into, out_of[0, sources])) & (sizes > 0)))
    return np.concatenate(candidates[::-1])


def four_digits(values: Floats) -> list[float]:
    return [float(f"{value:.4g}") for value in values.tolist()]


def mean_score(subtasks: Subtasks, edge: int) -> Estimate:
    """One edge's score in the whole task's circuit."""
    value, parts = 0.0, []
    for subtask, weight in zip(subtasks, probabilities(subtasks), strict=True):
        blocks = merge_blocks(subtask.blocks.at(np.array([edge])))
        value += weight * blocks.mean()[0]
        parts.append(weight * deviations(leave_one_out(blocks), blocks.counts)[:, 0])
    return StandardError(parts).interval(value)


def shared_core(subtasks: Subtasks, graph: Graph, top: int) -> SharedCore | None:
    """The edges that are among the `top` of every subtask, with one sign throughout."""
    if len(subtasks) < 2:
        return None
    tops = [top_k(subtask.blocks.mean(), top) for subtask in subtasks]
    edges = np.unique(np.concatenate(tops))
    votes, pooled = np.zeros((2, len(edges)), dtype=np.int64), np.zeros(len(edges))  # [sign, edge]
    for subtask, own, weight in zip(subtasks, tops, probabilities(subtasks), strict=True):
        scores, places = subtask.blocks.at(edges).mean(), np.searchsorted(edges, own)
        votes[(scores[places] > 0).astype(np.int64), places] += 1
        pooled += weight * scores
    majority = votes.max(axis=0)
    core = top_k(np.where(majority == len(subtasks), pooled, 0), top)
    return SharedCore(
        top=min(top, graph.n_edges),
        edges=[CoreEdge(name=graph.edge_name(edges[i]), score=pooled[i]) for i in core],
        held_by=np.bincount(majority, minlength=len(subtasks) + 1)[1:].tolist(),
    )


def differences(
    a: SubtaskScores, b: SubtaskScores, graph: Graph, analysis: AnalysisOptions = DEFAULT, count: int = LISTED_GAPS
) -> Differences:
    """The `count` largest differences of each kind. Being chosen as the largest, they are biased upward."""
    check_edges([a.blocks, b.blocks], graph.n_edges)
    samples = merge_blocks(a.blocks), merge_blocks(b.blocks)
    top, widest = _top_and_widest(samples, analysis.top, count)
    shown = np.union1d(top, widest)
    edges, scales = _rescale([blocks.at(shown) for blocks in samples], np.searchsorted(shown, top))
    nodes = _rescaled_nodes(samples, graph, top)
    heads = [index for index, name in enumerate(graph.sources) if "." in name]
    names, layer_of = np.unique([name.rpartition(".")[0] or name for name in graph.sources], return_inverse=True)
    layers = [_sum_columns(rows, layer_of, len(names)) for rows in nodes]
    return Differences(
        a=a.name,
        b=b.name,
        scales=scales,
        edges=_largest_gaps(edges, samples, lambda i: graph.edge_name(shown[i]), count),
        heads=_largest_gaps([rows[:, heads] for rows in nodes], samples, lambda i: graph.sources[heads[i]], count),
        layers=_largest_gaps(layers, samples, names.item, count),
    )


def _top_and_widest(samples: Sequence[Blocks], top: int, count: int) -> tuple[Indices, Indices]:
    """The top edges of either circuit, and the edges in which the two differ most. Only these need their errors."""
    a, b = (blocks.mean() for blocks in samples)
    edges = np.union1d(top_k(a, top), top_k(b, top))
    for scores in a, b:
        scores /= np.abs(scores[edges]).sum() or 1
    return edges, top_k(np.subtract(a, b, out=a), count)


def side_by_side(subtasks: Subtasks, graph: Graph, top: int, only: Collection[Pair] | None = None) -> SideBySide | None:
    """What it takes to draw any two circuits together: outlines, and the differences among each pair's `top` edges.

    If `only` some pairs get their differences, the others still get their scales.
    """
    if len(subtasks) < 2:
        return None
    merged = [merge_blocks(subtask.blocks) for subtask in subtasks]
    tops = [top_k(blocks.mean(), top) for blocks in merged]

    def pair(a: int, b: int) -> PairGaps:
        edges = np.union1d(tops[a], tops[b])
        samples = [merged[a].at(edges), merged[b].at(edges)]
        rescaled, scales = _rescale(samples, np.arange(len(edges)))
        gaps = _largest_gaps(rescaled, samples, lambda i: graph.edge_name(edges[i]), LISTED_GAPS)
        return PairGaps(a=a, b=b, scales=scales, edges=gaps)

    def scales_of(a: int) -> list[float]:
        sizes = np.abs(merged[a].mean())
        own, sizes[tops[a]] = sizes[tops[a]].sum(), 0
        return four_digits(own + np.array([sizes[theirs].sum() for theirs in tops]))

    numbered = steps(range(len(subtasks)), "Outlining each circuit")
    circuits = [NamedOutline(name=subtasks[i].name, **dict(outline_of(merged[i], graph))) for i in numbered]
    listed = sorted(combinations(range(len(tops)), 2) if only is None else only)
    pairs = [pair(a, b) for a, b in steps(listed, "Finding where each two circuits differ")]
    table = _edge_table(merged, probabilities(subtasks), circuits, graph)
    scales = None if only is None else list(map(scales_of, range(len(tops))))
    return SideBySide(graph=graph, circuits=circuits, pairs=pairs, edge_table=table, scales=scales)


def _edge_table(
    samples: Sequence[Blocks], weights: Floats, outlines: Sequence[NamedOutline], graph: Graph
) -> EdgeTable:
    """While there is room: every circuit's largest edge, then every second largest, and last each node's own edges."""
    mean = mean_circuit(samples, weights)
    by_rank = [top.edge for tops in zip_longest(*(each.top_edges for each in outlines)) for top in tops if top]
    names = list(dict.fromkeys([*by_rank, *node_edges(mean, graph)]))[: _MOST_TABLE_CELLS // len(samples)]
    edges = graph.edge_numbers(names)
    scores = [four_digits(blocks.at(edges).mean()) for blocks in samples]
    return EdgeTable(edges=names, scores=scores, mean=four_digits(mean[edges]))


def _rescale(samples: Sequence[Blocks], top_edges: Indices) -> tuple[list[Floats], tuple[float, float]]:
    """c / S of two samples, each as a row for all its examples and then one without each block; and their S."""
    rescaled, scales = [], []
    for blocks in samples:
        rows = np.vstack([blocks.mean(), leave_one_out(blocks)])
        totals = np.abs(rows[:, top_edges]).sum(axis=1, keepdims=True)
        rescaled.append(rows / np.where(totals > 0, totals, 1))
        scales.append(totals[0, 0])
    return rescaled, (scales[0], scales[1])


def _rescaled_nodes(samples: Sequence[Blocks], graph: Graph, top_edges: Indices) -> list[Floats]:
    """What `_rescale` gives, for the sources. If a sample's are not known, all are zero, which gives no gaps."""
    known = [nodes for blocks in samples if (nodes := blocks.by_node(graph)) is not None]
    if len(known) < len(samples):
        known = [np.zeros((len(blocks.counts), len(graph.sources))) for blocks in samples]
    both = [Blocks(np.hstack([b.at(top_edges).scores, x]), b.counts) for b, x in zip(samples, known, strict=True)]
    return [rows[:, len(top_edges) :] for rows in _rescale(both, np.arange(len(top_edges)))[0]]


def _sum_columns(rows: Floats, group_of: Indices, n_groups: int) -> Floats:
    return np.array([np.bincount(group_of, row, n_groups) for row in rows], dtype=np.float64)


def _largest_gaps(
    rescaled: list[Floats], samples: Sequence[Blocks], name: Callable[[int], str], count: int
) -> list[Gap]:
    """`rescaled` is from `_rescale`, or holds sums of its columns."""
    a, b = (rows[0] for rows in rescaled)
    chosen = top_k(a - b, count)
    d_a, d_b = (deviations(rows[1:, chosen], blocks.counts) for rows, blocks in zip(rescaled, samples, strict=True))
    errors = np.sqrt((d_a**2).sum(axis=0) + (d_b**2).sum(axis=0))
    return [
        Gap(name=name(i), a=a[i], b=b[i], difference=a[i] - b[i], error=error)
        for i, error in zip(chosen, errors, strict=True)
    ]


class NodesByPosition(Record):
    """Of one subtask or, with no `subtask`, of the whole task. Matrices are [node, position]."""

    subtask: str | None
    scores: Matrix
    """None at a position that none of its prompts has."""
    errors: Matrix
    scale: float
    """The sum of these scores without their signs, which they are divided by in the test of `largest_gap`."""
    share_errors: Matrix | None
    other_scores: IfPresent[Matrix] = None
    """Those of `other_nodes`, to four digits."""


class PositionGap(Record):
    a: str
    b: str
    node: str
    position: str
    shares: tuple[float, float]
    error: Number


class PositionStatistics(Record):
    names: list[str]
    """The positions, in the order of the prompt."""
    nodes: list[str]
    """The nodes of largest score in any subtask, in the order of computation."""
    circuits: list[NodesByPosition]
    """The whole task's, and then each subtask's if there are several."""
    largest_gap: PositionGap | None
    """The largest difference between two subtasks that is beyond noise, after a correction for all that were tried."""
    other_nodes: IfPresent[list[str]] = None
    """The rest, largest first and while there is room, so that the page can find them."""

    def totals(self, outlines: SideBySide | None) -> list[list[float]]:
        """[a, b]: what subtask a's scores are divided by to give shares, as everywhere else on a page that has any."""
        subtasks = self.circuits[1:]
        return outlines.totals if outlines else [[each.scale or 1] * len(subtasks) for each in subtasks]


class _Shares(NamedTuple):
    values: Floats
    variances: Floats
    n_blocks: int


def position_statistics(
    subtasks: Mapping[str, PositionSums], present: Mapping[str, Sequence[str]], weights: Floats, graph: Graph
) -> PositionStatistics:
    """All `subtasks` have the same positions. `present` says which of them each one's prompts have."""
    names = next(iter(subtasks.values())).names
    by_size = _by_size(list(subtasks.values()))
    shown, others = np.sort(by_size[:SHOWN_NODES]), by_size[SHOWN_NODES:]
    others = others[: _MOST_OTHER_CELLS // (len(names) * (len(subtasks) + 1))]
    circuits, shares, means, variances, other_means = [], {}, [], [], []
    for name, sums in subtasks.items():
        blocks = sums.node_blocks()
        rows = np.vstack([blocks.mean(), leave_one_out(blocks)]).reshape(-1, len(names), len(graph.sources))
        other_means.append(rows[0][:, others].T)
        rows = rows[:, :, shown].transpose(0, 2, 1)  # [all and then without each block, node, position]
        absent = np.where(np.isin(names, present[name]), 0, np.nan)
        scales = np.abs(rows).sum(axis=(1, 2), keepdims=True)
        scaled = rows / np.where(scales > 0, scales, 1)
        means.append(rows[0])
        variances.append(_variances(rows, blocks.counts))
        shares[name] = _Shares(scaled[0] + absent, _variances(scaled, blocks.counts) + absent, len(blocks.counts))
        circuits.append(
            _circuit(name, rows[0] + absent, other_means[-1] + absent, variances[-1] + absent, shares[name].variances)
        )

    whole = _circuit(
        None,
        np.tensordot(weights, means, 1),
        np.tensordot(weights, other_means, 1),
        np.tensordot(weights**2, variances, 1),
        None,
    )
    nodes = [graph.sources[number] for number in shown]
    return PositionStatistics(
        names=list(names),
        nodes=nodes,
        circuits=[whole, *circuits] if len(circuits) > 1 else [whole],
        largest_gap=_largest_gap(shares, nodes, names),
        other_nodes=[graph.sources[number] for number in others] or None,
    )


def _by_size(subtasks: Sequence[PositionSums]) -> Indices:
    """The nodes that have any score, by their largest part of one subtask's scores."""
    sizes = np.array([np.abs(sums.nodes.sum(axis=0)).sum(axis=0) for sums in subtasks])
    largest = (sizes / np.maximum(sizes.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)).max(axis=0)
    return np.argsort(-largest, kind="stable")[: max(np.count_nonzero(largest), 1)]


def _variances(rows: Floats, counts: Indices) -> Floats:
    """Of `rows[0]`, where the other rows are the same figures without each block."""
    squares = deviations(rows[1:].reshape(len(counts), -1), counts) ** 2
    return np.asarray(squares.sum(axis=0).reshape(rows.shape[1:]))


def _circuit(
    name: str | None, scores: Floats, others: Floats, variances: Floats, share_variances: Floats | None
) -> NodesByPosition:
    return NodesByPosition(
        subtask=name,
        scores=scores.tolist(),
        errors=np.sqrt(variances).tolist(),
        scale=np.nansum(np.abs(scores)),
        share_errors=None if share_variances is None else np.sqrt(share_variances).tolist(),
        other_scores=[[*four_digits(row)] for row in others] or None,
    )


def _largest_gap(shares: Mapping[str, _Shares], nodes: Sequence[str], names: Sequence[str]) -> PositionGap | None:
    """By Student's t with the fewer blocks' degrees of freedom, and Bonferroni's correction."""
    pairs, largest, largest_size = list(combinations(shares, 2)), None, ROUNDING
    for a, b in steps(pairs, "Comparing the subtasks by position"):
        first, second = shares[a], shares[b]
        sizes, errors = np.abs(first.values - second.values), np.sqrt(first.variances + second.variances)
        p_values = 2 * stdtr(min(first.n_blocks, second.n_blocks) - 1, -sizes / np.maximum(errors, ROUNDING))
        sizes = np.where(p_values * sizes.size * len(pairs) < LEVEL, sizes, 0)
        if sizes.max() > largest_size:
            largest_size, at = sizes.max(), np.unravel_index(sizes.argmax(), sizes.shape)
            both, node, position = (first.values[at], second.values[at]), nodes[int(at[0])], names[int(at[1])]
            largest = PositionGap(a=a, b=b, node=node, position=position, shares=both, error=errors[at])
    return largest
