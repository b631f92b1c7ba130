"""A page says nothing of where files lie on the machine that made it."""

import json
import re
import shutil
from html import unescape

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import edgewise
from edgewise.report.page import render
from edgewise.store.summaries import Summary
from tests.studies.test_classifiers import saved_image_model
from tests.tracked import lesioned_series, track

QUIET = {"progress": False}
QUICK = {"steps": 1, "accuracy_n": 2, **QUIET}


@pytest.fixture
def private(tmp_path):
    (folder := tmp_path / "ada lovelace" / "secret-project").mkdir(parents=True)
    return folder


def page_of(result):
    page = (result.path / "report.html").read_text()
    for text in page, result._repr_html_():
        assert not re.findall(r".{0,60}(?:lovelace|secret-project|pytest-).{0,40}", text)
    return unescape(page)


def test_pages_of_a_file_and_a_models_folder(private, saved):
    rows = [(f"/usr/bin/{a}{b}", "x", f"/usr/bin/{a.upper()}{b}", b) for a in "abcd" for b in "pq"]
    task = private / "my pairs.csv"
    pd.DataFrame(rows, columns=["clean", "answer", "corrupted", "subtask"]).to_csv(task, index=False)
    models = [shutil.copytree(saved("gpt2", seed, 1), private / f"{seed}" / "tiny") for seed in (0, 1)]
    runs = [edgewise.stability(task, m, knockouts=False, out=m.parent / "run", **QUICK) for m in models]
    page = page_of(runs[0])
    assert "edgewise stability './my pairs.csv' --model ./tiny " in page and "/usr/bin/" in page
    assert runs[0].summary["model"]["source"] == str(models[0])
    assert json.loads((runs[0].path / "summary.json").read_text())["arguments"]["task"] == str(task)

    assert "edgewise compare ./0/run ./1/run" in page_of(edgewise.compare(runs, out=private / "both"))
    unsaved = [edgewise.circuit(task, each, **QUICK) for each in models]
    page_of(edgewise.compare(unsaved, out=private / "by title"))
    page_of(edgewise.discover(task, models[0], groups=2, out=private / "groups", **QUIET))
    page_of(edgewise.patch("ioi", models[0], n=2, out=private / "patched", **QUIET))


def test_pages_of_checkpoints(private):
    series = lesioned_series(private / "series")
    (series / "checkpoint-2000").mkdir()
    assert "--checkpoints ./series " in page_of(track(checkpoints=series, out=private / "a", n=2))
    models = [series / f"checkpoint-{step}" for step in (500, 1000)]
    page_of(track(models, base=series / "checkpoint-50", out=private / "b", n=2))


def test_pages_of_images(private):
    rng = np.random.default_rng(0)
    for number in range(8):
        (folder := private / "pictures" / ("tabby", "Dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / f"{number}.png")
    model = saved_image_model(private / "vit", "vit")
    assert "0.png" in page_of(edgewise.circuit(private / "pictures", model, out=private / "run", **QUIET))
    page_of(edgewise.discover(private / "pictures", model, groups=2, out=private / "groups", **QUIET))


def test_a_path_that_only_a_notice_has(private):
    notices = [f"The adapter's base model is {private / 'base'}.", "Its base is org/name, and 3/4 are /x."]
    page = unescape(render(Summary(command="circuit", title="", notices=notices)))
    assert "The adapter's base model is base." in page and notices[1] in page


def test_a_path_under_the_working_directory_goes_from_there_unless_that_names_a_home(private, monkeypatch):
    summary = Summary(command="circuit", title="", arguments={"task": str(private / "data/pairs.csv")})
    monkeypatch.setenv("HOME", str(private.parent))
    for here, shown in (private, "data/pairs.csv"), (private.parents[1], "pairs.csv"):
        monkeypatch.chdir(here)
        assert f"task: {shown}<" in render(summary)
