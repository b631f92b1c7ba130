"""Batched generation, greedy or sampled, over a cache of what the prompts share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from edgewise.errors import EdgewiseError
from edgewise.models.frame import Frame, Tokens
from edgewise.models.transformer import Transformer


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    limit: int
    """The most tokens to add. The context is a limit too."""
    stops: Callable[[Tokens], bool] = lambda reply: False
    draws: Random | None = None
    """Sample with this, and so independently of the batch. Without it, take the likeliest token."""
    allowed: Tokens = ()
    """If there are any, the only tokens that can be chosen."""


@torch.no_grad()
def generate(model: Transformer, requests: Sequence[Request]) -> list[Tokens]:
    prompts = [request.prompt for request in requests]
    for prompt in prompts:
        model.require_room(len(prompt))
    replies: list[Tokens] = [()] * len(prompts)
    live = list(range(len(prompts)))
    past = model.prefill([prompt[:-1] for prompt in prompts])
    fixed = len(past)
    while live:
        rows = [prompts[i] + replies[i] for i in live]
        frame = Frame([row[-1:] for row in rows], [len(row) - 1 for row in rows], past, [1] * len(rows), model.device)
        segment, stream = model.cache(frame)
        past = (*past[:fixed], past[-1].followed_by(segment) if len(past) > fixed else segment)
        logits = model.logits(stream)
        if not logits.isfinite().all():
            raise EdgewiseError("The model's logits are NaN or infinite. Check its weights, or use float32.")

        going = []
        for row, (i, token) in enumerate(zip(live, _choose(logits, [requests[i] for i in live]), strict=True)):
            request = requests[i]
            replies[i] += (token,)
            is_full = len(replies[i]) == request.limit or len(rows[row]) == model.context
            if not is_full and not request.stops(replies[i]):
                going.append(row)
        if going and len(going) < len(live):
            past = tuple(part.select(torch.tensor(going, device=model.device)) for part in past)
        live = [live[row] for row in going]
    return replies


def _choose(logits: Tensor, requests: Sequence[Request]) -> list[int]:
    """The next token of each row. Rows are handled together, since each look at a GPU's result waits for it."""
    tokens = logits.argmax(-1).tolist()
    for allowed in {request.allowed for request in requests} - {()}:
        for row, best in enumerate(logits[:, list(allowed)].argmax(-1).tolist()):
            if requests[row].allowed == allowed:
                tokens[row] = allowed[best]
    draws = {row: request.draws.random() for row, request in enumerate(requests) if request.draws}
    if draws:
        sampled = logits[list(draws)]
        cumulative = (sampled.cpu() if sampled.is_mps else sampled).double().softmax(-1).cumsum(-1)  # MPS has no double
        thresholds = cumulative.new_tensor(list(draws.values()))[:, None] * cumulative[:, -1:]
        for row, token in zip(draws, torch.searchsorted(cumulative, thresholds)[:, 0].tolist(), strict=True):
            tokens[row] = token
    return tokens
