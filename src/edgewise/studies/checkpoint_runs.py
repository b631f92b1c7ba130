"""Giving each checkpoint of a series an ordinary run, in a folder of its own, with one model in memory at a time.

The last checkpoint is scored first, since every other is compared with it. It is always loaded, so its run shows what
the examples are. Another checkpoint's stored run is used without loading the model, if it has those same examples and
the checkpoint's files have not changed, or have been deleted since.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from edgewise.errors import EdgewiseError
from edgewise.models.loading.series import (
    Checkpoint,
    CheckpointFiles,
    common_dtype,
    different_graphs,
    require_one_architecture,
    shared_processor,
    shared_tokenizer,
)
from edgewise.records import Record, digest
from edgewise.store.folder import Folder, Piece
from edgewise.store.keys import PartOfRun
from edgewise.studies.results import Run, as_run
from edgewise.studies.stability import run_study
from edgewise.studies.tracking_plan import TrackingPlan
from edgewise.terminal import ProgressDisplay
from edgewise.text import listed
from edgewise.workers.model_workers import ModelWorkers, Scope

_INDEX = "checkpoints"


class IndexEntry(Record):
    """What the folder remembers of a checkpoint that it has scored."""

    source: str | None
    step: int | None
    signature: str | None
    checksum: str
    folder: str | None


@dataclass(frozen=True, eq=False)
class CheckpointRun:
    checkpoint: Checkpoint
    entry: IndexEntry
    run: Run


class CheckpointRuns:
    """Creating this checks that the checkpoints can be compared, and scores the last one."""

    def __init__(self, plan: TrackingPlan, scope: Scope, folder: Folder | None, show_progress: bool) -> None:
        self._plan, self._scope, self._folder, self._shown = plan, scope, folder, show_progress
        self._progress = progress = ProgressDisplay(show_progress)
        given = plan.study.model.tokenizer
        is_text = plan.study.model.sample is None
        files = [
            CheckpointFiles.of(checkpoint, may_look_up=given is None and is_text) for checkpoint in plan.checkpoints
        ]
        require_one_architecture(files)
        self._dtype = plan.study.model.hardware.dtype or common_dtype(plan.checkpoints, files)
        if is_text:
            self._tokenizers, self.notices = shared_tokenizer(files, given, plan.folder, plan.study.scoring.chat)
        else:
            self._tokenizers = dict.fromkeys(
                (each.name for each in files), given or shared_processor(plan.checkpoints, plan.folder)
            )
            self.notices = []
        self._signatures = {each.name: each.signature for each in files}

        unit = folder.read_piece(_INDEX) if folder else None
        self._index = {name: IndexEntry(**entry) for name, entry in unit.record.items()} if unit else {}
        progress.say(
            f"Starting with the last checkpoint, {plan.checkpoints[-1].name}, which the others are compared with."
        )
        self.last = self._score(plan.checkpoints[-1], None)
        self.checkpoints = self._with_deleted(list(plan.checkpoints))

    def __iter__(self) -> Iterator[CheckpointRun]:
        for number, checkpoint in enumerate(self.checkpoints[:-1], 1):
            stored = self._stored(checkpoint)
            state = "is stored already" if stored else "is next"
            self._progress.say(f"{checkpoint.name} {state} ({number} of {len(self.checkpoints)}).")
            yield stored or self._score(checkpoint, self.last)
        yield self.last

    def _score(self, checkpoint: Checkpoint, last: CheckpointRun | None) -> CheckpointRun:
        study = self._plan.study
        hardware = study.model.hardware.replace(dtype=last.run._record.model.dtype if last else self._dtype)
        tokenizer = self._tokenizers[checkpoint.name]
        spec = replace(study.model, source=checkpoint.source, tokenizer=tokenizer, hardware=hardware)
        # The scope keeps this model for the run below, and drops the one before it first.
        model = ModelWorkers(self._scope, spec, study.cluster, ProgressDisplay(False)).model
        if last and model.graph != last.run._record.graph:
            raise different_graphs(checkpoint.name, last.checkpoint.name)

        # New weights under an old name get a new folder.
        words = re.findall(r"[a-z0-9]+", Path(checkpoint.name).name.lower())
        name = f"runs/{'-'.join(words)[-60:]}-{digest([checkpoint.name, model.checksum])[:8]}"
        out = PartOfRun(self._folder.path / name) if self._folder else None
        try:
            # How a table was read is said once, with the run that comes first.
            plan = replace(study, model=spec, is_table=study.is_table and not last, is_early_checkpoint=bool(last))
            run = run_study(plan, out, self._shown)
        except EdgewiseError as error:
            raise EdgewiseError(f"At {checkpoint.name}: {error}") from error
        if last and _pairs_of(run) != _pairs_of(last.run):
            raise EdgewiseError(
                f"{checkpoint.name} and {last.checkpoint.name} got different examples, so they cannot be compared. A "
                "subtask's function must draw only from the generator that it is given."
            )
        entry = IndexEntry(
            source=run._record.model.source,
            step=checkpoint.step,
            signature=self._signatures[checkpoint.name],
            checksum=model.checksum,
            folder=name if self._folder else None,
        )
        self._index[checkpoint.name] = entry
        if self._folder:
            self._folder.write_piece(_INDEX, Piece({}, {name: each.to_json() for name, each in self._index.items()}))
        return CheckpointRun(checkpoint, entry, run)

    def _stored(self, checkpoint: Checkpoint) -> CheckpointRun | None:
        entry = self._index.get(checkpoint.name)
        if not (self._folder and entry and entry.folder and entry.signature and self._plan.study.scoring.is_reusable):
            return None
        if entry.signature != self._signatures.get(checkpoint.name, entry.signature):
            return None
        try:
            run = as_run(self._folder.path / entry.folder)
        except EdgewiseError:  # it is damaged, and scoring it again mends it
            return None
        return CheckpointRun(checkpoint, entry, run) if _conditions_of(run) == _conditions_of(self.last.run) else None

    def _with_deleted(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """A trainer deletes its old checkpoints as it goes. Those that were scored in time stay in the series."""
        steps, last_step = {each.step for each in checkpoints}, checkpoints[-1].step or 0
        deleted = [
            Checkpoint(name, entry.source, entry.step)
            for name, entry in self._index.items()
            if name not in self._signatures and entry.source and not Path(entry.source).exists()
            if self._plan.folder and entry.step is not None and entry.step not in steps and entry.step < last_step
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
