"""What all charts share: colours, type, and shorthands for Vega-Lite, which is written as plain dictionaries."""

from collections.abc import Sequence
from typing import Any

from edgewise.stats.plain import Json

# Okabe and Ito's colours, which stay apart under every common colour blindness.
BLUE, ORANGE, GREEN, RED, SKY, PINK, YELLOW = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#56b4e9",
    "#cc79a7",
    "#f0e442",
)
PALETTE = [BLUE, ORANGE, GREEN, RED, SKY, PINK, YELLOW]
INK, GREY, FAINT = "#1f2328", "#8c959f", "#e4e7eb"
DIVERGING = ["#8f3a00", "#e08a3c", "#f7f7f7", "#4f9fcf", "#08456e"]
SEQUENTIAL = ["#f7f7f7", "#4f9fcf", "#08456e"]

WIDTH = 600
"""Of a chart's plotting area. With its axes and legend it then fits a window of 800 pixels."""

_TEXT = {"labelColor": INK, "titleColor": INK, "labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal"}
THEME: Json = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "aria": False,  # a description of every mark is slow, and is built as an expression from titles
    "view": {"stroke": None},
    "axis": {**_TEXT, "grid": False, "domainColor": GREY, "tickColor": GREY, "gridColor": FAINT, "titlePadding": 8},
    "axisDiscrete": {"domain": False, "ticks": False, "labelPadding": 4, "labelLimit": 150},
    "axisY": {"minExtent": 18},
    "legend": {**_TEXT, "gradientThickness": 10, "labelLimit": 220, "titleLimit": 300},
    "header": _TEXT,
    "title": {"color": INK, "fontSize": 12, "fontWeight": "bold", "subtitleColor": INK, "subtitleFontSize": 11},
    "range": {"category": PALETTE},
    "mark": {"color": BLUE},
    "rule": {"color": BLUE},
    "text": {"color": INK, "fontSize": 10},
    "point": {"filled": True, "size": 60, "opacity": 1},
    "concat": {"spacing": 24},
}


def number(field: str, title: str | None = None, **more: Any) -> Json:
    return {"field": field, "type": "quantitative", "title": title, **more}


def category(field: str, title: str | None = None, order: Sequence[Any] | None = None, **more: Any) -> Json:
    scale = {"scale": {"domain": list(order), **more.pop("scale", {})}} if order is not None else {}
    return {"field": field, "type": "nominal", "title": title, **scale, **more}


def pixels(field: str, **more: Any) -> Json:
    """A position that goes through no scale."""
    return number(field, scale=None, **more)


def tips(*fields: str, **formats: str) -> list[Json]:
    """A tooltip of text `fields`, and then of numbers, each with its d3 format."""
    return [*(category(f, f) for f in fields), *(number(f, f, format=form) for f, form in formats.items())]


def mark(kind: str, look: Json | None = None, *, data: str = "", steps: Sequence[Json] = (), **encoding: Any) -> Json:
    """One mark over the dataset `data`, after the transforms `steps`."""
    chart: Json = {"mark": {"type": kind, **(look or {})}, "encoding": encoding}
    return chart | ({"data": {"name": data}} if data else {}) | ({"transform": list(steps)} if steps else {})


def guide(kind: str, look: Json, **places: float | str) -> Json:
    """One mark that shows no data, such as a line at zero. A place is a value on its axis, or an expression."""
    encoding: Json = {axis: {"datum": _value(at)} for axis, at in places.items()}
    encoding |= {axis: encoding[axis] | {"type": "quantitative"} for axis in "xy" if axis in encoding}
    return mark(kind, look, **encoding) | {"data": {"values": [{}]}}


def where(test: str) -> Json:
    return {"filter": test}


def let(**expressions: str) -> list[Json]:
    return [{"calculate": expression, "as": name} for name, expression in expressions.items()]


def layers(*marks: Json, width: float, height: float, **more: Any) -> Json:
    return {"layer": list(marks), "width": width, "height": height, **more}


def panels(charts: Sequence[Json], columns: int, **more: Any) -> Json:
    return {"concat": list(charts), "columns": columns, **more}


def diverging(limit: float | str) -> Json:
    """Orange below zero and blue above, up to a number or an expression."""
    ends = [_value(f"-({limit})" if isinstance(limit, str) else -limit), _value(limit)]
    return {"domain": ends, "range": DIVERGING, "interpolate": "lab", "clamp": True}


def sequential(limit: float | str = 1) -> Json:
    return {"domain": [0, _value(limit)], "range": SEQUENTIAL, "interpolate": "lab", "clamp": True}


def heat_map(x: Json, y: Json, colour: Json, tooltip: list[Json], *, form: str, most: int = 520) -> Json:
    """`x` and `y` are categories with an order. Cells with the room for it show their value in the format `form`."""
    columns, rows = (len(axis["scale"]["domain"]) for axis in (x, y))
    cell = max(min(48, most // max(columns, rows)), 4)
    font = {"labelFontSize": min(11, cell), "labelOverlap": cell < 7}
    is_flat = max(len(str(label)) for label in x["scale"]["domain"]) * 6 < cell
    x = x | {"axis": font | {"labelAngle": 0 if is_flat else -45 if cell > 20 else -90} | x.get("axis", {})}
    y = y | {"axis": font | y.get("axis", {})}
    legend = {"format": form, "gradientLength": min(max(cell * rows - 20, 80), 200)}
    known = [where(f"isValid(datum['{colour['field']}'])")]
    marks = [mark("rect", steps=known, x=x, y=y, color={"legend": legend} | colour, tooltip=tooltip)]
    if cell >= 32:
        limit = colour["scale"]["domain"][1]
        is_dark = f"abs(datum['{colour['field']}']) > 0.55 * {limit['expr'] if isinstance(limit, dict) else limit}"
        ink = {"condition": {"test": is_dark, "value": "white"}, "value": INK}
        text = number(colour["field"], format=form)
        marks.append(mark("text", {"fontSize": 11}, steps=known, x=x, y=y, text=text, color=ink, tooltip=tooltip))
    return layers(*marks, width=cell * columns, height=cell * rows)


def _value(value: float | str) -> float | Json:
    return {"expr": value} if isinstance(value, str) else value


def rounded(value: float | None) -> float | None:
    """To the four digits that a chart can use, which keeps the page small."""
    return None if value is None else float(f"{value:.4g}")
