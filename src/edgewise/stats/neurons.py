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
from edgewise.stats.estimates import LEVEL, Estimate, Floats
from edgewise.stats.similarity import split_halves, top_k
from edgewise.stats.verdicts import LEAST_KEPT, HeldOut, Shares, p_against, total

SAME_MLPS = 0.5
"""Two subtasks that have less in common than this differ in their MLPs already, so their neurons are not tested."""
_TOP = 100


class NeuronScore(Record):
    neuron: str
    score: float


class NeuronKnockouts(Record):
    """What knocking out top neurons does to one subtask's `n` held-out examples."""

    n: int
    own: Estimate
    other: Estimate


class NeuronPair(Record):
    names: tuple[str, str]
    same_mlps: float
    overlap: Number
    ceiling: Number
    damage: IfPresent[tuple[NeuronKnockouts, NeuronKnockouts]] = None
    dissociation: IfPresent[Estimate] = None


class NeuronSummary(Record):
    count: int
    top: list[NeuronScore]
    """The whole task's largest."""
    by_subtask: dict[str, list[NeuronScore]]
    compared: int
    """How many of each subtask's top neurons `pairs` is about."""
    pairs: list[NeuronPair]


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


class Distances(NamedTuple):
    """How far each knockout moved the prediction on each of one subtask's held-out examples."""

    n: int
    examples: HeldOut
    own: Floats
    other: Floats


def with_knockouts(pair: NeuronPair, *sides: Distances) -> NeuronPair:
    def damage(side: Distances) -> NeuronKnockouts:
        own, other = (total(side.examples.share_of_corruption(each)) for each in (side.own, side.other))
        return NeuronKnockouts(n=side.n, own=own, other=other)

    dissociation = total(*(side.examples.share_of_corruption((side.own - side.other) / 2) for side in sides))
    return pair.model_copy(update={"damage": tuple(map(damage, sides)), "dissociation": dissociation})


def clearest(pairs: Sequence[NeuronPair], margin: float) -> tuple[NeuronPair, bool] | None:
    """The pair that differs most, with True; or if none surely does, the most alike, with False.

    One pair is picked from many, so its test has Bonferroni's correction. To be alike, each one's neurons must also do
    at least half of its job, and the other's nearly as much.
    """
    tested = [(pair, d) for pair in pairs if (d := pair.dissociation) and d.high is not None]
    sure = [(d.value or 0, pair) for pair, d in tested if p_against(d, margin) * len(tested) <= LEVEL]
    sure.sort(key=lambda each: each[0])
    if sure and sure[-1][0] > margin:
        return sure[-1][1], True

    def is_served_by_both(side: NeuronKnockouts) -> bool:
        return (side.own.value or 0) >= LEAST_KEPT and (side.own.value or 0) - (side.other.value or 0) < margin

    return next(((pair, False) for _, pair in sure if all(map(is_served_by_both, pair.damage or ()))), None)
