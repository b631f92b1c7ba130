import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError, Example, Problem, Prompting, Subtask, Task
from tests import seams, tiny, twin

pytestmark = pytest.mark.usefixtures("few_figures")

MODEL = tiny.model("llama")
GRAPH = MODEL.transformer.graph
ADDITION = {"digits": 2, "n": 4, "steps": 2}


def study(task, kind=edgewise.circuit, **options):
    return kind(task, MODEL.source, tokenizer=MODEL.tokenizer.inner, dtype="float64", progress=False, **options)


def evaluate(run, *top, **options):
    return edgewise.evaluate(run, *top, progress=False, **options)


def pairs_of(run, number=0):
    return seams.stored(run)[number].pairs


def text(tokens):
    return MODEL.tokenizer.inner.decode(tokens)


@pytest.fixture
def scripted(monkeypatch):
    """Makes the model reply with a function of its prompt, for as long as it is allowed to."""

    def script(reply):
        seams.script_replies(monkeypatch, lambda prompt: (*MODEL.tokenizer.bare(reply(text(prompt))), 1))

    return script


def test_a_notice_names_the_subtasks_that_the_model_fails_and_shows_a_reply(scripted):
    def examples(answer):
        return [Example(f"{i} + 1 =", answer, corrupted=f"{i} + 2 =") for i in range(4)]

    def about_accuracy(*answers, **options):
        task = Task("sums", [Subtask(answer.strip(), examples(answer)) for answer in answers])
        return [notice for notice in study(task, steps=1, **options).summary["notices"] if "Accuracy" in notice]

    scripted(lambda prompt: " 7")
    assert not about_accuracy(" 7")
    (notice,) = about_accuracy(" 7", " 8")
    assert "under 10% in 8," in notice and "replies ' 7' where the answer is ' 8'" in notice and "--forced" in notice
    assert not about_accuracy(" 8", accuracy_n=0) and not about_accuracy(" 8", random_weights=True)


def test_blocks_hold_the_means_of_examples_dealt_in_turn_and_a_larger_n_extends_a_smaller():
    run = study("addition", digits=1, n=5, steps=2, blocks=2)
    each = [twin.attribution(MODEL.source, pair, "kl", 2) for pair in pairs_of(run)]
    each = np.array([[scores[name] for name in GRAPH.edge_names()] for scores in each])
    blocks = seams.stored(run)[0].blocks
    assert blocks.counts.tolist() == [3, 2]
    np.testing.assert_allclose(blocks.scores, [each[0::2].mean(0), each[1::2].mean(0)], rtol=1e-6, atol=1e-12)
    np.testing.assert_allclose(run.circuit().scores, each.mean(0), rtol=1e-5, atol=1e-8)
    assert pairs_of(study("addition", digits=1, n=3, steps=1, blocks=2)) == pairs_of(run)[:3]


def test_addition_pairs_share_their_shots_and_their_length():
    for pair in pairs_of(study("addition", **ADDITION), 3):
        clean, corrupted = (text(tokens).rpartition("\n") for tokens in (pair.clean, pair.corrupted))
        assert (clean[0], clean[0].count("="), pair.resized) == (corrupted[0], 3, False)
        assert clean[2] != corrupted[2]


def test_an_answer_followed_by_a_further_digit_is_wrong_and_examples_can_be_chosen_by_that(scripted):
    endings = {"a": "7\nmore", "b": "77", "c": "7.5", "d": "7", "e": "8", "f": ""}
    scripted(lambda prompt: endings[prompt[-1]])
    task = Task("t", [Subtask("s", [Example(key, "7", corrupted="z") for key in endings])])
    run = study(task, examples="correct")
    assert run.responses["correct"].tolist() == [True, False, False, True, False, False]
    assert (run.summary["accuracy"], run.summary["subtasks"][0]["no_answer"]) == (pytest.approx(1 / 3), 1)
    assert [pair.index for pair in pairs_of(run)] == [0, 3]
    assert [pair.index for pair in pairs_of(study(task, examples="wrong"))] == [1, 2, 4, 5]


def test_what_is_left_out_or_resized_is_counted_and_said():
    kept = [Example("ab", "z", corrupted=partner) for partner in ("ab", "x", "xyz", "ax")]
    task = Task("t", [Subtask("some", kept), Subtask("none", kept[:1])])
    run = study(task, edgewise.stability)
    assert run.subtasks[["n", "resized"]].to_dict("index") == {"some": {"n": 3, "resized": 2}}
    said = " ".join(run.summary["notices"])
    assert all(part in said for part in ("Left out 2 of 5", "No example is left to score in none", "In 2 of"))
    assert study(task, unequal="skip").summary["n"] == 1


REASONING = Task(
    "parity",
    [Subtask("s", [Problem("a", "yes"), Problem("b", "no")])],
    prompting=Prompting(
        template="Q: {question}\nA:",
        separator="\n\n",
        style="chain-of-thought",
        worked=[Problem("c", "no", reasoning="R.")],
    ),
)


def reasoning(prompt):
    return " Hm. So the answer is no.\n\nQ: more" if "Q: a" in prompt else " Well"


def test_clean_to_clean_scores_the_models_own_response_with_its_stop(scripted):
    scripted(reasoning)
    run = study(REASONING, patching="clean-to-clean")
    assert [text(pair.answer) for pair in pairs_of(run)] == [" Hm. So the answer is no.\n\nQ:", " Well</s>"]
    assert set(pairs_of(run)[0].corrupted[pairs_of(run)[0].prompt_length :]) == {MODEL.tokenizer.pad}
    assert run.responses["response"].tolist() == [" Hm. So the answer is no.", " Well"]
    assert run.summary["subtasks"][0]["no_answer"] == 1


def test_noisy_to_clean_scores_the_final_answer_after_each_prompts_own_reasoning(scripted):
    scripted(reasoning)
    first = pairs_of(study(REASONING))[0]
    assert text(first.clean + first.answer[-1:]).endswith("Q: a\nA: Let's think step by step. Hm. So the answer is yes")
    assert text(first.corrupted).endswith("b\nA: Let's think step by step. Well So the answer is ye")


def test_chat_puts_the_prompt_in_a_users_turn_with_one_bos():
    task = Task("t", [Subtask("s", [Example("a:", " yes", corrupted="b:")])])
    (pair,) = pairs_of(study(task, chat=True, max_new_tokens=1))
    assert text(pair.clean + pair.answer[-1:]) == "<s>[user]a:</s>[assistant]yes"
    with pytest.raises(EdgewiseError, match="no chat template"):
        edgewise.circuit(task, MODEL.source, tokenizer=tiny.tokenizer(chat_template=None), chat=True)


def test_joint_kl_counts_examples_and_does_not_depend_on_batches():
    small, large = (study("addition", **ADDITION, metric="joint-kl", samples=3, batch_tokens=b) for b in (8, 512))
    assert (small.summary["n"], len(pairs_of(small)), pairs_of(small)) == (16, 12, pairs_of(large))
    assert evaluate(small, 50, random=0)["n"] == 16


@pytest.mark.parametrize("task", ["ioi", "greater-than"])
def test_the_classic_tasks_run_with_their_own_metric(task):
    run = study(task, edgewise.stability, n=1, steps=1, accuracy_n=0)
    assert run.summary["arguments"]["metric"] == {"ioi": "logit-diff", "greater-than": "prob-diff"}[task]
    assert run.similarity.notna().all().all()


@pytest.mark.parametrize("metric", ["kl", "logit-diff"])
def test_verification_and_chosen_edges_agree_with_patching_every_edge(metric):
    settings = {"digits": 2, "n": 2, "metric": metric}
    exact = study("addition", method="exact", **settings).circuit().scores
    run = study("addition", method="eap-ig", verify=4, **settings)
    (check,), estimate = run.summary["verification"], run.circuit().scores
    names = [row["edge"] for row in check["edges"]]
    assert (set(names[:4]), len(set(names))) == (set(estimate.abs().nlargest(4).index), 8)
    np.testing.assert_allclose([row["exact"] for row in check["edges"]], exact[names], rtol=1e-4)
    compared = estimate[names].abs() if metric == "kl" else estimate[names]
    assert check["all"]["spearman"] == pytest.approx(compared.corr(exact[names], "spearman"))

    chosen = study("addition", method="exact", edges=names[::-1], **settings).circuit()
    np.testing.assert_allclose(chosen.scores[names], exact[names], rtol=1e-4)
    with pytest.raises(EdgewiseError, match="only 8 chosen edges"):
        chosen.top()


def test_faithfulness_weighs_subtasks_and_the_areas_follow_the_curve():
    def draw(rng):
        return Example(str(rng.randrange(300, 400)), "x", corrupted=str(rng.randrange(800, 900)), wrong_answer="y")

    run = study(Task("t", [Subtask("a", draw, weight=3), Subtask("b", draw)], metric="logit-diff"), n=3)
    every, result = set(GRAPH.edge_names()), evaluate(run, random=1)
    kept = [set(run.circuit().top(GRAPH.n_edges // 2, rank=rank).edges) for rank in ("absolute", "signed")]
    sets = [set(), every, *(every - edges for edges in kept)]
    means = [
        torch.stack([twin.patched(MODEL.source, p, "logit-diff", sets) for p in pairs_of(run, i)]).mean(0)
        for i in (0, 1)
    ]
    full, empty, *halves = (0.75 * means[0] + 0.25 * means[1]).tolist()
    assert (result["full"], result["empty"]) == pytest.approx((full, empty))
    absolute, signed = ([point[rank]["faithfulness"] for point in result["curve"]] for rank in ("absolute", "signed"))
    assert (absolute[-2], signed[-2]) == pytest.approx([(half - empty) / (full - empty) for half in halves])
    assert (absolute[0], absolute[-1]) == (0, 1)
    widths = np.diff([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
    for key, y in ("cpr", np.array(signed)), ("cmd", np.abs(1 - np.array(absolute))):
        assert result[key] == pytest.approx(widths @ (y[1:] + y[:-1]) / 2)


def test_transfer_and_fresh_evaluation_use_the_examples_after_the_runs_own():
    run = study("addition", edgewise.stability, **ADDITION, transfer=True, top=90)
    circuit, every = run.circuit("1+1").top(90), set(GRAPH.edge_names())
    later = pairs_of(study("addition", **ADDITION | {"n": 8}), 2)[4:]
    own, empty = sum(twin.patched(MODEL.source, pair, "kl", [every - set(circuit.edges), every]) for pair in later)
    assert run.summary["transfer"]["faithfulness"][0][2] == pytest.approx(float(1 - own / empty))
    assert evaluate(run, circuit=circuit, subtask="2+1", fresh=True)["faithfulness"] == pytest.approx(
        float(1 - own / empty)
    )


def test_a_saved_run_asks_again_for_what_it_was_given_as_objects(tmp_path):
    def confidence(logits, target):
        return logits.log_softmax(-1)[0, target.answer[0]]

    run = study("addition", **ADDITION, metric=confidence, out=tmp_path)
    assert edgewise.load(tmp_path).circuit().scores.equals(run.circuit().scores)
    with pytest.raises(EdgewiseError, match="with `metric=`"):
        evaluate(tmp_path, 50)
    with pytest.raises(EdgewiseError, match="with `model=`"):
        evaluate(tmp_path, 50, metric=confidence)
    given = {"metric": confidence, "model": MODEL.source, "tokenizer": MODEL.tokenizer.inner}
    assert evaluate(tmp_path, 50, **given) == evaluate(run, 50)


def test_evaluation_refuses_other_weights(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    tiny.hugging_face("gpt2").save_pretrained(tmp_path)
    run = edgewise.circuit("addition", tmp_path, **ADDITION, progress=False)
    tiny.hugging_face("gpt2", seed=1).save_pretrained(tmp_path)
    with pytest.raises(EdgewiseError, match="not those that the run scored"):
        edgewise.evaluate(run, 10, dtype="float64")
    with pytest.raises(EdgewiseError, match="not those that the run scored"):
        edgewise.evaluate(run, 10, model=tiny.hugging_face("gpt2", seed=1), tokenizer=tiny.tokenizer())
    assert (
        edgewise.evaluate(run, 10, model=tiny.hugging_face("gpt2"), tokenizer=tiny.tokenizer(), progress=False)["n"]
        == 16
    )


def test_a_circuit_can_be_given_by_its_edges_names_or_as_a_file(tmp_path):
    run = study("addition", digits=1, n=np.int64(2))
    edgewise.export(run, tmp_path / "circuit.json", top=300)
    hard, expected = run.circuit().top(300), evaluate(run, np.int64(300))
    assert expected["edges"] > 0
    for circuit in hard, hard.edges, tmp_path / "circuit.json":
        assert evaluate(run, circuit=circuit) == expected


def test_what_would_do_nothing_or_is_of_the_wrong_kind_is_refused(tmp_path):
    run = study("addition", digits=1, n=1)
    for call, cause in [
        (lambda: edgewise.circuit("addition", method="exact", steps=3), "Only the method eap-ig"),
        (lambda: edgewise.patch("ioi", forced=True), "forced does not apply"),
        (lambda: edgewise.export(run, tmp_path / "scores.csv", top=3), "every edge"),
        (lambda: edgewise.export(run.circuit(), tmp_path / "scores.csv"), "Give a run"),
        (lambda: evaluate(run, run.circuit().top()), "as `circuit=`"),
        (lambda: run.circuit().top().overlap(run.circuit()), "not a HardCircuit"),
    ]:
        with pytest.raises(EdgewiseError, match=cause):
            call()


def test_a_misspelt_option_is_named():
    with pytest.raises(EdgewiseError, match="Did you mean 'steps'"):
        edgewise.circuit("addition", step=3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"metric": "accuracy"}, "Unknown metric"),
        ({"top": 0.1}, "whole number"),
        ({"top": 3, "circuit": []}, "not both"),
        ({"rank": "signed"}, "both rankings"),
        ({"circuit": ["input->m99"]}, "not an edge"),
        ({"circuit": 3}, "names of edges"),
    ],
)
def test_what_cannot_be_evaluated_is_named(arguments, cause):
    with pytest.raises(EdgewiseError, match=cause):
        evaluate(study("addition", digits=1, n=1), **arguments)


def test_chat_keeps_the_space_that_a_template_puts_before_a_reply():
    template = (
        "{% for m in messages %}{{ '[I]' + m.content + '[/I]' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
    )
    task = Task("t", [Subtask("s", [Example("a:", "no", corrupted="b:")])])
    run = edgewise.circuit(
        task, MODEL.source, tokenizer=tiny.tokenizer(chat_template=template), chat=True, accuracy_n=0
    )
    assert text(pairs_of(run)[0].answer) == " no"


@pytest.mark.parametrize(
    ("reply", "extracted"), [("Well:\n1. Add.\nThe answer is 7.", "7"), ("To solve this:\nAdd.", None)]
)
def test_a_chat_reply_is_read_to_its_end(scripted, reply, extracted):
    scripted(lambda prompt: reply)
    (response,) = study("addition", digits=1, n=1, chat=True).responses.itertuples()
    assert (response.response, response.extracted) == (reply, extracted)


def test_only_noisy_to_clean_needs_two_answers():
    task = Task("t", [Subtask("yes", [Example(prompt, " yes") for prompt in "abc"])])
    assert study(task, patching="clean-to-clean", max_new_tokens=3).subtasks["blocks"].tolist() == [3]
    with pytest.raises(EdgewiseError, match="nothing to corrupt a prompt with"):
        edgewise.circuit(task, "never loaded")


def test_a_contrast_whose_side_has_no_scores_is_a_note():
    examples = {"same": ("ab", "ab"), "one": ("bb", "bx"), "two": ("cb", "cy")}
    task = Task("t", [Subtask(name, [Example(a, "z", corrupted=b)]) for name, (a, b) in examples.items()])
    summary = study(task, edgewise.stability, contrast="same").summary
    assert summary["contrast"] is None
    assert any("no contrast" in note for note in summary["notes"])


def test_any_two_subtasks_give_their_differences_and_any_function_a_similarity():
    run = study("addition", edgewise.stability, **ADDITION)
    stored = run.summary["differences"][0]
    table = run.differences(stored["a"], stored["b"])
    assert table[table["kind"] == "head"].drop(columns="kind").to_dict("records") == stored["heads"]
    pearson = edgewise.analyze(run, similarity=lambda x, y: np.corrcoef(x, y)[0, 1])
    np.testing.assert_allclose(pearson.similarity, edgewise.analyze(run, similarity="pearson").similarity, atol=1e-6)
    assert any("not the paper's Spearman" in finding for finding in pearson.findings)
    with pytest.raises(EdgewiseError, match="one number"):
        edgewise.analyze(run, similarity=lambda x, y: (1, 2))


def test_only_runs_on_the_same_examples_are_compared_on_halves():
    def halved(task, seeds, **options):
        runs = [study(task, n=4, steps=1, accuracy_n=0, seed=seed, **options) for seed in seeds]
        return any("opposite halves" in note for note in edgewise.compare(runs).summary["notes"])

    listed = Task("t", [Subtask("s", [Example(prompt, "z", corrupted="y") for prompt in "abcd"])])
    assert halved("addition", (0, 0), digits=1)
    assert not halved("addition", (0, 1), digits=1)
    assert halved(listed, (0, 1))
