"""Pair files: CSV with the columns clean and answer, and optionally corrupted, wrong_answer and subtask."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Example
from edgewise.tasks.files import read_text
from edgewise.tasks.task import Subtask, Task

REQUIRED = ("clean", "answer")
COLUMNS = (*REQUIRED, "corrupted", "wrong_answer", "subtask")
QUOTING = 'Put double quotes around a cell that holds a separator or a line break, and write " in it as "".'


def read_pairs(path: str | Path) -> Task:
    """The file as a task. Subtasks keep the file's order, and weigh their share of its rows."""
    path = Path(path)
    rows = _rows(path)
    where, header = next(rows, (str(path), []))
    columns = _columns(header, where)
    groups: dict[str, list[Example]] = {}
    spaced = unpaired = 0
    for where, row in rows:
        _refuse_padding(row, header, where)
        cells = _cells(row, columns, where)
        mended = _with_spaces(cells)
        spaced += mended != cells
        unpaired += "corrupted" in columns and "corrupted" not in cells
        subtask = unicodedata.normalize("NFC", mended.pop("subtask", "all").strip())
        corrupted, wrong = mended.get("corrupted"), mended.get("wrong_answer")
        example = Example(mended["clean"], mended["answer"], corrupted=corrupted, wrong_answer=wrong)
        groups.setdefault(subtask, []).append(example)
    if not groups:
        raise EdgewiseError(f"{path} has a header and no rows. Add a row for each prompt.")

    total = sum(map(len, groups.values()))
    notes = []
    if spaced:
        notes.append(f"A space was put between the prompt and its answer in {spaced} of {total} rows.")
    if unpaired:
        notes.append(f"{unpaired} of {total} rows have no corrupted prompt, and borrow another row's prompt.")
    if unread := [repr(cell) for cell, name in zip(header, columns, strict=True) if name not in (*COLUMNS, "")]:
        notes.append(f"These columns are not read: {', '.join(unread)}. Those read are {', '.join(COLUMNS)}.")
    subtasks = [Subtask(name, group, weight=len(group) / total) for name, group in groups.items()]
    return Task(path.stem, subtasks, notes=notes)


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """The rows that hold anything, each after its place in the file."""
    text = read_text(path)
    header_line = text.lstrip(',;\t\n "').partition("\n")[0]
    delimiter = max(",;\t", key=lambda mark: sum(_name(cell) in COLUMNS for cell in header_line.split(mark)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    number, line = 1, 1

    def place() -> str:
        # A spreadsheet counts rows and an editor counts lines, and a prompt can take several.
        return f"{path}, row {number}" + (f" (line {line})" if line != number else "")

    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield place(), row
            number, line = number + 1, reader.line_num + 1
    except csv.Error as error:
        raise EdgewiseError(f"{place()} is not valid CSV: {error}. {QUOTING}") from None


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.replace('"', "").strip().lower())


def _columns(header: list[str], where: str) -> list[str]:
    columns = [_name(cell) for cell in header]
    if missing := [name for name in REQUIRED if name not in columns]:
        found = ", ".join(repr(cell[:40]) for cell in header[:10]) or "nothing"
        raise EdgewiseError(
            f"{where} has no column named {' or '.join(missing)}; it holds {found}. The first row must name "
            "the columns, between commas, semicolons or tabs, with no title above it."
        )
    for name in COLUMNS:
        if columns.count(name) > 1:
            raise EdgewiseError(f"{where} has more than one column named {name}. Keep one.")
    return columns


def _cells(row: list[str], columns: list[str], where: str) -> dict[str, str]:
    """The row's cells that are not blank, by column."""
    if len(row) != len(columns):
        mend = QUOTING if len(row) > len(columns) else "Give it every column, even those that are empty."
        raise EdgewiseError(f"{where} has {len(row)} cells, and the header has {len(columns)}. {mend}")
    cells = {name: cell for name, cell in zip(columns, row, strict=True) if name in COLUMNS and cell.strip(" ")}
    for name in (*REQUIRED, "subtask"):
        if name in columns and name not in cells:
            raise EdgewiseError(f"{where} has nothing under {name}. Fill the cell in, or remove the row.")
    if all(_name(cells[name]) == name for name in REQUIRED):
        raise EdgewiseError(f"{where} repeats the header. Remove the row.")
    return cells


def _refuse_padding(row: list[str], header: list[str], where: str) -> None:
    """In a file typed with ", " between its cells, that space cannot be told from the text's own."""
    starts = {"clean": (" ",), "corrupted": (" ",), "answer": ("  ", ' "'), "wrong_answer": ("  ", ' "')}
    for title, cell in zip(header[1:], row[1:], strict=False):
        if title.startswith(" ") and cell.startswith(starts.get(_name(title), ())):
            raise EdgewiseError(
                f"{where} has a space after the separator before {title.strip()}, as the header does. Spaces "
                "count as text, so remove those that only follow a separator, in the header too."
            )


def _with_spaces(cells: dict[str, str]) -> dict[str, str]:
    """Spreadsheets trim the space that an answer starts with, which would glue two words together."""
    mended = dict(cells)
    last = unicodedata.normalize("NFC", cells["clean"])[-1]
    for name in ("answer", "wrong_answer"):
        if name in cells and _latin(last) and _latin(cells[name][0]):
            mended[name] = " " + cells[name]
    return mended


def _latin(char: str) -> bool:
    return unicodedata.name(char, "").startswith("LATIN")
