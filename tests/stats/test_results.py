import json
import subprocess
import sys
from pathlib import Path

import pytest

from edgewise.stats.comparison import ComparisonStatistics
from edgewise.stats.results import CircuitOutline, StabilityStatistics, SubtaskRow

RELEASED = Path(__file__).parents[1] / "runs" / "format-1"


def undeclared_keys(value):
    if isinstance(value, list):
        return [key for item in value for key in undeclared_keys(item)]
    if hasattr(value, "model_extra"):
        return [*value.model_extra, *undeclared_keys(list(vars(value).values()))]
    return []


@pytest.mark.parametrize(
    ("run", "kind"),
    [("stability", StabilityStatistics), ("compare", ComparisonStatistics), ("circuit", CircuitOutline)],
)
def test_released_summaries_come_back_unchanged(run, kind):
    stored = json.loads((RELEASED / run / "summary.json").read_text())
    stored = {key: value for key, value in stored.items() if key in kind.model_fields}
    record = kind.model_validate(stored)
    assert json.dumps(record.to_json(), sort_keys=True) == json.dumps(stored, sort_keys=True)
    assert not undeclared_keys(record)


def test_a_row_tells_an_absent_key_from_a_null_one():
    labels = {"flag": True, "digits": 1, "rate": 1.0, "kind": "1"}
    stored = {"name": "a", "n": 4, "blocks": 4, "accuracy": None, "labels": labels, "prompt_tokens": 3.5}
    row = SubtaskRow.model_validate(stored)
    assert repr(row.to_json()) == repr(stored)
    assert row.model_copy(update={"ceiling": None}).to_json() == stored | {"ceiling": None}


def test_reading_results_needs_no_scikit_learn():
    code = "import sys, edgewise.store.summaries; assert not {'sklearn', 'scipy.stats'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
