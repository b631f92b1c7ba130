"""The noise ceiling: how similar a subtask's circuit is to a fresh sample of itself, of the same size.

Split the blocks into two parts with the shares p and q of the examples, and let r be K between them. If a
part's reliability is p / (p + v), for a noise-to-signal ratio v, then r² = pq / ((p + v)(q + v)), and

    ceiling = 1 / (1 + v).

For equal halves that is Spearman and Brown's 2r / (1 + r). It is derived for Pearson's r, and approximate for other K.
"""

import math
from itertools import combinations

import numpy as np

from edgewise.circuits.blocks import Blocks
from edgewise.options.groups import DEFAULT, AnalysisOptions
from edgewise.stats.similarity import Kernel
from edgewise.stats.subtasks import Floats, merge_blocks

SPLITS = 8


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
