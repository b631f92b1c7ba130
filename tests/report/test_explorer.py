"""The explorer, and the captions, on a real run of a tiny model, against its summary.json.

The metric is logit-diff, so the page shows the negatives of the stored scores.
"""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import edgewise
from edgewise.circuits.graph import transformer_graph
from edgewise.report.figures import format_interval, format_number
from edgewise.report.nodes import names_key
from edgewise.stats.estimates import Interval

FORMAT_1 = Path(__file__).parents[1] / "runs/format-1"


@pytest.fixture(scope="module")
def run(saved, tmp_path_factory):
    options = {"digits": 2, "n": 4, "steps": 1, "shots": 1, "metric": "logit-diff", "progress": False}
    return edgewise.stability("addition", saved("llama"), out=tmp_path_factory.mktemp("run"), **options)


@pytest.fixture(scope="module")
def stored(run):
    return json.loads((run.path / "summary.json").read_text())


def number(text):
    return float(text.replace("−", "-"))


def listed(shown, kind):
    return {name: number(score) for name, score, _ in shown.rows(f"#circuit .bars.{kind}")}


def test_an_edge_answers_all_along_its_curve(show, run, stored):
    shown = show(run.path / "report.html", only="circuit")
    shown.choose("circuit", "shown", "5")
    for top in stored["top_edges"][:5]:
        answers = [
            shown.hover("circuit", "line", {"edge": top["edge"]}, along) for along in np.linspace(0.05, 0.95, 10)
        ]
        assert all(answers)  # near its ends, its nodes answer
        on_edge = [answer for answer in answers if "node" not in answer]
        assert len(on_edge) >= 3 and {answer["edge"] for answer in on_edge} == {top["edge"]}
        assert number(on_edge[0]["score"]) == pytest.approx(-top["score"], rel=1e-3)
    shown.page.mouse.move(1, 1)
    assert shown.tooltip() == {}


def test_the_diagonal_opens_a_subtasks_signed_circuit_and_its_pairs(show, run, stored):
    shown = show(run.path / "report.html", width=1280)
    for outline in stored["side_by_side"]["circuits"][1:3]:
        name = outline["name"]
        shown.click("similarity", "rect", {"row": name, "column": name})
        assert abs(shown.page.locator("#circuit").bounding_box()["y"]) < 2
        signs = {top["edge"]: "positive" if top["score"] < 0 else "negative" for top in outline["top_edges"][:50]}
        assert {row["edge"]: row["sign"] for row in shown.marks("circuit", "line")} == signs
        assert len(set(signs.values())) == 2
        heads = [cell["score"] for cell in shown.marks("heads", "rect")]
        assert heads == pytest.approx([-score for score in outline["node_scores"][1:]], rel=1e-3)
        assert [row[0] for row in shown.table("Top edges")] == list(signs)[:20]
        responses = run.responses.query("subtask == @name")[:3]
        pairs = shown.table("Sample responses")
        for row, prompt, answer in zip(pairs, responses["prompt"], responses["answer"], strict=True):
            assert row[1].startswith(prompt.strip()) and (prompt + answer[:-1]).startswith(row[1])
        assert [row[3:5] for row in pairs] == responses[["answer", "response"]].to_numpy().tolist()
        assert [row[2] for row in pairs] == [
            pair["corrupted"] for pair in stored["examples"] if pair["subtask"] == name
        ]
    assert shown.faults_of_layout() == []


def test_a_click_on_a_node_shows_its_edges_scores_and_attention(show, run, stored):
    shown = show(run.path / "report.html", only="circuit heads")
    shown.choose("circuit", "subtask", "2+1")
    head = next(row["node"] for row in shown.marks("circuit", "symbol") if row["node"].startswith("a1"))
    shown.click("circuit", "symbol", {"node": head})
    scores, circuits = -run.circuit("2+1").scores, {"whole task": None} | {name: name for name in run.subtasks.index}
    for kind, pattern in ("in", f"->{head}<"), ("out", f"^{head}->"):
        edges, expected = listed(shown, kind), scores[scores.index.str.contains(pattern)].sort_values(key=abs)[::-1]
        assert list(edges)[:3] == list(expected.index[:3])
        assert edges == pytest.approx(expected[list(edges)].to_dict(), rel=6e-3)
    expected = {text: -run.circuit(name).node_scores[head] for text, name in circuits.items()}
    assert listed(shown, "scores") == pytest.approx(expected, rel=6e-3)
    lit = {row["edge"] for row in shown.marks("circuit", "line") if row["is_focused"]}
    assert lit == {edge for edge in run.circuit("2+1").top(200, pruned=False).edges if head in edge}

    pairs = [pair for pair in stored["examples"] if pair["subtask"] == "2+1"]
    prompts = shown.page.locator("#circuit .attention div").all()
    assert len(prompts) == 3
    for pair, prompt in zip(pairs, prompts, strict=True):
        assert prompt.text_content().replace("↵", "") == "".join(pair["tokens"])
        assert prompt.locator("[style]").count() == len(pair["attention"][head])
        position, percent = pair["attention"][head][0]
        prompt.locator("span").nth(position).hover()
        shown.page.mouse.move(0, 0)  # hovering may have scrolled, which hides the tooltip
        prompt.locator("span").nth(position).hover()
        assert shown.tooltip() == {"token": json.dumps(pair["tokens"][position]), "attention": f"{percent}%"}

    shown.page.click("#circuit .bars.scores >> text=1+2")
    shown.page.locator("#circuit .bars.out button").first.click()
    shown.wait()
    assert shown.chosen("heads", "subtask") == "1+2"
    assert shown.chosen("circuit", "focus") == re.split("->|<", next(iter(edges_out(run, "1+2", head))))[1]


def edges_out(run, subtask, node):
    scores = run.circuit(subtask).scores
    return scores[scores.index.str.startswith(f"{node}->")].sort_values(key=abs, ascending=False).index


def test_a_search_finds_a_node_or_an_edge_or_says_that_there_is_none(show, run, stored):
    shown, edge = show(run.path / "report.html", only="circuit heads"), stored["top_edges"][70]["edge"]
    shown.choose("circuit", "focus", edge)
    assert [row["edge"] for row in shown.marks("circuit", "line") if row["is_focused"]][:1] == [edge]
    expected = {"whole task": -run.circuit().scores[edge]} | {
        s: -run.circuit(s).scores[edge] for s in run.subtasks.index
    }
    assert listed(shown, "scores") == pytest.approx(expected, rel=6e-3)
    shown.choose("circuit", "focus", " A2.H3 ")
    assert shown.page.inner_text("#circuit h3") == "a2.h3 head 3 of layer 2"
    shown.choose("circuit", "focus", "a2.")
    assert shown.page.locator("#circuit .details button").all_text_contents()[:4] == [f"a2.h{i}" for i in range(4)]
    shown.choose("circuit", "focus", "a9.h9")
    assert "No node is called a9.h9." in shown.page.inner_text("#circuit .details")
    assert not any(row["has_focus"] for row in shown.marks("circuit", "line"))
    shown.click("heads", "rect", {"node": "m1"})
    assert shown.page.inner_text("#circuit h3") == "m1 the MLP of layer 1"
    shown.page.locator("#circuit .chart svg").click(position={"x": 3, "y": 3})
    shown.wait()
    assert shown.chosen("circuit", "focus") == ""


def test_a_run_from_format_1_says_why_it_shows_no_attention(show):
    shown = show(json.loads((FORMAT_1 / "stability/summary.json").read_text()))
    shown.choose("circuit", "focus", "a0.h0")
    assert "was stored without what its heads attend to" in shown.page.inner_text("#circuit .attention")
    assert len(listed(shown, "scores")) == 5 and len(shown.table("Sample responses")) == 4


def test_captions_explain_the_names_and_the_scores_of_this_run(show, run):
    shown = show(run.path / "report.html", only="heads")
    drawing = shown.page.inner_text("#circuit .caption")
    assert re.search(r"a(\d)\.h(\d) is head \2 of layer \1 and m\1 is the MLP of layer \1", drawing)
    scores = shown.page.locator("section", has=shown.page.get_by_role("heading", name="Top edges")).inner_text()
    assert "logit-diff is the logit of the right answer" in scores and "shown above zero" in scores


def test_a_caption_names_only_the_kinds_of_node_that_the_model_has():
    assert "MLP" not in names_key(transformer_graph(2, 2, 8, mlps=False))


def test_the_text_has_no_backticks_nulls_or_negative_zeros(show, run):
    shown = show(run.path / "report.html", only="similarity")
    assert "`" not in "".join(shown.page.locator(".lead, li, .caption").all_text_contents())
    assert "run.responses" in shown.page.locator("code").all_text_contents()
    tooltip = shown.hover("similarity", "rect", {"row": "1+1", "column": "1+1"})
    assert tooltip["verdict"] == "noise ceiling" and not {"corrected", "p"} & set(tooltip)
    assert format_number(-0.004, ".0%") == "0%" and format_number(-0.006, ".0%") == "-1%"
    assert format_interval(Interval(value=-0.001, low=-0.004, high=0.2)) == "0.00 (0.00 to 0.20)"


def test_a_circuit_in_a_notebook_draws_what_the_report_does(show, run, tmp_path):
    def drawn(shown):
        paths = (
            "all => all.map(p => [p.__data__.datum.edge, ['d', 'stroke', 'stroke-width'].map(a => p.getAttribute(a))])"
        )
        found = shown.page.eval_on_selector_all("#circuit .mark-line.role-mark > *", paths)
        # Between its ends, an edge also goes round the nodes of a page's other circuits.
        return {edge: [re.sub("L.*L", "L", path), *rest] for edge, (path, *rest) in found}

    def in_notebook(circuit):
        (tmp_path / "cell.html").write_text(circuit.draw()._repr_html_(), encoding="utf-8")
        return show(tmp_path / "cell.html")

    page, soft = show(run.path / "report.html", only="circuit"), run.circuit("1+2")
    page.choose("circuit", "subtask", "1+2")
    assert len(drawn(page)) == 50
    assert drawn(in_notebook(soft)) == drawn(page) == drawn(in_notebook(soft.top(50, pruned=False)))
    unscored = in_notebook(soft.top(60) | run.circuit().top(0))  # a union of two circuits has no scores
    assert set(drawn(unscored)) == set(soft.top(60).edges)
    assert drawn(in_notebook(soft.top(0))) == {}
    soft.top(30).draw().save(tmp_path / "hard.svg")
    assert "logits" in (tmp_path / "hard.svg").read_text()
    assert soft.top(30).draw().data["edges"].set_index("edge")["score"].to_dict() == pytest.approx(
        (-soft.scores[soft.top(30).edges]).to_dict(), rel=1e-3
    )


def test_a_node_is_described_for_the_chosen_subtask(show, saved, tmp_path):
    options = {"digits": 2, "n": 8, "shots": 1, "knockouts": False, "accuracy_n": 0, "progress": False}
    run = edgewise.stability("addition", saved("llama", layers=1), out=tmp_path, **options)
    shown = show(run.path / "report.html", width=1280)
    shown.choose("circuit", "subtask", "2+1")
    nodes = [row[1] for row in shown.table("What the largest nodes do")]
    head = next(node for node in nodes if node.startswith("a"))
    shown.click("heads", "rect", {"node": head})
    described = run.describe(head, "2+1")
    assert shown.page.inner_text("#circuit p.role") == repr(described) != repr(run.describe(head, "1+1"))
    listed = [name for name, _, _ in shown.rows("#circuit .bars.role")]
    assert listed[: len(described.promotes)] == list(map(repr, described.promotes.index))
