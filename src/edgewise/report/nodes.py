"""Where a graph's nodes stand in a map, and what they are called. Its layers need not be alike."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import altair as alt

from edgewise.circuits.graph import MIXTURE, STATE_SPACE, Graph
from edgewise.report.style import WIDTH, colour_scale, legend_length, restyled
from edgewise.text import and_list

_LABELS = {"attention block": "attention", "sequence mixer": "mixer", MIXTURE: "experts", STATE_SPACE: "state space"}
MODULE = "([A-Za-z])[A-Za-z_]{3,}[.]"
"""A word of a node's name, and its initial."""


class Node(NamedTuple):
    node: str
    layer: int
    head: int | str  # a head's or a channel's number, or else the kind of sublayer


def inner_nodes(graph: Graph) -> list[Node]:
    """Every source but the inputs, in the graph's order."""
    if graph.layers:
        first = {layer: number for number, layer in reversed(list(enumerate(graph.layers)))}
        channels = enumerate(zip(graph.sources, graph.layers, strict=True))
        return [Node(name, layer, i - first[layer]) for i, (name, layer) in channels if layer >= 0]
    return [
        Node(name, layer, int(head) if (head := name.partition(".h")[2]) else label_of(graph, name))
        for name, layer in zip(graph.sources[1:], graph.node_layers[1:-1].tolist(), strict=True)
    ]


def label_of(graph: Graph, sublayer: str) -> str:
    """Its kind, short enough for an axis."""
    kind = graph.kind_of(sublayer)
    return f"norm {1 if sublayer[-1] == 'a' else 2}" if kind == "norm" else _LABELS.get(kind, kind)


def sublayer_meanings(graph: Graph) -> dict[str, str]:
    """What each node is that is neither a head nor a channel, as in "the MLP of layer 3"."""

    def meaning(name: str, layer: int) -> str:
        if name[0] == "n":
            return f"the norm after layer {layer}'s {'attention' if name[-1] == 'a' else 'MLP'}"
        if name[0] == "e":
            return f"layer {layer}'s own embedding of the tokens"
        return f"the {graph.kind_of(name)} of layer {layer}{', taken whole' if name[0] == 'a' else ''}"

    return {name: meaning(name, layer) for name, layer, head in inner_nodes(graph) if isinstance(head, str)}


def is_head(node: Node) -> bool:
    return bool(re.fullmatch(r"a\d+\.h\d+", node.node))


def heads(graph: Graph) -> list[tuple[str, int, int]]:
    """Each attention head's name, layer and number."""
    return [(name, layer, head) for name, layer, head in inner_nodes(graph) if isinstance(head, int)]


def names_key(graph: Graph) -> str:
    """How to read the names of this graph's nodes and edges, for a caption."""
    if graph.layers:
        return (
            "A node is named by its module: fc.n3 is neuron 3 of fc, conv.c3 is channel 3 of conv, and conv.b3 is its "
            "block 3 of neighbouring channels. logits<3> is the logit of class 3, and <a> and <b> are the two terms of "
            "a sum. All count from 0."
        )
    last = {"head" if is_head(node) else node.head: node for node in inner_nodes(graph)}
    meanings = sublayer_meanings(graph)
    examples = [
        f"{name} is {meanings.get(name, f'head {head} of layer {layer}')}" for name, layer, head in last.values()
    ]
    inputs = " A head's inputs <q>, <k> and <v> are its query, key and value." if "head" in last else ""
    return f"Counting from 0, {and_list(examples)}.{inputs}" if examples else ""


def abridged(edge: str) -> str:
    """An expression for the edge's name. In a long one, such as a ResNet's, each module keeps only its initial."""
    return f"length({edge}) > 36 ? replace({edge}, regexp('{MODULE}', 'g'), '$1.') : {edge}"


def node_map(
    nodes: Sequence[Node],
    field: str,
    limit: float | str,
    format: str,
    *,
    signed: bool = True,
    width: int = WIDTH,
    root: bool = False,
) -> alt.Chart:
    """A cell for each node, from data with the fields of `Node`. A layer's cell is blank where it has no such node."""
    layers = range(max(node.layer for node in nodes) + 1)
    heads = sorted({node.head for node in nodes if isinstance(node.head, int)})
    rows: list[int | str] = [*heads, *sorted({node.head for node in nodes if isinstance(node.head, str)}, reverse=True)]
    room = width / len(layers)
    cell_height = min(room, 40, 340 / len(rows))
    cell_width = min(room, 40, 1.2 * cell_height)
    width, height = round(cell_width * len(layers)), round(cell_height * len(rows))
    x = alt.X("layer:N", scale={"domain": layers}, axis={"labelAngle": 0, "labelOverlap": True, "labelSeparation": 4})
    y = alt.Y(
        "head:N",
        title="head" if heads else None,
        axis={"labelFontSize": min(11, cell_height), "labelOverlap": cell_height < 7},
    )
    if heads and not any(map(is_head, nodes)):
        cell_width = min(room, 40)
        width = round(cell_width * len(layers))
        step = max(len(heads) // 12, int(12 / cell_height)) + 1
        y = alt.Y("head:N", title="neuron or channel", axis={"values": heads[::step]})
        modules = list({node.layer: node.node.rpartition(".")[0] or node.node for node in nodes}.values())
        if 6 * max(map(len, modules)) < cell_width:
            x = restyled(x, axis={"labelAngle": 0, "labelExpr": f"{json.dumps(modules)}[datum.value]"})
    colour = alt.Color(f"{field}:Q", scale=colour_scale(limit, signed=signed, root=root))
    colour = restyled(colour, legend={"format": format, "tickCount": 5, "gradientLength": legend_length(height)})
    cells = alt.Chart(width=width, height=height).mark_rect(stroke="white", strokeWidth=0.5 * (cell_height > 3))
    return cells.encode(x, restyled(y, scale={"domain": rows}), colour)
