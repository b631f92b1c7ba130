"""A transformer encoder, such as BERT or ViT, as a graph of heads, MLPs and the norms that restart its stream.

Its sublayers are traced from what its linear layers and norms take and give in one pass. A sublayer starts at a module
that is given the residual stream. It ends at the linear layer whose output, added to the stream, is what the next
module is given. A norm whose own output is added to in that way restarts the stream, and so is a node: `n3a` follows
layer 3's attention, and `n3m` its MLP. Whatever reads the stream last is part of `logits`. In a patched run,

    input(d) = the stream + Σ (w(s → d) − 1) · (the output of the source s in this run − its ablated output)

A source's output and a destination's input are [example, node, token, d_model]. What is unmatched of a head's output
goes with the first edge into its v. That is from `input`, or from the norm that last restarted the stream.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from edgewise.circuits.graph import Graph
from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.network import Inputs, Network, Pass, Patch, output_of, weights_of
from edgewise.models.copies import full_precision, with_forwards
from edgewise.models.programs import finish_with_input, map_leaves, tensors_in, until_finished
from edgewise.models.tensors import Outputs

_MOST_CALLS = 16  # in one sublayer
_HEADS = ("num_attention_heads", "num_heads", "n_heads", "n_head")
_WRITE = "write of "  # before a part's name, the tap at what it adds to the stream


@dataclass(frozen=True, eq=False)
class Part:
    """A sublayer, a norm on the stream, or the logits."""

    name: str
    readers: Sequence[nn.Module]
    """The modules that are given the stream."""
    writer: Any = None
    projections: Sequence[Any] = ()
    """The linear layers for q, k and v, if it is attention that is split into heads."""
    n_heads: int = 0

    @property
    def nodes(self) -> list[str]:
        return [f"{self.name}.h{head}" for head in range(self.n_heads)] or [self.name]

    @property
    def destinations(self) -> list[str]:
        return [f"{head}<{kind}>" for kind in "qkv" for head in self.nodes] if self.n_heads else [self.name]


class _Call(NamedTuple):
    path: str
    module: nn.Module
    x: Tensor
    y: Tensor


def trace_encoder(module: Any, sample: Inputs) -> tuple[str, list[Part]] | None:
    """The path of the first block, and the parts in order. None if no attention adds to a residual stream."""
    calls = _calls_of(module, sample)
    starts = ((i, _end(calls, i, call.x)) for i, call in enumerate(calls) if call.x.ndim == 3)
    start = next((i for i, end in starts if end and _attention_of(module, calls[i:end])), None)
    if start is None or not (block := re.match(r".*?(^|\.)\d+(?=\.)", calls[start].path)):
        return None
    if repeated := [path for path, n in Counter(call.path for call in calls[start:]).items() if n > 1]:
        raise EdgewiseError(f"{repeated[0]} is called more than once in a pass, so it is not one node of a graph.")
    parts, layer = list[Part](), -1
    while True:
        stream = calls[start].x
        if end := _end(calls, start, stream):
            own, attention = calls[start:end], _attention_of(module, calls[start:end])
            layer += attention is not None or any(part.name == f"m{layer}" for part in parts)
            readers = [call.module for call in own if _is_same(call.x, stream)]
            heads = _heads(attention, own, module) if attention else ()
            parts.append(Part(f"{'a' if attention else 'm'}{layer}", readers, own[-1].module, *heads))
        elif not isinstance(norm := calls[start].module, nn.Linear) and _end(calls, end := start + 1, calls[start].y):
            parts.append(Part(f"n{layer}{parts[-1].name[0]}", [norm], norm))
        else:
            break
        start = end
    if later := next((call for call in calls[start:] if _attention_of(module, [call])), None):
        raise EdgewiseError(f"{later.path} is attention that does not simply add its output to the residual stream.")
    return block[0], [*parts, Part("logits", [call.module for call in calls[start:] if _is_same(call.x, stream)])]


def _calls_of(module: Any, sample: Inputs) -> list[_Call]:
    calls: list[_Call] = []

    def note(path: str, part: nn.Module, args: Any, result: Any) -> None:
        if args and isinstance(result, Tensor):
            calls.append(_Call(path, part, args[0].clone(), result.clone()))

    with ExitStack() as hooks:
        for path, part in module.named_modules():
            if isinstance(part, nn.Linear) or re.search("(Layer|RMS)Norm$", type(part).__name__):
                hooks.enter_context(part.register_forward_hook(partial(note, path)))
        output_of(module, sample)
    return calls


def _end(calls: Sequence[_Call], start: int, stream: Tensor) -> int:
    """The number of the call after the sublayer that starts here and adds to `stream`, or 0 if none does."""
    for end in range(start + 1, min(start + _MOST_CALLS, len(calls))):
        last = calls[end - 1]
        is_write = isinstance(last.module, nn.Linear) and last.y.shape == stream.shape
        if is_write and _is_same(calls[start].x, stream) and _is_same(calls[end].x, stream + last.y):
            return end
    return 0


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a, b)


def _attention_of(module: Any, calls: Sequence[_Call]) -> nn.Module | None:
    """The innermost attention module around the first linear layer of `calls`."""
    names = next((call.path for call in calls if isinstance(call.module, nn.Linear)), "").split(".")
    around = (module.get_submodule(".".join(names[:depth])) for depth in range(len(names) - 1, 0, -1))
    return next((each for each in around if re.search("Attention|Attn", type(each).__name__)), None)


def _heads(attention: nn.Module, calls: Sequence[_Call], module: Any) -> tuple[Any, ...]:
    """The projections and the number of heads, if q, k and v each have a plain linear layer, after at most a norm."""
    has_norm = not isinstance(calls[0].module, nn.Linear)
    *inner, last = calls[has_norm:]
    by_letter: dict[str, Any] = {call.path.rpartition(".")[2][0]: call for call in inner}
    owners = attention, getattr(module, "config", None)
    n_heads = next((n for owner in owners for name in _HEADS if isinstance(n := getattr(owner, name, None), int)), 0)
    if len(inner) != 3 or set(by_letter) != set("qkv") or not n_heads or last.x.shape[-1] % n_heads:
        return ()
    given = calls[0].y if has_norm else calls[0].x
    is_plain = all(type(call.module) is nn.Linear and not call.module._forward_hooks for call in (*inner, last))
    fits = all(_is_same(call.x, given) and call.y.shape == last.x.shape for call in inner)
    return ([by_letter[letter].module for letter in "qkv"], n_heads) if is_plain and fits else ()


class Encoder(Network):
    def __init__(self, module: Any, sample: Inputs, first_block: str, parts: list[Part]) -> None:
        super().__init__(module, sample)
        self.parts, self.first_block = parts, module.get_submodule(first_block)
        self._sample = sample
        self._embedder = with_forwards(module, {first_block: finish_with_input})
        self.writers: dict[Part, list[str]] = {}
        """For each part, the names of those that it reads."""
        self.edges: dict[Part, slice] = {}
        sources, reads, on_stream, first, first_edge = ["input"], dict[str, range](), ["input"], 0, 0
        for part in parts:
            reads |= dict.fromkeys(part.destinations, range(first, len(sources)))
            n_edges = len(part.destinations) * (len(sources) - first)
            self.writers[part], self.edges[part] = on_stream, slice(first_edge, first_edge := first_edge + n_edges)
            first, on_stream = (len(sources), [part.name]) if part.name[0] == "n" else (first, [*on_stream, part.name])
            sources += part.nodes
        self.graph = Graph(tuple(sources[:-1]), tuple(reads), tuple(reads.values()), self.embed(sample).shape[-1])

    def embed(self, inputs: Inputs) -> Tensor:
        with full_precision(self.dtype):
            return until_finished(self._embedder, inputs.values, **inputs.keywords)

    def record(
        self, embedding: Tensor, inputs: Inputs, patch: Patch | None = None, *, added: Mapping[str, Tensor] = {}
    ) -> Pass:
        watcher = _Watcher(self, embedding, patch, added)
        return Pass(embedding, inputs, watcher.taps, watcher.outputs, self._watched(watcher, inputs))

    def run_lined_up(
        self, embedding: Tensor, own: Inputs, line_up: Callable[[Tensor], Tensor], inputs: Inputs
    ) -> tuple[Outputs, Tensor]:
        outputs, logits = super().run_lined_up(embedding, own, line_up, inputs)
        watcher = _Watcher(self, line_up(embedding), None, {}, outputs)
        self._watched(watcher, inputs)
        return Outputs(outputs.parts, watcher.added), logits

    def unmatched_edges(self, part: Part) -> slice:
        """For each of the part's nodes, the edge that carries what is `unmatched` of its output."""
        edges = self.edges[part]
        n_sources = (edges.stop - edges.start) // len(part.destinations)
        return slice(edges.stop - n_sources * len(part.nodes), edges.stop, n_sources)

    @cached_property
    @torch.inference_mode(False)
    @torch.enable_grad()
    def is_read_at_one_token(self) -> bool:
        """Whether the logits depend on the last stream at only one token, and do not pool over the text."""
        run = self.record(self.embed(self._sample).clone().requires_grad_(), self._sample)
        (gradient,) = torch.autograd.grad(run.logits[:, -1].sum(), run.taps[self.parts[-1].name])
        return bool(gradient.any(-1).sum(-1).max() <= 1)

    def _watched(self, watcher: "_Watcher", inputs: Inputs) -> Tensor:
        with ExitStack() as hooks:
            for hook in watcher.hooks():
                hooks.enter_context(hook)
            return self.own_logits(inputs)

    def edge_products(self, delta: Outputs, gradients: Mapping[str, Tensor]) -> Tensor:
        changes, products = torch.cat(list(delta.parts.values()), 1).flatten(2), []
        reads = dict(zip(self.graph.destinations, self.graph.reads, strict=True))
        for part in self.parts:
            sources = reads[part.destinations[0]]
            products.append((gradients[part.name].flatten(2) @ changes[:, sources.start : sources.stop].mT).flatten(1))
        scores = torch.cat(products, 1)
        for part in (each for each in self.parts if each.name in delta.unmatched):
            at_write = gradients[_WRITE + part.name][:, None]
            scores[:, self.unmatched_edges(part)] += (delta.unmatched[part.name] * at_write).sum((2, 3))
        return scores

    def mean_of(self, output: Tensor) -> Tensor:
        return output.mean(2, keepdim=True)


class _Watcher:
    """The hooks of one pass. A head gets inputs of its own only if they are patched or differentiated."""

    def __init__(
        self,
        encoder: Encoder,
        embedding: Tensor,
        patch: Patch | None,
        added: Mapping[str, Tensor],
        target: Outputs | None = None,
    ) -> None:
        """With a `target`, it finds what has to be `added` to each part for the pass to give those outputs."""
        self.added, self._target = dict(added), target
        self.taps: dict[str, Tensor] = {}
        self._encoder, self._embedding, self._patch = encoder, embedding, patch
        self._parts = {part.name: part for part in encoder.parts}
        self._written, self._changes = {"input": embedding}, dict[str, Tensor]()

    def hooks(self) -> Iterator[RemovableHandle]:
        yield self._encoder.first_block.register_forward_pre_hook(self._start, with_kwargs=True)
        for part in self._encoder.parts:
            if part.writer:
                yield part.writer.register_forward_hook(partial(self._write, part))
            if weights_of(self._patch, self._encoder.edges[part]) is None and not self._embedding.requires_grad:
                continue
            yield from (reader.register_forward_pre_hook(partial(self._read, part)) for reader in part.readers)
            for kind, projection in enumerate(part.projections):
                yield projection.register_forward_pre_hook(lambda _, args: (args[0][:, :0],))  # its output is replaced
                yield projection.register_forward_hook(partial(self._project, part, kind))

    @torch.no_grad()
    def outputs(self) -> Outputs:
        return Outputs({name: self._output(name).detach() for name in self._written})

    def _start(self, _: Any, args: Any, kwargs: Any) -> Any:
        own = tensors_in((args, kwargs))[0]
        return map_leaves(Tensor, lambda x: self._embedding.clone() if x is own else x, (args, kwargs))

    def _read(self, part: Part, _: Any, args: Any) -> Any:
        if part.name not in self.taps:
            inputs = args[0][:, None].expand(-1, len(part.destinations), -1, -1)
            if (weights := weights_of(self._patch, self._encoder.edges[part])) is not None:
                changes = torch.cat([self._change(name) for name in self._encoder.writers[part]], 1)
                lost = weights.view(len(part.destinations), -1) - 1
                inputs = inputs + (lost @ changes.flatten(2)).view(inputs.shape)
            self.taps[part.name] = inputs
        return None if part.n_heads else (self.taps[part.name][:, 0], *args[1:])

    def _project(self, part: Part, kind: int, projection: Any, *_: Any) -> Tensor:
        """Each head's q, k or v, from that head's own input."""
        inputs = self.taps[part.name].chunk(3, 1)[kind]
        if part.readers[0] not in part.projections:
            inputs = part.readers[0].forward(inputs)  # the norm before attention
        output = torch.einsum("bhtd,hkd->bthk", inputs, projection.weight.unflatten(0, (part.n_heads, -1))).flatten(2)
        return output if projection.bias is None else output + projection.bias

    def _write(self, part: Part, _: Any, args: Any, output: Tensor) -> Tensor:
        self._written[part.name] = args[0] if part.n_heads else output.clone()
        if not part.name.startswith("a"):
            return output
        if self._embedding.requires_grad:
            self.taps[_WRITE + part.name] = output
            output = output.clone()  # the model may add to it in place
        if self._target:
            self.added[part.name] = self._target.parts[part.name] - self._output(part.name)
        elif self._patch and part.name in self._patch.ablated.unmatched:
            lost = 1 - self._patch.weights[self._encoder.unmatched_edges(part)]
            self.added[part.name] = lost[:, None, None] * self._patch.ablated.unmatched[part.name]
        return output + self.added[part.name].sum(1) if part.name in self.added else output

    def _output(self, name: str) -> Tensor:
        part, written = self._parts.get(name), self._written[name]
        if part is None or not part.n_heads:
            return written[:, None]
        heads, weights = (x.unflatten(-1, (part.n_heads, -1)) for x in (written, part.writer.weight))
        return torch.einsum("bthk,dhk->bhtd", heads, weights)

    def _change(self, name: str) -> Tensor:
        assert self._patch
        if name not in self._changes:
            self._changes[name] = self._output(name) + self.added.get(name, 0) - self._patch.ablated.parts[name]
        return self._changes[name]
