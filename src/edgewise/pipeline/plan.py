"""A study's arguments, checked as far as they can be without the model. This module imports no PyTorch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import SHIPPED, classifier_kind, language_of, pinned, short_name
from edgewise.options.commands import (
    CircuitOptions,
    DiscoverOptions,
    DiscoveryOptions,
    PatchOptions,
    StabilityOptions,
    StudyOptions,
)
from edgewise.options.groups import (
    DEFAULT_MODEL,
    DEFAULT_N,
    DIVERGENCES,
    AnalysisOptions,
    ModelSpec,
    ScoringOptions,
    TaskOptions,
    WorkerOptions,
)
from edgewise.progress import ProgressDisplay
from edgewise.store.store import Out, require_free
from edgewise.store.summaries import ModelRecord
from edgewise.tasks.builtin.completions import swapped_brackets
from edgewise.tasks.examples import Spans, question_of
from edgewise.tasks.files.read import Prompts, read_prompts
from edgewise.tasks.pairing import Rows, cluster_notes
from edgewise.tasks.prompting import shot_count
from edgewise.tasks.registry import BUILT_INS, ordinary_lines, require_file, resolve_task, with_roles
from edgewise.tasks.task import Subtask, Task, clusters_of, first_unanswered, has_conversations, names_of, rows_of
from edgewise.text import counted, listed

if TYPE_CHECKING:
    from edgewise.workers.scorer import ModelInfo


TaskSpec = Task | str | Path | Iterable[Any]
"""The last kind is rows in memory: a DataFrame, or mappings. They may be a generator, so they are read only once."""

ALL_ROWS = "all"
"""The one subtask of `discover`. The probes' seeds are made from this name."""
_FLOOR_INPUTS = 40
_FEWEST_TO_GROUP = 4


@dataclass(frozen=True, eq=False)
class Plan:
    call: StudyOptions
    """The arguments as they were given."""
    task: Task
    is_table: bool
    """Whether the task is a file or rows in memory, whose columns edgewise had to give their roles."""
    sizes: dict[str, int]
    """For each subtask that is used, how many of its examples."""
    blocks: dict[str, int]
    model: ModelSpec
    arguments: dict[str, Any]
    """As the summary records them."""
    analysis: AnalysisOptions | None = None
    verify: int = 0
    transfer: bool = False
    positions: bool = False
    ordinary_text: Sequence[str] = ()
    """For a Fisher study, the lines that its floor is made of."""
    knockouts: bool = False
    tested_pairs: Sequence[tuple[str, str]] = ()
    """Pairs of subtasks that the knockouts must test, however many subtasks there are."""
    is_in_series: bool = False
    """Whether other checkpoints get the same pairs, which can then depend on no response."""
    is_early_checkpoint: bool = False
    """Whether a later checkpoint follows. This one may not know yet which answers are plausible."""
    discovery: DiscoveryOptions | None = None
    table: Prompts | None = None
    """For `discover`, the user's rows with all of their cells, since it writes them out again."""

    @property
    def command(self) -> str:
        return self.call.name

    @property
    def scoring(self) -> ScoringOptions:
        return self.model.scoring

    @property
    def pool(self) -> WorkerOptions:
        return self.call.pool

    def begin(self, out: Out | None, show_progress: bool) -> ProgressDisplay:
        """Refuse a folder that is in use, and say how a table was read while a mistake in that still costs nothing."""
        require_free(out)
        progress = ProgressDisplay(show_progress, names_of(self.task))
        for note in self.task.notes if self.is_table else ():
            progress.say(note)
        return progress

    def with_notes(self, notes: Sequence[str], progress: ProgressDisplay) -> "Plan":
        """For what is known of a table only once the model is loaded."""
        for note in notes if self.is_table else ():
            progress.say(note)
        return replace(self, task=replace(self.task, notes=[*self.task.notes, *notes]))

    def identity(self, model: "ModelInfo") -> dict[str, Any]:
        """What makes this run differ from others, however many examples and subtasks it has."""
        return {"command": self.command, "model": model.checksum, "dtype": model.record.dtype} | self.scoring.identity()

    def exact_dtype(self, model: "ModelInfo") -> str | None:
        """Most single edges change the metric by less than 16 bits resolve, so those are used only if asked for."""
        is_coarse = not self.model.hardware.dtype and model.record.dtype in ("bfloat16", "float16")
        return "float32" if is_coarse and (self.verify or self.scoring.refine) else None

    def model_record(self, model: "ModelInfo") -> ModelRecord:
        of_study = {"exact_dtype": self.exact_dtype(model), "own_tokenizer": self.model.tokenizer is not None or None}
        return ModelRecord.model_validate(dict(model.record) | of_study)

    def folder_title(self, model: "ModelInfo") -> str:
        return f"{self.task.name} {short_name(model.record.name)}"

    def python_objects(self) -> dict[str, Any]:
        """The caller's own objects, which a folder cannot hold, and which `evaluate` needs again."""
        model = None if self.model.is_named else self.model.source
        return {"task": self.task, "model": model, "tokenizer": self.model.tokenizer, "metric": self.scoring.metric}


def plan_study(call: CircuitOptions) -> Plan:
    spec, tokenizer, hardware, verify, positions = call.task, call.tokenizer, call.hardware, call.verify, call.positions
    stability = call if isinstance(call, StabilityOptions) else None
    analysis = stability.analysis if stability else None
    model, task_options = _with_defaults(spec, call.model, call.task_options)
    labelled = is_classifier(model)
    if labelled and positions:
        raise EdgewiseError("`positions` needs a language model, and this is a classifier. Leave it out.")
    task = read_task(spec, task_options, call.scoring.seed, labelled, divide=bool(stability and stability.knockouts))
    task_options = task_options.replace(by=[task._divided_by]) if task._divided_by else task_options
    scoring = _with_chat(call, call.resolved_scoring(task.metric), task)
    _check_study(task, analysis, positions)
    sizes = {subtask.name: _size_of(spec, subtask, scoring) for subtask in task.subtasks}
    for subtask in task.subtasks:
        require_answers(task, subtask, scoring)
    blocks = {each.name: task.blocks_for(each, scoring.blocks, not scoring.needs_corrupted) for each in task.subtasks}
    return Plan(
        call,
        replace(task, notes=[*_task_notes(spec, task, sizes), *_small_file_notes(spec, task, blocks, scoring)]),
        _is_table(spec),
        sizes,
        blocks,
        ModelSpec(
            model,
            tokenizer,
            scoring,
            hardware,
            # By default, `refine` and `verify` leave the run's dtype alone, and patch in float32 themselves.
            precise=scoring.is_exact or bool(hardware.dtype and (verify or scoring.refine)),
            sample=sample_of(task._inputs),
        ),
        {"task": _task_source(spec), **dict(task_options), **scoring.to_json()}
        | ({"positions": True} if positions else {}),
        analysis,
        verify,
        bool(stability and stability.transfer),
        positions,
        floor_lines(scoring, task._inputs) if scoring.has_floor else (),
        bool(stability and stability.knockouts),
    )


def require_answers(task: Task, subtask: Subtask, scoring: ScoringOptions) -> None:
    """Refuses the options that mean nothing for a row that has no answer."""
    needs = {
        f"the metric {scoring.metric_name} needs one. Give the answers, or give `--metric kl`": (
            scoring.metric not in DIVERGENCES
        ),
        "only an answer can be correct or wrong. Give the answers, or leave out `--examples`": scoring.examples
        != "all",
        "a forced reply needs one. Give the answers, or leave out `--forced`": task.prompting.forced,
        "a chain of thought is scored at its answer. Give the answers, or leave out `--prompting`": (
            task.prompting.reasons
        ),
        "a shot shows its answer. Give the answers, or leave out `--shots`": (
            shot_count(task.prompting) and not task.prompting.worked
        ),
    }
    need = next((need for need, applies in needs.items() if applies), None)
    if need and (row := first_unanswered(subtask, scoring.seed)):
        raise EdgewiseError(f"In subtask {subtask.name!r}, {question_of(row)[:60]!r} has no answer, and {need}.")


def _with_chat(call: StudyOptions, scoring: ScoringOptions, task: Task) -> ScoringOptions:
    """Conversations need no flag."""
    if not has_conversations(task):
        return scoring
    if call.given.get("chat") is False:
        raise EdgewiseError("These rows are conversations, which only a chat template can write. Leave out `chat`.")
    return scoring.replace(chat=True)


def is_classifier(model: Any) -> bool:
    return model not in (DEFAULT_MODEL, SHIPPED) and classifier_kind(model) is not None


def sample_of(inputs: Sequence[str]) -> str | None:
    return str(inputs[0]) if inputs else None


def floor_lines(scoring: ScoringOptions, inputs: Sequence[str]) -> Sequence[str]:
    """What the floor is made of: lines of ordinary text, or the names of some of a task's images, evenly chosen."""
    if inputs and scoring.floor:
        raise EdgewiseError("`floor` is a file of text. For images and tensors, the floor is made by shuffling them.")
    distinct = list(dict.fromkeys(map(str, inputs)))
    return distinct[:: max(len(distinct) // _FLOOR_INPUTS, 1)] if inputs else ordinary_lines(scoring.floor)


def _check_study(task: Task, analysis: AnalysisOptions | None, positions: bool) -> None:
    if analysis:
        analysis.check({subtask.name: subtask.labels for subtask in task.subtasks})
    for subtask in task.subtasks if positions else ():
        for row in rows_of(subtask) if subtask.size else ():
            if isinstance(row.spans, Spans):
                row.spans.check()


def plan_patch(call: PatchOptions) -> Plan:
    spec, subtask, scoring = call.task, call.subtask, call.scoring
    model, task_options = _with_defaults(spec, call.model, call.task_options)
    if is_classifier(model):
        raise EdgewiseError("`patch` needs a language model. For a classifier, use `circuit --method exact`.")
    task, is_dyck = read_task(spec, task_options, scoring.seed), _task_source(spec) == "dyck"
    if is_dyck and subtask in (None, "swapped") and task_options.partition is None:
        task = swapped_brackets(**{k: v for k, v in task_options if v and k in ("k", "m", "context")})
    chosen = next((each for each in task.subtasks if subtask in (None, each.name)), None)
    if chosen is None:
        names, hint = listed([each.name for each in task.subtasks]), " `--partition` gives others." if is_dyck else ""
        raise EdgewiseError(f"The task has no subtask {subtask!r}. It has {names}.{hint}")

    sizes = {chosen.name: _size_of(spec, chosen, scoring)}
    notes = list(_task_notes(spec, task, sizes))
    if len(task.subtasks) > 1:
        notes.append(f"This is the subtask {chosen.name!r}, one of {len(task.subtasks)}. `--subtask` picks another.")
    can_compare = task.metric == "kl" and not first_unanswered(chosen, scoring.seed)
    scoring = scoring.replace(metric=scoring.metric or ("logit-diff" if can_compare else task.metric), blocks=1)
    scoring = _with_chat(call, scoring, task)
    require_answers(task, chosen, scoring)
    settings = {name: value for name, value in scoring.to_json().items() if name in call.declared()}
    arguments = {"task": _task_source(spec), "subtask": subtask, **dict(task_options), **settings}
    model = ModelSpec(model, call.tokenizer, scoring, call.hardware, precise=True)
    return Plan(call, replace(task, notes=notes), _is_table(spec), sizes, {chosen.name: 1}, model, arguments)


def plan_discovery(call: DiscoverOptions) -> Plan:
    spec, options, scoring = call.task, call.grouping, call.resolved_scoring("kl")
    model, task_options = _with_defaults(spec, call.model, call.task_options)
    table = _read_rows(call, task_options, is_classifier(model)) if _is_table(spec) else None
    task = _as_one_subtask(table) if table else read_task(spec, task_options, scoring.seed)
    if task.prompting.reasons:
        raise EdgewiseError("discover scores the answer straight after the prompt, so it takes no chain of thought.")
    scoring = _with_chat(call, scoring, task)
    given = {**dict(task_options), **scoring.to_json(), **dict(options)}
    arguments = {name: value for name, value in given.items() if name in call.declared()}
    return Plan(
        call,
        task,
        _is_table(spec),
        {subtask.name: _size_of(spec, subtask, scoring) for subtask in task.subtasks},
        {subtask.name: 1 for subtask in task.subtasks},
        ModelSpec(model, call.tokenizer, scoring, call.hardware, scoring.is_exact, sample=sample_of(task._inputs)),
        {"task": _task_source(spec), **arguments},
        ordinary_text=floor_lines(scoring, task._inputs),
        discovery=options,
        table=table,
    )


def _as_one_subtask(table: Prompts) -> Task:
    everything = Subtask(ALL_ROWS, Rows.of((row.example for row in table.rows), None))
    return Task(table.name, [everything], prompting=table.prompting, notes=table.notes, _inputs=table.inputs)


def _read_rows(options: DiscoverOptions, task_options: TaskOptions, labelled: bool) -> Prompts:
    spec = options.task
    for name, value in task_options:
        if value is not None and name not in ("column", "template", "words", "forced"):
            raise EdgewiseError(
                f"--{name.replace('_', '-')} applies only to a built-in task here. discover takes a table's prompts "
                "as they are written, so put any shots into them."
            )
    if isinstance(spec, str | Path):
        require_file(str(Path(spec).expanduser()), labelled)
    prompts = read_prompts(spec, task_options, labelled)
    if task_options.forced is not None:
        prompts = replace(prompts, prompting=replace(prompts.prompting, forced=task_options.forced))
    if options.metric != "kl":
        used = prompts.rows[: options.n]
        if lacking := next((row for row in used if not (row.has_answer and row.example.corrupted)), None):
            raise EdgewiseError(
                f"{lacking.location} lacks an answer or a corrupted prompt, and the metric {options.metric} needs "
                "both. Give them, or use the metric kl."
            )
    require_enough(len({row.example for row in prompts.rows[: options.n]}), options.grouping, "are given")
    return prompts


def require_enough(n_examples: int, options: DiscoveryOptions, that: str) -> None:
    """Half of the examples find the groups, and each group needs one."""
    if n_examples < (needed := max(_FEWEST_TO_GROUP, 2 * (options.groups or 0))):
        fix = ", or ask for fewer groups" if needed > _FEWEST_TO_GROUP else ""
        raise EdgewiseError(
            f"Too few distinct examples {that}: {counted(n_examples, 'example', 'examples')}, where {needed} are the "
            f"least. Give about 30 for each group that you expect{fix}."
        )


def _with_defaults(spec: TaskSpec, model: Any, options: TaskOptions) -> tuple[Any, TaskOptions]:
    """For `dyck` and `induction`, the default language is the model's own. For `dyck`, the model is the shipped one."""
    name, options = _task_source(spec), with_roles(options)
    model = (SHIPPED if name == "dyck" else DEFAULT_MODEL) if model is None else pinned(model)
    if name not in ("dyck", "induction"):
        return model, options
    language = {key: len(value) if key == "symbols" else value for key, value in language_of(model).items()}
    trained_on: dict[str, Any] = {key: value for key, value in language.items() if key in BUILT_INS[name][1]}
    return model, options.replace(**{k: v for k, v in trained_on.items() if getattr(options, k) is None})


def read_task(spec: TaskSpec, options: TaskOptions, seed: int, labelled: bool = False, divide: bool = False) -> Task:
    if not isinstance(spec, Task):
        return resolve_task(spec, options, seed=seed, labelled=labelled, divide=divide)
    if given := list(options.stated):
        raise EdgewiseError(f"The option {given[0]} shapes a built-in task or a file. Set it on the Task itself.")
    return spec


def _task_source(spec: TaskSpec) -> str | None:
    """The name or path by which a later command can find the task again."""
    if not isinstance(spec, str | Path):
        return None
    return str(spec if spec in BUILT_INS else Path(spec).expanduser().resolve())


def _is_table(spec: TaskSpec) -> bool:
    return not isinstance(spec, Task) and _task_source(spec) not in BUILT_INS


def _size_of(spec: TaskSpec, subtask: Subtask, scoring: ScoringOptions) -> int:
    """By default, the whole of a user's own list is scored."""
    whole = None if _task_source(spec) in BUILT_INS else subtask.size
    n = scoring.n or whole or DEFAULT_N
    return min(n, subtask.size or n)


def _task_notes(spec: TaskSpec, task: Task, sizes: Mapping[str, int]) -> Iterator[str]:
    """What the user should know of how the task was read, and of how much of it is used."""
    lists = [(subtask, sizes[subtask.name]) for subtask in task.subtasks if subtask.size and subtask.name in sizes]
    yield from task.notes
    yield from cluster_notes({subtask.name: clusters_of(task, subtask, range(n)) for subtask, n in lists})
    if any(rows_of(subtask).baseline and n > 1 for subtask, n in lists):
        yield "Every row has the same corrupted prompt, so the figures hold for that prompt alone."
    cut_at = [n for subtask, n in lists if n != subtask.size]
    if cut_at and _task_source(spec) not in BUILT_INS:
        yield f"Only the first {cut_at[0]:,} examples of a subtask are scored. If they are sorted, shuffle them."


def _small_file_notes(spec: TaskSpec, task: Task, blocks: Mapping[str, int], scoring: ScoringOptions) -> Iterator[str]:
    """Rows that borrow each other's prompts are not independent, which leaves a small file little evidence."""
    lending = [each for each in task.subtasks if _is_table(spec) and each.size and rows_of(each).need_partners]
    small = [each for each in lending if len(rows_of(each)) < 2 * scoring.blocks] if scoring.needs_corrupted else []
    if small:
        name, size = min(((each.name, len(rows_of(each))) for each in small), key=lambda each: blocks[each[0]])
        whose = f"the {size} rows of {name!r}" if len(task.subtasks) > 1 else f"the {size} rows"
        yield (
            f"Rows that have no corrupted prompt borrow another row's prompt, so {whose} make only "
            f"{counted(blocks[name], 'independent block')}, and intervals and verdicts will be weak or absent. Give a "
            f"column of corrupted prompts, or {2 * scoring.blocks} rows or more in each subtask."
        )
