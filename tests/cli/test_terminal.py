"""What is said before a run from a table, and how the user's names and text reach the terminal."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

import edgewise as library
from edgewise.progress import Terminal, shortener
from tests import seams

PAIRS = "prompt,corrupted,answer,wrong_answer,subtask\nsame,same,1,2,one\nab\x1b=,ax\x1b=,1,2,one\ncd=,ce=,2,1,two\n"
FIRST_PAIR = [
    "The first pair is example 2 of subtask 'one'. The model is given this:",
    "2 DIFFERS: clean 'b'",
    "corrupted 'x'",
]


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    seams.no_page(monkeypatch)


@pytest.fixture
def until_scoring(monkeypatch):
    """Stops a run where it would first score or patch, so that what it has said came before that."""

    def stop(*_):
        raise library.EdgewiseError("Stopped.")

    seams.watch_work(monkeypatch, stop)


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.parametrize("command", ["circuit", "stability", "patch"])
def test_the_roles_the_notes_and_the_first_pair_come_before_the_run(edgewise, saved, until_scoring, command):
    Path("pairs.csv").write_text(PAIRS)
    outcome = edgewise(command, "pairs.csv", "--model", saved("gpt2", layers=1), status=2)
    said = lines(outcome.err)
    assert "prompt" in said[0] and "wrong_answer" in said[0] and not outcome.out
    assert any("invisible or control character" in line for line in said)
    assert [line for line in said if line in FIRST_PAIR] == FIRST_PAIR
    assert any(line.startswith("SCORED: next is '1'") for line in said)
    assert "'\\x1b'" in outcome.err and "\x1b" not in outcome.err


def test_the_roles_come_before_the_model_is_loaded(edgewise):
    Path("pairs.csv").write_text(PAIRS.replace("one", "o\x1b[2Jne"))
    said = edgewise("patch", "pairs.csv", "--model", "./no/such/model", status=2).err
    assert "wrong_answer" in said.splitlines()[0] and "Cannot load" in said and "\x1b" not in said


def test_a_recipe_shows_its_files_first_pair_with_the_models_response(edgewise, saved, until_scoring):
    examples = [{"input": f"Is {i} odd?", "target": "yes" if i % 2 else "no"} for i in range(40)]
    Path("odd.json").write_text(json.dumps({"examples": examples}))
    Path("odd.txt").write_text("Q: Is 9 odd?\nA: Let's think step by step. It is. So the answer is yes.")
    flags = ["--data", "odd.json", "--worked", "odd.txt", "--n", 2, "--max-new-tokens", 4, "--quick"]
    said = edgewise("reproduce", "chain-of-thought", "--model", saved("gpt2", layers=1), *flags, status=2).err
    assert (
        "BIG-Bench Hard" in said
        and "example 1 of subtask 'cell 1'. The model is given this:" in said
        and "SCORED" in said
    )


@pytest.mark.parametrize("function", [library.circuit, library.patch])
def test_from_python_it_is_said_of_a_table_unless_progress_is_off(saved, capsys, function):
    table, model = (
        pd.DataFrame({"clean": ["ab="], "corrupted": "ax=", "answer": "1", "wrong_answer": "2"}),
        saved("gpt2", layers=1),
    )
    function(table, model)
    assert "The model is given" in capsys.readouterr().err
    function(table, model, progress=False)
    assert not re.search("The model is given|wrong_answer", capsys.readouterr().err)
    function("ioi", model, n=1)
    assert "The model is given" not in capsys.readouterr().err


def test_a_pair_that_differs_in_many_places_takes_few_lines(saved, capsys, until_scoring):
    with pytest.raises(library.EdgewiseError, match="Stopped"):
        library.circuit([{"clean": "a-" * 50, "corrupted": "b-" * 50, "answer": "1"}], saved("gpt2", layers=1))
    said = capsys.readouterr().err
    assert len(said.splitlines()) < 30 and "SCORED" in said


NAMES = [f"start {'long ' * 49}{middle}{' name' * 49} end" for middle in ("it's", "left", "none")]


def test_long_names_are_short_in_the_terminal_and_whole_in_files(edgewise, saved):
    rows = [(f"{i}{k}a=", f"{i}{k}{'ba'[k == 2]}=", "1", "2", NAMES[k]) for k in range(3) for i in range(2)]
    pd.DataFrame(rows, columns=["clean", "corrupted", "answer", "wrong_answer", "subtask"]).to_csv("p.csv", index=False)
    start = ["p.csv", "--model", saved("gpt2", layers=1)]
    for command in (
        ["stability", *start, "--out", "run"],
        ["stability", *start, "--dry-run"],
        ["circuit", *start, "--out", "whole"],
        ["patch", *start],
        ["analyze", "run", "--between", *NAMES[:2]],
        ["report", "run"],
    ):
        outcome = edgewise(*command)
        said = " ".join((outcome.out + outcome.err).split())
        assert "start long long" in said and "long " * 6 not in said and " name" * 6 not in said, command
    assert "long " * 6 not in edgewise("compare", "run", "whole").out
    edgewise("export", "run", "--to", "scores.csv")
    assert list(pd.read_csv("scores.csv")["subtask"].unique()) == list(library.load("run").subtasks.index) == NAMES[:2]
    assert any(NAMES[2] in notice for notice in library.load("run").summary["notices"])


def test_names_that_differ_only_in_the_middle_stay_apart():
    short = shortener([*NAMES, "short"])
    assert len({short(name) for name in NAMES}) == 3 and max(len(short(name)) for name in NAMES) <= 48
    assert short("short and other text") == "short and other text"


@pytest.mark.parametrize("width", [30, 50, 80, 200])
def test_a_table_breaks_no_word_or_number(monkeypatch, capsys, width):
    monkeypatch.setenv("COLUMNS", str(width))
    columns = ["checkpoint", "accuracy", "similarity to the last", "stability", "changed nodes", "dissociation"]
    row = ["checkpoint-1000", "100%", "0.93 [0.91, 0.95]", "-0.25", "12,345", "too noisy"]
    Terminal().tabulate(columns, [row])
    text = capsys.readouterr().out
    words, shown = set(" ".join(columns + row).split()), set(text.replace("─", "").split())
    assert shown == words and max(map(len, text.splitlines())) <= width
    assert (text.count("checkpoint-1000") == 1) == (width >= 80)


def test_a_dry_run_counts_the_blocks_that_the_run_will_have(edgewise, saved):
    Path("p.csv").write_text("clean,corrupted,answer\n" + "".join(f"{i // 2}a=,{i}b=, 1\n" for i in range(12)))
    flags = ["p.csv", "--model", saved("gpt2", layers=1), "--blocks", 4, "--n", 4]
    (row,) = [
        line.split() for line in lines(edgewise("circuit", *flags, "--dry-run").out) if re.search(r" 4 4 \d", line)
    ]
    edgewise("circuit", *flags, "--out", "run")
    assert int(row[-2]) == len(seams.stored(library.load("run"))[0].blocks.counts) == 2
