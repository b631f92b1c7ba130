"""Tests between two groups of subtasks (section 5 of the paper) and between two conditions (section 6).

    groups       contrast   = min(stability within A, stability within B) − mean K across the two
    conditions   difference = stability under A − stability under B

The paper tests the first by permuting subtasks. It tests the second by a t-test on pairwise similarities, which
treats pairs that share a subtask as independent. Each also gets a test that takes its error from blocks.
"""

import math

import numpy as np

from edgewise.circuits.blocks import Blocks
from edgewise.errors import EdgewiseError
from edgewise.options.groups import DEFAULT, AnalysisOptions
from edgewise.stats.jackknife import ROUNDING, StandardError
from edgewise.stats.permutation_test import groupings, same_circuit_p
from edgewise.stats.results import GroupTests, StabilityTests
from edgewise.stats.shared import shared_circuits
from edgewise.stats.similarity import Similarities, similarities
from edgewise.stats.subtasks import Floats, Subtasks, pool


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
