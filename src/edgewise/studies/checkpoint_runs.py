"""An ordinary run for each checkpoint of a series, with one model in memory at a time, and what the runs show together.

The last checkpoint is scored first, since every other is compared with it. It is always loaded, so its run shows what
the examples are. Another checkpoint's stored run is used without loading the model, if it has those same examples and
the checkpoint's files have not changed, or have been deleted since.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binomtest

from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import Checkpoint, Checkpoints, labels_of
from edgewise.models.loading.series import (
    CheckpointFiles,
    common_dtype,
    different_graphs,
    require_one_architecture,
    shared_processor,
    shared_tokenizer,
)
from edgewise.pipeline.held_out import scores_with_origins
from edgewise.pipeline.pairs import plain_accuracies
from edgewise.pipeline.plan import Plan
from edgewise.pipeline.summary import effective_responses
from edgewise.progress import ProgressDisplay
from edgewise.records import IfPresent, Record, digest
from edgewise.stats.accuracy import wilson
from edgewise.stats.series import SplitCircuit, Stage, interval_of, measure_series
from edgewise.stats.subtasks import Subtasks
from edgewise.store.folder import Piece
from edgewise.store.formation import AccuracyChange, ScoredCheckpoint, Tracked, TrackedCheckpoint
from edgewise.store.store import Store, part_of
from edgewise.store.summaries import StabilitySummary
from edgewise.studies.results import Run, as_run
from edgewise.studies.stability import run_study
from edgewise.text import NOTICES, beside, copied, listed
from edgewise.workers.pool import ModelWorkers, Scope

_DRAWN_EDGES = 100
_ABLE = 0.5

Grades = dict[str, bool]
"""Whether the response to each prompt was right."""


class Entry(Record):
    """What the store remembers of a checkpoint that it has scored."""

    source: str | None
    step: int | None
    signature: str | None
    checksum: str
    folder: str | None
    plain_accuracy: IfPresent[float] = None


class Index(Record):
    """The state of a series, which advances with each checkpoint that is scored."""

    runs_made: int
    entries: dict[str, Entry]


@dataclass(frozen=True, eq=False)
class CheckpointRun:
    checkpoint: Checkpoint
    entry: Entry
    run: Run


class CheckpointRuns:
    """Creating this checks that the checkpoints can be compared, and scores the last one."""

    def __init__(self, plan: Plan, series: Checkpoints, scope: Scope, store: Store) -> None:
        self._plan, self._series, self._scope, self._store = plan, series, scope, store
        given = plan.model.tokenizer
        is_text = plan.model.sample is None
        files = [
            CheckpointFiles.of(checkpoint, may_look_up=given is None and is_text) for checkpoint in series.in_order
        ]
        require_one_architecture(files)
        self._dtype = plan.model.hardware.dtype or common_dtype(series.in_order, files)
        if is_text:
            self._tokenizers, self.notices = shared_tokenizer(files, given, series.folder, plan.scoring.chat)
        else:
            self._tokenizers = dict.fromkeys(
                (each.name for each in files), given or shared_processor(series.in_order, series.folder)
            )
            self.notices = []
        self._signatures = {each.name: each.signature for each in files}

        stored = store.latest("series", None, lambda piece: piece.record["runs_made"])
        self._index, self._saved = Index.model_validate(stored.record) if stored else Index(runs_made=0, entries={}), ""
        self._progress, last = ProgressDisplay(plan.call.progress), series.in_order[-1].name
        self._progress.say(f"Starting with the last checkpoint, {last}, which the others are compared with.")
        self.last = self._score(series.in_order[-1], None)
        self.checkpoints = self._with_deleted(list(series.in_order))

    def __iter__(self) -> Iterator[CheckpointRun]:
        for number, checkpoint in enumerate(self.checkpoints[:-1], 1):
            stored = self._stored(checkpoint)
            is_first = checkpoint is self._series.in_order[0]
            if is_first and stored and stored.entry.plain_accuracy is None and _fails_in_chat(self._plan, stored.run):
                stored = None  # it came later in the series when it was scored
            state = "is stored already" if stored else "is next"
            self._progress.update(state, f"{checkpoint.name} {state} ({number} of {len(self.checkpoints)}).")
            yield stored or self._score(checkpoint, self.last)
        yield self.last

    def _score(self, checkpoint: Checkpoint, last: CheckpointRun | None) -> CheckpointRun:
        study = self._plan
        hardware = study.model.hardware.replace(dtype=last.run._record.model.dtype if last else self._dtype)
        tokenizer = self._tokenizers[checkpoint.name]
        spec = replace(study.model, source=checkpoint.source, tokenizer=tokenizer, hardware=hardware)
        # The scope keeps this model for the run below, and drops the one before it first.
        workers = ModelWorkers(self._scope, spec, study.pool, ProgressDisplay(False))
        model = workers.model
        if last and model.graph != last.run._record.graph:
            raise different_graphs(checkpoint.name, last.checkpoint.name)

        # New weights under an old name get a new folder.
        words = re.findall(r"[a-z0-9]+", Path(checkpoint.name).name.lower())
        name = f"runs/{'-'.join(words)[-60:]}-{digest([checkpoint.name, model.checksum])[:8]}"
        try:
            # How a table was read is said once, with the run that comes first.
            plan = replace(study, model=spec, is_table=study.is_table and not last, is_early_checkpoint=bool(last))
            run = run_study(plan, part_of(self._store.folder, name), plan.call.progress)
        except EdgewiseError as error:
            raise EdgewiseError(f"At {checkpoint.name}: {error}") from error
        if last and _pairs_of(run) != _pairs_of(last.run):
            raise EdgewiseError(
                f"{checkpoint.name} and {last.checkpoint.name} got different examples, so they cannot be compared. A "
                "subtask's function must draw only from the generator that it is given."
            )
        entry = Entry(
            source=run._record.model.source,
            step=checkpoint.step,
            signature=self._signatures[checkpoint.name],
            checksum=model.checksum,
            folder=name if self._store.folder else None,
            plain_accuracy=_without_template(study, run, workers) if checkpoint is self._series.in_order[0] else None,
        )
        self._index = Index(runs_made=self._index.runs_made + 1, entries=self._index.entries | {checkpoint.name: entry})
        self._saved = self._store.save("series", None, Piece({}, self._index.to_json()), self._saved).name
        return CheckpointRun(checkpoint, entry, run)

    def _stored(self, checkpoint: Checkpoint) -> CheckpointRun | None:
        entry = self._index.entries.get(checkpoint.name)
        if not (self._store.folder and entry and entry.folder and entry.signature):
            return None
        if entry.signature != self._signatures.get(checkpoint.name, entry.signature):
            return None
        try:
            run = as_run(self._store.folder.path / entry.folder)
        except EdgewiseError:  # it is damaged, and scoring it again mends it
            return None
        return CheckpointRun(checkpoint, entry, run) if _conditions_of(run) == _conditions_of(self.last.run) else None

    def _with_deleted(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """A trainer deletes its old checkpoints as it goes. Those that were scored in time stay in the series."""
        steps, last_step = {each.step for each in checkpoints}, checkpoints[-1].step or 0
        deleted = [
            Checkpoint(name, entry.source, entry.step)
            for name, entry in self._index.entries.items()
            if name not in self._signatures and entry.source and not Path(entry.source).exists()
            if self._series.folder and entry.step is not None and entry.step not in steps and entry.step < last_step
        ]
        kept = [each for each in deleted if self._stored(each)]
        if kept:
            names = listed([each.name for each in kept])
            self.notices.append(
                f"These checkpoints are no longer in the folder, so their stored scores are used: {names}."
            )
        if lost := [each.name for each in deleted if each not in kept]:
            self.notices.append(
                f"These checkpoints were deleted before they were scored on these examples: {listed(lost)}."
            )
        return sorted([*checkpoints, *kept], key=lambda each: each.step or 0) if kept else checkpoints


def _fails_in_chat(plan: Plan, run: Run) -> bool:
    accuracies = np.array([row.accuracy for row in run._record.subtasks], float)  # NaN where none was measured
    return plan.scoring.chat and float(run._scores.weights() @ accuracies) < _ABLE


def _without_template(plan: Plan, run: Run, workers: ModelWorkers) -> float | None:
    """If the model fails in the chat template, its accuracy on the same examples as plain text."""
    if not _fails_in_chat(plan, run):
        return None
    graded = {each.name: len(each.record.responses) for each in run._scores.subtasks}
    accuracies = workers.call(plain_accuracies, plan.task, graded, plan.blocks)
    return None if accuracies is None else float(run._scores.weights() @ accuracies)


def _pairs_of(run: Run) -> list[object]:
    return [(each.name, each.record.pairs) for each in run._scores.subtasks]


def _conditions_of(run: Run) -> list[object]:
    """All that decides a run's scores and responses, apart from the weights."""
    record, floor = run._record, run._scores.floor
    subtasks = [
        (each.weight, [(response.prompt, response.answer) for response in each.responses])
        for each in (result.record for result in run._scores.subtasks)
    ]
    return [record.arguments, record.graph, record.model.dtype, _pairs_of(run), subtasks, floor and floor.record.pairs]


def measure_runs(runs: CheckpointRuns) -> tuple[Tracked, list[str]]:
    """What is measured along the series, and the notices of its runs. Only the last run's qualify the answer."""
    scored, grades, notices, first_with = list[ScoredCheckpoint](), list[Grades](), dict[str, str](), dict[str, str]()

    def stages() -> Iterator[tuple[Stage, Subtasks]]:
        """Notes what the summary needs of each run, which is then dropped."""
        for each, label in zip(runs, labels_of(runs.checkpoints), strict=True):
            scored.append(_scored(each, first_with.setdefault(each.entry.checksum, each.checkpoint.name)))
            grades.append(
                {r.prompt: bool(r.correct) for result in each.run._scores.subtasks for r in result.record.graded}
            )
            for notice in each.run._record.notices or ():
                notices.setdefault(_subject(notice), f"At {label}: {notice}")
            yield _stage(each, label), scores_with_origins(each.run._scores)

    last = runs.last.run
    series = measure_series(last._record.graph, stages(), scores_with_origins(last._scores))
    checkpoints = [TrackedCheckpoint(**dict(a), **dict(b)) for a, b in zip(series.checkpoints, scored, strict=True)]
    measured: dict[str, Any] = dict(series) | {"checkpoints": checkpoints}
    tracked = Tracked(
        **measured,
        graph=last._record.graph,
        n=last._record.n,
        accuracy_change=_accuracy_change(grades[0], grades[-1]),
        floor_likeness=_floor_likeness(last),
    )
    own = last._record.notices or []
    earlier = [notice for subject, notice in notices.items() if subject not in map(_subject, own)]
    return tracked, [*copied(own, last._record.placed), *beside(NOTICES, *earlier)]


def _subject(notice: str) -> str:
    """Its first sentence without the numbers, which differ from one checkpoint to the next."""
    return re.sub(r"\d+", "", notice.partition(". ")[0])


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
        plain_accuracy=each.entry.plain_accuracy,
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
