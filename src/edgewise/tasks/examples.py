"""Problems, and the examples that are made of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """A question and its answer, before any prompt is put around them."""

    question: str
    answer: str
    reasoning: str | None = None
    """The steps to the answer. Only the worked examples of a chain-of-thought prompt need them."""


@dataclass(frozen=True)
class Example:
    """The text of one pair of runs: a row of a pair file. An answer follows its prompt as it is written."""

    clean: str
    answer: str
    corrupted: str | None = None
    wrong_answer: str | None = None
    """What `logit-diff` sets against the answer, and what the corrupted prompt continues with."""
    accepted: tuple[str, ...] = ()
    """Every right answer, where there are several. `prob-diff` sets them against `rejected`."""
    rejected: tuple[str, ...] = ()
