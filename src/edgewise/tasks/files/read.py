"""From a user's file, or rows in memory, to a task or to a list of prompts.

`read_task` gives subtasks. `read_prompts` is for rows that have none: it keeps each row, in order, with all of its
cells. Neither needs answers.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edgewise.errors import EdgewiseError
from edgewise.options.groups import TaskOptions
from edgewise.tasks.examples import Example, Item
from edgewise.tasks.files.advice import column_flags, likely_columns
from edgewise.tasks.files.cells import with_path_columns, with_spans
from edgewise.tasks.files.conversations import with_conversations
from edgewise.tasks.files.headers import ROLES, HeadersOfPrompts, Rank, expected_headers, normalize
from edgewise.tasks.files.labelled import (
    LABELLED_HEADERS,
    as_rows,
    as_the_user_sees,
    labelled_columns,
    labelled_examples,
    named_inputs,
)
from edgewise.tasks.files.published import with_layout
from edgewise.tasks.files.roles import WITHOUT_ANSWERS, Roles, assign_roles, dividing_column
from edgewise.tasks.files.table import Column, Table, from_numpy
from edgewise.tasks.files.text_formats import read_csv, read_json, read_lines
from edgewise.tasks.files.to_examples import Examples, read_examples
from edgewise.tasks.files.typed_formats import read_excel, read_parquet, read_python
from edgewise.tasks.files.wordings import (
    SAME_FACT,
    Template,
    Wording,
    columns_of,
    parse_words,
    require_no_classes,
    with_facts,
    with_words,
    worded,
)
from edgewise.tasks.prompting import Prompting, apply_template
from edgewise.tasks.task import MAX_SUBTASKS, Subtask, Task

Label = str | int | float
Groups = Mapping[tuple[str, ...], Sequence[int]]
"""Each subtask's rows, by its labels as text, in the order of the table."""

_NUMBER = re.compile(r"[-+]?(\d{1,15}(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_FOOTER_ROWS, _FEWEST_GAPS = 3, 0.1
_NO_OPTIONS = TaskOptions()
_READERS: dict[str, Callable[[Path, Mapping[str, str]], Table]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_csv),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    ".parquet": read_parquet,
    **dict.fromkeys((".xlsx", ".xlsm"), read_excel),
}


def read_task(source: object, options: TaskOptions = _NO_OPTIONS, labelled: bool = False, divide: bool = False) -> Task:
    """A `labelled` table is for a classifier, and `source` may then also be a folder of images, or tensors.

    With `divide`, a table that names no subtasks gets them from another column if it can.
    """
    # 1. From bytes to a table of prompts and answers, once for each template.
    wordings, expected = _read_wordings(source, options, labelled, needs_answers=True)
    table, chosen = wordings[0].table, wordings[0].chosen
    # Beside answers, a column such as `question` may be only a part of the prompt, so the user must name it.
    guessed = _with_only_prompts(table, chosen, expected)
    if guessed != chosen and not likely_columns(table, guessed).get("answer"):
        wordings = [replace(wordings[0], chosen=guessed)]
    # 2. Which column holds the prompt, which the answer, and so on.
    by, one_subtask = options.by or (), options.random_cells is not None
    roles, *_ = all_roles = [assign_roles(each.table, each.chosen, by, one_subtask) for each in wordings]
    is_undivided = not (by or one_subtask or "subtask" in roles.columns or wordings[1:])
    if divided_by := dividing_column(table, roles) if divide and is_undivided else None:
        roles, *_ = all_roles = [assign_roles(table, wordings[0].chosen, [divided_by], one_subtask)]
    # 3. Which rows form each subtask. This checks a limit, so it goes before the slow stage.
    groups = _group_rows(table, roles)
    unanswered = list(_unanswered_notes(table, roles, groups, "label" if labelled else "answer"))
    # 4. An example for each row, and then the subtasks.
    examples, items = _read_examples(wordings, all_roles, labelled)
    subtasks = [_make_subtasks(groups, roles, with_spans(each, roles.columns.get("spans"))) for each in items]

    name = Path(source).stem if isinstance(source, str | Path) else "table"
    notes = [*examples.notes, *unanswered, *_similar_label_notes(table, groups), *roles.notes, *examples.last_notes]
    inputs = named_inputs(roles) if labelled else ()
    every = subtasks[0] if len(subtasks) == 1 else list(_by_wording(subtasks))
    task = Task(
        name, every, prompting=examples.prompting, metric=examples.metric, notes=as_the_user_sees(notes, source, roles)
    )
    return replace(task, _inputs=inputs, _divided_by=divided_by)


def _read_wordings(
    source: object, options: TaskOptions, labelled: bool, needs_answers: bool
) -> tuple[list[Wording], Mapping[str, str]]:
    """Also gives the expected headers, which show which separator, sheet and row the user meant."""
    chosen, by = dict(choice.split("=", 1) for choice in options.column or ()), options.by or ()
    templates, words = list(map(Template.parse, options.template or ())), parse_words(options.words or ())
    slots = columns_of(templates)
    of_slots = expected_headers({}, slots) | dict.fromkeys(filter(None, map(normalize, slots)), "clean")
    expected = HeadersOfPrompts.beside((LABELLED_HEADERS if labelled else {}) | of_slots | expected_headers(chosen, by))
    table = read_table(as_rows(source) if labelled else source, expected)
    table = replace(table, also_read=[*table.also_read, SAME_FACT])
    plain = Wording(with_path_columns(table, [*chosen.values(), *by, *slots]), chosen)
    plain = with_words(plain, words) if words else plain
    if not (labelled or templates) and (talks := with_conversations(plain.table, plain.chosen, needs_answers)):
        if needs_answers and not words and normalize(talks[1]["answer"]) == "label":
            require_no_classes(plain.table, plain.chosen, has_template=True)
        return [Wording(*talks, words=plain.words)], expected

    def as_meant(wording: Wording) -> Wording:
        table, chosen = wording.table, wording.chosen
        table, chosen = labelled_columns(table, chosen, source) if labelled else with_layout(table, chosen)
        if needs_answers and not (labelled or words):
            require_no_classes(table, chosen, bool(templates))
        return replace(wording, table=table, chosen=chosen)

    return list(map(as_meant, worded(plain, templates, by) if templates else [plain])), expected


def _read_examples(
    wordings: Sequence[Wording], roles: Sequence[Roles], labelled: bool, lends_prompts: bool = True
) -> tuple[Examples, list[Sequence[Item]]]:
    """How the rows were read, with the notes of every wording, and each wording's rows."""
    first, *others = read = [
        labelled_examples(each.table, own)
        if labelled
        else read_examples(each.table, own, lends_prompts, each.has_bare_answers)
        for each, own in zip(wordings, roles, strict=True)
    ]
    items = [each.items if labelled else own.with_spans(each.items) for each, own in zip(read, wordings, strict=True)]
    notes = list(dict.fromkeys([*first.notes, *(note for each in others for note in each.notes[1:])]))
    prompting = replace(first.prompting, choices=tuple(wordings[0].words)) if wordings[0].words else first.prompting
    return first._replace(notes=notes, prompting=prompting), with_facts(items, wordings[0].table)


def _by_wording(subtasks: Sequence[Sequence[Subtask]]) -> Iterator[Subtask]:
    """From each wording's subtasks. Where the table has several of its own, they can be pooled by either."""
    for wordings in zip(*subtasks, strict=True):
        for number, subtask in enumerate(wordings, 1):
            name, labels = f"wording {number}", {}
            if len(subtasks[0]) > 1:
                name, labels = (
                    f"{subtask.name}, {name}",
                    {**(subtask.labels or {"subtask": subtask.name}), "wording": number},
                )
            yield replace(subtask, name=name, labels=labels, weight=subtask.weight / len(subtasks))


def read_table(source: object, expected: Mapping[str, str]) -> Table:
    if not isinstance(source, str | Path):
        return read_python(source, expected)
    path = Path(source).expanduser()
    if path.suffix.lower() not in _READERS:
        raise EdgewiseError(f"{path} is not in a format that edgewise reads. Save it as one of {', '.join(_READERS)}.")
    return read_lines(path, expected) or _READERS[path.suffix.lower()](path, expected)


def _with_only_prompts(table: Table, chosen: Mapping[str, str], expected: Mapping[str, str]) -> dict[str, str]:
    """A column such as `text` is the prompt if no other can be."""
    could_be_prompts = [column for column in table.columns if expected.get(column.name) == "clean"]
    if "clean" not in chosen and len(could_be_prompts) == 1 and could_be_prompts[0].rank == Rank.LOOKALIKE:
        return {**chosen, "clean": could_be_prompts[0].title}
    return dict(chosen)


def _unanswered_notes(table: Table, roles: Roles, groups: Groups, word: str) -> Iterator[str]:
    """A few gaps among a subtask's answers are refused, as they are likelier to be slips, or remarks under a table."""
    if "correct_idx" in roles.columns:
        return
    meaning = f"The model's own {word} is scored in its place, and is left out of the accuracy."
    if (column := roles.columns.get("answer")) is None:
        yield f"The rows have no {word}s, so the model's own are scored, and there is no accuracy."
        return
    blank = {row for row in table.rows if not column.spellings(row) and not isinstance(column.cells.get(row), Mapping)}
    gaps = sorted(row for rows in groups.values() if not blank.issuperset(rows) for row in blank.intersection(rows))
    is_footer = table.header_location and gaps and len(table.rows) - gaps[0] <= min(_FOOTER_ROWS, gaps[0] - 1)
    if len(blank) == 1 or (gaps and (is_footer or len(gaps) < _FEWEST_GAPS * len(table.rows))):
        raise column.blank_error(min(gaps or blank), f" {WITHOUT_ANSWERS}")
    if blank:
        count = f"{len(blank):,} of {len(table.rows):,} rows"
        yield f"{table.locations[min(blank)]} has no {word} ({count}). {meaning}{column.missing_value_hint(min(blank))}"


def _group_rows(table: Table, roles: Roles) -> Groups:
    """By the values in the columns of --by, or else in the column subtask."""
    columns = list(roles.by.values()) or [column for role, column in roles.columns.items() if role == "subtask"]
    groups: dict[tuple[str, ...], list[int]] = {}
    for row in table.rows:
        groups.setdefault(tuple(_required_label(column, row) for column in columns), []).append(row)
        if len(groups) > MAX_SUBTASKS:
            raise EdgewiseError(
                f"{table.source} has more than {MAX_SUBTASKS} subtasks by {' and '.join(c.title for c in columns)}, "
                "which is the limit. Partition it by a column with fewer values."
            )
    return groups


def _make_subtasks(groups: Groups, roles: Roles, items: Sequence[Item]) -> list[Subtask]:
    parsed = {name: _parse_labels({texts[i] for texts in groups}) for i, name in enumerate(roles.by)}
    sizes = {texts: len({items[row] for row in rows}) for texts, rows in groups.items()}
    subtasks, total = [], sum(sizes.values())
    for texts, rows in groups.items():
        labels = {name: parsed[name][texts[i]] for i, name in enumerate(roles.by)}
        name = _subtask_name(labels) if labels else next(iter(texts), "all")
        subtasks.append(Subtask(name, [items[row] for row in rows], weight=sizes[texts] / total, labels=labels))
    if not any(isinstance(label, str) for label in subtasks[0].labels.values()):
        subtasks.sort(key=lambda subtask: tuple(subtask.labels.values()))
    return subtasks


def _similar_label_notes(table: Table, groups: Groups) -> Iterator[str]:
    """For each column, a note on the first two labels that differ only in case, spacing or a final full stop."""
    for labels in zip(*groups, strict=True):
        first_spelling: dict[str, str] = {}
        for label, rows in zip(labels, groups.values(), strict=True):
            simplified = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())
            first = first_spelling.setdefault(simplified, label)
            if first != label:
                location = table.locations[rows[0]]
                yield f"{location} has {label!r}, which is not the subtask {first!r}. If it is, spell it alike."
                break


def _required_label(column: Column, row: int) -> str:
    if label := column.label(row):
        return label
    raise column.blank_error(row)


def _subtask_name(labels: Mapping[str, Label]) -> str:
    """A number comes after its column's name, as in "digits=2". It reads 1, not 1.0, even if another row has 2.5."""
    first, *others = labels.values()
    if isinstance(first, str) and not others:
        return first
    return ", ".join(f"{name}={label if isinstance(label, str) else f'{label:.15g}'}" for name, label in labels.items())


def _parse_labels(texts: set[str]) -> Mapping[str, Label]:
    """A column's labels become numbers if all are numbers and no two are equal, as 1.1 and 1.10 would be."""
    numbers = {text: float(text) for text in texts if _NUMBER.fullmatch(text)}
    if len(set(filter(math.isfinite, numbers.values()))) < len(texts):
        return {text: text for text in texts}
    are_whole = all(number.is_integer() for number in numbers.values())
    return {text: int(number) if are_whole else number for text, number in numbers.items()}


NO_ANSWER = "?"
"""Stands in an `Example` until the model has given an answer of its own."""


@dataclass(frozen=True)
class PromptRow:
    example: Example
    has_answer: bool
    location: str
    cells: Mapping[str, object]
    """The row as it is written out again, under headers that `stability` reads with no --column."""


@dataclass(frozen=True)
class Prompts:
    name: str
    rows: Sequence[PromptRow]
    answer_header: str
    columns: Mapping[str, str]
    """The headers of the cells that the model never reads, each with its name in the user's table."""
    prompting: Prompting
    """For grading only, since each example holds its whole prompt."""
    notes: Sequence[str]
    inputs: Sequence[str] = ()
    """The names of a classifier's images or tensors."""


def read_prompts(source: object, options: TaskOptions = _NO_OPTIONS, labelled: bool = False) -> Prompts:
    """`labelled` is as for `read_task`. With several templates, each row of the table gives one for each."""
    if any(choice.startswith("subtask=") for choice in options.column or ()):
        raise EdgewiseError("discover finds the subtasks itself, and compares them with every column. Leave that out.")
    wordings, expected = _read_wordings(source, options, labelled, needs_answers=False)
    found = [_roles(each.table, _with_only_prompts(each.table, each.chosen, expected)) for each in wordings]
    table, (roles, notes) = wordings[0].table, found[0]

    # The readers of answers and pairs serve here too, once the missing answers are filled in.
    answers = roles.columns.get("answer") or roles.columns.get("correct_idx")
    is_given = [bool(answers and answers.spellings(row)) for row in table.rows]
    filled = {}
    if "correct_idx" not in roles.columns:
        cells = {row: answers.cells[row] if answers and is_given[row] else NO_ANSWER for row in table.rows}
        filled["answer"] = answers.with_cells(cells) if answers else Column("answer", cells, table.locations, "")
    answered = [replace(own, columns={**own.columns, **filled}) for own, _ in found]
    read, items = _read_examples(wordings, answered, labelled, lends_prompts=False)

    headers = _headers_to_write(table, roles)
    others = {header: column.title for column, header in headers.items() if column not in roles.columns.values()}
    wording_header, rows = "wording_" if "wording" in others else "wording", []
    for row in table.rows:
        for number, (wording, own) in enumerate(zip(wordings, items, strict=True), 1):
            example, written = apply_template(read.prompting, own[row]), {h: _cell(c, row) for c, h in headers.items()}
            written[headers[roles.columns["clean"]]] = example.clean
            if wording.has_bare_answers:
                texts = _texts_to_write(example, is_given[row])
                written |= {headers[roles.columns[role]]: texts[role] for role in texts if role in roles.columns}
            if len(wordings) > 1:
                written |= {wording_header: f"wording {number}", SAME_FACT: example.fact}
            rows.append(PromptRow(example, is_given[row], table.locations[row], written))
    others |= {wording_header: "wording"} if len(wordings) > 1 else {}
    notes = [
        read.notes[0] if answers else roles.describe(**{"clean": "the input"} if labelled else {}),
        *notes,
        *read.notes[1:],
        *roles.notes,
        *read.last_notes,
    ]
    name = Path(source).stem if isinstance(source, str | Path) else "table"
    inputs = named_inputs(roles) if labelled else ()
    said = as_the_user_sees(notes, source, roles)
    return Prompts(name, rows, headers[answers] if answers else "answer", others, read.prompting, said, inputs)


def _texts_to_write(example: Example, has_answer: bool) -> dict[str, object]:
    """By role, as they were scored: the corrupted prompt in its own wording, and the answers with their spaces."""
    return {
        "corrupted": example.corrupted or "",
        "answer": (list(example.accepted) or example.answer) if has_answer else "",
        "wrong_answer": list(example.rejected) or example.wrong_answer or "",
    }


def _roles(table: Table, chosen: Mapping[str, str]) -> tuple[Roles, list[str]]:
    """`label` is the answer only in a table of pairs."""
    labels = [column for column in table.columns if column.name == "label"]
    has_pairs = "corrupted" in chosen or any(column.role == "corrupted" for column in table.columns)
    if has_pairs or "label" in map(str.lower, chosen.values()):
        labels = []
    unlabelled = replace(table, columns=[column for column in table.columns if column not in labels])
    roles = assign_roles(unlabelled, chosen, (), one_subtask=True, prompts_alone=True)
    if labels and not roles.columns.keys() & {"answer", "correct_idx"}:
        title = labels[0].title
        return roles, [
            f"The column {title!r} is taken to name a kind of row. For answers, give {column_flags({'answer': title})}."
        ]
    return roles, []


def _headers_to_write(table: Table, roles: Roles) -> dict[Column, str]:
    """A column keeps its header, unless that would give it another role than it has here."""
    role_of = {column: role for role, column in roles.columns.items()}
    headers: dict[Column, str] = {}
    for column in table.columns:
        is_known = column.rank <= Rank.SYNONYM
        if role := role_of.get(column):
            headers[column] = column.title if is_known and column.role == role else role
        elif column.name and not column.is_empty():
            header = f"earlier_{column.name}" if is_known and column.role in ROLES else column.title
            while header in headers.values():
                header += "_"
            headers[column] = header
    return headers


def _cell(column: Column, row: int) -> object:
    """A list stays a list, since it may hold several answers."""
    texts = column.spellings(row)
    return texts if isinstance(from_numpy(column.cells.get(row)), list | tuple) else next(iter(texts), "")
