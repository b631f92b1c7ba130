"""A training step's forward and backward passes on folded weights, written out for one CPU thread.

An array is [token, feature] unless it says otherwise, and `d_x` is the gradient with respect to `x`. NumPy does the
products, since it reads and writes strided matrices in place. PyTorch does the work along a short last axis, on
the same memory. An array that is no longer needed is written over, since its memory is still in the cache.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgewise.formation.gradients.attention import Attention, ScoreTable
from edgewise.formation.gradients.folding import EPS, Key, table_rows
from edgewise.formation.gradients.tape import Array, Tape
from edgewise.models.loading.attention_only import AttentionOnlyConfig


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
