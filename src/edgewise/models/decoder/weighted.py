"""A run with a weight on every edge, such as a hard circuit or a mask, and the gradient in those weights.

    change(s) = the output of the source s in this run − its ablated output
    input(d)  = the ablated stream + Σ weight(s → d) · change(s)

So an edge of weight 1 is kept, and one of weight 0 is ablated. With g(d) the gradient at d's input,

    ∂L/∂weight(s → d) = g(d) · change(s),      ∂L/∂change(s) = Σ weight(s → d) · g(d).

Where a model scales its stream, the changes are kept at level 1 (transformer.py).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import reaching_logits
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.layouts import EMBEDDING
from edgewise.models.decoder.packing import PackedBatch
from edgewise.models.decoder.sublayers import Sublayer
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.tensors import QKV, Buffers, Embedding, FinalStream, Heads, Outputs, Stream, widen

EdgeWeights = NDArray[np.bool_] | NDArray[np.floating]
"""A number for each edge. A hard circuit's mask is one."""
Inputs = Float[Tensor, "destination token d_model"]

_SPARSE = 0.2  # below this share of edges with a weight, taking only those beats a matrix product
_TOKENS_AT_ONCE = 512  # with fewer in a batch, more of a layer's heads are given their own stream at once


class Changes:
    """How far each live source's output is from its ablated one. A live source has a weighted path to the logits."""

    def __init__(self, model: Transformer, weights: EdgeWeights, like: Stream, buffers: Buffers) -> None:
        self._graph, self.weights, self._model, self._buffers = model.graph, weights, model, buffers
        # Under a norm over all of a layer's heads, a head acts on the others even if it has no edge out.
        coupled = [model.sources_of[each.number] for each in model.sublayers if each.is_coupled]
        self.is_live = reaching_logits(model.graph, weights != 0, coupled)[:-1]
        self.has_edge = np.logical_or.reduceat(weights != 0, model.graph.first_edge[:-1])
        self._live_before = np.append(0, np.cumsum(self.is_live))
        shape = int(self._live_before[-1]), *like.shape
        self._values = buffers.empty("changes", shape, model.zeros().dtype, model.device)
        self.is_sparse = _is_sparse(weights, self._values)

    def of(self, sources: range) -> Float[Tensor, "source token d_model"]:
        """A view of the changes of the live ones among `sources`."""
        return self._values[self._rows(sources)]

    def inputs(self, destinations: Indices, ablated: Stream) -> Inputs:
        """The inputs of `destinations`, which all read the same `ablated` stream."""
        sources = self._graph.reads[destinations[0]]
        changes = self.of(sources)
        weights = self.weights[self._edges_into(destinations)]
        depth = self._model.depths[destinations[0]]
        inputs = _weighted_sums(weights, changes).add_(self._model.from_depth(ablated.to(changes), depth))
        return self._model.to_depth(inputs, depth).to(ablated.device, self._model.dtype)

    def with_equal_inputs(self, destinations: Indices) -> list[list[int]]:
        """`destinations`, which read the same stream, in groups whose edges have the same weights."""
        groups = defaultdict[bytes, list[int]](list)
        for destination in destinations.tolist():
            edges = slice(*self._graph.first_edge[destination : destination + 2])
            groups[self.weights[edges].tobytes()].append(destination)
        return list(groups.values())

    def backward(self, destinations: Indices, at_inputs: Inputs) -> None:
        """Pass the gradient at the inputs of `destinations` on to their edges' weights, and to their sources."""
        sources, edges = self._graph.reads[destinations[0]], self._edges_into(destinations)
        at_inputs = self._model.to_depth(at_inputs, self._model.depths[destinations[0]])
        weights, at_inputs, changes = self.weights[edges], at_inputs.to(self._values).flatten(1), self.of(sources)
        changes, at_changes = changes.flatten(1), self.gradient_at(sources).flatten(1)
        if not _is_sparse(weights, changes):
            at_changes.addmm_(torch.as_tensor(weights).to(changes).T, at_inputs)
            self._at_weights[torch.as_tensor(edges, device=changes.device)] = at_inputs @ changes.T
            return
        at_each, products = at_inputs.unbind(), []
        for source in np.flatnonzero(weights.any(0)).tolist():  # a source's two vectors stay in the cache
            change, at_change = changes[source], at_changes[source]
            for destination in np.flatnonzero(weights[:, source]).tolist():
                at_change.add_(at_each[destination], alpha=float(weights[destination, source]))
                products.append(change.dot(at_each[destination]))
        if products:
            self._at_weights[torch.from_numpy(edges.T[weights.T != 0])] = torch.stack(products)

    def gradient_at(self, sources: range) -> Float[Tensor, "source token d_model"]:
        """For the live ones among `sources`. It is complete once every later destination has been passed `backward`."""
        return self._at_values[self._rows(sources)]

    def weight_gradient(self) -> NDArray[np.float64]:
        """An edge of weight 0 is left out of the run, and so gets no gradient."""
        return np.where(self.weights != 0, self._at_weights.cpu().double().numpy(), 0.0)

    @cached_property
    def _at_values(self) -> Tensor:
        return self._buffers.empty("gradients", self._values.shape, self._values.dtype, self._values.device).zero_()

    @cached_property
    def _at_weights(self) -> Tensor:
        return self._values.new_zeros(self._graph.n_edges)

    def _rows(self, sources: range) -> slice:
        return slice(self._live_before[sources.start], self._live_before[sources.stop])

    def _edges_into(self, destinations: Indices) -> Indices:
        """As [destination, live source]."""
        is_live = self.is_live[: self._graph.reads[destinations[0]].stop]
        return self._graph.first_edge[destinations, None] + np.flatnonzero(is_live)


def _weighted_sums(weights: EdgeWeights, terms: Tensor) -> Tensor:
    """For each i, Σ weights[i, j] · terms[j]."""
    if _is_sparse(weights, terms):  # the sum of a bag of embeddings is PyTorch's fastest sparse product
        rows, columns = weights.nonzero()
        bags = torch.tensor(columns), terms.flatten(1), torch.from_numpy(rows.searchsorted(np.arange(len(weights))))
        factors = torch.from_numpy(weights[rows, columns]).to(terms)
        sums = functional.embedding_bag(*bags, mode="sum", per_sample_weights=factors)
    else:
        sums = torch.as_tensor(weights).to(terms) @ terms.flatten(1)
    return sums.view(len(weights), *terms.shape[1:])


def _is_sparse(weights: EdgeWeights, terms: Tensor) -> bool:
    """For few destinations a matrix product is no faster than reading its terms, which counts as four more rows."""
    size = weights.size + 4 * weights.shape[1] if weights.ndim == 2 else weights.size
    return terms.is_cpu and bool(np.count_nonzero(weights) < _SPARSE * size)


class _Step(NamedTuple):
    """What the backward pass needs of a sublayer. For split attention, these are its q, k and v, and its heads."""

    sublayer: Sublayer
    ablated: "_Ablated"
    input: Tensor
    output: Tensor
    layer_input: Tensor | None


class _Ablated(NamedTuple):
    """A sublayer in the run that has every edge ablated."""

    read: Stream
    qkv: Tensor | None
    output: Tensor
    stream_after: Stream
    beside: Tensor | None

    def stream_at(self, attention: SplitAttention, place: int) -> Stream:
        return self.read if self.beside is None or place < attention.n_heads else self.beside


def _run_ablated(model: Transformer, embedding: Embedding, packed: PackedBatch) -> Iterator[_Ablated]:
    for sublayer, own, stream in model._steps(embedding, packed):
        yield _Ablated(own.read, own.qkv, sublayer.output(own), stream, own.beside)


def _added_up(model: Transformer, outputs: Outputs) -> Iterator[_Ablated]:
    """From outputs that no run of the model gave."""
    streams = {EMBEDDING: outputs.parts["input"], 0: model.stream_of(outputs.parts["input"])}
    for sublayer in model.sublayers:
        read, output = streams[sublayer.n_read].to(sublayer.device), outputs.parts[sublayer.name]
        beside, depth = sublayer.beside(streams), sublayer.number
        qkv = sublayer.project(read.to(model.dtype), beside) if isinstance(sublayer, SplitAttention) else None
        streams[depth + 1] = sublayer.carried(streams[depth]) + sublayer.write_of(output)
        yield _Ablated(read, qkv, output, streams[depth + 1], beside)


class CircuitRunner:
    """Runs one batch with a weight on every edge: 1 keeps it, and 0 ablates it.

    The ablated run is made once, and only nodes with a weighted path to the logits are computed again.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Transformer,
        packed: PackedBatch,
        ablated: Embedding | Outputs,
        once: bool = False,
        buffers: Buffers | None = None,
    ) -> None:
        """`ablated` is the corrupted input's embedding, or else each source's ablated output.

        A runner that will `run` only `once` makes the ablated run in step with that, and so need not hold it.
        Runners may share their `buffers`, since nothing in them outlasts a run.
        """
        self._model, self._packed, self._buffers = model, packed, buffers or Buffers()
        self._unmatched = ablated.unmatched if isinstance(ablated, Outputs) else {}
        self._ablated_input = ablated.parts["input"] if isinstance(ablated, Outputs) else widen(ablated)
        steps = _added_up(model, ablated) if isinstance(ablated, Outputs) else _run_ablated(model, ablated, packed)
        self._ablated: Iterable[_Ablated] = steps if once else list(steps)

    @torch.no_grad()
    def run(self, weights: EdgeWeights, embedding: Embedding) -> FinalStream:
        changes = Changes(self._model, weights, self._model.stream_of(embedding), self._buffers)
        return self._packed.at_scored(self._forward(changes, embedding, None))

    @torch.enable_grad()
    def gradient(
        self, weights: EdgeWeights, embedding: Embedding, objective: Callable[[FinalStream], Tensor]
    ) -> NDArray[np.float64]:
        """The objective's gradient in each weight that is not 0.

        Autograd goes through one sublayer at a time. Each head's own stream is made again rather than kept.
        """
        model, steps = self._model, list[_Step]()
        changes = Changes(model, weights, model.stream_of(embedding), self._buffers)
        last, first_destinations = self._forward(changes, embedding, steps), model.graph.first_destinations
        (at_last,) = torch.autograd.grad(objective(self._packed.at_scored(last.requires_grad_())), last)
        changes.backward(first_destinations[-1:], at_last[None])
        outside_stream = np.zeros(len(weights))
        while steps:
            sublayer, ablated, given, output, own = steps.pop()
            sources = model.sources_of[sublayer.number]
            if sublayer.name in self._unmatched:
                outside_stream[model.unmatched_edges(sublayer)] = self._unmatched_gradient(sublayer, changes)
            if isinstance(sublayer, SplitAttention):
                self._backward_heads(sublayer, ablated, given, output, changes)
                continue
            at_output = model.from_depth(changes.gradient_at(sources)[0], sublayer.number + 1).to(output)
            at_input, *at_own = torch.autograd.grad(output, [given] if own is None else [given, own], at_output)
            changes.backward(first_destinations[sources], at_input[None])
            if at_own:
                change = (embedding - self._ablated_input)[:, sublayer.columns]
                outside_stream[self._edge_from_input(sublayer)] += float((at_own[0].to(change) * change).sum())
        return changes.weight_gradient() + outside_stream * (weights != 0)

    @torch.no_grad()
    def _unmatched_gradient(self, sublayer: Sublayer, changes: Changes) -> NDArray[np.float64]:
        """In the weight of each node's edge that carries what is unmatched. A weight w adds 1 − w times that."""
        sources, gradient = self._model.sources_of[sublayer.number], np.zeros(len(sublayer.nodes))
        at_outputs = self._model.from_depth(changes.gradient_at(sources), sublayer.number + 1)
        is_live = changes.is_live[sources]
        each_node = at_outputs.new_empty(len(sources), *at_outputs.shape[1:])
        sublayer.expand(self._unmatched[sublayer.name], each_node)
        gradient[is_live] = -(each_node[torch.from_numpy(is_live)] * at_outputs).sum((1, 2)).cpu().numpy()
        return gradient

    def _less_unmatched(self, sublayer: Sublayer, output: Tensor, changes: Changes) -> Tensor:
        """The ablated `output`, less the unmatched part that this run's weights add to what the sublayer computes."""
        if sublayer.name not in self._unmatched:
            return output
        amounts = torch.from_numpy(1.0 - changes.weights[self._model.unmatched_edges(sublayer)])
        return output - sublayer.share_of(self._unmatched[sublayer.name], amounts)

    def _edge_from_input(self, sublayer: Sublayer) -> int:
        graph = self._model.graph
        return int(graph.first_edge[graph.first_destinations[self._model.sources_of[sublayer.number].start]])

    def _layer_input(self, sublayer: Sublayer, embedding: Embedding, changes: Changes) -> Tensor:
        """The sublayer's own embedding, which comes by its edge from `input`."""
        edge, ablated = self._edge_from_input(sublayer), self._ablated_input[:, sublayer.columns]
        return torch.lerp(ablated, embedding[:, sublayer.columns].to(ablated), float(changes.weights[edge]))

    def _forward(self, changes: Changes, embedding: Embedding, steps: list[_Step] | None) -> Stream:
        """The input of the logits. For a backward pass, each sublayer that runs is added to `steps`."""
        model, first_destinations = self._model, self._model.graph.first_destinations
        if changes.is_live[0]:
            changes.of(range(1))[0] = model.from_depth(model.stream_of(embedding - self._ablated_input), 0)
        for sublayer, sources, ablated in zip(model.sublayers, model.sources_of, self._ablated, strict=True):
            if not changes.is_live[sources].any():
                continue
            baseline, own = self._less_unmatched(sublayer, ablated.output, changes), None
            if isinstance(sublayer, SplitAttention):
                given = self._qkv(sublayer, ablated, changes).requires_grad_(steps is not None)
                output = self._heads(sublayer, given)
                change = (output.detach() - baseline).to(model.device)
                weights = sublayer.output_weights().to(model.device)
                for head, into in zip(np.flatnonzero(changes.is_live[sources]), changes.of(sources), strict=True):
                    torch.mm(change[:, head], weights[head], out=into)
            else:
                given = changes.inputs(first_destinations[sources], ablated.read)[0]
                if sublayer.columns:
                    own = self._layer_input(sublayer, embedding, changes).requires_grad_(steps is not None)
                output = sublayer(given.requires_grad_(steps is not None), self._packed, own).write
                changes.of(sources)[0].copy_(output.detach() - baseline)
            if model.levels is not None:
                changes.of(sources).div_(model.levels[sublayer.number + 1])
            if steps is not None:
                steps.append(_Step(sublayer, ablated, given, output, own))
        return changes.inputs(first_destinations[-1:], ablated.stream_after)[0]

    def _qkv(self, attention: SplitAttention, ablated: _Ablated, changes: Changes) -> QKV:
        assert ablated.qkv is not None
        first, changed = self._changed_inputs(attention, changes)
        qkv, groups = ablated.qkv.clone(), changes.with_equal_inputs(changed)
        stacks = self._in_stacks(np.array([group[0] for group in groups], np.int64), attention, changes)
        streams = (changes.inputs(each, ablated.stream_at(attention, int(each[0]) - first)) for each in stacks)
        attention.project_each(streams, [[each - first for each in group] for group in groups], [qkv] * len(groups))
        return qkv

    def _heads(self, attention: SplitAttention, qkv: QKV) -> Heads:
        """What `attention.output` gives, but with a gradient."""
        heads, norm = attention.attend(qkv, self._packed)[0], attention.post_norm
        if not norm.scaled:
            return widen(heads)
        return widen(heads) * norm.scale(attention.sum_heads(heads, self._packed))[..., None]

    def _backward_heads(
        self, attention: SplitAttention, ablated: _Ablated, qkv: QKV, heads: Heads, changes: Changes
    ) -> None:
        sources = self._model.sources_of[attention.number]
        at_heads, output_weights = torch.zeros_like(heads), attention.output_weights()
        at_outputs = self._model.from_depth(changes.gradient_at(sources), attention.number + 1)
        for head, at_output in zip(np.flatnonzero(changes.is_live[sources]), at_outputs, strict=True):
            at_heads[:, head] = at_output.to(heads) @ output_weights[head].T
        (at_qkv,), weights = torch.autograd.grad(heads, qkv, at_heads), attention._block_weights()
        first, changed = self._changed_inputs(attention, changes)
        for destinations in self._in_stacks(changed, attention, changes):
            streams = changes.inputs(
                destinations, ablated.stream_at(attention, int(destinations[0]) - first)
            ).requires_grad_()
            normed = attention.reader_of(int(destinations[0]) - first).before.by_token(streams)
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
        at_once = (2 if changes.is_sparse else attention.n_heads) * max(_TOKENS_AT_ONCE // len(self._ablated_input), 1)
        parts = [destinations]
        if attention.keys_from:  # its queries read another stream than its keys and values
            is_query = np.array([self._model.depths[each] == attention.n_read for each in destinations], bool)
            parts = [destinations[is_query], destinations[~is_query]]
        return [part[start : start + at_once] for part in parts for start in range(0, len(part), at_once)]
