"""How far the model's prediction moves when a set of edges is knocked out, or when a circuit runs alone.

    TV(p, q) = ½ Σ |p − q|  at one token,        1 − Π (1 − TV)  over an answer of several

The total variation distance needs no label, and is at most 1 for each example. A KL divergence has no bound, so a few
examples decide its mean, and a knockout that takes most of the accuracy can be a small part of the corruption's.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask
from edgewise.engine.batches import Batch, chunks
from edgewise.methods.experiment import Experiment, require_finite
from edgewise.methods.faithfulness import runner_on
from edgewise.methods.grades import are_right
from edgewise.models.knockouts import knock_out
from edgewise.models.networks.network import Network
from edgewise.models.tensors import FinalStream, Logits
from edgewise.progress import ProgressCallback, ignore_progress

Intervention = Callable[[Experiment, Batch, Sequence[Indices]], Iterator[FinalStream]]
"""Gives the final streams of the run with every edge ablated, and then of a run for each set, a few at a time."""


def knocked_out(experiment: Experiment, batch: Batch, sets: Sequence[Indices]) -> Iterator[FinalStream]:
    """Each set is ablated, and the rest of the model is kept."""
    model = batch.model
    if isinstance(model, Network):
        yield from _circuits(experiment, batch, [~_mask(batch, edges) for edges in sets])
        return
    if experiment.constant is None:
        ablated, final = batch.run_corrupted()
        yield final[None]
    else:
        ablated = experiment.ablated(batch)
        yield from _circuits(experiment, batch, [])
    for some in chunks(sets, lambda _: 1, batch.variants):
        yield knock_out(model, batch.packed, batch.clean, ablated, some)


def run_alone(experiment: Experiment, batch: Batch, sets: Sequence[Indices]) -> Iterator[FinalStream]:
    """Each set is kept, and the rest of the model is ablated."""
    return _circuits(experiment, batch, [_mask(batch, edges) for edges in sets])


@torch.no_grad()
def intervene(
    experiment: Experiment,
    intervention: Intervention,
    sets: Sequence[Indices],
    forced: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> Float[Tensor, "run 2 pair"]:
    """Each run's distance from the clean one, and whether it answers rightly, with the pairs in their given order.

    The runs are the clean one, the one with every edge ablated, and one for each set. A `forced` answer is right if it
    is likelier than the wrong one.
    """
    values, order, numbers = [], [], {id(pair): number for number, pair in enumerate(experiment.pairs)}
    for batch in experiment.batches(on_progress):
        model, lengths = batch.model, [len(pair.answer) for pair in batch.pairs]
        logits = model.logits(model.final_stream(batch.clean, batch.packed))
        clean, grades = logits.softmax(-1), are_right(batch.pairs, logits[None], forced)
        results = [torch.stack([torch.zeros_like(grades), grades], 1)]
        for logits in map(model.logits, intervention(experiment, batch, sets)):
            distances = total_variation(clean, logits, lengths)
            results.append(torch.stack([distances, are_right(batch.pairs, logits, forced)], 1))
            batch.on_progress(len(logits) / (len(sets) + 1))
        values.append(require_finite(torch.cat(results), "probabilities").cpu().double())
        order += [numbers[id(pair)] for pair in batch.pairs]
    return torch.cat(values, -1)[..., np.argsort(order)]


def total_variation(clean: Tensor, logits: Logits, lengths: Sequence[int]) -> Float[Tensor, "... pair"]:
    """`clean` holds probabilities, and `lengths` says how many scored tokens each pair has."""
    kept = 1 - (logits.softmax(-1) - clean).abs().sum(-1) / 2
    return 1 - torch.stack([part.prod(-1) for part in kept.split(list(lengths), -1)], -1)


def _circuits(experiment: Experiment, batch: Batch, circuits: Sequence[Mask]) -> Iterator[FinalStream]:
    runner, empty = runner_on(experiment, batch), np.zeros(batch.model.graph.n_edges, bool)
    return (runner.run(circuit, batch.clean)[None] for circuit in (empty, *circuits))


def _mask(batch: Batch, edges: Indices) -> Mask:
    return np.bincount(edges, minlength=batch.model.graph.n_edges) > 0
