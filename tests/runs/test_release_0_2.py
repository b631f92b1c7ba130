"""What version 0.2.0 stored opens, whole, in this version."""

import json
import shutil

import pytest

import edgewise
from edgewise.studies.results import report_again
from tests.runs import release_0_2 as release
from tests.runs.rig import files

pytestmark = pytest.mark.usefixtures("few_figures")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(release.FOLDER, tmp_path / "stored")


def units(folder):
    """A file that is written again has another time, even if it has the same bytes."""
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("name", ["stability", "discover", "train", "track"])
def test_each_kind_of_result_is_opened_and_reported(stored, name):
    written, result = json.loads((stored / name / "summary.json").read_text("utf-8")), edgewise.load(stored / name)
    assert written["versions"]["edgewise"] == "0.2.0" and written.items() <= result.summary.items()
    assert result.charts and result.tables
    assert written["title"] in report_again(stored / name).path.joinpath("report.html").read_text("utf-8")


@pytest.mark.parametrize("command", [release.stability, release.discover])
def test_its_verdicts_are_marked_as_untested_until_the_command_is_repeated_on_the_stored_scores(stored, command):
    folder = stored / command.__name__
    first, *written = edgewise.load(folder).findings
    assert "not tested by knockouts" in first and written == edgewise.load(folder).summary["findings"]
    page = report_again(folder).path.joinpath("report.html").read_text("utf-8")
    assert first in page and "--margin" not in page
    scores = {path: time for path, time in units(folder).items() if not path.name.startswith(("circuit", "transfer"))}
    assert first not in command(folder).findings and scores.items() <= units(folder).items()


def test_a_mask_gives_another_circuit_with_no_training(stored):
    before = units(stored / "stability")
    assert 0 < len(release.prune(stored / "stability", edges=14).circuit.edges) <= 14
    assert units(stored / "stability") == before


def test_a_training_goes_on_from_its_stored_states(stored):
    before = files(stored / "train/states")
    longer = release.train(stored / "train", steps=5)
    assert before.items() < files(stored / "train/states").items()
    assert [point["step"] for point in longer.summary["checkpoints"]] == [0, 3, 5]
