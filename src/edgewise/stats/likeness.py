"""How alike two checkpoints' scores are, when both were scored on the same examples.

Scores from the same examples have their noise in common, which would pass for likeness. So the blocks of examples are
split into two halves, and Spearman's ρ is only ever taken across the split:

    L(A, B)   = ½ (ρ(A₀, B₁) + ρ(A₁, B₀))
    corrected = L(A, B) / √(L(A, A) · L(B, B))

L(A, A) is what noise alone leaves of a checkpoint's likeness to itself. The pairing still helps: the same noise lowers
all three terms, so it largely cancels in `corrected`, which is exactly 1 between copies. Intervals are the jackknife's.
"""

import numpy as np

from edgewise.options.groups import DEFAULT
from edgewise.stats.estimates import Estimate
from edgewise.stats.jackknife import StandardError, deviations
from edgewise.stats.paired import block_weights, independent
from edgewise.stats.similarity import Kernel, Scores
from edgewise.stats.subtasks import Floats, Subtasks

_MOST_GROUPS = 10
_SPEARMAN = Kernel(DEFAULT)


class Likeness(Estimate):
    corrected: Estimate


class SplitCircuit:
    """A circuit's ranks on each half of its examples. With a single block it has no halves, and no likeness."""

    def __init__(self, subtasks: Subtasks) -> None:
        sums, weights = _grouped(independent(subtasks))
        self._weights = [weights[0::2], weights[1::2]] if len(weights) > 1 else []
        # Row 0 is the whole half. Each later row leaves out one group. Ranks need no division by the weight.
        self._ranks = [
            _SPEARMAN.embed([half.sum(0), *(np.delete(half, i, 0).sum(0) for i in range(len(half)))])
            for half in ([sums[0::2], sums[1::2]] if self._weights else [])
        ]

    def likeness(self, other: "SplitCircuit") -> Likeness:
        """`other` must have been scored on the same blocks of examples."""
        if not self._ranks:
            return Likeness(corrected=Estimate())
        across, ours, theirs = self._across(other), self._across(self), other._across(other)
        corrected = across / np.sqrt(np.where((ours > 0) & (theirs > 0), ours * theirs, np.nan))
        return Likeness(**dict(self._estimate(across)), corrected=self._estimate(corrected))

    def likeness_to(self, scores: Scores) -> float:
        """To a circuit from other examples. Like L, it is from half of ours at a time."""
        ranks = _SPEARMAN.features(scores)
        return float(np.mean([half[0] @ ranks for half in self._ranks])) if self._ranks else np.nan

    def _across(self, other: "SplitCircuit") -> Floats:
        """L, and then L without each group of the first half, and without each group of the second."""
        (a0, a1), (b0, b1) = self._ranks, other._ranks
        return np.concatenate([a0 @ b1[0] + b0 @ a1[0], a1[1:] @ b0[0] + b1[1:] @ a0[0]]) / 2

    def _estimate(self, figures: Floats) -> Estimate:
        halves = zip(np.split(figures[1:, None], [len(self._weights[0])]), self._weights, strict=True)
        error = StandardError(deviations(left_out, weights)[:, 0] for left_out, weights in halves)
        return error.interval(float(figures[0].clip(-1, 1).round(12)), (-1, 1))


def _grouped(subtasks: Subtasks) -> tuple[Floats, Floats]:
    """The blocks' weighted scores, summed into a few groups that each mix the subtasks; and the groups' weights."""
    weights, most = block_weights(subtasks), max(len(each.blocks.counts) for each in subtasks)
    n_groups = min(_MOST_GROUPS, most if most >= 4 else len(weights))
    groups, sums = np.arange(len(weights)) % n_groups, np.zeros((n_groups, subtasks[0].blocks.scores.shape[1]))
    rows = (row for each in subtasks for row in each.blocks.scores)
    for group, weight, row in zip(groups, weights, rows, strict=True):
        sums[group] += weight * row
    return sums, np.bincount(groups, weights).astype(float)
