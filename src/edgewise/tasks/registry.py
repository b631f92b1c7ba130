"""From a name or a path, and the command line's options, to a task."""

import os
import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.options.fields import flag_of
from edgewise.options.groups import TaskOptions
from edgewise.tasks.builtin.completions import dyck, greater_than, induction, ioi, look_alikes
from edgewise.tasks.builtin.reasoning import addition, boolean, sports
from edgewise.tasks.examples import NO_SHOTS_IN_CONVERSATIONS
from edgewise.tasks.files.headers import ROLES, TEXT_ANSWERS, TOKEN_ID_ANSWERS, Rank, suggested_role
from edgewise.tasks.files.read import read_task
from edgewise.tasks.files.table import read_text
from edgewise.tasks.files.to_examples import read_worked
from edgewise.tasks.prompting import Prompting
from edgewise.tasks.task import Task, has_conversations, split_at_random

PROMPT_OPTIONS = ("shots", "prompting", "worked", "forced")
_OF_TABLES = ("column", "by", "template", "random_cells")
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


def resolve_task(
    spec: object, options: TaskOptions, *, seed: int = 0, labelled: bool = False, divide: bool = False
) -> Task:
    """`spec` is a built-in task's name, a path, or rows in memory. `seed` is for random cells.

    A `labelled` task is for a classifier. With `divide`, a table gets subtasks if any of its columns can give them.
    """
    options = with_roles(options)
    if isinstance(spec, str) and spec in BUILT_INS:
        build, allowed = BUILT_INS[spec]
        arguments = _task_arguments(spec, options, allowed)
        task = build(**arguments, seed=seed) if "random_cells" in allowed else build(**arguments)
    else:
        name = "a table"
        if isinstance(spec, str | Path):
            name = str(spec)
            require_file(os.path.expanduser(spec), labelled)  # noqa: PTH111
        _task_arguments(name, options, (*_OF_TABLES, *(() if labelled else ("words", *PROMPT_OPTIONS))))
        task = read_task(spec, options, labelled, divide)
        if options.random_cells is not None:
            task = split_at_random(task, options.random_cells, seed)
    task = replace(task, prompting=_prompting(task.prompting, options))
    if has_conversations(task) and task.prompting.style != "zero-shot":
        raise EdgewiseError(NO_SHOTS_IN_CONVERSATIONS)
    for subtask in task.subtasks:
        # Drawing one example now finds any fault in the prompting before a model is loaded.
        next(task.candidates(subtask, 0, seed=seed, blocks=1, lone=True))
    return task


def with_roles(options: TaskOptions) -> TaskOptions:
    """With each `column` under its role's own name, where a synonym was given."""
    chosen: dict[str, str] = {}
    for choice in options.column or ():
        name, _, header = choice.partition("=")
        role, rank = suggested_role(name)
        if rank > Rank.SYNONYM or not (header.strip() or choice == "answer="):
            raise EdgewiseError(
                f"--column takes NAME=HEADER, as in answer=gold, not {choice!r}. NAME is one of {', '.join(ROLES)}."
            )
        if chosen.setdefault(role, header) != header:
            raise EdgewiseError(f"--column gives {role} two headers, {chosen[role]!r} and {header!r}. Keep one.")
    if chosen.keys() & TEXT_ANSWERS and chosen.keys() & TOKEN_ID_ANSWERS:
        raise EdgewiseError("--column names answers both as text and as token ids. Keep one kind.")
    ways = {"--by": options.by, "--random-cells": options.random_cells, "--column subtask": chosen.get("subtask")}
    if len(given := [flag for flag, value in ways.items() if value is not None]) > 1:
        raise EdgewiseError(f"{given[0]} and {given[1]} each give the subtasks. Keep one.")
    if options.random_cells is not None and len(options.template or ()) > 1:
        raise EdgewiseError("--random-cells and several templates each give the subtasks. Keep one template.")
    return options.replace(column=chosen)


def require_file(spec: str, labelled: bool = False) -> None:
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
    given = options.stated
    for name in given:
        if name not in allowed:
            takes = ", ".join(map(flag_of, allowed)) or "no task options"
            raise EdgewiseError(f"{flag_of(name)} does not apply to {spec}, which takes {takes}.")
    return {name: value for name, value in given.items() if name not in PROMPT_OPTIONS}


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


SHIPPED_TEXT = Path(__file__).with_name("ordinary.txt")
"""Model-written text that belongs to no task, which gives a Fisher study its floor."""
_READ_CHARACTERS = 200_000  # far more than the floor needs
_LINE_CHARACTERS = 160


def ordinary_lines(path: str | None = None) -> list[str]:
    """The distinct lines of a user's file, or of the shipped one, in a fixed random order. Long ones are wrapped."""
    text = read_text(Path(path) if path else SHIPPED_TEXT)[:_READ_CHARACTERS]
    lines = sorted({part for line in text.splitlines() for part in textwrap.wrap(line.strip(), _LINE_CHARACTERS)})
    return Random(0).sample(lines, len(lines))
