"""Families of subtasks: the connected components of the graph K ≥ α. In a Fisher study, `shared` stands for K.

The links of a maximum spanning forest of K give the families at every α at once: each link below α adds a family.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from edgewise.circuits.graph import Indices
from edgewise.stats.results import AlphaSweep, Family, Link
from edgewise.stats.similarity import Similarities
from edgewise.stats.subtasks import Floats

RESAMPLES = 500
PERPLEXITY = 3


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
    noises = np.stack([rng.standard_normal((RESAMPLES, len(row))) @ row for row in rows], axis=1)
    if similarity.floor_deviations is not None:
        of_floor = np.nan_to_num(similarity.floor_deviations)
        noises += np.tensordot(rng.standard_normal((RESAMPLES, len(of_floor))), of_floor / 2, 1)
    # The resamples are laid side by side as one graph, since a call costs far more than a small graph does.
    resample, a, b = np.nonzero(similarity.values + noises + noises.mT >= alpha)
    size, offsets = RESAMPLES * len(rows), resample * len(rows)
    links = coo_array((np.ones(len(a), bool), (offsets + a, offsets + b)), (size, size))
    return np.reshape(connected_components(links, directed=False)[1], (RESAMPLES, -1))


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
    from sklearn.manifold import TSNE

    mapper = TSNE(perplexity=PERPLEXITY, metric="precomputed", init="random", method="exact", random_state=seed)
    points = dict(zip(kept, map(tuple, mapper.fit_transform(distances).tolist()), strict=True))
    return [points.get(index) for index in range(len(values))]
