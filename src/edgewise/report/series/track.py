"""A series of checkpoints, for `track` and `train`: its course, its important nodes, and what changed."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import altair as alt

from edgewise.circuits.graph import Graph
from edgewise.findings.track import changed_nodes
from edgewise.report.circuit import score_key
from edgewise.report.drawing import Details, circuits_figure
from edgewise.report.figures import (
    MISSING,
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
from edgewise.report.nodes import Node, inner_nodes, node_map
from edgewise.report.style import (
    BLUE,
    FAINT,
    GREY,
    INK,
    ONE_ROW,
    ORANGE,
    PALETTE,
    SILVER,
    WIDTH,
    colour_scale,
    dataset,
    layered,
    log_steps,
    panelled,
    restyled,
    tooltip,
    y_of,
)
from edgewise.stats.estimates import Interval
from edgewise.stats.series import LARGEST_FACTOR, MARGIN, NodeChange, Point, Series
from edgewise.store.formation import TrackSummary

_CURVES = {
    "accuracy": {"accuracy": INK},
    "similarity": {"similarity to first": ORANGE, "similarity to last": BLUE, "similarity to itself": GREY},
    "between subtasks": {"stability": PALETTE[2], "likeness of scores": PALETTE[5]},
}
"""Each panel's curves, with their colours."""
_WHOLE_TASK = "(all subtasks)"
_LARGEST_LOG_FACTOR = 3
_MOST_CHANGES = 40
_NO_CHANGE = "No node changed"
_SHARE = "A node's share is its part of all nodes' absolute scores."
_ORDER = "Nodes are in the order of their change from the first checkpoint to the last."


def series_sections(series: Series, graph: Graph) -> Iterator[Section]:
    """The course leads if it shows when the scores settled, and otherwise the changes do."""
    has_course = any(point.accuracy is not None or point.likeness_to_itself for point in series.checkpoints)
    course = [course_figure(series)] if has_course else []
    has_changes = any(comparisons(series).values())
    changes: list[Section] = [changes_figure(series, graph), changes_table(series)] if has_changes else []
    yield from [*course, *changes] if series.settled else [*changes, *course]
    yield checkpoints_table(series)
    if series.important:
        yield nodes_figure(series)
    if isinstance(series, TrackSummary):
        yield tracked_circuit_figure(series)


def course_figure(series: Series) -> Figure:
    rows = [row for point in series.checkpoints for row in _course_rows(point)]
    present, x = {row["measure"] for row in rows}, _checkpoint_axis(series.checkpoints)
    shown = {
        title: {measure: colour for measure, colour in colours.items() if measure in present}
        for title, colours in _CURVES.items()
        if present & colours.keys()
    }
    size = {"width": min(540 // len(shown), 300), "height": 240}
    panels = [
        layered(*settled_mark(series, x), *_curves(colours, x, rows), title=title, **size)
        for title, colours in shown.items()
    ]
    chart = panelled(*panels, columns=3).resolve_scale(color="independent").resolve_legend(color="independent")
    caption = "The dashed line is where the scores had settled. " if series.settled else ""
    caption += (
        "Bands are 95% intervals, and faint lines are single subtasks. The similarity of two checkpoints is taken on "
        "different halves of the examples, so noise keeps even one's similarity to itself below 1."
    )
    title, labels = "Accuracy and similarity at each checkpoint", [point.label for point in series.checkpoints]
    return Figure("course", title, caption, chart, {"course": rows}, lookups={"labels": labels})


def settled_mark(series: Series, x: alt.X) -> list[alt.Chart]:
    """A labelled line at the checkpoint by which the scores had settled, if they did.

    On an axis of labels, the figure needs them as the lookup `labels`.
    """
    if not series.settled:
        return []
    at = f"labels[{series.formed}]" if x.shorthand == "checkpoint:N" else str(series.settled.step)
    place = ONE_ROW.transform_calculate(step=at, checkpoint=at).encode(x)
    label = "settled" if series.settled.step is None else f"settled by {series.settled.step:,}"
    return [place.mark_rule(color=INK, strokeDash=[4, 3]), place.mark_text(y=0, dy=-6, text=label, fontSize=11)]


def _course_rows(point: Point) -> Iterator[Row]:
    by_subtask = point.subtask_accuracy if len(point.subtask_accuracy) > 1 else {}
    figures = [(_WHOLE_TASK, measure, figure) for measure, figure in _measures(point).items()]
    figures += [(name, "accuracy", Interval(value=accuracy)) for name, accuracy in by_subtask.items()]
    for subtask, measure, figure in figures:
        if figure and figure.value is not None:
            numbers = {key: rounded(getattr(figure, key)) for key in ("value", "low", "high")}
            yield _place(point) | {"measure": measure, "subtask": subtask} | numbers


def _place(point: Point) -> Row:
    return {"checkpoint": point.label, "step": point.step}


def _measures(point: Point) -> dict[str, Interval | None]:
    return {
        "accuracy": Interval(value=point.accuracy, low=point.accuracy_low, high=point.accuracy_high),
        "similarity to first": point.likeness_to_first,
        "similarity to last": point.likeness_to_last,
        "similarity to itself": Interval(value=point.likeness_to_itself),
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


def _curves(colours: dict[str, str], x: alt.X, rows: Sequence[Row]) -> list[alt.Chart]:
    """Vega warns of a layer that has no rows."""
    is_accuracy, own = "accuracy" in colours, [row for row in rows if row["measure"] in colours]
    legend = alt.Legend(orient="bottom", direction="vertical", title=None, symbolType="stroke")
    colour = alt.Color("measure:N", legend=None if is_accuracy else legend)
    scale: dict[str, Any] = {"domain": [0, 1]} if is_accuracy else {"zero": False}
    y = y_of("value", scale=scale, axis={"format": ".0%" if is_accuracy else alt.Undefined})
    numbers = dict.fromkeys(("value", "low", "high"), ".1%" if is_accuracy else ".3f")
    details = tooltip("checkpoint", "step", "measure", "subtask", **numbers)
    chosen = alt.Chart().transform_filter(alt.FieldOneOfPredicate("measure", list(colours))).encode(x)
    subtasks = chosen.transform_filter(f"datum.subtask != '{_WHOLE_TASK}'").mark_line(color=SILVER, strokeWidth=1)
    whole = chosen.transform_filter(subtask=_WHOLE_TASK)
    whole = whole.encode(restyled(colour, scale={"domain": list(colours), "range": list(colours.values())}))
    band = whole.transform_filter("isValid(datum.low)").mark_area(opacity=0.15)
    return [
        *[subtasks.encode(y, alt.Detail("subtask:N"), details)] * any(row["subtask"] != _WHOLE_TASK for row in own),
        *[band.encode(y_of("low", scale=scale), alt.Y2("high"))] * any(row["low"] is not None for row in own),
        whole.mark_line(strokeWidth=1.8).encode(y, details),
        whole.mark_point(size=14).encode(y, details),
    ]


def nodes_figure(series: Series) -> Figure:
    points, rows = series.checkpoints, list[Row]()
    appears = {each.node: each.appears for each in series.important}
    order = series.in_order(appears)
    for node in order:
        shares = [point.shares[series.nodes.index(node)] for point in points]
        rows += [
            {"node": node, **_place(point), "share": rounded(share), "of_its_peak": rounded(share / max(shares))}
            | {"appears": number == appears[node] and number > 0}
            for number, (point, share) in enumerate(zip(points, shares, strict=True))
        ]
    cells = alt.Chart().encode(
        _label_axis(points),
        alt.Y("node:N", title=None, scale={"domain": order}),
        tooltip("node", "checkpoint", "step", "appears", share=".2%", of_its_peak=".0%"),
    )
    shade = alt.Color("of_its_peak:Q", title="of its peak", scale=colour_scale(1, signed=False))
    layers = [
        cells.mark_rect(stroke="white", strokeWidth=0.5).encode(
            restyled(shade, legend={"format": ".0%", "gradientLength": 100})
        ),
        cells.transform_filter("datum.appears").mark_point(size=45, fill="white", stroke=INK, strokeWidth=1),
    ]
    chart = layered(*layers, width=min(WIDTH - 60, 60 * len(points)), height=18 * len(order))
    caption = (
        f"A cell is a node's share, against the highest that it ever has. {_SHARE} A dot marks where it reaches half "
        "its final share for good, unless it has that from the start. These are the largest nodes at the end, and any "
        f"that have faded. {_ORDER}"
    )
    return Figure("nodes", "When each important node appears", caption, chart, {"nodes": rows})


def changes_figure(series: Series, graph: Graph) -> Figure:
    mapped = inner_nodes(graph) if graph.layers else [*inner_nodes(graph), Node("input", 0, "input")]
    nodes, picker = {node.node: node._asdict() for node in mapped}, comparison_picker(series)
    rows = [
        {"comparison": number, **nodes[change.node], "share_before": rounded(change.before)}
        | {"share_after": rounded(change.after), "factor": rounded(change.factor.value)}
        | {"_share": rounded(max(change.before, change.after)), "_log": rounded(math.log2(change.factor.value or 1))}
        for number, changes in enumerate(comparisons(series).values())
        for change in changes
        if change.node in nodes
    ]
    grid = node_map(mapped, "_log", _LARGEST_LOG_FACTOR, "d")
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
    drawn = {row["comparison"] for row in rows}
    why_empty = [
        "" if number in drawn else "Only the input changed" if changes else _NO_CHANGE
        for number, changes in enumerate(comparisons(series).values())
    ]
    note = ONE_ROW.mark_text(text=alt.expr("why_empty[comparison]"), y=-12, fontSize=13, fontWeight="bold")
    chart = layered(background, dots, note, width=grid.width, height=grid.height)
    caption = (
        "Each dot is a node that changed beyond noise. Its colour is what its score was multiplied by, and its size is "
        f"its share, before or after, whichever is larger. {_SHARE}"
    )
    return Figure(
        *("changes", "Where the scores changed", caption, chart, {"changes": rows, "nodes": list(nodes.values())}),
        controls=[picker],
        lookups={"why_empty": why_empty},
        exported=lambda: {"changes": named(rows, picker)},
        tables={"": ["node", "factor"]},
    )


def tracked_circuit_figure(summary: TrackSummary) -> Figure:
    labels, circuits = [each.label for each in summary.checkpoints], [each.top_edges for each in summary.checkpoints]
    slider = choice("checkpoint", "checkpoint", labels, len(labels) - 1, is_slider=True)
    caption = f"The edges with the largest scores, for the whole task. {score_key(dict(summary.arguments))}"
    title = "The circuit at each checkpoint"
    return circuits_figure("circuit", title, caption, circuits, summary.graph, slider, details=shares_of(summary))


def shares_of(series: Series) -> Details:
    """So that the explorer gives a node the figure and the place that it has on the rest of the page."""
    nodes = series.in_order(each.node for each in series.important)
    return Details([point.shares for point in series.checkpoints], shares_of=nodes)


def comparisons(series: Series) -> dict[str, Sequence[NodeChange]]:
    """The changes from the first checkpoint to the last, and then at each step between."""
    points = series.checkpoints
    steps = {f"{before.label} to {after.label}": after.changes for before, after in pairwise(points)}
    return {f"{points[0].label} to {points[-1].label}": series.overall.nodes, **steps}


def comparison_picker(series: Series) -> Control:
    """It starts at the first comparison in which any node changed."""
    changes = comparisons(series)
    return choice("comparison", "from", list(changes), next((i for i, each in enumerate(changes.values()) if each), 0))


def checkpoints_table(series: Series) -> Table:
    rows = [
        [
            point.label,
            format_number(point.accuracy, ".0%"),
            format_number(point.stability.value if point.stability else None),
            *(format_number(each.value) for each in (point.likeness_to_first, point.likeness_to_last)),
            (changed_nodes(series, point) or "none") if number and series.blocks > 1 else MISSING,
        ]
        for number, point in enumerate(series.checkpoints)
    ]
    columns = ["checkpoint", "accuracy", "stability", "similarity to first", "similarity to last", "nodes that changed"]
    return Table("Checkpoints", "The last column has the largest changes since the checkpoint before.", columns, rows)


def _share(share: float) -> str:
    """Most heads of a large model have far less than 1%."""
    return format_number(share, ".2%" if share >= 0.001 else ".4%")


def changes_table(series: Series) -> Table:
    picker, changes = comparison_picker(series), list(comparisons(series).values())

    def rows_at(comparison: float) -> list[list[str]]:
        largest = {change.node: change for change in changes[int(comparison)][:_MOST_CHANGES]}
        rows = [
            [
                *(change.node, _share(change.before), _share(change.after)),
                *(format_interval(change.factor, ".3g"), format_p(change.p_value)),
            ]
            for change in map(largest.__getitem__, series.in_order(largest))
        ]
        return rows or [[_NO_CHANGE, *[MISSING] * 4]]

    caption = (
        f"These are the largest changes, up to {_MOST_CHANGES}. {_ORDER} The factor is what a node's score was "
        f"multiplied by on typical examples, beyond the median node's, and stops at {LARGEST_FACTOR:,.0f} either way. "
        f"Brackets hold its 95% interval. The p-value is for a factor beyond {MARGIN:g}, and is corrected for the "
        "number of nodes."
    )
    columns = ["node", "share before", "share after", "factor", "p"]
    return Table("Nodes that changed", caption, columns, rows_at(float(picker.start)), control=picker, rows_at=rows_at)
