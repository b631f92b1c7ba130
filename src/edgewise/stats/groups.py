"""Finding groups of examples that the model solves with one circuit. Sketches propose them, and knockouts decide.

1. Half of the examples are held out, in whole clusters, since the examples of one cluster are not independent.
2. k-means cuts the other half into small parts. Every example belongs to the part whose centre is nearest.
3. Parts are merged, the most alike first, until the held-out examples show a gap between every two.
4. Groups are merged until knockouts show every two to be different. There is a gap between any two wordings of a task.
5. Each group is cut in two wherever knockouts show its halves to be different. Look-alikes can have no gap.

For the gap, put each held-out cluster on the line through the two centres, with one centre at 0 and the other at 1.
Count those in three windows, each a third wide: around 0, around 1, and between them where the other half of the
clusters is sparsest. If they are one hump, of any shape, the middle window has at least as many as one of the others.
Two binomial tests must both show that it has fewer.

What sets the groups apart is chosen or fitted on one half of the examples too, and reported on the held-out half.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, stdtr

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask
from edgewise.circuits.soft import Blocks
from edgewise.records import IfPresent, Number, Record
from edgewise.stats.estimates import LEVEL, Estimate, Floats
from edgewise.stats.results import PairTest
from edgewise.stats.similarity import shared_circuits
from edgewise.stats.subtasks import SubtaskScores

Vectors = NDArray[np.float32]

MOST_GROUPS = 16
FEWEST_CLUSTERS = 5
"""With fewer held-out clusters in a group, not even an empty middle passes the binomial test."""
_BLOCKS, _COMPONENTS = 10, 48
_WINDOW = 1 / 3

_NODES_TRIED, _TYPICAL = 5, 3


class Separation(Record):
    """How two groups differ on held-out examples. Groups are numbered from 1."""

    groups: tuple[int, int]
    shared: Estimate
    gap_p: Number
    """The p-value against their being one hump."""
    distinct: bool
    knockouts: IfPresent[PairTest] = None  # version 0.2.0 had none

    @property
    def dissociation(self) -> Estimate:
        return self.knockouts.dissociation if self.knockouts else Estimate()


Separate = Callable[[Indices], Sequence[Separation]]
"""Tests the groups that it is given, by each example's group. An example that has 0 is in none."""


@dataclass(frozen=True, eq=False)
class Sample:
    sketches: Vectors
    """[example, bucket]"""
    clusters: Indices
    """Examples are independent of each other only if this differs."""
    held_out: Mask
    floor: Vectors
    """The sketches of ordinary text."""

    def centre(self, members: Mask) -> Vectors:
        """Held-out examples never count toward a centre."""
        return np.asarray(self.sketches[members & ~self.held_out].mean(0))


def hold_out(clusters: Indices, seed: int) -> Mask:
    """A random half of the clusters."""
    distinct = np.unique(clusters)
    return np.isin(clusters, np.random.default_rng(seed).permutation(distinct)[: len(distinct) // 2])


def find_groups(sample: Sample, seed: int, separate: Separate, count: int | None = None) -> Indices:
    """Each example's group, from 1 for the largest. With a `count`, there are that many whether or not they differ."""
    if count:
        return largest_first(_nearest_parts(_directions(sample), count, seed))
    groups = _merged(parts_with_gaps(sample, seed), separate)
    uncut, was_cut = list(range(1, groups.max() + 1)), False
    while uncut and groups.max() < MOST_GROUPS:
        halves = cut_in_two(sample, groups == (number := uncut.pop()), seed)
        if halves.max() == 2 and separate(halves)[0].distinct:
            groups, was_cut = np.where(halves == 2, groups.max() + 1, groups), True
            uncut += [number, int(groups.max())]
    return _merged(largest_first(groups), separate) if was_cut else groups


def parts_with_gaps(sample: Sample, seed: int) -> Indices:
    n_clusters = len(np.unique(sample.clusters[~sample.held_out]))
    labels = _nearest_parts(sample, int(np.clip(n_clusters // 4, 1, MOST_GROUPS)), seed)
    passed: set[tuple[int, int]] = set()
    while True:
        for a, b in _most_alike_first(sample, labels):
            if (a, b) not in passed and gap_p_value(sample, labels == a, labels == b) > LEVEL:
                labels = np.where((labels == a) | (labels == b), labels.max() + 1, labels)
                break
            passed.add((a, b))
        else:
            return largest_first(labels)


def cut_in_two(sample: Sample, members: Mask, seed: int) -> Indices:
    """1 or 2 for each of `members`, and 0 for the other examples."""
    own = Sample(sample.sketches[members], sample.clusters[members], sample.held_out[members], sample.floor)
    halves = np.zeros(len(members), np.int64)
    halves[members] = largest_first(_nearest_parts(_directions(own), 2, seed))
    return halves


def placed_by_knockouts(
    sample: Sample,
    groups: Indices,
    separations: Sequence[Separation],
    needs_first: Callable[[Indices, Separation], Floats],
) -> Indices:
    """Where two distinct groups have no gap between them, each example goes to the one whose edges it needs.

    The groups must have been tested before this, since they now differ by construction.
    """
    placed = groups.copy()
    for pair in sorted(separations, key=lambda pair: -(pair.gap_p or 0)):
        (first, second), members = pair.groups, np.isin(placed, pair.groups)
        if pair.distinct and (pair.gap_p or 0) > LEVEL:
            needs, chose = needs_first(placed, pair), ~sample.held_out[members]
            threshold = np.mean([np.median(needs[placed[members] == number]) for number in pair.groups])
            if 0 < (needs[chose] > threshold).mean() < 1:
                placed[members] = np.where(needs > threshold, first, second)
    return placed


def separation(
    sample: Sample, groups: Indices, numbers: tuple[int, int], test: PairTest, is_different: bool, alpha: float | None
) -> Separation:
    """With an `alpha`, the likeness of the two groups' scores must also be surely below it."""
    first, second = (groups == number for number in numbers)
    shared, gap_p = _shared(sample, first, second), gap_p_value(sample, first, second)
    distinct = is_different and (alpha is None or (shared.high or 0) < alpha)
    return Separation(groups=numbers, shared=shared, gap_p=gap_p, distinct=distinct, knockouts=test)


def largest_first(labels: Indices) -> Indices:
    """The same groups, numbered from 1."""
    _, firsts, numbers, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    return np.asarray(np.argsort(np.lexsort([firsts, -sizes]))[numbers] + 1)


def _merged(groups: Indices, separate: Separate) -> Indices:
    """A group is merged once in a round, with the one that it differs from least, and is then tested again."""
    while groups.max() > 1 and (close := [pair for pair in separate(groups) if not pair.distinct]):
        merged: set[int] = set()
        for pair in sorted(close, key=lambda pair: pair.dissociation.value or 0):
            if merged.isdisjoint(pair.groups):
                groups = np.where(groups == pair.groups[1], pair.groups[0], groups)
                merged.update(pair.groups)
        groups = largest_first(groups)
    return groups


def _directions(sample: Sample) -> Sample:
    """Only the direction in which each example lies from the centre, so that a few far ones do not get a part."""
    centred = sample.sketches - sample.sketches[~sample.held_out].mean(0)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    return replace(sample, sketches=centred / np.where(lengths > 0, lengths, 1))


def k_means(points: NDArray[np.floating], count: int, seed: int) -> Indices:
    """There are fewer than `count` parts if there are fewer distinct points."""
    from sklearn.cluster import KMeans

    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns of just that
        return np.asarray(KMeans(min(count, points.shape[0]), n_init=10, random_state=seed).fit_predict(points))


def principal_components(points: Vectors, count: int, seed: int) -> Floats:
    from sklearn.utils.extmath import randomized_svd

    left, sizes, _ = randomized_svd(points - points.mean(0), min(count, *points.shape), random_state=seed)
    return np.asarray(left * sizes, np.float64)


def _nearest_parts(sample: Sample, count: int, seed: int) -> Indices:
    points = sample.sketches[~sample.held_out]
    found = k_means(principal_components(points, _COMPONENTS, seed), count, seed)
    centres = np.array([points[found == part].mean(0) for part in np.unique(found)])
    labels = np.argmax(sample.sketches @ centres.T - (centres**2).sum(1) / 2, axis=1)
    labels[~sample.held_out] = np.unique(found, return_inverse=True)[1]
    return np.asarray(labels)


def _most_alike_first(sample: Sample, labels: Indices) -> list[tuple[int, int]]:
    """Every two groups, by the cosine of their centres."""
    centres = {label: sample.centre(labels == label) for label in np.unique(labels).tolist()}
    directions = {label: centre / (np.linalg.norm(centre) or 1) for label, centre in centres.items()}
    return sorted(combinations(centres, 2), key=lambda pair: -directions[pair[0]] @ directions[pair[1]])


def gap_p_value(sample: Sample, first: Mask, second: Mask) -> float:
    """The ends of the line are where new examples of each group are expected, so each is left out of its own centre."""
    direction = sample.centre(second) - sample.centre(first)
    ends, known, tested = [], [], []
    for members, sign in (first, -1), (second, 1):
        own, held_out = sample.sketches[members & ~sample.held_out], members & sample.held_out
        own_pull = sign * own.var(0).sum() / max(len(own) - 1, 1)
        known.append(own @ direction - own_pull)
        ends.append(known[-1].mean())
        _, clusters, sizes = np.unique(sample.clusters[held_out], return_inverse=True, return_counts=True)
        tested.append(np.bincount(clusters, sample.sketches[held_out] @ direction) / sizes)
    if not ends[1] > ends[0]:
        return 1.0
    placing, positions = ((np.concatenate(each) - ends[0]) / (ends[1] - ends[0]) for each in (known, tested))
    windows = 0, _sparsest_place(placing), 1
    near_first, middle, near_second = (np.sum(np.abs(positions - centre) < _WINDOW / 2) for centre in windows)
    return float(max(bdtr(middle, middle + end, 0.5) for end in (near_first, near_second)))


def _sparsest_place(positions: Floats) -> float:
    """The middle of the widest stretch between 0 and 1 that has no example, as far as the other windows leave room.

    Halfway would not do: there, the tail of a large group can outnumber the whole of a small one.
    """
    ordered = np.unique(np.r_[0, positions.clip(0, 1), 1])
    widest = np.diff(ordered).argmax()
    return float(ordered[widest : widest + 2].mean().clip(_WINDOW, 1 - _WINDOW))


def _shared(sample: Sample, first: Mask, second: Mask) -> Estimate:
    """It does not exist for a group that cannot be told from ordinary text."""
    tested = [members & sample.held_out for members in (first, second)]
    if not all(map(np.any, tested)):
        return Estimate()
    groups = [SubtaskScores("group", _in_blocks(sample.sketches[each], sample.clusters[each])) for each in tested]
    found = shared_circuits(groups, _in_blocks(sample.floor, np.arange(len(sample.floor))))
    return found.pair(0, 1)


def _in_blocks(sketches: Vectors, clusters: Indices) -> Blocks:
    blocks = np.unique(clusters, return_inverse=True)[1] % _BLOCKS
    means = np.array([sketches[blocks == block].mean(0) for block in range(blocks.max() + 1)], np.float32)
    return Blocks(means, np.bincount(blocks), profiles=means)


class MarkingNode(Record):
    node: str
    share: float
    """Its mean share of the summed sizes of all nodes' scores, in the group's held-out examples."""
    share_elsewhere: float


class Explanation(Record):
    """How far something that needs no circuit accounts for the groups."""

    name: str
    is_column: bool
    explained: Number
    """The share of the errors of always guessing the largest group that knowing it removes, on held-out examples."""
    rand_index: Number
    """The adjusted Rand index between the groups and its values. Numbers with many values are first cut by k-means."""


def marking_nodes(sample: Sample, totals: Vectors, names: Sequence[str], members: Mask) -> list[MarkingNode]:
    """Of the nodes whose share is furthest above that in the other groups, those that a t-test confirms."""
    sizes = np.abs(totals)
    shares = sizes / np.maximum(sizes.sum(1, keepdims=True), np.finfo(np.float32).tiny)
    inside, outside = (_cluster_means(shares, sample, each & sample.held_out) for each in (members, ~members))
    if min(len(inside), len(outside)) < 2:
        return []
    excess = shares[members & ~sample.held_out].mean(0) - shares[~members & ~sample.held_out].mean(0)
    found = []
    first = sum(name.partition(".")[0] == "input" for name in names)  # the input is no part of a mechanism
    for node in (first + np.argsort(-excess[first:])[:_NODES_TRIED]).tolist():
        own, others = inside[:, node], outside[:, node]
        error = np.sqrt(own.var(ddof=1) / len(own) + others.var(ddof=1) / len(others))
        t = (own.mean() - others.mean()) / max(error, 1e-12)
        if excess[node] > 0 and stdtr(min(len(own), len(others)) - 1, -t) <= LEVEL / _NODES_TRIED:
            found.append(MarkingNode(node=names[node], share=own.mean(), share_elsewhere=others.mean()))
    return found


def _cluster_means(values: Vectors, sample: Sample, chosen: Mask) -> Floats:
    _, clusters, sizes = np.unique(sample.clusters[chosen], return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), values.shape[1]))
    np.add.at(sums, clusters, values[chosen])
    return sums / sizes[:, None]


def typical_examples(sample: Sample, members: Mask) -> Indices:
    """Those that are nearest the group's centre."""
    distances = np.linalg.norm(sample.sketches[members] - sample.centre(members), axis=1)
    return np.flatnonzero(members)[np.argsort(distances, kind="stable")[:_TYPICAL]]


def explanation(name: str, values: Sequence[Hashable], groups: Indices, held_out: Mask, is_column: bool) -> Explanation:
    """Numbers are fitted by a small decision tree, and anything else by the commonest group of each value."""
    from sklearn.metrics import adjusted_rand_score
    from sklearn.tree import DecisionTreeClassifier

    codes: dict[Hashable, int] = {}
    classes = np.array([codes.setdefault(value, len(codes)) for value in values])
    largest = np.bincount(groups[~held_out]).argmax()
    if all(isinstance(value, int | float) for value in values):
        numbers = np.array(values, float)[:, None]
        ranks = np.unique(numbers, return_inverse=True)[1].reshape(-1, 1)
        tree = DecisionTreeClassifier(max_leaf_nodes=3 * groups.max(), random_state=0)
        guesses = tree.fit(ranks[~held_out], groups[~held_out]).predict(ranks)
        classes = k_means(numbers, groups.max(), 0) if len(codes) > 3 * groups.max() or not is_column else classes
    else:
        seen = Counter(zip(classes[~held_out].tolist(), groups[~held_out].tolist(), strict=True))
        commonest = {value: group for (value, group), _ in reversed(seen.most_common())}
        guesses = np.array([commonest.get(value, largest) for value in classes.tolist()])
    errors, blind_errors = (np.sum((guess != groups) & held_out) for guess in (guesses, largest))
    explained = max(1 - errors / blind_errors, 0.0) if blind_errors else None
    rand_index = adjusted_rand_score(groups, classes)
    return Explanation(name=name, is_column=is_column, explained=explained, rand_index=rand_index)


def text_parts(tokens: Sequence[Sequence[int]], count: int, seed: int) -> Indices:
    """What a grouping gives with no model: k-means on the TF-IDF weights of the prompts' tokens."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    return k_means(TfidfVectorizer(analyzer=list).fit_transform(tokens), count, seed)


def map_of(sketches: Vectors, n_groups: int, seed: int) -> tuple[str, Floats]:
    """The method's name, and [example, 2]. A plane can show three groups as they are, and more need t-SNE."""
    from sklearn.manifold import TSNE

    components = principal_components(sketches, 30, seed)
    if n_groups <= 3 or len(sketches) < 12:
        return "principal component", np.pad(components, ((0, 0), (0, 2)))[:, :2]
    return "t-SNE", np.asarray(
        TSNE(perplexity=min(30, len(sketches) // 4), random_state=seed).fit_transform(components)
    )
