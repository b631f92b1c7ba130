"""Accuracy: its confidence interval, its decay within a family, and Mantel's test of its link to the circuits.

There are two accuracies: of the model's own reply, and *forced*, of the answer against the wrong answer.

Where a subtask's accuracy is under 50% and its forced accuracy is 75% or more, its knockouts go by the forced one.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import permutations
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import squareform
from scipy.special import ndtri

from edgewise.errors import EdgewiseError
from edgewise.progress import steps
from edgewise.stats.estimates import LEVEL, Floats, Interval
from edgewise.stats.results import DECAY_BASE, Decay, FamilyFit, Mantel, MantelTests
from edgewise.stats.significance import with_shuffles
from edgewise.stats.subtasks import Subtasks

_ABLE, _ABLE_IF_FORCED = 0.5, 0.75  # each is halfway from guessing to being always right

DECAY_PARAMETERS = 3
FEWEST_POINTS = 5
LARGEST_EXPONENT = 600  # exp() overflows a little beyond this
FEWEST_MANTEL_SUBTASKS = 4  # three subtasks have six orders, so p could not fall below 1/6
MANTEL_PERMUTATIONS = 4_999
NEGLIGIBLE = 1e-9


def share_true(grades: Iterable[bool | None]) -> float | None:
    """Of those that are known."""
    known = [grade for grade in grades if grade is not None]
    return fmean(known) if known else None


def only_forced_shows_skill(accuracy: float | None, forced_accuracy: float | None) -> bool:
    """As in subject-verb agreement, where the model prefers the right verb but has many good words to reply with."""
    return (accuracy or 0) < _ABLE and (forced_accuracy or 0) >= _ABLE_IF_FORCED


def wilson(share: float | None, n: float | None) -> Interval:
    """Wilson's interval. SciPy's takes whole counts only, and a weighted mean has a fractional effective `n`."""
    if share is None or not n:
        return Interval()
    z = float(ndtri(1 - LEVEL / 2))
    centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
    half_width = z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return Interval(value=share, low=max(centre - half_width, 0.0), high=min(centre + half_width, 1.0))


def fit_decay(x: ArrayLike, y: ArrayLike) -> Decay | None:
    """The least-squares fit of y = b − c · 0.95^(a·x), from the paper's appendix C. None if the points cannot fix it.

    For a given a the model is linear in b and c, so only a is searched: on a grid, and then by Brent's method.
    A search over all three from one start stalls when the points are nearly in line.
    """
    from scipy.optimize import minimize_scalar

    xs, ys = np.asarray(x, dtype=np.float64), np.asarray(y, dtype=np.float64)
    if xs.ndim != 1 or xs.shape != ys.shape or not np.isfinite([xs, ys]).all():
        raise EdgewiseError("A decay fit needs two equally long lists of finite numbers.")
    if len(xs) < FEWEST_POINTS or len(np.unique(xs)) <= DECAY_PARAMETERS or np.ptp(ys) == 0:
        return None
    middle = (xs.min() + xs.max()) / 2

    def solve(rate: float) -> tuple[Floats, float]:
        design = np.column_stack([np.ones(len(xs)), np.exp(rate * (xs - middle))])
        coefficients = np.asarray(np.linalg.lstsq(design, ys)[0], dtype=np.float64)
        return coefficients, float(np.sum((design @ coefficients - ys) ** 2))

    # A rate of 0 is a straight line, which the model reaches only as b and c grow without bound.
    steepest = min(40 / np.ptp(xs), LARGEST_EXPONENT / np.abs(xs).max())
    grid = np.geomspace(steepest / 40_000, steepest, 60)
    rates = []
    for side in (grid, -grid):
        best = int(np.argmin([solve(rate)[1] for rate in side]))
        bounds = sorted([side[max(best - 1, 0)], side[min(best + 1, len(side) - 1)]])
        rates.append(minimize_scalar(lambda r: solve(r)[1], bounds=bounds, options={"xatol": 1e-10}).x)
    rate = min(rates, key=lambda rate: solve(rate)[1])
    (b, slope), residual = solve(rate)
    r2 = 1 - residual / np.sum((ys - ys.mean()) ** 2)
    return Decay(a=rate / math.log(DECAY_BASE), b=b, c=-slope * math.exp(-rate * middle), r2=r2)


def fit_family(family: int, members: Subtasks) -> FamilyFit | None:
    """Accuracy against the sum of the whole-number labels, such as the digits of both operands."""
    labels = [key for key in members[0].labels if all(isinstance(s.labels.get(key), int) for s in members)]
    y = {s.name: s.accuracy for s in members if s.accuracy is not None}
    x = [float(sum(int(s.labels[key]) for key in labels)) for s in members if s.name in y]
    fit = fit_decay(x, [*y.values()])
    if fit is None:
        return None
    return FamilyFit(family=family, members=[*y], x_label=" + ".join(labels), x=x, y=[*y.values()], fit=fit)


def mantel_tests(subtasks: Subtasks, values: Floats, ceilings: Sequence[float | None], seed: int) -> MantelTests:
    """Whether 1 − K goes with the gap in accuracy, over the subtasks that have both."""
    kept = [i for i, subtask in enumerate(subtasks) if subtask.accuracy is not None and np.isfinite(values[i, i])]
    distances = 1 - values[np.ix_(kept, kept)]
    accuracies = np.array([subtasks[i].accuracy for i in kept], dtype=np.float64)
    lengths = np.array([subtasks[i].prompt_tokens for i in kept], dtype=np.float64)
    roots = np.sqrt(np.array([ceilings[i] for i in kept], dtype=np.float64))
    gaps = np.abs(accuracies[:, None] - accuracies)
    return MantelTests(
        accuracy=mantel(distances, gaps, seed=seed),
        given_length=mantel(distances, gaps, np.abs(lengths[:, None] - lengths), seed=seed),
        given_ceiling=mantel(distances, gaps, np.outer(roots, roots), seed=seed) if np.isfinite(roots).all() else None,
    )


def mantel(distances: Floats, gaps: Floats, covariate: Floats | None = None, *, seed: int = 0) -> Mantel | None:
    """Pearson's r between two symmetric matrices. None with too few subtasks, or if either does not vary.

    Pairs share subtasks, so the one-sided p-value permutes subtasks. A partial test first regresses both matrices on
    the `covariate`, and permutes the residuals of the distances.
    """
    size = len(distances)
    if size < FEWEST_MANTEL_SUBTASKS:
        return None
    rows, columns = np.triu_indices(size, 1)
    control = np.zeros(len(rows)) if covariate is None else covariate[rows, columns] - covariate[rows, columns].mean()
    length = np.linalg.norm(control)
    control = control / length if length > NEGLIGIBLE else np.zeros(len(rows))

    def residual(pairs: Floats) -> Floats:
        return np.asarray(pairs - pairs.mean() - (pairs @ control) * control)

    x, y = residual(distances[rows, columns]), residual(gaps[rows, columns])
    if not np.min([np.linalg.norm(x), np.linalg.norm(y)]) > NEGLIGIBLE:
        return None
    y /= np.linalg.norm(y)
    if math.factorial(size) <= MANTEL_PERMUTATIONS:
        orders = np.array(list(permutations(range(size))))
    else:
        orders = with_shuffles(np.arange(size), MANTEL_PERMUTATIONS, seed)
    # A permutation keeps the mean and the length of x, and y is at right angles to the control. So r needs only the
    # permuted matrix's products with those two, in which each pair occurs twice.
    square, against = squareform(x), np.array([squareform(y).ravel(), squareform(control).ravel()]) / 2
    permuted = (square.take(order, 0).take(order, 1).ravel() for order in steps(orders, "Mantel's test"))
    with_y, with_control = np.transpose([against @ each for each in permuted])
    r = with_y / np.sqrt(np.maximum(x @ x - with_control**2, NEGLIGIBLE * (x @ x)))
    return Mantel(r=r[0], p_value=np.mean(r >= r[0] - NEGLIGIBLE), subtasks=size)
