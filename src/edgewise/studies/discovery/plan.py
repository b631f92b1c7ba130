"""The arguments of `discover`, checked as far as they can be without the model. This module imports no PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgewise.errors import EdgewiseError
from edgewise.options.commands import DISCOVERY_OPTIONS, DiscoverKeywords, DiscoveryOptions
from edgewise.options.fields import option_fields, split_options
from edgewise.options.groups import ClusterOptions, ModelSpec, ScoringOptions, TaskOptions
from edgewise.pipeline.plan import (
    TaskSpec,
    _is_table,
    _task_source,
    _with_defaults,
    floor_lines,
    is_classifier,
    read_task,
    sample_of,
)
from edgewise.tasks.files.read import Prompts, read_prompts
from edgewise.tasks.registry import _require_file
from edgewise.tasks.task import Task
from edgewise.text import counted

if TYPE_CHECKING:
    from edgewise.workers.scorer import ModelInfo

FEWEST_EXAMPLES = 4


@dataclass(frozen=True, eq=False)
class DiscoveryPlan:
    source: Prompts | Task
    """A table's rows, or a task to draw them from."""
    options: DiscoveryOptions
    model: ModelSpec
    cluster: ClusterOptions
    arguments: dict[str, Any]
    """As the summary records them."""
    ordinary_text: Sequence[str]

    @property
    def scoring(self) -> ScoringOptions:
        return self.model.scoring

    def identity(self, model: "ModelInfo") -> dict[str, Any]:
        """What the stored scores depend on, beside their own rows."""
        return {"command": "discover", "model": model.checksum, "dtype": model.record.dtype} | self.scoring.identity()


def plan_discovery(spec: TaskSpec, model: Any, tokenizer: Any, keywords: Mapping[str, Any]) -> DiscoveryPlan:
    for _, setting in option_fields(*DISCOVERY_OPTIONS, only=keywords):
        if setting.name not in DiscoverKeywords.__optional_keys__:
            raise EdgewiseError(f"The option {setting.name} does not apply to discover.")
    defaults = {"method": DiscoveryOptions.method, "metric": DiscoveryOptions.metric}
    options, task_options, scoring, hardware, cluster = split_options({**defaults, **keywords}, *DISCOVERY_OPTIONS)
    if scoring.seed >= 2**32:
        raise EdgewiseError(f"seed must be below 2**32, and is {scoring.seed}.")
    model, task_options = _with_defaults(spec, model, task_options)
    source: Prompts | Task
    if _is_table(spec):
        source = _read_rows(spec, task_options, options, is_classifier(model))
    else:
        source = read_task(spec, task_options, scoring.seed)
    inputs = source.inputs if isinstance(source, Prompts) else source._inputs
    if source.prompting.reasons:
        raise EdgewiseError("discover scores the answer straight after the prompt, so it takes no chain of thought.")
    given = {**asdict(task_options), **scoring.to_json(), **asdict(options)}
    arguments = {name: value for name, value in given.items() if name in DiscoverKeywords.__optional_keys__}
    return DiscoveryPlan(
        source,
        options,
        ModelSpec(model, tokenizer, scoring, hardware, precise=scoring.is_exact, sample=sample_of(inputs)),
        cluster,
        {"task": _task_source(spec), **arguments},
        floor_lines(scoring, inputs),
    )


def _read_rows(spec: TaskSpec, task_options: TaskOptions, options: DiscoveryOptions, labelled: bool) -> Prompts:
    for name, value in asdict(task_options).items():
        if value is not None and name not in ("column", "forced"):
            raise EdgewiseError(
                f"--{name.replace('_', '-')} applies only to a built-in task here. discover takes a table's prompts "
                "as they are written, so put any shots into them."
            )
    if isinstance(spec, str | Path):
        _require_file(str(Path(spec).expanduser()), labelled)
    prompts = read_prompts(spec, task_options.column or (), labelled)
    if task_options.forced is not None:
        prompts = replace(prompts, prompting=replace(prompts.prompting, forced=task_options.forced))
    if options.metric != "kl":
        used = prompts.rows[: options.n]
        if lacking := next((row for row in used if not (row.has_answer and row.example.corrupted)), None):
            raise EdgewiseError(
                f"{lacking.location} lacks an answer or a corrupted prompt, and the metric {options.metric} needs "
                "both. Give them, or use the metric kl."
            )
    require_enough(len({row.example for row in prompts.rows[: options.n]}), options, "are given")
    return prompts


def require_enough(n_examples: int, options: DiscoveryOptions, that: str) -> None:
    """Half of the examples find the groups, and each group needs one."""
    if n_examples < (needed := max(FEWEST_EXAMPLES, 2 * (options.groups or 0))):
        fix = ", or ask for fewer groups" if needed > FEWEST_EXAMPLES else ""
        raise EdgewiseError(
            f"Too few distinct examples {that}: {counted(n_examples, 'example', 'examples')}, where {needed} are the "
            f"least. Give about 30 for each group that you expect{fix}."
        )
