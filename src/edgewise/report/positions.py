"""Effects by token position: nodes in one circuit, where two subtasks differ, and activation patching."""

import json
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import Any

import altair as alt

from edgewise.records import Matrix
from edgewise.report.drawing import FOCUS
from edgewise.report.figures import Figure, Row, Table, choice, format_number, rounded
from edgewise.report.pairs import LARGER_IN, SHARE_KEY, difference_key, pair_pickers, share_tooltips
from edgewise.report.style import INK, ONE_ROW, Categories, Grid, layered, panelled, restyled, selection, tooltip
from edgewise.stats.estimates import PatchingResult, Recovery
from edgewise.stats.results import MANY_SUBTASKS, Differences, SideBySide
from edgewise.store.summaries import Positions, RunSummary

_IOI = " IO is the indirect object, which is the answer, and S1 and S2 are the subject's first and second mention."
_RECOVERY = "Recovery is how far that moves the metric from its corrupted value (0%) to its clean one (100%)."
_FOUND = "indexof(others, focus)"
"""The number of the node that was searched for among those that have no row of their own, or −1."""


def position_figures(run: RunSummary, positions: Positions) -> Iterator[Figure]:
    yield _one_circuit(positions, len(run.graph.sources))
    if len(positions.circuits) > 1:
        yield _two_subtasks(positions, dict(run).get("side_by_side"), dict(run).get("differences", ()))


def _one_circuit(positions: Positions, n_nodes: int) -> Figure:
    circuits = positions.circuits
    picker = choice("subtask", "subtask", ["whole task", *(str(each.subtask) for each in circuits[1:])])
    chosen = picker.name if len(circuits) > 1 else 0
    lookups = _lookups(positions, 0)
    scores, errors = lookups["scores"], lookups["errors"]
    details = tooltip("node", "position", score=".3~g", error=".2~g")
    calculated = {"score": f"scores[{chosen}][datum._cell]", "error": f"errors[{chosen}][datum._cell]"}
    chart = _map(positions, "score", ".2~g", f"limits[{chosen}]", details, calculated)

    def exported() -> dict[str, list[Row]]:
        padded = (each + [None] * (len(scores[0]) - len(each)) for each in errors)
        rows = [_labels(positions) | {"score": s, "error": e} for s, e in zip(scores, padded, strict=True)]
        return {"cells": [{picker.name: i} | row for i, row in enumerate(rows)] if chosen else rows}

    caption = (
        f"A cell is the score of that node, when it is ablated only at that position. {_rows_key(positions, n_nodes)}"
        "Tokens before the two prompts' first difference have no score. A node beyond the heads' scale gets the "
        "darkest colour."
    )
    spans = {name for stretches in (positions.prompts or {}).values() for _, name in stretches}
    return Figure(
        *("positions", "Nodes by position", caption + _IOI * ({"IO", "S1", "S2"} <= spans), chart, _data(positions)),
        controls=[*([picker] if chosen else []), FOCUS],
        lookups=lookups | {"limits": [_limit(positions, each) for each in scores]},
        clicks=["focus"],
        opens="circuit",
        prompts=positions.prompts or {},
        exported=exported,
    )


def _rows_key(positions: Positions, n_nodes: int) -> str:
    shown, others = len(positions.nodes), len(positions.other_nodes or ())
    if shown == n_nodes:
        return ""
    found = "any other that has a score" if shown + others == n_nodes else f"any of the next {others:,}"
    search = f"Type a name under find to add {found}. " if others else ""
    return (
        f"These are the {shown} of {n_nodes:,} nodes with the largest scores. {search}"
        "In Python, `run.position_scores` has them all. "
    )


def _two_subtasks(positions: Positions, outlines: SideBySide | None, differences: Sequence[Differences]) -> Figure:
    """The page subtracts the two subtasks' shares itself, so that it need not hold every pair's differences."""
    names, totals = [str(each.subtask) for each in positions.circuits[1:]], positions.totals(outlines)
    lookups = _lookups(positions, 1)

    def share(field: str, own: str, other: str) -> str:
        value = f"{field}[{own}][datum._cell]"
        return f"(isValid({value}) ? {value} / totals[{own}][{other}] : null)"

    calculated = {
        "a": share("scores", "first", "second"),
        "b": share("scores", "second", "first"),
        "difference": "isValid(datum.a) && isValid(datum.b) ? datum.a - datum.b : null",
        "error": f"hypot({share('errors', 'first', 'second')}, {share('errors', 'second', 'first')}) || null",
        "_larger_in": LARGER_IN,
    }
    details = [*tooltip("node", "position"), *share_tooltips(), *tooltip(error=".2%")]
    chart = _map(positions, "difference", "+.1~%", "(max(-ends[0], ends[1]) || 1)", details, calculated)

    def exported() -> dict[str, list[Row]]:
        def gaps(a: int, b: int) -> list[float | None]:
            both = zip(lookups["scores"][a], lookups["scores"][b], strict=True)
            return [None if None in (x, y) else rounded(x / totals[a][b] - y / totals[b][a]) for x, y in both]

        listed = [(names.index(pair.a), names.index(pair.b)) for pair in differences]
        pairs = combinations(range(len(names)), 2) if len(names) <= MANY_SUBTASKS else listed
        return {"cells": [{"first": a, "second": b, **_labels(positions), "difference": gaps(a, b)} for a, b in pairs]}

    key = SHARE_KEY if outlines else "A share is a score divided by the sum of its map's scores, without their signs."
    colours = difference_key("A node at a position", lookups["scores"])
    caption = f"{colours} {key} A position that only one of the two has is blank."
    title = alt.Title(alt.expr("names[first] + '  minus  ' + names[second]"), limit=600, anchor="middle")
    return Figure(
        *("position-differences", "At which positions two subtasks differ", caption),
        *(chart.transform_extent("difference", "ends").properties(title=title), _data(positions)),
        controls=[*pair_pickers(names, differences), FOCUS],
        lookups=lookups | {"names": names, "totals": totals},
        clicks=["focus"],
        opens="circuit",
        exported=exported,
    )


def _map(
    positions: Positions, field: str, format: str, limit: str, details: list[alt.Tooltip], calculated: dict[str, Any]
) -> alt.LayerChart:
    """Later nodes stand higher, as in the drawing of a circuit. Above them is a row for a node that is searched for."""
    title = "span" if positions.by_spans else "position from the prompt's end"
    columns = Categories("position", f"{title}, and its usual token", _position_labels(positions))
    rows = Categories("_row", "node", [*[""] * bool(positions.other_nodes), *positions.nodes[::-1]])
    grid = Grid(columns, rows, details, min(28 * max(len(rows.order), len(columns.order)), 520))  # too small for labels
    axis = {
        "title": "node",
        "labelExpr": f"datum.value || ({_FOUND} < 0 ? '' : focus)",
        "labelFontSize": min(11, grid.cell),
    }
    grid.base = grid.base.encode(
        restyled(grid.base.encoding.x, axis={"title": columns.title, "labelAngle": -45}),
        restyled(grid.base.encoding.y, axis=axis),
    )
    width = min(max(540, grid.width), 54 * len(columns.order))
    chart = grid.heat_map(field, format, signed=True, limit=limit, root=True)
    found = selection(ONE_ROW).transform_calculate(_row=f"{_FOUND} < 0 ? focus : ''")
    found = found.transform_filter(f"{_FOUND} >= 0 || indexof(nodes, focus) >= 0")
    outline = found.mark_rect(fill=None, stroke=INK).encode(grid.base.encoding.y)
    cells = layered(*chart.layer).transform_filter(f"datum._row || {_FOUND} >= 0")
    cells = cells.transform_calculate(
        node="datum._row || focus",
        focus="datum.node",
        _cell=f"datum._at + (datum._row ? 0 : (length(nodes) + {_FOUND}) * {len(columns.order)})",
        **calculated,
    )
    return layered(*chart.layer, outline, transform=cells.transform, width=width, height=grid.height)


def _position_labels(positions: Positions) -> list[str]:
    """JSON's quotes show a token's spaces and line breaks."""
    both = zip(positions.names, positions.tokens, strict=True)
    return [name if token is None else f"{name} {json.dumps(token, ensure_ascii=False)}" for name, token in both]


def _data(positions: Positions) -> dict[str, list[Row]]:
    labels = _position_labels(positions)
    cells = [*enumerate(product(positions.nodes, labels)), *enumerate(product([""], labels))]
    return {"cells": [{"_row": node, "position": position, "_at": i} for i, (node, position) in cells]}


def _lookups(positions: Positions, first: int) -> dict[str, Any]:
    """Of the circuits from the `first` on. Their cells are in the order of `_labels`, and the last have no errors."""
    circuits = positions.circuits[first:]
    return {
        "nodes": positions.nodes,
        "others": positions.other_nodes or [],
        "scores": [_cells([*each.scores, *(each.other_scores or ())]) for each in circuits],
        "errors": [_cells(each.errors) for each in circuits],
    }


def _labels(positions: Positions) -> Row:
    nodes, names = zip(*product([*positions.nodes, *(positions.other_nodes or ())], positions.names), strict=True)
    return {"node": list(nodes), "position": list(names)}


def _cells(matrix: Matrix) -> list[float | None]:
    return [rounded(value) for row in matrix for value in row]


def _limit(positions: Positions, cells: Sequence[float | None]) -> float:
    """The input and the first MLP would leave every head white."""
    sizes = [(node, abs(cell or 0)) for node, cell in zip(_labels(positions)["node"], cells, strict=True)]
    return max((size for node, size in sizes if ".h" in node), default=0) or max(size for _, size in sizes) or 1


def patching_figures(patching: PatchingResult) -> Iterator[Figure]:
    # The position keeps two equal tokens apart, and JSON's quotes show a token's spaces and line breaks.
    labels = patching.parts or [
        f"{json.dumps(token, ensure_ascii=False)} {position}".replace(" -", " −")
        for position, token in zip(patching.positions, patching.tokens, strict=True)
    ]
    if patching.spans:
        labels = [f"{span}: {label}" for span, label in zip(patching.spans, labels, strict=True)]
    stream = [cell | {"position": labels[column]} for column, cell in recoveries(patching.stream)]
    layers = range(len(patching.stream.recovery))[::-1]
    title = "part of the prompt" if patching.parts else "commonest token, and its position from the prompt's end"
    details = tooltip("layer", "position", recovery=".3f", error=".3f")
    grid = Grid(Categories("position", title, labels), Categories("layer", "read by layer", layers), details)
    chart = grid.heat_map("recovery", ".0%", signed=True)
    caption = f"The corrupted prompt is run with the clean run's residual stream patched in at one place. {_RECOVERY}"
    of_stream = Figure("patched-stream", "Patching the residual stream", caption, chart, {"stream": stream})

    heads = patched_heads(patching)
    numbers = Categories("head", "head", sorted({cell["head"] for cell in heads}))
    details = tooltip("node", "place", recovery=".3f", error=".3f")
    base = Grid(numbers, Categories("layer", "layer", layers), details, 270).heat_map("recovery", ".0%", signed=True)
    maps = [base.transform_filter(place=place).properties(title=f"at the {place}") for place in patching.heads]
    caption = (
        "The corrupted prompt is run with one head's clean output patched in: at the swap, where the two prompts "
        f"differ, or where the answer is predicted. {_RECOVERY} Head 0 of layer 1 is called a1.h0."
    )
    yield Figure("patched-heads", "Patching heads", caption, panelled(*maps, columns=2), {"heads": heads})
    yield of_stream


def recoveries(patched: Recovery) -> Iterator[tuple[int, Row]]:
    """Each cell of a patching map, with its column."""
    for layer, (values, errors) in enumerate(zip(patched.recovery, patched.error, strict=True)):
        for column, (value, error) in enumerate(zip(values, errors, strict=True)):
            yield column, {"layer": layer, "recovery": rounded(value), "error": rounded(error)}


def patched_heads(patching: PatchingResult) -> list[Row]:
    maps = patching.heads.items()
    return [
        {"place": place, "node": patching.node_name(cell["layer"], head), "head": head} | cell
        for place, patched in maps
        for head, cell in recoveries(patched)
    ]


def strongest_heads(patching: PatchingResult) -> Table:
    rows = [
        [cell["node"], cell["place"]] + [format_number(cell[key], ".0%") for key in ("recovery", "error")]
        for cell in sorted(patched_heads(patching), key=lambda cell: -abs(cell["recovery"] or 0))[:10]
    ]
    caption = "A head with a negative recovery works against the answer."
    return Table("The heads of most effect", caption, ["head", "patched at", "recovery", "standard error"], rows)
