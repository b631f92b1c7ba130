"""The settings of an analysis. `--help` reads this module, so it imports nothing slow."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from edgewise.circuits.conventions import DEFAULT_TOP
from edgewise.errors import EdgewiseError

Labels = Mapping[str, Mapping[str, object]]
"""The labels of each subtask, by its name."""

SIMILARITIES = ("spearman", "spearman-abs", "pearson", "top-k")

LEVEL = 0.05
"""Every test is judged at this level, and every interval has the confidence 1 − LEVEL."""

COMPARED = ("similarity", "top", "margin", "seed")
"""The settings that apply to a comparison of runs."""


@dataclass(frozen=True)
class Analysis:
    alpha: float = field(default=0.6, metadata={"help": "Subtasks at least this similar belong to one family."})
    similarity: str | Callable[[Any, Any], float] = field(
        default="spearman", metadata={"help": f"How two circuits are compared: {', '.join(SIMILARITIES)}."}
    )
    top: int = field(
        default=DEFAULT_TOP,
        metadata={"help": "How many edges, by absolute score, count for top-k and for the shared core."},
    )
    margin: float = field(
        default=0.2, metadata={"help": "A pair is alike when its interval is within this share of its noise ceiling."}
    )
    epsilon: float | None = field(
        default=None, metadata={"help": "Test whether stability exceeds this value on every partition."}
    )
    pool_by: tuple[str, ...] = field(
        default=(), metadata={"help": "Labels that each give a coarser partition; by default every label does."}
    )
    contrast: tuple[str, ...] = field(
        default=(),
        metadata={"help": "Test these subtasks against the rest: a name, or label=value. Repeat it for more."},
    )
    seed: int = field(default=0, metadata={"help": "The seed of permutations, resamples and the t-SNE map."})

    def __post_init__(self) -> None:
        if not callable(self.similarity) and self.similarity not in SIMILARITIES:
            raise EdgewiseError(f"{self.similarity!r} is not a similarity. Choose one of {', '.join(SIMILARITIES)}.")
        if not -1 <= self.alpha <= 1:
            raise EdgewiseError(f"alpha must lie between -1 and 1, and is {self.alpha}.")
        if not isinstance(self.top, int) or self.top < 1:
            raise EdgewiseError(f"top must be a whole number of edges, at least 1, and is {self.top}.")
        if not 0 < self.margin < 1:
            raise EdgewiseError(f"margin must lie strictly between 0 and 1, and is {self.margin}.")
        if self.epsilon is not None and not (math.isfinite(self.epsilon) and self.epsilon > 0):
            raise EdgewiseError(f"epsilon must be a number above 0, and is {self.epsilon}.")
        for name in ("pool_by", "contrast"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**32:
            raise EdgewiseError(f"seed must be a whole number from 0 to 2**32 - 1, and is {self.seed}.")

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
        return [name for name, own in labels.items() if _keys(name, own) & set(self.contrast)]

    def check(self, labels: Labels) -> None:
        """Refuse settings that do not fit a task's subtasks."""
        self.pooling_labels(labels)
        for wanted in self.contrast:
            if not any(wanted in _keys(name, own) for name, own in labels.items()):
                raise EdgewiseError(f"No subtask has the name or the label=value {wanted!r} to contrast.")
        if len(self.contrasted(labels)) == len(labels):
            raise EdgewiseError("The contrast takes every subtask, and leaves none to test them against.")

    @property
    def similarity_name(self) -> str:
        if isinstance(self.similarity, str):
            return self.similarity
        return f"function {getattr(self.similarity, '__name__', type(self.similarity).__name__)}"


def _keys(name: str, labels: Mapping[str, object]) -> set[str]:
    return {name, *(f"{label}={value}" for label, value in labels.items())}


DEFAULT = Analysis()
