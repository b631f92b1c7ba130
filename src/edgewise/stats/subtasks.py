"""A subtask's scores, and pools of subtasks. A pool's circuit is the weighted mean c = Σ w_s c_s / Σ w_s.

No example may count twice.
Two samples with examples in common have noise in common, which would look like similarity. So each gives up some
blocks, until they share no example. Where too few blocks would be left, the pair gets no figure.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from edgewise.circuits.graph import Graph
from edgewise.circuits.hard import Mask
from edgewise.circuits.soft import Blocks, Origin
from edgewise.errors import EdgewiseError
from edgewise.stats.estimates import Floats

MOST_BLOCKS = 20
"""More blocks than this narrow an interval by under 7%, and each costs two rankings."""

LEAST_KEPT = 0.25
"""A figure from a smaller share of a sample's blocks would be too noisy to stand beside the others."""


@dataclass(frozen=True, eq=False)
class SubtaskScores:
    name: str
    blocks: Blocks
    weight: float = 1.0  # proportional to the subtask's probability
    labels: Mapping[str, int | float | str] = field(default_factory=dict)
    accuracy: float | None = None
    prompt_tokens: float = 0.0  # the mean length of its prompts
    counts: Mapping[str, Any] = field(default_factory=dict)  # of its examples and responses, for its row of a summary

    def __post_init__(self) -> None:
        if not (math.isfinite(self.weight) and self.weight > 0):
            raise EdgewiseError(f"Subtask {self.name!r} has the weight {self.weight}, which is not above 0.")
        if len(self.blocks.counts) == 0 or self.blocks.counts.min() < 1:
            raise EdgewiseError(f"Subtask {self.name!r} has no examples, or a block with none.")
        if not np.isfinite(self.blocks.scores).all():
            raise EdgewiseError(f"Subtask {self.name!r} has scores that are not finite.")

    def only(self, kept: Mask) -> "SubtaskScores":
        return replace(self, blocks=self.blocks.only(kept))


Subtasks = Sequence[SubtaskScores]


def blocks_of(subtasks: Subtasks) -> list[Blocks]:
    return [subtask.blocks for subtask in subtasks]


def probabilities(subtasks: Subtasks) -> Floats:
    weights = np.array([subtask.weight for subtask in subtasks], dtype=np.float64)
    return np.asarray(weights / weights.sum())


def median_n(subtasks: Subtasks) -> float:
    return float(np.median([subtask.blocks.n for subtask in subtasks]))


def check_partition(subtasks: Subtasks, graph: Graph) -> None:
    if not subtasks:
        raise EdgewiseError("There are no subtasks to analyse.")
    name, times = Counter(subtask.name for subtask in subtasks).most_common(1)[0]
    if times > 1:
        raise EdgewiseError(f"{times} subtasks are called {name!r}. Give each its own name.")
    check_edges(blocks_of(subtasks), graph.n_edges)


def check_edges(samples: Sequence[Blocks], n_edges: int | None = None) -> None:
    sizes = {blocks.scores.shape[1] for blocks in samples} | ({n_edges} if n_edges else set())
    if len(sizes) > 1:
        raise EdgewiseError(f"These scores belong to different graphs, of {sorted(sizes)} edges.")


def merge_blocks(blocks: Blocks, most: int = MOST_BLOCKS) -> Blocks:
    """The same examples in at most `most` blocks, assigned round-robin."""
    if len(blocks.counts) <= most:
        return blocks
    return blocks.joined(slice(i, None, most) for i in range(most))


def drop_constant_blocks(blocks: Blocks) -> Blocks:
    """A block whose scores are all equal says nothing about the order of edges."""
    varies = blocks.scores.min(axis=1) < blocks.scores.max(axis=1)
    return blocks if varies.all() else blocks.only(varies)


def pool(subtasks: Subtasks, name: str) -> SubtaskScores:
    """The union of subtasks. Its block b mixes their blocks b, so it has at most as many as the fewest of them."""
    if not subtasks:
        raise EdgewiseError(f"There are no subtasks to pool into {name!r}.")
    check_edges(blocks_of(subtasks))
    weights = probabilities(subtasks)
    fewest = min(len(subtask.blocks.counts) for subtask in subtasks)
    parts = [merge_blocks(subtask.blocks, fewest) for subtask in subtasks]
    counts = np.sum([part.counts for part in parts], axis=0)

    def mix(arrays: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        total = np.zeros(arrays[0].shape)
        for weight, part, values in zip(weights, parts, arrays, strict=True):
            # `stretch` keeps the pool's mean exact where the subtasks' blocks differ in relative size. It applies to
            # deviations only, so that every block still estimates the same mixture.
            stretch = (part.counts / part.n) / (counts / counts.sum())
            mean = part.counts / part.n @ values
            total += weight * (mean + stretch[:, None] * (values - mean))
        return total.astype(np.float32)

    profiles = [part.profiles for part in parts if part.profiles is not None]
    origins = list(map(Origin.of_all, zip(*(part.origins for part in parts if part.origins), strict=True)))
    nodes = [part.nodes for part in parts if part.nodes is not None]
    blocks = Blocks(mix([part.scores for part in parts]), counts, origins, mix(profiles) if profiles else None)
    blocks = replace(blocks, nodes=mix(nodes)) if len(nodes) == len(parts) else blocks
    accuracies = [subtask.accuracy for subtask in subtasks if subtask.accuracy is not None]
    return SubtaskScores(
        name,
        join_overlapping(blocks),
        weight=sum(subtask.weight for subtask in subtasks),
        labels={k: v for k, v in subtasks[0].labels.items() if all(s.labels.get(k) == v for s in subtasks)},
        accuracy=float(weights @ accuracies) if len(accuracies) == len(subtasks) else None,
        prompt_tokens=float(weights @ [subtask.prompt_tokens for subtask in subtasks]),
    )


def join_overlapping(blocks: Blocks) -> Blocks:
    """The same examples in independent blocks: any blocks that share an example become one."""
    count, labels = connected_components(_overlaps([blocks], [blocks]), directed=False)
    if count == len(blocks.counts):
        return blocks
    return blocks.joined([np.flatnonzero(labels == label) for label in range(count)])


def overlapping_pairs(samples: Sequence[Blocks]) -> Iterator[tuple[int, int, list[Mask] | None]]:
    """Each two samples that share examples, with their `disjoint_blocks`."""
    origins = [Origin.of_all(blocks.origins) for blocks in samples]
    for a, b in combinations(range(len(samples)), 2):
        if origins[a].overlaps(origins[b]):
            yield a, b, disjoint_blocks([samples[a]], [samples[b]])


def share_examples(left: Sequence[Blocks], right: Sequence[Blocks]) -> bool:
    ours, theirs = ([Origin.of_all(blocks.origins) for blocks in side] for side in (left, right))
    return any(a.overlaps(b) for a in ours for b in theirs)


def disjoint_blocks(left: Sequence[Blocks], right: Sequence[Blocks]) -> list[Mask] | None:
    """The blocks that each sample of `left` and then of `right` keeps, so that the sides share no example; or None.

    The choice is greedy: the sample that has kept the least takes the block that rules out the fewest on the other
    side. So two runs of the same examples get the even blocks of one and the odd blocks of the other.
    """
    across, sizes = _overlaps(left, right), np.array([len(blocks.counts) for blocks in (*left, *right)])
    conflicts = np.zeros((sizes.sum(),) * 2, dtype=bool)
    conflicts[: len(across), len(across) :] = across
    conflicts |= conflicts.T
    sample_of, n_conflicts = np.repeat(np.arange(len(sizes)), sizes), conflicts.sum(axis=1)
    kept, undecided = n_conflicts == 0, n_conflicts > 0
    while undecided.any():
        share_kept, candidates = np.bincount(sample_of, kept) / sizes, np.flatnonzero(undecided)
        chosen = candidates[np.lexsort((n_conflicts[candidates], share_kept[sample_of[candidates]]))[0]]
        dropped = conflicts[chosen] & undecided
        n_conflicts -= conflicts[dropped].sum(axis=0)
        kept[chosen], undecided[chosen], undecided[dropped] = True, False, False
    masks = np.split(kept, np.cumsum(sizes)[:-1])
    return masks if all(mask.mean() >= LEAST_KEPT for mask in masks) else None


def _overlaps(left: Sequence[Blocks], right: Sequence[Blocks]) -> Mask:
    """[block of `left`, block of `right`]"""
    ours, theirs = (
        [origin for blocks in side for origin in blocks.origins or [Origin()] * len(blocks.counts)]
        for side in (left, right)
    )
    return np.array([[a.overlaps(b) for b in theirs] for a in ours], dtype=bool)
