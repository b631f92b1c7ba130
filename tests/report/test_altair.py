"""What the report needs from Altair, and what it must not take from it."""

import json
import subprocess
import sys
from pathlib import Path

import altair as alt
import pytest
import vl_convert

from edgewise.records import digest
from edgewise.report.contents import sections
from edgewise.report.figures import Figure
from edgewise.report.page import render, spec_of
from edgewise.studies.results import summary_from_json

STORED = Path(__file__).parents[1] / "runs/format-1"
KINDS = ["stability", "circuit", "compare", "patch", "sweep", "sweep/k-2-m-2-heads-2-seed-1"]


def stored(kind):
    return summary_from_json(json.loads((STORED / kind / "summary.json").read_text(encoding="utf-8")))


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_vl_convert_bundles_the_vega_lite_that_altair_writes():
    assert ".".join(alt.VEGALITE_VERSION.split(".")[:2]) in vl_convert.get_vegalite_versions()


@pytest.mark.parametrize("kind", KINDS)
def test_every_chart_is_valid_vega_lite(kind):
    """Writing a page skips this validation, which is slow."""
    shown = sections(stored(kind))
    for figure in shown:
        if isinstance(figure, Figure):
            alt.Root.validate(spec_of(figure) | {"datasets": {}})


def test_a_page_is_the_same_in_another_process_whose_user_has_set_up_altair():
    code = f"""
import altair as alt, json, pathlib
from edgewise.records import digest
from edgewise.report.page import render
from edgewise.studies.results import summary_from_json

alt.theme.enable("dark")
alt.data_transformers.enable("json")
text = pathlib.Path({str(STORED / "stability/summary.json")!r}).read_text(encoding="utf-8")
print(digest(render(summary_from_json(json.loads(text)))), alt.theme.active, alt.data_transformers.active)
"""
    assert python(code).split() == [digest(render(stored("stability"))), "dark", "json"]


def test_loading_needs_no_altair():
    """test_protocol.py, which starts a process with PyTorch anyway, does the same for a study."""
    python(f"""
import sys
sys.modules["altair"] = sys.modules["vl_convert"] = None  # importing them now fails
import edgewise

for kind in {KINDS}:
    assert edgewise.load({str(STORED)!r} + "/" + kind).findings
""")
