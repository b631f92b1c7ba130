"""What reaches a report from the command line, and what leaves it."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

import edgewise as library
from edgewise.store.folder import locked

NAMES = ["=cmd|../x", "[red]\x1b[2J it's"]
ROWS = [
    (f"{a} b{i}", " c", f"{z} b{i}", name) for i, name in enumerate(NAMES) for a, z in zip("defg", "hijk", strict=True)
]
QUICK = {"steps": 1, "progress": False}


@pytest.fixture
def pairs(edgewise):
    pd.DataFrame(ROWS, columns=["clean", "answer", "corrupted", "subtask"]).to_csv("my pairs.csv", index=False)
    return "my pairs.csv"


def test_figures_are_written_with_their_data_under_our_own_names(edgewise, saved, pairs):
    assert (
        "\x1b" not in edgewise("stability", pairs, "--model", saved("gpt2", layers=1), "--steps", 1, "--out", "run").out
    )
    assert "Choose from pdf, svg, png" in edgewise("report", "run", "--figures", "../x", status=2).err
    assert "[red]\\x1b[2J it's" in edgewise("report", "run", "--figures", "svg").out
    run, figures = library.load("run"), Path("run/figures")
    assert {path.stem for path in figures.glob("*.svg")} == set(run.charts)
    assert all(re.fullmatch(r"[a-z.-]+", path.name) for path in figures.iterdir())
    assert NAMES[0] in ElementTree.parse(figures / "similarity.svg").getroot().itertext()

    cells = pd.read_csv(figures / "similarity.cells.csv").set_index(["row", "column"])["raw"]
    assert cells["'" + NAMES[0], NAMES[1]] == pytest.approx(run.similarity.iloc[0, 1], rel=1e-3)
    assert pd.read_csv(figures / "heads.csv")["score"].dtype == float
    assert len(pd.read_csv(figures / "edge-differences.csv")) == len(run.charts["edge-differences"].data["gaps"]) == 10
    for name, start in ("a.pdf", b"%PDF"), ("a.PNG", b"\x89PNG"):
        run.charts["similarity"].save(name)
        assert Path(name).read_bytes().startswith(start)
    with pytest.raises(library.EdgewiseError, match="saved as 'jpg'"):
        run.charts["similarity"].save("a.jpg")
    assert list(run.tables["Subtasks"]["ceiling"]) == list(run.subtasks["ceiling"])
    assert run.tables["Stability by partition"]["stability high"][0] == run.summary["stability"]["high"]


def test_a_curve_reaches_the_report_and_stays_there(edgewise, saved, pairs):
    before = library.circuit(pairs, saved("gpt2", layers=1), out="run", **QUICK)
    edgewise("evaluate", "run", "--top", 5)
    assert library.load("run").summary == json.loads(json.dumps(before.summary))
    with locked("run"):
        assert "not in the report" in (busy := edgewise("evaluate", "run", "--random", 0)).err
    assert json.loads(busy.out)["curve"]
    edgewise("evaluate", "run", "--random", 0)
    curve = json.loads(edgewise("evaluate", "run", "--random", 1).out)
    for after in library.load("run"), library.analyze(before, save=True):
        assert after.summary["curves"] == [curve]
        assert sum("faithfulness of 0.9" in finding for finding in after.findings) == 1
    assert 'id="faithfulness"' in Path("run/report.html").read_text()
    with pytest.raises(library.EdgewiseError, match="Only the whole curve"):
        library.evaluate("run", 5, save=True)


def test_the_terminal_has_five_findings_at_most_and_a_files_notes_once(edgewise, saved, pairs):
    printed = edgewise("stability", pairs, "--model", saved("gpt2", layers=1), "--steps", 1, "--out", "run")
    run, said = library.load("run"), " ".join((printed.err + printed.out).split())
    shown = [finding for finding in run.findings if finding[:40] in said]
    assert shown[0] == run.findings[0] and len(shown) <= 5 < len(run.findings)
    note = "The column 'clean' is read as"
    assert said.count(note) == 1 == " ".join(edgewise("report", "run").out.split()).count(note)
