import json
from pathlib import Path

import pytest

from edgewise.formation.diagnostics import patch_swapped_brackets
from edgewise.formation.languages import Dyck
from edgewise.models.loading.language_model import load_model
from edgewise.recipes import dyck
from tests.formation.small import FLAGS, few_sequences

pytestmark = pytest.mark.usefixtures("few_figures")


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.fixture(autouse=True)
def small():
    with few_sequences():
        yield


def test_train_then_patch_its_model(edgewise):
    said = edgewise("train", "dyck", "--k", 3, "--m", 4, "--heads", 2, "--steps", 15, "--seed", 1, *FLAGS, "--out", "a")
    assert f"the gap is {summary('a')['gap']:.4f}" in said.out and "a1.h1" in said.out
    edgewise("patch", "dyck", "--model", "a", "--device", "cpu", "--out", "b")
    # Loaded weights are memory-mapped and unaligned, so their products round differently from those of a fresh copy.
    model, language = load_model("a", device="cpu").source, Dyck(3, 4, 12)
    assert summary("b")["patching"] == patch_swapped_brackets(model, language).to_json()
    for weight in model.parameters():
        weight.data = weight.data.clone()
    assert summary("a")["patching"] == patch_swapped_brackets(model, language).to_json()


def test_lists_and_ranges_make_a_sweep(edgewise):
    edgewise(
        "train", "induction", "--seed", "0-1", "--seed", 5, "--periods", "2,4-5", "--steps", 1, *FLAGS, "--out", "a"
    )
    assert [model["arguments"]["seed"] for model in summary("a")["models"]] == [0, 1, 5]
    assert summary("a/heads-3-seed-5")["arguments"]["periods"] == [2, 4, 5]


def test_patch_uses_the_shipped_model_on_the_posts_prompts(edgewise):
    assert "Patched at the prediction, a1." in edgewise("patch", "dyck", "--out", "a").out
    found = summary("a")["patching"]
    assert found["n"] == 32 and found["clean"] > 3 and found["corrupted"] < -3
    assert found["stream"]["recovery"][0] == pytest.approx([1] + [0] * 8, abs=1e-5)


def test_patch_says_how_it_read_a_file_as_circuit_does(edgewise, saved):
    Path("pairs.csv").write_text(
        "clean,corrupted,answer,wrong_answer\nthe cat,the horse,sat,ran\nthe dog,the mouse,sat,ran\na,b,c,d"
    )
    for command in "patch", "circuit":
        edgewise(command, "pairs.csv", "--model", saved("gpt2"), "--n", 2, "--out", command)
    notes = summary("patch")["notices"][1:]
    assert "space" in notes[0] and "Only the first 2" in notes[1] and "2 of 2 pairs" in notes[2]
    assert notes[:3] == summary("circuit")["notices"][1:4]


def test_patch_works_on_a_language_model(edgewise, saved):
    said = edgewise("patch", "ioi", "--model", saved("gpt2"), "--n", 2, "--out", "a").out
    assert "`--subtask` picks another" in said
    assert len(summary("a")["patching"]["heads"]["swap"]["recovery"]) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "dick"], "Choose from dyck, induction"),
        (["train", "dyck", "--heads", 0], "heads must be a whole number, 1 or more"),
        (["train", "dyck", "--k", 31], "k can be 30 at most"),
        (["train", "dyck", "--k", "1,2", "--m", "1,2"], "only one sequence"),
        (["train", "dyck", "--seed", "3-1"], "--seed takes whole numbers"),
        (["train", "dyck", "--periods", 4], "periods does not apply to dyck"),
        (["train", "induction", "--k", 2], "k does not apply to induction"),
        (["train", "induction", "--periods", 33], "half the context, 32"),
        (["train", "dyck", "--withhold-depths", 9], "from 1 to m, 8"),
        (["train", "dyck", "--withhold-distances", 4], "an odd distance"),
        (["train", "dyck", "--p-open", 1], "above 0 and below 1"),
        (["train", "dyck", "--learning-rate", "nan"], "learning_rate must be a number"),
        (["train", "dyck", "--device", "abacus"], "'abacus' cannot be used"),
        (["patch", "dyck", "--k", 1], "none to swap it for"),
        (["patch", "dyck", "--subtask", "depth 9"], "no subtask 'depth 9'"),
        (["reproduce", "dyck", "--model", "gpt2"], "trains its own models"),
        (["reproduce", "addition", "--seeds", 2], "seeds does not apply"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else "",
)
def test_bad_input_is_named_and_leaves_nothing(edgewise, arguments, message):
    assert message in edgewise(*arguments, status=2).err
    assert not list(Path().iterdir())


def test_the_recipe_judges_no_model_at_a_small_budget(edgewise, monkeypatch):
    for name, value in {"d_head": 2, "batch_size": 2, "checkpoints": (0,)}.items():
        monkeypatch.setitem(dyck.QUICK, name, value)
    for m in dyck.DEPTHS:
        assert dyck.GROUPS[f"sweep, m = {m}"]["context"] == 6 * m
    for options in dyck.GROUPS.values():
        if "language" not in options:
            monkeypatch.setitem(options, "context", options.get("m", 8) + 8)
    said = edgewise(
        "reproduce", "dyck", "--quick", "--training-steps", 1, "--n", 1, "--device", "cpu", "--out", "a"
    ).out
    assert "2 held, 0 did not hold" in said and "not the post's budgets" in said
    assert len(summary("a")["models"]) == len(dyck.GROUPS)
    assert summary("a/sweep-m-32-seed-0")["arguments"]["context"] == 40
