"""Runs of one batch with a single node or neuron patched: it gives its ablated output to all that reads it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.circuits.neurons import parse_neuron
from edgewise.engine.batches import Batch, chunks
from edgewise.models.decoder.neurons import Activity, Site, neurons_of, output_with
from edgewise.models.decoder.sublayers import Sublayer
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.tensors import FinalStream, Outputs

Amounts = Float[Tensor, "... node token"]
"""How much of each node's output is patched at each of the batch's tokens, from 0 to 1."""


class NodePatches(ABC):
    clean: FinalStream

    @staticmethod
    def of(batch: Batch, ablated: Outputs, neurons: Mapping[Site, Activity] = {}) -> "NodePatches":
        """`neurons` are the ablated values at the sites of any neurons that will be patched."""
        is_decoder = isinstance(batch.model, Transformer)
        return _InDecoder(batch, ablated, neurons) if is_decoder else _InNetwork(batch, ablated)

    @abstractmethod
    def each(self, nodes: Sequence[str], amounts: Amounts | None = None) -> Iterator[FinalStream]:
        """A run for each node, a few at a time. With no `amounts`, it is patched whole.

        This is fastest with the nodes in the order of computation, since a run starts at its earliest node.
        """

    @abstractmethod
    def direct(self, node: str) -> FinalStream:
        """The run in which only the output reads the patched node."""

    def by_token(self, nodes: Sequence[str], objective: Callable[[FinalStream], Tensor]) -> Amounts | None:
        """To first order, what patching each node at each token adds to the objective. None if inputs are whole."""
        return None


class _InDecoder(NodePatches):
    def __init__(self, batch: Batch, ablated: Outputs, neurons: Mapping[Site, Activity]) -> None:
        self._batch, self._model, self._neurons = batch, cast("Transformer", batch.model), neurons
        self._run = self._model.record(batch.clean, batch.packed)
        self._delta, self.clean = (ablated - self._run.outputs()).parts, self._run.final_stream()

    def each(self, nodes: Sequence[str], amounts: Amounts | None = None) -> Iterator[FinalStream]:
        amounts = self._model.zeros(len(nodes), len(self._batch.clean)) + 1 if amounts is None else amounts
        for some in chunks(range(len(nodes)), lambda _: 1, self._batch.variants):
            alone = torch.eye(len(some)).to(amounts)[..., None] * amounts[some]
            yield self._patched([nodes[i] for i in some], alone)

    def direct(self, node: str) -> FinalStream:
        return self._run.with_direct(*self._change(node))

    @torch.enable_grad()
    def by_token(self, nodes: Sequence[str], objective: Callable[[FinalStream], Tensor]) -> Amounts:
        amounts = self._model.zeros(len(nodes), len(self._batch.clean)).requires_grad_()
        return torch.autograd.grad(objective(self._patched(nodes, amounts)), amounts)[0]

    def _patched(self, nodes: Sequence[str], amounts: Amounts) -> FinalStream:
        """Each node's change is that from the clean run, which is exact if no patched node reads another."""
        added = dict[str, Tensor]()
        for node, own in zip(nodes, amounts.unbind(-2), strict=True):
            sublayer, change = self._change(node)
            change = change * own.to(change).view(*own.shape, *[1] * (change.ndim - 1))
            added[sublayer.name] = added.get(sublayer.name, 0) + change
        return self._run.with_added(added)

    @torch.no_grad()
    def _change(self, node: str) -> tuple[Sublayer, Tensor]:
        """The node's sublayer, and what patching the node adds to that one's output."""
        sublayer = self._model.sublayer_of[node_of(node)]
        if not parse_neuron(node):
            is_own = torch.tensor([each == node for each in sublayer.nodes])
            return sublayer, sublayer.share_of(self._delta[sublayer.name], is_own)
        (site, number), clean = neurons_of(self._model).locate(node), self._run.activations[sublayer.number]
        return sublayer, output_with(self._run, site, self._neurons[site], number) - sublayer.output(clean)


def node_of(name: str) -> str:
    """A neuron's MLP, and any other node itself."""
    return (parse_neuron(name) or [name])[0]


class _InNetwork(NodePatches):
    def __init__(self, batch: Batch, ablated: Outputs) -> None:
        self._batch, self._graph, self._runner = batch, batch.model.graph, batch.runner(ablated, once=False)
        self.clean = batch.model.final_stream(batch.clean, batch.packed)

    def each(self, nodes: Sequence[str], amounts: Amounts | None = None) -> Iterator[FinalStream]:
        return (self._runner.run(~self._out_of(node), self._batch.clean)[None] for node in nodes)

    def direct(self, node: str) -> FinalStream:
        into_output = self._graph.edge_targets == len(self._graph.sources)
        return self._runner.run(~(self._out_of(node) & into_output), self._batch.clean)

    def _out_of(self, node: str) -> np.ndarray:
        return np.asarray(self._graph.edge_sources == self._graph.sources.index(node))
