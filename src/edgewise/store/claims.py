"""What summary.json holds for `reproduce`: a publication's claims, each with its verdict, and the evidence."""

from typing import Any, Literal

from pydantic import InstanceOf

from edgewise.circuits.graph import StoredGraph
from edgewise.records import IfPresent, Record
from edgewise.stats.comparison import RunPair, RunRow
from edgewise.stats.estimates import Interval
from edgewise.stats.results import CircuitOutline, Contrast, GroupTests, StabilityStatistics
from edgewise.store.summaries import ExamplePair, ModelRecord, SampleResponse, Summary, TaskRecord

ClaimVerdict = Literal["held", "did not hold", "could not be told"]


class Claim(Record):
    claim: str
    """What the publication says."""
    measured: str
    """What edgewise measured."""
    verdict: ClaimVerdict


class StoredTable(Record):
    """A table that a recipe adds to its report."""

    title: str
    caption: str
    columns: list[str]
    rows: list[list[InstanceOf[str]]]  # not plain `str`, which would strip a formatted number of its exact value


class Reproduction(Summary):
    arguments: dict[str, Any]
    claims: list[Claim]
    tables: list[StoredTable]


class PaperReproduction(Reproduction):
    """A case study of the circuit stability paper. The Dyck post's summary is in `formation.results`."""

    model: ModelRecord


class AdditionReproduction(PaperReproduction, StabilityStatistics, CircuitOutline):
    """It also has the figures of the `stability` run over the operands' digit counts."""

    task: TaskRecord
    graph: StoredGraph
    n: int
    seconds: float
    subtask_names: IfPresent[list[str]] = None
    notes: list[str]
    samples: list[SampleResponse]
    examples: IfPresent[list[ExamplePair]] = None
    circuits: dict[str, list[str]]
    """The top edges of the three subtasks whose circuits are drawn."""


class Behaviour(Record):
    """What parentheses do to the answers to the same Boolean expressions."""

    change: Interval
    """In accuracy."""
    consistency: Interval
    """The share of expressions whose correctness they leave unchanged."""


class BooleanReproduction(PaperReproduction):
    """Each dict has an entry for each set of operators."""

    contrasts: dict[str, Contrast | GroupTests]
    behaviours: dict[str, Behaviour]


class ChainOfThoughtReproduction(PaperReproduction):
    runs: list[RunRow]
    pairs: list[RunPair]
