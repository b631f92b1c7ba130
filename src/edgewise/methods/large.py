"""Adding up the scores of a large graph, batch by batch, with no vector over all edges for each block."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.circuits.compact import Half, added_by_half
from edgewise.circuits.graph import Graph, is_large
from edgewise.engine.pairs import Pair
from edgewise.models.tensors import Scores


def by_source(scores: Float[Tensor, "row edge"], graph: Graph) -> Float[Tensor, "row source"]:
    """The sum over the edges out of each source. On a large graph, an index for each edge would cost the most."""
    sums = scores.new_zeros(len(scores), len(graph.sources))
    if not is_large(graph.n_edges):
        return sums.index_add_(1, torch.from_numpy(graph.edge_sources).to(scores.device), scores)
    for edges, destinations, sources in graph.bundles:
        sums[:, sources] += scores[:, edges].unflatten(1, (len(destinations), -1)).sum(1)
    return sums


class HalvesCollector:
    """Takes the scores of batch after batch, and keeps each subtask's halves (circuits/compact.py)."""

    def __init__(self) -> None:
        self._halves = defaultdict[str, list[Half]](list)

    def add(self, pairs: Sequence[Pair], scores: Scores) -> None:
        for name, parity in dict.fromkeys((pair.subtask, pair.block % 2) for pair in pairs):
            blocks = np.array(
                [pair.block if (pair.subtask, pair.block % 2) == (name, parity) else -1 for pair in pairs]
            )
            numbers, counts = np.unique(blocks[blocks >= 0], return_counts=True)
            weights = torch.as_tensor((numbers[:, None] == blocks) / counts[:, None]).to(scores)
            half = Half.of((weights @ scores).float().cpu().numpy(), numbers, counts)
            self._halves[name] = added_by_half([*self._halves[name], half])

    def result(self, subtask: str, samples: int) -> list[Half]:
        """Each example gave as many pairs as there are `samples`."""
        return [replace(half, counts=half.counts // samples) for half in self._halves[subtask]]
