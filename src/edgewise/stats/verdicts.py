"""The verdict on two subtasks' circuits, from their knockouts, and the groups of subtasks that share a circuit.

    different   D is surely above the margin
    alike       D is surely below the margin, and each one's circuit, run alone, does the other's job: it surely keeps
                no less than the other's own circuit does, minus the margin, and that own circuit keeps at least half;
                and neither has a one-sided need, of which D would show only half
    too noisy   neither
    untested    there were no knockouts, or too few held-out examples for an interval

Surely means that the 95% interval lies on that side, and that this holds under Benjamini and Hochberg's procedure at 5%
over all the pairs that were tested. Where two searches for edges were tried, both must be below the margin, and the
p-value of one that is above it is doubled. To find no edges is not enough for alike, since a search can miss them.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.special import stdtr, stdtridf

from edgewise.stats.estimates import LEVEL, Estimate
from edgewise.stats.pair_tests import PairTest, Side
from edgewise.stats.results import Verdict

LEAST_KEPT = 0.5
"""A circuit that keeps less of its own subtask's prediction is no standard for another to be held to."""
_GROWTH_FACTORS = (2, 4, 8, 16)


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
    return all(does_the_job(side, margin) and not has_own_need(side, margin) for side in test.sides)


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
