"""The commands in a report's footer. They follow from the summary, so a study that was run from Python has them too."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from edgewise.options.commands import DiscoverOptions, DiscoveryOptions, TrackOptions, TrainingOptions, TrainOptions
from edgewise.options.fields import format_numbers
from edgewise.options.groups import AnalysisOptions, ComparisonOptions, ScoringOptions
from edgewise.report.page import Invocation
from edgewise.store.summaries import ComparisonSummary, RunSummary, Summary

Flags = Mapping[str, Any]

_POSITIONAL = ("task", "recipe", "language")
_FOLDER = "runs/repeat"  # where a later command finds the run
_OWN_DEFAULTS: dict[str, list[type]] = {"discover": [DiscoverOptions, DiscoveryOptions], "track": [TrackOptions]}


def invocation(summary: Summary) -> Invocation:
    """The commands that repeat a result in a POSIX shell, or else the objects that only Python can give."""
    stored = summary.model_dump(mode="json", include={"arguments", "analysis", "model"})
    arguments, analysis, model = (stored.get(key, {}) for key in ("arguments", "analysis", "model"))
    metrics = [arguments.get("metric"), *(curve.metric_name for curve in getattr(summary, "curves", None) or ())]
    is_object = {
        "task": arguments.get("task", "") is None,
        "model": model.get("source", "") is None,
        "tokenizer": model.get("own_tokenizer", False),
        "metric": any(str(name).startswith("function ") for name in metrics),
        "similarity": str(analysis.get("similarity")).startswith("function "),
        "runs": isinstance(summary, ComparisonSummary) and not all(run.folder for run in summary.runs),
    }
    objects = [name for name in is_object if is_object[name]]
    objects = list(dict.fromkeys([*objects, *getattr(summary, "given_in_python", ())]))
    commands = [] if objects else _commands(summary, arguments, analysis, model)
    return Invocation(commands=[shlex.join(["edgewise", *words]) for words in commands], objects=objects)


def _commands(summary: Summary, arguments: Flags, analysis: Flags, model: Flags) -> list[list[str]]:
    if isinstance(summary, ComparisonSummary):
        return [["compare", *(str(run.folder) for run in summary.runs), *_words(_changed(analysis, ComparisonOptions))]]
    command = [summary.command, *(arguments[key] for key in _POSITIONAL if key in arguments)]
    given = {name: value for name, value in arguments.items() if name not in _POSITIONAL}
    flags = _model_flags(model) | given | _model_flags(model)  # they come first, and pin what was given
    if isinstance(summary, RunSummary):
        return _run_commands(summary, command, _changed(flags, ScoringOptions), analysis)
    if summary.command == "train":
        as_typed = {
            name: format_numbers(value) or None if isinstance(value, list) else value for name, value in flags.items()
        }
        flags = _changed(as_typed, TrainingOptions, TrainOptions)
        if isinstance(arguments.get("m"), list):  # a sweep over m has another default context
            flags["context"] = arguments.get("context")
    elif summary.command != "reproduce":  # a recipe has defaults of its own
        flags = _changed(
            flags | dict(analysis), *_OWN_DEFAULTS.get(summary.command, ()), ScoringOptions, AnalysisOptions
        )
    return [[*command, *_words(flags | {"quick": flags.get("quick") or None})]]


def _run_commands(run: RunSummary, command: list[str], flags: dict[str, Any], analysis: Flags) -> list[list[str]]:
    """The scoring command, and then any `analyze` and `evaluate` that the folder has had since."""
    if run.verification:
        flags["verify"] = run.verification[0].top.edges
    first_analysis, predates_knockouts = {}, "verdicts" in run.caveats
    if predates_knockouts:  # its margin was one of likeness
        analysis = {name: value for name, value in analysis.items() if name != "margin"}
    if run.command == "stability":  # one seed serves scores and statistics, and one `top` statistics and transfer
        first_analysis = {**analysis, "seed": run.arguments.seed, **({"top": run.transfer.top} if run.transfer else {})}
        flags |= _changed(first_analysis, AnalysisOptions) | {"transfer": bool(run.transfer) or None}
        if run.knockouts is None and not predates_knockouts:
            flags["knockouts"] = False
    later = []
    if analysis != first_analysis:
        later.append(["analyze", _FOLDER, *_words({k: v for k, v in analysis.items() if v != first_analysis.get(k)})])
    for curve in run.curves or ():
        n_random = len(curve.curve[0].absolute.random or ())
        metric = None if curve.metric_name == run.arguments.metric else curve.metric_name
        chosen = {"subtask": curve.subtask, "metric": metric, "fresh": curve.fresh or None, "random": n_random}
        later.append(["evaluate", _FOLDER, *_words(chosen)])
    return [[*command, *_words(flags | {"out": _FOLDER if later else None})], *later]


def _model_flags(model: Flags) -> dict[str, Any]:
    if not model:
        return {}
    name = f"{model['source'].partition('@')[0]}@{model['revision']}" if model["revision"] else model["source"]
    # A run with an `exact_dtype` was given no dtype, and one that is given would hold for its exact patches too.
    is_default_dtype = "exact_dtype" in model or (model["device"] == "cpu" and model["dtype"] == "float32")
    return {"model": name, "dtype": None if is_default_dtype else model["dtype"]}


def _changed(flags: Flags, *kinds: Any) -> dict[str, Any]:
    defaults = {name: each.default for kind in kinds[::-1] for name, each in kind.own().items()}
    return {name: value for name, value in flags.items() if name not in defaults or value != defaults[name]}


def _words(flags: Flags) -> Iterator[str]:
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            for each in value if isinstance(value, list) else [value]:
                yield from (f"--{flag}", str(each))
