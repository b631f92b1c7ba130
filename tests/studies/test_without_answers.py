"""Rows that have no answers, and ablations that need no partner. The planted model's mechanisms are known."""

import random
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Regex, pre_tokenizers

import edgewise
from benchmarks.ground_truth import planted
from edgewise import EdgewiseError, Example, Subtask, Task
from edgewise.models.loading.attention_only import SPECIAL, symbol_tokenizer
from edgewise.options.commands import CircuitOptions
from edgewise.pipeline.plan import plan_study
from edgewise.tasks.files.labelled import array_named

pytestmark = pytest.mark.usefixtures("few_figures")

VERDICTS = [[None, "alike", "different"], ["alike", None, "different"], ["different", "different", None]]
model = cache(planted.model)


def table(n=32, columns=("clean", "subtask")):
    drawn = [
        (each.name, each.source(random.Random(f"{each.name}{i}"))) for each in planted.task().subtasks for i in range(n)
    ]
    return pd.DataFrame([vars(example) | {"subtask": name} for name, example in drawn])[list(columns)]


def study(task, command=edgewise.stability, **options):
    network, tokenizer = model()
    return command(task, network, tokenizer=tokenizer, progress=False, **options)


def pairs_of(run):
    return [pair for result in run._scores.subtasks for pair in result.record.pairs]


def likeliest(tokens):
    return int(model()[0](torch.tensor([tokens])).logits[0, -1].argmax())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return study(table(64), n=32, out=tmp_path_factory.mktemp("run"))


def test_prompts_alone_give_the_true_verdicts_and_no_accuracy(run):
    assert run.summary["verdicts"] == VERDICTS
    assert {"a0.h0", "a1.h1"} <= set(run.specific("B", "C").nodes)
    assert [(row["accuracy"], row["accuracy_n"]) for row in run.summary["subtasks"]] == [(None, 0)] * 3
    assert run.knockouts.filter(like="accuracy").isna().all(axis=None) and run.responses["correct"].isna().all()
    assert not any("accuracy" in text.lower() for text in run.findings)


def test_each_row_is_scored_along_the_models_answer_against_a_row_that_gets_another(run):
    for pair in pairs_of(run):
        own, partners = map(likeliest, pair.prompt_tokens)
        assert pair.answer == (own,) and own != partners


def test_the_scores_are_those_of_the_same_pairs_with_their_answers():
    scores = [
        study(table(4, ["clean", "corrupted", *more]), edgewise.circuit).circuit().scores for more in ([], ["answer"])
    ]
    assert np.array_equal(*scores) and scores[0].max() > 0.1


def test_answers_that_take_turns_do_not_each_fill_their_own_blocks():
    kinds, rng = {"B": "!", "C": "#"}, random.Random(0)
    rows = [
        {"clean": f"{i % 2}{x}{i % 2}{y}{marker}", "subtask": name}
        for name, marker in kinds.items()
        for i, (x, y) in enumerate(rng.sample([(x, y) for x in planted.DIGITS for y in planted.DIGITS], 40))
    ]
    run = study(rows)
    assert np.mean([pair.answer != pair.wrong for pair in pairs_of(run)]) > 0.7
    assert run.summary["verdicts"][0][1] == "different"


def test_prompts_that_all_get_one_answer_are_named():
    run = study([f"1{x}2{y}!" for x in "345" for y in "67"], edgewise.circuit)
    assert any("the same answer" in notice for notice in run.summary["notices"])


def test_only_rows_with_answers_are_graded():
    rows = table(8, ["clean", "answer", "subtask"])
    rows.loc[(rows["subtask"] == "A") | ((rows["subtask"] == "B") & (rows.index % 2 == 0)), "answer"] = None
    run = study(rows)
    assert [(row["accuracy_n"], row["accuracy"] is None) for row in run.summary["subtasks"]] == [
        (0, True),
        (4, False),
        (8, False),
    ]
    assert study(rows, edgewise.circuit).summary["accuracy"] is None


def test_a_run_grows_and_is_evaluated_and_pruned(run):
    small = study(table(64), n=16, out=run.path.parent / "grown", knockouts=False)
    grown = study(table(64), n=32, out=small.path, knockouts=False)
    assert pairs_of(grown) == pairs_of(run)
    found = edgewise.evaluate(run, top=30, fresh=True, progress=False)
    assert found.faithfulness > 0.9 and found.agreement > 0.9 and found.accuracy is found.forced_accuracy is None
    assert edgewise.prune(run, steps=2, progress=False).accuracy is None
    with pytest.raises(EdgewiseError, match="has no answer, and the metric logit-diff needs one"):
        edgewise.evaluate(run, top=30, metric="logit-diff", progress=False)


@pytest.mark.parametrize("options", [{"metric": "joint-kl"}, {"method": "eap-ig"}, {"positions": True}, {"verify": 2}])
def test_other_ways_of_scoring_find_the_planted_heads(options):
    run = study(list(table(8)["clean"][:8]), edgewise.circuit, **options)
    assert {"a0.h0", "a1.h1"} <= set(run.circuit().top(4).nodes)


def test_clean_to_clean_patching_scores_the_whole_reply():
    rows = table(2, ["clean", "answer"])
    runs = [
        study(each, edgewise.circuit, patching="clean-to-clean", max_new_tokens=5) for each in (rows, rows[["clean"]])
    ]
    answered, unanswered = ([pair.answer for pair in pairs_of(run)] for run in runs)
    assert answered == unanswered and max(map(len, answered)) == 5


def test_checkpoints_get_the_same_pairs_whatever_they_answer(tmp_path):
    trained, tokenizer = model()
    models = {"noisy": planted.model(noise=1.0)[0], "planted": trained}
    series = edgewise.track(table(6), model=models, tokenizer=tokenizer, progress=False, out=tmp_path)
    assert [each["accuracy"] for each in series.summary["checkpoints"]] == [None, None]
    assert series.summary["accuracy_change"] is None and "next token alone" in " ".join(series.summary["notices"])
    first, last = (edgewise.load(tmp_path / each["folder"]) for each in series.summary["checkpoints"])
    assert pairs_of(first) == pairs_of(last) and list(first.responses["response"]) != list(last.responses["response"])


def test_a_series_says_when_the_next_token_is_only_a_space():
    tokenizer = symbol_tokenizer([" " if token == "1" else token for token in planted.TOKENS[len(SPECIAL) :]])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    rows = [" 234!", " 567!", " 765!", "2345!"]  # the model copies the first symbol
    models = [planted.model(seed=seed)[0] for seed in (0, 1)]
    series = edgewise.track(rows, model=models, tokenizer=tokenizer, progress=False)
    assert "mostly a space" in " ".join(series.summary["notices"])


def test_a_classifier_needs_no_labels():
    generator = torch.Generator().manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.ReLU(), torch.nn.Linear(6, 3))
    for weight in network.parameters():
        weight.data = torch.randn(weight.shape, generator=generator)
    inputs = torch.randn(24, 4, generator=generator)
    network[-1].bias.data -= network(inputs).detach().mean(0)  # so that every class is common
    run = edgewise.circuit(inputs, network, blocks=1, progress=False)
    classes = [[int(network(torch.tensor(array_named(name))).argmax()) for name in x.inputs] for x in pairs_of(run)]
    assert run.summary["accuracy"] is None and len(classes) == 24 and all(own != other for own, other in classes)


@pytest.mark.parametrize(
    "options",
    [{"metric": "logit-diff"}, {"metric": "prob-diff"}, {"examples": "correct"}, {"forced": True}, {"shots": 1}],
)
def test_what_needs_answers_is_refused_before_the_model_is_loaded(options):
    with pytest.raises(EdgewiseError, match=r"has no(ne| answer)\b.* Give .*answer"):
        edgewise.circuit(table(4), "no/such-model", **options)


@pytest.mark.parametrize("ablation", ["zero", "mean"])
def test_zero_and_mean_ablation_need_no_partner(ablation):
    edges = {"method": "exact", "edges": ["a0.h0->a1.h1<v>", "a1.h1->logits"], "ablation": ablation}
    lone = [Example(clean, "1", wrong_answer="2") for clean in ("1234!", "1765!")]
    paired = [Example(each.clean, "1", corrupted="2000!", wrong_answer="2") for each in lone]
    for metric in "kl", "logit-diff":
        runs = [
            study(Task("t", [Subtask("s", rows)]), edgewise.circuit, metric=metric, **edges) for rows in (lone, paired)
        ]
        assert np.allclose(*(run.circuit().scores for run in runs)) and runs[0].circuit().scores.abs().min() > 0.01
    with pytest.raises(EdgewiseError, match=r"no corrupted prompts.* `--ablation mean`"):
        study(Task("t", [Subtask("s", lone)]), edgewise.circuit)
    assert study(["1234!"], edgewise.circuit, ablation=ablation).circuit().scores.max() > 0.01


def test_zero_ablation_of_prompts_alone_tells_the_planted_circuits_apart():
    run = study(table(16), ablation="zero")
    assert run.summary["subtask_blocks"] == dict.fromkeys("ABC", 10)
    assert run.summary["verdicts"][1][2] == "different" != run.summary["verdicts"][0][1]


def test_a_small_file_without_corrupted_prompts_says_so_before_the_model_is_loaded(capsys, tmp_path):
    def notes(rows, **options):
        return " ".join(plan_study(CircuitOptions.of(task=rows, **options)).task.notes)

    with pytest.raises(EdgewiseError):
        edgewise.stability(table(4, ["clean", "answer", "subtask"]), tmp_path, out=tmp_path / "run")
    assert "no corrupted prompt borrow another row's prompt, so the 4 rows of" in " ".join(
        capsys.readouterr().err.split()
    )
    assert "borrow" not in notes(table(4), ablation="zero") + notes(table(24)) + notes(table(4, ["clean", "corrupted"]))
