"""`shared`: the likeness of two subtasks' Fisher scores, beyond that of any two texts.

Some edges matter whatever the task, so the Fisher scores of unrelated tasks still correlate. The floor F is the circuit
of ordinary text. Let r(X, Y) be the mean correlation between an example of X and one of Y, in the fourth roots of
their scores. That is the product of their mean profiles (see `methods/fisher.py`), taken over distinct blocks. Then

    r(X, Y | F) = r(X, Y) − r(X, F) · r(Y, F) / r(F, F)
    shared      = r(A, B | F) / √(r(A, A | F) · r(B, B | F))

That is the partial correlation of A and B given F: 0 where they have only the floor in common, and 1 where they are as
alike as two samples of one subtask. No block is paired with itself, so noise adds nothing to any r. The root is taken
of each example's scores, so what r estimates does not change with the number of examples or of blocks.
"""

from collections.abc import Sequence

import numpy as np

from edgewise.circuits.blocks import Blocks
from edgewise.stats.jackknife import ROUNDING, StandardError, deviations
from edgewise.stats.permutation_test import FEWEST_BLOCKS
from edgewise.stats.similarity import Similarities, without_overlap
from edgewise.stats.subtasks import (
    Floats,
    Subtasks,
    blocks_of,
    check_edges,
    drop_constant_blocks,
    merge_blocks,
    probabilities,
)


def shared_circuits(subtasks: Subtasks, floor: Blocks) -> Similarities:
    """Clipped to [0, 1]. It is NaN for a subtask that has a single block, or that cannot be told from the floor."""
    return without_overlap(subtasks, lambda some: _assuming_independence(some, floor))


def _assuming_independence(subtasks: Subtasks, floor: Blocks) -> Similarities:
    samples = [drop_constant_blocks(merge_blocks(blocks)) for blocks in (*blocks_of(subtasks), floor)]
    check_edges(samples)
    correlations, size = _BlockCorrelations(samples), len(subtasks)
    figures = _given_floor(correlations.means())
    of_subtasks = [correlations.deviations(i, slice(i, i + 1)) for i in range(size)]
    of_floor = correlations.deviations(size, slice(None)).reshape(-1, size, size + 1)

    def differs_from_floor(i: int) -> bool:
        low = StandardError([of_subtasks[i][:, -1], of_floor[:, i, -1]]).interval(figures[i, -1]).low
        return bool((figures[i, -1] if low is None else low) > ROUNDING)

    defined = [differs_from_floor(i) for i in range(size)]
    np.fill_diagonal(figures, 1)
    values = np.where(np.outer(defined, defined), figures[:, :-1].clip(0, 1), np.nan)
    rows = [row[:, :-1] for row in of_subtasks]
    return Similarities(values, rows, probabilities(subtasks), (0.0, 1.0), of_floor[..., :-1])


def _given_floor(r: Floats) -> Floats:
    """[subtask, subtask + 1]: `shared` before it is clipped, and then a last column of r(X, X | F)."""
    with_floor, within_floor = r[:-1, -1], r[-1, -1] if r[-1, -1] > 0 else np.nan
    partial = r[:-1, :-1] - np.outer(with_floor, with_floor) / within_floor
    within = partial.diagonal()
    lengths = np.sqrt(np.where(within > 0, within, np.nan))
    return np.column_stack([(partial + partial.T) / 2 / np.outer(lengths, lengths), within])


class _BlockCorrelations:
    """The products between the profiles of all blocks of some samples, of which the last is the floor."""

    def __init__(self, samples: Sequence[Blocks]) -> None:
        self._counts = np.concatenate([blocks.counts for blocks in samples])
        self._sample_of = np.repeat(np.arange(len(samples)), [len(blocks.counts) for blocks in samples])
        profiles = np.vstack([blocks.profiles for blocks in samples if blocks.profiles is not None])
        gram = (profiles @ profiles.T).astype(np.float64)
        np.fill_diagonal(gram, 0)
        weights = (self._sample_of == np.arange(len(samples))[:, None]) * self._counts.astype(np.float64)
        # The first axis holds the numerator and the denominator of a weighted mean over pairs of distinct blocks.
        self._by_block = np.array([gram, 1 - np.eye(len(gram))]) @ weights.T
        self._sums = weights @ self._by_block

    def means(self, without_block: int | None = None) -> Floats:
        """r(X, Y) for every two samples."""
        sums = self._sums.copy()
        if without_block is not None:
            terms = self._counts[without_block] * self._by_block[:, without_block]
            sums[:, self._sample_of[without_block]] -= terms
            sums[:, :, self._sample_of[without_block]] -= terms
        return np.asarray(sums[0] / np.where(sums[1] > 0, sums[1], np.nan))

    def deviations(self, sample: int, rows: slice) -> Floats:
        """[block of `sample`, figure]: the jackknife's deviations of some `rows` of `_given_floor`, flattened."""
        blocks = np.flatnonzero(self._sample_of == sample)
        if len(blocks) < FEWEST_BLOCKS:
            return np.full((1, _given_floor(self.means())[rows].size), np.nan)
        figures = [_given_floor(self.means(block))[rows].flatten() for block in blocks.tolist()]
        return deviations(np.array(figures), self._counts[blocks])
