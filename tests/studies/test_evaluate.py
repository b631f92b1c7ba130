"""`evaluate`: each subtask's figures, and metrics other than the run's own."""

import json
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError, Example, Problem, Subtask, Task
from edgewise.circuits.files import to_mib
from edgewise.engine.pairs import cut_at_fork
from tests import networks, seams, tiny

MODEL = tiny.model("gpt2")
GRAPH = MODEL.transformer.graph
IN_MEMORY = {"model": MODEL.source, "tokenizer": MODEL.tokenizer.inner}
CIRCUIT = ["a0.*", "a1.h2", "m0", "m2"]
ANSWERS = [
    (" 7", " 8"),  # they share their first token
    ("abc", "axy"),  # the corrupted prompt goes on with other tokens than the clean one
    ("p", "qr"),
    ("x", "xy"),  # no token tells them apart
    ("mno", "mnp"),
    (" 1", " 3"),
]


def rows(letters):
    """Some corrupted prompts are shorter than their clean ones."""
    return [
        Example(f"{letters}{i}:", answer, corrupted=f"{letters.upper()[i % 2 :]}{i}:", wrong_answer=wrong)
        for i, (answer, wrong) in enumerate(ANSWERS * 2)
    ]


def problem(rng):
    """Logit-diff chooses another partner than kl where one answer starts the other."""
    return Problem(f"{rng.randrange(100, 999)}:", rng.choice(["1", "13", "2", "3"]))


TASKS = {
    "rows": Task("t", [Subtask("a", rows("ab")), Subtask("b", rows("cde"), weight=3)]),
    "drawn": Task("t", [Subtask("a", problem), Subtask("b", problem)]),
    "borrowing": Task("t", [Subtask("a", [Problem(f"{i}:", "123"[i % 3]) for i in range(100, 160)])]),
}


def study(task, metric="kl", **options):
    method = {"method": "fisher"} if metric in ("kl", "joint-kl") else {"method": "eap"}
    settings = {"n": 6, "accuracy_n": 0, "dtype": "float64", "progress": False} | method | IN_MEMORY | options
    return edgewise.circuit(task, metric=metric, **settings)


@cache
def run_of(task, metric):
    return study(TASKS[task], metric)


def evaluate(run, *top, **options):
    return edgewise.evaluate(run, *top, **{"progress": False, "random": 1} | options)


def figures(run, **options):
    result = evaluate(run, **{"circuit": CIRCUIT} | options)
    assert result["faithfulness"] not in (None, 0, 1)
    return {key: value for key, value in result.items() if key != "notices"}


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("own", "other"),
    [
        ("kl", "logit-diff"),
        ("kl", "prob-diff"),
        ("kl", "joint-kl"),
        ("kl", tiny.log_likelihood),
        ("logit-diff", "kl"),
        ("joint-kl", "logit-diff"),
        ("prob-diff", tiny.log_likelihood),
        (tiny.log_likelihood, "logit-diff"),
    ],
)
def test_another_metric_gives_what_a_run_under_it_gives(task, own, other, fresh):
    assert figures(run_of(task, own), metric=other, fresh=fresh) == figures(run_of(task, other), fresh=fresh)


def test_the_stored_pairs_alone_would_not_give_those_of_logit_diff():
    kl, logit_diff = (seams.stored(run_of("drawn", metric)) for metric in ("kl", "logit-diff"))
    cut = [cut_at_fork(pair) for result in kl for pair in result.pairs]
    assert "undecided" in cut and len(cut) == sum(len(result.pairs) for result in logit_diff)


def test_fresh_rows_under_another_metric_are_none_that_the_scores_have_seen(monkeypatch):
    """The scored rows borrowed their corrupted prompts under kl, and would have borrowed others under logit-diff."""
    problems = [Problem(f"{i}:", ("1", "13", "134", "2")[i % 4]) for i in range(100, 140)]
    run, used = study(Task("t", [Subtask("a", problems)]), n=12, blocks=1), []
    seams.watch_pairs(monkeypatch, used.extend)
    evaluate(run, 9, metric="logit-diff", fresh=True)
    seen, fresh = (
        {MODEL.tokenizer.decode(prompt).partition(":")[0] for pair in pairs for prompt in pair.prompt_tokens}
        for pairs in (seams.stored(run)[0].pairs, used)
    )
    assert fresh and not fresh & seen


def test_the_options_of_the_runs_method_do_not_limit_the_metric():
    run = study(TASKS["rows"], "joint-kl", samples=2, probes=1, refine=1, ablation="mean")
    assert figures(run, metric="logit-diff") == figures(study(TASKS["rows"], "logit-diff", ablation="mean"))


def test_without_its_task_a_kl_run_is_cut_to_logit_diff(tmp_path):
    study(TASKS["rows"], out=tmp_path)
    expected = figures(run_of("rows", "logit-diff"))
    assert figures(tmp_path, metric="logit-diff", **IN_MEMORY) == expected
    left_out, cut = evaluate(tmp_path, 9, metric="logit-diff", **IN_MEMORY)["notices"]
    assert left_out.startswith("Left out 2 of 12 examples") and "cut from the stored ones" in cut
    assert evaluate(tmp_path, 9, metric="logit-diff", task=TASKS["rows"], **IN_MEMORY)["notices"] == [left_out]
    assert figures(tmp_path, metric=tiny.log_likelihood, **IN_MEMORY) == figures(run_of("rows", tiny.log_likelihood))
    with pytest.raises(EdgewiseError, match=r"made for kl, so prob-diff needs its task.*`task=`"):
        evaluate(tmp_path, 9, metric="prob-diff", **IN_MEMORY)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_that_has_changed_does_not_pass_for_the_runs(task):
    other = TASKS["rows" if task == "drawn" else "drawn"]
    with pytest.raises(EdgewiseError, match="'a' no longer gives the examples"):
        evaluate(run_of(task, "logit-diff"), 9, metric="kl", task=other)


@pytest.mark.parametrize("fresh", [False, True])
def test_a_subtask_that_the_metric_cannot_judge_is_left_out(fresh):
    undecided = [replace(row, answer="x", wrong_answer="xy") for row in rows("z")]
    task = Task("t", [Subtask("z", undecided), *TASKS["rows"].subtasks])
    run = study(task)
    assert figures(run, metric="logit-diff", fresh=fresh) == figures(study(task, "logit-diff"), fresh=fresh)
    assert "Under logit-diff, no example is left in z." in evaluate(run, 9, metric="logit-diff", fresh=fresh)["notices"]
    with pytest.raises(EdgewiseError, match="no example is left to run"):
        evaluate(run, 9, metric="logit-diff", subtask="z", fresh=fresh)


def test_a_metric_that_the_pairs_do_not_allow_is_refused(tmp_path):
    run = study(Task("t", [Subtask("a", [replace(row, wrong_answer=None) for row in rows("ab")])]), out=tmp_path)
    for call, cause in [
        (lambda: evaluate(run, 9, metric="logit-diff"), "needs a `wrong_answer`"),
        (lambda: evaluate(run, 9, metric="prob-diff", fresh=True), "needs a `wrong_answer`"),
        (lambda: evaluate(tmp_path, 9, metric="logit-diff", **IN_MEMORY), "Score a task with such a `wrong_answer`"),
        (lambda: edgewise.prune(run, metric="logit-diff"), "Only `evaluate` takes another"),
        (lambda: run.example_scores("m0->logits", metric="logit-diff"), "Only `evaluate` takes another"),
    ]:
        with pytest.raises(EdgewiseError, match=cause):
            call()
    own_response = study(TASKS["rows"], patching="clean-to-clean", max_new_tokens=3, n=2)
    with pytest.raises(
        EdgewiseError, match=r"own response, which logit-diff cannot\. To mend this, give `--metric kl`"
    ):
        evaluate(own_response, 9, metric="logit-diff")


def test_a_classifier_takes_another_metric():
    inputs, model = torch.randn(12, 2, 4, 4, generator=torch.Generator().manual_seed(0)), networks.cnn()
    task, given = {"input": inputs, "label": torch.arange(12) % 3}, {"model": model, "tokenizer": None, "blocks": 2}
    run = study(task, **given)
    circuit = run.circuit().top(len(run.circuit().scores) // 2)
    for metric in "logit-diff", "prob-diff", tiny.log_likelihood:
        assert figures(run, circuit=circuit, metric=metric) == figures(study(task, metric, **given), circuit=circuit)
    with pytest.raises(EdgewiseError, match="joint-kl is for language models"):
        evaluate(run, 9, metric="joint-kl")
    unlabelled = study(task | {"label": ["cat", "dog"] * 6}, **given)
    for metric in "logit-diff", tiny.log_likelihood:
        with pytest.raises(EdgewiseError, match="not one of the model's classes"):
            evaluate(unlabelled, 9, metric=metric)


def test_edges_are_ranked_by_the_runs_own_scores_under_any_metric():
    run = run_of("rows", "logit-diff")
    signed = evaluate(run, 80, rank="signed", metric="kl")
    assert "helps under the run's own metric, logit-diff" in signed.pop("notices")[-1]
    assert signed == figures(run, circuit=run.circuit().top(80, rank="signed"), metric="kl")


@pytest.mark.usefixtures("few_figures")
def test_a_curve_under_another_metric_is_kept_beside_the_runs_own(saved, tmp_path):
    model = {"model": saved("gpt2", layers=1), "tokenizer": None}
    run = study("ioi", n=1, out=tmp_path, **model)
    own = evaluate(run, save=True)
    for _ in range(2):
        other = evaluate(run, metric="logit-diff", save=True)
    stored = edgewise.load(tmp_path)
    assert stored.summary["curves"] == [own, other]
    assert (own["metric_name"], other["metric_name"]) == ("kl", "logit-diff")
    assert any("The metric is" in each for each in own["differs_from_mib"])
    assert not any("The metric is" in each for each in other["differs_from_mib"])
    assert ["judged by logit-diff" in each for each in stored.findings[-2:]] == [False, True]
    assert "whole task, scored examples, under logit-diff" in json.dumps(stored.charts["faithfulness"].to_dict())
    assert stored.summary["commands"]["shell"][1:] == [
        "edgewise evaluate runs/repeat --random 1",
        "edgewise evaluate runs/repeat --metric logit-diff --random 1",
    ]
    evaluate(run, metric=tiny.log_likelihood, save=True)
    assert edgewise.load(tmp_path).summary["commands"]["objects"] == ["metric"]


def test_a_curve_replaces_its_finding_however_that_was_worded(saved, tmp_path):
    run = study("ioi", n=1, out=tmp_path, model=saved("gpt2", layers=1), tokenizer=None)
    evaluate(run, save=True)
    stored = edgewise.load(tmp_path).summary
    reworded = stored | {"findings": [*run.findings, "The curve, in an earlier release's words."]}
    (tmp_path / "summary.json").write_text(json.dumps(reworded))
    evaluate(run, save=True)
    assert edgewise.load(tmp_path).findings == stored["findings"]


def test_a_run_under_a_function_tells_it_from_another_of_its_name(tmp_path):
    run = study(TASKS["rows"], lambda logits, target: logits[0, target.answer[0]], out=tmp_path)
    with pytest.raises(EdgewiseError, match="give it another name"):
        evaluate(run, metric=lambda logits, target: logits[0, 0], save=True)
    with pytest.raises(EdgewiseError, match="Give it again from Python"):
        evaluate(tmp_path, 9, **IN_MEMORY)
    assert figures(tmp_path, metric="kl", **IN_MEMORY) == figures(run_of("rows", "kl"))


def test_pieces_that_one_metric_left_behind_are_not_used_by_another(tmp_path, monkeypatch):
    """With answers of one token, kl and logit-diff have the very same pairs."""
    task = Task("t", [Subtask("a", [replace(row, answer="x", wrong_answer="y") for row in rows("ab")])])
    run = study(task, out=tmp_path)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        seams.watch_writes(patch, after=interrupt)
        figures(run)
    assert list(tmp_path.glob("pieces/circuits-*"))
    assert figures(run, metric="logit-diff") == figures(study(task, "logit-diff"))


@pytest.mark.parametrize("knockout", [False, True])
def test_each_subtask_has_the_figures_that_it_has_alone(knockout):
    run, options = run_of("rows", "kl"), {"circuit": ["a0.h1", "m1"], "knockout": knockout, "random": 2}
    result = evaluate(run, **options)
    assert result["by_subtask"] == {name: each["faithfulness"] for name, each in result["subtasks"].items()}
    for name in "ab":
        alone, among = evaluate(run, subtask=name, **options), result["subtasks"][name]
        accuracies = ["accuracy", "full_accuracy", "forced_accuracy", "full_forced_accuracy"]
        assert list(among) == ["n", "faithfulness", "error", "random", *accuracies]
        assert all(among[key] == pytest.approx(alone[key], abs=1e-12) for key in among)
        assert len(among["random"]) == 2 and "disagreement" not in alone


def test_subtasks_that_disagree_come_first():
    """Where only the last token differs, `input->logits` carries some of it. Where an earlier one does, it has none."""
    last = [Example(f"{i}:a", "x", corrupted=f"{i}:b", wrong_answer="y") for i in range(10, 16)]
    earlier = [Example(f"a{i}:", "x", corrupted=f"b{i}:", wrong_answer="y") for i in range(10, 16)]
    run = study(Task("t", [Subtask("last", last), Subtask("earlier", earlier)]))
    everything = run.circuit().top(GRAPH.n_edges)
    mlps = edgewise.HardCircuit(GRAPH, np.array([".h" not in edge for edge in GRAPH.edge_names()]))
    for result, subject in [
        (evaluate(run, circuit=mlps), "The circuit has"),
        (evaluate(run, circuit=everything - mlps, knockout=True), "Knocking the circuit out leaves"),
    ]:
        assert list(result)[:3] == ["by_subtask", "disagreement", "subtasks"]
        ending = f"{subject} a faithfulness of {result['by_subtask']['last']:.2f} on last, but 0.00 on earlier."
        assert result["disagreement"].endswith(ending)
    agreeing = evaluate(run, circuit=everything | mlps)
    assert next(iter(agreeing)) == "edges" and "disagreement" not in agreeing


def test_a_file_of_scores_with_no_edge_chosen_is_not_run_as_an_empty_circuit(tmp_path):
    run, path = run_of("rows", "logit-diff"), tmp_path / "importances.json"
    other = run.circuit("b")
    path.write_bytes(b"".join(to_mib(other, other.top(50) - other.top(50))))
    with pytest.raises(EdgewiseError, match=r"marks no edge as in_graph.*`top`"):
        edgewise.evaluate(run, circuit=path, progress=False)
    found, expected = (
        edgewise.evaluate(run, top, circuit=circuit, random=0, progress=False)
        for top, circuit in ((50, path), (None, other.top(50)))
    )
    assert found == expected and found["edges"] > 0


def test_the_result_has_attributes_and_tables_and_is_still_the_printed_dict():
    run = study("addition", digits=2, n=2)
    one, curve = evaluate(run, 40), evaluate(run, random=0)
    for result in one, curve:
        assert isinstance(result, edgewise.Evaluated)
        assert json.loads(json.dumps(result)) == dict(result) == result == pickle.loads(pickle.dumps(result))
    assert (one.faithfulness, one.edges, one.cpr) == (one["faithfulness"], one["edges"], None) and "cpr" not in one
    assert one.subtasks["faithfulness"].to_dict() == one["by_subtask"] and len(one.subtasks) == 4
    assert f"faithfulness of {one.faithfulness:.2f}" in repr(one) and "2+1" in repr(one)
    by_size = curve.curve.query("rank == 'absolute'")
    assert by_size["faithfulness"].tolist() == [point["absolute"]["faithfulness"] for point in curve["curve"]]
    assert repr(curve).startswith(f"CPR is {curve['cpr']:.2f}") and curve.faithfulness is None


def test_a_pruned_result_is_one_with_a_circuit():
    found = edgewise.prune(study("addition", digits=2, n=2), 0.5, steps=1, seeds=1, held_out=8, progress=False)
    assert (
        isinstance(found, edgewise.Pruned) and found.edges == len(found.circuit) and found.nodes == found.circuit.nodes
    )
    assert found.sizes["edges"].tolist() == [size["edges"] for size in found["sizes"]] != []
    assert "unseen examples" in repr(found) and json.loads(json.dumps(found)) == found
