"""Getting the task and the model of a study: for a new run, or again for one that was scored before."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.models.loading import Model, load_model
from edgewise.patching.batches import default_budget
from edgewise.patching.experiment import Experiment
from edgewise.patching.pairs import Pair
from edgewise.studies.records import Scored
from edgewise.studies.results import Run, graph_of
from edgewise.studies.settings import METRICS, Hardware, Scoring
from edgewise.tasks.registry import TaskOptions, resolve_task
from edgewise.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Setup:
    """A model, with how it is scored."""

    model: Model
    scoring: Scoring  # with its metric filled in
    budget: int

    def experiment(self, pairs: Sequence[Pair]) -> Experiment:
        assert self.scoring.metric is not None
        experiment = Experiment(self.model.transformer, pairs, self.scoring.metric, self.budget)
        return experiment.ablating(self.scoring.ablation)


def set_up(source: Any, tokenizer: Any, scoring: Scoring, hardware: Hardware) -> Setup:
    seed = scoring.seed if scoring.random_weights else None
    model = load_model(
        source, tokenizer, device=hardware.device, dtype=hardware.dtype, bos=scoring.bos, random_seed=seed
    )
    return Setup(model, scoring, hardware.batch_tokens or default_budget(model.transformer))


def task_of(spec: Task | str | Path, options: TaskOptions, seed: int) -> Task:
    if not isinstance(spec, Task):
        return resolve_task(str(spec), options, seed=seed)
    if given := [name for name, value in asdict(options).items() if value is not None]:
        raise EdgewiseError(f"The option {given[0]} shapes a built-in task or a file. Set it on the Task itself.")
    return spec


def setup_again(run: Run, given: Mapping[str, Any], hardware: Hardware) -> Setup:
    """The model and settings of `run`. What it was given as objects must be `given` again."""
    arguments, known = run.summary["arguments"], run.summary["model"]
    metric = given.get("metric") or arguments["metric"]
    if not callable(metric) and metric not in METRICS:
        raise EdgewiseError(f"The run's metric is the {metric}. Evaluate it from Python, with `metric=`.")
    source = given.get("model") or known["source"]
    if source is None:
        raise EdgewiseError("The run's model was one in memory. Evaluate it from Python, with `model=`.")
    if source == known["source"]:
        source = f"{source.partition('@')[0]}@{known['revision']}" if known["revision"] else source
        hardware = replace(hardware, dtype=hardware.dtype or known["dtype"])
    scoring = Scoring(**_own(Scoring, arguments) | {"metric": metric})
    setup = set_up(source, given.get("tokenizer"), scoring, hardware)
    if setup.model.transformer.graph != graph_of(run):
        raise EdgewiseError(f"The model {setup.model.name} does not have the graph of the run's.")
    is_reloaded = not given.get("model") and hardware.dtype == known["dtype"]
    if is_reloaded and setup.model.fingerprint != known["fingerprint"]:
        raise EdgewiseError(f"The weights of {known['source']} have changed since the run.")
    return setup


def task_again(run: Run, given: Mapping[str, Any]) -> Task:
    arguments = run.summary["arguments"]
    if given.get("task"):
        return task_of(given["task"], TaskOptions(), arguments["seed"])
    if arguments["task"] is None:
        raise EdgewiseError("The run's task was made in Python. For fresh examples, evaluate it there, with `task=`.")
    return task_of(arguments["task"], TaskOptions(**_own(TaskOptions, arguments)), arguments["seed"])


def stored_pairs(subtask: Scored) -> list[Pair]:
    def restored(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    return [Pair(**{key: restored(value) for key, value in pair.items()}) for pair in subtask.record["pairs"]]


def _own(kind: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {setting.name: arguments[setting.name] for setting in fields(kind) if setting.name in arguments}
