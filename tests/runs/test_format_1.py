"""What was stored in format 1 opens, whole, in this version."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import edgewise
from edgewise.formation.diagnostics import HeldOut
from edgewise.formation.languages import Dyck
from edgewise.models.loading.language_model import load_model
from edgewise.studies.results import report_again
from tests import seams
from tests.formation.small import few_sequences
from tests.runs.format_1 import FOLDER, ROWS, SWEEP
from tests.runs.rig import assert_refused, assert_same, files

MEMBER = "sweep/k-2-m-2-heads-2-seed-1"
CPU = torch.device("cpu")
QUIET = {"progress": False, "device": "cpu"}
AS_STORED = {"method": "eap-ig", **QUIET}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "stored")


@pytest.mark.parametrize("name", ["stability", "circuit", "compare", "patch", "repeats", "sweep", MEMBER])
def test_each_kind_of_result_is_opened_and_reported(stored, name):
    result = edgewise.load(stored / name)
    assert result.summary["format"] == 1 and result.findings and result.charts
    assert result.summary["title"] in report_again(stored / name).path.joinpath("report.html").read_text()


def test_a_run_is_analysed_and_exported(stored, tmp_path):
    folder = stored / "stability"
    run = edgewise.load(folder)
    assert run.subtasks["n"].to_dict() == {"1+1": 4, "1+2": 4, "2+1": 4, "2+2": 4}
    assert len(run.responses) == 16
    assert [pair.index for pair in seams.stored(run)[0].pairs] == [0, 1, 2, 3]

    edgewise.export(folder, tmp_path / "scores.csv")
    table = pd.read_csv(tmp_path / "scores.csv").pivot(index="edge", columns="subtask", values="score")
    np.testing.assert_allclose(table.corr("spearman"), run.summary["similarity"], atol=1e-5)
    edgewise.export(folder, tmp_path / "circuit.json")
    assert set(json.loads((tmp_path / "circuit.json").read_text())["edges"]) == set(table.index)
    edgewise.analyze(folder, save=True, similarity="pearson")
    np.testing.assert_allclose(edgewise.load(folder).similarity, table.corr(), atol=1e-5)


def test_a_run_finds_its_model_again(stored):
    assert edgewise.evaluate(stored / "circuit", 10**6, **QUIET)["faithfulness"] == pytest.approx(1, abs=1e-4)
    assert edgewise.evaluate(stored / "circuit", 20, fresh=True, random=0, **QUIET)["n"] == 4


def test_its_command_keeps_a_run_whole_and_does_it_again(stored):
    folder, before = stored / "circuit", edgewise.load(stored / "circuit")
    contents = {path.relative_to(folder): content for path, content in files(folder).items()}
    for _ in range(2):
        again = edgewise.circuit("dyck", out=folder, n=2, partition="type", **QUIET)
    np.testing.assert_allclose(edgewise.load(folder).circuit().scores, before.circuit().scores, atol=1e-4)
    assert again.summary["format"] == 2
    kept = folder / "format-1"
    assert {path.relative_to(kept): content for path, content in files(kept).items()} == contents
    assert_same(edgewise.load(kept), before, exactly=True)


def test_another_command_is_refused_and_told_the_stored_method(stored):
    def command(**options):
        return edgewise.circuit(ROWS, "edgewise/dyck-2", out=stored / "repeats", **QUIET, **options)

    assert_refused(stored, command, "differs in: method, which there is eap-ig")
    assert_same(command(method="eap-ig"), edgewise.circuit(ROWS, "edgewise/dyck-2", **AS_STORED))


def test_a_run_whose_blocks_share_prompts_opens_whole_and_counts_them_once(stored):
    run = edgewise.load(stored / "repeats")
    assert seams.stored(run)[0].blocks.counts.tolist() == [1] * 8
    again = edgewise.analyze(run)
    assert again.subtasks[["n", "blocks"]].to_numpy().tolist() == [[8, 4]]
    assert any("stored blocks have prompts in common" in finding for finding in again.findings)
    fresh = edgewise.circuit(ROWS[::-1], "edgewise/dyck-2", **AS_STORED)
    assert edgewise.compare([run, fresh]).summary["pairs"][0]["pooled"]["n"] <= 4


def test_a_run_that_counted_rows_twice_is_evaluated_but_has_no_fresh_ones(stored):
    run = edgewise.load(stored / "repeats")
    assert edgewise.analyze(run).subtasks["distinct_responses"].item() == 6
    assert edgewise.evaluate(run, 20, random=0, **QUIET)["n"] == 8
    more = [{"clean": "[]" * i + "(", "corrupted": "[]" * i + "[", "answer": ")"} for i in range(1, 6)]
    with pytest.raises(edgewise.EdgewiseError, match="Score it again"):
        edgewise.evaluate(run, 20, fresh=True, task=[*ROWS, *more], **QUIET)


def test_a_checkpoint_has_the_gap_that_was_recorded(stored):
    model, held_out = load_model(stored / MEMBER, device="cpu").source, HeldOut(Dyck(2, 2, 8), CPU)
    recorded = edgewise.load(stored / MEMBER).summary["gap"]
    assert held_out.gap(held_out.logits(model)) == pytest.approx(recorded, rel=1e-5)


@pytest.mark.usefixtures("few_figures")
def test_a_sweep_is_kept_whole_and_trained_again(stored):
    before = edgewise.load(stored / MEMBER).summary
    with few_sequences():
        edgewise.train("dyck", out=stored / "sweep", steps=5, **SWEEP, **QUIET)
    assert edgewise.load(stored / MEMBER.replace("/", "/format-1/")).summary == before
    assert edgewise.load(stored / MEMBER).summary["checkpoints"][-1]["step"] == 5


@pytest.mark.usefixtures("few_figures")
def test_a_patch_is_done_again_but_no_other_command_or_task_takes_a_folder(stored):
    assert edgewise.patch("dyck", out=stored / "patch", n=2, **QUIET).summary["format"] == 2
    assert_refused(stored, lambda: edgewise.circuit("dyck", out=stored / "circuit", n=2, **QUIET), "the subtask")
    assert_refused(stored, lambda: edgewise.train("dyck", out=stored / "compare", steps=1, **QUIET), "command")


def test_an_evaluated_run_that_has_lost_its_run_json_is_not_advised_to_delete_its_summary(stored):
    folder = stored / "circuit"
    edgewise.prune(folder, edges=5, steps=1, **QUIET)
    (folder / "run.json").unlink()
    assert_refused(stored, lambda: edgewise.circuit("dyck", out=folder, n=2, partition="type", **QUIET), "is not empty")
