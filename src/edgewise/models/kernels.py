"""Faster float32 kernels for x86 CPUs, where scoring spends nearly all its time. Elsewhere, PyTorch's own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_CPU_NAME = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
_PREFERS_ONEDNN = not _CPU_NAME.startswith("Intel")
"""PyTorch's default product, MKL's, is a third slower than oneDNN's on AMD, and up to 1.8 times as fast on Intel."""
_GELU_LINEAR = 2 * (2 / torch.pi) ** 0.5
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """No gradient reaches `weight` or `bias`."""
    if not (_HAS_ONEDNN and _PREFERS_ONEDNN and _is_cpu_float(x) and x.numel()):
        return functional.linear(x, weight, bias)
    return _OneDnnLinear.apply(x, weight, bias)


def tanh_gelu(x: Tensor) -> Tensor:
    """GPT-2's GELU."""
    return _SigmoidGelu.apply(x) if _is_cpu_float(x) else functional.gelu(x, approximate="tanh")


def _is_cpu_float(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


class _OneDnnLinear(torch.autograd.Function):
    """The product that `torch.compile` uses."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        context.weight = weight
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, context.weight.T), None, None


class _SigmoidGelu(torch.autograd.Function):
    """½x(1 + tanh u) = x·sigmoid(2u). PyTorch's tanh is several times as slow as its sigmoid."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        gate = torch.addcmul(x.new_tensor(_GELU_LINEAR), x, x, value=_GELU_CUBIC).mul_(x).sigmoid_()
        y = x * gate
        if context.needs_input_grad[0]:
            inner = torch.addcmul(x.new_tensor(_GELU_LINEAR), x, x, value=3 * _GELU_CUBIC).mul_(y)
            context.save_for_backward(inner.lerp_(x.new_tensor(1.0), gate))  # gate + (1 − gate) · y · 2u′
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient * context.saved_tensors[0]
