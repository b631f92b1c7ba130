"""The groups of options that several commands share: the task, its scoring, the analysis, and the machines."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgewise.circuits import DEFAULT_TOP, DIVERGENCES, METRICS
from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.soft import has_direction
from edgewise.errors import EdgewiseError
from edgewise.options.fields import Options, format_numbers, option, parse_numbers
from edgewise.tasks.files.headers import ROLES, TEXT_ANSWERS, TOKEN_ID_ANSWERS, Rank, suggested_role


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    """What the command line can change about a task. None leaves the task's default."""

    column: tuple[str, ...] | None = option(
        None, "Files: read a column under another header, as in answer=gold. Repeatable."
    )
    by: tuple[str, ...] | None = option(None, "Files: a subtask for each value of this column. Repeat it for a grid.")
    random_cells: int | None = option(None, "Files and sports: split the problems into this many random subtasks.")
    digits: int | None = option(None, "Addition: operands have 1 up to this many digits (default 3, at most 8).")
    partition: str | None = option(
        None,
        "Addition: by digits (default) or carry. Dyck: depth (default), distance, type. "
        "Induction: repeated (default) or period.",
    )
    shots: int | None = option(None, "How many solved problems go before each question.")
    prompting: str | None = option(None, "The prompt's style: zero-shot, few-shot or chain-of-thought.")
    worked: str | None = option(
        None, "A BIG-Bench Hard chain-of-thought prompt file, to take the shots from.", is_path=True
    )
    forced: bool | None = option(None, "Count an example as right if its answer is likelier than its wrong answer.")
    operators: str | None = option(None, "Boolean: not, not-and or not-and-or (default).")
    max_length: int | None = option(None, "Boolean: the most words, parentheses aside (default 5, at most 9).")
    max_depth: int | None = option(None, "Boolean: the deepest nesting of parentheses (default 2, at most 6).")
    corruption: str | None = option(None, "IOI: new-names (default), or swap the two names' roles, as MIB does.")
    k: int | None = option(None, "Dyck: the types of bracket. By default the checkpoint's, or 2.")
    m: int | None = option(None, "Dyck: the deepest nesting. By default the checkpoint's, or 8.")
    context: int | None = option(
        None, "Dyck, induction: the most tokens in a prompt. By default the checkpoint's, or 64."
    )
    symbols: int | None = option(None, "Induction: how many symbols there are. By default the checkpoint's, or 32.")
    periods: str | None = option(None, "Induction: as in 16 or 8-32. By default the checkpoint's, or half the context.")

    def __post_init__(self) -> None:
        if self.periods is not None:
            object.__setattr__(self, "periods", _periods(self.periods))
        super().__post_init__()
        if self.column is not None:
            object.__setattr__(self, "column", _column_choices(self.column) or None)
        if self.worked is not None:
            object.__setattr__(self, "worked", str(Path(self.worked).expanduser().resolve()))
        if self.by is not None:
            object.__setattr__(self, "by", _strings("by", self.by) or None)
        ways = {"--by": self.by, "--random-cells": self.random_cells}
        ways["--column subtask"] = tuple(c for c in self.column or () if c.startswith("subtask=")) or None
        if len(given := [flag for flag, value in ways.items() if value is not None]) > 1:
            raise EdgewiseError(f"{given[0]} and {given[1]} each give the subtasks. Keep one.")


def _column_choices(column: object) -> tuple[str, ...]:
    if isinstance(column, Mapping):
        column = [f"{role}={header}" for role, header in column.items()]
    chosen: dict[str, str] = {}
    for choice in _strings("column", column):
        name, _, header = choice.partition("=")
        role, rank = suggested_role(name)
        if rank > Rank.SYNONYM or not header.strip():
            raise EdgewiseError(
                f"--column takes NAME=HEADER, as in answer=gold, not {choice!r}. NAME is one of {', '.join(ROLES)}."
            )
        if chosen.setdefault(role, header) != header:
            raise EdgewiseError(f"--column gives {role} two headers, {chosen[role]!r} and {header!r}. Keep one.")
    if chosen.keys() & TEXT_ANSWERS and chosen.keys() & TOKEN_ID_ANSWERS:
        raise EdgewiseError("--column names answers both as text and as token ids. Keep one kind.")
    return tuple(f"{role}={header}" for role, header in chosen.items())


def _periods(given: object) -> str | None:
    """Python may give a number or a list of them. They are recorded as the flag takes them."""
    values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return format_numbers(sorted({*parse_numbers("periods", map(str, values))}))


def _strings(name: str, value: object) -> tuple[str, ...]:
    values = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(text, str) and text.strip() for text in values):
        raise EdgewiseError(f"--{name} takes a string that is not empty, or a list of them, not {value!r}.")
    return tuple(map(str, values))


@dataclass(frozen=True)
class Method:
    """The code of `eap-ig` is in eap_ig.py, and so on. scoring.py says what such a file holds."""

    passes: Callable[["ScoringOptions", Graph], float]
    """Roughly how many forward passes one pair costs."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The options that only it takes, each with the end of the sentence "Only the method … "."""
    refusals: Callable[["ScoringOptions"], Mapping[str, bool]] = lambda options: {}
    """Error messages, each with whether it applies to these options."""
    needs_divergence: bool = False
    is_exact: bool = False

    def can_score(self, metric: str | Callable[..., Any]) -> bool:
        return metric in DIVERGENCES or not self.needs_divergence


METHODS = {
    "eap-ig": Method(
        passes=lambda options, graph: 1 + 2 * options.steps,
        options={"steps": "takes steps"},
        refusals=lambda options: {
            f"The method eap-ig integrates toward the corrupted run, so it has no {options.ablation} ablation. "
            "Use the method eap, fisher or exact.": options.ablation != "corrupted",
            f"Under {options.metric}, eap-ig's scores are signed and far larger than exact ones, so the two cannot "
            "stand in one circuit. Use `refine` with the method fisher.": (
                options.refine > 0 and options.metric in DIVERGENCES
            ),
        },
    ),
    "fisher": Method(
        passes=lambda options, graph: 2 + 2 * options.probes,
        options={"probes": "takes probes", "floor": "has a floor"},
        needs_divergence=True,
    ),
    "eap": Method(
        passes=lambda options, graph: 4,
        refusals=lambda options: {
            f"The method eap cannot score {options.metric}: a KL divergence has no gradient on the clean run, so every "
            "score would be zero. Use the method eap-ig or fisher, or the metric logit-diff.": (
                options.metric in DIVERGENCES
            )
        },
    ),
    "exact": Method(
        passes=lambda options, graph: len(options.edge_numbers(graph)) / 2,
        options={"edges": "scores chosen edges; the others give all at once"},
        is_exact=True,
    ),
}


def default_method(metric: str | Callable[..., Any], given: Collection[str]) -> str:
    """The method that takes one of the `given` options, if it can score the metric. Otherwise the metric decides."""
    for name, method in METHODS.items():
        if method.can_score(metric) and any(option in given for option in method.options):
            return name
    return "fisher" if metric in DIVERGENCES else "eap-ig"


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(Options):
    """Which processes do the work. By default, this one."""

    workers: int | None = option(None, "Start this many Dask workers on this machine, one for each GPU.", least=1)
    scheduler: str | None = option(None, "Send the work to the Dask scheduler at this address.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers and self.scheduler:
            raise EdgewiseError("Give workers to start on this machine, or a scheduler that has its own, not both.")
        if self.scheduler == "":
            raise EdgewiseError(f"scheduler is an address, such as tcp://127.0.0.1:8786, not {self.scheduler!r}.")


DEFAULT_N = 32


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(Options):
    """Everything, beside the task and the model, that decides the scores."""

    n: int | None = option(None, f"Examples per subtask. By default {DEFAULT_N}, or the whole of a file.", least=1)
    method: str | None = option(
        None,
        "How edges are scored. By default fisher under kl and joint-kl, and eap-ig under the others or with --steps.",
        choices=tuple(METHODS),
    )
    steps: int = option(5, "Integration steps of eap-ig.", least=1)
    probes: int = option(2, "Random probes of fisher for each example. Each costs a backward pass.", least=1)
    refine: int = option(0, "Replace this many of the largest scores with exact ones.", least=0)
    floor: str | None = option(
        None, "For fisher: a file of ordinary text for the floor, in place of the shipped one.", is_path=True
    )
    metric: str | Callable[..., Any] | None = option(
        None,
        "By default the task's own, or kl; for --method fisher, kl; for `patch`, logit-diff in place of kl.",
        choices=METRICS,
        or_function=True,
    )
    ablation: str = option("corrupted", "What an ablated edge is given.", choices=("corrupted", "zero", "mean"))
    patching: str = option(
        "noisy-to-clean",
        "Corrupt with another problem, or replace the model's own response with padding.",
        choices=("noisy-to-clean", "clean-to-clean"),
    )
    edges: tuple[str, ...] = option((), "With the method exact: patch only this edge. Repeat it for more.")
    samples: int = option(1, "Continuations that joint-kl samples for each example.", least=1)
    blocks: int = option(10, "Disjoint blocks of examples per subtask, from which noise is judged.", least=1)
    seed: int = option(0, "The seed of examples, samples and statistics.", least=0)
    examples: str = option(
        "all", "Which examples to score, by the model's answer.", choices=("all", "correct", "wrong")
    )
    accuracy_n: int | None = option(None, "Examples per subtask for accuracy; 0 for none. By default n.", least=0)
    max_new_tokens: int | None = option(
        None, "The longest response. By default 128 for reasoning, chat or clean-to-clean, else the answer's.", least=1
    )
    unequal: str = option("align", "What to do with a pair of unequal lengths.", choices=("align", "skip", "error"))
    bos: bool = option(True, "Start with the token that the tokenizer puts first, or else with its BOS.")
    chat: bool = option(False, "Send each prompt as a user's turn, in the model's chat template.")
    random_weights: bool = option(False, "Use untrained weights, to see what the architecture alone gives.")
    layer_nodes: int | None = option(
        None,
        "MLPs and CNNs: join a layer's channels into at most this many nodes. By default each is a node, or past a "
        "million edges, a layer has 32.",
        least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "edges", tuple(dict.fromkeys(self.edges)))
        if self.floor is not None:
            object.__setattr__(self, "floor", str(Path(self.floor).expanduser().resolve()))
        of_method = self._refusals_of_method() if self.method else {}
        for message, applies in (of_method | self._refusals()).items():
            if applies:
                raise EdgewiseError(message)

    def _refusals(self) -> dict[str, bool]:
        return {
            f"Clean-to-clean patching scores the model's own response, which {self.metric} cannot. Use kl.": (
                self.is_own_response and self.metric in METRICS and self.metric != "kl"
            ),
            "Only the metric joint-kl takes samples.": self.samples > 1 and self.metric not in (None, "joint-kl"),
        }

    def _refusals_of_method(self) -> dict[str, bool]:
        method, is_divergence = METHODS[self.method_name], self.metric in (None, *DIVERGENCES)
        others = self._options_of_others
        return {
            f"The method {self.method} estimates a KL divergence, so it cannot score {self.metric_name}. Use the "
            "method eap-ig for that, or the metric kl.": method.needs_divergence and not is_divergence,
            **method.refusals(self),
            **{message: vars(self)[name] != getattr(ScoringOptions, name) for name, message in others.items()},
            f"The method {self.method} gives no estimate to refine.": self.refine > 0 and method.is_exact,
        }

    @property
    def _options_of_others(self) -> dict[str, str]:
        """The options that only other methods take, each with its error message."""
        return {
            option: f"Only the method {name} {predicate}. This run's method is {self.method}, so leave `--{option}` "
            f"out, or give `--method {name}`{', which scores a KL divergence' if method.needs_divergence else ''}."
            for name, method in METHODS.items()
            for option, predicate in method.options.items()
            if option not in METHODS[self.method_name].options
        }

    @property
    def is_own_response(self) -> bool:
        return self.patching == "clean-to-clean"

    @property
    def method_name(self) -> str:
        assert self.method is not None, "`resolved` chooses the method, once the task's metric is known."
        return self.method

    @property
    def metric_name(self) -> str:
        metric = self.metric
        return f"function {getattr(metric, '__name__', type(metric).__name__)}" if callable(metric) else str(metric)

    @property
    def is_reusable(self) -> bool:
        """Whether stored results can be reused. A metric that is a function may have changed under its name."""
        return not callable(self.metric)

    @property
    def is_exact(self) -> bool:
        """Whether the method patches each edge, rather than estimating what that would do."""
        return METHODS[self.method_name].is_exact

    @property
    def has_floor(self) -> bool:
        """Whether the method's scores are compared with those of ordinary text, and keep profiles for that."""
        return "floor" in METHODS[self.method_name].options

    @property
    def scores_whole_nodes(self) -> bool:
        """Whether each node is scored by itself, because its edges' scores have no sign and so cannot cancel."""
        return not (has_direction(self.method_name, self.metric_name) or self.edges)

    def resolved(self, task_metric: str | Callable[..., Any], given: Collection[str]) -> "ScoringOptions":
        """These options with both a method and a metric. `given` names the options that the user set.

        The metric is the one that was asked for, or else the task's own if the method can score it, or else kl.
        """
        chosen = [name for name in given if vars(self).get(name)]
        method = self.method or default_method(self.metric or task_metric, chosen)
        metric = self.metric or (task_metric if METHODS[method].can_score(task_metric) else "kl")
        return replace(self, method=method, metric=metric)

    def passes(self, graph: Graph) -> float:
        """Roughly how many forward passes scoring one pair costs."""
        return METHODS[self.method_name].passes(self, graph)

    def edge_numbers(self, graph: Graph) -> Indices:
        """The edges that are scored."""
        return graph.edge_numbers(self.edges) if self.edges else np.arange(graph.n_edges)

    def to_json(self) -> dict[str, Any]:
        """As a run's summary records them."""
        stated = {name: value for name, value in vars(self).items() if value or name != "layer_nodes"}
        return stated | {"edges": list(self.edges), "metric": self.metric_name}

    def require_classifier_options(self) -> None:
        unfit = {
            "Clean-to-clean patching": self.is_own_response,
            "The metric joint-kl": self.metric == "joint-kl",
            **{f"The option {name}": vars(self)[name] for name in ("chat", "random_weights", "max_new_tokens")},
        }
        if what := next((what for what, applies in unfit.items() if applies), None):
            raise EdgewiseError(f"{what} is for language models, and this is a classifier. Leave it out.")

    def identity(self) -> dict[str, Any]:
        """The options that make a run a different run. Stored runs hold this, so its keys must never change."""
        # Refined scores and the floor are stored beside the subtasks' own, so they can change within one run.
        # Stored runs hold `steps` and `edges` whatever their method.
        unused = {"n", "accuracy_n", "refine", "floor", *self._options_of_others} - {"steps", "edges"}
        return {key: value for key, value in self.to_json().items() if key not in unused}


Labels = Mapping[str, Mapping[str, object]]
"""The labels of each subtask, by its name."""

SIMILARITIES = ("spearman", "spearman-abs", "pearson", "top-k")


COMPARED = ("similarity", "top", "margin", "seed")
"""The settings that apply to a comparison of runs."""


@dataclass(frozen=True)
class AnalysisOptions(Options):
    alpha: float = option(0.6, "Subtasks whose scores are at least this alike are one family. Under fisher, by shared.")
    similarity: str | Callable[[Any, Any], float] = option(
        "spearman", "How two circuits are compared.", choices=SIMILARITIES, or_function=True
    )
    top: int = option(
        DEFAULT_TOP, "How many edges, by absolute score, count for top-k and for the shared core.", least=1
    )
    margin: float = option(0.3, "Two subtasks are different if their dissociation D is surely above this.")
    epsilon: float | None = option(None, "Test whether stability exceeds this value on every partition.")
    pool_by: tuple[str, ...] = option((), "Labels that each give a coarser partition; by default every label does.")
    contrast: tuple[str, ...] = option(
        (), "Test these subtasks against the rest: a name, or label=value. Repeat it for more."
    )
    seed: int = option(0, "The seed of permutations, resamples and the t-SNE map.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not -1 <= self.alpha <= 1:
            raise EdgewiseError(f"alpha must lie between -1 and 1, and is {self.alpha}.")
        if not 0 < self.margin < 1:
            raise EdgewiseError(f"margin must lie strictly between 0 and 1, and is {self.margin}.")
        if self.epsilon is not None and not (math.isfinite(self.epsilon) and self.epsilon > 0):
            raise EdgewiseError(f"epsilon must be a number above 0, and is {self.epsilon}.")
        if self.seed >= 2**32:
            raise EdgewiseError(f"seed must be below 2**32, and is {self.seed}.")

    def pooling_labels(self, labels: Labels) -> list[str]:
        """The labels to pool these subtasks by."""
        first, *others = labels.values()
        shared = [label for label in first if all(label in other for other in others)]
        for label in self.pool_by:
            if label not in shared:
                offer = f"Every subtask has {', '.join(shared)}." if shared else "The subtasks share no label."
                raise EdgewiseError(f"Cannot pool by {label!r}. {offer}")
        return list(dict.fromkeys(self.pool_by)) or shared

    def contrasted(self, labels: Labels) -> list[str]:
        """The names of the subtasks that are tested against the rest."""
        return [name for name in labels if _contrast_keys(name, labels) & set(self.contrast)]

    def check(self, labels: Labels) -> None:
        """Refuse settings that do not fit a task's subtasks."""
        self.pooling_labels(labels)
        for wanted in self.contrast:
            if not any(wanted in _contrast_keys(name, labels) for name in labels):
                raise EdgewiseError(f"No subtask has the name or the label=value {wanted!r} to contrast.")
        if len(self.contrasted(labels)) == len(labels):
            raise EdgewiseError("The contrast takes every subtask, and leaves none to test them against.")

    @property
    def similarity_name(self) -> str:
        if isinstance(self.similarity, str):
            return self.similarity
        return f"function {getattr(self.similarity, '__name__', type(self.similarity).__name__)}"


@dataclass(frozen=True)
class ComparisonOptions(AnalysisOptions):
    """A comparison of runs has no knockouts, so its margin is one of likeness."""

    margin: float = option(
        0.2, "The largest gap between scores that counts as small, as a share of the noise ceiling or of shared."
    )


def _contrast_keys(name: str, labels: Labels) -> set[str]:
    return {name, *(f"{label}={value}" for label, value in labels[name].items())}


DEFAULT = AnalysisOptions()


DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


@dataclass(frozen=True, kw_only=True)
class HardwareOptions(Options):
    """Where and how the model runs."""

    device: str | None = option(None, "Such as cpu or cuda:1. By default CUDA, else MPS, else the CPU.")
    device_map: str | None = option(
        None, "Split the model's layers over the GPUs.", choices=("auto", "balanced", "sequential")
    )
    dtype: str | None = option(
        None,
        "By default float32; on CUDA, bfloat16 where that is safe.",
        choices=("float32", "bfloat16", "float16", "float64"),
    )
    batch_tokens: int | None = option(
        None, "Tokens in a batch; fewer take less memory. By default 512, or on CUDA, what fits.", least=1
    )


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """All that a process needs in order to load the model and score with it."""

    source: Any
    """A hub name, a folder, or a Hugging Face model in memory. So is the tokenizer, or None for the model's own."""
    tokenizer: Any
    scoring: ScoringOptions
    hardware: HardwareOptions
    precise: bool = False
    """Whether single edges or activations will be patched. Their effects are too small for 16 bits."""
    sample: str | None = None
    """The name of one of the task's images or tensors, which shows a plain network's input shape."""
    drawn_in: str | None = None
    """The dtype in which random weights are drawn, if they then run in another."""

    @property
    def is_named(self) -> bool:
        return isinstance(self.source, str | Path)
