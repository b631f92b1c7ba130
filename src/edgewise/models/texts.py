"""Texts as the inputs of a classifier or a masked language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from edgewise.errors import EdgewiseError
from edgewise.models.networks.network import Inputs
from edgewise.models.tokenizer import Tokens

MASK = "[MASK]"
"""It stands for the model's own mask token, however that is spelt."""


@dataclass(frozen=True, eq=False)
class TextReader:
    tokenizer: Any
    context: int
    vocab: int
    scores: str
    """Which token the logits are read at: `first`, `last` or `mask`."""

    @property
    def pad(self) -> int:
        known = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id)
        if (pad := next((token for token in known if token is not None and token < self.vocab), None)) is None:
            raise EdgewiseError("These texts need padding, but the tokenizer has no pad token and no EOS.")
        return int(pad)

    def tokens(self, text: str) -> Tokens:
        tokens = self._encode(text)
        if not 0 < len(tokens) <= self.context:
            raise EdgewiseError(f"The text has {len(tokens):,} tokens, and the model takes 1 to {self.context:,}.")
        if max(tokens) >= self.vocab:
            raise EdgewiseError(f"The tokenizer gives token {max(tokens)}, but the model knows only {self.vocab}.")
        if self.scores == "mask" and (count := tokens.count(self.tokenizer.mask_token_id)) != 1:
            raise EdgewiseError(
                f"A masked language model needs {MASK} once in each text, and {text[:80]!r} has {count}."
            )
        return tokens

    def token_at_mask(self, text: str, word: str) -> int | None:
        """The word's token where it stands in place of the mask, if it has just one."""
        masked, filled = (
            self.tokens(text),
            self._encode(text.replace(self.tokenizer.mask_token, MASK).replace(MASK, word)),
        )
        token = filled[self._scored(masked)] if len(filled) == len(masked) else None
        return None if token == self.tokenizer.unk_token_id else token

    def line_up(self, clean: Tokens, corrupted: Tokens) -> bool:
        """Whether the two have one length, and are read at the same position."""
        return len(clean) == len(corrupted) and self._scored(clean) == self._scored(corrupted)

    def blanked(self, tokens: Tokens) -> Tokens:
        special = set(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}
        return tuple(token if token in special else self.pad for token in tokens)

    def __call__(self, rows: Sequence[tuple[Tokens, str | None]]) -> Inputs:
        width = max(len(tokens) for tokens, _ in rows)
        ids = torch.tensor([tokens + tuple(self.pad for _ in range(width - len(tokens))) for tokens, _ in rows])
        mask = torch.arange(width) < torch.tensor([len(tokens) for tokens, _ in rows])[:, None]
        scored = torch.tensor([self._scored(tokens) for tokens, _ in rows]) if self.scores == "mask" else None
        return Inputs(ids, {"attention_mask": mask.long()}, scored)

    def _encode(self, text: str) -> Tokens:
        text = text.replace(MASK, self.tokenizer.mask_token) if self.scores == "mask" else text
        return tuple(self.tokenizer.encode(text, verbose=False))

    def _scored(self, tokens: Tokens) -> int:
        if self.scores == "mask":
            return tokens.index(self.tokenizer.mask_token_id)
        return 0 if self.scores == "first" else len(tokens) - 1
