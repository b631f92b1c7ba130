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


@pytest.mark.parametrize("name", ["stability", "discover", "train", "track"])
def test_each_kind_of_result_is_opened_and_reported(stored, name):
    written, result = json.loads((stored / name / "summary.json").read_text("utf-8")), edgewise.load(stored / name)
    assert written["versions"]["edgewise"] == "0.2.0"
    for key, value in written.items():  # the task gains the choices that its replies were forced among
        assert value.items() <= result.summary[key].items() if key == "task" else value == result.summary[key]
    assert result.charts and result.tables
    assert written["title"] in report_again(stored / name).path.joinpath("report.html").read_text("utf-8")


@pytest.mark.parametrize("command", [release.stability, release.discover])
def test_its_verdicts_are_marked_as_untested_until_the_command_is_repeated(stored, command):
    folder = stored / command.__name__
    first, second, *written = edgewise.load(folder).findings
    assert "not tested by knockouts" in first and written == edgewise.load(folder).summary["findings"]
    page = report_again(folder).path.joinpath("report.html").read_text("utf-8")
    assert first in page and "--margin" not in page
    assert "the sum of its edges'" in second
    assert not {first, second} & {*command(folder).findings}
    assert edgewise.load(folder / "format-1").findings == [first, second, *written]


def test_a_run_is_analysed_and_pruned_where_it_lies(stored):
    folder = stored / "stability"
    before = {path: content for path, content in files(folder).items() if path.suffix == ".safetensors"}
    assert 0 < len(release.prune(folder, edges=14).circuit.edges) <= 14
    verdicts = edgewise.load(folder).summary["verdicts"]
    for alpha in 0.4, 0.5:
        edgewise.analyze(folder, save=True, alpha=alpha)
    assert json.loads((folder / "earlier-summary.json").read_text())["verdicts"] == verdicts
    run = edgewise.load(folder)
    assert "the sum of its edges'" in run.findings[0] and len(run.position_scores(edges=True))
    assert before.items() <= files(folder).items()


def test_a_training_is_kept_whole_and_done_again(stored):
    before = edgewise.load(stored / "train").summary
    assert release.train(stored / "train", steps=5).summary["checkpoints"][-1]["step"] == 5
    assert edgewise.load(stored / "train/format-1").summary == before
