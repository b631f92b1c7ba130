"""A recording of NumPy and PyTorch calls, which threads can play side by side."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]


class Tape(list[Callable[[], object]]):
    """Calls on preallocated arrays, which are recorded once and played many times.

    A thread that waits for the GIL loses more time than a small call takes. Playing makes no array, view or tensor, so
    it hardly needs the GIL, and two threads are twice as fast as one.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self._scratches = dtype, dict[str, Array]()

    def new(self, *shape: int) -> Array:
        return torch.empty(shape, dtype=self.dtype).numpy()  # PyTorch aligns it to the cache's lines

    def scratch(self, use: str, *shape: int) -> Array:
        """An array that may share its memory with any other of the same `use`, so only the latest holds its values."""
        size = math.prod(shape)
        if use not in self._scratches or len(self._scratches[use]) < size:
            self._scratches[use] = self.new(size)
        return self._scratches[use][:size].reshape(shape)

    def numpy(self, function: Callable[..., object], *arguments: Array | float, out: Array) -> Array:
        self.append(partial(function, *arguments, out=out))
        return out

    def torch(self, function: Callable[..., object], *arguments: object, **named: object) -> None:
        """Arrays are passed as tensors on the same memory."""
        self.append(partial(function, *map(_shared, arguments), **{k: _shared(v) for k, v in named.items()}))

    def play(self) -> None:
        for call in self:
            call()


def _shared(argument: object) -> object:
    return torch.from_numpy(argument) if isinstance(argument, np.ndarray) else argument
