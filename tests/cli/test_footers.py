"""The commands in each kind of page's footer, run in a new folder, give the same findings, figures and tables."""

import json
import re
import shlex
import shutil
from html import unescape
from pathlib import Path

import pandas as pd
import pytest

import edgewise as library
from edgewise.options.commands import ReproduceOptions
from edgewise.report.contents import sections
from edgewise.report.figures import Figure
from edgewise.store.summaries import ModelRecord, Summary
from edgewise.studies.results import summary_from_json, with_command
from tests import seams
from tests.cli.test_reports import NAMES, QUICK, ROWS
from tests.formation import small
from tests.runs.format_1 import FOLDER
from tests.tracked import lesioned_series

PAIRS = "my pairs.csv"


@pytest.fixture(autouse=True)
def only_footers(monkeypatch):
    """`shown_in` builds the figures, so the pages need not."""
    seams.no_figures(monkeypatch)


def with_later_commands(run):
    library.evaluate(run, subtask=NAMES[0], random=1, save=True, progress=False)
    library.evaluate(run, subtask=NAMES[0], metric="joint-kl", random=0, save=True, progress=False)
    return library.analyze(run, save=True, top=7, seed=5)


def stability(model, out):
    options = {"n": 2, "bos": False, "alpha": -0.5, "contrast": NAMES[1], "transfer": True, "top": 9}
    return with_later_commands(library.stability(PAIRS, model, out=out, **QUICK, **options))


def circuit(model, out):
    return with_later_commands(library.circuit(PAIRS, model, out=out, verify=2, seed=3, dtype="float64", **QUICK))


def compare(model, out):
    runs = [library.stability(PAIRS, model, out=f"run {bos}", bos=bos, accuracy_n=0, **QUICK) for bos in (True, False)]
    return library.compare(runs, similarity="pearson", out=out)


def patch(model, out):
    return library.patch("ioi", model, n=2, bos=False, progress=False, out=out)


def train(_, out):
    return small.train(steps=2, checkpoints=[1], seed=4, withhold_distances=[3, 4, 5], out=out)


def sweep(_, out):
    return small.train(m=[2, 3], context=64, norm=False, steps=1, checkpoints=[1], withhold_depths=[2], out=out)


def reproduce(model, out):
    options = {"max_length": 3, "max_depth": 1, "n": 2, "accuracy_n": 1, "seed": 2}
    return library.reproduce("boolean", model, quick=True, out=out, **QUICK, **options)


def discover(model, out):
    return library.discover(PAIRS, model, method="eap-ig", groups=2, top=9, seed=1, out=out, **QUICK)


def track(_, out):
    series = lesioned_series(Path("my model"))
    models = [series / f"checkpoint-{step}" for step in (50, 1000)]
    return library.track("addition", models, method="eap-ig", digits=1, n=4, accuracy_n=1, out=out, **QUICK)


def footer_commands(folder):
    (text,) = re.findall(r"<pre>(.*?)</pre>\s*<p>", Path(folder, "report.html").read_text(), re.DOTALL)
    return [shlex.split(line) for line in unescape(text).splitlines()]


def shown_in(folder):
    summary = summary_from_json(json.loads(Path(folder, "summary.json").read_text()))
    parts = [part.plotted_values() if isinstance(part, Figure) else part.rows for part in sections(summary)]
    assert any(isinstance(part, dict) for part in parts)
    return summary.findings, summary.to_json().get("arguments"), parts


@pytest.mark.parametrize("study", [stability, circuit, compare, patch, train, sweep, reproduce, discover, track])
def test_the_footer_repeats_a_study_that_was_run_from_python(edgewise, saved, study):
    pd.DataFrame(ROWS, columns=["clean", "answer", "corrupted", "subtask"]).to_csv(PAIRS, index=False)
    study(shutil.copytree(saved("gpt2", layers=1), "./models/tiny"), "first")
    commands = footer_commands("first")
    with small.few_sequences():
        for program, *words in commands:
            assert program == "edgewise"
            edgewise(*words, *(["--out", "runs/repeat"] if len(commands) == 1 else []))
    assert shown_in("runs/repeat") == shown_in("first")


def test_a_command_pins_its_model_and_leaves_out_the_machines():
    model = {"name": "a/b@main", "source": "a/b@main", "revision": "f00", "device": "cuda:0", "dtype": "bfloat16"}
    arguments = {"recipe": "addition", "model": "a/b@main", "n": 8, "data": None, "method": "fisher"}
    summary = Summary(command="reproduce", title="", arguments=arguments, model=ModelRecord(**model, fingerprint=""))
    call = ReproduceOptions.of(recipe="addition", model="a/b@main", n=8, device="cuda:0", workers=2, out="/home/me/run")
    assert with_command(summary, call).commands.shell == [
        "edgewise reproduce addition --model a/b@f00 --n 8 --dtype bfloat16 --method fisher"
    ]


def test_an_analysis_that_was_saved_later_is_in_the_commands(saved, tmp_path):
    run = library.stability("addition", saved("gpt2", layers=1), digits=2, n=2, out=tmp_path, knockouts=False, **QUICK)
    library.analyze(library.analyze(run, top=7), alpha=0.2, save=True)
    first, second = library.load(tmp_path).summary["commands"]["shell"]
    assert first.endswith("--out runs/repeat") and second == "edgewise analyze runs/repeat --alpha 0.2 --top 7"


def test_an_earlier_releases_page_lists_its_arguments_and_no_command(tmp_path):
    folder = shutil.copytree(FOLDER / "circuit", tmp_path / "old")
    assert "commands" not in library.analyze(folder, save=True).summary
    footer = (folder / "report.html").read_text().partition("<footer>")[2].partition("</footer>")[0]
    assert "method: eap-ig" in footer and "<pre>" not in footer
