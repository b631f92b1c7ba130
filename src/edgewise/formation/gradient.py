"""The gradient of the training loss: that of `AttentionOnly.forward` under cross-entropy, for less work.

1. What layer 0 reads depends on token and position alone, so its q, k and v are computed once for each such pair.
2. A norm's gain and bias, and attention's scale, are folded into the product after the norm, once a step.
3. Tokens are ordered by position and then by row, and a projection's outputs by head and then as q, k, v. So
   attention reads every row's and head's matrices where they lie.
4. On a CPU the batch is run in slices that stay in the cache. Their backward pass is written out, and sums into
   the gradients of the tables and folded weights. Autograd takes those back to the model's own weights.
"""

from dataclasses import dataclass, fields
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgewise.models.attention_only import AttentionOnly

_SLICE = 768  # tokens for each thread
_EPS = 1e-5  # LayerNorm's


@dataclass(frozen=True, eq=False)
class _Folded:
    """A model's weights as a step uses them, or their gradients. A layer's reader is the next qkv, or the logits."""

    tables: list[Tensor]  # layer 0's stream, and its q, k and v: [position, vocab, width]
    outs: list[Tensor]  # for each layer, [in, out]
    out_biases: list[Tensor]
    readers: list[Tensor]
    reader_biases: list[Tensor]

    def parts(self) -> list[list[Tensor]]:
        return [getattr(self, field.name) for field in fields(self)]


def add_gradient(model: AttentionOnly, tokens: Tensor, shares: Tensor) -> None:
    """Add to each weight's `grad` that of Σ shares · loss, for `tokens` [row, context + 1]."""
    folded = _fold(model)
    total = _Folded(*([torch.zeros_like(weight) for weight in part] for part in folded.parts()))
    rows = max(_SLICE * torch.get_num_threads() // shares.shape[1], 1) if tokens.is_cpu else len(tokens)
    future = shares.new_full((shares.shape[1],) * 2, -torch.inf).triu(1)
    with torch.no_grad():
        for part, own in zip(tokens.split(rows), shares.split(rows), strict=True):
            _add_slice(model, folded, total, part.T.contiguous(), own.T, future)
    torch.autograd.backward(list(chain(*folded.parts())), list(chain(*total.parts())))


def _fold(model: AttentionOnly) -> _Folded:
    readers, biases = [], []
    for norm, reader in [*((layer.norm, layer.qkv) for layer in model.layers), (model.final_norm, model.lm_head)]:
        weight, bias = reader.weight, reader.bias
        if isinstance(norm, nn.LayerNorm):
            weight, bias = weight * norm.weight, reader(norm.bias)
        both = torch.cat([weight.T, bias[None]])
        if reader is not model.lm_head:
            q, k, v = both.unflatten(1, model.layers[0].shape).unbind(1)
            both = torch.stack([q * model.layers[0].scaling, k, v], 2).flatten(1)
        readers.append(both[:-1])
        biases.append(both[-1])
    streams = model.positions.weight[:, None] + model.embedding.weight
    standard = functional.layer_norm(streams, streams.shape[-1:], eps=_EPS) if model.config.norm else streams
    outs = [layer.out.weight.T.contiguous() for layer in model.layers]
    tables = [streams, standard @ readers[0] + biases[0]]
    return _Folded(tables, outs, [layer.out.bias for layer in model.layers], readers[1:], biases[1:])


def _add_slice(
    model: AttentionOnly, w: _Folded, total: _Folded, tokens: Tensor, shares: Tensor, future: Tensor
) -> None:
    """`tokens` and `shares` are [position, row]."""
    (context, vocab, width), d_head = w.tables[0].shape, model.config.head_dim
    is_normed = model.config.norm
    cells = (tokens[:-1] + vocab * torch.arange(context, device=tokens.device)[:, None]).flatten()
    stream, read = (table.flatten(0, 1).index_select(0, cells) for table in w.tables)

    kept = []
    for i in range(len(w.outs)):
        q, k, v = read.view(context, -1, 3, d_head).permute(2, 1, 0, 3)  # each [row × head, position, d_head]
        pattern = torch.bmm(q, k.mT).add_(future).softmax(-1)
        heads = torch.bmm(pattern, v).transpose(0, 1).reshape(len(cells), -1)
        stream = (stream + w.out_biases[i]).addmm_(heads, w.outs[i])
        standard, *moments = torch.native_layer_norm(stream, [width], None, None, _EPS) if is_normed else [stream]
        read = torch.addmm(w.reader_biases[i], standard, w.readers[i])
        kept.append((q, k, v, pattern, heads, stream, standard, moments))

    one_hot = tokens[:, None] == torch.arange(vocab, device=tokens.device)[:, None]  # [position, vocab, row]
    one_hot = one_hot.to(read.dtype)
    d_read = read.T.softmax(0).sub_(one_hot[1:].transpose(0, 1).flatten(1)).mul_(shares.flatten()).T
    d_later = None
    for i, (q, k, v, pattern, heads, stream, standard, moments) in reversed(list(enumerate(kept))):
        total.readers[i].addmm_(standard.T, d_read)
        total.reader_biases[i] += d_read.sum(0)
        d_stream = d_read @ w.readers[i].T
        if is_normed:
            wanted = [True, False, False]
            d_stream = torch.ops.aten.native_layer_norm_backward(
                d_stream, stream, [width], *moments, None, None, wanted
            )[0]
        d_later = d_stream = d_stream if d_later is None else d_stream.add_(d_later)
        total.outs[i].addmm_(heads.T, d_stream)
        total.out_biases[i] += d_stream.sum(0)
        d_heads = (d_stream @ w.outs[i].T).view(context, -1, d_head).transpose(0, 1)
        d_scores = torch._softmax_backward_data(torch.bmm(d_heads, v.mT), pattern, -1, pattern.dtype)
        d_qkv = torch.bmm(d_scores, k), torch.bmm(d_scores.mT, q), torch.bmm(pattern.mT, d_heads)
        d_read = torch.stack([d.transpose(0, 1) for d in d_qkv], 2).view(len(cells), -1)
    for table, gradient in zip(total.tables, (d_stream, d_read), strict=True):
        table.baddbmm_(one_hot[:-1], gradient.view(context, -1, table.shape[-1]))
