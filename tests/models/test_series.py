"""Finding checkpoints and putting them in order. No model is loaded."""

import json
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

from edgewise import EdgewiseError
from edgewise.models.loading.folders import after_base, checkpoints_in, labels_of, listed_checkpoints


def write(folder, *names):
    for name in names:
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text("{}")
        save_file({"weight": np.zeros(64)}, folder / name / "model.safetensors")
    return folder


def found(folder):
    return [(each.name, each.step) for each in checkpoints_in(folder)[0]]


@pytest.mark.parametrize("form", ["checkpoint-{}", "step-{:06d}", "global_step{}", "{}", "run7-epoch_{}-tokens9B"])
def test_checkpoints_come_in_order_of_step(tmp_path, form):
    write(tmp_path / "checkpoints", *map(form.format, (1000, 500, 20)))
    assert found(tmp_path) == found(tmp_path / "checkpoints") == [(form.format(i), i) for i in (20, 500, 1000)]


def test_what_else_a_trainer_leaves_is_passed_over(tmp_path):
    write(tmp_path, "checkpoint-1", "checkpoint-2", "tmp-checkpoint-3", "final")
    for name in "runs", "2024", ".ipynb_checkpoints":
        (tmp_path / name).mkdir()
    assert found(tmp_path) == [("checkpoint-1", 1), ("checkpoint-2", 2)]
    assert checkpoints_in(tmp_path)[1] == ["These models have no step in their names, and were left out: final."]


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def as_shards(folder):
    (folder / "model.safetensors").rename(folder / "1.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    )


def as_cut_archive(folder):
    (folder / "model.safetensors").unlink()
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", bytes(99))
    cut(folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda folder: [path.unlink() for path in list(folder.iterdir())], "it has no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "it has no weights"),
        (lambda folder: cut(folder / "model.safetensors"), "model.safetensors is cut short"),
        (lambda folder: (folder / "tokenizer.json").write_text('{"model": {'), "tokenizer.json is cut short"),
        (as_shards, "2.safetensors is missing"),
        (as_cut_archive, "pytorch_model.bin is cut short"),
    ],
)
def test_a_half_written_checkpoint_is_left_out_only_if_it_is_the_last(tmp_path, damage, fault):
    damage(write(tmp_path, "checkpoint-5", "checkpoint-10") / "checkpoint-10")
    (kept,), (notice,) = checkpoints_in(tmp_path)
    assert kept.step == 5 and notice.startswith("checkpoint-10 was left out") and fault in notice
    with pytest.raises(EdgewiseError, match=f"checkpoint-10 cannot be loaded, since .*{fault}"):
        checkpoints_in(write(tmp_path, "checkpoint-15"))


@pytest.mark.parametrize(
    ("names", "inside", "message"),
    [
        (["a", "b"], ".", "It has the models a; b. .*`--model`"),
        (["a"], "a", "It is itself a model"),
        (["a"], "nowhere", "is not a folder"),
        (["step-1", "step-01"], ".", "order of its checkpoints is not clear"),
        (["ema-step-1", "step-2"], ".", "order of its checkpoints is not clear"),
    ],
)
def test_a_folder_that_is_no_series_is_refused(tmp_path, names, inside, message):
    with pytest.raises(EdgewiseError, match=message):
        checkpoints_in(write(tmp_path, *names) / inside)


@pytest.mark.parametrize(
    ("given", "labels", "steps"),
    [
        (["o/m@step1000", "o/m@step512"], ["step512", "step1000"], [512, 1000]),
        (["o/m@step1000", "o/m@step512", "o/m"], ["step1000", "step512", "m"], [None] * 3),
        (["o/b@step2", "o/a@step1"], ["step2", "step1"], [None] * 2),
        (["o/m-160m", "o/m-70m"], ["m-160m", "m-70m"], [None] * 2),
        (["x/checkpoint-9", "y/checkpoint-9"], ["x/checkpoint-9", "y/checkpoint-9"], [None] * 2),
        (["o/m", "o/m"], ["m", "m (2)"], [None] * 2),
        ({100: "o/b", 20: "o/a"}, ["step 20", "step 100"], [20, 100]),
        ({"tuned": "o/b", "base": "o/a"}, ["tuned", "base"], [None] * 2),
    ],
)
def test_listed_models_keep_their_order_unless_they_are_steps_of_one_run(given, labels, steps):
    checkpoints, _ = listed_checkpoints(given)
    assert (labels_of(checkpoints), [each.step for each in checkpoints]) == (labels, steps)


def test_the_base_is_step_0_unless_a_checkpoint_is(tmp_path):
    series = checkpoints_in(write(tmp_path, "checkpoint-0", "checkpoint-4"))[0]
    assert [each.step for each in after_base("o/m", series[1:])] == [0, 4]
    assert [each.step for each in after_base("o/m", series)] == [None, 0, 4]
    with pytest.raises(EdgewiseError, match="Give it as `--checkpoints`"):
        listed_checkpoints([tmp_path])
