"""The typed records against what the release stored."""

import json
import subprocess
import sys

import pytest

from edgewise.store.formation import SubtaskFigures, SweepSummary, TrainingSummary
from tests.runs.format_1 import FOLDER

MODEL = FOLDER / "sweep/k-2-m-2-heads-2-seed-0"


@pytest.mark.parametrize(("kind", "folder"), [(SweepSummary, MODEL.parent), (TrainingSummary, MODEL)])
def test_a_stored_summary_is_written_back_unchanged(kind, folder):
    stored = json.loads((folder / "summary.json").read_text())
    summary = kind.model_validate(stored)
    assert summary.to_json() == stored and not summary.model_extra


def test_a_figure_that_does_not_exist_differs_from_one_that_was_never_measured():
    assert SubtaskFigures(accuracy=float("nan"), likeness=1).to_json() == {"accuracy": None, "likeness": 1}


@pytest.mark.parametrize("call", ["train(heads=[2, 0])", "train(target_gap=0)", "reproduce('dyck', n=0)"])
def test_options_are_checked_before_pytorch_is_imported(call):
    code = f"import sys, edgewise\ntry: edgewise.{call}\nexcept edgewise.EdgewiseError: print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
