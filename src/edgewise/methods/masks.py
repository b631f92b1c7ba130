"""A learned mask: a score s for each edge, trained so that the top k edges make a faithful circuit for every k.

1. Start from s = −log(the edge's rank by the size of its attribution score).
2. Draw a size k log-uniformly, and weight each edge by σ((s − τ)/0.5), with τ such that the weights add up to k.
3. Run a batch with those weights. The loss is the KL divergence, or else |metric − the whole model's metric|, so that
   a circuit gains nothing by overshooting.
4. Take a step of Adam on s, with the gradient passing through τ too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import rankdata
from torch import Tensor

from edgewise.engine.batches import Batch, Runner
from edgewise.errors import EdgewiseError
from edgewise.methods.experiment import Experiment
from edgewise.models.tensors import FinalStream
from edgewise.options.groups import DIVERGENCES

ByEdge = NDArray[np.float64]

TEMPERATURE = 0.5
_LEAST_WEIGHT = 0.02  # an edge below this is left out of the step, which then computes fewer heads
_MOMENTUM, _VARIANCE_MOMENTUM = 0.9, 0.999
_STRIDES = np.array([0.7548776662, 0.5698402910])  # Roberts's R2 sequence, the golden ratio's kin for two dimensions


class MaskState(NamedTuple):
    """The scores, and Adam's two moments."""

    scores: ByEdge
    mean: ByEdge
    variance: ByEdge

    @staticmethod
    def starting_from(attribution: ByEdge) -> "MaskState":
        return MaskState(-np.log(rankdata(-np.abs(attribution))), *np.zeros((2, len(attribution))))

    def after_step(self, gradient: ByEdge, step: int, learning_rate: float) -> "MaskState":
        """`step` counts from 0. There is no ε, since a metric can have any scale."""
        mean = _MOMENTUM * self.mean + (1 - _MOMENTUM) * gradient
        variance = _VARIANCE_MOMENTUM * self.variance + (1 - _VARIANCE_MOMENTUM) * gradient**2
        rate = learning_rate * np.sqrt(1 - _VARIANCE_MOMENTUM ** (step + 1)) / (1 - _MOMENTUM ** (step + 1))
        move = np.divide(mean, np.sqrt(variance), out=np.zeros_like(mean), where=variance > 0)
        return MaskState(self.scores - rate * move, mean, variance)


def size_and_batch(step: int, seed: int, n_edges: int, probabilities: Sequence[float]) -> tuple[float, int]:
    """A log-uniform size, and a batch's number. Fixed strides cover both more evenly than independent draws do."""
    for_size, for_batch = (np.random.default_rng(seed).random(2) + step * _STRIDES) % 1
    least, most = min(16, n_edges / 64), min(n_edges / 2, max(n_edges / 8, 2048))
    return float(least * (most / least) ** for_size), int(np.searchsorted(np.cumsum(probabilities)[:-1], for_batch))


def soft_mask(scores: ByEdge, size: float) -> ByEdge:
    def weights(threshold: float) -> ByEdge:
        return expit((scores - threshold) / TEMPERATURE)

    return weights(brentq(lambda x: weights(x).sum() - size, scores.min() - 20, scores.max() + 20, xtol=1e-12))


def score_gradient(scores: ByEdge, size: float, weight_gradient: Callable[[ByEdge], ByEdge]) -> ByEdge:
    """The loss's gradient in the scores. Raising one raises τ, and so takes weight from all other edges."""
    weights = soft_mask(scores, size)
    weights[weights < _LEAST_WEIGHT] = 0
    at_weights, slopes = weight_gradient(weights), weights * (1 - weights) / TEMPERATURE
    # `slopes @ at_weights` would wake NumPy's BLAS threads, which then spin on the cores that the next step needs.
    return slopes * (at_weights - np.average(at_weights, weights=slopes)) if slopes.any() else slopes


@dataclass(frozen=True, eq=False)
class TrainingBatch:
    """A batch with its clean and its ablated run, which every step on it shares."""

    batch: Batch
    runner: Runner
    loss: Callable[[FinalStream], Tensor]

    @staticmethod
    @torch.no_grad()
    def of(experiment: Experiment, batch: Batch) -> "TrainingBatch":
        clean = batch.clean_final
        metric = experiment.metric_on(batch, clean)
        loss = metric.objective if experiment.metric in DIVERGENCES else partial(_distance, metric, metric(clean))
        return TrainingBatch(batch, experiment.runner_on(batch), loss)

    def gradient(self, weights: ByEdge) -> ByEdge:
        return self.runner.gradient(weights, self.batch.clean, self.loss)


def _distance(metric: Callable[[FinalStream], Tensor], full: Tensor, final: FinalStream) -> Tensor:
    values = metric(final)
    if not values.requires_grad:
        raise EdgewiseError("The metric function has no gradient in the logits, so no mask can be trained on it.")
    return (values - full).abs().sum()
