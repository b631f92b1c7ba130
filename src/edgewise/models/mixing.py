"""Each destination's own input in a run whose edges have weights, and the gradient of that.

    change(s) = the output of the source s in this run − its ablated output
    input(d)  = the ablated stream + Σ weight(s → d) · change(s)

So an edge of weight 1 is kept, and one of weight 0 is ablated. With g(d) the gradient at d's input,

    ∂L/∂weight(s → d) = g(d) · change(s),      ∂L/∂change(s) = Σ weight(s → d) · g(d).
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import reaching_logits
from edgewise.models.tensors import Stream, large_empty
from edgewise.models.transformer import Transformer

EdgeWeights = NDArray[np.bool_] | NDArray[np.floating]
"""A number for each edge. A hard circuit's mask is one."""
Inputs = Float[Tensor, "destination token d_model"]

_SPARSE = 0.07  # below this share of edges with a weight, taking them one by one beats a matrix product


class Donor(NamedTuple):
    """Another run, whose outputs some edges carry in addition."""

    weights: EdgeWeights
    outputs: Float[Tensor, "source token d_model"]
    unmatched: Mapping[str, Tensor] = {}


class Changes:
    """How far each live source's output is from its ablated one. A live source has a weighted path to the logits."""

    def __init__(self, model: Transformer, weights: EdgeWeights, like: Stream, donor: Donor | None = None) -> None:
        self._graph, self.weights, self._dtype, self.donor = model.graph, weights, model.dtype, donor
        # Under a norm over all of a layer's heads, a head acts on the others even if it has no edge out.
        coupled = [model.sources_of[each.number] for each in model.sublayers if each.is_coupled]
        self.is_live = reaching_logits(model.graph, weights != 0, coupled)[:-1]
        is_used = np.logical_or(weights, donor.weights if donor else False)
        self.has_edge = np.logical_or.reduceat(is_used, model.graph.first_edge[:-1])
        self._live_before = np.append(0, np.cumsum(self.is_live))
        self._values = large_empty((int(self._live_before[-1]), *like.shape), model.zeros().dtype, model.device)
        self.is_sparse = _is_sparse(weights, self._values)

    def of(self, sources: range) -> Float[Tensor, "source token d_model"]:
        """A view of the changes of the live ones among `sources`."""
        return self._values[self._rows(sources)]

    def inputs(self, destinations: Indices, ablated: Stream) -> Inputs:
        """The inputs of `destinations`, which all read the same `ablated` stream."""
        sources = self._graph.reads[destinations[0]]
        changes = self.of(sources)
        weights = self.weights[self._edges_into(destinations)]
        inputs = changes.new_empty(len(destinations), *ablated.shape)
        _add_weighted(inputs, weights, changes, ablated.to(changes), self.is_sparse)
        if self.donor:
            edges = self._graph.first_edge[destinations, None] + np.arange(len(sources))
            _add_weighted(inputs, self.donor.weights[edges], self.donor.outputs[: len(sources)].to(changes))
        return inputs.to(ablated.device, self._dtype)

    def with_equal_inputs(self, destinations: Indices) -> list[list[int]]:
        """`destinations`, which read the same stream, in groups whose edges have the same weights."""
        groups = defaultdict[bytes, list[int]](list)
        all_weights = [self.weights, self.donor.weights] if self.donor else [self.weights]
        for destination in destinations.tolist():
            edges = slice(*self._graph.first_edge[destination : destination + 2])
            groups[b"".join(weights[edges].tobytes() for weights in all_weights)].append(destination)
        return list(groups.values())

    def backward(self, destinations: Indices, at_inputs: Inputs) -> None:
        """Pass the gradient at the inputs of `destinations` on to their edges' weights, and to their sources."""
        sources, edges = self._graph.reads[destinations[0]], self._edges_into(destinations)
        weights, at_inputs, changes = self.weights[edges], at_inputs.to(self._values).flatten(1), self.of(sources)
        _add_weighted(self.gradient_at(sources), weights.T, at_inputs.view(-1, *changes.shape[1:]))
        if _is_sparse(weights, changes):
            for destination, source in zip(*weights.nonzero(), strict=True):
                torch.dot(
                    at_inputs[destination], changes[source].flatten(), out=self._at_weights[edges[destination, source]]
                )
        else:
            self._at_weights[torch.as_tensor(edges, device=changes.device)] = at_inputs @ changes.flatten(1).T

    def gradient_at(self, sources: range) -> Float[Tensor, "source token d_model"]:
        """For the live ones among `sources`. It is complete once every later destination has been passed `backward`."""
        return self._at_values[self._rows(sources)]

    def weight_gradient(self) -> NDArray[np.float64]:
        """An edge of weight 0 is left out of the run, and so gets no gradient."""
        return np.where(self.weights != 0, self._at_weights.cpu().double().numpy(), 0.0)

    @cached_property
    def _at_values(self) -> Tensor:
        return torch.zeros_like(self._values)

    @cached_property
    def _at_weights(self) -> Tensor:
        return self._values.new_zeros(self._graph.n_edges)

    def _rows(self, sources: range) -> slice:
        return slice(self._live_before[sources.start], self._live_before[sources.stop])

    def _edges_into(self, destinations: Indices) -> Indices:
        """As [destination, live source]."""
        is_live = self.is_live[: self._graph.reads[destinations[0]].stop]
        return self._graph.first_edge[destinations, None] + np.flatnonzero(is_live)


def _add_weighted(
    sums: Tensor, weights: EdgeWeights, terms: Tensor, start: Tensor | None = None, is_sparse: bool = False
) -> None:
    """sums[i] += Σ weights[i, j] · terms[j]. With a `start`, each sum begins there, whatever `sums` held."""
    starts = sums if start is None else start.expand_as(sums)
    if not (is_sparse or _is_sparse(weights, terms)):
        torch.addmm(starts.flatten(1), torch.as_tensor(weights).to(terms), terms.flatten(1), out=sums.flatten(1))
        return
    for row, total, into in zip(weights, starts, sums, strict=True):
        for j in np.flatnonzero(row).tolist():
            total = torch.add(total, terms[j], alpha=float(row[j]), out=into)
        if start is not None and not row.any():
            into.copy_(start)


def _is_sparse(weights: EdgeWeights, terms: Tensor) -> bool:
    return terms.is_cpu and bool(np.count_nonzero(weights) < _SPARSE * weights.size)
