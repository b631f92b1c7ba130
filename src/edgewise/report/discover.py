"""The groups that `discover` found: a map of the examples, each group's circuit on every group, and their tables."""

from collections.abc import Iterator
from typing import Any

import altair as alt

from edgewise.report.figures import (
    MISSING,
    Figure,
    Row,
    Section,
    Table,
    accuracy_cells,
    accuracy_columns,
    choice,
    format_interval,
    format_number,
    format_p,
    pictured,
    rounded,
)
from edgewise.report.style import PALETTE, WIDTH, Categories, Grid, tooltip
from edgewise.store.summaries import DiscoverySummary, GroupTransfer, MapPoint

_GRADES = {True: "right", False: "wrong", None: "not graded"}
_SHAPES = ["circle", "square", "triangle-up", "diamond", "triangle-down", "cross"]
"""One fewer than the colours, so that no two of up to 42 values look the same."""


def discovery_sections(summary: DiscoverySummary) -> Iterator[Section]:
    yield map_figure(summary)
    yield groups_table(summary)
    yield typical_table(summary)
    if summary.transfer:
        yield transfer_figure(summary, summary.transfer)
    yield from evidence_tables(summary)


def map_figure(summary: DiscoverySummary) -> Figure:
    shown = summary.map
    is_graded = any(point.correct is not None for point in shown.points)
    colourings = ["group", *(["graded"] if is_graded else []), "half", *(f"column {name}" for name in shown.columns)]
    rows = []
    for point in shown.points:
        row = _row(point)
        colours = [*(row[name] for name in colourings if name in row), *point.values]
        rows.append(row | {f"_colour{number}": value for number, value in enumerate(colours)})

    axis: dict[str, Any] = {"labels": False, "ticks": False}
    legend = alt.Legend(title=None, symbolLimit=42, labelExpr="(colouring ? '' : 'group ') + datum.label")
    by_number = alt.EncodingSortField("_order", op="min")
    dots = alt.Chart(width=WIDTH - 40, height=420).mark_point(size=50 if len(rows) < 400 else 20, opacity=0.75)
    chart = dots.transform_calculate(
        marked="datum['_colour' + colouring]",
        _order="colouring ? datum.marked : datum.group",
        _column=f"colouring < {len(colourings) - len(shown.columns)} ? null : datum.marked",
    )
    chart = chart.encode(
        alt.X("x:Q", title=f"{shown.method} 1", scale={"zero": False, "padding": 12, "nice": False}, axis=axis),
        alt.Y("y:Q", title=f"{shown.method} 2", scale={"zero": False, "padding": 12, "nice": False}, axis=axis),
        alt.Color("marked:N", legend=legend, sort=by_number, scale={"range": PALETTE}),
        alt.Shape("marked:N", legend=legend, sort=by_number, scale={"range": _SHAPES}),
        [
            *tooltip("_image", "row", "prompt", "answer", "group", "graded", "half"),
            alt.Tooltip("_column:N", title="{colouring}"),
            *tooltip(x=".3f", y=".3f"),
        ],
    )
    some = f" These are {len(rows):,} of the {summary.n:,} examples, at random." if len(rows) < summary.n else ""
    distances = " Long distances mean little." if shown.method == "t-SNE" else ""
    caption = f"Examples with similar circuits lie close together. Point at one to see it.{distances}{some}"
    controls = [choice("colouring", "colour by", colourings)]
    return Figure("examples", "Map of the examples", caption, chart, {"examples": rows}, controls)


def _row(point: MapPoint) -> Row:
    return {
        "row": point.row,
        "prompt": point.prompt,
        "answer": point.answer,
        "group": point.group,
        "graded": _GRADES[point.correct],
        "half": "held out" if point.held_out else "placed the groups",
        "x": point.x,
        "y": point.y,
    } | ({"_image": point.image} if point.image else {})


def transfer_figure(summary: DiscoverySummary, transfer: GroupTransfer) -> Figure:
    names = [group.name for group in summary.details]
    rows: list[Row] = [
        {"circuit": names[a], "examples": name, "edges": edges}
        | {"faithfulness": rounded(transfer.faithfulness[a][b]), "error": rounded(transfer.error[a][b])}
        for a, edges in enumerate(transfer.edges)
        for b, name in enumerate(names)
    ]
    details = tooltip("circuit", "examples", edges=",d", faithfulness=".2f", error=".2f")
    across, down = (
        Categories("examples", "run on held-out examples of", names),
        Categories("circuit", "circuit of", names),
    )
    is_signed = any((row["faithfulness"] or 0) < -0.25 for row in rows)
    chart = Grid(across, down, details).heat_map("faithfulness", ".2f", signed=is_signed)
    sizes = " to ".join(f"{size:,}" for size in sorted({min(transfer.edges), max(transfer.edges)}))
    caption = (
        f"A row is one group's circuit, of {sizes} edges, with every other edge ablated. "
        "The whole model scores 1, and the empty circuit 0."
    )
    return Figure("transfer", "Does a group's circuit work on the others?", caption, chart, {"cells": rows})


def groups_table(summary: DiscoverySummary) -> Table:
    rows = [
        [
            group.name,
            format_number(group.n, ",d"),
            format_number(group.rows, ",d"),
            *accuracy_cells(summary.details, group),
            ", ".join(each.node for each in group.nodes) or MISSING,
        ]
        for group in summary.details
    ]
    caption = "Rows that repeat each other are one example. Accuracy is over the examples that have an answer."
    return Table("Groups", caption, ["group", "examples", "rows", *accuracy_columns(summary.details), "leans on"], rows)


def typical_table(summary: DiscoverySummary) -> Table:
    rows = [[group.name, prompt] for group in summary.details for prompt in group.typical]
    if all(group.images for group in summary.details):
        rows = [
            [g.name, pictured(*both)] for g in summary.details for both in zip(g.typical, g.images or (), strict=False)
        ]
        return Table(
            "Typical images", "Those whose circuits are nearest their group's centre.", ["group", "image"], rows
        )
    caption = "The examples whose circuits are nearest their group's centre. Only the end of a long prompt is shown."
    return Table("Typical prompts", caption, ["group", "prompt"], rows)


def evidence_tables(summary: DiscoverySummary) -> Iterator[Table]:
    rows = [
        [
            f"the column {each.name!r}" if each.is_column else each.name,
            format_number(each.explained, ".0%"),
            format_number(each.rand_index),
        ]
        for each in summary.explanations
    ]
    caption = (
        "Explained is how much of the error of always guessing the largest group is removed by knowing this, on "
        "held-out examples. The adjusted Rand index is 1 if its values and the groups are the same partition, and 0 by "
        "chance."
    )
    yield Table("What else explains the groups", caption, ["knowing", "explained", "adjusted Rand index"], rows)

    rows = [
        [
            "the best split in two" if summary.best_split else "{} and {}".format(*pair.groups),
            format_interval(pair.dissociation),
            "yes" if pair.distinct else "no",
            format_interval(pair.shared),
            format_p(pair.gap_p),
        ]
        for pair in ([summary.best_split] if summary.best_split else summary.separations)
    ]
    caption = "On held-out examples, with 95% intervals. The gap is one between the two groups' scores."
    if margin := summary.arguments.get("margin"):
        caption += f" Two groups are distinct if their dissociation D is surely above {margin:g}."
    yield Table("How the groups differ", caption, ["groups", "D", "distinct", "likeness", "p of the gap"], rows)

    rows = [
        [group.name, each.node, format_number(each.share, ".1%"), format_number(each.share_elsewhere, ".1%")]
        for group in summary.details
        for each in group.nodes
    ]
    caption = (
        "A node's share is its part of all nodes' absolute scores, on the average held-out example. It was chosen on "
        "the other examples."
    )
    yield Table("The nodes that set each group apart", caption, ["group", "node", "in it", "in the others"], rows)
