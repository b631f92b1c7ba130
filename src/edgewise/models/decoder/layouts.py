"""The two ways to run a part of a model that looks across tokens, packed and padded. Both give the same numbers.

Both need what the model computes before its first block: the embedding, and a batch's masks and position tables. These
come from the model's own forward pass, on a copy whose sublayers do nothing but note their arguments.

A packed batch is attended to here, through transformers' `AttentionInterface`. The model itself makes q, k and v,
rotary positions included, and says through its own mask function which keys a query may see. `_attend` only puts each
token in its row, and hands it to kernels.py with the cached keys and values.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from edgewise.models.copies import full_precision, with_forwards
from edgewise.models.decoder.kernels import fused, is_fused, written_out
from edgewise.models.decoder.packing import CachedState, PackedBatch
from edgewise.models.decoder.stream import Trace
from edgewise.models.programs import (
    Arguments,
    BatchArguments,
    Call,
    Finished,
    LayerInput,
    Value,
    finish_with_input,
    map_leaves,
    tensors_in,
    until_finished,
)

PACKED = "edgewise"
"""The name that this attention is registered under."""
EMBEDDING = -1
"""The key under which the cache holds earlier tokens' ids."""
Mixing = Callable[[Tensor, BatchArguments], Tensor]
"""Takes and gives [batch, position, width]."""


class Layout(ABC):
    def __init__(self, model: Any, trace: Trace) -> None:
        self.model, self._preamble = model, Preamble(model, trace)
        self.three_tokens = PackedBatch([(0, 0, 0)], [0], (), [0], trace.tokens.device)
        """A batch to experiment on. It is kept so that its masks and position tables are made only once."""

    @abstractmethod
    def embed(self, tokens: Tensor, packed: PackedBatch) -> Tensor:
        """[token] → [token, width]: the stream's start, and then any layers' own embeddings."""

    @abstractmethod
    def run(self, mix: Mixing, x: Tensor, packed: PackedBatch, key: int, copies: int = 1) -> tuple[Tensor, CachedState]:
        """`mix` on [batch, token, width], and what the cache must hold under `key` for later tokens."""

    def _arguments(self, like: Tensor, packed: PackedBatch, positions: Tensor | None) -> BatchArguments:
        if (key := (self._preamble, len(like))) not in packed.arguments:
            packed.arguments[key] = self._preamble.arguments(like, positions)
        return packed.arguments[key]


class Packed(Layout):
    """The fast way: all the batch's tokens as one sequence, which `_attend` takes apart. It caches k and v."""

    def embed(self, tokens: Tensor, packed: PackedBatch) -> Tensor:
        with attending(AttentionCall(packed)):
            return self._preamble.embed(tokens[None], packed.positions[None])[0]

    def run(self, mix: Mixing, x: Tensor, packed: PackedBatch, key: int, copies: int = 1) -> tuple[Tensor, CachedState]:
        with attending(AttentionCall(packed, key, copies)) as call:
            y = mix(x, self._arguments(packed.tokens[None], packed, packed.positions[None]))
        assert call.keys_and_values, "This sublayer does not attend through transformers' interface."
        return y, call.keys_and_values


class Padded(Layout):
    """The plain way, which any causal model can take: whole rows, padded on the right. The inputs are cached."""

    def embed(self, tokens: Tensor, packed: PackedBatch) -> Tensor:
        rows = packed.to_whole_rows(tokens[None, :, None], EMBEDDING)[..., 0]
        return packed.from_whole_rows(self._preamble.embed(rows, None))[0]

    def run(self, mix: Mixing, x: Tensor, packed: PackedBatch, key: int, copies: int = 1) -> tuple[Tensor, CachedState]:
        here = packed.on(x.device)
        rows = here.to_whole_rows(x, key)
        y = mix(rows, self._arguments(rows[..., 0].to(packed.tokens.device), packed, None))
        return here.from_whole_rows(y), (here.to_rows(x[:1].detach())[0],)


class Preamble:
    def __init__(self, model: Any, trace: Trace) -> None:
        self._any_token, self._dtype = int(trace.tokens[0, -1]), trace.embedding.dtype
        self._embedder = with_forwards(model, {trace.first_block: finish_with_input})
        self._notes = notes = _ArgumentNotes(model, trace)
        self._skeleton = with_forwards(model, {path: partial(notes.note, path) for path in notes.calls})
        self._skeleton.get_submodule(trace.first_block).register_forward_pre_hook(notes.begin)
        self._layer_inputs = trace.layer_inputs
        for each in (each for each in trace.layer_inputs if each.index is not None):
            block = self._skeleton.get_submodule(each.path)
            block.register_forward_pre_hook(partial(notes.note_input, each), with_kwargs=True)

    def embed(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        """[batch, position] → [batch, position, width]"""
        embedding = self._run(self._embedder, tokens, positions)
        if not self._layer_inputs:
            return embedding
        own = self._noted(tokens, positions)[1]
        return torch.cat([embedding, *(own[each].to(embedding) for each in self._layer_inputs)], -1)

    def arguments(self, like: Tensor, positions: Tensor | None) -> BatchArguments:
        """For a batch with the shape [batch, position] of `like`.

        All its tokens are the same, so an argument that depends on them is wrong, and the model fails its checks. Such
        an argument would be a path from the input that no edge describes.
        """
        return self._noted(torch.full(like.shape[:2], self._any_token, device=like.device), positions)[0]

    def _noted(self, tokens: Tensor, positions: Tensor | None) -> tuple[BatchArguments, dict[LayerInput, Tensor]]:
        notes = self._notes
        notes.noted, notes.has_begun = {}, False
        self._run(self._skeleton, tokens, positions)
        noted, own, notes.noted, notes.layer_inputs, notes.zeros = notes.noted, notes.layer_inputs, {}, {}, {}
        return noted, own

    def _run(self, model: Any, tokens: Tensor, positions: Tensor | None) -> Any:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        with torch.no_grad(), full_precision(self._dtype):
            return until_finished(model, **inputs, **({} if positions is None else {"position_ids": positions}))


class _ArgumentNotes:
    """Stands in for the sublayers. It does not refer to the copy that calls it, so no cycle keeps the weights."""

    def __init__(self, model: Any, trace: Trace) -> None:
        self.calls = defaultdict[str, list[Call]](list)
        for call in trace.module_calls:
            self.calls[call.path].append(call)
        weights = {path: next(model.get_submodule(path).parameters(), None) for path in self.calls}
        self._devices = {path: weight.device for path, weight in weights.items() if weight is not None}
        self._model, self._last = model, trace.module_calls[-1].number
        self.noted, self.has_begun = dict[int, Arguments](), False
        self.zeros: dict[object, Tensor] = {}  # the stand-ins' results. Their values do not matter, so they are shared.
        self.layer_inputs: dict[LayerInput, Tensor] = {}
        self._until_lookup: dict[LayerInput, Any] = {}  # copies of the modules that end with their own embedding
        for call in trace.module_calls:
            if call.lookup:
                forwards = {call.lookup.path: partial(_finish_with_output, model.get_submodule(call.lookup.path))}
                self._until_lookup[call.lookup] = with_forwards(model.get_submodule(call.path), forwards, call.path)

    def begin(self, *_: Any) -> None:
        self.has_begun = True

    def note_input(self, own: LayerInput, _: Any, args: Any, kwargs: Any) -> None:
        self.layer_inputs[own] = tensors_in((args, kwargs))[own.index or 0]

    def note(self, path: str, *args: Any, **kwargs: Any) -> Any:
        if not self.has_begun:  # a model may norm its embedding with the same module as its final stream
            return self._model.get_submodule(path)(*args, **kwargs)
        call = next(call for call in self.calls[path] if call.number not in self.noted)
        traced_args, traced_kwargs = call.arguments
        # The stream's own tensors are left out, since a program supplies them and they would only take up memory.
        pairs = [*zip(args, traced_args, strict=False), *((x, traced_kwargs.get(name)) for name, x in kwargs.items())]
        from_stream = [x for x, traced in pairs if isinstance(traced, Value)]
        device = self._devices.get(path)
        self.noted[call.number] = map_leaves(
            Tensor, lambda x: None if any(x is y for y in from_stream) else x.to(device), (args, kwargs)
        )
        if call.lookup:
            self.layer_inputs[call.lookup] = until_finished(self._until_lookup[call.lookup], *args, **kwargs)
        if call.number == self._last:
            raise Finished(None)
        return map_leaves(Tensor, partial(self._zeros_for, from_stream[0]), call.result)

    def _zeros_for(self, x: Tensor, traced: Tensor) -> Tensor:
        shape = *x.shape[:-1], *traced.shape[1:]
        if (key := (shape, x.dtype, x.device)) not in self.zeros:
            self.zeros[key] = x.new_zeros(shape)
        return self.zeros[key]


def _finish_with_output(module: Any, /, *args: Any, **kwargs: Any) -> None:
    raise Finished(module(*args, **kwargs))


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
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    if attention_mask is None:  # the model makes no mask of its own
        attention_mask = _hidden_keys(mask_function=lambda _, __, queries, keys: keys <= queries)
    k, v = (packed.to_rows(x.unflatten(0, (-1, call.copies)).transpose(1, 2)) for x in (key, value))
    call.keys_and_values = k[0, :, :, 0], v[0, :, :, 0]  # not widened, so that more prompts can stay cached
    query = (query[:: call.copies] if call.copies > 1 else query).unflatten(1, (key.shape[1], -1))
    is_plain = not (softcap or s_aux is not None or query.requires_grad or k.requires_grad or v.requires_grad)
    if is_plain and query.dtype == k.dtype == v.dtype and is_fused(query, cached, k.shape[1], k.shape[-2]):
        heads = fused(packed.to_rows(query), k, v, cached, attention_mask, scaling)
    else:
        q = packed.to_rows(query, torch.promote_types(query.dtype, torch.float32))
        heads = written_out(q, k, v, cached, attention_mask, scaling, softcap, s_aux)
    heads = packed.from_rows(heads).flatten(2, 3)
    return heads[:, None].expand(-1, call.copies, -1, -1, -1).flatten(0, 1).contiguous(), None


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _hidden_keys)
