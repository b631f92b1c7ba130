"""Tables of a user's data, from whatever source, and the text that a cell stands for."""

import math
import re
import sys
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.tasks.files import MAX_CHARACTERS, MAX_ROWS, too_many_rows

TITLE_ROWS = 20
"""How far down a header is looked for, to tell the user what is above it."""
_INDEX = re.compile(r"unnamed:_\d+(\.\d+)?|index_level_\d+")  # what pandas calls an index that it saved
_PANDAS = "pandas changes cells such as 007, None and NA unless it reads with dtype=str, keep_default_na=False."
_IN_PYTHON = f"Make the column strings. {_PANDAS}"


@dataclass(frozen=True)
class Typed:
    """A cell that was stored as a value, such as a date, so that how it was spelt is lost."""

    kind: str
    text: str
    """One way to spell it, which is enough to name a subtask."""


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    """Where a message says that it is."""
    cells: Mapping[Hashable, object]


@dataclass(frozen=True)
class Table:
    name: str
    source: str
    """What a message calls it."""
    titles: Mapping[Hashable, str]
    """Each column's header, by the key of its cells."""
    rows: Sequence[Row]
    header: str | None = None
    """The header's place, where it is a row of its own."""
    to_text: str = ""
    """How the user makes a cell text."""
    key: str | None = None
    """The key under which a JSON object held the rows."""
    notes: Sequence[str] = ()

    def text(self, row: Row, column: Hashable, value: object) -> str | None:
        """A prompt or an answer, exactly as it was given; None if it is blank."""
        value = _plain(value)
        where = f"{row.place} has, under {self.titles[column].strip()},"
        if isinstance(value, Typed):
            raise EdgewiseError(
                f"{where} {value.kind}, {value.text[:40]}, whose spelling as text is not known. {self.to_text}"
            )
        if value is None or not value.strip(" "):
            return None
        if len(value) > MAX_CHARACTERS:
            raise EdgewiseError(f"{where} {len(value):,} characters, past the limit of {MAX_CHARACTERS:,}. Shorten it.")
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise EdgewiseError(f"{where} half of a surrogate pair, which is no character. Mend or remove it.")
        return value

    def label(self, row: Row, column: Hashable) -> str | None:
        """A cell that the model never reads, so that neither its spelling nor the spaces around it matter."""
        value = _plain(row.cells.get(column))
        text = self.text(row, column, value.text if isinstance(value, Typed) else value)
        return unicodedata.normalize("NFC", (text or "").replace("\xa0", " ").strip()) or None

    def nothing(self, row: Row, column: Hashable) -> EdgewiseError:
        hint = f" {_PANDAS}" if self.to_text == _IN_PYTHON else ""
        title = self.titles[column].strip()
        return EdgewiseError(f"{row.place} has nothing under {title}. Fill the cell in, or remove the row.{hint}")


def column_name(title: str) -> str:
    """A header, whatever its case and spaces. That of a saved index is empty."""
    name = re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", title).replace('"', "").casefold()).strip("_")
    return "" if _INDEX.fullmatch(name) else name


def unpacked(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_blank(cells: Iterable[object]) -> bool:
    return all(not cell.strip() if isinstance(cell, str) else _plain(cell) is None for cell in cells)


def filled(rows: Iterable[Row], source: str) -> list[Row]:
    """The rows that hold anything. The source may have no end."""
    every = list(islice(rows, MAX_ROWS + 2))  # one may be a header
    if len(every) > MAX_ROWS + 1:
        raise too_many_rows(source)
    return [row for row in every if not is_blank(row.cells.values())]


def is_header(cells: Iterable[object], wanted: Collection[str]) -> bool:
    return sum(column_name(str(cell)) in wanted for cell in cells) > 1


def with_header(path: Path, rows: list[Row], wanted: Collection[str], **more: Any) -> Table:
    if not rows:
        raise EdgewiseError(f"{path} is empty. Give it a header, and a row for each prompt.")
    header = next((row for row in rows[:TITLE_ROWS] if is_header(row.cells.values(), wanted)), rows[0])
    if header is not rows[0]:
        title = next(str(cell) for cell in rows[0].cells.values() if str(cell).strip())
        raise EdgewiseError(
            f"{rows[0].place} holds {title[:40]!r}, above the header in {header.place.rpartition(', ')[2]}. Remove the "
            "rows above the header, so that it has no title."
        )
    titles = {key: "" if cell is None else str(cell) for key, cell in rows[0].cells.items()}
    return Table(path.stem, str(path), titles, rows[1:], header=rows[0].place, **more)


def of_mappings(name: str, source: str, items: Iterable[tuple[str, object]], **more: Any) -> Table:
    """Rows that each name their cells. An item comes after its place."""

    def row(place: str, item: object) -> Row:
        if not isinstance(item, Mapping):
            raise EdgewiseError(
                f'{source}, {place} is {repr(item)[:60]}, where a mapping belongs, such as {{"clean": "2 + 2 =", '
                '"answer": " 4"}.'
            )
        return Row(f"{source}, {place}", dict(item))  # a copy, since a generator may yield one mapping again

    rows = filled((row(*item) for item in items), source)
    return Table(name, source, {key: str(key) for row in rows for key in row.cells}, rows, **more)


def of_columns(
    name: str, source: str, titles: Iterable[object], columns: Sequence[Sequence[Any]], to_text: str
) -> Table:
    if len(set(map(len, columns))) > 1:
        raise EdgewiseError(f"{source} has columns of unequal lengths. Give each a cell for every row.")
    cells = enumerate(zip(*columns, strict=True), 1)
    rows = filled((Row(f"{source}, row {number}", dict(enumerate(row))) for number, row in cells), source)
    return Table(name, source, dict(enumerate(map(str, titles))), rows, to_text=to_text)


def of_objects(data: object) -> Table:
    """A DataFrame, any iterable of mappings, or a mapping of columns."""
    name, source = "table", "The table"
    if isinstance(data, Sized) and len(data) > MAX_ROWS:
        raise too_many_rows(source)
    pandas = sys.modules.get("pandas")  # nobody has a DataFrame without it
    if pandas and isinstance(data, pandas.DataFrame):
        named = [level for level in data.index.names if level is not None and level not in data.columns]
        frame = (data.reset_index(named) if named else data).astype(object)
        frame = frame.where(frame.notna(), None)
        return of_columns(name, source, frame.columns, [column.tolist() for _, column in frame.items()], _IN_PYTHON)
    if isinstance(data, Mapping):
        columns = list(map(unpacked, data.values()))
        if all(isinstance(column, list | tuple) for column in columns):
            return of_columns(name, source, data, columns, _IN_PYTHON)
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        items = ((f"row {number}", item) for number, item in enumerate(data, 1))
        return of_mappings(name, source, items, to_text=_IN_PYTHON)
    raise EdgewiseError(
        f"A task is a Task, a built-in name, a file, a DataFrame or an iterable of mappings, such as one split of a "
        f"data set. This {type(data).__name__} is none of them."
    )


def _plain(value: object) -> str | Typed | None:
    if value is None or isinstance(value, Typed):
        return value
    value = unpacked(value)
    if isinstance(value, str | int | Decimal):
        return str(value)
    if isinstance(value, float):
        # 3.0 may have been 3 in a column with a gap, and 1.5 may have been 1.50.
        return None if math.isnan(value) else Typed("a floating-point number", repr(value))
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return Typed(f"a value of the type {type(value).__name__}", str(value))
