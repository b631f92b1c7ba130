"""The verdicts' evidence: D for every pair, and a chosen pair's 2 × 2 knockouts and its two sets of edges."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import get_args

import altair as alt

from edgewise.circuits.graph import Graph
from edgewise.findings.stability import TESTED_PAIRS
from edgewise.report.families import family_tree
from edgewise.report.figures import (
    MISSING,
    Figure,
    Row,
    Table,
    accuracy_cells,
    accuracy_columns,
    format_interval,
    format_number,
    rounded,
)
from edgewise.report.many import in_order_of
from edgewise.report.nodes import Node, abridged, inner_nodes, names_key, node_map
from edgewise.report.pairs import pair_pickers
from edgewise.report.style import (
    DASHED_LINE,
    FAINT,
    INK,
    ONE_ROW,
    ORANGE,
    SLATE,
    VERDICT_COLOURS,
    Categories,
    Grid,
    colour_scale,
    dataset,
    layered,
    panelled,
    restyled,
    selection,
    tooltip,
)
from edgewise.stats.results import MANY_SUBTASKS, Knockout, PairTest, Side, StabilityStatistics, Verdict
from edgewise.stats.verdicts import knockout_rows

_SIGNS = {"different": "≠", "alike": "=", "too noisy": "?", "untested": ""}
_IS_CHOSEN = "datum.a == first && datum.b == second"
_CELL_WIDTH, _CELL_HEIGHT, _SET_WIDTH, _LINE = 92, 52, 340, 12


def knockout_figures(stats: StabilityStatistics, graph: Graph | None) -> Iterator[Figure]:
    if not any(test.dissociation.value is not None for test in stats.knockouts or ()):
        return
    partners: list[list[int]] = [[] for _ in stats.names]
    for pair, _ in _ordered_pairs(stats):
        partners[pair["a"]].append(pair["b"])
    lookups = {"names": stats.names, "partners": partners}
    for figure in _verdicts(stats), *([_own_edges(stats, graph)] if graph else []):
        yield replace(figure, controls=pair_pickers(stats.names, stats.differences), lookups=lookups)


def _ordered_pairs(stats: StabilityStatistics) -> Iterator[tuple[Row, PairTest]]:
    """Each test twice, once with each subtask first, and with their numbers as `a` and `b`."""
    numbers = {name: number for number, name in enumerate(stats.names)}
    for test in stats.knockouts or ():
        for each in test, test.model_copy(update={"sides": test.sides[::-1]}):
            yield dict(zip("ab", map(numbers.get, each.names), strict=True)), each


def _verdicts(stats: StabilityStatistics) -> Figure:
    cells, knockouts = [], list[Row]()
    for pair, test in _ordered_pairs(stats):
        figure, verdict = test.dissociation, stats.verdict_of(test)
        cells.append(
            {"row": test.names[0], "column": test.names[1], "verdict": verdict, "_sign": _SIGNS[verdict]}
            | {"D": rounded(figure.value), "low": rounded(figure.low), "high": rounded(figure.high)}
            | {"first": pair["a"], "second": pair["b"]}
        )
        knockouts.append(pair | _knockout_cells(test))

    def exported() -> dict[str, list[Row]]:
        pairs = [{key: cell[key] for key in ("row", "column", "verdict", "D", "low", "high")} for cell in cells]
        return {"cells": pairs, "knockouts": [row for test in stats.knockouts or () for row in knockout_rows(test)]}

    are_many = len(stats.subtasks) > MANY_SUBTASKS
    layout = (
        "A dot is a tested pair, with its 95% interval." if are_many else "Subtasks with like scores stand together."
    )
    caption = (
        "The dissociation D is how much more each subtask's own edges matter to it than to the other. "
        f"A pair is different (≠) if D is surely above {stats.analysis.margin:g}. It is alike (=) if "
        "D is surely below that, and each one's circuit does the other's job when it runs alone. "
        f"{layout} The chosen pair's table has the damage of each knockout, and the accuracy before and after on the "
        "held-out examples. "
        "Click a pair to choose it."
    )
    chart = panelled((_in_order if are_many else _matrix)(stats), _two_by_two(), spacing=20).resolve_scale(
        color="independent"
    )
    data = {"cells": cells, "knockouts": knockouts}
    title = "Which subtasks share a circuit"
    return Figure(
        *("dissociation", title, caption, chart, data),
        clicks=["first", "second"],
        exported=exported,
        tables={"pairs": ["row", "column"], "knockouts": ["knocked out", "subtask"]},
    )


def _pair_tooltip() -> list[alt.Tooltip]:
    return tooltip("row", "column", "verdict", D=".2f", low=".2f", high=".2f")


def _in_order(stats: StabilityStatistics) -> alt.LayerChart:
    """Few of many subtasks' pairs are tested, so their matrix would be nearly blank."""
    verdicts = [verdict for verdict in get_args(Verdict) if stats.tests_called(verdict)]
    labels = f"datum.label + ' ' + {_SIGNS}[datum.label]"
    colour = alt.Color("verdict:N", title=None, legend={"orient": "top", "labelExpr": labels})
    colour = restyled(colour, scale={"domain": verdicts, "range": [VERDICT_COLOURS[each] for each in verdicts]})
    pairs = (
        alt.Chart().transform_filter("datum.first < datum.second && isValid(datum.D)").encode(colour, _pair_tooltip())
    )
    lines, dots = in_order_of(pairs, "D", "tested pairs, in order of D", title="dissociation D")
    chosen = dots.transform_filter("datum.first == min(first, second) && datum.second == max(first, second)")
    margin = DASHED_LINE.encode(alt.YDatum(stats.analysis.margin))
    return layered(margin, lines, dots, selection(chosen).mark_point(size=90, stroke=INK), width=420, height=260)


def _matrix(stats: StabilityStatistics) -> alt.LayerChart:
    names = [stats.names[i] for i in family_tree(stats)[0]]
    grid = Grid(
        Categories("column", "", names), Categories("row", "", names), _pair_tooltip(), size=max(330, 7 * len(names))
    )
    colour = alt.Color("D:Q", scale=colour_scale(1, signed=False), legend=None)
    ink = alt.expr(f"datum.D > 0.55 ? 'white' : '{INK}'")
    gap = "' '" if grid.cell >= 48 else r"'\n'"
    label = f"datum._sign + (isValid(datum.D) ? {gap} + format(datum.D, '.2f') : '')" if grid.cell >= 36 else None
    chosen = grid.base.transform_filter("datum.first === first && datum.second === second")
    layers = [
        grid.base.mark_rect(stroke=FAINT, strokeWidth=0.5).encode(colour),
        grid.base.transform_calculate(label=label or "datum._sign")
        .mark_text(fontSize=min(11, grid.cell), color=ink, lineBreak="\n", dy=-5 if 36 <= grid.cell < 48 else 0)
        .encode(alt.Text("label:N")),
        selection(chosen).mark_rect(fill=None, stroke=ORANGE, strokeWidth=3),
    ]
    return layered(*layers, width=grid.width, height=grid.height, title="dissociation D")


def _knockout_cells(test: PairTest) -> Row:
    """A list for each field, over the rows of the first's edges, the second's and random ones."""
    first, second = test.sides
    by_row = [(first.own, second.other), (first.other, second.own), (first.random, second.random)]
    sizes = [(len(first.edges),) * 2, (len(second.edges),) * 2, (first.random_edges, second.random_edges)]
    cells = [
        {"set": row, "on": column, "edges": sizes[row][column], "examples": side.n}
        | {"damage": rounded(each.damage.value), "low": rounded(each.damage.low), "high": rounded(each.damage.high)}
        | {"accuracy_before": side.accuracy, "accuracy_after": each.accuracy}
        | {"change": _accuracy_change(side, each)}
        for row, knockouts in enumerate(by_row)
        for column, (side, each) in enumerate(zip(test.sides, knockouts, strict=True))
    ]
    return {field: [cell[field] for cell in cells] for field in cells[0]}


def _two_by_two() -> alt.LayerChart:
    fields = ["set", "on", "edges", "examples", "damage", "low", "high", "change"]
    fields += ["accuracy_before", "accuracy_after"]
    cells = dataset("knockouts").transform_filter(_IS_CHOSEN).transform_flatten([*fields])
    cells = cells.transform_calculate(
        subtask="names[datum.on ? second : first]",
        knocked_out="datum.set == 2 ? 'random edges' : 'edges of ' + names[datum.set ? second : first]",
    )
    across = alt.X("on:O", title="tested on", scale={"domain": [0, 1]})
    down = alt.Y("set:O", title="edges knocked out", scale={"domain": [0, 1, 2]})
    cells = cells.encode(
        restyled(
            across,
            axis={"labelExpr": "names[datum.value ? second : first]", "labelAngle": 0, "labelLimit": _CELL_WIDTH - 4},
        ),
        restyled(
            down,
            axis={"labelExpr": "datum.value == 2 ? 'random' : names[datum.value ? second : first]", "labelLimit": 90},
        ),
        tooltip("knocked_out", "subtask", edges="d", examples="d", damage=".2f", low=".2f", high=".2f")
        + tooltip(accuracy_before=".0%", accuracy_after=".0%"),
    )
    ink = alt.expr(f"datum.damage > 0.55 ? 'white' : '{INK}'")
    prompt = alt.expr("indexof(partners[first], second) < 0 ? 'Choose a pair that was tested.' : ''")
    width, height = 2 * _CELL_WIDTH, 3 * _CELL_HEIGHT
    layers = [
        ONE_ROW.mark_text(x=width / 2, y=height / 2, text=prompt, color=SLATE, fontSize=11),
        cells.mark_rect().encode(alt.Color("damage:Q", scale=colour_scale(1, signed=False), legend=None)),
        cells.mark_text(dy=-7, fontSize=14, color=ink).encode(alt.Text("damage:Q", format=".2f")),
        cells.mark_text(dy=10, color=ink).encode(alt.Text("change:N")),
    ]
    return layered(*layers, width=width, height=height, title="damage, and accuracy")


def _own_edges(stats: StabilityStatistics, graph: Graph) -> Figure:
    sides = [(pair, test.sides[0]) for pair, test in _ordered_pairs(stats)]
    edges = [pair | {"edge": side.edges, "rank": list(range(1, len(side.edges) + 1))} for pair, side in sides]
    every_node = inner_nodes(graph)
    nodes = [pair | _node_counts(side, every_node) for pair, side in sides]
    longest = max((len(edge) for _, side in sides for edge in side.edges), default=1)
    columns = max(_SET_WIDTH // (6 * longest + 4), 1)
    lines = ceil(max(len(side.edges) for _, side in sides) / columns) or 1
    panels = [_one_set(graph, own, other, columns, lines) for own, other in (("first", "second"), ("second", "first"))]

    def exported() -> dict[str, list[Row]]:
        return {"edges": _named(edges, stats.names), "nodes": _named(nodes, stats.names)}

    caption = (
        "Each list has the edges that one subtask seems to need and the other does not, largest first. The map counts "
        "those that start or end at each node. In Python, `run.specific` gives them as a circuit. "
        f"{names_key(graph)}"
    )
    chart = panelled(*panels, spacing=16)
    return Figure(
        "own-edges",
        "The edges that were knocked out",
        caption,
        chart,
        {"edges": edges, "nodes": nodes},
        clicks=["focus"],
        exported=exported,
        tables={"edges": ["edges of", "edge"], "nodes": ["edges of", "node"]},
    )


def _named(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    return [
        {"edges_of": names[row["a"]], "against": names[row["b"]]}
        | {k: v for k, v in row.items() if k not in ("a", "b")}
        for row in rows
    ]


def _node_counts(side: Side, every_node: Sequence[Node]) -> Row:
    counts = Counter(end.partition("<")[0] for edge in side.edges for end in edge.split("->"))
    nodes = [node for node in every_node if counts[node.node]]
    places = {field: [getattr(node, field) for node in nodes] for field in ("node", "layer", "head")}
    return places | {"edges": [counts[node.node] for node in nodes]}


def _one_set(graph: Graph, own: str, other: str, columns: int, lines: int) -> alt.ConcatChart:
    """`own` and `other` are the names of the two controls."""
    is_chosen = f"datum.a == {own} && datum.b == {other}"
    whose = {"edges_of": f"names[{own}]", "against": f"names[{other}]"}
    listed = (
        dataset("edges")
        .transform_filter(is_chosen)
        .transform_flatten(["edge", "rank"])
        .transform_calculate(
            edges_of=whose["edges_of"],
            against=whose["against"],
            focus="datum.edge",
            _larger_in=own,
            _name=abridged("datum.edge"),
            x=f"floor((datum.rank - 1) / {lines}) * {_SET_WIDTH // columns}",
            y=f"((datum.rank - 1) % {lines}) * {_LINE}",
        )
        .mark_text(align="left", baseline="top", limit=_SET_WIDTH // columns - 4)
        .encode(alt.X("x:Q", scale=None), alt.Y("y:Q", scale=None), alt.Text("_name:N"))
        .encode(tooltip(*whose, "edge", rank="d"))
        .properties(width=_SET_WIDTH, height=lines * _LINE)
    )
    panels = [listed]
    if nodes := inner_nodes(graph):
        counts = node_map(nodes, "edges", 10, "d", signed=False, width=_SET_WIDTH - 20).properties(
            data=alt.NamedData("nodes")
        )
        counts = counts.transform_filter(is_chosen).transform_flatten(["node", "layer", "head", "edges"])
        counts = counts.transform_calculate(
            edges_of=whose["edges_of"], against=whose["against"], focus="datum.node", _larger_in=own
        )
        panels.insert(0, counts.encode(tooltip(*whose, "node", edges="d")))
    untested = f"(indexof(partners[{own}], {other}) < 0 ? ': not tested' : '')"
    title = alt.Title(
        alt.expr(f"names[{own}] + ', against ' + names[{other}] + {untested}"), limit=_SET_WIDTH, anchor="middle"
    )
    return panelled(*panels, columns=1, spacing=12, title=title)


def _accuracy_change(side: Side, knockout: Knockout) -> str:
    change = " → ".join(format_number(each, ".0%") for each in (side.accuracy, knockout.accuracy))
    return f"{change}, forced" if side.forced else change


def groups_table(stats: StabilityStatistics) -> Table:
    rows = [
        [row.name, format_number(row.n, ","), *accuracy_cells(stats.subtasks, row), format_number(number, "d")]
        + [format_number(verdicts.count(verdict), "d") for verdict in ("alike", "different", "too noisy")]
        for number, group in enumerate(stats.groups or (), 1)
        for row, verdicts in zip(stats.subtasks, stats.verdicts, strict=True)
        if stats.knockouts and row.name in group
    ]
    caption = "The subtasks of one group share a circuit. The last columns count each one's verdicts."
    return Table(
        "Groups",
        caption,
        ["subtask", "n", *accuracy_columns(stats.subtasks), "group", "alike", "different", "too noisy"],
        rows,
    )


def verdicts_table(stats: StabilityStatistics) -> Table:
    def kept(side: Side) -> str:
        if side.alone is None:
            return MISSING
        return f"{format_number(side.alone.other.value, '.0%')} ({format_number(side.alone.own.value, '.0%')})"

    rows = [
        [*test.names, stats.verdict_of(test), format_interval(test.dissociation), *map(kept, test.sides)]
        for test in sorted(stats.knockouts or (), key=lambda test: -(test.dissociation.value or 0))
    ]
    caption = (
        "D has its 95% interval. Where it is below the margin, each circuit was also run alone on the other subtask. "
        "The last columns say how much of the prediction it keeps, with that subtask's own circuit in brackets."
    )
    columns = ["first", "second", "verdict", "D", "second's circuit on first", "first's circuit on second"]
    return Table(TESTED_PAIRS, caption, columns, rows)
