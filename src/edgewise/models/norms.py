"""A norm's gain, bias and kind, measured from what it does. So it does not matter how a model stores or writes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgewise.models.tensors import widen

_LARGE, _SMALL = 2.0**6, 2.0**-9  # probes far above and near √ε, whose sizes 16 bits hold exactly


@dataclass(frozen=True, eq=False)
class Norm:
    """gain ⊙ x̂ + bias, where x̂ = x/σ (RMSNorm), or (x − mean)/σ if `centred` (LayerNorm), or x if not `scaled`."""

    gain: Tensor  # in float32 or wider, as the bias is
    bias: Tensor
    eps: float
    centred: bool
    scaled: bool

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centred else x

    def scale(self, x: Tensor) -> Tensor:
        """1/σ, as [..., 1] in float32 or wider."""
        if not self.scaled:
            return self.gain.new_ones(*x.shape[:-1], 1)
        x, wide = self.centre(widen(x)) if self.centred else x, self.gain.dtype
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, wide))
        return torch.rsqrt(length.square() / x.shape[-1] + self.eps)

    def __call__(self, x: Tensor) -> Tensor:
        return self.centre(widen(x)) * self.scale(x) * self.gain + self.bias


def measure_norm(function: Callable[[Tensor], Tensor], like: Tensor) -> Norm:
    """The norm that `function` would be, if it is one. The caller checks that on real inputs."""
    signs = widen(like.new_ones(like.shape[-1]))
    signs[1::2] = -1
    unit = (signs - signs.mean()) / signs.std(correction=0)
    probes = torch.stack([0 * unit, _SMALL * unit, _LARGE * unit, 2 * _LARGE * unit, _LARGE * (unit + 1)])
    bias, *results = widen(function(probes.to(like.dtype)))
    small, large, larger, shifted = ((result - bias) / unit for result in results)
    centred = bool((shifted - large).norm() < 0.1 * large.norm())
    if larger.norm() > 1.5 * large.norm():
        return Norm(large / _LARGE, bias, 0.0, centred, scaled=False)
    # A probe of size s gives gain · s / √(s² + ε), so two sizes give both.
    ratio = float(small @ large / (large @ large)) ** 2
    eps = max((_SMALL * _LARGE) ** 2 * (1 - ratio) / (ratio * _LARGE**2 - _SMALL**2), 1e-30)
    return Norm(large * math.hypot(_LARGE, eps**0.5) / _LARGE, bias, eps, centred, scaled=True)
