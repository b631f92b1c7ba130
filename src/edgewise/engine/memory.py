"""Keeping memory low, and going on with smaller batches when it runs out."""

import ctypes
import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from edgewise.errors import EdgewiseError
from edgewise.models.devices import is_out_of_memory, precise_convolutions
from edgewise.progress import ProgressCallback, ignore_progress

T = TypeVar("T")
R = TypeVar("R")
Work = Callable[[Sequence[T], ProgressCallback], R]


@dataclass
class ProgressTally:
    """A progress callback that remembers how much it has passed on."""

    on_progress: ProgressCallback
    done: float = 0.0

    def __call__(self, fraction: float) -> None:
        self.done += fraction
        self.on_progress(fraction)


class HasBatchTokens(Protocol):
    batch_tokens: int


@precise_convolutions()
def within_memory(
    holder: HasBatchTokens,
    work: Work[T, R],
    items: Sequence[T],
    length: Callable[[T], int],
    name: Callable[[T], str],
    on_progress: ProgressCallback,
) -> R:
    """Do `work` on `items`. It reads `holder.batch_tokens`, which is halved until the work fits, and stays so."""
    while not (results := _attempt(work, items, on_progress)):
        longest_first = sorted(items, key=length, reverse=True)
        if holder.batch_tokens == 1:
            raise _too_large(next((name(item) for item in longest_first if not _attempt(work, [item])), "An example"))
        holder.batch_tokens //= 2
        while not _attempt(work, longest_first[:1]):  # the work would reach this item last, so try it alone first
            if holder.batch_tokens == 1:
                raise _too_large(name(longest_first[0]))
            holder.batch_tokens //= 2
    return results[0]


def _attempt(work: Work[T, R], items: Sequence[T], on_progress: ProgressCallback = ignore_progress) -> list[R]:
    """A list of the one result, or an empty list if memory ran out."""
    tally = ProgressTally(on_progress)
    try:
        return [work(items, tally)]
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # outside the handler, since the error's traceback holds the batch
    torch.cuda.empty_cache()
    on_progress(-tally.done)
    return []


def _too_large(what: str) -> EdgewiseError:
    return EdgewiseError(
        f"{what} does not fit in memory, even alone. Shorten it or leave it out, or use `--dtype bfloat16`, "
        "`--device-map auto` or a larger device."
    )


def release_freed_memory(device: torch.device) -> None:
    """Batches of varying shapes leave holes in glibc's heap, which would grow by a third over a long run."""
    if device.type == "cpu" and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
