"""For `compare`, which has no knockouts: whether two runs' scores are different, alike, too noisy or untested.

Most scores are judged by the permutation test, and against the pair's noise ceiling C = √(ceiling_A · ceiling_B):

    different   the p-value passes Benjamini and Hochberg's procedure at 5%, over all the pairs judged
    alike       not different, C ≥ LOW_CEILING, and the whole interval of K is above (1 − margin) · C
    too noisy   neither
    untested    there is no p-value: too few blocks, or constant scores

Fisher scores have so little noise that the test tells nearly any two subtasks apart. They are judged by `shared`:

    different   its whole interval is below 1 − margin, and that finding passes the same procedure
    alike       its whole interval is at or above 1 − margin
    too noisy   neither
    untested    there is no interval: too few blocks, or a circuit that cannot be told from the floor
"""

import math
from collections.abc import Sequence

import numpy as np

from edgewise.stats.estimates import LEVEL, Estimate
from edgewise.stats.results import Evidence, Judgement, Verdict
from edgewise.stats.verdicts import p_against

LOW_CEILING = 0.2
"""Below this, dividing by the ceiling magnifies error more than fivefold."""

_GROWTH_FACTORS: list[int] = [2**doublings for doublings in range(1, 13)]


def verdict_by_test(pair: Evidence, margin: float, adjusted_p: float) -> Verdict:
    if pair.p_value is None:
        return "untested"
    if adjusted_p <= LEVEL:
        return "different"
    low, ceiling = pair.similarity.low, pair_ceiling(*pair.ceilings)
    if low is not None and ceiling is not None and ceiling >= LOW_CEILING and low >= (1 - margin) * ceiling:
        return "alike"
    return "too noisy"


def verdict_by_shared(shared: Estimate, margin: float, adjusted_p: float = 0.0) -> Verdict:
    if shared.low is None or shared.high is None:
        return "untested"
    if shared.low >= 1 - margin:
        return "alike"
    return "different" if shared.high < 1 - margin and adjusted_p <= LEVEL else "too noisy"


def judge(pairs: Sequence[Evidence], margin: float) -> list[Judgement]:
    """Judge pairs together, since each p-value is adjusted for the number of tests."""
    from scipy.stats import false_discovery_control

    p = np.array([_p_below(pair.shared, 1 - margin) if pair.shared else pair.p_value for pair in pairs], dtype=float)
    tested = np.isfinite(p)
    p[tested] = false_discovery_control(p[tested])
    judgements = []
    for pair, adjusted_p in zip(pairs, p, strict=True):
        if pair.shared:
            verdict = verdict_by_shared(pair.shared, margin, adjusted_p)
        else:
            verdict = verdict_by_test(pair, margin, adjusted_p)
        judgements.append(
            Judgement(
                **pair.to_json(),
                ceiling=pair_ceiling(*pair.ceilings),
                verdict=verdict,
                corrected=corrected(pair.similarity.value, pair_ceiling(*pair.ceilings)),
                n_needed=_n_needed(pair, margin) if verdict == "too noisy" else None,
            )
        )
    return judgements


def corrected(similarity: float | None, ceiling: float | None) -> float | None:
    """K over the pair's noise ceiling. It is approximate, and withheld where the ceiling is low."""
    if similarity is None or ceiling is None or ceiling < LOW_CEILING:
        return None
    return min(max(similarity / ceiling, -1.0), 1.0)


def pair_ceiling(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else math.sqrt(a * b)


def _p_below(shared: Estimate, threshold: float) -> float | None:
    """The two-sided p-value against `threshold` if the whole interval lies below it, and otherwise 1."""
    if shared.value is None or shared.high is None:
        return None
    return 1.0 if shared.high >= threshold else p_against(shared, threshold)


def _n_needed(pair: Evidence, margin: float) -> int | None:
    """The first doubling of n that would settle the verdict, if the interval shrinks as 1/√n.

    The interval of `shared` must lie on one side of 1 − margin. That of K must be narrower than the margin, so that
    it cannot hold both the ceiling and the margin's end. The ceiling grows by Spearman and Brown's formula.
    """
    estimate, ceiling = pair.shared or pair.similarity, pair_ceiling(*pair.ceilings)
    value, low, high = estimate.value, estimate.low, estimate.high
    if value is None or low is None or high is None:
        return None
    for factor in _GROWTH_FACTORS:
        if pair.shared:
            if max(value - low, high - value) / math.sqrt(factor) < abs(value - (1 - margin)):
                return factor * pair.n
        elif ceiling:
            grown = factor * ceiling / (1 + (factor - 1) * ceiling)
            if grown >= LOW_CEILING and (value - low) / math.sqrt(factor) <= margin * grown / 2:
                return factor * pair.n
    return None
