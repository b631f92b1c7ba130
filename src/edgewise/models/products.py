"""A model's matrix products on a CPU, by the faster of PyTorch's two kernels for float32.

PyTorch's default is its BLAS, which on x86 is MKL. It also has oneDNN's product, which `torch.compile` uses. That is
twice as fast on some processors and slower on others, so the two are timed, once in a process. Both read the weights
where they lie, and their results differ only by rounding.
"""

from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

_LEAST_WEIGHTS, _LEAST_ROWS = 100_000, 4  # with fewer of either, a product has too little arithmetic to gain
_MARGIN = 1.3  # oneDNN must be this many times as fast, so that noise does not choose between kernels that are level
_UNSURE = 1.2  # while the ratio is within this factor of the margin, the trial goes on
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 40


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What `functional.linear` gives."""
    is_constant = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    is_large = x.numel() >= _LEAST_ROWS * x.shape[-1]
    if is_constant and is_large and x.dtype == weight.dtype and _suits_onednn(weight):
        return _OneDnnProduct.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def choose_products(model: Any) -> None:
    """Have the plain linear layers of a working copy call `linear`, where that gains."""
    for module in model.modules():
        if type(module) in _WITH_CHOICE and type(module.weight) is nn.Parameter and _suits_onednn(module.weight):
            module.__class__ = _WITH_CHOICE[type(module)]


def plain_matrix(module: Any) -> Tensor | None:
    """The [d_out, d_in] matrix of a module that is known only to multiply by it and add its `bias`."""
    is_plain = type(module) in (*_WITH_CHOICE, *_WITH_CHOICE.values()) and type(module.weight) is nn.Parameter
    if not is_plain or module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return None
    return module.weight.T if isinstance(module, Conv1D) else module.weight


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _Conv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


_WITH_CHOICE: dict[type, type] = {nn.Linear: _Linear, Conv1D: _Conv1D}


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _by_onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, ctx.weight.T), None, None


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN compiles and keeps half a megabyte for each shape. So the rows are padded, to one of 8 sizes an octave."""
    rows = x.reshape(-1, x.shape[-1])
    if padding := -len(rows) % max(8, 2 ** len(rows).bit_length() // 16):
        rows = torch.cat([rows, rows.new_zeros(padding, rows.shape[1])])
    product = torch.ops.mkldnn._linear_pointwise(
        rows, weight, bias if bias is None else bias.contiguous(), "none", [], ""
    )
    return product.resize_(*x.shape[:-1], len(weight))  # a view could not be changed in place under autograd


def _suits_onednn(weight: Tensor) -> bool:
    """For a matrix with gaps in its memory, oneDNN has only a slow reference kernel."""
    if not (weight.numel() >= _LEAST_WEIGHTS and weight.is_cpu and weight.dtype == torch.float32):
        return False
    is_dense, onednn = weight.is_contiguous() or weight.T.is_contiguous(), torch.backends.mkldnn
    is_allowed = onednn.is_available() and bool(onednn.enabled) and not torch.is_autocast_enabled("cpu")
    return is_dense and is_allowed and is_onednn_faster(torch.get_num_threads())


@cache
def is_onednn_faster(threads: int) -> bool:
    """Each kernel is given its best time, since other work on the machine can only slow it."""
    weight = torch.rand(512, 512, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") - 0.5
    x = weight[:64].repeat(threads, 1)
    if not torch.allclose(_by_onednn(x, weight), functional.linear(x, weight), atol=1e-3):
        return False
    default = onednn = float("inf")
    for rounds in range(1, _MOST_ROUNDS + 1):
        default = min(default, _seconds(functional.linear, x, weight))
        onednn = min(onednn, _seconds(_by_onednn, x, weight))
        if rounds >= _LEAST_ROUNDS and not _MARGIN / _UNSURE < default / onednn < _MARGIN * _UNSURE:
            break
    return default > _MARGIN * onednn


def _seconds(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> float:
    started = perf_counter()
    product(x, weight)
    return perf_counter() - started
