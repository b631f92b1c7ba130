"""The least time that a call's matrix products could take on this machine.

Each product takes its operations at the machine's best rate, or else the time to read its weights, if that is longer.
They are the products that the call does in this thread, so work that it could have avoided does not show as a gap.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.measuring import seconds
from edgewise.models.products import linear

_UNCACHED = 2**21  # bytes. A smaller operand may be in the processor's cache already.
_OUT_OF_PLACE = {torch.ops.aten.addmm_: torch.ops.aten.addmm, torch.ops.aten.baddbmm_: torch.ops.aten.baddbmm}


class Arithmetic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 2 * 1024 * 768 * 3072 / _best_seconds(1024, 3072)
        self.bandwidth = 4 * 768 * 100_000 / _best_seconds(1, 100_000)
        self._seconds = 0.0

    def of(self, work: Callable[[], object]) -> float:
        self._seconds = 0.0
        with self:
            work()
        return self._seconds

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if function.name() == "mkldnn::_linear_pointwise":
            self._add(2 * result.numel() * arguments[0].shape[-1], arguments)
        elif flops := flop_registry.get(_OUT_OF_PLACE.get(function.overloadpacket, function.overloadpacket)):
            self._add(flops(*arguments, **options or {}, out_val=result), arguments)
        return result

    def _add(self, flops: float, arguments: Any) -> None:
        sizes = (min(x.nbytes, x.untyped_storage().nbytes()) for x in arguments if isinstance(x, Tensor))
        largest = max(sizes)
        self._seconds += max(flops / self.flops, largest / self.bandwidth if largest >= _UNCACHED else 0)


def _best_seconds(rows: int, columns: int) -> float:
    x, weight = torch.rand(rows, 768), torch.rand(columns, 768)
    return min(seconds(lambda: linear(x, weight)) for _ in range(8))
