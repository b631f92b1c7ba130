"""Soft circuits: a score for every edge, c(e) = L(edge e ablated) − L(clean).

Of a subtask's scores a run keeps the mean of each block of examples, a little of each example, and sums by position.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgewise.circuits import Drawable
from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.hard import HardCircuit, prune, top_edges
from edgewise.circuits.neurons import NeuronScores
from edgewise.errors import EdgewiseError
from edgewise.options.fields import checked
from edgewise.options.groups import DEFAULT_TOP, DIVERGENCES

if TYPE_CHECKING:
    import pandas as pd


NO_NODE_SCORES = (
    "An earlier release stored this run without its nodes' scores, and its edges' scores do not add up to them. "
    "Repeat the run's command, with the same `--out`, to score the nodes."
)


@dataclass(frozen=True, eq=False)
class SoftCircuit(Drawable):
    """The scores of a model's edges."""

    _graph: Graph
    _values: NDArray[np.float64]
    _sign: int
    """What a score is multiplied by to be positive where the edge helps: 1 under `kl`, −1 under `logit-diff`."""
    _edges: Indices | None = None
    """The edges that were scored, if not all were."""
    _nodes: NDArray[np.float64] | None = None
    """Each source's score, if it was scored as a whole."""
    _has_direction: bool = True
    """Whether a score's sign says if the edge helps. Scores that have no direction do not add up to a node's."""
    _neurons: NeuronScores | None = None

    def __repr__(self) -> str:
        return f"<SoftCircuit: {len(self._values):,} edges>"

    @property
    def scores(self) -> "pd.Series[float]":
        """The score of each edge, by name."""
        import pandas as pd

        graph, edges = self._graph, self._edges
        names = graph.edge_names() if edges is None else [graph.edge_name(edge) for edge in edges.tolist()]
        return pd.Series(self._values, index=pd.Index(names, name="edge"), name="score", copy=True)

    @property
    def node_scores(self) -> "pd.Series[float]":
        """For each source, the score of ablating all the edges out of it together."""
        import pandas as pd

        helpfulness(self)  # refuses a circuit of chosen edges
        if (scores := node_values(self)) is None:
            raise EdgewiseError(NO_NODE_SCORES)
        return pd.Series(scores, index=pd.Index(self._graph.sources, name="node"), name="score", copy=True)

    @property
    def neuron_scores(self) -> "pd.Series[float]":
        """For each MLP neuron or expert, such as `m10.n5`, the score of ablating it at every token."""
        import pandas as pd

        names, scores = self._scored_neurons()
        return pd.Series(scores, index=pd.Index(names.all(), name="neuron"), name="score", copy=True)

    @checked
    def top_neurons(self, k: int = 100, *, rank: str = "absolute") -> list[str]:
        """The names of the `k` neurons of largest `absolute` score, or (`signed`) that help most, in that order."""
        names, scores = self._scored_neurons()
        ranked = self._ranked(scores * self._sign, rank)
        chosen = np.flatnonzero(top_edges(ranked, k))
        return list(map(names.name, chosen[np.argsort(-ranked[chosen], kind="stable")].tolist()))

    def _scored_neurons(self) -> NeuronScores:
        if self._neurons is None:
            raise EdgewiseError("No neurons were scored. Give `--neurons` to `circuit` or `stability`.")
        return self._neurons

    @checked
    def top(self, k: int = DEFAULT_TOP, *, rank: str = "absolute", pruned: bool = True) -> HardCircuit:
        """The `k` edges of largest `absolute` score, or (`signed`) those that help most. Dead ends are pruned."""
        helps = helpfulness(self)
        mask = top_edges(self._ranked(helps, rank), k)
        return HardCircuit(self._graph, prune(self._graph, mask) if pruned else mask, helps)

    def _ranked(self, helps: NDArray[np.float64], rank: str) -> NDArray[np.float64]:
        if rank not in ("absolute", "signed"):
            raise EdgewiseError(f"Edges are ranked by 'absolute' or 'signed' score, not {rank!r}.")
        if rank == "signed" and not self._has_direction:
            raise EdgewiseError(
                "These scores say how far an edge moves the prediction, and not whether it helps, so they have no "
                "signed ranking. Rank by 'absolute' score, or score a run by the method eap-ig or under logit-diff."
            )
        return np.abs(helps) if rank == "absolute" else helps


def node_values(circuit: SoftCircuit) -> NDArray[np.float64] | None:
    """Each source's score, if it is known."""
    graph = circuit._graph
    if circuit._nodes is not None or circuit._edges is not None or not circuit._has_direction:
        return circuit._nodes
    return np.bincount(graph.edge_sources, circuit._values, len(graph.sources)).astype(np.float64)


def helpfulness(circuit: SoftCircuit) -> NDArray[np.float64]:
    """Every edge's score, with the sign that is positive where the edge helps."""
    if circuit._edges is not None:
        raise EdgewiseError(f"This needs every edge's score, and only {len(circuit._edges)} chosen edges have one.")
    return circuit._values * circuit._sign


def helping_sign(metric: str) -> int:
    """The sign of the score of an edge that helps. Ablating it raises a divergence, and lowers any other metric."""
    return 1 if metric in DIVERGENCES else -1


@dataclass(frozen=True)
class Origin:
    """Which examples a block was scored on."""

    prompts: frozenset[Hashable] = frozenset()
    draws: frozenset[Hashable] = frozenset()
    """Identifies the random draws of generated examples. Empty for the rows of a list."""

    @staticmethod
    def of_all(origins: Iterable["Origin"]) -> "Origin":
        parts = list(origins)
        prompts = frozenset().union(*(part.prompts for part in parts))
        return Origin(prompts, frozenset().union(*(part.draws for part in parts)))

    def overlaps(self, other: "Origin") -> bool:
        """Separate draws are independent even if they give the same prompt, as they often do in a small task."""
        if self.draws and other.draws:
            return not self.draws.isdisjoint(other.draws)
        return not self.prompts.isdisjoint(other.prompts)


@dataclass(frozen=True, eq=False)
class Blocks:
    """The mean scores of disjoint, independent blocks of examples. No block is empty.

    On a large graph they are `CompactBlocks`, whose `scores` are a sample. So take chosen edges by `at`.
    """

    scores: NDArray[np.float32]
    """[block, edge]"""
    counts: NDArray[np.int64]
    """[block]: how many examples each mean is over."""
    origins: Sequence[Origin] = ()
    """One for each block. If there are none, the examples are assumed to be in no other sample."""
    profiles: NDArray[np.float32] | None = None
    """For Fisher scores, [block, edge]: the mean of its examples' profiles, which `shared` is made from."""
    nodes: NDArray[np.float32] | None = None
    """[block, source], if each source was scored as a whole, because its edges' scores do not add up."""
    neurons: NDArray[np.float32] | None = None
    """[block, neuron], if they were scored."""

    @staticmethod
    def from_sums(
        sums: NDArray[np.floating],
        counts: NDArray[np.int64],
        profiles: NDArray[np.floating] | None = None,
        nodes: NDArray[np.floating] | None = None,
        neurons: NDArray[np.floating] | None = None,
    ) -> "Blocks":
        """Empty blocks are left out."""
        filled = counts > 0

        def means(of: NDArray[np.floating]) -> NDArray[np.float32]:
            return (of[filled] / counts[filled, None]).astype(np.float32)

        others = (None if each is None else means(each) for each in (profiles, nodes, neurons))
        return Blocks(means(sums), counts[filled], (), *others)

    @staticmethod
    def from_tensors(tensors: Mapping[str, NDArray[Any]]) -> "Blocks":
        return Blocks(tensors["scores"], tensors["counts"], (), *map(tensors.get, ("profiles", "nodes", "neurons")))

    def tensors(self) -> dict[str, NDArray[Any]]:
        named = {"profiles": self.profiles, "nodes": self.nodes, "neurons": self.neurons}
        present = {name: tensor for name, tensor in named.items() if tensor is not None}
        return {"scores": self.scores, "counts": self.counts, **present}

    @property
    def n(self) -> int:
        return int(self.counts.sum())

    @property
    def n_edges(self) -> int:
        return int(self.scores.shape[1])

    @property
    def sampled(self) -> "Blocks":
        """With `mean` over the same edges as `scores`, which here are all."""
        return self

    def mean(self) -> NDArray[np.float64]:
        """The soft circuit: the mean over all examples."""
        return np.asarray(self.counts / self.n @ self.scores, dtype=np.float64)

    def at(self, edges: Indices) -> "Blocks":
        return Blocks(self.scores[:, edges], self.counts)

    def with_scores(self, edges: Indices, scores: NDArray[np.float32]) -> "Blocks":
        changed = self.scores.copy()
        changed[:, edges] = scores
        return replace(self, scores=changed)

    def __neg__(self) -> "Blocks":
        nodes, neurons = (None if each is None else -each for each in (self.nodes, self.neurons))
        return replace(self, scores=-self.scores, nodes=nodes, neurons=neurons)

    def by_node(self, graph: Graph) -> NDArray[np.float64] | None:
        """[block, source]: each source's score. None for Fisher scores that were stored without their nodes'."""
        if self.nodes is not None:
            return self.nodes.astype(np.float64)
        if self.profiles is not None:
            return None
        return np.array([np.bincount(graph.edge_sources, row, len(graph.sources)) for row in self.scores], np.float64)

    def node_mean(self) -> NDArray[np.float64] | None:
        """The mean of `nodes` over all examples."""
        return None if self.nodes is None else np.asarray(self.counts / self.n @ self.nodes, dtype=np.float64)

    def of_neurons(self) -> "Blocks":
        """The same blocks, with the neurons' scores in place of the edges'."""
        assert self.neurons is not None
        return Blocks(self.neurons, self.counts, self.origins)

    def only(self, chosen: NDArray[Any] | slice) -> "Blocks":
        """Some of the blocks, by a mask, their numbers or a slice."""
        origins = [self.origins[i] for i in np.arange(len(self.counts))[chosen]] if self.origins else ()
        others = (None if each is None else each[chosen] for each in (self.profiles, self.nodes, self.neurons))
        return Blocks(self.scores[chosen], self.counts[chosen], origins, *others)

    def joined(self, groups: Iterable[NDArray[Any] | slice]) -> "Blocks":
        """Merge each group of blocks into one block."""
        parts = list(map(self.only, groups))
        scores, counts = np.array([part.mean() for part in parts], np.float32), np.array([part.n for part in parts])
        origins = [Origin.of_all(part.origins) for part in parts] if self.origins else ()
        profiles = [part.counts / part.n @ part.profiles for part in parts if part.profiles is not None]
        nodes = None if self.nodes is None else np.array([part.node_mean() for part in parts], np.float32)
        neurons = None if self.neurons is None else np.array([part.of_neurons().mean() for part in parts], np.float32)
        return Blocks(scores, counts, origins, np.array(profiles, np.float32) if profiles else None, nodes, neurons)


def mean_circuit(samples: Sequence[Blocks], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """The weighted sum of the samples' means, of which only one is in memory at a time."""
    total = np.zeros(samples[0].n_edges)
    for blocks, weight in zip(samples, weights, strict=True):
        total += weight * blocks.mean()
    return total


@dataclass(frozen=True, eq=False)
class ExampleScores:
    """A row for each of some examples of one subtask. All scores of 10,000 on 720,000 edges would take 29 GB."""

    indices: Indices
    """[example]: its number in the subtask, in rising order."""
    totals: NDArray[np.float32]
    """[example, source]: each source's score. Where edges were chosen, [example, edge]."""
    sketches: NDArray[np.float16] | None = None
    """[example, bucket]: a sketch of its profile. The product of two is about that of the two profiles."""
    texts: Sequence[Sequence[str]] = ()
    """The prompt and the answer of each, once they are known."""

    @staticmethod
    def from_tensors(tensors: Mapping[str, NDArray[Any]], texts: Sequence[Sequence[str]] = ()) -> "ExampleScores":
        return ExampleScores(tensors["indices"], tensors["totals"], tensors.get("sketches"), texts)

    def tensors(self) -> dict[str, NDArray[Any]]:
        sketches = {} if self.sketches is None else {"sketches": self.sketches}
        return {"indices": self.indices, "totals": self.totals, **sketches}

    @staticmethod
    def joined(parts: Sequence["ExampleScores"]) -> "ExampleScores":
        """The rows of one or more parts, in the order that they are given."""
        tensors = [part.tensors() for part in parts]
        shared = {
            name: np.concatenate([each[name] for each in tensors]) for name in set.intersection(*map(set, tensors))
        }
        return ExampleScores.from_tensors(shared, [text for part in parts for text in part.texts])


@dataclass(frozen=True, eq=False)
class PositionSums:
    """Scores by position, summed over some pairs. A pair that has no token at a position adds nothing there."""

    names: Sequence[str]
    edges: NDArray[np.float32]
    """[position, edge]"""
    nodes: NDArray[np.float32]
    """[block, position, source]: each source's score, which noise is judged from."""
    counts: NDArray[np.int64]
    """[block]: how many pairs each block has."""

    @staticmethod
    def total(parts: Iterable["PositionSums"], names: Sequence[str]) -> "PositionSums":
        """The sum of `parts`, each of which has some of the positions `names`."""
        first, *_ = parts = list(parts)
        edges = np.zeros((len(names), first.edges.shape[1]), np.float32)
        counts = np.zeros(max(len(part.counts) for part in parts), np.int64)  # a part stops at its last filled block
        nodes = np.zeros((len(counts), len(names), first.nodes.shape[2]), np.float32)
        for part in parts:
            rows = list(map(names.index, part.names))
            edges[rows] += part.edges
            nodes[: len(part.nodes), rows] += part.nodes
            counts[: len(part.counts)] += part.counts
        return PositionSums(names, edges, nodes, counts)

    def mean_edges(self) -> NDArray[np.float64]:
        return np.asarray(self.edges / self.counts.sum(), np.float64)

    def node_blocks(self) -> Blocks:
        """Each block's mean scores, as [block, position × source]."""
        return Blocks.from_sums(self.nodes.reshape(len(self.nodes), -1), self.counts)
