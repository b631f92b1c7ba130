"""The summaries of a training run and of a sweep, from their checkpoints' records."""

from collections.abc import Mapping, Sequence
from math import isclose
from typing import Any

import numpy as np
import torch

from edgewise.circuits.blocks import Blocks
from edgewise.circuits.graph import Graph, transformer_graph
from edgewise.findings.track import sweep_findings, training_findings
from edgewise.formation.diagnostics import HeldOut, even_scores, shown_tokens
from edgewise.formation.languages import language_for
from edgewise.formation.settings import Sweep
from edgewise.formation.subtasks import tasks_of
from edgewise.options.commands import TrainingOptions
from edgewise.records import Record
from edgewise.stats.series import Series, SplitCircuit, Stage, interval_of, measure_series
from edgewise.stats.subtasks import SubtaskScores
from edgewise.store.formation import (
    BriefCheckpoint,
    CheckpointRecord,
    CheckpointSummary,
    CurvePoint,
    SubtaskFigures,
    SweepSummary,
    SweptModel,
    TrainingCourse,
    TrainingSummary,
)
from edgewise.tasks.task import Task


def title_of(training: TrainingOptions) -> str:
    return f"{language_for(training).name} with {training.layers} × {training.heads} heads"


def summarise_run(
    training: TrainingOptions,
    records: Sequence[CheckpointRecord],
    blocks: Sequence[Mapping[str, Blocks]],
    target_gap: float,
) -> TrainingSummary:
    language, last, strayed = language_for(training), records[-1], _strayed(records)
    task, held_out = next(iter(tasks_of(language).values())), HeldOut(language, torch.device("cpu"))
    graph = transformer_graph(training.layers, training.heads, training.width, mlps=False)
    curve = _curve([record for record in records if record.step not in strayed])
    arguments, steps = training.arguments | {"target_gap": target_gap}, [record.step for record in records]
    if steps != training.schedule:  # the folder also has checkpoints that earlier commands asked for
        arguments["checkpoints"] = steps[:-1]
    series = _series(graph, task, records, blocks)
    summary = TrainingSummary(
        command="train",
        title=title_of(training),
        notices=sorted({notice for record in records for notice in record.notices or ()}),
        arguments=arguments,
        floor=language.entropy(),
        gap=last.gap,
        loss_minus_floor=last.loss - language.entropy(),
        seconds_per_step=sum(r.seconds for r in records) / sum(r.step - r.since for r in records),
        reached=next((point.step for point in curve if point.gap <= target_gap), None),
        curve=curve,
        strayed=strayed,
        graph=graph,
        devices=sorted({record.device for record in records}),
        metric=str(task.metric),
        edges=graph.edge_names(),
        tokens=shown_tokens(held_out),
        even_scores=even_scores(held_out),
        checkpoints=_checkpoints(task, records, blocks, series),
        series=series,
        follow_ups=last.follow_ups,
        patching=last.patching,
    )
    return summary.model_copy(update={"findings": list(training_findings(summary, series))})


def summarise_sweep(sweep: Sweep, summaries: Sequence[TrainingSummary], target_gap: float) -> SweepSummary:
    models = []
    for training, summary in zip(sweep.trainings, summaries, strict=True):
        group = ", ".join(f"{axis}={getattr(training, axis)}" for axis in sweep.axes if axis != "seed")
        models.append(swept_model(sweep.folder_name(training), group or summary.title, summary))
    checkpoints = sorted({step for model in models for step in model.arguments["checkpoints"]})
    return SweepSummary(
        command="train",
        title=f"A sweep over {', '.join(sweep.axes)} on {sweep.language}",
        arguments=sweep.shared | sweep.axes | {"checkpoints": checkpoints, "target_gap": target_gap},
        models=models,
        findings=list(sweep_findings(models, target_gap)),
    )


def swept_model(folder: str, group: str, summary: TrainingSummary) -> SweptModel:
    last = BriefCheckpoint(**_fields_of(BriefCheckpoint, summary.checkpoints[-1]))
    return SweptModel(folder=folder, group=group, last=last, **_fields_of(TrainingCourse, summary))


def _series(
    graph: Graph, task: Task, records: Sequence[CheckpointRecord], blocks: Sequence[Mapping[str, Blocks]]
) -> Series:
    """Of the task that stands for the whole language."""
    parts = [subtask.name for subtask in task.subtasks if subtask.name in records[-1].circuits]
    stages = [
        Stage(
            name=f"step-{record.step:06d}",
            label=f"step {record.step:,}",
            step=record.step,
            accuracy=record.accuracy,
            subtask_accuracy={name: record.subtasks[name].accuracy for name in parts if name in record.subtasks},
            stability=interval_of(record.stability["depth"]) if "depth" in record.stability else None,
        )
        for record in records
    ]
    scores = [[SubtaskScores(name, each[name]) for name in parts] for each in blocks]
    return measure_series(graph, zip(stages, scores, strict=True), scores[-1])


def _checkpoints(
    task: Task, records: Sequence[CheckpointRecord], blocks: Sequence[Mapping[str, Blocks]], series: Series
) -> list[CheckpointSummary]:
    """The whole task's circuit is the mean over its subtasks, as in `edgewise circuit`."""
    parts = [subtask.name for subtask in task.subtasks if subtask.name in records[-1].circuits]
    halves = [{name: SplitCircuit([SubtaskScores(name, each[name])]) for name in each} for each in blocks]
    checkpoints = []
    for record, circuits, point in zip(records, halves, series.checkpoints, strict=True):
        subtasks = {
            name: record.subtasks.get(name, SubtaskFigures()).model_copy(
                update={"likeness": circuit.likeness(halves[-1][name]).value}
            )
            for name, circuit in circuits.items()
        }
        measured: dict[str, Any] = _fields_of(CheckpointSummary, record) | {"subtasks": subtasks}
        whole = np.mean([record.circuits[name] for name in parts], 0).tolist()
        checkpoints.append(CheckpointSummary(**measured, circuit=whole, likeness=point.likeness_to_last.value))
    return checkpoints


def _curve(records: Sequence[CheckpointRecord]) -> list[CurvePoint]:
    """A checkpoint that was added later trained some steps again. The record after it has their original gaps."""
    points = {point.step: point for record in records for point in record.curve}
    return [points[step] for step in sorted(points)]


def _strayed(records: Sequence[CheckpointRecord]) -> list[int]:
    """The added checkpoints whose gaps differ from the original run's, or that were trained from such a checkpoint."""
    original, strayed = {point.step: point.gap for point in _curve(records)}, list[int]()
    for record in records:
        agrees = all(isclose(point.gap, original[point.step], rel_tol=0.01) for point in record.curve)
        if not agrees or record.since in strayed:
            strayed.append(record.step)
    return strayed


def _fields_of(kind: type[Record], record: Record) -> dict[str, Any]:
    """Those of `record`'s fields that `kind` has too."""
    return {name: value for name, value in record if name in kind.model_fields}
