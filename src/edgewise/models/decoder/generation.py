"""Batched generation, greedy or sampled, over a cache of what the prompts share; and generation under a patch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from random import Random

import torch

from edgewise.errors import EdgewiseError
from edgewise.models.decoder.packing import KVCache, PackedBatch
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.decoder.weighted import CircuitRunner, Donor, EdgeWeights
from edgewise.models.tensors import Logits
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


@torch.no_grad()
def generate(model: Transformer, requests: Sequence[Request]) -> list[Tokens]:
    prompts = [request.prompt for request in requests]
    for prompt in prompts:
        model.require_room(len(prompt))
    replies: list[Tokens] = [()] * len(prompts)
    active = list(range(len(prompts)))
    cache = _prefill_and_keep(model, [prompt[:-1] for prompt in prompts])
    prefilled = len(cache)
    while active:
        rows = [prompts[i] + replies[i] for i in active]
        starts = [len(row) - 1 for row in rows]
        packed = PackedBatch([row[-1:] for row in rows], starts, cache, [1] * len(rows), model.device)
        segment, final = model.extend_cache(packed)
        cache = (*cache[:prefilled], cache[-1].followed_by(segment) if len(cache) > prefilled else segment)
        logits, unfinished = _finite(model.logits(final)), []
        asking = [
            replace(requests[i], allowed=()) if replies[i] and requests[i].allowed else requests[i] for i in active
        ]
        for row, (i, token) in enumerate(zip(active, _choose(logits, asking), strict=True)):
            replies[i] += (token,)
            is_full = len(replies[i]) == requests[i].limit or len(rows[row]) == model.context
            if not is_full and not requests[i].stops(replies[i]):
                unfinished.append(row)
        if 0 < len(unfinished) < len(active):
            cache = tuple(part.select(torch.tensor(unfinished, device=model.device)) for part in cache)
        active = [active[row] for row in unfinished]
    return replies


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


@dataclass(frozen=True, eq=False)
class Intervention:
    """Each edge carries `own` times its source's output, plus `donated` times that output on the `other` prompt."""

    own: EdgeWeights
    donated: EdgeWeights
    other: Tokens
    places: Sequence[int]
    """For each token of the prompt, its counterpart's position in the other prompt."""

    @torch.no_grad()
    def logits(self, model: Transformer, tokens: Tokens, n_scored: int) -> Logits:
        """Of the last `n_scored` tokens. Where `tokens` go on past the prompt's end, the other goes on with them."""
        packed, donor = PackedBatch([tokens], [0], (), [n_scored], model.device), None
        row = self.other + tokens[len(self.places) :]
        places = [*self.places, *range(len(self.other), len(row))]
        other = PackedBatch([row], [0], (), [len(row) - places[-n_scored]], model.device)
        embedding = model.embed(other.tokens, other)
        if len(row) == len(tokens):
            outputs = model.run(embedding, other)[0]
        else:
            outputs = model.run_lined_up(embedding, other, lambda x: x[places], packed)[0]
        if self.donated.any():
            donor = Donor(self.donated, model.expand(outputs), outputs.unmatched, outputs.parts["input"])
        runner = CircuitRunner(model, packed, outputs.map(torch.zeros_like))
        return _finite(model.logits(runner.run(self.own, model.embed(packed.tokens, packed), donor)))

    def generate(self, model: Transformer, prompt: Tokens, limit: int, ends: Collection[int]) -> Tokens:
        """Greedily. The whole row runs again for each token, since a cache has no room for each head's own k and v."""
        row, room = prompt, model.context - max(len(self.other) - len(prompt), 0)
        while len(row) - len(prompt) < limit and len(row) <= room:
            row += (int(self.logits(model, row, 1)[0].argmax()),)
            if row[-1] in ends:
                break
        return row[len(prompt) :]


def _finite(logits: Logits) -> Logits:
    if not logits.isfinite().all():
        raise EdgewiseError("The model's logits are NaN or infinite. Check its weights, or use float32.")
    return logits


def _choose(logits: Logits, requests: Sequence[Request]) -> list[int]:
    """The next token of each row. Rows are handled together, since each read from a GPU has to wait for it."""
    tokens = logits.argmax(-1).tolist()
    for allowed in {request.allowed for request in requests} - {()}:
        for row, best in enumerate(logits[:, list(allowed)].argmax(-1).tolist()):
            if requests[row].allowed == allowed:
                tokens[row] = allowed[best]
    draws = {row: request.rng.random() for row, request in enumerate(requests) if request.rng}
    if draws:
        sampled = logits[list(draws)]
        cumulative = (sampled.cpu() if sampled.is_mps else sampled).double().softmax(-1).cumsum(-1)  # MPS has no double
        thresholds = cumulative.new_tensor(list(draws.values()))[:, None] * cumulative[:, -1:]
        for row, token in zip(draws, torch.searchsorted(cumulative, thresholds)[:, 0].tolist(), strict=True):
            tokens[row] = token
    return tokens
