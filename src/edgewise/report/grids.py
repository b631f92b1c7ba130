"""Heat maps: of one category against another, and of a graph's nodes by layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import altair as alt

from edgewise.report.nodes import Node, is_head
from edgewise.report.style import INK, WIDTH, colour_scale, layered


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
        x = alt.X(f"{columns.field}:N").axis(title=columns.title, labelAngle=angle, **font)
        y = alt.Y(f"{rows.field}:N").axis(title=rows.title, **font)
        self.base = alt.Chart().encode(x.scale(domain=columns.order), y.scale(domain=rows.order), tooltip)

    def heat_map(
        self, field: str, format: str, *, signed: bool = False, limit: float | str = 1, title: str | None = None
    ) -> alt.LayerChart:
        """Colour each cell by `field`, and write the value in it if there is room."""
        known = self.base.transform_filter(f"isValid(datum.{field})")
        colour = alt.Color(f"{field}:Q", title=title or field, scale=colour_scale(limit, signed=signed))
        layers = [known.mark_rect().encode(colour.legend(format=format, gradientLength=_legend_length(self.height)))]
        if self.cell >= 32:
            ink = alt.expr(f"abs(datum.{field}) > 0.55 * {limit} ? 'white' : '{INK}'")
            layers.append(known.mark_text(fontSize=11, color=ink).encode(alt.Text(f"{field}:Q", format=format)))
        return layered(*layers, width=self.width, height=self.height)


def node_map(
    nodes: Sequence[Node], field: str, limit: float | str, format: str, *, signed: bool = True, width: int = WIDTH
) -> alt.Chart:
    """A cell for each node, from data with the fields of `Node`. A layer's cell is blank where it has no such node."""
    layers = range(max(node.layer for node in nodes) + 1)
    heads = sorted({node.head for node in nodes if isinstance(node.head, int)})
    rows: list[int | str] = [*heads, *sorted({node.head for node in nodes if isinstance(node.head, str)}, reverse=True)]
    room = width / len(layers)
    cell_height = min(room, 40, 340 / len(rows))
    cell_width = min(room, 40, 1.2 * cell_height)
    width, height = round(cell_width * len(layers)), round(cell_height * len(rows))
    x = alt.X("layer:N").scale(domain=layers).axis(labelAngle=0, labelOverlap=True, labelSeparation=4)
    y = alt.Y("head:N").axis(labelFontSize=min(11, cell_height), labelOverlap=cell_height < 7)
    if heads and not any(map(is_head, nodes)):
        cell_width = min(room, 40)
        width = round(cell_width * len(layers))
        y = alt.Y("head:N", title="neuron or channel").axis(values=heads[:: len(heads) // 12 + 1])
    colour = alt.Color(f"{field}:Q", scale=colour_scale(limit, signed=signed))
    colour = colour.legend(format=format, tickCount=5, gradientLength=_legend_length(height))
    cells = alt.Chart(width=width, height=height).mark_rect(stroke="white", strokeWidth=0.5 * (cell_height > 3))
    return cells.encode(x, y.scale(domain=rows), colour)


def _legend_length(height: int) -> int:
    return min(max(height - 20, 80), 200)
