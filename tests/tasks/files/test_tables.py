"""Headers, typed cells, other tools' files, partitions and limits."""

import datetime
import io
import json
from itertools import count

import numpy as np
import openpyxl
import pandas as pd
import pytest

from edgewise import EdgewiseError, Example, Subtask, Task
from edgewise.options.groups import TaskOptions
from edgewise.tasks.registry import resolve_task

HEADER = ["clean", "answer"]


@pytest.fixture
def read(tmp_path):
    def read(content, name="mine.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return resolve_task(str(tmp_path / name), TaskOptions(**options))

    return read


def rows_of(task):
    return [example for subtask in task.subtasks for example in subtask.source]


def answers_of(task):
    return [example.answer for example in rows_of(task)]


def workbook(*sheets, number_format=None):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{number}")
        for row in rows:
            sheet.append(row)
        if number_format:
            sheet["B2"].number_format = number_format
    book.save(saved)
    return saved.getvalue()


@pytest.mark.parametrize("column", [{"answer": "gold", "prompt": "Q"}, ["Answer= GOLD", "clean=q"]])
def test_any_column_can_be_named(column, read):
    task = read("Q;Gold;answer\n1=;2;x\n", column=column)
    assert rows_of(task) == [Example("1=", "2")]
    assert "not read: 'answer'." in task.notes[1]


def test_a_columns_own_name_comes_before_another_for_it(read):
    task = read("input,clean,label,answer,correct_idx\na,1=,0,2,3\n")
    assert rows_of(task) == [Example("1=", "2")]
    assert "not read: 'input', 'label', 'correct_idx'." in task.notes[-1]
    swapped = read("clean,corrupted,answer\n1=,2=,3\n", column={"clean": "corrupted", "corrupted": "clean"})
    assert rows_of(swapped) == [Example("2=", "3", corrupted="1=")]


def test_whole_numbers_are_read_as_they_are_shown(read):
    assert answers_of(read('[{"clean": "a=", "answer": 1}, {"clean": "b=", "answer": 1.50}]', "a.json")) == [
        "1",
        "1.50",
    ]
    assert answers_of(read(workbook([HEADER, ["a=", 12], ["b=", -3.0], ["c=", "007"]]), "a.XLSX")) == [
        "12",
        "-3",
        "007",
    ]
    frame = pd.DataFrame({"clean": ["a=", "b="], "answer": [1, 2], "weight": [0.5, np.nan]})
    for task in read(frame.to_parquet(), "a.parquet"), resolve_task(frame, TaskOptions()):
        assert answers_of(task) == ["1", "2"]
    mappings = [{"clean": "a=", "answer": np.int64(1), "corrupted": np.nan}, {"clean": "b=", "answer": True}]
    assert rows_of(resolve_task(mappings, TaskOptions())) == [Example("a=", "1"), Example("b=", "True")]


def test_a_workbooks_one_sheet_of_prompts_is_found(read):
    task = read(workbook([["About these"]], [HEADER, ["a_x000D_\nb=", "1"]]), "a.xlsx")
    assert (rows_of(task), task.notes[1:]) == ([Example("a\nb=", "1")], ("Of 2 sheets, only 's1' is read.",))


def test_a_generator_may_yield_one_mapping_again_and_again():
    def rows(row):
        for i in range(3):
            row.update(clean=f"{i}=", answer=str(i))
            yield row

    assert answers_of(resolve_task(rows({}), TaskOptions())) == ["0", "1", "2"]


def test_auto_circuits_files(read):
    prompts = [
        {
            "clean": "def f(a, b): param",
            "corrupt": "def f(c, d): param",
            "answers": [" b"],
            "wrong_answers": [" c", "d"],
        },
        {"clean": "A and B: B to", "corrupt": "C and D: E to", "answers": [" A"], "wrong_answers": [" B"]},
    ]
    task = read(json.dumps({"seq_labels": ["def", "f"], "word_idxs": {"f": 1}, "prompts": prompts}), "a.json")
    several, one = rows_of(task)
    assert (several.answer, several.wrong_answer, several.accepted, several.rejected) == (
        " b",
        " c",
        (" b",),
        (" c", " d"),
    )
    assert one == Example("A and B: B to", " A", corrupted="C and D: E to", wrong_answer=" B")
    assert "1 of 2 rows have several" in task.notes[2]
    assert task.prompting.style == "zero-shot"
    assert rows_of(read(pd.DataFrame(prompts).to_parquet(), "a.parquet")) == [several, one]


def test_the_eap_ig_librarys_token_ids(read):
    text = ",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n470,A to,B to,C to,47764,0\n"
    for task in read(text), resolve_task(pd.read_csv(io.StringIO(text)), TaskOptions()):
        (example,) = rows_of(task)
        assert (example.corrupted, example.answer.number, example.wrong_answer.number) == ("B to", 47764, 0)
        assert task.notes[-1].startswith("These columns are not read: 'corrupted_hard'.")
    assert rows_of(read(text, column="corrupted=corrupted_hard"))[0].corrupted == "C to"
    assert rows_of(read("clean,correct_idx\na,5\n", column="correct_idx=correct_idx"))[0].answer.number == 5
    with pytest.raises(EdgewiseError, match=r"token id .* takes no shots"):
        read(text, shots=1)


@pytest.mark.parametrize("title", ["label", "correct_idx"])
def test_the_eap_ig_librarys_greater_than_holds_the_year_to_pass(title, read):
    text = f"clean,corrupted,{title}\nFrom 1604 to 16,From 1601 to 16,4\nFrom 1398 to 13,From 1301 to 13,98\n"
    task = read(text)
    early, late = rows_of(task)
    assert (early.answer, early.rejected, len(early.accepted)) == ("05", ("00", "01", "02", "03", "04"), 95)
    assert (late.accepted, late.wrong_answer, task.metric) == (("99",), "98", "prob-diff")
    assert answers_of(read(text, column={"answer": title})) == ["4", "98"]
    assert answers_of(read("clean,corrupted,label\n1604 and 16,1623 and 16,04\n")) == ["04"]


def test_labels_are_numbers_where_the_whole_column_is(read):
    text = "clean,answer,Digits,rate,version,subtask\na=,1,10,.5,1.1,x\nb=,2,2,1,1.10,x\nc=,3,2,1,1.10,y\n"
    grid = read(text, by=["digits", "rate"])
    assert [(s.name, s.size, repr(s.labels)) for s in grid.subtasks] == [
        ("digits=2, rate=1", 2, "{'digits': 2, 'rate': 1.0}"),
        ("digits=10, rate=0.5", 1, "{'digits': 10, 'rate': 0.5}"),
    ]
    assert [s.labels for s in read(text, by="version").subtasks] == [{"version": "1.1"}, {"version": "1.10"}]
    assert [s.size for s in read(text, random_cells=3).subtasks] == [1, 1, 1]
    indexed = pd.read_csv(io.StringIO(text)).astype({"Digits": float}).set_index("Digits")
    assert resolve_task(indexed, TaskOptions(by=["digits", "rate"])).subtasks == grid.subtasks


def test_a_benchmark_file_is_partitioned_too(read):
    examples = [{"input": f"{i}?", "target": "yes" if i < 4 else "no", "even": i % 2 == 0} for i in range(8)]
    task = read(json.dumps({"examples": examples}), "a.json", by="even")
    assert ([(s.name, s.size) for s in task.subtasks], task.prompting.style) == (
        [("True", 4), ("False", 4)],
        "few-shot",
    )
    assert read(json.dumps(examples), "a.json").prompting.style == "zero-shot"


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ("b=,2,Sums.", "row 3 has 'Sums.', which is not the subtask 'sums'"),
        ("b\xa0=,2,sums", "row 3 has a no-break space"),
        ("e\u0301=,2,sums", "row 3 has accents apart"),
        ("b= ,2,sums", "1 of 2 rows the prompt ends in a space"),
        ("b=,2 ,sums", "1 of 2 rows the answer ends in a space"),
    ],
)
def test_what_an_editor_hides_is_kept_and_noted(row, note, read):
    task = read(f"clean,answer,subtask\na=,1,sums\n{row}\n")
    assert rows_of(task)[1] == Example(*row.split(",")[:2])
    assert [note in each for each in task.notes[1:]] == [True]


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ('France is, " Paris",Italy is', "a space before its double quotes"),
        ("France is,[' Paris'],Italy is", "looks like a list"),
        ('France is,"[5335, 1757]",Italy is', "looks like a list"),
        ("#NAME?,4,1 + 1 =", "a spreadsheet's error"),
        ('He said "no" [1],[],She said', None),
    ],
)
def test_a_likely_slip_is_named_with_its_row(tmp_path, row, note):
    (path := tmp_path / "pairs.csv").write_text(f"clean,answer,corrupted\n1,2,3\n{row}\n")
    notes = [each for each in resolve_task(path, TaskOptions()).notes if "read as written" in each]
    assert [note in each and "row 3" in each for each in notes] == [True] * bool(note)


def test_a_subtasks_name_does_not_depend_on_other_rows():
    rows = [{"clean": "a", "answer": "1", "corrupted": "b", "size": size} for size in ("1", "007", "2.5")]
    assert [subtask.name for subtask in resolve_task(rows, TaskOptions(by="size")).subtasks] == [
        "size=1",
        "size=2.5",
        "size=7",
    ]


BAD_FILES = [
    ("csv", "prompt,input,answer\na,b,c\n", "row 1 has the columns prompt and input.* --column clean=prompt"),
    ("csv", "clean,gold\na,b\n", "row 1 has no column named answer.* --column answer=gold"),
    ("csv", "clean,answer,\nWell, so,d\n", "row 2 has a cell past the last column.* double quotes"),
    ("csv", "sep=;\nclean;answer\na;b;c\n", "row 3 has 3 cells"),
    ("csv", "clean\tanswer\né\tb\n".encode("utf-16"), "line 1 is not UTF-8"),
    ("csv", "clean,answer\na,b\né,b\n".encode("cp1252"), "line 3 is not UTF-8"),
    ("csv", "clean,correct_idx\na,32\n", "row 1 has correct_idx and no incorrect_idx"),
    ("csv", "clean,correct_idx,incorrect_idx\na,3,-1\n", "row 2 has '-1' under incorrect_idx"),
    ("csv", "clean,label,correct_idx,incorrect_idx\na,b,3,1\n", "row 1 has the columns label and correct_idx"),
    ("csv", "clean,answers\na,['b' ... 'z']\n", "row 2 has, under answers, a list that is cut short"),
    ("csv", 'clean,correct_idx,incorrect_idx\na,"[3, 4]",1\n', "row 2 has '3, 4' .* one token's id"),
    ("csv", f"clean,answer\n{'a' * 100_001},b\n", "row 2 .* past the limit of 100,000"),
    ("csv", f"clean,answer\n{'a' * 200_000},b\n", "row 2 .* past the limit of 100,000"),
    ("json", '[{"clean": "a", "answer": "b"},\n]', "line [12], .* no comma before"),
    ("json", '[\n// mine\n{"clean": "a", "answer": "b"}]', "line 2, .*// mine.* no comments"),
    ("json", "[{'clean': 'a', 'answer': 'b'}]", "line 1, .* double quotes"),
    ("json", '[{"clean": "a", "answer": "b"}', "line 1, .* ends too early"),
    ("json", '[{"clean": "a", "answer": "b", "answer": "c"}]', "the key 'answer' twice"),
    ("json", '[{"clean": "a", "answer": true}]', "example 1 has, under answer, a boolean.* double quotes"),
    ("json", '[{"clean": "a", "answer": null}]', "example 1 has nothing under answer"),
    ("json", '[{"clean": "a", "answer": NaN}]', "example 1 has nothing under answer"),
    ("json", '[{"clean": "\\ud83d", "answer": "b"}]', "example 1 .* surrogate"),
    ("json", '{"prompts": [{"clean": [0, 1], "answers": [1]}]}', "example 1 has, under clean, .* list"),
    (
        "json",
        '{"train": [{"clean": "a"}], "test": [{"clean": "b"}]}',
        "holds 'train', 'test'.* --column clean=train.clean",
    ),
    ("json", '{"clean": ["a", "b"], "answer": ["c"]}', "unequal lengths"),
    ("json", "[" * 100_000, "nested too deeply"),
    ("jsonl", '{"clean": "a", "answer": "b"}\n\n["c", "d"]', "line 3 is .* must be a mapping"),
    ("jsonl", '"clean": "a", "answer": "b"}\n{"clean": "c", "answer": "d"}', "line 1, column 8 is not valid JSON"),
    ("jsonl", '{"clean": "a", "answer": "b"\n{"clean": "c", "answer": "d"}', "line 2, .* starts in line 1"),
    ("jsonl", '{"clean": "a"}\n{"clean": "c", "answer": "d"}', "line 1 has nothing under answer"),
    ("parquet", "clean,answer\na,b\n", "not a complete Parquet file"),
    ("parquet", pd.DataFrame({"clean": ["a"], "answer": [1.5]}).to_parquet(), "row 1 .* floating-point.* as strings"),
    ("xlsx", "clean,answer\na,b\n", "not an Excel workbook"),
    ("xlsx", workbook([HEADER, ["a", True]]), "sheet 's0', row 2 .* a boolean.* as Text"),
    ("xlsx", workbook([HEADER, ["a", datetime.date(2024, 3, 4)]]), "row 2 .* a date"),
    ("xlsx", workbook([HEADER, ["a", 0.5]]), "row 2 .* number, 0.5"),
    ("xlsx", workbook([HEADER, ["a", 7]], number_format="000"), "row 2 .* a formatted number, 7"),
    ("xlsx", workbook([HEADER, ["a", "#NAME?"]]), "row 2 .* an error"),
    ("xlsx", workbook([HEADER, ["a", "=1+1"]]), "row 2 .* a formula"),
    ("xlsx", workbook([HEADER, ["a", "b"]], [HEADER, ["c", "d"]]), "sheets 's0' and 's1'"),
    ("xls", "", "Save it as one of .csv"),
]


@pytest.mark.parametrize(("suffix", "content", "message"), BAD_FILES, ids=[f"{f[0]} {f[2]}" for f in BAD_FILES])
def test_an_ambiguous_file_is_named_with_its_row_and_mend(suffix, content, message, read):
    with pytest.raises(EdgewiseError, match=rf"mine\.{suffix}.*{message}"):
        read(content, f"mine.{suffix}")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (pd.read_csv(io.StringIO("clean,answer\na,b\nc,None\n")), {}, "row 2 has nothing under answer.* dtype=str"),
        (pd.DataFrame({"clean": ["a"], "answer": [3.0]}), {}, "row 1 .* floating-point number, 3.0"),
        (pd.DataFrame([["a", "b", "c"]], columns=[*HEADER, "answer"]), {}, "more than one column named answer"),
        ([], {}, "no rows"),
        ([("a", "b")], {}, "row 1 is .* must be a mapping"),
        ({"train": iter([])}, {}, "one split"),
        (None, {}, "NoneType is none of them"),
        (".", {}, "is a folder"),
        ("no" * 500, {}, "is not a file"),
        ("ioi", {"by": "x"}, "--by does not apply to ioi"),
        ([{"clean": "a", "answer": "b"}], {"by": "x"}, "no column named 'x'"),
        ([{"clean": "a", "answer": "b", "x": None}], {"by": "x"}, "row 1 has nothing under x"),
        ([], {"by": "x", "random_cells": 2}, "--by and --random-cells"),
        ([], {"by": 3}, "by must be a string or a list"),
        ([], {"column": "gold"}, "NAME=HEADER"),
        ([], {"column": {"gold": "answer"}}, "NAME is one of clean"),
        ([], {"column": ["answer=a", "label=b"]}, "two headers"),
    ],
)
def test_bad_rows_and_options_are_named(source, options, message):
    with pytest.raises(EdgewiseError, match=message):
        resolve_task(source, TaskOptions(**options))


def test_limits(tmp_path, read, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(501 * 10**6)
    with pytest.raises(EdgewiseError, match="501 MB, past the limit of 500 MB"):
        resolve_task(tmp_path / "huge.csv", TaskOptions())
    with pytest.raises(EdgewiseError, match="more than 1,000,000 rows"):
        read(pd.DataFrame(dict.fromkeys(HEADER, np.zeros(1_000_001, np.int8))).to_parquet(), "long.parquet")

    rows = [{"clean": f"{i}=", "answer": "a", "id": i} for i in range(501)]
    assert len(resolve_task(rows[:500], TaskOptions(by="id")).subtasks) == 500
    with pytest.raises(EdgewiseError, match="more than 500 subtasks by id"):
        resolve_task(rows, TaskOptions(by="id"))
    with pytest.raises(EdgewiseError, match="501 subtasks, past the limit"):
        Task("many", [Subtask(str(i), [Example("a", "b")]) for i in range(501)])

    monkeypatch.setattr("edgewise.tasks.files.table.MAX_BYTES", 50_000)
    with pytest.raises(EdgewiseError, match="past the limit"):
        read(workbook([HEADER, *([f"{i}" + "a" * 30_000, "b"] for i in range(3))]), "packed.xlsx")
    assert (tmp_path / "packed.xlsx").stat().st_size < 50_000
    monkeypatch.setattr("edgewise.tasks.files.table.MAX_ROWS", 100)
    with pytest.raises(EdgewiseError, match="rows, which is the limit"):
        resolve_task(({"clean": f"{i}=", "answer": "a"} for i in count()), TaskOptions())


def test_a_last_row_of_totals_is_refused(read):
    with pytest.raises(EdgewiseError, match="row 3 looks like a spreadsheet's total"):
        read("clean,answer\na=,1\nTotal,1\n")
    assert len(rows_of(read("clean,answer\nTotal,1\na=,1\n"))) == 2
