"""A figure with its uncertainty: standard errors, intervals, patches' recovery, and whether subtasks disagree.

Standard errors are the jackknife's, which leaves out one block of one subtask at a time.
Let θ_b be a figure without block b of B, and p_b that block's share of its subtask's examples. The deviations are

    d_b = √((1/p_b − 1) / B) · (θ_b − θ̄),        θ̄ = Σ (1 − p_b) θ_b / (B − 1),

and Σ d_b² is the variance due to that subtask. For equal blocks this is the usual (B − 1)/B · Σ (θ_b − θ̄)².
Subtasks are independent, so their variances add, with Welch and Satterthwaite's degrees of freedom.
A single block gives no error, and everything here is then NaN.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from math import comb, hypot
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtr, stdtrit

from edgewise.circuits.graph import Indices
from edgewise.circuits.soft import Blocks
from edgewise.records import IfPresent, Matrix, Number, Record

LEVEL = 0.05
"""Every test is judged at this level, and every interval has the confidence 1 − LEVEL."""
Floats = NDArray[np.float64]
ROUNDING = 1e-6
"""Similarities closer than this differ by float32 rounding alone."""
LEAST_GAP = 0.1


class Interval(Record):
    """A figure with its 95% confidence interval."""

    value: Number = None
    low: Number = None
    high: Number = None


class Estimate(Interval):
    error: Number = None  # the standard error


def leave_one_out(blocks: Blocks) -> Floats:
    """[block, edge]: the mean scores over all the other blocks."""
    weights = np.where(np.eye(len(blocks.counts), dtype=bool), 0, blocks.counts)
    totals = weights.sum(axis=1, keepdims=True)
    return np.asarray(weights @ blocks.scores.astype(np.float64) / np.where(totals > 0, totals, np.nan))


def deviations(figures: Floats, counts: Indices | Floats) -> Floats:
    """d_b, from θ_b. Both are [block, figure]."""
    shares = counts / counts.sum()
    centre = (1 - shares) @ figures / (len(shares) - 1 or np.nan)
    return np.asarray(np.sqrt((1 / shares - 1) / len(shares))[:, None] * (figures - centre))


class StandardError:
    """That of one figure, from each subtask's d_b."""

    def __init__(self, subtasks: Iterable[Floats]) -> None:
        parts = [(float(d @ d), len(d) - 1) for d in subtasks]
        variance = sum(part for part, _ in parts)
        self.size = math.sqrt(variance)
        self.df = 1 / sum((part / variance) ** 2 / df for part, df in parts) if variance > 0 else 1.0

    def interval(self, value: float, bounds: tuple[float, float] = (-np.inf, np.inf)) -> Estimate:
        if math.isnan(value + self.size):
            return Estimate(value=value)
        half_width = stdtrit(self.df, 1 - LEVEL / 2) * self.size
        low, high = max(value - half_width, bounds[0]), min(value + half_width, bounds[1])
        return Estimate(value=value, low=low, high=high, error=self.size)

    def p_above_zero(self, value: float) -> float:
        """The one-sided p-value of a difference between similarities, by Student's t."""
        return float(stdtr(self.df, -value / np.maximum(self.size, ROUNDING)))


def standard_errors(parts: Sequence[tuple[Floats, ArrayLike]]) -> tuple[Floats, Floats]:
    """The `size` and `df` of many `StandardError`s at once. A part is Σ d_b² of each figure, and the number of d_b."""
    variances = np.sum([squares for squares, _ in parts], axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        df = 1 / sum((squares / variances) ** 2 / np.subtract(count, 1) for squares, count in parts)
    return np.sqrt(variances), np.where(variances > 0, df, 1.0)


class Measured(NamedTuple):
    value: float
    error: float
    n: int
    """How many independent examples the standard error comes from. It is at least 2."""


def widest_disagreement(subtasks: Mapping[str, Measured]) -> tuple[str, str] | None:
    """Of the pairs that disagree, the one that is furthest apart, with the higher subtask first.

    Their mean would hide the answer. Two disagree if their gap is at least LEAST_GAP, and is beyond noise by Welch's
    t-test, with Bonferroni's correction for the number of pairs.
    """
    descending = sorted(subtasks, key=lambda name: -subtasks[name].value)
    gaps = {(a, b): subtasks[a].value - subtasks[b].value for a, b in combinations(descending, 2)}
    for a, b in sorted(gaps, key=lambda pair: -gaps[pair]):
        if gaps[a, b] >= LEAST_GAP and _welch_p(subtasks[a], subtasks[b]) * comb(len(subtasks), 2) <= LEVEL:
            return a, b
    return None


def _welch_p(a: Measured, b: Measured) -> float:
    if not (error := hypot(a.error, b.error)):
        return float(a.value == b.value)
    df = 1 / sum((each.error / error) ** 4 / (each.n - 1) for each in (a, b))
    return float(2 * stdtr(df, -abs(a.value - b.value) / error))


class Recovery(Record):
    """How much of the metric each patch brings back: 0 is the corrupted run, and 1 the clean run."""

    recovery: Matrix
    error: Matrix
    """The standard error of each recovery."""


class PatchedExample(Record):
    """One of the pairs. A long prompt is cut to the part around the first difference."""

    clean: str
    corrupted: str
    answer: str
    wrong_answer: str | None


class PatchingResult(Record):
    n: int
    """The number of pairs."""
    metric: IfPresent[str] = None
    """Its name, unless it was a Python function."""
    example: IfPresent[PatchedExample] = None
    clean: float
    """The mean metric of the clean run."""
    corrupted: float
    difference_error: Number
    """The standard error of `clean − corrupted`."""
    positions: list[int]
    """For each column of `stream`, its commonest position. The prompt's last token is at −1."""
    tokens: list[str]
    """For each column of `stream`, its commonest clean token."""
    parts: IfPresent[list[str]] = None
    """The columns' names, if the stream was patched a part of the prompt at a time rather than by position."""
    spans: IfPresent[list[str]] = None
    """If the stream was patched by position and the task has named spans, the span that each column is in."""
    stream: Recovery
    """[layer, column]: the residual stream, patched where each layer reads it."""
    heads: dict[str, Recovery]
    """[layer, head]: each head's output, patched at the `swap` and at the `prediction`."""
    nodes: IfPresent[list[list[str]]] = None
    """The names of the entries of `heads`, if any is a whole sublayer such as `s3`, rather than a head."""

    def node_name(self, layer: int, index: int) -> str:
        return self.nodes[layer][index] if self.nodes else f"a{layer}.h{index}"
