"""Batched generation, greedy or sampled, over a cache of what the prompts share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from random import Random

import torch

from edgewise.errors import EdgewiseError
from edgewise.models.decoder.packing import KVCache, PackedBatch
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.tensors import FinalStream, Logits, are_finite
from edgewise.models.tokenizer import Tokens


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    limit: int
    """The most tokens to add. The context is a limit too."""
    stops: Callable[[Tokens], bool] = lambda reply: False
    rng: Random | None = None
    """Samples the tokens, whatever else is in the batch. Without it, decoding is greedy."""
    allowed: Tokens = ()
    """If there are any, the only tokens that the reply can start with."""
    draft: Tokens = ()
    """A guess at how the reply starts. One pass checks all of it, and the reply is the same whatever it is."""
    is_enough: Callable[[Tokens], bool] | None = None
    """Whether the reply may be cut short here. That is asked only where its next token would take another pass."""

    def has_ended(self, reply: Tokens, context: int) -> bool:
        return len(reply) == self.limit or len(self.prompt) + len(reply) > context or self.stops(reply)


@torch.no_grad()
def generate(model: Transformer, requests: Sequence[Request]) -> list[Tokens]:
    for request in requests:
        model.require_room(len(request.prompt))
    replies: list[Tokens] = [()] * len(requests)
    active = list(range(len(requests)))
    drafts = [each.draft[: min(each.limit - 1, model.context - len(each.prompt))] for each in requests]
    cache = _prefill_and_keep(model, [request.prompt[:-1] for request in requests])
    prefilled = len(cache)
    while active:
        known = [requests[i].prompt + replies[i] for i in active]
        rows = [row[-1:] + draft for row, draft in zip(known, drafts, strict=True)]
        packed = PackedBatch(rows, [len(row) - 1 for row in known], cache, list(map(len, rows)), model.device)
        segment, final = model.extend_cache(packed)
        longer, unfinished = _follow(model, final, drafts, [requests[i] for i in active], [replies[i] for i in active])
        for i, reply in zip(active, longer, strict=True):
            replies[i] = reply
        if unfinished:
            if any(drafts):  # what a draft got wrong becomes padding
                ends = segment.positions.new_tensor([[len(requests[i].prompt) + len(replies[i]) - 1] for i in active])
                segment = replace(segment, positions=segment.positions.where(segment.positions < ends, -1))
            cache = (*cache[:prefilled], cache[-1].followed_by(segment) if len(cache) > prefilled else segment)
        if 0 < len(unfinished) < len(active):
            kept = torch.tensor(unfinished, device=model.device)
            cache = tuple(part.select(kept) for part in cache)
        active, drafts = [active[row] for row in unfinished], [()] * len(unfinished)
    return replies


def _follow(
    model: Transformer,
    final: FinalStream,
    drafts: Sequence[Tokens],
    requests: Sequence[Request],
    replies: list[Tokens],
) -> tuple[list[Tokens], list[int]]:
    """Add to each reply up to the first token that is not its draft's. Also gives the rows that need another pass.

    `final` has each row's last known token and then its draft. Only the tokens that a reply reaches are unembedded.
    """
    firsts = list(accumulate((1 + len(draft) for draft in drafts), initial=0))
    following, unfinished, column = list(range(len(drafts))), [], 0
    while following:
        reached = final[[firsts[row] + column for row in following]] if any(drafts) else final
        allowed = [() if replies[row] else requests[row].allowed for row in following]
        tokens = _choose(_finite(model.logits(reached)), allowed, [requests[row].rng for row in following])
        chosen, following = zip(following, tokens, strict=True), []
        for row, token in chosen:
            request, replies[row] = requests[row], (*replies[row], token)
            if request.has_ended(replies[row], model.context):
                continue
            if drafts[row][column : column + 1] == (token,):
                following.append(row)
            elif not (request.is_enough and request.is_enough(replies[row])):
                unfinished.append(row)
        column += 1
    return replies, sorted(unfinished)


@torch.no_grad()
def log_probabilities(model: Transformer, row: Tokens) -> list[float]:
    """Of each token of `row` but the first, after those before it."""
    packed = PackedBatch([row[:-1]], [0], (), [len(row) - 1], model.device)
    logits = _finite(model.logits(model.extend_cache(packed)[1])).float().log_softmax(-1)
    return logits[range(len(row) - 1), list(row[1:])].tolist()


def _prefill_and_keep(model: Transformer, rows: Sequence[Tokens]) -> KVCache:
    start = model.prefixes().with_start_of(rows)
    whole = start.with_rows(rows)
    model.kept.offer(whole, start)
    return whole.cache_of(rows)


def _finite(logits: Logits) -> Logits:
    if not are_finite(logits):
        raise EdgewiseError("The model's logits are NaN or infinite. Check its weights, or use float32.")
    return logits


def _choose(logits: Logits, allowed: Sequence[Tokens], rngs: Sequence[Random | None]) -> list[int]:
    """The next token of each row. Rows are handled together, since each read from a GPU has to wait for it."""
    tokens = logits.argmax(-1).tolist()
    for some in set(allowed) - {()}:
        for row, best in enumerate(logits[:, list(some)].argmax(-1).tolist()):
            if allowed[row] == some:
                tokens[row] = some[best]
    draws = {row: rng.random() for row, rng in enumerate(rngs) if rng}
    if draws:
        sampled = logits[list(draws)]
        cumulative = (sampled.cpu() if sampled.is_mps else sampled).double().softmax(-1).cumsum(-1)  # MPS has no double
        thresholds = cumulative.new_tensor(list(draws.values()))[:, None] * cumulative[:, -1:]
        for row, token in zip(draws, torch.searchsorted(cumulative, thresholds)[:, 0].tolist(), strict=True):
            tokens[row] = token
    return tokens
