"""Where the drawing of one prompt's circuit puts things, in pixels, with y upward.

Tokens go along the bottom, each with a column for its sites. Layers go up, and only those with a site get a row. An
edge crosses each row between its ends through a gap between the boxes there, and so touches only its own two.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from edgewise.text import visible

Key = tuple[str, int]
"""A node's name and its token's position. The tokens themselves are `input`, and the answer is `logits`."""
Point = tuple[float, float]

BOX_HEIGHT = 14
_WIDEST, _TALLEST, _MOST_TOKENS = 740, 350, 80
_GAP, _CLEARANCE, _LETTER, _LONGEST_LABEL, _ROUNDS = 16, 2, 6.2, 14, 200


class Box(NamedTuple):
    x: float
    row: int
    width: float
    label: str


class Layout:
    def __init__(self, sites: dict[Key, int], edges: Sequence[tuple[Key, Key]], tokens: Sequence[str], answer: str):
        """`sites` gives each one's layer."""
        row_of, self.layers = _rows(sites, edges)
        self.top = len(self.layers) + 1
        self.pitch = min(max(_TALLEST / self.top, BOX_HEIGHT + 6), 44)
        cells = defaultdict[tuple[int, int], list[str]](list)
        for name, position in sorted(sites, key=lambda key: (key[0][0] != "a", len(key[0]), key)):
            cells[position, row_of[name, position]].append(name)
        room = defaultdict[int, float](float)
        for (position, _), names in cells.items():
            room[position] = max(room[position], sum(_width(name) + _GAP for name in names))
        last, outcome = len(tokens) - 1, f"→ {_label(answer)}"
        room[last] = max(room[last], _width(outcome) + _GAP)
        for source, _ in edges:
            room[source[1]] = max(room[source[1]], _GAP)
        self.width, self.boxes, self.bands = 0.0, dict[Key, Box](), list[tuple[float, float]]()
        for position, label, width in _columns(tokens, room):
            self.boxes["input", position] = Box(self.width + width / 2, 0, _width(label), label)
            self.bands += [(self.width, self.width + width)] if position in room else []
            self.width += width
        for (position, row), names in cells.items():
            x = self.boxes["input", position].x - sum(_width(name) + _GAP for name in names) / 2
            for name in names:
                self.boxes[name, position] = Box(x + (_width(name) + _GAP) / 2, row, _width(name), name)
                x += _width(name) + _GAP
        self.boxes["logits", last] = Box(self.boxes["input", last].x, self.top, room[last] - _GAP, outcome)

    def y(self, row: int) -> float:
        return row * self.pitch

    def route(self, source: Key, target: Key, number: int) -> list[Point]:
        """A taut string from the top of one box to the bottom of the other. Its `number` keeps it off the others."""
        a, b, half = self.boxes[source], self.boxes[target], BOX_HEIGHT / 2 + _CLEARANCE
        first, last = (_port(a, b), self.y(a.row) + half), (_port(b, a), self.y(b.row) - half)
        margin = 3 + 1.2 * (number % 5)
        points, limits = [first], []
        for row in range(a.row + 1, b.row):
            x = first[0] + (last[0] - first[0]) * (self.y(row) - first[1]) / (last[1] - first[1])
            limits += 2 * [min(self._gaps(row, margin), key=lambda gap: max(gap[0] - x, x - gap[1]))]
            points += [(x, self.y(row) - half), (x, self.y(row) + half)]
        points.append(last)
        for _ in range(_ROUNDS):
            for i, (low, high) in enumerate(limits, 1):
                (x0, y0), (_, y), (x1, y1) = points[i - 1 : i + 2]
                points[i] = min(max(x0 + (x1 - x0) * (y - y0) / (y1 - y0), low), high), y
        return [(first[0], first[1] - _CLEARANCE), *points, (last[0], last[1] + _CLEARANCE)]

    def _gaps(self, row: int, margin: float) -> list[tuple[float, float]]:
        taken = sorted((box.x - box.width / 2, box.x + box.width / 2) for box in self.boxes.values() if box.row == row)
        ends = [(-_WIDEST, -_WIDEST), *taken, (self.width + _WIDEST, 0)]
        return [(a[1] + margin, b[0] - margin) for a, b in pairwise(ends) if a[1] + margin <= b[0] - margin]


def _rows(sites: dict[Key, int], edges: Iterable[tuple[Key, Key]]) -> tuple[dict[Key, int], list[int]]:
    """Each site's row, from 1, and each row's layer. A layer has more rows only where its sites read each other."""
    depth = dict.fromkeys(sites, 0)
    within = [(a, b) for a, b in edges if a in sites and b in sites and sites[a] == sites[b]]
    for a, b in within * 3:  # a layer has at most a mixer, attention, an MLP and an embedding of its own
        depth[b] = max(depth[b], depth[a] + 1)
    rows = sorted({(layer, depth[key]) for key, layer in sites.items()})
    return {key: 1 + rows.index((layer, depth[key])) for key, layer in sites.items()}, [layer for layer, _ in rows]


def _port(box: Box, other: Box) -> float:
    """Where an edge meets a box: toward its other end, and straight above that if the box is wide."""
    lean = other.x - box.x if box.width > 2 * other.width + 2 * _GAP else (other.x - box.x) / 8
    return box.x + max(min(lean, box.width / 2 - 5), 5 - box.width / 2)


def _columns(tokens: Sequence[str], room: Mapping[int, float]) -> list[tuple[int, str, float]]:
    """Each one's position, label and width. The tokens furthest from those that need `room` give way to an ellipsis."""

    def columns_of(shown: set[int]) -> list[tuple[int, str, float]]:
        labels = [(i, _label(tokens[i]) if i in shown else "…") for i in sorted(shown | {i - 1 for i in shown if i})]
        return [(i, label, max(_width(label) + 4, room[i]) if i in room else _width(label) - 2) for i, label in labels]

    shown = set(room)
    for i in sorted(range(len(tokens)), key=lambda i: (min(abs(i - j) for j in room), -i))[:_MOST_TOKENS]:
        if sum(width for _, _, width in columns_of(shown | {i})) <= _WIDEST and shown & {i - 1, i + 1}:
            shown.add(i)
    return columns_of(shown)


def _label(token: str) -> str:
    text = visible(token.strip(" ").replace("\n", "↵").replace("\t", "⇥")) or "␣"
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _width(label: str) -> float:
    """Of a box around text in a monospaced font, in which a Chinese character takes two places."""
    return 8 + _LETTER * sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in label)
