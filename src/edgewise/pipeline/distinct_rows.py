"""The rows of `discover`: drawing them from a task, counting each once, tokenising them, and writing them out again.

The distinct rows are the examples of one subtask, which is scored like any other.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.engine.pairs import RowPlace
from edgewise.pipeline.examples import SubtaskExamples, check_token_ids, examples_with_ids, tokenise
from edgewise.pipeline.pairs import draw_floor
from edgewise.pipeline.plan import ALL_ROWS, Plan, require_enough
from edgewise.records import digest
from edgewise.store.folder import Folder, write_file
from edgewise.store.summaries import GradedResponse, RowsExtent
from edgewise.tasks.examples import OWN_ANSWER, Example, TokenId
from edgewise.tasks.files.read import PromptRow, Prompts
from edgewise.tasks.pairing import connected_groups
from edgewise.tasks.prompting import Prompting
from edgewise.tasks.task import Subtask, Task, rows_of
from edgewise.text import to_csv
from edgewise.workers.pool import ModelWorkers
from edgewise.workers.scorer import Scorer

LEFT_OUT = "left out"
_LARGEST_CLUSTER = 0.05
"""As a share of the examples. A larger one could be a whole group, which would then lie in only one of the halves."""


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

    def growing(self) -> dict[str, int | Sequence[Example]]:
        """Their part of a run's key. A finished folder takes the same rows again, and any that are appended to them."""
        return {"the number of rows": len(self.used), "the rows": [row.example for row in self.used]}

    def extent(self) -> RowsExtent:
        return RowsExtent(rows=len(self.used), digest=digest([repr(row.example) for row in self.used]))

    @cached_property
    def clusters(self) -> Indices:
        """Each example's. Their numbers go by their text, so that the held-out half does not depend on their order."""
        too_large, first_prompt = _too_large(self._chains), dict[int, str]()
        both = [(clean, chain) for (clean, _), chain in zip(self._texts, self._chains, strict=True)]
        for clean, chain in sorted(both):
            first_prompt.setdefault(chain, clean)
        names = [clean if chain in too_large else first_prompt[chain] for clean, chain in both]
        return np.unique(list(map(digest, names)), return_inverse=True)[1]

    @cached_property
    def has_cut_chain(self) -> bool:
        """Whether a chain of shared corrupted prompts was too long to be kept as one cluster."""
        return bool(self.clusters.max() > max(self._chains))

    @cached_property
    def links(self) -> list[tuple[str, ...]]:
        """For each example, digests of those of its prompts that are some row's clean one."""
        clean = {own for own, _ in self._texts}
        return [tuple(digest(each)[:16] for each in both if each in clean) for both in self._texts]

    @property
    def are_chained(self) -> bool:
        """Whether so many rows serve as each other's corrupted prompts that they cannot lie in one half."""
        return self.has_cut_chain and bool(_too_large(connected_groups(self.links)))

    @property
    def holds_out_corrupted(self) -> bool:
        """Whether the rows have corrupted prompts of their own, which stay in one half as their clean ones do."""
        return self.are_paired and len({row.example.corrupted for row in self.rows}) > 1 and not self.has_cut_chain

    @cached_property
    def _texts(self) -> list[tuple[str, str]]:
        return [(row.example.clean.strip(), (row.example.corrupted or "").strip()) for row in self.rows]

    @cached_property
    def _chains(self) -> list[int]:
        has_one_baseline = len({corrupted for _, corrupted in self._texts}) == 1
        return connected_groups(both[:1] if has_one_baseline else both for both in self._texts)

    def _as_scored(self, row: PromptRow) -> PromptRow:
        return row if self.are_paired else replace(row, example=replace(row.example, corrupted=None))


def _too_large(chains: Sequence[int]) -> set[int]:
    return {chain for chain, size in Counter(chains).items() if size > max(_LARGEST_CLUSTER * len(chains), 4)}


def prepare_rows(plan: Plan, workers: ModelWorkers) -> tuple[DistinctRows, SubtaskExamples, SubtaskExamples, list[str]]:
    """The rows, the subtask that they make, its floor, and the notes on how they were read."""
    assert plan.discovery
    if plan.table:
        rows = DistinctRows(plan.table, plan.scoring.n)
    else:
        rows = DistinctRows(workers.call(_draw_rows, plan.task, plan.sizes), None)
    drawn, notes = workers.call(_tokenise_rows, rows.rows, plan.task.prompting), list(plan.task.notes)
    if with_ids := examples_with_ids([drawn]):
        notes += workers.call(check_token_ids, with_ids)
    pairs = drawn.known_pairs()
    require_enough(len({rows.clusters[p.index] for p in pairs}), plan.discovery, "are independent and can be scored")
    floor = workers.call(draw_floor, plan.ordinary_text, None if rows.are_paired else pairs[0])
    return rows, drawn, replace(floor, name=ALL_ROWS, needs_sketches=True), notes


def _draw_rows(scorer: Scorer, task: Task, sizes: Mapping[str, int]) -> Prompts:
    """The subtasks take turns, so that a larger `n` only appends rows. Their names and labels become columns."""
    turns = ((each, index) for index in range(max(sizes.values())) for each in task.subtasks)
    rows = [_drawn_row(scorer, task, subtask, index) for subtask, index in turns if index < sizes[subtask.name]]
    labels = dict.fromkeys(label for subtask in task.subtasks for label in subtask.labels)
    columns = {f"earlier_{name}": name for name in ("subtask", *labels)}
    return Prompts(task.name, rows, "answer", columns, task.prompting, task.notes)


def _drawn_row(scorer: Scorer, task: Task, subtask: Subtask, index: int) -> PromptRow:
    """A list may mix kinds of prompt, so its rows are not each other's corrupted prompts."""
    is_alone = bool(subtask.size) and rows_of(subtask).need_partners
    candidates = task.candidates(subtask, index, seed=scorer.options.seed, blocks=1, lone=is_alone)
    example = replace(next(candidates), corrupted=None) if is_alone else scorer.engine.choose(candidates)
    cells: dict[str, object] = {"clean": example.clean, "corrupted": example.corrupted or ""}
    if isinstance(example.answer, TokenId) and isinstance(example.wrong_answer, TokenId):
        cells |= {"correct_idx": str(example.answer.number), "incorrect_idx": str(example.wrong_answer.number)}
    else:
        cells |= {"answer": list(example.accepted) or example.answer}
        cells |= {"wrong_answer": list(example.rejected) or example.wrong_answer or ""}
    cells |= {f"earlier_{name}": str(value) for name, value in {"subtask": subtask.name, **subtask.labels}.items()}
    return PromptRow(example, example.has_answer, f"Example {index + 1} of subtask {subtask.name!r}", cells)


def _tokenise_rows(scorer: Scorer, rows: Sequence[PromptRow], prompting: Prompting) -> SubtaskExamples:
    """They are scored as one block and one cluster, so that no row's scores depend on its place or on later rows."""
    examples = [row.example if row.has_answer else replace(row.example, answer=OWN_ANSWER) for row in rows]
    places, every = {index: row.location for index, row in enumerate(rows)}, range(len(rows))
    any_label = scorer.with_options(accuracy_n=0)  # a label that is none of a classifier's classes is not refused
    drawn = tokenise(any_label, ALL_ROWS, prompting, lambda index: iter([examples[index]]), every, every, places)
    compares = not prompting.forced and any(example.wrong_answer for example in examples)
    one_cluster = dict.fromkeys(every, RowPlace(0, ()))
    return replace(drawn, rows=one_cluster, compares_answers=compares, needs_sketches=True, keeps_prefixes=False)


def group_name(number: int | None) -> str:
    return LEFT_OUT if number is None else f"group {number}"


def write_rows(
    folder: Folder, rows: DistinctRows, groups: Sequence[int | None], responses: Sequence[GradedResponse]
) -> str:
    """Write the rows that were used, and give the file's name. A row with no answer gets the model's own.

    The file is CSV unless that would change a cell, as it would a list, or text that a spreadsheet takes for a formula.
    """
    written = []
    for row, place, group in zip(rows.used, rows.places, groups, strict=False):
        own = {} if row.has_answer or place is None else {rows.prompts.answer_header: responses[place].response}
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
