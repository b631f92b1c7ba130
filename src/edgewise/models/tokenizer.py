"""The rules by which text becomes tokens, and by which a prompt becomes a user's turn in a chat.

- A prompt starts, once, with what its tokenizer puts first by itself, or else with its BOS. `--no-bos` adds nothing.
- Prompt and answer are tokenised together. A prompt's trailing space moves to the answer, and so does a token that
  holds some of each.
- `--chat` sends the whole prompt, with its shots, as one user's turn. The answer stands where the template puts a
  finished reply, outside any think block. A prompt that already has the template does not get it again.
- A template that writes today's date is given 26 July 2024, so that a run can be repeated on any day.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

from jinja2 import TemplateError

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Conversation, Turn

Tokens = tuple[int, ...]
T = TypeVar("T")

_CHARACTERS_AT_ONCE = 100_000
_ENCODING_STEPS = ("__call__", "encode", "_encode_plus")
CHAT_DATE = datetime(2024, 7, 26)
"""What chat templates get in place of today's date. It is Llama 3's default, and stored runs depend on it."""
# transformers gives templates the clock as `strftime_now`, and lets no function be passed in to replace it.
_CLOCK = re.compile(r"\bstrftime_now\s*\(")
_CLOCK_WITH_FORMAT = re.compile(r"""\bstrftime_now\s*\(\s*(["'])((?:(?!\1).)*)\1\s*\)""")
_QUESTION, _REPLY = "Edgewisequestion", "Edgewisereply"
PART_OF_A_CHARACTER = "(part of a character)"
_MOST_TOKENS_OF_A_CHARACTER = 12  # it has at most four bytes, but tokens can straddle several characters in a row


def common_length(*rows: Tokens) -> int:
    """How many tokens all `rows` start with."""
    first, last = min(rows), max(rows)
    return next((i for i, token in enumerate(first) if token != last[i]), len(first))


def _with_bytes(name: str) -> str:
    """A byte-level tokenizer names the byte E6 "æ", which reads as a letter. SentencePiece's "<0xE6>" does not."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    if not set(name) <= byte_of.keys():
        return name
    text = bytes(map(byte_of.__getitem__, name)).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda found: f"<0x{ord(found[0]) - 0xDC00:02X}>", text)


def first_tokens(inner: Any, chat: bool = False) -> Tokens:
    """What a tokenizer puts before a text by itself, or else its BOS. With `chat`, only what the template does too."""
    special = set(inner.all_special_ids)
    texts = (inner.decode([token]) for token in range(len(inner)) if token not in special)
    text = next((text for text in texts if text.strip() and text.isprintable()), "")
    whole, bare = inner.encode(text), inner.encode(text, add_special_tokens=False)
    added: list[int] = next((whole[:i] for i in range(len(whole)) if whole[i : i + len(bare)] == bare), [])
    first = added or ([] if inner.bos_token_id is None else [inner.bos_token_id])
    if chat and inner.encode(ChatTemplate(inner).head, add_special_tokens=False)[: len(first)] != first:
        return ()
    return tuple(first)


@dataclass(frozen=True)
class Tokenizer:
    inner: Any  # Hugging Face's
    bos: int | None
    """The token that goes first, exactly once."""
    ends: frozenset[int]
    """The tokens that end a response."""
    vocab: int
    """How many tokens the model has embeddings for."""
    after_bos: Tokens = ()
    """Any further tokens that go before every text, as GLM's `<sop>` follows its `[gMASK]`."""
    _read_ahead: dict[str, Tokens] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def start(self) -> Tokens:
        return () if self.bos is None else (self.bos, *self.after_bos)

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
        tokens, start = self.bare(text), self.start
        while tokens and tokens[0] in start:
            tokens = tokens[1:]
        return start + tokens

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

    def stem(self, prompt: str, answers: Sequence[str]) -> Tokens:
        """The prompt's tokens, without any at its end that half or more of the answers merge with.

        A tokenizer that groups digits in threes never follows "17" with "32": it writes "173" and "2".
        """
        whole = self.prompt(prompt)
        if prompt.rstrip(" ")[-1:].isspace() or all(answer.startswith(" ") for answer in answers):
            return whole
        lengths = [common_length(whole, self.encode(prompt + answer)) for answer in answers]
        return whole[: min(lengths)] if 2 * lengths.count(len(whole)) <= len(lengths) and min(lengths) else whole

    def extensions(self, token: int) -> Tokens:
        """The tokens whose text starts with that of `token`."""
        return self._cached_extensions(token)

    @cached_property
    def _cached_extensions(self) -> Callable[[int], Tokens]:
        pieces = self.inner.convert_ids_to_tokens(range(min(len(self.inner), self.vocab)))
        return lru_cache(256)(lambda token: tuple(i for i, x in enumerate(pieces) if x and x.startswith(pieces[token])))

    def spelling(self, token: int) -> str:
        """One token's text, with its space. A special token gives its name, and part of a character its bytes."""
        text = self.decode((token,), after=(token,))
        if text and "\N{REPLACEMENT CHARACTER}" not in text:
            return text
        name = self.inner.convert_ids_to_tokens(token) or f"<token {token}>"
        return _with_bytes(name) if text else name

    def spellings(self, tokens: Tokens) -> list[str]:
        """Each token's text, with its space. Tokens that share a character all show it, as in "猫 (2/3)"."""
        texts, start = list[str](), 0
        while start < len(tokens):
            ends = range(start + 1, min(start + _MOST_TOKENS_OF_A_CHARACTER, len(tokens)) + 1)
            tried = ((end, self.decode(tokens[start:end], tokens[:start])) for end in ends)
            end, text = next(
                (each for each in tried if "\N{REPLACEMENT CHARACTER}" not in each[1]), (start + 1, PART_OF_A_CHARACTER)
            )
            if (parts := end - start) > 1:
                texts += [f"{text} ({part}/{parts})" for part in range(1, parts + 1)]
            else:
                texts.append(text or self.inner.convert_ids_to_tokens(tokens[start]) or f"<token {tokens[start]}>")
            start = end
        return texts

    def decode(self, tokens: Tokens, after: Tokens = ()) -> str:
        """The text of `tokens`. SentencePiece drops a leading space unless it is told what came before."""
        return self._cached_decode(after[-4:] + tokens)[len(self._cached_decode(after[-4:])) :]

    @cached_property
    def _cached_decode(self) -> Callable[[Tokens], str]:
        """A reply is decoded after each of its tokens, and most prompts end alike."""
        decode = partial(self.inner.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return lru_cache(1024)(lambda tokens: str(decode(list(tokens))))

    def chat(self, prompt: str) -> str:
        """`prompt` as a user's turn, or as its own turns, up to where the assistant's reply starts."""
        if isinstance(prompt, Conversation):
            return self.template.conversation(prompt.turns)
        return self.template.opening(prompt)

    @cached_property
    def template(self) -> "ChatTemplate":
        return ChatTemplate(self.inner)

    @property
    def chat_date(self) -> str | None:
        return chat_date(self.inner)


class ChatTemplate:
    """A prompt as a user's turn, up to where the assistant's reply starts.

    That place comes from the template's rendering of a whole turn. Its generation prompt will not do: gpt-oss's stops
    before the name of a channel, and a reasoning model's opens a think block.
    """

    head: str
    """What goes before a user's text."""
    tail: str
    """What goes between that text and the reply, except `gap`."""
    gap: str
    """The space, if any, that the template puts before a reply, as in "[/INST] Yes"."""
    generation_tail: str
    """What the template's generation prompt has in place of `tail`."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise EdgewiseError(
                "This model's tokenizer has no chat template, which conversations and `chat` need. Give a chat model "
                "as `--model`, such as HuggingFaceTB/SmolLM2-135M-Instruct. Or give plain prompts, without `chat`."
            )
        self._tokenizer, self._template = tokenizer, _with_fixed_date(tokenizer.get_chat_template())
        self.head, _, rest = self._rendered(user=_QUESTION, assistant=_REPLY).partition(_QUESTION)
        if _REPLY not in rest:
            raise EdgewiseError(
                "The chat template does not write a user's turn and then the reply, so the reply's place is unknown. "
                "Leave out `chat`, and write the whole prompts yourself."
            )
        tail, self.generation_tail = rest.partition(_REPLY)[0], self._rendered(user=_QUESTION).partition(_QUESTION)[2]
        self._closing = rest.partition(_REPLY)[2]
        self.gap = " " if tail.endswith(" ") and tail != self.generation_tail else ""
        self.tail = tail.removesuffix(self.gap)
        added = tokenizer.added_tokens_decoder.values()
        marks = [token.content for token in added if token.special and token.content in self.head + rest]
        self._marks = [mark for mark in (self.tail.strip(), *marks) if mark.strip()]

    def opening(self, prompt: str) -> str:
        """`prompt` as a user's turn, up to the reply. One that has the template already does not get it again."""
        if (written := self._before_tail(prompt)) is not None:
            return written + self.tail
        if mark := next((mark for mark in self._marks if mark in prompt), None):
            raise EdgewiseError(
                f"The prompt holds the chat template's {mark!r}, but is not a whole conversation that ends where a "
                "reply starts. Give only the user's text. To score the prompt as written, leave out `--chat`, and "
                "give `--no-bos`."
            )
        return self._rendered(user=prompt, assistant=_REPLY).rpartition(self.gap + _REPLY)[0]

    def conversation(self, turns: Sequence[Turn]) -> str:
        """The turns, up to the reply. Some templates write a system turn only while the user's turn is the last."""
        try:
            text = self._written(turns)
            if text.endswith(self.generation_tail):
                text = text.removesuffix(self.generation_tail) + self.tail
            else:
                text = self._written([*turns, {"role": "assistant", "content": _REPLY}]).rpartition(self.gap + _REPLY)[
                    0
                ]
        except TemplateError as error:
            roles = ", ".join(turn["role"] for turn in turns[:12])
            raise EdgewiseError(
                f"This model's chat template refuses the turns {roles} ({error}). Put any system turn's text into the "
                "user's first turn, and let the user and the assistant take turns."
            ) from error
        # A template may drop an earlier reply's reasoning, by design.
        if lost := next((x for x in turns if x["role"] != "assistant" and x["content"].strip() not in text), None):
            raise EdgewiseError(
                f"This model's chat template does not write the {lost['role']} turn {lost['content'][:60]!r} as it "
                "stands. Put its text into a user's turn, or remove it."
            )
        return text

    def reply(self, text: str) -> str:
        """The assistant's last turn as the template writes it, which may be without the white space around it."""
        written, start = self._rendered(user=_QUESTION, assistant=text), self.head + _QUESTION + self.tail
        reply = written.removeprefix(start).removesuffix(self._closing)
        if not (written.startswith(start) and written.endswith(self._closing) and reply.strip()):
            raise EdgewiseError(
                f"This model's chat template rewrites the answer {text[:60]!r}, as it may one that holds reasoning. "
                "Keep only the reply's own text in the assistant's last turn."
            )
        return reply

    def is_applied_to(self, prompt: str) -> bool:
        return self._before_tail(prompt) is not None

    def _before_tail(self, prompt: str) -> str | None:
        """None unless the prompt starts and ends as the template does. Its last line break may have been trimmed."""
        prompt = prompt.rstrip()
        for tail in sorted((self.tail.rstrip(), self.generation_tail.rstrip()), key=len, reverse=True):
            if tail and prompt.endswith(tail) and self._starts_a_conversation(prompt):
                return prompt.removesuffix(tail)
        return None

    def _starts_a_conversation(self, prompt: str) -> bool:
        """A system turn of the user's own may start with another marker than `head` does."""
        bos = self._tokenizer.bos_token or ""
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.content.strip())
        first_word = next(iter(self.head.removeprefix(bos).split()), "")
        return prompt.startswith((first_word, *added))

    def _written(self, turns: Sequence[Turn]) -> str:
        return self._tokenizer.apply_chat_template(
            list(turns),
            chat_template=self._template,
            tokenize=False,
            add_generation_prompt=turns[-1]["role"] != "assistant",
            enable_thinking=False,
        )

    def _rendered(self, **turns: str) -> str:
        try:
            return self._written([{"role": role, "content": content} for role, content in turns.items()])
        except TemplateError as error:
            raise EdgewiseError(
                f"The chat template cannot write a user's turn and a reply ({error}). Leave out `chat`, and write the "
                "whole prompts yourself."
            ) from error


def chat_date(tokenizer: Any) -> str | None:
    """The date that the chat template is given in place of today's, if it asks for one."""
    is_dated = tokenizer.chat_template and _CLOCK.search(tokenizer.get_chat_template())
    return CHAT_DATE.date().isoformat() if is_dated else None


def _with_fixed_date(template: str) -> str:
    """`template`, with each reading of the clock replaced by the text that it would give on `CHAT_DATE`."""
    fixed = _CLOCK_WITH_FORMAT.sub(lambda call: json.dumps(CHAT_DATE.strftime(call[2]), ensure_ascii=False), template)
    if _CLOCK.search(fixed):
        raise EdgewiseError(
            "The chat template calls `strftime_now` with a computed format, so edgewise cannot fix its date, and the "
            "prompts would change from day to day. Write a date in place of that call in the tokenizer's template."
        )
    return fixed
