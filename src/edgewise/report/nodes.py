"""Where a graph's nodes stand in the charts. This follows from their names, so layers need not be alike."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import altair as alt

from edgewise.circuits.graph import Graph
from edgewise.report.style import WIDTH, colour_scale, legend_length, restyled
from edgewise.text import and_list

MLP = "MLP"
_SUBLAYERS = {"m": MLP, "a": "attention", "s": "mixer", "e": "embedding", "na": "norm 1", "nm": "norm 2"}
_MEANINGS: dict[int | str, str] = {
    "attention": "attention, taken whole",
    "mixer": "mixer, such as a state-space layer",
    "embedding": "own embedding of the tokens",
    "norm 1": "norm after attention, which restarts the residual stream",
    "norm 2": "norm after the MLP",
}
_CHANNEL_COLUMNS = 24
"""A layer's channels are spread over this many columns, however many they are."""


class Node(NamedTuple):
    node: str
    layer: int
    head: int | str  # a head's or a channel's number, or else the kind of sublayer


def inner_nodes(graph: Graph) -> list[Node]:
    """Every source but the inputs, in the graph's order."""
    nodes = []
    if graph.layers:
        return _channels(graph)[graph.n_inputs :]
    for name, layer in zip(graph.sources[1:], graph.node_layers[1:-1].tolist(), strict=True):
        kind, head = re.sub(r"\d+", "", name, count=1), re.search(r"\.h(\d+)$", name)
        nodes.append(Node(name, layer, int(head[1]) if head else _SUBLAYERS.get(kind, kind)))
    return nodes


def _channels(graph: Graph) -> list[Node]:
    first = {layer: number for number, layer in reversed(list(enumerate(graph.layers)))}
    return [
        Node(name, layer, i - first[layer])
        for i, (name, layer) in enumerate(zip(graph.sources, graph.layers, strict=True))
    ]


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
    examples = [
        f"{node.node} is head {node.head} of layer {node.layer}"
        if kind == "head"
        else f"{node.node} is layer {node.layer}'s {_MEANINGS.get(kind, kind)}"
        for kind, node in last.items()
    ]
    inputs = " A head's inputs <q>, <k> and <v> are its query, key and value." if "head" in last else ""
    return f"Counting from 0, {and_list(examples)}.{inputs}" if examples else ""


class Layout:
    """The positions in a drawing, where x counts columns and y counts layers.

    A head stands in the column of its number, and a whole sublayer in its layer's next free column.
    The MLPs have a column of their own on the right, half a layer up. Norms on the stream stand between the layers.
    """

    def __init__(self, graph: Graph) -> None:
        self.n_layers = graph.n_layers
        self.positions: dict[str, tuple[float, float]] = {}
        self.modules: list[str] = []
        """In a graph of channels, each layer's name."""
        if graph.layers:
            self._place_channels(graph)
        else:
            self._place_sublayers(graph)

    def _place_channels(self, graph: Graph) -> None:
        sizes, nodes = Counter(graph.layers), _channels(graph)
        self.n_columns = columns = min(max(sizes.values()), _CHANNEL_COLUMNS)
        self.positions = {
            name: (round((i + 0.5) * columns / sizes[y] - 0.5, 2), y) for name, y, i in nodes if isinstance(i, int)
        }
        self.modules = [name.rpartition(".")[0] if sizes[y] > 1 else name for name, y, i in nodes if i == 0 and y >= 0]
        self.mlps: dict[str, tuple[float, float]] = {}
        self.right, self.bottom, self.top = columns - 0.4, -1.0, float(self.n_layers)
        self.positions[graph.nodes[-1]] = (columns - 1) / 2, self.top

    def _place_sublayers(self, graph: Graph) -> None:
        nodes, columns_used = inner_nodes(graph), Counter[int]()
        for name, layer, head in sorted(nodes, key=lambda node: isinstance(node.head, str)):
            if head != MLP and name[0] != "n":
                column = head if isinstance(head, int) else columns_used[layer]
                self.positions[name] = column, layer
                columns_used[layer] = max(columns_used[layer], column + 1)
        self.n_columns = columns = max(columns_used.values(), default=1)
        self.mlps = {name: (round(1.1 * columns, 2), layer + 0.5) for name, layer, head in nodes if head == MLP}
        self.arc_room = 0.3 * columns + 0.3  # right of the MLPs, for the edges between them
        self.right = 1.1 * columns + self.arc_room if self.mlps else columns - 0.4
        self.positions |= self.mlps
        for name, layer, _ in (node for node in nodes if node.node[0] == "n"):
            self.positions[name] = (0.75 * columns, layer + 0.45) if name[-1] == "a" else (0.4 * columns, layer + 0.6)
        middle, gap = (columns if self.mlps else columns - 1) / 2, 1 + self.n_layers // 12 * 0.5
        self.bottom, self.top = -gap, max(y for _, y in self.positions.values()) + gap
        self.positions |= {graph.nodes[0]: (middle, self.bottom), graph.nodes[-1]: (middle, self.top)}

    def curve(self, edge: str) -> dict[str, float]:
        """An edge's ends and control point. It bends so that edges along a column, or into one head, stay apart."""
        source, destination = edge.split("->")
        target, _, port = destination.removesuffix(">").partition("<")
        (x0, y0), (x2, y2) = self.positions[source], self.positions[target]
        length = (abs(y2 - y0) / (self.n_layers + 1)) ** 0.5
        bend = {"q": -0.3, "v": 0.3}.get(port, 0)
        if source in self.mlps and target in self.mlps:
            x0 = x2 = round(x0 + self.arc_room / 10, 2)  # the side of an MLP's box
            bend = 1.3 * self.arc_room * length
        elif x0 == x2 and y2 - y0 > 1:
            bend += length
        return {"x0": x0, "y0": y0, "x1": round((x0 + x2) / 2 + bend, 2), "x2": x2, "y2": y2}


def node_map(
    nodes: Sequence[Node], field: str, limit: float | str, format: str, *, signed: bool = True, width: int = WIDTH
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
    y = alt.Y("head:N", axis={"labelFontSize": min(11, cell_height), "labelOverlap": cell_height < 7})
    if heads and not any(map(is_head, nodes)):
        cell_width = min(room, 40)
        width = round(cell_width * len(layers))
        y = alt.Y("head:N", title="neuron or channel", axis={"values": heads[:: len(heads) // 12 + 1]})
    colour = alt.Color(f"{field}:Q", scale=colour_scale(limit, signed=signed))
    colour = restyled(colour, legend={"format": format, "tickCount": 5, "gradientLength": legend_length(height)})
    cells = alt.Chart(width=width, height=height).mark_rect(stroke="white", strokeWidth=0.5 * (cell_height > 3))
    return cells.encode(x, restyled(y, scale={"domain": rows}), colour)
