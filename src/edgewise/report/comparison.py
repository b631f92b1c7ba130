"""Results side by side: runs, groups of subtasks, a publication's claims, and the seeds of a sweep."""

from collections.abc import Iterator, Mapping, Sequence

import altair as alt

from edgewise.findings.compare import setting_of
from edgewise.findings.similarity import p_text
from edgewise.report.figures import (
    MISSING,
    Figure,
    Row,
    Table,
    choice,
    format_interval,
    format_number,
    rounded,
)
from edgewise.report.style import (
    DASHED_LINE,
    SHARE,
    interval_row,
    intervals,
    log_steps,
    panel,
    panelled,
    picked_figure,
    tooltip,
)
from edgewise.report.train import gap_axis
from edgewise.stats.accuracy import wilson
from edgewise.stats.comparison import RunPair, RunRow
from edgewise.stats.estimates import LEVEL, Interval
from edgewise.stats.results import GroupTests
from edgewise.store.formation import SweptModel
from edgewise.store.summaries import Behaviour, Reproduction

_STAR = f"A star marks p < {LEVEL:g}."
_TOTAL = "The total score is the sum of all nodes' absolute scores."
_FORMATS = {"stability": ".2f", "accuracy": SHARE, "total": ".3g"}

_BY_SEED = alt.Chart().encode(alt.Color("seed:N", legend={"orient": "top", "columns": 12}))
OUTCOME_TITLES = {
    "gap": "gap (nats)",
    "correlation": "depth: first component",
    "probe": "depth: probe's R²",
    "concentration": "readout concentration",
    "cost": "last layer's cost (nats)",
    "stability": "stability by depth",
}


def comparison_figures(runs: Sequence[RunRow], pairs: Sequence[RunPair]) -> Iterator[Figure]:
    if any(run.stability.value is not None or run.accuracy_n or run.total for run in runs):
        yield _conditions(runs)
    if tested := [pair for pair in pairs if pair.difference.value is not None]:
        yield _tests(tested)
    if judged := [pair for pair in pairs if pair.pooled and pair.pooled.similarity.value is not None]:
        yield _between_runs(judged)


def contrasts(tests: Mapping[str, GroupTests], label_a: str, label_b: str) -> Figure:
    """A panel for each named contrast between two groups of subtasks."""
    rows = []
    for i, (group, test) in enumerate(tests.items()):
        p_values = _p_values({"blocks": test.block_p, "permutation": test.permutation_p})
        estimates = (
            (label_a, test.within_a, ""),
            (label_b, test.within_b, ""),
            ("across the two", test.across, p_values),
        )
        rows += [{"_panel": i, "group": group, **interval_row(name, mean, note=note)} for name, mean, note in estimates]
    panels = []
    for i, group in enumerate(tests):
        panel = intervals(rows, "stability" if i == len(tests) - 1 else None, ".2f", 340)
        title = alt.Title(group, limit=340, frame="group")
        panels.append(panel.transform_filter(f"datum._panel == {i}").properties(title=title))
    caption = (
        "The scores of two groups of subtasks differ if stability across them is below that within each. "
        f"Lines are 95% intervals. {_STAR}"
    )
    chart = panelled(*panels, columns=1, spacing=14)
    return Figure("contrast", "Stability within and across groups", caption, chart, {"groups": rows})


def parentheses(behaviours: Mapping[str, Behaviour]) -> Figure:
    change = [interval_row(name, behaviour.change, measure="change") for name, behaviour in behaviours.items()]
    consistency = [
        interval_row(name, behaviour.consistency, measure="consistency") for name, behaviour in behaviours.items()
    ]
    left = intervals(change, "change in accuracy", "+.0%", 280, line_at=0)
    right = intervals(consistency, "self-consistency", SHARE, 280, line_at=0.5, labels=False)
    chart = panelled(left, right.properties(data=alt.NamedData("consistency")))
    caption = "The same expressions are answered without and with parentheses. Lines are 95% intervals."
    data = {"change": change, "consistency": consistency}
    return Figure("parentheses", "What parentheses change", caption, chart, data)


def _conditions(runs: Sequence[RunRow]) -> Figure:
    data = {
        "stability": [interval_row(run.name, run.stability, measure="stability", ceiling=run.ceiling) for run in runs],
        "accuracy": [interval_row(run.name, wilson(run.accuracy, run.accuracy_n), measure="accuracy") for run in runs],
        "total": [interval_row(run.name, run.total or Interval(), measure="total score") for run in runs],
    }
    data = {name: rows for name, rows in data.items() if any(row["value"] is not None for row in rows)}
    panels: list[alt.LayerChart] = []
    for name, rows in data.items():
        panel = intervals(rows, rows[0]["measure"], _FORMATS[name], 480 // len(data), labels=not panels)
        panels.append(panel.properties(data=alt.NamedData(name)))
    caption = "Lines are 95% intervals."
    if "total" in data:
        caption += f" {_TOTAL}"
    if "stability" in data:
        caption += " An orange tick is the noise ceiling."
    return Figure("conditions", "Runs side by side", caption, panelled(*panels), data)


def _tests(pairs: Sequence[RunPair]) -> Figure:
    rows = []
    for pair in pairs:
        note = _p_values({"blocks": pair.block_p, "t-test": pair.t_test_p})
        rows.append(interval_row(f"{pair.a}\nminus {pair.b}", pair.difference, note=note))
    chart = intervals(rows, "difference in stability", "+.3f", 260, line_at=0)
    caption = (
        f"A difference is more than noise if its 95% interval excludes zero. {_STAR} The paper's t-test is the less "
        "cautious test, since it treats pairs of subtasks as independent."
    )
    return Figure("tests", "Differences in stability", caption, chart, {"pairs": rows})


def _between_runs(pairs: Sequence[RunPair]) -> Figure:
    names, rows = [f"{pair.a} and {pair.b}" for pair in pairs], []
    by_shared = all(pair.pooled and pair.pooled.shared for pair in pairs)
    for i, pair in enumerate(pairs):
        for judged in filter(None, [pair.pooled, *pair.subtasks]):
            value, ceiling = (judged.shared or Interval(), 1.0) if by_shared else (judged.similarity, judged.ceiling)
            name = "(all subtasks)" if judged is pair.pooled else judged.name
            rows.append({"pair": i, **interval_row(name, value, ceiling=ceiling, note=judged.verdict)})
    measure = "similarity"
    caption = "Two runs' scores for a subtask are alike if the 95% interval reaches the orange noise ceiling."
    if by_shared:
        measure = "likeness of scores"
        caption = "At 0 the scores are only as alike as those of any two texts, and at 1 as two samples of one task."
    chart = intervals(rows, f"{measure} between the two runs", ".2f", line_at=0)
    figure = Figure("between-runs", "The same subtask in two runs", caption, chart, {"subtasks": rows})
    return picked_figure(figure, choice("pair", "runs", names), columns=1 if len(pairs) < 3 else 2)


def _p_values(tests: Mapping[str, float | None]) -> str:
    return "\n".join(f"{name}: {p_text(p)}{' *' if p < LEVEL else ''}" for name, p in tests.items() if p is not None)


def claims_table(summary: Reproduction) -> Table:
    rows = [[claim.claim, claim.measured, claim.verdict] for claim in summary.claims]
    caption = "A publication's figures are of its own models, so a result on another model does not refute them."
    return Table("The publication's claims", caption, ["claim", "measured here", "verdict"], rows)


def settings_table(runs: Sequence[RunRow]) -> Table:
    columns = ["model", "task", "method"]
    rows = [[run.name, *(setting_of(run).get(column, MISSING) for column in columns)] for run in runs]
    return Table("What was compared", "Each run's own page has the rest of its settings.", ["run", *columns], rows)


def zeros_table(pairs: Sequence[RunPair]) -> Table:
    rows = [
        [zero, other, ", ".join(nodes)]
        for pair in pairs
        for zero, other, nodes in ((pair.b, pair.a, pair.zero_in_b), (pair.a, pair.b, pair.zero_in_a))
        if nodes
    ]
    caption = "These have a score in one run, and nothing but rounding in the other. The largest come first."
    return Table("Nodes that fell to zero", caption, ["zero in", "but not in", "nodes"], rows)


def runs_table(compared: Sequence[RunRow]) -> Table:
    rows = [
        [
            *(run.name, format_number(run.n, "g"), format_number(run.accuracy, ".0%")),
            *(format_number(run.response_tokens, ".1f"), format_number(run.scored_tokens, ".1f")),
            *(format_number(run.ceiling), format_interval(run.stability)),
            format_number(run.total.value if run.total else None, ".3g"),
        ]
        for run in compared
    ]
    caption = (
        "More examples or scored tokens mean less noise, which alone raises stability. Brackets hold 95% intervals."
    )
    columns = ["run", "n", "accuracy", "response tokens", "scored tokens", "ceiling", "stability", "total score"]
    return Table("Runs", caption, columns, rows)


def sweep_figures(models: Sequence[SweptModel]) -> list[Figure]:
    groups = list(dict.fromkeys(model.group for model in models))
    return [_seed_curves(models, groups), _seed_outcomes(models, groups)]


def _seed_curves(models: Sequence[SweptModel], groups: list[str]) -> Figure:
    rows: list[Row] = [
        {"_panel": groups.index(model.group), "model": model.group, "seed": model.arguments["seed"]}
        | {"step": [point.step for point in model.curve], "gap": [rounded(point.gap) for point in model.curve]}
        for model in models
    ]
    lines = _BY_SEED.transform_flatten(["step", "gap"]).mark_line(strokeWidth=1.2)
    lines = lines.encode(
        log_steps(max(row["step"][-1] for row in rows)), tooltip("model", "seed", step=",d", gap=".4f")
    )
    target, panels = DASHED_LINE.encode(alt.YDatum(models[0].arguments["target_gap"])), []
    for i, group in enumerate(groups):
        y = alt.Y("gap:Q", **gap_axis(None if i % 3 else "gap (nats)"))
        panels.append(panel(group, target, lines.transform_filter(f"datum._panel == {i}").encode(y)))
    caption = "Each line is one seed's held-out loss minus the least possible loss. The dashed line is the target."
    chart = panelled(*panels, columns=3, spacing=14).resolve_scale(y="shared")
    return Figure("gaps", "The gap over training", caption, chart, {"curves": rows})


def _seed_outcomes(models: Sequence[SweptModel], groups: list[str]) -> Figure:
    rows = [
        {"model": model.group, "seed": model.arguments["seed"]}
        | {name: rounded(value) for name, value in outcomes(model).items()}
        for model in models
    ]
    names = [name for name in OUTCOME_TITLES if any(row[name] is not None for row in rows)]
    points, panels = _BY_SEED.mark_point(opacity=0.8, size=45).properties(width=165, height=20 * len(groups)), []
    for i, name in enumerate(names):
        x = alt.X(f"{name}:Q", title=OUTCOME_TITLES[name], axis={"tickCount": 3})
        if name == "gap":
            x = alt.X("gap:Q", **gap_axis())
        y = alt.Y("model:N", title=None, scale={"domain": groups}, axis={"labels": i % 3 == 0, "grid": True})
        panels.append(points.encode(x, y, tooltip("model", "seed", **{name: ".4~g"})))
    caption = "Each point is one seed's last checkpoint. Two models differ only if their seeds lie apart."
    chart, tables = panelled(*panels, columns=3), {"": ["model", "seed"]}
    return Figure("outcomes", "Where each seed ended", caption, chart, {"models": rows}, tables=tables)


def outcomes(model: SweptModel) -> dict[str, float | None]:
    """The figures of `OUTCOME_TITLES` at a model's last checkpoint."""
    last, layers = model.last, model.last.layers
    return {
        "gap": model.gap,
        "correlation": layers.depth_correlation[0] if layers.depth_correlation else None,
        "probe": layers.depth_probe[0] if layers.depth_probe else None,
        "concentration": last.readout_concentration,
        "cost": layers.ablation_cost[-1],
        "stability": last.stability["depth"].value if "depth" in last.stability else None,
    }


def swept_models(models: Sequence[SweptModel]) -> Table:
    rows = [
        [
            *(model.group, str(model.arguments["seed"]), f"{model.arguments['steps']:,}"),
            MISSING if model.reached is None else f"{model.reached:,}",
            *(format_number(value, ".4f" if name == "gap" else ".2f") for name, value in outcomes(model).items()),
        ]
        for model in models
    ]
    columns = ["model", "seed", "steps", f"reached {models[0].arguments['target_gap']:g} by", *OUTCOME_TITLES.values()]
    return Table("The models", "Depth is read after layer 0. Each model's folder has its own report.", columns, rows)
