"""How far two subtasks use the same neurons.

    same MLPs  = Σ over MLPs of the lesser of the two subtasks' shares, where an MLP's share is that of its neurons
    overlap    = the share of the top neurons of half of A's blocks that are also those of the other half of B's
    ceiling    = √(the same between A's own two halves · that between B's)

So the overlap of two subtasks that use the same neurons is about their ceiling, however noisy their scores are.
The test is to knock out each one's top neurons on held-out examples of both. Damage and D are those of verdicts.py.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.neurons import NeuronNames
from edgewise.circuits.soft import Blocks
from edgewise.records import IfPresent, Number, Record
from edgewise.stats.estimates import Estimate, Floats
from edgewise.stats.results import Verdict
from edgewise.stats.similarity import split_halves, top_k
from edgewise.stats.verdicts import LEAST_KEPT, Shares

SAME_MLPS = 0.5
"""Two subtasks that have less in common than this differ in their MLPs already, so their neurons are not tested."""
_TOP = 100


class NeuronScore(Record):
    neuron: str
    score: float


class NeuronPair(Record):
    names: tuple[str, str]
    same_mlps: float
    """How much of their neurons' scores the two subtasks have in the same MLPs."""
    overlap: Number
    """The share of their top neurons that they have in common."""
    ceiling: Number
    """The overlap of two samples of one subtask."""


class NeuronKnockout(Record):
    of: str | None
    """The subtask whose top neurons were knocked out, or null for the whole task."""
    on: str | None
    """The subtask whose `n` held-out examples were run."""
    n: int
    damage: Estimate


class NeuronSummary(Record):
    count: int
    top: list[NeuronScore]
    """The whole task's largest."""
    by_subtask: dict[str, list[NeuronScore]]
    compared: int
    """How many top neurons are compared and knocked out."""
    pairs: list[NeuronPair]
    knockouts: list[NeuronKnockout]
    """Of the two subtasks that use the same MLPs and share the fewest neurons, or else of the whole task."""
    dissociation: IfPresent[Estimate] = None
    """D for those two subtasks."""

    def damage(self, of: str | None, on: str | None) -> Estimate:
        return next(each.damage for each in self.knockouts if (each.of, each.on) == (of, on))


def how_many(names: NeuronNames) -> int:
    """A mixture may have so few experts that any two subtasks' top 100 would be the same."""
    return min(_TOP, max(len(names) // 10, 1))


class Usage(NamedTuple):
    """Which neurons one subtask uses."""

    by_mlp: Floats
    halves: Sequence[tuple[Indices, Indices]]
    """For several ways to split its blocks in two, the top neurons of each half."""

    @staticmethod
    def of(blocks: Blocks, shares: Shares, names: NeuronNames, seed: int) -> "Usage":
        splits = split_halves(len(blocks.counts), seed) if len(blocks.counts) > 1 else ()
        means = ((blocks.counts * split).astype(np.float32) @ blocks.scores for split in splits)
        halves = [(top_k(first, how_many(names)), top_k(second, how_many(names))) for first, second in means]
        return Usage(np.array([shares.mean[span].sum() for span in names.spans.values()], float), halves)

    def overlap(self, other: "Usage") -> float:
        """NaN with a single block. Opposite halves are compared, since two wordings of a fact lie in like blocks."""
        both = zip(self.halves, other.halves, strict=False)
        crossed = [(x, y) for ours, theirs in both for x, y in zip(ours, theirs[::-1], strict=True)]
        return fmean(np.isin(x, y).sum() / max(len(x), len(y), 1) for x, y in crossed) if crossed else np.nan


def compare_usage(names: tuple[str, str], a: Usage, b: Usage) -> NeuronPair:
    same_mlps, ceiling = float(np.minimum(a.by_mlp, b.by_mlp).sum()), (a.overlap(a) * b.overlap(b)) ** 0.5
    return NeuronPair(names=names, same_mlps=same_mlps, overlap=a.overlap(b), ceiling=ceiling)


def least_shared(neurons: NeuronSummary) -> NeuronPair | None:
    """The pair that was knocked out, or else that of least overlap among those that use the same MLPs."""
    tested = {each.of for each in neurons.knockouts}
    same = [pair for pair in neurons.pairs if pair.same_mlps >= SAME_MLPS and pair.overlap is not None]
    by_overlap = min(same, key=lambda pair: pair.overlap or 0, default=None)
    return next((pair for pair in neurons.pairs if {*pair.names} == tested), by_overlap)


def judge_neurons(neurons: NeuronSummary, pair: NeuronPair, margin: float) -> Verdict:
    """To be alike, each one's neurons must also do at least half of its job, and the other's nearly as much."""
    if not (d := neurons.dissociation) or d.low is None or d.high is None:
        return "untested"
    if d.low > margin:
        return "different"

    def is_served_by_both(name: str, other: str) -> bool:
        by_own, by_other = (neurons.damage(each, name).value or 0 for each in (name, other))
        return by_own >= LEAST_KEPT and by_own - by_other < margin

    is_alike = d.high < margin and is_served_by_both(*pair.names) and is_served_by_both(*pair.names[::-1])
    return "alike" if is_alike else "too noisy"
