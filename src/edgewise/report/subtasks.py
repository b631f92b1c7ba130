"""How subtasks compare: in the likeness of their scores, in transfer, and in accuracy.

The matrices are in an order that keeps each family together.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from random import Random
from typing import Any

import altair as alt
import numpy as np

from edgewise.findings.similarity import p_text
from edgewise.report.families import (
    alpha_slider,
    families_at,
    families_by_alpha,
    family_lookups,
    family_number,
    family_of,
    family_tree,
    member_rows,
)
from edgewise.report.figures import (
    Figure,
    Row,
    Table,
    accuracy_cells,
    accuracy_columns,
    choice,
    format_interval,
    format_number,
    rounded,
)
from edgewise.report.many import TILES_KEY, TiledMatrix, heat_colour, in_order_of
from edgewise.report.pairs import pair_pickers
from edgewise.report.style import (
    FAINT,
    INK,
    ORANGE,
    SHARE,
    VERDICT_COLOURS,
    WIDTH,
    Categories,
    Grid,
    dataset,
    interval_row,
    intervals,
    layered,
    panelled,
    selection,
    title_of,
    tooltip,
)
from edgewise.stats.accuracy import wilson
from edgewise.stats.estimates import Floats, Interval
from edgewise.stats.results import MANY_SUBTASKS, FamilyFit, Mantel, Measure, StabilityStatistics, SubtaskRow
from edgewise.store.evaluations import Transfer

_SCALES = {
    "raw": {"raw": "similarity", "corrected": "corrected for noise"},
    "shared": {"shared": "likeness", "raw": "similarity"},
}
"""The scales that the matrix offers, by the key of the study's measure."""
_ENDS = {"low": "95% from", "high": "95% to"}
_FAMILIES: dict[str, Any] = {"row_family": family_of("datum._i"), "column_family": family_of("datum._j")}
_SMALLEST_DOTTED_CELL = 14

_MOST_DOTS = math.comb(MANY_SUBTASKS, 2)
_MEANING = "the fraction of a subtask's greedy responses that give the right answer"


def similarity_figure(stats: StabilityStatistics) -> Figure:
    (order, spans), scales = family_tree(stats), _SCALES[stats.measure.key]
    measures, matrices = {measure.key: measure for measure in (stats.measure, stats.raw_measure)}, _matrices(stats)
    limits = {
        s: math.ceil(10 * (rounded(np.nanmax(abs(x))) or 0)) / 10 or 1
        for s, x in matrices.items()
        if np.isfinite(x).any()
    }
    signed = any(np.nanmin(matrices[scale]) < -limit / 4 for scale, limit in limits.items())
    offered, switch = list(limits), list(scales)[-1]
    first, second = offered[0], offered[-1]
    value, limit = f"{switch} ? datum.{second} : datum.{first}", f"({switch} ? {limits[second]} : {limits[first]})"
    controls = [choice(switch, "scale", [scales[scale] for scale in offered]), alpha_slider(stats)]
    controls += pair_pickers(stats.names, stats.differences)

    def cells() -> list[Row]:
        return [_cell(stats, measures, i, j) for i in order for j in order]

    def exported() -> dict[str, list[Row]]:
        shown = {"row", "column", "verdict", "p", *scales, *(f"{scale}_{end}" for scale in scales for end in _ENDS)}
        rows = [{key: value for key, value in cell.items() if key in shown} for cell in cells()]
        return {"cells": rows, "families": member_rows(stats)}

    title = f"{title_of(first).capitalize()} of scores"
    scale = alt.Title(alt.expr(f"{switch} ? '{scales[second]}' : '{scales[first]}'"), anchor="middle")
    figure = partial(Figure, "similarity", title, controls=controls, exported=exported)
    if len(order) > MANY_SUBTASKS:
        tiled = TiledMatrix(stats.names, order, matrices, ("row", "column"))
        verdicts = [{str(j): x for j, x in enumerate(row) if x != "untested"} for row in stats.verdicts]
        return figure(
            f"{_caption(stats, has_dots=True)} {TILES_KEY}",
            _tiled_matrix(tiled, value, heat_colour("", limit, signed)).properties(title=scale),
            tiled.data | {"families": spans},
            lookups=tiled.lookups | family_lookups(stats) | {"verdicts": verdicts},
            tables=tiled.tables,
            clicks=["first", "second", "subtask"],
        )

    names = [stats.names[i] for i in order]
    grid = Grid(Categories("column", "subtask", names), Categories("row", "subtask", names), _details(scales))

    def paper() -> alt.ConcatChart:
        panels = [_matrix(grid, f"datum.{s}", limits[s], signed).properties(title=scales[s]) for s in limits]
        dots = "A dot marks a pair that differs. " if grid.cell >= _SMALLEST_DOTTED_CELL else ""
        key = alt.Title(f"{dots}A box marks a family at α.", fontWeight="normal", limit=700)
        return panelled(*panels, columns=2, title=key).resolve_scale(color="independent")

    chart = _matrix(grid, value, limit, signed).properties(title=scale)
    chosen = grid.base.transform_filter("datum.first === first && datum.second === second")
    chart.layer.append(selection(chosen).mark_rect(fill=None, stroke=ORANGE, strokeWidth=3))
    caption, data = _caption(stats, has_dots=grid.cell >= _SMALLEST_DOTTED_CELL), {"cells": cells(), "families": spans}
    return figure(
        *(caption, chart, data),
        paper=paper,
        lookups=family_lookups(stats),
        clicks=["first", "second", "subtask"],
        opens="edge-differences",
        paper_keeps=["alpha"],
        selecting=["first", "second"],
    )


def _matrices(stats: StabilityStatistics) -> dict[str, Floats]:
    """The values on each scale."""
    known = {"shared": stats.shared, "raw": stats.similarity, "corrected": stats.corrected}
    matrices = {scale: np.array(known[scale], dtype=float) for scale in _SCALES[stats.measure.key]}
    np.fill_diagonal(matrices["raw"], np.array([row.ceiling for row in stats.subtasks], dtype=float))
    return matrices


def _tiled_matrix(tiled: TiledMatrix, value: str, colour: alt.Color) -> alt.ConcatChart:
    """A click on the diagonal chooses a subtask, as in `_cell`, and leaves the pair as it is."""
    cells = tiled.cells(*_FAMILIES, "verdict").transform_calculate(
        **_FAMILIES,
        verdict="datum._i == datum._j ? 'noise ceiling' : verdicts[datum._i][datum._j] || 'untested'",
        subtask="datum._i == datum._j ? datum._i + 1 : null",
        first="datum.subtask ? null : datum._i",
        second="datum.subtask ? null : datum._j",
    )
    overview, close_up = tiled.overview(value, colour), tiled.close_up(cells, value, colour)
    overview.layer.insert(1, _family_boxes(tiled.step))
    close_up.layer.append(_dots(cells, tiled.cell))
    return panelled(overview, close_up, spacing=12)


def _details(scales: dict[str, str]) -> list[alt.Tooltip]:
    details = tooltip("row", "column", *_FAMILIES, "verdict")
    for scale in scales:
        details += tooltip(**{scale: ".3f"})
        if scale != "corrected":  # it has no interval
            details += [
                alt.Tooltip(f"{scale}_{end}:Q", title=f"{title_of(scale)}, {_ENDS[end]}", format=".3f") for end in _ENDS
            ]
    return details if "shared" in scales else [*details, *tooltip(p=".2~g")]


def _matrix(grid: Grid, value: str, limit: float | str, signed: bool) -> alt.LayerChart:
    """The heat map of the expression `value`, with a box around each family and a dot on each pair that differs."""
    chart, cell = grid.heat_map("value", ".2f", signed=signed, limit=limit, title=""), grid.cell
    unknown = grid.base.transform_filter("!isValid(datum.value)")
    chart.layer.append(unknown.mark_rect(fill="white", stroke=FAINT, strokeWidth=0.5))
    chart.layer.append(_family_boxes(cell))
    if cell >= _SMALLEST_DOTTED_CELL:
        chart.layer.append(_dots(grid.base, cell))
    return chart.transform_calculate(value=value, **_FAMILIES)


def _family_boxes(cell: float) -> alt.Chart:
    boxes = families_at("alpha").transform_calculate(low=f"datum.start * {cell}", high=f"datum.end * {cell}")
    boxes = boxes.encode(alt.X("low:Q", scale=None), alt.Y("low:Q", scale=None), alt.X2("high"), alt.Y2("high"))
    return boxes.mark_rect(fill=None, stroke=INK, strokeWidth=1.5)


def _dots(cells: alt.Chart, cell: int) -> alt.Chart:
    different, corner = cells.transform_filter("datum.verdict == 'different'"), cell * 0.35
    return different.mark_point(
        size=cell / 3, xOffset=corner, yOffset=-corner, color=INK, stroke="white", strokeWidth=0.7
    )


def _caption(stats: StabilityStatistics, has_dots: bool) -> str:
    measure = f"similarity ({stats.analysis.similarity})"
    cells = (
        f"A cell is the {measure} of two subtasks' scores, and the diagonal is each one's noise ceiling. "
        "The corrected scale divides by the ceiling, unless that is too low."
    )
    if stats.floor:
        cells = (
            f"A cell is the likeness of two subtasks' scores: 0 is that of {stats.floor.name}, and 1 that of two "
            f"samples of one subtask. The other scale is their {measure}, with the noise ceiling on the diagonal."
        )
    dots = " A dot marks a pair whose verdict is different." if stats.pairs.different else ""
    rest = (
        "Black boxes are the families at α. "
        "Click a cell to see where that pair's scores differ, or the diagonal to open one subtask's circuit."
    )
    return f"{cells}{dots if has_dots else ''} {rest}"


def _cell(stats: StabilityStatistics, measures: dict[str, Measure], i: int, j: int) -> Row:
    a, b = stats.subtasks[i], stats.subtasks[j]
    cell: Row = {"row": a.name, "column": b.name, "verdict": stats.verdicts[i][j] or "noise ceiling"}
    for scale, measure in measures.items():
        interval = Interval(value=a.ceiling) if i == j and not measure.is_corrected else measure.of(i, j)
        cell |= {scale: rounded(interval.value)} | {f"{scale}_{end}": rounded(getattr(interval, end)) for end in _ENDS}
    if not any(measure.is_corrected for measure in measures.values()):
        cell |= {"corrected": rounded(stats.corrected[i][j]), "p": None if i == j else rounded(stats.p_values[i][j])}
    # What a click chooses. The subtask picker has the whole task first.
    return cell | {"_i": i, "_j": j} | ({"subtask": i + 1} if i == j else {"first": i, "second": j})


def transfer_figure(stats: StabilityStatistics, transfer: Transfer) -> Figure:
    def cells() -> dict[str, list[Row]]:
        rows = zip(stats.names, transfer.faithfulness, transfer.error, strict=True)
        return {
            "cells": [
                {"circuit_of": a, "run_on": b, "faithfulness": rounded(value), "error": rounded(error)}
                for a, values, errors in rows
                for b, value, error in zip(stats.names, values, errors, strict=True)
            ]
        }

    order, values = family_tree(stats)[0], np.array(transfer.faithfulness, dtype=float)
    signed = bool((values < -0.25).any())
    caption = (
        f"A row is the circuit of one subtask's top {transfer.top:,} edges, run on every subtask. "
        "The whole model scores 1, and the empty circuit 0."
    )
    if len(order) > MANY_SUBTASKS:
        matrices = {"faithfulness": values, "error": np.array(transfer.error, dtype=float)}
        tiled = TiledMatrix(stats.names, order, matrices, ("circuit_of", "run_on"))
        shade = "datum.faithfulness", heat_colour("faithfulness", 1, signed)
        both = panelled(tiled.overview(*shade), tiled.close_up(tiled.cells(), *shade), spacing=12)
        return Figure(
            *("transfer", "Transfer", f"{caption} {TILES_KEY}", both, tiled.data),
            controls=pair_pickers(stats.names, stats.differences),
            lookups=tiled.lookups,
            clicks=["first", "second"],
            exported=cells,
            tables=tiled.tables,
        )
    names = [stats.names[i] for i in order]
    across, down = (
        Categories("run_on", "run on fresh examples of", names),
        Categories("circuit_of", "circuit of", names),
    )
    grid = Grid(across, down, tooltip("circuit_of", "run_on", faithfulness=".2f", error=".2f"))
    return Figure("transfer", "Transfer", caption, grid.heat_map("faithfulness", ".2f", signed=signed), cells())


def subtasks_table(stats: StabilityStatistics) -> Table:
    def mean_of_others(row: Sequence[float | None], subtask: int) -> str:
        others = [value for other, value in enumerate(row) if other != subtask and value is not None]
        return format_number(sum(others) / len(others) if others else None)

    matrices, by_alpha = {"similarity to others": stats.similarity}, families_by_alpha(stats)
    caption = "Read a subtask's mean similarity to the others against its ceiling, which is its similarity to itself."
    if (measure := stats.measure).is_corrected:
        matrices["likeness to others"] = measure.values
    has_verdicts = stats.pairs.untested < stats.pairs.total
    figures = [
        [
            *(subtask.name, format_number(subtask.n, ","), *accuracy_cells(stats.subtasks, subtask)),
            format_number(subtask.ceiling),
            *(mean_of_others(matrix[i], i) for matrix in matrices.values()),
            format_number(stats.verdicts[i].count("different") if has_verdicts else None, "d"),
        ]
        for i, subtask in enumerate(stats.subtasks)
    ]

    def rows_at(alpha: float) -> list[list[str]]:
        numbers = {i: family_number(n, family) for n, family in enumerate(by_alpha[alpha], 1) for i in family.members}
        return [[*row, numbers[i]] for i, row in enumerate(figures)]

    columns = ["subtask", "n", *accuracy_columns(stats.subtasks), "ceiling", *matrices, "differs from", "family"]
    # The page would hold each row once for each number that its family ever has.
    control = alpha_slider(stats) if stats.sweep.links and len(figures) <= MANY_SUBTASKS else None
    return Table("Subtasks", caption, columns, rows_at(stats.analysis.alpha), control, rows_at)


def partitions_table(stats: StabilityStatistics) -> Table:
    rows = [
        [
            partition.by or "subtask",
            format_number(len(partition.cells), "d"),
            format_interval(partition.stability),
            format_number(partition.matched.stability if partition.matched else None),
            format_interval(partition.definition_4),
        ]
        for partition in stats.partitions
        if stats.stability.value is not None
    ]
    caption = (
        "Definition 4 is the circuit stability paper's, which also pairs each cell "
        "with itself. Pooled cells are less noisy, so compare partitions at matched n. Brackets hold 95% intervals."
    )
    return Table("Stability by partition", caption, ["by", "cells", "stability", "at matched n", "Definition 4"], rows)


def accuracy_figures(stats: StabilityStatistics) -> Iterator[Figure]:
    if graded := [subtask for subtask in stats.subtasks if subtask.accuracy is not None]:
        yield replace(_accuracy_grid(graded) or _list(graded), exported=lambda: {"subtasks": _accuracy_table(graded)})
    if stats.mantel.accuracy:
        yield _against_similarity(stats, stats.mantel.accuracy)
    if stats.fits:
        yield _decay(stats, stats.fits)


def _accuracy_grid(subtasks: Sequence[SubtaskRow]) -> Figure | None:
    """None unless two labels give each subtask a cell of its own, and at least half of the cells are filled."""
    labels = list(subtasks[0].labels)
    cells = [tuple(subtask.labels.get(label) for label in labels) for subtask in subtasks]
    size = math.prod(len(set(values)) for values in zip(*cells, strict=True))
    if len(labels) != 2 or len(set(cells)) < len(cells) or any(None in cell for cell in cells) or size > 2 * len(cells):
        return None
    rows: list[Row] = [
        {"subtask": s.name, "row": row, "column": column, "accuracy": s.accuracy, "examples": s.accuracy_n}
        for s, (row, column) in zip(subtasks, cells, strict=True)
    ]

    def axis(field: str, title: str) -> Categories:
        values = list(dict.fromkeys(row[field] for row in rows))
        return Categories(field, title, values if any(isinstance(value, str) for value in values) else sorted(values))

    details = tooltip("subtask", accuracy=SHARE, examples=",d")
    chart = Grid(axis("column", labels[1]), axis("row", labels[0]), details, 420).heat_map("accuracy", SHARE)
    return Figure("accuracy", "Accuracy", f"A cell is {_MEANING}.", chart, {"subtasks": rows})


def _list(subtasks: Sequence[SubtaskRow]) -> Figure:
    rows = [interval_row(s.name, _accuracy(s)) for s in subtasks]
    caption = f"A dot is {_MEANING}, with its 95% interval."
    if len(rows) <= MANY_SUBTASKS:
        return Figure("accuracy", "Accuracy", caption, intervals(rows, "accuracy", SHARE), {"subtasks": rows})
    base = alt.Chart().encode(tooltip("name", value=SHARE, low=SHARE, high=SHARE))
    axis = {"title": "accuracy", "scale": {"domain": [0, 1]}, "axis": {"format": SHARE, "tickCount": 5}}
    chart = layered(*in_order_of(base, "value", "subtasks, in order of accuracy", **axis), width=WIDTH, height=240)
    return Figure("accuracy", "Accuracy", caption, chart, {"subtasks": rows})


def _accuracy(subtask: SubtaskRow) -> Interval:
    return wilson(subtask.accuracy, subtask.distinct_responses or subtask.accuracy_n)


def _accuracy_table(subtasks: Sequence[SubtaskRow]) -> list[Row]:
    """What is exported, whichever way the accuracies are drawn."""
    return [
        {"subtask": s.name, "accuracy": s.accuracy, "low": each.low, "high": each.high, "examples": s.accuracy_n}
        for s, each in zip(subtasks, map(_accuracy, subtasks), strict=True)
    ]


def _against_similarity(stats: StabilityStatistics, test: Mantel) -> Figure:
    graded = [(i, row.name, row.accuracy) for i, row in enumerate(stats.subtasks) if row.accuracy is not None]
    pairs = [(a, b) for a, b in combinations(graded, 2) if stats.similarity[a[0]][b[0]] is not None]
    rows = [
        {"a": a, "b": b, "similarity": rounded(stats.similarity[i][j]), "verdict": stats.verdicts[i][j]}
        | {"gap": rounded(abs(x - y))}
        for (i, a, x), (j, b, y) in sorted(Random(0).sample(pairs, min(len(pairs), _MOST_DOTS)))
    ]
    verdicts = [verdict for verdict in VERDICT_COLOURS if any(row["verdict"] == verdict for row in rows)]
    title = alt.Title(f"Mantel r = {test.r:z.2f}, {p_text(test.p_value)}", fontWeight="normal")
    size, opacity = (45, 0.8) if len(rows) < 200 else (18, 0.55)
    points = alt.Chart(width=WIDTH - 80, height=280, title=title).mark_point(size=size, opacity=opacity)
    chart = points.encode(
        alt.X(
            "similarity:Q", title="similarity of scores", scale={"zero": False, "padding": 10}, axis={"tickCount": 6}
        ),
        alt.Y(
            "gap:Q",
            title="gap in accuracy",
            scale={"padding": 8, "nice": False},
            axis={"format": SHARE, "tickCount": 5},
        ),
        alt.Color(
            "verdict:N", title="circuits", scale={"domain": verdicts, "range": [VERDICT_COLOURS[v] for v in verdicts]}
        ),
        alt.Shape("verdict:N", title="circuits", scale={"domain": verdicts}),
        tooltip("a", "b", "verdict", similarity=".2f", gap=SHARE),
    )
    caption = (
        "A dot is a pair of subtasks. If similar scores go with similar accuracy, the dots fall toward the right. "
        "Mantel's r is the correlation between how far apart two subtasks' scores are and how far apart their "
        "accuracies are. Its p-value comes from shuffling the subtasks."
    )
    if len(rows) < len(pairs):
        caption += f" The test is of all {len(pairs):,} pairs, and the dots are a random {len(rows):,} of them."
    return Figure("accuracy-gap", "Similarity against the gap in accuracy", caption, chart, {"pairs": rows})


def _decay(stats: StabilityStatistics, families: Sequence[FamilyFit]) -> Figure:
    colours = [family.colour for family in families_by_alpha(stats)[stats.analysis.alpha]]
    points, curves = [], list[Row]()
    for family in families:
        fit, xs = family.fit, np.linspace(min(family.x), max(family.x), 40)
        label = f"{family.family + 1}: a = {fit.a:.2g}, R² = {fit.r2:.2f}"
        members = zip(family.members, family.x, family.y, strict=True)
        points += [{"family": label, "subtask": name, "x": x, "accuracy": y} for name, x, y in members]
        curves += [{"family": label, "x": list(map(rounded, xs)), "accuracy": list(map(rounded, fit.predict(xs)))}]
    labels = [curve["family"] for curve in curves]
    x_title = "; ".join(dict.fromkeys(family.x_label for family in families))
    lines = dataset("fits").transform_flatten(["x", "accuracy"]).mark_line(clip=True)
    lines = lines.encode([*tooltip("family", x=".3~g"), alt.Tooltip("accuracy:Q", title="fit", format=SHARE)])
    shape = alt.Shape("family:N", scale={"domain": labels})
    dots = alt.Chart().mark_point(opacity=0.8).encode(shape, tooltip("subtask", "family", x=".3~g", accuracy=SHARE))
    chart = layered(lines, dots, width=WIDTH - 120, height=280).encode(
        alt.X("x:Q", scale={"zero": False, "padding": 10, "nice": False}, axis={"title": x_title, "tickMinStep": 1}),
        alt.Y("accuracy:Q", scale={"domain": [0, 1]}, axis={"format": SHARE, "tickCount": 5}),
        alt.Color("family:N", scale={"domain": labels, "range": [colours[f.family] for f in families]}),
    )
    caption = (
        f"A line is the fit of b − c · 0.95^(a·x) to one family at α = {stats.analysis.alpha:g}, wherever the slider "
        "stands. Three parameters can fit a few points by chance."
    )
    data, tables = {"subtasks": points, "fits": curves}, {"subtasks": ["subtask"], "fits": ["family", "x"]}
    return Figure("decay", "Decay of accuracy", caption, chart, data, tables=tables)
