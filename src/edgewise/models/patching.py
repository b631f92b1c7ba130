"""Patched runs: with single edges changed, with a weight on every edge, or with another run's activations."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import NDArray
from torch import Tensor

from edgewise.circuits.graph import Indices
from edgewise.models.heads import SplitAttention
from edgewise.models.mixing import Changes, Donor, EdgeWeights
from edgewise.models.packing import PackedBatch
from edgewise.models.sublayers import Sublayer
from edgewise.models.tensors import QKV, FinalStream, Heads, Stream, widen
from edgewise.models.transformer import Outputs, Recording, Transformer

Donations = Int[Tensor, "patch token"]
"""For each token of a run, the donor's token whose activation it is given, or −1 if it keeps its own."""

_TOKENS_AT_ONCE = 512  # with fewer in a batch, more of a layer's heads are given their own stream at once


def patch_edges(run: Recording, delta: Outputs, edges: Indices, variants: int) -> Iterator[tuple[Indices, FinalStream]]:
    """Repeat `run` for each edge, with its source's `delta` added to its destination's input.

    Nothing before a destination changes, so each run starts there. Up to `variants` edges into one sublayer run at
    once. Yields their indices in `edges`, and their final streams.
    """
    model, graph = run.model, run.model.graph
    deltas, unmatched = model.expand(delta), delta.unmatched
    del delta
    into = np.searchsorted([sources.stop for sources in model.sources_of], graph.edge_targets[edges], side="right")
    for number in np.unique(into).tolist():
        members = np.flatnonzero(into == number)
        for chosen in np.split(members, range(variants, len(members), variants)):
            some = edges[chosen]
            yield chosen, _patch_sublayer(run, number, deltas[graph.edge_sources[some]], some, unmatched)


def _patch_sublayer(
    run: Recording, number: int, deltas: Stream, edges: Indices, unmatched: Mapping[str, Tensor]
) -> FinalStream:
    """Each of `deltas` is added to its edge's destination, which is in sublayer `number` or else is the logits."""
    model = run.model
    if number == len(model.sublayers):
        return run.packed.at_scored((run.last_stream + deltas.to(run.last_stream.device)).to(model.dtype))
    sublayer, clean = model.sublayers[number], run.activations[number]
    streams = (clean.read + deltas.to(sublayer.device)).to(model.dtype)
    if not isinstance(sublayer, SplitAttention) or clean.qkv is None:
        write = sublayer(streams, run.packed).write
    else:
        first = model.graph.first_destinations[model.sources_of[number].start]
        inputs = (model.graph.edge_destinations[edges, None] - first).tolist()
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
        yield run.model.final_stream(donated[some].where(some[..., None] >= 0, original), run.packed, first)


def patch_mixers(
    run: Recording, donor: Recording, layer: int, patch: Int[Tensor, " token"], variants: int
) -> Iterator[FinalStream]:
    """Repeat `run` for each head or other node of `layer` but its MLP, with the `donor`'s output of it at `patch`."""
    for sublayer in (each for each in _sublayers_in(run.model, layer) if each.layout):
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


_Carried = list[tuple[Mapping[str, Tensor], NDArray[np.floating]]]
"""The unmatched parts of some runs' outputs, each with how much of that run every edge carries."""


class _Step(NamedTuple):
    """What the backward pass needs of a sublayer. For split attention, these are its q, k and v, and its heads."""

    sublayer: Sublayer
    ablated_stream: Stream
    input: Tensor
    output: Tensor


class _Ablated(NamedTuple):
    """A sublayer in the run that has every edge ablated."""

    read: Stream
    qkv: Tensor | None
    output: Tensor
    stream_after: Stream


def _run_ablated(model: Transformer, embedding: Stream, packed: PackedBatch) -> Iterator[_Ablated]:
    for sublayer, own, stream in model._steps(embedding, packed):
        yield _Ablated(own.read, own.qkv, sublayer.output(own), stream)


def _added_up(model: Transformer, outputs: Outputs) -> Iterator[_Ablated]:
    """From outputs that no run of the model gave."""
    streams = [outputs.parts["input"]]
    for sublayer in model.sublayers:
        read, output = streams[sublayer.n_read].to(sublayer.device), outputs.parts[sublayer.name]
        qkv = sublayer.project(read.to(model.dtype)) if isinstance(sublayer, SplitAttention) else None
        streams.append(streams[-1].to(sublayer.device) + sublayer.write_of(output))
        yield _Ablated(read, qkv, output, streams[-1])


class CircuitRunner:
    """Runs one batch with a weight on every edge: 1 keeps it, and 0 ablates it. mixing.py has the equations.

    The ablated run is made once, and only nodes with a weighted path to the logits are computed again.
    """

    @torch.no_grad()
    def __init__(self, model: Transformer, packed: PackedBatch, ablated: Stream | Outputs, once: bool = False) -> None:
        """`ablated` is the corrupted input's embedding, or else each source's ablated output.

        A runner that will `run` only `once` makes the ablated run in step with that, and so need not hold it.
        """
        self._model, self._packed = model, packed
        self._unmatched = ablated.unmatched if isinstance(ablated, Outputs) else {}
        self._ablated_input = ablated.parts["input"] if isinstance(ablated, Outputs) else widen(ablated)
        steps = _added_up(model, ablated) if isinstance(ablated, Outputs) else _run_ablated(model, ablated, packed)
        self._ablated: Iterable[_Ablated] = steps if once else list(steps)

    @torch.no_grad()
    def run(self, weights: EdgeWeights, embedding: Stream, donor: Donor | None = None) -> FinalStream:
        changes = Changes(self._model, weights, embedding, donor)
        return self._packed.at_scored(self._forward(changes, embedding, None))

    @torch.enable_grad()
    def gradient(
        self, weights: EdgeWeights, embedding: Stream, objective: Callable[[FinalStream], Tensor]
    ) -> NDArray[np.float64]:
        """The objective's gradient in each weight that is not 0.

        Autograd goes through one sublayer at a time. Each head's own stream is made again rather than kept.
        """
        model, changes, steps = self._model, Changes(self._model, weights, embedding), list[_Step]()
        last, first_destinations = self._forward(changes, embedding, steps), model.graph.first_destinations
        (at_last,) = torch.autograd.grad(objective(self._packed.at_scored(last.requires_grad_())), last)
        changes.backward(first_destinations[-1:], at_last[None])
        through_unmatched = np.zeros(len(weights))
        while steps:
            sublayer, stream, given, output = steps.pop()
            sources = model.sources_of[sublayer.number]
            if sublayer.name in self._unmatched:
                through_unmatched[model.unmatched_edges(sublayer)] = self._unmatched_gradient(sublayer, changes)
            if isinstance(sublayer, SplitAttention):
                self._backward_heads(sublayer, stream, given, output, changes)
            else:
                (at_input,) = torch.autograd.grad(output, given, changes.gradient_at(sources)[0].to(output))
                changes.backward(first_destinations[sources], at_input[None])
        return changes.weight_gradient() + through_unmatched * (weights != 0)

    @torch.no_grad()
    def _unmatched_gradient(self, sublayer: Sublayer, changes: Changes) -> NDArray[np.float64]:
        """In the weight of each node's edge that carries what is unmatched. A weight w adds 1 − w times that."""
        sources, gradient = self._model.sources_of[sublayer.number], np.zeros(len(sublayer.nodes))
        at_outputs, is_live = changes.gradient_at(sources), changes.is_live[sources]
        each_node = at_outputs.new_empty(len(sources), *at_outputs.shape[1:])
        sublayer.expand(self._unmatched[sublayer.name], each_node)
        gradient[is_live] = -(each_node[torch.from_numpy(is_live)] * at_outputs).sum((1, 2)).cpu().numpy()
        return gradient

    def _less_unmatched(self, sublayer: Sublayer, output: Tensor, carried: _Carried) -> Tensor:
        """The ablated `output`, less the unmatched part that this run's weights add to what the sublayer computes."""
        for unmatched, amounts in carried:
            if sublayer.name in unmatched:
                own = torch.from_numpy(amounts[self._model.unmatched_edges(sublayer)])
                output = output - sublayer.share_of(unmatched[sublayer.name], own)
        return output

    def _forward(self, changes: Changes, embedding: Stream, steps: list[_Step] | None) -> Stream:
        """The input of the logits. For a backward pass, each sublayer that runs is added to `steps`."""
        model, first_destinations = self._model, self._model.graph.first_destinations
        carried: _Carried = [(self._unmatched, 1.0 - changes.weights)] if self._unmatched else []
        if changes.donor:
            carried.append((changes.donor.unmatched, 1.0 * changes.donor.weights))
        if changes.is_live[0]:
            changes.of(range(1))[0] = embedding - self._ablated_input
        for sublayer, sources, ablated in zip(model.sublayers, model.sources_of, self._ablated, strict=True):
            if not changes.is_live[sources].any():
                continue
            baseline = self._less_unmatched(sublayer, ablated.output, carried)
            if isinstance(sublayer, SplitAttention):
                given = self._qkv(sublayer, ablated, changes).requires_grad_(steps is not None)
                output = self._heads(sublayer, given)
                change = (output.detach() - baseline).to(model.device)
                weights = sublayer.output_weights().to(model.device)
                for head, into in zip(np.flatnonzero(changes.is_live[sources]), changes.of(sources), strict=True):
                    torch.mm(change[:, head], weights[head], out=into)
            else:
                given = changes.inputs(first_destinations[sources], ablated.read)[0]
                output = sublayer(given.requires_grad_(steps is not None), self._packed).write
                changes.of(sources)[0].copy_(output.detach() - baseline)
            if steps is not None:
                steps.append(_Step(sublayer, ablated.read, given, output))
        return changes.inputs(first_destinations[-1:], ablated.stream_after)[0]

    def _qkv(self, attention: SplitAttention, ablated: _Ablated, changes: Changes) -> QKV:
        assert ablated.qkv is not None
        first, changed = self._changed_inputs(attention, changes)
        qkv, groups = ablated.qkv.clone(), changes.with_equal_inputs(changed)
        stacks = self._in_stacks(np.array([group[0] for group in groups], np.int64), attention, changes)
        streams = (changes.inputs(destinations, ablated.read) for destinations in stacks)
        attention.project_each(streams, [[each - first for each in group] for group in groups], [qkv] * len(groups))
        return qkv

    def _heads(self, attention: SplitAttention, qkv: QKV) -> Heads:
        """What `attention.output` gives, but with a gradient."""
        heads, norm = attention.attend(qkv, self._packed)[0], attention.post_norm
        if not norm.scaled:
            return widen(heads)
        return widen(heads) * norm.scale(attention.sum_heads(heads, self._packed))[..., None]

    def _backward_heads(
        self, attention: SplitAttention, stream: Stream, qkv: QKV, heads: Heads, changes: Changes
    ) -> None:
        sources = self._model.sources_of[attention.number]
        at_heads, output_weights = torch.zeros_like(heads), attention.output_weights()
        for head, at_output in zip(np.flatnonzero(changes.is_live[sources]), changes.gradient_at(sources), strict=True):
            at_heads[:, head] = at_output.to(heads) @ output_weights[head].T
        (at_qkv,), weights = torch.autograd.grad(heads, qkv, at_heads), attention._block_weights()
        first, changed = self._changed_inputs(attention, changes)
        for destinations in self._in_stacks(changed, attention, changes):
            streams = changes.inputs(destinations, stream).requires_grad_()
            normed = attention.before.by_token(streams)
            at_normed = torch.zeros_like(normed)
            for index, into in zip((destinations - first).tolist(), at_normed, strict=True):
                for place in attention.places_of(index):
                    into.addmm_(at_qkv[:, place].to(into), weights[attention.blocks[place]].to(into))
            changes.backward(destinations, torch.autograd.grad(normed, streams, at_normed)[0])

    def _changed_inputs(self, attention: SplitAttention, changes: Changes) -> tuple[int, Indices]:
        """The layer's first destination, and those of its live heads whose input differs from the ablated run's."""
        sources = self._model.sources_of[attention.number]
        is_live, first = changes.is_live[sources], int(self._model.graph.first_destinations[sources.start])
        return first, first + np.flatnonzero(np.tile(is_live, 3) & changes.has_edge[first : first + 3 * len(sources)])

    def _in_stacks(self, destinations: Indices, attention: SplitAttention, changes: Changes) -> list[Indices]:
        """Some at a time, since each has a whole stream. A sparse circuit's are few enough to stay in the cache."""
        at_once = (1 if changes.is_sparse else attention.n_heads) * max(_TOKENS_AT_ONCE // len(self._ablated_input), 1)
        return [destinations[start : start + at_once] for start in range(0, len(destinations), at_once)]
