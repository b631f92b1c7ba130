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
from edgewise.store.folder import Folder, write_file
from edgewise.store.formation import CheckpointRecord
from edgewise.store.output import Out, differing, open_output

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
            self.folder.write_unit(name, checkpoint.state, checkpoint.record.to_json())
        self._append(checkpoint)

    def _load(self, step: int) -> Checkpoint | None:
        unit = self.folder.read_unit(f"states/{_name(step)}") if self.folder else None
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


def claim_folder(
    out: Out | None, title: str, arguments: Mapping[str, Any], grid: Grid
) -> AbstractContextManager[Folder | None]:
    """Locks `out`, unless it holds another run. A run may gain steps and checkpoints, and a sweep may gain values."""
    growing = ("steps", "checkpoints", "target_gap", *grid)
    identity = {"command": "train", "sweep": bool(grid)} | {k: v for k, v in arguments.items() if k not in growing}

    def shrinking_options(folder: Folder, stored_grid: Grid | None, _: object) -> list[str]:
        reached = max(_stored_steps(folder, "*/" if grid else ""), default=0)
        if reached > arguments["steps"]:
            return [f"steps, which there are {reached:,} and can only grow"]
        return _shrinking_axes(folder, stored_grid, grid)

    def differences_by_summary(folder: Folder) -> list[str] | None:
        summary = folder.summary()
        if "command" not in summary:
            return None
        stored = {"command": summary["command"], "sweep": "models" in summary, **summary.get("arguments", {})}
        return differing(stored, identity, growing)

    return open_output(
        out, f"train {title}", identity, dict(grid), shrinking_options, compare_files=differences_by_summary
    )


def _shrinking_axes(folder: Folder, stored: Grid | None, wanted: Grid) -> list[str]:
    """Values that were added since the sweep last finished may be taken back, by a command that adds no others."""
    shrinking = [axis for axis in wanted if stored is None or not {*stored[axis]} <= {*wanted[axis]}]
    adds_values = stored is not None and any(not {*wanted[axis]} <= {*stored[axis]} for axis in wanted)
    if not shrinking or adds_values:
        return shrinking
    finished = folder.read("summary.json")["models"] if folder.is_finished() else []
    return [axis for axis in shrinking if any(model["arguments"][axis] not in wanted[axis] for model in finished)]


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
    return [int(name.rpartition("-")[2]) for name in folder.units(f"{within}states/step-*[0-9]")]


def _name(step: int) -> str:
    return f"step-{step:06d}"
