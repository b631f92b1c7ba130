"""Runs with a few things patched, and the rest of the model kept: single edges, activations, or sets of edges.

When a set of edges is knocked out,

    input(d) = this run's stream + Σ (the ablated output of s − its output in this run),   over the ablated edges s → d

`CircuitRunner` gives the same from the other end, by adding up every edge that is kept. Here only the ablated edges
cost anything, and several sets of them share one pass over the weights.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from edgewise.circuits.graph import Indices
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.layouts import EMBEDDING
from edgewise.models.decoder.packing import PackedBatch
from edgewise.models.decoder.sublayers import Activations, Sublayer
from edgewise.models.decoder.transformer import Recording, Transformer
from edgewise.models.tensors import Embedding, FinalStream, Outputs, Stream, widen

Donations = Int[Tensor, "patch token"]
"""For each token of a run, the donor's token whose activation it is given, or −1 if it keeps its own."""


def patch_edges(run: Recording, delta: Outputs, edges: Indices, variants: int) -> Iterator[tuple[Indices, FinalStream]]:
    """Repeat `run` for each edge, with its source's `delta` added to its destination's input.

    Nothing before a destination changes, so each run starts there. Up to `variants` edges into one sublayer run at
    once. Yields their indices in `edges`, and their final streams.
    """
    model, graph = run.model, run.model.graph
    deltas, unmatched, of_input = model.expand(delta), delta.unmatched, delta.parts["input"]
    del delta
    sources, destinations = graph.ends_of(edges)
    into = np.searchsorted([own.stop for own in model.sources_of], graph.destination_nodes[destinations], side="right")
    for number in np.unique(into).tolist():
        members = np.flatnonzero(into == number)
        for chosen in np.split(members, range(variants, len(members), variants)):
            yield chosen, _patch_sublayer(run, number, deltas[sources[chosen]], edges[chosen], unmatched, of_input)


def _patch_sublayer(
    run: Recording, number: int, deltas: Stream, edges: Indices, unmatched: Mapping[str, Tensor], of_input: Embedding
) -> FinalStream:
    """Each of `deltas` is added to its edge's destination, which is in sublayer `number` or else is the logits."""
    model = run.model
    if number == len(model.sublayers):
        deltas = model.to_depth(deltas, number)
        return run.packed.at_scored((run.last_stream + deltas.to(run.last_stream.device)).to(model.dtype))
    sublayer, clean = model.sublayers[number], run.activations[number]
    sources, destinations = model.graph.ends_of(edges)
    streams = (clean.read + model.to_depth(deltas, sublayer.n_read).to(sublayer.device)).to(model.dtype)
    if not isinstance(sublayer, SplitAttention) or clean.qkv is None:
        beside = clean.beside
        if beside is not None:
            is_from_input = torch.from_numpy(sources == 0).to(beside.device)
            beside = beside + is_from_input[:, None, None] * of_input[:, sublayer.columns].to(beside.device)
        write = sublayer(streams, run.packed, beside).write
    else:
        first = model.graph.first_destinations[model.sources_of[number].start]
        inputs = (destinations[:, None] - first).tolist()
        for variant, (place,) in enumerate(inputs):
            if (depth := sublayer.depth_of(place)) != sublayer.n_read:
                streams[variant] = run.held[depth] + model.to_depth(deltas[variant], depth).to(sublayer.device)
        qkv = clean.qkv.repeat(len(edges), 1, 1, 1)
        sublayer.project_each([streams], inputs, qkv.unbind())
        write = sublayer.from_qkv(clean.read, qkv, run.packed).write
    if sublayer.name in unmatched and (carries := edges[:, None] == model.unmatched_edges(sublayer)).any():
        added = sublayer.share_of(unmatched[sublayer.name], torch.from_numpy(carries))
        write = write + sublayer.in_stream(added).to(write.dtype)
    return run.with_write(sublayer, write)


def patch_stream(
    run: Recording, donor: Recording, layer: int, patches: Donations, variants: int
) -> Iterator[FinalStream]:
    """Repeat `run` for each patch, with the `donor`'s stream at those tokens where `layer` reads it."""
    first = _sublayers_in(run.model, layer)[0].n_read
    original, donated = run.activations[first].read, donor.activations[first].read
    for some in patches.to(original.device).split(variants):
        yield run.model.final_stream(donated[some].where(some[..., None] >= 0, original), run.packed, first, run.held)


def patch_mixers(
    run: Recording, donor: Recording, layer: int, patch: Int[Tensor, " token"], variants: int
) -> Iterator[FinalStream]:
    """Repeat `run` for each head or other mixer of `layer`, with the `donor`'s output of it at `patch`."""
    for sublayer in (each for each in _sublayers_in(run.model, layer) if each.name[0] in "as"):
        original, donated = run.activations[sublayer.number], donor.activations[sublayer.number]
        patch = patch.to(sublayer.device)
        mask = patch >= 0
        if not isinstance(sublayer, SplitAttention) or original.heads is None or donated.heads is None:
            yield run.with_write(sublayer, donated.write[patch].where(mask[:, None], original.write)[None])
            continue
        each_head = torch.eye(sublayer.n_heads, dtype=torch.bool, device=sublayer.device)[:, None, :, None]
        for some in (each_head & mask[:, None, None]).split(variants):
            attn_out = sublayer.sum_heads(donated.heads[patch].where(some, original.heads), run.packed)
            yield run.with_write(sublayer, sublayer.after.by_token(attn_out))


def _sublayers_in(model: Transformer, layer: int) -> list[Sublayer]:
    return [each for each in model.sublayers if model.graph.node_layers[model.sources_of[each.number].start] == layer]


@torch.no_grad()
def knock_out(
    model: Transformer, packed: PackedBatch, embedding: Embedding, ablated: Outputs, sets: Sequence[Indices]
) -> FinalStream:
    """The final stream without each set of edges, as [set, scored, d_model]."""
    losses, held = _Losses(model, sets), {EMBEDDING: embedding}
    losses.record_input(ablated.parts["input"] - widen(embedding))
    stream = model.stream_of(embedding).expand(len(sets), -1, -1)
    for sublayer in model.sublayers:
        if sublayer.n_read == sublayer.number:  # otherwise it reads what the sublayer before it read
            read = stream.to(sublayer.device)
        if sublayer.number in model.held_depths:
            held[sublayer.number] = read
        activations = _run_sublayer(sublayer, read.to(sublayer.device), sublayer.beside(held), packed, losses)
        write, added = activations.write, None
        if sublayer.name in ablated.unmatched:
            carries = np.stack([np.isin(model.unmatched_edges(sublayer), edges) for edges in sets])
            added = sublayer.share_of(ablated.unmatched[sublayer.name], torch.from_numpy(carries))
            write = write + sublayer.in_stream(added).to(write.dtype)
        if losses.are_from(sublayer):
            change = ablated.parts[sublayer.name] - sublayer.output(activations)
            losses.record(sublayer, change if added is None else change - added)
        stream = sublayer.carried(stream) + write
    return packed.at_scored(losses.whole_input(len(model.sublayers), stream))


def _run_sublayer(
    sublayer: Sublayer, read: Stream, beside: Tensor | None, packed: PackedBatch, losses: "_Losses"
) -> Activations:
    if not isinstance(sublayer, SplitAttention):
        return sublayer(losses.whole_input(sublayer.number, read), packed, losses.layer_input(sublayer, beside))
    qkv, changed = sublayer.project(read, beside), list(losses.into[sublayer.number])
    if changed:
        streams = read.new_empty(len(changed), *read.shape[1:])
        for (variant, place), out in zip(changed, streams, strict=True):
            stream = read if beside is None or place < sublayer.n_heads else beside
            losses.write_input(sublayer.number, variant, place, stream[variant], out)
        sublayer.project_each([streams], [[place] for _, place in changed], [qkv[variant] for variant, _ in changed])
    has_own_key_or_value = any(place >= sublayer.n_heads for _, place in changed)
    return sublayer.from_qkv(read, qkv, packed, per_head=has_own_key_or_value)


class _Losses:
    """What each ablated edge takes from its destination's input. A variant is the run without one of the sets."""

    def __init__(self, model: Transformer, sets: Sequence[Indices]) -> None:
        graph, self._model = model.graph, model
        firsts = [*(int(graph.first_destinations[own.start]) for own in model.sources_of), len(graph.reads) - 1]
        owners = [number for number, first in enumerate(firsts[:-1]) for _ in range(first, firsts[number + 1])]
        owners.append(len(model.sublayers))
        self._firsts, self._n_variants = firsts, len(sets)
        self.into = [defaultdict[tuple[int, int], list[int]](list) for _ in firsts]
        """For each sublayer and then the logits: the ablated sources, by the variant and the place of the input."""
        self._variants_of = defaultdict[int, set[int]](set)
        for variant, edges in enumerate(sets):
            for source, destination in np.transpose(graph.ends_of(edges)).tolist():
                owner = owners[destination]
                self.into[owner][variant, destination - firsts[owner]].append(source)
                self._variants_of[source].add(variant)
        self._changes: dict[tuple[int, int], Tensor] = {}

    def record_input(self, change: Embedding) -> None:
        self._of_input, in_stream = change, self._model.from_depth(self._model.stream_of(change), 0)
        self._changes |= {(variant, 0): in_stream for variant in self._variants_of[0]}

    def are_from(self, sublayer: Sublayer) -> bool:
        return any(self._variants_of[source] for source in self._model.sources_of[sublayer.number])

    def record(self, sublayer: Sublayer, changes: Tensor) -> None:
        """`changes` are the sublayer's ablated outputs minus those of each variant."""
        weights = sublayer.output_weights() if isinstance(sublayer, SplitAttention) else None
        for head, source in enumerate(self._model.sources_of[sublayer.number]):
            for variant in self._variants_of[source]:  # one by one, since a list of them would be copied to the device
                own = changes[variant].clone() if weights is None else changes[variant, :, head] @ weights[head]
                self._changes[variant, source] = self._model.from_depth(own, sublayer.number + 1)

    def write_input(self, number: int, variant: int, place: int, stream: Stream, out: Stream) -> None:
        """One variant's input at one destination of sublayer `number`. It is summed widely, and rounded once."""
        depth, sources = self._model.depths[self._firsts[number] + place], self.into[number][variant, place]
        *others, last = (self._model.to_depth(self._changes[variant, each], depth).to(out.device) for each in sources)
        torch.add(sum(others, stream.to(out.device)), last, out=out)

    def layer_input(self, sublayer: Sublayer, own: Tensor | None) -> Tensor | None:
        """Every variant's embedding of the sublayer's `own`, which is ablated with the edge from `input`."""
        if own is None:
            return None
        ablated, into = own + self._of_input[:, sublayer.columns].to(own.device), self.into[sublayer.number]
        return torch.stack([ablated if 0 in into.get((i, 0), ()) else widen(own) for i in range(self._n_variants)])

    def whole_input(self, number: int, streams: Stream) -> Stream:
        """Every variant's input, where a sublayer has only one."""
        inputs = streams.clone(memory_format=torch.contiguous_format) if self.into[number] else streams.contiguous()
        for variant, place in self.into[number]:
            self.write_input(number, variant, place, streams[variant], inputs[variant])
        return inputs
