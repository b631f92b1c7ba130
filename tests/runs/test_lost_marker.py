"""A folder whose run.json is damaged or deleted keeps its work, and still takes no other run."""

import json
import shutil
import signal

import numpy as np
import pytest

import edgewise
from edgewise import EdgewiseError
from edgewise.formation import checkpoints as resuming
from edgewise.models.loading.folders import folder_of
from edgewise.pipeline import score as scores
from edgewise.recipes import dyck
from edgewise.store.claims import Reproduction
from edgewise.store.keys import NewIn
from tests.formation.small import few_sequences, train
from tests.runs.format_1 import FOLDER, SWEEP
from tests.runs.rig import assert_refused, assert_same, ended, reproduction, study

QUIET = {"progress": False, "device": "cpu"}
DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "not text": lambda path: path.write_bytes(b"\xff\xfe\x80" * 9),
    "an empty object": lambda path: path.write_text("{}"),
}
STILL_JSON = {
    "a setting": lambda path: path.write_text(path.read_text().replace('"seed": 0', '"seed": 8')),
    "a size": lambda path: path.write_text(path.read_text().replace('"n": 9', '"m": 1')),
}


def lose(folder, damage=DAMAGE["deleted"], copy=False):
    """Every run.json in the folder. Without its copy, a folder is as the first release stored it."""
    for path in list(folder.rglob("run.json")):
        damage(path)
    for path in list(folder.rglob(".run.copy.json")) * copy:
        path.unlink()


@pytest.mark.parametrize(
    ("damage", "copy"), [*((name, False) for name in DAMAGE | STILL_JSON), *((name, True) for name in DAMAGE)]
)
def test_a_finished_run_opens_refuses_others_and_is_mended(tmp_path, whole, scored, damage, copy):
    study(tmp_path)
    marker = (tmp_path / "run.json").read_bytes()
    lose(tmp_path, (DAMAGE | STILL_JSON)[damage], copy)
    assert_same(edgewise.load(tmp_path), whole, exactly=True)
    for other in {"seed": 8}, {"n": 8}, {"digits": 3}, {"partition": "digits"}:
        assert_refused(tmp_path, lambda other=other: study(tmp_path, **other), "holds a different run")
    scored.clear()
    assert_same(study(tmp_path), whole, exactly=True)
    assert not scored and (tmp_path / "run.json").read_bytes() == marker


@pytest.mark.parametrize("copy", [False, True])
def test_a_killed_run_goes_on(tmp_path, whole, scored, start, copy):
    ended(start(signal.SIGKILL, "scored", 5)[0])
    lose(tmp_path, copy=copy)
    with pytest.raises(EdgewiseError, match="did not finish"):
        edgewise.load(tmp_path / "run")
    for other in {"steps": 2}, {"digits": 3}, {"partition": "digits"}:
        assert_refused(tmp_path, lambda other=other: study(tmp_path / "run", **other), "holds a different run")
    assert_same(study(tmp_path / "run"), whole, exactly=True)
    assert len(scored) == 6


def test_a_run_under_mean_ablation_is_known_by_its_units(tmp_path, scored):
    options = {"method": "eap", "metric": "logit-diff", "ablation": "mean", "n": 3}
    study(tmp_path, **options)
    lose(tmp_path, copy=True)
    assert study(tmp_path, **options | {"n": 4}).summary["n"] == 8


@pytest.mark.parametrize("copy", [False, True])
def test_the_default_folder_is_found_again(tmp_path, scored, copy):
    first = study(NewIn(tmp_path), n=3).path
    lose(tmp_path, DAMAGE["cut short"], copy)
    assert study(NewIn(tmp_path), n=2).path != first
    scored.clear()
    assert (study(NewIn(tmp_path), n=3).path, scored) == (first, [])


def test_a_folder_that_was_emptied_but_for_hidden_files_is_free(tmp_path, scored):
    study(tmp_path, n=2)
    for path in tmp_path.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert study(tmp_path, n=1, seed=1).summary["n"] == 2


@pytest.mark.parametrize("name", ["run.json", "summary.json"])
@pytest.mark.parametrize("content", [{"command": "make"}, {"format": 1}])
def test_another_programs_files_are_not_taken_for_damage(tmp_path, scored, name, content):
    (tmp_path / name).write_text(json.dumps(content))
    assert_refused(tmp_path, lambda: study(tmp_path), "Choose a new")
    assert_refused(tmp_path, lambda: edgewise.load(tmp_path), "is not a run's folder")


@pytest.mark.parametrize(
    ("name", "command", "other"),
    [
        ("circuit", lambda **own: edgewise.circuit("dyck", n=2, partition="type", **own), {"blocks": 3}),
        ("sweep", lambda **own: edgewise.train("dyck", steps=3, **SWEEP | own), {"learning_rate": 0.5}),
        ("sweep", lambda **own: edgewise.train("dyck", steps=3, **SWEEP | own), {"seed": [1, 2]}),
        ("patch", lambda **own: edgewise.patch("dyck", n=2, **own), {"seed": 1}),
    ],
)
def test_what_the_release_stored_is_mended(tmp_path, scored, monkeypatch, name, command, other):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    markers = {path: json.loads(path.read_text()) for path in folder.rglob("run.json")}
    lose(folder)
    assert edgewise.load(folder).findings
    assert_refused(folder, lambda: command(out=folder, **QUIET, **other), "holds a different run")
    monkeypatch.setattr(resuming, "next_checkpoint", None)
    command(out=folder, **QUIET)
    assert not scored and {path: json.loads(path.read_text()) for path in markers} == markers


@pytest.mark.parametrize("seed", [0, [0, 1]], ids=["one model", "a sweep"])
def test_unfinished_training_goes_on(tmp_path, scored, monkeypatch, seed):
    going, steps = resuming.next_checkpoint, []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        last = np.max(seed), 20
        patch.setattr(resuming, "next_checkpoint", lambda *a: 1 / 0 if (a[0].seed, a[-1]) == last else going(*a))
        train(out=tmp_path, seed=seed)
    lose(tmp_path, DAMAGE["cut short"])
    assert_refused(tmp_path, lambda: train(out=tmp_path, seed=seed, learning_rate=0.5), "differs in: learning_rate")
    monkeypatch.setattr(resuming, "next_checkpoint", lambda *each: steps.append(each[-1]) or going(*each))
    train(out=tmp_path, seed=seed)
    assert set(steps) == {20}


def test_a_training_run_still_stands_for_its_last_checkpoint(tmp_path, scored):
    train(out=tmp_path, steps=2)
    lose(tmp_path, copy=True)
    assert folder_of(tmp_path) == tmp_path / "checkpoints/step-000002"


def test_training_with_no_record_of_its_settings_says_how_to_mend_it(tmp_path, scored):
    train(out=tmp_path / "run", steps=2)
    lose(tmp_path, copy=True)
    (tmp_path / "run/summary.json").unlink()
    assert_refused(tmp_path, lambda: train(out=tmp_path / "run", steps=2), "copy the run.json")
    shutil.copy(train(out=tmp_path / "new", steps=2).path / "run.json", tmp_path / "run")
    assert train(out=tmp_path / "run", steps=2).findings


@pytest.mark.parametrize("copy", [False, True])
def test_a_reproduction_is_mended(tmp_path, scored, monkeypatch, copy):
    claims = reproduction(tmp_path).summary["claims"]
    lose(tmp_path, copy=copy)
    for other in {"n": 1}, {"seed": 1}, {"accuracy_n": 1}:
        assert_refused(tmp_path, lambda other=other: reproduction(tmp_path, **other), "holds a different run")
    monkeypatch.setattr(scores, "score_piece", None)
    assert reproduction(tmp_path).summary["claims"] == claims


def test_the_dyck_reproduction_is_mended(tmp_path, scored, monkeypatch):
    monkeypatch.setattr(dyck, "GROUPS", {"small": {"m": 2, "context": 8, "d_head": 2}})
    monkeypatch.setattr(
        dyck,
        "judged",
        lambda _, arguments: Reproduction(command="reproduce", title="", arguments=arguments, claims=[], tables=[]),
    )

    def command(**options):
        with few_sequences():
            edgewise.reproduce("dyck", quick=True, out=tmp_path, training_steps=1, n=1, **QUIET, **options)

    command(seeds=2)
    lose(tmp_path, copy=True)
    assert_refused(tmp_path, lambda: command(seeds=1), "differs in: seeds")
    monkeypatch.setattr(resuming, "next_checkpoint", None)
    command(seeds=2)
