"""The charts of `discover`: a map of the examples, and each group's circuit on every group."""

from typing import Any

import altair as alt

from edgewise.report.figures import Figure, Row, choice, rounded
from edgewise.report.grids import Categories, Grid
from edgewise.report.style import PALETTE, WIDTH, tooltip
from edgewise.store.discovery import DiscoverySummary, GroupTransfer, MapPoint

_GRADES = {True: "right", False: "wrong", None: "not graded"}
_SHAPES = ["circle", "square", "triangle-up", "diamond", "triangle-down", "cross"]
"""One fewer than the colours, so that no two of up to 42 values look the same."""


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
    legend = alt.Legend(title=None, symbolLimit=42)
    by_number = alt.EncodingSortField("_order", op="min")
    dots = alt.Chart(width=WIDTH, height=420).mark_point(size=50 if len(rows) < 400 else 20, opacity=0.75)
    chart = dots.transform_calculate(
        marked="datum['_colour' + colouring]", _order="colouring ? datum.marked : datum.group"
    )
    chart = chart.encode(
        alt.X("x:Q", title=f"{shown.method} 1").scale(zero=False, padding=12, nice=False).axis(**axis),
        alt.Y("y:Q", title=f"{shown.method} 2").scale(zero=False, padding=12, nice=False).axis(**axis),
        alt.Color("marked:N", legend=legend, sort=by_number).scale(range=PALETTE),
        alt.Shape("marked:N", legend=legend, sort=by_number).scale(range=_SHAPES),
        tooltip("_image", "prompt", "answer", "group", "graded", "half", "marked", row="d", x=".3f", y=".3f"),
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
    caption = (
        f"A row is one group's circuit, of {min(transfer.edges):,} to {max(transfer.edges):,} edges, with every other "
        "edge ablated. The whole model scores 1, and the empty circuit 0."
    )
    return Figure("transfer", "Does a group's circuit work on the others?", caption, chart, {"cells": rows})
