"""The table that every format is read into, how large it may be, and the text that its cells stand for."""

import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import islice, starmap
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Conversation
from edgewise.tasks.files.headers import HeadersOfPrompts, count_headers, normalize, suggested_role

MAX_BYTES = 500 * 10**6
MAX_ROWS = 1_000_000
MAX_CHARACTERS = 100_000
"""In one cell. It must stay below 131,072, where the csv module gives up."""


def check_size(path: Path, size: int) -> None:
    """`size` is in bytes: on disk, or once a compressed file is unpacked."""
    if size > MAX_BYTES:
        raise EdgewiseError(
            f"{path} holds {size / 1e6:,.0f} MB, past the limit of {MAX_BYTES / 1e6:,.0f} MB. Take a sample of it."
        )


def check_row_count(source: str | Path, count: int) -> None:
    if count > MAX_ROWS:
        raise EdgewiseError(f"{source} has more than {MAX_ROWS:,} rows, which is the limit. Take a sample of them.")


def limited_list(source: str | Path, rows: Iterable[Any]) -> list[Any]:
    """Like `list(rows)`, but it stops at the limit, so an endless generator is refused too."""
    taken = list(islice(rows, MAX_ROWS + 1))
    check_row_count(source, len(taken))
    return taken


def read_bytes(path: Path) -> io.BytesIO:
    try:
        check_size(path, path.stat().st_size)
        return io.BytesIO(path.read_bytes())
    except OSError as error:
        raise EdgewiseError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(read_bytes(path), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise EdgewiseError(f"{path}, line {line} is not UTF-8 text. Save it as UTF-8 (in Excel, CSV UTF-8).") from None


def read_unfenced(path: Path) -> str:
    """Text that was copied from a chat or a README may still have its Markdown code fence. This drops it."""
    text = read_text(path)
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        return text[text.index("\n") :].rstrip().removesuffix("```")
    return text


HEADER_SEARCH_ROWS = 20
"""How far down the header may be, not counting empty rows."""
PANDAS_HINT = " pandas changes cells such as 007, None and NA unless it reads with dtype=str, keep_default_na=False."


@dataclass(frozen=True)
class NonText:
    """A cell that was stored as a value, such as a date, so that its spelling is lost."""

    kind: str
    text: str
    """One possible spelling, which is good enough to name a subtask."""


@dataclass(frozen=True, slots=True)
class Row:
    location: str
    """For messages, such as "pairs.csv, row 3"."""
    cells: Mapping[Hashable, object]


class Column:
    """`cells` and `locations` go by row index. `advice` tells the user how to store a cell as text in this format."""

    kind = "column"
    is_made = False
    """Whether flags made the column, so that no flag can name it."""

    def __init__(self, header: str, cells: Mapping[int, object], locations: Sequence[str], advice: str) -> None:
        self.header, self.cells, self.locations, self.advice = header, cells, locations, advice
        self.title = header.strip()  # for messages
        self.name = normalize(header)  # for matching
        self.role, self.rank = suggested_role(header)

    def with_cells(self, cells: Mapping[int, object], header: str | None = None) -> "Column":
        return Column(header or self.header, cells, self.locations, self.advice)

    def text(self, row: int) -> str | None:
        return self._checked_text(row, self.cells.get(row))

    def texts(self, row: int) -> tuple[str, ...]:
        """The answer in a cell, or its list of answers, exactly as written."""
        return tuple(filter(None, (self._checked_text(row, item) for item in _items(self.cells.get(row)))))

    def label(self, row: int) -> str | None:
        """A cell that the model never reads, so that any spelling of it will do."""
        value = _as_text(self.cells.get(row))
        text = self._checked_text(row, value.text if isinstance(value, NonText) else value) or ""
        return unicodedata.normalize("NFC", text.replace("\xa0", " ").strip()) or None

    def spellings(self, row: int) -> list[str]:
        return spellings(self.cells.get(row))

    def is_empty(self) -> bool:
        return not any(map(spellings, self.cells.values()))

    def error(self, row: int, problem: str) -> EdgewiseError:
        return EdgewiseError(f"{self.locations[row]} has, under {self.title}, {problem}")

    def blank_error(self, row: int, other_mend: str = "") -> EdgewiseError:
        mend = f"Fill the cell in, or remove the row.{other_mend}{self.missing_value_hint(row)}"
        return EdgewiseError(f"{self.locations[row]} has nothing under {self.title}. {mend}")

    def missing_value_hint(self, row: int) -> str:
        return PANDAS_HINT if row in self.cells and _as_text(self.cells[row]) is None else ""

    def _checked_text(self, row: int, value: object) -> str | None:
        if isinstance(value, Mapping) and value:
            paths = ", ".join(f"{self.title}.{key}" for key in islice(value, 20))
            raise self.error(row, f"an object. Name one of its members with --column or --by: {paths}.")
        if isinstance(value, list | tuple) and value:
            raise self.error(row, f"a list, where text is needed. Name one of its items, as in {self.title}.0.")
        text = _as_text(value)
        if isinstance(text, NonText):
            raise self.error(row, f"{text.kind}, {text.text[:40]}, whose spelling as text is not known. {self.advice}")
        if text is None or not text.strip(" "):
            return None
        if len(text) > MAX_CHARACTERS:
            raise self.error(row, f"{len(text):,} characters, past the limit of {MAX_CHARACTERS:,}. Shorten it.")
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise self.error(row, "half of a surrogate pair, which is not a character. Fix or remove it.")
        return text


@dataclass(frozen=True)
class Table:
    source: str
    """What messages call the table, such as its path."""
    columns: Sequence[Column]
    locations: Sequence[str]
    header_location: str | None = None
    """None in formats such as JSON, whose headers are not a row."""
    json_key: str | None = None
    """The key under which a JSON object held the rows."""
    notes: Sequence[str] = ()
    hidden_columns: Sequence[Column] = ()
    other_keys: Mapping[str, object] = field(default_factory=dict)
    """What a JSON object holds beside the rows."""
    also_read: Collection[str] = ()
    """The names of the columns that have no role, but that went into another's cells."""

    @property
    def rows(self) -> range:
        return range(len(self.locations))

    def header_error(self, problem: str) -> EdgewiseError:
        return EdgewiseError(f"{self.header_location or self.source} {problem}")


def _table_of_rows(source: str, headers: Mapping[Hashable, str], rows: Sequence[Row], advice: str) -> Table:
    cells: dict[Hashable, dict[int, object]] = defaultdict(dict)  # sparse, since each JSON row may have its own keys
    for index, row in enumerate(rows):
        for key, cell in row.cells.items():
            cells[key][index] = cell
    locations = [row.location for row in rows]
    return Table(source, [Column(header, cells[key], locations, advice) for key, header in headers.items()], locations)


def table_of_mappings(
    source: str, mappings: Iterable[tuple[str, object]], advice: str, expected: Collection[str] = ()
) -> Table:
    """Each mapping is a row, and comes after its position, such as "line 3". A prompt or a conversation may be bare."""

    def as_row(position: str, mapping: object) -> Row:
        if isinstance(mapping, str) and isinstance(expected, HeadersOfPrompts):
            mapping = {"prompt": mapping}
        if (
            isinstance(mapping, list)
            and mapping
            and isinstance(mapping[0], Mapping)
            and {"role", "from"} & {*mapping[0]}
        ):
            mapping = {"messages": mapping}
        if not isinstance(mapping, Mapping):
            raise EdgewiseError(
                f'{source}, {position} is {repr(mapping)[:60]}, but a row must be a mapping, such as {{"clean": '
                '"2 + 2 =", "answer": " 4"}.'
            )
        return Row(f"{source}, {position}", dict(mapping))  # a copy, since a generator may reuse its mapping

    rows = non_empty(limited_list(source, starmap(as_row, mappings)))
    return _table_of_rows(source, {key: str(key) for row in rows for key in row.cells}, rows, advice)


def table_of_columns(source: str, headers: Iterable[Any], columns: Sequence[Sequence[Any]], advice: str) -> Table:
    check_row_count(source, max(map(len, columns), default=0))
    if len(set(map(len, columns))) > 1:
        raise EdgewiseError(f"{source} has columns of unequal lengths. Give each a cell for every row.")
    numbered = enumerate(zip(*columns, strict=True), 1)
    rows = non_empty(Row(f"{source}, row {number}", dict(enumerate(cells))) for number, cells in numbered)
    return _table_of_rows(source, dict(enumerate(map(str, headers))), rows, advice)


def table_under_header(source: str, rows: Sequence[Row], expected: Collection[str], advice: str = "") -> Table:
    """For spreadsheets, whose header is one of the rows. Any rows above the header are a title."""
    if not rows:
        raise EdgewiseError(f"{source} is empty. Give it a header, and a row for each prompt.")
    check_row_count(source, len(rows) - 1)
    start = find_header(rows, expected) or 0
    header = rows[start]
    headers = {key: "" if cell is None else str(cell) for key, cell in header.cells.items()}
    title = [", ".join(text for cell in row.cells.values() for text in spellings(cell)) for row in rows[:start]]
    notes = title_notes(title, f"the header in {place_in(source, header.location)}")
    table = _table_of_rows(source, headers, rows[start + 1 :], advice)
    return replace(table, header_location=header.location, notes=notes)


def find_header(rows: Iterable[Row], expected: Collection[str]) -> int | None:
    top = list(islice(rows, HEADER_SEARCH_ROWS))
    # A title may be "Prompts", so one header is enough only if no row has two.
    if isinstance(expected, HeadersOfPrompts) and (found := find_header(top, set(expected))) is not None:
        return found
    counts = [count_headers(row.cells.values(), expected) for row in top]
    first = next((index for index, count in enumerate(counts) if count > 1), None)
    if first is not None and max(counts[first : first + 2]) > counts[first]:
        return first + 1  # The first names groups of columns, such as Prompt and Answer, and the next the columns.
    return first


def place_in(source: str, location: str) -> str:
    """A row's location without its table's name, for a sentence that has given that already."""
    return location.removeprefix(f"{source}, ")


def title_notes(title: Sequence[str], below: str) -> list[str]:
    return [f"The text above {below} is not read: {quoted(title, most=3)}."] if title else []


def quoted(texts: Sequence[str], most: int = 20, longest: int = 60) -> str:
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(repr(text[:longest]) for text in texts[:most]) + more


def non_empty(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if not all(map(is_blank, row.cells.values()))]


def is_blank(cell: object) -> bool:
    return not cell.strip() if isinstance(cell, str) else _as_text(cell) is None


def spellings(cell: object) -> list[str]:
    """A cell's text, or that of each item in its list, without blanks. It refuses no value, so it suits comparing."""
    texts = (value.text if isinstance(value, NonText) else value for value in map(_as_text, _items(cell)))
    return [text for text in texts if text and text.strip(" ")]


def from_numpy(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _items(cell: object) -> Sequence[object]:
    cell = from_numpy(cell)
    return cell if isinstance(cell, list | tuple) else [cell]


def _as_text(value: object) -> str | NonText | None:
    value = from_numpy(value)
    if value is None or isinstance(value, NonText | Conversation):
        return value
    if isinstance(value, str | int | Decimal):
        return str(value)
    if isinstance(value, float):
        # 3.0 may have been 3 in a column with a gap, and 1.5 may have been 1.50.
        return None if math.isnan(value) else NonText("a floating-point number", repr(value))
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    return NonText(f"a value of the type {type(value).__name__}", str(value))
