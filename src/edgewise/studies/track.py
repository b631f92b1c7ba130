"""`track`: the same examples on each of a series of checkpoints, and how the scores change along them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.findings.track import track_findings
from edgewise.models.loading.folders import (
    Checkpoints,
    after_base,
    checkpoints_in,
    labels_of,
    listed_checkpoints,
    located,
)
from edgewise.options.commands import CircuitOptions, StabilityOptions, TrackOptions
from edgewise.options.fields import command
from edgewise.options.loaded import origin_of
from edgewise.pipeline.plan import Plan, is_classifier, plan_study
from edgewise.progress import ProgressDisplay
from edgewise.records import digest
from edgewise.store.folder import Folder
from edgewise.store.formation import Tracked, TrackSummary, TrainingSummary
from edgewise.store.store import Key, open_store, require_free
from edgewise.studies.results import Result, publish, read_summary, with_command
from edgewise.tasks.task import first_unanswered
from edgewise.workers.pool import sharing_workers

_GROWING = ("n", "accuracy_n", "model", "base")
"""The arguments that may change within one folder, so long as it loses nothing."""
_NEXT_TOKEN = (
    "Each checkpoint would answer in its own way. So that all get the same examples, a row without an answer is "
    "scored here at its next token alone, and its partner is any other row."
)


@command(TrackOptions)
def track(options: TrackOptions) -> Result:
    """Score the same examples on each of a series of checkpoints, and say what changed and when.

    `checkpoints` is a folder of numbered checkpoints or adapters. Or else `model` lists them: hub names,
    `name@revision`, folders, or models in memory. A mapping gives each a name or a step. `base` is the model that
    training started from, which goes first. The other options are the flags of `edgewise track`.
    """
    series = _find_series(options)
    plan = _plan_each_run(options, series)
    arguments, extent = _arguments(options, plan, series), _extent(plan, series)
    require_free(options.out)
    # This imports PyTorch, which takes seconds, so any mistake in the plan has been reported by now.
    from edgewise.studies.checkpoint_runs import CheckpointRuns, measure_runs

    name = f"track {plan.task.name} {Path(series.folder or series.in_order[0].name).name}"
    key, say = _key(plan, arguments, extent), ProgressDisplay(options.progress).say
    with open_store(options.out, name, key, say, plan.scoring.is_reusable) as store, sharing_workers() as scope:
        runs = CheckpointRuns(plan, series, scope, store)
        measured, notices = measure_runs(runs)
        summary = TrackSummary(
            **dict(measured),
            command="track",
            title=_title(plan, series),
            arguments=arguments,
            given_in_python=_given_in_python(options, arguments),
            extent=extent,
            whole_nodes=runs.last.run._record.whole_nodes,
            notices=[*series.notices, *runs.notices, *notices],
            findings=list(track_findings(measured, options.method, _training_of(series, measured, arguments["task"]))),
        )
        summary = with_command(summary, options)
        return Result(summary, publish(summary, store.folder))


def _find_series(options: TrackOptions) -> Checkpoints:
    if options.model is not None and options.checkpoints is not None:
        raise EdgewiseError(
            "Give a folder as `--checkpoints` or each model as `--model`, not both. `--base` puts the model that "
            "training started from before a folder's checkpoints."
        )
    if options.checkpoints is not None:
        folder, (found, notices) = Path(options.checkpoints).expanduser().resolve(), checkpoints_in(options.checkpoints)
        found = [replace(each, source=str(Path(each.source).parent.resolve() / each.name)) for each in found]
    elif options.model is not None:
        folder, (found, notices) = None, listed_checkpoints(options.model)
    else:
        raise EdgewiseError("Give a folder of checkpoints as `--checkpoints`, or two or more models as `--model`.")
    found = found if options.base is None else after_base(options.base, found)
    if len(found) < 2:
        there = f"There is only {found[0].name}." if found else "There is none."
        mend = "Give another, or the model that training started from as `--base`."
        raise EdgewiseError(" ".join([f"`track` compares two or more checkpoints. {there}", *notices, mend]))
    return Checkpoints(found, folder, notices)


def _plan_each_run(options: TrackOptions, series: Checkpoints) -> Plan:
    """The ordinary run that each checkpoint gets, here with the last one as its model."""
    given = {name: value for name, value in options.given.items() if name in CircuitOptions.declared()}
    given |= {"model": series.in_order[-1].source, "method": options.method}
    plan, seed = plan_study(StabilityOptions.of(**given, knockouts=False)), options.scoring.seed
    if plan.task.prompting.reasons:
        raise EdgewiseError(
            "A chain of thought is text that each model writes itself, so the checkpoints would not be scored on the "
            "same examples. Leave that out, or run `stability` on each checkpoint and then `compare`."
        )
    plan = replace(plan, is_in_series=True)
    if not is_classifier(plan.model.source) and any(first_unanswered(each, seed) for each in plan.task.subtasks):
        plan = replace(plan, task=replace(plan.task, notes=[*plan.task.notes, _NEXT_TOKEN]))
    return plan if len(plan.task.subtasks) > 1 else replace(plan, call=CircuitOptions.of(**given), analysis=None)


def _training_of(series: Checkpoints, measured: Tracked, task: str | None) -> TrainingSummary | None:
    """The run of `train` that made exactly these checkpoints, if they are tracked on the language that they learnt."""
    for folder in map(Folder, (series.folder, series.folder.parent)) if series.folder else ():
        with suppress(EdgewiseError):  # the summary is missing, damaged or another program's
            if isinstance(run := read_summary(folder), TrainingSummary) and run.arguments["language"] == task:
                steps = [point.step for point in measured.checkpoints]
                return run if steps == [point.step for point in run.checkpoints] else None
    return None


def _title(plan: Plan, series: Checkpoints) -> str:
    task, labels = plan.task.name, labels_of(series.in_order)
    return f"{task} through {series.folder.name}" if series.folder else f"{task} from {labels[0]} to {labels[-1]}"


def _arguments(options: TrackOptions, plan: Plan, series: Checkpoints) -> dict[str, Any]:
    """As the summary records them. A model or tokenizer that was given in memory is None."""

    def address(source: Any) -> str | None:
        source = origin_of(source)
        return str(located(source)) if isinstance(source, str | Path) else None

    listed = () if series.folder else series.in_order[options.base is not None :]
    return {
        "task": plan.arguments["task"],
        "checkpoints": series.folder and str(series.folder),
        "model": [address(each.source) for each in listed],
        "base": address(options.base),
        "tokenizer": address(options.tokenizer),
        **{name: value for name, value in plan.arguments.items() if name in options.declared()},
        "dtype": plan.model.hardware.dtype,
    }


def _given_in_python(options: TrackOptions, arguments: Mapping[str, Any]) -> list[str]:
    objects = [name for name in ("base", "tokenizer") if getattr(options, name) is not None and arguments[name] is None]
    return [*objects, "model"] if None in arguments["model"] or isinstance(options.model, Mapping) else objects


def _extent(plan: Plan, series: Checkpoints) -> dict[str, Any]:
    """How far the run goes. The checkpoints within a folder do not count, since a trainer may delete them."""
    n, accuracy_n = max(plan.sizes.values()), plan.scoring.accuracy_n
    models = [
        str(located(each.origin)) if each.is_named else each.name
        for each in series.in_order
        if not (each.is_named and series.folder in Path(each.origin).absolute().parents[:2])
    ]
    return {"n": n, "accuracy_n": n if accuracy_n is None else accuracy_n, "model": models}


def _key(plan: Plan, arguments: Mapping[str, Any], extent: Mapping[str, Any]) -> Key:
    """A series may gain examples and checkpoints."""
    rows = [[each.name, list(each.source)] for each in plan.task.subtasks if not callable(each.source)]
    settings = {name: value for name, value in arguments.items() if name not in _GROWING}
    return Key(
        {"command": "track", **settings, "task": plan.task.name, "rows of the task": digest(rows)},
        {"n": extent["n"], "accuracy_n": extent["accuracy_n"]}
        | {f"the model {name}": 1 for name in extent["model"]}
        | {f"the subtask {name!r}": 1 for name in plan.sizes},
    )
