"""Attention over a packed batch and its cache, which a model calls through transformers' `AttentionInterface`.

The model itself makes q, k and v, rotary positions included, and says through its own mask function which keys a query
may see. This module only puts each token in its row, and reads the cached keys and values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from edgewise.models.packing import PackedBatch
from edgewise.models.tensors import widen

PACKED = "edgewise"
"""The name that this attention is registered under."""


@dataclass
class AttentionCall:
    packed: PackedBatch
    key: int = -1
    """The sublayer's key in the cache."""
    copies: int = 1
    """Copy g of the batch has the keys and values for the g-th query head of each group."""
    keys_and_values: tuple[Tensor, ...] = ()
    """Set by the call, for the cache."""


_CURRENT = ContextVar[AttentionCall]("attention call")


@contextmanager
def attending(call: AttentionCall) -> Iterator[AttentionCall]:
    token = _CURRENT.set(call)
    try:
        yield call
    finally:
        _CURRENT.reset(token)


def _hidden_keys(*_: Any, mask_function: Callable[..., Tensor], **__: Any) -> Tensor:
    """[row, 1, column, key]: True where a query cannot see a key. The cached keys come first."""
    queries, keys = _CURRENT.get().packed.query_and_key_positions()
    zero = queries.new_zeros(1, 1, 1, 1)
    return ~mask_function(zero, zero, queries, keys) | (keys < 0)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, head, token, d_head], and gives [batch, token, head, d_head]. `s_aux` are attention sinks."""
    call = _CURRENT.get()
    assert not call.keys_and_values, "A sublayer attends only once."
    packed, cached = call.packed.on(query.device), [segment.states[call.key] for segment in call.packed.cache]
    # Qwen2's key biases make q·k thousands, where bfloat16 counts in steps of 16 or more. The softmax needs tenths.
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    query = widen(query[:: call.copies]) * (scaling / (softcap or 1))
    # Each is [variant, row, key-value head, query head of its group, column, d_head].
    q = packed.to_rows(query.unflatten(1, (key.shape[1], -1)))
    k, v = (packed.to_rows(x.unflatten(0, (-1, call.copies)).transpose(1, 2)) for x in (key, value))
    call.keys_and_values = k[0, :, :, 0], v[0, :, :, 0]  # not widened, so that more prompts can stay cached

    # A long cache is read in place, since joining it to k and v would copy it, and take its gradient, in each run.
    if 0 < sum(keys.shape[-2] for keys, _ in cached) <= k.shape[-2]:
        k, v, cached = _joined([keys for keys, _ in cached], k), _joined([values for _, values in cached], v), []
    scores = [*(torch.einsum("vrhgqd,rhkd->vrhgqk", q, widen(keys)) for keys, _ in cached), q @ widen(k).mT]
    joined = torch.cat(scores, -1) if cached else scores[0]
    joined = softcap * joined.tanh() if softcap else joined
    if attention_mask is None:  # the model makes no mask of its own
        attention_mask = _hidden_keys(mask_function=lambda _, __, queries, keys: keys <= queries)
    joined = torch.where(attention_mask[:, :, None].to(joined.device), torch.finfo(joined.dtype).min, joined)
    if s_aux is not None:
        joined = torch.cat([joined, s_aux.view(*q.shape[2:4], 1, 1).to(joined).expand(*joined.shape[:-1], 1)], -1)
    widths = [part.shape[-1] for part in scores]
    *on_cache, on_batch = joined.softmax(-1)[..., : sum(widths)].to(v.dtype).split(widths, -1)
    heads = on_batch @ v
    for pattern, (_, values) in zip(on_cache, cached, strict=True):
        heads = heads + torch.einsum("vrhgqk,rhkd->vrhgqd", pattern, values)
    heads = packed.from_rows(heads).flatten(2, 3)
    return heads[:, None].expand(-1, call.copies, -1, -1, -1).flatten(0, 1).contiguous(), None


def _joined(cached: list[Tensor], own: Tensor) -> Tensor:
    return torch.cat([*(x[:, :, None].expand(*own.shape[:-2], -1, -1) for x in cached), own], -2)


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _hidden_keys)
