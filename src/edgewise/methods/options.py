"""The options that decide the scores. `--help` reads this module, so it imports no PyTorch."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgewise.circuits.conventions import DIVERGENCES, METRICS
from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.soft import has_direction
from edgewise.errors import EdgewiseError
from edgewise.methods.table import METHODS, default_method
from edgewise.options import Options, option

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

    @property
    def node_key(self) -> list[str]:
        """Goes into the names of units that hold such scores, so that an earlier release's sums are never reused."""
        return ["whole nodes"] if self.scores_whole_nodes else []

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
