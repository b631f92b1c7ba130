"""The arguments of each command, and the groups of options that only one command has."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ValidationInfo, field_validator

from edgewise.errors import EdgewiseError
from edgewise.options.fields import Command, Numbers, Options, as_flags, checked_value, group, option, whole_number
from edgewise.options.groups import (
    DEFAULT,
    DEFAULT_MODEL,
    DEFAULT_N,
    DEFAULT_TOP,
    FIRST,
    METHODS,
    METRICS,
    AnalysisOptions,
    ComparisonOptions,
    HardwareOptions,
    Metric,
    ScoringOptions,
    TaskOptions,
    WorkerOptions,
)

DEFAULT_FAITHFULNESS = 0.9
TARGET_GAP = 0.01
SWEPT = ("k", "m", "heads", "seed")
"""The options of `train` of which several values make a sweep."""

_ONLY_FOR = {
    "dyck": ("k", "m", "p_open", "withhold_depths", "withhold_distances"),
    "induction": ("symbols", "periods"),
}
_STEPS_IN_A_DECADE = (10, 15, 20, 30, 40, 50, 70)
_ONE_SUBTASK = "Only this subtask, rather than the whole task."


def _place(given: Any, field: ValidationInfo) -> Any:
    """The command line and the recipes ask for a place with the store's own dataclasses."""
    return given if is_dataclass(given) else checked_value(str(field.field_name), given, str | Path | None)


Place = Annotated[Any, AfterValidator(_place)]

# Single options that several commands take.
_RUN = option(..., "A run's folder.")
_TOKENIZER = option(None)
_PROGRESS = option(True, is_stored=False)


class Saved(Command):
    """A command that writes a folder."""

    heading = FIRST

    out: Place = option(
        None, "The folder to write. By default a new one under runs/.", accepts=str | Path | None, is_stored=False
    )


class StudyOptions(Saved):
    """What every command takes that runs a model on a task."""

    positional = ("task", "model")

    task: Any = option(..., "A file of examples, a folder of images, or a built-in task.")
    model: Any = option(None, f"A hub name, name@revision or a folder. By default {DEFAULT_MODEL}; for dyck, dyck-2.")
    tokenizer: Any = _TOKENIZER
    progress: bool = _PROGRESS
    task_options: TaskOptions = group()
    scoring: ScoringOptions = group()
    hardware: HardwareOptions = group()
    pool: WorkerOptions = group()

    def resolved_scoring(self, task_metric: Metric) -> ScoringOptions:
        """With both a method and a metric."""
        return self.scoring.resolved(task_metric, self.given, self.declared(), self.unfit)

    def unfit(self, scoring: ScoringOptions) -> Mapping[str, bool]:
        """This command's own reasons to refuse a way of scoring, each with whether it applies."""
        return {}


class CircuitOptions(StudyOptions):
    name = "circuit"

    verify: int = option(0, "Patch this many top edges, and as many others, exactly.", ge=0, heading="Evidence")
    positions: bool = option(False, "Also split the scores by token position, or by span.", heading="Evidence")

    def unfit(self, scoring: ScoringOptions) -> Mapping[str, bool]:
        return {"The method exact gives no estimate to verify.": self.verify > 0 and scoring.is_exact}


class StabilityOptions(CircuitOptions):
    name = "stability"

    knockouts: bool = option(True, "Knock out edges, for verdicts.", heading="Evidence")
    transfer: bool = option(False, "Run each subtask's --top edges on every subtask.", heading="Evidence")
    analysis: AnalysisOptions = group()

    def refusals(self) -> Mapping[str, bool]:
        return {"Stability compares whole circuits. Patch chosen edges with `circuit`.": bool(self.scoring.edges)}


class PatchOptions(StudyOptions):
    name = "patch"

    subtask: str | None = option(None, "By default the first; for dyck, swapped brackets.")
    metric: Metric | None = option(
        None, "What is recovered. By default the task's own, with logit-diff for kl.", choices=METRICS
    )
    task_options: TaskOptions = group(without=("forced",))
    scoring: ScoringOptions = group("n", "metric", "seed", "unequal", "bos", "chat")
    pool: WorkerOptions = group(without=WorkerOptions.own())


class DiscoveryOptions(Options):
    """How `discover` finds groups."""

    heading = "Groups"

    groups: int | None = option(None, "Find this many. By default, as many as are distinct.", ge=1, le=64)
    margin: float = option(DEFAULT.margin, "Groups are distinct if their D is surely above this.", gt=0, lt=1)
    alpha: float | None = option(None, "Also merge groups whose scores may be this alike.", gt=0, le=1)
    top: int | None = option(
        None, "The edges in a group's circuit. By default, enough for a faithfulness of 0.8.", ge=1
    )


class DiscoverOptions(StudyOptions):
    name = "discover"

    task: Any = option(..., "A file of prompts, with or without answers, or a built-in task.")
    n: int | None = option(
        None, f"Use a file's first n rows, or n of each built-in subtask ({DEFAULT_N}).", ge=1, heading=FIRST
    )
    method: str = option(
        "fisher", "How edges are scored. The others are far noisier.", choices=tuple(METHODS), heading="Scoring"
    )
    metric: str = option("kl", "What the scores are of.", choices=("kl", "logit-diff", "prob-diff"), heading="Scoring")
    grouping: DiscoveryOptions = group()
    task_options: TaskOptions = group(without=("by", "random_cells", "worked", "corruption", "symbols", "periods"))
    scoring: ScoringOptions = group(
        without=("refine", "ablation", "patching", "edges", "samples", "blocks", "examples", "accuracy_n", "neurons")
    )

    def refusals(self) -> Mapping[str, bool]:
        return {f"seed must be below 2**32, and is {self.scoring.seed}.": self.scoring.seed >= 2**32}

    def stability_of(self, rows: str, model: str) -> str:
        """The command that tests the groups in the file `rows`, in the same experiment."""
        # That file already has the effect of the options that drew the rows, and of those that grouped them.
        spent = {*self.own(), *DiscoveryOptions.own(), *TaskOptions.own()} - {"forced", "margin"}
        flags = {"model": model, "method": self.method, "metric": self.metric}
        flags |= {name: value for name, value in self.given.items() if name not in spent}
        return shlex.join(["edgewise", "stability", rows, *as_flags(flags)])


class TrackOptions(StudyOptions):
    """It lacks the options that let a model's own responses or scores decide what is scored."""

    name = "track"

    checkpoints: str | Path | None = option(None, "A folder of numbered checkpoints or adapters, such as a trainer's.")
    model: Any = option(
        None,
        "In place of --checkpoints: a hub name, name@revision or a folder. Repeat it, in order.",
        accepts=Iterable[Any] | None,
    )
    base: Any = option(None, "The model that training started from. It goes first, as step 0.")
    tokenizer: Any = option(None, "For every checkpoint. By default the first one's that has one.")
    method: str = option("fisher", "How edges are scored.", choices=tuple(METHODS), heading="Scoring")
    scoring: ScoringOptions = group(
        without=("refine", "patching", "edges", "samples", "examples", "random_weights", "neurons")
    )

    def refusals(self) -> Mapping[str, bool]:
        return {
            "The metric joint-kl scores text that each model samples itself, so the checkpoints would not be scored "
            "on the same examples. Leave that out, or run `stability` on each checkpoint and then `compare`.": (
                self.scoring.metric == "joint-kl"
            )
        }


class InspectOptions(Command):
    name, positional = "inspect", ("model",)

    model: Any = option(..., "A hub name, name@revision or a folder, of a model or an adapter.")
    tokenizer: Any = _TOKENIZER
    hardware: HardwareOptions = group()


class PatchableOptions(InspectOptions):
    name = "PatchableModel"

    scoring: ScoringOptions = group("bos", "chat")


class AttributeOptions(Command):
    name, positional = "attribute", ("model", "clean", "corrupted", "metric", "method")

    model: Any = option()
    clean: Any = option()
    corrupted: Any = option()
    metric: Any = option(accepts=Metric)
    scoring: ScoringOptions = group("metric", "method", "steps", "probes", "ablation", "edges", "seed", "layer_nodes")
    hardware: HardwareOptions = group(without=("device_map",))

    def refusals(self) -> Mapping[str, bool]:
        is_known = callable(self.metric) or self.metric == "kl"
        return {f"The metric is a function of the model's output, or 'kl', not {self.metric!r}.": not is_known}


class ReloadOptions(Command):
    """What loads a stored run's model again. A folder cannot hold the objects that Python gave the run."""

    model: Any = option(None, "Where the model is, if not where the run found it.", heading="Machines", is_stored=False)
    tokenizer: Any = option(None, is_stored=False)
    task: Any = option(None, is_stored=False)
    metric: Metric | None = option(None, choices=METRICS)
    subtask: str | None = option(None, _ONE_SUBTASK)
    progress: bool = _PROGRESS
    hardware: HardwareOptions = group()

    def objects(self, remembered: Mapping[str, Any]) -> dict[str, Any]:
        """The Python objects that a run remembers, or is given again."""
        again = {"model": self.model, "tokenizer": self.tokenizer, "task": self.task, "metric": self.metric}
        return {**remembered, **{name: value for name, value in again.items() if value is not None}}


class ExampleScoresOptions(ReloadOptions):
    name, positional = "example_scores", ("edges",)

    edges: Any = option(None)


class DescribeOptions(ReloadOptions):
    name, positional = "describe", ("node", "subtask")

    node: str = option()
    n: int | None = option(None, ge=1)


class EvaluateOptions(ReloadOptions):
    name, positional = "evaluate", ("run", "top")

    run: Any = _RUN
    top: int | None = option(None, "Keep this many edges. Without it: the curve, CPR and CMD.", ge=0)
    neurons: int | None = option(None, "Take this many top neurons instead, of a run that scored them.", ge=1)
    rank: str = option(
        "absolute", "How --top is chosen. The second is by how much an edge helps.", choices=("absolute", "signed")
    )
    circuit: Any = option(
        None, "Run this circuit instead: MIB's JSON, or nodes as in 'a9.h9,m*,m10.n5', or a file of those."
    )
    knockout: bool = option(False, "Ablate the circuit, and keep the rest.")
    metric: Metric | None = option(None, "What to judge by. By default the run's own metric.", choices=METRICS)
    fresh: bool = option(False, "Run on examples that the scores have not seen.")
    random: int = option(3, "Random circuits of the same size to run beside each.", ge=0)
    save: bool = option(False, is_stored=False)

    @field_validator("top", mode="before")
    @classmethod
    def _is_no_circuit(cls, top: object) -> object:
        if hasattr(top, "edges"):
            raise EdgewiseError("`top` is a number of edges. Give a HardCircuit as `circuit=`.")
        return top

    @property
    def is_curve(self) -> bool:
        return self.top is None and self.circuit is None and self.neurons is None

    def refusals(self) -> Mapping[str, bool]:
        instead = "The whole curve has both rankings." if self.is_curve else "A given circuit is run as it is."
        return {
            "A knockout is of one circuit. Give `top` or `circuit`.": self.knockout and self.is_curve,
            f"`rank` chooses the `top` edges. {instead}": (
                self.top is None and self.neurons is None and self.rank != "absolute"
            ),
            "`neurons` chooses the circuit. Leave out `top` and `circuit`, or name the neurons in `circuit`.": (
                self.neurons is not None and not (self.top is None and self.circuit is None)
            ),
        }


class PruningOptions(Options):
    """How masks are trained, and on how many examples their circuits are judged."""

    heading = "Masks"

    steps: int = option(150, "Training steps of each seed's mask.", ge=1)
    seeds: int = option(2, "Masks to train. The circuit is that of their mean.", ge=1)
    seed: int = option(0, "The first mask's seed, which orders its batches and sizes.", ge=0)
    batch_size: int = option(8, "Pairs in a training step.", ge=1)
    learning_rate: float = option(0.15, "Of Adam, on the edges' scores.", gt=0)
    held_out: int = option(128, "Examples that choose the size. As many others give the reported figures.", ge=2)


class PruneOptions(ReloadOptions):
    name, positional = "prune", ("run", "faithfulness")

    run: Any = _RUN
    faithfulness: float | None = option(
        None, f"Find the smallest circuit that is this faithful (default {DEFAULT_FAITHFULNESS}).", gt=0, le=1
    )
    edges: int | None = option(None, "Find the best circuit of this size instead.", ge=1)
    to: Place = option(
        None,
        "The circuit's file, in MIB's JSON. By default pruned.json, then pruned-2.json.",
        accepts=str | Path | None,
    )
    pruning: PruningOptions = group()

    def refusals(self) -> Mapping[str, bool]:
        return {"Give `faithfulness` or `edges`, not both.": None not in (self.faithfulness, self.edges)}

    @property
    def goal(self) -> float | int:
        """A faithfulness as a float, or a number of edges as an int."""
        return self.edges or self.faithfulness or DEFAULT_FAITHFULNESS


class ExportOptions(Command):
    name, positional = "export", ("run", "to")

    run: Any = _RUN
    to: str | Path = option(..., "The file to write.")
    format: str | None = option(
        None, "The format. By default mib for a .json file, and otherwise csv.", choices=("csv", "mib")
    )
    subtask: str | None = option(None, _ONE_SUBTASK)
    top: int | None = option(None, f"For mib, mark this many edges, pruned, as in_graph (default {DEFAULT_TOP}).", ge=0)


class AnalyzeOptions(Command):
    name, positional, has_defaults = "analyze", ("run",), False

    run: Any = _RUN
    save: bool = option(False, is_stored=False)
    analysis: AnalysisOptions = group()


class CompareOptions(Saved):
    name, positional = "compare", ("runs",)

    runs: Any = option(..., "Two or more runs' folders.", accepts=Iterable[Any])
    analysis: ComparisonOptions = group("similarity", "top", "margin", "seed")


_LANGUAGE = option("dyck", "What to train on.", choices=tuple(_ONLY_FOR))


class TrainingOptions(Options):
    """One model's training. The defaults are those of the Dyck post."""

    heading = "Training"

    language: str = _LANGUAGE
    k: int = option(2, "Dyck: the types of bracket.", ge=1)
    m: int = option(8, "Dyck: the deepest nesting.", ge=1)
    p_open: float = option(0.5, "Dyck: the probability of opening a bracket, where there is a choice.", gt=0, lt=1)
    withhold_depths: Numbers = option((), "Dyck: leave predictions at these depths out of the loss.")
    withhold_distances: Numbers = option((), "Dyck: leave out predictions this far from the innermost open bracket.")
    symbols: int = option(32, "Induction: how many symbols there are.", ge=2)
    context: int = option(64, "Tokens to predict after BOS. In a sweep over m, 6m by default.", ge=4)
    periods: Numbers = option((), "Induction: the periods to draw from. By default half the context.")
    layers: int = option(2, "Attention layers.", ge=1)
    heads: int = option(3, "Heads in a layer.", ge=1)
    d_head: int = option(32, "The width of a head.", ge=1)
    d_model: int | None = option(None, "The width of the residual stream. By default heads × d_head.", ge=2)
    norm: bool = option(True, "LayerNorm before each layer and before the logits.")
    steps: int = option(5000, "Steps of AdamW. A finished run goes on to a larger number.", ge=1)
    batch_size: int = option(256, "Sequences in a step.", ge=1)
    learning_rate: float = option(1e-3, "AdamW's learning rate, which stays constant.", ge=0)
    weight_decay: float = option(0.01, "AdamW's weight decay, on every weight.", ge=0)
    seed: int = option(0, "The seed of the initial weights and of the training data.", ge=0)
    checkpoints: Numbers = option(
        (), "Steps to save and measure, beside the last. By default 0, 10, 15, 20, 30, 40, 50, 70, 100, 150 …"
    )
    n: int = option(32, "Examples per subtask, for each checkpoint's circuits.", ge=1)

    @field_validator("withhold_depths", "withhold_distances", "periods", "checkpoints")
    @classmethod
    def _in_order(cls, numbers: Numbers, field: ValidationInfo) -> Numbers:
        return tuple(sorted({whole_number(str(field.field_name), number) for number in numbers}))

    def model_post_init(self, context: Any) -> None:
        if self.language == "induction" and not self.periods:
            vars(self)["periods"] = (self.context // 2,)
        super().model_post_init(context)

    def refusals(self) -> Mapping[str, bool]:
        half = self.context // 2
        can_close = any(distance % 2 and distance < self.context for distance in self.withhold_distances)
        return {
            "Dyck-(1, 1) has only one sequence, so there is nothing to learn.": self.k == self.m == 1,
            f"A period is from 2 to half the context, {half}.": not all(2 <= p <= half for p in self.periods),
            f"A withheld depth is from 1 to m, {self.m}.": not all(1 <= d <= self.m for d in self.withhold_depths),
            f"Withhold an odd distance under {self.context}, since closing brackets come only at those.": (
                bool(self.withhold_distances) and not can_close
            ),
            "The stream must be 2 or more wide.": self.width < 2,
        }

    @property
    def width(self) -> int:
        return self.d_model or self.heads * self.d_head

    @property
    def schedule(self) -> list[int]:
        """The steps of the checkpoints. A longer run starts with the same ones."""
        default = chain([0], (step * 10**power for power in count() for step in _STEPS_IN_A_DECADE))
        return [*takewhile(lambda step: step < self.steps, self.checkpoints or default), self.steps]

    @property
    def arguments(self) -> dict[str, Any]:
        """The options that apply to its language, as JSON."""
        unused = inapplicable(self.language)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in self if name not in unused}


def inapplicable(language: str) -> list[str]:
    """The options of training that are for other languages."""
    return [name for other, names in _ONLY_FOR.items() if other != language for name in names]


class TrainOptions(Saved):
    name, positional = "train", ("language",)

    language: str = _LANGUAGE
    target_gap: float = option(TARGET_GAP, "The gap at which a model counts as having learnt its language.", gt=0)
    progress: bool = _PROGRESS
    training: dict[str, Any] = group(of=TrainingOptions, without=("language",), swept=SWEPT)
    hardware: HardwareOptions = group("device")
    pool: WorkerOptions = group()

    def refusals(self) -> Mapping[str, bool]:
        unused = inapplicable(self.language)
        return {f"The option {name} does not apply to {self.language}.": name in unused for name in self.training}

    @classmethod
    def of_one(cls, training: TrainingOptions, target_gap: float) -> Self:
        """The call that trains one model of a sweep or of a recipe by itself."""
        values = dict(training) | {"target_gap": target_gap}
        return cls.of(**{name: value for name, value in values.items() if value != cls.declared()[name].default})


class ReproduceOptions(Saved):
    """Every option that it lacks stays as in the publication."""

    name, positional, has_defaults = "reproduce", ("recipe", "model"), False

    recipe: str = option(..., "What to redo.", choices=("addition", "boolean", "chain-of-thought", "dyck"))
    model: Any = option(None, f"By default the paper's, or with --quick, {DEFAULT_MODEL}.")
    quick: bool = option(False, "A size for a laptop, rather than the publication's.")
    tokenizer: Any = _TOKENIZER
    progress: bool = _PROGRESS
    data: str | Path | None = option(None, "A BIG-Bench Hard task file.", heading="Chain of thought")
    seeds: int | None = option(None, "How many seeds to train each model with.", ge=1, heading="Dyck")
    training_steps: int | None = option(None, "Train every model for this long.", ge=1, heading="Dyck")
    task_options: TaskOptions = group("digits", "max_length", "max_depth", "worked")
    scoring: ScoringOptions = group("n", "method", "steps", "probes", "seed", "accuracy_n", "max_new_tokens", "chat")
    hardware: HardwareOptions = group()
    pool: WorkerOptions = group()
