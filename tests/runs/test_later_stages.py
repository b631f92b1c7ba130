"""The floor, `--refine`, `--verify`, `--transfer`, `evaluate` and `patch` go on after a kill."""

import json
import os
import signal
from collections import Counter
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pytest

import edgewise
from edgewise.methods import activations
from edgewise.pipeline import exact
from edgewise.pipeline import faithfulness as circuits
from edgewise.pipeline import knockouts as held_out
from edgewise.pipeline import pairs as floor
from edgewise.records import digest
from edgewise.store.folder import Folder
from edgewise.workers import cluster, model_workers
from tests.runs import rig
from tests.runs.rig import assert_same, checked, curve, ended, files, patched, study

pytestmark = pytest.mark.usefixtures("few_figures")


@pytest.fixture
def jobs(monkeypatch, scored, whole):
    """Counts each stage's jobs, by the moment at which a victim starts one."""
    counts = Counter()

    def count(owner, name, moment):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *each: counts.update([moment]) or function(*each))

    count(floor, "score_pairs", "floor")
    count(held_out, "intervene", "knocking out")
    count(exact, "patch_exactly", "patching")
    count(circuits, "measure_circuits", "transferring")
    return counts


@pytest.mark.parametrize(
    ("act", "moment", "count"),
    [
        (signal.SIGKILL, "floor", 1),
        (signal.SIGKILL, "knocking out", 2),
        (signal.SIGKILL, "patching", 2),
        (signal.SIGKILL, "patching", 8),
        (signal.SIGINT, "patching", 8),
        (signal.SIGKILL, "transferring", 2),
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
    assert (jobs, scored) == (+Counter(left), [])
    run = edgewise.load(tmp_path / "run")
    assert_same(run, expected, exactly=True)
    for key in "knockouts", "verification", "transfer", "shared", "refined_edges":
        assert run.summary[key] == expected.summary[key]
    assert Folder(run.path).units("stages/*") == Folder(expected.path).units("stages/*")


def test_a_damaged_piece_alone_is_redone(tmp_path, jobs):
    expected = checked(tmp_path)
    for kind in "exact", "transfer":
        min(tmp_path.glob(f"stages/{kind}-*")).write_bytes(b"cut short")
    jobs.clear()
    assert checked(tmp_path).summary["verification"] == expected.summary["verification"]
    assert jobs == {"patching": 1, "transferring": 1}


def test_a_grown_run_takes_no_piece_of_the_smaller_one(tmp_path, saved, scored):
    checked(tmp_path, model=saved("gpt2", layers=1), n=3)
    assert_close(checked(tmp_path, model=saved("gpt2", layers=1)), checked(model=saved("gpt2", layers=1)))


def test_workers_go_on_from_a_killed_process_and_from_each_other(tmp_path, saved, start, monkeypatch):
    rig.in_small_pieces(monkeypatch)
    model, folder = saved("gpt2", layers=1), Folder(tmp_path / "run")
    expected = checked(tmp_path / "whole", model=model)
    ended(start(signal.SIGKILL, "knocking out", 2, partial(checked, model=model))[0])
    before, written, write = folder.units("stages/*"), [], Folder.write_piece

    def interrupted(self, name, *contents):
        written.append(name)
        checksum = write(self, name, *contents)
        if len(written) == 5:
            raise KeyboardInterrupt
        return checksum

    monkeypatch.setattr(Folder, "write_piece", interrupted)
    # The workers fork from the server that `start` began, and so need not import PyTorch.
    monkeypatch.setitem(cluster._LOCAL_CONFIG, "distributed.worker.multiprocessing-method", "forkserver")
    with model_workers.sharing_workers():
        with pytest.raises(KeyboardInterrupt):
            checked(folder.path, model=model, workers=2)
        checked(folder.path, model=model, workers=2)
    assert len(before) == 2 and sorted(before + written) == Folder(expected.path).units("stages/*")
    assert_close(edgewise.load(folder.path), expected)


@pytest.fixture
def evaluated(monkeypatch, scored, whole):
    """How many circuits each piece of an evaluation runs."""
    sizes, run = [], circuits.run_circuits
    monkeypatch.setattr(circuits, "run_circuits", lambda *each: sizes.append(len(each[1])) or run(*each))
    return sizes


def test_a_killed_curve_goes_on_and_leaves_nothing_behind(tmp_path, evaluated, start):
    run = study(tmp_path / "run")
    before, expected, pieces = files(tmp_path), curve(run.path), list(evaluated)
    assert len(pieces) >= 4
    assert ended(start(signal.SIGKILL, "evaluating", 4, curve)[0]) == -signal.SIGKILL
    evaluated.clear()
    assert curve(run.path) == expected == curve(replace(run, path=None))  # which is in one piece a subtask
    assert evaluated[:-2] == pieces[3:] and files(tmp_path) == before


def test_a_curve_takes_no_piece_of_other_pairs(tmp_path, evaluated, start):
    study(tmp_path / "run", n=8)
    ended(start(signal.SIGKILL, "evaluating", 4, curve)[0])
    grown = study(tmp_path / "run")
    assert curve(grown.path) == curve(replace(grown, path=None))


def test_a_folder_that_cannot_be_written_to_is_still_evaluated(tmp_path, evaluated):
    run = study(tmp_path)
    expected = curve(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda _: os.close(-1))  # an OSError
        assert curve(run.path) == expected


@pytest.mark.parametrize(("first_n", "left"), [(6, 2), (60, 6)], ids=["the same", "a mistyped n"])
def test_a_killed_patch_goes_on(tmp_path, scored, whole, start, monkeypatch, first_n, left):
    expected, batches, run = patched(None), [], activations._patch_batch
    assert ended(start(signal.SIGKILL, "patching a batch", 5, partial(patched, n=first_n))[0]) == -signal.SIGKILL
    monkeypatch.setattr(activations, "_patch_batch", lambda *each: batches.append(each) or run(*each))
    assert patched(tmp_path / "run").summary["patching"] == expected.summary["patching"]
    assert len(batches) == left


def assert_close(run, expected):
    assert_same(run, expected)
    scores = [[edge["exact"] for c in each.summary["verification"] for edge in c["edges"]] for each in (run, expected)]
    np.testing.assert_allclose(*scores, atol=1e-5)
    transfers = [each.summary["transfer"]["faithfulness"] for each in (run, expected)]
    assert np.ptp(transfers[0]) > 0.01  # circuits that held the whole graph would all score 1
    np.testing.assert_allclose(*transfers, atol=1e-4)


def test_a_stages_unit_keeps_the_name_that_stored_runs_gave_it(tmp_path, scored):
    """Under another name, a run that is resumed would do the stage again."""
    run = checked(tmp_path / "run")
    folder, marker = Folder(run.path), json.loads((run.path / "run.json").read_text())
    identity = {key: value for key, value in marker.items() if key not in ("format", "extent")}

    def name(kind, *inputs):
        return f"stages/{kind}-{digest([identity, inputs])[:24]}"

    pairs = [asdict(pair) | {"prompts": []} for pair in run._scores.floor.record.pairs]
    assert not any(pair.pop("inputs") for pair in pairs)  # only a classifier's pairs are stored with them
    of_floor = {"name": run._scores.floor.name, "weight": 1.0, "labels": {}, "pairs": pairs, "responses": []}
    assert run.summary["stored_floor"]["unit"] == name("floor", of_floor)

    subtask = run.summary["stored_subtasks"][0]
    record, refined = folder.read_piece(subtask["unit"]).record, subtask["refined"][0]["unit"]
    edges = folder.read_piece(refined).tensors["edges"].tolist()
    assert refined == name("exact", record["name"], digest(record["pairs"]), rig.OPTIONS["blocks"], edges)
