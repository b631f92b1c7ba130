"""Each head's attention pattern, read from the model's own attention, whatever its mask, positions or soft cap.

A head's output is Σ_k pattern[query, k] · v[k]. So its gradient with respect to v[k] is the pattern itself, and one
backward pass through attention alone reads every position.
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


@torch.inference_mode(False)
@torch.no_grad()
def attention_patterns(
    model: Transformer, rows: Sequence[Tokens], n_scored: Sequence[int], pooled: int = 1
) -> list[Float[Tensor, "head _"]]:
    """For each row, [head, position] on the CPU: the mean over its scored tokens. Heads are as in `head_names`.

    The `pooled` positions after the first count as one.
    """
    packed, lengths = PackedBatch(rows, [0] * len(rows), (), n_scored, model.device), list(map(len, rows))
    layers = [torch.zeros(0, sum(lengths))]
    for sublayer, activations, _ in model._steps(model.embed(packed.tokens, packed), packed):
        if isinstance(sublayer, SplitAttention) and activations.qkv is not None:
            weights, shares = _weights(sublayer, activations.qkv, packed)
            by_row = zip(weights.split(lengths), shares.split(list(n_scored)), strict=True)
            layers.append(torch.cat([x / x.sum(0).clamp_min(1e-12) * share.mean(0) for x, share in by_row]).T)
    parts = (x.tensor_split([1, 1 + pooled], 1) for x in torch.cat(layers).split(lengths, 1))
    return [torch.cat([first, middle.sum(1, True)[:, : middle.shape[1]], rest], 1) for first, middle, rest in parts]


@torch.enable_grad()
def _weights(
    attention: SplitAttention, qkv: QKV, packed: PackedBatch
) -> tuple[Float[Tensor, "token head"], Float[Tensor, "scored head"]]:
    """The attention on each token from its row's scored tokens, up to a factor; and the share that no sink takes."""
    values, probe = slice(2 * attention.n_heads, 3 * attention.n_heads), qkv.clone()
    probe[:, values] = 1
    outputs = widen(packed.at_scored(attention.attend(probe.requires_grad_(), packed)[0][..., 0]))
    # With values of 1, a head's output is the share that no sink takes, or else the head's gate.
    is_gated = len(attention.blocks) > 3 * attention.n_heads
    scales = outputs.detach().reciprocal().nan_to_num(0, 0, 0) if is_gated else torch.ones_like(outputs)
    (gradient,) = torch.autograd.grad(outputs, probe, scales)
    return widen(gradient[:, values, 0]).cpu(), (outputs.detach() * scales).cpu()
