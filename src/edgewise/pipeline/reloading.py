"""Getting the task and the model of a stored run again. What it was given as Python objects must be given again."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from edgewise.errors import EdgewiseError
from edgewise.options.groups import METHODS, METRICS, HardwareOptions, Metric, ModelSpec, ScoringOptions, TaskOptions
from edgewise.options.loaded import Loaded
from edgewise.pipeline.plan import read_task
from edgewise.store.legacy import require_own_tokens
from edgewise.store.scores import RunScores
from edgewise.store.summaries import RunSummary
from edgewise.tasks.task import Task

if TYPE_CHECKING:
    from edgewise.workers.scorer import Scorer


def reload_task(run: RunSummary, objects: Mapping[str, Any]) -> Task:
    spec = run.arguments.task if objects.get("task") is None else objects["task"]
    if spec is None:
        raise EdgewiseError("The run's task was made in Python. Give it again there, as `task=`.")
    options = TaskOptions.among({} if isinstance(spec, Task) else run.arguments.to_json())
    return read_task(spec, options, run.arguments.seed, bool(run.model.classifier))


def own_options(run: RunSummary, objects: Mapping[str, Any]) -> ScoringOptions:
    metric, given = run.arguments.metric, objects.get("metric")
    if metric in METRICS and given not in (None, metric):
        raise EdgewiseError(f"This works under the run's own metric, {metric}. Only `evaluate` takes another.")
    if metric not in METRICS and not callable(given):
        raise EdgewiseError(f"The run's own metric is the {metric}. Give it again from Python, with `metric=`.")
    return ScoringOptions.among(run.arguments.to_json() | {"metric": given or metric})


def options_under(run: RunSummary, metric: Metric) -> ScoringOptions:
    """For running circuits under another metric. No edge is scored, so the run's method must not limit the choice."""
    of_methods = {"refine", "samples", *(name for method in METHODS.values() for name in method.options)}
    kept = {name: value for name, value in run.arguments.to_json().items() if name not in of_methods}
    return ScoringOptions.among(kept | {"method": "exact", "metric": metric}).resolved(metric, (), taken=["metric"])


def reload_scorer(
    run: RunSummary,
    scores: RunScores,
    objects: Mapping[str, Any],
    hardware: HardwareOptions,
    scoring: ScoringOptions | None = None,
) -> "Scorer":
    """By default, `scoring` is the run's own."""
    scoring = scoring or own_options(run, objects)
    source = run.model.source if objects.get("model") is None else objects["model"]
    if source is None:
        raise EdgewiseError("The run's model was one in memory. Give it again from Python, with `model=`.")
    if source == run.model.source and run.model.revision:
        source = f"{source.partition('@')[0]}@{run.model.revision}"
    if not isinstance(source, Loaded):
        hardware = hardware.replace(dtype=hardware.dtype or run.model.dtype)

    from edgewise.workers.scorer import load_scorer  # it imports PyTorch, so any mistake has been reported first

    # Inputs in memory can be found by their names only while a task holds them.
    task = reload_task(run, objects) if run.task.sample and objects.get("task") is not None else None
    scorer = load_scorer(ModelSpec(source, objects.get("tokenizer"), scoring, hardware, sample=run.task.sample))
    scorer.cached("task", None, lambda: task)
    if scorer.model.fingerprint != run.model.fingerprint:
        raise EdgewiseError(
            f"The weights or settings of {scorer.model.name} are not those that the run scored, or are now rounded to "
            "float16. To try a circuit on another model, give it to `evaluate` with a run of that model."
        )
    if not run.model.classifier:
        require_own_tokens(scores, scorer.model.tokenizer, scoring.chat)
    return scorer
