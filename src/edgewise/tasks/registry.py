"""From a name or a path, and the command line's options, to a task."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.options import Options, format_numbers, option, parse_numbers
from edgewise.tasks.builtin.reasoning import addition, boolean, sports
from edgewise.tasks.builtin.sequences import dyck, induction
from edgewise.tasks.builtin.templates import greater_than, ioi, look_alikes
from edgewise.tasks.files.headers import ROLES, TEXT_ANSWERS, TOKEN_ID_ANSWERS, Rank, suggested_role
from edgewise.tasks.files.read import read_task
from edgewise.tasks.files.to_examples import read_worked
from edgewise.tasks.prompting import Prompting
from edgewise.tasks.task import Task, split_at_random


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    """What the command line can change about a task. None leaves the task's default."""

    column: tuple[str, ...] | None = option(
        None, "Files: read a column under another header, as in answer=gold. Repeatable."
    )
    by: tuple[str, ...] | None = option(None, "Files: a subtask for each value of this column. Repeat it for a grid.")
    random_cells: int | None = option(None, "Files and sports: split the problems into this many random subtasks.")
    digits: int | None = option(None, "Addition: operands have 1 up to this many digits (default 3, at most 8).")
    partition: str | None = option(
        None,
        "Addition: by digits (default) or carry. Dyck: depth (default), distance, type. "
        "Induction: repeated (default) or period.",
    )
    shots: int | None = option(None, "How many solved problems go before each question.")
    prompting: str | None = option(None, "The prompt's style: zero-shot, few-shot or chain-of-thought.")
    worked: str | None = option(
        None, "A BIG-Bench Hard chain-of-thought prompt file, to take the shots from.", is_path=True
    )
    forced: bool | None = option(None, "Count an example as right if its answer is likelier than its wrong answer.")
    operators: str | None = option(None, "Boolean: not, not-and or not-and-or (default).")
    max_length: int | None = option(None, "Boolean: the most words, parentheses aside (default 5, at most 9).")
    max_depth: int | None = option(None, "Boolean: the deepest nesting of parentheses (default 2, at most 6).")
    corruption: str | None = option(None, "IOI: new-names (default), or swap the two names' roles, as MIB does.")
    k: int | None = option(None, "Dyck: the types of bracket. By default the checkpoint's, or 2.")
    m: int | None = option(None, "Dyck: the deepest nesting. By default the checkpoint's, or 8.")
    context: int | None = option(
        None, "Dyck, induction: the most tokens in a prompt. By default the checkpoint's, or 64."
    )
    symbols: int | None = option(None, "Induction: how many symbols there are. By default the checkpoint's, or 32.")
    periods: str | None = option(None, "Induction: as in 16 or 8-32. By default the checkpoint's, or half the context.")

    def __post_init__(self) -> None:
        if self.periods is not None:
            object.__setattr__(self, "periods", _periods(self.periods))
        super().__post_init__()
        if self.column is not None:
            object.__setattr__(self, "column", _column_choices(self.column) or None)
        if self.worked is not None:
            object.__setattr__(self, "worked", str(Path(self.worked).expanduser().resolve()))
        if self.by is not None:
            object.__setattr__(self, "by", _strings("by", self.by) or None)
        ways = {"--by": self.by, "--random-cells": self.random_cells}
        ways["--column subtask"] = tuple(c for c in self.column or () if c.startswith("subtask=")) or None
        if len(given := [flag for flag, value in ways.items() if value is not None]) > 1:
            raise EdgewiseError(f"{given[0]} and {given[1]} each give the subtasks. Keep one.")


def _column_choices(column: object) -> tuple[str, ...]:
    if isinstance(column, Mapping):
        column = [f"{role}={header}" for role, header in column.items()]
    chosen: dict[str, str] = {}
    for choice in _strings("column", column):
        name, _, header = choice.partition("=")
        role, rank = suggested_role(name)
        if rank > Rank.SYNONYM or not header.strip():
            raise EdgewiseError(
                f"--column takes NAME=HEADER, as in answer=gold, not {choice!r}. NAME is one of {', '.join(ROLES)}."
            )
        if chosen.setdefault(role, header) != header:
            raise EdgewiseError(f"--column gives {role} two headers, {chosen[role]!r} and {header!r}. Keep one.")
    if chosen.keys() & TEXT_ANSWERS and chosen.keys() & TOKEN_ID_ANSWERS:
        raise EdgewiseError("--column names answers both as text and as token ids. Keep one kind.")
    return tuple(f"{role}={header}" for role, header in chosen.items())


def _periods(given: object) -> str | None:
    """Python may give a number or a list of them. They are recorded as the flag takes them."""
    values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return format_numbers(sorted({*parse_numbers("periods", map(str, values))}))


def _strings(name: str, value: object) -> tuple[str, ...]:
    values = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(text, str) and text.strip() for text in values):
        raise EdgewiseError(f"--{name} takes a string that is not empty, or a list of them, not {value!r}.")
    return tuple(map(str, values))


PROMPT_OPTIONS = ("shots", "prompting", "worked", "forced")
BUILT_INS: dict[str, tuple[Callable[..., Task], tuple[str, ...]]] = {
    "addition": (addition, ("digits", "partition", *PROMPT_OPTIONS)),
    "boolean": (boolean, ("operators", "max_length", "max_depth", *PROMPT_OPTIONS)),
    "dyck": (dyck, ("k", "m", "context", "partition")),
    "greater-than": (greater_than, ()),
    "induction": (induction, ("symbols", "periods", "context", "partition")),
    "ioi": (ioi, ("corruption", "forced")),
    "look-alikes": (look_alikes, ("forced",)),
    "sports": (sports, ("random_cells", *PROMPT_OPTIONS)),
}
"""Each built-in task's function, and the options that apply to it."""


def resolve_task(spec: object, options: TaskOptions, *, seed: int = 0, labelled: bool = False) -> Task:
    """`spec` is a built-in task's name, a path, or rows in memory. `seed` is for random cells.

    A `labelled` task is for a classifier.
    """
    if isinstance(spec, str) and spec in BUILT_INS:
        build, allowed = BUILT_INS[spec]
        arguments = _task_arguments(spec, options, allowed)
        task = build(**arguments, seed=seed) if "random_cells" in allowed else build(**arguments)
    else:
        name = "a table"
        if isinstance(spec, str | Path):
            name = str(spec)
            _require_file(os.path.expanduser(spec), labelled)  # noqa: PTH111
        _task_arguments(name, options, ("column", "by", "random_cells", *(() if labelled else PROMPT_OPTIONS)))
        task = read_task(spec, options.column or (), options.by or (), options.random_cells is not None, labelled)
        if options.random_cells is not None:
            task = split_at_random(task, options.random_cells, seed)
    task = replace(task, prompting=_prompting(task.prompting, options))
    for subtask in task.subtasks:
        # Drawing one example now finds any fault in the prompting before a model is loaded.
        next(task.candidates(subtask, 0, seed=seed, blocks=1, lone=True))
    return task


def _require_file(spec: str, labelled: bool = False) -> None:
    if os.path.isdir(spec):  # noqa: PTH112  (Path.is_dir raises for a very long name)
        if labelled:
            return
        raise EdgewiseError(
            f"{spec} is a folder. Name the file in it that holds the prompts, or give an image classifier as `--model`."
        )
    if not os.path.isfile(spec):  # noqa: PTH113
        raise EdgewiseError(f"{spec!r} is not a file, nor a built-in task: {', '.join(BUILT_INS)}.")


def _task_arguments(spec: str, options: TaskOptions, allowed: tuple[str, ...]) -> dict[str, Any]:
    """The given options, other than those for prompting. Refuses any that is not `allowed`."""
    given = {name: value for name, value in asdict(options).items() if value is not None}
    for name in given:
        if name not in allowed:
            takes = ", ".join(map(_flag, allowed)) or "no task options"
            raise EdgewiseError(f"{_flag(name)} does not apply to {spec}, which takes {takes}.")
    return {name: value for name, value in given.items() if name not in PROMPT_OPTIONS}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _prompting(prompting: Prompting, options: TaskOptions) -> Prompting:
    style = prompting.style
    if options.worked is not None:
        worked = read_worked(options.worked)
        prompting = replace(worked, instruction=worked.instruction or prompting.instruction, choices=prompting.choices)
    if options.prompting is not None:
        style = options.prompting
    elif options.shots == 0:
        style = "zero-shot"
    elif options.shots is not None or options.worked is not None:
        style = "few-shot"
    forced = prompting.forced if options.forced is None else options.forced
    return replace(prompting, style=style, shots=options.shots, forced=forced)
