"""The pairs that a run keeps for its report, with what the heads attend to on them."""

import numpy as np
import pytest
import torch

import edgewise
from benchmarks.census.tiny_models import tiny_model
from edgewise import Example, Subtask, Task
from tests import seams, tiny

QUICK = {"method": "eap", "metric": "logit-diff", "progress": False}


def task(start=""):
    def examples(mark):
        return [Example(f"{start}{a}{mark}=", "1", corrupted=f"{start}z{mark}=", wrong_answer="2") for a in "abcde"]

    return Task("letters", [Subtask(mark, examples(mark)) for mark in "xy"])


def expected_percents(source, tokens, scored):
    """By head, from Hugging Face's own attention."""
    with torch.no_grad():
        layers = source(torch.tensor([tokens]), output_attentions=True).attentions
    means = [100 * layer[0, :, -scored:].mean(1).numpy() for layer in layers]
    return {f"a{layer}.h{head}": row for layer, rows in enumerate(means) for head, row in enumerate(rows)}


def assert_largest(stored, expected):
    assert [percent for _, percent in stored] == pytest.approx([expected[at] for at, _ in stored], abs=0.51)
    others = np.delete(expected, [at for at, _ in stored])
    assert others.max(initial=0) <= (stored[-1][1] if len(stored) == 8 else 0) + 0.51


def test_the_pairs_are_the_runs_own_and_the_attention_the_models():
    source = tiny.hugging_face("llama")
    run = edgewise.stability("addition", source, tokenizer=tiny.tokenizer(), digits=2, n=4, steps=1, progress=False)
    examples = iter(run.summary["examples"])
    for result in seams.stored(run):
        for pair, graded in zip(result.pairs[:3], result.responses, strict=False):
            example = next(examples)
            assert "".join(example["tokens"]) == tiny.tokenizer().decode(pair.clean)
            assert (example["subtask"], example["prompt"]) == (result.name, graded.prompt.rstrip(" "))
            assert (example["response"], example["correct"]) == (graded.response, graded.correct)
            assert example["corrupted"] != example["prompt"] and example["scored"] == len(pair.answer)
            expected = expected_percents(source, pair.clean, len(pair.answer))
            assert list(example["attention"]) == list(expected)
            for head, stored in example["attention"].items():
                assert_largest(stored, expected[head])
    assert next(examples, None) is None


def test_a_long_prompt_is_cut_and_a_large_study_keeps_only_its_top_heads(monkeypatch):
    seams.most_attention_patterns(monkeypatch, 6 * 4)
    source = tiny.hugging_face("gpt2")
    run = edgewise.circuit(
        task("long" * 101), source, tokenizer=tiny.tokenizer(), batch_tokens=500, accuracy_n=0, **QUICK
    )
    example, pair = run.summary["examples"][0], seams.stored(run)[0].pairs[0]
    assert (len(example["tokens"]), example["tokens"][:2], example["response"]) == (200, ["<s>", "…"], None)
    assert example["prompt"].startswith("…") and len(example["prompt"]) == 401 and example["corrupted"].endswith("zx=")
    ends = [end for edge in run.circuit("x").scores.abs().nlargest(50).index for end in edge.split("<")[0].split("->")]
    assert len(example["attention"]) == 4 and next(end for end in ends if ".h" in end) in example["attention"]
    for head, stored in example["attention"].items():
        whole = expected_percents(source, pair.clean, 1)[head]
        assert_largest(stored, np.array([whole[0], whole[1:-198].sum(), *whole[-198:]]))


def test_a_finished_or_grown_run_reads_no_attention_again(tmp_path, saved, monkeypatch):
    first = edgewise.circuit("ioi", saved("gpt2"), n=3, out=tmp_path, **QUICK)
    work = seams.count_work(monkeypatch)
    for n in 3, 5:
        again = edgewise.circuit("ioi", saved("gpt2"), n=n, out=tmp_path, **QUICK)
        assert again.summary["examples"] == first.summary["examples"]
    assert work["scoring"] and not work["attention"]
    assert edgewise.analyze(tmp_path).summary["examples"] == first.summary["examples"]


def test_a_model_without_heads_has_pairs_but_no_attention(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run = edgewise.circuit(task(), tiny_model("mamba"), tokenizer=tiny.tokenizer(), **QUICK)
    assert [(each["prompt"], each["attention"]) for each in run.summary["examples"][:2]] == [("ax=", {}), ("bx=", {})]
