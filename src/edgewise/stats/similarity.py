"""How alike two subtasks' scores are: their similarity, its noise ceiling, and `shared`.

K is the similarity of two circuits, and stability is its mean over every two subtasks.

    stability     = Σ_{s ≠ s'} w_s w_s' K(c_s, c_s') / Σ_{s ≠ s'} w_s w_s'       as in the paper's experiments
    Definition 4  = Σ_{s, s'}  w_s w_s' K(c_s, c_s'),  with Σ w_s = 1           includes K(c_s, c_s)

Intervals are for the figure's expectation at this number of examples, and not for its noise-free value.

Each built-in K is an inner product, K(x, y) = φ(x) · φ(y), so that one matrix product gives every pair:

    spearman      φ = the ranks of x, centred, of length 1
    spearman-abs  the same, of |x|
    pearson       φ = x, centred, of length 1
    top-k         φ = 1/√k on the k edges of largest |x|, and 0 elsewhere

K does not exist for a constant vector: its φ is NaN, and so is every K that it enters.

The noise ceiling is how similar a subtask's circuit is to a fresh sample of itself, of the same size.
Split the blocks into two parts with the shares p and q of the examples, and let r be K between them. If a
part's reliability is p / (p + v), for a noise-to-signal ratio v, then r² = pq / ((p + v)(q + v)), and

    ceiling = 1 / (1 + v).

For equal halves that is Spearman and Brown's 2r / (1 + r). It is derived for Pearson's r, and approximate for other K.

`shared` is the likeness of two subtasks' Fisher scores, beyond that of any two texts.
Some edges matter whatever the task, so the Fisher scores of unrelated tasks still correlate. The floor F is the circuit
of ordinary text. Let r(X, Y) be the mean correlation between an example of X and one of Y, in the fourth roots of
their scores. That is the product of their mean profiles (see `methods/scoring.py`), taken over distinct blocks. Then

    r(X, Y | F) = r(X, Y) − r(X, F) · r(Y, F) / r(F, F)
    shared      = r(A, B | F) / √(r(A, A | F) · r(B, B | F))

That is the partial correlation of A and B given F: 0 where they have only the floor in common, and 1 where they are as
alike as two samples of one subtask. No block is paired with itself, so noise adds nothing to any r. The root is taken
of each example's scores, so what r estimates does not change with the number of examples or of blocks.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from edgewise.circuits.graph import Graph, Indices, is_large
from edgewise.circuits.hard import Mask
from edgewise.circuits.soft import Blocks
from edgewise.errors import EdgewiseError
from edgewise.options.groups import DEFAULT, AnalysisOptions
from edgewise.progress import steps
from edgewise.stats.estimates import (
    LEVEL,
    ROUNDING,
    Estimate,
    Floats,
    StandardError,
    deviations,
    leave_one_out,
    standard_errors,
)
from edgewise.stats.subtasks import (
    Subtasks,
    blocks_of,
    check_edges,
    drop_constant_blocks,
    merge_blocks,
    overlapping_pairs,
    probabilities,
    separated,
)

Scores = NDArray[np.floating[Any]]

FEWEST_BLOCKS = 3
SPLITS = 8

LOW_CEILING = 0.2
"""Below this, dividing by the ceiling magnifies error more than fivefold."""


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
    stride = max(math.isqrt(len(scores) // max(k, 1)) // 4, 1)
    some = np.abs(scores[::stride])  # their k-th is no larger than that of all
    cut = np.partition(some, -k)[-k] if k < len(some) else 0
    candidates = np.flatnonzero((scores >= cut) | (scores <= -cut) if cut else np.abs(scores) > 0)
    return candidates[np.argsort(-np.abs(scores[candidates]), kind="stable")[:k]]


def require_sampled_similarity(analysis: AnalysisOptions, graph: Graph) -> None:
    """Ranks weigh all edges alike, so a sample will do. Any other K rests on a few edges, which it would miss."""
    if is_large(graph.n_edges) and analysis.similarity not in ("spearman", "spearman-abs"):
        raise EdgewiseError(
            f"On a graph of {graph.n_edges:,} edges, similarity is estimated from a sample of them, which will not do "
            f"for {analysis.similarity_name}. Use spearman or spearman-abs, or compare two subtasks' `run.circuit`s."
        )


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
        squares = np.array([np.square(d).sum(axis=0) for d in self.deviations])
        counts = np.array([len(d) for d in self.deviations])
        parts = [(squares, counts[:, None]), (squares.T, counts)]
        if self.floor_deviations is not None:
            parts.append((np.square(self.floor_deviations).sum(axis=0), np.array(len(self.floor_deviations))))
        sizes, df = standard_errors(parts)
        reach = stdtrit(df, 1 - LEVEL / 2) * sizes
        np.fill_diagonal(reach, 0)
        low, high = (np.clip(end, *self.bounds) for end in (self.values - reach, self.values + reach))
        for (a, b), estimate in self.overlapping.items():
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
    for index, blocks in enumerate(map(merge_blocks, steps(blocks_of(subtasks), "Comparing the subtasks' scores"))):
        figures = kernel.between(kernel.embed(leave_one_out(blocks)), circuits)
        figures[:, index] = 0  # a subtask's similarity to itself has no error
        rows.append(deviations(figures, blocks.counts))
    return Similarities((values + values.T) / 2, rows, probabilities(subtasks), kernel.bounds)


def without_overlap(subtasks: Subtasks, measure: Callable[[Subtasks], Similarities]) -> Similarities:
    """`measure` all the subtasks, and then measure each two that share examples again, on disjoint blocks."""
    result, overlaps = measure(subtasks), overlapping_pairs(blocks_of(subtasks))
    result.overlapping.update(dict.fromkeys(overlaps, Estimate()))
    defined = result.defined
    for parts, places in separated(overlaps, "Comparing subtasks that share examples"):
        disjoint = measure([subtasks[number].only(kept) for number, kept in parts])
        for (a, b), (i, j) in steps(places.items(), "Comparing subtasks that share examples"):
            if defined[a] and defined[b]:
                result.overlapping[a, b] = disjoint.pair(i, j)
            _overwrite(result.deviations[a][:, b], disjoint.deviations[i][:, j], parts[i][1])
            _overwrite(result.deviations[b][:, a], disjoint.deviations[j][:, i], parts[j][1])
    for (a, b), estimate in result.overlapping.items():
        result.values[a, b] = result.values[b, a] = estimate.value
    return result


def _overwrite(of_all_blocks: Floats, of_kept: Floats, kept: Mask) -> None:
    """Each deviation goes to its own block's row, unless blocks were merged or left out on the way."""
    is_aligned = (len(of_all_blocks), len(of_kept)) == (len(kept), kept.sum())
    of_all_blocks[:] = 0
    of_all_blocks[kept if is_aligned else slice(len(of_kept))] = of_kept


def noise_ceiling(blocks: Blocks, analysis: AnalysisOptions = DEFAULT) -> float | None:
    """None with a single block, or with constant scores."""
    blocks = merge_blocks(blocks)
    if len(blocks.counts) < 2:
        return None
    kernel, scores = Kernel(analysis), blocks.scores.astype(np.float64)
    agreements, products = [], []
    for split in split_halves(len(blocks.counts), analysis.seed):
        weights = blocks.counts * split
        sizes = weights.sum(axis=1, keepdims=True)
        halves = kernel.embed(weights @ scores / sizes)
        agreements.append(kernel.between(halves[:1], halves[1:]).item())
        products.append(sizes.prod() / blocks.n**2)
    r, pq = float(np.mean(agreements)), float(np.mean(products))
    if math.isnan(r):
        return None
    return 2 / (1 + math.sqrt(1 - 4 * pq + 4 * pq / r**2)) if r > 0 else 0.0


def split_halves(n_blocks: int, seed: int) -> Floats:
    """[split, half, block]: 1 where the block is in the half. Every split if there are few, or else random ones."""
    if math.comb(n_blocks, n_blocks // 2) <= SPLITS:
        chosen = [list(half) for half in combinations(range(n_blocks), n_blocks // 2)]
    else:
        rng = np.random.default_rng(seed)
        chosen = [rng.permutation(n_blocks)[: n_blocks // 2].tolist() for _ in range(SPLITS)]
    firsts = [np.isin(np.arange(n_blocks), half) for half in chosen]
    return np.array([[first, ~first] for first in firsts], dtype=np.float64)


def shared_circuits(subtasks: Subtasks, floor: Blocks) -> Similarities:
    """Clipped to [0, 1]. It is NaN for a subtask that has a single block, or that cannot be told from the floor."""
    return without_overlap(subtasks, lambda some: _shared_if_independent(some, floor))


def _shared_if_independent(subtasks: Subtasks, floor: Blocks) -> Similarities:
    samples = [drop_constant_blocks(merge_blocks(blocks)) for blocks in (*blocks_of(subtasks), floor)]
    check_edges(samples)
    correlations, size = _BlockCorrelations(samples), len(subtasks)
    figures = _given_floor(correlations.r)
    of_subtasks, of_floor = list(map(correlations.deviations_of_row, range(size))), correlations.deviations_of_all()

    def differs_from_floor(i: int) -> bool:
        low = StandardError([of_subtasks[i][:, -1], of_floor[:, i, -1]]).interval(figures[i, -1]).low
        return bool((figures[i, -1] if low is None else low) > ROUNDING)

    defined = [differs_from_floor(i) for i in range(size)]
    np.fill_diagonal(figures, 1)
    values = np.where(np.outer(defined, defined), figures[:, :-1].clip(0, 1), np.nan)
    rows = [row[:, :-1] for row in of_subtasks]
    return Similarities(values, rows, probabilities(subtasks), (0.0, 1.0), of_floor[..., :-1])


def _given_floor(r: Floats, rows: Floats | None = None, own: Floats | None = None) -> Floats:
    """[subtask, subtask + 1]: `shared` before it is clipped, and then a last column of r(X, X | F).

    With `rows` of r(X, ·), and each one's `own` r(X, X), it is for those X in place of the subtasks.
    """
    if rows is None or own is None:
        rows, own = r[:-1], r.diagonal()[:-1]
    with_floor, within_floor = r[:-1, -1], r[-1, -1] if r[-1, -1] > 0 else np.nan
    partial = rows[:, :-1] - np.outer(rows[:, -1], with_floor) / within_floor
    within = own - rows[:, -1] ** 2 / within_floor, r.diagonal()[:-1] - with_floor**2 / within_floor
    ours, theirs = (np.sqrt(np.where(each > 0, each, np.nan)) for each in within)
    return np.column_stack([partial / np.outer(ours, theirs), within[0]])


class _BlockCorrelations:
    """The products between the profiles of distinct blocks of some samples, of which the last is the floor.

    A block's products with all the blocks of a sample add up to its one product with their sum.
    """

    def __init__(self, samples: Sequence[Blocks]) -> None:
        self._counts = [blocks.counts.astype(np.float64) for blocks in samples]
        profiles = [blocks.profiles for blocks in samples if blocks.profiles is not None]
        totals = np.array([counts @ each for counts, each in zip(self._counts, profiles, strict=True)])
        sizes, self._terms = np.array([blocks.n for blocks in samples]), list[Floats]()
        for i, counts in enumerate(steps(self._counts, "Comparing the subtasks' scores beyond the floor")):
            own = profiles[i].astype(np.float64)
            # The first axis holds the numerator and the denominator of a weighted mean over pairs of distinct blocks.
            terms = np.array([own @ totals.T, np.tile(sizes, (len(own), 1))])
            terms[:, :, i] -= counts * np.array([np.einsum("be,be->b", own, own), np.ones(len(own))])
            self._terms.append(counts[:, None] * terms)
        sums = np.stack([terms.sum(axis=1) for terms in self._terms], axis=1)
        self._sums = (sums + sums.mT) / 2
        self.r = _ratio(self._sums)

    def deviations_of_row(self, sample: int) -> Floats:
        """[block of `sample`, figure]: the jackknife's deviations of its row of `_given_floor`."""
        if len(self._counts[sample]) < FEWEST_BLOCKS:
            return np.full((1, len(self._counts)), np.nan)
        rows = self._rows_without_each_block(sample)
        figures = _given_floor(self.r, rows, rows[:, sample])
        figures[:, sample] *= 0  # a subtask's likeness to itself has no error
        return deviations(figures, self._counts[sample])

    def deviations_of_all(self) -> Floats:
        """[block of the floor, subtask, figure]: the same of all `_given_floor`, for the floor's blocks."""
        size, r = len(self._counts) - 1, self.r.copy()
        if len(self._counts[-1]) < FEWEST_BLOCKS:
            return np.full((1, size, size + 1), np.nan)
        figures = []
        for row in self._rows_without_each_block(size):
            r[-1] = r[:, -1] = row
            figures.append(_given_floor(r).flatten())
        return deviations(np.array(figures), self._counts[-1]).reshape(-1, size, size + 1)

    def _rows_without_each_block(self, sample: int) -> Floats:
        """[block of `sample`, sample]: its row of r."""
        sums = self._sums[:, sample, None] - self._terms[sample]
        sums[:, :, sample] -= self._terms[sample][:, :, sample]
        return _ratio(sums)


def _ratio(sums: Floats) -> Floats:
    return np.asarray(sums[0] / np.where(sums[1] > 0, sums[1], np.nan))


def corrected(similarity: float | None, ceiling: float | None) -> float | None:
    """K over the pair's noise ceiling. It is approximate, and withheld where the ceiling is low."""
    if similarity is None or ceiling is None or ceiling < LOW_CEILING:
        return None
    return min(max(similarity / ceiling, -1.0), 1.0)


def pair_ceiling(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else math.sqrt(a * b)
