"""What summary.json holds for `train` and `track`: the figures of each checkpoint, of a training and of a sweep."""

from collections.abc import Sequence
from typing import Any, Self

from edgewise.circuits.graph import StoredGraph
from edgewise.records import IfPresent, Matrix, Number, Record, SparseRecord
from edgewise.stats.estimates import Estimate, PatchingResult
from edgewise.stats.series import Point, Series
from edgewise.store.summaries import ModelRecord, Reproduction, Summary

Attention = list[list[list[list[int]]]]
"""[layer, head, query, key]: the attention patterns on one sample sequence, in percent."""


class CurvePoint(Record):
    step: int
    gap: float


class LayerFigures(Record):
    """One figure for each layer. Only a Dyck language has a depth."""

    ablation_cost: list[Number]
    """The rise in loss when all its heads are ablated at once."""
    depth_correlation: IfPresent[Sequence[Number]] = None
    """The absolute correlation of depth with the first principal component of the stream after it."""
    depth_probe: IfPresent[Sequence[Number]] = None
    """The R² of a linear probe for depth there, on held-out sequences."""


class Diagnostics(Record):
    """What held-out sequences show of a model's predictions, heads and residual stream."""

    gap: float
    """The mean KL divergence from the language's true next-token distribution to the model's."""
    gap_error: float
    loss: float
    readout_concentration: Number
    """The last layer's largest absolute copying score, over the sum of its absolute copying scores."""
    layers: LayerFigures
    input_depth_probe: IfPresent[float] = None
    """The same as `depth_probe`, on the embeddings."""
    accuracy: float
    """How often the likeliest closing bracket is the right one, or a repeated token is predicted."""
    accuracy_at_other_periods: IfPresent[float] = None
    heads: dict[str, Matrix]
    """Each score, such as `copying` or `bracket_match`, as [layer, head]."""


class SubtaskFigures(SparseRecord):
    """Only a Dyck subtask has an accuracy and a gap. A subtask gets its likeness once the last checkpoint is known."""

    accuracy: Number = None
    gap: Number = None
    likeness: Number = None


class PartitionStability(Estimate):
    """The stability over a partition's subtasks, with its 95% interval, and their mean noise ceiling."""

    ceiling: Number


class Withheld(Record):
    """How the model does in the states that were left out of its loss."""

    subtasks: list[str]
    """The subtasks that consist mostly of withheld states."""
    accuracy: Number
    gap: Number
    other_accuracy: Number
    similarity: Estimate
    """Between the scores of those subtasks and the scores of the others."""


class Measurements(Diagnostics):
    step: int
    subtasks: dict[str, SubtaskFigures]
    stability: dict[str, PartitionStability]
    withheld: Withheld | None


class Outcome(Record):
    """How a Dyck model does under one intervention. The attention scores are those of the last layer's heads."""

    gap: Number
    accuracy: Number
    """Of the closing bracket, where its open bracket is not the token just before it."""
    bracket_match: list[Number]
    type_match: list[Number]
    bracket_match_predicting: list[Number]
    type_match_predicting: list[Number]


class DirectionAblation(Record):
    """The ablation of one direction of the residual stream, and its two kinds of control (see `interventions`)."""

    ablated: Outcome
    random: list[Outcome]
    same_size: list[Outcome]


class FollowUps(Record):
    intact: Outcome
    depth_directions: dict[str, DirectionAblation]
    """For the first principal `component`, and for the direction of the linear `probe`."""
    no_positions: Outcome


class CheckpointRecord(Measurements):
    """What is stored beside a checkpoint's weights."""

    attention: Attention
    circuits: dict[str, list[float]]
    """For each subtask, the exact score of every edge."""
    since: int
    """The step of the checkpoint that this one was trained from. `curve` and `seconds` cover the steps between."""
    curve: list[CurvePoint]
    seconds: float
    device: str
    notices: IfPresent[list[str]] = None


class LastInterventions(Record):
    """Those on a Dyck model's last checkpoint. The follow-ups need two layers, and patching two types of bracket."""

    follow_ups: FollowUps | None = None
    patching: PatchingResult | None = None


class BriefCheckpoint(Measurements):
    likeness: Number
    """Spearman's ρ between this checkpoint's scores and the last one's, from disjoint halves of the examples."""


class CheckpointSummary(BriefCheckpoint):
    attention: Attention
    circuit: list[float]
    """The whole task's score for each of the summary's `edges`."""


class TrainingCourse(Record):
    """How one model's training went."""

    arguments: dict[str, Any]
    floor: float
    """The language's entropy per token, which is the least loss that a model can expect."""
    gap: float
    loss_minus_floor: float
    """The post's figure. Unlike the gap, it has the noise of sampled labels, and can be negative."""
    seconds_per_step: float
    reached: int | None
    """The step by which the gap first fell to the target."""
    curve: list[CurvePoint]
    strayed: IfPresent[list[int]] = None
    """The steps of checkpoints that were added later, and whose training took another course."""


class Training(TrainingCourse, LastInterventions):
    """All that was measured of one model."""

    graph: StoredGraph
    devices: list[str]
    metric: str
    edges: list[str]
    tokens: list[str]
    """The sample sequence of each checkpoint's `attention`."""
    even_scores: dict[str, float]
    """The scores of a head that attends evenly to every token so far."""
    checkpoints: list[CheckpointSummary]
    series: IfPresent[Series] = None
    """What `track` also measures. A summary without it is older, and its `likeness` is from the same examples."""


class TrainingSummary(Training, Summary):
    pass


class SweptModel(TrainingCourse):
    """What a sweep's summary keeps of one model."""

    folder: str
    group: str
    """Models that differ only in their seed are in one group."""
    last: BriefCheckpoint

    @classmethod
    def of(cls, training: Training, folder: str, group: str) -> Self:
        last = BriefCheckpoint(**fields_of(BriefCheckpoint, training.checkpoints[-1]))
        return cls(folder=folder, group=group, last=last, **fields_of(TrainingCourse, training))


class SweepSummary(Summary):
    arguments: dict[str, Any]
    models: list[SweptModel]


class DyckReproduction(Reproduction):
    models: list[SweptModel]


class ScoredCheckpoint(Record):
    """What `track` keeps of a checkpoint's own run."""

    model: ModelRecord
    folder: str | None
    """That of its run, within the folder of `track`."""
    same_weights_as: str | None
    """The name of the first checkpoint that has the same weights, if that is another."""
    top_edges: dict[str, float]
    plain_accuracy: IfPresent[float] = None
    """For the first checkpoint under a chat template, its accuracy on the same examples without the template."""


class TrackedCheckpoint(ScoredCheckpoint, Point):
    pass


class AccuracyChange(Record):
    """How many prompts only the last checkpoint gets right, how many only the first, and McNemar's exact test."""

    gained: int
    lost: int
    p_value: float


class Tracked(Series):
    """All that `track` measured."""

    graph: StoredGraph
    n: int
    checkpoints: Sequence[TrackedCheckpoint]
    accuracy_change: AccuracyChange | None
    floor_likeness: Number
    """For Fisher scores: the likeness of the last checkpoint's scores to its scores for ordinary text."""


class TrackSummary(Tracked, Summary):
    arguments: dict[str, Any]
    given_in_python: list[str]
    """The arguments that were objects, which no command can give again."""
    extent: dict[str, Any]
    """How far the run goes. A later command in its folder may only go further."""


def fields_of(kind: type[Record], record: Record) -> dict[str, Any]:
    """Those of `record`'s fields that `kind` has too."""
    return {name: value for name, value in record if name in kind.model_fields}
