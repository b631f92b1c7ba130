"""Judging a publication's claim by what was measured, and the intervals of accuracies that the rules use."""

import math
from collections.abc import Iterable, Sequence
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from edgewise.stats.accuracy import wilson
from edgewise.stats.estimates import Interval
from edgewise.store.claims import Claim, ClaimVerdict

HELD, FAILED, INCONCLUSIVE = VERDICTS = get_args(ClaimVerdict)

NEGLIGIBLE = 0.05
"""An accuracy, or a difference between two, that is smaller than this is as good as none."""


class Share(Interval):
    """A proportion, or a difference between two, whose interval always exists."""

    value: float
    low: float
    high: float


def judge(claim: str, measured: str, *, holds: object = False, fails: object = False) -> Claim:
    """A claim that neither `holds` nor `fails` could not be told."""
    return Claim(claim=claim, measured=measured, verdict=HELD if holds else FAILED if fails else INCONCLUSIVE)


def judge_rise(claim: str, measured: str, change: Interval | None, negligible: float = NEGLIGIBLE) -> Claim:
    """Judges the claim that `change` is above zero, by its 95% interval."""
    if change is None or change.low is None or change.high is None:
        return judge(claim, measured)
    return judge(claim, measured, holds=change.low > 0, fails=change.high < negligible)


def lies_above(a: Interval, b: Interval) -> bool:
    """Whether both intervals exist, and all of `a` is above all of `b`."""
    return a.low is not None and b.high is not None and a.low > b.high


def tally(claims: Sequence[Claim]) -> str:
    verdicts = [claim.verdict for claim in claims]
    return f"Of {len(claims)} claims, {', '.join(f'{verdicts.count(verdict)} {verdict}' for verdict in VERDICTS)}."


def share(outcomes: Sequence[bool]) -> Share:
    """The share of true outcomes, with Wilson's 95% interval."""
    return Share(**dict(wilson(sum(outcomes) / len(outcomes), len(outcomes))))


def gain(before: Sequence[bool], after: Sequence[bool]) -> Share:
    """The rise in a share, with Newcombe's 95% interval, which is conservative for outcomes on the same examples."""
    a, b = share(before), share(after)
    value = b.value - a.value
    below, above = math.hypot(b.value - b.low, a.high - a.value), math.hypot(b.high - b.value, a.value - a.low)
    return Share(value=value, low=value - below, high=value + above)


def in_points(change: Share) -> str:
    return f"{100 * change.value:+.0f} points ({100 * change.low:+.0f} to {100 * change.high:+.0f})"


def in_every_seed(claim: str, what: str, values: np.ndarray, meets_rule: np.ndarray) -> Claim:
    """A claim about one trained model holds if every seed meets its rule, and fails if none does."""
    return judge(claim, f"{what}: {by_seed(values)}", holds=meets_rule.all(), fails=not meets_rule.any())


def falls(claim: str, what: str, early: np.ndarray, late: np.ndarray) -> Claim:
    """Judges the claim that a figure falls during training, which each seed can show by itself."""
    return in_every_seed(claim, what, np.c_[early, late], early > late)


def is_highest(claim: str, what: str, high: np.ndarray, *others: np.ndarray) -> Claim:
    """Holds if every seed of one model is above every seed of the others. One seed does not show how seeds vary."""
    has_seeds = min(map(len, (high, *others))) > 1
    return judge(
        claim,
        f"{what}: {' against '.join(map(by_seed, (high, *others)))}",
        holds=has_seeds and all(high.min() > other.max() for other in others),
        fails=has_seeds and any(high.max() < other.min() for other in others),
    )


def by_seed(values: Iterable[ArrayLike | None]) -> str:
    """Semicolons separate the seeds, and commas one seed's figures."""

    def text(value: float) -> str:
        return f"{value:.4f}" if 0 < abs(value) < 0.01 else f"{value:.3f}" if abs(value) < 0.1 else f"{value:.2f}"

    return "; ".join(", ".join(map(text, np.array(value, dtype=float).ravel())) for value in values)
