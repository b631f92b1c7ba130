"""From CSV, plain lines, JSON or JSON Lines to a table.

A CSV file's separator is the one that splits a line into the expected headers. People save JSON and JSON Lines under
each other's suffix, so the content says which it is.

- Text is UTF-8. Separators are commas, semicolons, tabs or bars, or the one that a first line `sep=;` names.
- A byte-order mark, CRLF, empty rows, a code fence and the index column that pandas saves change nothing.
- A title above the table is skipped, if the header is among the first 20 rows that are not empty.
- A row with too many or too few cells, a blank prompt or a stray quote stops the run, with its place and its mend.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.tasks.files.headers import count_headers, is_header_row, normalize
from edgewise.tasks.files.objects import is_row, table_of_list, table_of_object
from edgewise.tasks.files.table import (
    HEADER_SEARCH_ROWS,
    MAX_CHARACTERS,
    MAX_ROWS,
    NonText,
    Row,
    Table,
    check_row_count,
    limited_list,
    read_unfenced,
    table_of_mappings,
    table_under_header,
    title_notes,
)

_SEPARATORS = ",;\t|"
_HOW_TO_QUOTE = 'Put double quotes around a cell that holds a separator or a line break, and write " in it as "".'
_PADDING_NOTE = "Every separator is followed by a space, as in the header. That one space is not read."


def read_csv(path: Path, expected: Mapping[str, str]) -> Table:
    text = read_unfenced(path)
    stated = re.match(r'"?sep=([^\n"])"?[,;\t]*\n', text, re.IGNORECASE)  # Excel's way to name the separator
    text = text[stated.end() - 1 :] if stated else text
    top = text.lstrip(_SEPARATORS + '\n "')[:MAX_CHARACTERS].split("\n")
    lines = [line for line in top if line.strip(_SEPARATORS + ' "')][:HEADER_SEARCH_ROWS] or [""]

    # A title may be "Prompts", so one header is enough only if no line has two.
    has_two = any(is_header_row(line.split(each), set(expected)) for line in lines for each in _SEPARATORS)
    sought = set(expected) if has_two else expected

    def fit(separator: str) -> tuple[bool, bool, int, int]:
        is_header = [is_header_row(line.split(separator), sought) for line in lines]
        return is_header[0], any(is_header), lines[0].count(separator), sum(separator in line for line in lines)

    separator = stated[1] if stated else max(_SEPARATORS, key=fit)
    header_line = next((line for line in lines if is_header_row(line.split(separator), sought)), "")
    unpadded = _without_padding(text, header_line, separator, expected)
    text = unpadded or text

    if text.count("\n") > MAX_ROWS:  # Counting the rows is much quicker than building them.
        check_row_count(path, sum(1 for _ in islice(_records(path, text, separator), 1, MAX_ROWS + 2)))
    records = _records(path, text, separator)
    rows = [Row(_location(path, number, line), dict(enumerate(cells))) for number, line, cells in records]
    table = table_under_header(str(path), rows, expected)
    headers = [column.header for column in table.columns]
    if is_header_row(headers, expected):  # Otherwise the header is at fault, and a later error says so.
        _check_cell_counts(headers, rows[len(rows) - len(table.rows) :])
    return replace(table, notes=[*table.notes, _PADDING_NOTE]) if unpadded else table


def read_lines(path: Path, expected: Mapping[str, str]) -> Table | None:
    """A file with a prompt on each line, whose commas are text. None if it is a table, or has quoted cells.

    A .txt file needs no header, and its quotes are text too.
    """
    if path.suffix.lower() not in (".txt", ".csv", ".tsv"):
        return None
    lines = {number: line for number, line in enumerate(read_unfenced(path).split("\n"), 1) if line.strip()}
    top = list(islice(lines.values(), HEADER_SEARCH_ROWS))
    cells = [line.split(separator) for line in top for separator in _SEPARATORS if separator in line]
    has_header = bool(top) and expected.get(normalize(top[0][:1000])) == "clean"
    is_table = any(is_header_row(each, set(expected)) for each in cells) or (
        not has_header
        and any(is_header_row(line.split(separator), expected) for line in top[:1] for separator in _SEPARATORS)
    )
    is_plain = path.suffix.lower() == ".txt" or (has_header and not any(line[0] == '"' for line in lines.values()))
    lacks_header = not has_header and len(top) > 1 and all("\t" in line for line in top)  # of cells between tabs
    if is_table or lacks_header or not is_plain:
        return None
    rows = ((f"line {number}", {top[0] if has_header else "prompt": line}) for number, line in lines.items())
    table = table_of_mappings(str(path), islice(rows, int(has_header), None), "")
    return table if has_header else replace(table, notes=["The file has no header, so each line is one whole prompt."])


def _records(path: Path, text: str, separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each row that is not empty: its number, the number of its first line, and its cells."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    number, line = 1, 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, line, cells
            number, line = number + 1, reader.line_num + 1
    except csv.Error as error:
        raise EdgewiseError(
            f"{_location(path, number, line)} is not valid CSV: {error}. {_HOW_TO_QUOTE} Close every quote, and "
            f"shorten any cell that is past the limit of {MAX_CHARACTERS:,} characters."
        ) from None


def _location(path: Path, number: int, line: int) -> str:
    """A spreadsheet counts rows and an editor counts lines. They differ once a prompt has several lines."""
    return f"{path}, row {number}" + (f" (line {line})" if line != number else "")


def _without_padding(text: str, header_line: str, separator: str, expected: Mapping[str, str]) -> str | None:
    """For a file typed with ", " between all its cells, the text without those spaces. For any other, None.

    Before an answer, that space could be part of the answer. It is surely padding if it also comes before a prompt, a
    quote or a second space. The csv module's `skipinitialspace` would remove that second space too.
    """
    headers = header_line.split(separator)[1:]
    if not headers or not all(header.startswith(" ") for header in headers):
        return None
    start, sep = text.find(header_line), re.escape(separator)
    quoted_cell = rf'((?:^|(?<={sep})|(?<={sep} ))"[^"]*(?:""[^"]*)*")'
    outside_quotes = re.sub(quoted_cell, '""', text[start:], flags=re.MULTILINE)
    if re.search(rf"{sep}[^ \n{sep}]", outside_quotes):
        return None
    pads_a_prompt = any(expected.get(normalize(header)) in ("clean", "corrupted") for header in headers)
    if not pads_a_prompt and not re.search(rf'{sep} (?:"| +\S)', outside_quotes):
        return None
    return text[:start] + re.sub(rf"{quoted_cell}|(?<={sep}) ", r"\1", text[start:], flags=re.MULTILINE)


def _check_cell_counts(headers: Sequence[str], rows: Sequence[Row]) -> None:
    """An unquoted separator inside a prompt would shift the later cells into the wrong columns."""
    last_named = max(number for number, header in enumerate(headers, 1) if header.strip())
    for row in rows:
        cells = list(map(str, row.cells.values()))
        if len(cells) != len(headers):
            too_few = f"Give it every column, even empty ones, or remove it if {cells[0][:40]!r} is not a prompt."
            fix = _HOW_TO_QUOTE if len(cells) > len(headers) else too_few
            raise EdgewiseError(f"{row.location} has {len(cells)} cells, and the header has {len(headers)}. {fix}")
        if any(map(str.strip, cells[last_named:])):
            raise EdgewiseError(f"{row.location} has a cell past the last column with a name. Name it. {_HOW_TO_QUOTE}")


_JSON_ADVICE = "Write it in double quotes."
_TITLE = re.compile(r"(?:(?![ \t]*\[)[^\n{}]*\n)*(?=[ \t]*[\[{])")
"""Lines of plain text above the first value. A line with a brace is a damaged row, and is not skipped."""
_VALUE_START = re.compile(r"[^\s,\ufeff]")


def read_json(path: Path, expected: Mapping[str, str]) -> Table:
    try:
        table = _read_values(path, read_unfenced(path), expected)
        return replace(table, columns=[column.with_cells(_mark_booleans(column.cells)) for column in table.columns])
    except RecursionError:
        raise EdgewiseError(f"{path} is nested too deeply to be a list of rows.") from None


def _read_values(path: Path, text: str, expected: Mapping[str, str]) -> Table:
    check_row_count(path, text.count("\n{") + text.startswith("{"))  # JSON Lines can be counted without parsing.
    title_match = _TITLE.match(text[:MAX_CHARACTERS])
    start = title_match.end() if title_match else 0
    title = [line.strip() for line in text[:start].split("\n") if line.strip()]
    values = limited_list(path, _parse(path, text, start))

    # An export may start with a record that is not a row, such as {"exported": "2024-05-01"}.
    top = [value for _, value in values[:HEADER_SEARCH_ROWS]]
    rows_at = (i for sought in (set(expected), expected) for i, value in enumerate(top) if is_row(value, sought))
    first_row = next(rows_at, 0)
    if all(isinstance(value, dict) and not count_headers(value, expected) for value in top[:first_row]):
        title += [json.dumps(value, ensure_ascii=False) for value in top[:first_row]]
        values = values[first_row:]

    table = _read_document(path, values[0][1], expected) if len(values) == 1 else None
    if table is None:
        rows = ((f"line {line}", row) for line, row in values)
        table = table_of_mappings(str(path), rows, _JSON_ADVICE, expected)
    return replace(table, notes=title_notes(title, f"the data in line {values[0][0]}")) if title else table


def _read_document(path: Path, data: Any, expected: Mapping[str, str]) -> Table | None:
    """The table in a file that is one JSON value, or None if that value is a single row."""
    if isinstance(data, dict) and data:
        return table_of_object(str(path), data, expected, _JSON_ADVICE, is_line=path.suffix.lower() != ".json")
    if not isinstance(data, list) or not data:
        raise EdgewiseError(
            f'{path} has no list of rows. Write [{{"clean": "...", "answer": "..."}}, ...], alone or under a key such '
            'as "prompts" or "examples".'
        )
    return table_of_list(str(path), data, expected, _JSON_ADVICE)


def _parse(path: Path, text: str, position: int) -> Iterator[tuple[int, Any]]:
    """Each JSON value from `position` on, with its first line. Numbers stay text, so that 1.50 does not become 1.5."""
    line, previous_start = 1, 0

    def without_repeated_keys(members: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(members)
        if len(mapping) < len(members):
            key = Counter(key for key, _ in members).most_common(1)[0][0]
            raise EdgewiseError(
                f"{path} has, from line {line} on, an object with the key {key!r} twice: {str(mapping)[:80]}. Keep one."
            )
        return mapping

    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=without_repeated_keys)
    while match := _VALUE_START.search(text, position):
        line += text.count("\n", previous_start, match.start())
        previous_start = match.start()
        try:
            value, position = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            raise _syntax_error(path, error, line) from None
        yield line, value


def _syntax_error(path: Path, error: json.JSONDecodeError, first_line: int) -> EdgewiseError:
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    found = f"The text there is {rest!r}." if rest else "The file or the line ends too early."
    start = f" This value starts in line {first_line}." if first_line != error.lineno else ""
    return EdgewiseError(
        f"{path}, line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}). {found}{start} JSON takes "
        "only straight double quotes, no comments, and no comma before a closing bracket."
    )


def _mark_booleans(value: Any) -> Any:
    """JSON's true may have been True, TRUE or true, which are different tokens. So it is not text."""
    if isinstance(value, list):
        return list(map(_mark_booleans, value))
    if isinstance(value, dict):
        return {key: _mark_booleans(member) for key, member in value.items()}
    return NonText("a boolean", str(value)) if isinstance(value, bool) else value
