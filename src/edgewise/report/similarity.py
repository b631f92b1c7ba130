"""The matrices over subtasks, similarity and transfer, in an order that keeps each family together at every α."""

import math
from collections.abc import Sequence

from edgewise.report.figures import Figure, choice
from edgewise.report.pairs import pair_controls
from edgewise.report.style import (
    FAINT,
    INK,
    ORANGE,
    category,
    diverging,
    heat_map,
    let,
    mark,
    number,
    panels,
    pixels,
    rounded,
    sequential,
    tips,
    where,
)
from edgewise.report.tables import p_figure, with_interval
from edgewise.report.tree import Tree, alpha_control, at_alpha, family_tree
from edgewise.stats.plain import Json

_SCALES = {"raw": "raw", "corrected": "corrected for noise"}
_SMALLEST_MARKED = 14
"""A smaller cell has no room for the dot of a verdict."""


def similarity(summary: Json) -> Figure:
    tree, names = family_tree(summary), [subtask["name"] for subtask in summary["subtasks"]]
    cells = [_cell(summary, i, j) for i in tree.order for j in tree.order]
    values = {scale: [cell[scale] for cell in cells if cell[scale] is not None] for scale in _SCALES}
    limits = {scale: _limit(values[scale]) for scale in _SCALES}
    is_signed = any(min(values[scale], default=0) < -limits[scale] / 4 for scale in _SCALES)

    def matrix(value: str, limit: float | str, title: str | None) -> Json:
        colour = number("value", title, scale=(diverging if is_signed else sequential)(limit))
        tooltip = tips("row", "column", "similarity", "verdict", "p", corrected=".2f")
        chart = heat_map(*_axes(names, tree, "subtask", "subtask"), colour, tooltip, form=".2f")
        places = {axis: chart["layer"][0]["encoding"][axis] for axis in "xy"}
        blank, unknown = {"fill": "white", "stroke": FAINT, "strokeWidth": 0.5}, [where("!isValid(datum.value)")]
        chart["layer"] += [mark("rect", blank, steps=unknown, tooltip=tooltip, **places)]
        for layer in chart["layer"]:
            layer["transform"] = [*let(value=value), *layer["transform"]]
        side = chart["width"] / len(names)
        box = {"x": pixels("from"), "x2": {"field": "to"}, "y": pixels("from"), "y2": {"field": "to"}}
        steps = [at_alpha(), *let(**{"from": f"datum.start * {side}", "to": f"datum.end * {side}"})]
        chart["layer"] += [mark("rect", _frame(INK, 1.5), data="families", steps=steps, **box)]
        if side >= _SMALLEST_MARKED:
            dot = {"size": side / 3, "xOffset": side * 0.35, "yOffset": -side * 0.35, "color": INK, "stroke": "white"}
            different = [where("datum.verdict == 'different'")]
            chart["layer"] += [mark("point", dot | {"strokeWidth": 0.7}, steps=different, tooltip=tooltip, **places)]
        return chart

    limit = f"(corrected ? {limits['corrected']} : {limits['raw']})"
    chart = matrix("corrected ? datum.corrected : datum.raw", limit, "similarity")
    chosen = [where("datum.first === first && datum.second === second")]
    places = {axis: chart["layer"][0]["encoding"][axis] for axis in "xy"}
    chart["layer"] += [mark("rect", _frame(ORANGE, 3), steps=chosen, **places)]
    shown = [scale for scale in _SCALES if values[scale]]
    both = [matrix(f"datum.{scale}", limits[scale], "similarity") | {"title": _SCALES[scale]} for scale in shown]
    dots = "A dot marks a difference beyond noise. " if chart["width"] >= _SMALLEST_MARKED * len(names) else ""
    caption = (
        f"A cell is the similarity ({summary['analysis']['similarity']}) of two subtasks' circuits, and the diagonal "
        f"is their noise ceiling; the corrected scale divides by that, unless it is too low. {dots}"
        "Black boxes are the families at α. Click a cell to see below where that pair differs."
    )
    controls = [choice("corrected", "scale", [_SCALES[scale] for scale in shown]), alpha_control(summary)]
    return Figure(
        "similarity",
        "Similarity of circuits",
        caption,
        chart,
        {"cells": cells, "families": tree.spans()},
        [*controls, *pair_controls(summary)],
        panels(both, 2, resolve={"scale": {"color": "independent"}}),
        clicks={"first": "first", "second": "second"},
    )


def transfer(summary: Json) -> Figure:
    names, found = [subtask["name"] for subtask in summary["subtasks"]], summary["transfer"]
    rows = [
        {"row": a, "column": b, **{key: rounded(found[key][i][j]) for key in ("faithfulness", "error")}}
        for i, a in enumerate(names)
        for j, b in enumerate(names)
    ]
    is_signed = any((row["faithfulness"] or 0) < -0.25 for row in rows)
    colour = number("faithfulness", "faithfulness", scale=(diverging if is_signed else sequential)(1))
    axes = _axes(names, family_tree(summary), "run on fresh examples of", "circuit of")
    chart = heat_map(*axes, colour, tips("row", "column", faithfulness=".2f", error=".2f"), form=".2f")
    caption = (
        f"A row is one subtask's top {found['top']:,} edges, run on every subtask: 1 is as faithful as the whole "
        "model, and 0 as no edge at all."
    )
    return Figure("transfer", "Transfer", caption, chart, {"cells": rows})


def _cell(summary: Json, i: int, j: int) -> Json:
    a, b = summary["subtasks"][i], summary["subtasks"][j]
    if i == j:
        estimate = {"value": a["ceiling"], "low": None}
    else:
        estimate = {"value": summary["similarity"][i][j]}
        estimate |= {end: summary[f"similarity_{end}"][i][j] for end in ("low", "high")}
    return {
        "row": a["name"],
        "column": b["name"],
        "raw": rounded(estimate["value"]),
        "corrected": rounded(summary["corrected"][i][j]),
        "similarity": with_interval(estimate),
        "verdict": summary["verdicts"][i][j] or "noise ceiling",
        "p": p_figure(None if i == j else summary["p_values"][i][j]),
        **({} if i == j else {"first": i, "second": j}),
    }


def _axes(names: Sequence[str], tree: Tree, across: str, down: str) -> tuple[Json, Json]:
    order = [names[i] for i in tree.order]
    return category("column", across, order), category("row", down, order)


def _limit(values: Sequence[float]) -> float:
    return math.ceil(10 * max(map(abs, values), default=1)) / 10 or 1


def _frame(colour: str, width: float) -> Json:
    return {"fill": None, "stroke": colour, "strokeWidth": width}
