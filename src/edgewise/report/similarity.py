"""The matrices of similarity and of transfer between subtasks, in an order that keeps each family together."""

import math

import altair as alt

from edgewise.report.families import families_at
from edgewise.report.family_tree import alpha_slider, family_tree, member_rows
from edgewise.report.figures import Figure, Row, choice, rounded
from edgewise.report.grids import Categories, Grid
from edgewise.report.pairs import pair_pickers
from edgewise.report.style import FAINT, INK, ORANGE, panelled, tooltip
from edgewise.stats.estimates import Interval
from edgewise.stats.results import StabilityStatistics
from edgewise.store.evaluations import Transfer

_SCALES = {"raw": "raw", "corrected": "corrected for noise"}
_FISHER_SCALES = {"shared": "likeness beyond the floor", "raw": "raw"}
_ENDS = {"low": "95% from", "high": "95% to"}
_SMALLEST_DOTTED_CELL = 14


def similarity_figure(stats: StabilityStatistics) -> Figure:
    order, spans = family_tree(stats)
    cells = [_cell(stats, i, j) for i in order for j in order]
    scales = _FISHER_SCALES if stats.shared else _SCALES
    names = [stats.names[i] for i in order]
    grid = Grid(Categories("column", "subtask", names), Categories("row", "subtask", names), _details(scales))
    values = {scale: [cell[scale] for cell in cells if cell[scale] is not None] for scale in scales}
    limits = {scale: math.ceil(10 * max(map(abs, values[scale]))) / 10 or 1 for scale in scales if values[scale]}
    signed = any(min(values[scale]) < -limit / 4 for scale, limit in limits.items())

    def paper() -> alt.ConcatChart:
        panels = [_matrix(grid, f"datum.{s}", limits[s], signed).properties(title=scales[s]) for s in limits]
        dots = "A dot marks a pair that differs. " if grid.cell >= _SMALLEST_DOTTED_CELL else ""
        key = alt.Title(f"{dots}A box marks a family at α.", fontWeight="normal", limit=700)
        return panelled(*panels, columns=2, title=key).resolve_scale(color="independent")

    offered, switch = list(limits), list(scales)[-1]
    first, second = offered[0], offered[-1]
    limit = f"({switch} ? {limits[second]} : {limits[first]})"
    chart = _matrix(grid, f"{switch} ? datum.{second} : datum.{first}", limit, signed)
    chosen = grid.base.transform_filter("datum.first === first && datum.second === second")
    chart.layer.append(chosen.mark_rect(fill=None, stroke=ORANGE, strokeWidth=3))
    controls = [choice(switch, "scale", [scales[scale] for scale in offered]), alpha_slider(stats)]
    controls += pair_pickers(stats.names, stats.differences)
    caption = _caption(stats, has_dots=grid.cell >= _SMALLEST_DOTTED_CELL)

    def exported() -> dict[str, list[Row]]:
        shown = {"row", "column", "verdict", "p", *scales, *(f"{scale}_{end}" for scale in scales for end in _ENDS)}
        rows = [{key: value for key, value in cell.items() if key in shown} for cell in cells]
        return {"cells": rows, "families": member_rows(stats)}

    return Figure(
        *("similarity", "Likeness of scores", caption, chart, {"cells": cells, "families": spans}, controls, paper),
        clicks=["first", "second", "subtask"],
        paper_keeps=["alpha"],
        exported=exported,
    )


def _details(scales: dict[str, str]) -> list[alt.Tooltip]:
    details = tooltip("row", "column", "verdict")
    for scale in scales:
        details += tooltip(**{scale: ".3f"})
        if scale != "corrected":  # it has no interval
            details += [alt.Tooltip(f"{scale}_{end}:Q", title=f"{scale}, {_ENDS[end]}", format=".3f") for end in _ENDS]
    return details if "shared" in scales else [*details, *tooltip(p=".2~g")]


def _matrix(grid: Grid, value: str, limit: float | str, signed: bool) -> alt.LayerChart:
    """The heat map of the expression `value`, with a box around each family and a dot on each pair that differs."""
    chart, cell = grid.heat_map("value", ".2f", signed=signed, limit=limit, title="similarity"), grid.cell
    unknown = grid.base.transform_filter("!isValid(datum.value)")
    boxes = families_at("alpha").transform_calculate(low=f"datum.start * {cell}", high=f"datum.end * {cell}")
    boxes = boxes.encode(alt.X("low:Q", scale=None), alt.Y("low:Q", scale=None), alt.X2("high"), alt.Y2("high"))
    chart.layer.append(unknown.mark_rect(fill="white", stroke=FAINT, strokeWidth=0.5))
    chart.layer.append(boxes.mark_rect(fill=None, stroke=INK, strokeWidth=1.5))
    if cell >= _SMALLEST_DOTTED_CELL:
        different, corner = grid.base.transform_filter("datum.verdict == 'different'"), cell * 0.35
        chart.layer.append(
            different.mark_point(
                size=cell / 3, xOffset=corner, yOffset=-corner, color=INK, stroke="white", strokeWidth=0.7
            )
        )
    return chart.transform_calculate(value=value)


def _caption(stats: StabilityStatistics, has_dots: bool) -> str:
    measure = f"similarity ({stats.analysis.similarity})"
    cells = (
        f"A cell is the {measure} of two subtasks' scores, and the diagonal is each one's noise ceiling. "
        "The corrected scale divides by the ceiling, unless that is too low."
    )
    if stats.floor:
        cells = (
            f"A cell is the likeness of two subtasks' scores: 0 is that of {stats.floor.name}, and 1 that of two "
            f"samples of one subtask. The raw scale is their {measure}, with the noise ceiling on the diagonal."
        )
    dots = " A dot marks a pair whose verdict is different." if stats.pairs.different else ""
    rest = (
        "Black boxes are the families at α. Click a cell to see below where that pair's scores differ, or the diagonal "
        "to open one subtask's circuit."
    )
    return f"{cells}{dots if has_dots else ''} {rest}"


def _cell(stats: StabilityStatistics, i: int, j: int) -> Row:
    a, b, shared = stats.subtasks[i], stats.subtasks[j], stats.shared_of(i, j)
    similarity = Interval(value=a.ceiling) if i == j else stats.similarity_of(i, j)
    cell: Row = {"row": a.name, "column": b.name, "verdict": stats.verdicts[i][j] or "noise ceiling"}
    for scale, interval in ({"shared": shared, "raw": similarity} if shared else {"raw": similarity}).items():
        cell |= {scale: rounded(interval.value)} | {f"{scale}_{end}": rounded(getattr(interval, end)) for end in _ENDS}
    if not shared:
        cell |= {"corrected": rounded(stats.corrected[i][j]), "p": None if i == j else rounded(stats.p_values[i][j])}
    # What a click chooses. The subtask picker has the whole task first.
    return cell | ({"subtask": i + 1} if i == j else {"first": i, "second": j})


def transfer_figure(stats: StabilityStatistics, transfer: Transfer) -> Figure:
    rows: list[Row] = [
        {"circuit_of": a, "run_on": b, "faithfulness": rounded(value), "error": rounded(error)}
        for a, values, errors in zip(stats.names, transfer.faithfulness, transfer.error, strict=True)
        for b, value, error in zip(stats.names, values, errors, strict=True)
    ]
    details = tooltip("circuit_of", "run_on", faithfulness=".2f", error=".2f")
    names = [stats.names[i] for i in family_tree(stats)[0]]
    across, down = (
        Categories("run_on", "run on fresh examples of", names),
        Categories("circuit_of", "circuit of", names),
    )
    grid = Grid(across, down, details)
    chart = grid.heat_map("faithfulness", ".2f", signed=any((row["faithfulness"] or 0) < -0.25 for row in rows))
    caption = (
        f"A row is the circuit of one subtask's top {transfer.top:,} edges, run on every subtask. "
        "The whole model scores 1, and the empty circuit 0."
    )
    return Figure("transfer", "Transfer", caption, chart, {"cells": rows})
