"""Choosing and checking a device, placing a model on it, and going on with smaller batches when memory runs out."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Protocol, TypeVar

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory, send_to_device
from torch import Tensor

from edgewise.errors import EdgewiseError
from edgewise.progress import ProgressCallback, ProgressTally, ignore_progress

Trial = Callable[[torch.device], Sequence[Tensor]]
"""A small computation that uses the same operations as the real work."""
T = TypeVar("T")
R = TypeVar("R")
Work = Callable[[Sequence[T], ProgressCallback], R]

_CHECKED = ("mps",)  # its kernels differ from one version of PyTorch and macOS to the next, and some have been wrong
_TOLERANCE = 1e-2  # of each result's norm. Rounding in float32 gives about 1e-6, and a wrong kernel about 1.

# Only CUDA's allocator has an error class of its own. These are the words of the CPU's, MPS, C++, cuBLAS and mmap.
_OOM = ("DefaultCPUAllocator", "out of memory", "bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED", "Cannot allocate memory")
# oneDNN names no cause. These are its whole messages, since a bad argument gives a longer one that starts alike.
_ONEDNN_OOM = ("could not create a primitive", "could not execute a primitive")


def device_of(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.ones(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise EdgewiseError(f"The device {name!r} cannot be used here: {first_line(error)}") from error


def checked_device(name: str | None, trial: Trial, *, may_fall_back: bool = True) -> tuple[torch.device, list[str]]:
    """The device to use, and a notice if that is the CPU because the default device failed the `trial`.

    A device that was asked for by name is refused if it fails, since the user did not ask for the CPU.
    """
    device = device_of(name)
    fault = _fault(device, trial) if device.type in _CHECKED else None
    if fault is None:
        return device, []
    failed = f"The device {device.type} failed a check on a tiny model: {fault}."
    if name or not may_fall_back:
        raise EdgewiseError(f"{failed} Run the model on the device cpu, or upgrade PyTorch.")
    return torch.device("cpu"), [f"{failed} The CPU was used instead. A newer PyTorch may pass the check."]


@cache
def _fault(device: torch.device, trial: Trial) -> str | None:
    expected = trial(torch.device("cpu"))
    try:
        results = [result.cpu() for result in trial(device)]
    except (RuntimeError, TypeError, EdgewiseError) as error:  # a missing kernel, a missing dtype, or NaN
        return first_line(error).partition(". ")[0].rstrip(".")
    if [x.shape for x in results] != [x.shape for x in expected]:  # so wrong that it found another graph
        return "its results are far off the CPU's"
    errors = torch.stack([(x - right).norm() / right.norm() for x, right in zip(results, expected, strict=True)])
    return None if errors.max() <= _TOLERANCE else f"its results are {errors.max():.0%} off the CPU's"


@contextmanager
def precise_convolutions() -> Iterator[None]:
    """By default cuDNN rounds a float32 convolution's inputs to 10 bits, which is more than most edges change them."""
    try:
        is_rounding = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # the user has chosen a precision by PyTorch's newer settings, and that choice stands
        is_rounding = False
    with ExitStack() as stack:
        if is_rounding:
            torch.backends.cudnn.allow_tf32 = False
            stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
        yield


def is_out_of_memory(error: BaseException) -> bool:
    has_message = str(error) in _ONEDNN_OOM or any(words in str(error) for words in _OOM)
    return has_message or isinstance(error, MemoryError | torch.OutOfMemoryError)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def devices_of(model: Any) -> set[torch.device]:
    """Refuses a model with offloaded weights, which accelerate leaves on the `meta` device."""
    absent = [name for name, weight in model.named_parameters() if weight.is_meta]
    if absent:
        raise _offloaded(absent[0])
    return _weight_devices(model)


def _weight_devices(module: Any) -> set[torch.device]:
    return {weight.device for weight in module.parameters()}


def _offloaded(part: str) -> EdgewiseError:
    return EdgewiseError(
        f"Some of the model's weights, such as {part or 'all'}, are offloaded to the CPU or to disk, or were never "
        "loaded. Scoring needs each on the device that runs it: use more GPUs, bfloat16, or the device cpu."
    )


def place_new_model(model: Any, device: torch.device | None, device_map: Any, like: Any) -> Any:
    """Put a model on `device`, or where `from_pretrained` would under `device_map`, or else where `like` lies."""
    if device:
        return model.to(device)
    if not device_map:
        for name, weight in model.named_parameters():
            weight.data = weight.data.to(like.get_parameter(name).device)
        return model
    if isinstance(device_map, str):
        unsplit = {"no_split_module_classes": list(model._no_split_modules or ())}
        room = None if device_map == "sequential" else get_balanced_memory(model, **unsplit)
        device_map = infer_auto_device_map(model, room, **unsplit)
    for part, place in device_map.items():
        if place == "disk":
            raise _offloaded(part)
    return dispatch_model(model, device_map)


@contextmanager
def inputs_following(model: Any) -> Iterator[None]:
    """Move each module's inputs to its device. A model that was split by hand has no hooks that do so."""

    def move(device: torch.device, module: Any, args: Any, kwargs: Any) -> Any:
        return send_to_device((args, kwargs), device)

    with ExitStack() as hooks:
        for module in model.modules() if len(_weight_devices(model)) > 1 else ():
            if len(devices := _weight_devices(module)) == 1:
                hooks.enter_context(module.register_forward_pre_hook(partial(move, *devices), with_kwargs=True))
        yield


@contextmanager
def refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, EdgewiseError) or is_out_of_memory(error):
            raise
        raise EdgewiseError(f"{what} ({type(error).__name__}: {first_line(error)}).") from error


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
    """Do `work` on `items`. It reads `holder.batch_tokens`, which is halved until the work fits, and stays so.

    Progress stands still while an attempt catches up with the one before it.
    """
    shown = ProgressTally(on_progress)
    while not (results := _attempt(work, items, _beyond(shown))):
        longest_first = sorted(items, key=length, reverse=True)
        if holder.batch_tokens == 1:
            raise _too_large(next((name(item) for item in longest_first if not _attempt(work, [item])), "An example"))
        holder.batch_tokens //= 2
        while not _attempt(work, longest_first[:1]):  # the work would reach this item last, so try it alone first
            if holder.batch_tokens == 1:
                raise _too_large(name(longest_first[0]))
            holder.batch_tokens //= 2
    return results[0]


def _beyond(shown: ProgressTally) -> ProgressCallback:
    """The callback for work that starts again, which passes on only what has not been `shown`."""
    own = ProgressTally(lambda _: shown(max(own.done - shown.done, 0)))
    return own


def _attempt(work: Work[T, R], items: Sequence[T], on_progress: ProgressCallback = ignore_progress) -> list[R]:
    """A list of the one result, or an empty list if memory ran out."""
    try:
        return [work(items, on_progress)]
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # outside the handler, since the error's traceback holds the batch
    torch.cuda.empty_cache()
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
