"""A training step's forward and backward passes on folded weights, written out for one CPU thread.

An array is [token, feature] unless it says otherwise, and `d_x` is the gradient with respect to `x`. NumPy does the
products, since it reads and writes strided matrices in place. PyTorch does the work along a short last axis, on
the same memory. An array that is no longer needed is written over, since its memory is still in the cache.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgewise.formation.languages import FIRST_SYMBOL
from edgewise.models.loading.attention_only import BOS, AttentionOnlyConfig

Array = NDArray[Any]
Key = tuple[str, int]
"""A folded weight's name and layer. A matrix is [in, out]."""

EPS = 1e-5  # LayerNorm's


class Tape(list[Callable[[], object]]):
    """Calls on preallocated arrays, which are recorded once and played many times.

    A thread that waits for the GIL loses more time than a small call takes. Playing makes no array, view or tensor, so
    it hardly needs the GIL, and two threads are twice as fast as one.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self._scratches = dtype, dict[str, Array]()

    def new(self, *shape: int) -> Array:
        return torch.empty(shape, dtype=self.dtype).numpy()  # PyTorch aligns it to the cache's lines

    def scratch(self, use: str, *shape: int) -> Array:
        """An array that may share its memory with any other of the same `use`, so only the latest holds its values."""
        size = math.prod(shape)
        if use not in self._scratches or len(self._scratches[use]) < size:
            self._scratches[use] = self.new(size)
        return self._scratches[use][:size].reshape(shape)

    def numpy(self, function: Callable[..., object], *arguments: Array | float, out: Array) -> Array:
        self.append(partial(function, *arguments, out=out))
        return out

    def torch(self, function: Callable[..., object], *arguments: object, **named: object) -> None:
        """Arrays are passed as tensors on the same memory."""
        self.append(partial(function, *map(_shared, arguments), **{k: _shared(v) for k, v in named.items()}))

    def play(self) -> None:
        for call in self:
            call()


def _shared(argument: object) -> object:
    return torch.from_numpy(argument) if isinstance(argument, np.ndarray) else argument


class ScoreTable(NamedTuple):
    """Scores to look up, in place of multiplying queries and keys."""

    scores: Array  # [head, query's row, key's row]
    d_scores: Array  # the backward pass adds to it
    rows: Array  # of each token


class Attention:
    """Records one layer's causal attention, which fills `heads`. With a `table`, `qkv` holds only the values.

    The queries are taken in two halves, which skips the keys that the first half cannot see.
    """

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


def table_rows(config: AttentionOnlyConfig, tokens: Array) -> Array:
    """The row of each of `tokens` [sequence, position]."""
    assert (tokens[:, 0] == BOS).all() and (tokens[:, 1:] >= FIRST_SYMBOL).all(), "The tables have no such row."
    n_symbols = config.vocab_size - FIRST_SYMBOL
    return np.arange(tokens.shape[1]) * n_symbols + np.maximum(tokens - FIRST_SYMBOL, 0)


def laid_out(flat: Tensor, like: dict[Key, Tensor]) -> dict[Key, Tensor]:
    """Views of `flat`, one after another, with the shapes of `like`."""
    parts = flat.split([x.numel() for x in like.values()])
    return {key: part.view(x.shape) for (key, x), part in zip(like.items(), parts, strict=True)}


class Passes:
    """Runs both passes over sequences, a slice at a time, with whatever `weights` hold at that moment."""

    def __init__(self, config: AttentionOnlyConfig, weights: dict[Key, Tensor]) -> None:
        self._config, self._vocabulary = config, np.arange(config.vocab_size)[:, None]
        self._total = torch.cat([weight.flatten() for weight in weights.values()])
        self._slice_of = cache(partial(_Slice, config, weights, laid_out(self._total, weights)))

    def gradient(self, tokens: Array, loss_weights: Array, per_slice: int) -> Tensor:
        """The gradient of all the weights, flattened."""
        self._total.zero_()
        rows = table_rows(self._config, tokens[:, :-1])
        with np.errstate(all="ignore"):  # a run that diverges is caught by its gap
            for start in range(0, len(tokens), per_slice):
                part, taken = self._slice_of(min(per_slice, len(tokens) - start)), slice(start, start + per_slice)
                part.rows[:], part.loss_weights[:] = rows[taken].ravel(), loss_weights[taken].ravel()
                part.targets[:] = tokens[taken, 1:].ravel() == self._vocabulary
                part.play()
        return self._total.clone()


class _Layer(NamedTuple):
    """A layer after the first. It read `normed`, which is the stream times `scale`."""

    scale: Array
    normed: Array
    attention: Attention


class _Slice(Tape):
    """Both passes over `size` sequences, which add to `total`. Methods record calls, and return the arrays filled."""

    def __init__(
        self, config: AttentionOnlyConfig, weights: dict[Key, Tensor], total: dict[Key, Tensor], size: int
    ) -> None:
        super().__init__(weights["out", 0].dtype)
        self._config, self._tokens = config, size * config.max_position_embeddings
        self._weights, self._total = ({key: x.numpy() for key, x in arrays.items()} for arrays in (weights, total))
        self.rows = np.empty(self._tokens, np.int64)  # of each token, in layer 0's tables
        self.loss_weights = self.new(self._tokens)
        self.targets = self.new(config.vocab_size, self._tokens)  # one-hot
        self._ones = np.ones_like(self.loss_weights)

        stream = self._look_up("stream table")
        first = self._first_layer(stream)
        layers = {i: self._layer(i, stream) for i in range(1, config.num_hidden_layers)}
        d_stream = self._loss_back(stream)
        for i in reversed(layers):
            self._layer_back(i, layers[i], d_stream, spare=stream)
        d_qkv = self._attention_back(0, first, d_stream)
        self.torch(Tensor.index_add_, self._total["qkv table", 0], 0, self.rows, d_qkv)
        self.torch(Tensor.index_add_, self._total["stream table", 0], 0, self.rows, d_stream)

    def _look_up(self, name: str) -> Array:
        found = self.new(self._tokens, self._weights[name, 0].shape[1])
        self.torch(torch.index_select, self._weights[name, 0], 0, self.rows, out=found)
        return found

    def _first_layer(self, stream: Array) -> Attention:
        key = "score table", 0
        table = ScoreTable(self._weights[key], self._total[key], self.rows) if key in self._weights else None
        return self._attention(0, self._look_up("qkv table"), stream, table)

    def _layer(self, i: int, stream: Array) -> _Layer:
        w, scale, normed = self._weights, self._norm_scale(stream)[:, None], self.new(*stream.shape)
        self.torch(torch.mul, stream, scale, out=normed)
        self.torch(Tensor.add_, stream, w["out bias", i])
        qkv = self.numpy(np.matmul, normed, w["qkv", i], out=self.new(self._tokens, w["qkv", i].shape[1]))
        self.torch(Tensor.add_, qkv[:, : len(w["q bias", i])], w["q bias", i])
        return _Layer(scale, normed, self._attention(i, qkv, stream))

    def _attention(self, i: int, qkv: Array, stream: Array, table: ScoreTable | None = None) -> Attention:
        attention, written = Attention(self, self._config, qkv, table), self.scratch("stream", *stream.shape)
        self.numpy(np.matmul, attention.heads, self._weights["out", i], out=written)
        self.numpy(np.add, stream, written, out=stream)
        return attention

    def _norm_scale(self, stream: Array) -> Array:
        scale = self._ones.copy()
        if self._config.norm:
            self.numpy(np.vecdot, stream, stream, out=scale)
            for function, operand in (np.divide, stream.shape[1]), (np.add, EPS), (np.power, -0.5):
                self.numpy(function, scale, operand, out=scale)
        return scale

    def _loss_back(self, stream: Array) -> Array:
        """The last norm's scale is applied to the logits [vocab, token], which are fewer than the stream's features."""
        w, last, scale = self._weights, self._config.num_hidden_layers, self._norm_scale(stream)
        products = self.numpy(np.matmul, stream, w["unembedding", last], out=self.new(*self.targets.T.shape))
        scaled = self.numpy(np.multiply, products.T, scale, out=self.new(*self.targets.shape))
        d_logits = self.numpy(np.add, scaled, w["logits bias", last][:, None], out=self.new(*scaled.shape))
        self.torch(torch.softmax, d_logits, 0, out=d_logits)
        self.numpy(np.subtract, d_logits, self.targets, out=d_logits)
        self.numpy(np.multiply, d_logits, self.loss_weights, out=d_logits)
        self._add_product(("logits bias", last), d_logits, self._ones)
        d_products = self.numpy(np.multiply, d_logits, scale, out=d_logits)
        self._add_product(("unembedding", last), stream.T, d_products.T)
        d_stream = self.scratch("stream", *stream.shape)
        self.numpy(np.matmul, d_products.T, w["unembedding", last].T, out=d_stream)
        if self._config.norm:
            self.numpy(np.multiply, scaled, d_products, out=scaled)
            along = self.numpy(np.add.reduce, scaled, out=self.new(self._tokens))
            self.numpy(np.multiply, along, scale, out=along)
            self.torch(Tensor.addcmul_, d_stream, stream, along[:, None], value=-1 / stream.shape[1])
        return d_stream

    def _layer_back(self, i: int, layer: _Layer, d_stream: Array, spare: Array) -> None:
        """`spare` has the shape of the stream, and is written over."""
        self._add_product(("out bias", i), self._ones, d_stream)
        d_qkv = self._attention_back(i, layer.attention, d_stream)
        self._add_product(("q bias", i), self._ones, d_qkv[:, : len(self._weights["q bias", i])])
        self._add_product(("qkv", i), layer.normed.T, d_qkv)
        d_normed = self.numpy(np.matmul, d_qkv, self._weights["qkv", i].T, out=spare)
        if self._config.norm:
            along = self.numpy(np.vecdot, d_normed, layer.normed, out=self.new(self._tokens))
            self.torch(Tensor.addcmul_, d_normed, layer.normed, along[:, None], value=-1 / d_stream.shape[1])
        self.torch(Tensor.addcmul_, d_stream, d_normed, layer.scale)

    def _attention_back(self, i: int, attention: Attention, d_stream: Array) -> Array:
        self._add_product(("out", i), attention.heads.T, d_stream)
        d_heads = self.numpy(np.matmul, d_stream, self._weights["out", i].T, out=attention.heads)
        d_qkv = self.scratch("d qkv", *attention.qkv.shape)
        attention.back(d_heads, d_qkv)
        return d_qkv

    def _add_product(self, key: Key, a: Array, b: Array) -> None:
        total = self._total[key]
        self.numpy(np.add, total, self.numpy(np.matmul, a, b, out=self.scratch("product", *total.shape)), out=total)
