"""Both accuracies: of the model's own reply, and of the answer against the wrong answer."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import edgewise
from benchmarks.ground_truth import planted
from edgewise import EdgewiseError, Example, Problem, Prompting, Subtask, Task
from edgewise.store.folder import Folder
from tests import networks, tiny

pytestmark = pytest.mark.usefixtures("few_figures")

MODEL = tiny.model("gpt2")
GIVEN = {"model": MODEL.source, "tokenizer": MODEL.tokenizer.inner, "dtype": "float64", "progress": False}
LETTERS = "abcdefgh"


@cache
def ranked(prompt):
    """The letters, likeliest first."""
    with torch.no_grad():
        logits = MODEL.source(torch.tensor([MODEL.tokenizer.prompt(prompt)])).logits[0, -1]
    scores = {letter: logits[MODEL.tokenizer.bare(letter)[0]] for letter in LETTERS}
    return sorted(LETTERS, key=scores.__getitem__, reverse=True)


def rows(n_right, n=10):
    """The answer is the second likeliest letter, and beats the wrong one in the first `n_right` rows."""
    letters = {i: ranked(f"{i}3:") for i in range(n)}
    return [
        Example(f"{i}3:", own[1], corrupted=f"{i}4:", wrong_answer=own[2 if i < n_right else 0])
        for i, own in letters.items()
    ]


def task_of(items, **prompting):
    return Task("t", [Subtask("a", items)], prompting=Prompting(**prompting))


def warnings(run):
    return [each for each in run.summary["notices"] if each.startswith("Accuracy is under")]


@pytest.mark.parametrize("metric", ["kl", "logit-diff", "prob-diff"])
def test_a_run_and_evaluate_give_both_accuracies(metric):
    run = edgewise.circuit(task_of(rows(9)), metric=metric, **GIVEN)
    assert (run.summary["accuracy"], run.summary["forced_accuracy"]) == (0, 0.9) and not warnings(run)
    assert run.summary["subtasks"][0]["forced_accuracy"] == 0.9
    assert run.responses["prefers_answer"].tolist() == [True] * 9 + [False]
    assert "It prefers the answer to the wrong answer in 90% of examples." in " ".join(run.findings)
    found = edgewise.evaluate(run, 10**6, random=0, progress=False)
    assert found["accuracy"] == found["full_accuracy"] == 0
    assert found["forced_accuracy"] == found["full_forced_accuracy"] == pytest.approx(0.9)


def test_the_warning_stays_where_neither_accuracy_shows_the_task_done():
    (warning,) = warnings(edgewise.circuit(task_of(rows(5)), **GIVEN))
    assert warning.endswith("It prefers the answer to the wrong one in 50%.")


def test_a_partners_answer_is_not_taken_for_a_wrong_answer():
    run = edgewise.circuit(task_of([Problem(row.clean, "ab"[i % 2]) for i, row in enumerate(rows(9))]), **GIVEN)
    assert "forced_accuracy" not in run.summary and warnings(run)


@pytest.mark.parametrize("metric", ["kl", "logit-diff"])
def test_evaluate_grades_as_a_forced_run_does(metric):
    run = edgewise.circuit(task_of(rows(7), forced=True), metric=metric, **GIVEN)
    assert run.summary["accuracy"] == 0.7
    assert edgewise.evaluate(run, 10**6, random=0, progress=False)["accuracy"] == pytest.approx(0.7)

    best = [replace(row, answer=ranked(row.clean)[0]) for row in rows(10)[:3]]
    run = edgewise.circuit(task_of(best + rows(10)[3:], forced=True, choices=tuple(LETTERS)), metric=metric, **GIVEN)
    found = edgewise.evaluate(run, 10**6, random=0, progress=False)
    assert run.summary["accuracy"] == 0.3 == pytest.approx(found["accuracy"])
    assert found["forced_accuracy"] == pytest.approx(1)


def test_responses_that_were_stored_without_the_comparison_are_graded_again(tmp_path):
    """At first no row has a wrong answer, and then those that had not been scored get theirs."""
    borrowing = [replace(row, corrupted=None) for row in rows(3)]
    bare = [replace(row, wrong_answer=None) for row in borrowing]
    edgewise.circuit(task_of(bare), n=5, accuracy_n=5, out=tmp_path, **GIVEN)
    assert "forced_accuracy" not in Folder(tmp_path).summary()
    grown, fresh = (edgewise.circuit(task_of(bare[:5] + borrowing[5:]), out=out, **GIVEN) for out in (tmp_path, None))
    assert grown.responses["prefers_answer"].notna().all() and grown.responses.equals(fresh.responses)


def test_knockouts_are_told_by_the_accuracy_that_shows_the_task_done():
    network, tokenizer = planted.model()
    task = replace(planted.task(), prompting=Prompting())
    rival = tokenizer.bos_token_id
    prompt = next(task.candidates(task.subtasks[0], 0, seed=0, blocks=1)).clean
    top = network(torch.tensor([tokenizer(prompt).input_ids])).logits[0, -1].max().item()
    head = network.get_output_embeddings()  # the model's own reply is then seldom an answer
    head.bias = torch.nn.Parameter((top + 1) * (torch.arange(head.out_features) == rival).to(head.weight))
    run = edgewise.stability(task, network, tokenizer=tokenizer, progress=False)
    assert all(row["accuracy"] < 0.5 and row["forced_accuracy"] == 1 for row in run.summary["subtasks"])
    assert run.knockouts["forced"].all() and (run.knockouts["accuracy_before"] == 1).all()
    assert "accuracy here is how often the answer beats the wrong answer" in run.findings[0]
    assert "the model prefers the answer to the wrong answer in at least 100% of examples" in " ".join(run.findings)


def test_discover_says_how_many_rows_it_graded_and_gives_both_accuracies():
    table = [{key: getattr(row, key) for key in ("clean", "corrupted", "answer", "wrong_answer")} for row in rows(3, 9)]
    table[4:] = [row | {"answer": "", "wrong_answer": ""} for row in table[4:]]
    found = edgewise.discover(table, groups=1, **GIVEN)
    assert "0% on the 4 of 9 examples that could be graded, and the answer beats the wrong answer in 75%" in (
        " ".join(found.findings)
    )


def test_a_classifier_has_both_accuracies_and_obeys_forced():
    model, tokenizer, table = networks.hugging_face("bert"), networks.tokenizer(), []
    for i in range(8):
        with torch.no_grad():
            _, second, third = model(**tokenizer(f"a{i}b", return_tensors="pt")).logits[0].argsort(descending=True)
        table.append(Example(f"a{i}b", str(int(second)), corrupted=f"c{i}b", wrong_answer=str(int(third))))
    given = {"model": model, "tokenizer": tokenizer, "method": "eap-ig", "progress": False}
    summary = edgewise.circuit(task_of(table), **given).summary
    assert (summary["accuracy"], summary["forced_accuracy"]) == (0, 1)
    assert edgewise.circuit(task_of(table, forced=True), **given).summary["accuracy"] == 1


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_outputs_that_are_not_one_choice_among_classes_are_refused(problem):
    model = networks.hugging_face("bert")
    model.config.problem_type = problem
    with pytest.raises(EdgewiseError, match=f"problem_type '{problem}'.*edgewise.attribute"):
        edgewise.circuit(task_of([Problem("ab", "0"), Problem("cd", "1")]), model, tokenizer=networks.tokenizer())
    clean, corrupted = (networks.tokenizer()([text], return_tensors="pt") for text in ("ab", "cd"))
    with pytest.raises(EdgewiseError, match="problem_type"):
        edgewise.attribute(model, clean, corrupted, "kl")
    assert edgewise.attribute(model, clean, corrupted, lambda logits: logits[:, 0]).top(5).edges
