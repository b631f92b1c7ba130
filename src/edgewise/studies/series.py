"""From the runs of a series' checkpoints to the summary of `track`. The statistics are in `formation/series.py`."""

from collections.abc import Iterator
from typing import Any

from scipy.stats import binomtest

from edgewise.findings.track import track_findings
from edgewise.models.loading.series import labels_of
from edgewise.pipeline.summary import effective_responses
from edgewise.stats.accuracy import wilson
from edgewise.stats.series import SplitCircuit, Stage, interval_of, measure_series
from edgewise.stats.subtasks import Subtasks
from edgewise.store.formation import AccuracyChange, ScoredCheckpoint, TrackedCheckpoint, TrackSummary
from edgewise.store.origins import scores_with_origins
from edgewise.store.summaries import StabilitySummary
from edgewise.studies.checkpoint_runs import CheckpointRun, CheckpointRuns
from edgewise.studies.results import Run
from edgewise.studies.tracking_plan import TrackingPlan

_DRAWN_EDGES = 100

Grades = dict[str, bool]
"""Whether the response to each prompt was right."""


def summarise_series(plan: TrackingPlan, runs: CheckpointRuns) -> TrackSummary:
    scored, grades, notices, first_with = list[ScoredCheckpoint](), list[Grades](), dict[str, None](), dict[str, str]()

    def stages() -> Iterator[tuple[Stage, Subtasks]]:
        """Notes what the summary needs of each run, which is then dropped."""
        for each, label in zip(runs, labels_of(runs.checkpoints), strict=True):
            scored.append(_scored(each, first_with.setdefault(each.entry.checksum, each.checkpoint.name)))
            grades.append(
                {r.prompt: bool(r.correct) for result in each.run._scores.subtasks for r in result.record.responses}
            )
            notices.update(dict.fromkeys(each.run._record.notices or ()))
            yield _stage(each, label), scores_with_origins(each.run._scores)

    last = runs.last.run
    series = measure_series(last._record.graph, stages(), scores_with_origins(last._scores))
    checkpoints = [TrackedCheckpoint(**dict(a), **dict(b)) for a, b in zip(series.checkpoints, scored, strict=True)]
    measured: dict[str, Any] = dict(series) | {"checkpoints": checkpoints}
    summary = TrackSummary(
        **measured,
        command="track",
        whole_nodes=last._record.whole_nodes,
        title=plan.title,
        notices=[*plan.notices, *runs.notices, *notices],
        arguments=plan.arguments,
        given_in_python=plan.given_in_python,
        extent=plan.extent,
        graph=last._record.graph,
        n=last._record.n,
        accuracy_change=_accuracy_change(grades[0], grades[-1]),
        floor_likeness=_floor_likeness(last),
    )
    return summary.model_copy(update={"findings": list(track_findings(summary))})


def _stage(each: CheckpointRun, label: str) -> Stage:
    record, scores = each.run._record, each.run._scores
    accuracies = {row.name: row.accuracy for row in record.subtasks}
    n_responses = effective_responses(scores)
    accuracy = wilson(float(scores.weights() @ list(accuracies.values())) if n_responses else None, n_responses)
    return Stage(
        name=each.checkpoint.name,
        label=label,
        step=each.checkpoint.step,
        accuracy=accuracy.value,
        accuracy_low=accuracy.low,
        accuracy_high=accuracy.high,
        subtask_accuracy=accuracies,
        stability=interval_of(record.stability) if isinstance(record, StabilitySummary) else None,
        shared=record.mean_shared if isinstance(record, StabilitySummary) else None,
    )


def _scored(each: CheckpointRun, first_with_its_weights: str) -> ScoredCheckpoint:
    record = each.run._record
    return ScoredCheckpoint(
        model=record.model,
        folder=each.entry.folder,
        same_weights_as=None if first_with_its_weights == each.checkpoint.name else first_with_its_weights,
        top_edges={top.edge: top.score or 0 for top in record.top_edges[:_DRAWN_EDGES]},
    )


def _accuracy_change(first: Grades, last: Grades) -> AccuracyChange | None:
    """A prompt that was drawn twice counts once, since it gets the same response."""
    if not first:
        return None
    gained, lost = sum(last[p] and not first[p] for p in first), sum(first[p] and not last[p] for p in first)
    return AccuracyChange(
        gained=gained, lost=lost, p_value=binomtest(gained, gained + lost).pvalue if gained + lost else 1
    )


def _floor_likeness(run: Run) -> float | None:
    floor = run._scores.floor
    return SplitCircuit(scores_with_origins(run._scores)).likeness_to(floor.blocks.mean()) if floor else None
