"""Finding a model's residual stream, by watching one forward pass.

1. The stream starts as the input of the first block, the first listed module with weights to get [1, position, width].
2. A view, a cast or a copy of a tensor stands for that tensor.
3. Adding another tensor to the stream is a write, and the sum is the stream again. The stream may first be
   multiplied by a constant, which is that write's carry.
4. A module that gives back the stream is looked into. Any other is recorded as one call, whatever it does inside.

So each write is known as a short program of the model's own modules, such as a norm and then an MLP. Beside the
stream, a program may take an embedding of its layer's own, or the keys and values that an earlier attention has left.

An edge carries its source's output times every carry on its way. A layer's own embedding is part of `input`, and
`patch` does not swap it. Where the stream has several lanes side by side, as in Qwen 4, an edge carries all of them.
Past its budget of tokens, that model's attention breaks ties by the length of the padded row, so there a score can
depend on its batch.
"""

import re
from collections import UserDict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from edgewise.errors import EdgewiseError
from edgewise.models.copies import full_precision
from edgewise.models.programs import (
    RESIDUAL,
    Arguments,
    Call,
    LayerInput,
    Program,
    Value,
    leaves,
    map_leaves,
    tensors_in,
)

_MAY_CHANGE_NOTHING = re.compile(
    r"view|view_as|reshape|flatten|unflatten|squeeze|unsqueeze|expand|getitem|contiguous|clone|dropout|mul|div"
    r"|to|type|type_as|float|double"
)


@dataclass(frozen=True, eq=False)
class Trace:
    tokens: Tensor
    logits: Tensor
    first_block: str
    embedding: Tensor
    final_stream: Value
    unembedding: Program
    """From the final stream to the logits."""
    module_calls: list[Call]
    """In order, each call that a write or the logits depend on, and any other that took the stream."""
    layer_inputs: list[LayerInput]
    """In the order of the writes that take them."""
    values: WeakSet[Value]

    def release(self) -> None:
        """Drop the traced run's activations, which the programs would otherwise keep for as long as the model."""
        for value in self.values:
            value.traced = None
        for each in self.layer_inputs:
            each.traced = None


@torch.no_grad()
def trace(model: Any, tokens: Tensor, dtype: torch.dtype) -> Trace:
    """`model` is a working copy, and `tokens` is [1, position]."""
    tracer = _Tracer(model, tokens)
    with ExitStack() as hooks, full_precision(dtype):
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(tracer.enter, path), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(tracer.leave))
        with tracer:
            output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    logits = tensors_in(output.logits if hasattr(output, "logits") else output)[0]
    if tracer.embedding is None or (result := tracer.values.get(logits)) is None:
        raise EdgewiseError("No list of blocks was found that passes a residual stream on to the logits.")
    unembedding, blocks = Program.of(result, model), tracer.first_block.rpartition(".")[0]
    scalings = {value.call for value in result.ancestors() if _as_multiple(value)}
    if inside := [call for call in unembedding.calls if call.path.startswith(f"{blocks}.") and call not in scalings]:
        what = f"`{inside[0].function.__name__}` in {inside[0].path}" if inside[0].function else inside[0].path
        raise EdgewiseError(
            f"The residual stream passes through {what}, and so is not a sum of the outputs of attention and MLPs. "
            "That is so of any model with a norm on the stream itself (post-norm), or a hook that changes the stream."
        )
    final_stream = stream_read_by(result, "the logits")
    own = [each for write in final_stream.writes for each in Program.of(write, model).layer_inputs]
    found = tracer.first_block, tracer.embedding, final_stream, unembedding, tracer.module_calls
    return Trace(tokens, logits, *found, own, tracer.made)


def stream_read_by(value: Value, name: str) -> Value:
    streams = {ancestor.writes: ancestor for ancestor in value.ancestors() if not ancestor.call}
    if len(streams) != 1:
        fault = "from the residual stream at several depths" if streams else "from something other than the stream"
        raise EdgewiseError(f"What {name} gives is computed {fault}, so it is not one node of a graph.")
    return next(iter(streams.values()))


def has_attention(model: Any, value: Value) -> bool:
    calls = {ancestor.call for ancestor in value.ancestors() if ancestor.call and not ancestor.call.function}
    inner = (module for call in calls for module in model.get_submodule(call.path).modules())
    return any(re.search("Attention|Attn", type(module).__name__) for module in inner)


def _as_multiple(value: Value) -> tuple[Value, Tensor | None] | None:
    """The stream and its factor, if `value` is the stream times a constant: one number, or one for each channel."""
    if not value.call:
        return value, None
    (args, kwargs), name = value.call.arguments, getattr(value.call.function, "__name__", "").strip("_")
    if name not in ("mul", "rmul", "multiply") or kwargs or len(inputs := value.inputs()) != 1:
        return None
    factor = args[1] if args[0] is inputs[0] else args[0]
    if not isinstance(factor, Tensor | float | int) or not (inner := _as_multiple(inputs[0])):
        return None
    factor = factor.detach() if isinstance(factor, Tensor) else torch.tensor(factor, dtype=torch.float64)
    if factor.shape[:-1].numel() > 1 or value.traced is None:
        return None
    factor = factor.flatten().cpu().double()
    return inner[0], factor if inner[1] is None else factor * inner[1]


@dataclass
class _OpenModule:
    path: str
    number: int
    arguments: Arguments
    contains_stream_start: bool
    is_flat: bool
    lookup: LayerInput | None = None
    inputs: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = [x for x in leaves(self.arguments) if isinstance(x, Value)]


class _Tracer(TorchFunctionMode):
    def __init__(self, model: Any, tokens: Tensor) -> None:
        self.values = WeakIdKeyDictionary()  # each live tensor's `Value`, if it depends on the stream
        self.embedding: Tensor | None = None
        self.first_block, self.module_calls = "", list[Call]()
        self.made = WeakSet[Value]()
        self._model, self._tokens, self._numbers, self._open = model, tokens, count(), list[_OpenModule]()
        self._passed = WeakIdKeyDictionary()  # each `LayerInput` that a block has been given
        self._left_by: dict[Value, Call] = {}  # the keys and values that attention has left for later layers

    def enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        is_before_stream, x = self.embedding is None, next(iter(tensors_in((args, kwargs))), None)
        is_listed = _is_list_of_blocks(self._model.get_submodule(path.rpartition(".")[0]))
        is_block = is_listed and next(module.parameters(), None) is not None
        if is_before_stream and is_block and x is not None and self._is_by_token(x):
            self.first_block, self.embedding = path, x.clone()
            self._note(x, Value(None, traced=self.embedding))
        for index, given in enumerate(
            tensors_in((args, kwargs)) if is_block and x is not None and x in self.values else ()
        ):
            if given not in self.values and given.is_floating_point() and self._is_by_token(given):
                self._passed[given] = LayerInput(path, index, given.shape[-1], given.detach())
        is_flat = x is not None and x.shape[:-1] == self._tokens.shape[1:]
        arguments = self._as_values(args, kwargs)
        self._open.append(_OpenModule(path, next(self._numbers), arguments, is_before_stream, is_flat))

    def leave(self, module: nn.Module, _: Any, result: Any) -> None:
        called, outputs = self._open.pop(), tensors_in(result)
        values = [self.values.get(x) for x in outputs]
        if not called.inputs and self._open and self._open[-1].inputs and self._is_lookup(called, result):
            self._open[-1].lookup = LayerInput(called.path, None, result.shape[-1], result.clone())
        if called.contains_stream_start or not called.inputs or all(value in called.inputs for value in values):
            return
        if not (streams := [(i, value) for i, value in enumerate(values) if value and not value.call]):
            if _streams_in(values) - _streams_in(called.inputs):  # it has added to the stream, and then scaled it
                return
            call = self._module_call(called, called.arguments, result)
            for index, (x, value) in enumerate(zip(outputs, values, strict=True)):
                if value not in called.inputs and (value or index == 0):
                    self._note(x, Value(call, index, traced=self._kept(x)))
            return
        # BLOOM's attention and MLP take the normed stream and the stream, and add the stream to their output.
        index, stream = streams[0]
        earlier = [value for value in called.inputs if not value.call and value.writes == stream.writes[:-1]]
        is_own_write = bool(stream.writes) and stream.writes[-1] not in called.inputs and stream.carries[-1] is None
        if earlier and is_own_write and any(value.call for value in called.inputs):
            arguments = map_leaves(Value, lambda value: value if value.call else RESIDUAL, called.arguments)
            write = Value(self._module_call(called, arguments, result), index, traced=stream.writes[-1].traced)
            self.made.add(write)
            self._note(outputs[index], replace(stream, writes=(*earlier[0].writes, write)))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = self._as_values(args, kwargs or {})
        inputs = [x for x in leaves(arguments) if isinstance(x, Value)]
        result = function(*args, **(kwargs or {}))
        if not inputs or not (outputs := tensors_in(result)):
            return result
        name = getattr(function, "__name__", "")
        is_in_place, name = bool(re.fullmatch(r"__i\w+|[a-z]+_", name)), name.strip("_")
        name = {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul", "truediv": "div"}.get(name, name)
        is_sum = name == "add" and len(inputs) == 2 and not kwargs
        streams = [value for value in inputs if not value.call] or [x for x in inputs if is_sum and _as_multiple(x)]
        may_be_same = _MAY_CHANGE_NOTHING.fullmatch(name) and not is_in_place and args and arguments[0][0] is inputs[0]
        # A sublayer's output that gets an axis for the stream's lanes no longer broadcasts as it did.
        if may_be_same and _is_same(args[0], result) and not (inputs[0].call and result.ndim > max(args[0].ndim, 3)):
            self.values[result] = inputs[0]
        elif is_sum and len(streams) == 1 and (multiple := _as_multiple(streams[0])):
            (stream, carry), added = multiple, self._split(next(value for value in inputs if value is not streams[0]))
            carries = (*stream.carries, carry, None)[: len(stream.writes) + len(added)]
            self._note(result, Value(None, writes=stream.writes + added, traced=self._kept(result), carries=carries))
        else:
            function = {"add": torch.add, "mul": torch.mul}.get(name, function) if is_in_place else function
            arguments = map_leaves(Tensor, lambda x: self._passed.get(x, x), arguments)
            if is_in_place and name == "mul":  # in place, a wider factor does not widen the product
                arguments = map_leaves(Tensor, lambda x: x.to(result.dtype), arguments)
            call = Call(next(self._numbers), self._open[-1].path, function, arguments, None)
            for index, x in enumerate(outputs):
                self._note(x, Value(call, index, traced=self._kept(x)))
        return result

    def _note(self, x: Tensor, value: Value) -> None:
        self.values[x] = value
        self.made.add(value)

    def _is_by_token(self, x: Tensor) -> bool:
        return x.shape[:-1] == self._tokens.shape

    def _is_lookup(self, called: _OpenModule, result: Any) -> bool:
        """Whether the module has taken the token ids, and has given an embedding of them."""
        ids = [x for x in tensors_in(called.arguments) if x.shape == self._tokens.shape and not x.is_floating_point()]
        is_embedding = isinstance(result, Tensor) and result.is_floating_point() and self._is_by_token(result)
        return is_embedding and any(torch.equal(x.to(self._tokens), self._tokens) for x in ids)

    def _split(self, added: Value) -> tuple[Value, ...]:
        """A parallel block may add attention's output to the MLP's, before it adds both to the stream."""
        assert added.call
        terms = added.inputs()
        is_sum = (
            "add" in getattr(added.call.function, "__name__", "") and len(terms) == 2 and all(x.call for x in terms)
        )
        if is_sum and has_attention(self._model, terms[0]) != has_attention(self._model, terms[1]):
            return tuple(sorted(terms, key=lambda term: not has_attention(self._model, term)))
        return (added,)

    def _module_call(self, called: _OpenModule, arguments: Arguments, result: Any) -> Call:
        tables = [list(table.values()) for table in leaves(arguments) if isinstance(table, UserDict)]
        shared = {self.values[x] for x in tensors_in(tables) if x in self.values}
        output = self.values.get(tensors_in(result)[0]) if shared else None
        earlier = {self._left_by[value] for value in output.ancestors() & self._left_by.keys()} if output else set()
        shape, keys_from = map_leaves(Tensor, _width_only, result), next(iter(earlier), None)
        call = Call(called.number, called.path, None, arguments, shape, called.is_flat, called.lookup, keys_from)
        self._left_by |= dict.fromkeys(shared - self._left_by.keys(), call)
        self.module_calls = [*(earlier for earlier in self.module_calls if earlier.number < call.number), call]
        return call

    def _as_values(self, args: Any, kwargs: Any) -> Arguments:
        return map_leaves(Tensor, lambda x: self.values.get(x, x), (tuple(args), dict(kwargs)))

    def _kept(self, x: Tensor) -> Tensor | None:
        """A copy, since the model may later change the tensor in place."""
        assert self.embedding is not None
        is_like_stream = x.numel() == self.embedding.numel() and x.shape[-1:] == self.embedding.shape[-1:]
        return x.detach().clone().reshape(self.embedding.shape) if is_like_stream else None


def _streams_in(values: Sequence[Value | None]) -> set[Value]:
    return {multiple[0] for value in values if value and (multiple := _as_multiple(value))}


def _is_list_of_blocks(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential):  # it may also be an MLP
        return all(block._modules for block in module)
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def _is_same(before: Any, after: Any) -> bool:
    if not isinstance(after, Tensor) or after.shape[-1:] != before.shape[-1:] or after.numel() != before.numel():
        return False
    return torch.equal(before.to(after).flatten(), after.flatten())


def _width_only(x: Tensor) -> Tensor:
    return torch.empty(0, *x.shape[-1:])
