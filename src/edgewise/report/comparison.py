"""Charts of estimates side by side, each a dot with its 95% interval: of runs, and of groups of subtasks."""

from collections.abc import Iterator, Mapping, Sequence

import altair as alt

from edgewise.report.figures import Figure, Row, choice
from edgewise.report.style import DASHED_LINE, ORANGE, layered, panelled, picked_figure, tooltip
from edgewise.stats.accuracy import wilson
from edgewise.stats.estimates import LEVEL, Interval
from edgewise.stats.findings import p_text
from edgewise.stats.results import GroupTests, RunPair, RunRow
from edgewise.store.claims import Behaviour

SHARE = ".0%"
"""The format of a share, whose axis runs from 0 to 1."""
_STAR = f"A star marks p < {LEVEL:g}."


def interval_row(name: str | None, interval: Interval, **more: object) -> Row:
    """A row for `intervals`. It may have a `ceiling`, and a `note` to stand at its right."""
    return {"name": name, "value": interval.value, "low": interval.low, "high": interval.high, **more}


def intervals(
    rows: Sequence[Row],
    title: str | None,
    format: str,
    width: int = 420,
    *,
    line_at: float | None = None,
    labels: bool = True,
) -> alt.LayerChart:
    """A dot and its interval for each `interval_row`. Names and notes may have line breaks."""
    names = list(dict.fromkeys(row["name"] for row in rows))
    row_height = 28 if len(names) <= 16 else 14
    y_axis = alt.Axis(title=None, grid=True, labels=labels, labelLimit=260)
    if any("\n" in name for name in names):
        row_height, y_axis.labelExpr, y_axis.labelOffset = 38, r"split(datum.label, '\n')", -6
    values = [row.get(key) or 0 for row in rows for key in ("value", "low", "high", "ceiling")] + [line_at or 0]
    x = alt.X("value:Q").axis(title=title, tickCount=5, format=format if "%" in format else alt.Undefined)
    scale = alt.Scale(domain=[min(values), max(values)], padding=10, nice=False)
    x = x.scale(alt.Scale(domain=[0, 1]) if format == SHARE else scale)
    numbers = {key: format for key in ("value", "low", "high", "ceiling") if key in rows[0]}
    details = tooltip(*(key for key in ("group", "measure", "name", "note") if key in rows[0]), **numbers)
    base = alt.Chart().encode(alt.Y("name:N", axis=y_axis).scale(domain=names), details)
    layers = [] if line_at is None else [DASHED_LINE.encode(alt.XDatum(line_at))]
    if "ceiling" in rows[0]:
        tick = base.mark_tick(color=ORANGE, thickness=2.5, size=min(row_height - 2, 16), opacity=1, orient="vertical")
        layers.append(tick.encode(alt.X("ceiling:Q")))
    layers.append(base.mark_rule(strokeWidth=2).encode(alt.X("low:Q"), alt.X2("high")))
    layers.append(base.mark_point().encode(x))
    if "note" in rows[0]:
        centred = alt.expr(r"6 - 6 * length(split(datum.note, '\n'))")
        note = base.mark_text(x=width + 12, dy=centred, align="left", fontSize=11, lineBreak="\n")
        layers.append(note.encode(alt.Text("note:N")))
    return layered(*layers, width=width, height=row_height * len(names))


def comparison_figures(runs: Sequence[RunRow], pairs: Sequence[RunPair]) -> Iterator[Figure]:
    if any(run.stability.value is not None or run.accuracy_n for run in runs):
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
    }
    data = {name: rows for name, rows in data.items() if any(row["value"] is not None for row in rows)}
    panels: list[alt.LayerChart] = []
    for name, rows in data.items():
        panel = intervals(rows, name, SHARE if name == "accuracy" else ".2f", 480 // len(data), labels=not panels)
        panels.append(panel.properties(data=alt.NamedData(name)))
    caption = "Lines are 95% intervals."
    if "stability" in data:
        caption += " An orange tick is the noise ceiling: the stability that samples of one subtask would show."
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
