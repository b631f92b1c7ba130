"""The knockouts of `stability`, from the call to the folder. The planted model's mechanisms are known."""

import json
import random
import shutil
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import edgewise
from benchmarks.ground_truth import planted
from edgewise import EdgewiseError, Subtask, Task
from edgewise.stats.verdicts import FIRST_RATIO
from edgewise.store.folder import Folder
from tests import seams, twin

pytestmark = pytest.mark.usefixtures("few_figures")

VERDICTS = [[None, "alike", "different"], ["alike", None, "different"], ["different", "different", None]]
model = cache(planted.model)


def study(task=None, **options):
    network, tokenizer = model()
    return edgewise.stability(task or planted.task(), network, tokenizer=tokenizer, progress=False, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        seams.no_page(patch)
        return study(dtype="float64", out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def pieces(monkeypatch):
    return seams.count_knockouts(monkeypatch)


def rows_of(subtask, n, seed=0):
    rng = random.Random(seed)
    return [subtask.source(rng) for _ in range(n)]


def test_the_same_heads_on_other_tokens_are_alike_and_other_heads_on_the_same_tokens_are_different(run):
    assert run.summary["verdicts"] == VERDICTS and run.summary["groups"] == [["A", "B"], ["C"]]
    assert run.dissociation.loc["B", "C"] > 0.9 > 0.1 > abs(run.dissociation.loc["A", "B"])
    assert run.dissociation.to_numpy().tolist() == run.dissociation.T.to_numpy().tolist() == run.summary["dissociation"]
    assert {"a0.h0", "a1.h1"} <= set(run.specific("B", "C").nodes) and "a0.h2->a1.h3<v>" in run.specific("C", "B").edges
    assert not len(run.specific("B", "C") & run.specific("C", "B"))
    assert "One circuit serves A and B. There is a circuit of its own for C." in run.findings[0]


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "logit-diff"},
        {"metric": "logit-diff", "method": "eap"},
        {"method": "eap-ig"},
        {"method": "exact"},
        {"metric": "joint-kl", "samples": 2},
        {"refine": 3},
    ],
    ids=str,
)
def test_every_method_gives_those_verdicts(options):
    assert study(**options).summary["verdicts"] == VERDICTS


@pytest.mark.parametrize("ablation", ["mean", "zero"])
def test_where_the_first_sets_harm_both_a_stricter_search_parts_them_and_without_it_they_are_still_not_alike(
    ablation, monkeypatch
):
    monkeypatch.setattr("edgewise.pipeline.knockouts._LEAST_OWN_SHARE", 3)  # the harm alone must call for it
    assert study(ablation=ablation).summary["verdicts"] == VERDICTS
    monkeypatch.setattr("edgewise.pipeline.knockouts.HIGH_RATIO", FIRST_RATIO)
    run = study(ablation=ablation)
    assert run.dissociation.loc["B", "C"] < 0.2 and run.summary["verdicts"][1][2] == "too noisy"


def test_every_figure_equals_the_slow_twins_on_the_odd_blocks(run):
    names, table = (
        set(run.circuit().scores.index),
        run.knockouts.query("not control").set_index(["edges_of", "against", "subtask"]),
    )
    pairs = {each.name: each.pairs for each in seams.stored(run)}
    seen = {prompt for name in "BC" for pair in pairs[name][::2] for prompt in pair.prompt_tokens}
    sets, damage = [names, set(run.specific("B", "C").edges), set(run.specific("C", "B").edges)], {}
    for name in "BC":
        tested = [pair for pair in pairs[name][1::2] if seen.isdisjoint(pair.prompt_tokens)]
        corrupted, *others = sum(twin.distances(model()[0], pair, sets) for pair in tested).tolist()
        damage[name] = np.array(others) / corrupted
        rows = table.loc[[("B", "C", name), ("C", "B", name)]]
        assert rows["damage"].tolist() == pytest.approx(damage[name], abs=1e-9) and set(rows["n"]) == {len(tested)}
    assert run.dissociation.loc["B", "C"] == pytest.approx((damage["B"] - damage["C"]) @ [0.5, -0.5], abs=1e-9)
    assert table.loc["B", "C", "C"]["accuracy_after"] == 1 > 0.2 > table.loc["B", "C", "B"]["accuracy_after"]
    assert len(run.knockouts) == 18 and run.knockouts["control"].sum() == 6


def test_a_prompt_that_chose_either_subtasks_edges_is_never_tested_on():
    rows = rows_of(planted.task().subtasks[1], 30)
    moved = [*rows[1:11], *rows_of(planted.task().subtasks[1], 20, seed=1)]  # five odd rows become even, and five odd
    run = study(Task("t", [Subtask("first", rows), Subtask("second", moved)]))
    assert set(run.knockouts["n"]) == {10}
    swapped = study(Task("t", [Subtask("first", rows), Subtask("second", [*rows[1:], rows[0]])]))
    assert swapped.summary["verdicts"][0][1] == "untested" and swapped.dissociation.isna().iloc[0, 1]
    assert any("with no prompt in common" in finding for finding in swapped.findings)


def test_more_draws_from_few_prompts_do_not_use_them_all_up():
    pools = {each.name: rows_of(each, 40) for each in planted.task().subtasks[1:]}
    task = Task("t", [Subtask(name, partial(random.Random.choice, seq=pool)) for name, pool in pools.items()])
    assert study(task, n=200).summary["verdicts"][0][1] == "different"


def test_a_corruption_that_keeps_the_answer_gives_no_verdict():
    b = planted.task().subtasks[1]
    rows = [replace(row, corrupted=row.clean[0] + row.corrupted[1:]) for row in rows_of(b, 32)]
    run = study(Task("t", [b, Subtask("kept", rows)]))
    assert run.summary["verdicts"][0][1] == "untested" and any(
        "of kept hardly changes" in each for each in run.findings
    )


def test_one_corrupted_prompt_for_all_does_not_link_the_examples():
    def with_baseline(draw, rng):
        example = draw(rng)
        return replace(example, corrupted="aaaa" + example.clean[-1], wrong_answer="a")

    task = Task("t", [Subtask(each.name, partial(with_baseline, each.source)) for each in planted.task().subtasks[1:]])
    assert study(task).summary["verdicts"][0][1] == "different"


def test_a_subtask_of_one_block_is_untested_and_the_others_keep_their_verdicts():
    a, b, c = planted.task().subtasks
    run = study(Task("t", [Subtask("A", rows_of(a, 1)), b, c]))
    assert run.summary["verdicts"][0] == [None, "untested", "untested"] and run.summary["verdicts"][1][2] == "different"
    with pytest.raises(EdgewiseError, match="'A' was not tested against 'B'"):
        run.specific("A", "B")


def test_past_a_dozen_subtasks_the_work_for_each_does_not_grow(pieces):
    kinds, work = planted.task().subtasks[1:], {}
    for count in 14, 28:
        pieces.clear()
        run = study(Task("t", [replace(kinds[i % 2], name=str(i)) for i in range(count)]), n=20, accuracy_n=0)
        assert run.summary["groups"] == [list(map(str, range(first, count, 2))) for first in (0, 1)]
        work[count] = sum(pieces) / count
    assert work[28] < 1.2 * work[14]


def test_turned_off_there_is_no_verdict_and_turned_on_no_example_is_scored_again(tmp_path, saved, pieces):
    options = {"model": saved("gpt2", layers=1), "digits": 2, "partition": "carry", "n": 8, "progress": False}
    run = edgewise.stability("addition", out=tmp_path, knockouts=False, **options)
    assert run.summary["verdicts"][0][1] == "untested" and "no verdict" in run.findings[0] and not pieces
    assert "--no-knockouts" in run.summary["commands"]["shell"][0]
    with pytest.raises(EdgewiseError, match="no knockouts"):
        _ = run.dissociation
    written = [path.stat().st_mtime_ns for path in tmp_path.glob("pieces/subtask-*")]
    assert edgewise.stability("addition", out=tmp_path, **options).dissociation.notna().all(axis=None)
    assert [path.stat().st_mtime_ns for path in tmp_path.glob("pieces/subtask-*")] == written


def test_only_a_lost_piece_is_run_again_and_the_folder_opens_with_the_evidence(tmp_path, pieces, monkeypatch):
    seams.tokens_in_a_piece(monkeypatch, 200)
    first = study(out=tmp_path)
    names = Folder(tmp_path).pieces("pieces/knocked-out-*")
    assert len(names) > 6
    Folder(tmp_path).piece_path(names[0]).write_bytes(b"cut short")
    pieces.clear()
    assert study(out=tmp_path).knockouts.equals(first.knockouts) and len(pieces) == 1
    stored = edgewise.load(tmp_path)
    assert (
        stored.knockouts.equals(first.knockouts) and stored.specific("B", "C").edges == first.specific("B", "C").edges
    )


def test_another_margin_needs_no_model_but_cannot_make_alike_what_was_never_run_alone(run, tmp_path):
    assert edgewise.analyze(run).summary["verdicts"] == VERDICTS
    unproved, test = shutil.copytree(run.path, tmp_path / "run"), run.summary["knockouts"][0]
    test = test | {"sides": [side | {"alone": None} for side in test["sides"]]}
    (unproved / "summary.json").write_text(json.dumps(run.summary | {"knockouts": [test]}))
    again = edgewise.analyze(unproved, margin=0.6)
    assert again.summary["verdicts"][0][1] == "too noisy" and any("`--margin 0.6`" in each for each in again.findings)


def test_a_classifier_that_routes_two_kinds_of_input_apart_is_told_from_one_that_does_not():
    """Features 0 and 1 each have a neuron of their own, and the third only says which kind an input is."""
    network = nn.Sequential(nn.Linear(3, 4, bias=False), nn.ReLU(), nn.Linear(4, 2, bias=False))
    with torch.no_grad():
        network[0].weight.copy_(torch.tensor([[1.0, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]]))
        network[2].weight.copy_(torch.tensor([[-2.0, 2, -2, 2], [2, -2, 2, -2]]))
    generator, kinds = torch.Generator().manual_seed(0), {"first": 0, "first again": 0, "second": 1}
    inputs, labels = 0.01 * torch.randn(120, 3, generator=generator), torch.randperm(120, generator=generator) % 2
    subtasks = [name for name in kinds for _ in range(40)]
    inputs[range(120), [kinds[name] for name in subtasks]] += (2 * labels - 1) * (
        1 + torch.rand(120, generator=generator)
    )
    run = edgewise.stability((inputs, labels, subtasks), network, progress=False)
    assert run.summary["verdicts"] == VERDICTS and any("neurons and channels" in each for each in run.findings)


@pytest.mark.parametrize("most", [2, 12])
def test_no_circuit_of_its_own_is_claimed_against_a_subtask_that_a_chain_of_rows_left_untested(most, monkeypatch):
    monkeypatch.setattr("edgewise.stats.verdicts.MOST_FOR_ALL_PAIRS", most)
    a, b, c = planted.task().subtasks
    rows = list({row.clean: row for row in rows_of(a, 32)}.values())
    chained = [replace(row, corrupted=after.clean) for row, after in pairwise(rows)]
    run = study(Task("t", [Subtask("A", chained), b, c]))
    assert run.summary["verdicts"][1] == ["untested", None, "different"]
    assert "of its own" not in run.findings[0] and "No group is certain for A, B and C." in run.findings[0]
