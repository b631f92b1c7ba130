"""The scores of a large graph, where a vector over all edges for every block would take gigabytes for each subtask.

    a fixed sample of edges    each block's scores and profile. Likeness is a correlation, which a sample estimates.
    every edge                 the mean of the even blocks, which choose edges for the knockouts, and of the odd ones.
    each half's largest edges  each of its blocks' scores, for medians and standard errors.

So a soft circuit is exact. At an edge that is not among its largest, each block of a half is taken to have the half's
mean. That loses only how a small edge varies between blocks. No example of one half has any effect on the other.

All three parts can be added to, so a run is scored, resumed and grown batch by batch, as any other is.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from edgewise.circuits.graph import Graph, Indices, is_large
from edgewise.circuits.hard import top_edges
from edgewise.circuits.soft import Blocks
from edgewise.errors import EdgewiseError

SAMPLED_EDGES = 2**19
"""A correlation over so many edges has a standard error of at most 0.0014."""
LARGEST_EDGES = 2**16

_HALVES = "even", "odd"
_STORED = "mean", "edges", "scores"


def sampled_edges(n_edges: int) -> Indices | slice:
    """Those that `Blocks.scores` holds. On a graph that is not large, that is all of them."""
    return _one_of_each_stretch(n_edges, SAMPLED_EDGES) if is_large(n_edges) else slice(None)


def n_sampled(n_edges: int) -> int:
    return SAMPLED_EDGES if is_large(n_edges) else n_edges


@lru_cache(2)
def _one_of_each_stretch(n_edges: int, size: int) -> Indices:
    """Stored scores depend on these. NumPy promises never to change the numbers that a RandomState gives."""
    bounds = np.arange(size + 1) * n_edges // size
    return np.asarray(bounds[:-1] + (np.random.RandomState(1).random_sample(size) * np.diff(bounds)).astype(np.int64))


@dataclass(frozen=True, eq=False)
class Half:
    """A subtask's blocks of even number, or those of odd number."""

    mean: NDArray[np.float32]
    """[edge]: over all their examples."""
    edges: Indices
    """Those that have the largest share of any of the blocks, in rising order."""
    scores: NDArray[np.float32]
    """[block, one of `edges`]"""
    numbers: Indices
    counts: Indices

    @staticmethod
    def of(scores: NDArray[np.float32], numbers: Indices, counts: Indices) -> "Half":
        """From [block, edge]."""
        mean = scores[0] if len(scores) == 1 else (counts / counts.sum()).astype(np.float32) @ scores
        edges = _largest(scores)
        return Half(mean, edges, scores[:, edges], numbers, counts)

    def at(self, edges: Indices) -> NDArray[np.float32]:
        """[block, one of `edges`]"""
        places = np.searchsorted(self.edges, edges).clip(max=len(self.edges) - 1)
        return np.where(self.edges[places] == edges, self.scores[:, places], self.mean[edges])

    def __add__(self, later: "Half") -> "Half":
        numbers, edges = np.union1d(self.numbers, later.numbers), np.union1d(self.edges, later.edges)
        counts, sums = np.zeros(len(numbers), np.int64), np.zeros((len(numbers), len(edges)))
        for part in self, later:
            rows = np.searchsorted(numbers, part.numbers)
            counts[rows] += part.counts
            sums[rows] += part.counts[:, None] * part.at(edges)
        scores, mean = (sums / counts[:, None]).astype(np.float32), later.mean - self.mean
        mean *= float(later.counts.sum() / counts.sum())
        mean += self.mean
        kept = _largest(scores)
        return Half(mean, edges[kept], scores[:, kept], numbers, counts)

    def with_scores(self, edges: Indices, scores: NDArray[np.float32]) -> "Half":
        kept, mean = np.union1d(self.edges, edges), self.mean.copy()
        by_block = self.at(kept)
        by_block[:, np.searchsorted(kept, edges)], mean[edges] = scores, Blocks(scores, self.counts).mean()
        return replace(self, mean=mean, edges=kept, scores=by_block)


def _largest(scores: NDArray[np.float32]) -> Indices:
    shares = np.abs(scores)
    shares /= shares.sum(1, keepdims=True).clip(min=np.finfo(np.float32).tiny)
    return np.flatnonzero(top_edges(shares.max(0) if len(shares) > 1 else shares[0], LARGEST_EDGES))


def added_by_half(parts: Iterable[Half]) -> list[Half]:
    """The sum of the parts that hold even blocks, and of those that hold odd ones."""
    halves: dict[int, Half] = {}
    for part in parts:
        parity = int(part.numbers[0] % 2)
        halves[parity] = halves[parity] + part if parity in halves else part
    return [halves[parity] for parity in sorted(halves)]


@dataclass(frozen=True, eq=False)
class CompactBlocks(Blocks):
    """`scores` and `profiles` hold the sampled edges alone. `mean` and `at` answer for any edge."""

    halves: Sequence[Half] = field(kw_only=True)
    mixture: NDArray[np.floating] = field(kw_only=True)
    """[block, block of the halves]: what each block is made of, so that joining or pooling blocks copies no half."""

    @staticmethod
    def of(sampled: Blocks, halves: Sequence[Half], mixture: NDArray[np.floating] | None = None) -> "CompactBlocks":
        """With no `mixture`, the blocks are those of the halves, in order of number."""
        if mixture is None:
            numbers = np.concatenate([half.numbers for half in halves])
            mixture = np.eye(len(numbers))[np.argsort(numbers)]
        return CompactBlocks(**vars(sampled), halves=halves, mixture=mixture)

    @property
    def n_edges(self) -> int:
        return len(self.halves[0].mean)

    @property
    def sample(self) -> Indices:
        """The edge of each column of `scores`."""
        return _one_of_each_stretch(self.n_edges, self.scores.shape[1])

    @property
    def sampled(self) -> Blocks:
        return Blocks(**{each.name: getattr(self, each.name) for each in fields(Blocks)})

    @property
    def knows_mean(self) -> bool:
        """Whether each half counts whole or not at all."""
        return all(np.allclose(own / half.counts, own.sum() / half.counts.sum(), 1e-4, 0) for half, own in self._used())

    def mean(self) -> NDArray[np.float64]:
        if not self.knows_mean:
            raise EdgewiseError("On a graph this large, a run keeps the mean of its even and of its odd blocks only.")
        total = np.zeros(self.n_edges)
        for half, weights in self._used():
            total += float(weights.sum()) * half.mean
        return total

    def largest_edges(self) -> Indices:
        return np.unique(np.concatenate([half.edges for half, _ in self._used()]))

    def at(self, edges: Indices) -> Blocks:
        stored = np.vstack([half.at(edges) for half in self.halves])
        return Blocks((self.mixture @ stored).astype(np.float32), self.counts)

    def only(self, chosen: NDArray[Any] | slice) -> "CompactBlocks":
        return CompactBlocks.of(self.sampled.only(chosen), self.halves, self.mixture[chosen])

    def joined(self, groups: Iterable[NDArray[Any] | slice]) -> "CompactBlocks":
        listed = list(groups)
        mixture = np.array([np.average(self.mixture[group], 0, self.counts[group]) for group in listed])
        return CompactBlocks.of(self.sampled.joined(listed), self.halves, mixture)

    def with_scores(self, edges: Indices, scores: NDArray[np.float32]) -> "CompactBlocks":
        _, in_sample, in_edges = np.intersect1d(self.sample, edges, return_indices=True)
        rows = self._by_half(self.mixture.argmax(0))
        halves = [half.with_scores(edges, scores[own]) for half, own in rows]
        return CompactBlocks.of(self.sampled.with_scores(in_sample, scores[:, in_edges]), halves)

    def __neg__(self) -> "CompactBlocks":
        return CompactBlocks.of(-self.sampled, self.halves, -self.mixture)

    def tensors(self) -> dict[str, NDArray[Any]]:
        named = ((_HALVES[half.numbers[0] % 2], half) for half in self.halves)
        return self.sampled.tensors() | {f"{name}.{key}": getattr(half, key) for name, half in named for key in _STORED}

    def _by_half(self, values: NDArray[Any]) -> Iterator[tuple[Half, NDArray[Any]]]:
        """From a value for each block of the halves."""
        ends = np.cumsum([len(half.counts) for half in self.halves])
        return zip(self.halves, np.split(values, ends[:-1]), strict=True)

    def _used(self) -> list[tuple[Half, NDArray[np.float64]]]:
        """The halves that the mean is made of, each with its blocks' weights in it."""
        return [(half, own) for half, own in self._by_half(self.counts / self.n @ self.mixture) if own.any()]


def stored_blocks(tensors: Mapping[str, NDArray[Any]]) -> Blocks:
    """From what `tensors` gave, compact or not, with the blocks' `numbers`."""
    blocks, numbers, halves = Blocks.from_tensors(tensors), tensors["numbers"], []
    for parity, name in enumerate(_HALVES):
        if f"{name}.mean" in tensors:
            mean, edges, scores = (tensors[f"{name}.{key}"] for key in _STORED)
            own = numbers % 2 == parity
            halves.append(Half(mean, edges, scores, numbers[own], blocks.counts[own]))
    return CompactBlocks.of(blocks, halves) if halves else blocks


def in_common_terms(samples: Sequence[CompactBlocks]) -> tuple[list[Half], list[NDArray[np.floating]]]:
    """The halves of all the samples, and each sample's `mixture` of those."""
    ends = np.cumsum([len(blocks.counts) for blocks in samples])
    mixtures = np.split(block_diag(*(blocks.mixture for blocks in samples)), ends[:-1])
    return [half for blocks in samples for half in blocks.halves], mixtures


def compacted(blocks: Blocks, graph: Graph) -> Blocks:
    """As they would be stored now. An earlier release kept every edge in every block, whatever the graph's size."""
    if not is_large(graph.n_edges) or blocks.scores.shape[1] < graph.n_edges:
        return blocks
    sample, numbers = sampled_edges(graph.n_edges), np.arange(len(blocks.counts))
    scores = blocks.scores[:, sample]
    profiles = (
        None if blocks.profiles is None else blocks.profiles[:, sample] * (graph.n_edges / scores.shape[1]) ** 0.5
    )
    nodes = None if (by_node := blocks.by_node(graph)) is None else by_node.astype(np.float32)
    sampled = replace(blocks, scores=scores, profiles=profiles, nodes=nodes)
    return CompactBlocks.of(
        sampled, [Half.of(blocks.scores[i::2], numbers[i::2], blocks.counts[i::2]) for i in numbers[:2]]
    )


def scores_bytes(n_edges: int, n_blocks: int, has_profiles: bool, every_edge: bool = True) -> int:
    """Of one subtask's scores. The floor needs only the sampled edges, and not `every_edge`."""
    by_block = 4 * n_blocks * (1 + has_profiles)
    if not is_large(n_edges):
        return by_block * n_edges
    of_halves = min(n_blocks, 2) * (4 * n_edges + 8 * LARGEST_EDGES) + 4 * n_blocks * LARGEST_EDGES
    return by_block * SAMPLED_EDGES + every_edge * of_halves
