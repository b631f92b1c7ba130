"""Nodes by position: where each node matters, and where two subtasks differ.

    share(n, p) = c(n, p) / Σ |c|

c(n, p) is the score of all the edges out of node n at position p, and the denominator runs over the nodes that are
shown. It keeps a subtask with a larger metric from differing everywhere. Errors are the jackknife's.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.positions import PositionSums
from edgewise.records import Matrix, Number, Record
from edgewise.stats.estimates import LEVEL
from edgewise.stats.jackknife import ROUNDING, deviations, leave_one_out
from edgewise.stats.subtasks import Floats

SHOWN_NODES = 30


class NodesByPosition(Record):
    """Of one subtask or, with no `subtask`, of the whole task. Matrices are [node, position]."""

    subtask: str | None
    scores: Matrix
    """None at a position that none of its prompts has."""
    errors: Matrix
    scale: float
    """What a score is divided by to give its share."""
    share_errors: Matrix | None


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


class _Shares(NamedTuple):
    values: Floats
    variances: Floats
    n_blocks: int


def position_statistics(
    subtasks: Mapping[str, PositionSums], present: Mapping[str, Sequence[str]], weights: Floats, graph: Graph
) -> PositionStatistics:
    """All `subtasks` have the same positions. `present` says which of them each one's prompts have."""
    names = next(iter(subtasks.values())).names
    shown = _largest_nodes(list(subtasks.values()))
    circuits, shares, means, variances = [], {}, [], []
    for name, sums in subtasks.items():
        blocks = sums.node_blocks()
        rows = np.vstack([blocks.mean(), leave_one_out(blocks)]).reshape(-1, len(names), len(graph.sources))
        rows = rows[:, :, shown].transpose(0, 2, 1)  # [all and then without each block, node, position]
        absent = np.where(np.isin(names, present[name]), 0, np.nan)
        scales = np.abs(rows).sum(axis=(1, 2), keepdims=True)
        scaled = rows / np.where(scales > 0, scales, 1)
        means.append(rows[0])
        variances.append(_variances(rows, blocks.counts))
        shares[name] = _Shares(scaled[0] + absent, _variances(scaled, blocks.counts) + absent, len(blocks.counts))
        circuits.append(_circuit(name, rows[0] + absent, variances[-1] + absent, shares[name].variances))

    whole = _circuit(None, np.tensordot(weights, means, 1), np.tensordot(weights**2, variances, 1), None)
    nodes = [graph.sources[number] for number in shown]
    return PositionStatistics(
        names=list(names),
        nodes=nodes,
        circuits=[whole, *circuits] if len(circuits) > 1 else [whole],
        largest_gap=_largest_gap(shares, nodes, names),
    )


def _largest_nodes(subtasks: Sequence[PositionSums]) -> Indices:
    sizes = np.array([np.abs(sums.nodes.sum(axis=0)).sum(axis=0) for sums in subtasks])
    largest = (sizes / np.maximum(sizes.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)).max(axis=0)
    chosen = np.argsort(-largest, kind="stable")[:SHOWN_NODES]
    return np.sort(chosen[: max(np.count_nonzero(largest), 1)])


def _variances(rows: Floats, counts: Indices) -> Floats:
    """Of `rows[0]`, where the other rows are the same figures without each block."""
    squares = deviations(rows[1:].reshape(len(counts), -1), counts) ** 2
    return np.asarray(squares.sum(axis=0).reshape(rows.shape[1:]))


def _circuit(name: str | None, scores: Floats, variances: Floats, share_variances: Floats | None) -> NodesByPosition:
    return NodesByPosition(
        subtask=name,
        scores=scores.tolist(),
        errors=np.sqrt(variances).tolist(),
        scale=np.nansum(np.abs(scores)),
        share_errors=None if share_variances is None else np.sqrt(share_variances).tolist(),
    )


def _largest_gap(shares: Mapping[str, _Shares], nodes: Sequence[str], names: Sequence[str]) -> PositionGap | None:
    """By Student's t with the fewer blocks' degrees of freedom, and Bonferroni's correction."""
    pairs, largest, largest_size = list(combinations(shares, 2)), None, ROUNDING
    for a, b in pairs:
        first, second = shares[a], shares[b]
        sizes, errors = np.abs(first.values - second.values), np.sqrt(first.variances + second.variances)
        p_values = 2 * stdtr(min(first.n_blocks, second.n_blocks) - 1, -sizes / np.maximum(errors, ROUNDING))
        sizes = np.where(p_values * sizes.size * len(pairs) < LEVEL, sizes, 0)
        if sizes.max() > largest_size:
            largest_size, at = sizes.max(), np.unravel_index(sizes.argmax(), sizes.shape)
            both, node, position = (first.values[at], second.values[at]), nodes[int(at[0])], names[int(at[1])]
            largest = PositionGap(a=a, b=b, node=node, position=position, shares=both, error=errors[at])
    return largest
