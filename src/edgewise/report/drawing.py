"""The drawing of a circuit: its nodes by layer and head, and a curve for each of its top edges.

The control `focus` names a node or an edge. Its edges are drawn whatever their rank, and the others fade.
Beside the drawing stands the explorer, which browser/explorer.js shows.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import altair as alt

from edgewise.circuits.graph import Graph
from edgewise.report.figures import Control, Figure, Row, rounded, search_box, slider
from edgewise.report.layout import END_SIZE, Layout
from edgewise.report.nodes import inner_nodes, is_head, names_key, sublayer_meanings
from edgewise.report.style import BLUE, GREY, INK, RED, SLATE, WIDTH, layered, panelled, restyled, tooltip
from edgewise.store.summaries import ATTENDED_TOKENS

Circuit = Mapping[str, float]
"""Each edge's score, by the edge's name."""

FOCUS = search_box("focus", "find")
LEGEND: dict[str, Any] = {
    "orient": "bottom",
    "padding": 6,
    "symbolType": "stroke",
    "symbolSize": 500,
    "symbolStrokeWidth": 2,
}
MOST_EDGES = 500
"""A drawing starts with no more, since more cannot be read."""
_EDGE_COUNTS = (5, 10, 15, 20, 30, 40, 50, 75, 100, 150, 200, 300, 400, MOST_EDGES)
_MOST_PANELS = 6
_PORTS = {"q": "query", "k": "key", "v": "value, or any other"}


@dataclass(frozen=True)
class Details:
    """What is known of some circuits beyond the edges that are drawn."""

    node_scores: Sequence[Sequence[float] | None] = ()  # [circuit, source]
    more_edges: Circuit = field(default_factory=dict)  # of the first circuit
    edges: Sequence[str] = ()  # the columns of `scores`
    scores: Sequence[Sequence[float]] = ()  # [circuit, edge]
    prompts: Sequence[Row] = ()  # each with the `circuits` that it is shown for
    no_prompts: str = ""  # why there are none
    descriptions: Sequence[Mapping[str, Row]] = ()  # for each circuit, by node
    shares_of: Sequence[str] = ()  # if `node_scores` are shares: the nodes to list, in the order that the page has


def explorer_data(
    circuits: Sequence[Circuit], graph: Graph, picker: Control | None, details: Details
) -> dict[str, Any]:
    known = [{**details.more_edges, **circuits[0]}, *circuits[1:]]
    has_every_edge = all(len(circuit) == graph.n_edges for circuit in circuits)
    node_scores, measure = details.node_scores, "Its share" if details.shares_of else "Its score"
    if not any(node_scores):
        node_scores = [_sums_by_source(circuit, graph) for circuit in circuits]
        measure = "The sum over its edges out" + ("" if has_every_edge else " that are listed")
    in_table = set(details.edges)
    return {
        "picker": picker and picker.name,
        "nodes": graph.nodes,
        "meanings": sublayer_meanings(graph),
        "node_scores": [list(map(rounded, row or ())) for row in node_scores],
        "node_measure": measure,
        "shares_of": details.shares_of,
        "has_every_edge": has_every_edge,
        "edges": details.edges,
        "scores": details.scores or [[] for _ in circuits],
        "others": [{edge: rounded(x) for edge, x in circuit.items() if edge not in in_table} for circuit in known],
        "prompts": details.prompts or None,
        "no_prompts": details.no_prompts,
        "descriptions": details.descriptions,
        "attended_tokens": ATTENDED_TOKENS,
    }


def _sums_by_source(circuit: Circuit, graph: Graph) -> list[float]:
    sums = defaultdict[str, float](float)
    for edge, score in circuit.items():
        sums[edge.partition("->")[0]] += score
    return [sums[source] for source in graph.sources]


def circuits_figure(
    name: str,
    title: str,
    caption: str,
    circuits: Sequence[Circuit],
    graph: Graph,
    picker: Control | None = None,
    edges_shown: int = 50,
    *,
    details: Details | None = None,
    one_scale: bool = True,
) -> Figure:
    """One circuit, or several with a `picker`. On paper, an even sample of them stand side by side.

    An edge's width is relative to the largest edge of all the circuits, or without `one_scale` to that of its own.
    """
    layout, rows = Layout(graph, (edge for circuit in circuits for edge in circuit)), list[Row]()
    largest = [max(map(abs, circuit.values()), default=0) for circuit in circuits]
    is_signed = any(score < 0 for circuit in circuits for score in circuit.values())
    for i, circuit in enumerate(circuits):
        rows.append({"circuit": i, "largest": (max(largest) if one_scale else largest[i]) or 1})
        rows[-1] |= edge_lists(circuit)

    def paper() -> alt.ConcatChart:
        assert picker
        sample = sorted({round(i * (len(circuits) - 1) / (_MOST_PANELS - 1)) for i in range(_MOST_PANELS)})
        columns = len(sample) if len(sample) < 4 else math.ceil(len(sample) / 2)
        panels = []
        for i in sample:
            small = Layout(graph, rows[i]["edge"][: int(controls[-2].start)], (WIDTH + 60) // columns)
            panel = _scored(small, i, is_signed, is_alone=False)
            panels.append(panel.properties(title=f"{picker.label} {picker.texts[i]}"))
        return panelled(*panels, columns=columns)

    def exported() -> dict[str, list[Row]]:
        whose = [{picker.name: i} if picker else {} for i in range(len(rows))]
        edges = [whose[i] | {key: row[key] for key in ("edge", "score", "rank")} for i, row in enumerate(rows)]
        return {"edges": edges, "nodes": node_rows(graph)}

    chart = _scored(layout, picker.name if picker else 0, is_signed)
    controls = [*filter(None, [picker]), edge_count_slider(circuits, edges_shown), FOCUS]
    return Figure(
        *(
            name,
            title,
            f"{caption} {edge_key(graph)} {names_key(graph)}",
            chart,
            {"edges": rows},
            controls,
            paper if picker else None,
        ),
        lookups=drawing_lookups(layout),
        clicks=["focus"],
        paper_keeps=["shown"],
        exported=exported,
        explorer=explorer_data(circuits, graph, picker, details or Details()),
    )


def unscored_figure(name: str, title: str, caption: str, edges: Sequence[str], graph: Graph) -> Figure:
    """A set of edges that have no scores, such as one that was read from a file."""
    layout = Layout(graph, edges)
    rows = alt.LayerChart().transform_flatten(["edge"]).transform_calculate(size="0.1", rank="0")
    chart = drawing(layout, rows, [alt.ColorValue(SLATE), tooltip("edge")])
    data, lookups = [{"edge": list(edges)}], drawing_lookups(layout) | {"shown": 0}
    return Figure(
        *(name, title, caption + _dashes_key(graph), chart, {"edges": data}, [FOCUS]),
        lookups=lookups,
        clicks=["focus"],
        exported=lambda: {"edges": [{"edge": edge} for edge in edges]},
        tables={"": ["edge"]},
    )


def edge_key(graph: Graph) -> str:
    return "Width shows the size of an edge's score." + _dashes_key(graph)


def _dashes_key(graph: Graph) -> str:
    return " Dashes show which input of a head an edge enters." * any(map(is_head, inner_nodes(graph)))


def node_rows(graph: Graph) -> list[Row]:
    """Each node's layer and head, which place it in a drawing."""
    return [node._asdict() for node in inner_nodes(graph)]


def edge_count_slider(circuits: Sequence[Circuit], start: int, most: float = math.inf) -> Control:
    most = min(max(1, *map(len, circuits)), most)
    return slider("shown", "top edges", [min(count, most) for count in (*_EDGE_COUNTS, most)], min(start, most))


def edge_lists(circuit: Circuit) -> Row:
    """A circuit as lists of each edge's name, score and rank, largest first."""
    edges = sorted(circuit, key=lambda edge: -abs(circuit[edge]))
    return {"edge": edges, "score": [rounded(circuit[edge]) for edge in edges], "rank": list(range(1, len(edges) + 1))}


def drawing_lookups(layout: Layout) -> dict[str, Any]:
    return {"places": layout.positions, "routes": layout.routes()}


def drawing(layout: Layout, rows: alt.LayerChart, encodings: Iterable[Any], is_alone: bool = True) -> alt.LayerChart:
    """The transforms of `rows` give each `edge` with its `rank`, and its `size` from 0 to 1.

    `encodings` colour the edges and give their tooltip. The figure needs `shown` and `FOCUS`. It needs
    `drawing_lookups` too if the drawing `is_alone`, while one of several panels holds its own.
    """
    places, routes = ("places", "routes") if is_alone else map(json.dumps, (layout.places_of_ends(), layout.routes()))
    bottom, top = layout.bottom - 12 / layout.layer_height, layout.top + 12 / layout.layer_height
    axis: dict[str, Any] = {"format": "d", "domain": False, "ticks": False, "labelPadding": 6}
    labels = {i: str(i) for i in range(0, layout.n_heads, math.ceil(18 / layout.column_width))} | layout.named_columns
    label = f"{json.dumps(list(labels.values()))}[indexof({list(labels)}, datum.value)]"
    x = alt.X("x:Q", title="head" if layout.n_heads else None, scale={"domain": [-0.6, layout.right]})
    middle = layout.column_width * (layout.n_heads / 2 + 0.1)
    x = restyled(
        x, axis={"values": list(labels), "labelExpr": label, "labelOverlap": "greedy", "titleX": middle, **axis}
    )
    y = alt.Y("y:Q", title="layer", scale={"domain": [bottom, top]})
    y = restyled(y, axis={"values": range(layout.n_layers), "grid": True, "labelOverlap": False, **axis})
    if layout.modules:  # their names hold only letters, digits, dots and underscores
        x = restyled(x, title="neurons or channels, in order", axis={"labels": False, "ticks": False, "domain": False})
        names = f"{json.dumps(list(layout.modules.values()))}[indexof({list(layout.modules)}, datum.value)]"
        y = restyled(
            y,
            title=None,
            axis={"values": list(layout.modules), "grid": True, "labelExpr": names, "labelLimit": 190, **axis},
        )
    rows = rows.transform_calculate(
        source="split(datum.edge, '->')[0]",
        target="split(split(datum.edge, '->')[1], '<')[0]",
        is_focused="+(datum.edge == focus || datum.source == focus || datum.target == focus)",
    )
    rows = rows.transform_filter("datum.rank <= shown || datum.is_focused")
    rows = rows.transform_joinaggregate(has_focus="max(is_focused)")
    layers = [_curves(layout, routes).encode(*encodings), _nodes(layout, places)]
    height = round(layout.layer_height * (top - bottom))
    return layered(*layers, transform=rows.transform, width=layout.width, height=height).encode(x, y)


def _scored(layout: Layout, circuit: int | str, is_signed: bool, is_alone: bool = True) -> alt.LayerChart:
    rows = alt.LayerChart().transform_filter(f"datum.circuit == {circuit}")
    rows = rows.transform_flatten(["edge", "score", "rank"]).transform_calculate(
        size="abs(datum.score) / datum.largest", sign="datum.score < 0 ? 'negative' : 'positive'"
    )
    colour = alt.Color("sign:N", title="score", scale={"domain": ["positive", "negative"], "range": [BLUE, RED]})
    colour = restyled(colour, legend=LEGEND if is_signed else None)
    return drawing(layout, rows, [colour, tooltip("edge", score=".4~g", rank="d")], is_alone)


def _curves(layout: Layout, routes: str) -> alt.Chart:
    widest = 7 if layout.width > 400 else 5
    points = alt.Chart().transform_calculate(
        focus="datum.edge",
        into=f"{_PORTS}[split(datum.edge + '<v', '<')[1][0]] || '{_PORTS['v']}'",
        route=f"{routes}[datum.edge]",
        x="datum.route[0]",
        y="datum.route[1]",
        along="sequence(length(datum.x))",
    )
    dashes = alt.StrokeDash("into:N", scale={"domain": list(_PORTS.values()), "range": [[7, 3], [2, 2], []]})
    opacity = alt.expr("datum.is_focused ? 0.9 : datum.has_focus || isArray(places[focus]) ? 0.12 : 0.65")
    return (
        points.transform_flatten(["x", "y", "along"])
        .mark_line(strokeJoin="round")
        .encode(
            restyled(dashes, legend={"symbolStrokeColor": INK, **LEGEND} if layout.n_heads else None),
            alt.StrokeWidth(
                "size:Q", legend=None, scale={"type": "pow", "exponent": 0.7, "domain": [0, 1], "range": [0.7, widest]}
            ),
            alt.StrokeOpacityValue(opacity),
            alt.Order("along:Q"),
            alt.Detail("edge:N"),
        )
    )


def _nodes(layout: Layout, places: str) -> alt.LayerChart | alt.FacetChart:
    """The ends of the drawn edges, and the node in focus even if it has none: circles for heads, and boxes for others.

    A small circle shows a number.
    """
    diameter, (box_width, box_height), font = layout.diameter, layout.box, layout.font
    head_label = "datum.node" if diameter > 30 else r"replace(datum.node, /.*\.\D/, '')"
    head_font = f"min({min(diameter * 0.68, 11)}, {1.9 * diameter} / length({head_label}))"
    is_head, has_layer = r"test(/\.[hbcn]\d+$/, datum.node)", r"test(/\d/, datum.node)"
    nodes = alt.Chart().encode(tooltip("node"))
    heads, others = nodes.transform_filter(is_head), nodes.transform_filter(f"!{is_head}")
    face: dict[str, Any] = {
        "fill": alt.expr("datum.node == focus ? '#fbe9c0' : 'white'"),
        "stroke": alt.expr(f"datum.node == focus ? '{INK}' : '{GREY}'"),
        "strokeWidth": 1,
    }
    marks = layered(
        heads.mark_point(size=diameter**2, **face),
        others.transform_filter(has_layer).mark_rect(width=box_width, height=box_height, cornerRadius=3, **face),
        others.transform_filter(f"!{has_layer}").mark_rect(
            width=END_SIZE[0], height=END_SIZE[1], cornerRadius=8, **face
        ),
        heads.mark_text(text=alt.expr(head_label), fontSize=alt.expr(head_font)),
        others.mark_text(text=alt.expr("datum.node"), fontSize=font),
    )
    marks = marks.transform_calculate(chosen=f"isArray({places}[focus]) ? focus : datum.source")
    ends = marks.transform_fold(["source", "target", "chosen"], as_=["end", "node"]).transform_aggregate(
        edges="count()", groupby=["node"]
    )
    return ends.transform_calculate(focus="datum.node", x=f"{places}[datum.node][0]", y=f"{places}[datum.node][1]")
