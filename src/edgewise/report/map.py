"""The t-SNE map, with labels that cover neither a point nor each other."""

import math
from collections.abc import Sequence
from itertools import product

from edgewise.report.figures import Figure
from edgewise.report.style import (
    GREY,
    WIDTH,
    category,
    layers,
    mark,
    number,
    rounded,
    tips,
    where,
)
from edgewise.report.tree import family_colours
from edgewise.stats.plain import Json

Point = tuple[float, float]
Box = tuple[float, float, float, float]
"""A centre, and half the width and the height."""

_HALF_LINE, _HALF_POINT = 6, 5
_ANGLES = [math.radians(degrees) for degrees in (90, 270, 0, 180, 45, 135, 315, 225, 20, 160, 340, 200)]
_LABEL_LIMIT = 110
_SHAPES = ["circle", "square", "triangle-up", "diamond", "triangle-down"]


def tsne(summary: Json) -> Figure:
    placed = [(subtask, point) for subtask, point in zip(summary["subtasks"], summary["tsne"], strict=True) if point]
    height = 320 if len(placed) <= 16 else 480
    domains = [_padded([point[axis] for _, point in placed]) for axis in (0, 1)]
    (left, right), (bottom, top) = domains
    spots = [(WIDTH * (x - left) / (right - left), height * (top - y) / (top - bottom)) for _, (x, y) in placed]
    texts = label_places(spots, [min(5.6 * len(s["name"]), _LABEL_LIMIT) for s, _ in placed], (WIDTH, height))
    is_alone = [len(family["members"]) == 1 for family in summary["families"]]
    rows = [
        {"subtask": s["name"], "family": "alone" if is_alone[s["family"]] else str(s["family"] + 1)}
        | {"x": rounded(x), "y": rounded(y), "label_x": round(dx), "label_y": round(dy)}
        for (s, (x, y)), (dx, dy) in zip(placed, texts, strict=True)
    ]
    bare = {"labels": False, "ticks": False}
    x, y = (
        number(field, f"t-SNE {i + 1}", axis=bare, scale={"domain": domains[i], "nice": False, "zero": False})
        for i, field in enumerate("xy")
    )
    coloured = {str(i): colour for i, colour in enumerate(family_colours(summary), 1) if colour != GREY}
    coloured |= {"alone": GREY} if any(is_alone) else {}
    legend = {"title": f"family at α = {summary['analysis']['alpha']:g}"} if len(coloured) > 1 else None
    colours = category("family", None, list(coloured), scale={"range": list(coloured.values())}, legend=legend)
    shapes = category("family", None, list(coloured), scale={"range": _SHAPES}, legend=legend)
    offsets = {"xOffset": {"expr": "datum.label_x"}, "yOffset": {"expr": "datum.label_y"}}
    end = {"x2Offset": {"expr": "datum.label_x * (1 - 7 / hypot(datum.label_x, datum.label_y))"}}
    end |= {"y2Offset": {"expr": "datum.label_y * (1 - 7 / hypot(datum.label_x, datum.label_y))"}}
    far = [where("abs(datum.label_y) > 14 || abs(datum.label_x) > 24")]
    chart = layers(
        mark("rule", end | {"color": "#c8cdd3"}, steps=far, x=x, y=y, x2={"field": "x"}, y2={"field": "y"}),
        mark("point", {"size": 70}, x=x, y=y, color=colours, shape=shapes, tooltip=tips("subtask", "family")),
        mark("text", offsets | {"limit": _LABEL_LIMIT}, x=x, y=y, text=category("subtask"), tooltip=tips("subtask")),
        width=WIDTH,
        height=height,
    )
    caption = "Subtasks with similar circuits lie close together, while long distances mean little."
    return Figure("map", "Map of circuits", caption, chart, {"subtasks": rows})


def _padded(values: Sequence[float]) -> list[float]:
    margin = (max(values) - min(values)) * 0.1 or 1
    return [min(values) - margin, max(values) + margin]


def label_places(points: Sequence[Point], widths: Sequence[float], size: Point) -> list[Point]:
    """Each label's offset from its point, in pixels: in turn, the nearest that is free and within `size`."""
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
    x, y, across, up = box
    is_inside = across <= x <= size[0] - across and up <= y <= size[1] - up
    return is_inside and all(abs(x - a) >= across + c or abs(y - b) >= up + d for a, b, c, d in taken)
