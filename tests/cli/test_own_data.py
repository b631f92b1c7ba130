"""A user's own rows, all the way to scores."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch

import edgewise as library
from edgewise import EdgewiseError, Example, Prompting, load
from edgewise.engine.pairs import noisy_to_clean
from edgewise.engine.responses import respond
from edgewise.tasks.examples import TokenId
from tests import seams, tiny

ROWS = pd.DataFrame(
    {"Q": f"{a}{'0' * size} +\n{b} =", "gold": f" {1 + (a + b) % 2}", "size": size, "kind": kind}
    for size in (1, 2)
    for kind in ("x", "y")
    for a, b in [(3, 4), (4, 4), (5, 8), (6, 8)]
)
COLUMN = {"clean": "Q", "answer": "gold"}


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    seams.no_page(monkeypatch)


def scores(source, model, **options):
    return library.circuit(source, model, progress=False, steps=1, **options).circuit().scores


def test_a_file_and_rows_in_memory_give_the_same_scores(edgewise, saved):
    model, options = saved("gpt2"), {"column": COLUMN, "by": ["size", "kind"], "n": 2}
    ROWS.to_excel("mine.xlsx", index=False)
    flags = ["--column", "clean=q", "--column", "answer=gold", "--by", "size", "--by", "kind", "--n", 2, "--steps", 1]
    edgewise("stability", "mine.xlsx", "--model", model, *flags, "--pool-by", "size", "--out", "run")
    found = json.loads(Path("run/summary.json").read_text())
    assert [s["labels"] for s in found["subtasks"]] == [{"size": s, "kind": k} for s in (1, 2) for k in "xy"]
    assert (found["arguments"]["column"], found["arguments"]["by"]) == (["clean=q", "answer=gold"], ["size", "kind"])

    expected = library.load("run").circuit().scores
    assert expected.abs().max() > 0
    Path("mine.csv").write_bytes(ROWS.to_csv(sep=";").replace("\n", "\r\n").encode("utf-8-sig"))
    for source in Path("mine.csv"), ROWS, (row for row in ROWS.to_dict("records")):
        assert scores(source, model, **options).equals(expected)

    # Fresh examples come from the stored options, on the file or on the rows given again.
    fresh = json.loads(edgewise("evaluate", "run", "--top", 50, "--fresh").out)
    assert fresh["n"] == 4 and "no figure on fresh examples" in fresh["notices"][0]  # two lent their other rows
    assert library.evaluate("run", 50, fresh=True, task=ROWS, progress=False) == fresh


@pytest.mark.parametrize("metric", ["kl", "joint-kl", "logit-diff", "prob-diff"])
def test_token_ids_score_as_the_text_that_they_stand_for(metric, saved):
    text = pd.DataFrame({"clean": ["a b=", "c d="], "corrupted": ["x b=", "c y="]})
    ids = text.copy()
    for name, id_name, answers in (
        ("answer", "correct_idx", [" 1", " 2"]),
        ("wrong_answer", "incorrect_idx", ["3", "4"]),
    ):
        text[name], ids[id_name] = answers, [tiny.tokenizer().encode(answer)[0] for answer in answers]
    by_text, by_id = (scores(rows, saved("gpt2"), metric=metric) for rows in (text, ids))
    assert by_text.equals(by_id) and by_id.abs().max() > 0


@pytest.mark.parametrize("metric", ["kl", "logit-diff", "prob-diff"])
def test_every_token_id_is_scored_as_itself(metric):
    """Among them are parts of characters, special tokens, and "50", which as text would merge with the prompt."""
    tokenizer = tiny.model("gpt2").tokenizer
    for prompt in "a17", "a ":
        for number in range(1, tiny.VOCAB):
            example = Example(prompt, TokenId.of(number), corrupted="b" + prompt[1:], wrong_answer=TokenId.of(0))
            pair = noisy_to_clean(0, example, tokenizer, metric, "error")
            assert (pair.clean, pair.answer, pair.wrong) == (tokenizer.encode(prompt), (number,), (0,))


def likeliest(prompts, among=range(tiny.VOCAB)):
    model = tiny.model("gpt2")
    with torch.no_grad():
        rows = [model.source(torch.tensor([model.tokenizer.encode(prompt)])).logits[0, -1] for prompt in prompts]
    return [max(among, key=row.__getitem__) for row in rows]


def test_a_reply_is_right_if_it_starts_with_the_token_id():
    prompts = ["a b ", "c"]
    examples = [
        Example(p, TokenId.of(best ^ miss))
        for p, best in zip(prompts, likeliest(prompts), strict=True)
        for miss in (0, 1)
    ]
    responses = respond(tiny.model("gpt2"), examples, Prompting(), False, None, 512)
    assert [response.grade.correct for response in responses] == [True, False, True, False]


def test_token_ids_that_cannot_be_scored_are_refused(edgewise, saved):
    Path("ids.csv").write_text(f",clean,corrupted,correct_idx,incorrect_idx\n0,a,b,5,6\n1,c,d,5,{tiny.VOCAB}\n")
    command = ["circuit", "ids.csv", "--model", saved("gpt2")]
    assert (
        "Example 2 of subtask 'all': The token id 266 is not among the model's 266" in edgewise(*command, status=2).err
    )
    assert "takes no shots, template or chat" in edgewise(*command, "--chat", status=2).err


def test_a_forced_reply_is_the_likeliest_choice():
    model, choices, prompts = tiny.model("gpt2"), tuple(")]>abcdefghijklmnopqrstuvwxyz"), [*"([{<abcdefgh", "([", "[{("]
    allowed = [model.tokenizer.bare(choice)[0] for choice in choices]
    expected = [choices[allowed.index(token)] for token in likeliest(prompts, allowed)]
    assert len(set(expected)) > 1 and not set(likeliest(prompts)) <= set(allowed)
    prompting = Prompting(choices=choices, forced=True)
    responses = respond(model, [Example(prompt, expected[0]) for prompt in prompts], prompting, False, 9, 512)
    assert [(r.text, len(r.tokens), r.grade.correct) for r in responses] == [(e, 1, e == expected[0]) for e in expected]

    with pytest.raises(EdgewiseError, match="no one token tells 'no' from 'never'"):
        respond(model, [Example("a", "no")], Prompting(choices=("no", "never"), forced=True), False, None, 512)
    with pytest.raises(EdgewiseError, match="needs a `wrong_answer`"):
        respond(model, [Example("a", "no")], Prompting(forced=True), False, None, 512)


def test_forced_accuracy_is_whether_the_answer_beats_the_wrong_one(edgewise, saved):
    rows = [(f"q{i // 2} ", f"x{right}", f"x{wrong}") for i, (right, wrong) in enumerate(["ab", "ac", "ba", "ca"] * 3)]
    Path("a.csv").write_text("clean,answer,wrong_answer,corrupted\n" + "".join(f"{','.join(r)},zz \n" for r in rows))
    edgewise("circuit", "a.csv", "--model", saved("llama"), "--forced", "--out", "run")
    model = tiny.model("llama")

    def beats(prompt, right, wrong):
        logits = model.source(torch.tensor([model.tokenizer.encode(prompt + "x")])).logits[0, -1]
        return bool(logits[model.tokenizer.bare(right[1])] > logits[model.tokenizer.bare(wrong[1])])

    expected = [beats(*row) for row in rows]
    assert load("run").responses["correct"].tolist() == expected and len(set(expected)) == 2


def stimuli(**more):
    rows = ROWS.rename(columns={"Q": "Prompt", "gold": "Expected answer", "kind": "Condition"})
    return rows.assign(Item=range(len(rows)), Notes=["check", *[""] * (len(rows) - 1)], **more)


def test_a_researchers_own_headers_need_no_flag(edgewise, saved):
    stimuli().to_excel("mine.xlsx", index=False)
    said = edgewise("stability", "mine.xlsx", "--model", saved("gpt2", layers=1), "--out", "run").err
    assert "'Expected answer' as the answer and 'Condition' as the subtask" in said
    run = load("run")
    assert list(run.subtasks.index) == ["x", "y"] and set(run.responses["answer"]) == {" 1", " 2"}
    assert run.summary["arguments"]["by"] == ["Condition"]
    assert len(library.circuit("mine.xlsx", saved("gpt2", layers=1), progress=False).subtasks) == 1


@pytest.mark.parametrize(
    ("table", "mend"),
    [
        (stimuli().rename(columns={"Condition": "Verb class"}), "each of 'size', 'Verb class' could divide its rows"),
        (stimuli(Group=["a", "b"] * 8), "as in --by Condition."),
        (stimuli().rename(columns={"Expected answer": "True answer"}), "give --column 'answer=True answer'"),
        (stimuli().rename(columns={"Expected answer": "Target word"}), "give --column 'answer=Target word'"),
    ],
)
def test_headers_that_leave_a_doubt_are_refused_with_the_flag(edgewise, table, mend):
    table.to_csv("mine.csv", index=False)
    assert mend in edgewise("stability", "mine.csv", "--model", "./no/such/model", status=2).err
