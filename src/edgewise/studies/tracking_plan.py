"""The arguments of `track`, checked as far as they can be without a model. This module imports no PyTorch."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import located
from edgewise.models.loading.series import Checkpoint, after_base, checkpoints_in, labels_of, listed_checkpoints
from edgewise.options.commands import CircuitOptions, StabilityOptions, TrackOptions
from edgewise.pipeline.plan import Plan, plan_study
from edgewise.records import digest
from edgewise.store.keys import Key, Out
from edgewise.store.store import Store, open_store

_GROWING = ("n", "accuracy_n", "model", "base")
"""The arguments that may change within one folder, so long as it loses nothing."""


@dataclass(frozen=True, eq=False)
class TrackingPlan:
    study: Plan
    """The run that each checkpoint gets, here with the last one as its model."""
    checkpoints: Sequence[Checkpoint]
    folder: Path | None
    """The folder of checkpoints, if that is how they were given."""
    arguments: dict[str, Any]
    given_in_python: list[str]
    notices: Sequence[str]

    @property
    def title(self) -> str:
        task, labels = self.study.task.name, labels_of(self.checkpoints)
        return f"{task} through {self.folder.name}" if self.folder else f"{task} from {labels[0]} to {labels[-1]}"

    @property
    def extent(self) -> dict[str, Any]:
        n, accuracy_n = max(self.study.sizes.values()), self.study.scoring.accuracy_n
        listed = [each for each in self.checkpoints if not self.folder or not self.is_in_folder(each)]
        models = [str(located(each.source)) if each.is_named else each.name for each in listed]
        return {"n": n, "accuracy_n": n if accuracy_n is None else accuracy_n, "model": models}

    def is_in_folder(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.is_named and self.folder in Path(checkpoint.source).absolute().parents[:2]

    def open_store(self, out: Out | None) -> AbstractContextManager[Store]:
        """A series may gain examples and checkpoints."""
        task, extent = self.study.task, self.extent
        rows = [[each.name, list(each.source)] for each in task.subtasks if not callable(each.source)]
        settings = {name: value for name, value in self.arguments.items() if name not in _GROWING}
        fixed = {"command": "track", **settings, "task": task.name, "rows of the task": digest(rows)}
        growing = {"n": extent["n"], "accuracy_n": extent["accuracy_n"]} | {
            f"the model {x}": 1 for x in extent["model"]
        }
        title = f"track {task.name} {self.folder.name if self.folder else Path(self.checkpoints[0].name).name}"
        return open_store(out, title, Key(fixed, growing))


def plan_tracking(call: TrackOptions) -> TrackingPlan:
    models, checkpoints, base, tokenizer = call.model, call.checkpoints, call.base, call.tokenizer
    folder = None if checkpoints is None else Path(checkpoints).expanduser().resolve()
    given, notices = _series(models, checkpoints)
    series = given if base is None else after_base(base, given)
    if len(series) < 2:
        found = f"There is only {series[0].name}." if series else "There is none."
        mend = "Give another, or the model that training started from as `--base`."
        raise EdgewiseError(" ".join([f"`track` compares two or more checkpoints. {found}", *notices, mend]))

    each_run = {name: value for name, value in call.given.items() if name in CircuitOptions.declared()}
    each_run |= {"model": series[-1].source, "method": call.method}
    study = plan_study(StabilityOptions.of(**each_run, knockouts=False))
    _require_fixed_examples(study)
    if len(study.task.subtasks) == 1:
        study = replace(study, call=CircuitOptions.of(**each_run), analysis=None)
    sources = {"model": [] if folder else [each.source for each in given], "base": base, "tokenizer": tokenizer}
    arguments = {
        "task": study.arguments["task"],
        "checkpoints": folder and str(folder),
        "model": list(map(_address, sources["model"])),
        **{name: _address(sources[name]) for name in ("base", "tokenizer")},
        **{name: value for name, value in study.arguments.items() if name in call.declared()},
        "dtype": study.model.hardware.dtype,
    }
    objects = [name for name in ("base", "tokenizer") if sources[name] is not None and arguments[name] is None]
    objects += ["model"] if None in arguments["model"] or isinstance(models, Mapping) else []
    return TrackingPlan(study, series, folder, arguments, objects, notices)


def _series(models: Any, checkpoints: str | Path | None) -> tuple[list[Checkpoint], list[str]]:
    if models is not None and checkpoints is not None:
        raise EdgewiseError(
            "Give a folder as `--checkpoints` or each model as `--model`, not both. `--base` puts the model that "
            "training started from before a folder's checkpoints."
        )
    if checkpoints is not None:
        found, notices = checkpoints_in(checkpoints)
        return [replace(each, source=str(Path(each.source).parent.resolve() / each.name)) for each in found], notices
    if models is None:
        raise EdgewiseError("Give a folder of checkpoints as `--checkpoints`, or two or more models as `--model`.")
    return listed_checkpoints(models)


def _require_fixed_examples(study: Plan) -> None:
    if study.task.prompting.reasons:
        raise EdgewiseError(
            "A chain of thought is text that each model writes itself, so the checkpoints would not be scored on the "
            "same examples. Leave that out, or run `stability` on each checkpoint and then `compare`."
        )


def _address(source: Any) -> str | None:
    return str(located(source)) if isinstance(source, str | Path) else None
