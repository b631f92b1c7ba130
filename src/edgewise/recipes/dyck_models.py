"""The Dyck post's models and two more, with varying periods and with distances withheld, and their figures by seed."""

import math
import re
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from edgewise.store.formation import TrainingSummary

POST_STEPS = 5000
MAIN = "Dyck-2, 3 heads"
HEAD_COUNTS = (2, 3, 4, 5, 6)
DEPTHS = (8, 16, 32)
_GAP_WINDOW = 500  # steps
_SWEEP = {"steps": 8000, "checkpoints": (100, 300, 1000, 3000, 5000)}

GROUPS: dict[str, dict[str, Any]] = {
    MAIN: {},
    "Dyck-2, 2 heads": {"heads": 2, "steps": 20_000},
    "Dyck-3, 3 heads": {"k": 3},
    "Dyck-1, 2 heads": {"k": 1, "heads": 2},
    "Dyck-1, 3 heads": {"k": 1},
    "induction, one period": {"language": "induction"},
    "induction, periods 8-32": {"language": "induction", "periods": range(8, 33)},
    "distances 9-15 withheld": {"withhold_distances": range(9, 16)},
    **{f"sweep, {heads} heads": {"heads": heads, **_SWEEP} for heads in HEAD_COUNTS},
    **{f"sweep, m = {m}": {"m": m, "context": 6 * m, **_SWEEP} for m in DEPTHS},
}
"""Each is trained with several seeds, with these changes to the defaults of `TrainingOptions`."""

QUICK: dict[str, Any] = {"steps": 300, "batch_size": 32, "checkpoints": (0, 100), "n": 10}


def folder_name(group: str, seed: int) -> str:
    return re.sub(r"\W+", "-", f"{group.lower()} seed {seed}")


class Seeds:
    """One model as several seeds trained it, at the last checkpoint up to `step`. An array's first axis is the seed."""

    def __init__(self, summaries: Sequence[TrainingSummary], step: float = math.inf) -> None:
        self.summaries = summaries
        self.checkpoints = [[c for c in summary.checkpoints if c.step <= step][-1] for summary in summaries]

    def at(self, step: int) -> "Seeds":
        return Seeds(self.summaries, step)

    @property
    def gap(self) -> np.ndarray:
        """The median over the last 500 steps, since the gap wavers under a constant learning rate."""
        curves = zip(self.summaries, self.checkpoints, strict=True)
        return np.array([median(p.gap for p in s.curve if c.step - _GAP_WINDOW < p.step <= c.step) for s, c in curves])

    def figure(self, name: str) -> np.ndarray:
        return np.array([getattr(checkpoint, name) for checkpoint in self.checkpoints], dtype=float)

    def layers(self, name: str) -> np.ndarray:
        """[seed, layer]"""
        return np.array([getattr(checkpoint.layers, name) for checkpoint in self.checkpoints], dtype=float)

    def heads(self, score: str) -> np.ndarray:
        """[seed, layer, head]"""
        return np.array([checkpoint.heads[score] for checkpoint in self.checkpoints], dtype=float)

    def recovery(self, place: str) -> np.ndarray:
        """[seed, layer, position] for the `stream`, and [seed, layer, head] at the `swap` or the `prediction`."""
        results = [summary.patching for summary in self.summaries if summary.patching]
        return np.array([(r.stream if place == "stream" else r.heads[place]).recovery for r in results], dtype=float)
