"""The metric of hard circuits, each run with every other edge ablated, and whether they still answer rightly."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.circuits.hard import Mask
from edgewise.engine.batches import Batch
from edgewise.methods.experiment import Experiment, require_finite
from edgewise.methods.grades import are_right
from edgewise.models.networks.network import Network, NetworkRunner
from edgewise.models.patching import CircuitRunner
from edgewise.models.tensors import FinalStream, Logits
from edgewise.models.tokenizer import Tokens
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


def metric_and_grades(experiment: Experiment, batch: Batch, forced: Sequence[Tokens] | None = None) -> Measure:
    """For each pair: the metric; and whether it is right, agrees with the model, and beats the wrong answer.

    If replies are forced, `forced` has the tokens of any choices.
    """
    model, clean = batch.model, batch.model.final_stream(batch.clean, batch.packed)
    metric = experiment.metric_on(batch, clean)

    def likeliest(logits: Logits) -> list[tuple[int, ...]]:
        return [tuple(row.tolist()) for row in logits.argmax(-1).cpu().split(metric.lengths)]

    models_own = likeliest(model.logits(clean))

    def measure(final: FinalStream) -> Tensor:
        values, logits = metric(final), model.logits(final)
        agrees = values.new_tensor([said == own for said, own in zip(likeliest(logits), models_own, strict=True)])
        right = are_right(batch.pairs, logits[None], forced is not None, forced or ())[0]
        beats_wrong = are_right(batch.pairs, logits[None], forced=True)[0]
        return torch.stack([values, right.to(values), agrees, beats_wrong.to(values)], 1)

    return measure
