"""What can be said of a pair of subtasks, whose ceiling is C = √(ceiling_A · ceiling_B).

different   its p-value passes Benjamini and Hochberg's procedure at 5%, over all the pairs judged
alike       not different, C ≥ LOW_CEILING, and the whole interval of K is above (1 − margin) · C
too noisy   neither
untested    there is no p-value: too few blocks, or constant scores
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edgewise.stats.ceilings import LOW_CEILING, corrected
from edgewise.stats.jackknife import Estimate
from edgewise.stats.settings import LEVEL

Verdict = Literal["different", "alike", "too noisy", "untested"]
VERDICTS: tuple[Verdict, ...] = ("different", "alike", "too noisy", "untested")
MOST_DOUBLINGS = 12


@dataclass(frozen=True)
class Evidence:
    similarity: Estimate
    ceilings: tuple[float | None, float | None]
    p_value: float | None
    n: int
    """The examples of the smaller subtask."""

    @property
    def ceiling(self) -> float | None:
        a, b = self.ceilings
        return None if a is None or b is None else math.sqrt(a * b)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    corrected: float | None
    n_needed: int | None
    """For a pair that is too noisy: roughly how many examples per subtask would settle it."""


def judge(pairs: Sequence[Evidence], margin: float) -> list[Judgement]:
    from scipy.stats import false_discovery_control

    tested = [index for index, pair in enumerate(pairs) if pair.p_value is not None]
    adjusted = np.ones(len(pairs))
    if tested:
        adjusted[tested] = false_discovery_control([pairs[index].p_value for index in tested])
    verdicts = [verdict(pair, q, margin) for pair, q in zip(pairs, adjusted, strict=True)]
    return [
        Judgement(
            said,
            corrected(pair.similarity.value, pair.ceiling),
            n_needed(pair, margin) if said == "too noisy" else None,
        )
        for pair, said in zip(pairs, verdicts, strict=True)
    ]


def verdict(pair: Evidence, adjusted_p: float, margin: float) -> Verdict:
    if pair.p_value is None:
        return "untested"
    if adjusted_p <= LEVEL:
        return "different"
    low, ceiling = pair.similarity.low, pair.ceiling
    if low is not None and ceiling is not None and ceiling >= LOW_CEILING and low >= (1 - margin) * ceiling:
        return "alike"
    return "too noisy"


def n_needed(pair: Evidence, margin: float) -> int | None:
    """The first doubling of n at which the interval reaches no further than half the margin.

    The ceiling grows by Spearman and Brown's formula and the interval shrinks as 1/√n. An interval that
    narrow cannot hold both the ceiling and the end of the margin. None without signal.
    """
    value, low, ceiling = pair.similarity.value, pair.similarity.low, pair.ceiling
    if value is None or low is None or not ceiling:
        return None
    for factor in (2**doublings for doublings in range(1, MOST_DOUBLINGS + 1)):
        grown = factor * ceiling / (1 + (factor - 1) * ceiling)
        if grown >= LOW_CEILING and (value - low) / math.sqrt(factor) <= margin * grown / 2:
            return int(factor * pair.n)
    return None
