"""A prompt as a user's turn, up to where the assistant's reply starts.

That place comes from the template's rendering of a whole turn. Its generation prompt will not do: gpt-oss's stops
before the name of a channel, and a reasoning model's opens a think block.
"""

import json
import re
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from edgewise.errors import EdgewiseError

CHAT_DATE = datetime(2024, 7, 26)
"""What chat templates get in place of today's date. It is Llama 3's default, and stored runs depend on it."""

# transformers gives templates the clock as `strftime_now`, and lets no function be passed in to replace it.
_CLOCK = re.compile(r"\bstrftime_now\s*\(")
_CLOCK_WITH_FORMAT = re.compile(r"""\bstrftime_now\s*\(\s*(["'])((?:(?!\1).)*)\1\s*\)""")
_QUESTION, _REPLY = "Edgewisequestion", "Edgewisereply"


class ChatTemplate:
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
            raise EdgewiseError("This model's tokenizer has no chat template. Leave out `chat`.")
        self._tokenizer, self._template = tokenizer, _with_fixed_date(tokenizer.get_chat_template())
        self.head, _, rest = self._rendered(user=_QUESTION, assistant=_REPLY).partition(_QUESTION)
        if _REPLY not in rest:
            raise EdgewiseError(
                "The chat template does not write a user's turn and then the reply, so the reply's place is unknown. "
                "Leave out `chat`, and write the whole prompts yourself."
            )
        tail, self.generation_tail = rest.partition(_REPLY)[0], self._rendered(user=_QUESTION).partition(_QUESTION)[2]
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

    def _rendered(self, **turns: str) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns.items()],
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt="assistant" not in turns,
                enable_thinking=False,
            )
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
