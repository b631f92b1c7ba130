"""`discover`, mostly on the planted model. A and B share a mechanism and no token; B and C share no head."""

import json
import random
import runpy
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

import edgewise
from benchmarks.ground_truth import planted
from edgewise import EdgewiseError
from edgewise.cli.main import main
from edgewise.findings.discover import group_transfer_findings
from tests import seams, tiny
from tests.runs.rig import assert_refused

MODEL, TOKENIZER = planted.model()
PAIRS = ("clean", "corrupted", "answer", "wrong_answer")


@pytest.fixture(autouse=True)
def _no_page(request, monkeypatch):
    if "page" not in request.node.name:
        seams.no_page(monkeypatch)


def rows(kinds="ABC", n=24, fields=PAIRS):
    task, found = planted.task(), []
    for subtask in (each for each in task.subtasks if each.name in kinds):
        examples = (next(task.candidates(subtask, i, seed=0, blocks=1)) for i in range(n))
        found += [{field: getattr(example, field) for field in fields} | {"kind": subtask.name} for example in examples]
    random.Random(0).shuffle(found)
    return found


def discover(task, **options):
    return edgewise.discover(task, MODEL, tokenizer=TOKENIZER, **{"progress": False} | options)


def mechanisms(table):
    return [2 if row["kind"] == "C" else 1 for row in table]


@pytest.mark.parametrize("fields", [PAIRS, ("clean", "corrupted"), ("clean",)], ids=str)
def test_groups_follow_the_mechanism_and_not_the_text(tmp_path, fields):
    table = rows(fields=fields)
    found = discover(table, out=tmp_path / "run")
    summary, explained = found.summary, {each["name"]: each for each in found.summary["explanations"]}
    assert summary["groups"] == mechanisms(table)
    assert "They fall into 2 groups, of 48 and 24 examples" in found.findings[0]
    assert explained["kind"]["explained"] == 1 and explained["clustering the text"]["rand_index"] < 0.2
    assert explained["the prompt's length"]["explained"] == 0
    leaning = [{each["node"] for each in group["nodes"][:2]} for group in summary["details"]]
    assert leaning == [{"a0.h0", "a1.h1"}, {"a0.h2", "a1.h3"}]
    (first, first_on_second), (second_on_first, second) = summary["transfer"]["faithfulness"]
    assert min(first, second) > 0.7 and max(first_on_second, second_on_first) < 0.3

    written = tmp_path / "run" / summary["rows_file"]
    assert pd.read_csv(written, dtype=str)["clean"].tolist() == [row["clean"] for row in table]
    run = edgewise.stability(written, MODEL, tokenizer=TOKENIZER, method="fisher", accuracy_n=0, progress=False)
    assert run.subtasks["n"].to_dict() == {"group 1": 48, "group 2": 24}
    assert run.summary["verdicts"][0][1] == "different"


def test_one_mechanism_stays_one_group_unless_more_are_asked_for():
    found = discover(rows("AB"))
    assert set(found.summary["groups"]) == {1} and "form one group" in found.findings[0]
    assert "transfer" not in found.summary and found.summary["best_split"]["shared"]["value"] > 0.9
    asked = discover(rows("AB"), groups=3)
    assert set(asked.summary["groups"]) == {1, 2, 3} and "no two differ enough to count" in asked.findings[0]
    assert "too few to show two" in discover(rows("AB", n=6)).findings[0]


def test_every_row_has_its_place_in_the_groups_and_in_the_file(tmp_path):
    table = rows()
    same = table[0] | {"clean": "abcd?", "corrupted": "abcd?"}
    found = discover([table[5], same, *table, *table[:3]], out=tmp_path)
    expected = [mechanisms(table)[5], None, *mechanisms(table), *mechanisms(table)[:3]]
    assert (found.summary["groups"], found.summary["n"]) == (expected, 72)
    assert sum(group["rows"] for group in found.summary["details"]) == 76
    written = pd.read_csv(tmp_path / "rows.csv")["subtask"].tolist()
    assert written == ["left out" if group is None else f"group {group}" for group in expected]
    assert discover(table, n=70).summary["groups"] == [*mechanisms(table)[:70], None, None]


def test_the_held_out_half_goes_by_prompts_and_not_by_order():
    table = rows(n=12)
    table += [row | {"clean": row["corrupted"], "corrupted": row["clean"]} for row in table]
    halves = [
        {point["prompt"]: point["held_out"] for point in discover(each, groups=1).summary["map"]["points"]}
        for each in (table, table[::-1])
    ]
    assert halves[0] == halves[1] and set(halves[0].values()) == {True, False}
    assert all(halves[0][row["clean"]] == halves[0][row["corrupted"]] for row in table)


def test_a_kind_of_row_with_one_corrupted_prompt_is_still_in_both_halves():
    table = [row | {"corrupted": "7777#"} if row["kind"] == "C" else row for row in rows()]
    found = discover(table)
    assert found.summary["groups"] == mechanisms(table) and "part of the design" in found.summary["notices"][-1]


def test_in_a_chain_of_rows_no_held_out_example_has_a_prompt_that_chose_the_edges(monkeypatch):
    kinds = [list({row["clean"]: row for row in rows(kind, n=120)}.values()) for kind in "BC"]
    table = [row | {"corrupted": after["clean"]} for own in kinds for row, after in pairwise(own)]
    jobs, ran = [], defaultdict(list)
    seams.watch_work(monkeypatch, lambda kind, _: jobs.append(kind))
    seams.watch_pairs(monkeypatch, lambda pairs: ran[jobs[-1]].append(pairs))
    found = discover(table, groups=2).summary
    assert found["separations"][0]["distinct"] and "each other's corrupted prompts" in found["notices"][-1]
    # The last two scorings are those that chose each group's edges.
    chose = {prompt for pairs in ran["scoring"][-2:] for pair in pairs for prompt in pair.prompt_tokens}
    sides = found["separations"][0]["knockouts"]["sides"]
    for side, held_out in zip(sides, ran["knocked-out"], strict=True):
        assert 0 < side["n"] == sum(chose.isdisjoint(pair.prompt_tokens) for pair in held_out) < len(held_out)


def test_corrupted_prompts_are_used_only_if_every_row_has_one():
    table = rows()
    table[3]["corrupted"] = ""
    found = discover(table)
    assert (found.summary["corruption"], found.summary["groups"]) == ("blanked", mechanisms(table))
    assert any("row 4 has no corrupted prompt, so none is used" in notice for notice in found.summary["notices"])


@pytest.mark.parametrize("options", [{}, {"method": "eap", "metric": "logit-diff"}], ids=str)
def test_a_tasks_subtasks_are_mixed_and_graded(options):
    summary = discover(planted.task(), n=24, **options).summary
    assert summary["groups"] == [1, 1, 2] * 24
    assert [group["accuracy"] for group in summary["details"]] == [1, 1]
    assert summary["explanations"][-1]["rand_index"] == adjusted_rand_score([1, 1, 2] * 24, [1, 2, 3] * 24)


def watch_scoring(monkeypatch):
    """Gives a list, which gets each piece of a subtask once it has been scored."""
    started, scored = [], []
    seams.watch_work(monkeypatch, lambda _, examples: started.append(examples), lambda _: scored.extend(started.pop()))
    return scored


def test_it_resumes_grows_and_is_regrouped_without_scoring_again(tmp_path, monkeypatch):
    seams.small_pieces(monkeypatch)
    table = rows()
    expected, scored = discover(table).summary, watch_scoring(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(seams.Stopped):
        seams.stop_at(patch, "scoring", 9)
        discover(table[:60], out=tmp_path)
    assert 0 < sum(len(piece.examples) for piece in scored) < 60
    discover(table[:60], out=tmp_path)
    assert discover(table, out=tmp_path, groups=3).summary["n_groups"] == 3
    discover(table, out=tmp_path)
    assert sum(len(piece.examples) for piece in scored) == 72
    assert edgewise.load(tmp_path).summary == expected | {"rows_file": "rows.csv"}
    assert_refused(tmp_path, lambda: discover(table[:60], out=tmp_path), "there is 72 and can only grow")
    assert_refused(tmp_path, lambda: discover(table[::-1], out=tmp_path), "differs in: the rows")
    assert_refused(tmp_path, lambda: discover(table, out=tmp_path, probes=3), "differs in: probes")


def test_a_group_is_scored_once_and_lost_sketches_are_made_again(tmp_path, monkeypatch):
    table, scored = rows(n=12), watch_scoring(monkeypatch)
    expected = discover(table).summary
    made = [tuple(piece.known_pairs()) for piece in scored]
    assert len(set(made)) == len(made) > 3
    discover(table, out=tmp_path)
    sketches = list(tmp_path.glob("*/examples-*"))
    assert sketches
    for path in sketches:
        path.write_bytes(b"damaged")
    assert discover(table, out=tmp_path).summary == expected | {"rows_file": "rows.csv"}


def test_blanking_keeps_what_every_prompt_starts_and_ends_with(monkeypatch):
    model, prompts, scored = tiny.model("gpt2"), ["xy1z", "xy22z", "xy3z", "xy4z"], watch_scoring(monkeypatch)
    found = edgewise.discover(prompts, model.source, tokenizer=model.tokenizer.inner, progress=False)
    floor, own, pad = scored[0].known_pairs(), scored[1].known_pairs(), model.tokenizer.pad
    assert len(floor) == 20
    for pair in floor:  # ordinary text is blanked alike, so that what padding itself does is part of the floor
        assert pair.corrupted == (pair.clean[0], *[pad] * (len(pair.clean) - 2), pair.clean[-1])
    for prompt, pair, point in zip(prompts, own, found.summary["map"]["points"], strict=True):
        clean = model.tokenizer.prompt(prompt)
        assert pair.corrupted == (*clean[:3], *[pad] * (len(clean) - 4), clean[-1])
        likeliest = int(model.source(torch.tensor([clean])).logits[0, -1].argmax())
        assert (point["answer"], point["correct"]) == (model.tokenizer.decode((likeliest,), clean), None)


def test_the_command_and_its_page_keep_text_as_text(tmp_path, saved, monkeypatch, capsys):
    prompts = [f"=1+{i}</script><b>\x1b[31m" for i in range(8)]
    table = [{"text": prompt, "answer": "-1", "<i>'{x}": str(i % 2)} for i, prompt in enumerate(prompts)]
    (tmp_path / "a.json").write_text(json.dumps(table))
    model = saved("gpt2", layers=1)
    arguments = ["discover", tmp_path / "a.json", "--model", model, "--groups", 2, "--out", tmp_path / "run"]
    monkeypatch.setattr("sys.argv", ["edgewise", *map(str, arguments), "--chat"])
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    printed, page = capsys.readouterr().out, (tmp_path / "run/report.html").read_text()
    assert "\x1b" not in printed and "rows.jsonl --model" in printed
    assert "</script><b>" not in page and "<i>'" not in page and "edgewise discover" in page
    written = pd.read_json(tmp_path / "run/rows.jsonl", lines=True, dtype=False)
    assert written["clean"].tolist() == prompts and set(written["answer"]) == {"-1"}
    found = edgewise.load(tmp_path / "run")
    assert found.charts["examples"].data["examples"]["prompt"].tolist() == prompts
    found.charts["examples"].save(tmp_path / "map.svg")
    assert found.tables["Groups"]["rows"].sum() == 8


def test_the_example(tmp_path, saved, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", saved("llama", layers=1), "3"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/mixed_prompts.py"), run_name="__main__")
    assert len(edgewise.load("runs/mixed-prompts").summary["groups"]) == 9


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (["a?", "b?", "a?", "c?"], {}, "3 examples, where 4 are the least"),
        (rows(n=2), {"groups": 4}, "or ask for fewer groups"),
        (rows(n=2), {"groups": 0}, "groups must be a whole number, 1 or more"),
        (rows(n=2), {"alpha": 0}, "alpha must be a number, above 0"),
        (rows(n=2), {"shots": 2}, "put any shots into them"),
        (rows(n=2), {"by": "kind"}, "by does not apply to `discover`"),
        (rows(n=2), {"column": "subtask=kind"}, "finds the subtasks itself"),
        (rows(n=2, fields=["clean"]), {"method": "eap", "metric": "logit-diff"}, "row 1 lacks an answer"),
        (["a?", "b?", "xyz", "c?"], {}, "row 3: The model has no token"),
        ("addition", {"prompting": "chain-of-thought"}, "no chain of thought"),
        ("nothing.csv", {}, "is not a file, nor a built-in task"),
    ],
)
def test_bad_input_is_refused(tmp_path, task, options, message):
    with pytest.raises(EdgewiseError, match=message):
        discover(task, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_bad_input_is_refused_before_pytorch_is_imported():
    code = "import sys, edgewise\ntry: edgewise.discover(['a'])\nexcept ValueError: print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("faithfulness", "failed", "transfers"),
    [
        ([[0.06, 0.05, 0.0], [0.9, 0.78, 0.6], [0.84, 0.64, 0.66]], "group 1 (0.06)", "2's on 3"),
        ([[0.9, 0.1], [0.85, 0.8]], None, "2's on 1"),
        ([[0.9, 0.1], [0.2, 0.8]], None, None),
    ],
)
def test_a_circuit_that_fails_on_its_own_group_is_named_and_is_no_standard_for_others(faithfulness, failed, transfers):
    _, *sentences = group_transfer_findings(SimpleNamespace(faithfulness=faithfulness))
    assert len(sentences) == bool(failed) + bool(transfers)
    assert not failed or sentences[0].startswith(f"The circuit found for {failed} does too little")
    assert not transfers or sentences[-1].endswith(f": {transfers}.")
