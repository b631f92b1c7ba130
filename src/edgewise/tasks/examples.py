"""The problems and examples that a task is made of, and their named spans.

A span is a part of a prompt that plays the same role in every example, however long each is.

A span is given by its text, or by its characters as (start, stop). Spans with the same text take its occurrences in
order, as in `S1=Tom; S2=Tom`, and may not overlap.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from typing import NoReturn

from edgewise.errors import EdgewiseError

MAX_SPANS = 128

SpanSpec = Mapping[str, str | Sequence[int]] | Sequence[str]
"""Each span's text or its characters `(start, stop)`, by name; or else a name for each token of the prompt."""


@dataclass(frozen=True)
class Spans:
    """The spans of `text`, which is a prompt before any shots or template are put around it.

    They are checked only when they are used, so that a column of this name cannot spoil a run that ignores it.
    """

    text: str
    written: object
    location: str | None = None
    """For messages, such as "pairs.csv, row 3"."""

    @property
    def token_names(self) -> Sequence[str] | None:
        """A name for each token, if the spans were given in that way."""
        names = self.written
        if isinstance(names, str) or not isinstance(names, Sequence):
            return None
        if not all(isinstance(name, str) for name in names):
            raise self.error('are a list, which must hold a name for each token. Or write {"name": "its text"}.')
        return names

    def characters(self) -> dict[str, range]:
        """The characters of `text` that each span covers."""
        if not isinstance(self.written, Mapping) or not all(isinstance(n, str) and n.strip() for n in self.written):
            raise self.error(f"are {str(self.written)[:80]!r}. Write them as in: subject=Mary; verb=gave")
        if len(self.written) > MAX_SPANS:
            raise self.error(f"number {len(self.written):,}, past the limit of {MAX_SPANS}.")
        texts = {name: value for name, value in self.written.items() if isinstance(value, str)}
        found = {name: self._offsets(name, value) for name, value in self.written.items() if name not in texts}
        for text in dict.fromkeys(texts.values()):
            found |= self._occurrences([name for name in texts if texts[name] == text], text, list(found.values()))
        ordered = sorted(found.items(), key=lambda span: span[1].start)
        for (first, before), (second, after) in pairwise(ordered):
            if after.start < before.stop:
                raise self.error(f"{first!r} and {second!r} overlap. A token can belong to only one.")
        return dict(ordered)

    def check(self) -> None:
        """Refuse what can be seen to be wrong without a tokenizer."""
        if self.token_names is None:
            self.characters()

    def error(self, predicate: str) -> EdgewiseError:
        where = f"In {self.location}, the spans" if self.location else f"In {self.text[:60]!r}, the spans"
        return EdgewiseError(f"{where} {predicate}")

    def _offsets(self, name: str, value: object) -> range:
        numbers = list(map(str, value)) if isinstance(value, Sequence) else []
        is_pair = len(numbers) == 2 and all(re.fullmatch(r"[0-9]{1,9}", number) for number in numbers)
        if not is_pair or not int(numbers[0]) < int(numbers[1]) <= len(self.text):
            raise self.error(
                f"give {name!r} as {str(value)[:40]}. Give its text, or its characters as [start, stop], counted "
                f"from 0 and within the prompt's {len(self.text)}."
            )
        return range(*map(int, numbers))

    def _occurrences(self, names: Sequence[str], text: str, taken: Sequence[range]) -> dict[str, range]:
        """Spans that have the same text get its occurrences in order. Whole words go before parts of words."""
        text = text.strip()
        for pattern in rf"(?<!\w){re.escape(text)}(?!\w)", re.escape(text):
            if text and (found := list(self._free_matches(pattern, taken))):
                break
        else:
            raise self.error(f"give {names[0]!r} as {text[:40]!r}, which is not in the prompt, or is in another span.")
        if len(found) != len(names):
            raise self.error(
                f"name {text[:40]!r} {_times(len(names))}, and the prompt has it {_times(len(found))}. Name each "
                'occurrence in order, or give the characters, as in {"subject": [10, 14]}.'
            )
        return dict(zip(names, found, strict=True))

    def _free_matches(self, pattern: str, taken: Sequence[range]) -> Iterator[range]:
        for match in re.finditer(pattern, self.text):
            if not any(span.start < match.end() and match.start() < span.stop for span in taken):
                yield range(*match.span())


def spans_of(text: str, spans: "SpanSpec | Spans | None") -> Spans | None:
    """Spans that already know their text keep it, so they survive a template being put around it."""
    return spans if isinstance(spans, Spans) else Spans(text, spans) if spans else None


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


@dataclass(frozen=True)
class Problem:
    """A question and its answer, before any prompt is put around them."""

    question: str
    answer: str
    _: KW_ONLY
    reasoning: str | None = None
    """The steps to the answer. Only the worked examples of a chain-of-thought prompt need them."""
    spans: SpanSpec | Spans | None = field(default=None, repr=False, compare=False)
    """Named parts of the question, as `Example` has them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "spans", spans_of(self.question, self.spans))
        require_text("A problem's question", self.question)
        require_text("A problem's answer", self.answer)
        if self.reasoning is not None:
            require_text("A problem's reasoning", self.reasoning)


class TokenId(str):
    """An answer that is given as one token's id. It reads `<token 7>`, and refuses to become part of a text."""

    @classmethod
    def of(cls, number: int) -> "TokenId":
        return cls(f"<token {number}>")

    @property
    def number(self) -> int:
        return int(self[len("<token ") : -1])

    def __repr__(self) -> str:
        return f"TokenId.of({self.number})"

    def lstrip(self, chars: str | None = None, /) -> "TokenId":
        return self  # A plain str would get past the check in __radd__.

    def __radd__(self, text: str) -> NoReturn:
        raise EdgewiseError(
            "An answer that is a token id must follow its prompt directly, so it takes no shots, template or "
            "chat. Leave those out, or give the answers as text."
        )


Turn = Mapping[str, str]
"""Its role, its content, and perhaps its speaker's name, as a chat template takes them."""


class Conversation(str):
    """A prompt that is the turns before a reply. It reads as their JSON, until a chat template writes it out."""

    @classmethod
    def of(cls, turns: Sequence[Turn]) -> "Conversation":
        return cls(json.dumps(turns, ensure_ascii=False))

    @property
    def turns(self) -> list[Turn]:
        return list(json.loads(self))

    def __radd__(self, text: str) -> "Conversation":
        if text:
            raise EdgewiseError(NO_SHOTS_IN_CONVERSATIONS)
        return self


NO_SHOTS_IN_CONVERSATIONS = (
    "A conversation takes no --shots, --worked or --prompting. Write any shots as earlier turns."
)
OWN_ANSWER = "<the model's own answer>"
"""The answer of an example that has none. What the model replies is scored in its place, and is not graded."""


@dataclass(frozen=True)
class Example:
    """A clean prompt and a corrupted one, with their answers. An answer follows its prompt with no space added."""

    clean: str
    answer: str = OWN_ANSWER
    _: KW_ONLY
    corrupted: str | None = None
    wrong_answer: str | None = None
    """What `logit-diff` sets against the answer, and what the corrupted prompt continues with."""
    accepted: tuple[str, ...] = ()
    """Every right answer, where there are several. `prob-diff` sets them against `rejected`."""
    rejected: tuple[str, ...] = ()
    # Spans change no score, so they are not compared, and stay out of the digests of stored work.
    spans: SpanSpec | Spans | None = field(default=None, repr=False, compare=False)
    """Named parts of the clean prompt, as in `{"subject": "Mary"}`, by which positions line up between examples."""
    fact: str | None = field(default=None, repr=False, compare=False)
    """Examples with the same one are wordings of one fact. They count once, and are held out together."""
    _partner: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """If the corrupted prompt was borrowed, what its own example is `known_by`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "spans", spans_of(self.clean, self.spans))
        require_text("An example's clean prompt", self.clean)
        require_text("An example's answer", self.answer)
        for name in ("corrupted", "wrong_answer", "fact"):
            if getattr(self, name) is not None:
                require_text(f"An example's {name}", getattr(self, name))
        for name in ("accepted", "rejected", "_partner"):
            if type(texts := getattr(self, name)) is not tuple or texts:  # most are empty, and a draw makes several
                object.__setattr__(self, name, text_tuple(f"An example's {name}", texts))

    @property
    def has_answer(self) -> bool:
        return self.answer != OWN_ANSWER


Item = Problem | Example


def question_of(item: Item) -> str:
    return item.question if isinstance(item, Problem) else item.clean


def has_answer(item: Item) -> bool:
    return isinstance(item, Problem) or item.has_answer


def known_by(item: Item) -> tuple[str, ...]:
    """Its question, and its fact if other wordings have that too."""
    fact = item.fact if isinstance(item, Example) else None
    return (question_of(item).strip(), *([f"the fact {fact}"] if fact else []))


def corrupted_of(item: Item) -> str | None:
    return None if isinstance(item, Problem) else item.corrupted


def with_answers(example: Example, rewrite: Callable[[str], str]) -> Example:
    return replace(
        example,
        answer=rewrite(example.answer) if example.has_answer else OWN_ANSWER,
        wrong_answer=example.wrong_answer and rewrite(example.wrong_answer),
        accepted=tuple(map(rewrite, example.accepted)),
        rejected=tuple(map(rewrite, example.rejected)),
    )


def require_text(what: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise EdgewiseError(f"{what} must be a string that is not empty, not {value!r}.")
    require_characters(what, value)


def require_characters(what: str, text: str) -> None:
    """Python reads a command's bytes that are not UTF-8 as surrogates, and no tokenizer takes those."""
    if not text.isascii() and (found := re.search("[\ud800-\udfff]", text)):
        raise EdgewiseError(f"{what} holds {found[0]!r}, which is not a character. Give it as UTF-8, or remove that.")


def text_tuple(what: str, values: Iterable[str]) -> tuple[str, ...]:
    """A single string is refused, since it would be read letter by letter."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise EdgewiseError(f"{what} must be a list of strings, not {values!r}.")
    values = tuple(values)
    for value in values:
        require_text(f"{what}: each one", value)
    return values
