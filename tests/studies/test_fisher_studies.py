"""Fisher studies from end to end: the floor, refining, and the model whose mechanisms are known."""

import json

import numpy as np
import pytest

import edgewise
from benchmarks.ground_truth import planted
from edgewise import EdgewiseError, Example, Subtask, Task
from edgewise.tasks.registry import ordinary_lines
from tests import seams, tiny
from tests.runs import rig

QUIET = {"method": "fisher", "progress": False}


def on_planted(function=edgewise.stability, task=None, noise=0.03, weights=0, **options):
    model, tokenizer = planted.model(noise, weights)
    return function(task or planted.task(), model, tokenizer=tokenizer, **QUIET | {"n": 24} | options)


def on_tiny(function=edgewise.stability, task="addition", **options):
    sizes = {"digits": 2, "shots": 0, "n": 6} if task == "addition" else {}
    model = tiny.model("llama", layers=2)
    return function(task, model.source, tokenizer=model.tokenizer.inner, **QUIET | sizes | options)


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    seams.no_page(monkeypatch)


@pytest.mark.parametrize(("noise", "weights"), [(0.01, 0), (0.03, 1), (0.06, 2)])
def test_verdicts_follow_the_mechanism_and_not_the_look_of_the_prompts(noise, weights):
    run = on_planted(noise=noise, weights=weights)
    assert run.summary["verdicts"] == [
        [None, "alike", "different"],
        ["alike", None, "different"],
        ["different", "different", None],
    ]
    assert run.shared.loc["A", "B"] > 0.9 and run.shared.loc["B", "C"] < 0.2
    assert [family["members"] for family in run.summary["families"]] == [["A", "B"], ["C"]]
    assert "One circuit serves A and B. There is a circuit of its own for C." in run.findings[0]
    assert run.summary["floor"]["name"] == "random strings"


def test_the_planted_model_works_as_it_was_built_to():
    run = on_planted()
    assert run.subtasks["accuracy"].tolist() == [1, 1, 1]
    for name, (first, second) in {"A": ("a0.h0", "a1.h1"), "B": ("a0.h0", "a1.h1"), "C": ("a0.h2", "a1.h3")}.items():
        path = {f"input->{first}<v>", f"{first}->{second}<v>", f"{second}->logits"}
        assert set(run.circuit(name).scores.nlargest(3).index) == path


def test_random_cells_of_one_subtask_are_alike():
    source = planted.task().subtasks[1].source
    run = on_planted(task=Task("cells", [Subtask(f"cell {i}", source) for i in range(5)]))
    assert run.summary["pairs"]["alike"] == 10
    assert run.findings[0].startswith("The model uses one circuit for all 5 subtasks")


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
def test_a_comparison_goes_by_shared(seeds):
    a, b, c = (Task(each.name, [each]) for each in planted.task().subtasks)
    runs = {
        task.name: on_planted(edgewise.circuit, task, seed=seed, n=40)
        for task, seed in zip((a, b, c), (*seeds, 0), strict=True)
    }
    compared = edgewise.compare(runs)
    assert [pair["pooled"]["verdict"] for pair in compared.summary["pairs"]] == ["alike", "different", "different"]
    assert compared.findings[0].startswith("The scores of A and B are alike: the likeness of scores is")
    assert sum("circuit" in finding for finding in compared.findings) == 1
    mixed = edgewise.compare([runs["A"], on_planted(edgewise.circuit, b, method="eap-ig")])
    assert mixed.summary["pairs"][0]["pooled"]["shared"] is None
    assert mixed.summary["pairs"][0]["pooled"]["verdict"] == "untested"
    assert "differ in `--method` (fisher against eap-ig)" in mixed.findings[0]
    refined = edgewise.compare([runs["A"], on_planted(edgewise.circuit, b, seed=seeds[1], n=40, refine=20)]).summary
    assert refined["pairs"][0]["pooled"]["shared"] == compared.summary["pairs"][0]["pooled"]["shared"]


def test_a_stored_run_opens_with_its_floor_and_its_refined_scores(tmp_path):
    run = on_planted(out=tmp_path / "run", refine=4)
    opened = edgewise.load(tmp_path / "run")
    rig.assert_same(opened, run, exactly=True)
    assert json.dumps(edgewise.analyze(opened).summary) == json.dumps(run.summary)
    assert edgewise.analyze(opened, margin=1e-6).summary["verdicts"][0][1] != "alike"


def test_scores_do_not_depend_on_batches_or_on_growing(tmp_path):
    whole = on_tiny(n=7)
    rig.assert_same(on_tiny(n=7, batch_tokens=9), whole)
    on_tiny(n=3, out=tmp_path / "run")
    grown = on_tiny(n=7, out=tmp_path / "run")
    rig.assert_same(grown, whole)
    np.testing.assert_allclose(grown.shared, whole.shared, atol=1e-4)


def test_a_row_keeps_its_probes_wherever_it_stands_but_not_under_another_seed():
    rows = [Example(f"{i} + 7 =", f" {i + 7}", corrupted=f"{i} + 9 =") for i in range(20, 26)]

    def scores(examples, seed=0):
        return on_tiny(edgewise.circuit, Task("rows", [Subtask("all", examples)]), seed=seed).circuit().scores

    np.testing.assert_allclose(scores(rows[::-1]), scores(rows), rtol=1e-5)
    assert not np.allclose(scores(rows, seed=1), scores(rows), rtol=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "joint-kl", "samples": 2},
        {"patching": "clean-to-clean", "max_new_tokens": 4},
        {"chat": True, "max_new_tokens": 2},
        {"ablation": "mean"},
        {"bos": False},
    ],
)
def test_every_kind_of_pair_is_scored_and_refined(options):
    run = on_tiny(edgewise.circuit, partition="carry", refine=3, verify=40, probes=8, **options)
    (check,) = run.summary["verification"]
    assert (run.circuit().scores >= 0).all() and seams.stored_floor(run).blocks.n == 20
    assert check["random"]["spearman"] > 0.8
    assert sum(edge["estimate"] == pytest.approx(edge["exact"], rel=1e-5) for edge in check["edges"][:40]) == 3


@pytest.mark.parametrize("function", [edgewise.circuit, edgewise.stability])
def test_refining_replaces_the_largest_scores_and_no_others(function):
    plain, refined = on_tiny(function), on_tiny(function, refine=5)
    names = list(plain.subtasks.index)
    chosen_in = names if function is edgewise.stability else [None]
    edges = sorted({edge for name in chosen_in for edge in plain.circuit(name).scores.nlargest(5).index})
    exact = on_tiny(edgewise.circuit, method="exact", edges=edges)
    assert refined.summary["refined_edges"] == len(edges)
    for name in names:
        before, after = plain.circuit(name).scores, refined.circuit(name).scores
        np.testing.assert_allclose(after[edges], exact.circuit(name).scores[edges], rtol=1e-5)
        assert after.drop(edges).equals(before.drop(edges))


def test_refining_and_the_floor_can_change_in_one_folder_without_scoring_again(tmp_path, monkeypatch):
    out, text = tmp_path / "run", tmp_path / "text.txt"
    text.write_text(" ".join(f"{i} says {7 * i}." for i in range(900)))  # one long paragraph
    plain = on_tiny(out=out)
    work = seams.count_work(monkeypatch)
    on_tiny(out=out, refine=2)
    refining = work.copy()
    assert refining and "scoring" not in refining
    assert on_tiny(out=out, refine=2).summary["refined_edges"] >= 2 and work == refining
    own = on_tiny(out=out, floor=text)
    assert work["scoring"] == 1
    rig.assert_same(edgewise.load(out), plain, exactly=True)
    assert own.summary["floor"]["similarity"] != plain.summary["floor"]["similarity"]
    assert len(list(out.glob("*/subtask-*"))) == len(own.subtasks) + 1 and not list(out.glob("*/exact-*"))


def test_a_task_with_another_metric_of_its_own_is_scored_under_kl():
    run = edgewise.stability("dyck", partition="type", n=4, **QUIET)
    assert (run.summary["arguments"]["metric"], run.summary["floor"]["name"]) == ("kl", "random strings")
    assert on_tiny(task="ioi", n=1).summary["floor"]["name"] == "ordinary text"


def test_a_run_of_few_examples_has_a_small_floor_until_it_grows(tmp_path):
    few = on_planted(function=edgewise.circuit, n=2, out=tmp_path)
    assert few.summary["n"] == 6 and seams.stored_floor(few).blocks.n == 4
    grown, whole = (on_planted(function=edgewise.circuit, n=3, out=out) for out in (tmp_path, None))
    assert seams.stored_floor(grown).blocks.n == 20
    assert np.array_equal(*(seams.stored_floor(run).blocks.scores for run in (grown, whole)))


def test_the_floor_fits_a_short_context():
    model = tiny.hugging_face("gpt2", n_positions=4)
    task = Task("short", [Subtask("all", [Example("ab", "c", corrupted="ax")])])
    run = edgewise.circuit(task, model, tokenizer=tiny.tokenizer(), accuracy_n=0, **QUIET)
    assert {len(pair.clean) for pair in seams.stored_floor(run).pairs} == {4}


def test_the_shipped_text_has_a_line_of_its_own_for_each_passage():
    assert sum(len(line.split()) >= 13 for line in ordinary_lines()) >= 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "logit-diff"}, "cannot score logit-diff. To mend this, give `--method eap-ig`"),
        (
            {"metric": lambda logits, target: logits.sum()},
            "cannot score function <lambda>. To mend this, give `--method eap-ig`",
        ),
        ({"method": "eap-ig", "probes": 3}, "Only the method fisher takes probes"),
        ({"method": "eap-ig", "floor": __file__}, "Only the method fisher has a floor"),
        ({"method": "eap-ig", "refine": 3}, "give `--method fisher`"),
        ({"method": "exact", "refine": 3}, "no estimate to refine"),
        ({"probes": 0}, "probes must be a whole number, 1 or more"),
        ({"floor": False}, "floor must be a path, not False"),
        ({"floor": "missing.txt"}, "Cannot read .*missing.txt"),
    ],
)
def test_what_does_not_apply_is_refused(options, message):
    with pytest.raises(EdgewiseError, match=message):
        on_tiny(**options)


def test_too_little_text_for_a_floor_is_refused_before_any_scoring(tmp_path, monkeypatch):
    seams.stop_at(monkeypatch, "scoring")
    (tmp_path / "text.txt").write_text("".join(f"Just the one start, and then {i}.\n" for i in range(100)))
    with pytest.raises(EdgewiseError, match=r"needs 40 lines .* gives 1\."):
        on_tiny(floor=tmp_path / "text.txt")


def test_a_run_by_eap_ig_has_no_shared():
    run = on_tiny(method="eap-ig", steps=1)
    with pytest.raises(EdgewiseError, match='method="fisher"'):
        run.shared  # noqa: B018


def test_the_interval_of_a_fisher_score_stops_at_zero():
    run = edgewise.circuit(
        "addition", tiny.hugging_face("gpt2", layers=1), tokenizer=tiny.tokenizer(), digits=1, n=2, progress=False
    )
    assert any("(95% interval 0 to " in finding for finding in run.findings if "largest score" in finding)
