"""How a training run is stored in its folder, and resumes from it.

`states/step-N` holds all that a checkpoint is: the weights, AdamW's moments and the measurements. `checkpoints/step-N`
is the same model as a Hugging Face folder. It is made from the state, and made again if it is damaged.
"""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import Any

from safetensors.numpy import save

from edgewise.circuits.blocks import Blocks
from edgewise.formation.languages import language_for
from edgewise.formation.trainer import Arrays, Checkpoint, config_for, lacks_interventions, next_checkpoint
from edgewise.models.loading.attention_only import symbol_tokenizer
from edgewise.options.commands import TrainingOptions
from edgewise.store.folder import Folder, Piece, write_file
from edgewise.store.formation import CheckpointRecord
from edgewise.store.keys import Key, Out
from edgewise.store.store import Store, open_store

Grid = Mapping[str, list[int]]
"""A sweep's values of k, m, heads and seed. It is empty for a single model."""


class TrainingRun:
    """One model's checkpoints so far, and the folder that stores them."""

    def __init__(self, training: TrainingOptions, folder: Folder | None) -> None:
        self.training, self.folder = training, folder
        self.records: list[CheckpointRecord] = []
        self.blocks: list[dict[str, Blocks]] = []
        self.latest: Checkpoint | None = None
        # A stored step that is not in the options, such as the end of a shorter run, is a checkpoint too.
        self._schedule = sorted({*training.schedule, *(_stored_steps(folder) if folder else ())})

    @property
    def step(self) -> int:
        return self.latest.record.step if self.latest else 0

    def missing_steps(self) -> int:
        return sum(step - before for before, step in pairwise([0, *self._schedule]) if not self._load(step))

    def resume(self, device: str | None) -> partial[Checkpoint] | None:
        """Takes up the stored checkpoints, and gives the job that makes the first missing one, if any is missing."""
        for step in self._schedule[len(self.records) :]:
            stored = self._load(step)
            if not stored or lacks_interventions(self.training, stored.record):
                self.latest = stored or self.latest
                return partial(next_checkpoint, self.training, device, self.latest, step)
            self._append(stored)
        return None

    def store(self, checkpoint: Checkpoint) -> None:
        if self.folder:
            name = f"states/{_name(checkpoint.record.step)}"
            self.folder.write_piece(name, Piece(dict(checkpoint.state), checkpoint.record.to_json()))
        self._append(checkpoint)

    def _load(self, step: int) -> Checkpoint | None:
        unit = self.folder.read_piece(f"states/{_name(step)}") if self.folder else None
        return Checkpoint(unit.tensors, CheckpointRecord.model_validate(unit.record)) if unit else None

    def _append(self, checkpoint: Checkpoint) -> None:
        self.latest = checkpoint
        self.records.append(checkpoint.record)
        self.blocks.append(checkpoint.blocks(self.training))
        if self.folder:
            for name, content in _model_files(self.training, checkpoint.state).items():
                path = self.folder.path / "checkpoints" / _name(self.step) / name
                if not path.is_file() or path.read_bytes() != content:
                    write_file(path, content)


def open_training(
    out: Out | None, title: str, arguments: Mapping[str, Any], grid: Grid
) -> AbstractContextManager[Store]:
    """A run may gain steps and checkpoints, and a sweep may gain values."""
    free = ("steps", "checkpoints", "target_gap", *grid)
    fixed = {"command": "train", "sweep": bool(grid)} | {k: v for k, v in arguments.items() if k not in free}
    values = {f"{axis} {value}": 1 for axis in grid for value in grid[axis]}
    return open_store(out, f"train {title}", Key(fixed, {"steps": arguments["steps"], **values}))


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


def _stored_steps(folder: Folder, within: str = "") -> list[int]:
    return [int(name.rpartition("-")[2]) for name in folder.pieces(f"{within}states/step-*[0-9]")]


def _name(step: int) -> str:
    return f"step-{step:06d}"
