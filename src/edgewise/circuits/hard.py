"""Hard circuits: sets of edges, chosen by score or named by a user, with dead ends pruned."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from edgewise.circuits import Drawable
from edgewise.circuits.graph import Graph
from edgewise.errors import EdgewiseError
from edgewise.options.fields import whole_number

Mask = NDArray[np.bool_]

_HEAD = re.compile(r"(\d+)\.(\d+)|L(\d+)\.?H(\d+)", re.IGNORECASE)  # as papers write a9.h6


@dataclass(frozen=True, eq=False)
class HardCircuit(Drawable):
    """A set of edges. `a - b`, `a & b` and `a | b` are as for sets, and their results are not pruned."""

    _graph: Graph
    _mask: Mask
    _scores: NDArray[np.float64] | None = None
    """Every edge's score in the soft circuit that these were chosen from, if that is known. Only `draw` reads it."""

    def __len__(self) -> int:
        return int(self._mask.sum())

    def __repr__(self) -> str:
        return f"<HardCircuit: {len(self)} edges, {len(self.nodes)} nodes>"

    def __sub__(self, other: "HardCircuit") -> "HardCircuit":
        return HardCircuit(self._graph, self._mask & ~mask_on(self._graph, other), self._scores)

    def __and__(self, other: "HardCircuit") -> "HardCircuit":
        return HardCircuit(self._graph, self._mask & mask_on(self._graph, other), self._scores)

    def __or__(self, other: "HardCircuit") -> "HardCircuit":
        """Two soft circuits' scores have no common scale, so a union of their edges is drawn without scores."""
        mask, ours, theirs = self._mask | mask_on(self._graph, other), self._scores, other._scores
        has_one_scale = ours is not None and theirs is not None and np.array_equal(ours, theirs)
        return HardCircuit(self._graph, mask, ours if has_one_scale else None)

    @property
    def edges(self) -> list[str]:
        return [self._graph.edge_name(edge) for edge in np.flatnonzero(self._mask).tolist()]

    @property
    def nodes(self) -> list[str]:
        graph = self._graph
        sources, destinations = graph.ends_of(np.flatnonzero(self._mask))
        return [graph.nodes[node] for node in np.union1d(sources, graph.destination_nodes[destinations])]

    def overlap(self, other: "HardCircuit") -> float:
        """The edges in both, as a share of those in either (Jaccard). 1 for two empty circuits."""
        either = int((self._mask | mask_on(self._graph, other)).sum())
        return int((self._mask & other._mask).sum()) / either if either else 1.0

    def containment(self, other: "HardCircuit") -> float:
        """The share of this circuit's edges that `other` has too: 1 for a subcircuit."""
        shared = int((self._mask & mask_on(self._graph, other)).sum())
        return shared / len(self) if len(self) else 1.0


def mask_on(graph: Graph, circuit: HardCircuit) -> Mask:
    """The circuit's edges, which must be those of `graph`."""
    if not isinstance(circuit, HardCircuit):
        raise EdgewiseError(f"{circuit!r} is not a HardCircuit. A SoftCircuit's `top(k)` gives one.")
    if circuit._graph != graph:
        raise EdgewiseError(f"The circuit is of another model's graph: {circuit._graph}, not {graph}.")
    return circuit._mask


def top_edges(values: NDArray[np.floating], k: int) -> Mask:
    """The `k` highest values. Among equal ones, earlier edges go first."""
    k = whole_number("A circuit's size", k)
    if k == 0 or k >= len(values):
        return np.full(len(values), k > 0)
    threshold = np.partition(values, -k)[-k]
    mask: Mask = values > threshold
    mask[np.flatnonzero(values == threshold)[: k - mask.sum()]] = True
    return mask


def prune(graph: Graph, mask: Mask) -> Mask:
    """The edges that lie on a path from `input` to `logits`."""
    from_input = np.zeros(len(graph.nodes), dtype=bool)
    from_input[: graph.n_inputs] = True
    for destination, (node, sources) in enumerate(zip(graph.destination_nodes, graph.reads, strict=True)):
        from_input[node] |= (mask[graph.edges_into(destination)] & from_input[sources.start : sources.stop]).any()
    return mask & edges_between(graph, from_input, reaching_logits(graph, mask))


def edges_between(graph: Graph, starts: Mask, ends: Mask) -> Mask:
    """The edges from any of some nodes to any of some others."""
    at = ends[graph.destination_nodes]
    return np.concatenate([(at[each.destinations, None] & starts[each.sources]).ravel() for each in graph.bundles])


def pruned_to_size(graph: Graph, values: NDArray[np.floating], size: int) -> Mask:
    """The most top edges that leave at most `size` once they are pruned."""
    ranks = np.argsort(np.argsort(-values, kind="stable"))
    too_many = bisect_right(range(graph.n_edges + 1), size, key=lambda k: prune(graph, ranks < k).sum())
    return prune(graph, ranks < too_many - 1)


def reaching_logits(graph: Graph, mask: Mask, coupled: Sequence[range] = ()) -> Mask:
    """The nodes from which the edges of `mask` lead to `logits`. The nodes of a `coupled` range count as one."""
    coupled_with = {node: nodes for nodes in coupled for node in nodes}
    reaching = np.zeros(len(graph.nodes), dtype=bool)
    reaching[-1] = True
    for destination in reversed(range(len(graph.reads))):
        node, sources = graph.destination_nodes[destination], graph.reads[destination]
        if node in coupled_with:
            reaching[node] = reaching[coupled_with[node]].any()
        if reaching[node]:
            reaching[sources.start : sources.stop] |= mask[graph.edges_into(destination)]
    return reaching


def random_like(graph: Graph, size: int, rng: np.random.Generator) -> Mask:
    """A random circuit with `size` edges and no dead ends.

    Uniformly drawn edges would nearly all be dead ends, and so no fair match for a pruned circuit. So this takes edges
    in a random order until enough survive pruning. It then removes the excess wherever that leaves no dead end, so a
    few too many may remain.
    """
    order = rng.permutation(graph.n_edges)
    if not size:  # as for a choice of whole nodes
        return np.zeros(graph.n_edges, dtype=bool)
    enough = bisect_left(range(graph.n_edges), size, lo=size, key=lambda k: prune(graph, order < k).sum())
    mask = prune(graph, order < enough)
    edges = rng.permutation(np.flatnonzero(mask))
    sources, destinations = graph.ends_of(edges)
    targets, excess = graph.destination_nodes[destinations], len(edges) - size
    leaving, entering = np.bincount(sources), np.bincount(targets)
    for edge, source, target in zip(edges, sources, targets, strict=True):
        if excess == 0:
            break
        if leaving[source] > 1 and entering[target] > 1:
            mask[edge] = False
            leaving[source] -= 1
            entering[target] -= 1
            excess -= 1
    return mask


@dataclass(frozen=True, eq=False)
class Selection:
    """Edges and nodes that a user names, such as the heads of a published circuit."""

    graph: Graph
    edges: Mask
    nodes: Mask
    """Over `graph.nodes`."""

    @staticmethod
    def of_edges(graph: Graph, edges: Mask) -> "Selection":
        return Selection(graph, edges, np.zeros(len(graph.nodes), dtype=bool))

    @staticmethod
    def named(graph: Graph, names: Iterable[object]) -> "Selection":
        """A name with `->` is an edge's. Any other is a node's, or a pattern such as `m*` or `a9.*`."""
        nodes, edge_names = np.zeros(len(graph.nodes), dtype=bool), []
        for name in names:
            if not isinstance(name, str):
                raise EdgewiseError(f"An edge or a node is named by text, such as 'a9.h6', and {name!r} is not text.")
            if "->" in name:
                edge_names.append(name)
            else:
                nodes |= _nodes_named(graph, name)
        return Selection(graph, graph.mask_of(graph.edge_numbers(edge_names)), nodes)

    def circuit(self) -> Mask:
        """The edges, and all those among the nodes, `input` and `logits`."""
        if not self.nodes.any():
            return self.edges
        nodes = self.nodes.copy()
        nodes[: self.graph.n_inputs] = nodes[-1] = True
        return self.edges | edges_between(self.graph, nodes, nodes)

    def outputs(self) -> Mask:
        """The edges, and all those out of the nodes."""
        if self.nodes[-1] and self.nodes.sum() == 1:
            raise EdgewiseError("`logits` has no edge out of it to change. Name edges into it, such as 'm0->logits'.")
        return self.edges | edges_between(self.graph, self.nodes, np.ones_like(self.nodes))

    def random_nodes(self, rng: np.random.Generator) -> Mask:
        """As many random heads, MLPs and other nodes of each kind, or channels of each layer."""
        kinds, nodes = (
            np.array([re.sub(r"\d+$" if self.graph.layers else r"\d", "", name) for name in self.graph.nodes]),
            self.nodes.copy(),
        )
        for kind in np.unique(kinds[nodes]):
            nodes[kinds == kind] = rng.permutation(nodes[kinds == kind])
        return nodes


def _nodes_named(graph: Graph, name: str) -> Mask:
    pattern = name
    if head := _HEAD.fullmatch(name):
        pattern = "a{}.h{}".format(*(int(number) for number in head.groups() if number))
    matches = np.array([fnmatchcase(node.lower(), pattern.lower()) for node in graph.nodes])
    if not matches.any():
        raise EdgewiseError(
            f"{name[:80]!r} is not a node or an edge of this model, whose nodes run from {graph.nodes[1]!r} to "
            f"{graph.sources[-1]!r}. An edge is written as in {graph.edge_name(0)!r}."
        )
    return matches
