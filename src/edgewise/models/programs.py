"""A part of a model's forward pass as a list of calls, so that it can be run by itself on another input."""

from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgewise.models.copies import full_precision, with_forwards

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
BatchArguments = Mapping[int, Arguments]
"""By a call's number, what the model passes to that module for some batch: masks, rotary tables and the like."""

RESIDUAL = object()
"""Stands for the stream where a module takes it only to add it to its own output. It is given zeros."""

_CONTAINERS = tuple, list, dict


@dataclass(eq=False)
class LayerInput:
    """An embedding of the tokens that one sublayer takes beside the stream."""

    path: str
    index: int | None
    """Which of the tensors that the block at `path` takes it is. None if it is what the module at `path` gives."""
    width: int
    traced: Tensor | None


@dataclass(frozen=True, eq=False)
class Call:
    """A call of one of the model's modules, or of a PyTorch function between them."""

    number: int
    path: str
    """The module's path. For a function, the path of the module that calls it."""
    function: Callable[..., Any] | None
    arguments: Arguments
    """A tensor that depends on the stream is given as its `Value`."""
    result: Any
    """The result's structure, with an empty tensor of the same width in place of each."""
    is_flat: bool = False
    """Whether the module takes all the batch's tokens along one axis."""
    lookup: LayerInput | None = None
    """An embedding that the module looks up by itself."""
    keys_from: "Call | None" = None
    """The earlier attention whose keys and values the module uses."""


@dataclass(eq=False)
class Value:
    """A tensor of a traced run. It is either the residual stream, or a call's result that depends on the stream."""

    call: Call | None
    index: int = 0
    """Which of the result's tensors it is."""
    writes: "tuple[Value, ...]" = ()
    """For the stream, all that has been added to the embedding so far."""
    traced: Tensor | None = None
    """Its value in the traced run, if that has the stream's shape. It is dropped once the model has been checked."""
    carries: tuple[Tensor | None, ...] = ()
    """For each of `writes`, any constant that the stream was multiplied by before that was added."""

    def inputs(self) -> "list[Value]":
        return [x for x in leaves(self.call.arguments) if isinstance(x, Value)] if self.call else []

    def ancestors(self, start: "Value | None" = None) -> "set[Value]":
        """It and all that it is computed from, back to the stream or to `start`."""
        found, waiting = set(), [self]
        while waiting:
            if (value := waiting.pop()) not in found:
                found.add(value)
                waiting += [] if value is start else value.inputs()
        return found


@dataclass(frozen=True, eq=False)
class Program:
    """Computes `output` from one tensor, which is the stream unless another value is its `start`.

    If it has `layer_inputs`, they follow the stream along that tensor's last axis.
    """

    output: Value
    start: Value | None
    calls: tuple[Call, ...]
    modules: Mapping[str, Any] = field(default_factory=dict)
    layer_inputs: tuple[LayerInput, ...] = ()
    given: dict[LayerInput, Tensor] = field(default_factory=dict)
    """The values of `layer_inputs`, while it runs."""

    @staticmethod
    def of(output: Value, model: Any, start: Value | None = None) -> "Program":
        calls = {value.call for value in output.ancestors(start) if value.call and value is not start}
        ordered = tuple(sorted(calls, key=lambda call: call.number))
        taken = (x for call in ordered for x in (call.lookup, *leaves(call.arguments)) if isinstance(x, LayerInput))
        return Program(output, start, ordered, layer_inputs=tuple(dict.fromkeys(taken))).on(model)

    def on(self, model: Any) -> "Program":
        """The same calls, made to the modules of another copy of the model."""
        modules, given = {path: model.get_submodule(path) for path in self.paths}, dict[LayerInput, Tensor]()
        for call in self.calls:
            if call.lookup:
                stand_in = {call.lookup.path: partial(stored_output, given, call.lookup)}
                modules[call.path] = with_forwards(modules[call.path], stand_in, call.path)
        return replace(self, modules=modules, given=given)

    @property
    def paths(self) -> list[str]:
        """The paths of the modules that it calls."""
        return [call.path for call in self.calls if not call.function]

    def __call__(self, x: Tensor, batch_arguments: BatchArguments | None = None) -> Tensor:
        """`x` is [batch, position, width]."""
        if not self.layer_inputs:
            return self._run(x, batch_arguments)
        widths = [each.width for each in self.layer_inputs]
        x, *own = x.split([x.shape[-1] - sum(widths), *widths], -1)
        self.given.update(zip(self.layer_inputs, own, strict=True))
        try:
            return self._run(x, batch_arguments)
        finally:
            self.given.clear()

    def _run(self, x: Tensor, batch_arguments: BatchArguments | None) -> Tensor:
        results: dict[Call, list[Tensor]] = {}
        resolved = partial(self._resolved, x, results)
        with full_precision(x.dtype):
            for call in self.calls:
                args, kwargs = call.arguments
                batch_args, batch_kwargs = (batch_arguments or {}).get(call.number, call.arguments)
                resolve = partial(_flattened, resolved) if call.is_flat else resolved
                result = (call.function or self.modules[call.path])(
                    *map(resolve, args, batch_args),
                    **{name: resolve(kwargs.get(name), value) for name, value in batch_kwargs.items()},
                )
                results[call] = tensors_in(result)
                if call.is_flat:
                    results[call] = [y.unflatten(0, x.shape[:-1]) if y.ndim == 2 else y for y in results[call]]
        return resolved(self.output, None)

    def _resolved(self, x: Tensor, results: Mapping[Call, list[Tensor]], traced: Any, for_batch: Any) -> Any:
        """An argument's value. As a recursive closure, this would be a cycle that keeps every activation alive."""
        if isinstance(traced, Value):
            return x if traced is self.start or not traced.call else results[traced.call][traced.index]
        if isinstance(traced, tuple | list) and any(isinstance(item, Value) for item in traced):
            return [self._resolved(x, results, item, item) for item in traced]
        if isinstance(traced, LayerInput):
            return self.given[traced]
        if isinstance(traced, UserDict):  # keys that one run leaves for later layers must not reach another run
            return for_batch.copy()
        return torch.zeros_like(x) if traced is RESIDUAL else for_batch

    def by_token(self, x: Tensor) -> Tensor:
        """For a program that treats each token by itself. `x` may have any leading axes."""
        return self(x.reshape(1, -1, x.shape[-1]).contiguous()).reshape(*x.shape[:-1], -1) if self.calls else x


def _flattened(resolved: Callable[[Any, Any], Any], traced: Any, for_batch: Any) -> Any:
    argument = resolved(traced, for_batch)
    return argument.flatten(0, -2) if isinstance(traced, Value) else argument


def stored_output(outputs: Mapping[Any, Tensor], key: Any, /, *_: Any, **__: Any) -> Tensor:
    """A `forward` that gives what has been computed elsewhere."""
    return outputs[key]


def leaves(nested: Any) -> list[Any]:
    if not isinstance(nested, _CONTAINERS):
        return [nested]
    found = []
    for item in nested.values() if isinstance(nested, dict) else nested:
        found += leaves(item) if isinstance(item, _CONTAINERS) else [item]
    return found


def map_leaves(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    """`nested`, with `function` applied to each item of that `kind`. PyTorch's `tree_map` is many times as slow."""
    if isinstance(nested, kind):
        return function(nested)
    if not isinstance(nested, _CONTAINERS):
        return nested
    before = list(nested.values() if isinstance(nested, dict) else nested)
    items = [map_leaves(kind, function, item) for item in before]
    if all(new is old and not isinstance(old, kind) for new, old in zip(items, before, strict=True)):
        return nested
    if isinstance(nested, dict):
        return type(nested)(**dict(zip(nested, items, strict=True)))
    return type(nested)(*items) if hasattr(nested, "_fields") else type(nested)(items)


def tensors_in(nested: Any) -> list[Tensor]:
    return [nested] if isinstance(nested, Tensor) else [leaf for leaf in leaves(nested) if isinstance(leaf, Tensor)]


class Finished(Exception):
    """Ends a forward pass early, once it has given what is wanted of it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def finish_with_input(*args: Any, **kwargs: Any) -> None:
    """A `forward` that ends the pass."""
    raise Finished(tensors_in((args, kwargs))[0])


def until_finished(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        function(*args, **kwargs)
    except Finished as finished:
        return finished.value
    raise RuntimeError("The forward pass did not reach the module that it reached before.")
