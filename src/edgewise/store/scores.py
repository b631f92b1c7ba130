"""The scores of a subtask and of a whole run, before any statistics, and how they are stored and read back."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from edgewise.circuits.compact import CompactBlocks, added_by_half, stored_blocks
from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.neurons import NeuronNames, NeuronScores
from edgewise.circuits.soft import (
    NO_NODE_SCORES,
    Blocks,
    ExampleScores,
    PositionSums,
    SoftCircuit,
    helping_sign,
    mean_circuit,
)
from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.records import IfPresent, Record
from edgewise.stats.accuracy import share_true
from edgewise.stats.estimates import Floats
from edgewise.stats.subtasks import SubtaskScores, probabilities
from edgewise.store.folder import Folder, Piece, PieceReference
from edgewise.store.summaries import GradedResponse, Positions, RunArguments, RunSummary, ScoringSummary
from edgewise.text import listed

if TYPE_CHECKING:
    import pandas as pd


_NO_BLOCKS = Blocks(np.zeros((0, 0), np.float32), np.zeros(0, np.int64))


class Digests(Record):
    """What a stored result depends on. A later command reuses it only if it arrives at the same digests."""

    pairs: str
    asked: str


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
    example_units: IfPresent[list[PieceReference]] = None
    """The pieces that hold single examples' scores."""
    neurons: IfPresent[list[tuple[str, int]]] = None
    """Each MLP and its number of neurons, if they were scored."""

    @property
    def size(self) -> tuple[int, int]:
        """How many examples were scored, and how many were graded."""
        return self.drawn, len(self.responses)

    @property
    def graded(self) -> list[GradedResponse]:
        """The responses to the examples that have an answer."""
        return [response for response in self.responses if response.correct is not None]

    @property
    def accuracy(self) -> float | None:
        return share_true(response.correct for response in self.responses)

    @property
    def forced_accuracy(self) -> float | None:
        return share_true(response.prefers_answer for response in self.responses)

    def count_examples(self, flag: str) -> int:
        """How many examples have a pair that is `resized`, or that is `merged`."""
        return len({pair.index for pair in self.pairs if getattr(pair, flag)})


@dataclass(frozen=True, eq=False)
class SubtaskResult:
    """What scoring gives for a subtask, or for a piece of one. It is also what the store keeps of it."""

    record: SubtaskRecord
    blocks: Blocks = _NO_BLOCKS
    block_numbers: Indices = field(default_factory=lambda: _NO_BLOCKS.counts)
    """Which of the subtask's blocks these are. Empty ones are left out."""
    examples: Sequence[ExampleScores] = ()
    """Single examples' scores, piece by piece, unless they have been moved to the record's `example_units`."""
    reference: PieceReference | None = None
    """Where it is stored, if it is."""

    @staticmethod
    def from_piece(piece: Piece) -> "SubtaskResult":
        record, tensors = SubtaskRecord.model_validate(piece.record), piece.tensors
        return SubtaskResult(record, stored_blocks(tensors), tensors["numbers"], (), piece.reference)

    def to_piece(self) -> Piece:
        return Piece(self.blocks.tensors() | {"numbers": self.block_numbers}, self.record.to_json())

    @property
    def name(self) -> str:
        return self.record.name

    @cached_property
    def scores(self) -> SubtaskScores:
        """The subtask as the statistics take it."""
        record = self.record
        prompt_tokens = fmean(pair.prompt_length for pair in record.pairs)
        return SubtaskScores(self.name, self.blocks, record.weight, record.labels, record.accuracy, prompt_tokens)

    def pairs_by_block(self) -> list[list[Pair]]:
        """In the order of `blocks`."""
        blocks = [[pair for pair in self.record.pairs if pair.block == n] for n in self.block_numbers.tolist()]
        if not all(blocks):
            raise EdgewiseError(
                f"The run does not record which examples of {self.name!r} are in which block. Repeat its command."
            )
        return blocks

    def with_record(self, **changes: Any) -> "SubtaskResult":
        return replace(self, record=self.record.model_copy(update=changes))

    def with_exact_scores(self, pieces: Sequence[Piece]) -> "SubtaskResult":
        """With some edges' scores replaced. Each piece holds the numbers of its `edges`, and their `scores`."""
        if not pieces:
            return self
        edges, scores = (np.hstack([piece.tensors[name] for piece in pieces]) for name in ("edges", "scores"))
        stored = self.reference
        refined = [piece.reference for piece in pieces if piece.reference]
        reference = stored and PieceReference(unit=stored.unit, checksum=stored.checksum, refined=refined)
        return replace(self, blocks=self.blocks.with_scores(edges, scores), reference=reference)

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
            neurons=first.neurons or second.neurons,
        )
        examples = (*self.examples, *later.examples)
        if not self.blocks.n or not later.blocks.n:
            return replace(self if self.blocks.n else later, record=record, examples=examples, reference=None)
        numbers = np.union1d(self.block_numbers, later.block_numbers)
        counts, sums = np.zeros(len(numbers), np.int64), dict[str, Any]()
        for piece in self, later:
            rows, means = np.searchsorted(numbers, piece.block_numbers), piece.blocks.sampled.tensors()
            counts[rows] += means.pop("counts")
            for name, mean in means.items():
                total = sums.setdefault(name, np.zeros((len(numbers), mean.shape[1])))
                total[rows] += mean * piece.blocks.counts[:, None]
        blocks = Blocks.from_sums(sums["scores"], counts, *map(sums.get, ("profiles", "nodes", "neurons")))
        if isinstance(self.blocks, CompactBlocks) and isinstance(later.blocks, CompactBlocks):
            blocks = CompactBlocks.of(blocks, added_by_half([*self.blocks.halves, *later.blocks.halves]))
        return SubtaskResult(record, blocks, numbers, examples)

    def kept_examples(self, folder: Folder | None) -> Iterator[ExampleScores]:
        """All that there is of single examples' scores, in order. A piece that is lost or damaged is passed over."""
        for reference in self.record.example_units or ():
            if folder and (piece := folder.read_piece(reference.unit)) and piece.checksum == reference.checksum:
                yield ExampleScores.from_tensors(piece.tensors, piece.record["texts"])
        yield from self.examples


@dataclass(frozen=True, eq=False)
class RunScores:
    summary: ScoringSummary
    subtasks: Sequence[SubtaskResult]
    floor: SubtaskResult | None = None
    """In a Fisher run, the scores of ordinary text."""
    positions: Mapping[str, PositionSums] = field(default_factory=dict)
    """Each subtask's scores by position, if they were made by this process."""
    knows_rows: bool = True
    """Whether a list's pairs have digests of their rows' own text, and not only of their tokens."""
    faults: Mapping[str | None, str] = field(default_factory=dict)
    """Why a stored subtask, or under None the floor, may not be run again or compared."""

    @staticmethod
    def read(folder: Folder, summary: RunSummary, upgrade: Callable[[Piece], Piece] = lambda x: x) -> "RunScores":
        def read(reference: PieceReference) -> SubtaskResult:
            result = SubtaskResult.from_piece(upgrade(folder.require_piece(reference)))
            return result.with_exact_scores(list(map(folder.require_piece, reference.refined or ())))

        floor = read(summary.stored_floor) if summary.stored_floor else None
        return RunScores(summary, list(map(read, summary.stored_subtasks)), floor)

    @property
    def graph(self) -> Graph:
        return self.summary.graph

    @property
    def arguments(self) -> RunArguments:
        return self.summary.arguments

    @property
    def floor_scores(self) -> SubtaskScores | None:
        return self.floor.scores if self.floor else None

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
        values = mean_circuit([result.blocks for result in self.scored(subtask)], self.weights(subtask))
        edges = self.graph.edge_numbers(self.arguments.edges) if self.arguments.edges else None
        means = [mean for result in self.scored(subtask) if (mean := result.blocks.node_mean()) is not None]
        nodes, metric = self.weights(subtask) @ means if means else None, self.arguments.metric
        sign, neurons = helping_sign(metric), None
        if names := self.neuron_names:
            by_neuron = [result.blocks.of_neurons() for result in self.scored(subtask)]
            neurons = NeuronScores(names, mean_circuit(by_neuron, self.weights(subtask)))
        return SoftCircuit(self.graph, values, sign, edges, nodes, self.arguments.has_direction, neurons)

    @cached_property
    def neuron_names(self) -> NeuronNames | None:
        """None unless the neurons were scored."""
        sizes = self.scored()[0].record.neurons
        return NeuronNames(dict(sizes)) if sizes else None

    @property
    def lacks_node_scores(self) -> bool:
        return "nodes" in self.summary.caveats

    def require_sound(self, subtask: str | None = None, floor: bool = False) -> None:
        """Before the stored pairs are run again, or their scores are set against another run's."""
        for name in [*(each.name for each in self.scored(subtask)), *[None] * floor]:
            if name in self.faults:
                raise EdgewiseError(self.faults[name])

    def require_every_edge(self) -> None:
        if self.arguments.edges:
            raise EdgewiseError("Statistics need every edge's score, and this run patched only chosen edges.")


def position_sums(pieces: Iterable[Piece], names: Sequence[str]) -> PositionSums:
    return PositionSums.total((PositionSums(piece.record["names"], **piece.tensors) for piece in pieces), names)


def position_table(
    run: RunScores, record: Positions | None, folder: Folder | None, subtask: str | None, by_edge: bool
) -> "pd.DataFrame":
    """A run that was opened from its `folder` reads these scores only now, since they are as large as all the rest."""
    import pandas as pd

    if record is None:
        raise EdgewiseError("This run has no scores by position. Repeat its command with `--positions`.")
    if run.lacks_node_scores and not by_edge:
        raise EdgewiseError(NO_NODE_SCORES)
    graph, means = run.graph, []
    for name in (result.name for result in run.scored(subtask)):
        sums = (
            position_sums(map(folder.require_piece, record.units[name]), record.names)
            if folder
            else run.positions[name]
        )
        means.append(sums.mean_edges().T if by_edge else sums.nodes.sum(axis=0).T / sums.counts.sum())
    names = list(run.arguments.edges) or graph.edge_names() if by_edge else list(graph.sources)
    index = pd.Index(names, name="edge" if by_edge else "node")
    return pd.DataFrame(np.tensordot(run.weights(subtask), means, 1), index, pd.Index(record.names, name="position"))
