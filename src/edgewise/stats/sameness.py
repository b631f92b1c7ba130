"""The test of "these two subtasks have the same circuit, up to scale".

With w the mean Spearman's ρ between blocks within a subtask (at least 0), and x the mean across the two,

    T = √(w_A · w_B) · (1 − ALLOWANCE · (√w_A − √w_B)²) − x.

Noise lowers x and √(w_A · w_B) alike, so T is near 0 for one circuit and above 0 for two. The p-value is the
larger of two: T permuted over blocks, which is exact when the two samples are equally noisy, and T over its
jackknife error, which does not need them to be.

The test is about the circuits, so it ranks signed scores whichever K the analysis reports.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

import numpy as np

from edgewise.circuits.blocks import Blocks
from edgewise.stats.cells import Floats, check_edges, merge
from edgewise.stats.jackknife import ROUNDING, deviations, spread
from edgewise.stats.kernels import Kernel
from edgewise.stats.plain import number
from edgewise.stats.settings import DEFAULT

FEWEST_BLOCKS = 3
PERMUTATIONS = 9_999

ALLOWANCE = 0.5
"""Ranking is not linear, so one circuit has slightly different expected ranks at two levels of noise, and
enough edges make that significant. The gap is of second order in the mismatch: its factor is about 0.2 when
ranks follow the signs of Gaussian scores, and larger under heavy tails. Equal noise gets no allowance."""


def same_circuit(a: Blocks, b: Blocks, *, seed: int = 0) -> float | None:
    """The p-value, or None if either has constant scores or fewer than three blocks."""
    return number(p_values([a, b], seed=seed)[0, 1])


def p_values(samples: Sequence[Blocks], *, seed: int = 0) -> Floats:
    """[subtask, subtask], with 1 on the diagonal and NaN where `same_circuit` gives None."""
    check_edges(samples)
    samples = [merge(blocks) for blocks in samples]
    starts = np.cumsum([0, *(len(blocks.counts) for blocks in samples)])
    features = np.empty((starts[-1], samples[0].scores.shape[1]), dtype=np.float32)
    for start, blocks in zip(starts, samples, strict=False):
        features[start : start + len(blocks.counts)] = Kernel(DEFAULT).embed(blocks.scores)
    gram = (features @ features.T).astype(np.float64)
    # A constant block says nothing about the order of edges, so it is left out.
    usable = np.flatnonzero(np.isfinite(gram.diagonal()))
    members = np.split(usable, np.searchsorted(usable, starts[1:-1]))
    np.fill_diagonal(gram, 0)
    result = np.eye(len(samples))
    for a, b in combinations(range(len(samples)), 2):
        both = np.concatenate([members[a], members[b]])
        result[a, b] = result[b, a] = p_value(gram[np.ix_(both, both)], len(members[a]), seed)
    return result


def p_value(gram: Floats, n_first: int, seed: int) -> float:
    """`gram` is ρ between blocks, the first subtask's and then the second's, with 0 on its diagonal."""
    if min(n_first, len(gram) - n_first) < FEWEST_BLOCKS:
        return math.nan
    first = (np.arange(len(gram)) < n_first).astype(np.float64)[None]
    observed = statistic(gram, first, 1 - first).item()

    dealt = deals(len(gram), n_first, seed)
    permuted = float(np.mean(statistic(gram, dealt, 1 - dealt) >= observed - ROUNDING))

    kept = 1 - np.eye(len(gram))
    deleted = statistic(gram, first * kept, (1 - first) * kept)[:, None]
    error = spread(
        deviations(part, np.ones(len(part), dtype=np.int64))[:, 0] for part in np.split(deleted, [n_first])
    )
    return max(permuted, error.p_above_zero(observed))


def statistic(gram: Floats, first: Floats, second: Floats) -> Floats:
    """T for each row of `first` and `second`, which are [deal, block] and 1 on a subtask's blocks."""
    ones = np.ones(len(gram))
    m, n = first @ ones, second @ ones
    reached = first @ gram
    root_a = np.sqrt(np.maximum(np.einsum("db,db->d", reached, first) / (m * (m - 1)), 0))
    root_b = np.sqrt(np.maximum(np.einsum("db,db->d", second @ gram, second) / (n * (n - 1)), 0))
    across = np.einsum("db,db->d", reached, second) / (m * n)
    return np.asarray(root_a * root_b * (1 - ALLOWANCE * (root_a - root_b) ** 2) - across)


@lru_cache(maxsize=16)
def deals(size: int, n_first: int, seed: int) -> Floats:
    """[deal, item]: ways to put `n_first` items first, from the observed one on. All of them, if few."""
    observed = (np.arange(size) < n_first).astype(np.float64)
    if math.comb(size, n_first) <= PERMUTATIONS:
        chosen = np.array(list(combinations(range(size), n_first)))
        result = np.zeros((len(chosen), size))
        np.put_along_axis(result, chosen, 1, axis=1)
    else:
        shuffled = np.random.default_rng(seed).permuted(np.tile(observed, (PERMUTATIONS, 1)), axis=1)
        result = np.vstack([observed, shuffled])
    result.flags.writeable = False
    return result
