"""The computational graph of a transformer, named as in the EAP-IG library and the MIB benchmark.

Sources write to the residual stream: `input`, each head `a3.h7`, each MLP `m3`. Destinations read it: a
head's `<q>`, `<k>` and `<v>`, each MLP, and `logits`. Both are numbered in the order of computation, so a
destination reads exactly the first `reach` sources. A vector over edges lists them destination by
destination, and holds real edges only.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edgewise.errors import EdgewiseError

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Graph:
    n_layers: int
    n_heads: int
    d_model: int
    parallel: bool = False
    """Attention and the MLP of a layer read the same stream, so no head feeds its own layer's MLP."""
    mlps: bool = True
    """An attention-only model has none."""

    @property
    def layer_sources(self) -> int:
        return self.n_heads + self.mlps

    @property
    def layer_destinations(self) -> int:
        return 3 * self.n_heads + self.mlps

    def first_source(self, layer: int) -> int:
        """The number of the layer's head 0. Its other heads follow, and then its MLP."""
        return 1 + layer * self.layer_sources

    def first_destination(self, layer: int) -> int:
        """The number of the layer's `h0<q>`. The other queries follow, then keys, values and the MLP."""
        return layer * self.layer_destinations

    @cached_property
    def nodes(self) -> list[str]:
        """Every source, and then `logits`."""
        names = ["input"]
        for layer in range(self.n_layers):
            names += [*(f"a{layer}.h{head}" for head in range(self.n_heads)), f"m{layer}"][: self.layer_sources]
        return [*names, "logits"]

    @cached_property
    def node_layers(self) -> Indices:
        """Each node's layer: −1 for `input`, and `n_layers` for `logits`."""
        return (np.arange(len(self.nodes)) - 1) // self.layer_sources

    @cached_property
    def destinations(self) -> list[str]:
        suffixes = [f"<{kind}>" for kind in "qkv" for _ in range(self.n_heads)] + [""] * self.mlps
        owners = self.destination_nodes[:-1]
        return [*(self.nodes[node] + suffixes[i % len(suffixes)] for i, node in enumerate(owners)), "logits"]

    @cached_property
    def destination_nodes(self) -> Indices:
        """The node to which each destination belongs."""
        within = np.append(np.tile(np.arange(self.n_heads), 3), self.n_heads)[: self.layer_destinations]
        layers = [self.first_source(layer) + within for layer in range(self.n_layers)]
        return np.concatenate([*layers, [len(self.nodes) - 1]])

    @cached_property
    def reach(self) -> Indices:
        """How many sources each destination reads."""
        nodes = self.destination_nodes
        before_layer = 1 + self.node_layers[nodes] * self.layer_sources
        is_mlp = nodes == before_layer + self.n_heads
        return before_layer if self.parallel else np.where(is_mlp, nodes, before_layer)

    @cached_property
    def first_edge(self) -> Indices:
        """Where each destination's edges start in a vector over edges, and then the vector's length."""
        return np.append(0, np.cumsum(self.reach))

    @property
    def n_edges(self) -> int:
        return int(self.first_edge[-1])

    @cached_property
    def edge_destinations(self) -> Indices:
        return np.repeat(np.arange(len(self.reach)), self.reach)

    @cached_property
    def edge_sources(self) -> Indices:
        return np.arange(self.n_edges) - self.first_edge[self.edge_destinations]

    @cached_property
    def edge_targets(self) -> Indices:
        """The node at which each edge ends."""
        return self.destination_nodes[self.edge_destinations]

    def edge_name(self, edge: int) -> str:
        return f"{self.nodes[self.edge_sources[edge]]}->{self.destinations[self.edge_destinations[edge]]}"

    def edge_names(self) -> list[str]:
        return [
            f"{source}->{destination}"
            for destination, reach in zip(self.destinations, self.reach, strict=True)
            for source in self.nodes[:reach]
        ]

    def edge_numbers(self, names: Iterable[str]) -> Indices:
        sources = {name: i for i, name in enumerate(self.nodes)}
        destinations = {name: i for i, name in enumerate(self.destinations)}
        numbers = []
        for name in names:
            start, _, end = name.partition("->")
            source, destination = sources.get(start), destinations.get(end)
            if source is None or destination is None or source >= self.reach[destination]:
                raise EdgewiseError(
                    f"{name!r} is not an edge of this model, which has {self.n_layers} layers of "
                    f"{self.n_heads} heads. Edges are written like 'input->a0.h0<k>' or 'm0->logits'."
                )
            numbers.append(self.first_edge[destination] + source)
        return np.array(numbers, dtype=np.int64)
