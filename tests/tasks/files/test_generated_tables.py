"""Properties of the readers, on generated tables. The examples are the same on every run."""

import csv
import io
import json

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edgewise import EdgewiseError, Example
from edgewise.options.groups import TaskOptions
from edgewise.tasks.registry import resolve_task

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=HealthCheck)
SPELLINGS = {
    "clean": ["clean", "Prompt", "INPUT "],
    "answer": ["answer", "Target", "label"],
    "corrupted": ["corrupted", "corrupt", "Counterfactual"],
    "wrong_answer": ["wrong_answer", "Wrong Answer", "wrong-answer "],
    "subtask": ["subtask", "SubTask"],
}
PIECES = ["a", "é", "東", "😀", " ", ",", ";", "\t", '"', "'", "\n", "{}", "\\", "#", "\u2028", "[b]", "clean,answer"]
prompts = st.lists(st.sampled_from(PIECES), max_size=6).map(lambda parts: "".join(parts) + "=")
answers = st.sampled_from(["007", "True", "None", "NA", "nan", "null", "1", " 1.50", "1e3", " x", '"', "1,5", "\n"])
cells = {"clean": prompts, "answer": answers, "corrupted": prompts, "wrong_answer": answers}
tables = st.lists(st.fixed_dictionaries(cells | {"subtask": st.sampled_from(["p", "NA", "1"])}), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def as_separated(rows, draw):
    text, mark = io.StringIO(), draw(st.sampled_from(",;\t"))
    quoting = draw(st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    writer = csv.writer(text, delimiter=mark, quoting=quoting, lineterminator="\n")
    text.write(draw(st.sampled_from(["", f"sep={mark}\n"])))
    for row in [rows[0], *(row.values() for row in rows)]:
        writer.writerows(draw(st.lists(st.sampled_from([[], [""] * len(row)]), max_size=1)))
        writer.writerow(row)
    return as_bytes(text.getvalue(), draw)


def as_bytes(text, draw):
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"]))).encode(
        draw(st.sampled_from(["utf-8", "utf-8-sig"]))
    )


def as_json(rows, draw):
    frame = pd.DataFrame(rows)
    layout = draw(st.sampled_from([rows, {"prompts": rows}, frame.to_dict("list"), frame.to_dict()]))
    return as_bytes(json.dumps(layout, ensure_ascii=draw(st.booleans()), indent=draw(st.sampled_from([None, 1]))), draw)


def as_lines(rows, draw):
    return as_bytes(draw(st.sampled_from(["\n", "\n\n"])).join(json.dumps(r, ensure_ascii=False) for r in rows), draw)


def as_workbook(rows, draw):
    book, saved, margin = openpyxl.Workbook(), io.BytesIO(), [None] * draw(st.integers(0, 1))
    for row in [rows[0], *(row.values() for row in rows)]:
        for each in [[]] * draw(st.integers(0, 1)) + [[*margin, *row]]:
            book.active.append(each)
    book.save(saved)
    return saved.getvalue()


WRITERS = {
    "csv": as_separated,
    "TSV": as_separated,
    "json": as_json,
    "jsonl": as_lines,
    "parquet": lambda rows, draw: pd.DataFrame(rows).to_parquet(index=draw(st.booleans())),
    "xlsx": as_workbook,
}
IN_MEMORY = {"frame": pd.DataFrame, "list": list, "generator": iter}


@pytest.mark.parametrize("kind", [*WRITERS, *IN_MEMORY])
@settings(seeded, max_examples=25)
@given(rows=tables, data=st.data())
def test_any_text_survives_any_ordinary_way_of_saving_it(kind, folder, rows, data):
    titles = {name: data.draw(st.sampled_from(SPELLINGS[name])) for name in data.draw(st.permutations(list(SPELLINGS)))}
    titled = [{title: row[name] for name, title in titles.items()} for row in rows]
    if kind in WRITERS:
        source = folder / f"mine.{kind}"
        source.write_bytes(WRITERS[kind](titled, data.draw))
    else:
        source = IN_MEMORY[kind](titled)
    expected = {}
    for row in rows:
        expected.setdefault(row["subtask"], []).append(Example(**{name: row[name] for name in cells}))
    task = resolve_task(source, TaskOptions())
    assert [(subtask.name, list(subtask.source)) for subtask in task.subtasks] == [
        (name, list(dict.fromkeys(examples))) for name, examples in expected.items()
    ]
    # The first note says which column filled which role.
    assert all("repeat an earlier row" in note for note in task.notes[1:])


@pytest.mark.parametrize("kind", WRITERS)
@settings(seeded, max_examples=40)
@given(rows=tables, data=st.data())
def test_a_damaged_file_is_read_or_named(kind, folder, rows, data):
    whole, path = WRITERS[kind](rows, data.draw), folder / f"damaged.{kind}"
    start = len(whole) * data.draw(st.integers(0, 100)) // 100
    junk = data.draw(st.sampled_from([b"", b",", b'"', b"\n", b"\0", b"\xff", b"[", b"null", b"\\ud800"]))
    path.write_bytes(whole[:start] + junk + whole[start + data.draw(st.sampled_from([0, len(junk), 9, 10**6])) :])
    try:
        task = resolve_task(path, TaskOptions())
    except EdgewiseError as error:
        assert str(path) in str(error)
    else:
        assert all(example.clean and example.answer for subtask in task.subtasks for example in subtask.source)


@seeded
@given(places=st.lists(st.tuples(st.integers(-2, 11), st.sampled_from("xyz")), min_size=1, max_size=30))
def test_columns_partition_the_rows(places):
    rows = [
        {"clean": f"{i}:", "answer": "a", "corrupted": "b:", "k": str(k), "c": c} for i, (k, c) in enumerate(places)
    ]
    task = resolve_task(rows, TaskOptions(by=["k", "c"]))
    found = {e.clean: (s.labels["k"], s.labels["c"]) for s in task.subtasks for e in s.source}
    assert found == {f"{i}:": place for i, place in enumerate(places)}
    assert len(task.subtasks) == len(set(places))
    assert [s.weight for s in task.subtasks] == [s.size / len(rows) for s in task.subtasks]


@seeded
@given(size=st.integers(1, 40), share=st.floats(0, 1), seed=st.integers(0, 9))
def test_random_cells_are_equal_and_disjoint(size, share, seed):
    n = max(round(share * size), 1)
    rows = [{"clean": f"{i}:", "answer": "a", "corrupted": "b:"} for i in range(size)]
    task = resolve_task(rows, TaskOptions(random_cells=n), seed=seed)
    assert [subtask.size for subtask in task.subtasks] == [size // n] * n
    assert len({e.clean for subtask in task.subtasks for e in subtask.source}) == size - size % n
    assert len(task.notes) == 1 + bool(size % n)
