import re
import shlex
from html import unescape
from pathlib import Path

import pandas as pd
import pytest

import edgewise
from edgewise.cli.main import app
from edgewise.studies.results import report_again
from tests import tiny
from tests.tracked import lesioned_series, track, without_head


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    series = lesioned_series(tmp_path_factory.mktemp("series"))
    return track(checkpoints=series, out=tmp_path_factory.mktemp("tracked"), method="eap-ig", steps=1)


def test_the_page_shows_what_the_summary_holds(show, tracked):
    shown, summary = show(tracked.path / "report.html"), tracked.summary
    assert shown.figures == ["changes", "course", "nodes", "circuit"] and not shown.faults_of_layout()
    first, _, third, _ = summary["checkpoints"]
    tip = shown.hover("course", "line", {"measure": "similarity to last"}, 0.1)
    assert (tip["checkpoint"], tip["value"]) == ("checkpoint-50", f"{first['likeness_to_last']['value']:.3f}")
    tip = shown.hover("nodes", "rect", {"node": "m0", "checkpoint": "checkpoint-1000"})
    assert tip["share"] == f"{third['shares'][summary['nodes'].index('m0')]:.2%}"

    assert [row[0] for row in shown.table("Nodes that changed")] == [c["node"] for c in summary["overall"]["nodes"]]
    shown.choose("changes", "comparison", "checkpoint-500 to checkpoint-1000")
    assert [row[0] for row in shown.table("Nodes that changed")] == third["changed"]
    assert [row["node"] for row in shown.marks("changes", "symbol")] == [n for n in third["changed"] if n != "input"]
    assert shown.hover("changes", "symbol", {"node": "a1.h2"})["factor"] == "0.001"
    shown.choose("changes", "comparison", "checkpoint-50 to checkpoint-500")
    assert not shown.marks("changes", "symbol") and "No node changed" in shown.texts("changes")
    assert [row[0] for row in shown.table("Nodes that changed")] == ["No node changed"]
    assert shown.download("changes", "CSV").empty
    shown.choose("changes", "comparison", "checkpoint-1000 to checkpoint-1500")
    assert list(shown.download("changes", "CSV")["node"]) == ["a0.h1"]
    assert "No node changed" not in shown.texts("changes")


def test_nodes_have_one_order_and_one_share_and_their_course_is_one_table(show, tracked):
    shown, summary = show(tracked.path / "report.html", 1280), tracked.summary
    order = list(dict.fromkeys(row["node"] for row in shown.marks("nodes", "rect")))
    assert order == [text for text in shown.texts("nodes") if text in order]
    explored = {node: float(share) for node, share, _ in shown.rows("#circuit .largest")}
    last = dict(zip(summary["nodes"], summary["checkpoints"][-1]["shares"], strict=True))
    assert list(explored) == order and explored == pytest.approx({node: last[node] for node in order}, rel=1e-2)
    assert [row[0] for row in shown.table("Nodes that changed")] == order[:2]
    for sentence in tracked.findings:
        named = re.findall(r"\b(?:a\d\.h\d|m\d|input)\b", sentence)
        assert named == sorted(named, key=order.index), sentence
    assert "likeness" not in shown.page.inner_text("body")  # that is another measure, which this run lacks
    assert len([notice for notice in summary["notices"] if "Accuracy is under" in notice]) == 1

    saved = shown.download("nodes", "CSV").pivot(index="step", columns="node", values="share")
    assert saved.shape == (4, len(order)) and saved.loc[1500].to_dict() == pytest.approx(explored, rel=1e-2)


def test_the_csv_files_name_their_checkpoints_and_nodes(tracked):
    report_again(tracked.path, "svg")
    changes = pd.read_csv(tracked.path / "figures/changes.csv").set_index(["from", "node"])
    assert changes.loc[("checkpoint-1000 to checkpoint-1500", "a0.h1"), "share_after"] == 0
    shares = pd.read_csv(tracked.path / "figures/nodes.csv").set_index(["step", "node"])["share"]
    assert shares[1500, "input"] == pytest.approx(tracked.summary["checkpoints"][-1]["shares"][0], rel=1e-3)


def test_the_closing_command_is_the_same_run(tracked, monkeypatch):
    monkeypatch.chdir(Path(tracked.summary["arguments"]["checkpoints"]).parent)
    (command,) = re.findall(r"<pre>(edgewise .*)</pre>", unescape((tracked.path / "report.html").read_text()))
    app([*shlex.split(command)[1:], "--out", str(tracked.path)], standalone_mode=False)
    assert edgewise.load(tracked.path).summary == tracked.summary


def test_checkpoints_names_stay_text(show):
    model, name = tiny.hugging_face("gpt2"), "<b>'\"${x}"
    result = track({name: model, "=tuned": without_head(model, "a0.h0")}, tokenizer=tiny.tokenizer(), n=3)
    shown = show(result.summary)
    assert name in shown.texts("nodes") and shown.table("Checkpoints")[0][0] == name
