"""The t-SNE map of the subtasks, coloured by their families at the chosen α."""

import math
from collections.abc import Sequence
from itertools import product

import altair as alt

from edgewise.report.family_tree import alpha_slider, families_by_alpha
from edgewise.report.figures import Figure, Row, rounded
from edgewise.report.style import GREY, SILVER, WIDTH, layered, tooltip
from edgewise.stats.results import StabilityStatistics

Point = tuple[float, float]
Box = tuple[float, float, float, float]
"""A centre, half the width, and half the height."""

_HALF_LINE, _HALF_POINT = 6, 5
_ANGLES = [math.radians(degrees) for degrees in (90, 270, 0, 180, 45, 135, 315, 225, 20, 160, 340, 200)]
_SHAPES = ["circle", "square", "triangle-up", "diamond", "triangle-down"]
_LABEL_LIMIT = 110


def tsne_figure(stats: StabilityStatistics) -> Figure:
    points = {name: point for name, point in zip(stats.names, stats.tsne or (), strict=True) if point}
    height = 320 if len(points) <= 16 else 480
    (left, right), (bottom, top) = (_padded(values) for values in zip(*points.values(), strict=True))
    pixels = [(WIDTH * (x - left) / (right - left), height * (top - y) / (top - bottom)) for x, y in points.values()]
    offsets = _label_offsets(pixels, [min(5.6 * len(name), _LABEL_LIMIT) for name in points], (WIDTH, height))
    rows: list[Row] = [
        {"subtask": name, "x": rounded(x), "y": rounded(y), "_number": stats.names.index(name)}
        | {"_label_x": round(dx), "_label_y": round(dy)}
        for (name, (x, y)), (dx, dy) in zip(points.items(), offsets, strict=True)
    ]
    control, now = alpha_slider(stats), "colourings[indexof(alphas, alpha)]"
    labels, legend = alt.ExprRef(f"{now}.labels"), alt.Legend(title="family")
    colours = [alt.ExprRef(f"{now}.colours[{i}] || '{GREY}'") for i in range(len(stats.names) // 2 + 1)]
    dots = alt.Chart().transform_calculate(family=f"{now}.labels[{now}.of_subtask[datum._number]]").mark_point(size=70)
    dots = dots.encode(
        alt.Color("family:N", legend=legend).scale(domain=labels, range=colours),
        alt.Shape("family:N", legend=legend).scale(domain=labels, range=_SHAPES),
        tooltip("subtask", "family", x=".3~g", y=".3~g"),
    )
    text = alt.Chart().mark_text(dx=alt.expr("datum._label_x"), dy=alt.expr("datum._label_y"), limit=_LABEL_LIMIT)
    text = text.encode(alt.Text("subtask:N"), tooltip("subtask"))
    chart = layered(_leader_lines(), dots, text, width=WIDTH, height=height).encode(
        alt.X("x:Q", title="t-SNE 1").scale(domain=[left, right]).axis(labels=False, ticks=False),
        alt.Y("y:Q", title="t-SNE 2").scale(domain=[bottom, top]).axis(labels=False, ticks=False),
    )
    caption = "Subtasks with like scores lie close together. Long distances mean little."
    lookups = {"alphas": control.values, "colourings": _colourings(stats)}

    def exported() -> dict[str, list[Row]]:
        families = enumerate(families_by_alpha(stats)[stats.analysis.alpha], 1)
        numbers = {member: number for number, family in families for member in family.members}
        return {"subtasks": [row | {"alpha": control.start, "family": numbers[row["_number"]]} for row in rows]}

    return Figure(
        *("map", "Map of scores", caption, chart, {"subtasks": rows}, [control]), lookups=lookups, exported=exported
    )


def _colourings(stats: StabilityStatistics) -> list[Row]:
    """At each α, the legend's labels and colours, and which of them each subtask has."""
    colourings = []
    for families in families_by_alpha(stats).values():
        joined = [family for family in families if len(family.members) > 1]
        entries = {str(number): family.colour for number, family in enumerate(joined, 1)}
        entries |= {"alone": GREY} if len(joined) < len(families) else {}
        places = {member: place for place, family in enumerate(joined) for member in family.members}
        of_subtask = [places.get(subtask, len(joined)) for subtask in range(len(stats.names))]
        colourings.append({"labels": list(entries), "colours": list(entries.values()), "of_subtask": of_subtask})
    return colourings


def _leader_lines() -> alt.Chart:
    """From a point to 7 pixels short of its label, where that is far away."""
    far = alt.Chart().transform_filter("abs(datum._label_y) > 14 || abs(datum._label_x) > 24")
    x, y = (alt.expr(f"datum._label_{axis} * (1 - 7 / hypot(datum._label_x, datum._label_y))") for axis in "xy")
    return far.mark_rule(x2Offset=x, y2Offset=y, color=SILVER).encode(alt.X2("x"), alt.Y2("y"))


def _padded(values: Sequence[float]) -> list[float]:
    margin = (max(values) - min(values)) * 0.1 or 1
    return [min(values) - margin, max(values) + margin]


def _label_offsets(points: Sequence[Point], widths: Sequence[float], size: Point) -> list[Point]:
    """Each label's offset from its point, in pixels. Each in turn takes the nearest free spot within `size`."""
    taken: list[Box] = [(x, y, _HALF_POINT, _HALF_POINT) for x, y in points]
    offsets = []
    for (x, y), width in zip(points, widths, strict=True):
        half = width / 2 + 1
        boxes = (
            (x + (half + gap) * math.cos(angle), y - (_HALF_LINE + gap) * math.sin(angle), half, _HALF_LINE)
            for gap, angle in product(range(_HALF_POINT + 1, 200, 6), _ANGLES)
        )
        box = next((box for box in boxes if _is_free(box, taken, size)), (x, y - 12, half, _HALF_LINE))
        taken.append(box)
        offsets.append((box[0] - x, box[1] - y))
    return offsets


def _is_free(box: Box, taken: Sequence[Box], size: Point) -> bool:
    x, y, half_width, half_height = box
    is_inside = half_width <= x <= size[0] - half_width and half_height <= y <= size[1] - half_height
    return is_inside and all(abs(x - a) >= half_width + w or abs(y - b) >= half_height + h for a, b, w, h in taken)
