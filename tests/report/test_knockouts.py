"""The evidence for a pair's verdict, as the page shows it."""

from collections import Counter

import pytest

import edgewise
from benchmarks.ground_truth import planted


@pytest.fixture(scope="module")
def run():
    model, tokenizer = planted.model()
    return edgewise.stability(planted.task(), model, tokenizer=tokenizer, progress=False)


def test_a_click_on_a_pair_shows_its_knockouts_and_its_two_sets(show, run):
    shown = show(run.summary, only="dissociation own-edges")
    assert shown.page.inner_text(".lead") == run.findings[0] and shown.figures[0] == "dissociation"
    for a, b in ("C", "B"), ("A", "B"):
        shown.click("dissociation", "rect", {"row": a, "column": b})
        cells = {(row["set"], row["on"]): row["damage"] for row in shown.marks("dissociation", "rect") if "set" in row}
        damage = run.knockouts.set_index(["edges_of", "against", "control", "subtask"])["damage"]
        expected = {(0, 0): (a, b, False, a), (0, 1): (a, b, False, b), (1, 0): (b, a, False, a)}
        expected |= {(1, 1): (b, a, False, b), (2, 0): (a, b, True, a), (2, 1): (b, a, True, b)}
        assert cells == pytest.approx({cell: damage[row] for cell, row in expected.items()}, rel=1e-3)

        for own, other in (a, b), (b, a):
            number, edges = "ABC".index(own), run.specific(own, other).edges
            assert {row["edge"] for row in shown.marks("own-edges", "text") if row["a"] == number} == set(edges)
            ends = Counter(end.partition("<")[0] for edge in edges for end in edge.split("->"))
            drawn = {row["node"]: row["edges"] for row in shown.marks("own-edges", "rect") if row["a"] == number}
            assert drawn == {node: count for node, count in ends.items() if node not in ("input", "logits")}
        assert not shown.faults_of_layout()


def test_the_figures_data_are_the_runs_own_tables(run):
    assert run.charts["dissociation"].data["knockouts"].equals(run.knockouts)
    edges = run.charts["own-edges"].data["edges"].query("edges_of == 'B' and against == 'C'")["edge"]
    assert set(edges) == set(run.specific("B", "C").edges)
    assert run.tables["Groups"]["group"].tolist() == [1, 1, 2]
