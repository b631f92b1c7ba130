"""One checkpoint's scores, in the form in which they are compared with another's on the same examples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgewise.circuits.graph import Graph
from edgewise.circuits.soft import NO_NODE_SCORES
from edgewise.errors import EdgewiseError
from edgewise.stats.overlap import overlapping_pairs
from edgewise.stats.subtasks import Floats, Subtasks, blocks_of, pool, probabilities


@dataclass(frozen=True, eq=False)
class NodeBlocks:
    """Each node's score in each independent block of examples, over all subtasks."""

    scores: Floats
    """[block, node]: the size of the node's score, which is that of all the edges out of it together."""
    weights: Floats
    """[block]: its share of the whole task."""

    @staticmethod
    def of(subtasks: Subtasks, graph: Graph) -> "NodeBlocks":
        subtasks = independent(subtasks)
        rows = [nodes for each in subtasks if (nodes := each.blocks.by_node(graph)) is not None]
        if len(rows) < len(subtasks):
            raise EdgewiseError(NO_NODE_SCORES)
        return NodeBlocks(np.abs(np.concatenate(rows)), block_weights(subtasks))

    @cached_property
    def shares(self) -> Floats:
        """Each node's share of all nodes' scores. It is taken within each block, so that no one block dominates."""
        totals = self.scores.sum(axis=1, keepdims=True)
        return np.asarray(self.weights @ (self.scores / np.where(totals > 0, totals, 1)))


def independent(subtasks: Subtasks) -> Subtasks:
    """Subtasks that have rows in common are pooled, which puts such rows into one block."""
    return [pool(subtasks, "all")] if any(overlapping_pairs(blocks_of(subtasks))) else subtasks


def block_weights(subtasks: Subtasks) -> Floats:
    """The share of the whole task in each block, subtask by subtask."""
    weighted = zip(probabilities(subtasks), blocks_of(subtasks), strict=True)
    return np.concatenate([weight * blocks.counts / blocks.n for weight, blocks in weighted])
