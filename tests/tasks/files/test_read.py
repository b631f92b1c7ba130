import csv
import json
from pathlib import Path

import pytest

from edgewise.errors import EdgewiseError
from edgewise.options.groups import TaskOptions
from edgewise.tasks.examples import Example, Problem
from edgewise.tasks.files.read import read_task
from edgewise.tasks.files.to_examples import read_worked
from edgewise.tasks.registry import resolve_task
from tests.tasks.builtin.test_boolean import evaluate

SHARED = Path(__file__).parents[4] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")
WORKED = """KEEP OUT. canary GUID 0000
-----
Judge words.

Q: Is oak a word?
A: Let's think step by step. It is a tree. So the answer is yes.

Q: Is zzq a word?
Look closely.
A: Let's think step by step.
It has no vowel. So the answer is no."""


@pytest.fixture
def write(tmp_path):
    def write(content, name="mine.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


def first(task):
    return next(task.candidates(task.subtasks[0], 0, seed=0, blocks=1))


def test_subtasks_weigh_their_share(write):
    task = read_task(write("clean, answer, subtask\n1=, 1, é\n2=, 2, b\n3=, 3, e\u0301\n4=, 4, é \n"))
    assert [(s.name, s.size, s.weight) for s in task.subtasks] == [("é", 3, 0.75), ("b", 1, 0.25)]


def test_a_space_that_is_put_back_is_counted(write):
    text = "clean,answer,wrong_answer\nGo to,Évry,Lyon\ncafe\u0301,au,\n"
    text += "Go to, Nice,\n1=,x,\nyear 17,32,\n首都,東京,\n"
    task = read_task(write(text))
    assert [e.answer for e in task.subtasks[0].source] == [" Évry", " au", " Nice", "x", "32", "東京"]
    assert first(task).wrong_answer == " Lyon"
    assert task.notes[1:3] == (
        "The answers were trimmed, so a space was put between the prompt and its answer in 2 of 6 rows.",
        "5 of 6 rows have no wrong answer.",
    )


def test_what_is_not_read_or_not_given_is_noted(write):
    _, unpaired, unread = read_task(write(",clean,answer,corrupted,subtsk\n0,1=,1,3=,a\n1,2=,2,,a\n")).notes
    assert unpaired.startswith("1 of 2 rows have no corrupted prompt")
    assert "not read: 'subtsk'." in unread


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("clean,answer\n", "no rows"),
        ("My pairs\nq;gold\na;b\n", "row 1 has no column named clean or answer; it holds 'My pairs'"),
        ("clean,answer\na,b\nExported today\n", "row 3 has 1 cells.* 'Exported today' is not a prompt"),
        ("|clean|answer|\n|---|---|\n|a|b|\n", "row 2 is a rule of dashes"),
        ("clean,answer,Answer\na,b,c\n", "more than one column named answer"),
        ('clean,answer\n"a\nb",c\nWell, so,d\n', r"row 3 \(line 4\) has 3 cells.* double quotes"),
        ("clean,answer\na\n", "row 2 has 1 cells"),
        ("clean,answer\n\na,\n", "row 3 has nothing under answer"),
        ("clean,answer,subtask\na,b,\n", "row 2 has nothing under subtask"),
        ('clean,answer\n"a,b\nc,d\n', "row 2 is not valid CSV"),
        ("clean,answer\na,b\nclean,answer\n", "row 3 repeats the header"),
        ("clean, corrupted, answer\na, b,c\n", "row 2 has a space after the separator"),
        ("clean,answer\né,b\n".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_bad_pair_file_is_named(content, message, write):
    with pytest.raises(EdgewiseError, match=rf"mine\.csv.*{message}"):
        read_task(write(content))


def test_options_on_a_pair_file(write):
    path = write("clean,answer\n" + "".join(f"{i}=,{i}\n" for i in range(12)))
    task = resolve_task(path, TaskOptions(random_cells=2, shots=2))
    assert [subtask.size for subtask in task.subtasks] == [6, 6]
    assert first(task).clean.count("=") == 3
    with pytest.raises(EdgewiseError, match="--digits does not apply"):
        resolve_task(path, TaskOptions(digits=2))


@pytest.mark.parametrize("saved", [WORKED, "\ufeff" + WORKED.replace("\n", " \r\n").replace("'", "\u2019")])
def test_a_prompt_file_comes_back_as_written_without_its_canary(saved, write):
    data = {"canary": "KEEP OUT", "examples": [{"input": "Elm?", "target": "yes"}, {"input": "Qx?", "target": "no"}]}
    options = TaskOptions(prompting="chain-of-thought", worked=write(saved, "worked.txt"))
    task = resolve_task(write(json.dumps(data), "words.JSON"), options)
    assert first(task).clean == WORKED.partition("-----\n")[2] + "\n\nQ: Elm?\nA: Let's think step by step."
    assert task.prompting.choices == ("no", "yes")


def test_json_numbers_stay_as_written(write):
    task = read_task(write('{"examples": [{"input": "a", "target": 1.50}, {"input": "b", "target": 2}]}', "a.json"))
    assert task.subtasks[0].source == (Problem("a", "1.50"), Problem("b", "2"))
    assert task.prompting.choices == ()


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_task, "{\n,", "line 2, column 1 is not valid JSON"),
        (read_task, "[]", "no list of rows"),
        (read_task, '{"examples": [{"input": "a", "target": true}]}', "example 1 has, under target, a boolean"),
        (read_worked, "Judge words.", "no worked examples"),
        (read_worked, WORKED.replace("So the answer is no", "No"), "worked example 2"),
        (read_worked, WORKED.replace("Q: Is zzq", "Is zzq"), "worked example 1"),
    ],
)
def test_a_bad_benchmark_file_is_named(read, content, message, write):
    with pytest.raises(EdgewiseError, match=message):
        read(write(content, "mine.json"))


@needs_shared
@pytest.mark.parametrize("name", ["addition", "ioi"])
def test_reference_pairs_are_left_untouched(name):
    path = SHARED / "reference" / f"{name}.csv"
    with path.open(newline="", encoding="utf-8") as file:
        expected = [Example(**row) for row in csv.DictReader(file)]
    task = resolve_task(str(path), TaskOptions())
    (subtask,) = task.subtasks
    assert [e for i in range(subtask.size) for e in task.candidates(subtask, i, seed=0, blocks=10)] == expected


@needs_shared
def test_published_benchmark_files():
    folder = SHARED / "data" / "bbh"
    worked = folder / "cot-prompt-sports_understanding.txt"
    options = TaskOptions(random_cells=5, prompting="chain-of-thought", worked=str(worked))
    task = resolve_task(str(folder / "sports_understanding.json"), options)
    assert [subtask.size for subtask in task.subtasks] == [49] * 5  # two of its 250 sentences are repeats
    assert first(task).clean.startswith(worked.read_text().partition("-----\n")[2] + "\n\nQ: ")
    for problem in read_task(folder / "boolean_expressions.json").subtasks[0].source:
        assert str(evaluate(problem.question.removesuffix(" is"))) == problem.answer
