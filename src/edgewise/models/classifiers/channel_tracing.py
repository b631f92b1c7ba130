"""Finding the layers of an MLP or a CNN, by following each channel through one forward pass.

A neuron of a linear layer is a channel too. Beside every tensor that depends on the input, the tracer keeps a tensor of
the same shape that says which channel each entry comes from.

    a linear layer or a convolution     starts a layer, each of whose channels reads those of its group
    the sum or product of two tensors   starts a layer, each of whose channels reads one channel of each
    anything else                       must keep the channels apart, as activations, batch norm and pooling do
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from edgewise.circuits.graph import Indices
from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.network import Inputs, output_of
from edgewise.models.programs import map_leaves, tensors_in

WEIGHTED = re.compile(r"linear|conv[123]d")
JOINS: dict[str, Callable[..., Tensor]] = {"add": torch.add, "sub": torch.sub, "mul": torch.mul}
_ENTRYWISE = re.compile(
    r"relu6?|leaky_relu|[gscr]?r?elu|prelu|silu|mish|(hard|log_?)?sigmoid|hardswish|(hard)?tanh|softplus|softsign"
    r"|threshold|clamp(_min|_max)?|clip|abs|neg|exp|log|log1p|sqrt|square|pow|sin|cos|erf|add|sub|rsub|mul|div"
    r"|(alpha_)?dropout([123]d)?|batch_norm|clone|contiguous|to|float|double|type|type_as"
)
_MOVES = re.compile(
    r"view|reshape|(un)?flatten|(un)?squeeze|permute|transpose|swapaxes|movedim|t|get|getitem|narrow|select|expand"
    r"|repeat|cat|concat|stack|chunk|split|unbind|flip|roll|channel_shuffle|pixel_(un)?shuffle"
)
_ON_EACH_MAP = re.compile(r"(adaptive_)?(max|avg|lp)_pool[123]d|pad|interpolate|instance_norm")
_REDUCTIONS = re.compile(r"mean|sum|a?max|a?min")
_CONSTANTS = re.compile(r"(zeros|ones|empty|full)_like|new_(zeros|ones|empty|full|tensor)")
_READS_VALUES = re.compile(r"item|bool|int|float|index|numpy|array|tolist|setitem")
_ENDINGS = ("softmax", "log_softmax")


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    letter: str
    """`n` if its channels are neurons, and otherwise `c`."""
    channels: range
    """Their numbers among all the network's."""
    reads: tuple[Indices, ...] = ()
    """For each tensor that it reads, the channels that each group of its own reads, as [group, input]."""
    call: int = -1
    """Its number among the calls that could start a layer."""
    operation: str = ""
    axis: int = 1
    weight: Tensor | None = None
    apply: Callable[[Tensor, Tensor], Tensor] | None = field(default=None, repr=False)
    """The layer as a function of its input and its weight, with no bias."""


class Untraceable(EdgewiseError):
    progress = 0
    """How many operations were understood before this one."""


def operation_of(function: Any) -> str:
    """Its name, the same whether it is in place or not, and whichever side its tensor stands on."""
    name = getattr(function, "__name__", "").strip("_")
    return re.sub(r"^[ir](add|mul)$|^i(sub)$", r"\1\2", re.sub(r"^i?truediv$", "div", name))


def may_start_layer(operation: str) -> bool:
    return operation in JOINS or bool(WEIGHTED.fullmatch(operation))


def trace_channels(module: Any, sample: Inputs) -> tuple[list[Layer], str]:
    """The input and each layer that the output depends on; and the name of the last operation that computes anything.

    The input gets the finest nodes that fit.
    """
    faults = []
    for letter, owners in _input_channels(sample.values):
        try:
            return _trace(module, sample, letter, owners)
        except Untraceable as fault:
            faults.append(fault)
    raise EdgewiseError(str(max(faults, key=lambda fault: fault.progress)))


def _input_channels(x: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A node for each entry, for each channel, for each feature of the last axis, or for the whole."""
    yield "n", torch.arange(x[0].numel(), device=x.device).view(x.shape[1:]).expand(x.shape)
    for letter, axis in (("c", 1), ("n", x.ndim - 1)) if x.ndim > 2 else ():
        yield letter, _along(torch.arange(x.shape[axis], device=x.device), axis, x)
    yield "c", torch.zeros_like(x, dtype=torch.long)


def _trace(module: Any, sample: Inputs, letter: str, owners: Tensor) -> tuple[list[Layer], str]:
    x = sample.values.clone()
    tracer = _Tracer(Layer("input", letter, range(int(owners.max()) + 1)), len(x))
    tracer.owners[x] = owners
    with ExitStack() as hooks:
        for path, part in module.named_modules():
            hooks.enter_context(part.register_forward_pre_hook(partial(tracer.enter, path)))
            hooks.enter_context(part.register_forward_hook(tracer.leave))
        with tracer:
            output = output_of(module, Inputs(x, sample.keywords))
    ends = _layers_with(tracer.layers, tracer.owners[output].cpu().numpy()) if output in tracer.owners else []
    if len(ends) != 1 or not ends[0].reads:
        raise EdgewiseError("The network's output must come from one linear or convolutional layer, or from one sum.")
    needed = {tracer.layers[0], *ends}
    for layer in reversed(tracer.layers):
        for channels in layer.reads if layer in needed else ():
            needed.update(_layers_with(tracer.layers, channels))
    return [layer for layer in tracer.layers if layer in needed], tracer.last


def _layers_with(layers: list[Layer], channels: Indices) -> list[Layer]:
    starts = [layer.channels.start for layer in layers]
    return [layers[i] for i in np.unique(np.searchsorted(starts, channels, side="right") - 1)]


def _along(channels: Tensor, axis: int, like: Tensor) -> Tensor:
    return channels.view(-1, *[1] * (like.ndim - axis - 1)).expand(like.shape)


class _Tracer(TorchFunctionMode):
    def __init__(self, start: Layer, n_examples: int) -> None:
        self.layers, self.owners, self.last = [start], WeakIdKeyDictionary(), ""
        self._n_examples, self._calls, self._paths, self._progress, self._ending = n_examples, count(), [""], 0, ""

    def enter(self, path: str, *_: Any) -> None:
        self._paths.append(path)

    def leave(self, *_: Any) -> None:
        self._paths.pop()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, kwargs = operation_of(function), kwargs or {}
        call = next(self._calls) if may_start_layer(operation) else -1
        traced = [x for x in tensors_in((args, kwargs)) if x in self.owners]
        result = function(*args, **kwargs)
        if not traced or _CONSTANTS.fullmatch(operation):
            return result
        if not (outputs := tensors_in(result)):
            if _READS_VALUES.fullmatch(operation):
                self._refuse(operation, "takes values out of the tensor, or writes them into one")
            return result
        if _MOVES.fullmatch(operation):
            moved_args, moved_kwargs = map_leaves(Tensor, partial(self._to_move, operation), (args, kwargs))
            for y, owners in zip(outputs, tensors_in(function(*moved_args, **moved_kwargs)), strict=True):
                self.owners[y] = owners
        else:
            self.owners[outputs[0]] = self._follow(operation, call, function, args, kwargs, traced, outputs[0])
            self.last = operation
        self._progress += 1
        return result

    def _follow(
        self, operation: str, call: int, function: Any, args: Any, kwargs: Any, traced: list[Tensor], y: Tensor
    ) -> Tensor:
        """The channel of each entry of `y`."""
        first, *others = (self.owners[x] for x in traced)
        if WEIGHTED.fullmatch(operation) and not others and len(args) > 1 and args[0] is traced[0]:
            return self._weighted(operation, call, function, args, kwargs, y)
        if operation in JOINS and others and not torch.equal(first.expand(y.shape), others[0].expand(y.shape)):
            return self._joined(operation, call, [owners.expand(y.shape) for owners in (first, *others)], y)
        if _ENTRYWISE.fullmatch(operation) and all(
            torch.equal(first.expand(y.shape), x.expand(y.shape)) for x in others
        ):
            return first.expand(y.shape)
        if _ON_EACH_MAP.fullmatch(operation) and y.ndim > 2 and y.shape[1] == first.shape[1]:
            return _along(self._channels_on(1, first, operation), 1, y)
        if _REDUCTIONS.fullmatch(operation) and not others:
            axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", ()))
            if torch.equal(least := first.amin(axes), first.amax(axes)):
                return least.reshape(y.shape)
        if operation not in _ENDINGS:
            self._refuse(operation, "is not a linear layer or a convolution, and is not known to keep channels apart")
        self._ending = operation
        return first

    def _weighted(self, operation: str, call: int, function: Any, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        weight, axis = args[1].detach(), y.ndim - 1 if operation == "linear" else 1
        channels = self._channels_on(axis, self.owners[args[0]], operation).view(-1, weight.shape[1])
        settings = {name: value for name, value in kwargs.items() if name != "bias"}
        apply = partial(_without_bias, function, args[3:], settings)
        return self._start(self._paths[-1] or operation, operation, call, [channels], axis, y, weight, apply)

    def _joined(self, operation: str, call: int, operands: list[Tensor], y: Tensor) -> Tensor:
        varying = (a for a in range(1, y.ndim) for owners in operands if (owners != owners.narrow(a, 0, 1)).any())
        axis = next(varying, 1)
        channels = [self._channels_on(axis, owners, operation)[:, None] for owners in operands]
        return self._start(f"{self._paths[-1]}.{operation}".lstrip("."), operation, call, channels, axis, y)

    def _start(
        self, path: str, operation: str, call: int, reads: list[Tensor], axis: int, y: Tensor, *rest: Any
    ) -> Tensor:
        if self._ending:
            self._refuse(self._ending, "mixes the channels before a later layer reads them")
        if y.ndim < 2 or len(y) != self._n_examples:
            self._refuse(operation, "is given a tensor whose first axis is not the example")
        path, taken = re.sub(r"[^\w.]", "_", path), {"logits", *(layer.name for layer in self.layers)}
        name = next(name for name in (path if n == 1 else f"{path}_{n}" for n in count(1)) if name not in taken)
        channels = range(self.layers[-1].channels.stop, self.layers[-1].channels.stop + y.shape[axis])
        letter, read = "n" if axis == y.ndim - 1 else "c", tuple(each.cpu().numpy() for each in reads)
        self.layers.append(Layer(name, letter, channels, read, call, operation, axis, *rest))
        return _along(torch.arange(channels.start, channels.stop, device=y.device), axis, y)

    def _channels_on(self, axis: int, owners: Tensor, operation: str) -> Tensor:
        channels = owners.movedim(axis, -1)[(0,) * (owners.ndim - 1)].contiguous()
        if not torch.equal(owners, _along(channels, axis, owners)):
            self._refuse(operation, "takes another axis for the channels than the layer before it did")
        return channels

    def _to_move(self, operation: str, x: Tensor) -> Tensor:
        if x not in self.owners and x.is_floating_point():
            self._refuse(operation, "puts a constant among the channels")
        return self.owners[x].contiguous() if x in self.owners else x

    def _refuse(self, operation: str, reason: str) -> NoReturn:
        fault = Untraceable(
            f"The network has no graph of neurons and channels, since `{operation}` in "
            f"{self._paths[-1] or 'its forward'} {reason}."
        )
        fault.progress = self._progress
        raise fault


def _without_bias(function: Any, args: Any, kwargs: Any, x: Tensor, weight: Tensor) -> Tensor:
    return function(x, weight, None, *args, **kwargs)
