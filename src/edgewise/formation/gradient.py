"""The gradient of the training loss: that of `AttentionOnly.forward` under cross-entropy, for less work.

1. What layer 0 reads depends on token and position alone, so its q, k and v are computed once for each such pair.
2. A norm's gain and bias, and attention's scale, are folded into the product after the norm, once a step.
   The values' bias passes through attention unchanged, and joins the output's. The keys' changes no pattern.
3. On a CPU each thread takes a part of the batch, in slices that stay in its cache.
4. A slice's backward pass is written out, and sums into the gradients of the tables and the folded weights.
   Autograd takes those back to the model's own weights.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn import functional

from edgewise.models.attention_only import AttentionOnly

_SLICE = 1024  # tokens
_EPS = 1e-5  # LayerNorm's
_norm_backward, _INPUT_ONLY = torch.ops.aten.native_layer_norm_backward.default, [True, False, False]

Folded = dict[tuple[str, int], Tensor]
"""A model's weights as a step uses them, or their gradients, by name and layer. A matrix is [in, out]."""

Share = Callable[[Callable[..., Folded], Tensor, Tensor], Iterable[Folded]]
"""Applies a function to parts of a batch's tokens and shares."""


def whole(function: Callable[..., Folded], tokens: Tensor, shares: Tensor) -> Iterable[Folded]:
    return [function(tokens, shares)]


@contextmanager
def among_threads(device: torch.device) -> Iterator[Share]:
    """As many as PyTorch would use for one product. A step's are too small for threads to share well."""
    count = torch.get_num_threads()
    if device.type != "cpu":
        yield whole
        return
    try:
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(count, "", torch.set_num_threads, (1,)) as threads:
            torch.set_num_threads(1)  # or its idle threads would spin beside these
            yield lambda function, tokens, shares: threads.map(function, tokens.chunk(count), shares.chunk(count))
    finally:
        torch.set_num_threads(count)


def add_gradient(model: AttentionOnly, tokens: Tensor, shares: Tensor, share: Share = whole) -> None:
    """Add to each weight's `grad` that of Σ shares · loss, for `tokens` [row, context + 1]."""
    folded = _fold(model)
    weights = {key: weight.detach().contiguous() for key, weight in folded.items()}
    back = {key: weight.T.contiguous() for key, weight in weights.items() if key[0] in ("qkv", "out")}
    total, *others = share(partial(_part_gradient, model, weights, back), tokens, shares)
    torch.autograd.backward(list(folded.values()), [sum((each[key] for each in others), total[key]) for key in folded])


def _fold(model: AttentionOnly) -> Folded:
    def through(norm: nn.Module, reader: nn.Linear) -> tuple[Tensor, Tensor]:
        if isinstance(norm, nn.LayerNorm):
            return reader.weight * norm.weight, reader(norm.bias)
        return reader.weight, reader.bias

    folded: Folded = {}
    for i, layer in enumerate(model.layers):
        (q, k, v), (q_bias, _, v_bias) = (x.chunk(3) for x in through(layer.norm, layer.qkv))
        folded["qkv", i], folded["q bias", i] = torch.cat([q * layer.scaling, k, v]).T, q_bias * layer.scaling
        folded["out", i], folded["out bias", i] = layer.out.weight.T, layer.out(v_bias)
    last = len(model.layers)
    folded["unembedding", last], folded["logits bias", last] = through(model.final_norm, model.lm_head)

    streams = (model.embedding.weight[:, None] + model.positions.weight).flatten(0, 1)
    standard = functional.layer_norm(streams, streams.shape[1:], eps=_EPS) if model.config.norm else streams
    qkv, q_bias = folded.pop(("qkv", 0)), folded.pop(("q bias", 0))
    table = standard @ qkv + functional.pad(q_bias, (0, 2 * len(q_bias)))
    return folded | {("stream table", 0): streams, ("qkv table", 0): table}


def _part_gradient(model: AttentionOnly, w: Folded, back: Folded, tokens: Tensor, shares: Tensor) -> Folded:
    total, context = {key: torch.zeros_like(weight) for key, weight in w.items()}, shares.shape[1]
    rows = max(_SLICE // context, 1) if tokens.is_cpu else len(tokens)
    cells = tokens[:, :-1] * context + torch.arange(context, device=tokens.device)
    wanted = functional.one_hot(tokens[:, 1:], model.config.vocab_size).to(shares.dtype)
    future = shares.new_full((context, context), -torch.inf).triu(1)
    for parts in zip(cells.split(rows), wanted.split(rows), shares.split(rows), strict=True):
        _add_slice(model, w, back, total, future, *(part.flatten(0, 1) for part in parts))
    return total


def _add_slice(model: AttentionOnly, w: Folded, back: Folded, total: Folded, future: Tensor, *parts: Tensor) -> None:
    """`back` has the matrices transposed. `parts` are each token's row of the tables, one-hot target and share."""
    (cells, wanted, shares), config, last = parts, model.config, len(model.layers)
    width = config.num_attention_heads * config.head_dim

    def by_head(x: Tensor) -> tuple[Tensor, ...]:
        """[token, n × width] → n views of [row, head, position, d_head]"""
        shape = -1, len(future), x.shape[1] // width, config.num_attention_heads, config.head_dim
        return x.view(shape).permute(2, 0, 3, 1, 4).unbind()

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        return _product(x.view(-1, len(future), x.shape[1]), weight).flatten(0, 1)

    stream, qkv = (w[name, 0].index_select(0, cells) for name in ("stream table", "qkv table"))
    kept: list[tuple[Any, ...]] = []
    for i in range(last):
        if i:
            qkv = linear(kept[-1][-1], w["qkv", i])
            qkv[:, :width] += w["q bias", i]
        (q, k, v), heads = by_head(qkv), qkv.new_empty(len(cells), width)
        pattern = _product(q, k.mT).add_(future).softmax(-1)
        _product(pattern, v, *by_head(heads))
        stream = linear(heads, w["out", i]).add_(stream).add_(w["out bias", i])
        standard, *moments = (
            torch.native_layer_norm(stream, stream.shape[1:], None, None, _EPS) if config.norm else [stream]
        )
        kept.append((q, k, v, pattern, heads, stream, moments, standard))

    # As [vocab, token], since work along a short last axis is slow.
    d_logits = torch.addmm(w["logits bias", last][:, None], w["unembedding", last], standard.T)
    d_logits = d_logits.softmax(0).sub_(wanted.T).mul_(shares)
    total["unembedding", last].addmm_(d_logits, standard)
    total["logits bias", last] += d_logits.sum(1)
    d_standard, d_stream = d_logits.T @ w["unembedding", last], None
    for i in reversed(range(last)):
        q, k, v, pattern, heads, stream, moments, _ = kept.pop()
        if config.norm:
            d_standard = _norm_backward(d_standard, stream, stream.shape[1:], *moments, None, None, _INPUT_ONLY)[0]
        d_stream = d_standard if d_stream is None else d_stream.add_(d_standard)
        total["out", i] += _product(heads.T, d_stream)
        total["out bias", i] += d_stream.sum(0)
        (d_heads,), d_qkv = by_head(linear(d_stream, back["out", i])), torch.empty_like(qkv)
        d_scores = torch._softmax_backward_data(_product(d_heads, v.mT), pattern, -1, pattern.dtype)
        for factors, into in zip([(d_scores, k), (d_scores.mT, q), (pattern.mT, d_heads)], by_head(d_qkv), strict=True):
            _product(*factors, into)
        if i:
            total["qkv", i] += _product(kept[-1][-1].T, d_qkv)
            total["q bias", i] += d_qkv[:, :width].sum(0)
            d_standard = linear(d_qkv, back["qkv", i])
    assert d_stream is not None
    _add_rows(total["stream table", 0], cells, d_stream)
    _add_rows(total["qkv table", 0], cells, d_qkv)


def _product(a: Tensor, b: Tensor, into: Tensor | None = None) -> Tensor:
    """On a CPU, NumPy's: it reads and writes strided matrices where they lie, and has kernels for small ones."""
    if not a.is_cpu:
        return a @ b if into is None else into.copy_(a @ b)
    into = a.new_empty(*a.shape[:-1], b.shape[-1]) if into is None else into
    with np.errstate(all="ignore"):  # a run that diverges is told by its gap
        np.matmul(a.numpy(), b.numpy(), out=into.numpy())
    return into


def _add_rows(table: Tensor, cells: Tensor, rows: Tensor) -> None:
    if table.is_cuda:  # there, `index_add_` sums in no fixed order, and a run would not repeat
        table.index_put_((cells,), rows, accumulate=True)
    else:
        table.index_add_(0, cells, rows)
