"""Finding a model's residual stream, by watching one forward pass.

1. The stream starts as the input of the first block, the first listed module with weights to get [1, position, width].
2. A view, a cast or a copy of a tensor stands for that tensor.
3. Adding another tensor to the stream is a write, and the sum is the stream again.
4. A module that gives back the stream is looked into. Any other is recorded as one call, whatever it does inside.

So each write is known as a short program of the model's own modules, such as a norm and then an MLP.
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from edgewise.errors import EdgewiseError
from edgewise.models.copies import full_precision
from edgewise.models.programs import RESIDUAL, Arguments, Call, Program, Value, leaves, map_leaves, tensors_in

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


@torch.no_grad()
def trace(model: Any, tokens: Tensor, dtype: torch.dtype) -> Trace:
    """`model` is a working copy, and `tokens` is [1, position]."""
    tracer = _Tracer(model, tokens.shape[1])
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
    if inside := [call for call in unembedding.calls if call.path.startswith(f"{blocks}.")]:
        what = f"`{inside[0].function.__name__}` in {inside[0].path}" if inside[0].function else inside[0].path
        raise EdgewiseError(
            f"The residual stream passes through {what}, and so is not a sum of the outputs of attention and MLPs. "
            "That is so of any model with a norm on the stream itself (post-norm), or a hook that changes the stream."
        )
    final_stream = stream_read_by(result, "the logits")
    return Trace(tokens, logits, tracer.first_block, tracer.embedding, final_stream, unembedding, tracer.module_calls)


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


@dataclass
class _OpenModule:
    path: str
    number: int
    arguments: Arguments
    contains_stream_start: bool
    inputs: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = [x for x in leaves(self.arguments) if isinstance(x, Value)]


class _Tracer(TorchFunctionMode):
    def __init__(self, model: Any, length: int) -> None:
        self.values = WeakIdKeyDictionary()  # each live tensor's `Value`, if it depends on the stream
        self.embedding: Tensor | None = None
        self.first_block, self.module_calls = "", list[Call]()
        self._model, self._length, self._numbers, self._open = model, length, count(), list[_OpenModule]()

    def enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        is_before_stream, x = self.embedding is None, next(iter(tensors_in((args, kwargs))), None)
        is_listed = _is_list_of_blocks(self._model.get_submodule(path.rpartition(".")[0]))
        is_block = is_listed and next(module.parameters(), None) is not None
        if is_before_stream and is_block and x is not None and x.ndim == 3 and x.shape[:2] == (1, self._length):
            self.first_block, self.embedding = path, x.clone()
            self.values[x] = Value(None, traced=self.embedding)
        self._open.append(_OpenModule(path, next(self._numbers), self._as_values(args, kwargs), is_before_stream))

    def leave(self, module: nn.Module, _: Any, result: Any) -> None:
        called, outputs = self._open.pop(), tensors_in(result)
        values = [self.values.get(x) for x in outputs]
        if called.contains_stream_start or not called.inputs or all(value in called.inputs for value in values):
            return
        if not (streams := [(i, value) for i, value in enumerate(values) if value and not value.call]):
            call = self._module_call(called, called.arguments, result)
            for index, (x, value) in enumerate(zip(outputs, values, strict=True)):
                if value not in called.inputs and (value or index == 0):
                    self.values[x] = Value(call, index, traced=self._kept(x))
            return
        # BLOOM's attention and MLP take the normed stream and the stream, and add the stream to their output.
        index, stream = streams[0]
        earlier = [value for value in called.inputs if not value.call and value.writes == stream.writes[:-1]]
        is_own_write = bool(stream.writes) and stream.writes[-1] not in called.inputs
        if earlier and is_own_write and any(value.call for value in called.inputs):
            arguments = map_leaves(Value, lambda value: value if value.call else RESIDUAL, called.arguments)
            write = Value(self._module_call(called, arguments, result), index, traced=stream.writes[-1].traced)
            self.values[outputs[index]] = Value(None, writes=(*earlier[0].writes, write), traced=stream.traced)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = self._as_values(args, kwargs or {})
        inputs = [x for x in leaves(arguments) if isinstance(x, Value)]
        result = function(*args, **(kwargs or {}))
        if not inputs or not (outputs := tensors_in(result)):
            return result
        name = getattr(function, "__name__", "")
        is_in_place, name = bool(re.fullmatch(r"__i\w+|[a-z]+_", name)), name.strip("_")
        name = {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul", "truediv": "div"}.get(name, name)
        streams = [value for value in inputs if not value.call]
        may_be_same = _MAY_CHANGE_NOTHING.fullmatch(name) and not is_in_place and args and arguments[0][0] is inputs[0]
        if may_be_same and _is_same(args[0], result):
            self.values[result] = inputs[0]
        elif name == "add" and len(streams) == 1 and len(inputs) == 2 and not kwargs:
            (added,) = (value for value in inputs if value.call)
            self.values[result] = Value(None, writes=streams[0].writes + self._split(added), traced=self._kept(result))
        else:
            function = {"add": torch.add, "mul": torch.mul}.get(name, function) if is_in_place else function
            call = Call(next(self._numbers), self._open[-1].path, function, arguments, None)
            for index, x in enumerate(outputs):
                self.values[x] = Value(call, index, traced=self._kept(x))
        return result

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
        call = Call(called.number, called.path, None, arguments, map_leaves(Tensor, _width_only, result))
        self.module_calls = [*(earlier for earlier in self.module_calls if earlier.number < call.number), call]
        return call

    def _as_values(self, args: Any, kwargs: Any) -> Arguments:
        return map_leaves(Tensor, lambda x: self.values.get(x, x), (tuple(args), dict(kwargs)))

    def _kept(self, x: Tensor) -> Tensor | None:
        """A copy, since the model may later change the tensor in place."""
        assert self.embedding is not None
        is_like_stream = x.numel() == self.embedding.numel() and x.shape[-1:] == self.embedding.shape[-1:]
        return x.detach().clone().reshape(self.embedding.shape) if is_like_stream else None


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
