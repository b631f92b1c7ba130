"""The rows that `discover` works on: drawing them from a task, counting each once, and writing them out again."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.engine.pairs import nearest_in_length
from edgewise.models.classifiers.classifier import Classifier
from edgewise.options.groups import DEFAULT_N
from edgewise.pipeline.examples import best_pair
from edgewise.records import digest
from edgewise.store.discovery import RowsExtent
from edgewise.store.folder import Folder, write_file
from edgewise.tasks.examples import Example, TokenId
from edgewise.tasks.files.read import PromptRow, Prompts
from edgewise.tasks.pairing import connected_groups
from edgewise.tasks.task import Subtask, Task, rows_of
from edgewise.text import to_csv
from edgewise.workers.scorer import Scorer

LEFT_OUT = "left out"
_LARGEST_UNIT = 0.05
"""As a share of the examples. A larger unit could be a whole group, which would then lie in only one of the halves."""


def draw_rows(scorer: Scorer, task: Task, n: int | None, is_built_in: bool) -> Prompts:
    """The subtasks take turns, so that a larger `n` only appends rows. Their names and labels become columns."""
    sizes = {}
    for subtask in task.subtasks:
        wanted = n or (None if is_built_in else subtask.size) or DEFAULT_N
        sizes[subtask.name] = min(wanted, subtask.size or wanted)
    turns = ((each, index) for index in range(max(sizes.values())) for each in task.subtasks)
    rows = [_drawn_row(scorer, task, subtask, index) for subtask, index in turns if index < sizes[subtask.name]]
    labels = dict.fromkeys(label for subtask in task.subtasks for label in subtask.labels)
    columns = {f"earlier_{name}": name for name in ("subtask", *labels)}
    return Prompts(task.name, rows, "answer", columns, task.prompting, task.notes)


def _drawn_row(scorer: Scorer, task: Task, subtask: Subtask, index: int) -> PromptRow:
    """A list may mix kinds of prompt, so its rows are not each other's corrupted prompts."""
    is_alone = bool(subtask.size) and rows_of(subtask).need_partners
    candidates = task.candidates(subtask, index, seed=scorer.options.seed, blocks=1, lone=is_alone)
    if is_alone:
        example = replace(next(candidates), corrupted=None)
    elif isinstance(scorer.model, Classifier):
        example = best_pair(scorer, index, candidates)[0]
    else:
        example = nearest_in_length(candidates, scorer.model.tokenizer, scorer.options.metric_name)
    cells: dict[str, object] = {"clean": example.clean, "corrupted": example.corrupted or ""}
    if isinstance(example.answer, TokenId) and isinstance(example.wrong_answer, TokenId):
        cells |= {"correct_idx": str(example.answer.number), "incorrect_idx": str(example.wrong_answer.number)}
    else:
        cells |= {"answer": list(example.accepted) or example.answer}
        cells |= {"wrong_answer": list(example.rejected) or example.wrong_answer or ""}
    cells |= {f"earlier_{name}": str(value) for name, value in {"subtask": subtask.name, **subtask.labels}.items()}
    return PromptRow(example, True, f"Example {index + 1} of subtask {subtask.name!r}", cells)


@dataclass(frozen=True, eq=False)
class DistinctRows:
    """The first row of each distinct example. Only those are scored and counted."""

    prompts: Prompts
    n: int | None
    """If only the first so many rows are used."""

    @property
    def used(self) -> Sequence[PromptRow]:
        return self.prompts.rows[: self.n]

    @cached_property
    def are_paired(self) -> bool:
        """Rows that were corrupted in two ways would be grouped by that, so it is all of them or none."""
        return all(row.example.corrupted is not None for row in self.used)

    @cached_property
    def places(self) -> list[int | None]:
        """For every row, the number of its distinct example."""
        numbers: dict[tuple[Example, bool], int] = {}
        keys = [(self._as_scored(row).example, row.has_answer) for row in self.prompts.rows]
        for key in keys[: self.n]:
            numbers.setdefault(key, len(numbers))
        return list(map(numbers.get, keys))

    @cached_property
    def firsts(self) -> list[int]:
        return np.unique(np.array(self.places[: self.n], np.int64), return_index=True)[1].tolist()

    @cached_property
    def rows(self) -> list[PromptRow]:
        return [self._as_scored(self.prompts.rows[first]) for first in self.firsts]

    def extent(self, n: int | None = None) -> RowsExtent:
        """That of the rows that are used, or of the first `n` of them."""
        return RowsExtent(rows=len(self.used[:n]), digest=digest([repr(row.example) for row in self.used[:n]]))

    def units(self) -> tuple[Indices, bool]:
        """Each example's unit, and whether a chain of shared corrupted prompts was too long to be kept as one.

        The units' numbers go by their text, so that the held-out half does not depend on the order of the rows.
        """
        prompts = [(row.example.clean.strip(), (row.example.corrupted or "").strip()) for row in self.rows]
        has_one_baseline = len({corrupted for _, corrupted in prompts}) == 1
        linked = connected_groups(both[:1] if has_one_baseline else both for both in prompts)
        too_large = _too_large(linked)
        first_prompt: dict[int, str] = {}
        for (clean, _), unit in sorted(zip(prompts, linked, strict=True)):
            first_prompt.setdefault(unit, clean)
        names = [own[0] if unit in too_large else first_prompt[unit] for own, unit in zip(prompts, linked, strict=True)]
        units = np.unique(list(map(digest, names)), return_inverse=True)[1]
        return units, units.max() > max(linked)

    @cached_property
    def links(self) -> list[tuple[str, ...]]:
        """For each example, digests of those of its prompts that are some row's clean one."""
        prompts = [(row.example.clean.strip(), (row.example.corrupted or "").strip()) for row in self.rows]
        clean = {own for own, _ in prompts}
        return [tuple(digest(each)[:16] for each in both if each in clean) for both in prompts]

    @property
    def are_chained(self) -> bool:
        """Whether so many rows serve as each other's corrupted prompts that they cannot lie in one half."""
        return self.units()[1] and bool(_too_large(connected_groups(self.links)))

    @property
    def holds_out_corrupted(self) -> bool:
        """Whether the rows have corrupted prompts of their own, which stay in one half as their clean ones do."""
        return self.are_paired and len({row.example.corrupted for row in self.rows}) > 1 and not self.units()[1]

    def _as_scored(self, row: PromptRow) -> PromptRow:
        return row if self.are_paired else replace(row, example=replace(row.example, corrupted=None))


def _too_large(units: Sequence[int]) -> set[int]:
    return {unit for unit, size in Counter(units).items() if size > max(_LARGEST_UNIT * len(units), 4)}


def group_name(number: int | None) -> str:
    return LEFT_OUT if number is None else f"group {number}"


def write_rows(folder: Folder, rows: DistinctRows, groups: Sequence[int | None], answers: Sequence[str]) -> str:
    """Write the rows that were used, and give the file's name. `answers` are the model's own, by distinct example.

    The file is CSV unless that would change a cell, as it would a list, or text that a spreadsheet takes for a formula.
    """
    written = []
    for row, place, group in zip(rows.used, rows.places, groups, strict=False):
        own = {} if row.has_answer or place is None else {rows.prompts.answer_header: answers[place]}
        written.append({**row.cells, **own, "subtask": group_name(group)})
    headers = list(dict.fromkeys(header for cells in written for header in cells))
    table: list[list[Any]] = [[cells.get(header, "") for header in headers] for cells in written]
    if all(map(_survives_csv, (cell for cells in [headers, *table] for cell in cells))):
        name, content = "rows.csv", to_csv(headers, table)
    else:
        name, content = "rows.jsonl", "".join(json.dumps(cells) + "\n" for cells in written).encode()
    write_file(folder.path / name, content)
    if (earlier := folder.summary().get("rows_file")) in {"rows.csv", "rows.jsonl"} - {name}:
        (folder.path / earlier).unlink(missing_ok=True)
    return name


def _survives_csv(cell: object) -> bool:
    return isinstance(cell, str) and cell.replace("\n", "").isprintable() and not cell.startswith(tuple("=+-@"))
