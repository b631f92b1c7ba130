"""RMSNorm as one kernel. Hugging Face writes it as up to ten in float32, half of all that a layer launches on a GPU."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgewise.models.copies import full_precision
from edgewise.models.tensors import widen

_DEVICES = ("cuda",)  # elsewhere, PyTorch itself writes it out
_ROUNDINGS = 2.5  # each side rounds twice, by up to half a unit in the last place


@torch.no_grad()
def fuse_norms(model: Any) -> None:
    """Replace the `forward` of each module of a working copy that is found, on trial, to be a plain RMSNorm."""
    for module in model.modules():
        if _may_be_rms_norm(module) and module.weight.device.type in _DEVICES:
            eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
            gains = module.weight.detach(), 1 + module.weight.detach()  # Gemma stores its gain less one
            own_forward = copy.copy(module).forward  # of a copy, so that no cycle keeps the weights
            candidates = [partial(_rms_norm, own_forward, gain, eps) for gain in gains]
            errors = [_largest_error(module, each) for each in candidates]
            if min(errors) <= _ROUNDINGS * torch.finfo(module.weight.dtype).eps + 1e-6:
                module.forward = candidates[errors.index(min(errors))]


def _may_be_rms_norm(module: Any) -> bool:
    if "RMSNorm" not in type(module).__name__ or module._forward_hooks or module._forward_pre_hooks:
        return False
    weight, takes_one_input = getattr(module, "weight", None), len(inspect.signature(module.forward).parameters) == 1
    return takes_one_input and "forward" not in vars(module) and isinstance(weight, Tensor) and weight.ndim == 1


def _rms_norm(own_forward: Callable[[Tensor], Tensor], gain: Tensor, eps: float | None, x: Tensor) -> Tensor:
    """Some models keep their stream in float32, and each has its own rule for the result's dtype then."""
    return functional.rms_norm(x, gain.shape, gain, eps) if x.dtype == gain.dtype else own_forward(x)


def _largest_error(module: Any, fused: Callable[[Tensor], Tensor]) -> float:
    """Relative, and of any one channel, since a few large gains would hide all the rest in a vector's length.

    The inputs are not centred, and some are small enough for ε to matter.
    """
    noise = torch.randn(1, 4, len(module.weight), generator=torch.Generator().manual_seed(0))
    x = ((noise + 0.5) * torch.tensor([1e-3, 1e-2, 1, 30])[:, None]).to(module.weight)
    with full_precision(x.dtype):
        own, ours = module(x), fused(x)
    errors = (widen(ours) - widen(own)).abs() / widen(own).abs().clamp(min=torch.finfo(own.dtype).tiny)
    return float(errors.nan_to_num(torch.inf).max()) if own.dtype == ours.dtype else torch.inf
