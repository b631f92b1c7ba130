"""The results of testing a run's scores by intervention: `--verify`, `--transfer`, `evaluate` and `prune`."""

from edgewise.records import IfPresent, Matrix, Number, Record, SparseRecord


class Agreement(SparseRecord):
    """How well some edges' estimated scores agree with their exact ones."""

    edges: int
    spearman: Number
    pearson: Number
    same_sign: Number
    median_ratio: Number = None


class VerifiedEdge(Record):
    edge: str
    top: bool
    estimate: float
    exact: float


class Verification(Record):
    subtask: str | None
    """None for the whole task's circuit."""
    by_magnitude: bool
    all: Agreement
    top: Agreement
    random: Agreement
    edges: list[VerifiedEdge]


class Transfer(Record):
    """Each subtask's hard circuit (rows), run on fresh examples of each subtask (columns)."""

    top: int
    edges: list[int]
    faithfulness: Matrix
    error: Matrix
    notices: IfPresent[list[str]] = None


class Spread(Record):
    """Percentiles of single examples' faithfulness."""

    p5: float
    p25: float
    median: float
    p75: float
    p95: float


class SubtaskFaithfulness(Record):
    n: int
    faithfulness: Number
    error: Number
    random: IfPresent[list[Number]] = None
    accuracy: IfPresent[float] = None
    full_accuracy: IfPresent[float] = None
    forced_accuracy: IfPresent[float] = None
    full_forced_accuracy: IfPresent[float] = None


class CircuitFaithfulness(Record):
    edges: int
    """How many it has, without dead ends. In a knockout, how many were ablated."""
    metric: float
    faithfulness: Number
    """None if the whole model and the empty circuit score the same."""
    error: Number
    """Its standard error, over independent examples."""
    random: IfPresent[list[Number]] = None
    """The faithfulness of random circuits of the same size."""
    accuracy: IfPresent[float] = None
    """The share of examples on which the likeliest token is the answer's, at every scored token."""
    forced_accuracy: IfPresent[float] = None
    """The share of examples on which the answer is likelier than the wrong answer, of those that have one."""
    agreement: IfPresent[float] = None
    """The share of examples on which the circuit's likeliest tokens are the whole model's."""
    spread: IfPresent[Spread] = None
    """The percentiles of single examples' faithfulness, since a mean hides failures."""
    by_subtask: IfPresent[dict[str, Number]] = None
    """Each subtask's faithfulness alone."""
    subtasks: IfPresent[dict[str, SubtaskFaithfulness]] = None


class Evaluation(Record):
    """What circuits were run on, and the metric of the whole model and of the empty circuit there."""

    metric_name: str
    n: int
    fresh: bool
    full: float
    empty: float
    full_accuracy: IfPresent[float] = None
    empty_accuracy: IfPresent[float] = None
    full_forced_accuracy: IfPresent[float] = None
    empty_forced_accuracy: IfPresent[float] = None
    notices: IfPresent[list[str]] = None


class CurvePoint(Record):
    """The circuits of one size, with their edges ranked in each of the two ways."""

    fraction: float
    asked: int
    absolute: CircuitFaithfulness
    signed: CircuitFaithfulness


class Curve(Evaluation):
    cpr: Number
    """The area under faithfulness, with edges ranked by how much they help."""
    cmd: Number
    """The area under |1 − faithfulness|, with edges ranked by size. Scores with no direction use that for `cpr` too."""
    differs_from_mib: IfPresent[list[str]] = None
    subtask: str | None
    curve: list[CurvePoint]


class SizeTried(Record):
    edges: int
    faithfulness: Number
    error: Number


class SeedSpread(Record):
    """The circuits that each seed's mask gives by itself, at the reported circuit's size."""

    overlap: float
    """The mean Jaccard index of two of them."""
    node_overlap: float
    faithfulness: list[Number]


class ExampleCounts(Record):
    training: int
    choosing: int
    reporting: int


class PruningDetails(Record):
    """What `prune` prints beside the keys of `evaluate`."""

    target: float | None
    subtask: str | None
    file: str | None
    nodes: list[str]
    examples: ExampleCounts
    unlearned: SizeTried
    """As many edges, by the size of the scores that the mask started from."""
    seeds: SeedSpread | None
    sizes: list[SizeTried]
    """Those that were tried, on the examples that chose among them."""
