"""The tables and folded weights that a training step's passes read, as functions of the model's parameters.

- What layer 0 reads depends only on a token and its position, so it is computed once for each such pair, as a row of
  a table. With few symbols, so is layer 0's attention score for each two rows.
- Each norm's gain and bias, and attention's scale, are folded into the product after the norm.
- The values' bias passes through attention unchanged, so it joins the output's. The keys' bias changes no pattern.
- Whatever writes to the residual stream is centred, so that a norm only has to scale.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgewise.formation.gradients.tape import Array
from edgewise.formation.languages import FIRST_SYMBOL
from edgewise.models.loading.attention_only import BOS, AttentionOnly, AttentionOnlyConfig

Key = tuple[str, int]
"""A folded weight's name and layer. A matrix is [in, out]."""

EPS = 1e-5  # LayerNorm's
# Past either limit, making and reading a table of scores takes as long as the products that it spares.
_MOST_SYMBOLS_WITH_SCORES = 4
_MOST_ROWS_WITH_SCORES = 384


def table_rows(config: AttentionOnlyConfig, tokens: Array) -> Array:
    """The row of each of `tokens` [sequence, position]."""
    assert (tokens[:, 0] == BOS).all() and (tokens[:, 1:] >= FIRST_SYMBOL).all(), "The tables have no such row."
    n_symbols = config.vocab_size - FIRST_SYMBOL
    return np.arange(tokens.shape[1]) * n_symbols + np.maximum(tokens - FIRST_SYMBOL, 0)


def fold(model: AttentionOnly) -> dict[Key, Tensor]:
    folded: dict[Key, Tensor] = {}
    for i, layer in enumerate(model.layers):
        (q, k, v), (q_bias, _, v_bias) = (x.chunk(3) for x in _after_norm(layer.norm, layer.qkv))
        folded["qkv", i], folded["q bias", i] = torch.cat([q * layer.scaling, k, v]).T, q_bias * layer.scaling
        folded["out", i], folded["out bias", i] = (_centred(model, x) for x in (layer.out.weight.T, layer.out(v_bias)))
    last = len(model.layers)
    unembedding, folded["logits bias", last] = _after_norm(model.final_norm, model.lm_head)
    folded["unembedding", last] = unembedding.T
    tables = _tables(model, *(folded.pop((name, 0)) for name in ("qkv", "q bias", "out bias")))
    return folded | tables


def _tables(model: AttentionOnly, qkv: Tensor, q_bias: Tensor, out_bias: Tensor) -> dict[Key, Tensor]:
    """Where there is a table of scores [head, row, row], the table of q, k and v holds only v."""
    config = model.config
    tokens = torch.arange(FIRST_SYMBOL, config.vocab_size).repeat(config.max_position_embeddings, 1)
    tokens[0] = BOS
    streams = _centred(model, model.embedding(tokens) + model.positions.weight[:, None]).flatten(0, 1)
    normed = functional.layer_norm(streams, streams.shape[1:], eps=EPS) if config.norm else streams
    tables, (q, k, v) = {("stream table", 0): streams + out_bias}, (normed @ qkv).chunk(3, -1)
    if tokens.shape[1] > _MOST_SYMBOLS_WITH_SCORES or tokens.numel() > _MOST_ROWS_WITH_SCORES:
        return tables | {("qkv table", 0): torch.cat([q + q_bias, k, v], -1)}
    q, k = (x.unflatten(1, (-1, config.head_dim)).transpose(0, 1) for x in (q + q_bias, k))
    return tables | {("qkv table", 0): v, ("score table", 0): q @ k.mT}


def _after_norm(norm: nn.Module, reader: nn.Linear) -> tuple[Tensor, Tensor]:
    if isinstance(norm, nn.LayerNorm):
        return reader.weight * norm.weight, reader(norm.bias)
    return reader.weight, reader.bias


def _centred(model: AttentionOnly, x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True) if model.config.norm else x
