"""The gradient of the training loss: that of `AttentionOnly.forward` under cross-entropy, for less work.

1. What layer 0 reads depends on token and position alone, so its q, k and v are computed once for each such pair.
2. A norm's gain and bias, and attention's scale, are folded into the product after the norm, once a step.
   The values' bias passes through attention unchanged, and joins the output's. The keys' changes no pattern.
3. Each head's q, k and v have a product of their own, so that attention reads them where they are written.
4. On a CPU the batch is run in slices that stay in the cache. Their backward pass is written out, and sums into
   the gradients of the tables and folded weights. Autograd takes those back to the model's own weights.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgewise.models.attention_only import AttentionOnly

_SLICE = 2048  # tokens for each thread
_EPS = 1e-5  # LayerNorm's

Folded = dict[tuple[str, int], Tensor]
"""A model's weights as a step uses them, or their gradients, by name and layer."""


def add_gradient(model: AttentionOnly, tokens: Tensor, shares: Tensor) -> None:
    """Add to each weight's `grad` that of Σ shares · loss, for `tokens` [row, context + 1]."""
    folded, context = _fold(model), shares.shape[1]
    total = {key: weight.new_zeros(weight.shape) for key, weight in folded.items()}
    rows = max(_SLICE * torch.get_num_threads() // context, 1) if tokens.is_cpu else len(tokens)
    cells = tokens[:, :-1] * context + torch.arange(context, device=tokens.device)
    wanted = functional.one_hot(tokens[:, 1:], model.config.vocab_size).to(shares.dtype)
    future = shares.new_full((context, context), -torch.inf).triu(1)
    with torch.no_grad():
        for parts in zip(cells.split(rows), wanted.split(rows), shares.split(rows), strict=True):
            own_cells, own_wanted, own_shares = (part.flatten(0, 1) for part in parts)
            _add_slice(model, folded, total, own_cells, own_wanted.T, own_shares, future)
    torch.autograd.backward(list(folded.values()), list(total.values()))


def _fold(model: AttentionOnly) -> Folded:
    def through(norm: nn.Module, reader: nn.Linear) -> tuple[Tensor, Tensor]:
        if isinstance(norm, nn.LayerNorm):
            return reader.weight * norm.weight, reader(norm.bias)
        return reader.weight, reader.bias

    folded: Folded = {}
    for i, layer in enumerate(model.layers):
        (q, k, v), (q_bias, _, v_bias) = (x.unflatten(0, layer.shape) for x in through(layer.norm, layer.qkv))
        folded["qkv", i] = torch.cat([q * layer.scaling, k, v]).mT.contiguous()  # [3 × head, d_model, d_head]
        folded["q bias", i] = q_bias[:, None] * layer.scaling
        folded["out", i] = layer.out.weight.T.contiguous().unflatten(0, layer.shape[1:])
        folded["out bias", i] = layer.out(v_bias.flatten())
    last = len(model.layers)
    folded["logits", last], folded["logits bias", last] = through(model.final_norm, model.lm_head)

    streams = (model.embedding.weight[:, None] + model.positions.weight).flatten(0, 1)
    standard = functional.layer_norm(streams, streams.shape[1:], eps=_EPS) if model.config.norm else streams
    q_bias = folded.pop(("q bias", 0))
    folded["qkv", 0] = standard @ folded["qkv", 0] + functional.pad(q_bias, (0, 0, 0, 0, 0, 2 * len(q_bias)))
    return folded | {("stream", 0): streams}


def _add_slice(
    model: AttentionOnly, w: Folded, total: Folded, cells: Tensor, wanted: Tensor, shares: Tensor, future: Tensor
) -> None:
    """`cells` are rows of the tables, `wanted` is one-hot as [vocab, token], and `future` masks attention."""
    config, last = model.config, len(model.layers)
    n_heads, by_sequence = config.num_attention_heads, (-1, len(future), config.head_dim)
    head_cells = (cells + len(w["stream", 0]) * torch.arange(3 * n_heads, device=cells.device)[:, None]).flatten()
    stream, qkv = w["stream", 0].index_select(0, cells), w["qkv", 0].flatten(0, 1).index_select(0, head_cells)

    kept: list[tuple[Any, ...]] = []
    for i in range(last):
        if i:
            qkv = torch.bmm(kept[-1][-1].expand(3 * n_heads, -1, -1), w["qkv", i])
            qkv[:n_heads] += w["q bias", i]
        q, k, v = qkv.view(3, *by_sequence)  # each [head × row, position, d_head]
        pattern = torch.bmm(q, k.mT).add_(future).softmax(-1)
        heads = torch.bmm(pattern, v).view(n_heads, len(cells), -1)
        stream = (stream + w["out bias", i]).addbmm_(heads, w["out", i])
        standard, *moments = (
            torch.native_layer_norm(stream, stream.shape[1:], None, None, _EPS) if config.norm else [stream]
        )
        kept.append((q, k, v, pattern, heads, stream, moments, standard))

    d_logits = torch.addmm(w["logits bias", last][:, None], w["logits", last], standard.T)
    d_logits = d_logits.softmax(0).sub_(wanted).mul_(shares)
    total["logits", last].addmm_(d_logits, standard)
    total["logits bias", last] += d_logits.sum(1)
    d_standard, d_stream = d_logits.T @ w["logits", last], None
    for i in reversed(range(last)):
        q, k, v, pattern, heads, stream, moments, _ = kept.pop()
        if config.norm:
            d_standard = _norm_backward(d_standard, stream, stream.shape[1:], *moments, None, None, _INPUT_ONLY)[0]
        d_stream = d_standard if d_stream is None else d_stream.add_(d_standard)
        for_each = d_stream.expand(n_heads, -1, -1)
        total["out", i].baddbmm_(heads.mT, for_each)
        total["out bias", i] += d_stream.sum(0)
        d_heads = torch.bmm(for_each, w["out", i].mT).view(by_sequence)
        d_scores = torch._softmax_backward_data(torch.bmm(d_heads, v.mT), pattern, -1, pattern.dtype)
        d_qkv = q.new_empty(3, *q.shape)
        for into, factors in zip(d_qkv, [(d_scores, k), (d_scores.mT, q), (pattern.mT, d_heads)], strict=True):
            torch.bmm(*factors, out=into)
        if i:
            d_qkv = d_qkv.view(3 * n_heads, len(cells), -1)
            total["qkv", i].baddbmm_(kept[-1][-1].T.expand(3 * n_heads, -1, -1), d_qkv)
            total["q bias", i] += d_qkv[:n_heads].sum(1, keepdim=True)
            d_standard = torch.zeros_like(stream).addbmm_(d_qkv, w["qkv", i].mT)
    assert d_stream is not None
    _add_rows(total["stream", 0], cells, d_stream)
    _add_rows(total["qkv", 0].flatten(0, 1), head_cells, d_qkv.flatten(0, 2))


_norm_backward, _INPUT_ONLY = torch.ops.aten.native_layer_norm_backward.default, [True, False, False]


def _add_rows(table: Tensor, cells: Tensor, rows: Tensor) -> None:
    if table.is_cpu:
        table.index_add_(0, cells, rows)
    else:  # there, `index_add_` sums in no fixed order, and a run would not repeat
        table.index_put_((cells,), rows, accumulate=True)
