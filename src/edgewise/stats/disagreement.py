"""Whether subtasks' figures lie so far apart that their mean hides the answer.

Two subtasks disagree if their gap is at least LEAST_GAP, and is beyond noise by Welch's t-test, with Bonferroni's
correction for the number of pairs.
"""

from collections.abc import Mapping
from itertools import combinations
from math import comb, hypot
from typing import NamedTuple

from scipy.special import stdtr

from edgewise.stats.estimates import LEVEL

LEAST_GAP = 0.1


class Measured(NamedTuple):
    value: float
    error: float
    n: int
    """How many independent examples the standard error comes from. It is at least 2."""


def widest_disagreement(subtasks: Mapping[str, Measured]) -> tuple[str, str] | None:
    """Of the pairs that disagree, the one that is furthest apart, with the higher subtask first."""
    descending = sorted(subtasks, key=lambda name: -subtasks[name].value)
    gaps = {(a, b): subtasks[a].value - subtasks[b].value for a, b in combinations(descending, 2)}
    for a, b in sorted(gaps, key=lambda pair: -gaps[pair]):
        if gaps[a, b] >= LEAST_GAP and _welch_p(subtasks[a], subtasks[b]) * comb(len(subtasks), 2) <= LEVEL:
            return a, b
    return None


def _welch_p(a: Measured, b: Measured) -> float:
    if not (error := hypot(a.error, b.error)):
        return float(a.value == b.value)
    df = 1 / sum((each.error / error) ** 4 / (each.n - 1) for each in (a, b))
    return float(2 * stdtr(df, -abs(a.value - b.value) / error))
