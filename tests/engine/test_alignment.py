"""`patch` on prompts that differ in length or structure. Each letter is one token."""

from random import Random

import numpy as np
import pytest
import torch

import edgewise
from edgewise import Example, Subtask, Task
from edgewise.engine.positions import swapped_positions
from edgewise.pipeline import patching as study
from tests import tiny
from tests.methods.test_activations import by_hooks

MODEL = tiny.model("llama")


@pytest.fixture
def patch(monkeypatch):
    """Gives the summary, and the pairs that were patched."""
    seen, patch_activations = [], study.patch_activations
    monkeypatch.setattr(
        study, "patch_activations", lambda each, *more: seen.append(each) or patch_activations(each, *more)
    )

    def run(*prompts, answers="xy", **options):
        examples = [Example(clean, answers[0], corrupted=other, wrong_answer=answers[1]) for clean, other in prompts]
        task = Task("t", [Subtask("s", examples)], notes=["A note of the task's."])
        result = edgewise.patch(task, MODEL.source, tokenizer=MODEL.tokenizer.inner, progress=False, **options)
        assert "A note of the task's." in result.summary["notices"]
        return result, seen[-1].pairs

    return run


def spelt(tokens):
    return MODEL.tokenizer.inner.decode(tokens[1:])


def said(result, words):
    return any(words in notice for notice in result.summary["notices"])


@pytest.mark.parametrize(
    ("clean", "corrupted", "against"),
    [
        ("abcQdefg", "abcRSTdefg", "abcTdefg"),
        ("abcQRdefg", "abcSdefg", "abcSSdefg"),
        ("abQcdeRRfg", "abScdeTfg", "abScdeTTfg"),
        ("abQcdeRfg", "abSUcdeTVWfg", "abUcdeWfg"),
        ("aQQQbcdRe", "aSbcdTUe", "aSSSbcdUe"),
        ("Qabc", "RSabc", "Sabc"),
        ("abcQ", "abcRS", "abcS"),
        ("abQcd", "abcd", "abccd"),
        ("abcd", "abNOTcd", "abcd"),
        ("abQR", "ab", "abbb"),
        ("aQRb", "aSQTUb", "aTUb"),
    ],
)
def test_shared_text_lines_up_and_neither_prompt_changes(patch, clean, corrupted, against):
    result, (pair,) = patch((clean, corrupted))
    assert (spelt(pair.clean), spelt(pair.corrupted)) == (clean, corrupted)
    assert spelt([pair.corrupted[place] for place in pair.counterparts]) == against
    assert not said(result, "other positions")
    found = result.summary["patching"]
    for side in "clean", "corrupted":
        logits = MODEL.source(torch.tensor([getattr(pair, side)])).logits[0, -1].detach()
        assert found[side] == pytest.approx(float(logits[pair.answer[0]] - logits[pair.wrong[0]]), abs=1e-5)
    at_first_layer = zip(found["tokens"], found["stream"]["recovery"][0], strict=True)
    assert all(token.isupper() for token, share in at_first_layer if abs(share) > 1e-4)


def test_an_answer_that_takes_the_prompts_last_token_or_has_several_is_kept_whole(patch):
    _, (merged,) = patch(("abQc17", "abRSc17"), answers=("50", "45"))
    assert (spelt(merged.clean), spelt(merged.corrupted)) == ("abQc", "abRSc")
    _, (long,) = patch(("abQc", "abRSc"), answers=("xyz", "uvw"), metric="kl")
    assert (spelt(long.clean), spelt(long.corrupted)) == ("abQcxy", "abRScuv")


def test_a_span_that_only_the_corrupted_prompt_has_is_patched_at_the_token_after_it(patch):
    result, (pair,) = patch(("abcd", "abNOTcd"))
    assert (
        swapped_positions(pair) == [3] and np.abs(result.summary["patching"]["heads"]["swap"]["recovery"]).max() > 1e-3
    )


def test_shifted_text_in_prompts_of_one_length_is_named(patch):
    result, _ = patch(("aQQbcdeRf", "aSbcdeTTf"), ("aQQbcdeRf", "aSSbcdeTf"))
    assert said(result, "In 1 of 2 pairs, text that both prompts have stands at other positions")


@pytest.mark.parametrize(
    ("prompts", "parts"),
    [
        (
            [("aQbc", "aRbc"), ("aQbcdef", "aRbcdef")],
            {"swap": [[2], [2]], "after the swap": [[3], [3, 4, 5, 6]], "last token": [[4], [7]]},
        ),
        (
            [("aQbcd", "aRbcd"), ("abcQd", "abcRd")],
            {"swap": [[2], [4]], "after the swap": [[3, 4], []], "last token": [[5], [5]]},
        ),
        (
            [("QaRb", "SaTb"), ("QQaaRb", "SSaaTb")],
            {"swap 1": [[1], [1, 2]], "after swap 1": [[2], [3, 4]], "swap 2": [[3], [5]], "last token": [[4], [6]]},
        ),
        (
            [("QaRb", "SaTb"), ("aQab", "aSab")],
            {"swap": [[1, 3], [2]], "between swaps": [[2], []], "after the swap": [[], [3]], "last token": [[4], [4]]},
        ),
    ],
)
def test_examples_of_different_structure_are_patched_by_part_as_hooks_would(patch, prompts, parts):
    result, pairs = patch(*prompts)
    found = result.summary["patching"]
    assert found["parts"] == list(parts) and said(result, "differ in structure")
    patched = [
        [
            np.mean([by_hooks(MODEL.source, layer, *each) for each in zip(pairs, own, strict=True)])
            for own in parts.values()
        ]
        for layer in MODEL.source.model.layers
    ]
    ours = found["corrupted"] + np.multiply(found["stream"]["recovery"], found["clean"] - found["corrupted"])
    np.testing.assert_allclose(ours, patched, atol=1e-5)
    assert set(result.charts["patched-stream"].data["stream"]["position"]) == set(parts)


def test_one_template_keeps_its_positions_though_digits_agree_by_chance_and_prefixes_vary(patch):
    rng = Random(0)

    def problem():
        return "{}{}+{}{}=".format(*rng.choices("3468", k=4))

    result, _ = patch(*(("z" * i + problem(), "z" * i + problem()) for i in range(24)))
    assert result.summary["patching"]["positions"] == list(range(-6, 0)) and "parts" not in result.summary["patching"]
    assert not said(result, "structure") and not said(result, "other positions")


def test_a_swapped_bracket_at_varying_distances_recovers_everything_at_the_first_layer():
    found = edgewise.patch("dyck", partition="depth", n=6, progress=False).summary["patching"]
    assert found["parts"] == ["open bracket", "after open bracket", "last token"]
    assert found["stream"]["recovery"][0][0] == pytest.approx(1, abs=1e-4)
