"""What a reader sees first on the pages of compare, track, train and discover, and what is saved from them."""

import re
from xml.etree import ElementTree

import edgewise
from benchmarks.report import simulated_summary
from edgewise.report.style import ORANGE
from tests import tiny
from tests.formation.small import train
from tests.report.test_pairs import SUBTASKS
from tests.studies.test_discover import discover, rows
from tests.tracked import SMALL, without_head


def opening(shown):
    """The lead and its findings, once they and the first chart are known to be in a window of 1280 × 800."""
    for part in "header", ".chart svg":
        box = shown.page.locator(part).first.bounding_box()
        assert box["y"] + box["height"] <= 800 and box["x"] + box["width"] <= 1280, part
    findings = shown.page.locator("header > .lead, header > ul > li").all_text_contents()
    assert len(findings) <= 5 and not shown.faults_of_layout()
    return " ".join(findings)


def words_in(svg):
    return " ".join(ElementTree.fromstring(svg).itertext())


def test_a_comparison_opens_with_what_was_compared_the_heads_at_zero_and_the_total(show, tmp_path):
    model, runs = tiny.hugging_face("llama", layers=2), {}
    for name, each in ("whole", model), ("cut", without_head(without_head(model, "a1.h2"), "a0.h1")):
        each.save_pretrained(tmp_path / f"{name}-model")
        runs[name] = edgewise.circuit("addition", tmp_path / f"{name}-model", tokenizer=tiny.tokenizer(), **SMALL)
    shown = show(edgewise.compare(runs).summary, 1280, only="head-differences")
    text, (before, after) = opening(shown), (run.circuit().node_scores.abs() for run in runs.values())
    assert "The model is whole-model in whole, and cut-model in cut. The task is addition. The method is fisher" in text
    assert "In cut, 2 heads fell to zero: {} and {}.".format(*before[["a1.h2", "a0.h1"]].nlargest().index) in text
    change = after.sum() / before.sum() - 1
    assert f"from {before.sum():.3g} in whole to {after.sum():.3g} in cut ({change:+.0%})" in text
    assert {row["node"] for row in shown.marks("head-differences", "symbol")} == {"a1.h2", "a0.h1"}
    assert "Accuracy is low in every run" in shown.page.inner_text("header .notices")

    backward = edgewise.compare(dict(reversed(runs.items())))
    assert "In cut, 2 heads fell to zero" in backward.findings[0]
    assert "zero" not in " ".join(edgewise.compare([runs["cut"], runs["cut"]]).findings)


def test_train_and_track_mark_where_the_scores_settled_and_say_why_they_differ(show, tmp_path):
    trained = train(out=tmp_path / "run", m=2, steps=60, checkpoints=[0, 10, 30, 58], n=8, learning_rate=0.01)
    by_fisher, exactly = (
        edgewise.track("dyck", checkpoints=trained.path, method=method, n=8, progress=False)
        for method in ("fisher", "exact")
    )
    steps = []
    for result, method in (trained, "exact"), (exactly, "exact"), (by_fisher, "fisher"):
        shown = show(result.summary, 1280, only="course")
        steps.append(int(re.search(rf"The {method} scores had settled by step.(\d+)", opening(shown))[1]))
        assert {row["step"] for row in shown.marks("course", "rule")} == {steps[-1]}
        assert f"settled by {steps[-1]}" in words_in(shown.download("course", "SVG"))
    assert steps[0] == steps[1] != steps[2]
    assert f"train gave step {steps[0]} for these checkpoints" in opening(shown)
    assert "--method exact --n 8" in opening(shown) and "`train`" not in " ".join(exactly.findings)


def test_the_groups_have_one_size_and_the_map_saves_its_points(show):
    table = rows(n=20)
    found = discover([*table, *table[:3]])
    shown, points = show(found.summary, 1280, only="examples"), found.summary["map"]["points"]
    assert "2 groups, of 40 and 20 examples" in opening(shown)
    assert [row[1] for row in shown.table("Groups")] == ["40", "20"]
    assert sum(int(row[2]) for row in shown.table("Groups")) == 63

    columns = ["row", "prompt", "answer", "group", "graded", "half"]
    assert list(shown.download("examples", "CSV")) == [*columns, "x", "y", "chosen colour by"]
    shown.choose("examples", "colouring", "column kind")
    saved = shown.download("examples", "CSV").set_index("row")
    expected = {point["row"]: [point["group"], *point["values"], point["x"], point["y"]] for point in points}
    assert saved[["group", "column kind", "x", "y"]].T.to_dict("list") == expected


def test_the_families_and_the_matrix_are_saved_with_their_members_a_key_and_no_selection(show):
    study = simulated_summary(list(SUBTASKS.values())).model_copy(update={"title": "Sums / on a Model"})
    shown = show(study, 1280, only="similarity families")
    shown.click("similarity", "rect", {"row": "1+2", "column": "2+1"})
    for alpha in "0.4", "0.75":
        shown.choose("families", "alpha", alpha)
        families = {name: int(row[0]) for row in shown.table("Families") for name in row[1].split("; ")}
        saved = shown.download("families", "CSV")
        assert list(saved) == ["subtask", "family", "chosen α"]
        assert saved.set_index("subtask")["family"].to_dict() == families and len(saved) == 9
        cells = shown.download("similarity", "CSV")
        assert len(cells) == 81
        assert all(cells[side].map(families).equals(cells[f"{side} family"]) for side in ("row", "column"))

    assert shown.saved("families", "CSV").suggested_filename == "sums-on-a-model-families.csv"
    picture = shown.saved("similarity", "SVG")
    svg = picture.path().read_text(encoding="utf-8")
    assert picture.suggested_filename == "sums-on-a-model-similarity.svg"
    assert f'stroke="{ORANGE}"' in shown.svg("similarity") and ORANGE not in svg
    assert "Sums / on a Model" in words_in(svg) and "Click" not in svg
    assert shown.page.inner_text("#similarity .caption").partition(". ")[0] in words_in(svg)
    assert "a coloured arc is a family" in words_in(shown.download("families", "SVG"))
