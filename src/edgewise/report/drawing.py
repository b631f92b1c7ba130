"""The layered drawing of circuits: a head stands at its layer and number, and the MLPs in a column beside them."""

import math
import re
from collections.abc import Mapping, Sequence

from edgewise.report.figures import Control, Figure, choice, slider
from edgewise.report.style import (
    BLUE,
    FAINT,
    GREY,
    INK,
    RED,
    WIDTH,
    category,
    layers,
    let,
    mark,
    number,
    panels,
    rounded,
    tips,
    where,
)
from edgewise.stats.plain import Json

Circuit = Mapping[str, float]
"""Edges' scores, by name."""

COUNTS = (5, 10, 15, 20, 30, 40, 50, 75, 100, 150, 200, 300, 400, 500)
MOST_PANELS = 6
READING = "width grows with the size of an edge's score, and dashes tell which input of a head it enters."

_HEAD_NUMBER = "split(datum.node, 'h')[1]"
_PORTS = {"q": "query", "k": "key", "v": "value, MLP or logits"}
_DASHES = category("into", "into", list(_PORTS.values()), scale={"range": [[7, 3], [2, 2], []]})
_SIGNS = category("sign", "score", ["positive", "negative"], scale={"range": [BLUE, RED]})


def circuits_figure(
    name: str,
    title: str,
    caption: str,
    circuits: Sequence[Circuit],
    graph: Json,
    which: Control | None = None,
    start: int = 50,
) -> Figure:
    """One circuit, or several with the `choice` of `which` to show. On paper those are panels, evenly chosen.

    At first, `start` edges are shown.
    """
    data, count = drawn(circuits, graph), count_control(circuits, start)
    if which is None:
        return Figure(name, title, caption, drawing(graph, "true"), data, [count])
    shown = sorted({round(i * (len(circuits) - 1) / (MOST_PANELS - 1)) for i in range(MOST_PANELS)})
    columns = len(shown) if len(shown) < 4 else math.ceil(len(shown) / 2)
    width = (WIDTH + 60) // columns
    each = [
        drawing(graph, f"datum.circuit == {i}", width) | {"title": f"{which.label} {which.texts[i]}"} for i in shown
    ]
    chart = drawing(graph, f"datum.circuit == {which.name}")
    return Figure(name, title, caption, chart, data, [which, count], panels(each, columns))


def stepper(name: str, label: str, texts: Sequence[str]) -> Control:
    """A slider over circuits or checkpoints, which starts at the last."""
    return choice(name, label, texts, len(texts) - 1, is_slider=True)


def count_control(circuits: Sequence[Circuit], start: int = 50) -> Control:
    most = max(1, *map(len, circuits))
    return slider("shown", "top edges", [*(count for count in COUNTS if count < most), most], min(start, most))


def drawn(circuits: Sequence[Circuit], graph: Json, *, own_scales: bool = False) -> dict[str, list[Json]]:
    """The datasets of a `drawing`. Widths share one scale, unless each circuit is to have its own."""
    largest = [max(map(abs, circuit.values()), default=0) for circuit in circuits]
    edges, nodes = [], []
    for i, circuit in enumerate(circuits):
        scale = (largest[i] if own_scales else max(largest)) or 1
        first: dict[str, int] = {}
        for rank, (edge, score) in enumerate(sorted(circuit.items(), key=lambda item: -abs(item[1])), 1):
            source, target, port = re.split("->|<|>", f"{edge}<v>")[:3]
            first = {source: rank, target: rank} | first
            row = {"circuit": i, "edge": edge, "rank": rank, "score": rounded(score), "into": _PORTS[port]}
            edges.append(row | {"size": rounded(abs(score) / scale)} | _path(source, target, port, graph))
        for node, rank in first.items():
            x, y = _place(node, graph)
            nodes.append({"circuit": i, "node": node, "rank": rank, "x": x, "y": y})
    return {"edges": edges, "nodes": nodes}


def drawing(graph: Json, test: str, width: int = WIDTH, colour: Json = _SIGNS, steps: Sequence[Json] = ()) -> Json:
    """The rows of `drawn` that pass `test`, as far as `count_control` goes. `steps` compute what `colour` needs."""
    n_layers, n_heads, has_mlps = graph["n_layers"], graph["n_heads"], graph.get("mlps", True)
    right = _mlp_column(graph) + _arcs(graph) if has_mlps else n_heads - 0.4
    width = min(width, round(120 * (right + 0.6)))
    rise = min(max(width * 0.85 / (n_layers + 1), 13 if width < 400 else 17), 100)
    room = min(width / (right + 0.6), rise)
    is_roomy = room >= 44
    across = {"values": list(range(0, n_heads, math.ceil(18 * (right + 0.6) / width))), "format": "d"}
    up = {"values": list(range(n_layers)), "format": "d", "grid": True, "gridColor": FAINT, "labelOverlap": False}
    across |= {"titleX": width * (n_heads / 2 + 0.1) / (right + 0.6)}
    bare = {"domain": False, "ticks": False, "labelPadding": 6}
    x = number("x", "head", axis=across | bare, scale={"domain": [-0.6, right], "nice": False, "zero": False})
    span = [_place("input", graph)[1] - 12 / rise, _place("logits", graph)[1] + 12 / rise]
    y = number("y", "layer", axis=up | bare, scale={"domain": span, "nice": False, "zero": False})
    kept = where(f"({test}) && datum.rank <= shown")
    legend = {"orient": "bottom", "symbolType": "stroke", "symbolSize": 500, "symbolStrokeWidth": 2, "symbolOpacity": 1}
    legend |= {"padding": 6}
    curves = mark(
        "line",
        {"interpolate": "basis", "opacity": 0.65},
        data="edges",
        steps=[
            kept,
            *steps,
            *let(
                sign="datum.score < 0 ? 'negative' : 'positive'",
                x="[datum.x0, datum.x1, datum.x2]",
                y="[datum.y0, (datum.y0 + datum.y2) / 2, datum.y2]",
            ),
            {"flatten": ["x", "y"]},
        ],
        x=x,
        y=y,
        order=number("y"),
        detail=[category("edge"), category("circuit")],
        color=colour | {"legend": legend | colour.get("legend", {})},
        strokeDash=_DASHES | {"legend": legend | {"symbolStrokeColor": INK}},
        strokeWidth=number(
            "size",
            legend=None,
            scale={"type": "pow", "exponent": 0.7, "domain": [0, 1], "range": [0.5, 7 if width > 400 else 5]},
        ),
        tooltip=tips("edge", score=".4~g", rank="d"),
    )

    def node(kind: str, look: Json, pattern: str, text: str = "datum.node") -> Json:
        once = {"aggregate": [{"op": "count", "as": "circuits"}], "groupby": ["node", "x", "y"]}
        chosen = [kept, where(f"test(/{pattern}/, datum.node)"), once, *let(text=text)]
        shown = {"text": category("text")} if kind == "text" else {}
        return mark(kind, look, data="nodes", steps=chosen, x=x, y=y, tooltip=tips("node"), **shown)

    face = {"fill": "white", "stroke": GREY, "strokeWidth": 1}
    diameter = 38 if is_roomy else min(room - 1, 18)
    tall, font = (20, 11) if is_roomy else (min(rise - 2, 15), min(rise - 4, 10))
    return layers(
        curves,
        node("point", face | {"size": diameter**2}, "^a"),
        node("rect", face | {"width": 3 * font, "height": tall, "cornerRadius": 3}, "^m"),
        node("rect", face | {"width": 40, "height": 17, "cornerRadius": 8}, "^[il]"),
        node("text", {"fontSize": min(diameter * 0.6, 11)}, "^a", "datum.node" if is_roomy else _HEAD_NUMBER),
        node("text", {"fontSize": font}, "^[^a]"),
        width=width,
        height=round(rise * (span[1] - span[0])),
    )


def _mlp_column(graph: Json) -> float:
    return graph["n_heads"] * 1.1


def _arcs(graph: Json) -> float:
    """The room beside the MLPs for the edges between them, in columns."""
    return graph["n_heads"] * 0.3 + 0.3


def _place(node: str, graph: Json) -> tuple[float, float]:
    numbers, has_mlps = [int(digits) for digits in re.findall(r"\d+", node)], graph.get("mlps", True)
    if len(numbers) == 2:
        return numbers[1], numbers[0]
    if numbers:
        return round(_mlp_column(graph), 2), numbers[0] + 0.5
    gap = 1 + graph["n_layers"] // 12 * 0.5
    top = graph["n_layers"] - 1 + has_mlps / 2
    return (graph["n_heads"] - (not has_mlps)) / 2, -gap if node == "input" else top + gap


def _path(source: str, target: str, port: str, graph: Json) -> Json:
    """Ends and a control point. An edge bends, so that those along one column, or between two heads, stay apart."""
    (x0, y0), (x2, y2) = _place(source, graph), _place(target, graph)
    length = math.sqrt((y2 - y0) / (graph["n_layers"] + 1))
    if source[0] == target[0] == "m":
        x0 = x2 = round(x0 + _arcs(graph) / 10, 2)  # the side of an MLP's box
        bend = 1.3 * _arcs(graph) * length
    else:
        bend = {"q": -0.3, "k": 0, "v": 0.3}[port] * (target[0] == "a") + (x0 == x2 and y2 - y0 > 1) * length
    return {"x0": x0, "y0": y0, "x1": round((x0 + x2) / 2 + bend, 2), "x2": x2, "y2": y2}
