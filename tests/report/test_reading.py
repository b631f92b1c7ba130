"""A page as a new reader meets it: its first screen, its terms, and what comes into view after a click."""

import re
from dataclasses import replace

import numpy as np
import pytest

import edgewise
from benchmarks.census.tiny_models import tiny_model
from benchmarks.ground_truth import planted
from benchmarks.report import SMALL, simulated_summary
from benchmarks.stats import addition_study
from edgewise.circuits.soft import Blocks
from edgewise.findings.circuit import accuracy_findings
from edgewise.stats.results import SubtaskRow
from edgewise.stats.subtasks import SubtaskScores
from tests import tiny

NAMES = ["a", "b", "capitals in a long frame", "copying the country's name"]
ROWS = [
    {"clean": f"{a}x=", "answer": "1", "corrupted": f"{z}x=", "wrong_answer": "2"}
    for a, z in zip("abcd", "efgh", strict=True)
]
IN_VIEW = (
    "(each) => { const box = each.getBoundingClientRect(); return box.top >= -1 && box.bottom <= innerHeight + 1; }"
)


@pytest.fixture(scope="module")
def run():
    model, tokenizer = planted.model()
    return edgewise.stability(planted.task(), model, tokenizer=tokenizer, positions=True, progress=False)


@pytest.fixture(scope="module")
def named():
    subtasks = [replace(each, name=name) for each, name in zip(addition_study(SMALL, digits=2), NAMES, strict=True)]
    return simulated_summary(subtasks)


def on_a_laptop(show, source, width=1280, **more):
    shown = show(source, width=width, **more)
    shown.page.set_viewport_size({"width": width, "height": 800})
    return shown


def in_view(shown, selector):
    return shown.page.locator(selector).first.evaluate(IN_VIEW)


def number(text):
    return float(text.replace("−", "-").removesuffix("%"))


def test_the_first_screen_has_the_verdict_and_its_figure_and_no_finding_is_lost(show, run):
    shown = on_a_laptop(show, run.summary, only="dissociation")
    leading = shown.page.locator(".lead, header > ul > li").all_text_contents()
    assert leading[0] == run.findings[0] and 1 < len(leading) <= 5 < len(run.findings)
    assert in_view(shown, "header") and in_view(shown, "#dissociation .chart svg")
    on_the_page = shown.page.locator(".lead, li").all_text_contents()
    assert [on_the_page.count(each.replace("`", "")) for each in run.findings] == [1] * len(run.findings)
    assert "Stability over 3 subtasks is" in shown.page.inner_text("#similarity > ul")


def test_low_accuracy_stands_by_a_circuits_answer(show, saved):
    run = edgewise.circuit(ROWS, saved("gpt2"), steps=1, progress=False)
    shown = on_a_laptop(show, run.summary, only="circuit")
    assert "Accuracy is under 10%" in shown.page.inner_text("header .notices")
    assert in_view(shown, "header") and in_view(shown, "#circuit .chart svg")


def test_no_notice_that_qualifies_the_answer_is_cut_off(show, run):
    notices = [f"Notice {i} is long enough to take a second line in the box beside the figure." for i in range(6)]
    box = on_a_laptop(show, run.summary | {"notices": notices}, only="dissociation").page.locator("header .notices")
    assert box.locator("li").all_text_contents() == notices
    assert box.evaluate("box => box.scrollHeight <= box.clientHeight")


def test_a_subtask_that_the_model_mostly_fails_is_named():
    rows = [{"name": name, "accuracy": accuracy} for name, accuracy in (("able", 0.9), ("poor", 0.3), ("none", 0.0))]
    (finding,) = accuracy_findings([SubtaskRow.model_construct(**row) for row in rows])
    assert finding.startswith("Accuracy is low in poor (30%), so")


def test_a_term_is_defined_by_the_pointer_and_by_the_keyboard(show, run):
    page = on_a_laptop(show, run.summary, only="dissociation").page
    page.locator("#dissociation .caption dfn", has_text="damage").hover()
    assert page.inner_text("#tooltip").startswith("Damage is how far")
    page.mouse.move(0, 0)
    assert page.locator("#tooltip").is_hidden()
    page.keyboard.press("Tab")
    page.wait_for_selector("#tooltip:not([hidden])")
    assert page.inner_text(":focus") == "Knocking out" and page.inner_text("#tooltip").startswith("A knockout ablates")


def test_after_a_click_on_longer_names_every_chart_is_as_a_new_page_draws_it(show, named):
    figures = "dissociation similarity edge-differences overlay"
    shown = on_a_laptop(show, named, only=figures, fragment="#first=a&second=b")
    shown.click("similarity", "rect", {"row": NAMES[2], "column": NAMES[3]})
    assert shown.faults_of_layout() == [] and f"larger share in {NAMES[2]}" in " ".join(shown.texts("overlay"))
    fresh = on_a_laptop(show, named, only=figures, fragment=shown.page.evaluate("location.hash"))

    def places(each, figure):
        return re.findall(r'transform="[^"]*"', each.svg(figure))

    assert all(
        places(shown, figure) == places(fresh, figure) for figure in ("dissociation", "edge-differences", "overlay")
    )
    assert shown.download("edge-differences", "PNG") == fresh.download("edge-differences", "PNG")


@pytest.mark.parametrize("width", [1280, 800])
def test_a_click_on_a_pair_or_a_head_brings_its_result_into_view(show, named, width):
    shown = on_a_laptop(show, named, width, only="similarity edge-differences head-differences overlay circuit")
    for pair in NAMES[1:3], NAMES[::3]:
        shown.click("similarity", "rect", dict(zip(("row", "column"), pair, strict=True)))
        assert in_view(shown, "#edge-differences .chart svg")
        cells = [cell for cell in shown.marks("head-differences", "rect") if ".h" in cell.get("node", "")]
        for side, (own, other) in enumerate(["ab", "ba"]):
            head = max(cells, key=lambda cell: abs(cell[own]) - abs(cell[other]))["node"]
            shown.click("head-differences", "rect", {"node": head})
            assert in_view(shown, "#circuit h3") and shown.page.inner_text("#circuit h3").startswith(head)
            assert shown.chosen("circuit", "subtask") == pair[side]
            assert head in {row["node"] for row in shown.marks("circuit", "symbol")}
            assert [shown.chosen("overlay", control) for control in ("first", "second")] == pair


def test_the_overlays_colour_and_tooltip_agree_where_one_circuits_scores_are_far_smaller(show):
    scores = np.random.default_rng(0).uniform(0, 1e-4, (2, 4, SMALL.n_edges)).astype(np.float32)
    scores[:, :, SMALL.edge_numbers(["a0.h0->m1", "m2->logits"])] = np.array([[1, 9], [0.05, 0.05]])[:, None]
    scores[1] /= 10
    subtasks = [SubtaskScores(name, Blocks(x, np.ones(4, int))) for name, x in zip("AB", scores, strict=True)]
    shown = show(simulated_summary(subtasks), only="overlay")
    shown.choose("overlay", "shown", "5")
    tooltip = shown.hover("overlay", "line", {"edge": "a0.h0->m1"}, 0.4)
    stroke = shown.page.get_attribute("#overlay [data-hovered]", "stroke")
    assert (stroke, tooltip["colour"]) == ("#e69f00", "larger share in B")
    assert number(tooltip["share in B"]) > 2 * number(tooltip["share in A"])
    assert number(tooltip["score in B"]) < number(tooltip["score in A"]) and "the scores of A are" in tooltip["note"]


def test_similarity_and_share_each_have_one_meaning(show, run):
    shown = show(run.summary, only="similarity head-differences position-differences families")
    for scale, table in ("similarity", run.similarity), ("likeness", run.shared):
        shown.choose("similarity", "raw", scale)
        assert {"likeness", "similarity"} & set(shown.texts("similarity")) == {scale}
        tooltip = shown.hover("similarity", "rect", {"row": "A", "column": "C"})
        assert number(tooltip[scale]) == pytest.approx(table.loc["A", "C"], abs=1e-3)
    assert number(shown.hover("families", "rule", {"a": "A", "b": "B"})["likeness"]) == round(
        run.shared.loc["A", "B"], 2
    )

    model, tokenizer = planted.model()  # under eap-ig, a node's scores at its positions add up to its score
    options = {"method": "eap-ig", "n": 8, "knockouts": False, "accuracy_n": 0, "progress": False}
    added = edgewise.stability(planted.task(), model, tokenizer=tokenizer, positions=True, **options)
    shown = show(added.summary, only="head-differences position-differences")
    shown.choose("head-differences", "second", "C")
    whole = {cell["node"]: cell["b"] for cell in shown.marks("head-differences", "rect") if "node" in cell}
    cells = [cell for cell in shown.marks("position-differences", "rect") if cell.get("node") in whole]
    sums = {cell["node"]: sum(each["b"] for each in cells if each["node"] == cell["node"]) for cell in cells}
    assert max(map(abs, sums.values())) > 0.05 and sums == pytest.approx({node: whole[node] for node in sums}, abs=1e-3)


def test_a_page_by_position_shows_its_spans_and_finds_any_node(show, saved, monkeypatch):
    monkeypatch.setattr("edgewise.stats.top_edges.SHOWN_NODES", 5)
    options = {"n": 2, "method": "eap", "metric": "logit-diff", "accuracy_n": 0, "progress": False}
    run = edgewise.circuit("ioi", saved("gpt2", layers=2), positions=True, **options)
    shown, expected = on_a_laptop(show, run.summary, only="positions circuit"), -run.position_scores()
    spans = dict(
        shown.page.eval_on_selector_all(
            "#positions ruby", "all => all.map(r => [r.lastChild.textContent, r.firstChild.textContent])"
        )
    )
    assert spans["S1"] == spans["S2"] != spans["IO"] and spans["IO"].strip().istitle()
    caption = shown.page.inner_text("#positions .caption")
    assert "5 of 11 nodes" in caption and "IO is the indirect object" in caption

    fills = "all => all.map(cell => [Math.abs(cell.__data__.datum.score), cell.getAttribute('fill')])"
    cells = shown.page.eval_on_selector_all("#positions .mark-rect.role-mark > *", fills)
    limit = expected.filter(like=".h", axis=0).abs().max().max()
    small = [fill for score, fill in cells if 0.05 * limit < score < 0.2 * limit]
    assert small and all(min(map(int, re.findall(r"\d+", fill))) < 215 for fill in small)  # not nearly white

    def drawn():
        return {(c["node"], c["position"]): c["score"] for c in shown.marks("positions", "rect") if "position" in c}

    hidden = set(expected.index) - {node for node, _ in drawn()}
    assert len(hidden) == 6
    for node in sorted(hidden)[:2]:
        shown.choose("positions", "focus", node)
        found = [score for (name, _), score in drawn().items() if name == node]
        assert found == pytest.approx(list(expected.loc[node]), rel=2e-3) and node in shown.texts("positions")
    shown.click("positions", "rect", {"node": node})
    assert in_view(shown, "#circuit h3")


@pytest.mark.parametrize(
    ("family", "node", "kind", "label"),
    [("mixtral", "m1", "mixture of experts", "experts"), ("mamba", "s1", "state-space mixer", "state space")],
)
def test_a_node_is_called_what_it_is(show, family, node, kind, label):
    run = edgewise.circuit(ROWS, tiny_model(family), tokenizer=tiny.tokenizer(), steps=1, progress=False)
    shown = show(run.summary)
    shown.click("heads", "rect", {"node": node})
    assert shown.page.inner_text("#circuit h3") == f"{node} the {kind} of layer 1"
    assert kind in shown.page.inner_text("#circuit .caption") and "MLP" not in shown.page.inner_text(
        "#circuit .caption"
    )
    for figure in "circuit", "heads":
        assert label in shown.texts(figure) and ("head" in shown.texts(figure)) == (family == "mixtral")
    assert shown.faults_of_layout() == []
