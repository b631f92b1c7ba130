"""The statistics of runs that differ in their model, checkpoint, prompts or task.

A comparison knocks nothing out, so its verdicts are on scores and never on circuits.
Most scores are judged by the permutation test, and against the pair's noise ceiling C = √(ceiling_A · ceiling_B):

    different   the p-value passes Benjamini and Hochberg's procedure at 5%, over all the pairs judged
    alike       not different, C ≥ LOW_CEILING, and the whole interval of K is above (1 − margin) · C
    too noisy   neither
    untested    there is no p-value: too few blocks, or constant scores

Fisher scores have so little noise that the test tells nearly any two subtasks apart. They are judged by `shared`:

    different   its whole interval is below 1 − margin, and that finding passes the same procedure
    alike       its whole interval is at or above 1 − margin
    too noisy   neither
    untested    there is no interval: too few blocks, or a circuit that cannot be told from the floor
"""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import median, mode
from typing import Any

import numpy as np
from pydantic import Field

from edgewise.circuits.soft import Blocks
from edgewise.errors import EdgewiseError
from edgewise.options.groups import AnalysisOptions
from edgewise.progress import steps
from edgewise.records import Number, Record, SparseRecord
from edgewise.stats.estimates import LEVEL, Estimate, StandardError, deviations, leave_one_out
from edgewise.stats.results import AnalysisSettings, Differences, SideBySide, Stability, StabilityTests, Verdict
from edgewise.stats.series import LARGEST_FACTOR, NEGLIGIBLE, NodeBlocks
from edgewise.stats.significance import compare_stability, same_circuit_p
from edgewise.stats.similarity import LOW_CEILING, corrected, noise_ceiling, pair_ceiling, shared_circuits, similarities
from edgewise.stats.subtasks import Subtasks, SubtaskScores, blocks_of, disjoint_blocks, median_n, pool, share_examples
from edgewise.stats.summary import MeasuredRun, stored_settings
from edgewise.stats.top_edges import differences, side_by_side
from edgewise.stats.verdicts import p_against

Names = tuple[str, str]

_GROWTH_FACTORS: list[int] = [2**doublings for doublings in range(1, 13)]


class Evidence(SparseRecord):
    """What is measured of two runs' scores, before the verdict on their likeness."""

    name: str | None = None  # in a comparison, that of the subtask which both runs have
    similarity: Estimate
    ceilings: tuple[Number, Number]
    p_value: Number
    n: int  # the examples of the smaller sample
    shared: Estimate | None = None  # only for Fisher scores

    @property
    def likeness(self) -> Estimate:
        return self.shared or self.similarity


class Judgement(Evidence):
    ceiling: Number  # the geometric mean of `ceilings`
    verdict: Verdict
    corrected: Number  # the similarity over that ceiling
    n_needed: int | None  # for a pair that is too noisy, roughly how many examples of each would settle it


class RunRow(SparseRecord):
    name: str
    subtasks: int
    edges: int
    n: float
    accuracy: Number
    prompt_tokens: float
    ceiling: Number
    stability: Stability
    mean_shared: Estimate | None = None
    total: Estimate | None = None  # the sum of all nodes' absolute scores
    # The rest is known from the run's own summary.
    response_tokens: Number = None
    scored_tokens: Number = None
    accuracy_n: Number = None
    folder: str | None = None
    task: str | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)


class RunPair(StabilityTests):
    a: str
    b: str
    shared_difference: Estimate | None = None
    obstacle: str | None = None  # why a verdict between these runs would mislead
    same_graph: bool
    pooled: Judgement | None
    subtasks: list[Judgement]
    differences: Differences | None
    zero_in_a: list[str] | None = None  # the nodes that have a score only in the other run, largest first
    zero_in_b: list[str] | None = None


class ComparisonStatistics(Record):
    analysis: AnalysisSettings
    runs: list[RunRow]
    pairs: list[RunPair]
    side_by_side: SideBySide | None


def compare(runs: Sequence[MeasuredRun], obstacles: Mapping[Names, str | None] | None = None) -> ComparisonStatistics:
    """`obstacles` says, for the names of two runs, why a verdict between them would mislead."""
    if len(runs) < 2:
        raise EdgewiseError(f"A comparison needs at least two runs, and got {len(runs)}.")
    analysis, graph = runs[0].analysis, mode(run.graph for run in runs)
    return ComparisonStatistics(
        analysis=stored_settings(analysis),
        runs=list(map(_describe, runs)),
        pairs=[
            _compare_pair(a, b, analysis, (obstacles or {}).get((a.name, b.name))) for a, b in combinations(runs, 2)
        ],
        side_by_side=side_by_side([run.pooled for run in runs if run.graph == graph], graph, analysis.top),
    )


def common_examples(runs: Sequence[MeasuredRun]) -> dict[Names, bool]:
    """Each two runs that have examples in common, and whether their blocks can be separated."""
    pairs = {(a.name, b.name): (blocks_of(a.subtasks), blocks_of(b.subtasks)) for a, b in combinations(runs, 2)}
    return {names: bool(disjoint_blocks(*both)) for names, both in pairs.items() if share_examples(*both)}


def _describe(run: MeasuredRun) -> RunRow:
    ceilings = [ceiling for ceiling in run.ceilings if ceiling is not None]
    return RunRow(
        name=run.name,
        subtasks=len(run.subtasks),
        edges=run.graph.n_edges,
        n=median_n(run.subtasks),
        accuracy=run.pooled.accuracy,
        prompt_tokens=run.pooled.prompt_tokens,
        ceiling=median(ceilings) if ceilings else None,
        stability=run.stability,
        mean_shared=run.shared.stability() if run.shared else None,
        total=_total(run),
        **run.details,
    )


def _total(run: MeasuredRun) -> Estimate | None:
    if (scores := run.pooled.blocks.by_node(run.graph)) is None:
        return None
    nodes = Blocks(scores.astype(np.float32), run.pooled.blocks.counts)
    left_out = np.abs(leave_one_out(nodes)).sum(axis=1, keepdims=True)
    error = StandardError([deviations(left_out, nodes.counts)[:, 0]])
    return error.interval(float(np.abs(nodes.mean()).sum()), (0, np.inf))


def _fell_to_zero(before: MeasuredRun, after: MeasuredRun) -> list[str] | None:
    """A share is of the scores' sizes in each block, so a node whose signs cancel does not count."""
    if before.graph != after.graph or any(run.pooled.blocks.by_node(run.graph) is None for run in (before, after)):
        return None
    had, has = (NodeBlocks.of([run.pooled], run.graph).shares for run in (before, after))
    fell = (has <= NEGLIGIBLE) & (had > np.maximum(LARGEST_FACTOR * has, NEGLIGIBLE))
    return [before.graph.sources[node] for node in np.argsort(-had, kind="stable") if fell[node]]


def _compare_pair(a: MeasuredRun, b: MeasuredRun, analysis: AnalysisOptions, obstacle: str | None) -> RunPair:
    same_graph = a.graph == b.graph
    judgements = _judge_scores(a, b, analysis, obstacle) if same_graph else []
    return RunPair(
        a=a.name,
        b=b.name,
        **dict(compare_stability(a.similarity, b.similarity)),
        shared_difference=compare_stability(a.shared, b.shared).difference if a.shared and b.shared else None,
        obstacle=obstacle,
        same_graph=same_graph,
        pooled=judgements[0] if same_graph else None,
        subtasks=judgements[1:],
        differences=differences(a.pooled, b.pooled, a.graph, analysis) if same_graph else None,
        zero_in_a=None if obstacle else _fell_to_zero(b, a),
        zero_in_b=None if obstacle else _fell_to_zero(a, b),
    )


def _judge_scores(a: MeasuredRun, b: MeasuredRun, analysis: AnalysisOptions, obstacle: str | None) -> list[Judgement]:
    """The verdict on the two runs' pooled scores, and then on each subtask that both runs have."""
    floor = pool([a.floor, b.floor], "floor").blocks if a.floor and b.floor else None
    by_subtask = [
        _evidence([ours], [theirs], floor, analysis, name=ours.name)
        for ours in steps(a.subtasks, "Comparing each subtask between the runs")
        for theirs in b.subtasks
        if ours.name == theirs.name
    ]
    pooled = _evidence(a.subtasks, b.subtasks, floor, analysis)
    if obstacle:
        return [_judgement(pair, "untested", p_value=None, n_needed=None) for pair in (pooled, *by_subtask)]
    return judge([pooled], analysis.margin) + judge(by_subtask, analysis.margin)


def _evidence(
    ours: Subtasks, theirs: Subtasks, floor: Blocks | None, analysis: AnalysisOptions, **name: str
) -> Evidence:
    """Each side is pooled, from blocks that share no example with the other side's."""
    kept = disjoint_blocks(blocks_of(ours), blocks_of(theirs))
    if kept is None:
        return Evidence(
            similarity=Estimate(),
            ceilings=(None, None),
            p_value=None,
            n=0,
            shared=Estimate() if floor else None,
            **name,
        )
    subtasks = list(map(SubtaskScores.only, [*ours, *theirs], kept))
    pools = pool(subtasks[: len(ours)], "first"), pool(subtasks[len(ours) :], "second")
    x, y = blocks_of(pools)
    return Evidence(
        similarity=similarities(pools, analysis).pair(0, 1),
        ceilings=(noise_ceiling(x, analysis), noise_ceiling(y, analysis)),
        p_value=same_circuit_p(x, y, seed=analysis.seed),
        n=min(x.n, y.n),
        shared=shared_circuits(pools, floor).pair(0, 1) if floor else None,
        **name,
    )


def verdict_by_test(pair: Evidence, margin: float, adjusted_p: float) -> Verdict:
    if pair.p_value is None:
        return "untested"
    if adjusted_p <= LEVEL:
        return "different"
    low, ceiling = pair.similarity.low, pair_ceiling(*pair.ceilings)
    if low is not None and ceiling is not None and ceiling >= LOW_CEILING and low >= (1 - margin) * ceiling:
        return "alike"
    return "too noisy"


def verdict_by_shared(shared: Estimate, margin: float, adjusted_p: float = 0.0) -> Verdict:
    if shared.low is None or shared.high is None:
        return "untested"
    if shared.low >= 1 - margin:
        return "alike"
    return "different" if shared.high < 1 - margin and adjusted_p <= LEVEL else "too noisy"


def judge(pairs: Sequence[Evidence], margin: float) -> list[Judgement]:
    """Judge pairs together, since each p-value is adjusted for the number of tests."""
    from scipy.stats import false_discovery_control

    p = np.array([_p_below(pair.shared, 1 - margin) if pair.shared else pair.p_value for pair in pairs], dtype=float)
    tested = np.isfinite(p)
    p[tested] = false_discovery_control(p[tested])
    judgements = []
    for pair, adjusted_p in zip(pairs, p, strict=True):
        if pair.shared:
            verdict = verdict_by_shared(pair.shared, margin, adjusted_p)
        else:
            verdict = verdict_by_test(pair, margin, adjusted_p)
        n_needed = _n_needed(pair, margin) if verdict == "too noisy" else None
        judgements.append(_judgement(pair, verdict, p_value=pair.p_value, n_needed=n_needed))
    return judgements


def _judgement(pair: Evidence, verdict: Verdict, *, p_value: float | None, n_needed: int | None) -> Judgement:
    ceiling = pair_ceiling(*pair.ceilings)
    measured: dict[str, Any] = pair.to_json() | {"p_value": p_value}
    return Judgement(
        **measured,
        ceiling=ceiling,
        verdict=verdict,
        corrected=corrected(pair.similarity.value, ceiling),
        n_needed=n_needed,
    )


def _p_below(shared: Estimate, threshold: float) -> float | None:
    """The two-sided p-value against `threshold` if the whole interval lies below it, and otherwise 1."""
    if shared.value is None or shared.high is None:
        return None
    return 1.0 if shared.high >= threshold else p_against(shared, threshold)


def _n_needed(pair: Evidence, margin: float) -> int | None:
    """The first doubling of n that would settle the verdict, if the interval shrinks as 1/√n.

    The interval of `shared` must lie on one side of 1 − margin. That of K must be narrower than the margin, so that
    it cannot hold both the ceiling and the margin's end. The ceiling grows by Spearman and Brown's formula.
    """
    estimate, ceiling = pair.likeness, pair_ceiling(*pair.ceilings)
    value, low, high = estimate.value, estimate.low, estimate.high
    if value is None or low is None or high is None:
        return None
    for factor in _GROWTH_FACTORS:
        if pair.shared:
            if max(value - low, high - value) / math.sqrt(factor) < abs(value - (1 - margin)):
                return factor * pair.n
        elif ceiling:
            grown = factor * ceiling / (1 + (factor - 1) * ceiling)
            if grown >= LOW_CEILING and (value - low) / math.sqrt(factor) <= margin * grown / 2:
                return factor * pair.n
    return None
