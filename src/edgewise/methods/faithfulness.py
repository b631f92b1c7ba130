"""The metric of hard circuits, each run with every other edge ablated, and whether they still answer rightly."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.circuits.hard import Mask
from edgewise.engine.batches import Batch
from edgewise.methods.experiment import Experiment, require_finite
from edgewise.models.networks.network import Network, NetworkRunner
from edgewise.models.patching import CircuitRunner
from edgewise.models.tensors import FinalStream
from edgewise.progress import ProgressCallback, ignore_progress

Measure = Callable[[FinalStream], Tensor]
"""Gives a number, or a row of numbers, for each pair of its batch."""


@torch.no_grad()
def run_circuits(
    experiment: Experiment,
    circuits: Sequence[Mask],
    on_progress: ProgressCallback = ignore_progress,
    measure_on: Callable[[Experiment, Batch], Measure] = Experiment.metric_on,
) -> Float[Tensor, "circuit pair ..."]:
    """The pairs are in order of their `index`."""
    values, indices = [], []
    for batch in experiment.batches(on_progress):
        runner = runner_on(experiment, batch, once=len(circuits) == 1)
        measure, results = measure_on(experiment, batch), []
        for circuit in circuits:
            results.append(measure(runner.run(circuit, batch.clean)))
            batch.on_progress(1 / len(circuits))
        values.append(require_finite(torch.stack(results), "values of the metric").cpu().double())
        indices += [pair.index for pair in batch.pairs]
        del runner  # before the next batch's is made
    return torch.cat(values, 1)[:, np.argsort(indices, kind="stable")]


def runner_on(experiment: Experiment, batch: Batch, once: bool = False) -> CircuitRunner | NetworkRunner:
    if isinstance(batch.model, Network):
        return NetworkRunner(batch.model, batch.packed, experiment.ablated(batch))
    ablated = batch.corrupted if experiment.constant is None and not batch.unaligned else experiment.ablated(batch)
    return CircuitRunner(batch.model, batch.packed, ablated, once)


def metric_and_grades(experiment: Experiment, batch: Batch) -> Measure:
    """For each pair: the metric, whether its likeliest tokens are the answer, and whether they are the model's own."""
    model, clean = batch.model, batch.model.final_stream(batch.clean, batch.packed)
    metric = experiment.metric_on(batch, clean)

    def likeliest(final: FinalStream) -> list[tuple[int, ...]]:
        return [tuple(row.tolist()) for row in model.logits(final).argmax(-1).cpu().split(metric.lengths)]

    models_own = likeliest(clean)

    def measure(final: FinalStream) -> Tensor:
        values, by_pair = metric(final), zip(batch.pairs, likeliest(final), models_own, strict=True)
        grades = [
            (said[0] in pair.right if experiment.metric == "prob-diff" else said == pair.answer, said == own)
            for pair, said, own in by_pair
        ]
        return torch.cat([values[:, None], values.new_tensor(grades)], 1)

    return measure
