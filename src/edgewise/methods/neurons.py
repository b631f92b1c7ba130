"""Scores of neurons, from the passes that score the edges; and runs with sets of neurons ablated.

    c(n) = L(neuron n ablated at every token) − L(clean) ≈ Δ · ∇L,   summed over positions

Δ is the neuron's ablated value minus its clean one, and ∇L passes through the neuron on its way to the edges. So each
method estimates a neuron as it does an edge: by one gradient, by their mean along a path, or by Fisher's half square.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask
from edgewise.engine.batches import Batch, chunks
from edgewise.errors import EdgewiseError
from edgewise.methods.experiment import Constant, Experiment, WithNodes, require_finite
from edgewise.models.decoder.neurons import (
    Activity,
    Site,
    editing,
    every_neuron,
    neurons_of,
    reading,
    replacing,
    summed_activity,
)
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.tensors import FinalStream, widen


@contextmanager
def reading_ablated(experiment: Experiment, batch: Batch, sites: Sequence[Site]) -> Iterator[dict[Site, Activity]]:
    """Gives a table that afterwards holds each site's ablated activity, at the batch's tokens.

    The corrupted inputs must be run within this, as `experiment.ablated(batch)` does.
    """
    if not sites:
        yield {}
        return
    model = _decoder(batch)
    if experiment.constant is not None:
        constant = _constant_activity(model, experiment.constant, experiment.batch_tokens)
        yield {site: constant[site].at_tokens(lambda x: x.expand(len(batch.clean), -1)) for site in sites}
        return
    with reading(model, batch.unaligned.packed if batch.unaligned else batch.packed, sites) as seen:
        yield seen
    if batch.unaligned:
        seen.update({site: own.at_tokens(batch.unaligned.lined_up) for site, own in seen.items()})


def _constant_activity(model: Transformer, constant: Any, batch_tokens: int) -> Mapping[Site, Activity]:
    """Each site's mean over the tokens that the sources' mean is over, or else zeros. It is made only once."""
    assert isinstance(constant, Constant)
    if not constant.neurons:
        rows, sums = [pair.clean for pair in constant.pairs], dict[Site, Tensor]()
        for some in chunks(rows or [(0,)], len, batch_tokens):
            sums = {site: total + sums.get(site, 0) for site, total in summed_activity(model, some).items()}
        share = 1 / sum(map(len, rows)) if rows else 0
        constant.neurons.update({site: Activity.constant(total * share) for site, total in sums.items()})
    return constant.neurons


def _decoder(batch: Batch) -> Transformer:
    neurons_of(batch.model)  # refuses any other model
    assert isinstance(batch.model, Transformer)
    return batch.model


class NeuronProducts:
    """Each pair's Δ · ∇ at every neuron, summed over a batch's backward passes. A method says which run is which.

    It does nothing unless the experiment `scores_neurons`. With `each`, that function of each pass's product is summed.
    """

    def __init__(self, experiment: Experiment, batch: Batch, each: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        self._experiment, self._batch, self._each, self._sums = experiment, batch, each, None
        self._clean: dict[Site, Activity] = {}
        self._ablated: dict[Site, Activity] = {}
        self._deltas: dict[Site, Activity] = {}
        if experiment.scores_neurons:
            neurons = neurons_of(batch.model)
            self._sites, self._sums = neurons.sites, batch.model.zeros(len(batch.pairs), len(neurons.names))
            self._members = torch.as_tensor(np.eye(len(batch.pairs)).repeat(batch.lengths, 1)).to(self._sums)

    @contextmanager
    def ablated(self) -> Iterator[None]:
        """Around the corrupted run. It comes before the first backward pass, as the clean run does."""
        with reading_ablated(self._experiment, self._batch, () if self._sums is None else self._sites) as seen:
            self._ablated = seen
            yield

    def clean(self) -> AbstractContextManager[None]:
        return self._watching(self._note_clean)

    def differentiated(self) -> AbstractContextManager[None]:
        """Around each run that gradients will pass through."""
        return self._watching(lambda site, own: own.values.register_hook(partial(self._add, site)))

    def mean(self, count: int) -> Tensor | None:
        """The sums over `count`, as [pair, neuron]."""
        return None if self._sums is None else self._sums.div_(count)

    def _watching(self, note: Callable[[Site, Activity], object]) -> AbstractContextManager[None]:
        def noted(site: Site, own: Activity) -> Activity:
            note(site, own)
            return own

        if self._sums is None:
            return nullcontext()
        return editing(_decoder(self._batch), self._batch.packed, {site: partial(noted, site) for site in self._sites})

    def _note_clean(self, site: Site, own: Activity) -> None:
        if site in self._ablated:  # so that only one tensor is held
            self._deltas[site] = self._ablated.pop(site) - own
        elif site not in self._deltas:
            self._clean[site] = own

    @torch.no_grad()
    def _add(self, site: Site, gradient: Tensor) -> None:
        assert self._sums is not None
        if site not in self._deltas:
            self._deltas[site] = self._ablated.pop(site) - self._clean.pop(site)
        by_token = self._deltas[site].products(gradient, site.size)
        self._sums[:, site.span] += self._each(self._members @ by_token.to(self._sums))


class NeuronSums:
    """Stands in for a method's `score`, which it asks for the neurons' scores too. It adds those up by block."""

    def __init__(self, model: Any, row_of: Mapping[tuple[str, int], int], score: Callable[..., Any]) -> None:
        names = every_neuron(model)
        self.sizes, self.sums = list(names.sizes.items()), torch.zeros(len(row_of), len(names), dtype=torch.float64)
        self._row_of, self._score = row_of, score

    def __call__(self, experiment: Experiment, batch: Batch) -> WithNodes:
        scores = self._score(replace(experiment, scores_neurons=True), batch)
        if not isinstance(scores, WithNodes) or scores.neurons is None:
            raise EdgewiseError("This method does not score neurons. Leave out `--neurons`, or choose another.")
        rows = torch.tensor([self._row_of[pair.subtask, pair.block] for pair in batch.pairs])
        self.sums.index_add_(0, rows, require_finite(scores.neurons, "neuron scores").cpu().double())
        return scores


def patch_neurons(experiment: Experiment, batch: Batch, numbers: Indices) -> Tensor:
    """[pair, neuron]: the exact scores of the neurons with these numbers. Each run starts at its neuron's MLP."""
    model, scores = _decoder(batch), torch.zeros(len(batch.pairs), len(numbers), dtype=torch.float64)
    sites = list(neurons_of(model).masks(numbers))
    with reading_ablated(experiment, batch, sites) as ablated:
        experiment.ablated(batch)
    clean = model.record(batch.clean, batch.packed)
    metric = experiment.metric_on(batch, clean.final_stream())
    baseline = metric(clean.final_stream())
    for site in sites:
        mlp = site.mlp_in(model)
        own = np.flatnonzero((site.span.start <= numbers) & (numbers < site.span.stop))
        for some in np.split(own, range(batch.variants, len(own), batch.variants)):
            where = torch.from_numpy(numbers[some, None, None] - site.span.start == np.arange(site.size))
            with replacing(model, batch.packed, ablated, {site: where}):
                write = mlp(clean.activations[mlp.number].read.expand(len(some), -1, -1), batch.packed).write
            scores[:, some] = widen(metric(clean.with_write(mlp, write)) - baseline).cpu().double().T
    return scores


@torch.no_grad()
def time_patching_neurons(experiment: Experiment) -> float:
    """The seconds that patching every neuron takes, going by a few of the middle MLP's."""
    count, seconds = len(every_neuron(experiment.model)), 0.0
    tried = np.arange(count // 2, count)[:24]
    for batch in experiment.batches():
        started = perf_counter()
        patch_neurons(experiment, batch, tried[:0])
        fixed = perf_counter() - started
        patch_neurons(experiment, batch, tried)
        seconds += fixed + max(perf_counter() - started - 2 * fixed, 0) * count / len(tried)
    return seconds


def with_neurons(experiment: Experiment, batch: Batch, circuits: Sequence[Mask]) -> Iterator[FinalStream]:
    """Runs circuits whose masks have every edge and then every neuron, true where it is kept."""
    model, neurons = _decoder(batch), neurons_of(batch.model)
    with reading_ablated(experiment, batch, neurons.sites) as ablated:
        runner = experiment.runner_on(batch)
    for circuit in circuits:
        edges, kept = np.split(circuit, [model.graph.n_edges])
        with replacing(model, batch.packed, ablated, neurons.masks(np.flatnonzero(~kept))):
            final = model.final_stream(batch.clean, batch.packed) if edges.all() else runner.run(edges, batch.clean)
        yield final


def neurons_knocked_out(experiment: Experiment, batch: Batch, sets: Sequence[Indices]) -> Iterator[FinalStream]:
    """An `Intervention`, in which each set of neurons is ablated and the rest of the model is kept."""
    model, neurons = _decoder(batch), neurons_of(batch.model)
    sites = list(neurons.masks(np.concatenate(sets)))
    with reading_ablated(experiment, batch, sites) as ablated:
        final = batch.run_corrupted()[1] if experiment.constant is None else None
    if final is None:
        final = experiment.runner_on(batch).run(np.zeros(model.graph.n_edges, bool), batch.clean)
    yield final[None]
    for some in chunks(sets, lambda _: 1, batch.variants):
        masks = torch.from_numpy(np.stack([np.bincount(each, minlength=len(neurons.names)) > 0 for each in some]))
        with replacing(model, batch.packed, ablated, {site: masks[:, None, site.span] for site in sites}):
            final = model.final_stream(batch.clean.expand(len(some), -1, -1), batch.packed)
        yield final
