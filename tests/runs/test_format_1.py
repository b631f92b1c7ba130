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
from tests.formation.small import few_sequences
from tests.runs.format_1 import FOLDER, ROWS, SWEEP
from tests.runs.rig import assert_same, files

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
    assert [pair.index for pair in run._scores.subtasks[0].record.pairs] == [0, 1, 2, 3]

    edgewise.export(folder, tmp_path / "scores.csv")
    table = pd.read_csv(tmp_path / "scores.csv").pivot(index="edge", columns="subtask", values="score")
    np.testing.assert_allclose(table.corr("spearman"), run.summary["similarity"], atol=1e-5)
    edgewise.export(folder, tmp_path / "circuit.json")
    assert set(json.loads((tmp_path / "circuit.json").read_text())["edges"]) == set(table.index)
    edgewise.analyze(folder, save=True, similarity="pearson")
    np.testing.assert_allclose(edgewise.load(folder).similarity, table.corr(), atol=1e-5)


def test_a_run_finds_its_model_again_and_grows(stored):
    before = edgewise.load(stored / "circuit")
    assert edgewise.evaluate(before, 10**6, **QUIET)["faithfulness"] == pytest.approx(1, abs=1e-4)
    grown = edgewise.circuit("dyck", out=stored / "circuit", n=3, partition="type", **QUIET)
    for old, new in zip(before._scores.subtasks, grown._scores.subtasks, strict=True):
        assert (old.blocks.n, new.blocks.n) == (2, 3)
        np.testing.assert_array_equal(new.blocks.scores[:2], old.blocks.scores)


def test_a_run_whose_blocks_share_prompts_opens_whole_and_counts_them_once(stored):
    run = edgewise.load(stored / "repeats")
    assert run._scores.subtasks[0].blocks.counts.tolist() == [1] * 8
    again = edgewise.analyze(run)
    assert again.subtasks[["n", "blocks"]].to_numpy().tolist() == [[8, 4]]
    assert any("stored blocks have prompts in common" in finding for finding in again.findings)
    fresh = edgewise.circuit(ROWS[::-1], "edgewise/dyck-2", **AS_STORED)
    assert edgewise.compare([run, fresh]).summary["pairs"][0]["pooled"]["n"] <= 4


@pytest.mark.parametrize("shots", [None, 1])
def test_a_run_that_counted_rows_twice_is_scored_again_and_kept(stored, tmp_path, shots):
    before, more = edgewise.load(stored / "repeats"), [*ROWS, {"clean": "[](", "corrupted": "[][", "answer": ")"}]
    pd.DataFrame(more).to_csv(tmp_path / "another.csv")
    with pytest.raises(edgewise.EdgewiseError, match="holds a different run"):
        edgewise.circuit(tmp_path / "another.csv", "edgewise/dyck-2", out=stored / "repeats", **AS_STORED)
    for _ in range(2):
        edgewise.circuit(more, "edgewise/dyck-2", out=stored / "repeats", shots=shots, **AS_STORED)
    assert_same(edgewise.load(stored / "repeats"), edgewise.circuit(more, "edgewise/dyck-2", shots=shots, **AS_STORED))
    assert_same(edgewise.load(stored / "repeats/version-0.1.0"), before, exactly=True)


def test_a_run_that_counted_rows_twice_is_evaluated_on_its_distinct_ones(stored):
    run, more = (
        edgewise.load(stored / "repeats"),
        [{"clean": "[]" * i + "(", "corrupted": "[]" * i + "[", "answer": ")"} for i in range(1, 6)],
    )
    assert edgewise.analyze(run).subtasks["distinct_responses"].item() == 6
    assert edgewise.evaluate(run, 20, fresh=True, task=[*ROWS, *more], random=0, **QUIET)["n"] == 3


def test_a_checkpoint_has_the_gap_that_was_recorded(stored):
    model, held_out = load_model(stored / MEMBER, device="cpu").source, HeldOut(Dyck(2, 2, 8), CPU)
    recorded = edgewise.load(stored / MEMBER).summary["gap"]
    assert held_out.gap(held_out.logits(model)) == pytest.approx(recorded, rel=1e-5)


@pytest.mark.usefixtures("few_figures")
def test_a_sweep_goes_on_from_its_stored_states(stored):
    before = files(stored / MEMBER / "states")
    with few_sequences():
        edgewise.train("dyck", out=stored / "sweep", steps=5, **SWEEP, **QUIET)
    assert before.items() < files(stored / MEMBER / "states").items()
    assert [point["step"] for point in edgewise.load(stored / MEMBER).summary["checkpoints"]] == [0, 3, 5]
