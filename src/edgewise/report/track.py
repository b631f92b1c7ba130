"""A series of checkpoints, for `track` and `train`: its course, its important nodes, and what changed."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import altair as alt

from edgewise.circuits.graph import Graph
from edgewise.report.circuit import score_key
from edgewise.report.drawing import circuits_figure
from edgewise.report.figures import (
    MISSING,
    STABILITY,
    Control,
    Figure,
    Row,
    Section,
    Table,
    choice,
    format_interval,
    format_number,
    format_p,
    named,
    rounded,
)
from edgewise.report.nodes import inner_nodes, node_map
from edgewise.report.style import (
    BLUE,
    FAINT,
    GREY,
    INK,
    ORANGE,
    PALETTE,
    SILVER,
    WIDTH,
    colour_scale,
    dataset,
    layered,
    log_steps,
    panel,
    panelled,
    restyled,
    tooltip,
    y_of,
)
from edgewise.stats.estimates import Interval
from edgewise.stats.series import LARGEST_FACTOR, MARGIN, NodeChange, Point, Series
from edgewise.store.formation import TrackSummary
from edgewise.text import listed

_CURVES = {
    "accuracy": {"accuracy": INK},
    "likeness": {"to the first": ORANGE, "to the last": BLUE, "to itself": GREY},
    "stability": {"stability": PALETTE[2], "likeness of scores": PALETTE[5]},
}
"""Each panel's curves, with their colours."""
_LARGEST_LOG_FACTOR = 3

_MOST_CHANGES = 40


def series_sections(series: Series, graph: Graph) -> Iterator[Section]:
    if any(point.accuracy is not None or point.likeness_to_itself for point in series.checkpoints):
        yield course_figure(series)
    yield checkpoints_table(series)
    if has_changes(series):
        yield changes_figure(series, graph)
        yield changes_table(series)
    if series.important:
        yield nodes_figure(series)
    if isinstance(series, TrackSummary):
        yield tracked_circuit_figure(series)


def course_figure(series: Series) -> Figure:
    rows: list[Row] = [
        _place(point) | {"measure": measure} | {key: rounded(getattr(figure, key)) for key in ("value", "low", "high")}
        for point in series.checkpoints
        for measure, figure in _measures(point).items()
        if figure and figure.value is not None
    ]
    by_subtask = [
        _place(point) | {"subtask": name, "accuracy": rounded(accuracy)}
        for point in series.checkpoints
        for name, accuracy in point.subtask_accuracy.items()
        if accuracy is not None and len(point.subtask_accuracy) > 1
    ]
    present, x = {row["measure"] for row in rows}, _checkpoint_axis(series.checkpoints)
    with_intervals = {row["measure"] for row in rows if row["low"] is not None}
    details = tooltip("checkpoint", "subtask", accuracy=".1%")
    subtasks = dataset("subtasks").mark_line(color=SILVER, strokeWidth=1)
    subtasks = subtasks.encode(
        x, y_of("accuracy", scale={"domain": [0, 1]}, axis={"format": ".0%"}), alt.Detail("subtask:N"), details
    )
    panels = [
        panel(title, *([subtasks] if title == "accuracy" and by_subtask else []), *_curves(shown, x, with_intervals))
        for title, colours in _CURVES.items()
        if (shown := {measure: colour for measure, colour in colours.items() if measure in present})
    ]
    chart = panelled(*panels, columns=3).resolve_scale(color="independent").resolve_legend(color="independent")
    caption = (
        "Bands are 95% intervals, and faint lines are single subtasks. The likeness panel has Spearman's ρ between two "
        "checkpoints' scores, each from a different half of the examples. So noise keeps even a checkpoint's likeness "
        "to itself below 1."
    )
    if "stability" in present:
        caption += f" {STABILITY}"
    if "likeness of scores" in present:
        caption += " The likeness of scores, beside stability, is between the subtasks of one checkpoint."
    return Figure(
        "course",
        "Accuracy and likeness at each checkpoint",
        caption,
        chart,
        {"course": rows, "subtasks": by_subtask},
    )


def _place(point: Point) -> Row:
    return {"checkpoint": point.label, "step": point.step}


def _measures(point: Point) -> dict[str, Interval | None]:
    return {
        "accuracy": Interval(value=point.accuracy, low=point.accuracy_low, high=point.accuracy_high),
        "to the first": point.likeness_to_first,
        "to the last": point.likeness_to_last,
        "to itself": Interval(value=point.likeness_to_itself),
        "stability": point.stability,
        "likeness of scores": point.shared,
    }


def _checkpoint_axis(points: Sequence[Point]) -> alt.X:
    """By step if there are steps: logarithmic where they are far denser at the start."""
    steps = [point.step for point in points if point.step is not None]
    if len(steps) < max(len(points), 2):
        return _label_axis(points)
    gaps = [after - before for before, after in pairwise(steps)]
    if max(gaps) >= 8 * gaps[0]:
        return log_steps(steps[-1])
    x = alt.X("step:Q", scale={"domain": [steps[0], steps[-1]], "nice": False})
    return restyled(x, axis={"format": "~s" if steps[-1] >= 10_000 else ",d", "tickCount": 3, "tickMinStep": 1})


def _label_axis(points: Sequence[Point]) -> alt.X:
    x = alt.X("checkpoint:N", title=None, scale={"domain": [point.label for point in points]})
    return restyled(x, axis={"labelAngle": -45, "labelLimit": 140, "labelOverlap": len(points) > 12})


def _curves(colours: dict[str, str], x: alt.X, with_intervals: set[str]) -> list[alt.Chart]:
    legend = alt.Legend(orient="bottom", direction="vertical", title=None, symbolType="stroke")
    colour = alt.Color("measure:N", legend=legend if len(colours) > 1 else None)
    chosen = dataset("course").transform_filter(alt.FieldOneOfPredicate("measure", list(colours)))
    chosen = chosen.encode(x, restyled(colour, scale={"domain": list(colours), "range": list(colours.values())}))
    scale: dict[str, Any] = {"domain": [0, 1]} if "accuracy" in colours else {"zero": False}
    number = ".1%" if "accuracy" in colours else ".3f"
    details = tooltip("checkpoint", "measure", value=number, low=number, high=number)
    y = y_of("value", scale=scale, axis={"format": ".0%" if "accuracy" in colours else alt.Undefined})
    band = chosen.transform_filter("isValid(datum.low)").mark_area(opacity=0.15)
    return [
        *([band.encode(y_of("low", scale=scale), alt.Y2("high"))] if with_intervals & set(colours) else []),
        chosen.mark_line(strokeWidth=1.8).encode(y, details),
        chosen.mark_point(size=14).encode(y, details),
    ]


def nodes_figure(series: Series) -> Figure:
    points, rows = series.checkpoints, list[Row]()
    order = sorted(series.important, key=lambda each: len(points) if each.appears is None else each.appears)
    for node in order:
        shares = [point.shares[series.nodes.index(node.node)] for point in points]
        rows += [
            _place(point)
            | {"node": node.node, "share": rounded(share), "of_its_peak": rounded(share / max(shares))}
            | {"appears": number == node.appears and number > 0}
            for number, (point, share) in enumerate(zip(points, shares, strict=True))
        ]
    cells = alt.Chart().encode(
        _label_axis(points),
        alt.Y("node:N", title=None, scale={"domain": [each.node for each in order]}),
        tooltip("node", "checkpoint", share=".2%"),
    )
    shade = alt.Color("of_its_peak:Q", title="of its peak share", scale=colour_scale(1, signed=False))
    layers = [
        cells.mark_rect(stroke="white", strokeWidth=0.5).encode(
            restyled(shade, legend={"format": ".0%", "gradientLength": 100})
        ),
        cells.transform_filter("datum.appears").mark_point(size=45, fill="white", stroke=INK, strokeWidth=1),
    ]
    chart = layered(*layers, width=min(WIDTH - 60, 60 * len(points)), height=18 * len(order))
    caption = (
        "A node's share is its part of all nodes' absolute scores. These are the largest "
        "nodes at the end, and below them any that have faded. A dot marks where one reaches half its final share for "
        "good, unless it has that from the start."
    )
    return Figure("nodes", "When each important node appears", caption, chart, {"nodes": rows})


def changes_figure(series: Series, graph: Graph) -> Figure:
    nodes, picker = {node.node: node._asdict() for node in inner_nodes(graph)}, comparison_picker(series)
    rows = [
        {"comparison": number, **nodes[change.node], "share_before": rounded(change.before)}
        | {"share_after": rounded(change.after), "factor": rounded(change.factor.value)}
        | {"_share": rounded(max(change.before, change.after)), "_log": rounded(math.log2(change.factor.value or 1))}
        for number, changes in enumerate(comparisons(series).values())
        for change in changes
        if change.node in nodes
    ]
    grid = node_map(inner_nodes(graph), "_log", _LARGEST_LOG_FACTOR, "d")
    x, y, room = grid.encoding.x, grid.encoding.y, min(grid.width / graph.n_layers, 30) ** 2
    background = dataset("nodes").mark_rect(color=FAINT, opacity=0.5, stroke="white").encode(x, y, tooltip("node"))
    colour = alt.Color("_log:Q", title="factor", scale=colour_scale(_LARGEST_LOG_FACTOR, signed=True))
    size = alt.Size(
        "_share:Q",
        title="share",
        scale={"type": "pow", "exponent": 0.4, "domain": [0, 0.3], "range": [20, room], "clamp": True},
    )
    dots = dataset("changes").transform_filter("datum.comparison == comparison").mark_point(stroke=INK, strokeWidth=0.5)
    dots = dots.encode(
        x,
        y,
        restyled(
            colour,
            legend={"labelExpr": "format(pow(2, datum.value), '~g')", "values": [-3, 0, 3], "gradientLength": 90},
        ),
        restyled(size, legend={"values": [0.001, 0.01, 0.1], "format": ".1~%", "symbolFillColor": "white"}),
        tooltip("node", factor=".3~g", share_before=".3~p", share_after=".3~p"),
    )
    chart = layered(background, dots, width=grid.width, height=grid.height)
    caption = (
        "Each dot is a node that changed beyond noise. Its colour is what its score was multiplied by, and its size is "
        "its share of all nodes' scores, before or after, whichever is larger."
    )
    data = {"changes": rows, "nodes": list(nodes.values())}
    return Figure(
        "changes",
        "Where the scores changed",
        caption,
        chart,
        data,
        [picker],
        exported=lambda: {"changes": named(rows, picker)},
    )


def tracked_circuit_figure(summary: TrackSummary) -> Figure:
    labels, circuits = [each.label for each in summary.checkpoints], [each.top_edges for each in summary.checkpoints]
    slider = choice("checkpoint", "checkpoint", labels, len(labels) - 1, is_slider=True)
    caption = f"The edges with the largest scores, for the whole task. {score_key(dict(summary.arguments))}"
    return circuits_figure("circuit", "The circuit at each checkpoint", caption, circuits, summary.graph, slider)


def comparisons(series: Series) -> dict[str, Sequence[NodeChange]]:
    """The changes from the first checkpoint to the last, and then at each step between."""
    labels = [point.label for point in series.checkpoints]
    steps = {
        f"{before} to {point.label}": point.changes
        for before, point in zip(labels, series.checkpoints[1:], strict=False)
    }
    return {f"{labels[0]} to {labels[-1]}": series.overall.nodes, **steps}


def comparison_picker(series: Series) -> Control:
    """It starts at the first comparison in which any node changed."""
    changes = comparisons(series)
    return choice("comparison", "from", list(changes), next((i for i, each in enumerate(changes.values()) if each), 0))


def has_changes(series: Series) -> bool:
    return any(comparisons(series).values())


def checkpoints_table(series: Series) -> Table:
    rows = [
        [
            point.label,
            format_number(point.accuracy, ".0%"),
            format_number(point.stability.value if point.stability else None),
            *(format_number(each.value) for each in (point.likeness_to_first, point.likeness_to_last)),
            (listed(point.changed) or "none") if number and series.blocks > 1 else MISSING,
        ]
        for number, point in enumerate(series.checkpoints)
    ]
    columns = ["checkpoint", "accuracy", "stability", "likeness to first", "likeness to last", "nodes that changed"]
    return Table("Checkpoints", "The last column is since the checkpoint before, largest change first.", columns, rows)


def _share(share: float) -> str:
    """Most heads of a large model have far less than 1%."""
    return format_number(share, ".2%" if share >= 0.001 else ".4%")


def changes_table(series: Series) -> Table:
    picker, changes = comparison_picker(series), list(comparisons(series).values())

    def rows_at(comparison: float) -> list[list[str]]:
        return [
            [
                *(change.node, _share(change.before), _share(change.after)),
                *(format_interval(change.factor, ".3g"), format_p(change.p_value)),
            ]
            for change in changes[int(comparison)][:_MOST_CHANGES]
        ]

    caption = (
        f"The largest changes come first, up to {_MOST_CHANGES}. The factor is what a node's score was multiplied by "
        f"on typical examples, beyond the median node's, and stops at {LARGEST_FACTOR:,.0f} either way. Brackets hold "
        f"its 95% interval. The p-value is for a factor beyond {MARGIN:g}, and is corrected for the number of nodes."
    )
    columns = ["node", "share before", "share after", "factor", "p"]
    return Table("Nodes that changed", caption, columns, rows_at(float(picker.start)), control=picker, rows_at=rows_at)
