"""One model's training as a chain of checkpoints in the store, and its summary, which is made from their records.

A checkpoint's piece holds all that it is: the weights, AdamW's moments and the measurements. `checkpoints/step-N` is
the same model as a Hugging Face folder. It is made from the piece, and made again if it is damaged.

A command can add checkpoints to a finished run, and each is trained again from the one before it. If the gap on its way
differs by over 1% from the first time, that checkpoint has `strayed`, and is left out of the curve.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from math import isclose
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save

from edgewise.circuits.graph import Graph, transformer_graph
from edgewise.circuits.soft import Blocks
from edgewise.errors import EdgewiseError
from edgewise.findings.train import training_findings
from edgewise.formation.diagnostics import HeldOut, even_scores, shown_tokens
from edgewise.formation.languages import language_for
from edgewise.formation.trainer import Arrays, blocks_in, config_for, intervene, next_checkpoint, tasks_of
from edgewise.models.loading.attention_only import symbol_tokenizer
from edgewise.options.commands import TrainingOptions
from edgewise.stats.series import Series, SplitCircuit, Stage, interval_of, measure_series
from edgewise.stats.subtasks import SubtaskScores
from edgewise.store.folder import Piece, write_file
from edgewise.store.formation import (
    CheckpointRecord,
    CheckpointSummary,
    CurvePoint,
    LastInterventions,
    SubtaskFigures,
    Training,
    TrainingSummary,
    fields_of,
)
from edgewise.store.store import Store
from edgewise.tasks.task import Task

_MODELS = "checkpoints"


class TrainingRun:
    """One model's checkpoints so far. `next_job` gives the work that is missing, and `take` stores its result."""

    def __init__(self, training: TrainingOptions, store: Store) -> None:
        self.training, self.store = training, store
        self.records: list[CheckpointRecord] = []
        self.blocks: list[dict[str, Blocks]] = []
        self.interventions = None if training.language == "dyck" else LastInterventions()
        self._latest: Piece | None = None
        # A model that an earlier command saved, such as the end of a shorter run, is a checkpoint too.
        saved = store.folder.path.glob(f"{_MODELS}/step-*") if store.folder else ()
        steps = [int(number) for path in saved if (number := path.name.removeprefix("step-")).isdecimal()]
        self._schedule = sorted({*training.schedule, *steps})
        if store.folder and self._schedule[-1] > training.steps:
            raise EdgewiseError(
                f"{store.folder.path} stands for its last checkpoint, which is at step {self._schedule[-1]:,}. Train "
                "for that many steps or more, or choose another folder."
            )
        self._is_stored = {step: self._stored("checkpoint", step) is not None for step in self._schedule}

    @property
    def step(self) -> int:
        return self.records[-1].step if self.records else 0

    def missing_steps(self) -> int:
        return sum(step - before for before, step in pairwise([0, *self._schedule]) if not self._is_stored[step])

    def next_job(self, device: str | None) -> Callable[[], Piece] | None:
        """Takes up the stored checkpoints as far as the first that is missing. The interventions come last."""
        for step in self._schedule[len(self.records) :]:
            if not (stored := self._is_stored[step] and self._stored("checkpoint", step)):
                return partial(next_checkpoint, self.training, device, self._latest, step)
            self._append(stored)
        assert self._latest
        if not self.interventions and (stored := self._stored("interventions", self._latest.checksum)):
            self.interventions = LastInterventions.model_validate(stored.record)
        return None if self.interventions else partial(intervene, self.training, device, self._latest)

    def take(self, result: Piece) -> None:
        if self._latest and len(self.records) == len(self._schedule):
            self.store.save("interventions", self._latest.checksum, result)
            self.interventions = LastInterventions.model_validate(result.record)
        else:
            self._append(self.store.save("checkpoint", result.record["step"], result))

    def _stored(self, kind: str, inputs: object) -> Piece | None:
        if piece := self.store.latest(kind, inputs, lambda _: 0):
            self.store.used.add(piece.name)
        return piece

    def _append(self, checkpoint: Piece) -> None:
        self._latest = checkpoint
        self.records.append(CheckpointRecord.model_validate(checkpoint.record))
        self.blocks.append(blocks_in(checkpoint))
        if self.store.folder:
            for name, content in _model_files(self.training, checkpoint.tensors).items():
                path = self.store.folder.path / _MODELS / _name(self.step) / name
                if not path.is_file() or path.read_bytes() != content:
                    write_file(path, content)


def _model_files(training: TrainingOptions, state: Arrays) -> dict[str, bytes]:
    tokenizer = symbol_tokenizer(language_for(training).symbols)
    weights = {name.removeprefix("model."): array for name, array in state.items() if name.startswith("model.")}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens_map}
    return {
        "model.safetensors": save(weights, {"format": "pt"}),
        "tokenizer.json": tokenizer.backend_tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
        "config.json": config_for(training).to_json_string().encode(),  # last, since it marks the folder as a model's
    }


def _name(step: int) -> str:
    return f"step-{step:06d}"


def title_of(training: TrainingOptions) -> str:
    return f"{language_for(training).name} with {training.layers} × {training.heads} heads"


def summarise_training(run: TrainingRun, target_gap: float) -> TrainingSummary:
    training, records, blocks = run.training, run.records, run.blocks
    assert run.interventions
    language, last, strayed = language_for(training), records[-1], _strayed(records)
    task, held_out = next(iter(tasks_of(language).values())), HeldOut(language, torch.device("cpu"))
    graph = transformer_graph(training.layers, training.heads, training.width, mlps=False)
    curve = _curve([record for record in records if record.step not in strayed])
    arguments, steps = training.arguments | {"target_gap": target_gap}, [record.step for record in records]
    if steps != training.schedule:  # the folder also has checkpoints that earlier commands asked for
        arguments["checkpoints"] = steps[:-1]
    series = _series(graph, task, records, blocks)
    measured = Training(
        **dict(run.interventions),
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
    )
    return TrainingSummary(
        **dict(measured),
        command="train",
        title=title_of(training),
        notices=sorted({notice for record in records for notice in record.notices or ()}),
        findings=list(training_findings(measured, series)),
    )


def _series(
    graph: Graph, task: Task, records: Sequence[CheckpointRecord], blocks: Sequence[Mapping[str, Blocks]]
) -> Series:
    """Of the task that stands for the whole language."""
    parts = [subtask.name for subtask in task.subtasks if subtask.name in records[-1].circuits]
    stages = [
        Stage(
            name=_name(record.step),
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
            name: SubtaskFigures(
                **record.subtasks[name].to_json() if name in record.subtasks else {},
                likeness=circuit.likeness(halves[-1][name]).value,
            )
            for name, circuit in circuits.items()
        }
        measured: dict[str, Any] = fields_of(CheckpointSummary, record) | {"subtasks": subtasks}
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
