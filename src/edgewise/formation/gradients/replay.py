"""A step's kernels, recorded once as a CUDA graph and then replayed. They take longer to launch than to run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Replay:
    """Stands in for a `function` of tensors that have the shapes of `inputs`. Each call overwrites the last result."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        self._inputs, self._graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
        device = self._inputs[0].device
        torch.cuda.synchronize(device)
        with torch.cuda.stream(torch.cuda.Stream(device)):  # the default stream cannot be recorded
            function(*self._inputs)  # the first call sets up cuBLAS, which cannot be recorded either
            torch.cuda.synchronize(device)
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._outputs = function(*self._inputs)
            finally:
                self._graph.capture_end()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        for recorded, x in zip(self._inputs, inputs, strict=True):
            recorded.copy_(x)
        self._graph.replay()
        return self._outputs
