"""Where a drawing of a circuit puts its nodes, and how its edges get past those that are not their own ends.

Places are in the axes' units, where x counts columns and y counts layers. Sizes are in pixels. An edge is a string
from one node to the other. Each node in its way stays on the side that it is on, and the string is pulled taut.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from zlib import crc32

import numpy as np

from edgewise.circuits.graph import Graph
from edgewise.report.nodes import MODULE, inner_nodes, label_of
from edgewise.report.style import WIDTH
from edgewise.stats.estimates import Floats

Point = tuple[float, float]
Route = tuple[list[float], list[float]]
"""The x and the y of an edge's points."""

END_SIZE = 40, 17
"""Of the input's box, and the output's."""
_CHANNEL_ROOM = 29
"""Between the centres of two channels, across or up. A layer whose channels do not fit in one row has several."""
_MOST_LAYERS, _LONGEST_LABEL = 12, 28
"""Of more layers of channels, only those that have an edge get a row. A longer name keeps its modules' initials."""
_CLEARANCE = 3
_MOST_PIECES = 16
"""An arc is drawn as so many straight lines at most."""


class Layout:
    """A head stands in the column of its number, and each kind of whole sublayer in a column after those.

    The MLPs have a column of their own on the right, half a layer up. Norms on the stream stand between the layers.
    A layer can have thousands of neurons or channels, so only those at the ends of `edges` get places of their own.
    """

    def __init__(self, graph: Graph, edges: Iterable[str], width: int = WIDTH) -> None:
        self._ends = {edge: edge.partition("<")[0].split("->") for edge in edges}
        self.n_layers = graph.n_layers
        self.positions: dict[str, Point] = {}
        self.modules: dict[float, str] = {}
        """In a graph of channels, the y of each layer's top row, with the layer's name."""
        self.named_columns: dict[float, str] = {}
        """The x of each column that holds no heads, with what it holds."""
        self.n_heads, self._mlps = 0, set[str]()
        if graph.layers:
            self._place_channels(graph, width)
        else:
            self._place_sublayers(graph)
            self._fit(width, width)

    def _fit(self, width: int, whole_width: int, most_room: float = math.inf, largest: float = 18) -> None:
        """Sets the sizes. The axes' labels take what `width` leaves of the whole, and a small circle is `largest`."""
        span = self.right + 0.6
        self.width = min(width, round(120 * span))
        self.column_width = self.width / span
        tallest = 0.85 * max(self.width, min(whole_width, 400))
        self.layer_height = min(max(tallest / (self.n_layers + 1), 13 if whole_width < 400 else 19), 100)
        room = min(self.column_width, self.layer_height, most_room)
        self.diameter = 38.0 if room >= 56 else max(min(room - 2 * _CLEARANCE - 0.5, largest), 5)
        self.font = 11.0 if room >= 56 else min(self.layer_height - 2 * _CLEARANCE - 3, 10)
        self.box = 3 * self.font, min(self.layer_height - 2 * _CLEARANCE - 0.5, 20 if room >= 56 else 15)
        """The width and the height of a node that is no head."""

    def _place_channels(self, graph: Graph, width: int) -> None:
        """A channel with no edge is drawn only when it is in focus, so all of a layer's share a place on the right."""
        layers, ends = defaultdict[int, list[str]](list), {node for both in self._ends.values() for node in both}
        for node, layer in zip(graph.sources, graph.layers, strict=True):
            layers[layer].append(node)
        names = [nodes[0].rpartition(".")[0] if nodes[1:] else nodes[0] for nodes in layers.values()]
        names = [name if len(name) <= _LONGEST_LABEL else re.sub(MODULE, r"\1.", name) for name in names]
        drawn = [[node for node in nodes if node in ends] for nodes in layers.values()]
        is_shown = [bool(own) or len(drawn) <= _MOST_LAYERS for own in drawn]
        self.n_layers = max(sum(is_shown) - 1, 1)
        room = width - min(5 * max(map(len, names)), width // 4)
        columns = max(min(max(map(len, drawn)), room // _CHANNEL_ROOM - 2), 3)
        self.right = columns + 1.0
        self._fit(room, width, _CHANNEL_ROOM, _CHANNEL_ROOM)

        self.bottom = y = -1.0
        for name, nodes, own, has_row in zip(names, layers.values(), drawn, is_shown, strict=True):
            self.positions |= dict.fromkeys(nodes, (columns + 0.4, y if has_row else max(y - 0.5, -1)))
            if not has_row:
                continue
            for i, row in enumerate(np.array_split(own, math.ceil(len(own) / columns) or 1)[::-1]):
                y = round(y + bool(i) * min(_CHANNEL_ROOM / self.layer_height, 1), 3)
                xs = ((np.arange(len(row)) + 0.5) * columns / max(len(row), 1) - 0.5).round(2)
                self.positions |= {node: (x, y) for node, x in zip(row.tolist(), xs.tolist(), strict=True)}
            self.modules[y] = name
            y = round(y + 1, 3)
        self.top = y
        self.positions[graph.nodes[-1]] = (columns - 1) / 2, self.top

    def _place_sublayers(self, graph: Graph) -> None:
        nodes = inner_nodes(graph)
        self.n_heads = max((head + 1 for _, _, head in nodes if isinstance(head, int)), default=0)
        kinds = list(dict.fromkeys(head for name, _, head in nodes if isinstance(head, str) and name[0] not in "mn"))
        step = 1 + self.n_heads / 8  # a named column needs room for its name
        self.named_columns = {round(self.n_heads + (i + 0.5) * step - 0.5, 2): kind for i, kind in enumerate(kinds)}
        x_of: dict[int | str, float] = {kind: x for x, kind in self.named_columns.items()}
        columns = max(self.n_heads + len(kinds) * step, 1)
        self._mlps, mlp_x = {name for name, _, _ in nodes if name[0] == "m"}, round(1.1 * columns, 2)
        for name, layer, head in nodes:
            if name[0] == "n":
                self.positions[name] = (
                    (0.75 * columns, layer + 0.45) if name[-1] == "a" else (0.4 * columns, layer + 0.6)
                )
            elif name[0] == "m":
                self.positions[name] = mlp_x, layer + 0.5
            else:
                self.positions[name] = head if isinstance(head, int) else x_of[head], layer
        if self._mlps:
            self.named_columns[mlp_x] = " or ".join(sorted({label_of(graph, name) for name in self._mlps}))
        self._arc_room = 0.3 * columns + 0.3  # right of the MLPs, for the edges between them
        self.right = mlp_x + self._arc_room if self._mlps else max(columns - 0.4, 1.2)
        middle, gap = (columns if self._mlps else columns - 1) / 2, 1 + self.n_layers // 12 * 0.5
        self.bottom, self.top = -gap, max(y for _, y in self.positions.values()) + gap
        self.positions |= {graph.nodes[0]: (middle, self.bottom), graph.nodes[-1]: (middle, self.top)}

    def places_of_ends(self) -> dict[str, Point]:
        return {node: self.positions[node] for both in self._ends.values() for node in both}

    def routes(self) -> dict[str, Route]:
        """Each edge goes round the ends of all the others, so it stays in place whichever of them are drawn."""
        numbers = {node: i for i, node in enumerate(self.places_of_ends())}
        scale = np.array([self.column_width, self.layer_height])
        centres = np.array([self.positions[node] for node in numbers]).reshape(-1, 2) * scale
        outlines = np.array([self._outline(node) for node in numbers])
        spare = min(max((min(scale) - self.diameter) / 2 - _CLEARANCE, 0), 4)
        routes = {}
        for edge, (source, target) in self._ends.items():
            is_other = np.ones(len(numbers), dtype=bool)
            is_other[own := [numbers[source], numbers[target]]] = False
            start, end = centres[own]
            if source in self._mlps and target in self._mlps:
                start, end = centres[own] + [self.box[0] / 2 - 2, 0]
            wider = 1 + spare * (crc32(edge.encode()) % 4 + 1) / 4 / (self.diameter / 2 + _CLEARANCE)
            bend = self._bend(source, target, edge.partition("<")[2][:1])
            x, y = (_route(start, end, bend, centres[is_other], outlines[is_other] * wider) / scale).round(3).T.tolist()
            routes[edge] = x, y
        return routes

    def _outline(self, node: str) -> list[Point]:
        """The corners of an octagon that clears a node, from its centre."""
        is_round = node.rpartition(".")[2][:1] in ("h", "b", "c", "n") and "." in node and node[-1].isdigit()
        size = (self.diameter,) * 2 if is_round else self.box if any(map(str.isdigit, node)) else END_SIZE
        x, y = (each / 2 + _CLEARANCE for each in size)
        cut = 0.58 * x if is_round else 0.8 * _CLEARANCE
        return [(i * a, j * b) for a, b in ((x, y - cut), (x - cut, y)) for i in (-1, 1) for j in (-1, 1)]

    def _bend(self, source: str, target: str, port: str) -> float:
        """How far an edge's middle lies to its right, so that edges along a column, or into one head, stay apart."""
        (x0, y0), (x1, y1) = self.positions[source], self.positions[target]
        length = min(abs(y1 - y0) / (self.n_layers + 1), 1) ** 0.5
        if source in self._mlps and target in self._mlps:
            return 0.65 * (self._arc_room * self.column_width - self.box[0] / 2) * length
        along_column = 0.6 * length if x0 == x1 and y1 - y0 > 1 else 0
        return ({"q": -0.15, "v": 0.15}.get(port, 0) + along_column) * self.column_width


def _route(start: Floats, end: Floats, bend: float, centres: Floats, outlines: Floats) -> Floats:
    """This works in the edge's own frame: t goes along it, and u to the right of the arc that its `bend` gives it."""
    length = math.dist(start, end) or 1.0
    along = (end - start) / length
    frame = np.array([along, [along[1], -along[0]]])

    def arc(t: Floats) -> Floats:
        return 4 * bend * t / length * (1 - t / length)

    t, u = frame @ (centres - start).T
    sides = np.where(u > arc(t), 1, -1)
    reach = 2 * np.abs(outlines).max(initial=0)
    near = np.flatnonzero((np.abs(u - arc(t)) < reach) & (t > -reach) & (t < length + reach))
    t, u = frame @ (centres[near, None] + outlines[near] - start).reshape(-1, 2).T
    corners = zip(t.tolist(), (u - arc(t)).tolist(), sides[near].repeat(8).tolist(), strict=True)
    pins = np.array([(0, 0), *_taut((0, 0), (length, 0), list(corners)), (length, 0)])
    pieces = min(max(int(abs(bend)) // 2, 1), _MOST_PIECES)
    t = np.union1d(pins[:, 0], np.linspace(0, length, pieces + 1))
    points: Floats = start + np.column_stack([t, np.interp(t, *pins.T) + arc(t)]) @ frame
    return points


def _taut(a: Point, b: Point, corners: Sequence[tuple[float, float, int]]) -> Iterator[Point]:
    """The corners that a string from a to b rests on. Each has the side of the string that it must stay on."""
    corners = [corner for corner in corners if a[0] + 0.5 < corner[0] < b[0] - 0.5]
    slope = (b[1] - a[1]) / (b[0] - a[0])
    crossings = ((side * (a[1] + slope * (t - a[0]) - u), t, u) for t, u, side in corners)
    depth, t, u = max(crossings, default=(0, 0, 0))
    if depth > 0.2:
        yield from _taut(a, (t, u), corners)
        yield t, u
        yield from _taut((t, u), b, corners)
