import pytest

import edgewise
from benchmarks.ground_truth import planted


@pytest.fixture(scope="module")
def run():
    model, tokenizer = planted.model()
    options = {"n": 20, "method": "eap-ig", "metric": "logit-diff", "accuracy_n": 0, "progress": False}
    return edgewise.stability(planted.task(), model, tokenizer=tokenizer, positions=True, **options)


def number(text):
    return float(text.replace("−", "-").removesuffix("%"))


def test_the_page_shows_each_subtasks_nodes_by_position(run, show):
    shown = show(run.summary)
    assert shown.faults_of_layout() == []
    shown.choose("positions", "subtask", "C")
    assert shown.chosen("circuit", "subtask") == "C"
    expected = -run.position_scores("C")  # under logit-diff, a node that helps is stored below zero
    cells = shown.marks("positions", "rect")
    assert len(cells) == expected.size
    for cell in cells:
        assert cell["score"] == pytest.approx(expected.loc[cell["node"], cell["position"].split()[0]], rel=1e-3)
    tooltip = shown.hover("positions", "rect", {"node": "a1.h3", "position": "−1"}, 0.1)
    assert number(tooltip["score"]) == pytest.approx(expected.loc["a1.h3", "−1"], rel=1e-2)


def test_the_page_shows_where_two_subtasks_differ(run, show):
    shown = show(run.summary)
    shown.choose("position-differences", "first", "C")
    shown.choose("position-differences", "second", "B")
    totals = run.summary["side_by_side"]["pairs"][2]["scales"]  # those of B and C
    c, b = (-run.position_scores(name) / total for name, total in zip("CB", totals[::-1], strict=True))
    cells = shown.marks("position-differences", "rect")
    assert len(cells) == c.size
    for cell in cells:
        assert cell["difference"] == pytest.approx((c - b).loc[cell["node"], cell["position"].split()[0]], abs=2e-4)
    assert abs((c - b).loc["input", "−3"]) > 0.2  # only C reads the third symbol


def test_the_figures_data_is_named(run):
    table = run.charts["positions"].data["cells"].set_index(["subtask", "node", "position"])
    assert table.loc[("C", "a1.h3", "−1"), "score"] == pytest.approx(-run.position_scores("C").loc["a1.h3", "−1"], 1e-3)
    gaps = run.charts["position-differences"].data["cells"]
    assert list(gaps) == ["first", "second", "node", "position", "difference"]
    assert set(zip(gaps["first"], gaps["second"], strict=True)) == {("A", "B"), ("A", "C"), ("B", "C")}
