"""The trainings that a sweep is made of."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.options.commands import SWEPT, TrainingOptions
from edgewise.options.fields import Numbers, checked_value
from edgewise.tasks.builtin.sequences import BRACKETS, SYMBOLS


class Sweep:
    """A training for each combination of the values of k, m, heads and seed. There may be only one.

    `grid` has the values of each of those options, and `axes` only the options that have several. `shared` has the
    arguments in which all the trainings agree.
    """

    def __init__(self, language: str, options: Mapping[str, Any]) -> None:
        given = {name: _distinct(name, options[name]) for name in SWEPT if name in options}
        if empty := [name for name, values in given.items() if not values]:
            raise EdgewiseError(f"{empty[0]} needs one value or more.")
        self.language = language
        self.axes = {name: values for name, values in given.items() if len(values) > 1}
        self.trainings: list[TrainingOptions] = []
        for values in product(*given.values()):
            chosen = dict(zip(given, values, strict=True))
            context = {"context": 6 * chosen["m"]} if "m" in self.axes else {}
            self.trainings.append(TrainingOptions(**{**context, **options, **chosen, "language": language}))
        if max(each.k for each in self.trainings) > len(BRACKETS):
            raise EdgewiseError(f"k can be {len(BRACKETS)} at most.")
        if self.trainings[0].symbols > len(SYMBOLS):
            raise EdgewiseError(f"There can be {len(SYMBOLS)} symbols at most.")

        first = self.trainings[0].arguments
        self.grid = {name: given.get(name, [first[name]]) for name in SWEPT if name in first}
        self.shared = {k: v for k, v in first.items() if all(other.arguments[k] == v for other in self.trainings)}

    def folder_name(self, training: TrainingOptions) -> str:
        return "-".join(f"{name}-{getattr(training, name)}" for name in self.grid)


def _distinct(name: str, given: object) -> list[int]:
    return list(dict.fromkeys(checked_value(name, given, Numbers)))
