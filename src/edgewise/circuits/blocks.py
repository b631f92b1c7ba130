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

    @property
    def n(self) -> int:
        return int(self.counts.sum())

    def mean(self) -> NDArray[np.float64]:
        """The soft circuit: the mean over all examples."""
        return np.asarray(self.counts / self.n @ self.scores, dtype=np.float64)
