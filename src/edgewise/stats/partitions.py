"""ε-stability (Definition 4): E[K(c_s, c_s')] must exceed ε on every partition of a collection.

A coarser partition pools the subtasks that share a label's value. A pooled circuit rests on more examples, which
alone raises K. So each partition is also measured at matched n, with noise added back:

    c + √(N/n − 1) · Σ_b ±d_b,

where N is the pool's effective number of examples, n that of the median subtask, and ±d_b the pool's jackknife
deviations with random signs. That has the variance of a mean over n examples.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from edgewise.options.groups import AnalysisOptions
from edgewise.stats.jackknife import deviations, leave_one_out
from edgewise.stats.results import Infimum, MatchedStability, Partition
from edgewise.stats.similarity import Kernel, Similarities, similarities
from edgewise.stats.subtasks import Floats, Subtasks, median_n, merge_blocks, pool, probabilities

DRAWS = 16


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
        (b.mean(), (np.sqrt(max(ratio - 1, 0)) * deviations(leave_one_out(b), b.counts)).astype(np.float32))
        for b, ratio in zip(samples, ratios, strict=True)
    ]
    kernel, rng = Kernel(analysis), np.random.default_rng(analysis.seed)

    def draw() -> Floats:
        circuits = kernel.embed(mean + rng.choice([-1.0, 1.0], len(noise)) @ noise for mean, noise in means_and_noises)
        return kernel.between(circuits, circuits)

    return replace(pooled, values=np.mean([draw() for _ in range(DRAWS)], axis=0))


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
