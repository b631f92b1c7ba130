"""Each head's attention pattern, read from the model's own attention, whatever its mask, positions or soft cap.

A head's output is Σ_k pattern[query, k] · v[k]. So if v[k] is made the one-hot vector of the position k, the output is
the pattern itself. A value has `d_head` numbers, and so that many positions are read at a time.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.models.heads import SplitAttention
from edgewise.models.packing import PackedBatch
from edgewise.models.tensors import QKV, widen
from edgewise.models.tokenizer import Tokens
from edgewise.models.transformer import Transformer


def head_names(model: Transformer) -> list[str]:
    return [node for each in model.sublayers if isinstance(each, SplitAttention) for node in each.nodes]


@torch.no_grad()
def attention_patterns(
    model: Transformer, rows: Sequence[Tokens], n_scored: Sequence[int], pooled: int = 1
) -> list[Float[Tensor, "head _ _"]]:
    """For each row, [head, scored token, position] on the CPU, with the heads in the order of `head_names`.

    The `pooled` positions after the first count as one. Reading every one of a long row would take cubic time.
    """
    packed = PackedBatch(rows, [0] * len(rows), (), n_scored, model.device, prefixes=[0] * len(rows))
    places = (packed.positions - pooled + 1).maximum(packed.positions.clamp(max=1))
    layers = [torch.zeros(sum(n_scored), 0, int(places.max()) + 1)]
    for sublayer, activations, _ in model._steps(model.embed(packed.tokens, packed), packed):
        if isinstance(sublayer, SplitAttention) and activations.qkv is not None:
            layers.append(_patterns(sublayer, activations.qkv, packed, places).cpu())
    by_row = torch.cat(layers, 1).split(list(n_scored))
    return [patterns[..., : len(row) - pooled + 1].transpose(0, 1) for patterns, row in zip(by_row, rows, strict=True)]


def _patterns(
    attention: SplitAttention, qkv: QKV, packed: PackedBatch, places: Tensor
) -> Float[Tensor, "scored head position"]:
    n_heads, d_head, positions = attention.n_heads, attention.d_head, places.to(qkv.device)

    def output_with(values: Tensor) -> Tensor:
        probe = qkv.clone()
        probe[:, 2 * n_heads : 3 * n_heads] = values[:, None]
        heads = attention.attend(probe, packed, per_head=False)[0]
        return widen(packed.at_scored(heads.flatten(-2))).unflatten(-1, (n_heads, d_head))

    # A gate scales each number of the output, and a norm on v scales them all. Values of 1 show by how much.
    of_ones, length = output_with(qkv.new_ones(len(qkv), d_head)), int(positions.max()) + 1
    columns = torch.arange(d_head, device=qkv.device)
    parts = [output_with(positions[:, None] == start + columns) / of_ones for start in range(0, length, d_head)]
    weights = torch.cat(parts, -1)[..., :length].nan_to_num(0, 0, 0)
    weights = weights / weights.sum(-1, keepdim=True).clamp_min(1e-12)
    is_gated = len(attention.blocks) > 3 * n_heads
    return weights if is_gated else weights * of_ones.mean(-1, keepdim=True)  # an attention sink takes the rest
