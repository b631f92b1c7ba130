"""From a file to a table. Its suffix says which library reads it."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.tasks.files import MAX_CHARACTERS, read_bytes, read_text, require_size
from edgewise.tasks.tables import (
    TITLE_ROWS,
    Row,
    Table,
    Typed,
    column_name,
    filled,
    is_header,
    of_columns,
    of_mappings,
    with_header,
)
from edgewise.tasks.workbooks import read_workbook

QUOTING = 'Put double quotes around a cell that holds a separator or a line break, and write " in it as "".'
_IN_JSON = "Write it in double quotes."


def read_table(path: Path, wanted: Collection[str]) -> Table:
    """`wanted` are the names of the columns to expect. They tell which separator is meant, and which sheet."""
    read = _READERS.get(path.suffix.lower())
    if read is None:
        raise EdgewiseError(f"{path} is not of a kind that is read. Save it as one of {', '.join(_READERS)}.")
    return read(path, wanted)


def _separated(path: Path, wanted: Collection[str]) -> Table:
    text = read_text(path)
    stated = re.match(r'"?sep=([^\n"])"?[,;\t]*\n', text, re.IGNORECASE)  # Excel's way to name the separator
    text = text[stated.end() - 1 :] if stated else text
    lines = text.lstrip(',;\t\n "')[:MAX_CHARACTERS].split("\n")[:TITLE_ROWS]

    def fit(mark: str) -> tuple[bool, bool, int]:
        headers = [is_header(line.split(mark), wanted) for line in lines]
        return headers[0], any(headers), lines[0].count(mark)

    reader = csv.reader(io.StringIO(text), delimiter=stated[1] if stated else max(",;\t", key=fit), strict=True)

    def rows() -> Iterator[Row]:
        number, line = 1, 1
        while True:
            # A spreadsheet counts rows and an editor counts lines, and a prompt can take several.
            place = f"{path}, row {number}" + (f" (line {line})" if line != number else "")
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise EdgewiseError(
                        f"{place} has a cell past the limit of {MAX_CHARACTERS:,} characters. Shorten it, or close "
                        "the double quote that it starts with."
                    ) from None
                raise EdgewiseError(f"{place} is not valid CSV: {error}. {QUOTING}") from None
            if cells is None:
                return
            yield Row(place, dict(enumerate(cells)))
            number, line = number + 1, reader.line_num + 1

    table = with_header(path, filled(rows(), str(path)), wanted)
    if is_header(table.titles.values(), wanted):  # else the header is the fault
        _refuse_shifted_cells(table)
    return table


def _refuse_shifted_cells(table: Table) -> None:
    titles = list(table.titles.values())
    named = max(number for number, title in enumerate(titles, 1) if title.strip())
    for row in table.rows:
        cells = list(map(str, row.cells.values()))
        if len(cells) != len(titles):
            mend = QUOTING if len(cells) > len(titles) else "Give it every column, even those that are empty."
            raise EdgewiseError(f"{row.place} has {len(cells)} cells, and the header has {len(titles)}. {mend}")
        if any(map(str.strip, cells[named:])):
            raise EdgewiseError(f"{row.place} has a cell past the last column that has a name. Name it. {QUOTING}")


def _json(path: Path, wanted: Collection[str]) -> Table:
    data, source, key = _parsed(read_text(path).rstrip() or "[]", path), str(path), None
    if isinstance(data, dict):
        if is_header(data, wanted):  # by column, as pandas writes it by default
            if all(isinstance(column, list) for column in data.values()):
                return of_columns(path.stem, source, data, list(data.values()), _IN_JSON)
            if all(isinstance(column, dict) for column in data.values()):
                index = dict.fromkeys(label for column in data.values() for label in column)
                columns = [[column.get(label) for label in index] for column in data.values()]
                return of_columns(path.stem, source, data, columns, _IN_JSON)
        lists = [key for key, value in data.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) > 1:
            raise EdgewiseError(f"{path} has lists of rows under {' and '.join(map(repr, lists))}. Keep one.")
        key = next(iter(lists), None)
        data = data.get(key)
    if not isinstance(data, list) or not data:
        raise EdgewiseError(
            f'{path} has no list of rows. Write [{{"clean": "...", "answer": "..."}}, ...], alone or under a key such '
            'as "prompts" or "examples".'
        )
    items = ((f"example {number}", item) for number, item in enumerate(data, 1))
    return of_mappings(path.stem, source, items, to_text=_IN_JSON, key=key)


def _json_lines(path: Path, wanted: Collection[str]) -> Table:
    lines = enumerate(read_text(path).split("\n"), 1)
    items = ((f"line {number}", _parsed(line, path, number)) for number, line in lines if line.strip())
    return of_mappings(path.stem, str(path), items, to_text=_IN_JSON)


def _parsed(text: str, path: Path, line: int | None = None) -> Any:
    """JSON whose numbers stay text, so that 1.50 is not turned into 1.5."""
    where = f"{path}, line {line}" if line else str(path)

    def mapping(members: list[tuple[str, Any]]) -> dict[str, Any]:
        found = {key: _spelt(value) for key, value in members}
        if len(found) < len(members):
            key = Counter(key for key, _ in members).most_common(1)[0][0]
            raise EdgewiseError(f"{where} has an object with the key {key!r} twice: {str(found)[:80]}. Keep one.")
        return found

    try:
        return json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=mapping)
    except json.JSONDecodeError as error:
        if line:
            mend = " Each line must be one whole object; a file that is one JSON value is named .json."
        else:
            mend = " A file with an object on each line is named .jsonl." * (error.msg == "Extra data")
        fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise EdgewiseError(f"{path}, line {line or error.lineno} is not valid JSON: {fault}.{mend}") from None
    except RecursionError:
        raise EdgewiseError(f"{where} is nested too deeply to be a list of rows.") from None


def _spelt(value: Any) -> Any:
    """JSON's true is what a program wrote for True, TRUE or true, and those are different tokens."""
    if isinstance(value, list):
        return list(map(_spelt, value))
    return Typed("a boolean", str(value)) if isinstance(value, bool) else value


def _parquet(path: Path, wanted: Collection[str]) -> Table:
    import pyarrow  # type: ignore[import-untyped]
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(io.BytesIO(read_bytes(path)))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        require_size(path, sum(group.total_byte_size for group in groups), file.metadata.num_rows)
        table = file.read()
        # Columns that are not read may hold anything, such as images, so only their names are kept.
        columns = [
            column.to_pylist() if column_name(title) in wanted else [None] * len(table)
            for title, column in zip(table.column_names, table.columns, strict=True)
        ]
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise EdgewiseError(f"{path} is not a whole Parquet file: {error} Save it again.") from None
    return of_columns(path.stem, str(path), table.column_names, columns, "Save the column as strings.")


_READERS: dict[str, Callable[[Path, Collection[str]], Table]] = {
    ".csv": _separated,
    ".tsv": _separated,
    ".txt": _separated,
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".parquet": _parquet,
    ".xlsx": read_workbook,
}
