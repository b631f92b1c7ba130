"""K, the similarity of two circuits, for every two subtasks; and stability, which is its mean.

    stability     = Σ_{s ≠ s'} w_s w_s' K(c_s, c_s') / Σ_{s ≠ s'} w_s w_s'       as in the paper's experiments
    Definition 4  = Σ_{s, s'}  w_s w_s' K(c_s, c_s'),  with Σ w_s = 1           includes K(c_s, c_s)

Intervals are for the figure's expectation at this number of examples, and not for its noise-free value.

Each built-in K is an inner product, K(x, y) = φ(x) · φ(y), so that one matrix product gives every pair:

    spearman      φ = the ranks of x, centred, of length 1
    spearman-abs  the same, of |x|
    pearson       φ = x, centred, of length 1
    top-k         φ = 1/√k on the k edges of largest |x|, and 0 elsewhere

K does not exist for a constant vector: its φ is NaN, and so is every K that it enters.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise.circuits.graph import Indices
from edgewise.errors import EdgewiseError
from edgewise.options.groups import DEFAULT, AnalysisOptions
from edgewise.stats.estimates import Estimate
from edgewise.stats.jackknife import StandardError, deviations, leave_one_out
from edgewise.stats.overlap import Mask, overlapping_pairs
from edgewise.stats.subtasks import Floats, Subtasks, blocks_of, check_edges, merge_blocks, probabilities

Scores = NDArray[np.floating[Any]]


def ranks(scores: Scores) -> Floats:
    """`scipy.stats.rankdata` without its slow stable sort, which is of no use when ties share a rank."""
    order = np.argsort(scores)
    ordered = scores[order]
    bounds = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    result = np.empty(len(scores))
    result[order] = np.repeat((bounds[:-1] + bounds[1:] + 1) / 2, np.diff(bounds))
    return result


def top_k(scores: Scores, k: int) -> Indices:
    """The k entries of largest magnitude, largest first. Ties go to the earlier, and zeros are left out."""
    sizes = np.abs(scores)
    cut = np.partition(sizes, -k)[-k] if k < len(sizes) else 0
    candidates = np.flatnonzero((sizes >= cut) & (sizes > 0))
    return candidates[np.argsort(-sizes[candidates], kind="stable")[:k]]


class Kernel:
    """The K that an analysis uses."""

    def __init__(self, analysis: AnalysisOptions) -> None:
        self.kind, self.top = analysis.similarity, analysis.top
        self.bounds = (-np.inf, np.inf) if callable(self.kind) else (0.0 if self.kind == "top-k" else -1.0, 1.0)

    def embed(self, vectors: Iterable[Scores]) -> Floats:
        """φ of each vector: [vector, edge]."""
        return np.array([self.features(vector) for vector in vectors])

    def features(self, scores: Scores) -> Floats:
        scores = np.abs(scores) if self.kind == "spearman-abs" else scores
        if not scores.min() < scores.max():
            return np.full(len(scores), np.nan)
        if callable(self.kind):
            return scores.astype(np.float64)
        if self.kind == "top-k":
            features = np.zeros(len(scores))
            features[top_k(scores, self.top)] = 1
        else:
            features = scores.astype(np.float64) if self.kind == "pearson" else ranks(scores)
            features -= features.mean()
        return features / np.linalg.norm(features)

    def between(self, left: Floats, right: Floats) -> Floats:
        """K of every row of `left` with every row of `right`, both from `embed`."""
        if not callable(self.kind):
            # Rounding keeps an exact tie with α, such as 120 of 200 edges against 0.6, on the right side.
            return np.asarray(np.clip(left @ right.T, *self.bounds).round(12))
        values = [[np.nan if np.isnan(x[0] + y[0]) else _one_number(self.kind(x, y)) for y in right] for x in left]
        return np.where(np.isfinite(values), values, np.nan)


def _one_number(value: Any) -> float:
    if not hasattr(value, "__float__") or np.ndim(value):
        raise EdgewiseError(f"A similarity function must return one number, not a {type(value).__name__}.")
    return float(value)


@dataclass(frozen=True, eq=False)
class Similarities:
    """K or `shared` for every two subtasks, with the jackknife's deviations, which give errors."""

    values: Floats  # [subtask, subtask]
    deviations: list[Floats]  # for each subtask, [block, subtask]: those of its row of `values`
    weights: Floats
    bounds: tuple[float, float]
    floor_deviations: Floats | None = None  # for `shared`, [block of the floor, subtask, subtask]
    overlapping: dict[tuple[int, int], Estimate] = field(default_factory=dict)  # the pairs that share examples

    @property
    def defined(self) -> Mask:
        return np.isfinite(self.values.diagonal())

    def pair(self, a: int, b: int) -> Estimate:
        a, b = min(a, b), max(a, b)
        if (a, b) in self.overlapping:
            return self.overlapping[a, b]
        of_floor = [] if self.floor_deviations is None else [self.floor_deviations[:, a, b]]
        error = StandardError([self.deviations[a][:, b], self.deviations[b][:, a], *of_floor])
        return error.interval(self.values[a, b], self.bounds)

    def intervals(self) -> tuple[Floats, Floats]:
        """The lower and upper ends for every pair."""
        low, high = self.values.copy(), self.values.copy()
        for a, b in combinations(range(len(low)), 2):
            estimate = self.pair(a, b)
            low[a, b] = low[b, a] = estimate.low
            high[a, b] = high[b, a] = estimate.high
        return low, high

    def pair_weights(self, *groups: Indices, with_self: bool = False) -> Floats:
        """The probability of each pair that has a K: among all subtasks, or from one of two `groups` to the other."""
        everyone = np.arange(len(self.weights))
        rows, columns = (self.weights * np.isin(everyone, group) for group in groups or (everyone, everyone))
        weights = np.outer(rows, columns) * np.isfinite(self.values)
        if not with_self:
            np.fill_diagonal(weights, 0)
        return np.asarray(weights / (weights.sum() or 1))

    def weighted_sum(self, weights: Floats) -> float:
        """Σ weights · K, or NaN if there are no terms."""
        used = weights != 0
        return float(weights[used] @ self.values[used]) if used.any() else np.nan

    def deviations_of_sum(self, weights: Floats) -> list[Floats]:
        """The deviations of `weighted_sum`, for each subtask or floor that it depends on."""
        rows = weights + weights.T
        np.fill_diagonal(rows, 0)
        parts = [d[:, row != 0] @ row[row != 0] for d, row in zip(self.deviations, rows, strict=True)]
        if self.floor_deviations is not None:
            parts.append(self.floor_deviations[:, rows != 0] @ rows[rows != 0] / 2)
        return [part for part in parts if part.any()]

    def mean(self, weights: Floats) -> Estimate:
        return StandardError(self.deviations_of_sum(weights)).interval(self.weighted_sum(weights), self.bounds)

    def stability(self) -> Estimate:
        return self.mean(self.pair_weights())

    def definition_4(self) -> Estimate:
        return self.mean(self.pair_weights(with_self=True))


def similarities(subtasks: Subtasks, analysis: AnalysisOptions = DEFAULT) -> Similarities:
    check_edges(blocks_of(subtasks))
    return without_overlap(subtasks, lambda some: _assuming_independence(some, Kernel(analysis)))


def _assuming_independence(subtasks: Subtasks, kernel: Kernel) -> Similarities:
    # Unlike a matrix product, `np.average` sums every edge in the same order, so that tied edges stay tied.
    circuits = kernel.embed(np.average(b.scores, 0, b.counts.astype(np.float64)) for b in blocks_of(subtasks))
    values, rows = kernel.between(circuits, circuits), []
    for index, blocks in enumerate(map(merge_blocks, blocks_of(subtasks))):
        figures = kernel.between(kernel.embed(leave_one_out(blocks)), circuits)
        figures[:, index] = 0  # a subtask's similarity to itself has no error
        rows.append(deviations(figures, blocks.counts))
    return Similarities((values + values.T) / 2, rows, probabilities(subtasks), kernel.bounds)


def without_overlap(subtasks: Subtasks, measure: Callable[[Subtasks], Similarities]) -> Similarities:
    """`measure` all the subtasks, and then measure each two that share examples again, on disjoint blocks."""
    result = measure(subtasks)
    for a, b, kept in overlapping_pairs(blocks_of(subtasks)):
        estimate = Estimate()
        if kept:
            disjoint = measure([subtasks[a].only(kept[0]), subtasks[b].only(kept[1])])
            if result.defined[[a, b]].all():
                estimate = disjoint.pair(0, 1)
            _overwrite(result.deviations[a][:, b], disjoint.deviations[0][:, 1], kept[0])
            _overwrite(result.deviations[b][:, a], disjoint.deviations[1][:, 0], kept[1])
        result.overlapping[a, b] = estimate
        result.values[a, b] = result.values[b, a] = estimate.value
    return result


def _overwrite(of_all_blocks: Floats, of_kept: Floats, kept: Mask) -> None:
    """Each deviation goes to its own block's row, unless blocks were merged or left out on the way."""
    is_aligned = (len(of_all_blocks), len(of_kept)) == (len(kept), kept.sum())
    of_all_blocks[:] = 0
    of_all_blocks[kept if is_aligned else slice(len(of_kept))] = of_kept
