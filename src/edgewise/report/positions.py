"""Effects by token position: nodes in one circuit, where two subtasks differ, and activation patching."""

import json
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import TYPE_CHECKING

import altair as alt

from edgewise.records import Matrix
from edgewise.report.figures import Figure, Row, Table, choice, format_number, rounded
from edgewise.report.pairs import pair_pickers
from edgewise.report.style import Categories, Grid, panelled, tooltip
from edgewise.stats.estimates import PatchingResult, Recovery
from edgewise.stats.results import MANY_SUBTASKS, Differences
from edgewise.stats.top_edges import NodesByPosition
from edgewise.store.summaries import Positions

if TYPE_CHECKING:
    pass

_RECOVERY = "Recovery is how far that moves the metric from its corrupted value (0%) to its clean one (100%)."


def position_figures(positions: Positions, differences: Sequence[Differences]) -> Iterator[Figure]:
    yield _one_circuit(positions)
    if len(positions.circuits) > 1:
        yield _two_subtasks(positions, differences)


def _one_circuit(positions: Positions) -> Figure:
    circuits = positions.circuits
    picker = choice("subtask", "subtask", ["whole task", *(str(each.subtask) for each in circuits[1:])])
    chosen = picker.name if len(circuits) > 1 else 0
    scores, errors = [_cells(each.scores) for each in circuits], [_cells(each.errors) for each in circuits]
    grid = _grid(positions, tooltip("node", "position", score=".3~g", error=".2~g"))
    chart = grid.heat_map("score", ".2~g", signed=True, limit=f"limits[{chosen}]").transform_calculate(
        score=f"scores[{chosen}][datum._cell]", error=f"errors[{chosen}][datum._cell]", focus="datum.node"
    )

    def exported() -> dict[str, list[Row]]:
        rows = [_labels(positions) | {"score": s, "error": e} for s, e in zip(scores, errors, strict=True)]
        return {"cells": [{picker.name: i} | row for i, row in enumerate(rows)] if chosen else rows}

    caption = (
        "A cell is the score of that node, when it is ablated only at that position. "
        "Tokens before the two prompts' first difference have no score. A node beyond the heads' scale gets the "
        "darkest colour."
    )
    return Figure(
        *("positions", "Nodes by position", caption, chart, _data(positions)),
        controls=[picker] if chosen else [],
        lookups={"scores": scores, "errors": errors, "limits": [_limit(positions, each) for each in scores]},
        clicks=["focus"],
        exported=exported,
    )


def _two_subtasks(positions: Positions, differences: Sequence[Differences]) -> Figure:
    """The page subtracts the two subtasks' shares itself, so that it need not hold every pair's differences."""
    subtasks = positions.circuits[1:]
    names, shares = [str(each.subtask) for each in subtasks], list(map(_shares, subtasks))
    errors = [_cells(each.share_errors or []) for each in subtasks]
    details = [
        *tooltip("node", "position"),
        *(alt.Tooltip(f"{side}_share:Q", title=f"share in {{{side}}}", format=".2%") for side in ("first", "second")),
        *tooltip(difference="+.2%", error=".2%"),
    ]
    chart = _grid(positions, details).heat_map(
        "difference", "+.1~%", signed=True, limit="(max(-ends[0], ends[1]) || 1)"
    )
    chart = chart.transform_calculate(
        first_share="shares[first][datum._cell]",
        second_share="shares[second][datum._cell]",
        difference="isValid(datum.first_share) && isValid(datum.second_share) "
        "? datum.first_share - datum.second_share : null",
        error="hypot(errors[first][datum._cell], errors[second][datum._cell])",
        focus="datum.node",
    ).transform_extent("difference", "ends")

    def exported() -> dict[str, list[Row]]:
        def gaps(a: int, b: int) -> list[float | None]:
            return [
                None if x is None or y is None else rounded(x - y) for x, y in zip(shares[a], shares[b], strict=True)
            ]

        listed = [(names.index(pair.a), names.index(pair.b)) for pair in differences]
        pairs = combinations(range(len(names)), 2) if len(names) <= MANY_SUBTASKS else listed
        return {"cells": [{"first": a, "second": b, **_labels(positions), "difference": gaps(a, b)} for a, b in pairs]}

    caption = (
        "A cell is blue if that node scores higher at that position in the first subtask, and orange if in the second, "
        "as a share of all these nodes' scores. A position that only one of the two has is blank."
    )
    title = alt.Title(alt.expr("names[first] + '  minus  ' + names[second]"), limit=600, anchor="middle")
    return Figure(
        *("position-differences", "At which positions two subtasks differ", caption),
        *(chart.properties(title=title), _data(positions)),
        controls=pair_pickers(names, differences),
        lookups={"names": names, "shares": shares, "errors": errors},
        clicks=["focus"],
        exported=exported,
    )


def _grid(positions: Positions, details: list[alt.Tooltip]) -> Grid:
    """Later nodes stand higher, as in the drawing of a circuit."""
    title = "span" if positions.by_spans else "position from the prompt's end"
    columns = Categories("position", f"{title}, and its usual token", _position_labels(positions))
    size = min(28 * max(len(positions.nodes), len(positions.names)), 520)  # larger cells would be labelled
    return Grid(columns, Categories("node", "node", positions.nodes[::-1]), details, size)


def _position_labels(positions: Positions) -> list[str]:
    """JSON's quotes show a token's spaces and line breaks."""
    both = zip(positions.names, positions.tokens, strict=True)
    return [name if token is None else f"{name} {json.dumps(token, ensure_ascii=False)}" for name, token in both]


def _data(positions: Positions) -> dict[str, list[Row]]:
    cells = enumerate(product(positions.nodes, _position_labels(positions)))
    return {"cells": [{"node": node, "position": position, "_cell": i} for i, (node, position) in cells]}


def _labels(positions: Positions) -> Row:
    nodes, names = zip(*product(positions.nodes, positions.names), strict=True)
    return {"node": list(nodes), "position": list(names)}


def _cells(matrix: Matrix) -> list[float | None]:
    return [rounded(value) for row in matrix for value in row]


def _shares(circuit: NodesByPosition) -> list[float | None]:
    return [value and rounded(value / circuit.scale) for row in circuit.scores for value in row]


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
