"""A training step's forward and backward passes, written out for one CPU thread, on weights that `gradient.py` folds.

An array is [token, feature] unless it says otherwise. Products are NumPy's, which reads and writes strided matrices
where they lie, and has kernels for small ones. Work along a short last axis is PyTorch's, on the same memory.

Each call may hand the interpreter to another thread, so calls are few. That is why attention does not skip the blocks
that its mask discards: the further calls cost what the products save.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch import from_numpy as tensor

from edgewise.models.attention_only import AttentionOnlyConfig

Array = NDArray[Any]
Key = tuple[str, int]
"""A folded weight's name and layer. A matrix is [in, out]."""

EPS = 1e-5  # LayerNorm's
_SLICE = 1024  # tokens that go through both passes together, and so stay in the cache
_FEW, _SMALL = 32, 10**6  # tokens; the multiplications up to which OpenBLAS takes a product without copying its factors


class _Layer(NamedTuple):
    """What the way back needs. `standard` is the stream after the layer, times `scale`."""

    qkv: Array
    pattern: Array
    heads: Array
    scale: Tensor
    standard: Array


class Passes:
    def __init__(self, config: AttentionOnlyConfig, weights: dict[Key, Array]) -> None:
        self._config, self._weights = config, weights
        self._transposed = {key: weight.T.copy() for key, weight in weights.items() if "table" not in key[0]}
        self._context, self._width = config.max_position_embeddings, config.num_attention_heads * config.head_dim
        self._future = tensor(weights["out", 0]).new_full((self._context, self._context), -torch.inf).triu(1)

    def gradient(self, tokens: Array, shares: Array) -> dict[Key, Array]:
        total = {key: np.zeros_like(weight) for key, weight in self._weights.items()}
        rows, table_rows = max(_SLICE // self._context, 1), tokens[:, :-1] * self._context + np.arange(self._context)
        with np.errstate(all="ignore"):  # a run that diverges is told by its gap
            for start in range(0, len(tokens), rows):
                cells, wanted, share = (x[start : start + rows].ravel() for x in (table_rows, tokens[:, 1:], shares))
                layers = self._forward(tensor(cells))
                self._backward(total, tensor(cells), layers, self._loss_back(total, layers[-1].standard, wanted, share))
        return total

    def _forward(self, cells: Tensor) -> list[_Layer]:
        w, layers = self._weights, list[_Layer]()
        stream, qkv = (tensor(w[name, 0]).index_select(0, cells).numpy() for name in ("stream table", "qkv table"))
        for i in range(self._config.num_hidden_layers):
            if i:
                qkv = _linear(layers[-1].standard, w["qkv", i])
                tensor(qkv[:, : self._width]).add_(tensor(w["q bias", i]))
                tensor(stream).add_(tensor(w["out bias", i]))
            (q, k, v), heads = self._by_head(qkv), np.empty_like(qkv[:, : self._width])
            pattern = _dots(q, k).add_(self._future).softmax(-1).numpy()
            np.matmul(pattern, v, out=self._by_head(heads)[0])
            stream += _linear(heads, w["out", i])
            variance = np.vecdot(stream, stream)[:, None] / stream.shape[1] + EPS
            scale = tensor(variance**-0.5 if self._config.norm else np.ones_like(variance))
            layers.append(_Layer(qkv, pattern, heads, scale, (tensor(stream) * scale).numpy()))
        return layers

    def _loss_back(self, total: dict[Key, Array], standard: Array, wanted: Array, shares: Array) -> Array:
        unembedding, bias = ((name, self._config.num_hidden_layers) for name in ("unembedding", "logits bias"))
        logits = (standard @ self._weights[unembedding]).T.copy()  # [vocab, token], as the vocabulary is short
        d_logits: Array = tensor(logits + self._weights[bias][:, None]).softmax(0).numpy()
        d_logits[wanted, np.arange(len(wanted))] -= 1
        d_logits *= shares
        total[unembedding] += (d_logits @ standard).T
        total[bias] += d_logits.sum(1)
        return d_logits.T @ self._transposed[unembedding]

    def _backward(self, total: dict[Key, Array], cells: Tensor, layers: list[_Layer], d_standard: Array) -> None:
        ones, d_stream = np.ones_like(d_standard[:, 0]), np.zeros_like(d_standard)
        for i in reversed(range(len(layers))):
            layer = layers.pop()
            if self._config.norm:
                along = tensor(np.vecdot(d_standard, layer.standard)[:, None])
                tensor(d_standard).addcmul_(tensor(layer.standard), along, value=-1 / d_standard.shape[1])
            tensor(d_stream).addcmul_(tensor(d_standard), layer.scale)
            total["out", i] += layer.heads.T @ d_stream
            d_qkv = self._attention_back(layer, _linear(d_stream, self._transposed["out", i]))
            if i:
                total["out bias", i] += ones @ d_stream
                total["q bias", i] += ones @ d_qkv[:, : self._width]
                total["qkv", i] += layers[-1].standard.T @ d_qkv
                d_standard = _linear(d_qkv, self._transposed["qkv", i])
        tensor(total["stream table", 0]).index_add_(0, cells, tensor(d_stream))
        tensor(total["qkv table", 0]).index_add_(0, cells, tensor(d_qkv))

    def _attention_back(self, layer: _Layer, d_heads: Array) -> Array:
        (q, k, v), (d_z,), d_qkv = self._by_head(layer.qkv), self._by_head(d_heads), np.empty_like(layer.qkv)
        pattern = tensor(layer.pattern)
        d_scores = torch._softmax_backward_data(_dots(d_z, v), pattern, -1, pattern.dtype).numpy()
        factors = (d_scores, k), (d_scores.mT, q), (layer.pattern.mT, d_z)
        for (a, b), into in zip(factors, self._by_head(d_qkv), strict=True):
            np.matmul(a, b, out=into)
        return d_qkv

    def _by_head(self, x: Array) -> Array:
        """[token, n × width] → a view of [n, row, head, position, d_head]"""
        shape = -1, self._context, x.shape[1] // self._width, self._config.num_attention_heads, self._config.head_dim
        return x.reshape(shape).transpose(2, 0, 3, 1, 4)


def _linear(x: Array, weight: Array) -> Array:
    tokens = _FEW if len(x) % _FEW == 0 and _FEW * weight.size <= _SMALL else len(x)
    return (x.reshape(-1, tokens, x.shape[1]) @ weight).reshape(len(x), -1)


def _dots(a: Array, b: Array) -> Tensor:
    """Of each row of `a` with each of `b`. The copy costs less than the kernel for a transposed factor would."""
    return tensor(a @ b.mT.copy())
