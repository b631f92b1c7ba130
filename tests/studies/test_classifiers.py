"""Studies of classifiers, from each kind of task to the page."""

import gc
import json
import runpy
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import edgewise
from edgewise import EdgewiseError
from edgewise.tasks.files.read import read_prompts, read_task
from tests import networks, seams, tiny

QUIET = {"progress": False}
NAMES = ("tabby", "Dog", "2")


def tensors(n=24, shape=(2, 4, 4)):
    inputs = torch.randn(n, *shape, generator=torch.Generator().manual_seed(0))
    return inputs, torch.arange(n) % 3, ["near" if i < n / 2 else "far" for i in range(n)]


def texts(mask=""):
    rng = Random(0)
    words = ("".join(rng.choices("abcdefgh", k=rng.choice([4, 5]))) for _ in range(24))
    labels = "xyz" if mask else NAMES
    return [{"text": f"{w}{mask}.", "label": labels[i % 3], "subtask": "ab"[i % 2]} for i, w in enumerate(words)]


@pytest.fixture
def pictures(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(24):
        path = tmp_path / "pictures" / ("day", "night")[i % 2] / NAMES[i % 3] / f"{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(9 + i % 4, 10, 3), dtype=np.uint8)).save(path)
    return tmp_path / "pictures"


def saved_image_model(folder, kind, seed=0):
    networks.hugging_face(kind, seed=seed).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
    return folder


def require_every_command(run, task, model, second, folder, **objects):
    """`run` is a saved Fisher study of two subtasks."""
    assert run.shared.shape == (2, 2) and run.summary["floor"]
    everything = edgewise.evaluate(run, top=10**7, random=0, **QUIET)
    assert everything["faithfulness"] == pytest.approx(1) and everything["agreement"] == 1
    assert everything["accuracy"] == pytest.approx(run.responses["correct"].mean())
    pruned = edgewise.prune(run, 0.8, to=folder / "c.json", steps=3, seeds=1, held_out=4, **QUIET)
    assert edgewise.evaluate(run, circuit=folder / "c.json", random=0, **QUIET)["edges"] == pruned["edges"] > 0
    found = edgewise.discover(task, model, groups=2, out=folder / "groups", **objects, **QUIET)
    assert set(found.summary["groups"]) == {1, 2}
    tracked = edgewise.track(task, [model, model, second], out=folder / "tracked", **objects, **QUIET)
    assert tracked.summary["checkpoints"][1]["changed"] == []
    assert tracked.summary["checkpoints"][2]["likeness_to_first"]["corrected"]["value"] < 1


def test_a_study_of_tensors_scores_as_attribute_does():
    (clean, labels, _), corrupted, model = tensors(6), torch.rand(6, 2, 4, 4), networks.cnn()
    task = {"input": clean, "corrupted": corrupted, "label": labels, "wrong_answer": (labels + 1) % 3}
    run = edgewise.circuit(task, model, method="eap", metric="logit-diff", **QUIET)
    rows = torch.arange(6)
    expected = edgewise.attribute(model, clean, corrupted, lambda z: z[rows, labels] - z[rows, (labels + 1) % 3], "eap")
    np.testing.assert_allclose(run.circuit().scores, expected.scores, atol=1e-6)
    assert list(run.responses["correct"]) == (model(clean).argmax(1) == labels).tolist()


def test_every_command_on_a_cnn(tmp_path):
    task, model = tensors(), networks.cnn()
    run = edgewise.stability(task, model, method="fisher", refine=3, out=tmp_path / "run", **QUIET)
    require_every_command(run, task, model, tiny.randomised(networks.CNN(), 1), tmp_path)
    assert edgewise.load(run.path).circuit().scores.equals(run.circuit().scores)

    path, expected = run.path, edgewise.evaluate(run, top=60, **QUIET)
    del run
    gc.collect()
    with pytest.raises(EdgewiseError, match="given in memory"):
        edgewise.evaluate(path, top=60, model=model, **QUIET)
    assert edgewise.evaluate(path, top=60, model=model, task=task, **QUIET) == expected


def test_every_form_of_tensors_gives_the_same_task():
    inputs, labels, subtasks = tensors()
    rows = list(zip(inputs, labels, subtasks, strict=True))
    forms = [rows, torch.utils.data.Subset(rows, range(24)), (inputs.numpy(), labels.numpy(), np.array(subtasks))]
    forms += [iter(rows), {"input": inputs, "label": labels, "subtask": subtasks}]
    forms += [[{"pixel_values": x, "labels": int(y), "subtask": name} for x, y, name in rows]]
    expected = read_task((inputs, labels, subtasks), labelled=True).subtasks
    assert [(each.name, each.size) for each in expected] == [("near", 12), ("far", 12)]
    assert all(read_task(form, labelled=True).subtasks == expected for form in forms)


def test_a_corrupted_input_is_one_of_the_subtask_with_another_label():
    task = read_task(tensors(), labelled=True)
    run = edgewise.circuit(task, networks.cnn(), accuracy_n=0, **QUIET)
    for subtask, result in zip(task.subtasks, seams.stored(run), strict=True):
        labels = {row.clean: row.answer for row in subtask.source}
        assert len(result.pairs) == 12
        assert all(labels[pair.inputs[0]] != labels[pair.inputs[1]] for pair in result.pairs)


def test_two_spellings_of_one_class_are_not_each_others_corrupted_inputs():
    rows = [
        {"text": f"ab{letter}", "label": label}
        for letter, label in zip("cdef", ("1", "dog", "Dog", "bird"), strict=True)
    ]
    run = edgewise.circuit(rows, networks.hugging_face("bert"), tokenizer=networks.tokenizer(), blocks=1, **QUIET)
    assert [(*pair.answer, *pair.wrong) for pair in seams.stored(run)[0].pairs] == [(1, 2)] * 3 + [(2, 1)]


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "gpt2", "llama"])
def test_a_text_classifier(kind, tmp_path):
    model, tokenizer, rows = networks.hugging_face(kind), networks.tokenizer(), texts()
    model.save_pretrained(tmp_path / kind)
    tokenizer.save_pretrained(tmp_path / kind)
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", sep=";", index=False)
    run = edgewise.stability(tmp_path / "rows.csv", tmp_path / kind, method="fisher", out=tmp_path / "run", **QUIET)
    assert "a1.h1" in run.circuit().node_scores and ("n0a" in run.circuit().node_scores) == ("bert" in kind)
    for row in run.responses.itertuples():
        own = int(model(torch.tensor([tokenizer.encode(row.prompt)])).logits.argmax())
        assert (row.response, row.correct) == (networks.LABELS[own], row.answer == NAMES[own])
    assert "Patching every edge" in repr(edgewise.inspect(tmp_path / kind))
    if kind in ("distilbert", "gpt2"):
        second = networks.hugging_face(kind, seed=1)
        require_every_command(run, rows, model, second, tmp_path, tokenizer=tokenizer)


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
def test_a_masked_language_model_is_scored_at_its_mask(kind):
    model, tokenizer = networks.hugging_face(kind, "MaskedLM"), networks.tokenizer()
    rows = [{"text": "ab[MASK]c", "corrupted": "db[MASK]c", "label": "x", "wrong_answer": "y"}]
    rows += [{"text": "a<mask>cde", "corrupted": "a<mask>cdf", "label": "x", "wrong_answer": "y"}]
    run = edgewise.circuit(rows, model, tokenizer=tokenizer, method="eap", metric="logit-diff", **QUIET)
    (x, y), expected = tokenizer.encode("xy"), 0
    for row, at in zip(rows, (2, 1), strict=True):
        ids = (torch.tensor([tokenizer.encode(row[key].replace("[MASK]", "<mask>"))]) for key in ("text", "corrupted"))
        expected += edgewise.attribute(model, *ids, lambda z, at=at: z[:, at, x] - z[:, at, y], "eap").scores / 2
    np.testing.assert_allclose(run.circuit().scores, expected, atol=1e-4 * expected.abs().max())


def test_every_command_on_a_masked_language_model(tmp_path):
    model, second = (networks.hugging_face("bert", "MaskedLM", seed) for seed in (0, 1))
    tokenizer, rows = networks.tokenizer(), texts("[MASK]")
    run = edgewise.stability(rows, model, tokenizer=tokenizer, method="fisher", out=tmp_path / "run", **QUIET)
    require_every_command(run, rows, model, second, tmp_path, tokenizer=tokenizer)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_folders_of_images(kind, pictures, tmp_path):
    model, second = (saved_image_model(tmp_path / f"{kind}{seed}", kind, seed) for seed in (0, 1))
    run = edgewise.stability(pictures, model, method="fisher", out=tmp_path / "run", **QUIET)
    assert run.summary["subtask_names"] == ["day", "night"] and run.summary["floor"]["name"] == "shuffled inputs"
    assert '<img src="data:image/png' in (run.path / "report.html").read_text()
    processor, network = transformers.ViTImageProcessorPil.from_pretrained(model), networks.hugging_face(kind)
    for row in run.responses.itertuples():
        with Image.open(row.prompt) as image:
            assert (
                row.response == networks.LABELS[int(network(**processor(image, return_tensors="pt")).logits.argmax())]
            )
    require_every_command(edgewise.load(run.path), pictures, model, second, tmp_path)
    assert read_task(tmp_path / "groups/rows.csv", labelled=True).subtasks[0].name.startswith("group ")

    shutil.copy(*sorted(pictures.rglob("*.png"))[:2])
    with pytest.raises(EdgewiseError, match="has changed since it was scored"):
        edgewise.evaluate(run.path, top=5, **QUIET)


def test_a_folder_of_images_is_not_said_to_have_columns(pictures):
    for read in read_task, read_prompts:
        assert read(pictures, labelled=True).notes[0] == "Each image is read as an input, and its folder as its label."


def test_a_table_of_paths_is_read_from_its_own_folder_and_a_copy_counts_once(pictures):
    files = sorted(pictures.rglob("*.png"))
    shutil.copy(files[0], pictures / "copy.PNG")
    rows = [{"image": str(f.relative_to(pictures)).replace("/", "\\"), "class": f.parent.name} for f in files]
    pd.DataFrame([*rows, rows[0] | {"image": " copy.PNG"}]).to_csv(pictures / "all.csv", index=False)
    task = read_task(pictures / "all.csv", labelled=True)
    assert [row.clean for row in task.subtasks[0].source] == list(map(str, files))
    assert "1 of 25 rows repeat" in task.notes[-1]


def test_a_plain_network_takes_images_through_a_function(pictures):
    def prepare(picture):
        return torch.tensor(np.asarray(picture.resize((4, 4))) / 255).permute(2, 0, 1)[:2]

    run = edgewise.circuit(pictures, networks.cnn(), tokenizer=prepare, accuracy_n=0, method="fisher", **QUIET)
    assert run.summary["n"] == 24
    assert edgewise.evaluate(run, top=50, **QUIET).get("accuracy") is None  # the labels name none of its classes


def test_bad_tasks_are_refused(pictures, tmp_path):
    inputs, labels, _ = tensors()
    cnn, bert, tokenizer = networks.cnn(), networks.hugging_face("bert"), {"tokenizer": networks.tokenizer()}
    (tmp_path / "paths.csv").write_text("path,label\nnone.png,1\n")
    (broken := tmp_path / "broken/dog").mkdir(parents=True)
    shutil.copytree(pictures / "day/2", broken.with_name("2"))
    (broken / "1.jpg").write_text("not an image")
    huge = torch.zeros(1).expand(100_000, 3, 224, 224)
    cases = [
        ((inputs, labels[:5]), cnn, {}, "differ in number"),
        ((inputs, labels + 1), cnn, {}, "label '3' is not one of the model's classes"),
        ((inputs.byte(), labels), cnn, {}, "Give the floats"),
        ((inputs / 0, labels), cnn, {}, "NaN or an infinite"),
        (torch.utils.data.TensorDataset(huge, torch.zeros(len(huge), dtype=int)), cnn, {}, "past the limit of 2 GiB"),
        ((inputs, labels), cnn, {"positions": True}, "needs a language model"),
        ((inputs, labels), cnn, {"chat": True}, "for language models"),
        ((inputs, labels), cnn, {"shots": 2}, "does not apply"),
        ((inputs, labels), cnn, {"workers": 1}, "inputs that are in memory"),
        ((inputs, labels), nn.Sequential(cnn, nn.Softmax(1)), {}, "ends in a softmax"),
        ((inputs, labels), bert, tokenizer, "takes text"),
        (texts(), cnn, {}, "the task has none"),
        (texts(), networks.hugging_face("bert", "MaskedLM"), tokenizer, r"needs \[MASK\] once"),
        ([{"text": "a", "sentence": "b", "label": 0}], bert, tokenizer, "each could be the input"),
        (tmp_path / "paths.csv", cnn, {}, "row 2 has, under path, 'none.png', which is no file"),
        (broken.parent, saved_image_model(tmp_path / "vit", "vit"), {}, r"Cannot read the image .*1\.jpg"),
        (tmp_path, cnn, {}, "Put every image in SUBTASK/LABEL/"),
        (pictures, None, {}, "give an image classifier"),
    ]
    for task, model, options, message in cases:
        with pytest.raises(EdgewiseError, match=message):
            edgewise.circuit(task, model, **options, **QUIET)


def test_the_planted_shortcut_is_found(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])
    with torch.random.fork_rng():
        names = runpy.run_path(str(Path(__file__).parents[2] / "examples/shortcut.py"), run_name="__main__")
    groups = json.loads(Path("runs/shortcut/summary.json").read_text())["groups"]
    counts = pd.crosstab(np.array(groups), names["is_marked"][:400].numpy())
    best = counts.loc[counts[True].idxmax()]
    assert best[True] >= 0.9 * counts[True].sum() and best[False] <= 0.1 * best[True]
    assert "last layer's activations" in capsys.readouterr().out


def test_convolutions_are_precise_while_a_network_runs_and_the_setting_is_put_back():
    (inputs, labels, _), model, seen = tensors(6), networks.cnn(), set()
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.allow_tf32))
    edgewise.evaluate(edgewise.circuit((inputs, labels), model, **QUIET), top=60, random=0, **QUIET)
    edgewise.attribute(model, inputs, inputs.flip(0), "kl", method="eap-ig")
    assert seen == {False} and torch.backends.cudnn.allow_tf32


def test_a_precision_that_was_chosen_for_convolutions_stays():
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    try:
        edgewise.circuit(tensors(6)[:2], networks.cnn(), **QUIET)
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    finally:
        torch.backends.cudnn.conv.fp32_precision = "tf32"
