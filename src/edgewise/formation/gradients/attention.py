"""One layer's causal attention, forward and backward, as calls on a tape.

The queries are taken in two halves, which skips the keys that the first half cannot see.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgewise.formation.gradients.tape import Array, Tape
from edgewise.models.loading.attention_only import AttentionOnlyConfig


class ScoreTable(NamedTuple):
    """Scores to look up, in place of multiplying queries and keys."""

    scores: Array  # [head, query's row, key's row]
    d_scores: Array  # the backward pass adds to it
    rows: Array  # of each token


class Attention:
    """Records the forward pass, which fills `heads`. With a `table`, `qkv` holds only the values."""

    def __init__(self, tape: Tape, config: AttentionOnlyConfig, qkv: Array, table: ScoreTable | None = None) -> None:
        self._tape, self._config, self._table, self.qkv = tape, config, table, qkv
        self._context, self._width = config.max_position_embeddings, config.num_attention_heads * config.head_dim
        self._halves = slice(0, self._context // 2), slice(self._context // 2, self._context)
        self._places: list[Array] = []  # where each half's scores are in a head's flattened table
        self.heads = tape.new(len(qkv), self._width)
        self._patterns = [self._attend(queries) for queries in self._halves]

    def _attend(self, queries: slice) -> Array:
        tape, keys, qkv = self._tape, slice(queries.stop), self._by_head(self.qkv)
        z = self._by_head(self.heads)[0, :, :, queries]
        pattern = tape.new(*z.shape[:-1], queries.stop)
        if self._table:
            scores, rows = self._table.scores, self._table.rows.reshape(-1, self._context)
            places = np.empty(pattern.shape[1:], np.int64)
            tape.torch(torch.add, rows[:, None, keys], rows[:, queries, None], alpha=scores.shape[-1], out=places)
            tape.torch(torch.index_select, _flat(scores), 1, places.ravel(), out=_flat(pattern))
            self._places.append(places.ravel())
        else:
            tape.numpy(np.matmul, qkv[0, :, :, queries], qkv[1, :, :, keys].mT, out=pattern)
        tape.torch(Tensor.add_, pattern, np.triu(np.full_like(pattern[0, 0], -np.inf), queries.start + 1))
        tape.torch(torch.softmax, pattern, -1, out=pattern)
        tape.numpy(np.matmul, pattern, qkv[-1, :, :, keys], out=z)
        return pattern

    def back(self, d_heads: Array, d_qkv: Array) -> None:
        """Records the backward pass, which fills `d_qkv`."""
        tape, qkv, (d_z,) = self._tape, self._by_head(self.qkv), self._by_head(d_heads)
        # Both halves add to the first half's keys and values. The first does so through an array of its own.
        d_kv, n_first = d_qkv if self._table else d_qkv[:, self._width :], self._halves[0].stop
        term = tape.scratch("term", len(d_qkv) // self._context, n_first, d_kv.shape[1])
        for half, d_keys_and_values in enumerate([self._by_head(term, n_first), self._by_head(d_kv)]):
            queries, pattern = self._halves[half], self._patterns[half]
            keys, d_scores = slice(queries.stop), tape.scratch("d scores", *pattern.shape)
            tape.numpy(np.matmul, pattern.mT, d_z[:, :, queries], out=d_keys_and_values[-1])
            tape.numpy(np.matmul, d_z[:, :, queries], qkv[-1, :, :, keys].mT, out=d_scores)
            tape.torch(torch._softmax_backward_data, d_scores, pattern, -1, tape.dtype, grad_input=d_scores)
            if self._table:
                places = torch.from_numpy(self._places[half]).expand(len(pattern), -1)
                tape.torch(Tensor.scatter_add_, _flat(self._table.d_scores), 1, places, _flat(d_scores))
            else:
                tape.numpy(np.matmul, d_scores, qkv[1, :, :, keys], out=self._by_head(d_qkv)[0, :, :, queries])
                tape.numpy(np.matmul, d_scores.mT, qkv[0, :, :, queries], out=d_keys_and_values[0])
        tape.torch(Tensor.add_, d_kv.reshape(len(term), self._context, -1)[:, :n_first], term)

    def _by_head(self, x: Array, length: int | None = None) -> Array:
        """[token, n × width] → a view of [n, head, sequence, position, d_head]. `length` defaults to the context."""
        heads = self._config.num_attention_heads, self._config.head_dim
        return x.reshape(-1, length or self._context, x.shape[-1] // self._width, *heads).transpose(2, 3, 0, 1, 4)


def _flat(x: Array) -> Array:
    """A view with one row for each head."""
    return x.reshape(len(x), -1)
