"""The results of the statistics, as they are stored in summary.json. docs/methods.md explains the figures.

A figure that does not exist is None. A matrix is [subtask, subtask], in the order of `subtasks`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from edgewise.circuits.graph import StoredGraph
from edgewise.records import IfPresent, Matrix, Number, Record, SparseRecord
from edgewise.stats.estimates import Estimate, Interval

Verdict = Literal["different", "alike", "too noisy", "untested"]
DECAY_BASE = 0.95
MANY_SUBTASKS = 64
"""Past the paper's largest study, a summary and its page no longer hold everything about every pair."""


class Knockout(Record):
    """What knocking out one set of edges does to one subtask."""

    damage: Estimate
    accuracy: Number


class Alone(Record):
    """How much of one subtask's prediction is kept by each subtask's top `edges`, run alone."""

    edges: int
    own: Estimate
    other: Estimate
    shortfall: Estimate  # own − other


class Side(Record):
    """One subtask of a pair, and what the knockouts did to its held-out examples."""

    subtask: str
    edges: list[str]  # those that it seems to need and the other does not, largest first
    n: int
    accuracy: Number  # before any knockout
    forced: IfPresent[bool] = None  # unlike the run's own, these accuracies are of the answer against the wrong one
    own: Knockout
    other: Knockout
    random_edges: int
    random: Knockout
    specificity: Estimate  # the damage that its edges do to it, minus that which they do to the other
    alone: IfPresent[Alone] = None  # measured only where the interval of D is below the margin


class PairTest(Record):
    """What the knockouts showed of two subtasks. verdicts.py defines the figures."""

    sides: tuple[Side, Side]
    dissociation: Estimate
    weaker: IfPresent[Estimate] = None  # where two sets of edges were tried for each side, the D of the other two

    @property
    def names(self) -> tuple[str, str]:
        return self.sides[0].subtask, self.sides[1].subtask


class Stability(Estimate):
    definition_4: Estimate  # the same mean, with each subtask also paired with itself


class AnalysisSettings(Record):
    """`AnalysisOptions` as stored, with a similarity function replaced by its name."""

    alpha: float
    similarity: str
    top: int
    margin: float
    epsilon: Number
    pool_by: list[str]
    contrast: list[str]
    seed: int


class SubtaskRow(SparseRecord):
    name: str
    n: int
    blocks: int
    accuracy: Number
    labels: dict[str, bool | int | str | Number]
    prompt_tokens: float
    # A `circuit` run lacks these three.
    weight: Number = None
    ceiling: Number = None  # the noise ceiling
    family: int | None = None  # an index into `families`
    # The rest is known from its examples and responses.
    accuracy_n: int = 0
    forced_accuracy: Number = None
    no_answer: int = 0  # the responses that gave no answer
    response_tokens: Number = None  # their mean, or that of the first eight if any later response was cut short
    scored_tokens: Number = None
    resized: int = 0  # the pairs whose prompts differ in length
    merged: int = 0  # the pairs whose answer shares a token with the prompt
    left_out: dict[str, int] = Field(default_factory=dict)  # how many examples were not scored, by reason
    distinct_responses: int | None = None


class VerdictCounts(Record):
    total: int
    different: int = 0
    alike: int = 0
    too_noisy: int = 0
    untested: int = 0
    n_needed: int | None  # the median over the pairs that are too noisy


class MatchedStability(Record):
    """A coarse partition's stability, had each pool only the `n` examples of the median subtask."""

    n: float
    stability: Number
    definition_4: Number


class Partition(Record):
    by: str | None  # the label that was pooled by, or None for the subtasks as they were scored
    cells: list[str]
    n: float  # the median number of examples in a cell
    stability: Estimate
    definition_4: Estimate
    matched: MatchedStability | None


class Infimum(Interval):
    """The lowest Definition 4 figure of any partition."""

    by: str | None
    matched: Number
    epsilon: Number
    stable: bool | None  # whether `value` exceeds ε, which is the paper's test
    settled: bool | None  # whether the whole interval lies on that side of ε


class GroupTests(Record):
    within_a: Estimate
    within_b: Estimate
    across: Estimate
    contrast: Number
    permutation_p: Number  # the paper's test: would other groupings give as large a contrast?
    block_p: Number  # is the contrast larger than the noise of these examples?
    pooled_p: Number  # do the two pooled circuits differ? Unlike the others, it needs only one subtask in each group


class Contrast(GroupTests):
    a: list[str]
    b: list[str]
    shared: IfPresent[GroupTests] = None


class StabilityTests(SparseRecord):
    """Whether one set of subtasks is more stable than another. Both tests are two-sided."""

    difference: Estimate
    t: Number
    t_test_p: Number  # the paper's test, on the unweighted similarities of distinct pairs
    block_p: Number  # from the difference over its jackknife error


class Link(Record):
    a: str
    b: str
    similarity: float


class Family(Record):
    members: list[str]
    weakest_link: Link | None  # the first to break as α rises
    support: Number  # the share of resamples in which exactly these subtasks form a family


class AlphaSweep(Record):
    alphas: list[float]
    counts: list[int]  # of families
    critical: tuple[float, float] | None  # the range of α in which the middle 80% of the families appear
    links: list[Link]  # the maximum spanning forest, strongest first


class Decay(Record):
    a: float
    b: float
    c: float
    r2: float

    def predict(self, x: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(self.b - self.c * DECAY_BASE ** (self.a * np.asarray(x, dtype=np.float64)))


class FamilyFit(Record):
    family: int
    members: list[str]
    x_label: str
    x: list[float]
    y: list[float]
    fit: Decay  # of accuracy as y = b − c·0.95^(a·x), which fits five points well by chance


class Mantel(Record):
    r: float
    p_value: float
    subtasks: int


class MantelTests(Record):
    accuracy: Mantel | None  # between 1 − K and the gap in accuracy, over pairs of subtasks
    given_length: Mantel | None  # the same, with the gap in prompt length regressed out
    given_ceiling: Mantel | None  # the same, with the noise ceiling regressed out


class CoreEdge(Record):
    name: str
    score: float  # the weighted mean over subtasks


class SharedCore(Record):
    top: int
    edges: list[CoreEdge]  # largest first
    held_by: list[int]  # entry i counts the edges that are among the top of exactly i + 1 subtasks, with one sign


class Gap(Record):
    """The rescaled score of an edge, head or layer in two circuits."""

    name: str
    a: float
    b: float
    difference: float
    error: Number


class Differences(Record):
    a: str
    b: str
    scales: tuple[float, float]  # multiply by these to return to the metric's units
    edges: list[Gap]
    heads: list[Gap]
    layers: list[Gap]  # `input`, each layer's heads together (`a3`), and each other node (`m3`)


class EdgeScore(Record):
    edge: str
    score: Number


class CircuitOutline(Record):
    """As much of a circuit as it takes to draw it, whatever the size of the graph."""

    top_edges: list[EdgeScore]
    node_scores: list[float] | None  # each source's score, if every edge was scored
    node_edges: IfPresent[dict[str, float]] = None  # of a whole task: the largest edges into and out of each node


class NamedOutline(CircuitOutline):
    name: str


class PairGaps(Record):
    a: int  # `a` and `b` index `SideBySide.circuits`
    b: int
    scales: tuple[float, float]
    edges: list[Gap]


class EdgeTable(Record):
    """The scores in every circuit, to four digits, of edges that are large in any. A large study keeps the largest."""

    edges: list[str]
    scores: list[list[float]]  # [circuit, edge]
    mean: list[float]  # weighted over the circuits


class SideBySide(Record):
    graph: StoredGraph
    circuits: list[NamedOutline]
    pairs: list[PairGaps]
    edge_table: IfPresent[EdgeTable] = None
    scales: IfPresent[list[list[float]]] = None  # [a, b]: that of a against b, if `pairs` has only some pairs

    @property
    def totals(self) -> list[list[float]]:
        """[a, b]: what the scores of circuit a are divided by to give their shares, when it is compared with b."""
        totals = [list(row) for row in self.scales or [[1.0] * len(self.circuits)] * len(self.circuits)]
        for pair in () if self.scales else self.pairs:
            totals[pair.a][pair.b], totals[pair.b][pair.a] = (float(f"{scale:.6g}") for scale in pair.scales)
        return [[total or 1 for total in row] for row in totals]


class Floor(Record):
    name: str
    n: int
    similarity: list[Number]  # with each subtask


@dataclass(frozen=True)
class Measure:
    """How alike a study's subtasks are, by the similarity of their scores, and what that measure is called."""

    key: ClassVar = "raw"
    name: ClassVar = "similarity"
    phrase: ClassVar = "similarity"  # as the subject of a sentence
    symbol: ClassVar = "ρ"
    has_signs: ClassVar = True
    is_corrected: ClassVar = False
    """Whether noise is allowed for, so that two samples of one subtask are at 1."""

    values: Matrix
    low: Matrix
    high: Matrix
    ceilings: Sequence[float | None]
    """What each subtask would reach with a fresh sample of itself."""
    contrast: GroupTests | None
    like_floor: Sequence[SubtaskRow] = ()
    """The subtasks that it leaves out, since their scores cannot be told from the floor's."""

    def of(self, a: int, b: int) -> Interval:
        return Interval(value=self.values[a][b], low=self.low[a][b], high=self.high[a][b])


class SharedMeasure(Measure):
    """`shared`, for Fisher scores, which are never negative, and are similar whatever the task."""

    key = symbol = "shared"
    name, phrase = "likeness of scores", "the likeness of scores"
    has_signs, is_corrected = False, True


class StabilityStatistics(Record):
    analysis: AnalysisSettings
    subtasks: list[SubtaskRow]
    similarity: Matrix  # K, whose 95% interval is in the next two
    similarity_low: Matrix
    similarity_high: Matrix
    corrected: Matrix  # K over the geometric mean of the two ceilings, and null where that is under 0.2
    p_values: Matrix  # unadjusted, against "the same scores, up to scale"
    verdicts: list[list[Verdict | None]]  # from the knockouts
    n_needed: list[list[int | None]]  # for a pair that is too noisy, the n that should settle it
    pairs: VerdictCounts
    overlapping: IfPresent[list[tuple[str, str]]] = None  # edgewise 0.1.0 did not store this
    stability: Stability
    partitions: list[Partition]  # the subtasks as scored, and pooled by each label
    infimum: Infimum | None
    contrast: Contrast | None
    families: list[Family]  # the connected components of K ≥ α, or of `shared` ≥ α, largest first
    sweep: AlphaSweep
    tsne: list[tuple[float, float] | None] | None  # a point for each subtask, where gaps between clusters mean little
    fits: list[FamilyFit]
    mantel: MantelTests
    core: SharedCore | None  # the edges that are among the top of every subtask
    differences: list[Differences]  # of up to 66 pairs, from the clearest
    side_by_side: SideBySide | None
    # Versions up to 0.2.0 stored none of these three. A run whose knockouts were turned off lacks only the second.
    dissociation: IfPresent[Matrix] = None  # D, and null for a pair that was not tested
    knockouts: IfPresent[list[PairTest]] = None
    groups: IfPresent[list[list[str]]] = None  # of subtasks that share a circuit, largest first
    # Only a study of Fisher scores has the rest.
    shared: IfPresent[Matrix] = None
    shared_low: IfPresent[Matrix] = None
    shared_high: IfPresent[Matrix] = None
    mean_shared: IfPresent[Estimate] = None
    floor: IfPresent[Floor] = None
    raw_families: IfPresent[list[Family]] = None
    raw_sweep: IfPresent[AlphaSweep] = None

    @property
    def names(self) -> list[str]:
        return [subtask.name for subtask in self.subtasks]

    @property
    def raw_measure(self) -> Measure:
        ceilings = [row.ceiling for row in self.subtasks]
        return Measure(self.similarity, self.similarity_low, self.similarity_high, ceilings, self.contrast)

    @property
    def measure(self) -> Measure:
        """What the study's families, map and contrast go by."""
        if not (self.shared and self.shared_low and self.shared_high):
            return self.raw_measure
        ceilings = [None if row[i] is None else 1.0 for i, row in enumerate(self.shared)]
        like_floor = [row for row, ceiling in zip(self.subtasks, ceilings, strict=True) if ceiling is None]
        contrast = self.contrast and (self.contrast.shared or self.contrast)
        return SharedMeasure(self.shared, self.shared_low, self.shared_high, ceilings, contrast, like_floor)

    def verdict_of(self, test: PairTest) -> Verdict:
        a, b = map(self.names.index, test.names)
        return self.verdicts[a][b] or "untested"

    def tests_called(self, verdict: Verdict) -> list[PairTest]:
        return [test for test in self.knockouts or () if self.verdict_of(test) == verdict]
