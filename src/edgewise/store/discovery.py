"""What the summary.json of `discover` holds. docs/discovery.md describes the keys."""

from typing import Any

from edgewise.circuits.graph import StoredGraph
from edgewise.records import IfPresent, Matrix, Number, Record
from edgewise.stats.groups import Explanation, MarkingNode, Separation
from edgewise.store.summaries import ModelRecord, Summary


class Group(Record):
    number: int
    name: str
    """As in the `subtask` column."""
    rows: int
    n: int
    """How many distinct examples those rows are."""
    held_out: int
    accuracy: Number
    graded: IfPresent[int] = None
    """How many of the examples have an answer, and so count in `accuracy`."""
    forced_accuracy: IfPresent[float] = None
    typical: list[str]
    images: IfPresent[list[str]] = None
    """Thumbnails of the `typical` inputs, as data URLs."""
    nodes: list[MarkingNode]


class GroupTransfer(Record):
    """A matrix is [the group whose circuit it is, the group whose held-out examples it ran on]."""

    edges: list[int]
    faithfulness: Matrix
    error: Matrix


class MapPoint(Record):
    row: int
    """Counted from 1, without the header."""
    group: int
    x: float
    y: float
    prompt: str
    answer: str
    correct: bool | None
    held_out: bool
    values: list[str]
    """In each of the map's `columns`."""
    image: IfPresent[str] = None


class ExampleMap(Record):
    method: str
    columns: list[str]
    points: list[MapPoint]


class RowsExtent(Record):
    """How many rows were used, and a digest by which a reader can tell whether two runs had the same ones."""

    rows: int
    digest: str


class DiscoverySummary(Summary):
    arguments: dict[str, Any]
    model: ModelRecord
    graph: IfPresent[StoredGraph] = None
    groups: list[int | None]
    """Each row's group, in the order of the file. A row that could not be scored has none."""
    n: int
    n_groups: int
    held_out_units: int
    corruption: str
    """Either "given", if each row has its corrupted prompt, or "blanked"."""
    details: list[Group]
    separations: list[Separation]
    best_split: IfPresent[Separation] = None
    """If there is one group, what came of cutting it in two."""
    explanations: list[Explanation]
    transfer: IfPresent[GroupTransfer] = None
    map: ExampleMap
    extent: RowsExtent
    rows_file: IfPresent[str] = None
    """The name of the file in the folder that has the rows with their subtasks."""
