"""A network's computational graph, as data: its sources, its destinations, and which may feed which.

A source writes to the residual stream, and a destination reads it. Names follow the EAP-IG library and the MIB
benchmark. The sources are `input`, heads such as `a3.h7` and MLPs such as `m3`. The destinations are a head's three
inputs such as `a3.h7<q>`, the MLPs, and `logits`. Any other node's name also starts with a letter and its layer.
In an MLP or a CNN, a node is a neuron or a channel, and is named by its module: `fc1.n7` or `conv2.c3`.

A vector over edges lists them destination by destination. Stored scores are in that order, so it must never change.

A file describes a graph by a few numbers if it is a regular transformer's, and otherwise by its lists.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import groupby
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from edgewise.errors import EdgewiseError
from edgewise.records import IfPresent, Record
from edgewise.text import and_list

Indices = NDArray[np.int64]

MOST_DENSE_EDGES = 2**22
MIXTURE, STATE_SPACE = "mixture of experts", "state-space mixer"
_KINDS = {"a": "attention block", "m": "MLP", "s": "sequence mixer", "e": "embedding", "n": "norm"}


def is_large(n_edges: int) -> bool:
    """Whether a vector over the edges costs so much that few may be kept. A model of 14B parameters is just below."""
    return n_edges > MOST_DENSE_EDGES


class Bundle(NamedTuple):
    """Neighbouring destinations that read the same sources. Their edges form a matrix [destination, source]."""

    edges: slice
    destinations: range
    sources: slice


@dataclass(frozen=True, repr=False)
class Graph:
    sources: tuple[str, ...]
    """In the order of computation, as the destinations are."""
    destinations: tuple[str, ...]
    reads: tuple[range, ...]
    """For each destination, the numbers of the sources that feed it."""
    d_model: int
    layers: tuple[int, ...] = ()
    """In a graph of neurons and channels, whose names do not say it, each source's layer. The inputs are in −1."""
    kinds: Mapping[str, str] = field(default_factory=dict, compare=False)
    """What a node is, where its name does not say: `m3` may be a mixture of experts, and `s3` a state-space mixer."""

    def __repr__(self) -> str:
        return f"<Graph: {self.n_layers} layers of width {self.d_model}, {self.n_edges:,} edges>"

    @cached_property
    def nodes(self) -> list[str]:
        """Every source, and then the output."""
        return [*self.sources, self.destinations[-1].partition("<")[0]]

    @cached_property
    def node_layers(self) -> Indices:
        """Each node's layer. The input is in layer −1, and the output in the layer after the last."""
        layers = self.layers or [-1, *(int(re.findall(r"\d+", name)[0]) for name in self.sources[1:])]
        return np.array([*layers, max(layers) + 1])

    @cached_property
    def n_inputs(self) -> int:
        """How many of the first sources are the input."""
        return self.layers.count(-1) or 1

    @property
    def n_layers(self) -> int:
        return int(self.node_layers[-1])

    @cached_property
    def destination_nodes(self) -> Indices:
        """The node that each destination is an input of: `a3.h7` for `a3.h7<q>`."""
        numbers = {name: number for number, name in enumerate(self.nodes)}
        return np.array([numbers[name.partition("<")[0]] for name in self.destinations])

    @cached_property
    def first_destinations(self) -> Indices:
        """Each node's first destination. The input has none, and gets 0."""
        return np.append(0, np.unique(self.destination_nodes, return_index=True)[1])

    def kind_of(self, node: str) -> str:
        """Such as "head" or "MLP", for a node of a transformer."""
        return self.kinds.get(node) or ("head" if ".h" in node else _KINDS.get(node[0], "sublayer"))

    @property
    def parts(self) -> str:
        """What the nodes are, as in "heads and MLPs"."""
        if self.layers:
            return "neurons and channels"
        kinds = dict.fromkeys(self.kind_of(node) for node in self.sources[1:] if node[0] not in "en")
        return and_list([re.sub(r"(?= of )|(?<!experts)$", "s", kind) for kind in kinds] or ["nodes"])

    def mixers_in(self, layer: int) -> list[str]:
        """The names of a layer's nodes that look across tokens, which are all but its MLP and its own embedding."""
        return [name for name in self.sources if re.match(rf"[^me]{layer}\b", name)]

    def heads_in(self, layer: int) -> range:
        """The numbers of a layer's attention heads among the sources."""
        heads = [number for number, name in enumerate(self.sources) if name.startswith(f"a{layer}.h")]
        return range(heads[0], heads[-1] + 1) if heads else range(0)

    @cached_property
    def first_edge(self) -> Indices:
        """Where each destination's edges start in a vector over edges, and then the vector's length."""
        return np.cumsum([0, *map(len, self.reads)])

    @property
    def n_edges(self) -> int:
        return int(self.first_edge[-1])

    def edges_into(self, destination: int) -> slice:
        return slice(self.first_edge[destination], self.first_edge[destination + 1])

    @cached_property
    def bundles(self) -> list[Bundle]:
        """Every edge is in one. Going through these needs no index for each edge."""
        bundles = []
        for sources, group in groupby(range(len(self.reads)), self.reads.__getitem__):
            first, stop = (own := list(group))[0], own[-1] + 1
            edges = slice(self.first_edge[first], self.first_edge[stop])
            bundles.append(Bundle(edges, range(first, stop), slice(sources.start, sources.stop)))
        return bundles

    def ends_of(self, edges: Indices) -> tuple[Indices, Indices]:
        """The sources and the destinations of some edges."""
        destinations = np.searchsorted(self.first_edge, edges, side="right") - 1
        return edges - self._edge_of_source_0[destinations], destinations

    @cached_property
    def _edge_of_source_0(self) -> Indices:
        """For each destination, the number that its edge from the first source has, or would have."""
        return self.first_edge[:-1] - np.array([sources.start for sources in self.reads])

    @cached_property
    def edge_sources(self) -> Indices:
        """Like the next two, this takes 8 bytes for every edge. `ends_of` and `bundles` take none."""
        return np.concatenate([np.arange(sources.start, sources.stop) for sources in self.reads])

    @cached_property
    def edge_destinations(self) -> Indices:
        return np.repeat(np.arange(len(self.reads)), np.diff(self.first_edge))

    @cached_property
    def edge_targets(self) -> Indices:
        """The node at which each edge ends."""
        return self.destination_nodes[self.edge_destinations]

    def edge_name(self, edge: int) -> str:
        destination = self.first_edge.searchsorted(edge, side="right") - 1
        return f"{self.sources[edge - self._edge_of_source_0[destination]]}->{self.destinations[destination]}"

    def mask_of(self, edges: Indices | NDArray[np.bool_]) -> NDArray[np.bool_]:
        mask = np.zeros(self.n_edges, dtype=bool)
        mask[edges] = True
        return mask

    def edge_names(self) -> list[str]:
        return [name for names in self.names_by_destination() for name in names]

    def names_by_destination(self) -> Iterator[list[str]]:
        for destination, sources in zip(self.destinations, self.reads, strict=True):
            yield [f"{self.sources[source]}->{destination}" for source in sources]

    def edges_or_all(self, names: tuple[str, ...]) -> Indices:
        return self.edge_numbers(names) if names else np.arange(self.n_edges)

    def edge_numbers(self, names: Iterable[str]) -> Indices:
        sources = {name: number for number, name in enumerate(self.sources)}
        destinations = {name: number for number, name in enumerate(self.destinations)}
        numbers = []
        for name in names:
            start, _, end = name.partition("->")
            source, destination = sources.get(start), destinations.get(end)
            if source is None or destination is None or source not in self.reads[destination]:
                raise EdgewiseError(
                    f"{name!r} is not an edge of this model, whose edges run from {self.edge_name(0)!r} to "
                    f"{self.edge_name(self.n_edges - 1)!r}. A source feeds only the destinations after it."
                )
            numbers.append(self.first_edge[destination] + self.reads[destination].index(source))
        return np.array(numbers, dtype=np.int64)


class TransformerShape(Record):
    """A transformer whose layers are all alike. It is the only kind that MIB's JSON can describe."""

    n_layers: int
    n_heads: int
    d_model: int
    parallel: bool = False
    mlps: bool = True

    def graph(self) -> Graph:
        return transformer_graph(self.n_layers, self.n_heads, self.d_model, self.parallel, self.mlps)


class GraphLists(Record):
    sources: tuple[str, ...]
    destinations: dict[str, tuple[int, int]]
    """For each destination, the number of the first source that feeds it, and of the one after the last."""
    d_model: int
    layers: IfPresent[tuple[int, ...]] = None

    def graph(self) -> Graph:
        reads = tuple(range(*ends) for ends in self.destinations.values())
        return Graph(self.sources, tuple(self.destinations), reads, self.d_model, self.layers or ())


@cache
def transformer_graph(n_layers: int, n_heads: int, d_model: int, parallel: bool = False, mlps: bool = True) -> Graph:
    return layered_graph([(n_heads, mlps, parallel)] * n_layers, d_model)


def layered_graph(layers: Iterable[tuple[int, bool, bool]], d_model: int) -> Graph:
    """In a `parallel` layer, attention and the MLP read the same stream, so no head feeds its own layer's MLP."""
    sources, reads = ["input"], dict[str, range]()
    for layer, (n_heads, has_mlp, parallel) in enumerate(layers):
        earlier, heads = range(len(sources)), [f"a{layer}.h{head}" for head in range(n_heads)]
        reads |= {f"{head}<{kind}>": earlier for kind in "qkv" for head in heads}
        sources += heads
        if has_mlp:
            reads[f"m{layer}"] = earlier if parallel else range(len(sources))
            sources.append(f"m{layer}")
    reads["logits"] = range(len(sources))
    return Graph(tuple(sources), tuple(reads), tuple(reads.values()), d_model)


def shape_of(graph: Graph) -> TransformerShape | None:
    """None if the graph is not that of a transformer whose layers are all alike."""
    if graph.layers:
        return None
    sizes = {"n_layers": graph.n_layers, "n_heads": len(graph.heads_in(0))}
    for parallel, mlps in (False, True), (True, True), (False, False):
        shape = TransformerShape(**sizes, d_model=graph.d_model, parallel=parallel, mlps=mlps)
        if shape.graph() == graph:
            return shape
    return None


def graph_to_json(graph: Graph) -> dict[str, Any]:
    reads = {name: (sources.start, sources.stop) for name, sources in zip(graph.destinations, graph.reads, strict=True)}
    lists = GraphLists(sources=graph.sources, destinations=reads, d_model=graph.d_model, layers=graph.layers or None)
    return (shape_of(graph) or lists).to_json() | ({"kinds": dict(graph.kinds)} if graph.kinds else {})


def graph_from_json(stored: Any) -> Graph:
    if isinstance(stored, Graph):
        return stored
    is_listed = isinstance(stored, dict) and "sources" in stored
    graph = (GraphLists if is_listed else TransformerShape).model_validate(stored).graph()
    return replace(graph, kinds=stored["kinds"]) if "kinds" in stored else graph


StoredGraph = Annotated[Graph, PlainValidator(graph_from_json), PlainSerializer(graph_to_json)]
"""A `Graph` as a field of a `Record`."""
