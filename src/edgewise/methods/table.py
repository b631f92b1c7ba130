"""The table of methods. `--help` reads it, so it imports no PyTorch: a method's file is imported when it first runs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgewise.circuits.conventions import DIVERGENCES
from edgewise.circuits.graph import Graph

if TYPE_CHECKING:
    from edgewise.methods.options import ScoringOptions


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


def score_function(method: str) -> Callable[..., Any]:
    return import_module(f"edgewise.methods.{method.replace('-', '_')}").score
