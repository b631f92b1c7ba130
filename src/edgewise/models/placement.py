"""Where a Hugging Face model's weights lie, when that may be several devices."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory, send_to_device

from edgewise.errors import EdgewiseError
from edgewise.models.families import family_of


def devices_of(model: Any) -> set[torch.device]:
    """Refuses a model whose weights accelerate fetches only as they are needed, and leaves on `meta` meanwhile."""
    absent = [name for name, weight in model.named_parameters() if weight.is_meta]
    if absent:
        raise _offloaded(absent[0])
    return {weight.device for weight in model.parameters()}


def _offloaded(part: str) -> EdgewiseError:
    return EdgewiseError(
        f"Some of the model's weights, such as {part or 'all'}, are offloaded to the CPU or to disk, or were never "
        "loaded. Scoring needs each on the device that runs it: use more GPUs, bfloat16, or the device cpu."
    )


def spread(model: Any, device_map: Any) -> Any:
    """A model of our own making, placed as `from_pretrained` would place it."""
    if isinstance(device_map, str):
        block = model.get_submodule(family_of(model.config).body).get_submodule(family_of(model.config).blocks)[0]
        whole = {"no_split_module_classes": [type(block).__name__]}
        room = None if device_map == "sequential" else get_balanced_memory(model, **whole)
        device_map = infer_auto_device_map(model, room, **whole)
    for part, device in device_map.items():
        if device == "disk":
            raise _offloaded(part)
    return dispatch_model(model, device_map)


def place_like(model: Any, other: Any) -> Any:
    """A model of our own making, with each weight where `other` has it."""
    for name, weight in model.named_parameters():
        weight.data = weight.data.to(other.get_parameter(name).device)
    return model


@contextmanager
def inputs_following(model: Any) -> Iterator[None]:
    """Let a model run that was split by hand, and so has none of accelerate's hooks to move its inputs."""

    def move(device: torch.device, module: Any, args: Any, kwargs: Any) -> Any:
        return send_to_device((args, kwargs), device)

    with ExitStack() as hooks:
        for module in model.modules() if len(devices_of(model)) > 1 else ():
            if len(devices := devices_of(module)) == 1:
                hooks.enter_context(module.register_forward_pre_hook(partial(move, *devices), with_kwargs=True))
        yield
