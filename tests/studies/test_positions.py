import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import edgewise
from benchmarks.ground_truth import planted
from edgewise import EdgewiseError, Example, Problem, Prompting, Subtask, Task
from edgewise.engine.pairs import noisy_to_clean
from edgewise.engine.positions import by_spans, from_the_end
from edgewise.findings.circuit import position_findings
from edgewise.stats.top_edges import NodesByPosition, PositionStatistics
from edgewise.tasks.files.read import read_task
from tests import seams, tiny

QUIET = {"accuracy_n": 0, "progress": False}
ROWS = [
    {"clean": "Al met Bo, so Al", "corrupted": "Cy met Bo, so Cy", "answer": " 1", "wrong_answer": " 2"},
    {"clean": "Dana saw Ed and Dana", "corrupted": "Finn saw Ed and Finn", "answer": " 1", "wrong_answer": " 2"},
]
SPANS = [{"first": "Al", "other": "Bo", "again": "Al"}, {"first": "Dana", "other": "Ed", "again": "Dana"}]
NAMES = ["first", "after first", "other", "after other", "again"]


@pytest.fixture(scope="module")
def model(saved):
    return saved("gpt2")


def by_position(task, model, **options):
    return edgewise.circuit(task, model, positions=True, **QUIET | {"method": "eap", "metric": "logit-diff"} | options)


def text_of_positions(example):
    tokenizer = tiny.model("gpt2").tokenizer
    pair = noisy_to_clean(0, example, tokenizer, "kl", "align")
    names = by_spans(pair, example, tokenizer)
    tokens = {name: [t for t, own in zip(pair.clean, names, strict=True) if own == name] for name in names}
    return {name: tokenizer.inner.decode(own) for name, own in tokens.items()}


def test_spans_find_their_tokens_behind_shots_and_a_template():
    problems = [Problem(f"{n} + {n}", f"{2 * n}0", spans={"left": str(n), "right": str(n)}) for n in (34, 43, 46)]
    prompting = Prompting(template="Q: {question} is", style="few-shot", shots=1)
    task = Task("sums", [Subtask("all", problems)], prompting=prompting)
    found = text_of_positions(next(task.candidates(task.subtasks[0], 0, seed=0, blocks=1)))
    assert found.pop("before left").endswith("\nQ: ")
    assert found == {"left": "34", "after left": " + ", "right": "34", "after right": " i", "last token": "s"} | {
        "answer": " 68"
    }


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ({"who": "an"}, {"before who": "<s>Dan, ", "who": "an", "after who": ", ", "last token": "b"}),
        ({"who": [1, 3]}, {"before who": "<s>D", "who": "an", "after who": ", an, ", "last token": "b"}),
        (
            list("nnn,_aa,_b"),
            {"before n": "<s>", "n": "Dan", ",": ",", "_": " ", "a": "an", ", (2)": ",", "_ (2)": " "},
        ),
        (["BOS", *"nnnnnnnnnb"], {"before n": "<s>", "n": "Dan, an, ", "b": "b"}),
    ],
)
def test_each_way_of_giving_spans(spans, expected):
    found = text_of_positions(Example("Dan, an, b", "x", corrupted="Don, an, b", spans=spans))
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ({"first": "Al"}, "name 'Al' once, and the prompt has it twice"),
        ({"first": "Zed"}, "'Zed', which is not in the prompt"),
        ({"first": [3, 99]}, r"its characters as \[start, stop\]"),
        ({"a": [0, 4], "b": [3, 6]}, "'a' and 'b' overlap"),
        ("the first name", "Write them as in"),
        ("a=Al; a=Al", "Write them as in"),
        (["too", "few"], "name 2 tokens, and this model's tokenizer makes 16"),
    ],
)
def test_bad_spans_are_refused_only_where_they_are_needed(spans, message, model, tmp_path):
    rows = [ROWS[0] | {"spans": spans}]
    with pytest.raises(EdgewiseError, match=f"In .*row 1, the spans .*{message}"):
        by_position(rows, model, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    if spans == "the first name":
        assert "positions" not in edgewise.circuit(rows, model, **QUIET).summary
        assert "The spans are not used" in edgewise.patch(rows, model, progress=False).summary["notices"][-1]


def test_a_column_of_spans_reads_alike_however_it_is_saved(tmp_path):
    table = pd.DataFrame([row | {"Spans": spans} for row, spans in zip(ROWS, SPANS, strict=True)])
    table.to_csv(tmp_path / "pandas.csv")
    table.to_json(tmp_path / "objects.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "structs.parquet")
    table.assign(Spans=list(map(json.dumps, SPANS))).to_excel(tmp_path / "json.xlsx", index=False)
    typed = ["; ".join(f"{name} = {text}" for name, text in spans.items()) + ";" for spans in SPANS]
    table.assign(Spans=typed).to_csv(tmp_path / "typed.csv", sep=";", encoding="utf-8-sig", index=False)
    for path in tmp_path.iterdir():
        second = read_task(path).subtasks[0].source[1]
        assert second.spans.characters() == {"first": range(4), "other": range(9, 11), "again": range(16, 20)}, path


def test_auto_circuits_labels_name_the_positions(model, tmp_path):
    prompts = [{"clean": c, "corrupt": "zz:k", "answers": [" 1"], "wrong_answers": [" 2"]} for c in ("ab:c", "de:f")]
    (path := tmp_path / "a.json").write_text(json.dumps({"seq_labels": ["key", "key", ":", "v"], "prompts": prompts}))
    assert list(by_position(path, model).position_scores()) == ["key", ":", "v"]


@pytest.mark.parametrize("method", ["eap", "eap-ig"])
def test_a_finished_run_gains_positions_that_add_up_to_its_scores(method, model, tmp_path, monkeypatch):
    rows = [row | {"spans": spans} for row, spans in zip(ROWS, SPANS, strict=True)]
    plain = edgewise.circuit(rows, model, method=method, metric="logit-diff", out=tmp_path, **QUIET)
    with pytest.raises(EdgewiseError, match="--positions"):
        plain.position_scores()
    run = by_position(rows, model, method=method, out=tmp_path)
    assert list(run.position_scores()) == run.summary["positions"]["names"] == NAMES
    assert run.summary["stored_subtasks"] == plain.summary["stored_subtasks"]
    for opened in run, edgewise.load(tmp_path):
        np.testing.assert_allclose(opened.position_scores(edges=True).sum(axis=1), plain.circuit().scores, atol=1e-6)
        np.testing.assert_allclose(opened.position_scores().sum(axis=1), plain.circuit().node_scores, atol=1e-6)

    work = seams.count_work(monkeypatch)
    assert by_position(rows, model, method=method, out=tmp_path).summary["positions"] == run.summary["positions"]
    assert not work
    next(tmp_path.glob("pieces/positions-*")).unlink()
    with pytest.raises(EdgewiseError, match="Repeat the run's command"):
        edgewise.load(tmp_path).position_scores()


def test_pieces_change_nothing(model, monkeypatch):
    options = {"n": 3, "digits": 2, "ablation": "mean", "shots": 0, "dtype": "float64"}
    whole = by_position("addition", model, **options)
    seams.tokens_in_a_piece(monkeypatch, 1)
    assert {"first operand", "second operand", "last token"} < set(whole.position_scores())
    pd.testing.assert_frame_equal(by_position("addition", model, **options).position_scores(), whole.position_scores())


def test_without_spans_positions_count_from_the_end(model):
    run = by_position(ROWS, model)
    assert list(run.position_scores()) == [f"−{n}" for n in range(20, 0, -1)]
    assert "counted from the end" in run.summary["notices"][-1]
    long = noisy_to_clean(
        0, Example("a" * 30, "b" * 27, corrupted="c" * 30), tiny.model("gpt2").tokenizer, "kl", "align"
    )
    assert list(dict.fromkeys(from_the_end(long)))[::24] == ["earlier", "−1", "+24"]
    assert from_the_end(long)[-1] == "later"


@pytest.mark.parametrize("method", ["fisher", "eap-ig"])
def test_the_planted_mechanisms_are_found_at_their_positions(method):
    network, tokenizer = planted.model()
    run = edgewise.stability(planted.task(), network, tokenizer=tokenizer, method=method, positions=True, **QUIET)
    for subtask, symbol, head in ("A", "−5", "a0.h0"), ("C", "−3", "a0.h2"):
        assert run.position_scores(subtask).abs().idxmax(axis=1)[["input", head]].tolist() == [symbol, "−1"]
    found = run.summary["positions"]
    assert found["largest_gap"]["b"] == "C" and any("By position, " in line for line in run.findings)
    table = run.position_scores("B").loc[found["nodes"]]
    np.testing.assert_allclose(found["circuits"][2]["scores"], table, rtol=1e-5, atol=1e-9)
    assert edgewise.analyze(run, top=5).summary["positions"] == found


def test_two_samples_of_one_subtask_differ_nowhere():
    network, tokenizer = planted.model()
    task = Task("twice", [Subtask(name, planted.task().subtasks[0].source) for name in "abc"])
    run = edgewise.stability(task, network, tokenizer=tokenizer, method="eap-ig", positions=True, **QUIET)
    assert run.summary["positions"]["largest_gap"] is None


def test_patch_goes_by_the_same_spans(model):
    rows = [row | {"spans": spans} for row, spans in zip(ROWS, SPANS, strict=True)]
    assert edgewise.patch(rows, model, progress=False).summary["patching"]["parts"] == NAMES
    alone = edgewise.patch(rows[:1], model, progress=False).summary["patching"]
    assert "parts" not in alone and len(alone["spans"]) == 16 and list(dict.fromkeys(alone["spans"])) == NAMES


def test_the_command_refuses_bad_spans_before_pytorch_is_imported(tmp_path):
    pd.DataFrame([ROWS[0] | {"spans": "first=Zed"}]).to_csv(path := tmp_path / "pairs.csv", index=False)
    command = [sys.executable, "-X", "importtime", "-m", "edgewise", "circuit", path, "--positions"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert done.returncode == 2 and "row 2, the spans give 'first'" in done.stderr and " torch\n" not in done.stderr


def test_the_findings_name_the_positions_where_nodes_help_and_not_those_where_they_harm():
    scores = [[-9, 0, 0, 0, -9], [-1, 8, -2, 0, 0], [0, -0.1, -3, -0.5, 0]]  # under logit-diff, help is below zero
    circuit = NodesByPosition(subtask=None, scores=scores, errors=scores, scale=1, share_errors=None)
    found = PositionStatistics(names=list("vwxyz"), nodes=["input", "m0", "m1"], circuits=[circuit], largest_gap=None)
    assert list(position_findings(found, -1, True)) == [
        "By position, the nodes that help most are: at 'v', m0; at 'x', m1 and m0; at 'y', m1."
    ]
