"""An MLP or a CNN as a graph of channels. With x a layer's input, x′ its ablated input, and w the edges' weights,

    output = layer(x, W) + layer(x − x′, W ⊙ (w − 1))

So an edge's EAP score is W ⊙ ∇W, with Δ = x′ − x in place of the input, summed over the kernel.
"""

from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgewise.errors import EdgewiseError
from edgewise.models.networks.channel_graph import Connection, channel_graph
from edgewise.models.networks.channel_tracing import JOINS, Layer, may_start_layer, operation_of, trace_channels
from edgewise.models.networks.network import Inputs, Network, Pass, Patch, weights_of
from edgewise.models.transformer import Outputs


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
