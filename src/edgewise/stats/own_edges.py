"""What the knockouts test: which pairs of subtasks, and the edges that one seems to need and the other does not.

    share of an edge = its score over the sum of all, in each block
    A's own edges    = the largest of (its median share in A − ratio · its mean share in B), where that is above 0

The median passes over an edge that only one of A's examples uses, and the mean over one that any of B's does. This only
chooses edges. Whether they matter is tested by knocking them out, on other examples.

The first search has a ratio of 3. Where its sets do little harm, a lower ratio adds the edges that both use but
A leans on more. Where they harm both subtasks, a higher one leaves out the edges that any task needs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import minimum_spanning_tree

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import top_edges

OWN_EDGES = 100
MOST_FOR_ALL_PAIRS = 12
FIRST_RATIO, LOW_RATIO, HIGH_RATIO = 3, 1.5, 30


@dataclass(frozen=True, eq=False)
class Shares:
    """Each edge's share of a subtask's scores."""

    median: NDArray[np.floating]
    mean: NDArray[np.floating]

    @staticmethod
    def of(scores: NDArray[np.floating], are_divergences: bool) -> "Shares":
        """From [block, edge]. A divergence grows as the square of an edge's effect, so any other score is squared."""
        sizes = np.abs(scores, dtype=np.float64) ** (1 if are_divergences else 2)
        totals = sizes.sum(1, keepdims=True)
        shares = (sizes / np.where(totals > 0, totals, 1)).astype(np.float32)
        return Shares(np.median(shares, 0), shares.mean(0))

    def excess_over(self, other: "Shares", ratio: float) -> NDArray[np.floating]:
        return self.median - ratio * other.mean


def own_edges(a: Shares, b: Shares, ratio: float) -> Indices:
    """Those of `a`, largest first."""
    excess = a.excess_over(b, ratio)
    chosen = np.flatnonzero(top_edges(excess, OWN_EDGES) & (excess > 0))
    return chosen[np.argsort(-excess[chosen], kind="stable")]


def pairs_to_test(subtasks: Sequence[Shares]) -> set[tuple[int, int]]:
    """Every pair of a few subtasks. For more, the joins of a tree that goes by the likeness of their scores."""
    if len(subtasks) <= MOST_FOR_ALL_PAIRS:
        return set(combinations(range(len(subtasks)), 2))
    joins = np.transpose(minimum_spanning_tree(np.triu(_distances(subtasks))).nonzero())
    return {(min(pair), max(pair)) for pair in joins.tolist()}


def least_alike(subtasks: Sequence[Shares], groups: Iterable[Sequence[int]]) -> set[tuple[int, int]]:
    """Each subtask, with the one of its group whose scores are least like its own."""
    distances = _distances(subtasks)
    pairs = ((a, max(group, key=distances[a].__getitem__)) for group in groups if len(group) > 1 for a in group)
    return {(min(pair), max(pair)) for pair in pairs}


def _distances(subtasks: Sequence[Shares]) -> NDArray[np.float64]:
    """2 minus the correlation of the shares' fourth roots, since SciPy reads a distance of 0 as no link."""
    profiles = np.array([each.mean for each in subtasks]) ** 0.25
    profiles -= profiles.mean(1, keepdims=True)
    profiles /= np.maximum(np.linalg.norm(profiles, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    return (2 - (profiles @ profiles.T).astype(np.float64)) * (1 - np.eye(len(profiles)))
