"""What was stored in format 2 opens, whole, in this version."""

import json
import shutil

import pytest

import edgewise
from edgewise.studies.results import report_again
from tests import seams
from tests.runs import format_2

pytestmark = pytest.mark.usefixtures("few_figures")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(format_2.FOLDER, tmp_path / "stored")


@pytest.mark.parametrize("name", format_2.KINDS)
def test_each_kind_of_result_is_opened_and_reported(stored, name):
    written, result = json.loads((stored / name / "summary.json").read_text("utf-8")), edgewise.load(stored / name)
    assert written["format"] == 2 and written.items() <= dict(result.summary).items()
    assert result.findings and result.charts and result.tables
    assert written["findings"][0].split()[0] in report_again(stored / name).path.joinpath("report.html").read_text(
        "utf-8"
    )


def test_a_run_gives_its_neurons_and_descriptions_without_its_model(stored, monkeypatch):
    loads, run = seams.count_loads(monkeypatch), edgewise.load(stored / "neurons")
    (neuron,) = run.circuit().top_neurons(1)
    assert f"Patched whole, {neuron} has an effect" in repr(run.describe(neuron))
    assert not loads


def test_a_run_is_analysed_again_from_its_stored_scores(stored):
    before, after = edgewise.load(stored / "stability"), edgewise.analyze(stored / "stability")
    assert after.summary["verdicts"] == before.summary["verdicts"]
    assert after.similarity.to_numpy() == pytest.approx(before.similarity.to_numpy(), abs=1e-5)
    assert len(before.position_scores(edges=True))
