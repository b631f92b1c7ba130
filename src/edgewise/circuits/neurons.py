"""The names of a transformer's neurons. `m10.n5` is neuron 5 of the MLP `m10`, or expert 5 of a mixture.

A vector over neurons lists them MLP by MLP. Stored scores are in that order.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgewise.circuits.graph import Indices
from edgewise.errors import EdgewiseError


def parse_neuron(name: str) -> tuple[str, int] | None:
    """("m10", 5) for `m10.n5`, and None for any other kind of name."""
    found = re.fullmatch(r"(m[0-9]+)\.n(0|[1-9][0-9]{0,17})", name)
    return (found[1], int(found[2])) if found else None


def is_meant_as_neuron(name: str) -> bool:
    """Also for a mistake such as `m10.e5`, which `NeuronNames` can then refuse with the names that there are."""
    return bool(re.fullmatch(r"m[0-9*]+\.[^>]*", name))


@dataclass(frozen=True)
class NeuronNames:
    sizes: Mapping[str, int]
    """How many neurons each MLP has, in the order of computation."""

    def __len__(self) -> int:
        return sum(self.sizes.values())

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each MLP's neurons stand in a vector over neurons."""
        starts = list(accumulate(self.sizes.values(), initial=0))
        return dict(zip(self.sizes, map(slice, starts, starts[1:]), strict=True))

    def all(self) -> list[str]:
        return [f"{mlp}.n{number}" for mlp, size in self.sizes.items() for number in range(size)]

    def name(self, number: int) -> str:
        return next(f"{mlp}.n{number - span.start}" for mlp, span in self.spans.items() if number < span.stop)

    def numbers(self, names: Iterable[str]) -> Indices:
        """Their places in a vector over neurons."""
        return np.array(list(map(self._number, names)), dtype=np.int64)

    def _number(self, name: str) -> int:
        mlp, number = parse_neuron(name) or (name.partition(".")[0], len(self))
        if number < self.sizes.get(mlp, 0):
            return int(self.spans[mlp].start + number)
        if mlp in self.sizes:
            known = f"Those of {mlp} run from {mlp}.n0 to {mlp}.n{self.sizes[mlp] - 1}."
        else:
            known = f"They run from {self.name(0)} to {self.name(len(self) - 1)}." if self.sizes else "It has none."
        raise EdgewiseError(f"{name!r} is not a neuron of this model. {known}")


class NeuronScores(NamedTuple):
    names: NeuronNames
    values: NDArray[np.float64]
