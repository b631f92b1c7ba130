"""Every statistic of a stability study. results.py defines each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations, compress
from statistics import median_high
from typing import Any, NamedTuple, TypeVar

import numpy as np

from edgewise.circuits.compact import CompactBlocks
from edgewise.circuits.graph import Graph
from edgewise.options.groups import DEFAULT, AnalysisOptions
from edgewise.progress import steps
from edgewise.stats.accuracy import fit_family, mantel_tests
from edgewise.stats.estimates import Floats
from edgewise.stats.families import families, infimum, partitions, sweep_alpha, tsne
from edgewise.stats.results import (
    MANY_SUBTASKS,
    AnalysisSettings,
    Contrast,
    Floor,
    PairTest,
    Stability,
    StabilityStatistics,
    SubtaskRow,
    Verdict,
    VerdictCounts,
)
from edgewise.stats.significance import compare_groups, p_values
from edgewise.stats.similarity import (
    Kernel,
    corrected,
    noise_ceiling,
    pair_ceiling,
    require_sampled_similarity,
    shared_circuits,
    similarities,
)
from edgewise.stats.subtasks import (
    Pair,
    Subtasks,
    SubtaskScores,
    blocks_of,
    check_partition,
    drop_constant_blocks,
    overlapping_pairs,
    pool,
    separated,
)
from edgewise.stats.top_edges import differences, four_digits, shared_core, side_by_side
from edgewise.stats.verdicts import circuit_groups, clearest, growth_needed, judge_pairs

T = TypeVar("T")

MOST_DETAILED_PAIRS = 66  # every pair of twelve subtasks


class Sampling(NamedTuple):
    """What limits the figures of a run, by the names of its subtasks."""

    blocks: dict[str, int]
    constant: list[str]
    partly_constant: list[str]
    overlapping: dict[tuple[str, str], bool]
    """Each two that have examples in common, and whether they have a similarity all the same."""


class MeasuredRun:
    """A run's subtasks, with the figures that the other statistics rest on. Only Fisher scores have a `floor`.

    `details` are what its row of a comparison has beside these figures.
    """

    def __init__(
        self,
        subtasks: Subtasks,
        graph: Graph,
        analysis: AnalysisOptions = DEFAULT,
        floor: SubtaskScores | None = None,
        name: str = "",
        **details: Any,
    ) -> None:
        check_partition(subtasks, graph)
        if isinstance(subtasks[0].blocks, CompactBlocks):  # an earlier release kept every edge
            require_sampled_similarity(analysis, graph)
        self.subtasks, self.graph, self.analysis, self.floor = subtasks, graph, analysis, floor
        self.name, self.details, self.names = name, details, [subtask.name for subtask in subtasks]
        self.similarity = similarities(subtasks, analysis)
        self.stability = Stability(**dict(self.similarity.stability()), definition_4=self.similarity.definition_4())
        self.ceilings = [noise_ceiling(each.blocks, analysis) for each in steps(subtasks, "Finding the noise ceilings")]
        self.shared = shared_circuits(subtasks, floor.blocks) if floor else None
        self.likeness = self.shared or self.similarity

    @cached_property
    def pooled(self) -> SubtaskScores:
        return pool(self.subtasks, self.name)

    @cached_property
    def sampling(self) -> Sampling:
        names, defined = self.names, self.similarity.defined
        return Sampling(
            {each.name: len(each.blocks.counts) for each in self.subtasks},
            list(compress(names, ~defined)),
            [s.name for s in compress(self.subtasks, defined) if drop_constant_blocks(s.blocks).n < s.blocks.n],
            {(names[a], names[b]): pair.value is not None for (a, b), pair in self.similarity.overlapping.items()},
        )


def summarise(run: MeasuredRun, knockouts: Sequence[PairTest] | None = None) -> StabilityStatistics:
    """The verdicts go by the `knockouts`. Families and the t-SNE map go by the run's `likeness`."""
    subtasks, graph, analysis = run.subtasks, run.graph, run.analysis
    low, high = run.similarity.intervals()
    all_partitions = partitions(subtasks, run.similarity, analysis)
    return StabilityStatistics(
        analysis=stored_settings(analysis),
        similarity=_stored(run.similarity.values),
        similarity_low=_stored(low),
        similarity_high=_stored(high),
        overlapping=[(run.names[a], run.names[b]) for a, b in run.similarity.overlapping],
        stability=run.stability,
        partitions=all_partitions,
        infimum=infimum(all_partitions, analysis.epsilon),
        contrast=_contrast(run, analysis),
        mantel=mantel_tests(subtasks, run.similarity.values, run.ceilings, analysis.seed),
        core=shared_core(list(compress(subtasks, run.similarity.defined)), graph, analysis.top),
        corrected=_stored(_corrected(run, analysis)),
        p_values=_stored(p_values(blocks_of(subtasks), seed=analysis.seed)),
        knockouts=None if knockouts is None else list(knockouts),
        **_verdict_fields(run, analysis, knockouts or ()),
        **_family_fields(run, analysis),
        **_fisher_fields(run, analysis),
    )


def _stored(matrix: Floats) -> list[Any]:
    """Of many subtasks, the digits that no reader can use would be half of the summary."""
    return list(matrix.tolist() if len(matrix) <= MANY_SUBTASKS else map(four_digits, matrix))


def stored_settings(analysis: AnalysisOptions) -> AnalysisSettings:
    return AnalysisSettings.model_validate(vars(analysis) | {"similarity": analysis.similarity_name})


def describe(subtask: SubtaskScores, **more_fields: Any) -> SubtaskRow:
    return SubtaskRow(
        name=subtask.name,
        n=subtask.blocks.n,
        blocks=len(subtask.blocks.counts),
        accuracy=subtask.accuracy,
        labels=dict(subtask.labels),
        prompt_tokens=subtask.prompt_tokens,
        **more_fields,
        **subtask.counts,
    )


def _verdict_fields(run: MeasuredRun, analysis: AnalysisOptions, tests: Sequence[PairTest]) -> dict[str, Any]:
    judged, size = judge_pairs(tests, analysis.margin), len(run.names)
    verdicts: dict[Pair, Verdict] = dict.fromkeys(combinations(range(size), 2), "untested")
    dissociation, needed = dict[Pair, float | None](), dict[Pair, int]()
    for test, verdict in zip(tests, judged, strict=True):
        a, b = sorted(map(run.names.index, test.names))
        verdicts[a, b], dissociation[a, b] = verdict, test.dissociation.value
        if verdict == "too noisy" and (growth := growth_needed(test, analysis.margin)):
            needed[a, b] = growth * min(run.subtasks[a].blocks.n, run.subtasks[b].blocks.n)

    # The report opens on the first pair, which is the one that the findings tell of.
    values, different = run.likeness.values, list(compress(tests, (v == "different" for v in judged)))
    first = tuple(sorted(map(run.names.index, clearest(different).names))) if different else None
    detailed = [pair for pair in verdicts if np.isfinite(values[pair])]
    detailed.sort(
        key=lambda pair: (pair != first, verdicts[pair] != "different", pair not in dissociation, values[pair])
    )
    detailed = detailed[:MOST_DETAILED_PAIRS]
    with_gaps = None if size <= MANY_SUBTASKS else {*detailed, *dissociation}
    counts = Counter(verdict.replace(" ", "_") for verdict in verdicts.values())
    return {
        "dissociation": _symmetric(dissociation, size, 0.0 if tests else None),
        "verdicts": _symmetric(verdicts, size),
        "n_needed": _symmetric(needed, size),
        "pairs": VerdictCounts(
            total=len(verdicts), **counts, n_needed=median_high(needed.values()) if needed else None
        ),
        "groups": circuit_groups(run.names, tests, judged),
        "differences": [
            differences(run.subtasks[a], run.subtasks[b], run.graph, analysis)
            for a, b in steps(detailed, "Listing the largest differences")
        ],
        "side_by_side": side_by_side(run.subtasks, run.graph, analysis.top, with_gaps),
    }


def _corrected(run: MeasuredRun, analysis: AnalysisOptions) -> Floats:
    """Two subtasks that have examples in common go by the ceilings of the blocks that each kept."""
    samples, description = blocks_of(run.subtasks), "Finding the noise ceilings without shared examples"
    ceilings = {(a, b): (run.ceilings[a], run.ceilings[b]) for a, b in combinations(range(len(samples)), 2)}
    for parts, places in separated(overlapping_pairs(samples), description):
        own = [noise_ceiling(samples[number].only(kept), analysis) for number, kept in steps(parts, description)]
        ceilings |= {pair: (own[i], own[j]) for pair, (i, j) in places.items()}
    values = {pair: corrected(run.similarity.values[pair], pair_ceiling(*both)) for pair, both in ceilings.items()}
    return np.array(_symmetric(values, len(samples)), dtype=float)


def _symmetric(values: Mapping[Pair, T], size: int, diagonal: T | None = None) -> list[list[T | None]]:
    return [[diagonal if a == b else values.get((min(a, b), max(a, b))) for b in range(size)] for a in range(size)]


def _family_fields(run: MeasuredRun, analysis: AnalysisOptions) -> dict[str, Any]:
    similarity = run.likeness
    all_families = families(similarity, run.names, analysis.alpha, analysis.seed)
    family_of = {name: index for index, family in enumerate(all_families) for name in family.members}
    fits = [fit_family(i, [s for s in run.subtasks if family_of[s.name] == i]) for i in range(len(all_families))]
    return {
        "subtasks": [
            describe(subtask, weight=weight, ceiling=ceiling, family=family_of[subtask.name])
            for subtask, weight, ceiling in zip(run.subtasks, similarity.weights, run.ceilings, strict=True)
        ],
        "families": all_families,
        "sweep": sweep_alpha(similarity.values, run.names),
        "tsne": tsne(similarity.values, analysis.seed),
        "fits": [fit for fit in fits if fit],
    }


def _fisher_fields(run: MeasuredRun, analysis: AnalysisOptions) -> dict[str, Any]:
    if run.floor is None or run.shared is None:
        return {}
    kernel, (low, high) = Kernel(analysis), run.shared.intervals()
    circuits = kernel.embed(blocks.sampled.mean() for blocks in blocks_of([run.floor, *run.subtasks]))
    with_floor = kernel.between(circuits[:1], circuits[1:])[0]
    return {
        "shared": _stored(run.shared.values),
        "shared_low": _stored(low),
        "shared_high": _stored(high),
        "mean_shared": run.shared.stability(),
        "floor": Floor(name=run.floor.name, n=run.floor.blocks.n, similarity=with_floor.tolist()),
        "raw_families": families(run.similarity, run.names, analysis.alpha, analysis.seed),
        "raw_sweep": sweep_alpha(run.similarity.values, run.names),
    }


def _contrast(run: MeasuredRun, analysis: AnalysisOptions) -> Contrast | None:
    chosen = analysis.contrasted({subtask.name: subtask.labels for subtask in run.subtasks})
    a, b = [s for s in run.subtasks if s.name in chosen], [s for s in run.subtasks if s.name not in chosen]
    if not a or not b:
        return None
    shared = compare_groups(a, b, analysis, run.floor.blocks) if run.floor else None
    return Contrast(a=chosen, b=[s.name for s in b], shared=shared, **dict(compare_groups(a, b, analysis)))
