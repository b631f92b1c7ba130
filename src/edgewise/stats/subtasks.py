"""A subtask's scores, and pools of subtasks. A pool's circuit is the weighted mean c = Σ w_s c_s / Σ w_s.

No example may count twice.
Two samples with examples in common have noise in common, which would look like similarity. So each gives up some
blocks, until they share no example. Where too few blocks would be left, the pair gets no figure.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from edgewise.circuits.compact import CompactBlocks, in_common_terms
from edgewise.circuits.graph import Graph
from edgewise.circuits.hard import Mask
from edgewise.circuits.soft import Blocks, Origin
from edgewise.errors import EdgewiseError
from edgewise.progress import steps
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
Pair = tuple[int, int]
Overlaps = Mapping[Pair, list[Mask] | None]
"""Each two samples that share examples, with their `disjoint_blocks`."""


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
    """Without `n_edges` they need only hold as many, since a large graph's floor is nothing but a sample."""
    sizes = {n_edges, *(each.n_edges for each in samples)} if n_edges else {each.scores.shape[1] for each in samples}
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

    def mix(arrays: Sequence[NDArray[np.floating]]) -> NDArray[np.float32]:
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
    if len(compact := [part for part in parts if isinstance(part, CompactBlocks)]) == len(parts):
        halves, mixtures = in_common_terms(compact)
        blocks = CompactBlocks.of(blocks, halves, mix(mixtures))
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
    count, labels = connected_components(_overlaps([blocks]), directed=False)
    if count == len(blocks.counts):
        return blocks
    return blocks.joined([np.flatnonzero(labels == label) for label in range(count)])


def overlapping_pairs(samples: Sequence[Blocks]) -> Overlaps:
    overlaps, bounds = _overlaps(samples), np.cumsum([0, *(len(blocks.counts) for blocks in samples)])
    rows = [slice(*ends) for ends in pairwise(bounds)]
    by_sample = np.logical_or.reduceat(np.logical_or.reduceat(overlaps, bounds[:-1], 0), bounds[:-1], 1)
    found, choices = {}, dict[Hashable, list[Mask] | None]()
    for a, b in steps(np.argwhere(np.triu(by_sample, 1)).tolist(), "Separating subtasks that share examples"):
        across = overlaps[rows[a], rows[b]]
        if (pattern := (across.shape, across.tobytes())) not in choices:
            choices[pattern] = _without_conflicts(across, across.shape)
        found[a, b] = choices[pattern]
    return found


class Separated(NamedTuple):
    """Pairs that keep the same blocks, as all wordings of the same facts do. They are measured together."""

    parts: list[tuple[int, Mask]]
    """A sample's number, and the blocks that it keeps."""
    places: dict[Pair, Pair]
    """For each pair of samples, the numbers of its two parts."""


def separated(overlaps: Overlaps, description: str) -> Iterator[Separated]:
    by_blocks = defaultdict[Hashable, list[Pair]](list)
    for pair, kept in overlaps.items():
        if kept:
            by_blocks[kept[0].tobytes(), kept[1].tobytes()].append(pair)
    # With a single group, the loops of whatever measures it are the ones that can show progress.
    for pairs in steps(by_blocks.values(), description) if len(by_blocks) > 1 else by_blocks.values():
        numbers, masks = dict[Pair, int](), overlaps[pairs[0]] or []
        places = {
            (a, b): (numbers.setdefault((a, 0), len(numbers)), numbers.setdefault((b, 1), len(numbers)))
            for a, b in pairs
        }
        yield Separated([(sample, masks[side]) for sample, side in numbers], places)


def share_examples(left: Sequence[Blocks], right: Sequence[Blocks]) -> bool:
    ours, theirs = ([Origin.of_all(blocks.origins) for blocks in side] for side in (left, right))
    return any(a.overlaps(b) for a in ours for b in theirs)


def disjoint_blocks(left: Sequence[Blocks], right: Sequence[Blocks]) -> list[Mask] | None:
    """The blocks that each sample of `left` and then of `right` keeps, so that the sides share no example; or None.

    The choice is greedy: the sample that has kept the least takes the block that rules out the fewest on the other
    side. So two runs of the same examples get the even blocks of one and the odd blocks of the other.
    """
    split = sum(len(blocks.counts) for blocks in left)
    across = _overlaps([*left, *right])[:split, split:]
    return _without_conflicts(across, [len(blocks.counts) for blocks in (*left, *right)])


def _without_conflicts(across: Mask, n_blocks: Sequence[int]) -> list[Mask] | None:
    """`across` is [block of the left, block of the right], and `n_blocks` has each sample's number of them."""
    sizes = np.array(n_blocks)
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


def _overlaps(samples: Sequence[Blocks]) -> Mask:
    """[block, block]: `Origin.overlaps` for every two blocks of the samples."""
    origins = [origin for blocks in samples for origin in blocks.origins or [Origin()] * len(blocks.counts)]
    are_drawn = np.array([bool(origin.draws) for origin in origins])
    by_prompts = _intersect(origin.prompts if not are_drawn.all() else () for origin in origins)
    return np.where(np.outer(are_drawn, are_drawn), _intersect(origin.draws for origin in origins), by_prompts)


def _intersect(sets: Iterable[Iterable[Hashable]]) -> Mask:
    """[set, set]: whether two have a member in common."""
    numbers, members, ends = dict[Hashable, int](), list[int](), [0]
    for each in sets:
        members += [numbers.setdefault(member, len(numbers)) for member in each]
        ends.append(len(members))
    if len(members) == len(numbers):  # no member occurs twice
        return np.diag(np.diff(ends) > 0)
    holds = csr_array((np.ones(len(members), bool), members, ends))
    return np.asarray((holds @ holds.T).toarray())
