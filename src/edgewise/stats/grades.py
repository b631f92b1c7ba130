"""The two accuracies: of the model's own reply, and *forced*, of the answer against the wrong answer."""

from collections.abc import Iterable
from statistics import fmean

_ABLE, _ABLE_IF_FORCED = 0.5, 0.75  # each is halfway from guessing to being always right


def share_true(grades: Iterable[bool | None]) -> float | None:
    """Of those that are known."""
    known = [grade for grade in grades if grade is not None]
    return fmean(known) if known else None


def only_forced_shows_skill(accuracy: float | None, forced_accuracy: float | None) -> bool:
    """As in subject-verb agreement, where the model prefers the right verb but has many good words to reply with."""
    return (accuracy or 0) < _ABLE and (forced_accuracy or 0) >= _ABLE_IF_FORCED
