"""Charts for more subtasks than can each have a label, or a mark for every pair.

A matrix becomes a map of tiles beside a close-up of single pairs. A list becomes dots in the order of their values.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from math import ceil
from typing import Any

import altair as alt
import numpy as np

from edgewise.report.figures import Row
from edgewise.report.style import (
    FAINT,
    ONE_ROW,
    ORANGE,
    colour_scale,
    dataset,
    layered,
    restyled,
    selection,
    title_of,
    tooltip,
)
from edgewise.stats.estimates import Floats

TILES_KEY = (
    "On the left, a tile is the mean of a few pairs. Click it to see them one by one on the right, where the "
    "orange box is the chosen pair."
)
_MOST_TILES, _CLOSE_UP = 50, 16  # each way
_MAP_WIDTH, _CLOSE_UP_WIDTH, _DIGITS = 350, 256, 3


class TiledMatrix:
    """Matrices of [subtask, subtask], by their fields' names. The controls `first` and `second` choose the close-up.

    A mark's row has the two subtasks' numbers as `_i` and `_j`, and their names under the two `sides`.
    """

    def __init__(
        self, names: Sequence[str], order: Sequence[int], matrices: Mapping[str, Floats], sides: tuple[str, str]
    ) -> None:
        self._count, self._fields, self._sides = len(names), list(matrices), sides
        self._tile = ceil(len(names) / _MOST_TILES)
        self._shown = self._tile * round(_CLOSE_UP / self._tile)
        self.step = _MAP_WIDTH // ceil(len(names) / self._tile) / self._tile
        """The pixels of one subtask on the map."""
        self.cell = _CLOSE_UP_WIDTH // self._shown
        self.lookups = {"names": list(names), "order": list(order), "places": np.argsort(order).tolist()}
        self.lookups |= {f"{field}_of": _listed(matrix) for field, matrix in matrices.items()}
        titles = list(map(title_of, sides))
        self.tables = {"close-up": [*titles, title_of(self._fields[0])], "tiles": titles}
        places = product(range(self._shown), repeat=2)
        self.data = {
            "tiles": self._tiles(order, matrices),
            "cells": [{"_down": down, "_across": across} for down, across in places],
        }

    def _tiles(self, order: Sequence[int], matrices: Mapping[str, Floats]) -> list[Row]:
        starts = np.arange(0, self._count, self._tile)

        def sums(matrix: Floats) -> Floats:
            return np.add.reduceat(np.add.reduceat(matrix[np.ix_(order, order)], starts, 0), starts, 1)

        with np.errstate(invalid="ignore"):
            means = {f: _listed(sums(np.nan_to_num(x)) / sums(1.0 * np.isfinite(x))) for f, x in matrices.items()}
        ends = np.minimum(starts + self._tile, self._count).tolist()
        # A click chooses the pair in a tile's corner, which is off the diagonal.
        return [
            {"_top": top, "_bottom": ends[i], "_left": left, "_right": ends[j]}
            | {"first": order[top], "second": order[ends[j] - 1]}
            | {field: each[i][j] for field, each in means.items()}
            for (i, top), (j, left) in product(enumerate(starts.tolist()), repeat=2)
        ]

    def _start(self, control: str) -> str:
        """The place at which the close-up starts. It moves only when the choice leaves it."""
        return f"(floor(places[{control}] / {self._shown}) * {self._shown})"

    def overview(self, value: str, colour: alt.Color) -> alt.LayerChart:
        """`value` is an expression of the matrices' fields."""

        def box(chart: alt.Chart, **places: str) -> alt.Chart:
            pixels: dict[str, Any] = {side: f"min({x}, {self._count}) * {self.step}" for side, x in places.items()}
            x, y = alt.X("left:Q", scale=None), alt.Y("top:Q", scale=None)
            return chart.transform_calculate(**pixels).encode(x, y, alt.X2("right"), alt.Y2("bottom"))

        def names(start: str, end: str) -> str:
            return f"names[order[datum.{start}]] + ' to ' + names[order[datum.{end} - 1]]"

        labels: dict[str, Any] = dict(
            zip(self._sides, (names("_top", "_bottom"), names("_left", "_right")), strict=True)
        )
        tiles = dataset("tiles").transform_calculate(value=value, **labels).transform_filter("isValid(datum.value)")
        tiles = box(tiles, **{side: f"datum._{side}" for side in ("top", "bottom", "left", "right")})
        means = [alt.Tooltip(f"{field}:Q", title=f"mean {title_of(field)}", format=".3f") for field in self._fields]
        top, left = self._start("first"), self._start("second")
        frame = box(ONE_ROW, top=top, bottom=f"{top} + {self._shown}", left=left, right=f"{left} + {self._shown}")
        layers = [
            tiles.mark_rect().encode(colour, [*tooltip(*self._sides), *means]),
            frame.mark_rect(fill=None, stroke=ORANGE, strokeWidth=2),
        ]
        size = round(self._count * self.step)
        return layered(*layers, width=size, height=size, title=f"all {self._count} subtasks")

    def cells(self, *texts: str) -> alt.Chart:
        """The base of the close-up's marks. `texts` are more fields for their tooltip."""
        fields: dict[str, Any] = {field: f"{field}_of[datum._i][datum._j]" for field in self._fields}
        fields |= dict(zip(self._sides, ("names[datum._i]", "names[datum._j]"), strict=True))

        def axis(control: str, **more: Any) -> dict[str, Any]:
            labels = f"names[order[{self._start(control)} + datum.value]] || ''"
            font = min(11, self.cell - 2)
            shape = {"labelExpr": labels, "labelFontSize": font, "labelLimit": 100, "labelOverlap": False, **more}
            return {"title": None, "scale": {"domain": range(self._shown)}, "axis": shape}

        return (
            dataset("cells")
            .transform_calculate(
                _i=f"order[{self._start('first')} + datum._down]", _j=f"order[{self._start('second')} + datum._across]"
            )
            .transform_filter("isValid(datum._i) && isValid(datum._j)")
            .transform_calculate(first="datum._i", second="datum._j", **fields)
            .encode(
                alt.X("_across:O", **axis("second", labelAngle=-90)),
                alt.Y("_down:O", **axis("first")),
                tooltip(*self._sides, *texts, **dict.fromkeys(self._fields, ".3f")),
            )
        )

    def close_up(self, cells: alt.Chart, value: str, colour: alt.Color) -> alt.LayerChart:
        cells = cells.transform_calculate(value=value)
        layers = [
            cells.transform_filter("!isValid(datum.value)").mark_rect(fill="white", stroke=FAINT, strokeWidth=0.5),
            cells.transform_filter("isValid(datum.value)").mark_rect().encode(colour),
            selection(cells.transform_filter("datum._i == first && datum._j == second")).mark_rect(
                fill=None, stroke=ORANGE, strokeWidth=3
            ),
        ]
        size = self._shown * self.cell
        return layered(*layers, width=size, height=size, title="close up")


def _listed(matrix: Floats) -> Any:
    return np.where(np.isfinite(matrix), matrix.round(_DIGITS), np.array(None)).tolist()


def heat_colour(title: str, limit: float | str, signed: bool) -> alt.Color:
    colour = alt.Color("value:Q", title=title, scale=colour_scale(limit, signed=signed))
    return restyled(colour, legend={"format": ".2f", "gradientLength": 200})


def in_order_of(rows: alt.Chart, field: str, across: str, **axis: Any) -> tuple[alt.Chart, alt.Chart]:
    """The bases of the intervals from `low` to `high`, and of the dots, from the largest `field` down."""
    ranked = rows.transform_window(place="row_number()", sort=[alt.SortField(field, "descending")])
    ranked = ranked.encode(alt.X("place:Q", title=across, scale={"nice": False, "padding": 6}, axis={"tickCount": 6}))
    lines = ranked.mark_rule(opacity=0.3).encode(alt.Y("low:Q", **axis), alt.Y2("high"))
    return lines, ranked.mark_point(size=22).encode(alt.Y(f"{field}:Q", **axis))
