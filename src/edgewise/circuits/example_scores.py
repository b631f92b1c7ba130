"""What is kept of single examples' scores. All of them would take 29 GB for 10,000 examples on 720,000 edges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise.circuits.graph import Indices


@dataclass(frozen=True, eq=False)
class ExampleScores:
    """A row for each of some examples of one subtask."""

    indices: Indices
    """[example]: its number in the subtask, in rising order."""
    totals: NDArray[np.float32]
    """[example, source]: each source's score. Where edges were chosen, [example, edge]."""
    sketches: NDArray[np.float16] | None = None
    """[example, bucket]: a sketch of its profile. The product of two is about that of the two profiles."""
    texts: Sequence[Sequence[str]] = ()
    """The prompt and the answer of each, once they are known."""

    @staticmethod
    def from_tensors(tensors: Mapping[str, NDArray[Any]], texts: Sequence[Sequence[str]] = ()) -> "ExampleScores":
        return ExampleScores(tensors["indices"], tensors["totals"], tensors.get("sketches"), texts)

    def tensors(self) -> dict[str, NDArray[Any]]:
        sketches = {} if self.sketches is None else {"sketches": self.sketches}
        return {"indices": self.indices, "totals": self.totals, **sketches}

    @staticmethod
    def joined(parts: Sequence["ExampleScores"]) -> "ExampleScores":
        """The rows of one or more parts, in the order that they are given."""
        tensors = [part.tensors() for part in parts]
        shared = {
            name: np.concatenate([each[name] for each in tensors]) for name in set.intersection(*map(set, tensors))
        }
        return ExampleScores.from_tensors(shared, [text for part in parts for text in part.texts])
