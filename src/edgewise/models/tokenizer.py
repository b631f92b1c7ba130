"""The rules by which text becomes tokens."""

from dataclasses import dataclass
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.models.frame import Tokens
from edgewise.models.transformer import common_length


@dataclass(frozen=True)
class Tokenizer:
    inner: Any  # Hugging Face's
    bos: int | None
    """The token that goes first, exactly once."""
    ends: frozenset[int]
    """The tokens that end a response."""
    vocab: int
    """How many tokens the model has embeddings for."""

    @property
    def pad(self) -> int:
        pad = self.inner.eos_token_id if self.inner.pad_token_id is None else self.inner.pad_token_id
        if pad is None:
            raise EdgewiseError("These pairs need padding, but the tokenizer has no pad token and no EOS.")
        return int(pad)

    def bare(self, text: str) -> Tokens:
        """The tokens of `text` alone."""
        tokens = tuple(self.inner.encode(text, add_special_tokens=False, verbose=False))
        if max(tokens, default=0) >= self.vocab:
            raise EdgewiseError(
                f"The tokenizer gives token {max(tokens)}, but the model knows only {self.vocab}: "
                "they do not belong together."
            )
        return tokens

    def encode(self, text: str) -> Tokens:
        tokens = self.bare(text)
        while tokens and tokens[0] == self.bos:
            tokens = tokens[1:]
        return tokens if self.bos is None else (self.bos, *tokens)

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
        before, whole = (
            self.inner.decode(list(part), skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for part in (after[-4:], after[-4:] + tokens)
        )
        return str(whole[len(before) :])

    def chat(self, prompt: str) -> str:
        """`prompt` as a user's turn, up to where the assistant's reply starts."""
        if not self.inner.chat_template:
            raise EdgewiseError("This model's tokenizer has no chat template. Leave out `chat`.")
        turn = [{"role": "user", "content": prompt}]
        return str(
            self.inner.apply_chat_template(turn, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        )
