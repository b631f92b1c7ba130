"""Finding the answer in a model's reply, and exact match."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import Prompting

# Chat models put a colon or bold type before the answer.
_CONCLUSION = re.compile(r"the answer is\b[\s:*]*", re.IGNORECASE)
_NUMBER_GOES_ON = re.compile(r"\d[.,]\d")
# Words in these scripts touch their neighbours (in Korean, their particles), so a next letter proves nothing.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


@dataclass(frozen=True)
class Grade:
    answer: str | None
    """What the reply gives as its answer, or None if it gives none. A choice is spelt as in `choices`."""
    start: int | None
    """The offset in the reply of the answer's first character."""
    correct: bool


_NO_ANSWER = Grade(None, None, False)


def stops_of(prompting: Prompting, chat: bool) -> tuple[str, ...]:
    """A chat model ends its own turn, and may well start new lines before it answers."""
    return () if chat else prompting.stop


def before_stop(response: str, stops: Iterable[str]) -> str:
    """`response` up to a stop string. Its leading white space is never one."""
    start = len(response) - len(response.lstrip())
    for stop in stops:
        if (end := response.find(stop, start)) >= 0:
            response = response[:end]
    return response


def grade(response: str, example: Example, prompting: Prompting, chat: bool = False) -> Grade:
    """Exact match of the start of `response`, or under chain of thought, of what follows "the answer is"."""
    start = len(response) - len(response.lstrip())
    reply = before_stop(response, stops_of(prompting, chat))
    conclusions = [match.end() for match in _CONCLUSION.finditer(reply)]
    if prompting.reasons:
        if not conclusions:
            return _NO_ANSWER
        start = conclusions[-1]
    elif chat and conclusions and not prompting.choices:
        start = conclusions[-1]
    right = [answer.strip() for answer in (example.answer, *example.accepted)]

    if prompting.forced:
        return Grade(response.strip(), start, response.strip() in right)
    if prompting.choices:
        given = _choices_given(reply, prompting.choices)
        if start not in given and conclusions:
            start = conclusions[-1]
        if start not in given:
            # Away from the places where an answer belongs, a choice counts only if it has no rival.
            later = {at: choice for at, choice in given.items() if at > start}
            if len(set(later.values())) != 1:
                return _NO_ANSWER
            start = min(later)
        return Grade(given[start], start, given[start].casefold() in map(str.casefold, right))

    for answer in sorted(right, key=len, reverse=True):
        if not answer:  # an answer that is all white space, such as a line break
            if response.startswith(example.answer):
                return Grade(example.answer, 0, True)
        elif response.startswith(answer, start) and not _joined(response, start + len(answer)):
            return Grade(answer, start, True)
    words = list(re.finditer(r"\S+", reply[start:].partition("\n")[0]))[: len(right[0].split()) or 1]
    if not words:
        return _NO_ANSWER
    text = reply[start : start + words[-1].end()]
    if right[0].isdecimal() and not any(char.isnumeric() for char in text):
        return _NO_ANSWER
    return Grade(text.rstrip(".,;!") or text, start, False)


def _choices_given(reply: str, choices: Iterable[str]) -> dict[int, str]:
    """The choices that stand as whole words in `reply`, by offset. The longer wins where two overlap."""
    ordered = sorted((choice.strip() for choice in choices), key=len, reverse=True)
    pattern = "|".join(f"({re.escape(choice)})" for choice in ordered)
    return {
        match.start(): ordered[match.lastindex - 1]
        for match in re.finditer(pattern, reply, re.IGNORECASE)
        if match.lastindex and not _joined(reply, match.start()) and not _joined(reply, match.end())
    }


def _joined(text: str, at: int) -> bool:
    """Whether one word or number runs across the gap before `text[at]`."""
    if not 0 < at < len(text):
        return False
    before, after = text[at - 1], text[at]
    if (before.isnumeric() and after.isnumeric()) or _NUMBER_GOES_ON.match(text, at - 1):
        return True
    if unicodedata.category(after).startswith("M"):
        return True
    return all(
        unicodedata.category(char)[0] in "LMN" and not unicodedata.name(char, "").startswith(_UNSPACED)
        for char in (before, after)
    )
