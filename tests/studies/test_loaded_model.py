"""A `PatchableModel` as the `model` of every function."""

import json

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError, PatchableModel
from tests import seams, tiny

ROWS = [
    {"subtask": sign, "clean": f"{a}{sign}2=", "corrupted": f"{a + 1}{sign}2=", "answer": str(a), "wrong_answer": "0"}
    for sign in "+-"
    for a in (1, 3, 5, 7)
]
QUICK = {"method": "eap", "metric": "logit-diff", "progress": False}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    seams.no_figures(monkeypatch)


@pytest.fixture(scope="module")
def folder(saved):
    return saved("llama", layers=1)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.json"
    path.write_text(json.dumps(ROWS))
    return path


def results(run):
    """The summary, without how long anything took, or the digests of files which hold that."""
    return json.loads(
        json.dumps(run.summary), object_hook=lambda each: each | dict.fromkeys(["seconds", "unit", "checksum"])
    )


def scores(run):
    return run.circuit().scores.to_numpy()


@pytest.mark.parametrize("function", [edgewise.circuit, edgewise.stability, edgewise.discover, edgewise.patch])
def test_a_study_is_the_same_as_with_the_name_and_loads_nothing(function, folder, rows, tmp_path, monkeypatch):
    named, model = function(rows, folder, out=tmp_path / "named", progress=False), PatchableModel(folder)
    loads = seams.count_loads(monkeypatch)
    assert results(function(rows, model, out=tmp_path / "loaded", progress=False)) == results(named)
    resumed = function(rows, model, out=named.path, progress=False)
    assert resumed.summary | {"seconds": 0} == named.summary | {"seconds": 0}
    assert not loads


def test_what_follows_a_run_loads_and_hashes_nothing(rows, monkeypatch, tmp_path):
    module = tiny.hugging_face("gpt2", layers=1)
    model = PatchableModel(module, tokenizer=tiny.tokenizer())
    run = edgewise.circuit("addition", model, digits=1, n=4, out=tmp_path, **QUICK)
    again = {"model": module, "tokenizer": tiny.tokenizer(), "progress": False}
    expected = (
        edgewise.evaluate(run, 3, **again),
        run.example_scores("m0->logits", **again),
        repr(edgewise.inspect(model)),
    )

    loads = seams.count_loads(monkeypatch)
    seams.no_digests(monkeypatch)  # a new digest would not be the run's
    assert edgewise.evaluate(run, 3, progress=False) == expected[0]
    assert edgewise.evaluate(tmp_path, 3, model=model, progress=False) == expected[0]
    assert run.example_scores("m0->logits", progress=False).equals(expected[1])
    assert edgewise.prune(run, edges=3, steps=1, seeds=1, held_out=2, progress=False).edges <= 3
    assert repr(edgewise.inspect(model)) == expected[2]
    assert not loads


def test_the_floor_is_scored_once_for_each_model_and_way_of_scoring(rows, monkeypatch):
    module, tokenizer, subtasks = tiny.hugging_face("gpt2", layers=1), tiny.tokenizer(), []
    model = PatchableModel(module, tokenizer=tokenizer)
    seams.watch_pairs(monkeypatch, lambda pairs: subtasks.append(pairs[0].subtask))

    def scores_its_floor(task, **options):
        subtasks.clear()
        run = edgewise.circuit(task, model, progress=False, **options)
        is_scored = "ordinary text" in subtasks
        expected = edgewise.circuit(task, module, tokenizer=tokenizer, progress=False, **options)
        assert np.array_equal(*(seams.stored_floor(each).blocks.scores for each in (run, expected)))
        return is_scored

    assert scores_its_floor(rows)
    assert not scores_its_floor(ROWS[::-1], n=4)
    assert scores_its_floor(ROWS[:3])  # which has a smaller floor
    assert not scores_its_floor(ROWS[:2], n=1)
    assert scores_its_floor(ROWS[:2], seed=1)
    assert scores_its_floor(ROWS[:2], seed=1, bos=False)
    swap_rows(module, None)
    assert scores_its_floor(ROWS[:2], seed=1, bos=False)


@pytest.mark.parametrize("metric", ["kl", lambda logits: logits[:, -1, 5] - logits[:, 1, 7]])
def test_attribute(metric):
    module, clean, corrupted = (
        tiny.hugging_face("llama", layers=1),
        torch.tensor([[0, 4, 5]]),
        torch.tensor([[0, 6, 5]]),
    )
    model = PatchableModel(module, tokenizer=tiny.tokenizer())
    ours, expected = (edgewise.attribute(each, clean, corrupted, metric).scores for each in (model, module))
    assert ours.equals(expected)


def test_track_and_reproduce(saved, folder, rows, monkeypatch):
    folders, small = [folder, saved("llama", 1, layers=1)], {"quick": True, "digits": 3, "n": 1, "accuracy_n": 1}
    tracked = edgewise.track(rows, model=folders, **QUICK)
    reproduced = edgewise.reproduce("addition", folder, progress=False, **small)
    models = list(map(PatchableModel, folders))
    loads = seams.count_loads(monkeypatch)
    assert results(edgewise.track(rows, model=iter(models), **QUICK)) == results(tracked)
    assert results(edgewise.reproduce("addition", models[0], progress=False, **small)) == results(reproduced)
    assert not loads


@pytest.mark.parametrize(
    ("loading", "call"),
    [
        ({"chat": True, "dtype": "float64"}, {}),
        ({"bos": False}, {}),
        ({"bos": False}, {"bos": True}),
        ({}, {"chat": True, "bos": False, "device": "cpu", "dtype": "float32"}),
        ({}, {"tokenizer": tiny.tokenizer(bos_token="</s>")}),
        ({}, {"random_weights": True}),
    ],
)
def test_how_it_was_loaded_gives_the_defaults_of_a_call(loading, call, folder, rows):
    run = edgewise.circuit(rows, PatchableModel(folder, **loading), **call, **QUICK)
    named = edgewise.circuit(rows, folder, **loading | call, **QUICK)
    assert results(run) == results(named)
    assert edgewise.evaluate(run, 3, progress=False) == edgewise.evaluate(named, 3, progress=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"dtype": "bfloat16"}, "loaded in float32, not bfloat16"),
        ({"device_map": "auto"}, "loaded with device_map=None"),
        ({"workers": 2}, "Workers cannot reach"),
        ({"layer_nodes": 2}, "joins the channels"),
    ],
)
def test_options_that_it_cannot_follow_are_refused(call, message, folder, rows):
    with pytest.raises(EdgewiseError, match=message):
        edgewise.circuit(rows, PatchableModel(folder), **call, **QUICK)


def test_a_relative_path_outlasts_a_change_of_directory(folder, rows, monkeypatch, tmp_path):
    monkeypatch.chdir(f"{folder}/..")
    model = PatchableModel("llama-0")
    monkeypatch.chdir(tmp_path)
    assert edgewise.circuit(rows, model, **QUICK).summary["model"]["source"] == folder


def train(module, _):
    module(torch.tensor([[0, 5, 6]])).logits.square().mean().backward()
    torch.optim.Adam(module.parameters(), 0.05, fused=True).step()


def swap_rows(module, _):
    weight = module.get_input_embeddings().weight.data
    weight[[0, 1]] = weight[[1, 0]]


CHANGES = {
    "training": train,
    "rows that change places": swap_rows,
    "a hook": lambda module, _: module.model.layers[0].mlp.register_forward_hook(lambda _, x, out: 2 * out),
    "a setting": lambda module, _: setattr(module.model.layers[0].self_attn, "scaling", 2.0),
    "a steering vector": lambda _, vector: vector.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_a_module_that_changes_and_no_folder_mixes_the_two(change, rows, tmp_path):
    module, vector = tiny.hugging_face("llama", layers=1), torch.zeros(24)
    if change == "a steering vector":
        module.model.layers[0].mlp.register_forward_hook(lambda _, x, out: out + vector * x[0])
    model = PatchableModel(module, tokenizer=tiny.tokenizer())
    before = edgewise.circuit(rows, model, out=tmp_path, **QUICK)
    CHANGES[change](module, vector)

    with pytest.raises(EdgewiseError, match="model"):
        edgewise.circuit(rows, model, out=tmp_path, **QUICK)
    with pytest.raises(EdgewiseError, match="not those that the run scored"):
        edgewise.evaluate(before, 3)
    after = edgewise.circuit(rows, model, **QUICK)
    assert results(after) == results(edgewise.circuit(rows, module, tokenizer=tiny.tokenizer(), **QUICK))
    assert not np.allclose(scores(after), scores(before))


@pytest.mark.parametrize("where", ["at later tokens", "at spaces"])
def test_it_follows_a_hook_that_steers_only_some_tokens(where):
    """The digest's input shows the first of these. It has no space, but the floor's texts do."""
    module, tokenizer, vector = tiny.hugging_face("llama", layers=1), tiny.tokenizer(), torch.zeros(24)
    if where == "at spaces":
        (space,) = tokenizer.encode(" ", add_special_tokens=False)
        module.model.embed_tokens.register_forward_hook(lambda _, x, out: out + vector * (x[0] == space)[..., None])
    else:
        module.model.layers[0].mlp.register_forward_hook(
            lambda _, x, out: out + vector * x[0] * (torch.arange(out.shape[1]) >= 4)[:, None]
        )
    model = PatchableModel(module, tokenizer=tokenizer)
    edgewise.circuit(ROWS[:2], model, progress=False)
    vector.add_(1)
    after = edgewise.circuit(ROWS[:2], model, progress=False)
    expected = edgewise.circuit(ROWS[:2], module, tokenizer=tokenizer, progress=False)
    assert after.summary["model"] == expected.summary["model"]
    assert np.array_equal(*(seams.stored_floor(each).blocks.scores for each in (after, expected)))


TOKEN_CHANGES = {
    "a template": (True, lambda _, tokenizer: setattr(tokenizer, "chat_template", "7" + tokenizer.chat_template)),
    "a BOS": (False, lambda _, tokenizer: setattr(tokenizer, "bos_token", "</s>")),
    "end tokens": (False, lambda module, _: setattr(module.generation_config, "eos_token_id", list(range(200)))),
}


@pytest.mark.parametrize("change", TOKEN_CHANGES)
def test_it_follows_a_change_to_the_rules_for_its_tokens(change):
    (chat, apply), module = TOKEN_CHANGES[change], tiny.hugging_face("llama", layers=1)
    own, other = tiny.tokenizer(), tiny.tokenizer()

    def outputs(model):
        run = edgewise.circuit(ROWS[:2], model, tokenizer=other, max_new_tokens=4, **QUICK)
        return model.logits("1+2=").tolist(), model.generate("1+2=", 4), scores(run).tolist()

    model = PatchableModel(module, tokenizer=own, chat=chat)
    before = outputs(model)
    apply(module, own), apply(module, other)
    assert before != outputs(model) == outputs(PatchableModel(module, tokenizer=own, chat=chat))
