"""A transformer encoder, such as BERT or ViT, as a graph of heads, MLPs and the norms that restart its stream.

    input(d) = the stream + Σ (w(s → d) − 1) · (the output of the source s in this run − its ablated output)

A source's output and a destination's input are [example, node, token, d_model]. What is unmatched of a head's output
goes with the first edge into its v. That is from `input`, or from the norm that last restarted the stream.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from edgewise.circuits.graph import Graph
from edgewise.models.arguments import finish_with_input, until_finished
from edgewise.models.copies import full_precision, with_forwards
from edgewise.models.networks.encoder_tracing import Part
from edgewise.models.networks.network import Inputs, Network, Pass, Patch, weights_of
from edgewise.models.programs import map_leaves, tensors_in
from edgewise.models.transformer import Outputs

_WRITE = "write of "  # before a part's name, the tap at what it adds to the stream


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
