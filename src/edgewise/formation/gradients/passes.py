"""A training step's forward and backward passes on folded weights, written out for one CPU thread.

An array is [token, feature] unless it says otherwise, and `d_x` is the gradient with respect to `x`. NumPy does the
products, since it reads and writes strided matrices in place. PyTorch does the work along a short last axis, on
the same memory. Attention takes the queries in two halves, and so skips the keys that the first half cannot see.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgewise.models.attention_only import AttentionOnlyConfig

Array = NDArray[Any]
Key = tuple[str, int]
"""A folded weight's name and layer. A matrix is [in, out]."""

EPS = 1e-5  # LayerNorm's
_SLICE = 1024  # tokens that go through both passes together, and so stay in the cache


class Tape(list[Callable[[], object]]):
    """Calls on preallocated arrays, which are recorded once and played many times.

    A thread that waits for the GIL loses more time than a small call takes. Playing makes no array, view or tensor, so
    it hardly needs the GIL, and two threads are twice as fast as one.
    """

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


class Passes:
    """Runs both passes over a batch, a slice at a time, with whatever `weights` hold at that moment."""

    def __init__(self, config: AttentionOnlyConfig, weights: dict[Key, Tensor]) -> None:
        self._context, self._vocabulary = config.max_position_embeddings, np.arange(config.vocab_size)[:, None]
        self._total = {key: torch.empty_like(weight) for key, weight in weights.items()}
        self._slice_of = cache(partial(_Slice, config, weights, self._total))

    def gradient(self, tokens: Array, loss_weights: Array) -> dict[Key, Tensor]:
        """The next call overwrites the result."""
        for total in self._total.values():
            total.zero_()
        rows = max(_SLICE // self._context, 1)
        lookup = tokens[:, :-1] * self._context + np.arange(self._context)  # the row of each token in layer 0's tables
        with np.errstate(all="ignore"):  # a run that diverges is caught by its gap
            for start in range(0, len(tokens), rows):
                part, taken = self._slice_of(min(rows, len(tokens) - start)), slice(start, start + rows)
                part.lookup[:], part.loss_weights[:] = lookup[taken].ravel(), loss_weights[taken].ravel()
                part.targets[:] = tokens[taken, 1:].ravel() == self._vocabulary
                part.play()
        return self._total


class _Layer(NamedTuple):
    """What the backward pass needs of a layer. `normed` is the stream after the layer, times `scale`."""

    qkv: Array
    patterns: list[Array]  # for each half of the queries
    heads: Array
    scale: Array
    normed: Array


class _Slice(Tape):
    """Both passes over `rows` rows, which add to `total`. A method records calls, and returns the array they fill."""

    def __init__(
        self, config: AttentionOnlyConfig, weights: dict[Key, Tensor], total: dict[Key, Tensor], rows: int
    ) -> None:
        super().__init__()
        self._config, self._dtype = config, weights["out", 0].dtype
        self._weights, self._total = ({key: x.numpy() for key, x in arrays.items()} for arrays in (weights, total))
        self._context, self._width = config.max_position_embeddings, config.num_attention_heads * config.head_dim
        self._tokens = rows * self._context
        self._halves = slice(0, self._context // 2), slice(self._context // 2, self._context)
        self._scratches: dict[tuple[str, tuple[int, ...]], Array] = {}
        self.lookup, self.loss_weights = np.empty(self._tokens, np.int64), self._new(self._tokens)
        self.targets = self._new(config.vocab_size, self._tokens)  # one-hot
        self._ones = np.ones_like(self.loss_weights)
        layers = self._forward()
        self._backward(layers, self._loss_back(layers[-1].normed))

    def _forward(self) -> list[_Layer]:
        w, layers = self._weights, list[_Layer]()
        stream = self._new(self._tokens, self._config.hidden_size)
        self.torch(torch.index_select, w["stream table", 0], 0, self.lookup, out=stream)
        for i in range(self._config.num_hidden_layers):
            qkv = self._new(self._tokens, 3 * self._width)
            if i:
                self.numpy(np.matmul, layers[-1].normed, w["qkv", i], out=qkv)
                self.torch(Tensor.add_, qkv[:, : self._width], w["q bias", i])
                self.torch(Tensor.add_, stream, w["out bias", i])
            else:
                self.torch(torch.index_select, w["qkv table", 0], 0, self.lookup, out=qkv)
            patterns, heads = self._attention(qkv)
            written = self.numpy(np.matmul, heads, w["out", i], out=self._scratch("product", *stream.shape))
            self.numpy(np.add, stream, written, out=stream)
            layers.append(_Layer(qkv, patterns, heads, *self._norm(stream)))
        return layers

    def _attention(self, qkv: Array) -> tuple[list[Array], Array]:
        (q, k, v), heads, patterns = self._by_head(qkv), self._new(self._tokens, self._width), []
        for queries in self._halves:
            own, keys = q[:, :, queries], slice(queries.stop)
            pattern = self.numpy(np.matmul, own, k[:, :, keys].mT, out=self._new(*own.shape[:-1], queries.stop))
            self.torch(Tensor.add_, pattern, np.triu(np.full_like(pattern[0, 0], -np.inf), queries.start + 1))
            self.torch(torch.softmax, pattern, -1, out=pattern)
            self.numpy(np.matmul, pattern, v[:, :, keys], out=self._by_head(heads)[0, :, :, queries])
            patterns.append(pattern)
        return patterns, heads

    def _norm(self, stream: Array) -> tuple[Array, Array]:
        scale, normed = self._ones.copy(), self._new(*stream.shape)
        if self._config.norm:
            self.numpy(np.vecdot, stream, stream, out=scale)
            for function, operand in (np.divide, stream.shape[1]), (np.add, EPS), (np.power, -0.5):
                self.numpy(function, scale, operand, out=scale)
        self.torch(torch.mul, stream, scale[:, None], out=normed)
        return scale[:, None], normed

    def _loss_back(self, normed: Array) -> Array:
        w, last = self._weights, self._config.num_hidden_layers
        logits = self.numpy(np.matmul, normed, w["unembedding", last], out=self._new(*self.targets.T.shape))
        d_logits = self._new(*self.targets.shape)  # [vocab, token], as the vocabulary is short
        self.numpy(np.add, logits.T, w["logits bias", last][:, None], out=d_logits)
        self.torch(torch.softmax, d_logits, 0, out=d_logits)
        self.numpy(np.subtract, d_logits, self.targets, out=d_logits)
        self.numpy(np.multiply, d_logits, self.loss_weights, out=d_logits)
        self._add_product(("unembedding", last), normed.T, d_logits.T)
        self._add_product(("logits bias", last), d_logits, self._ones)
        return self.numpy(np.matmul, d_logits.T, w["unembedding", last].T, out=self._new(*normed.shape))

    def _backward(self, layers: list[_Layer], d_normed: Array) -> None:
        w, d_stream = self._weights, self._new(*d_normed.shape)
        for i, layer in reversed(list(enumerate(layers))):
            if self._config.norm:
                along = self.numpy(np.vecdot, d_normed, layer.normed, out=self._new(self._tokens))
                self.torch(Tensor.addcmul_, d_normed, layer.normed, along[:, None], value=-1 / d_stream.shape[1])
            if layer is layers[-1]:
                self.torch(torch.mul, d_normed, layer.scale, out=d_stream)
            else:
                self.torch(Tensor.addcmul_, d_stream, d_normed, layer.scale)
            self._add_product(("out", i), layer.heads.T, d_stream)
            d_heads = self.numpy(np.matmul, d_stream, w["out", i].T, out=layer.heads)  # reuses memory that is cached
            d_qkv = self._attention_back(layer, d_heads)
            if i:
                self._add_product(("out bias", i), self._ones, d_stream)
                self._add_product(("q bias", i), self._ones, d_qkv[:, : self._width])
                self._add_product(("qkv", i), layers[i - 1].normed.T, d_qkv)
                self.numpy(np.matmul, d_qkv, w["qkv", i].T, out=d_normed)
        self.torch(Tensor.index_add_, self._total["stream table", 0], 0, self.lookup, d_stream)
        self.torch(Tensor.index_add_, self._total["qkv table", 0], 0, self.lookup, d_qkv)

    def _attention_back(self, layer: _Layer, d_heads: Array) -> Array:
        (q, k, v), (d_z,) = self._by_head(layer.qkv), self._by_head(d_heads)
        d_qkv = self._scratch("d qkv", *layer.qkv.shape)
        # Both halves add to the first half's keys and values. The first does so through an array of its own.
        n_first, width = self._halves[0].stop, self._width
        term = self._scratch("term", self._tokens // self._context, n_first, 2 * width)
        d_q, d_keys_and_values = self._by_head(d_qkv)[0], (self._by_head(term, n_first), self._by_head(d_qkv)[1:])
        for queries, pattern, (d_k, d_v) in zip(self._halves, layer.patterns, d_keys_and_values, strict=True):
            keys, d_scores = slice(queries.stop), self._scratch("d scores", *pattern.shape)
            self.numpy(np.matmul, pattern.mT, d_z[:, :, queries], out=d_v)
            self.numpy(np.matmul, d_z[:, :, queries], v[:, :, keys].mT, out=d_scores)
            self.torch(torch._softmax_backward_data, d_scores, pattern, -1, self._dtype, grad_input=d_scores)
            self.numpy(np.matmul, d_scores, k[:, :, keys], out=d_q[:, :, queries])
            self.numpy(np.matmul, d_scores.mT, q[:, :, queries], out=d_k)
        self.torch(Tensor.add_, d_qkv.reshape(len(term), self._context, -1)[:, :n_first, width:], term)
        return d_qkv

    def _add_product(self, key: Key, a: Array, b: Array) -> None:
        total = self._total[key]
        self.numpy(np.add, total, self.numpy(np.matmul, a, b, out=self._scratch("product", *total.shape)), out=total)

    def _by_head(self, x: Array, length: int | None = None) -> Array:
        """[token, n × width] → a view of [n, row, head, position, d_head]. A row is the whole context by default."""
        heads = self._config.num_attention_heads, self._config.head_dim
        shape = -1, length or self._context, x.shape[-1] // self._width, *heads
        return x.reshape(shape).transpose(2, 0, 3, 1, 4)

    def _new(self, *shape: int) -> Array:
        return torch.empty(shape, dtype=self._dtype).numpy()  # PyTorch aligns it to the cache's lines

    def _scratch(self, use: str, *shape: int) -> Array:
        """An array that the layers share, since each is done with it before the next needs it."""
        if (use, shape) not in self._scratches:
            self._scratches[use, shape] = self._new(*shape)
        return self._scratches[use, shape]
