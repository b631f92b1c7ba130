"""One table, saved in the ways that people save it, gives the same pairs or a message that names the cause."""

import csv
import io
import json
import subprocess
import sys
from itertools import product

import openpyxl
import pandas as pd
import pytest

from edgewise import EdgewiseError, Example
from edgewise.options.groups import TaskOptions
from edgewise.tasks.registry import resolve_task

HEADER = ["clean", "answer", "corrupted", "wrong_answer", "subtask"]
ROWS = [
    ['The café, "Le Sud", is in', " Paris", "The bar; the pub | both in", " Rome", "places"],
    ["12 + 30 =", "42", "11 + 20 =", " 31", "sums"],
    ["Up:\ndown. Hot:", " cold", "In:\nout. Wet:", " dry", "places"],
]
EXPECTED = {
    name: tuple(Example(r[0], r[1], corrupted=r[2], wrong_answer=r[3]) for r in ROWS if r[4] == name)
    for name in ("places", "sums")
}
TITLES = [[], [["My pairs, v2"], []], [["# Exported: 2024-05-01"], ["Rows", "3"]], [["Prompt", "Answer", "", "", ""]]]
CASES = [str, str.upper, lambda name: name.replace("_", " ").title() + " "]


def separated(mark, padding="", quoting=csv.QUOTE_MINIMAL):
    def save(title, header, rows):
        def cell(text):
            saved = io.StringIO()
            csv.writer(saved, delimiter=mark, quoting=quoting, lineterminator="\n").writerow([text, ""])
            return saved.getvalue().rpartition(mark)[0]

        return "".join((mark + padding).join(map(cell, row)) + "\n" for row in [*title, header, *rows])

    return save


def as_json(dump):
    def save(title, header, rows):
        return "".join(" ".join(line) + "\n" for line in title) + dump(pd.DataFrame(rows, columns=header))

    return save


def as_workbook(title, header, rows):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in [*title, header, *rows]:
        book.active.append(row)
    book.save(saved)
    return saved.getvalue()


JSON_LAYOUTS = {
    **{
        orient: lambda frame, orient=orient: frame.to_json(orient=orient, force_ascii=False, indent=1)
        for orient in ("records", "columns", "index", "split")
    },
    "under a key": lambda frame: json.dumps({"prompts": frame.to_dict("records")}, ensure_ascii=False),
    "lines": lambda frame: frame.to_json(orient="records", lines=True, force_ascii=False),
    "indented objects": lambda frame: "\n".join(
        json.dumps(row, indent=2, ensure_ascii=False) for row in frame.to_dict("records")
    ),
}
TEXTS = {
    "commas.csv": separated(","),
    "semicolons.CSV": separated(";"),
    "tabs.tsv": separated("\t"),
    "bars.txt": separated("|"),
    "quoted.csv": separated(",", quoting=csv.QUOTE_ALL),
    "padded.csv": separated(",", padding=" "),
    **{f"{name}.{suffix}": as_json(dump) for name, dump in JSON_LAYOUTS.items() for suffix in ("json", "jsonl")},
}


def tables():
    """Each title, spelling of the header and placing of empty rows."""
    gaps = [ROWS, [[""] * 5, ROWS[0], [""] * 5, *ROWS[1:], [""] * 5]]
    return [(title, list(map(case, HEADER)), rows) for title, case, rows in product(TITLES, CASES, gaps)]


def check(source, title=()):
    task = resolve_task(source, TaskOptions())
    assert {subtask.name: subtask.source for subtask in task.subtasks} == EXPECTED
    assert task.notes[0].startswith("The column ")
    said = [note for note in task.notes if note.startswith("The text above")]
    assert [title[0][0] in note for note in said] == [True] * bool(title)
    return task


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_file(name, tmp_path):
    path = tmp_path / name
    for title, header, rows in tables():
        text = TEXTS[name](title, header, rows)
        for saved in text, "\ufeff" + text.replace("\n", "\r\n"), f"```text\n{text}\n```\n":
            path.write_bytes(saved.encode())
            check(path, title)
    for encoding in "cp1252", "utf-16":
        path.write_bytes(text.encode(encoding))
        with pytest.raises(EdgewiseError, match="is not UTF-8 text"):
            check(path)


def test_a_workbook_and_the_frame_that_pandas_makes_of_it(tmp_path):
    for title, header, rows in tables():
        (path := tmp_path / "mine.xlsx").write_bytes(as_workbook(title, header, rows))
        check(path, title)
        check(pd.read_excel(path, dtype=str, skiprows=len(title)))
    (path := tmp_path / "titled.xlsx").write_bytes(as_workbook(TITLES[1], HEADER, ROWS))
    with pytest.raises(EdgewiseError, match="no column named clean or answer; it holds 'My pairs, v2'"):
        check(pd.read_excel(path, dtype=str))


def test_parquet_and_rows_in_memory(tmp_path):
    for _, header, rows in tables()[:6]:
        frame = pd.DataFrame(rows, columns=header)
        frame.to_parquet(path := tmp_path / "mine.parquet")
        for source in path, frame, frame.to_dict("list"), frame.to_dict("records"):
            check(source)


def test_json_lines_may_start_with_a_record_of_their_export(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        '{"exported": "today"}\n' + TEXTS["lines.jsonl"]([], HEADER, ROWS), "utf-8"
    )
    check(path, [["exported"]])


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_one_object_is_one_row(suffix, tmp_path):
    (path := tmp_path / f"a.{suffix}").write_text('{"clean": "a=", "corrupted": "b=", "answers": ["1", "2"]}')
    (example,) = resolve_task(path, TaskOptions()).subtasks[0].source
    assert example.accepted == ("1", "2")


def test_what_a_workbook_hides_is_noted(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(as_workbook([["Mine"]], [*HEADER, "remarks"], ROWS)))
    book.copy_worksheet(book.active).sheet_state = "hidden"
    for number in 1, 4, 5, 9:
        book.active.row_dimensions[number].hidden = True
    book.active.column_dimensions.group("D", "F", hidden=True)
    book.save(path := tmp_path / "mine.xlsx")
    said = " ".join(check(path, [["Mine"]]).notes)
    assert "row 4 is hidden or filtered out, and is read all the same (2 of 3 rows)" in said
    assert "hidden in the workbook, and are read all the same: 'wrong_answer', 'subtask'." in said
    assert "The hidden sheet 'Sheet Copy' has prompts too" in said

    book.active.delete_rows(2, 9)
    book.save(path)
    with pytest.raises(EdgewiseError, match="on the hidden sheet 'Sheet Copy'"):
        check(path)


@pytest.mark.parametrize("name", [*TEXTS, "mine.xlsx", "mine.parquet"])
def test_too_many_rows_are_refused(name, tmp_path, monkeypatch):
    path = tmp_path / name
    if name in TEXTS:
        path.write_text(TEXTS[name]([], HEADER, ROWS), "utf-8")
    elif name == "mine.xlsx":
        path.write_bytes(as_workbook([], HEADER, ROWS))
    else:
        pd.DataFrame(ROWS, columns=HEADER).to_parquet(path)
    monkeypatch.setattr("edgewise.tasks.files.table.MAX_ROWS", 3)
    check(path)
    monkeypatch.setattr("edgewise.tasks.files.table.MAX_ROWS", 2)
    with pytest.raises(EdgewiseError, match="more than 2 rows"):
        check(path)


def test_empty_rows_do_not_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("edgewise.tasks.files.table.MAX_ROWS", 3)
    (path := tmp_path / "a.csv").write_text(TEXTS["commas.csv"]([], HEADER, ROWS) + ",,,,\n" * 9, "utf-8")
    check(path)


def test_the_other_limits_are_met_before_any_example_is_made(monkeypatch):
    monkeypatch.setattr(
        "edgewise.tasks.files.to_examples.Example", lambda *_, **__: pytest.fail("An example was made.")
    )
    rows = [{"clean": "a", "answer": "b", "id": i} for i in range(501)]
    with pytest.raises(EdgewiseError, match="more than 500 subtasks"):
        resolve_task(rows, TaskOptions(by="id"))
    with pytest.raises(EdgewiseError, match=r"row 502 .* past the limit of 100,000"):
        resolve_task([*rows, {"clean": "a" * 100_001, "answer": "b"}], TaskOptions())


def test_reading_a_text_file_imports_no_slow_library(tmp_path):
    (path := tmp_path / "a.csv").write_text(TEXTS["commas.csv"]([], HEADER, ROWS), "utf-8")
    script = "import sys; from edgewise.tasks.files.read import *; read_task(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    assert "edgewise.tasks.files.text_formats" in loaded.split()
    assert not {"torch", "transformers", "numpy", "pandas", "pyarrow", "openpyxl", "scipy"} & set(loaded.split())
