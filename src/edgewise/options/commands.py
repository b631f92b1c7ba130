"""The options of each command."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import chain, count, takewhile
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypedDict

from edgewise.errors import EdgewiseError
from edgewise.options.fields import Options, option
from edgewise.options.groups import (
    DEFAULT_N,
    METHODS,
    AnalysisOptions,
    ClusterOptions,
    HardwareOptions,
    ScoringOptions,
    TaskOptions,
)
from edgewise.tasks.builtin.sequences import BRACKETS, SYMBOLS

SWEPT = ("k", "m", "heads", "seed")

LISTS = ("periods", "withhold_depths", "withhold_distances", "checkpoints")  # options whose one value is a list

_ONLY_FOR = {
    "dyck": ("k", "m", "p_open", "withhold_depths", "withhold_distances"),
    "induction": ("symbols", "periods"),
}

_STEPS_IN_A_DECADE = (10, 15, 20, 30, 40, 50, 70)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    language: str = option("dyck", "What to train on.", choices=tuple(_ONLY_FOR))
    k: int = option(2, "Dyck: the types of bracket.", least=1)
    m: int = option(8, "Dyck: the deepest nesting.", least=1)
    p_open: float = option(0.5, "Dyck: the probability of opening a bracket, where there is a choice.")
    withhold_depths: tuple[int, ...] = option((), "Dyck: leave predictions at these depths out of the loss.")
    withhold_distances: tuple[int, ...] = option(
        (), "Dyck: leave out predictions this far from the innermost open bracket."
    )
    symbols: int = option(32, "Induction: how many symbols there are.", least=2)
    periods: tuple[int, ...] = option((), "Induction: the periods to draw from. By default half the context.")
    context: int = option(64, "Tokens to predict after BOS. In a sweep over m, 6m by default.", least=4)
    layers: int = option(2, "Attention layers.", least=1)
    heads: int = option(3, "Heads in a layer.", least=1)
    d_head: int = option(32, "The width of a head.", least=1)
    d_model: int | None = option(None, "The width of the residual stream. By default heads × d_head.", least=2)
    norm: bool = option(True, "LayerNorm before each layer and before the logits.")
    steps: int = option(5000, "Steps of AdamW. A finished run goes on to a larger number.", least=1)
    batch_size: int = option(256, "Sequences in a step.", least=1)
    learning_rate: float = option(1e-3, "AdamW's learning rate, which stays constant.")
    weight_decay: float = option(0.01, "AdamW's weight decay, on every weight.")
    seed: int = option(0, "The seed of the initial weights and of the training data.", least=0)
    checkpoints: tuple[int, ...] = option(
        (), "Steps to save and measure, beside the last. By default 0, 10, 15, 20, 30, 40, 50, 70, 100, 150 …"
    )
    n: int = option(32, "Examples per subtask, for each checkpoint's circuits.", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in LISTS:
            object.__setattr__(self, name, tuple(sorted(_whole_numbers(name, getattr(self, name)))))
        for name in "p_open", "learning_rate", "weight_decay":
            value = getattr(self, name)
            if not 0 <= value < math.inf:
                raise EdgewiseError(f"{name} must be a number, 0 or more, not {value!r}.")
        if self.language == "induction" and not self.periods:
            object.__setattr__(self, "periods", (self.context // 2,))
        self._check_ranges()

    def _check_ranges(self) -> None:
        half = self.context // 2
        can_close = any(distance % 2 and distance < self.context for distance in self.withhold_distances)
        refusals = {
            f"k can be {len(BRACKETS)} at most.": self.k > len(BRACKETS),
            f"There can be {len(SYMBOLS)} symbols at most.": self.symbols > len(SYMBOLS),
            "Dyck-(1, 1) has only one sequence, so there is nothing to learn.": self.k == self.m == 1,
            "p_open must lie between 0 and 1.": not 0 < self.p_open < 1,
            f"A period is from 2 to half the context, {half}.": not all(2 <= p <= half for p in self.periods),
            f"A withheld depth is from 1 to m, {self.m}.": not all(1 <= d <= self.m for d in self.withhold_depths),
            f"Withhold an odd distance under {self.context}, since closing brackets come only at those.": (
                bool(self.withhold_distances) and not can_close
            ),
            "The stream must be 2 or more wide.": self.width < 2,
        }
        for message, applies in refusals.items():
            if applies:
                raise EdgewiseError(message)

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
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _inapplicable(self.language)}
        return {name: list(value) if name in LISTS else value for name, value in values.items()}


@dataclass(frozen=True, kw_only=True)
class JudgingOptions(Options):
    target_gap: float = option(0.01, "The gap at which a model counts as having learnt its language.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.target_gap < math.inf:
            raise EdgewiseError(f"target_gap must be a number above 0, not {self.target_gap!r}.")


def _inapplicable(language: str) -> list[str]:
    return [name for other, names in _ONLY_FOR.items() if other != language for name in names]


def _whole_numbers(name: str, given: Any) -> list[int]:
    values = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0 for value in values):
        raise EdgewiseError(f"{name} must be a whole number, 0 or more, or a list of them, not {given!r}.")
    return list(dict.fromkeys(map(int, values)))


DEFAULT_FAITHFULNESS = 0.9


@dataclass(frozen=True, kw_only=True)
class PruningOptions(Options):
    """How masks are trained, and on how many examples their circuits are judged."""

    steps: int = option(150, "Training steps of each seed's mask.", least=1)
    seeds: int = option(2, "Masks to train. The circuit is that of their mean.", least=1)
    seed: int = option(0, "The first mask's seed, which orders its batches and sizes.", least=0)
    batch_size: int = option(8, "Pairs in a training step.", least=1)
    learning_rate: float = option(0.15, "Of Adam, on the edges' scores.")
    held_out: int = option(128, "Examples that choose the size. As many others give the reported figures.", least=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.learning_rate, Real) or not 0 < float(self.learning_rate) < math.inf:
            raise EdgewiseError(f"learning_rate must be a number above zero, not {self.learning_rate!r}.")
        object.__setattr__(self, "learning_rate", float(self.learning_rate))


Names = str | Iterable[str]
Numbers = int | Iterable[int]
Metric = str | Callable[..., Any]


class HardwareKeywords(TypedDict, total=False):
    device: str | None
    device_map: str | None
    dtype: str | None
    batch_tokens: int | None


class InspectKeywords(HardwareKeywords):
    pass


class EvaluateKeywords(HardwareKeywords, total=False):
    model: Any
    tokenizer: Any
    task: Any


class ClusterKeywords(TypedDict, total=False):
    workers: int | None
    scheduler: str | None


class _ModelKeywords(HardwareKeywords, total=False):
    """What every command takes that runs a model on a task."""

    digits: int | None
    max_length: int | None
    max_depth: int | None
    worked: str | Path | None
    n: int | None
    seed: int
    chat: bool


class _MethodKeywords(ClusterKeywords, total=False):
    method: str | None
    steps: int
    probes: int
    accuracy_n: int | None
    max_new_tokens: int | None


class PatchKeywords(_ModelKeywords, total=False):
    column: Names | Mapping[str, str] | None
    by: Names | None
    random_cells: int | None
    partition: str | None
    shots: int | None
    prompting: str | None
    operators: str | None
    corruption: str | None
    k: int | None
    m: int | None
    context: int | None
    symbols: int | None
    periods: str | Numbers | None
    metric: Metric | None
    unequal: str
    bos: bool


class CircuitKeywords(PatchKeywords, _MethodKeywords, total=False):
    forced: bool | None
    refine: int
    floor: str | Path | None
    ablation: str
    patching: str
    edges: Names
    samples: int
    blocks: int
    examples: str
    random_weights: bool
    layer_nodes: int | None


class AttributeKeywords(TypedDict, total=False):
    steps: int
    probes: int
    ablation: str
    edges: Names
    seed: int
    layer_nodes: int | None
    device: str | None
    dtype: str | None
    batch_tokens: int | None


class CompareKeywords(TypedDict, total=False):
    similarity: str | Callable[[Any, Any], float]
    top: int
    margin: float
    seed: int


class AnalyzeKeywords(CompareKeywords, total=False):
    alpha: float
    epsilon: float | None
    pool_by: Names
    contrast: Names


class StabilityKeywords(CircuitKeywords, AnalyzeKeywords):
    pass


class ReproduceKeywords(_ModelKeywords, _MethodKeywords, total=False):
    data: str | Path | None
    seeds: int | None
    training_steps: int | None


class TrainKeywords(ClusterKeywords, total=False):
    k: Numbers
    m: Numbers
    heads: Numbers
    seed: Numbers
    p_open: float
    withhold_depths: Numbers
    withhold_distances: Numbers
    symbols: int
    periods: Numbers
    context: int
    layers: int
    d_head: int
    d_model: int | None
    norm: bool
    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    checkpoints: Numbers
    n: int
    target_gap: float
    device: str | None


@dataclass(frozen=True, kw_only=True)
class TrackOptions(Options):
    """The scoring options whose default differs from that of the other commands."""

    method: str = option("fisher", "How edges are scored.", choices=tuple(METHODS))


TRACK_OPTIONS = (TrackOptions, TaskOptions, ScoringOptions, HardwareOptions, ClusterOptions)


class TrackKeywords(PatchKeywords, ClusterKeywords, total=False):
    """Those of `circuit`, without the ones that let a model's own responses or scores decide what is scored."""

    method: str
    steps: int
    probes: int
    floor: str | Path | None
    ablation: str
    blocks: int
    forced: bool | None
    accuracy_n: int | None
    max_new_tokens: int | None
    layer_nodes: int | None


_MOST_GROUPS_ASKED = 64


@dataclass(frozen=True, kw_only=True)
class DiscoveryOptions(Options):
    """`n`, `method` and `metric` stand in for those of `ScoringOptions`, since their defaults differ."""

    groups: int | None = option(None, "Find this many groups. By default, as many as are distinct.", least=1)
    margin: float = option(AnalysisOptions.margin, "Groups are distinct if their dissociation D is surely above this.")
    alpha: float | None = option(None, "Also merge groups whose scores may be at least this alike.")
    top: int | None = option(
        None, "The edges in each group's circuit. By default, enough for a faithfulness of 0.8.", least=1
    )
    n: int | None = option(
        None, f"Use a file's first n rows. For a built-in task, n of each subtask (default {DEFAULT_N}).", least=1
    )
    method: str = option("fisher", "How edges are scored. The others are far noisier.", choices=tuple(METHODS))
    metric: str = option("kl", "What the scores are of.", choices=("kl", "logit-diff", "prob-diff"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.margin, Real) or not 0 < self.margin < 1:
            raise EdgewiseError(f"margin must lie strictly between 0 and 1, and is {self.margin!r}.")
        if self.alpha is not None and (not isinstance(self.alpha, Real) or not 0 < self.alpha <= 1):
            raise EdgewiseError(f"alpha must be above 0 and at most 1, and is {self.alpha!r}.")
        if self.groups and self.groups > _MOST_GROUPS_ASKED:
            raise EdgewiseError(f"groups can be at most {_MOST_GROUPS_ASKED}, and is {self.groups}.")


class DiscoverKeywords(HardwareKeywords, ClusterKeywords, total=False):
    groups: int | None
    margin: float
    alpha: float | None
    top: int | None
    n: int | None
    method: str
    metric: str
    column: Names | Mapping[str, str] | None
    digits: int | None
    partition: str | None
    shots: int | None
    prompting: str | None
    forced: bool | None
    operators: str | None
    max_length: int | None
    max_depth: int | None
    k: int | None
    m: int | None
    context: int | None
    steps: int
    probes: int
    floor: str | Path | None
    seed: int
    max_new_tokens: int | None
    unequal: str
    bos: bool
    chat: bool
    random_weights: bool
    layer_nodes: int | None


DISCOVERY_OPTIONS = (DiscoveryOptions, TaskOptions, ScoringOptions, HardwareOptions, ClusterOptions)
