"""Following the scores along checkpoints that were all scored on the same examples.

`track` and `train` both measure this. docs/tracking.md defines each figure.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from edgewise.circuits.graph import Graph
from edgewise.records import IfPresent, Number, Record
from edgewise.stats.changes import Changes, NodeChange, changes_between
from edgewise.stats.estimates import Estimate, Interval
from edgewise.stats.likeness import Likeness, SplitCircuit
from edgewise.stats.paired import NodeBlocks
from edgewise.stats.subtasks import Floats, Subtasks

FORMED = 0.8
"""Scores have settled once their corrected likeness to the last stays this far along the way from the first's to 1."""
_UNLIKE = 0.999  # two checkpoints' scores differ if their corrected likeness is surely below this
_MOST_IMPORTANT, _MOST_FADED = 15, 5


class Stage(Record):
    """What is known of one checkpoint without the others."""

    name: str
    label: str
    """What sentences and charts call it. No two checkpoints have the same."""
    step: int | None
    accuracy: Number
    accuracy_low: Number = None
    accuracy_high: Number = None
    subtask_accuracy: dict[str, Number]
    stability: Interval | None
    shared: IfPresent[Estimate] = None
    """The mean likeness of scores between its subtasks."""


class Point(Stage):
    """A checkpoint, and how its scores compare with the others'."""

    likeness_to_first: Likeness
    likeness_to_last: Likeness
    likeness_to_itself: Number
    shares: list[float]
    """Of each of the series' `nodes`."""
    changed: list[str]
    """The nodes that differ beyond noise from the checkpoint before, largest change first."""
    changes: list[NodeChange]
    scale: Number
    """What the median node's score was multiplied by since the checkpoint before."""


class ImportantNode(Record):
    node: str
    share: float
    """At the last checkpoint."""
    appears: int | None
    """The number of the checkpoint from which on it has at least half that share. None for a node that has faded."""


class Series(Record):
    nodes: list[str]
    blocks: int
    """How many independent blocks of examples the changes are judged by."""
    checkpoints: Sequence[Point]
    overall: Changes
    """From the first checkpoint to the last."""
    important: list[ImportantNode]
    formed: int | None
    """The number of the checkpoint from which on the scores are near the last. None if the first are too."""


def measure_series(graph: Graph, checkpoints: Iterable[tuple[Stage, Subtasks]], last: Subtasks) -> Series:
    """`checkpoints` end with the one whose scores are `last`. Of those between, only one is held at a time."""
    last_circuit, points, nodes = SplitCircuit(last), list[Point](), list[NodeBlocks]()
    first_circuit = None
    for stage, subtasks in checkpoints:
        circuit = SplitCircuit(subtasks)
        first_circuit = first_circuit or circuit
        nodes.append(NodeBlocks.of(subtasks, graph))
        since = changes_between(nodes[-2], nodes[-1], graph.sources) if points else Changes(scale=None, nodes=[])
        point = Point(
            **dict(stage),
            likeness_to_first=circuit.likeness(first_circuit),
            likeness_to_last=circuit.likeness(last_circuit),
            likeness_to_itself=circuit.likeness(circuit).value,
            shares=nodes[-1].shares.tolist(),
            changed=[change.node for change in since.nodes],
            changes=since.nodes,
            scale=since.scale,
        )
        points.append(point)
    return Series(
        nodes=list(graph.sources),
        blocks=len(nodes[0].weights),
        checkpoints=points,
        overall=changes_between(nodes[0], nodes[-1], graph.sources),
        important=_important_nodes(np.array([each.shares for each in nodes]), graph.sources),
        formed=_formed(points),
    )


def _important_nodes(shares: Floats, names: Sequence[str]) -> list[ImportantNode]:
    """The largest nodes at the end, and then any that were once as large. `shares` is [checkpoint, node]."""
    final, peaks = shares[-1], shares.max(axis=0)
    largest = [node for node in np.argsort(-final, kind="stable")[:_MOST_IMPORTANT].tolist() if final[node] > 0]
    has_faded = (peaks > 2 * final) & (peaks >= final[largest].min(initial=np.inf))
    faded = [node for node in np.argsort(-peaks, kind="stable").tolist() if has_faded[node] and node not in largest]
    appears = {node: _from_which_on(shares[:, node] >= final[node] / 2) for node in largest}
    return [
        ImportantNode(node=names[node], share=final[node], appears=appears.get(node))
        for node in (*largest, *faded[:_MOST_FADED])
    ]


def _formed(points: Sequence[Point]) -> int | None:
    start = points[0].likeness_to_last.corrected
    if start.value is None or start.high is None or start.high >= _UNLIKE:
        return None
    needed = start.value + FORMED * (1 - start.value)
    return _from_which_on([(point.likeness_to_last.corrected.value or 0) >= needed for point in points])


def _from_which_on(holds: Iterable[bool]) -> int:
    return max((number + 1 for number, each in enumerate(holds) if not each), default=0)


def interval_of(estimate: Estimate) -> Interval:
    """Without the other figures that a subclass has."""
    return Interval(value=estimate.value, low=estimate.low, high=estimate.high)
