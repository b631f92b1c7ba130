"""The groups of options that several commands share: the task, its scoring, the analysis, and the machines.

The table of methods is here too, since it decides which options of scoring go together.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self

from pydantic import BeforeValidator, field_validator

from edgewise.errors import EdgewiseError
from edgewise.options.fields import Names, Options, as_flags, flag_of, format_numbers, option, parse_numbers
from edgewise.text import and_list

if TYPE_CHECKING:
    pass


if TYPE_CHECKING:
    from numpy.typing import NDArray

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_N = 32
DEFAULT_TOP = 200
DIVERGENCES = ("kl", "joint-kl")
METRICS = (*DIVERGENCES, "logit-diff", "prob-diff")
SIMILARITIES = ("spearman", "spearman-abs", "pearson", "top-k")
_MOST_MENDS = 3

FIRST = "To start with"
"""The heading of what a newcomer needs."""
OF_BUILT_INS = "Options of this task"
"""The heading of the options that only some built-in tasks take. They are in those tasks' own help."""

Metric = str | Callable[..., Any]
Labels = Mapping[str, Mapping[str, object]]
"""The labels of each subtask, by its name."""
AbsolutePath = Annotated[
    str | None,
    BeforeValidator(lambda path: str(Path(path).expanduser().resolve()) if isinstance(path, str | PathLike) else path),
]


def _of_built_ins(help: str, accepts: Any = None) -> Any:
    return option(None, help, heading=OF_BUILT_INS, accepts=accepts)


class TaskOptions(Options):
    """What the command line can change about a task. None leaves the task's default."""

    heading = "Task and prompts"

    by: Names | None = option(None, "A subtask for each value of this column. Repeatable.", heading=FIRST)
    column: Names | None = option(
        None,
        "Say which column is which, as in answer=gold. Repeatable.",
        heading=FIRST,
        accepts=str | Iterable[str] | Mapping[str, str] | None,
    )
    template: Names | None = option(None, 'The prompt, as in "A {subject} goes". Repeat it to compare wordings.')
    words: Names | None = option(
        None, "A class's word, as in 1=True. Repeatable.", accepts=str | Iterable[str] | Mapping[Any, str] | None
    )
    random_cells: int | None = option(None, "Split a file, or sports, into this many random subtasks.")
    shots: int | None = option(None, "How many solved problems go before each question.")
    prompting: str | None = option(None, "zero-shot, few-shot or chain-of-thought.")
    worked: AbsolutePath = option(None, "Take the shots from a BIG-Bench Hard prompt file.", accepts=str | Path | None)
    forced: bool | None = option(None, "An example is right if its answer beats its wrong answer.")
    digits: int | None = _of_built_ins("Operands have 1 up to this many digits (default 3, at most 8).")
    partition: str | None = _of_built_ins(
        "Addition: by digits (default) or carry. Dyck: by depth (default), distance or type. "
        "Induction: by repeated (default) or period."
    )
    operators: str | None = _of_built_ins("not, not-and or not-and-or (default).")
    max_length: int | None = _of_built_ins("The most words, parentheses aside (default 5, at most 9).")
    max_depth: int | None = _of_built_ins("The deepest nesting of parentheses (default 2, at most 6).")
    corruption: str | None = _of_built_ins("new-names (default), or swap the two names' roles, as MIB does.")
    k: int | None = _of_built_ins("The types of bracket. By default the checkpoint's, or 2.")
    m: int | None = _of_built_ins("The deepest nesting. By default the checkpoint's, or 8.")
    context: int | None = _of_built_ins("The most tokens in a prompt. By default the checkpoint's, or 64.")
    symbols: int | None = _of_built_ins("How many symbols there are. By default the checkpoint's, or 32.")
    periods: str | None = _of_built_ins(
        "As in 16 or 8-32. By default the checkpoint's, or half the context.", str | int | Iterable[int] | None
    )

    @field_validator("periods", mode="before")
    @classmethod
    def _as_the_flag_takes_them(cls, given: object) -> str | None:
        if given is None:
            return None
        values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        return format_numbers(sorted({*parse_numbers("periods", map(str, values))}))

    @field_validator("by", "column", "template", "words", mode="before")
    @classmethod
    def _as_names(cls, given: object) -> object:
        names = tuple(f"{role}={header}" for role, header in given.items()) if isinstance(given, Mapping) else given
        return names or None

    def refusals(self) -> Mapping[str, bool]:
        return {
            f"--by takes a column's name that is not empty, not {self.by!r}.": not all(map(str.strip, self.by or ())),
            "A template is given twice. Keep one.": len({*(self.template or ())}) < len(self.template or ()),
        }

    @property
    def stated(self) -> dict[str, Any]:
        """Those that are not left to the task."""
        return {name: value for name, value in self if value is not None}


class Edges(Protocol):
    """As much of a model's graph as the options need."""

    @property
    def n_edges(self) -> int: ...

    def edges_or_all(self, names: Names, /) -> "NDArray[Any]": ...


@dataclass(frozen=True)
class Method:
    """The code of `eap-ig` is in methods/eap_ig.py, and so on. methods/scoring.py says what such a file holds."""

    passes: Callable[["ScoringOptions", Edges], float]
    """Roughly how many forward passes one pair costs."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The options that only it takes, each with the end of the sentence "Only the method … "."""
    refusals: Callable[["ScoringOptions"], Mapping[str, bool]] = lambda options: {}
    """Why it cannot score, each reason with whether it applies to these options. `resolved` finds the mends."""
    needs_divergence: bool = False
    is_exact: bool = False

    def can_score(self, metric: Metric) -> bool:
        return metric in DIVERGENCES or not self.needs_divergence


METHODS = {
    "eap-ig": Method(
        passes=lambda options, graph: 1 + 2 * options.steps,
        options={"steps": "takes steps"},
        refusals=lambda options: {
            f"The method eap-ig integrates toward the corrupted run, so it has no {options.ablation} ablation.": (
                options.ablation != "corrupted"
            ),
            f"Under {options.metric}, eap-ig's scores are signed and far larger than the exact ones of `--refine`, so "
            "the two cannot stand in one circuit.": options.refine > 0 and options.metric in DIVERGENCES,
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
            "score would be zero.": options.metric in DIVERGENCES
        },
    ),
    "exact": Method(
        passes=lambda options, graph: len(options.edge_numbers(graph)) / 2,
        options={"edges": "scores chosen edges; the others give all at once"},
        is_exact=True,
    ),
}


def has_direction(method: str, metric: str) -> bool:
    """A divergence, and Fisher's estimate of it, is above zero whichever way an edge moves the prediction."""
    return not (metric in DIVERGENCES and method in ("fisher", "exact"))


class ScoringOptions(Options):
    """Everything, beside the task and the model, that decides the scores."""

    heading = "Scoring"

    n: int | None = option(None, f"Examples per subtask: {DEFAULT_N}, or the whole of a file.", ge=1, heading=FIRST)
    method: str | None = option(
        None, "How edges are scored. By default fisher under a KL divergence, else eap-ig.", choices=tuple(METHODS)
    )
    metric: Metric | None = option(None, "What scores measure. By default the task's own, or kl.", choices=METRICS)
    ablation: str = option("corrupted", "What an ablated edge gets.", choices=("corrupted", "zero", "mean"))
    patching: str = option(
        "noisy-to-clean",
        "How pairs are made. The second pads the model's own response.",
        choices=("noisy-to-clean", "clean-to-clean"),
    )
    steps: int = option(5, "Integration steps of eap-ig.", ge=1)
    probes: int = option(2, "Probes of fisher for each example.", ge=1)
    floor: AbsolutePath = option(None, "A file of ordinary text for fisher's floor.", accepts=str | Path | None)
    edges: Names = option((), "With the method exact, patch only this edge. Repeatable.")
    refine: int = option(0, "Make this many of the largest scores exact.", ge=0)
    neurons: bool = option(False, "Also score each MLP neuron, or each expert of a mixture.", heading="Evidence")
    samples: int = option(1, "Continuations that joint-kl samples.", ge=1)
    blocks: int = option(10, "Blocks per subtask, to judge noise by.", ge=1)
    seed: int = option(0, "The seed of examples, samples and statistics.", ge=0)
    examples: str = option("all", "Which to score.", choices=("all", "correct", "wrong"))
    accuracy_n: int | None = option(None, "Examples per subtask to grade: n, or 0 for none.", ge=0)
    max_new_tokens: int | None = option(None, "The longest response: the answer's, or 128 for free text.", ge=1)
    unequal: str = option("align", "For pairs of two lengths.", choices=("align", "skip", "error"))
    bos: bool = option(True, "Start each prompt with the tokenizer's BOS.")
    chat: bool = option(False, "Put each prompt in the model's chat template.")
    random_weights: bool = option(False, "Use untrained weights, as a control.")
    layer_nodes: int | None = option(None, "The most nodes in a layer of an MLP or a CNN.", ge=1)

    @field_validator("edges")
    @classmethod
    def _each_once(cls, edges: Names) -> Names:
        return tuple(dict.fromkeys(edges))

    def resolved(
        self,
        task_metric: Metric,
        given: Collection[str],
        taken: Collection[str] | None = None,
        unfit: Callable[[Self], Mapping[str, bool]] = lambda options: {},
    ) -> Self:
        """These options with both a method and a metric, or else a refusal with the smallest changes that work.

        `given` names the options that the user set, and `taken` those that the command has. `unfit` gives the
        command's own reasons to refuse. Each change is tried before it is offered, so it leads to no other refusal.
        """

        def reason(changes: Mapping[str, Any]) -> str | None:
            chosen = self.model_copy(update=changes)._with_defaults(task_metric, given, changes)
            return next((why for why, applies in {**chosen._conflicts(), **unfit(chosen)}.items() if applies), None)

        if (why := reason({})) is None:
            return self._with_defaults(task_metric, given)
        changes = [each for each in self._changes(given) if taken is None or each[0] in taken]
        for size in range(1, len(changes) + 1):
            tried = [dict(some) for some in combinations(changes, size)]
            if mends := [_as_advice(each) for each in tried if len(each) == size and not reason(each)]:
                raise EdgewiseError(f"{why} To mend this, {'; or '.join(mends[:_MOST_MENDS])}.")
        raise EdgewiseError(why)

    def _with_defaults(self, task_metric: Metric, given: Collection[str], left_out: Collection[str] = ()) -> Self:
        """An option that only one method takes chooses it, if it can score the metric. Otherwise the metric decides.

        The metric is the one that was asked for, or else the task's own if the method can score it, or else kl.
        """
        metric, chosen = self.metric or task_metric, {n for n in given if vars(self).get(n) and n not in left_out}
        implied = (name for name, each in METHODS.items() if each.can_score(metric) and chosen & each.options.keys())
        method = self.method or next(implied, "fisher" if metric in DIVERGENCES else "eap-ig")
        metric = self.metric or (task_metric if METHODS[method].can_score(task_metric) else "kl")
        return self.model_copy(update={"method": method, "metric": metric})

    def _conflicts(self) -> dict[str, bool]:
        method = METHODS[self.method_name]
        return {
            f"The method {self.method} estimates a KL divergence, so it cannot score {self.metric_name}.": (
                method.needs_divergence and self.metric not in DIVERGENCES
            ),
            **method.refusals(self),
            **{why: vars(self)[name] != self.own()[name].default for name, why in self._options_of_others.items()},
            f"The method {self.method} gives no estimate to refine.": self.refine > 0 and method.is_exact,
            f"Clean-to-clean patching scores the model's own response, which {self.metric} cannot.": (
                self.is_own_response and self.metric in METRICS and self.metric != "kl"
            ),
            "`--edges` patches only those edges, and so no neurons.": self.neurons and bool(self.edges),
            "Only the metric joint-kl takes samples.": self.samples > 1 and self.metric != "joint-kl",
        }

    def _changes(self, given: Collection[str]) -> Iterator[tuple[str, Any]]:
        """What advice may be made of, likeliest first. A method that patches every edge is slow, so it comes last."""
        yield from (("method", name) for name, method in METHODS.items() if not method.is_exact)
        yield from (("metric", name) for name in ("kl", "logit-diff", *(["joint-kl"] if self.samples > 1 else [])))
        limiting = ["ablation", "patching", "refine", "samples", "neurons"]
        limiting += [name for method in METHODS.values() for name in method.options]
        yield from ((name, self.own()[name].default) for name in limiting if name in given)
        yield from (("method", name) for name, method in METHODS.items() if method.is_exact)

    @property
    def _options_of_others(self) -> dict[str, str]:
        """The options that only other methods take, each with the reason to refuse it."""
        return {
            option: f"Only the method {name} {predicate}. This run's method is {self.method}."
            for name, method in METHODS.items()
            for option, predicate in method.options.items()
            if option not in METHODS[self.method_name].options
        }

    @property
    def is_own_response(self) -> bool:
        return self.patching == "clean-to-clean"

    @property
    def needs_corrupted(self) -> bool:
        """Whether an ablated edge gets its value from a corrupted prompt."""
        return self.ablation == "corrupted" and not self.is_own_response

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

    def passes(self, graph: Edges) -> float:
        """Roughly how many forward passes scoring one pair costs."""
        return METHODS[self.method_name].passes(self, graph)

    def edge_numbers(self, graph: Edges) -> "NDArray[Any]":
        """The edges that are scored."""
        return graph.edges_or_all(self.edges)

    def to_json(self) -> dict[str, Any]:
        """As a run's summary records them."""
        stated = {name: value for name, value in self if value or name not in ("layer_nodes", "neurons")}
        return stated | {"edges": list(self.edges), "metric": self.metric_name}

    def require_classifier_options(self) -> None:
        unfit = {
            "Clean-to-clean patching": self.is_own_response,
            "The metric joint-kl": self.metric == "joint-kl",
            **{f"The option {x}": vars(self)[x] for x in ("chat", "random_weights", "max_new_tokens", "neurons")},
        }
        if what := next((what for what, applies in unfit.items() if applies), None):
            raise EdgewiseError(f"{what} is for language models, and this is a classifier. Leave it out.")

    def identity(self) -> dict[str, Any]:
        """The options that make a run a different run. Stored runs hold this, so its keys must never change."""
        # Refined scores and the floor are stored beside the subtasks' own, so they can change within one run.
        # Stored runs hold `steps` and `edges` whatever their method.
        unused = {"n", "accuracy_n", "refine", "floor", *self._options_of_others} - {"steps", "edges"}
        return {key: value for key, value in self.to_json().items() if key not in unused}


def _as_advice(changes: Mapping[str, Any]) -> str:
    chosen = {name: value for name, value in changes.items() if name in ("method", "metric")}
    left_out = [f"`{flag_of(name)}`" for name in changes if name not in chosen]
    steps = [f"give `{' '.join(as_flags(chosen))}`"] if chosen else []
    return " and ".join([*steps, *([f"leave out {and_list(left_out)}"] if left_out else [])])


class AnalysisOptions(Options):
    heading = "Statistics"

    margin: float = option(0.3, "Two subtasks are different if their dissociation D is surely above this.", gt=0, lt=1)
    alpha: float = option(0.6, "Scores this alike make one family.", ge=-1, le=1)
    similarity: str | Callable[[Any, Any], float] = option(
        "spearman", "How two circuits are compared.", choices=SIMILARITIES
    )
    top: int = option(DEFAULT_TOP, "The edges in a hard circuit, or in top-k.", ge=1)
    epsilon: float | None = option(None, "Test whether stability exceeds this on every partition.", gt=0)
    pool_by: Names = option((), "Pool subtasks by this label, not by each. Repeatable.")
    contrast: Names = option((), "Test NAME or LABEL=VALUE against the rest. Repeatable.")
    seed: int = option(0, "The seed of permutations, resamples and the t-SNE map.", ge=0, lt=2**32)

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


class ComparisonOptions(AnalysisOptions):
    """A comparison of runs has no knockouts, so its margin is one of likeness."""

    margin: float = option(
        0.2,
        "The largest gap between scores that counts as small, as a share of the noise ceiling or of shared.",
        gt=0,
        lt=1,
    )


def _contrast_keys(name: str, labels: Labels) -> set[str]:
    return {name, *(f"{label}={value}" for label, value in labels[name].items())}


DEFAULT = AnalysisOptions()


class HardwareOptions(Options):
    """Where and how the model runs."""

    heading = "Machines"

    device: str | None = option(None, "As in cpu or cuda:1. By default CUDA, MPS or the CPU.", is_stored=False)
    device_map: str | None = option(
        None, "Split over the GPUs.", choices=("auto", "balanced", "sequential"), is_stored=False
    )
    dtype: str | None = option(
        None,
        "The precision. By default float32; on CUDA, bfloat16 where safe.",
        choices=("float32", "bfloat16", "float16", "float64"),
    )
    batch_tokens: int | None = option(None, "Tokens in a batch: 512, or on CUDA, what fits.", ge=1, is_stored=False)


class WorkerOptions(Options):
    """Which processes do the work. By default, this one."""

    heading = "Machines"

    workers: int | None = option(None, "Start this many Dask workers here, one for each GPU.", ge=1, is_stored=False)
    scheduler: str | None = option(None, "Send the work to the Dask scheduler at this address.", is_stored=False)

    def refusals(self) -> Mapping[str, bool]:
        return {
            "Give workers to start on this machine, or a scheduler that has its own, not both.": bool(
                self.workers and self.scheduler
            ),
            "scheduler is an address, such as tcp://127.0.0.1:8786, not ''.": self.scheduler == "",
        }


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
