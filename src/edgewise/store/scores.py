"""The scores of a subtask and of a whole run, before any statistics, and how they are stored and read back."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from edgewise.circuits.blocks import Blocks, ExampleScores, PositionSums
from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.soft import NO_NODE_SCORES, SoftCircuit, helping_sign
from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.records import IfPresent, Record
from edgewise.stats.accuracy import share_true
from edgewise.stats.estimates import Floats
from edgewise.stats.subtasks import SubtaskScores, probabilities
from edgewise.store.folder import Folder, Tensors, Unit
from edgewise.store.summaries import GradedResponse, RunArguments, ScoringSummary, UnitReference
from edgewise.text import listed

if TYPE_CHECKING:
    import pandas as pd


_NO_BLOCKS = Blocks(np.zeros((0, 0), np.float32), np.zeros(0, np.int64))


class Digests(Record):
    """What a stored result depends on. A later command reuses it only if it arrives at the same digests."""

    run: str
    pairs: str
    asked: str
    units: IfPresent[str] = None


class SubtaskRecord(Record):
    name: str
    weight: float = 1.0
    labels: dict[str, Any] = Field(default_factory=dict)
    drawn: int = 0
    """How many examples were drawn for scoring, with those that were left out."""
    left_out: dict[str, int] = Field(default_factory=dict)
    pairs: list[Pair] = Field(default_factory=list)
    responses: list[GradedResponse] = Field(default_factory=list)
    seconds: float = 0.0
    digests: IfPresent[Digests] = None
    spaced_choices: IfPresent[bool] = None
    """Says that forced replies compared the choices with the space before them, which version 0.1.0 did not."""
    compared_answers: IfPresent[bool] = None
    """Says that grading also set each answer against the wrong one, which version 0.2.0 did not."""
    example_units: IfPresent[list[UnitReference]] = None
    """The units that hold single examples' scores. Examples that version 0.1.0 scored are in none."""

    @property
    def size(self) -> tuple[int, int]:
        """How many examples were scored, and how many were graded."""
        return self.drawn, len(self.responses)

    @property
    def accuracy(self) -> float | None:
        return fmean(response.correct for response in self.responses) if self.responses else None

    @property
    def has_rewritten_pairs(self) -> bool:
        return any(pair.was_rewritten for pair in self.pairs)

    @property
    def forced_accuracy(self) -> float | None:
        return share_true(response.prefers_answer for response in self.responses)

    def count_examples(self, flag: str) -> int:
        """How many examples have a pair that is `resized`, or that is `merged`."""
        return len({pair.index for pair in self.pairs if getattr(pair, flag)})


@dataclass(frozen=True, eq=False)
class SubtaskResult:
    """What scoring gives for a subtask, or for a piece of one. It is also what the subtask's unit stores."""

    record: SubtaskRecord
    blocks: Blocks = _NO_BLOCKS
    block_numbers: Indices = field(default_factory=lambda: _NO_BLOCKS.counts)
    """Which of the subtask's blocks these are. Empty ones are left out."""
    examples: Sequence[ExampleScores] = ()
    """Single examples' scores, piece by piece, unless they have been moved to the record's `example_units`."""

    @staticmethod
    def from_unit(unit: Unit) -> "SubtaskResult":
        record = SubtaskRecord.model_validate(unit.record)
        return SubtaskResult(record, Blocks.from_tensors(unit.tensors), unit.tensors["numbers"])

    def tensors(self) -> Tensors:
        return self.blocks.tensors() | {"numbers": self.block_numbers}

    @property
    def name(self) -> str:
        return self.record.name

    @cached_property
    def scores(self) -> SubtaskScores:
        """The subtask as the statistics take it."""
        record = self.record
        prompt_tokens = fmean(pair.prompt_length for pair in record.pairs)
        return SubtaskScores(self.name, self.blocks, record.weight, record.labels, record.accuracy, prompt_tokens)

    def with_record(self, **changes: Any) -> "SubtaskResult":
        return replace(self, record=self.record.model_copy(update=changes))

    def with_exact_scores(self, units: Iterable[Unit]) -> "SubtaskResult":
        """With some edges' scores replaced. Each unit holds the numbers of its `edges`, and their `scores`."""
        scores = self.blocks.scores
        for unit in units:
            scores = scores.copy() if scores is self.blocks.scores else scores
            scores[:, unit.tensors["edges"]] = unit.tensors["scores"]
        return replace(self, blocks=replace(self.blocks, scores=scores))

    def __add__(self, later: "SubtaskResult") -> "SubtaskResult":
        """The result of two pieces of one subtask together."""
        first, second = self.record, later.record
        record = SubtaskRecord(
            name=first.name,
            drawn=first.drawn + second.drawn,
            left_out=Counter(first.left_out) + Counter(second.left_out),
            pairs=first.pairs + second.pairs,
            responses=first.responses + second.responses,
            seconds=first.seconds + second.seconds,
            example_units=first.example_units,
        )
        examples = (*self.examples, *later.examples)
        if not self.blocks.n or not later.blocks.n:
            return replace(self if self.blocks.n else later, record=record, examples=examples)
        numbers = np.union1d(self.block_numbers, later.block_numbers)
        counts, sums = np.zeros(len(numbers), np.int64), dict[str, Any]()
        for piece in self, later:
            rows, means = np.searchsorted(numbers, piece.block_numbers), piece.blocks.tensors()
            counts[rows] += means.pop("counts")
            for name, mean in means.items():
                total = sums.setdefault(name, np.zeros((len(numbers), mean.shape[1])))
                total[rows] += mean * piece.blocks.counts[:, None]
        blocks = Blocks.from_sums(sums["scores"], counts, sums.get("profiles"), sums.get("nodes"))
        return SubtaskResult(record, blocks, numbers, examples)

    def with_examples_stored(self, folder: Folder, name: str) -> "SubtaskResult":
        """Move the examples' scores from memory into a new unit. Those that are stored already are left as they are."""
        examples = ExampleScores.joined(self.examples)
        checksum = folder.write_unit(name, examples.tensors(), {"subtask": self.name, "texts": examples.texts})
        units = [*(self.record.example_units or ()), UnitReference(unit=name, checksum=checksum)]
        return replace(self.with_record(example_units=units), examples=())

    def kept_examples(self, folder: Folder | None) -> Iterator[ExampleScores]:
        """All that there is of single examples' scores, in order. A unit that is lost or damaged is passed over."""
        for reference in self.record.example_units or ():
            if folder and (unit := folder.read_unit(reference.unit)) and unit.checksum == reference.checksum:
                yield ExampleScores.from_tensors(unit.tensors, unit.record["texts"])
        yield from self.examples


def stored_records(folder: Folder) -> dict[str, SubtaskRecord]:
    """The record of each subtask's unit that is not damaged, by the unit's name."""
    units = ((name, folder.read_unit(name)) for name in folder.units("subtasks/*"))
    return {name: SubtaskRecord.model_validate(unit.record) for name, unit in units if unit}


@dataclass(frozen=True, eq=False)
class RunScores:
    summary: ScoringSummary
    subtasks: Sequence[SubtaskResult]
    floor: SubtaskResult | None = None
    """In a Fisher run, the scores of ordinary text."""
    positions: Mapping[str, PositionSums] = field(default_factory=dict)
    """Each subtask's scores by position, if they were made by this process."""

    @staticmethod
    def read(folder: Folder, summary: ScoringSummary) -> "RunScores":
        subtasks = [_read_subtask(folder, reference) for reference in summary.stored_subtasks]
        floor = _read_subtask(folder, summary.stored_floor) if summary.stored_floor else None
        return RunScores(summary, subtasks, floor)

    @property
    def graph(self) -> Graph:
        return self.summary.graph

    @property
    def arguments(self) -> RunArguments:
        return self.summary.arguments

    @property
    def floor_scores(self) -> SubtaskScores | None:
        return self.floor.scores if self.floor else None

    def with_summary(self, **changes: Any) -> "RunScores":
        return replace(self, summary=self.summary.model_copy(update=changes))

    def scored(self, subtask: str | None = None) -> list[SubtaskResult]:
        """The subtasks that have any scores, or only the one that is named."""
        scored = [result for result in self.subtasks if result.blocks.n]
        chosen = [result for result in scored if subtask in (None, result.name)]
        if not chosen:
            raise EdgewiseError(f"The run has no subtask {subtask!r}. It has {listed([s.name for s in scored])}.")
        return chosen

    def weights(self, subtask: str | None = None) -> Floats:
        """The probability of each subtask that `scored` gives."""
        return probabilities([result.scores for result in self.scored(subtask)])

    def circuit(self, subtask: str | None = None) -> SoftCircuit:
        values = self.weights(subtask) @ [result.blocks.mean() for result in self.scored(subtask)]
        edges = self.graph.edge_numbers(self.arguments.edges) if self.arguments.edges else None
        means = [mean for result in self.scored(subtask) if (mean := result.blocks.node_mean()) is not None]
        nodes, metric = self.weights(subtask) @ means if means else None, self.arguments.metric
        return SoftCircuit(self.graph, values, helping_sign(metric), edges, nodes, self.arguments.has_direction)

    @property
    def lacks_node_scores(self) -> bool:
        """Whether an earlier release stored this run, with sums over edges that are not the nodes' scores."""
        has_own_nodes = not (self.arguments.has_direction or self.arguments.edges)
        return has_own_nodes and any(result.blocks.nodes is None for result in self.scored())

    def require_pairs_as_written(self, subtask: str | None = None) -> None:
        """Before the stored pairs are run again, or their scores are set against another run's."""
        if rewritten := [each.name for each in self.scored(subtask) if each.record.has_rewritten_pairs]:
            raise EdgewiseError(
                f"An earlier version padded or cut corrupted prompts of subtask {rewritten[0]!r}, so its scores are "
                "of text that nobody wrote. Score the task again, in a new folder."
            )

    def require_floor_as_written(self) -> None:
        """Only a text classifier's floor has pairs of different lengths."""
        if self.floor and self.floor.record.has_rewritten_pairs:
            raise EdgewiseError(
                "An earlier version padded or cut the texts of a run's floor. Repeat that run's command, which scores "
                "only the floor again."
            )

    def require_every_edge(self) -> None:
        if self.arguments.edges:
            raise EdgewiseError("Statistics need every edge's score, and this run patched only chosen edges.")


def _read_subtask(folder: Folder, reference: UnitReference) -> SubtaskResult:
    def read(reference: UnitReference) -> Unit:
        unit = folder.read_unit(reference.unit)
        if unit is None or unit.checksum != reference.checksum:
            fault = "is missing or damaged" if unit is None else "has changed since summary.json was written"
            raise EdgewiseError(f"{folder.unit_path(reference.unit)} {fault}. Repeat the run's command to mend it.")
        return unit

    return SubtaskResult.from_unit(read(reference)).with_exact_scores(map(read, reference.refined or ()))


def to_unit(sums: PositionSums) -> Unit:
    return Unit({"edges": sums.edges, "nodes": sums.nodes, "counts": sums.counts}, {"names": list(sums.names)})


def from_unit(unit: Unit) -> PositionSums:
    return PositionSums(unit.record["names"], **unit.tensors)


def position_table(run: RunScores, folder: Folder | None, subtask: str | None, by_edge: bool) -> "pd.DataFrame":
    """A run that was opened from its `folder` reads these scores only now, since they are as large as all the rest."""
    import pandas as pd

    if (record := run.summary.positions) is None:
        raise EdgewiseError("This run has no scores by position. Repeat its command with `--positions`.")
    if run.lacks_node_scores and not by_edge:
        raise EdgewiseError(NO_NODE_SCORES)
    graph, means = run.graph, []
    for result in run.scored(subtask):
        sums = run.positions.get(result.name) or _read(folder, record.units, result.name, record.names)
        means.append(sums.mean_edges().T if by_edge else sums.nodes.sum(axis=0).T / sums.counts.sum())
    names = list(run.arguments.edges) or graph.edge_names() if by_edge else list(graph.sources)
    index = pd.Index(names, name="edge" if by_edge else "node")
    return pd.DataFrame(np.tensordot(run.weights(subtask), means, 1), index, pd.Index(record.names, name="position"))


def _read(
    folder: Folder | None, units: Mapping[str, Sequence[UnitReference]], subtask: str, names: Sequence[str]
) -> PositionSums:
    assert folder is not None
    parts = []
    for reference in units[subtask]:
        unit = folder.read_unit(reference.unit)
        if unit is None or unit.checksum != reference.checksum:
            path = folder.unit_path(reference.unit)
            raise EdgewiseError(f"{path} is missing, damaged or changed. Repeat the run's command to mend it.")
        parts.append(from_unit(unit))
    return PositionSums.total(parts, names)
