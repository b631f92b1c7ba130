"""Estimates side by side, each a dot with its 95% interval."""

from collections.abc import Sequence

from edgewise.report.style import GREY, ORANGE, category, guide, layers, mark, tips, where
from edgewise.stats.plain import Json

SHARE: Json = {"scale": {"domain": [0, 1]}, "axis": {"format": ".0%", "tickCount": 5}}


def intervals(rows: Sequence[Json], x: Json, form: str, *, width: int = 420, level: float | None = None) -> Json:
    """Each row has a `name`, `value`, `low` and `high`, and perhaps a `ceiling`, and a `note` to stand at its right.

    `x` is the encoding of `value`, and `level` a value to rule a line at. Names and notes can have two lines.
    """
    names = list(dict.fromkeys(row["name"] for row in rows))
    has_breaks = any("\n" in name for name in names)
    rise = 38 if has_breaks else 28 if len(names) <= 16 else 14
    lines = {"labelExpr": "split(datum.label, '\\n')", "labelOffset": -6} if has_breaks else {}
    y = category("name", None, names, axis={"grid": True, "labelLimit": 260} | lines)
    known = [row[key] for row in rows for key in ("value", "low", "high", "ceiling") if row.get(key) is not None]
    ends = [min([*known, level or 0]), max([*known, level or 0])]
    x = {"scale": {"domain": ends, "padding": 10, "nice": False}, "axis": {"tickCount": 5}} | x

    def having(field: str) -> list[Json]:
        return [where(f"isValid(datum.{field})")]

    ceiling = {"color": ORANGE, "thickness": 2.5, "size": min(rise - 2, 16), "opacity": 1, "orient": "vertical"}
    note = {"x": width + 12, "align": "left", "fontSize": 11, "lineBreak": "\n"}
    note |= {"dy": {"expr": "6 - 6 * length(split(datum.note, '\\n'))"}}
    return layers(
        *([] if level is None else [guide("rule", {"color": GREY, "strokeDash": [3, 3]}, x=level)]),
        mark("tick", ceiling, steps=having("ceiling"), x=x | {"field": "ceiling"}, y=y, tooltip=tips(ceiling=form)),
        mark("rule", {"strokeWidth": 2}, x=x | {"field": "low"}, x2={"field": "high"}, y=y),
        mark("point", x=x, y=y, tooltip=tips("name", value=form, low=form, high=form)),
        mark("text", note, steps=having("note"), y=y, text=category("note")),
        width=width,
        height=rise * len(names),
    )
