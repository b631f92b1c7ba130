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
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

from edgewise.circuits.hard import Mask
from edgewise.circuits.soft import Blocks
from edgewise.errors import EdgewiseError
from edgewise.options.groups import DEFAULT, AnalysisOptions
from edgewise.progress import step, steps
from edgewise.stats.estimates import ROUNDING, Floats, StandardError, deviations, standard_errors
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
from edgewise.stats.subtasks import (
    Pair,
    Subtasks,
    check_edges,
    drop_constant_blocks,
    merge_blocks,
    overlapping_pairs,
    pool,
    separated,
)

PERMUTATIONS = 9_999
SPEARMAN = Kernel(DEFAULT)
_PAIRS_AT_ONCE, _GROUPINGS_AT_ONCE = 128, 250  # so that their statistics stay in the cache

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
    overlaps = overlapping_pairs(samples)
    result = _assuming_independence(
        samples, (x for x in combinations(range(len(samples)), 2) if x not in overlaps), seed
    )
    for parts, places in separated(overlaps, "Testing subtasks that share examples"):
        found = _assuming_independence([samples[number].only(kept) for number, kept in parts], places.values(), seed)
        for (a, b), (i, j) in places.items():
            result[a, b] = result[b, a] = found[i, j]
    return result


def _assuming_independence(samples: Sequence[Blocks], pairs: Iterable[Pair], seed: int) -> Floats:
    """Pairs with the same numbers of blocks are permuted in the same ways, and so are tested together."""
    samples = [drop_constant_blocks(merge_blocks(blocks)) for blocks in samples]
    sizes, by_sizes = [len(blocks.counts) for blocks in samples], defaultdict[Pair, list[Pair]](list)
    for a, b in pairs:
        if min(sizes[a], sizes[b]) >= FEWEST_BLOCKS:
            by_sizes[sizes[a], sizes[b]].append((a, b))
    result = np.where(np.eye(len(samples)), 1.0, np.nan)
    if not by_sizes:
        return result

    rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])  # each sample's rows of `ranks` and `rho`
    ranks = np.zeros((sum(sizes), samples[0].scores.shape[1]), dtype=np.float32)
    testable = [i for i, size in enumerate(sizes) if size >= FEWEST_BLOCKS]
    for i in steps(testable, "Ranking each block's scores"):
        ranks[rows[i]] = SPEARMAN.embed(samples[i].scores)
    with step("Correlating the blocks"):
        rho = ranks @ ranks.T
    np.fill_diagonal(rho, 0)
    within = {i: rho[np.ix_(rows[i], rows[i])].sum(dtype=np.float64) / math.perm(sizes[i], 2) for i in testable}
    kappa_of = cache(lambda i: curvature(samples[i], ranks[rows[i]], seed))
    batches = [each[i : i + _PAIRS_AT_ONCE] for each in by_sizes.values() for i in range(0, len(each), _PAIRS_AT_ONCE)]
    for batch in steps(batches, "Testing whether each two subtasks' scores differ"):
        both = np.array([np.concatenate([rows[a], rows[b]]) for a, b in batch])
        kappas = np.array([kappa_of(a if within[a] < within[b] else b) for a, b in batch])
        blocks, (first, second) = rho[both[:, :, None], both[:, None]].astype(np.float64), np.transpose(batch)
        result[first, second] = result[second, first] = _p_values(blocks, sizes[first[0]], kappas, seed)
    return result


def _p_values(rho: Floats, m: int, kappa: Floats, seed: int) -> Floats:
    """`rho` is [pair, block, block], with the first subtask's `m` blocks before the second's, and 0 on its diagonal."""
    size = rho.shape[1]
    n, all_but_one = size - m, np.vstack([np.ones(size), 1 - np.eye(size)])
    first, second = all_but_one * (np.arange(size) < m), all_but_one * (np.arange(size) >= m)
    sums = ((x @ rho * y).sum(axis=2).T for x, y in ((first, first), (second, second), (first, second)))
    figures = _statistic(*sums, m=first.sum(axis=1, keepdims=True), n=second.sum(axis=1, keepdims=True), kappa=kappa)
    observed, parts = figures[0], np.split(figures[1:], [m])
    errors, df = standard_errors([(np.square(deviations(x, np.ones(len(x)))).sum(axis=0), len(x)) for x in parts])

    # The sum within a first group is linear in ρ, so one product gives it for many groupings of many pairs.
    in_first, are_together = groupings(size, m, seed), _together(size, m, seed)
    of_two_blocks, of_block = 2 * rho[:, *np.triu_indices(size, 1)].T, rho.sum(axis=2).T
    total, as_large = of_block.sum(axis=0), np.zeros(len(rho))
    for start in range(0, len(in_first), _GROUPINGS_AT_ONCE):
        some = slice(start, start + _GROUPINGS_AT_ONCE)
        within = are_together[some].astype(np.float64) @ of_two_blocks
        across = in_first[some] @ of_block - within
        permuted = _statistic(within, total - within - 2 * across, across, m=m, n=n, kappa=kappa)
        as_large += np.count_nonzero(permuted >= observed - ROUNDING, axis=0)
    return np.asarray(np.maximum(as_large / len(in_first), stdtr(df, -observed / np.maximum(errors, ROUNDING))))


def _statistic(*sums: Floats, m: Floats | int, n: Floats | int, kappa: Floats) -> Floats:
    """T, from the sums of ρ within a group of m blocks, within one of n, and across. Each is [grouping, pair]."""
    a, b = np.maximum(sums[0] * (1 / (m * (m - 1))), 0), np.maximum(sums[1] * (1 / (n * (n - 1))), 0)
    root = np.sqrt(a * b)
    expected = root * (1 - kappa * (a + b - 2 * root))
    return np.asarray(np.maximum(expected, np.minimum(a, b)) - sums[2] * (1 / (m * n)))


@lru_cache(maxsize=16)
def _together(size: int, n_first: int, seed: int) -> Mask:
    """[grouping, two items]: whether both are in the first group."""
    in_first, (i, j) = groupings(size, n_first, seed).astype(bool), np.triu_indices(size, 1)
    return np.ascontiguousarray(in_first[:, i] & in_first[:, j])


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
