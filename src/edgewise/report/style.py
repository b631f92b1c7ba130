"""What all charts share: colours, fonts, tooltips, and a menu of panels."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import altair as alt
from altair.typing import ChartType

from edgewise.report import colours
from edgewise.report.figures import Control, Figure, named

PALETTE, GREY = colours.PALETTE, colours.GREY
BLUE, ORANGE, _, RED = PALETTE[:4]
INK, SLATE, SILVER, FAINT = "#1f2328", "#57606a", "#c8cdd3", "#e4e7eb"

WIDTH = 600
"""The width of a plotting area that, with its axes and legend, fits a window of 800 pixels."""

_TEXT = {"labelColor": INK, "labelFontSize": 11, "titleColor": INK, "titleFontSize": 12, "titleFontWeight": "normal"}
CONFIG = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "aria": False,  # describing every mark is slow, and would paste titles into expressions
    "view": {"stroke": None},
    "axis": {**_TEXT, "grid": False, "domainColor": GREY, "tickColor": GREY, "gridColor": FAINT, "titlePadding": 8},
    "axisDiscrete": {"domain": False, "ticks": False, "labelPadding": 4, "labelLimit": 150},
    "axisY": {"minExtent": 18},
    "legend": {**_TEXT, "gradientThickness": 10, "labelLimit": 220, "titleLimit": 300, "symbolOpacity": 1},
    "title": {"color": INK, "fontSize": 12, "fontWeight": "bold"},
    "range": {"category": PALETTE},
    "mark": {"color": BLUE},
    "rule": {"color": BLUE},
    "text": {"color": INK, "fontSize": 10},
    # Without a tooltip of its own, a mark shows the fields that place it.
    "line": {"tooltip": True},
    "bar": {"tooltip": True},
    "point": {"filled": True, "size": 60, "opacity": 1, "tooltip": True},
    "concat": {"spacing": 24},
}

ONE_ROW = alt.Chart(alt.sequence(0, 1))
"""The base of a single mark that shows no data, such as a line at zero."""
DASHED_LINE = ONE_ROW.mark_rule(color=GREY, strokeDash=[3, 3])


def dataset(name: str) -> alt.Chart:
    """A chart of one of the figure's datasets."""
    return alt.Chart(alt.NamedData(name))


class _Layers(alt.LayerChart):
    """Altair copies a chart's layers whenever it copies the chart, to lift their parameters. These have none."""

    def __init__(self, layer: Iterable[ChartType] = (), **properties: Any) -> None:
        super().__init__(**properties)
        self.layer = list(layer)


class _Panels(alt.ConcatChart):
    """The same for panels."""

    def __init__(self, concat: Iterable[ChartType] = (), **properties: Any) -> None:
        super().__init__(**properties)
        self.concat = list(concat)


def layered(*layers: ChartType, **properties: Any) -> alt.LayerChart:
    """`alt.layer` without its copies, which would take half of a page's time. Give a size here, not to a layer."""
    return _Layers(layers, **properties)


def panelled(*panels: ChartType, **properties: Any) -> alt.ConcatChart:
    """`alt.concat` without its copies."""
    return _Panels(panels, **properties)


def tooltip(*texts: str, **numbers: str) -> list[alt.Tooltip]:
    """Text fields, and then numeric fields with their d3 formats."""
    fields = [(f, "N", alt.Undefined) for f in texts] + [(f, "Q", format) for f, format in numbers.items()]
    return [alt.Tooltip(f"{f}:{kind}", title=f.replace("_", " "), format=format) for f, kind, format in fields]


def colour_scale(limit: float | str, *, signed: bool) -> alt.Scale:
    """From white at zero to blue at `limit`, which may be an expression. A signed scale goes on to orange below."""
    shades = ["#8f3a00", "#e08a3c", "#f7f7f7", "#4f9fcf", "#08456e"]
    domain = [alt.ExprRef(f"-({limit})" if signed else "0"), alt.ExprRef(str(limit))]
    return alt.Scale(domain=domain, range=shades if signed else shades[2:], interpolate="lab", clamp=True)


def picked_figure(figure: Figure, picker: Control, columns: int = 1) -> Figure:
    """Draw only the rows whose field `picker.name` is the one picked. On paper, each choice is a panel."""

    def chart(index: int | str) -> ChartType:
        title = alt.Title(alt.expr(f"names[{index}]"), limit=WIDTH)
        return figure.chart.transform_filter(f"datum.{picker.name} == {index}").properties(title=title)

    def paper() -> ChartType:
        return panelled(*map(chart, range(len(picker.texts))), columns=columns)

    controls = [picker] if len(picker.texts) > 1 else []
    shown = chart(picker.name if controls else 0)
    return replace(
        figure,
        chart=shown,
        controls=controls,
        paper=paper,
        lookups={"names": list(picker.texts)},
        exported=lambda: {name: named(rows, picker) for name, rows in figure.plotted_values().items()},
    )
