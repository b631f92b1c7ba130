"""Files of prompts for `discover`, which need no answers."""

import json

import pandas as pd
import pytest

from edgewise import EdgewiseError
from edgewise.options.groups import TaskOptions
from edgewise.tasks.files.read import read_prompts

PROMPTS = ["When Ann, and Bo left", 'He said "go; now" to', "2 + 2 ="]


@pytest.fixture
def read(tmp_path):
    def read(name, content, *column):
        (tmp_path / name).write_text(content)
        return read_prompts(tmp_path / name, TaskOptions(column=column))

    return read


def prompts_of(found):
    return [row.example.clean for row in found.rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "\n".join(PROMPTS) + "\n\n"),
        ("headed.txt", "\n".join(["Prompt", *PROMPTS])),
        ("typed.csv", "\n".join(["text", *PROMPTS])),
        ("saved.csv", pd.DataFrame({"prompt": PROMPTS}).to_csv(index=False)),
        ("indexed.csv", pd.DataFrame({"question": PROMPTS}).to_csv()),
        ("titled.csv", "My study;\n" + pd.DataFrame({"topic": "x", "prompt": PROMPTS}).to_csv(sep=";", index=False)),
        ("table.txt", pd.DataFrame({"prompt": PROMPTS, "topic": "x"}).to_csv(sep="\t", index=False)),
        ("strings.json", json.dumps(PROMPTS)),
        ("keyed.json", json.dumps({"prompts": PROMPTS})),
        ("keyed_rows.json", json.dumps({"prompts": [{"clean": prompt} for prompt in PROMPTS]})),
        ("columns.json", pd.DataFrame({"prompt": PROMPTS}).to_json()),
        ("rows.jsonl", "\n".join(json.dumps({"text": prompt, "id": 1.5}) for prompt in PROMPTS)),
    ],
)
def test_prompts_alone_are_read_as_written(read, name, content):
    found = read(name, content)
    assert prompts_of(found) == PROMPTS
    assert not any(row.has_answer or row.example.corrupted for row in found.rows)


def test_prompts_in_memory_and_in_binary_files(tmp_path):
    frame = pd.DataFrame({"prompt": PROMPTS, "size": [1, 2, 2]})
    frame.to_parquet(tmp_path / "a.parquet"), frame.to_excel(tmp_path / "a.xlsx", index=False)
    assert prompts_of(read_prompts(PROMPTS)) == prompts_of(read_prompts(frame["prompt"])) == PROMPTS
    for source in frame, tmp_path / "a.parquet", tmp_path / "a.xlsx":
        assert [row.cells for row in read_prompts(source).rows] == frame.astype(str).to_dict("records")


def test_some_rows_may_lack_an_answer(read):
    found = read("a.csv", "prompt,answer\nThe sky is,blue\nGrass is,\n")
    assert [row.has_answer for row in found.rows] == [True, False] and found.rows[0].example.answer == " blue"


def test_a_label_is_an_answer_only_beside_a_corrupted_prompt_or_on_request(read):
    found = read("a.csv", "prompt,label\nThe sky is,colour\n")
    assert not found.rows[0].has_answer and found.columns == {"earlier_label": "label"}
    assert "--column answer=label" in found.notes[1]
    assert read("a.csv", "prompt,label\nThe sky is,blue\n", "answer=label").rows[0].example.answer == " blue"
    assert read("a.csv", "clean,corrupted,label\nThe sky is,Grass is,blue\n").rows[0].example.answer == " blue"


def test_headers_are_written_so_that_they_need_no_flags(read):
    found = read("a.csv", "q,gold,answer,subtask,topic\nThe sky is,blue,B,one,x\n", "clean=q", "answer=gold")
    assert list(found.rows[0].cells) == ["clean", "answer", "earlier_answer", "earlier_subtask", "topic"]
    assert list(found.columns.values()) == ["answer", "subtask", "topic"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,topic\nOne, two,x\n", "row 2 has 3 cells"),
        ("a.csv", "The sky is\nGrass is\n", "The first row must name the columns"),
        ("a.csv", "text,question\na,b\n", "--column clean="),
        ("a.csv", "prompt,topic\n,x\n", "row 2 has nothing under prompt"),
        ("a.txt", "", "has no rows"),
    ],
)
def test_bad_files_are_refused(read, name, content, message):
    with pytest.raises(EdgewiseError, match=message):
        read(name, content)
