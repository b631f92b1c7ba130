"""The problems and examples that a task is made of."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NoReturn

from edgewise.errors import EdgewiseError
from edgewise.tasks.spans import Spans, SpanSpec, spans_of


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


@dataclass(frozen=True)
class Example:
    """A clean prompt and a corrupted one, with their answers. An answer follows its prompt with no space added."""

    clean: str
    answer: str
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

    def __post_init__(self) -> None:
        object.__setattr__(self, "spans", spans_of(self.clean, self.spans))
        require_text("An example's clean prompt", self.clean)
        require_text("An example's answer", self.answer)
        for name in ("corrupted", "wrong_answer"):
            if getattr(self, name) is not None:
                require_text(f"An example's {name}", getattr(self, name))
        for name in ("accepted", "rejected"):
            object.__setattr__(self, name, text_tuple(f"An example's {name}", getattr(self, name)))


Item = Problem | Example


def question_of(item: Item) -> str:
    return item.question if isinstance(item, Problem) else item.clean


def corrupted_of(item: Item) -> str | None:
    return None if isinstance(item, Problem) else item.corrupted


def with_answers(example: Example, rewrite: Callable[[str], str]) -> Example:
    return replace(
        example,
        answer=rewrite(example.answer),
        wrong_answer=example.wrong_answer and rewrite(example.wrong_answer),
        accepted=tuple(map(rewrite, example.accepted)),
        rejected=tuple(map(rewrite, example.rejected)),
    )


def require_text(what: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise EdgewiseError(f"{what} must be a string that is not empty, not {value!r}.")


def text_tuple(what: str, values: Iterable[str]) -> tuple[str, ...]:
    """A single string is refused, since it would be read letter by letter."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise EdgewiseError(f"{what} must be a list of strings, not {values!r}.")
    values = tuple(values)
    for value in values:
        require_text(f"{what}: each one", value)
    return values
