"""The options of a training run, which are also its flags. The defaults are those of the Dyck post."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import chain, count, product, takewhile
from numbers import Integral
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.options import Options, option, split_options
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


class Sweep:
    """A training for each combination of the values of k, m, heads and seed. There may be only one.

    `grid` has the values of each of those options, and `axes` only the options that have several. `shared` has the
    arguments in which all the trainings agree.
    """

    def __init__(self, language: str, options: Mapping[str, Any]) -> None:
        refused = [name for name in options if name in _inapplicable(language)]
        if refused and language in _ONLY_FOR:
            raise EdgewiseError(f"The option {refused[0]} does not apply to {language}.")
        given = {name: _whole_numbers(name, options[name]) for name in SWEPT if name in options}
        if empty := [name for name, values in given.items() if not values]:
            raise EdgewiseError(f"{empty[0]} needs one value or more.")
        self.language = language
        self.axes = {name: values for name, values in given.items() if len(values) > 1}
        self.trainings: list[TrainingOptions] = []
        for values in product(*given.values()):
            chosen = dict(zip(given, values, strict=True))
            context = {"context": 6 * chosen["m"]} if "m" in self.axes else {}
            self.trainings += split_options({**context, **options, **chosen, "language": language}, TrainingOptions)

        first = self.trainings[0].arguments
        self.grid = {name: given.get(name, [first[name]]) for name in SWEPT if name in first}
        self.shared = {k: v for k, v in first.items() if all(other.arguments[k] == v for other in self.trainings)}

    def folder_name(self, training: TrainingOptions) -> str:
        return "-".join(f"{name}-{getattr(training, name)}" for name in self.grid)


def _inapplicable(language: str) -> list[str]:
    return [name for other, names in _ONLY_FOR.items() if other != language for name in names]


def _whole_numbers(name: str, given: Any) -> list[int]:
    values = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0 for value in values):
        raise EdgewiseError(f"{name} must be a whole number, 0 or more, or a list of them, not {given!r}.")
    return list(dict.fromkeys(map(int, values)))
