"""Picking some heads' vectors out of a tensor, in any order and any number of times."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

# On CUDA the gradient of `index_select` is slow, and is summed in no fixed order. A product with ones and zeros is
# neither, and gives the same values if all are finite. A CPU gains nothing by it.
_BY_PRODUCT = ("cuda",)


class Selection:
    def __init__(self, indices: Sequence[int], device: torch.device) -> None:
        self._indices = torch.tensor(indices, device=device)
        self._matrices: dict[torch.dtype, Tensor] = {}

    def __call__(self, x: Float[Tensor, "*batch head d_head"]) -> Float[Tensor, "*batch chosen d_head"]:
        if x.device.type not in _BY_PRODUCT:
            return x.index_select(-2, self._indices)
        if x.dtype not in self._matrices:
            self._matrices[x.dtype] = torch.eye(x.shape[-2], dtype=x.dtype, device=x.device)[self._indices]
        by_token = x.reshape(-1, *x.shape[-2:])
        chosen = torch.bmm(self._matrices[x.dtype].expand(len(by_token), -1, -1), by_token)
        return chosen.view(*x.shape[:-2], *chosen.shape[1:])
