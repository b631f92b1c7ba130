"""Attention patterns, read from the model's own attention, whatever its mask, positions or soft cap.

A head's output is Σ_k pattern[query, k] · v[k]. So if each key's v is a one in a channel of its own, the output is the
pattern itself. One more run of a layer's attention reads `d_head` keys, for every head and every query.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.packing import PackedBatch
from edgewise.models.decoder.transformer import Addition, Transformer
from edgewise.models.tensors import QKV, widen
from edgewise.models.tokenizer import Tokens


def head_names(model: Transformer) -> list[str]:
    return [node for each in model.sublayers if isinstance(each, SplitAttention) for node in each.nodes]


@torch.no_grad()
def attention_from(
    model: Transformer,
    rows: Sequence[Tokens],
    queries: Sequence[tuple[int, int]],
    heads: Collection[str],
    pooled: int = 1,
    added: Mapping[str, Addition] = {},
) -> dict[str, Float[Tensor, "query position"]]:
    """For each of the `heads`, the attention of each query, which is a row's number and a position in it.

    The `pooled` positions after the first count as one. What the rows start with is run once, and no later layer than
    the heads' is run at all.
    """
    packed = PackedBatch(rows, [0] * len(rows), (), [0] * len(rows), model.device, [0] * len(rows))
    tokens = torch.arange(len(packed.tokens), device=model.device)
    at = packed.to_rows(tokens[None, :, None])[0, [row for row, _ in queries], [place for _, place in queries], 0]
    columns = (packed.positions - pooled + 1).clamp(min=1).minimum(packed.positions)
    patterns, steps = dict[str, Tensor](), model._steps(model.embed(packed.tokens, packed), packed, added=added)
    while len(patterns) < len(heads):
        sublayer, activations, _ = next(steps)
        if wanted := [name for name in sublayer.nodes if name in heads]:
            assert isinstance(sublayer, SplitAttention) and activations.qkv is not None
            of_layer = layer_patterns(sublayer, activations.qkv, packed, at, columns)
            patterns |= {name: of_layer[:, sublayer.nodes.index(name)] for name in wanted}
    return patterns


def attention_patterns(
    model: Transformer, rows: Sequence[Tokens], n_scored: Sequence[int], pooled: int = 1
) -> list[Float[Tensor, "head _"]]:
    """For each row, [head, position] on the CPU: the mean over its scored tokens. Heads are as in `head_names`."""
    scored = [(i, at) for i, row in enumerate(rows) for at in range(len(row) - n_scored[i], len(row))]
    widths = [min(len(row), max(len(row) - pooled + 1, 2)) for row in rows]
    patterns = list(attention_from(model, rows, scored, head_names(model), pooled).values())
    by_head = torch.stack(patterns) if patterns else torch.zeros(0, len(scored), max(widths))
    return [own.mean(1)[:, :width] for own, width in zip(by_head.split(list(n_scored), 1), widths, strict=True)]


def layer_patterns(
    attention: SplitAttention,
    qkv: QKV,
    packed: PackedBatch,
    queries: Int[Tensor, " query"],
    columns: Tensor,
    per_head: bool = False,
) -> Float[Tensor, "query head column"]:
    """`queries` are some of the batch's tokens, and `columns` says in which column each token's attention counts.

    `per_head` is needed if the heads of a group may have been given different keys.
    """
    values, probe = slice(2 * attention.n_heads, 3 * attention.n_heads), qkv.clone()
    channels, n_columns = torch.arange(attention.d_head, device=qkv.device), int(columns.max()) + 1

    def output_with(v: Tensor | int) -> Tensor:
        probe[:, values] = v
        return widen(attention.attend(probe, packed, per_head)[0][queries.to(qkv.device)])

    def parts() -> Iterator[Tensor]:
        for first in range(0, n_columns, attention.d_head):
            yield output_with((columns.to(qkv.device)[:, None, None] == first + channels).to(qkv.dtype))

    # With values of 1, a head's output is the share that no sink takes, times any gate and any gain on the values.
    whole = output_with(1)
    weights = torch.cat([(part / whole).nan_to_num(0, 0, 0) for part in parts()], -1)[..., :n_columns]
    share = 1 if len(attention.blocks) > 3 * attention.n_heads else whole[..., :1]
    return (weights / weights.sum(-1, keepdim=True).clamp_min(1e-12) * share).cpu()
