"""The settings of an analysis. `--help` reads this module, so it imports nothing slow."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from edgewise.circuits.conventions import DEFAULT_TOP
from edgewise.errors import EdgewiseError
from edgewise.options import Options, option

Labels = Mapping[str, Mapping[str, object]]
"""The labels of each subtask, by its name."""

SIMILARITIES = ("spearman", "spearman-abs", "pearson", "top-k")

LEVEL = 0.05
"""Every test is judged at this level, and every interval has the confidence 1 − LEVEL."""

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
