"""A study of more subtasks than the page can show every pair of."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.report import SMALL, simulated_summary
from benchmarks.stats import addition_study
from edgewise.report.contents import sections
from edgewise.report.figures import Figure
from edgewise.report.page import Chart
from edgewise.stats.top_edges import differences
from edgewise.store.evaluations import Transfer

SUBTASKS = {each.name: replace(each, labels={}) for each in addition_study(SMALL, digits=9)[:67]}
NUMBERS = {name: number for number, name in enumerate(SUBTASKS)}


@pytest.fixture(scope="module")
def many():
    kept = np.random.default_rng(0).random((67, 67)).tolist()
    transfer = Transfer(top=5, edges=[5] * 67, faithfulness=kept, error=kept)
    return simulated_summary(list(SUBTASKS.values())).model_copy(update={"transfer": transfer})


def test_the_summary_has_every_pairs_figures_and_only_some_pairs_edges(many):
    tested = {tuple(sorted(map(NUMBERS.get, test.names))) for test in many.knockouts}
    detailed = {(NUMBERS[each.a], NUMBERS[each.b]) for each in many.differences}
    assert {(pair.a, pair.b) for pair in many.side_by_side.pairs} == tested | detailed
    few = simulated_summary([SUBTASKS["1+1"], SUBTASKS["8+4"]])
    for key in "similarity", "similarity_low", "similarity_high", "corrected", "p_values":
        assert getattr(many, key)[0][66] == pytest.approx(getattr(few, key)[0][1], rel=1e-3)
    scales = many.side_by_side.scales
    assert (scales[0][66], scales[66][0]) == pytest.approx(few.side_by_side.pairs[0].scales, rel=1e-3)


def test_the_page_leads_from_the_map_to_any_pair(show, many, monkeypatch):
    monkeypatch.setattr("edgewise.report.page._MOST_PLAIN_BYTES", 0)
    shown = show(many, width=1280)
    assert len(shown.page.query_selector_all(".role-mark > *")) < 2 * 67**2

    tile = next(row for row in shown.marks("similarity", "rect") if (row.get("_top"), row.get("_left")) == (66, 2))
    shown.click("similarity", "rect", {"_top": 66, "_left": 2})
    cells = [row for row in shown.marks("similarity", "rect") if "_down" in row]
    for cell in cells:
        assert cell["raw"] == pytest.approx(many.similarity[NUMBERS[cell["row"]]][NUMBERS[cell["column"]]], abs=6e-4)
    inside = {(c["row"], c["column"]): c["raw"] for c in cells if c["_down"] == 2 and c["_across"] in (2, 3)}
    assert len(inside) == 2 and tile["raw"] == pytest.approx(np.mean([*inside.values()]), abs=1e-3)
    assert {cell[side] for cell in cells for side in ("row", "column")} < set(shown.texts("similarity"))
    saved = shown.download("similarity", "close-up CSV")
    assert len(saved) == len({(cell["row"], cell["column"]) for cell in cells}) and saved["row family"].notna().all()
    assert len(shown.download("transfer", "tiles CSV").dropna()) == 34**2
    for cell in (row for row in shown.marks("transfer", "rect") if "_down" in row):
        expected = many.transfer.faithfulness[NUMBERS[cell["circuit_of"]]][NUMBERS[cell["run_on"]]]
        assert cell["faithfulness"] == pytest.approx(expected, abs=6e-4)

    listed = {frozenset((pair.a, pair.b)) for pair in many.side_by_side.pairs}
    a, b = next((cell["row"], cell["column"]) for cell in cells if {cell["_i"], cell["_j"]} not in listed)
    shown.click("similarity", "rect", {"row": a, "column": b})
    assert "Not listed for this pair." in shown.texts("edge-differences")
    drawn = {row["node"]: row["difference"] for row in shown.marks("head-differences", "rect") if "node" in row}
    gaps = differences(SUBTASKS[a], SUBTASKS[b], SMALL).heads
    assert [drawn[gap.name] for gap in gaps] == pytest.approx([gap.difference for gap in gaps], abs=5e-4)

    shown.click("dissociation", "symbol", {"place": 66})
    chosen = {shown.chosen("dissociation", control) for control in ("first", "second")}
    assert [many.verdict_of(test) for test in many.knockouts if {*test.names} == chosen] == ["alike"]
    assert any("edge" in row for row in shown.marks("edge-differences", "rule"))


def test_a_charts_data_still_has_every_pair(many):
    charts = {figure.name: Chart(figure) for figure in sections(many) if isinstance(figure, Figure)}
    cells = charts["similarity"].data["cells"].set_index(["row", "column"])
    assert len(cells) == len(charts["transfer"].data["cells"]) == 67**2
    assert cells.loc[("1+1", "8+4"), "raw_low"] == many.similarity_low[0][66]
