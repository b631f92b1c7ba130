"""What sets groups of examples apart: the nodes that they lean on, and anything else that is known of each example.

Whatever is chosen or fitted here is so on one half of the examples. The figures are from the held-out half.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.special import stdtr

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask
from edgewise.records import Number, Record
from edgewise.stats.clusters import Sample, Vectors, k_means, principal_components
from edgewise.stats.estimates import LEVEL
from edgewise.stats.subtasks import Floats

_NODES_TRIED, _TYPICAL = 5, 3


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
    """The adjusted Rand index between the groups and its values. Numbers with many values are first clustered."""


def marking_nodes(sample: Sample, totals: Vectors, names: Sequence[str], members: Mask) -> list[MarkingNode]:
    """Of the nodes whose share is furthest above that in the other groups, those that a t-test confirms."""
    sizes = np.abs(totals)
    shares = sizes / np.maximum(sizes.sum(1, keepdims=True), np.finfo(np.float32).tiny)
    inside, outside = (_unit_means(shares, sample, each & sample.held_out) for each in (members, ~members))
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


def _unit_means(values: Vectors, sample: Sample, chosen: Mask) -> Floats:
    _, units, sizes = np.unique(sample.units[chosen], return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), values.shape[1]))
    np.add.at(sums, units, values[chosen])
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


def text_clusters(tokens: Sequence[Sequence[int]], count: int, seed: int) -> Indices:
    """What clustering gives with no model: k-means on the TF-IDF weights of the prompts' tokens."""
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
