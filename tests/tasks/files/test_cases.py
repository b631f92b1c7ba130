"""Every file of shared/cases, against the result that its README expects. Skipped unless that is beside the clone."""

import json
from pathlib import Path

import pytest

import edgewise
from edgewise import EdgewiseError, Example
from tests import tiny
from tests.tasks.files.test_layouts import rows_of
from tests.tasks.files.test_published import advised, followed, read, said

CASES = Path(__file__).parents[4] / "shared" / "cases"
pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="the cases are not beside this checkout")


def as_written(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def same_look(path):
    """Its verdicts take minutes on a real model, so only its reading is checked here."""
    found = [vars(row) | {"subtask": each.name} for each in read(path).subtasks for row in each.source]
    assert [{key: row[key] for key in as_written(path)[0]} for row in found] == as_written(path)


def unequal(path):
    """tests/methods/test_unequal.py checks that the corrupted input is what a run with every edge ablated computes."""
    tokenizer = tiny.tokenizer()
    options = {"method": "eap", "metric": "logit-diff", "positions": True, "accuracy_n": 0, "progress": False}
    run = edgewise.circuit(path, tiny.hugging_face("llama", layers=1), tokenizer=tokenizer, **options)
    pairs = run._scores.subtasks[0].record.pairs
    for pair, row in zip(pairs, as_written(path), strict=True):
        assert tokenizer.decode(pair.corrupted, skip_special_tokens=True).rstrip() == row["corrupted"]
    for pair in pairs[:2]:  # Nothing is scored before a pair's start.
        assert tokenizer.decode(pair.clean[: pair.start], skip_special_tokens=True) == "wet: dry\nfast: slow\n"


def trimmed_answers(path):
    assert [row.answer for row in rows_of(read(path))] == [" noon", " won", " stayed", " last"]


def conversations(path):
    tokenizer = tiny.tokenizer()
    run = edgewise.circuit(
        path, tiny.hugging_face("llama", layers=1), tokenizer=tokenizer, max_new_tokens=1, progress=False
    )
    talks = [row["messages"] for row in as_written(path)]
    prompts = [tokenizer.apply_chat_template(talk[:-1], tokenize=False, add_generation_prompt=True) for talk in talks]
    assert list(run.responses["prompt"]) == prompts
    assert list(run.responses["answer"]) == ["Paris", "Rome", "Miso", "Cold"]


def relation(path):
    assert "'prompt_templates'" in said(read(path, column=["clean=subject", "answer=object"]))
    assert rows_of(read(path, template="A {subject} goes", column="answer=object"))[0].clean == "A cow goes"
    first = rows_of(followed(path))[0]
    assert (first.clean, first.answer) == ("The sound that a cow makes is", " moo")


def parallel_lists(path):
    first = Example(
        "Two months after March comes", " May", corrupted="Two months after April comes", wrong_answer=" June"
    )
    for task in read(path), followed(path, column="answer=output"):
        assert rows_of(task)[0] == first and len(rows_of(task)) == 2


def classes(path):
    for options in {}, {"column": "clean=statement"}:
        with pytest.raises(EdgewiseError, match=r"a template .* a word for each class") as refusal:
            read(path, **options)
        rows = rows_of(read(path, **advised(str(refusal.value).replace("as in", "give"))))
        assert [row.answer for row in rows] == [" True", " False"] * 2 and rows[0].clean.startswith("The Nile flows")


def two_answer_columns(path):
    with pytest.raises(EdgewiseError, match="label and clean_answer_idx") as refusal:
        read(path)
    assert "answer=label" not in str(refusal.value)
    assert [(row.answer.number, row.wrong_answer.number) for row in rows_of(followed(path))] == [
        (673, 339),
        (339, 673),
    ] * 2


def after_a_comma(path):
    assert [row.answer for row in rows_of(read(path))] == [" Oslo", " Madrid", " Lima", " Tokyo"]


def lines(path):
    keys = "clean_prefix", "patch_prefix", "clean_answer", "patch_answer"
    found = [(row.clean, row.corrupted, row.answer, row.wrong_answer) for row in rows_of(read(path))]
    assert found == [tuple(map(row.get, keys)) for row in as_written(path)]


def lists_in_cells(path):
    assert [(row.accepted, row.rejected) for row in rows_of(read(path))] == [
        ((" trees", " plants"), (" animals", " livestock")),
        ((" games",), (" foods", " grains")),
    ]


def nested(path):
    for row, written in zip(rows_of(followed(path)), as_written(path), strict=True):
        assert (row.clean, row.corrupted) == (written["prompt"], written["s2_io_flip_counterfactual"]["prompt"])
        assert [row.answer, row.wrong_answer] == [f" {name}" for name in written["metadata"].values()]


CHECKS = [
    *(same_look, unequal, trimmed_answers, conversations, relation, parallel_lists, classes),
    *(two_answer_columns, after_a_comma, lines, lists_in_cells, nested),
]


@pytest.mark.unchecked_shapes
@pytest.mark.usefixtures("few_figures")
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_case_gives_its_expected_result(check):
    (path,) = CASES.glob(f"{check.__name__.replace('_', '-')}.*")
    assert f"`{path.name}`" in (CASES / "README.md").read_text()
    check(path)
