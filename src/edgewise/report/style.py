"""What all charts share: colours, fonts and tooltips, and heat maps, curves over training and dots with intervals."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import altair as alt
from altair.typing import ChartType

from edgewise.report.figures import Control, Figure, Row, named
from edgewise.stats.estimates import Interval

Channel = TypeVar("Channel", bound=alt.SchemaBase)

PALETTE = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#f0e442"]
"""Okabe and Ito's colours, which stay distinct under every common colour blindness."""
GREY = "#8c959f"


BLUE, ORANGE, _, RED = PALETTE[:4]
INK, SLATE, SILVER, FAINT = "#1f2328", "#57606a", "#c8cdd3", "#e4e7eb"

VERDICT_COLOURS = {"different": ORANGE, "alike": BLUE, "too noisy": GREY, "untested": SILVER}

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

SHARE = ".0%"
"""The format of a share, whose axis runs from 0 to 1."""


def dataset(name: str) -> alt.Chart:
    """A chart of one of the figure's datasets."""
    return alt.Chart(alt.NamedData(name))


def selection(chart: alt.Chart) -> alt.Chart:
    """A mark that only shows what the reader chose, and so is left out of every saved picture."""
    return chart.transform_filter("on_page")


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


def restyled(channel: Channel, **properties: Any) -> Channel:
    """A copy with these properties. Each use of one of Altair's own setters, such as `.scale()`, builds a docstring."""
    copy = channel.copy()
    for name, value in properties.items():
        copy[name] = value
    return copy


def title_of(field: str) -> str:
    """A page has one word for each of the two measures, whose stored names are "raw" and "shared"."""
    return {"raw": "similarity", "shared": "likeness"}.get(field, field.replace("_", " "))


def tooltip(*texts: str, **numbers: str) -> list[alt.Tooltip]:
    """Text fields, and then numeric fields with their d3 formats."""
    fields = [(f, "N", alt.Undefined) for f in texts] + [(f, "Q", format) for f, format in numbers.items()]
    return [alt.Tooltip(f"{f}:{kind}", title=title_of(f), format=format) for f, kind, format in fields]


def colour_scale(limit: float | str, *, signed: bool, root: bool = False) -> alt.Scale:
    """From white at zero to blue at `limit`, which may be an expression. A signed scale goes on to orange below.

    Scores span orders of magnitude, so they go by their square `root`, or all but a few would be nearly white.
    """
    shades = ["#8f3a00", "#e08a3c", "#f7f7f7", "#4f9fcf", "#08456e"]
    domain = [alt.ExprRef(f"-({limit})" if signed else "0"), alt.ExprRef(str(limit))]
    return alt.Scale(
        type="sqrt" if root else "linear",
        domain=domain,
        range=shades if signed else shades[2:],
        interpolate="lab",
        clamp=True,
    )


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


class Categories(NamedTuple):
    field: str
    title: str
    order: Sequence[Any]


class Grid:
    """Square cells, in at most about `size` pixels each way. Marks made from `base` stand in their rows' cells."""

    def __init__(self, columns: Categories, rows: Categories, tooltip: list[alt.Tooltip], size: int = 520) -> None:
        self.cell = cell = max(min(48, size // max(len(columns.order), len(rows.order))), 4)
        self.width, self.height = cell * len(columns.order), cell * len(rows.order)
        labels_fit = 6 * max(len(str(label)) for label in columns.order) < cell
        angle = 0 if labels_fit else -45 if cell > 20 else -90
        font: dict[str, Any] = {"labelFontSize": min(11, cell), "labelOverlap": cell < 7}
        x = alt.X(f"{columns.field}:N", axis={"title": columns.title, "labelAngle": angle, **font})
        y = alt.Y(f"{rows.field}:N", axis={"title": rows.title, **font})
        self.base = alt.Chart().encode(
            restyled(x, scale={"domain": columns.order}), restyled(y, scale={"domain": rows.order}), tooltip
        )

    def heat_map(
        self,
        field: str,
        format: str,
        *,
        signed: bool = False,
        limit: float | str = 1,
        title: str | None = None,
        root: bool = False,
    ) -> alt.LayerChart:
        """Colour each cell by `field`, and write the value in it if there is room."""
        known = self.base.transform_filter(f"isValid(datum.{field})")
        colour = alt.Color(
            f"{field}:Q", title=field if title is None else title, scale=colour_scale(limit, signed=signed, root=root)
        )
        layers = [
            known.mark_rect().encode(
                restyled(colour, legend={"format": format, "gradientLength": legend_length(self.height)})
            )
        ]
        if self.cell >= 32:
            ink = alt.expr(f"abs(datum.{field}) > 0.55 * {limit} ? 'white' : '{INK}'")
            layers.append(known.mark_text(fontSize=11, color=ink).encode(alt.Text(f"{field}:Q", format=format)))
        return layered(*layers, width=self.width, height=self.height)


def legend_length(height: int) -> int:
    return min(max(height - 20, 80), 200)


def log_steps(last: int) -> alt.X:
    """Logarithmic, but linear over the first steps so that step 0 has a place."""
    ticks = [10**power for power in range(1, len(str(last)))] or [last]
    x = alt.X("step:Q", scale={"type": "symlog", "constant": 10, "domain": [0, last]})
    return restyled(x, axis={"values": [0, *ticks], "format": ",d"})


def y_of(field: str, **properties: Any) -> alt.Y:
    """A panel's title says what its y axis shows."""
    return alt.Y(f"{field}:Q", title=None, **properties)


def panel(title: str, *layers: alt.Chart) -> alt.LayerChart:
    """Three of these fit in a row."""
    return layered(*layers, width=180, height=120, title=title)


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
    details: Sequence[alt.Tooltip] = (),
) -> alt.LayerChart:
    """A dot and its interval for each `interval_row`.

    Names and notes may have line breaks. Other `details` then take their place in the tooltip, and so in a saved table.
    """
    names = list(dict.fromkeys(row["name"] for row in rows))
    row_height = 28 if len(names) <= 16 else 14
    y_axis = alt.Axis(title=None, grid=True, labels=labels, labelLimit=260)
    if any("\n" in name for name in names):
        row_height, y_axis.labelExpr, y_axis.labelOffset = 38, r"split(datum.label, '\n')", -6
    values = [row.get(key) or 0 for row in rows for key in ("value", "low", "high", "ceiling")] + [line_at or 0]
    x = alt.X("value:Q", axis={"title": title, "tickCount": 5, "format": format if "%" in format else alt.Undefined})
    scale = alt.Scale(domain=[min(values), max(values)], padding=10, nice=False)
    x = restyled(x, scale=alt.Scale(domain=[0, 1]) if format == SHARE else scale)
    numbers = {key: format for key in ("value", "low", "high", "ceiling") if key in rows[0]}
    texts = details or tooltip(*(key for key in ("group", "measure", "name", "note") if key in rows[0]))
    base = alt.Chart().encode(alt.Y("name:N", axis=y_axis, scale={"domain": names}), [*texts, *tooltip(**numbers)])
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
