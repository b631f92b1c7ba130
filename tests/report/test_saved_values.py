"""The CSV button of every figure, against the figure's tooltips and against the summary."""

import re
from collections import Counter

import numpy as np
import pytest

import edgewise
from benchmarks.ground_truth import planted
from benchmarks.report import simulated_summary
from edgewise.options.groups import AnalysisOptions
from edgewise.report.contents import as_shown
from edgewise.store.summaries import AdditionReproduction, BooleanReproduction
from edgewise.studies.results import summary_from_json
from tests import tiny
from tests.formation.small import train
from tests.report.test_page import PLANTED, RECIPE, planted_circuit
from tests.studies.test_discover import rows
from tests.tracked import track, without_head

MODEL, TOKENIZER = planted.model()
QUICK = {"tokenizer": TOKENIZER, "progress": False, "n": 12, "steps": 1, "metric": "logit-diff"}
TOOLTIPS = """shapes => shapes.filter((shape) => shape.__data__)
  .flatMap(({ __data__: item }) => (item.mark.marktype == "line" ? item.mark.items : [item]))
  .map(({ tooltip }) => tooltip).filter(Boolean)"""
PLACES = {"rank", "row", "layer", "group", "draw", "α", "from position", "to position"}
PLACES |= {"family", "row family", "column family"}
"""Columns that say where a value is."""
COMPUTED = {
    **{figure: {"low", "high"} for figure in ("accuracy", "conditions", "faithfulness")},
    **{figure: {"difference", "error"} for figure in ("edge-differences", "head-differences", "position-differences")},
    "accuracy-gap": {"gap"},
    "decay": {"x", "fit"},
    "nodes": {"of its peak"},
    "overlay": {"difference"},
    "own-edges": {"edges"},
    "depth-direction": {"bracket match", "bracket match predicting"},
}
"""The columns that a figure computes from the summary's values. The others hold those values themselves."""


@pytest.fixture(scope="module")
def stability():
    more = {"positions": True, "transfer": True, "verify": 3, "contrast": ["A", "B"]}
    return edgewise.stability(planted.task(), MODEL, **more, **QUICK)


@pytest.fixture(scope="module")
def tracked():
    model = tiny.hugging_face("llama", layers=2)
    return track({"before": model, "after": without_head(model, "a1.h2")}, tokenizer=tiny.tokenizer(), n=12)


@pytest.fixture
def summary(request, tmp_path):
    def stability():
        run = edgewise.circuit(planted.task(), MODEL, out=tmp_path / "run", **QUICK)
        edgewise.evaluate(run, random=1, save=True, progress=False)
        return [request.getfixturevalue("stability").summary, edgewise.load(run.path).summary]

    def compare():
        runs = {f"{i}": edgewise.stability(planted.task(), MODEL, seed=i, knockouts=False, **QUICK) for i in (0, 1)}
        return [edgewise.compare(runs).summary]

    def recipes():
        study = simulated_summary(list(PLANTED.values()), analysis=AnalysisOptions(contrast=("a_digits=1",)))
        share, circuits = {"value": 0.4, "low": 0.3, "high": 0.5}, {"1+1": planted_circuit("1+1").top().edges}
        boolean = {"contrasts": {"not": study.contrast}, "behaviours": {"not": {"change": share, "consistency": share}}}
        return [
            AdditionReproduction(**dict(study) | RECIPE, circuits=circuits),
            BooleanReproduction(**RECIPE, model=study.model, **boolean),
        ]

    return {
        "stability": stability,
        "compare": compare,
        "recipes": recipes,
        "discover": lambda: [edgewise.discover(rows(n=12), MODEL, tokenizer=TOKENIZER, progress=False).summary],
        "track": lambda: [request.getfixturevalue("tracked").summary],
        "train": lambda: [train(heads=2, withhold_distances=range(3, 6)).summary],
        "sweep": lambda: [train(m=[2, 3], context=64, steps=1, checkpoints=[1]).summary],
    }[request.param]()


def helping_above_zero(summary):
    stored = as_shown(summary_from_json(summary) if isinstance(summary, dict) else summary).to_json()
    for point in stored.get("checkpoints", ()) if stored["command"] == "train" else ():
        point["circuit"] = [-score for score in point["circuit"]]  # these are under logit-diff
    return stored


def numbers_in(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(item)
    elif isinstance(value, int | float):
        yield value


def says(text, cell):
    """Whether a tooltip's text is the saved cell, to as many digits as the text has."""
    cell = str(cell) if isinstance(cell, bool) else cell
    number = re.fullmatch(r"([-+]?\d+(?:\.(\d+))?(?:e([-+]\d+))?)(%?)", text.replace("−", "-").replace(",", ""))
    if isinstance(cell, str) or not number:
        return text == cell or (text in ("", "null", "undefined", "NaN") and cell != cell)
    last_digit = 10.0 ** (int(number[3] or 0) - len(number[2] or ""))
    return abs(float(number[1]) - cell * (100 if number[4] else 1)) <= 0.501 * last_digit


def is_tidy(table):
    """In stacked tables, some two columns never have a value in the same row."""
    filled = table.notna().to_numpy(int)
    return (filled.T @ filled).all() and not table.duplicated().any()


@pytest.mark.parametrize(
    "summary", ["stability", "compare", "recipes", "discover", "track", "train", "sweep"], indirect=True
)
def test_every_figure_saves_what_its_tooltips_show_and_the_summary_holds(show, summary):
    faults = set()
    for each in summary:
        shown, known = show(each), np.array(sorted(set(numbers_in(helping_above_zero(each)))), float)
        for figure, button in ((name, each) for name in shown.figures for each in shown.csv_buttons(name)):
            table = shown.download(figure, button, dtype={"position": str}, keep_default_na=False, na_values="")
            table = table.loc[:, ~table.columns.str.startswith("chosen ")]
            assert len(table) and not table.isin(["undefined"]).any(axis=None), figure
            if not is_tidy(table):
                faults.add((figure, button, "stacked"))
            tooltips = shown.page.eval_on_selector_all(f"#{figure} .role-mark > *", TOOLTIPS)
            # A title may name a control's choice, as in "score in {first}", and the columns keep their order.
            for column in table:
                titled = lambda title: re.fullmatch(re.sub(r"\\\{\w+\\\}", ".+", re.escape(title)), column)  # noqa: B023, E731
                texts = {str(text) for tip in tooltips for title, text in tip.items() if titled(title)}
                cells = table[column].dropna().unique().tolist()
                if not all(any(says(text, cell) for text in texts) for cell in cells):
                    faults.add((figure, column, "tooltip"))
                is_known = all(isinstance(x, str) or np.isclose(x, known, rtol=1e-3, atol=0).any() for x in cells)
                is_computed = column.startswith("share in ") or column in COMPUTED.get(figure, ())
                if not (is_known or is_computed or column in PLACES):
                    faults.add((figure, column, "summary"))
    assert not faults, str(sorted(faults))


def test_a_circuit_saves_each_edges_score(show, stability):
    saved = show(stability.summary, only="circuit").download("circuit", "CSV").set_index("edge")["score"]
    assert len(saved) > 9 and saved.to_dict() == pytest.approx(
        (-stability.circuit().scores)[saved.index].to_dict(), 1e-3
    )


def test_the_changes_save_the_factor_itself(show, tracked):
    saved = show(tracked.summary, only="changes").download("changes", "CSV").set_index("node")["factor"]
    factors = {each["node"]: each["factor"]["value"] for each in tracked.summary["overall"]["nodes"]}
    assert factors and saved.to_dict() == pytest.approx(factors, rel=1e-3)


def test_the_knockouts_save_each_pairs_d_and_damage_and_whose_edges_they_are(show, stability):
    shown = show(stability.summary, only="dissociation own-edges")
    shown.click("dissociation", "rect", {"row": "C", "column": "B"})
    pairs = shown.download("dissociation", "pairs CSV").set_index(["row", "column"])["D"].to_dict()
    assert len(pairs) == 6 and pairs == pytest.approx({pair: stability.dissociation.loc[pair] for pair in pairs}, 1e-3)
    own = stability.knockouts.query("edges_of != 'A' and against != 'A'")
    names = np.where(own["control"], "random edges", "edges of " + own["edges_of"])
    damage = dict(zip(zip(names, own["subtask"], strict=True), own["damage"], strict=True))
    cells = shown.download("dissociation", "knockouts CSV").set_index(["knocked out", "subtask"])["damage"].to_dict()
    assert len(cells) == 6 and cells == pytest.approx(damage, rel=1e-3)

    saved = {part: shown.download("own-edges", f"{part} CSV") for part in ("edges", "nodes")}
    for a, b in "BC", "CB":
        side = {part: rows[(rows["edges of"] == a) & (rows["against"] == b)] for part, rows in saved.items()}
        edges = stability.specific(a, b).edges
        assert sorted(side["edges"]["edge"]) == sorted(edges)
        ends = Counter(end.partition("<")[0] for edge in edges for end in edge.split("->"))
        counts = side["nodes"].set_index("node")["edges"].to_dict()
        assert counts == {node: count for node, count in ends.items() if node not in ("input", "logits")}
