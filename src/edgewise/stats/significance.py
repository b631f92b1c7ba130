"""Tests of whether scores differ: between two subtasks, two groups of subtasks, or two conditions.

A permutation test asks whether two subtasks have the same circuit, up to scale.
With w the mean Spearman's ρ between blocks within a subtask (at least 0), and x the mean across the two,

    T = max( √(w_A · w_B) · (1 − κ (√w_A − √w_B)²),  min(w_A, w_B) ) − x.

Noise lowers x and √(w_A · w_B) alike, so T is near 0 for one circuit and above 0 for two. The p-value is the
larger of two: T permuted over blocks, which assumes equally noisy samples, and T over its jackknife error,
which does not.

Ranking is not linear, so one circuit has different expected ranks at two levels of noise, and enough edges
make that significant. The term in the curvature κ allows for it, and vanishes under equal noise. κ is measured on
the noisier subtask, whose single blocks and halves are one circuit at two levels of noise.

The test is about the circuits, so it ranks signed scores whichever K the analysis reports.

Two groups of subtasks (section 5 of the paper) and two conditions (section 6) are tested by these figures:

    groups       contrast   = min(stability within A, stability within B) − mean K across the two
    conditions   difference = stability under A − stability under B

The paper tests the first by permuting subtasks. It tests the second by a t-test on pairwise similarities, which
treats pairs that share a subtask as independent. Each also gets a test that takes its error from blocks.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise.circuits.soft import Blocks
from edgewise.errors import EdgewiseError
from edgewise.options.groups import DEFAULT, AnalysisOptions
from edgewise.stats.estimates import ROUNDING, Floats, StandardError, deviations
from edgewise.stats.results import GroupTests, StabilityTests
from edgewise.stats.similarity import (
    FEWEST_BLOCKS,
    Kernel,
    Scores,
    Similarities,
    shared_circuits,
    similarities,
    split_halves,
)
from edgewise.stats.subtasks import Subtasks, check_edges, drop_constant_blocks, merge_blocks, overlapping_pairs, pool

PERMUTATIONS = 9_999
SPEARMAN = Kernel(DEFAULT)

LEAST_CURVATURE = 0.35
HEADROOM = 1.5
"""κ is itself an estimate, from other levels of noise than the pair's, so it has a minimum and is scaled up.
It is about 0.2 for Gaussian scores, and 1 to 3 where a few edges stand far above uniform noise."""


def same_circuit_p(a: Blocks, b: Blocks, *, seed: int = 0) -> float | None:
    """The p-value, or None if either sample has constant scores or fewer than three blocks."""
    p = float(p_values([a, b], seed=seed)[0, 1])
    return None if math.isnan(p) else p


def p_values(samples: Sequence[Blocks], *, seed: int = 0) -> Floats:
    """[subtask, subtask], with 1 on the diagonal and NaN where there is no test."""
    check_edges(samples)
    result = _assuming_independence(samples, seed)
    for a, b, kept in overlapping_pairs(samples):
        disjoint = [samples[a].only(kept[0]), samples[b].only(kept[1])] if kept else None
        result[a, b] = result[b, a] = _assuming_independence(disjoint, seed)[0, 1] if disjoint else np.nan
    return result


def _assuming_independence(samples: Sequence[Blocks], seed: int) -> Floats:
    samples = [drop_constant_blocks(merge_blocks(blocks)) for blocks in samples]
    ends = np.cumsum([len(blocks.counts) for blocks in samples])
    rows = np.split(np.arange(ends[-1]), ends[:-1])  # each sample's rows of `ranks` and `rho`
    testable = [i for i in range(len(samples)) if len(rows[i]) >= FEWEST_BLOCKS]
    ranks = np.zeros((ends[-1], samples[0].scores.shape[1]), dtype=np.float32)
    for i in testable:
        ranks[rows[i]] = SPEARMAN.embed(samples[i].scores)
    rho = (ranks @ ranks.T).astype(np.float64)
    np.fill_diagonal(rho, 0)
    within = {i: rho[np.ix_(rows[i], rows[i])].sum() / math.perm(len(rows[i]), 2) for i in testable}
    kappa_of = cache(lambda i: curvature(samples[i], ranks[rows[i]], seed))
    result = np.where(np.eye(len(samples)), 1.0, np.nan)
    for a, b in combinations(testable, 2):
        both, noisier = np.concatenate([rows[a], rows[b]]), a if within[a] < within[b] else b
        result[a, b] = result[b, a] = _p_value(rho[np.ix_(both, both)], len(rows[a]), kappa_of(noisier), seed)
    return result


def _p_value(rho: Floats, n_first: int, kappa: float, seed: int) -> float:
    """`rho` is ρ between blocks, the first subtask's and then the second's, with 0 on its diagonal."""
    in_first = groupings(len(rho), n_first, seed)
    permuted = _statistic(rho, in_first, 1 - in_first, kappa)
    observed = float(permuted[0])
    all_but_one = 1 - np.eye(len(rho))
    left_out = _statistic(rho, in_first[0] * all_but_one, (1 - in_first[0]) * all_but_one, kappa)
    parts = np.split(left_out[:, None], [n_first])
    error = StandardError(deviations(part, np.ones(len(part), dtype=np.int64))[:, 0] for part in parts)
    return max(float(np.mean(permuted >= observed - ROUNDING)), error.p_above_zero(observed))


def _statistic(rho: Floats, first: Floats, second: Floats, kappa: float) -> Floats:
    """T for each row of `first` and `second`, which are [grouping, block] and 1 on a subtask's blocks."""
    ones = np.ones(len(rho))
    m, n = first @ ones, second @ ones
    with_first = first @ rho
    root_a = np.sqrt(np.maximum(np.einsum("gb,gb->g", with_first, first) / (m * (m - 1)), 0))
    root_b = np.sqrt(np.maximum(np.einsum("gb,gb->g", second @ rho, second) / (n * (n - 1)), 0))
    across = np.einsum("gb,gb->g", with_first, second) / (m * n)
    expected = root_a * root_b * (1 - kappa * (root_a - root_b) ** 2)
    return np.asarray(np.maximum(expected, np.minimum(root_a, root_b) ** 2) - across)


def curvature(blocks: Blocks, ranks: Scores, seed: int) -> float:
    """The κ that makes T zero between a subtask's single blocks and its halves. Every ρ is across a split.

    Splits agree when noise is independent across edges, which is when κ matters. Noise that edges share
    scatters them, and then hides the effect anyway, so the smallest κ is taken.
    """
    scores, kappa = blocks.scores.astype(np.float64), math.inf
    for split in split_halves(len(scores), seed):
        singles = (split / split.sum(axis=1, keepdims=True)).astype(np.float32) @ ranks
        halves = SPEARMAN.embed(split * blocks.counts @ scores)
        fine, coarse = float(singles[0] @ singles[1]), float(halves[0] @ halves[1])
        crossed = float(singles[0] @ halves[1]) * float(singles[1] @ halves[0])
        if not (0 < fine < coarse - ROUNDING and crossed > 0):
            return LEAST_CURVATURE
        shortfall = 1 - math.sqrt(crossed / (fine * coarse))
        kappa = min(kappa, HEADROOM * shortfall / (math.sqrt(coarse) - math.sqrt(fine)) ** 2)
        if kappa <= LEAST_CURVATURE:
            return LEAST_CURVATURE
    return kappa


@lru_cache(maxsize=16)
def groupings(size: int, n_first: int, seed: int) -> Floats:
    """[grouping, item]: 1 on the first group. Row 0 is as observed. Every grouping if there are few, or random ones."""
    if math.comb(size, n_first) <= PERMUTATIONS:
        result = np.eye(size)[list(combinations(range(size), n_first))].sum(axis=1)
    else:
        result = with_shuffles(np.arange(size) < n_first, PERMUTATIONS, seed).astype(np.float64)
    result.flags.writeable = False
    return np.asarray(result)


def with_shuffles(observed: NDArray[Any], count: int, seed: int) -> NDArray[Any]:
    """`observed` as the first row, above `count` random permutations of it."""
    return np.vstack([observed, np.random.default_rng(seed).permuted(np.tile(observed, (count, 1)), axis=1)])


def compare_groups(
    a: Subtasks, b: Subtasks, analysis: AnalysisOptions = DEFAULT, floor: Blocks | None = None
) -> GroupTests:
    """With a `floor`, `shared` stands for K."""
    if not a or not b:
        raise EdgewiseError("Each of the two groups needs at least one subtask.")
    similarity = similarities([*a, *b], analysis) if floor is None else shared_circuits([*a, *b], floor)
    groups = np.arange(len(a)), len(a) + np.arange(len(b))
    within = [similarity.pair_weights(group, group) for group in groups]
    across = similarity.pair_weights(*groups)
    gaps = [similarity.weighted_sum(weights) - similarity.weighted_sum(across) for weights in within]
    errors = [StandardError(similarity.deviations_of_sum(weights - across)) for weights in within]
    return GroupTests(
        within_a=similarity.mean(within[0]),
        within_b=similarity.mean(within[1]),
        across=similarity.mean(across),
        contrast=np.min(gaps),
        permutation_p=_permutation_p(similarity, len(a), analysis.seed) if np.isfinite(gaps).all() else None,
        block_p=np.max(list(map(StandardError.p_above_zero, errors, gaps))),  # both gaps must be real
        pooled_p=same_circuit_p(pool(a, "a").blocks, pool(b, "b").blocks, seed=analysis.seed),
    )


def _permutation_p(similarity: Similarities, n_first: int, seed: int) -> float:
    kept = np.ix_(similarity.defined, similarity.defined)
    weights = similarity.pair_weights()[kept]
    terms = weights * np.nan_to_num(similarity.values[kept])
    first = groupings(len(weights), int(similarity.defined[:n_first].sum()), seed)
    second = 1 - first

    def mean(rows: Floats, columns: Floats) -> Floats:
        total = (rows @ weights * columns).sum(axis=1)
        return np.asarray((rows @ terms * columns).sum(axis=1) / np.where(total > 0, total, np.nan))

    contrasts = np.minimum(mean(first, first), mean(second, second)) - mean(first, second)
    return float(np.mean(contrasts >= contrasts[0] - ROUNDING))


def compare_stability(a: Similarities, b: Similarities) -> StabilityTests:
    """The two conditions need not share their subtasks or their graph."""
    from scipy.stats import ttest_ind_from_stats

    weights_a, weights_b = a.pair_weights(), b.pair_weights()
    gap = a.weighted_sum(weights_a) - b.weighted_sum(weights_b)
    error = StandardError(a.deviations_of_sum(weights_a) + b.deviations_of_sum(weights_b))
    x, y = a.values[np.triu(weights_a) > 0], b.values[np.triu(weights_b) > 0]
    t = p = None
    if min(len(x), len(y)) >= 2 and math.hypot(x.std(), y.std()) >= ROUNDING:
        t, p = ttest_ind_from_stats(x.mean(), x.std(ddof=1), len(x), y.mean(), y.std(ddof=1), len(y))
    return StabilityTests(difference=error.interval(gap), t=t, t_test_p=p, block_p=2 * error.p_above_zero(abs(gap)))
