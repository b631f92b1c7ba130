"""From the sources whose cells have types to a table: Parquet, rows in memory such as a DataFrame, and Excel.

A prompt or an answer that is not stored as text is read only if its spelling is certain. In Parquet and Python, that is
an integer, a decimal, True or False. In Excel, it is a whole number of up to 15 digits with no special format. None and
NaN are blank cells.

Of a workbook, the one visible sheet that has the header is read, with its hidden rows and columns. A formula gives its
last value.
"""

import io
import re
import sys
import warnings
import zipfile
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from edgewise.errors import EdgewiseError
from edgewise.tasks.files.headers import normalize, suggested_role
from edgewise.tasks.files.objects import table_of_object
from edgewise.tasks.files.table import (
    PANDAS_HINT,
    NonText,
    Row,
    Table,
    check_row_count,
    check_size,
    find_header,
    from_numpy,
    non_empty,
    read_bytes,
    table_of_columns,
    table_of_mappings,
    table_under_header,
)

_SOURCE = "The table"
_PYTHON_ADVICE = f"Make the column strings.{PANDAS_HINT}"


def read_parquet(path: Path, expected: Collection[str]) -> Table:
    import pyarrow  # type: ignore[import-untyped]
    from pyarrow import parquet

    def cells(header: str, column: Any) -> list[Any]:
        role, _ = suggested_role(header)
        kind = str(column.type)
        if role or normalize(header) in expected or not ("binary" in kind or ("list" in kind and "string" not in kind)):
            return column.to_pylist()
        # Images and vectors are large. A struct keeps its first cell, so that an error can list its members.
        first = column[:1].to_pylist() if pyarrow.types.is_struct(column.type) else []
        return first + [None] * (len(column) - len(first))

    try:
        file = parquet.ParquetFile(read_bytes(path))
        check_size(path, sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
        check_row_count(path, file.metadata.num_rows)
        data = file.read()
        columns = list(map(cells, data.column_names, data.columns))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise EdgewiseError(f"{path} is not a complete Parquet file: {error} Save it again.") from None
    return table_of_columns(str(path), data.column_names, columns, "Save the column as strings.")


def read_python(data: object, expected: Mapping[str, str]) -> Table:
    if isinstance(data, Sized):
        check_row_count(_SOURCE, len(data))
    pandas = sys.modules.get("pandas")  # It is slow to import, and whoever has a DataFrame has imported it.
    if pandas and isinstance(data, pandas.DataFrame):
        index = [name for name in data.index.names if name is not None and name not in data.columns]
        frame = (data.reset_index(index) if index else data).astype(object)
        columns = [column.where(column.notna(), None).tolist() for _, column in frame.items()]
        return table_of_columns(_SOURCE, frame.columns, columns, _PYTHON_ADVICE)
    if isinstance(data, Mapping):
        members = {str(key): from_numpy(value) for key, value in data.items()}
        if table := table_of_object(_SOURCE, members, expected, _PYTHON_ADVICE):
            return table
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        return table_of_mappings(
            _SOURCE, ((f"row {n}", row) for n, row in enumerate(data, 1)), _PYTHON_ADVICE, expected
        )
    raise EdgewiseError(
        "A task is a Task, a built-in name, a file, a DataFrame or an iterable of mappings, such as one split of a "
        f"data set. This {type(data).__name__} is none of them."
    )


_EXCEL_ADVICE = "Format the column as Text and type it again, or start the cell with an apostrophe."


def read_excel(path: Path, expected: Collection[str]) -> Table:
    content = read_bytes(path)
    try:
        check_size(path, sum(part.file_size for part in zipfile.ZipFile(content).infolist()))
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and extensions, which are not read
            return _read_sheets(path, content, expected)
    except EdgewiseError:
        raise
    except Exception as error:  # openpyxl lets through whatever zipfile and its XML parser raise
        raise EdgewiseError(f"{path} is not an Excel workbook ({error}). Save it as .xlsx, with no password.") from None


def _read_sheets(path: Path, content: io.BytesIO, expected: Collection[str]) -> Table:
    import openpyxl  # type: ignore[import-untyped]

    # One load gives either the formulas or their last computed values, and both are needed.
    values, formulas = (openpyxl.load_workbook(content, read_only=True, data_only=flag) for flag in (True, False))
    visible, hidden = {}, []
    for sheet, formula_sheet in zip(values.worksheets, formulas.worksheets, strict=True):
        sheet_rows = _sheet_rows(path, sheet, formula_sheet)
        if sheet.sheet_state != "visible":
            if find_header(sheet_rows, expected) is not None:
                hidden.append(sheet.title)
        elif rows := non_empty(sheet_rows):
            visible[sheet.title] = rows

    with_header = [name for name, rows in visible.items() if find_header(rows, expected) is not None]
    if len(with_header) > 1:
        raise EdgewiseError(
            f"{path} has prompts on the sheets {' and '.join(map(repr, with_header))}. Keep one, or put them all on "
            "one sheet, with a subtask column."
        )
    if hidden and not with_header:
        raise EdgewiseError(f"{path} has its prompts on the hidden sheet {hidden[0]!r}. Unhide it.")
    name = next(iter(with_header or visible), "")
    table = table_under_header(str(path), visible.get(name, []), expected, _EXCEL_ADVICE)
    notes = [f"Of {len(visible)} sheets, only {name!r} is read."] if len(visible) > 1 else []
    notes += [f"The hidden sheet {title!r} has prompts too, and is not read." for title in hidden]

    hidden_rows, hidden_columns = _hidden_rows_and_columns(path, values[name])
    if locations := [location for location in table.locations if location in hidden_rows]:
        notes.append(
            f"{locations[0]} is hidden or filtered out, and is read all the same ({len(locations):,} of "
            f"{len(table.rows):,} rows). To leave such rows out, delete them."
        )
    header = next(row for row in visible[name] if row.location == table.header_location)
    columns = [column for index, column in zip(header.cells, table.columns, strict=True) if index in hidden_columns]
    return replace(table, notes=[*table.notes, *notes], hidden_columns=columns)


def _hidden_rows_and_columns(path: Path, sheet: Any) -> tuple[set[str], set[int]]:
    """Read from the sheet's XML, since openpyxl gives these only when it loads a whole workbook into memory."""
    rows, number = set(), 0
    columns: set[int] = set()
    with sheet._get_source() as xml:
        for _, element in ElementTree.iterparse(xml):
            tag, is_hidden = element.tag.rpartition("}")[2], element.get("hidden") in ("1", "true")
            if tag == "row":
                number = int(float(element.get("r", number + 1)))
                if is_hidden:
                    rows.add(_sheet_location(path, sheet, number))
                element.clear()
            elif tag == "col" and is_hidden:
                columns.update(range(int(element.attrib["min"]) - 1, int(element.attrib["max"])))
    return rows, columns


def _sheet_location(path: Path, sheet: Any, number: int) -> str:
    return f"{path}, sheet {sheet.title!r}, row {number}"


def _sheet_rows(path: Path, sheet: Any, formula_sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    formula_sheet.reset_dimensions()
    for number, row in enumerate(zip(sheet.iter_rows(), formula_sheet.iter_rows(values_only=True), strict=True), 1):
        pairs = enumerate(zip(*row, strict=True))
        cells: dict[Hashable, object] = {i: _text(cell, typed) for i, (cell, typed) in pairs if typed is not None}
        if cells:
            yield Row(_sheet_location(path, sheet, number), cells)


def _text(cell: Any, typed: object) -> str | NonText:
    """A cell's text, if Excel can show it in only one way. `typed` is what the user entered, which may be a formula."""
    value = cell.value
    if value is None:
        return "" if cell.data_type == "str" else NonText("a formula that was never computed", str(typed))
    if cell.data_type == "e":
        return NonText("an error", value)
    if isinstance(value, str):
        return re.sub(r"(\r|_x000D_)\n?", "\n", value)
    if isinstance(value, bool):
        return NonText("a boolean", str(value))
    if not isinstance(value, int | float):
        return NonText("a date or time", str(value).removesuffix(" 00:00:00"))
    if value % 1 == 0 and abs(value) < 10**15 and cell.number_format in ("General", "0", "@"):  # Excel keeps 15 digits
        return str(int(value))
    return NonText("a formatted number", repr(value))
