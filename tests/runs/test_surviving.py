"""Real processes are killed, interrupted, starved of disk and raced. They fork from one that has done its imports."""

import signal
from pathlib import Path

import pytest

import edgewise
from edgewise import EdgewiseError
from tests.runs.rig import assert_same, ended, files, heard, study


# The files are written in this order: run.json; for each of the six pieces, its examples' scores and then its subtask's
# total; the heads' attention; the nodes' descriptions; summary.json; run.json again; and report.html.
@pytest.mark.parametrize(
    ("act", "moment", "count", "left"),
    [
        (signal.SIGKILL, "written", 1, 18),
        (signal.SIGKILL, "renamed", 1, 18),
        (signal.SIGKILL, "written", 5, 15),
        (signal.SIGKILL, "renamed", 5, 12),
        (signal.SIGKILL, "after scoring", 5, 6),
        (signal.SIGKILL, "written", 14, 0),
        (signal.SIGKILL, "written", 15, 0),
        (signal.SIGKILL, "written", 16, 0),
        (signal.SIGKILL, "renamed", 16, 0),
        (signal.SIGTERM, "scoring", 3, 12),
        (signal.SIGINT, "after scoring", 2, 15),
        (signal.SIGINT, "written", 5, 12),
    ],
)
def test_a_killed_run_resumes_to_the_same_scores(tmp_path, whole, scored, start, act, moment, count, left):
    assert ended(start(act, moment, count)[0]) == (130 if act == signal.SIGINT else -act)
    if (moment, count) != ("renamed", 16):
        with pytest.raises(EdgewiseError, match=r"did not finish|has no run\.json"):
            edgewise.load(tmp_path / "run")
    study(tmp_path / "run")
    assert len(scored) == left
    assert_same(edgewise.load(tmp_path / "run"), whole, exactly=True)
    assert edgewise.load(tmp_path / "run").example_scores().equals(whole.example_scores())
    assert sorted(path.suffix for path in files(tmp_path)) == [".html", *[".json"] * 2, *[".safetensors"] * 10]


def test_a_write_that_stops_halfway_keeps_what_was_stored(tmp_path, whole, scored, start):
    process, pipe = start("fill", "scoring", 3)
    assert "Cannot write" in heard(pipe)
    assert ended(process) == 2
    assert_same(study(tmp_path / "run"), whole, exactly=True)
    assert len(scored) == 12


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's full disk")
def test_a_full_disk_is_named_and_the_smaller_run_stays_whole(tmp_path, whole, scored):
    smaller = study(tmp_path, n=6)
    (tmp_path / ".summary.json.partial").symlink_to("/dev/full")
    with pytest.raises(EdgewiseError, match=r"summary\.json: No space left on device"):
        study(tmp_path)
    assert_same(edgewise.load(tmp_path), smaller, exactly=True)
    scored.clear()
    assert_same(study(tmp_path), whole, exactly=True)
    assert not scored


@pytest.mark.parametrize("moment", [("scoring", 2), ("written", 17)], ids=["scoring", "writing the report"])
def test_a_folder_in_use_is_refused_until_its_run_is_killed(tmp_path, whole, scored, start, moment):
    process, pipe = start("wait", *moment)
    heard(pipe)
    before = files(tmp_path)
    with pytest.raises(EdgewiseError, match="in use by another run"):
        study(tmp_path / "run", model="never loaded")
    assert files(tmp_path) == before
    process.kill()
    ended(process)
    assert_same(study(tmp_path / "run"), whole, exactly=True)


def test_of_two_runs_that_start_together_one_goes_on(tmp_path, whole, start):
    runs = [start("wait", "scoring", 1) for _ in range(2)]
    (_, loser, _), (word, winner, pipe) = sorted((heard(pipe), process, pipe) for process, pipe in runs)
    assert (word, ended(loser)) == ("waiting", 2)
    pipe.send("go on")
    assert ended(winner) == 0
    assert_same(edgewise.load(tmp_path / "run"), whole, exactly=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:1000] + bytes([data[1000] ^ 1]) + data[1001:],
        lambda data: data.replace(b'"drawn":9', b'"drawn":8'),
        lambda data: data.replace(b'"F32"', b'"I32"'),
    ],
    ids=["empty", "cut short", "a bit of a score", "the record", "the header"],
)
def test_a_damaged_piece_is_found_and_redone(tmp_path, whole, scored, capsys, damage):
    unit = tmp_path / f"{study(tmp_path).summary['stored_subtasks'][1]['unit']}.safetensors"
    unit.write_bytes(damage(unit.read_bytes()))
    with pytest.raises(EdgewiseError, match=r"is missing or damaged\. Repeat the run's command"):
        edgewise.load(tmp_path)
    scored.clear()
    study(tmp_path, progress=True)
    assert f"{unit} is damaged" in capsys.readouterr().err
    assert scored == [("carry", index) for index in range(9)]
    assert_same(edgewise.load(tmp_path), whole, exactly=True)


def test_a_whole_piece_of_another_run_is_not_taken(tmp_path, whole, scored):
    own, other = study(tmp_path / "own"), study(tmp_path / "other", steps=2)
    for ours, theirs in zip(*(run.summary["stored_subtasks"] for run in (own, other)), strict=True):
        (other.path / f"{theirs['unit']}.safetensors").replace(own.path / f"{ours['unit']}.safetensors")
    with pytest.raises(EdgewiseError, match=r"has changed since summary\.json was written"):
        edgewise.load(own.path)
    assert_same(study(own.path), whole, exactly=True)
