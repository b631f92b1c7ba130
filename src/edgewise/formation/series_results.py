"""What is measured along a series of checkpoints, by `track` and by `train`. docs/tracking.md defines each figure."""

from collections.abc import Sequence
from typing import Any

from edgewise.circuits.shapes import StoredGraph
from edgewise.records import IfPresent, Number, Record
from edgewise.stats.changes import Changes, NodeChange
from edgewise.stats.estimates import Estimate, Interval
from edgewise.stats.likeness import Likeness
from edgewise.store.summaries import ModelRecord, Summary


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


class ScoredCheckpoint(Record):
    """What `track` keeps of a checkpoint's own run."""

    model: ModelRecord
    folder: str | None
    """That of its run, within the folder of `track`."""
    same_weights_as: str | None
    """The name of the first checkpoint that has the same weights, if that is another."""
    top_edges: dict[str, float]


class TrackedCheckpoint(ScoredCheckpoint, Point):
    pass


class AccuracyChange(Record):
    """How many prompts only the last checkpoint gets right, how many only the first, and McNemar's exact test."""

    gained: int
    lost: int
    p_value: float


class TrackSummary(Series, Summary):
    arguments: dict[str, Any]
    given_in_python: list[str]
    """The arguments that were objects, which no command can give again."""
    extent: dict[str, Any]
    """How far the run goes. A later command in its folder may only go further."""
    graph: StoredGraph
    n: int
    checkpoints: Sequence[TrackedCheckpoint]
    accuracy_change: AccuracyChange | None
    floor_likeness: Number
    """For Fisher scores: the likeness of the last checkpoint's scores to its scores for ordinary text."""


def interval_of(estimate: Estimate) -> Interval:
    """Without the other figures that a subclass has."""
    return Interval(value=estimate.value, low=estimate.low, high=estimate.high)
