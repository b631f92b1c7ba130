"""What summary.json holds for each command, but for those in formation.py. The reference is written from these."""

from functools import cache
from importlib.metadata import version
from platform import python_version
from typing import Any, Literal

from pydantic import Field, InstanceOf, model_validator

from edgewise.circuits.graph import StoredGraph
from edgewise.options.fields import Commands
from edgewise.options.groups import has_direction
from edgewise.records import IfPresent, Matrix, Number, Record
from edgewise.stats.comparison import ComparisonStatistics, RunPair, RunRow
from edgewise.stats.descriptions import Described
from edgewise.stats.estimates import Interval, PatchingResult
from edgewise.stats.groups import Explanation, MarkingNode, Separation
from edgewise.stats.neurons import NeuronSummary
from edgewise.stats.results import CircuitOutline, Contrast, GroupTests, PairTest, StabilityStatistics, SubtaskRow
from edgewise.stats.top_edges import PositionStatistics
from edgewise.store.evaluations import Curve, Transfer, Verification
from edgewise.store.folder import FORMAT, PieceReference
from edgewise.text import Placed

MOST_FINDINGS = 5


@cache
def _installed_versions() -> dict[str, str]:
    packages = ("edgewise", "torch", "transformers", "numpy", "scipy", "scikit-learn")
    return {"python": python_version()} | {package: version(package) for package in packages}


class Summary(Record):
    """What the result of every command has."""

    format: int = FORMAT
    command: str
    title: str
    versions: dict[str, str] = Field(default_factory=lambda: dict(_installed_versions()))
    findings: list[str] = Field(default_factory=list)
    notices: IfPresent[list[str]] = None
    placed: IfPresent[dict[str, str]] = None
    """The findings and notices that do not lead, each with the section of the page that shows it."""
    commands: IfPresent[Commands] = None
    whole_nodes: IfPresent[bool] = None
    """Says that each node was scored as a whole, where its edges' scores do not add up."""

    caveats: dict[str, str] = Field(default_factory=dict, exclude=True)
    """What a reader must know of an earlier release's "verdicts", "nodes" or "rows". legacy.py adds them."""

    @property
    def shown_findings(self) -> list[str]:
        return [*self.caveats.values(), *self.findings]

    @property
    def leading_findings(self) -> list[str]:
        """Those at the top of the page, and in the terminal."""
        return [each for each in self.shown_findings if each not in (self.placed or {})][:MOST_FINDINGS]

    @model_validator(mode="before")
    @classmethod
    def _with_places(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        sentences, known = [*(fields.get("findings") or ()), *(fields.get("notices") or ())], fields.get("placed") or {}
        places = {each: each.section if isinstance(each, Placed) else known.get(each) for each in sentences}
        return fields | {"placed": {sentence: section for sentence, section in places.items() if section} or None}


class ModelRecord(Record):
    name: str
    source: str | None
    """The name or path that a later command can load it by. None for a model that was given in memory."""
    revision: str | None
    """The hub's commit. For an adapter, it is the adapter's."""
    fingerprint: str
    """A digest of the weights and the config, by which a later command knows the model."""
    device: str
    dtype: str
    exact_dtype: IfPresent[str] = None
    """That of `--refine` and `--verify`, if it is not `dtype`."""
    chat_date: IfPresent[str] = None
    """The date in the prompts, if they are in a chat template that writes one."""
    own_tokenizer: IfPresent[bool] = None
    classifier: IfPresent[bool] = None


class TaskRecord(Record):
    name: str
    listed: bool
    """Whether any subtask is a list of rows, rather than a function that draws examples."""
    sample: IfPresent[str] = None
    """The name of one of its images or tensors, if it has any."""
    forced: IfPresent[list[str]] = None
    """If replies were forced, their choices. With none, the answer was set against the wrong answer."""


class RunArguments(Record):
    """The options of the task and of scoring. Those that are not named here are only passed on, as extra fields."""

    task: str | None
    """The name or path of the task. None for one that was made in Python."""
    method: str
    metric: str
    ablation: str
    patching: str
    edges: list[str]
    samples: int
    blocks: int
    seed: int
    shots: int | None
    prompting: str | None
    worked: str | None
    refine: IfPresent[int] = None

    @property
    def has_direction(self) -> bool:
        """Whether a score's sign says if the edge helps."""
        return has_direction(self.method, self.metric)


class GradedResponse(Record):
    prompt: str
    answer: str
    response: str
    tokens: int
    extracted: str | None
    """The answer that was found in the response."""
    correct: bool | None
    """None for an example that has no answer."""
    prefers_answer: IfPresent[bool] = None
    """Whether the answer is likelier than the wrong answer, where the task gives one."""
    cut_short: bool = False
    """Whether the response was left unfinished once its grade was settled. Its text then ends with an ellipsis."""


WHOLE_RESPONSES = 8
"""The first so many responses of a subtask are never cut short."""


class SampleResponse(GradedResponse):
    subtask: str
    cut_short: bool = Field(False, exclude=True)  # a first response never is


PAIRS_OF_A_SUBTASK = 3
MOST_PATTERNS = 12_000
"""A run keeps no more patterns, of which there is one for each head and pair. They then take under 1 MB."""
ATTENDED_TOKENS = 8
"""Of a head's attention on one prompt, only this many of the largest weights are kept."""


class ExamplePair(Record):
    """One of a few pairs of each subtask, for a reader to look at. No figure depends on them."""

    subtask: str
    prompt: str
    corrupted: str
    """The corrupted prompt. Long prompts are cut to the part around their first difference."""
    answer: str
    response: str | None
    """The model's own, if accuracy was measured on this example."""
    correct: bool | None
    tokens: list[str]
    """The clean input. In a long one, a single "…" stands for the tokens between the first and the last few."""
    scored: int
    """How many of the last `tokens` predict the answer."""
    attention: dict[str, list[tuple[int, int]]]
    """For some heads, indices into `tokens`, each with the scored tokens' mean attention to it, in percent."""
    images: IfPresent[tuple[str, str]] = None
    """Thumbnails of a classifier's clean and corrupted input, as data URLs."""


class Positions(PositionStatistics):
    tokens: list[str | None]
    """Each position's token, where most examples have the same one."""
    by_spans: bool
    """Whether positions are named spans. Otherwise they are counted from the prompt's end."""
    prompts: IfPresent[dict[str, list[tuple[str, str | None]]]] = None
    """For a few subtasks, one prompt as stretches of text, each with its position if that is a span or has scores."""
    units: dict[str, list[PieceReference]]
    """For each subtask, the pieces that add up to its scores by position."""


class ScoringSummary(Summary):
    """What is known of a run once it is scored, before any statistics."""

    arguments: RunArguments
    task: TaskRecord
    model: ModelRecord
    graph: StoredGraph
    n: int
    """The examples that were scored."""
    seconds: float
    """From tokenising to finished scores."""
    subtask_names: IfPresent[list[str]] = None
    subtask_blocks: IfPresent[dict[str, int]] = None
    """How many blocks each subtask's examples were dealt into, with any that stayed empty."""


class Interventions(Record):
    """What the stages after scoring found, as far as they were asked for."""

    refined_edges: IfPresent[int] = None
    verification: IfPresent[list[Verification]] = None
    knockouts: IfPresent[list[PairTest]] = None
    transfer: IfPresent[Transfer] = None
    positions: IfPresent[Positions] = None
    neurons: IfPresent[NeuronSummary] = None
    curves: IfPresent[list[Curve]] = None
    examples: IfPresent[list[ExamplePair]] = None
    descriptions: IfPresent[list[Described]] = None


class RunSummary(ScoringSummary, Interventions, CircuitOutline):
    """What `circuit` and `stability` both give."""

    stored_subtasks: list[PieceReference]
    stored_floor: IfPresent[PieceReference] = None
    samples: list[SampleResponse]
    subtasks: list[SubtaskRow]


class WholeTask(Record):
    accuracy: Number
    forced_accuracy: IfPresent[float] = None
    ceiling: Number


class CircuitSummary(WholeTask, RunSummary):
    pass


class StabilitySummary(StabilityStatistics, RunSummary):
    notes: list[str]


class AnalysedCircuitSummary(StabilitySummary, CircuitSummary):
    """What `analyze` makes of a run of `circuit`."""


class ComparisonSummary(ComparisonStatistics, Summary):
    notes: list[str]


class PatchSummary(Summary):
    arguments: dict[str, Any]
    model: ModelRecord
    subtask_names: IfPresent[list[str]] = None
    patching: PatchingResult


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
    """A case study of the circuit stability paper. The Dyck post's summary is in formation.py."""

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
