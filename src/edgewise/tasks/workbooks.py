"""Excel workbooks, whose cells are values with a format rather than text."""

import io
import warnings
import zipfile
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.tasks.files import plain_line_ends, read_bytes, require_size
from edgewise.tasks.tables import TITLE_ROWS, Row, Table, Typed, filled, is_header, with_header

_TO_TEXT = "Format the column as Text and type it again, or start the cell with an apostrophe."
_EXACT = 10**15
"""Excel keeps 15 digits."""


def read_workbook(path: Path, wanted: Collection[str]) -> Table:
    import openpyxl  # type: ignore[import-untyped]

    content, sheets = io.BytesIO(read_bytes(path)), {}
    try:
        require_size(path, sum(part.file_size for part in zipfile.ZipFile(content).infolist()))
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
            # A workbook gives either its formulas, or the values that a spreadsheet program last found for them.
            books = (openpyxl.load_workbook(content, read_only=True, data_only=values) for values in (True, False))
            for sheet, written in zip(*(book.worksheets for book in books), strict=True):
                if sheet.sheet_state == "visible" and (rows := filled(_sheet_rows(path, sheet, written), str(path))):
                    sheets[sheet.title] = rows
    except EdgewiseError:
        raise
    except Exception as error:  # openpyxl lets through whatever zipfile and its XML parser raise
        raise EdgewiseError(f"{path} is not an Excel workbook ({error}). Save it as .xlsx, with no password.") from None

    chosen = [
        name for name, rows in sheets.items() if any(is_header(r.cells.values(), wanted) for r in rows[:TITLE_ROWS])
    ] or list(sheets)[:1]
    if len(chosen) > 1:
        raise EdgewiseError(
            f"{path} has prompts on the sheets {' and '.join(map(repr, chosen))}. Keep one, or put them all on one "
            "sheet, with a subtask column."
        )
    table = with_header(path, sheets[chosen[0]] if chosen else [], wanted, to_text=_TO_TEXT)
    return replace(table, notes=[f"Of {len(sheets)} sheets, only {chosen[0]!r} is read."]) if len(sheets) > 1 else table


def _sheet_rows(path: Path, sheet: Any, written: Any) -> Iterator[Row]:
    for each in sheet, written:
        each.reset_dimensions()  # some programs state them wrongly
    for number, row in enumerate(zip(sheet.iter_rows(), written.iter_rows(values_only=True), strict=True), 1):
        cells = enumerate(zip(*row, strict=True))
        shown: dict[Hashable, object] = {i: _shown(cell, entry) for i, (cell, entry) in cells if entry is not None}
        if shown:
            yield Row(f"{path}, sheet {sheet.title!r}, row {number}", shown)


def _shown(cell: Any, entry: object) -> str | Typed:
    """A cell's text, where the sheet can show it in only one way."""
    value = cell.value
    if value is None:
        return "" if cell.data_type == "str" else Typed("a formula that was never worked out", str(entry))
    if cell.data_type == "e":
        return Typed("an error", value)
    if isinstance(value, str):
        return plain_line_ends(value.replace("_x000D_", "\r"))
    if isinstance(value, bool):
        return Typed("a boolean", str(value))
    if not isinstance(value, int | float):
        return Typed("a date or time", str(value).removesuffix(" 00:00:00"))
    if value % 1 == 0 and abs(value) < _EXACT and cell.number_format in ("General", "0", "@"):
        return str(int(value))
    return Typed("a formatted number", repr(value))
