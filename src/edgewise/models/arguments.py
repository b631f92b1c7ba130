"""What a model computes before its first block: the embedding, and the masks and position tables of a batch.

Both come from the model's own forward pass, on a copy whose sublayers do nothing but note their arguments.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgewise.models.copies import full_precision, with_forwards
from edgewise.models.programs import Arguments, BatchArguments, Call, Value, map_leaves, tensors_in
from edgewise.models.tracing import Trace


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


class Preamble:
    def __init__(self, model: Any, trace: Trace) -> None:
        self._any_token, self._dtype = int(trace.tokens[0, -1]), trace.embedding.dtype
        self._embedder = with_forwards(model, {trace.first_block: finish_with_input})
        self._notes = notes = _ArgumentNotes(model, trace)
        self._skeleton = with_forwards(model, {path: partial(notes.note, path) for path in notes.calls})
        self._skeleton.get_submodule(trace.first_block).register_forward_pre_hook(notes.begin)

    def embed(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        """[batch, position] → [batch, position, d_model]"""
        return self._run(self._embedder, tokens, positions)

    def arguments(self, like: Tensor, positions: Tensor | None) -> BatchArguments:
        """For a batch with the shape [batch, position] of `like`.

        All its tokens are the same, so an argument that depends on them is wrong, and the model fails its checks. Such
        an argument would be a path from the input that no edge describes.
        """
        self._notes.noted, self._notes.has_begun = {}, False
        self._run(self._skeleton, torch.full(like.shape[:2], self._any_token, device=like.device), positions)
        noted, self._notes.noted, self._notes.zeros = self._notes.noted, {}, {}
        return noted

    def _run(self, model: Any, tokens: Tensor, positions: Tensor | None) -> Any:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        with torch.no_grad(), full_precision(self._dtype):
            return until_finished(model, **inputs, **({} if positions is None else {"position_ids": positions}))


class _ArgumentNotes:
    """Stands in for the sublayers. It does not refer to the copy that calls it, so no cycle keeps the weights."""

    def __init__(self, model: Any, trace: Trace) -> None:
        self.calls = defaultdict[str, list[Call]](list)
        for call in trace.module_calls:
            self.calls[call.path].append(call)
        weights = {path: next(model.get_submodule(path).parameters(), None) for path in self.calls}
        self._devices = {path: weight.device for path, weight in weights.items() if weight is not None}
        self._model, self._last = model, trace.module_calls[-1].number
        self.noted, self.has_begun = dict[int, Arguments](), False
        self.zeros: dict[object, Tensor] = {}  # the stand-ins' results. Their values do not matter, so they are shared.

    def begin(self, *_: Any) -> None:
        self.has_begun = True

    def note(self, path: str, *args: Any, **kwargs: Any) -> Any:
        if not self.has_begun:  # a model may norm its embedding with the same module as its final stream
            return self._model.get_submodule(path)(*args, **kwargs)
        call = next(call for call in self.calls[path] if call.number not in self.noted)
        traced_args, traced_kwargs = call.arguments
        # The stream's own tensors are left out, since a program supplies them and they would only take up memory.
        pairs = [*zip(args, traced_args, strict=False), *((x, traced_kwargs.get(name)) for name, x in kwargs.items())]
        from_stream = [x for x, traced in pairs if isinstance(traced, Value)]
        device = self._devices.get(path)
        self.noted[call.number] = map_leaves(
            Tensor, lambda x: None if any(x is y for y in from_stream) else x.to(device), (args, kwargs)
        )
        if call.number == self._last:
            raise Finished(None)
        return map_leaves(Tensor, partial(self._zeros_for, from_stream[0]), call.result)

    def _zeros_for(self, x: Tensor, traced: Tensor) -> Tensor:
        shape = *x.shape[:-1], *traced.shape[1:]
        if (key := (shape, x.dtype, x.device)) not in self.zeros:
            self.zeros[key] = x.new_zeros(shape)
        return self.zeros[key]
