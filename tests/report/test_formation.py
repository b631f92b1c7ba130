import re
import shlex
from html import unescape

import numpy as np
import pandas as pd
import pytest

import edgewise
from edgewise import Example, Subtask, Task
from edgewise.studies.results import report_again
from tests.formation.small import few_sequences, train


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("trained"), heads=2, withhold_distances=range(3, 6))


def test_one_slider_redraws_the_circuit_and_the_attention(show, trained):
    shown, points = show(trained.path / "report.html"), trained.summary["checkpoints"]
    assert {"gap", "head-scores", "layers", "subtasks", "withheld", "patched-heads", "depth-direction"} < set(
        shown.figures
    )
    for point in points[-1], points[0]:
        shown.choose("circuit", "checkpoint", str(point["step"]))
        exact = {edge: -score for edge, score in zip(trained.summary["edges"], point["circuit"], strict=True)}
        edges = {row["edge"]: row["score"] for row in shown.marks("circuit", "line")}
        assert edges == pytest.approx(exact, rel=1e-3)
        cells = shown.marks("attention", "rect")
        assert len(cells) == 4 * 78
        assert all(c["percent"] == point["attention"][c["layer"]][c["head"]][c["query"]][c["key"]] for c in cells)


def test_every_curve_gives_its_name_and_value_all_along(show, trained):
    shown, points = (
        show(trained.path / "report.html", only="gap head-scores layers subtasks"),
        {p["step"]: p for p in trained.summary["checkpoints"]},
    )

    def tips(figure, field, **where):
        """Each tooltip along a curve, with the checkpoint that it names and the value that it gives."""
        for along in 0.03, 0.3, 0.7, 0.97:
            tip = shown.hover(figure, "line", where, along)
            yield tip, points[int(tip["step"])], pytest.approx(float(tip[field].replace("−", "-")), abs=6e-4)

    assert [(point["step"], point["gap"] == value) for _, point, value in tips("gap", "gap")] == [
        (step, True) for step in (0, 0, 13, 20)
    ]
    for tip, point, value in tips("head-scores", "bracket-match", node="a1.h0"):
        layer, head = map(int, re.findall(r"\d+", tip["node"]))  # where curves cross, it may be the other's
        assert point["heads"]["bracket_match"][layer][head] == value
    for tip, point, value in tips("layers", "depth: first component", layer=1):
        assert point["layers"]["depth_correlation"][int(tip["layer"])] == value
    for tip, point, value in tips("subtasks", "closing accuracy", partition="distance", subtask="3"):
        assert point["subtasks"][f"distance {tip['subtask']}"]["accuracy"] == value


def test_attention_has_legible_tokens_on_its_axes_and_in_its_tooltip(show, trained):
    shown, tokens = show(trained.path / "report.html", only="attention"), trained.summary["tokens"]
    assert shown.hover("attention", "rect", {"node": "a0.h0", "query": 9, "key": 4}) == {
        "head": "a0.h0",
        "from": tokens[9],
        "from position": "9",
        "to": tokens[4],
        "to position": "4",
        "attention (%)": str(trained.summary["checkpoints"][-1]["attention"][0][0][9][4]),
    }
    ends = "all => all.map(text => text.getEndPositionOfChar(0).x)"
    ends = shown.page.eval_on_selector_all("#attention .role-axis-label text[text-anchor=end]", ends)
    side = dict(zip(tokens, ends, strict=False))
    assert side["("] < side[")"] - 4  # an open bracket stands to the left
    label = shown.page.locator("#attention .role-axis-label text").first
    assert label.evaluate("text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a") >= 12


def test_the_headline_names_the_costliest_head_and_the_page_has_one_gap_in_its_findings(trained):
    costs = np.array(trained.summary["checkpoints"][-1]["heads"]["ablation_cost"])
    layer, head = np.unravel_index(costs.argmax(), costs.shape)
    assert trained.findings[0].startswith("The scores ")
    assert f"matters most is a{layer}.h{head} " in trained.findings[0] and f"{costs.max():.3f}" in trained.findings[0]
    assert re.findall(r"\b0\.\d{4}\b(?! nats)", " ".join(trained.findings)) == [f"{trained.summary['gap']:.4f}"]


def test_every_figure_is_written_for_paper_with_csv_files_that_name_heads_steps_and_tokens(trained):
    report_again(trained.path, "svg")
    assert {path.stem for path in trained.path.glob("figures/*.svg")} == set(trained.charts)
    assert "step 13" in (trained.path / "figures/circuit.svg").read_text()
    points, tokens = {p["step"]: p for p in trained.summary["checkpoints"]}, trained.summary["tokens"]
    attention = pd.read_csv(trained.path / "figures/attention.csv")
    assert len(attention) == 3 * 4 * 78
    for row in attention.itertuples():
        assert (row.node, row.query_token, row.key_token) == (
            f"a{row.layer}.h{row.head}",
            tokens[row.query],
            tokens[row.key],
        )
        assert row.percent == points[row.step]["attention"][row.layer][row.head][row.query][row.key]
    heads = pd.read_csv(trained.path / "figures/head-scores.csv").set_index(["step", "node"])
    assert heads.loc[(13, "a1.h0"), "copying"] == pytest.approx(points[13]["heads"]["copying"][1][0], rel=1e-3)


def test_the_closing_command_is_the_same_run(trained, monkeypatch):
    from edgewise.cli.main import app

    (command,) = re.findall(r"<pre>(edgewise .*)</pre>", unescape((trained.path / "report.html").read_text()))
    assert "--withhold-distances 3-5" in command
    with few_sequences():  # a folder is refused unless it holds this very run
        app([*shlex.split(command)[1:], "--out", str(trained.path)], standalone_mode=False)
    assert edgewise.load(trained.path).summary == trained.summary


def test_a_sweep_shows_each_seed(show):
    swept = train("induction", seed=[0, 1], heads=[1, 2], steps=2)
    shown = show(swept.summary)
    assert len(shown.marks("gaps", "line")) == 4
    assert {(row["model"], row["seed"]) for row in shown.marks("outcomes", "symbol")} == {
        (f"heads={heads}", seed) for heads in (1, 2) for seed in (0, 1)
    }


def test_patched_tokens_stay_text(show, saved):
    examples = [
        Example(f"{a}</script>\"\\\n'", "x", corrupted=f"{b}</script>\"\\\n'", wrong_answer="y")
        for a, b in ("ab", "cd")
    ]
    patched = edgewise.patch(Task("</script>", [Subtask("all", examples)]), saved("llama"), progress=False)
    shown = show(patched.summary)
    assert {'"<" −13', '"\\n" −2', '"\\"" −4'} < set(shown.texts("patched-stream"))
    assert len(shown.marks("patched-heads", "rect")) == 2 * 3 * 4
