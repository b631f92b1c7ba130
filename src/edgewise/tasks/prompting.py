"""How a problem becomes a prompt, and how the model's reply to it is graded.

A prompt is the instruction, the shots, and then the question. Grading finds the answer in the reply, and checks it by
exact match.

- A reply is right if it starts with the answer, and the word or number ends there. For 91, "91." and "91, so" are
  right, and "912", "91.5" and "91,000" are wrong. In scripts without spaces, a letter may follow.
- Under chain of thought, and in a chat reply that has those words, the answer is what follows the last "the answer is".
- With `choices`, case does not matter. The answer is the choice that starts the reply, or else the one after "the
  answer is", or else the only one that is named. A reply with no answer counts as wrong.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from edgewise.errors import EdgewiseError
from edgewise.options.fields import checked_value
from edgewise.tasks.examples import Conversation, Example, Item, Problem, question_of, text_tuple, with_answers

STYLES = ("zero-shot", "few-shot", "chain-of-thought")
SLOT = "{question}"
DEFAULT_SHOTS = 3

# The layout of BIG-Bench Hard (Suzgun et al. 2023).
QA_TEMPLATE = "Q: {question}\nA:"
QA_SEPARATOR = "\n\n"
THINK = "Let's think step by step."
CONCLUDE = "So the answer is"


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """What is put around each question. The default adds nothing."""

    instruction: str = ""
    template: str = SLOT
    """Holds `{question}` once. Any other braces are text."""
    separator: str = "\n"
    """Goes between the instruction, each shot and the question."""
    style: str = "zero-shot"
    shots: int | None = None
    """How many solved problems go before the question. By default all of `worked`, or else 3."""
    worked: Sequence[Problem] = ()
    """Fixed shots. Without them, shots are drawn anew for each example from its own subtask."""
    choices: tuple[str, ...] = ()
    """Every possible answer, where there are few. Grading then finds one inside a longer reply."""
    forced: bool = False
    """The reply is one token: the likeliest of the `choices`, or with none, of the answer and the wrong answer."""

    def __post_init__(self) -> None:
        for name in ("instruction", "template", "separator"):
            if not isinstance(getattr(self, name), str):
                raise EdgewiseError(f"The {name} must be a string, not {getattr(self, name)!r}.")
        if self.template.count(SLOT) != 1:
            raise EdgewiseError(f"The template must hold {SLOT} exactly once, and {self.template!r} does not.")
        if self.style not in STYLES:
            raise EdgewiseError(f"Unknown prompting style {self.style!r}. Choose from {', '.join(STYLES)}.")
        if not isinstance(self.worked, Sequence) or not all(isinstance(p, Problem) for p in self.worked):
            raise EdgewiseError("The worked examples must be a list of Problems.")
        object.__setattr__(self, "worked", tuple(self.worked))
        object.__setattr__(self, "choices", text_tuple("The choices", self.choices))
        object.__setattr__(self, "forced", checked_value("forced", self.forced, bool))
        if self.forced and self.reasons:
            raise EdgewiseError("A forced reply leaves no room for a chain of thought.")
        if self.shots is not None:
            self._check_shots(self.shots)
        preamble(self, self.worked[: shot_count(self)])  # refuses worked examples that lack their reasoning

    def _check_shots(self, shots: int) -> None:
        if not isinstance(shots, int) or isinstance(shots, bool) or shots < 0:
            raise EdgewiseError(f"shots must be a whole number, 0 or more, not {shots!r}.")
        if self.style == "zero-shot" and shots:
            raise EdgewiseError(f"A zero-shot prompt cannot have {shots} shots. Set the style to few-shot.")
        if self.style != "zero-shot" and not shots:
            raise EdgewiseError(f"A {self.style} prompt needs at least one shot. For none, choose zero-shot.")
        if self.worked and shots > len(self.worked):
            raise EdgewiseError(f"{shots} shots were asked for, but there are only {len(self.worked)} worked examples.")

    @property
    def reasons(self) -> bool:
        return self.style == "chain-of-thought"

    @property
    def stop(self) -> tuple[str, ...]:
        """Stop strings, which show that a reply has run on into another question. A bare prompt has none."""
        if self.template == SLOT and not self.instruction and not shot_count(self):
            return ()
        next_question = self.separator + self.template.partition(SLOT)[0].rstrip(" ")
        return (next_question,) if next_question.strip(" ") else ()


def shot_count(prompting: Prompting) -> int:
    if prompting.style == "zero-shot":
        return 0
    return prompting.shots or len(prompting.worked) or DEFAULT_SHOTS


def prompt_of(prompting: Prompting, item: Item) -> str:
    """The clean prompt that `apply_template` gives, for which the whole example need not be made."""
    if _keeps_its_spacing(prompting, item):
        return prompting.template.removesuffix(SLOT) + question_of(item)
    return _in_template(prompting, question_of(item))


def _keeps_its_spacing(prompting: Prompting, item: Item) -> bool:
    """Whether the answer still follows the example's own text."""
    return isinstance(item, Example) and prompting.template.endswith(SLOT) and not prompting.reasons


def _in_template(prompting: Prompting, question: str) -> str:
    text = prompting.template.replace(SLOT, question).rstrip(" ")
    return text + _spaced(text, THINK) if prompting.reasons else text


def apply_template(prompting: Prompting, item: Item) -> Example:
    """`item` inside the template, with no instruction or shots yet."""
    if isinstance(item, Example) and _keeps_its_spacing(prompting, item):
        return prefixed(prompting.template.removesuffix(SLOT), item)
    clean = _in_template(prompting, question_of(item))
    if isinstance(item, Problem):
        return Example(clean, _spaced(clean, item.answer), spans=item.spans)
    example = replace(item, clean=clean, corrupted=item.corrupted and _in_template(prompting, item.corrupted))
    return with_answers(example, lambda answer: _spaced(clean, answer))


def preamble(prompting: Prompting, shots: Sequence[Item]) -> str:
    """Everything that goes before the question."""
    parts = [prompting.instruction] if prompting.instruction else []
    parts += [_shot_text(prompting, shot) for shot in shots]
    return "".join(part + prompting.separator for part in parts)


def prefixed(text: str, example: Example) -> Example:
    corrupted = example.corrupted and text + example.corrupted
    return replace(example, clean=text + example.clean, corrupted=corrupted)


def as_plain_text(example: Example) -> Example:
    """A conversation as questions and answers, which a base model can continue. Any other example stays as it is."""
    if not isinstance(example.clean, Conversation):
        return example
    layouts = {"system": "{}\n\n", "user": "Q: {}\nA:", "assistant": " {}\n\n"}
    text = "".join(layouts[turn["role"]].format(turn["content"].strip()) for turn in example.clean.turns)
    return with_answers(replace(example, clean=text, corrupted=None), lambda answer: " " + answer.strip())


def _shot_text(prompting: Prompting, shot: Item) -> str:
    example = apply_template(prompting, shot)
    if not example.has_answer:
        raise EdgewiseError(
            f"A shot shows its answer, and {question_of(shot)[:60]!r} has none. Give every row an answer, or leave out "
            "the shots."
        )
    if not prompting.reasons:
        return example.clean + example.answer
    if not isinstance(shot, Problem) or shot.reasoning is None:
        raise EdgewiseError(
            f"Chain of thought needs worked examples with reasoning, and {question_of(shot)!r} has none. "
            "Give a prompt file with --worked, or in Python, Prompting(worked=[Problem(..., reasoning=...)])."
        )
    gap = "" if shot.reasoning[0].isspace() else " "
    return f"{example.clean}{gap}{shot.reasoning.rstrip(' ')} {CONCLUDE} {shot.answer.strip()}."


def _spaced(prompt: str, text: str) -> str:
    """`text` as it follows `prompt`: after one space, unless it starts a line."""
    return text.lstrip(" ") if prompt.endswith("\n") else " " + text.lstrip(" ")


# Chat models put a colon or bold type before the answer.
_CONCLUSION = re.compile(r"the answer is\b[\s:*]*", re.IGNORECASE)
_NUMBER_WITH_SEPARATOR = re.compile(r"\d[.,]\d")
# These scripts put no space after a word (in Korean, before a particle), so a letter may follow a complete answer.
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
    """A chat model needs no stop strings: it ends its own turn, and may start new lines before it answers."""
    return () if chat else prompting.stop


def before_stop(response: str, stops: Iterable[str]) -> str:
    """`response` up to its first stop string, not counting any in its leading white space."""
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
    if prompting.reasons and not conclusions:
        return _NO_ANSWER
    if conclusions and (prompting.reasons or (chat and not prompting.choices)):
        start = conclusions[-1]
    right = [answer.strip() for answer in (example.answer, *example.accepted)]

    if prompting.forced:
        return Grade(response.strip(), start, response.strip() in right)
    if prompting.choices:
        return _grade_choice(_choices_given(reply, prompting.choices), [start, *conclusions[-1:]], right)
    for answer in sorted(right, key=len, reverse=True):
        if not answer:  # an answer that is all white space, such as a line break
            if response.startswith(example.answer):
                return Grade(example.answer, 0, True)
        elif response.startswith(answer, start) and not _inside_word(response, start + len(answer)):
            return Grade(answer, start, True)
    return _wrong_answer(reply, start, right[0])


def _grade_choice(given: Mapping[int, str], expected_at: Sequence[int], right: Sequence[str]) -> Grade:
    """Prefers a choice at an offset where an answer is expected. One further on counts only if it has no rival."""
    start = next((offset for offset in expected_at if offset in given), None)
    if start is None:
        later = [offset for offset in given if offset > expected_at[-1]]
        if len({given[offset] for offset in later}) != 1:
            return _NO_ANSWER
        start = min(later)
    return Grade(given[start], start, given[start].casefold() in map(str.casefold, right))


def _wrong_answer(reply: str, start: int, right: str) -> Grade:
    """Takes as many words of the reply as the right answer has. If that is a number, they must hold a digit."""
    words = list(re.finditer(r"\S+", reply[start:].partition("\n")[0]))[: len(right.split()) or 1]
    text = reply[start : start + words[-1].end()] if words else ""
    if not text or (right.isdecimal() and not any(char.isnumeric() for char in text)):
        return _NO_ANSWER
    return Grade(text.rstrip(".,;!") or text, start, False)


def _choices_given(reply: str, choices: Iterable[str]) -> dict[int, str]:
    """The choices that stand as whole words in `reply`, by offset. The longer wins where two overlap."""
    ordered = sorted((choice.strip() for choice in choices), key=len, reverse=True)
    pattern = "|".join(f"({re.escape(choice)})" for choice in ordered)
    return {
        match.start(): ordered[match.lastindex - 1]
        for match in re.finditer(pattern, reply, re.IGNORECASE)
        if match.lastindex and not _inside_word(reply, match.start()) and not _inside_word(reply, match.end())
    }


def _inside_word(text: str, at: int) -> bool:
    """Whether `text[at - 1]` and `text[at]` belong to the same word or number."""
    if not 0 < at < len(text):
        return False
    before, after = text[at - 1], text[at]
    if (before.isnumeric() and after.isnumeric()) or _NUMBER_WITH_SEPARATOR.match(text, at - 1):
        return True
    if unicodedata.category(after).startswith("M"):
        return True
    return all(
        unicodedata.category(char)[0] in "LMN" and not unicodedata.name(char, "").startswith(_UNSPACED)
        for char in (before, after)
    )
