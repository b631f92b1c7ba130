"""The summaries of a training run and of a sweep, from their checkpoints' records, with findings in plain sentences."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import isclose
from typing import Any

import numpy as np
import torch

from edgewise.circuits.blocks import Blocks
from edgewise.circuits.graph import Graph
from edgewise.circuits.shapes import transformer_graph
from edgewise.formation.diagnostics import HeldOut, even_scores, shown_tokens
from edgewise.formation.languages import language_for
from edgewise.formation.series_findings import appearances, when_it_formed
from edgewise.formation.settings import Sweep
from edgewise.formation.subtasks import tasks_of
from edgewise.methods.patching_findings import highest_head, patching_findings
from edgewise.options.commands import TrainingOptions
from edgewise.records import Record
from edgewise.stats.likeness import SplitCircuit
from edgewise.stats.series import Series, Stage, interval_of, measure_series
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
from edgewise.text import counted

_LEAST_COST = 0.001  # in nats, of ablating a head that matters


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
    return summary.model_copy(update={"findings": list(_training_findings(summary, series))})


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
        findings=list(_sweep_findings(models, target_gap)),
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


def _training_findings(summary: TrainingSummary, series: Series) -> Iterator[str]:
    last = summary.checkpoints[-1]
    yield f"{when_it_formed(series)} {_head_that_matters(last)}"
    yield from _convergence_findings(summary)
    yield from _dyck_findings(summary) if summary.arguments["language"] == "dyck" else _induction_findings(last)
    costs = ", ".join(f"{cost:.3f} for layer {i}" for i, cost in enumerate(last.layers.ablation_cost))
    yield f"Ablating a whole layer raises the loss by {costs}."
    yield from appearances(series)
    yield from _circuit_findings(summary.checkpoints)
    if summary.patching:
        yield from patching_findings(summary.patching)
    yield "This is one seed, and seeds can differ in their circuits. `--seed 0,1,2` trains several, in a new folder."


def _sweep_findings(models: Sequence[SweptModel], target: float) -> Iterator[str]:
    reached = Counter(model.group for model in models if model.reached is not None)
    yield f"{reached.total()} of the {len(models)} models reached a gap of {target:g}."
    for group, members in groupby(models, lambda model: model.group):
        seeds = list(members)
        yield (
            f"{group}: {reached[group]} of {counted(len(seeds), 'seed')} "
            f"reached a gap of {target:g}, and {sum(seed.gap <= target for seed in seeds)} ended there. "
            f"At the end: {', '.join(f'{seed.gap:.4f}' for seed in seeds)}."
        )
    if strayed := [model.folder for model in models if model.strayed]:
        yield f"Checkpoints that were added later took another course in {', '.join(strayed)}. See each one's report."


def _head_that_matters(last: CheckpointSummary) -> str:
    """Heads can stand in for each other, so the second costliest is given too."""
    costs = np.array(last.heads["ablation_cost"], dtype=float)
    (layer, head), *others = sorted(np.ndindex(costs.shape), key=lambda place: -costs[place])
    if not costs[layer, head] >= _LEAST_COST:
        return f"No head matters yet: ablating any one of them raises the loss by under {_LEAST_COST} nats."
    second = "".join(f", against {costs[i, j]:.3f} for the next, a{i}.h{j}" for i, j in others[:1])
    return (
        f"The head that matters most is a{layer}.h{head} (head {head} of layer {layer}): ablating it raises the loss "
        f"by {costs[layer, head]:.3f} nats{second}."
    )


def _convergence_findings(summary: TrainingSummary) -> Iterator[str]:
    last, target = summary.checkpoints[-1], summary.arguments["target_gap"]
    yield (
        f"After {counted(last.step, 'step', 'steps')} the gap is {last.gap:.4f} ± {last.gap_error:.4f} nats. That is "
        f"how far the model's expected loss is above the least that its language allows, {summary.floor:.5f}."
    )
    if summary.reached is None:
        yield (
            f"The gap never fell to {target:g}, so this model has not learnt all of its language. Its circuit may yet "
            "change."
        )
    else:
        yield f"The gap first fell to {target:g} by step {summary.reached:,}."
    for step in summary.strayed or ():
        yield (
            f"The checkpoint at step {step:,} was added later, and its training took another course than that of the "
            "ones after it, as it can on another device, number of threads or version. Read it as another seed's."
        )


def _dyck_findings(summary: TrainingSummary) -> Iterator[str]:
    first, last = summary.checkpoints[0], summary.checkpoints[-1]
    if summary.arguments["k"] > 1:
        yield f"The likeliest closing bracket is the right one at {last.accuracy:.1%} of positions."
    layer, head = highest_head(-np.array(last.heads["copying"], dtype=float))
    scores = {name: values[layer][head] for name, values in last.heads.items()}
    yield (
        f"The lowest copying score is a{layer}.h{head}'s, {scores['copying']:.2f}. Its attention on the "
        f"matching open bracket is {scores['bracket_match_predicting']:.2f} where the closing one is "
        f"predicted, and {scores['bracket_match']:.2f} at the closing one itself."
    )
    assert last.layers.depth_correlation and last.layers.depth_probe and first.layers.depth_probe
    correlation, probe = last.layers.depth_correlation[0], last.layers.depth_probe[0]
    if correlation is not None and probe is not None:
        untrained = "" if first.step else f" (before training, {first.layers.depth_probe[0]:.2f})"
        yield (
            f"After layer 0, depth correlates with the first principal component at {correlation:.2f}, "
            f"and a linear probe reads it with R² = {probe:.2f}{untrained}."
        )


def _induction_findings(last: CheckpointSummary) -> Iterator[str]:
    layer, head = highest_head(np.array(last.heads["induction"], dtype=float))
    yield f"The highest induction score is a{layer}.h{head}'s, {last.heads['induction'][layer][head]:.2f}."
    unseen = last.accuracy_at_other_periods
    elsewhere = "" if unseen is None else f", and at {unseen:.0%} under periods that it never saw"
    yield f"The model is right at {last.accuracy:.0%} of repeated tokens{elsewhere}."


def _circuit_findings(checkpoints: Sequence[CheckpointSummary]) -> Iterator[str]:
    for by, stability in checkpoints[-1].stability.items():
        if stability.low is not None and stability.ceiling is not None:
            yield (
                f"Stability by {by} is {stability.value:.2f} (95%: {stability.low:.2f} to {stability.high:.2f}), "
                f"with a noise ceiling of {stability.ceiling:.2f}."
            )
    withheld = checkpoints[-1].withheld
    if withheld and withheld.other_accuracy is not None:
        yield (
            f"The likeliest closing bracket is right at {withheld.accuracy:.1%} of the withheld positions, and at "
            f"{withheld.other_accuracy:.1%} of the others."
        )
        if withheld.similarity.value is not None:
            yield f"The withheld subtasks' scores are like the others' to ρ = {withheld.similarity.value:.2f}."
