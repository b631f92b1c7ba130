"""Where two circuits differ: by edge, by layer and head, and overlaid. `first` and `second` choose the two."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import altair as alt

from edgewise.report.figures import Control, Figure, Row, choice, rounded
from edgewise.report.grids import node_map
from edgewise.report.nodes import MLP, Node, inner_nodes, is_head
from edgewise.report.overlay import overlay_figure, totals_of
from edgewise.report.style import BLUE, GREY, ONE_ROW, ORANGE, SLATE, layered, tooltip
from edgewise.stats.results import Differences, SideBySide

_MIXING = "attention"
_SIDES = {"a": "first", "b": "second"}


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
        "error. Being the largest of many, their differences are biased upward."
    )
    return Figure("edge-differences", "Which edges differ", caption, _edge_gaps(), {"gaps": rows}, clicks=["focus"])


def _edge_gaps() -> alt.LayerChart:
    """The data holds each pair once, with its lower number first."""
    pair = alt.Chart().transform_filter("datum.first == min(first, second) && datum.second == max(first, second)")
    gaps = pair.transform_flatten(["edge", "first_share", "second_share", "error"]).transform_calculate(
        a="first < second ? datum.first_share : datum.second_share",
        b="first < second ? datum.second_share : datum.first_share",
        difference="datum.a - datum.b",
        size="abs(datum.difference)",
        focus="datum.edge",
        gap="format(datum.difference, datum.size < 0.0005 ? '.1%' : '+.1%') "
        "+ (datum.error === null ? '' : ' ± ' + format(datum.error, '.1%'))",
    )
    shares = [alt.Tooltip(f"{f}:Q", title=f"share of {{{side}}}", format=".2%") for f, side in _SIDES.items()]
    details = [*tooltip("edge"), *shares, *tooltip(difference="+.2%", error=".2%")]
    largest_first = alt.EncodingSortField("size", "max", "descending")
    gaps = gaps.encode(alt.Y("edge:N", title=None, sort=largest_first).axis(grid=True, labelLimit=170), details)
    dots = gaps.transform_fold(["a", "b"], as_=["side", "share"]).transform_calculate(whose="datum.side == 'a' ? 0 : 1")
    x = alt.X("share:Q", title="score, as a share of the circuit's top edges").scale(padding=10, nice=False)
    colour = alt.Color("whose:N", title=None).scale(domain=[0, 1], range=[BLUE, ORANGE])
    colour = colour.legend(labelExpr="names[datum.value ? second : first]", orient="top")
    layers = [
        ONE_ROW.mark_rule(color=GREY).encode(alt.XDatum(0)),
        gaps.mark_rule(color=GREY, strokeWidth=2).encode(alt.X("a:Q"), alt.X2("b")),
        dots.mark_point(size=80).encode(x.axis(format="~%", tickCount=6), colour),
        gaps.mark_text(x=452, align="left", fontSize=11).encode(alt.Text("gap:N")),
        ONE_ROW.mark_text(x=452, y=-8, align="left", fontSize=11, fontWeight="bold", text="difference"),
        ONE_ROW.mark_text(text=alt.expr("first == second ? 'Choose two different circuits.' : ''"), fontSize=13),
    ]
    return layered(*layers, width=440, height=220)


def _nodes(outlines: SideBySide) -> Figure:
    """The page subtracts the two circuits' scores itself, so that it need not hold every pair's differences."""
    nodes, totals = inner_nodes(outlines.graph), totals_of(outlines)
    scores = [
        list(map(rounded, (circuit.node_scores or [0] * len(nodes))[-len(nodes) :])) for circuit in outlines.circuits
    ]
    rows = [node._asdict() | {"number": number} for number, node in enumerate(nodes)]
    cells = node_map(nodes, "difference", "max(-ends[0], ends[1]) || 1", "~%").transform_extent("difference", "ends")
    cells = cells.encode(tooltip("node", difference="+.2%"))
    chart = alt.vconcat(_layer_bars(nodes, cells.width), cells, spacing=6).resolve_scale(color="independent")
    chart = chart.transform_calculate(
        difference="scores[first][datum.number] / totals[first][second] "
        "- scores[second][datum.number] / totals[second][first]",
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

    caption = (
        "The bars are each layer's attention, with all its heads together, and its MLP. A node is blue if it "
        "scores higher in the first circuit, and orange if in the second, as a share of the top edges' scores."
    )
    title = "Which layers and heads differ"
    if outlines.graph.layers:
        title, caption = "Which layers and nodes differ", f"The bars are whole layers. {caption.partition('. ')[2]}"
    return Figure(
        *("head-differences", title, caption, chart, {"nodes": rows}),
        lookups={"scores": scores, "totals": totals},
        clicks=["focus"],
        exported=exported,
    )


def _part(node: Node) -> str:
    """The bar that a node counts toward."""
    return node.head if isinstance(node.head, str) else _MIXING if is_head(node) else "layer"


def _layer_bars(nodes: Sequence[Node], width: int) -> alt.LayerChart:
    kinds = sorted(set(map(_part, nodes)), key=lambda kind: (kind == MLP, kind))
    bars = (
        alt.Chart()
        .transform_calculate(
            part=f"isNumber(datum.head) ? '{_MIXING if any(map(is_head, nodes)) else 'layer'}' : datum.head"
        )
        .transform_aggregate(difference="sum(difference)", groupby=["layer", "part"])
        .mark_bar()
        .encode(
            alt.X("layer:N", axis=None).scale(domain=range(max(node.layer for node in nodes) + 1), paddingOuter=0.1),
            alt.XOffset("part:N").scale(domain=kinds),
            alt.Y("difference:Q").axis(format="~%", tickCount=4, grid=True),
            alt.Color("part:N", title=None).scale(domain=kinds, range=["#009e73", SLATE, "#cc79a7", "#56b4e9"]),
            tooltip("part", layer="d", difference="+.2%"),
        )
    )
    return layered(bars, ONE_ROW.mark_rule(color=GREY).encode(alt.YDatum(0)), width=width, height=110)
