"""A folder whose run.json is damaged or deleted keeps its work, and still takes no other run."""

import json
import signal

import pytest

import edgewise
from edgewise import EdgewiseError
from tests.runs.rig import assert_refused, assert_same, ended, study

DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "not text": lambda path: path.write_bytes(b"\xff\xfe\x80" * 9),
    "an empty object": lambda path: path.write_text("{}"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_finished_run_opens_and_is_gone_on_with_as_the_refusal_says(tmp_path, whole, scored, damage):
    study(tmp_path)
    damage(tmp_path / "run.json")
    assert_same(edgewise.load(tmp_path), whole, exactly=True)
    assert_refused(tmp_path, lambda: study(tmp_path, seed=8), r"has lost its run\.json.* delete its summary\.json")
    (tmp_path / "summary.json").unlink()
    scored.clear()
    assert_same(study(tmp_path), whole, exactly=True)
    assert not scored


def test_a_killed_run_goes_on(tmp_path, whole, scored, start):
    ended(start(signal.SIGKILL, "after scoring", 5)[0])
    (tmp_path / "run/run.json").unlink()
    with pytest.raises(EdgewiseError, match="did not finish"):
        edgewise.load(tmp_path / "run")
    assert_same(study(tmp_path / "run"), whole, exactly=True)
    assert len(scored) == 6


def test_a_damaged_summary_still_binds_its_size_and_is_mended(tmp_path, whole, scored):
    study(tmp_path)
    DAMAGE["cut short"](tmp_path / "summary.json")
    assert_refused(tmp_path, lambda: edgewise.load(tmp_path), r"summary\.json is damaged\. Repeat")
    assert_refused(tmp_path, lambda: study(tmp_path, n=8), "can only grow")
    scored.clear()
    study(tmp_path)
    assert_same(edgewise.load(tmp_path), whole, exactly=True)
    assert not scored


@pytest.mark.parametrize("name", ["run.json", "summary.json"])
@pytest.mark.parametrize("content", [{"command": "make"}, {"format": 1}])
def test_another_programs_files_are_not_taken_for_damage(tmp_path, scored, name, content):
    (tmp_path / name).write_text(json.dumps(content))
    assert_refused(tmp_path, lambda: study(tmp_path), "Choose a new")
    assert_refused(tmp_path, lambda: edgewise.load(tmp_path), "is not a run's folder")


def test_a_folder_of_the_users_own_pieces_is_not_taken_for_a_run(tmp_path, scored):
    (tmp_path / "pieces").mkdir()
    for name in "pieces/model.safetensors", "report.html":
        (tmp_path / name).write_text("mine")
    assert_refused(tmp_path, lambda: study(tmp_path), "is not empty")
