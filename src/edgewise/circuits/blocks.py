"""A subtask's scores, kept per block of examples."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Blocks:
    """The mean scores of disjoint, independent blocks of examples. No block is empty."""

    scores: NDArray[np.float32]
    """[block, edge]"""
    counts: NDArray[np.int64]
    """[block]: how many examples each mean is over."""

    @staticmethod
    def from_sums(sums: NDArray[np.floating], counts: NDArray[np.int64], samples: int = 1) -> "Blocks":
        """`counts` are of pairs, of which an example gives `samples`. Blocks with none are left out."""
        filled = counts > 0
        return Blocks((sums[filled] / counts[filled, None]).astype(np.float32), counts[filled] // samples)

    @property
    def n(self) -> int:
        return int(self.counts.sum())

    def mean(self) -> NDArray[np.float64]:
        """The soft circuit: the mean over all examples."""
        return np.asarray(self.counts / self.n @ self.scores, dtype=np.float64)
