"""What one node does for a prediction, by patching it exactly.

    lead     = logit(answer) − logit(wrong answer), at the first token where the two differ
    effect   = lead(clean) − lead(node patched),    which is above 0 for a node that helps

An example with no wrong answer sets its answer against all other tokens, as log-odds, at the token whose prediction
the corruption moves most. The direct effect is that of patching the node for the output alone.

A node promotes the tokens whose logits fall most when it is patched. Only plausible tokens are ranked, since the
largest changes in a whole vocabulary are often of tokens that the model would never say.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from edgewise.engine.pairs import UNKNOWN_CLASS, Pair
from edgewise.methods.interventions import against_wrong
from edgewise.models.tensors import Logits

PLAUSIBLE = 100
"""A token is plausible if it is among so many of the likeliest, on the clean input or on the corrupted one."""
TOP_TOKENS = 5


class Tokens(NamedTuple):
    """The tokens that a node promotes most, and then those that it suppresses most, from the largest change down."""

    ids: Int[Tensor, "... pair 2 top"]
    changes: Float[Tensor, "... pair 2 top"]
    """What the node adds to each one's logit, beyond what it adds to the mean plausible token's."""


class Prediction:
    """One scored token of each pair of a batch, with what is right and wrong there."""

    def __init__(self, pairs: Sequence[Pair], clean: Logits, corrupted: Logits) -> None:
        """`corrupted` are the logits with every edge ablated."""
        moved = (clean.softmax(-1) - corrupted.softmax(-1)).abs().sum(-1).split([len(pair.answer) for pair in pairs])
        self.right, self.wrong = (clean.new_zeros(len(pairs), clean.shape[-1], dtype=torch.bool) for _ in range(2))
        self.rows, first = list[int](), 0
        for i, pair in enumerate(pairs):
            place, right, wrong = against_wrong(pair) or (int(moved[i].argmax()), pair.right, ())
            right = right or pair.answer[place : place + 1]
            self.rows.append(first + place)
            self.right[i, clean[first + place].argmax() if UNKNOWN_CLASS in right else list(right)] = True
            self.wrong[i, list(wrong)] = True
            first += len(pair.answer)
        self._rivals = self.wrong | (~self.right & ~self.wrong.any(1, keepdim=True))
        self._clean = clean[self.rows]
        likeliest = (x[self.rows].topk(min(PLAUSIBLE, x.shape[-1])).indices for x in (clean, corrupted))
        self._plausible = (self.right | self.wrong).scatter(1, torch.cat(list(likeliest), 1), True)

    def lead(self, logits: Logits) -> Float[Tensor, "... pair"]:
        own = logits[..., self.rows, :]
        return own.where(self.right, -torch.inf).logsumexp(-1) - own.where(self._rivals, -torch.inf).logsumexp(-1)

    def tokens(self, patched: Logits) -> Tokens:
        """From the logits with the node patched."""
        change = (self._clean - patched[..., self.rows, :]).where(self._plausible, 0)
        change -= change.sum(-1, keepdim=True) / self._plausible.sum(-1, keepdim=True)
        both = torch.stack([change, -change], -2).where(self._plausible[:, None], -torch.inf)
        sizes, ids = both.topk(max(min(TOP_TOKENS, both.shape[-1] // 4), 1))
        return Tokens(ids, sizes * sizes.new_tensor([[1], [-1]]))
