"""The floor, `--refine`, `--verify`, `--transfer`, `evaluate` and `patch` go on after a kill."""

import os
import signal
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import edgewise
from edgewise.workers import pool as model_workers
from tests import seams
from tests.runs import rig
from tests.runs.rig import assert_same, checked, curve, ended, files, patched, study

pytestmark = pytest.mark.usefixtures("few_figures")


def stages_in(folder):
    """A subtask's total is named after its contents, which include the time that it took."""
    return sorted(path.name for path in folder.glob("pieces/*") if not path.name.startswith(("subtask", "examples")))


@pytest.fixture
def jobs(monkeypatch, scored, whole):
    return seams.count_work(monkeypatch)


@pytest.mark.parametrize(
    ("act", "moment", "count"),
    [
        (signal.SIGKILL, "scoring", 5),  # that of the floor
        (signal.SIGKILL, "knocked-out", 2),
        (signal.SIGKILL, "exact", 2),
        (signal.SIGKILL, "exact", 8),
        (signal.SIGINT, "exact", 8),
        (signal.SIGKILL, "transfer", 2),
    ],
)
def test_a_killed_stage_does_only_what_is_left(tmp_path, scored, jobs, start, act, moment, count):
    expected, left = checked(tmp_path / "whole"), dict(jobs)
    for stage in list(left):
        left[stage] -= count - 1 if stage == moment else left[stage]
        if stage == moment:
            break
    assert ended(start(act, moment, count, checked)[0]) == (130 if act == signal.SIGINT else -act)
    jobs.clear(), scored.clear()
    checked(tmp_path / "run")
    assert jobs == +Counter(left) and not any("carry" in subtask for subtask, _ in scored)
    run = edgewise.load(tmp_path / "run")
    assert_same(run, expected, exactly=True)
    for key in "knockouts", "verification", "transfer", "shared", "refined_edges":
        assert run.summary[key] == expected.summary[key]
    assert stages_in(run.path) == stages_in(expected.path)


def test_a_damaged_piece_alone_is_redone(tmp_path, jobs):
    expected = checked(tmp_path)
    for kind in "exact", "transfer":
        min(tmp_path.glob(f"pieces/{kind}-*")).write_bytes(b"cut short")
    jobs.clear()
    assert checked(tmp_path).summary["verification"] == expected.summary["verification"]
    assert jobs == {"exact": 1, "transfer": 1}


def test_a_grown_run_takes_no_piece_of_the_smaller_one(tmp_path, saved, scored):
    checked(tmp_path, model=saved("gpt2", layers=1), n=3)
    assert_close(checked(tmp_path, model=saved("gpt2", layers=1)), checked(model=saved("gpt2", layers=1)))


def test_workers_go_on_from_a_killed_process_and_from_each_other(tmp_path, saved, start, monkeypatch):
    rig.in_small_pieces(monkeypatch)
    model, folder = saved("gpt2", layers=1), tmp_path / "run"
    expected = checked(tmp_path / "whole", model=model)
    ended(start(signal.SIGKILL, "knocked-out", 2, partial(checked, model=model))[0])
    before, written = stages_in(folder), []

    def interrupt(name):
        written.extend([name] * name.endswith(".safetensors"))
        if len(written) == 5 and name in written:
            raise KeyboardInterrupt

    seams.watch_writes(monkeypatch, after=interrupt)
    seams.forked_workers(monkeypatch)  # from the server that `start` began
    with model_workers.sharing_workers():
        with pytest.raises(KeyboardInterrupt):
            checked(folder, model=model, workers=2)
        checked(folder, model=model, workers=2)
    assert before and sorted(before + written) == stages_in(expected.path)
    assert_close(edgewise.load(folder), expected)


def test_a_killed_curve_goes_on_and_leaves_nothing_behind(tmp_path, jobs, start):
    run = study(tmp_path / "run")
    before, expected, n_pieces = files(tmp_path), curve(run.path), jobs["circuits"]
    assert n_pieces >= 4
    assert ended(start(signal.SIGKILL, "circuits", 4, curve)[0]) == -signal.SIGKILL
    jobs.clear()
    assert curve(run.path) == expected == curve(replace(run, path=None))  # which stores no pieces
    assert jobs["circuits"] == n_pieces - 3 and files(tmp_path) == before


def test_a_curve_takes_no_piece_of_other_pairs(tmp_path, jobs, start):
    study(tmp_path / "run", n=8)
    ended(start(signal.SIGKILL, "circuits", 4, curve)[0])
    grown = study(tmp_path / "run")
    assert curve(grown.path) == curve(replace(grown, path=None))


def test_a_folder_that_cannot_be_written_to_is_still_evaluated(tmp_path, jobs):
    run = study(tmp_path)
    expected = curve(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda _: os.close(-1))  # an OSError
        assert curve(run.path) == expected


@pytest.mark.parametrize("first_n", [6, 60], ids=["the same", "a mistyped n"])
def test_a_killed_patch_goes_on(tmp_path, jobs, start, first_n):
    expected = patched(None)
    assert ended(start(signal.SIGKILL, "patched", 5, partial(patched, n=first_n))[0]) == -signal.SIGKILL
    jobs.clear()
    assert patched(tmp_path / "run").summary["patching"] == expected.summary["patching"]
    assert jobs["patched"] == 2 or first_n != 6


def assert_close(run, expected):
    assert_same(run, expected)
    scores = [[edge["exact"] for c in each.summary["verification"] for edge in c["edges"]] for each in (run, expected)]
    np.testing.assert_allclose(*scores, atol=1e-5)
    transfers = [each.summary["transfer"]["faithfulness"] for each in (run, expected)]
    assert np.ptp(transfers[0]) > 0.01  # circuits that held the whole graph would all score 1
    np.testing.assert_allclose(*transfers, atol=1e-4)
