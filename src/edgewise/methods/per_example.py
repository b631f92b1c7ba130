"""Reducing each example's edge scores to what is kept of them: a score for each source, and a sketch of its profile.

The sketch is a count sketch. Each edge gets a random sign, and is added to the bucket `edge mod 4096`. The product of
two sketches is then an unbiased estimate of the product of the two profiles, with a standard error of about 1/64. It is
far smaller for two profiles that are alike, and there is none on a graph with fewer edges than buckets.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgewise.circuits.blocks import ExampleScores
from edgewise.circuits.graph import Graph, Indices
from edgewise.engine.pairs import Pair

BUCKETS = 4096


class ExampleCollector:
    """Takes the scores of batch after batch. With `columns`, those of the scores are kept in place of totals."""

    def __init__(self, graph: Graph, columns: Indices | None = None) -> None:
        self._graph, self._columns = graph, columns
        self._indices: list[int] = []
        self._totals: list[NDArray[np.float32]] = []
        self._sketches: list[NDArray[np.float32]] = []

    def add(self, pairs: Sequence[Pair], scores: Tensor, profiles: Tensor | None, nodes: Tensor | None) -> None:
        self._indices += [pair.index for pair in pairs]
        if self._columns is None and nodes is not None:
            totals = nodes
        elif self._columns is None:
            sources = torch.from_numpy(self._graph.edge_sources).to(scores.device)
            totals = scores.new_zeros(len(pairs), len(self._graph.sources)).index_add_(1, sources, scores)
        else:
            totals = scores[:, torch.from_numpy(self._columns).to(scores.device)]
        self._totals.append(totals.float().cpu().numpy())
        if profiles is not None:
            self._sketches.append(sketch_of(profiles).float().cpu().numpy())

    def result(self) -> ExampleScores:
        """Under joint-kl an example has a pair for each of its samples, and its row is their mean."""
        indices, samples = np.unique(self._indices, return_counts=True)
        order = np.argsort(self._indices, kind="stable")

        def by_example(batches: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
            rows = np.concatenate(batches)[order]
            if len(rows) == len(indices):
                return rows
            return np.asarray(np.add.reduceat(rows, samples.cumsum() - samples) / samples[:, None], np.float32)

        sketches = by_example(self._sketches).astype(np.float16) if self._sketches else None
        return ExampleScores(indices, by_example(self._totals), sketches)


def sketch_of(profiles: Tensor) -> Tensor:
    """From [row, edge] to [row, bucket]."""
    signed = profiles * torch.from_numpy(_signs(profiles.shape[1])).to(profiles.device)
    if signed.shape[1] <= BUCKETS:
        return signed
    rounds, rest = divmod(signed.shape[1], BUCKETS)
    sketches = signed[:, : rounds * BUCKETS].unflatten(1, (rounds, BUCKETS)).sum(1)
    sketches[:, :rest] += signed[:, rounds * BUCKETS :]
    return sketches


@lru_cache(1)
def _signs(n_edges: int) -> NDArray[np.int8]:
    """Stored sketches depend on these. NumPy promises never to change the numbers that a RandomState gives."""
    return np.where(np.random.RandomState(0).random_sample(n_edges) < 0.5, 1, -1).astype(np.int8)
