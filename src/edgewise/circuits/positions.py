"""Scores by token position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgewise.circuits.blocks import Blocks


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
        nodes = np.zeros((len(first.nodes), len(names), first.nodes.shape[2]), np.float32)
        for part in parts:
            rows = list(map(names.index, part.names))
            edges[rows] += part.edges
            nodes[:, rows] += part.nodes
        return PositionSums(names, edges, nodes, np.sum([part.counts for part in parts], axis=0))

    def mean_edges(self) -> NDArray[np.float64]:
        return np.asarray(self.edges / self.counts.sum(), np.float64)

    def node_blocks(self) -> Blocks:
        """Each block's mean scores, as [block, position × source]."""
        return Blocks.from_sums(self.nodes.reshape(len(self.nodes), -1), self.counts)
