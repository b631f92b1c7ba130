"""Each kind of report, driven in the browser."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

import edgewise
from benchmarks.calibration import Sampling, World
from benchmarks.ground_truth import planted as planted_model
from benchmarks.report import SMALL, simulated_summary
from benchmarks.stats import addition_study
from edgewise import Example, Subtask, Task
from edgewise.circuits.soft import Blocks, SoftCircuit
from edgewise.options.groups import AnalysisOptions
from edgewise.report.page import Chart
from edgewise.report.subtasks import similarity_figure
from edgewise.stats.families import components
from edgewise.stats.subtasks import SubtaskScores
from edgewise.store.summaries import AdditionReproduction, BooleanReproduction, ComparisonSummary, Reproduction
from tests.stats.studied import compared

NAMES = ["</script><img src=//x.invalid>", "<!--<script>\\", "a.b['c\"] + alert(1)", "__proto__"]
LABELS = ['x\\" + alert(2) + "', "y.z[0]"]


PLANTED = {subtask.name: subtask for subtask in addition_study(SMALL, digits=4)}
RECIPE = {"command": "reproduce", "title": "A recipe", "arguments": {}, "claims": [], "tables": []}


def planted_circuit(name):
    return SoftCircuit(SMALL, PLANTED[name].blocks.mean(), 1)


@pytest.fixture(scope="module")
def planted():
    return simulated_summary(list(PLANTED.values()), analysis=AnalysisOptions(contrast=("a_digits=1",)))


@pytest.fixture(scope="module")
def hostile(saved, tmp_path_factory):
    """A real run in which every text tries to be code."""

    def examples(i):
        pairs = zip("abcdef", "ghijkl", strict=True)
        return [Example(f"{i}{a} </script><!--", " x", corrupted=f"{i}{b} </script><!--") for a, b in pairs]

    labels = [dict(zip(LABELS, (name, i % 2), strict=True)) for i, name in enumerate(NAMES)]
    subtasks = [Subtask(name, examples(i), labels=labels[i]) for i, name in enumerate(NAMES)]
    options = {"n": 3, "steps": 1, "verify": 3, "transfer": True, "contrast": NAMES[:2], "progress": False}
    run = edgewise.stability(
        Task(NAMES[0], subtasks), saved("gpt2", layers=2), out=tmp_path_factory.mktemp("run"), **options
    )
    for subtask in None, NAMES[1]:
        edgewise.evaluate(run, subtask=subtask, random=2, save=True, progress=False)
    return edgewise.load(run.path)


def test_a_fisher_page_and_its_slider_go_by_shared(show):
    model, tokenizer = planted_model.model()
    run = edgewise.stability(planted_model.task(), model, tokenizer=tokenizer, method="fisher", n=12, progress=False)
    shown = show(run.summary)
    assert shown.faults_of_layout() == []
    assert shown.page.locator(".lead").inner_text().startswith("The model does not use one circuit for all 3")

    def cell(a, b):
        rows = shown.marks("similarity", "rect")
        return next(row["value"] for row in rows if (row.get("row"), row.get("column")) == (a, b))

    assert cell("B", "C") == pytest.approx(run.shared.loc["B", "C"], abs=1e-3)
    shown.choose("families", "alpha", "0.3")
    assert run.similarity.loc["B", "C"] > 0.3  # so the raw scale would join all three
    assert [(row["a"], row["b"]) for row in shown.marks("families", "rule") if "similarity" in row] == [("A", "B")]
    shown.choose("similarity", "raw", "similarity")
    assert cell("B", "C") == pytest.approx(run.similarity.loc["B", "C"], rel=1e-3)


def test_the_switch_and_the_slider_redraw_the_matrix_and_the_network(show, planted):
    shown, summary = show(planted), planted.to_json()
    names = [subtask["name"] for subtask in summary["subtasks"]]
    assert shown.figures == [
        *("dissociation", "own-edges"),
        *("similarity", "edge-differences", "head-differences", "overlay", "circuit", "heads"),
        *("families", "map", "contrast", "accuracy", "accuracy-gap", "decay"),
    ]
    assert shown.faults_of_layout() == []

    def matrix():
        cells = [cell for cell in shown.marks("similarity", "rect") if cell.get("value") is not None]
        return {(names.index(cell["row"]), names.index(cell["column"])): cell["value"] for cell in cells}

    raw = np.array(summary["similarity"])
    np.fill_diagonal(ceilings := raw.copy(), [subtask["ceiling"] for subtask in summary["subtasks"]])
    assert matrix() == pytest.approx(dict(np.ndenumerate(ceilings)), rel=1e-3)
    shown.choose("similarity", "corrected", "corrected for noise")
    corrected = {place: value for place, value in np.ndenumerate(summary["corrected"]) if value is not None}
    assert matrix() == pytest.approx(corrected, rel=1e-3)

    order = [names.index(name) for name in Chart(similarity_figure(planted)).data["cells"]["row"].unique()]
    assert [names.index(row["subtask"]) for row in shown.marks("families", "symbol") if "place" in row] == order
    counts = set()
    for alpha in 0.1, 0.6, 0.75, 0.9:
        shown.choose("families", "alpha", str(alpha))
        labels = components(raw, alpha)
        expected = {frozenset(np.flatnonzero(labels == label)) for label in labels if sum(labels == label) > 1}
        for spans in shown.marks("families", "arc"), [box for box in shown.marks("similarity", "rect") if "end" in box]:
            assert {frozenset(order[span["start"] : span["end"]]) for span in spans} == expected
        assert sum("similarity" in row for row in shown.marks("families", "rule")) == np.triu(raw >= alpha, 1).sum()
        assert [row["families"] for row in shown.marks("families", "text") if "alpha" in row] == [labels.max() + 1]
        counts.add(labels.max())
    assert len(counts) == 4


def test_users_text_stays_text_in_a_run_with_everything(show, hostile):
    shown = show(hostile.path / "report.html")
    assert {"transfer", "contrast", "accuracy", "faithfulness", "verification"} < set(shown.figures)
    assert shown.page.inner_text("h1").startswith(NAMES[0])
    assert shown.page.locator("#similarity [data-control=first] option").all_text_contents() == NAMES
    assert set(LABELS) < set(shown.texts("accuracy"))
    assert {cell["circuit_of"] for cell in shown.marks("transfer", "rect")} == set(NAMES)
    assert "0a </script><!--" in shown.page.locator("td").all_text_contents()
    assert shown.hover("transfer", "rect", {"circuit_of": NAMES[0]})["circuit of"] == NAMES[0]
    explorer = show(hostile.path / "report.html", only="circuit")
    for name in NAMES:
        explorer.choose("circuit", "subtask", name)
        explorer.choose("circuit", "focus", "a0.h0")
        assert "</script><!--" in explorer.page.inner_text("#circuit .attention div")
        assert f"subtask: {name}" in "".join(ElementTree.fromstring(explorer.download("circuit", "SVG")).itertext())
        explorer.page.reload()
        explorer.wait()
        assert explorer.chosen("circuit", "subtask") == name
    assert (explorer.page.locator("img").count(), explorer.page.locator("script").count()) == (0, 2)
    shown.choose("circuit", "focus", "a0.h0")
    assert [row[0] for row in shown.rows("#circuit .scores")] == ["whole task", *NAMES]
    for typed in NAMES:
        shown.choose("circuit", "focus", typed)
        assert f"No node is called {typed}." in shown.page.inner_text("#circuit .details")
    assert (shown.page.locator("img").count(), shown.page.locator("script").count()) == (0, 2)
    assert shown.faults_of_layout() == []
    assert "these were given in Python: task." in shown.page.inner_text("footer")

    for text, curve in zip(["whole task", NAMES[1]], hostile.summary["curves"], strict=True):
        shown.choose("faithfulness", "curve", f"{text}, scored examples")
        drawn = [row["faithfulness"] for row in shown.marks("faithfulness", "symbol") if row["chosen"] == "random"]
        assert drawn == pytest.approx([np.mean(point["absolute"]["random"]) for point in curve["curve"]], rel=1e-3)
    assert len(shown.marks("verification", "symbol")) == 4 * 2 * 3


def test_a_circuit_shows_as_many_edges_as_are_chosen(show, saved):
    run = edgewise.circuit("ioi", saved("pythia"), n=2, steps=1, progress=False)
    shown, soft = show(run.summary), run.circuit()
    assert shown.figures == ["circuit", "heads"]
    for count in 10, 75:
        shown.choose("circuit", "shown", str(count))
        top = soft.scores[soft.top(count, pruned=False).edges]
        signs = {edge: "positive" if score < 0 else "negative" for edge, score in top.items()}
        assert {row["edge"]: row["sign"] for row in shown.marks("circuit", "line")} == signs
    heads = {row["node"]: row["score"] for row in shown.marks("heads", "rect")}
    assert heads == pytest.approx((-soft.node_scores).drop("input").to_dict(), rel=1e-3)
    assert shown.faults_of_layout() == []


def test_the_papers_64_subtasks_fit_the_page(show, tmp_path):
    """The benchmark has the paper's graph too, which adds only its nodes to the page."""
    shown = show(simulated_summary(addition_study(SMALL, digits=8)))
    assert (tmp_path / "report-0.html").stat().st_size < 10**7
    assert shown.faults_of_layout() == []
    shown.choose("similarity", "first", "8+7")
    shown.choose("similarity", "second", "8+8")
    assert len(shown.marks("edge-differences", "symbol")) == 2 * 10


def test_a_comparison(show):
    runs = {name: (SMALL, addition_study(SMALL, 2, seed)) for seed, name in enumerate(NAMES[:3])}
    summary = ComparisonSummary(command="compare", title="Three runs", **dict(compared(runs))).to_json()
    shown = show(summary)
    assert shown.figures[:4] == ["head-differences", "conditions", "tests", "between-runs"]
    assert shown.figures[4:] == ["edge-differences", "overlay", "circuit"]
    shown.choose("circuit", "run", NAMES[2])
    top = summary["side_by_side"]["circuits"][2]["top_edges"][:50]
    assert {row["edge"] for row in shown.marks("circuit", "line")} == {each["edge"] for each in top}
    assert [row["value"] for row in shown.marks("tests", "symbol")] == [
        p["difference"]["value"] for p in summary["pairs"]
    ]
    shown.choose("between-runs", "pair", f"{NAMES[1]} and {NAMES[2]}")
    assert shown.marks("between-runs", "symbol")[0]["value"] == summary["pairs"][2]["pooled"]["similarity"]["value"]
    assert shown.faults_of_layout() == []


def test_the_recipes_own_figures(show, planted):
    circuits = {name: planted_circuit(name).top().edges for name in ("1+1", "2+3")}
    shown = show(AdditionReproduction(**dict(planted) | RECIPE, circuits=circuits))
    shown.choose("hard-circuits", "hard", "2+3")
    assert {row["edge"] for row in shown.marks("hard-circuits", "line")} == set(circuits["2+3"])

    share = {"value": 0.4, "low": 0.3, "high": 0.5}
    contrasts = dict.fromkeys(["not", "not-and"], planted.contrast)
    behaviours = {name: {"change": share, "consistency": share} for name in contrasts}
    shown = show(BooleanReproduction(**RECIPE, model=planted.model, contrasts=contrasts, behaviours=behaviours))
    assert [len(shown.marks(figure, "symbol")) for figure in ("contrast", "parentheses")] == [6, 4]
    assert shown.faults_of_layout() == []


@pytest.mark.parametrize("case", ["one subtask", "one example each", "constant scores"])
def test_a_run_that_tells_little_shows_only_that(show, case):
    world = World(SMALL.n_edges, seed=0)
    flat = SubtaskScores("flat", Blocks(np.zeros((3, SMALL.n_edges), dtype=np.float32), np.ones(3, dtype=np.int64)))
    cells = {
        "one subtask": world.subtasks([world.signal()]),
        "one example each": world.subtasks([world.signal()] * 3, Sampling(n=1)),
        "constant scores": [flat, *world.subtasks([world.signal()] * 2)],
    }[case]
    shown = show(simulated_summary(cells))
    assert ("similarity" in shown.figures) == (case != "one subtask")
    assert "accuracy" not in shown.figures
    assert not re.search(r"NaN|nan|None|null|undefined", shown.page.inner_text("body").partition("To repeat")[0])


def test_a_recipe_without_figures_shows_its_claims_and_tables(show):
    table = {"title": "Seeds", "caption": "", "columns": ["seed"], "rows": [["7"]]}
    claim = {"claim": "It learns.", "measured": "Yes.", "verdict": "held"}
    shown = show(Reproduction(**RECIPE | {"tables": [table], "claims": [claim]}))
    assert shown.page.locator("td").all_text_contents() == [*claim.values(), "7"]
