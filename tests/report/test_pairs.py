"""Choosing a pair or an α with the pointer, and what the page then shows, saves and puts in its address."""

import struct
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.report import SMALL, simulated_summary
from benchmarks.stats import addition_study
from edgewise.circuits.soft import Blocks
from edgewise.options.groups import AnalysisOptions
from edgewise.report.contents import sections
from edgewise.report.figures import Figure
from edgewise.report.page import Chart
from edgewise.stats.subtasks import SubtaskScores
from edgewise.stats.top_edges import differences
from tests.stats.studied import studied

SUBTASKS = {subtask.name: subtask for subtask in addition_study(SMALL, digits=3)}
NUMBERS = {name: number for number, name in enumerate(SUBTASKS)}
SCORES = {name: dict(zip(SMALL.edge_names(), each.blocks.mean(), strict=True)) for name, each in SUBTASKS.items()}


@pytest.fixture(scope="module")
def planted():
    return simulated_summary(list(SUBTASKS.values()))


def number(text):
    return float(text.replace("−", "-").removesuffix("%")) / (100 if text.endswith("%") else 1)


def test_a_click_on_a_cell_shows_where_that_pair_differs(show, planted):
    shown = show(planted, width=1280, only="similarity edge-differences head-differences overlay")
    for a, b in ("1+2", "3+3"), ("3+1", "2+1"), ("3+3", "1+1"):
        shown.click("similarity", "rect", {"row": a, "column": b})
        expected = differences(SUBTASKS[a], SUBTASKS[b], SMALL, count=99)
        gaps = {row["edge"]: row["difference"] for row in shown.marks("edge-differences", "rule") if "edge" in row}
        assert gaps == pytest.approx({gap.name: gap.difference for gap in expected.edges[:10]}, abs=1e-4)
        labels = shown.page.locator("#edge-differences .role-axis-label text", has_text="->").all()
        from_the_top = [label.text_content() for label in sorted(labels, key=lambda each: each.bounding_box()["y"])]
        assert from_the_top == [gap.name for gap in expected.edges[:10]]

        rects = shown.marks("head-differences", "rect")
        drawn = {row["node"]: row["difference"] for row in rects if "node" in row}
        bars = {f"{row['part'][0].lower()}{row['layer']}": row["difference"] for row in rects if "part" in row}
        layers = {gap.name: gap.difference for gap in expected.layers if gap.name != "input"}
        assert len(layers) == 8 and bars == pytest.approx(layers, abs=5e-4)
        nodes = {
            gap.name: gap.difference for gap in (*expected.heads, *expected.layers) if gap.name in SMALL.sources[1:]
        }
        assert drawn == pytest.approx(nodes, abs=5e-4)

        edges = {row["edge"]: row for row in shown.marks("overlay", "line")}
        tops = (sorted(SCORES[name], key=lambda edge: -abs(SCORES[name][edge]))[:40] for name in (a, b))
        assert set(edges) == set().union(*tops)
        for side, name in ("a", a), ("b", b):
            assert {e: edges[e][side] for e in edges} == pytest.approx({e: SCORES[name][e] for e in edges}, rel=1e-3)
    shown.choose("overlay", "second", "3+3")
    assert "Choose two different circuits." in shown.texts("edge-differences")


@pytest.mark.parametrize("has_table", [True, False], ids=["new", "stored without the table of edges"])
def test_the_overlay_draws_a_difference_with_both_scores(show, has_table):
    cases = {
        "a0.h0->m1": (0.33, -0.04),
        "a1.h2->a3.h0<k>": (0.01, 0.3),
        "m0->m3": (0.2, 0.25),
        "m2->logits": (0.2, -0.15),
    }
    scores = np.random.default_rng(0).normal(0, 1e-4, (2, 4, SMALL.n_edges)).astype(np.float32)
    scores[:, :, SMALL.edge_numbers(cases)] = np.transpose(list(cases.values()))[:, None]
    summary = simulated_summary(
        [SubtaskScores(n, Blocks(x, np.ones(4, int))) for n, x in zip("AB", scores, strict=True)]
    )
    stored = summary.to_json()
    if not has_table:
        del stored["side_by_side"]["edge_table"]
    shown = show(stored, only="overlay")
    shown.choose("overlay", "shown", "5")
    whose = {row["edge"]: row["whose"] for row in shown.marks("overlay", "line")}
    assert [whose[edge] for edge in cases] == [0, 1, 2, 3]
    assert {"larger share in A", "larger share in B", "alike", "opposite signs"} < set(shown.texts("overlay"))
    for edge, both in cases.items():
        tooltip = shown.hover("overlay", "line", {"edge": edge}, 0.4)
        assert (tooltip["edge"], number(tooltip["score in A"]), number(tooltip["score in B"])) == (edge, *both)


def test_the_map_and_the_tables_follow_alpha_in_the_networks_colours(show, planted):
    shown, counts = show(planted, only="families map"), set()
    order = [row["subtask"] for row in shown.marks("families", "symbol") if "place" in row]
    for alpha in 0.1, 0.6, 0.75, 0.9:
        shown.choose("map", "alpha", str(alpha))
        stats = studied(list(SUBTASKS.values()), SMALL, AnalysisOptions(alpha=alpha))
        counts.add(len(stats.families))
        table = shown.table("Families")
        assert [row[1].split("; ") for row in table] == [family.members for family in stats.families]
        links = [family.weakest_link for family in stats.families]
        assert [row[2] for row in table] == [f"{x.a} and {x.b}: {x.similarity:.2f}" if x else "–" for x in links]
        assert [row[3] for row in table] == [f"{f.support:.0%}" if alpha == 0.6 else "–" for f in stats.families]
        assert [int(row[-1]) for row in shown.table("Subtasks")] == [row.family + 1 for row in stats.subtasks]

        arcs = {
            name: arc["colour"] for arc in shown.marks("families", "arc") for name in order[arc["start"] : arc["end"]]
        }
        colours = {name: arcs.get(name, "#8c959f") for name in SUBTASKS}
        fills = "all => all.map(dot => [dot.__data__.datum.subtask, dot.getAttribute('fill')])"
        assert dict(shown.page.eval_on_selector_all("#map .mark-symbol.role-mark > *", fills)) == colours
        swatches = shown.page.locator("section:has(> h2:text-is('Subtasks')) tbody .swatch").all()
        assert [each.get_attribute("style")[-7:] for each in swatches] == list(colours.values())
    assert len(counts) > 2


def test_a_saved_figure_says_what_was_chosen_and_holds_what_is_drawn(show, planted):
    shown, stored = show(planted), planted.to_json()
    shown.choose("similarity", "corrected", "corrected for noise")
    shown.choose("similarity", "alpha", "0.75")
    shown.click("similarity", "rect", {"row": "2+1", "column": "3+3"})
    svg = ElementTree.fromstring(shown.download("similarity", "SVG"))
    assert "scale: corrected for noise · α: 0.75" in svg.itertext()
    assert f"{stored['corrected'][NUMBERS['2+1']][NUMBERS['3+3']]:.2f}" in svg.itertext()
    png = shown.download("similarity", "PNG")
    assert png.startswith(b"\x89PNG") and len(png) > 50_000
    assert struct.unpack(">II", png[16:24]) == (3 * int(svg.get("width")), 3 * int(svg.get("height")))

    cells = shown.download("similarity", "CSV")
    assert (
        len(cells) == 81 and set(cells["chosen scale"]) == {"corrected for noise"} and set(cells["chosen α"]) == {0.75}
    )
    for cell in cells[cells["row"] != cells["column"]].to_dict("records"):
        i, j = NUMBERS[cell["row"]], NUMBERS[cell["column"]]
        expected = [stored[key][i][j] for key in ("similarity", "similarity_low", "corrected", "p_values")]
        assert [cell["similarity"], cell["similarity, 95% from"], cell["corrected"], cell["p"]] == pytest.approx(
            expected, rel=1e-3
        )
    overlaid = shown.download("overlay", "CSV").set_index("edge")["score in 3+3"].to_dict()
    assert overlaid == pytest.approx(
        {row["edge"]: SCORES["3+3"][row["edge"]] for row in shown.marks("overlay", "line")}, rel=1e-3
    )
    for figure in shown.figures:
        assert len(shown.download(figure, shown.csv_buttons(figure)[0]).select_dtypes("number").columns), figure


def test_the_csv_files_hold_the_plotted_values_under_names(planted):
    charts = {figure.name: Chart(figure) for figure in sections(planted) if isinstance(figure, Figure)}
    expected = differences(SUBTASKS["1+2"], SUBTASKS["3+1"], SMALL)

    def of_pair(name, part, index):
        table = charts[name].data[part]
        return table[(table["first"] == "1+2") & (table["second"] == "3+1")].set_index(index)

    nodes = of_pair("head-differences", "heads", "node")["difference"]
    bars = of_pair("head-differences", "layers", ["part", "layer"])["difference"]
    layers = {gap.name: gap.difference for gap in expected.layers if gap.name != "input"}
    assert {f"{part[0].lower()}{layer}": x for (part, layer), x in bars.items()} == pytest.approx(layers, abs=5e-4)
    assert [nodes[gap.name] for gap in expected.heads] == pytest.approx(
        [g.difference for g in expected.heads], abs=2e-4
    )
    assert list(of_pair("edge-differences", "gaps", "edge").index) == [gap.name for gap in expected.edges]
    overlaid = of_pair("overlay", "edges", "edge")["second_score"].to_dict()
    assert overlaid == pytest.approx({edge: SCORES["3+1"][edge] for edge in overlaid}, rel=1e-3)
    edges = charts["circuit"].data["edges"].query("subtask == '2+2'").set_index("edge")["score"].to_dict()
    assert len(edges) == 200 and edges == pytest.approx({edge: SCORES["2+2"][edge] for edge in edges}, rel=1e-3)
    heads = charts["heads"].data["nodes"].set_index(["subtask", "node"])["score"]
    assert heads["2+2", "a1.h3"] == pytest.approx(
        sum(x for e, x in SCORES["2+2"].items() if e.startswith("a1.h3")), rel=1e-3
    )
    for name, part in ("families", "families"), ("similarity", "families"), ("map", "subtasks"):
        members = charts[name].data[part].query("alpha == 0.6").set_index("subtask")["family"]
        assert members.to_dict() == {row.name: row.family + 1 for row in planted.subtasks}
    key = charts["similarity"].to_dict()["title"]
    assert key["text"].startswith("A dot marks a pair that differs") and key["subtitle"] == "α: 0.6"
    assert charts["circuit"].to_dict()["title"]["text"] == "subtask: whole task · top edges: 50"


def test_a_reload_or_a_link_shows_the_same(show, planted):
    shown = show(planted)
    at_first = {figure: shown.texts(figure) for figure in shown.figures}
    shown.click("similarity", "rect", {"row": "2+1", "column": "3+3"})
    shown.choose("families", "alpha", "0.75")
    shown.choose("overlay", "shown", "10")
    shown.choose("circuit", "shown", "20")
    shown.choose("circuit", "subtask", "1+3")
    shown.choose("circuit", "focus", "a2.h1")

    def state(page):
        texts = {figure: sorted(page.texts(figure)) for figure in page.figures}
        return texts, page.table("Families"), page.table("Top edges"), page.page.inner_text("#circuit .details")

    chosen, fragment = state(shown), shown.page.evaluate("location.hash")
    assert "first=2%2B1&second=3%2B3&alpha=0.75" in fragment
    assert state(show(planted, fragment=fragment)) == chosen
    shown.page.reload()
    shown.wait()
    assert state(shown) == chosen
    assert [shown.chosen(figure, "shown") for figure in ("overlay", "circuit")] == ["10", "20"]

    shown.page.evaluate("location.hash = 'alpha=7&first=nobody&unknown=1'")
    shown.page.wait_for_function("location.hash == ''")
    assert state(shown)[0] == {figure: sorted(texts) for figure, texts in at_first.items()}
