"""One forward pass, in which a function can read or replace the vector at any place, and edges can carry other things.

    input, m3, a3.h7     a node's output, as a vector in the stream
    a3                   all that a layer's attention writes, with its bias
    resid3, resid3.mid   the stream that layer 3 reads, and that its MLP reads. After the last layer comes one more.

Only the heads that have a hook are taken out of head space, so a run costs one plain pass and little more.

A destination with a changed edge is given the sum of what its edges carry, and of the rest of the stream: the biases,
what hooks have added to the stream itself, and the attention layers that no changed edge leaves. Subtracting edges from
the stream would leave its rounding behind, which a norm magnifies where little else is left.
"""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.layouts import EMBEDDING
from edgewise.models.decoder.packing import PackedBatch
from edgewise.models.decoder.sublayers import Activations, Held, Sublayer
from edgewise.models.decoder.transformer import Recording, Transformer
from edgewise.models.tensors import Embedding, FinalStream, Outputs, Stream, widen
from edgewise.stats.estimates import Floats

Hook = Callable[[Tensor], Tensor]
"""Takes and gives [token, width], in float32 or wider. One that only reads gives back the very same tensor."""


class Rewiring(NamedTuple):
    """At the tokens `at`, each edge carries `own` times its source's output, plus `donated` times the `donor`'s."""

    own: Floats
    donated: Floats
    donor: Outputs | None
    at: Bool[Tensor, "token 1"]


def stream_depths(model: Transformer) -> dict[str, int]:
    """For each named place on the stream, how many sublayers have written to it."""
    depths: dict[str, int] = {}
    for sublayer, sources in zip(model.sublayers, model.sources_of, strict=True):
        name = f"resid{model.graph.node_layers[sources.start]}"
        if depths.setdefault(name, sublayer.n_read) < sublayer.n_read and sublayer.name.startswith("m"):
            depths[f"{name}.mid"] = sublayer.n_read
    return depths | {f"resid{model.graph.n_layers}": len(model.sublayers)}


def place_depths(model: Transformer) -> dict[str, int]:
    """For every place, how many sublayers must run to reach it."""
    of_nodes = {name: each.number + 1 for each in model.sublayers for name in (each.name, *each.nodes)}
    return {"input": 0} | of_nodes | stream_depths(model)


def run_hooked(
    model: Transformer,
    packed: PackedBatch,
    embedding: Embedding,
    hooks: Mapping[str, Hook],
    *,
    rewiring: Rewiring | None = None,
    unmatched: Mapping[str, Tensor] = {},
    stop: int | None = None,
    on_sublayer: Callable[[Sublayer, Activations], object] = lambda *_: None,
) -> FinalStream:
    """The stream at the scored tokens, after the first `stop` sublayers or else as the logits read it.

    What is `unmatched` is added to a sublayer's output before any hook sees that.
    """
    if "input" in hooks:
        embedding = hooks["input"](widen(embedding)).to(embedding.dtype)
    run = _Run(model, packed, hooks, unmatched, rewiring and _Edges(model, rewiring, embedding))
    stream = run.on_stream(model.stream_of(embedding), 0)
    stream = run.through(model.sublayers[:stop], stream, {EMBEDDING: embedding}, on_sublayer)
    if run.edges and stop is None:
        stream = run.edges.whole_input(len(model.graph.destinations) - 1, stream)
    return packed.at_scored(stream)


def rerun_hooked(recorded: Recording, hooks: Mapping[str, Hook]) -> FinalStream:
    """`run_hooked`, without running again what comes before the first hook."""
    model, packed = recorded.model, recorded.packed
    if not (first := min(map(place_depths(model).__getitem__, hooks))):
        return run_hooked(model, packed, recorded.embedding, hooks)
    start = model.sublayers[first - 1].n_read
    run, stream = _Run(model, packed, hooks, {}, None), recorded.activations[start].read
    return packed.at_scored(run.through(model.sublayers[start:], stream, recorded.held))


class _Run:
    def __init__(
        self,
        model: Transformer,
        packed: PackedBatch,
        hooks: Mapping[str, Hook],
        unmatched: Mapping[str, Tensor],
        edges: "_Edges | None",
    ) -> None:
        self._model, self._packed, self._hooks, self._unmatched, self.edges = model, packed, hooks, unmatched, edges
        self._on_stream = {depth: hooks[name] for name, depth in stream_depths(model).items() if name in hooks}

    def through(
        self,
        sublayers: tuple[Sublayer, ...],
        stream: Stream,
        held: Held,
        on_sublayer: Callable[[Sublayer, Activations], object] = lambda *_: None,
    ) -> Stream:
        held = dict(held)
        for sublayer in sublayers:
            if sublayer.n_read == sublayer.number:  # otherwise it reads what the sublayer before it read
                read = stream
            if sublayer.number in self._model.held_depths:
                held[sublayer.number] = read
            activations = self._activations(sublayer, read.to(sublayer.device), sublayer.beside(held))
            on_sublayer(sublayer, activations)
            stream = sublayer.carried(stream) + self._write(sublayer, activations).to(stream.dtype)
            stream = self.on_stream(stream, sublayer.number + 1)
        return stream

    def on_stream(self, stream: Stream, depth: int) -> Stream:
        if depth not in self._on_stream:
            return stream
        changed = self._on_stream[depth](widen(stream))
        if self.edges:
            self.edges.add_to_rest(changed - stream, depth)
        return changed.to(stream.dtype)

    def _activations(self, sublayer: Sublayer, read: Stream, beside: Tensor | None) -> Activations:
        if not isinstance(sublayer, SplitAttention):
            given = self.edges.inputs_of(sublayer, read, beside) if self.edges else (read, beside)
            return sublayer(given[0], self._packed, given[1])
        qkv = sublayer.project(read, beside)
        has_own_key_or_value = bool(self.edges and self.edges.project(sublayer, read, beside, qkv))
        return sublayer.from_qkv(read, qkv, self._packed, per_head=has_own_key_or_value)

    def _write(self, sublayer: Sublayer, activations: Activations) -> Stream:
        write, edges, depth = widen(activations.write), self.edges, sublayer.number + 1
        if (unmatched := self._unmatched.get(sublayer.name)) is not None:
            write = write + sublayer.in_stream(unmatched)
        if not isinstance(sublayer, SplitAttention):
            write = self._hooked(sublayer.name, write)
            if edges:
                edges.record(sublayer, 0, write)
            return write
        if edges and not edges.leave(sublayer) and self._hooks.keys().isdisjoint(sublayer.nodes):
            write = self._hooked(sublayer.name, write)
            edges.add_to_rest(write, depth)
            return write
        if heads := [(head, name) for head, name in enumerate(sublayer.nodes) if edges or name in self._hooks]:
            output, weights = sublayer.output(activations), sublayer.output_weights()
            output = output if unmatched is None else output + unmatched
            for head, name in heads:
                changed = self._hooked(name, own := output[:, head] @ weights[head])
                write = write if changed is own else write + (changed - own)
                if edges:
                    edges.record(sublayer, head, changed)
        changed = self._hooked(sublayer.name, write)
        if edges:
            edges.add_to_rest(sublayer.write_of(torch.zeros_like(output[:1])) + (changed - write), depth)
        return changed

    def _hooked(self, name: str, x: Tensor) -> Tensor:
        return self._hooks[name](x) if name in self._hooks else x


class _Edges:
    """The inputs of the destinations that have a changed edge. Vectors are kept at level 1 (transformer.py)."""

    def __init__(self, model: Transformer, rewiring: Rewiring, embedding: Embedding) -> None:
        graph, stream = model.graph, widen(model.stream_of(embedding))
        self._model, self._rewiring = model, rewiring
        self._is_changed = np.logical_or.reduceat((rewiring.own != 1) | (rewiring.donated != 0), graph.first_edge[:-1])
        self._outputs = stream.new_empty(len(graph.sources), *stream.shape)
        self._outputs[0], self._recorded = model.from_depth(stream, 0), [0]  # the source in each row so far
        self._changed_sources = set(graph.ends_of(np.flatnonzero(rewiring.own != 1))[0].tolist())
        self._donated = model.expand(rewiring.donor) if rewiring.donor else None
        self._rests = {0: torch.zeros_like(stream)}  # by the depth from which each holds

    def leave(self, sublayer: Sublayer) -> bool:
        """Whether any edge out of it carries more or less than its source's own output."""
        return not self._changed_sources.isdisjoint(self._model.sources_of[sublayer.number])

    def record(self, sublayer: Sublayer, node: int, output: Stream) -> None:
        self._outputs[len(self._recorded)] = self._model.from_depth(output, sublayer.number + 1)
        self._recorded.append(self._model.sources_of[sublayer.number][node])

    def add_to_rest(self, change: Stream, depth: int) -> None:
        self._rests[depth] = self._rest(depth) + self._model.from_depth(change, depth).to(self._outputs)

    def whole_input(self, destination: int, read: Stream) -> Stream:
        return self._inputs([destination], read)[0] if self._is_changed[destination] else read

    def inputs_of(self, sublayer: Sublayer, read: Stream, own: Tensor | None) -> tuple[Stream, Tensor | None]:
        """The sublayer's stream, and any embedding of its `own`, which comes by its edge from `input`."""
        destination, (weights, donated, donor, at) = self._first_destination(sublayer), self._rewiring
        if own is not None:
            edge = self._model.graph.first_edge[destination]
            theirs = float(donated[edge]) * donor.parts["input"][:, sublayer.columns].to(own) if donor else 0
            own = (float(weights[edge]) * own + theirs).where(at.to(own.device), own)
        return self.whole_input(destination, read), own

    def project(self, attention: SplitAttention, read: Stream, beside: Tensor | None, qkv: Tensor) -> bool:
        """Put into `qkv` what the changed inputs give, and say whether any is a key or a value."""
        first = self._first_destination(attention)
        places = np.flatnonzero(self._is_changed[first : first + 3 * attention.n_heads]).tolist()
        for depth, group in groupby(places, attention.depth_of):
            some, stream = list(group), read if beside is None or depth == attention.n_read else beside.to(read)
            streams = self._inputs([first + place for place in some], stream)
            attention.project_each([streams], [[place] for place in some], [qkv] * len(some))
        return any(place >= attention.n_heads for place in places)

    def _inputs(self, destinations: list[int], read: Stream) -> Tensor:
        """As [destination, token, d_model]. They all read the same stream."""
        graph, depth = self._model.graph, self._model.depths[destinations[0]]
        edges = graph.first_edge[destinations, None] + np.arange(n_sources := len(graph.reads[destinations[0]]))
        total, recorded = self._rest(depth), [source for source in self._recorded if source < n_sources]
        own, donated = self._rewiring.own[edges[:, recorded]], self._rewiring.donated[edges]
        for weights, outputs in (own, self._outputs), (donated, self._donated):
            if outputs is not None and weights.any():
                total = total + torch.tensordot(torch.from_numpy(weights).to(total), outputs[: weights.shape[1]], 1)
        inputs = self._model.to_depth(total, depth).to(read).expand(len(destinations), -1, -1)
        return inputs.where(self._rewiring.at.to(read.device), read)

    def _rest(self, depth: int) -> Stream:
        return self._rests[max(known for known in self._rests if known <= depth)]

    def _first_destination(self, sublayer: Sublayer) -> int:
        return int(self._model.graph.first_destinations[self._model.sources_of[sublayer.number].start])
