"""An MLP or a CNN as a graph. A node is a channel, or in a large network a block of neighbouring ones.

The last layer's channels are the inputs of `logits`, such as `logits<3>`. A sum has the two inputs `<a>` and `<b>`.
With x a layer's input, x′ its ablated input, and w the edges' weights,

    output = layer(x, W) + layer(x − x′, W ⊙ (w − 1))

So an edge's EAP score is W ⊙ ∇W, with Δ = x′ − x in place of the input, summed over the kernel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgewise.circuits.graph import Graph, Indices
from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.channel_tracing import JOINS, Layer, may_start_layer, operation_of, trace_channels
from edgewise.models.classifiers.network import Inputs, Network, Pass, Patch, weights_of
from edgewise.models.tensors import Outputs

MOST_EDGES = 1_000_000
"""Past this, a layer has `DEFAULT_LAYER_NODES` blocks of channels, unless `layer_nodes` is given."""
DEFAULT_LAYER_NODES = 32
_LIMIT = 20_000_000  # edges. One subtask's Fisher scores then take 1.6 GB.


@dataclass(frozen=True, eq=False)
class Connection:
    """All the edges by which a layer reads one tensor."""

    name: str
    edges: slice
    places: Tensor
    """For each of the layer's channels and each of its inputs, the place of their edge among `edges`."""


def channel_graph(
    layers: Sequence[Layer], layer_nodes: int | None, device: torch.device
) -> tuple[Graph, dict[Layer, list[Connection]]]:
    if layer_nodes is None and _count_edges(layers, None) > MOST_EDGES:
        layer_nodes = DEFAULT_LAYER_NODES
    if (n_edges := _count_edges(layers, layer_nodes)) > _LIMIT:
        raise EdgewiseError(
            f"The graph would have {n_edges:,} edges, past the limit of {_LIMIT:,}. Lower `layer_nodes`."
        )
    node_of = np.zeros(layers[-1].channels.stop, np.int64)
    sources, depths, reads, connections, first_edge = list[str](), list[int](), dict[str, range](), {}, 0
    for depth, layer in enumerate(layers, -1):
        size, is_last = len(layer.channels), layer is layers[-1]
        n_nodes = min(size, layer_nodes or size)
        own, letter = np.arange(size) * n_nodes // size, layer.letter if n_nodes == size else "b"
        names = [layer.name] if n_nodes == 1 else [f"{layer.name}.{letter}{i}" for i in range(n_nodes)]
        connections[layer] = list[Connection]()
        for side, channels in zip(("a", "b") if len(layer.reads) > 1 else ("",), layer.reads, strict=False):
            places, stretches = _edges(own, node_of[channels])
            for node, ranges in enumerate(stretches):
                for number, read in enumerate(ranges):
                    port = f"{node if is_last and n_nodes > 1 else ''}{side}{f'_{number}' if len(ranges) > 1 else ''}"
                    reads[("logits" if is_last else names[node]) + (f"<{port.lstrip('_')}>" if port else "")] = read
            edges = slice(first_edge, first_edge := first_edge + int(places.max()) + 1)
            connections[layer].append(Connection(f"{layer.name}<{side}>", edges, torch.from_numpy(places).to(device)))
        if not is_last:
            node_of[layer.channels.start : layer.channels.stop] = len(sources) + own
            sources, depths = sources + names, depths + [depth] * n_nodes
    width = max(len(layer.channels) for layer in layers[1:])
    return Graph(tuple(sources), tuple(reads), tuple(reads.values()), width, tuple(depths)), connections


def _count_edges(layers: Sequence[Layer], layer_nodes: int | None) -> int:
    """With blocks, this is roughly so."""
    sizes = ((len(layer.channels), len(np.unique(channels[0]))) for layer in layers for channels in layer.reads)
    return sum(min(ours, layer_nodes or ours) * min(theirs, layer_nodes or theirs) for ours, theirs in sizes)


def _edges(own: Indices, sources: Indices) -> tuple[np.ndarray, list[list[range]]]:
    """A connection's `places`, and the stretches of sources that each node reads. There are several after a `cat`.

    `own` has each channel's node, and `sources` has the node of each [group, input].
    """
    groups = np.arange(len(own)) * len(sources) // len(own)
    distinct, columns = np.unique(sources, return_inverse=True)
    is_edge = np.zeros((own[-1] + 1, len(distinct)), bool)
    for node, group in set(zip(own.tolist(), groups.tolist(), strict=True)):
        is_edge[node, columns[group]] = True
    places = (is_edge.cumsum(dtype=np.int32) - 1).reshape(is_edge.shape)[own[:, None], columns[groups]]
    split = (np.split(read, np.flatnonzero(np.diff(read) > 1) + 1) for read in map(distinct.__getitem__, is_edge))
    return places, [[range(int(run[0]), int(run[-1]) + 1) for run in runs] for runs in split]


class ChannelNetwork(Network):
    def __init__(self, module: Any, sample: Inputs, layer_nodes: int | None) -> None:
        super().__init__(module, sample)
        layers, self.ending = trace_channels(module, sample)
        self.graph, self._connections = channel_graph(layers, layer_nodes, self.device)
        self.has_blocks = len(self.graph.sources) < sum(len(layer.channels) for layer in layers[:-1])

    def embed(self, inputs: Inputs) -> Tensor:
        return inputs.values

    def record(
        self, embedding: Tensor, inputs: Inputs, patch: Patch | None = None, *, added: Mapping[str, Tensor] = {}
    ) -> Pass:
        with _Watcher(self._connections, patch) as watcher:
            logits = self.own_logits(Inputs(embedding.clone(), inputs.keywords))
        if watcher.waiting:
            raise _other_operations()
        return Pass(embedding, inputs, watcher.taps, lambda: Outputs(watcher.parts), logits)

    def edge_products(self, delta: Outputs, gradients: Mapping[str, Tensor]) -> Tensor:
        scores = self.zeros(len(next(iter(gradients.values()))), self.graph.n_edges)
        for layer, connections in self._connections.items():
            for each in connections:
                changes, at_output, places = delta.parts[each.name], gradients[each.name], each.places.flatten()
                for row, change, gradient in zip(scores[:, each.edges], changes, at_output, strict=True):
                    row.index_add_(0, places, _products(layer, change[None], gradient[None]).flatten())
        return scores


@torch.enable_grad()
def _products(layer: Layer, change: Tensor, gradient: Tensor) -> Tensor:
    """For one example, as [channel, input]."""
    if layer.weight is None or layer.apply is None:
        return (change * gradient).movedim(layer.axis, 0).flatten(1).sum(1)
    weight = layer.weight.detach().requires_grad_()
    (at_weight,) = torch.autograd.grad(layer.apply(change, weight), weight, gradient)
    return (at_weight * layer.weight).reshape(*weight.shape[:2], -1).sum(2)


class _Watcher(TorchFunctionMode):
    """Knows each layer by the number of its call, keeps what it reads, and patches that."""

    def __init__(self, connections: Mapping[Layer, list[Connection]], patch: Patch | None) -> None:
        self.parts, self.taps = dict[str, Tensor](), dict[str, Tensor]()
        self.waiting = {layer.call: layer for layer in connections if layer.reads}
        self._connections, self._patch, self._calls = connections, patch, count()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, kwargs = operation_of(function), kwargs or {}
        if not may_start_layer(operation) or (layer := self.waiting.pop(next(self._calls), None)) is None:
            return function(*args, **kwargs)
        if operation != layer.operation:
            raise _other_operations()
        if operation in JOINS:
            operands = zip(self._connections[layer], torch.broadcast_tensors(*args[:2]), strict=True)
            return JOINS[operation](*(self._operand(layer, *each) for each in operands), **kwargs)
        (connection,), y = self._connections[layer], function(*args, **kwargs)
        if patched := self._read(connection, args[0]):
            assert layer.apply and layer.weight is not None
            change, lost = patched
            y = y + layer.apply(change, layer.weight * lost.view(*lost.shape, *[1] * (layer.weight.ndim - 2)))
        self.taps[connection.name] = y
        return y.clone()  # the network may go on to change it in place

    def _operand(self, layer: Layer, connection: Connection, x: Tensor) -> Tensor:
        if patched := self._read(connection, x):
            change, lost = patched
            x = x + change * lost.view(-1, *[1] * (x.ndim - layer.axis - 1))
        self.taps[connection.name] = tap = x.view_as(x)  # so that its gradient is this connection's alone
        return tap

    def _read(self, connection: Connection, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """x − x′ and w − 1, if any of these edges is patched."""
        self.parts[connection.name] = x.detach().clone()
        if (weights := weights_of(self._patch, connection.edges)) is None or self._patch is None:
            return None
        lost = (weights - 1).index_select(0, connection.places.flatten()).view_as(connection.places)
        return x - self._patch.ablated.parts[connection.name], lost


def _other_operations() -> EdgewiseError:
    return EdgewiseError("The network runs other operations on some inputs than on others, so it has no one graph.")
