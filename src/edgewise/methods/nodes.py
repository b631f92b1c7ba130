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
from jaxtyping import Bool, Float, Int
from torch import Tensor

from edgewise.engine.batches import AnyNetwork
from edgewise.engine.pairs import UNKNOWN_CLASS, Pair
from edgewise.methods.interventions import against_wrong
from edgewise.models.tensors import FinalStream, Logits

PLAUSIBLE, LEAST_PROBABILITY = 100, 1e-4
"""A token is plausible if it is among so many of the likeliest, and that likely, on either input."""
TOP_TOKENS = 5


class Tokens(NamedTuple):
    """The tokens that a node promotes most, and then those that it suppresses most, from the largest change down."""

    ids: Int[Tensor, "... pair 2 top"]
    changes: Float[Tensor, "... pair 2 top"]
    """What the node adds to each one's logit, beyond what it adds to the mean plausible token's."""
    has_answer: Bool[Tensor, "... pair 2"]
    has_wrong_answer: Bool[Tensor, "... pair 2"]


class Reading(NamedTuple):
    """What one run predicts."""

    lead: Float[Tensor, "... pair"]
    logits: Float[Tensor, "... pair plausible"]


class Prediction:
    """One scored token of each pair of a batch, with what is right, wrong and plausible there."""

    def __init__(
        self, pairs: Sequence[Pair], clean: Logits, corrupted: Logits, *, least: float = LEAST_PROBABILITY
    ) -> None:
        """`corrupted` are the logits with every edge ablated."""
        moved = (clean.softmax(-1) - corrupted.softmax(-1)).abs().sum(-1).split([len(pair.answer) for pair in pairs])
        is_right, is_wrong = (clean.new_zeros(len(pairs), clean.shape[-1], dtype=torch.bool) for _ in range(2))
        self._rows, first = list[int](), 0
        for i, pair in enumerate(pairs):
            place, right, wrong = against_wrong(pair) or (int(moved[i].argmax()), pair.right, ())
            right = right or pair.answer[place : place + 1]
            self._rows.append(first + place)
            is_right[i, clean[first + place].argmax() if UNKNOWN_CLASS in right else list(right)] = True
            is_wrong[i, list(wrong)] = True
            first += len(pair.answer)
        on_clean, on_corrupted = (_is_plausible(x[self._rows], least) for x in (clean, corrupted))
        is_plausible = is_right | is_wrong | on_clean | on_corrupted
        self._ids = is_plausible.float().topk(int(is_plausible.sum(1).max())).indices  # with others to fill a row
        self._plausible, self._right, self._wrong = (x.gather(1, self._ids) for x in (is_plausible, is_right, is_wrong))
        has_wrong = is_wrong.any(1, keepdim=True)
        self._rivals = None if has_wrong.all() else is_wrong.where(has_wrong, ~is_right)
        self._clean, self._top = self._among(clean[self._rows]), max(min(TOP_TOKENS, clean.shape[-1] // 4), 1)

    def read(self, model: AnyNetwork, final: FinalStream) -> Reading:
        """If every pair has a wrong answer, only the plausible tokens are unembedded."""
        final = final[..., self._rows, :]
        if self._rivals is None:
            logits = model.logits_of(final, self._ids)
            rivals = logits.where(self._wrong, -torch.inf)
        else:
            logits = self._among(every := model.logits(final))
            rivals = every.where(self._rivals, -torch.inf)
        return Reading(logits.where(self._right, -torch.inf).logsumexp(-1) - rivals.logsumexp(-1), logits)

    def tokens(self, patched: Logits) -> Tokens:
        """From the logits with the node patched."""
        return self.tokens_of(self._clean - self._among(patched[..., self._rows, :]))

    def tokens_of(self, change: Float[Tensor, "... pair plausible"]) -> Tokens:
        """From the clean `Reading.logits` minus those with the node patched."""
        change = change.where(self._plausible, 0)
        change = change - change.sum(-1, keepdim=True) / self._plausible.sum(-1, keepdim=True)
        sizes, top = torch.stack([change, -change], -2).where(self._plausible[:, None], -torch.inf).topk(self._top)
        each = self._ids, self._right, self._wrong
        ids, right, wrong = (x[:, None].expand(*top.shape[:-1], -1).gather(-1, top) for x in each)
        return Tokens(ids, sizes * sizes.new_tensor([[1], [-1]]), right.any(-1), wrong.any(-1))

    def _among(self, logits: Tensor) -> Tensor:
        return logits.gather(-1, self._ids.expand(*logits.shape[:-1], -1))


def _is_plausible(logits: Float[Tensor, "pair vocab"], least: float) -> Bool[Tensor, "pair vocab"]:
    """However sure the model is, enough tokens are left that none is both promoted and suppressed."""
    p, ids = logits.softmax(-1).topk(min(PLAUSIBLE, logits.shape[-1]))
    p[:, : 2 * TOP_TOKENS] = 1
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, p >= least)
