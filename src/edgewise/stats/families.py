"""Two ways to take subtasks together: in families by their scores, and in partitions by their labels.

Families are the connected components of the graph K ≥ α. In a Fisher study, `shared` stands for K.
The links of a maximum spanning forest of K give the families at every α at once: each link below α adds a family.

For ε-stability (Definition 4), E[K(c_s, c_s')] must exceed ε on every partition of a collection.
A coarser partition pools the subtasks that share a label's value. A pooled circuit rests on more examples, which
alone raises K. So each partition is also measured at matched n, with noise added back:

    c + √(N/n − 1) · Σ_b ±d_b,

where N is the pool's effective number of examples, n that of the median subtask, and ±d_b the pool's jackknife
deviations with random signs. That has the variance of a mean over n examples.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask
from edgewise.options.groups import AnalysisOptions
from edgewise.progress import step, steps
from edgewise.stats.estimates import Floats, deviations, leave_one_out
from edgewise.stats.results import MANY_SUBTASKS, AlphaSweep, Family, Infimum, Link, MatchedStability, Partition
from edgewise.stats.similarity import Kernel, Similarities, similarities
from edgewise.stats.subtasks import Subtasks, median_n, merge_blocks, pool, probabilities

RESAMPLES = 500
_CELLS_AT_ONCE = 500_000
PERPLEXITY = 3

DRAWS = 16


def components(values: Floats, alpha: float) -> Indices:
    return np.asarray(connected_components(values >= alpha, directed=False)[1])


def families(similarity: Similarities, names: Sequence[str], alpha: float, seed: int = 0) -> list[Family]:
    """Largest first. A subtask with constant scores is a family of its own."""
    labels = components(similarity.values, alpha)
    links = [link for link in _spanning_forest(similarity.values, names) if link.similarity >= alpha]
    resampled = _resampled_components(similarity, alpha, seed)
    result = []
    for label in np.unique(labels):
        inside = labels == label
        members = list(compress(names, inside))
        weakest = next((link for link in reversed(links) if link.a in members), None)
        support = None
        if resampled is not None and similarity.defined[inside].all():
            with_first_member = resampled == resampled[:, [inside.argmax()]]
            support = (with_first_member == inside).all(axis=1).mean()
        result.append(Family(members=members, weakest_link=weakest, support=support))
    return sorted(result, key=lambda family: -len(family.members))


def _spanning_forest(values: Floats, names: Sequence[str]) -> list[Link]:
    known = np.isfinite(values)
    # SciPy reads a cost of 0 as no link, so real costs start at 1.
    costs = np.where(known, values[known].max(initial=0) + 1 - values, 0)
    ends = np.transpose(minimum_spanning_tree(np.triu(costs, 1)).nonzero())
    links = [Link(a=names[a], b=names[b], similarity=values[a, b]) for a, b in ends]
    return sorted(links, key=lambda link: -link.similarity)


def _resampled_components(similarity: Similarities, alpha: float, seed: int) -> Indices | None:
    """[resample, subtask], or None if some K has no standard error.

    Each block's jackknife deviation is added to its subtask's row and column with a standard normal weight.
    Drawing blocks with replacement would instead repeat some, add noise, and so lower every K.
    """
    rows = [
        np.where(known, d, 0) for d, known in zip(similarity.deviations, np.isfinite(similarity.values), strict=True)
    ]
    if len(rows) < 2 or any(np.isnan(row).any() for row in rows):
        return None
    rng = np.random.default_rng(seed)
    size, weights = len(rows), [rng.standard_normal((RESAMPLES, len(row))) for row in rows]
    of_floor = np.zeros((0, size, size)) if similarity.floor_deviations is None else similarity.floor_deviations
    of_floor, floor_weights = np.nan_to_num(of_floor) / 2, rng.standard_normal((RESAMPLES, len(of_floor)))
    labels, at_once = [], max(_CELLS_AT_ONCE // size**2, 1)
    for start in steps(range(0, RESAMPLES, at_once), "Resampling the families"):
        some = slice(start, start + at_once)
        noises = np.stack([each[some] @ row for each, row in zip(weights, rows, strict=True)], axis=1)
        noises += np.tensordot(floor_weights[some], of_floor, 1)
        labels.append(_components_of_each(similarity.values + noises + noises.mT >= alpha))
    return np.vstack(labels)


def _components_of_each(are_linked: Mask) -> Indices:
    """[graph, node], from [graph, node, node]. They are laid side by side, since a call costs more than a graph."""
    count, size, _ = are_linked.shape
    starts, ends = np.nonzero(np.triu(are_linked).reshape(count * size, size))
    links = coo_array((np.ones(len(starts), bool), (starts, starts - starts % size + ends)), (count * size,) * 2)
    return np.reshape(connected_components(links, directed=False)[1], (count, size))


def sweep_alpha(values: Floats, names: Sequence[str]) -> AlphaSweep:
    links = _spanning_forest(values, names)
    heights = np.array([link.similarity for link in links])
    alphas = [step / 100 for step in range(101)]
    counts = [len(names) - int((heights >= alpha).sum()) for alpha in alphas]
    critical = tuple(np.quantile(heights, [0.1, 0.9], method="inverted_cdf")) if links else None
    return AlphaSweep(alphas=alphas, counts=counts, critical=critical, links=links)


def tsne(values: Floats, seed: int = 0) -> list[tuple[float, float] | None] | None:
    """A point for each subtask that has a K. None unless four do, every two of them have one, and some differ.

    Distances are d² = K(a, a) + K(b, b) − 2 K(a, b). For Spearman's ρ that is the Euclidean distance between
    normalised ranks, so overall scale plays no part.
    """
    kept = np.flatnonzero(np.isfinite(values.diagonal()))
    diagonal = values.diagonal()[kept]
    distances = np.sqrt(np.maximum(diagonal[:, None] + diagonal - 2 * values[np.ix_(kept, kept)], 0))
    if len(kept) <= PERPLEXITY or not distances.max() > 0:
        return None
    with step("Mapping the subtasks"):
        from sklearn.manifold import TSNE

        method = "exact" if len(kept) <= MANY_SUBTASKS else "barnes_hut"
        mapper = TSNE(perplexity=PERPLEXITY, metric="precomputed", init="random", method=method, random_state=seed)
        points = dict(zip(kept, map(tuple, mapper.fit_transform(distances).tolist()), strict=True))
    return [points.get(index) for index in range(len(values))]


def partitions(subtasks: Subtasks, similarity: Similarities, analysis: AnalysisOptions) -> list[Partition]:
    """The subtasks as they were scored, and then each pooling that joins some of them but not all."""
    n = median_n(subtasks)
    result = [_partition(None, subtasks, similarity, similarity, n)]
    for label in analysis.pooling_labels({subtask.name: subtask.labels for subtask in subtasks}):
        groups = defaultdict(list)
        for subtask in subtasks:
            groups[subtask.labels[label]].append(subtask)
        if 1 < len(groups) < len(subtasks):
            pools = [pool(group, f"{label}={value}") for value, group in groups.items()]
            pooled = similarities(pools, analysis)
            noisier = _add_noise(pools, [_effective_n(group) / n for group in groups.values()], pooled, analysis)
            result.append(_partition(label, pools, pooled, noisier, n))
    return result


def _partition(by: str | None, cells: Subtasks, raw: Similarities, matched: Similarities | None, n: float) -> Partition:
    at_n = None
    if matched:
        at_n = MatchedStability(n=n, stability=matched.stability().value, definition_4=matched.definition_4().value)
    return Partition(
        by=by,
        cells=[cell.name for cell in cells],
        n=median_n(cells),
        stability=raw.stability(),
        definition_4=raw.definition_4(),
        matched=at_n,
    )


def _effective_n(subtasks: Subtasks) -> float:
    """The size of an unweighted sample that is as noisy as the weighted pool."""
    return float(1 / (probabilities(subtasks) ** 2 / [subtask.blocks.n for subtask in subtasks]).sum())


def _add_noise(
    pools: Subtasks, ratios: Sequence[float], pooled: Similarities, analysis: AnalysisOptions
) -> Similarities | None:
    """The mean K at matched n, where `ratios` holds each pool's N/n. Only its `values` apply, and not its errors."""
    samples = [merge_blocks(subtask.blocks) for subtask in pools]
    if pooled.overlapping or any(len(blocks.counts) < 2 for blocks in samples):
        return None
    means_and_noises = [
        (b.sampled.mean(), (np.sqrt(max(ratio - 1, 0)) * deviations(leave_one_out(b), b.counts)).astype(np.float32))
        for b, ratio in zip(samples, ratios, strict=True)
    ]
    kernel, rng = Kernel(analysis), np.random.default_rng(analysis.seed)

    def draw() -> Floats:
        circuits = kernel.embed(mean + rng.choice([-1.0, 1.0], len(noise)) @ noise for mean, noise in means_and_noises)
        return kernel.between(circuits, circuits)

    return replace(
        pooled, values=np.mean([draw() for _ in steps(range(DRAWS), "Comparing pools at matched n")], axis=0)
    )


def infimum(partitions: Sequence[Partition], epsilon: float | None) -> Infimum | None:
    """None if no partition has two cells to compare."""
    usable = [partition for partition in partitions if partition.stability.value is not None]
    value = _minimum(p.definition_4.value for p in usable)
    if value is None:
        return None
    low, high = _minimum(p.definition_4.low for p in usable), _minimum(p.definition_4.high for p in usable)
    return Infimum(
        by=next(p.by for p in usable if p.definition_4.value == value),
        value=value,
        low=low,
        high=high,
        matched=_minimum(p.matched.definition_4 if p.matched else None for p in usable),
        epsilon=epsilon,
        stable=None if epsilon is None else value > epsilon,
        settled=None if epsilon is None or low is None or high is None else not low <= epsilon < high,
    )


def _minimum(values: Iterable[float | None]) -> float | None:
    """None if there are no values, or if any is None."""
    array = np.array(list(values), dtype=float)
    return float(array.min()) if array.size and np.isfinite(array).all() else None
