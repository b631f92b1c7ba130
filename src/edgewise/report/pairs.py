"""Where two circuits differ: by edge, by layer and head, and overlaid. `first` and `second` choose the two."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import altair as alt

from edgewise.report.circuit import edge_scores
from edgewise.report.drawing import (
    FOCUS,
    LEGEND,
    Circuit,
    drawing,
    drawing_lookups,
    edge_count_slider,
    edge_key,
    edge_lists,
    node_rows,
)
from edgewise.report.figures import Control, Figure, Row, Table, choice, format_number, rounded
from edgewise.report.layout import Layout
from edgewise.report.nodes import Node, abridged, inner_nodes, is_head, node_map
from edgewise.report.style import BLUE, GREY, INK, ONE_ROW, ORANGE, PALETTE, SLATE, layered, restyled, tooltip
from edgewise.stats.results import Differences, SideBySide
from edgewise.stats.top_edges import OVERLAID_EDGES

_MIXING = "attention"
LARGER_IN = "abs(datum.a) >= abs(datum.b) ? first : second"
"""Of a mark with two shares `a` and `b`, the circuit that a click on it opens."""

# The field `whose` is 0 or 1 for the circuit in which an edge is over twice as large, or else 2 or 3 by its signs.
_COLOURS = [BLUE, ORANGE, GREY, PALETTE[5]]
_LABELS = "['larger share in ' + names[first], 'larger share in ' + names[second], 'alike', 'opposite signs']"
SHARE_KEY = (
    "A share is a score divided by the sum of its circuit's scores, without their signs, over the top edges of the two."
)


def pair_figures(outlines: SideBySide | None, differences: Sequence[Differences] = ()) -> Iterator[Figure]:
    if outlines and any(pair.edges for pair in outlines.pairs):
        names = [circuit.name for circuit in outlines.circuits]
        has_nodes = inner_nodes(outlines.graph) and all(circuit.node_scores for circuit in outlines.circuits)
        for figure in _edges, *([_nodes] if has_nodes else []), overlay_figure:
            built = figure(outlines)
            controls = [*pair_pickers(names, differences), *built.controls]
            yield replace(built, controls=controls, lookups={"names": names, **built.lookups})


def pair_pickers(names: Sequence[str], differences: Sequence[Differences]) -> list[Control]:
    """The two controls, which start at the pair that differs most."""
    a, b = (names.index(differences[0].a), names.index(differences[0].b)) if differences else (0, 1)
    return [choice("first", "first", names, a), choice("second", "second", names, b)]


def difference_key(subject: str, scores: Sequence[Sequence[float | None]]) -> str:
    """The colours follow the signed difference, so "larger" is true of them only where no score is below zero."""
    if any((score or 0) < 0 for row in scores for score in row):
        return (
            f"{subject} is blue if its share in the first, minus that in the second, is above zero: it helps more "
            "there, or harms less. It is orange if that is below zero."
        )
    return f"{subject} is blue if its share is larger in the first, and orange if in the second."


def share_tooltips(a: str = "a", b: str = "b") -> list[alt.Tooltip]:
    sides = (a, "share in {first}"), (b, "share in {second}")
    return [
        *(alt.Tooltip(f"{field}:Q", title=title, format=".2%") for field, title in sides),
        *tooltip(difference="+.2%"),
    ]


def _edges(outlines: SideBySide) -> Figure:
    rows = [
        {
            "first": pair.a,
            "second": pair.b,
            "edge": [gap.name for gap in pair.edges],
            "first_share": [rounded(gap.a) for gap in pair.edges],
            "second_share": [rounded(gap.b) for gap in pair.edges],
            "error": [rounded(gap.error) for gap in pair.edges],
        }
        for pair in outlines.pairs
    ]
    caption = (
        "These are the ten edges whose scores differ most, among the top edges of either circuit, with one standard "
        "error. Being the largest of many, their differences are biased upward. "
        f"{SHARE_KEY}"
    )
    if outlines.scales:
        caption += (
            " With so many subtasks, the page has them only for the pairs that were tested or are least alike. "
            "`edgewise analyze DIR --between A B` lists them for any pair, as does `run.differences` in Python."
        )
    count = len(outlines.circuits)
    return Figure(
        *("edge-differences", "Which edges differ", caption, _edge_gaps(count), {"gaps": rows}),
        lookups={"listed": [pair.a * count + pair.b for pair in outlines.pairs]},
        clicks=["focus"],
    )


def _edge_gaps(count: int) -> alt.LayerChart:
    """The data holds each pair once, with its lower number first."""
    pair = alt.Chart().transform_filter("datum.first == min(first, second) && datum.second == max(first, second)")
    gaps = pair.transform_flatten(["edge", "first_share", "second_share", "error"]).transform_calculate(
        a="first < second ? datum.first_share : datum.second_share",
        b="first < second ? datum.second_share : datum.first_share",
        difference="datum.a - datum.b",
        size="abs(datum.difference)",
        focus="datum.edge",
        _larger_in=LARGER_IN,
        gap="format(datum.difference, datum.size < 0.0005 ? '.1%' : '+.1%') "
        "+ (datum.error === null ? '' : ' ± ' + format(datum.error, '.1%'))",
    )
    details = [*tooltip("edge"), *share_tooltips(), *tooltip(error=".2%")]
    largest_first = alt.EncodingSortField("size", "max", "descending")
    axis = {"grid": True, "labelLimit": 210, "labelExpr": abridged("datum.value")}
    gaps = gaps.encode(alt.Y("edge:N", title=None, sort=largest_first, axis=axis), details)
    dots = gaps.transform_fold(["a", "b"], as_=["side", "share"]).transform_calculate(whose="datum.side == 'a' ? 0 : 1")
    x = alt.X("share:Q", title="share", scale={"padding": 10, "nice": False})
    colour = alt.Color("whose:N", title=None, scale={"domain": [0, 1], "range": [BLUE, ORANGE]})
    colour = restyled(colour, legend={"labelExpr": "names[datum.value ? second : first]", "orient": "top"})
    is_listed = f"indexof(listed, min(first, second) * {count} + max(first, second)) >= 0"
    why_empty = f"first == second ? 'Choose two different circuits.' : {is_listed} ? '' : 'Not listed for this pair.'"
    layers = [
        ONE_ROW.mark_rule(color=GREY).encode(alt.XDatum(0)),
        gaps.mark_rule(color=GREY, strokeWidth=2).encode(alt.X("a:Q"), alt.X2("b")),
        dots.mark_point(size=80).encode(restyled(x, axis={"format": "~%", "tickCount": 6}), colour),
        gaps.mark_text(x=452, align="left", fontSize=11).encode(alt.Text("gap:N")),
        ONE_ROW.mark_text(x=452, y=-8, align="left", fontSize=11, fontWeight="bold", text="difference"),
        ONE_ROW.mark_text(text=alt.expr(why_empty), fontSize=13),
    ]
    return layered(*layers, width=440, height=220)


def _nodes(outlines: SideBySide) -> Figure:
    """The page subtracts the two circuits' scores itself, so that it need not hold every pair's differences."""
    nodes, totals = inner_nodes(outlines.graph), outlines.totals
    scores = [
        list(map(rounded, (circuit.node_scores or [0] * len(nodes))[-len(nodes) :])) for circuit in outlines.circuits
    ]
    rows = [node._asdict() | {"number": number} for number, node in enumerate(nodes)]
    cells = node_map(nodes, "difference", "max(-ends[0], ends[1]) || 1", "~%", root=True).transform_extent(
        "difference", "ends"
    )
    cells = cells.encode([*tooltip("node"), *share_tooltips()])
    has_zeros = any(0 in column and any(column) for column in zip(*scores, strict=True))
    is_zero_in_one = "!scores[first][datum.number] != !scores[second][datum.number]"
    dots = cells.transform_filter(is_zero_in_one).mark_point(size=45, stroke=INK, strokeWidth=1.5)
    marked = alt.layer(cells, dots.encode(alt.ColorValue("white"))) if has_zeros else cells
    chart = alt.vconcat(_layer_bars(nodes, cells.width), marked, spacing=6).resolve_scale(color="independent")
    chart = chart.transform_calculate(
        a="scores[first][datum.number] / totals[first][second]",
        b="scores[second][datum.number] / totals[second][first]",
        difference="datum.a - datum.b",
        _larger_in=LARGER_IN,
        focus="datum.node",
    ).properties(title=alt.Title(alt.expr("names[first] + '  minus  ' + names[second]"), limit=600, anchor="middle"))

    def exported() -> dict[str, list[Row]]:
        tables: dict[str, list[Row]] = {"heads": [], "layers": []}
        for a, b in ((pair.a, pair.b) for pair in outlines.pairs):
            pair, bars = {"first": a, "second": b}, defaultdict[tuple[int, str], float](float)
            for node, x, y in zip(nodes, scores[a], scores[b], strict=True):
                difference = (x or 0) / totals[a][b] - (y or 0) / totals[b][a]
                tables["heads"].append(pair | node._asdict() | {"difference": rounded(difference)})
                bars[node.layer, _part(node)] += difference
            tables["layers"] += [
                pair | {"layer": layer, "part": part, "difference": rounded(x)} for (layer, part), x in bars.items()
            ]
        return tables

    title = f"Which layers and {'heads' if any(map(is_head, nodes)) else 'nodes'} differ"
    caption = (
        f"{difference_key('A node', scores)} A bar sums a layer's nodes of one kind. {SHARE_KEY} "
        "Click a node to explore it."
    )
    caption += " A white dot marks a node whose score is zero in only one of the two." * has_zeros
    return Figure(
        *("head-differences", title, caption, chart, {"nodes": rows}),
        lookups={"scores": scores, "totals": totals},
        tables={"nodes": ["node"], "layers": ["layer", "part"]},
        clicks=["focus"],
        exported=exported,
    )


def _part(node: Node) -> str:
    """The bar that a node counts toward."""
    return node.head if isinstance(node.head, str) else _MIXING if is_head(node) else "layer"


def _layer_bars(nodes: Sequence[Node], width: int) -> alt.LayerChart:
    kinds = sorted(set(map(_part, nodes)), key=lambda kind: (kind in ("MLP", "experts"), kind))
    bars = (
        alt.Chart()
        .transform_calculate(
            part=f"isNumber(datum.head) ? '{_MIXING if any(map(is_head, nodes)) else 'layer'}' : datum.head"
        )
        .transform_aggregate(difference="sum(difference)", groupby=["layer", "part"])
        .mark_bar()
        .encode(
            alt.X(
                "layer:N",
                axis=None,
                scale={"domain": range(max(node.layer for node in nodes) + 1), "paddingOuter": 0.1},
            ),
            alt.XOffset("part:N", scale={"domain": kinds}),
            alt.Y("difference:Q", axis={"format": "~%", "tickCount": 4, "grid": True}),
            alt.Color("part:N", title=None, scale={"domain": kinds, "range": ["#009e73", SLATE, "#cc79a7", "#56b4e9"]}),
            tooltip("part", layer="d", difference="+.2%"),
        )
    )
    return layered(bars, ONE_ROW.mark_rule(color=GREY).encode(alt.YDatum(0)), width=width, height=110)


def overlay_figure(outlines: SideBySide) -> Figure:
    """An edge's colour compares its two scores, each as a share of its circuit's top edges."""
    drawn = {edge for circuit in outlines.circuits for edge in edge_scores(circuit, OVERLAID_EDGES)}
    layout, circuits = Layout(outlines.graph, sorted(drawn)), list(map(edge_scores, outlines.circuits))
    table = outlines.edge_table
    columns = {edge: i for i, edge in enumerate(table.edges if table else ()) if edge in drawn}
    scores = [[row[i] for i in columns.values()] for row in table.scores] if table else [[] for _ in circuits]
    numbers, rows = {edge: number for number, edge in enumerate(columns)}, []
    for i, circuit in enumerate(circuits):
        # An edge past the drawn ones matters only as another circuit's second score, if the table lacks that.
        kept = edge_scores(outlines.circuits[i], OVERLAID_EDGES)
        lists = edge_lists({e: x for e, x in circuit.items() if e in kept or (e in drawn and e not in columns)})
        rows.append({"circuit": i, **lists, "column": [numbers.get(edge, -1) for edge in lists["edge"]]})

    def exported() -> dict[str, list[Row]]:
        known = [dict(zip(columns, row, strict=True), **circuit) for row, circuit in zip(scores, circuits, strict=True)]
        tops = [list(edge_scores(circuit, OVERLAID_EDGES)) for circuit in outlines.circuits]
        edges = [_both_scores(pair.a, pair.b, known, tops) for pair in outlines.pairs]
        return {"edges": edges, "nodes": node_rows(outlines.graph)}

    caption = (
        "These are the top edges of either circuit. One is coloured if its share is over twice as large in one circuit "
        f"as in the other, or if its two scores have opposite signs. {SHARE_KEY} {edge_key(outlines.graph)}"
    )
    controls = [edge_count_slider(circuits, 40, OVERLAID_EDGES), FOCUS]
    lookups = drawing_lookups(layout) | {"scores": scores, "totals": outlines.totals}
    return Figure(
        *("overlay", "Two circuits overlaid", caption, _overlaid(layout), {"edges": rows}, controls),
        lookups=lookups,
        clicks=["focus"],
        exported=exported,
    )


def _both_scores(a: int, b: int, known: list[dict[str, float]] | list[Circuit], tops: list[list[str]]) -> Row:
    edges = list(dict.fromkeys([*tops[a], *tops[b]]))
    first, second = ([rounded(known[i].get(edge)) for edge in edges] for i in (a, b))
    return {"first": a, "second": b, "edge": edges, "first_score": first, "second_score": second}


def _overlaid(layout: Layout) -> alt.LayerChart:
    rows = (
        alt.LayerChart()
        .transform_filter("datum.circuit == first || datum.circuit == second")
        .transform_flatten(["edge", "score", "rank", "column"])
        .transform_calculate(
            a="datum.circuit == first ? datum.score : scores[first][datum.column]",
            b="datum.circuit == second ? datum.score : scores[second][datum.column]",
        )
        .transform_aggregate(a="max(a)", b="max(b)", rank="min(rank)", groupby=["edge"])
        .transform_filter(f"datum.rank <= {OVERLAID_EDGES}")
        .transform_calculate(
            share_a="(datum.a || 0) / totals[first][second]",
            share_b="(datum.b || 0) / totals[second][first]",
            larger="max(abs(datum.share_a), abs(datum.share_b))",
            difference="isValid(datum.a) && isValid(datum.b) ? datum.share_a - datum.share_b : null",
            whose="abs(datum.share_a) > 2 * abs(datum.share_b) ? 0 : abs(datum.share_b) > 2 * abs(datum.share_a) ? 1 "
            ": datum.share_a * datum.share_b < 0 ? 3 : 2",
            colour=f"{_LABELS}[datum.whose]",
            _larger_in="abs(datum.share_a) >= abs(datum.share_b) ? first : second",
            ratio="totals[first][second] / totals[second][first]",
            note="datum.difference === null ? 'The other score is too small to have been kept.' "
            ": datum.ratio < 1.5 && datum.ratio > 1 / 1.5 ? '' : 'All told, the scores of ' "
            "+ names[datum.ratio > 1 ? first : second] + ' are ' + format(max(datum.ratio, 1 / datum.ratio), '.2~r') "
            "+ ' times as large.'",
        )
        .transform_joinaggregate(largest="max(larger)")
        .transform_calculate(size="datum.larger / (datum.largest || 1)")
    )
    colour = alt.Color("whose:N", title="edge", scale={"domain": range(4), "range": _COLOURS})
    both = [alt.Tooltip("a:Q", title="score in {first}"), alt.Tooltip("b:Q", title="score in {second}")]
    scores = (restyled(each, format=".4~g") for each in both)
    details = [*tooltip("edge", "colour"), *share_tooltips("share_a", "share_b"), *scores, *tooltip("note")]
    legend = {"labelExpr": f"{_LABELS}[datum.value]", "columns": 2, **LEGEND, "labelLimit": 190}
    return drawing(layout, rows, [restyled(colour, legend=legend), details])


def differences_table(pair: Differences) -> Table:
    rows = [
        [kind, gap.name, f"{gap.a:z.3f}", f"{gap.b:z.3f}", f"{gap.difference:z.3f} ± {format_number(gap.error, '.3f')}"]
        for kind, gaps in (("edge", pair.edges), ("head", pair.heads), ("layer", pair.layers))
        for gap in gaps[:5]
    ]
    caption = "Scores as shares of each circuit's top edges, with standard errors. The largest gaps are biased upward."
    columns = ["kind", "name", pair.a, pair.b, "difference"]
    return Table(f"Where {pair.a} and {pair.b} differ most", caption, columns, rows)
