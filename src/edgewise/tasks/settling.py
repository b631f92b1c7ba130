"""When the start of a reply settles its grade, so that the rest need not be generated.

A reply is *settled* if, however it went on, it would be as right as it is now, and would give an answer or none as it
does now. Where the last "the answer is" counts, as under chain of thought, no reply is settled before its end.
"""

import re
from collections.abc import Iterator

from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import Grade, Prompting, grade, stops_of

CUT_SHORT = "…"
"""What ends the text of a reply that was not generated to its end."""
_WHOLE_WORD = re.compile(r"\S+\s")


def can_settle(prompting: Prompting, chat: bool) -> bool:
    return not (prompting.forced or prompting.reasons or (chat and not prompting.choices))


def is_settled(text: str, example: Example, prompting: Prompting, chat: bool) -> bool:
    said, candidates = text.lstrip(), prompting.choices or (example.answer, *example.accepted)
    if not can_settle(prompting, chat) or any(_may_become(said, each.strip()) for each in candidates):
        return False
    now = grade(text, example, prompting, chat)
    if prompting.choices:  # a choice further on may yet get a rival
        is_decided = now.start == len(text) - len(said)
    else:  # a word that has no digit may yet get one, and so be a wrong number
        is_decided = now.answer is not None or _WHOLE_WORD.match(said) is not None
    stopped = (grade(text + rest, example, prompting, chat) for rest in _rests_of_stops(said, prompting, chat))
    return is_decided and all(_outcome(each, prompting) == _outcome(now, prompting) for each in stopped)


def _may_become(said: str, answer: str) -> bool:
    """Whether it is still open if `said` starts with `answer` as a whole word. After "91.", a digit would undo that."""
    if answer[-1:].isdecimal() and len(said) == len(answer) + 1 and said[-1] in ".,":
        said = said[:-1]
    return len(said) <= len(answer) and re.match(re.escape(answer[: len(said)]), said, re.IGNORECASE) is not None


def _rests_of_stops(said: str, prompting: Prompting, chat: bool) -> Iterator[str]:
    """What would complete a stop string that `said` has begun. The reply would then end before that."""
    for stop in stops_of(prompting, chat):
        yield from (stop[length:] for length in range(1, len(stop)) if said.endswith(stop[:length]))


def _outcome(graded: Grade, prompting: Prompting) -> tuple[bool, object]:
    return graded.correct, graded.answer if prompting.choices else graded.answer is None
