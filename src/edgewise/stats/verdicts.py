"""Whether two subtasks share a circuit, in three steps: their own edges, the dissociation D, and the verdict.

1. A subtask's own edges are those that it seems to need and the other does not.

    share of an edge = its score over the sum of all, in each block
    A's own edges    = the largest of (its median share in A − ratio · its mean share in B), where that is above 0

The median passes over an edge that only one of A's examples uses, and the mean over one that any of B's does. This only
chooses edges. Whether they matter is tested by knocking them out, on other examples.

The first search has a ratio of 3. Where its sets do little harm, a lower ratio adds the edges that both use but
A leans on more. Where they harm both subtasks, a higher one leaves out the edges that any task needs.

2. The double dissociation comes from the distances that knockouts gave on held-out examples.

    damage(S, X) = mean over X of TV(clean, S knocked out) / mean over X of TV(clean, corrupted)
    D            = ½ [damage(A's edges, A) − damage(A's edges, B) + damage(B's edges, B) − damage(B's edges, A)]

D is 0 where one subtask is merely more fragile than the other, or one set of edges merely more important. Each figure
is a ratio of two means, whose standard error is taken to first order, over the examples that share no prompt.

3. The verdict goes by D, and subtasks that are alike share a circuit.

    different   D is surely above the margin
    alike       D is surely below the margin, and each one's circuit, run alone, does the other's job: it surely keeps
                no less than the other's own circuit does, minus the margin, and that own circuit keeps at least half;
                and neither has a one-sided need, of which D would show only half; and neither's edges destroy the
                other, which would hide any difference
    too noisy   neither
    untested    there were no knockouts, or too few held-out examples for an interval

Surely means that the 95% interval lies on that side, and that this holds under Benjamini and Hochberg's procedure at 5%
over all the pairs that were tested. Where two searches for edges were tried, both must be below the margin, and the
p-value of one that is above it is doubled. To find no edges is not enough for alike, since a search can miss them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.special import stdtr, stdtridf

from edgewise.circuits.compact import CompactBlocks, sampled_edges
from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import top_edges
from edgewise.stats.estimates import LEVEL, Estimate, Floats, StandardError
from edgewise.stats.results import Alone, Knockout, PairTest, Side, Verdict

OWN_EDGES = 100
MOST_FOR_ALL_PAIRS = 12
FIRST_RATIO, LOW_RATIO, HIGH_RATIO = 3, 1.5, 30

FEWEST_EXAMPLES = 3
"""With fewer independent examples to test on, a figure gets no interval."""
_LEAST_DISTANCE = 0.01
"""A corruption that moves the prediction by less than this leaves the answer as it was, and so shows no circuit."""
LEAST_KEPT = 0.5
"""A circuit that keeps less of its own subtask's prediction is no standard for another to be held to."""
_GROWTH_FACTORS = (2, 4, 8, 16)
_ABLE, _CLEAR_FALL = 0.5, 0.2
"""A knockout is told in accuracies if the model had at least this accuracy, and lost at least that."""


@dataclass(frozen=True, eq=False)
class Shares:
    """Each edge's share of a subtask's scores."""

    median: NDArray[np.floating]
    mean: NDArray[np.floating]
    edges: Indices | None = None
    """On a large graph, the largest edges, which alone have a `median`."""

    @staticmethod
    def of(scores: NDArray[np.floating], are_divergences: bool) -> "Shares":
        """From [block, edge]. A divergence grows as the square of an edge's effect, so any other score is squared."""
        sizes = np.abs(scores, dtype=np.float64) ** (1 if are_divergences else 2)
        totals = sizes.sum(1, keepdims=True)
        shares = (sizes / np.where(totals > 0, totals, 1)).astype(np.float32)
        return Shares(np.median(shares, 0), shares.mean(0))

    @staticmethod
    def of_compact(blocks: CompactBlocks, are_divergences: bool) -> "Shares":
        """The small edges' part of each block's sum is estimated from the sample, and shared out by their means."""
        edges, power = blocks.largest_edges(), 1 if are_divergences else 2
        sizes = np.abs(blocks.at(edges).scores, dtype=np.float64) ** power
        small = np.abs(blocks.scores[:, ~np.isin(blocks.sample, edges)], dtype=np.float64) ** power
        of_small = small.sum(1) * (blocks.n_edges - len(edges)) / max(small.shape[1], 1)
        totals = (sizes.sum(1) + of_small).clip(min=np.finfo(np.float64).tiny)
        shares, mean = (sizes / totals[:, None]).astype(np.float32), np.abs(blocks.mean()) ** power
        mean[edges] = 0
        mean *= np.mean(of_small / totals) / (mean.sum() or 1)
        mean[edges] = shares.mean(0)
        return Shares(np.median(shares, 0), mean.astype(np.float32), edges)

    def excess_over(self, other: "Shares", ratio: float) -> NDArray[np.floating]:
        """At each edge that has a `median`."""
        return self.median - ratio * (other.mean if self.edges is None else other.mean[self.edges])


def own_edges(a: Shares, b: Shares, ratio: float) -> Indices:
    """Those of `a`, largest first."""
    excess = a.excess_over(b, ratio)
    chosen = np.flatnonzero(top_edges(excess, OWN_EDGES) & (excess > 0))
    chosen = chosen[np.argsort(-excess[chosen], kind="stable")]
    return chosen if a.edges is None else a.edges[chosen]


def pairs_to_test(subtasks: Sequence[Shares]) -> set[tuple[int, int]]:
    """Every pair of a few subtasks. For more, the joins of a tree that goes by the likeness of their scores."""
    if len(subtasks) <= MOST_FOR_ALL_PAIRS:
        return set(combinations(range(len(subtasks)), 2))
    joins = np.transpose(minimum_spanning_tree(np.triu(_distances(subtasks))).nonzero())
    return {(min(pair), max(pair)) for pair in joins.tolist()}


def least_alike(subtasks: Sequence[Shares], groups: Iterable[Sequence[int]]) -> set[tuple[int, int]]:
    """Each subtask, with the one of its group whose scores are least like its own."""
    distances = _distances(subtasks)
    pairs = ((a, max(group, key=distances[a].__getitem__)) for group in groups if len(group) > 1 for a in group)
    return {(min(pair), max(pair)) for pair in pairs}


def _distances(subtasks: Sequence[Shares]) -> NDArray[np.float64]:
    """2 minus the correlation of the shares' fourth roots, since SciPy reads a distance of 0 as no link."""
    profiles = np.array([each.mean[sampled_edges(len(each.mean))] for each in subtasks]) ** 0.25
    profiles -= profiles.mean(1, keepdims=True)
    profiles /= np.maximum(np.linalg.norm(profiles, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    return (2 - (profiles @ profiles.T).astype(np.float64)) * (1 - np.eye(len(profiles)))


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
    is_joint: bool = False
    """Whether the other subtask has some of these clusters too, under the same numbers."""

    def share_of_corruption(self, distances: Floats) -> "Ratio":
        total, n = self.corrupted.sum(), len(np.unique(self.clusters))
        if total <= _LEAST_DISTANCE * len(self.corrupted):
            return Ratio(np.nan, np.full(2, np.nan))
        value = float(distances.sum() / total)
        if n < FEWEST_EXAMPLES:
            return Ratio(value, np.full(2, np.nan))
        residuals = np.bincount(np.unique(self.clusters, return_inverse=True)[1], distances - value * self.corrupted)
        return Ratio(
            value, residuals / total * np.sqrt(n / (n - 1)), np.unique(self.clusters) if self.is_joint else None
        )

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
    clusters: Indices | None = None
    """The cluster of each deviation, if another subtask has some of them too."""


def total(*ratios: Ratio) -> Estimate:
    """The sum of figures from different subtasks. A cluster that they share has one deviation, the sum of its own."""
    deviations, clusters = [each.deviations for each in ratios], [x.clusters for x in ratios if x.clusters is not None]
    if len(clusters) == len(ratios):
        numbers = np.unique(np.concatenate(clusters), return_inverse=True)[1]
        deviations = [np.bincount(numbers, np.hstack(deviations)).astype(np.float64)]
    return StandardError(deviations).interval(sum(ratio.value for ratio in ratios))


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


def is_saturated(test: PairTest, margin: float) -> bool:
    """Whether D is low although a set destroys the other subtask too, which leaves it no room to show a difference.

    That happens when the set holds an edge that every input needs, such as one that carries BERT's whole stream.
    """
    return may_be_alike(test, margin) and any((side.other.damage.value or 0) > 1 - margin for side in test.sides)


def stronger(first: PairTest, second: PairTest, margin: float) -> PairTest:
    """The search with the larger D, unless only that one is saturated."""
    other, kept = sorted((first, second), key=lambda x: (not is_saturated(x, margin), x.dissociation.value or 0))
    return PairTest(sides=kept.sides, dissociation=kept.dissociation, weaker=other.dissociation)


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


def judge_pairs(tests: Sequence[PairTest], margin: float) -> list[Verdict]:
    from scipy.stats import false_discovery_control

    p = np.array([_p_value(test, margin) for test in tests], dtype=float)
    p[np.isfinite(p)] = false_discovery_control(p[np.isfinite(p)])

    def verdict(test: PairTest, adjusted_p: float) -> Verdict:
        if math.isnan(adjusted_p):
            return "untested"
        return "too noisy" if adjusted_p > LEVEL else "alike" if may_be_alike(test, margin) else "different"

    return list(map(verdict, tests, p))


def may_be_alike(test: PairTest, margin: float) -> bool:
    return test.dissociation.high is not None and test.dissociation.high < margin


def _p_value(test: PairTest, margin: float) -> float:
    """That of the verdict which D points to. To be alike takes several findings, and so the largest of their p."""
    if test.dissociation.high is None:
        return math.nan
    if (test.dissociation.value or 0) > margin:
        return min(p_against(test.dissociation, margin) * (2 if test.weaker else 1), 1)
    if not _could_be_proved_alike(test, margin):
        return 1.0
    shortfalls = [side.alone.shortfall for side in test.sides if side.alone]
    return max(p_against(figure, margin) for figure in (test.dissociation, test.weaker, *shortfalls) if figure)


def _could_be_proved_alike(test: PairTest, margin: float) -> bool:
    are_served = all(does_the_job(side, margin) and not has_own_need(side, margin) for side in test.sides)
    return are_served and not is_saturated(test, margin)


def has_own_need(side: Side, margin: float) -> bool:
    """Whether its own edges harm it more than they harm the other subtask, and more than the other's edges harm it."""
    return needs_own_edges(side, margin) and (side.own.damage.value or 0) - (side.other.damage.value or 0) > margin


def does_the_job(side: Side, margin: float) -> bool:
    """Whether the other's circuit seems to do this subtask's job, leaving noise aside."""
    alone = side.alone
    return alone is not None and (alone.own.value or 0) >= LEAST_KEPT and (alone.shortfall.value or 0) < margin


def p_against(figure: Estimate, threshold: float) -> float:
    """Two-sided, by Student's t, whose degrees of freedom are recovered from the interval's width."""
    if figure.value is None or figure.high is None:
        return 1.0
    if not figure.error or figure.high == figure.value:
        return float(figure.value == threshold)
    df = stdtridf(1 - LEVEL / 2, (figure.high - figure.value) / figure.error)
    return float(2 * stdtr(df, -abs(figure.value - threshold) / figure.error))


def needs_own_edges(side: Side, margin: float) -> bool:
    """In a pair that is different, whether this subtask needs edges that the other does not."""
    return (side.specificity.value or 0) > margin and (side.specificity.low or 0) > 0


def growth_needed(test: PairTest, margin: float) -> int | None:
    """How many times the examples would settle a pair that is too noisy, if its intervals shrink as 1/√n.

    It is None if D lies on the margin, or if something other than noise keeps the two from being alike.
    """
    figures = [test.dissociation]
    if may_be_alike(test, margin):
        if not _could_be_proved_alike(test, margin):
            return None
        figures += [side.alone.shortfall for side in test.sides if side.alone]
    widths = [((each.high or 0) - (each.value or 0), abs((each.value or 0) - margin)) for each in figures]
    return next((n for n in _GROWTH_FACTORS if all(width / math.sqrt(n) < room for width, room in widths)), None)


def circuit_groups(names: Sequence[str], tests: Sequence[PairTest], verdicts: Sequence[Verdict]) -> list[list[str]]:
    """Largest first. Alike pairs are joined, lowest D first, so long as every tested pair within a group is alike."""
    judged = list(zip(tests, verdicts, strict=True))
    apart = {frozenset(test.names) for test, verdict in judged if verdict in ("different", "too noisy")}
    alike = [test for test, verdict in judged if verdict == "alike"]
    group_of = {name: frozenset([name]) for name in names}
    for test in sorted(alike, key=lambda test: test.dissociation.value or 0):
        a, b = map(group_of.__getitem__, test.names)
        if apart.isdisjoint(map(frozenset, product(a, b))):
            group_of |= dict.fromkeys(a | b, a | b)
    groups = [[name for name in names if name in group] for group in dict.fromkeys(group_of.values())]
    return sorted(groups, key=lambda group: -len(group))


def clearest(tests: Sequence[PairTest]) -> PairTest:
    """A knockout that accuracy shows comes before one that only moves the probabilities."""
    return max(
        tests, key=lambda test: (sum(map(shows_in_accuracy, test.sides, test.sides[::-1])), test.dissociation.low)
    )


def shows_in_accuracy(a: Side, b: Side) -> bool:
    """Whether it tells that the edges of `a` harm `a` more than `b`."""
    if min(a.accuracy or 0, b.accuracy or 0) < _ABLE:
        return False
    own_fall, other_fall = (a.accuracy or 0) - (a.own.accuracy or 0), (b.accuracy or 0) - (b.other.accuracy or 0)
    return own_fall - other_fall >= _CLEAR_FALL


KNOCKOUT_COLUMNS = (
    *("edges_of", "against", "control", "edges", "subtask", "n"),
    *("damage", "low", "high", "accuracy_before", "accuracy_after", "forced"),
)


def knockout_rows(test: PairTest) -> Iterator[dict[str, Any]]:
    """For each of the two sets: on its own subtask, on the other, and random edges on its own subtask."""
    for a, b in test.sides, test.sides[::-1]:
        whose = {"edges_of": a.subtask, "against": b.subtask}
        yield whose | {"control": False, "edges": len(a.edges)} | _effect(a, a.own)
        yield whose | {"control": False, "edges": len(a.edges)} | _effect(b, b.other)
        yield whose | {"control": True, "edges": a.random_edges} | _effect(a, a.random)


def _effect(side: Side, knockout: Knockout) -> dict[str, Any]:
    damage = {"damage": knockout.damage.value, "low": knockout.damage.low, "high": knockout.damage.high}
    accuracies = {"accuracy_before": side.accuracy, "accuracy_after": knockout.accuracy, "forced": bool(side.forced)}
    return {"subtask": side.subtask, "n": side.n} | damage | accuracies
