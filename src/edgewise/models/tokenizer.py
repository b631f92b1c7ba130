"""The rules by which text becomes tokens."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

from edgewise.errors import EdgewiseError

Tokens = tuple[int, ...]
T = TypeVar("T")

_CHARACTERS_AT_ONCE = 100_000
_ENCODING_STEPS = ("__call__", "encode", "_encode_plus")

CHAT_DATE = datetime(2024, 7, 26)
"""What chat templates get in place of today's date. It is Llama 3's default, and stored runs depend on it."""

# transformers gives templates the clock as `strftime_now`, and lets no function be passed in to replace it.
_CLOCK = re.compile(r"\bstrftime_now\s*\(")
_CLOCK_WITH_FORMAT = re.compile(r"""\bstrftime_now\s*\(\s*(["'])((?:(?!\1).)*)\1\s*\)""")


def common_length(*rows: Tokens) -> int:
    """How many tokens all `rows` start with."""
    first, last = min(rows), max(rows)
    return next((i for i, token in enumerate(first) if token != last[i]), len(first))


@dataclass(frozen=True)
class Tokenizer:
    inner: Any  # Hugging Face's
    bos: int | None
    """The token that goes first, exactly once."""
    ends: frozenset[int]
    """The tokens that end a response."""
    vocab: int
    """How many tokens the model has embeddings for."""
    _read_ahead: dict[str, Tokens] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def pad(self) -> int:
        """The pad token, or EOS if there is none with an embedding."""
        for token in self.inner.pad_token_id, self.inner.eos_token_id:
            if token is not None and token < self.vocab:
                return int(token)
        raise EdgewiseError("These pairs need padding, but the model has no pad token and no EOS.")

    def bare(self, text: str) -> Tokens:
        """The tokens of `text`, with no BOS."""
        tokens = self._read_ahead.get(text) or self._cached_encode(text)
        if max(tokens, default=0) >= self.vocab:
            if max(tokens) == self.inner.unk_token_id:
                known = " ".join(self.inner.convert_ids_to_tokens(range(min(self.vocab, 64))))
                raise EdgewiseError(f"The model has no token for some of {text[:80]!r}. Its tokens are: {known}")
            raise EdgewiseError(
                f"The tokenizer gives token {max(tokens)}, but the model knows only {self.vocab}: "
                "they do not belong together."
            )
        return tokens

    @cached_property
    def _cached_encode(self) -> Callable[[str], Tokens]:
        """Making a pair encodes the same few texts many times, which would take longer than a GPU takes to score it."""
        inner = self.inner
        return lru_cache(16)(lambda text: tuple(inner.encode(text, add_special_tokens=False, verbose=False)))

    def reading_ahead(self, items: Iterable[T], texts_of: Callable[[T], Iterable[str]]) -> Iterator[T]:
        """Yield `items`, once the texts that each will need have been encoded, many at a time and on every core."""
        from transformers import PreTrainedTokenizerFast as Plain

        # A tokenizer with steps of its own, such as Code Llama's, may read a list otherwise than a single text.
        if any(getattr(type(self.inner), name, None) is not getattr(Plain, name) for name in _ENCODING_STEPS):
            yield from items
            return
        waiting, texts, size = list[T](), list[str](), 0
        for item in items:
            waiting.append(item)
            texts += (own := list(texts_of(item)))
            if (size := size + 1 + sum(map(len, own))) >= _CHARACTERS_AT_ONCE:
                yield from self._with_encoded(waiting, texts)
                waiting, texts, size = [], [], 0
        yield from self._with_encoded(waiting, texts)

    def _with_encoded(self, items: list[T], texts: list[str]) -> Iterator[T]:
        if texts:
            encoded = self.inner(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
            self._read_ahead.update(zip(texts, map(tuple, encoded["input_ids"]), strict=True))
        try:
            yield from items
        finally:
            self._read_ahead.clear()

    def encode(self, text: str) -> Tokens:
        tokens = self.bare(text)
        while tokens and tokens[0] == self.bos:
            tokens = tokens[1:]
        return tokens if self.bos is None else (self.bos, *tokens)

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters of `text` that each of its `bare` tokens stands for, as `(start, stop)`."""
        if not getattr(self.inner, "is_fast", False):
            raise EdgewiseError("This tokenizer cannot say which characters a token covers, so it takes no spans.")
        encoded = self.inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(encoded["offset_mapping"])

    def prompt(self, text: str) -> Tokens:
        """A prompt for the model to continue. Its trailing space belongs to the next token."""
        return self.encode(text.rstrip(" "))

    def split(self, prompt: str, answer: str) -> tuple[Tokens, Tokens]:
        """Prompt and answer, tokenised together. A token that holds some of each is the answer's."""
        tokens = self.encode(prompt + answer)
        boundary = common_length(tokens, self.prompt(prompt))
        return tokens[:boundary], tokens[boundary:]

    def decode(self, tokens: Tokens, after: Tokens = ()) -> str:
        """The text of `tokens`. SentencePiece drops a leading space unless it is told what came before."""
        return self._cached_decode(after[-4:] + tokens)[len(self._cached_decode(after[-4:])) :]

    @cached_property
    def _cached_decode(self) -> Callable[[Tokens], str]:
        """A reply is decoded after each of its tokens, and most prompts end alike."""
        decode = partial(self.inner.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return lru_cache(1024)(lambda tokens: str(decode(list(tokens))))

    def chat(self, prompt: str) -> str:
        """`prompt` as a user's turn, up to where the assistant's reply starts."""
        return self._conversation(user=prompt)

    @cached_property
    def reply_gap(self) -> str:
        """The space, if any, that the chat template puts before a reply, as in "[/INST] Yes"."""
        return " " if self._conversation(user="?", assistant="Yes").startswith(self.chat("?") + " Yes") else ""

    @property
    def chat_date(self) -> str | None:
        """The date that the chat template is given in place of today's, if it asks for one."""
        is_dated = self.inner.chat_template and _CLOCK.search(self.inner.get_chat_template())
        return CHAT_DATE.date().isoformat() if is_dated else None

    @cached_property
    def _template(self) -> str:
        if not self.inner.chat_template:
            raise EdgewiseError("This model's tokenizer has no chat template. Leave out `chat`.")
        return _with_fixed_date(self.inner.get_chat_template())

    def _conversation(self, **turns: str) -> str:
        return self.inner.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns.items()],
            chat_template=self._template,
            tokenize=False,
            add_generation_prompt="assistant" not in turns,
            enable_thinking=False,
        )


def _with_fixed_date(template: str) -> str:
    """`template`, with each reading of the clock replaced by the text that it would give on `CHAT_DATE`."""
    fixed = _CLOCK_WITH_FORMAT.sub(lambda call: json.dumps(CHAT_DATE.strftime(call[2]), ensure_ascii=False), template)
    if _CLOCK.search(fixed):
        raise EdgewiseError(
            "The chat template calls `strftime_now` with a computed format, so edgewise cannot fix its date, and the "
            "prompts would change from day to day. Write a date in place of that call in the tokenizer's template."
        )
    return fixed
