"""A step's kernels, recorded once as a CUDA graph and then replayed. They take longer to launch than to run."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor


class Replay:
    """Stands in for a `function` of tensors that have the shapes of `inputs`. Each call overwrites the last result."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        self._inputs, self._graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
        device = self._inputs[0].device
        torch.cuda.synchronize(device)
        stream = _side_stream(device)
        with torch.cuda.device(device):
            with torch.cuda.stream(stream):
                function(*self._inputs)  # the first call sets up cuBLAS, which cannot be recorded
            # This also frees the memory of earlier graphs, which PyTorch cannot do while it records.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = function(*self._inputs)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        for recorded, x in zip(self._inputs, inputs, strict=True):
            recorded.copy_(x)
        self._graph.replay()
        return self._outputs


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded. One other serves every model, since each keeps a workspace for cuBLAS."""
    return torch.cuda.Stream(device)
