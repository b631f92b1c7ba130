"""The double dissociation of two subtasks, from the distances that knockouts gave on held-out examples.

    damage(S, X) = mean over X of TV(clean, S knocked out) / mean over X of TV(clean, corrupted)
    D            = ½ [damage(A's edges, A) − damage(A's edges, B) + damage(B's edges, B) − damage(B's edges, A)]

D is 0 where one subtask is merely more fragile than the other, or one set of edges merely more important. Each figure
is a ratio of two means, whose standard error is taken to first order, over the examples that share no prompt.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.stats.estimates import Estimate
from edgewise.stats.jackknife import StandardError
from edgewise.stats.pair_tests import Alone, Knockout, PairTest, Side
from edgewise.stats.subtasks import Floats

FEWEST_EXAMPLES = 3
"""With fewer independent examples to test on, a figure gets no interval."""
_LEAST_DISTANCE = 0.01
"""A corruption that moves the prediction by less than this leaves the answer as it was, and so shows no circuit."""


class Outcome(NamedTuple):
    """One run, on each held-out example of a subtask."""

    distances: Floats
    are_right: Floats


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A subtask's held-out examples."""

    corrupted: Floats
    """How far the corruption moves each one's prediction."""
    clusters: Indices
    """Examples are independent of each other only if this differs."""

    def share_of_corruption(self, distances: Floats) -> "Ratio":
        total, n = self.corrupted.sum(), len(np.unique(self.clusters))
        if total <= _LEAST_DISTANCE * len(self.corrupted):
            return Ratio(np.nan, np.full(2, np.nan))
        value = float(distances.sum() / total)
        if n < FEWEST_EXAMPLES:
            return Ratio(value, np.full(2, np.nan))
        residuals = np.bincount(np.unique(self.clusters, return_inverse=True)[1], distances - value * self.corrupted)
        return Ratio(value, residuals / total * np.sqrt(n / (n - 1)))

    def knockout(self, outcome: Outcome) -> Knockout:
        return Knockout(damage=total(self.share_of_corruption(outcome.distances)), accuracy=accuracy_of(outcome))

    def alone(self, edges: int, own: Outcome, other: Outcome) -> Alone:
        kept = [self.corrupted - own.distances, self.corrupted - other.distances, other.distances - own.distances]
        by_own, by_other, shortfall = (total(self.share_of_corruption(each)) for each in kept)
        return Alone(edges=edges, own=by_own, other=by_other, shortfall=shortfall)


class Ratio(NamedTuple):
    value: float
    deviations: Floats
    """One for each independent example. Their squares add up to the variance."""


def total(*ratios: Ratio) -> Estimate:
    """The sum of figures from separate examples."""
    return StandardError(ratio.deviations for ratio in ratios).interval(sum(ratio.value for ratio in ratios))


def accuracy_of(outcome: Outcome) -> float | None:
    return float(outcome.are_right.mean()) if len(outcome.are_right) else None


class KnockedOut(NamedTuple):
    """A subtask's held-out examples, under each run that a pair's test needs."""

    name: str
    edges: list[str]
    n: int
    examples: HeldOut
    clean: Outcome
    own: Outcome
    other: Outcome
    random_edges: int
    random: Outcome


def stronger(*searches: PairTest) -> PairTest:
    other, kept = sorted(searches, key=lambda test: test.dissociation.value or 0)
    return kept.model_copy(update={"weaker": other.dissociation})


def dissociate(a: KnockedOut, b: KnockedOut) -> PairTest:
    def side(x: KnockedOut, y: KnockedOut) -> Side:
        here, there = (
            x.examples.share_of_corruption(x.own.distances),
            y.examples.share_of_corruption(-y.other.distances),
        )
        return Side(
            subtask=x.name,
            edges=x.edges,
            n=x.n,
            accuracy=accuracy_of(x.clean),
            own=x.examples.knockout(x.own),
            other=x.examples.knockout(x.other),
            random_edges=x.random_edges,
            random=x.examples.knockout(x.random),
            specificity=total(here, there),
        )

    halves = (x.examples.share_of_corruption((x.own.distances - x.other.distances) / 2) for x in (a, b))
    return PairTest(sides=(side(a, b), side(b, a)), dissociation=total(*halves))
