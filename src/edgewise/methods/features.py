"""Scores of sparse features, and exact runs with some of them patched.

With x the vector at an autoencoder's place, f its features, Δ the corrupted value minus the clean one, and g a gradient
at that place on the clean run,

    c(feature) = Δf · ∂decode/∂f · g,        c(error) = Δx · g − Σ c(feature),        summed over positions

One backward pass serves every place. g is the metric's gradient, as in eap.py. A KL divergence has none, so there g is
a probe's, and the score is the mean of ½ c², as in fisher.py. Gradients integrated from x to x + Δx would share out the
place's whole effect, and so say less well what one feature does alone.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.circuits.graph import Indices
from edgewise.engine.batches import Batch
from edgewise.engine.edits import Edits
from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.methods.experiment import Experiment, require_finite
from edgewise.methods.fisher import Probes, RandomSigns, probe_seed
from edgewise.models.decoder.hooks import place_depths, rerun_hooked, run_hooked
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.features import Dictionary
from edgewise.models.tensors import FinalStream
from edgewise.options.groups import DIVERGENCES, ScoringOptions
from edgewise.progress import ProgressCallback


@torch.enable_grad()
def score(
    experiment: Experiment, batch: Batch, dictionaries: Mapping[str, Dictionary], options: ScoringOptions
) -> Float[Tensor, "group unit"]:
    """The columns are each dictionary's features, and then its error."""
    model, is_fisher = _decoder(batch), experiment.metric in DIVERGENCES
    clean, shifts = dict[str, Tensor](), dict[str, Tensor]()
    donors, corrupted = _run_corrupted(batch, dictionaries, to_the_end=is_fisher)

    def note(place: str, x: Tensor) -> Tensor:
        clean[place] = x.detach()
        shifts[place] = torch.zeros_like(x, requires_grad=True)
        return x + shifts[place]

    final = run_hooked(model, batch.packed, batch.clean, {place: partial(note, place) for place in dictionaries})
    objectives = _probed(batch, final, corrupted, options) if is_fisher else [_metric(experiment, batch, final)]
    gradients = [torch.autograd.grad(each, list(shifts.values()), retain_graph=True) for each in objectives]
    by_place = dict(zip(shifts, zip(*gradients, strict=True), strict=True))
    owners, scores = np.arange(len(batch.pairs)).repeat(batch.lengths), []
    for place, dictionary in dictionaries.items():
        products = _products(dictionary, clean[place], donors[place], by_place[place], owners)
        scores.append((products.square_().mean(0) / 2 if is_fisher else products[0]).to(model.device))
    by_pair, groups = torch.cat(scores, 1), torch.from_numpy(batch.groups).to(model.device)
    return by_pair.new_zeros(int(groups.max()) + 1, by_pair.shape[1]).index_add_(0, groups, by_pair)


def _metric(experiment: Experiment, batch: Batch, final: FinalStream) -> Tensor:
    metric = experiment.metric_on(batch, final.detach())
    if metric.is_flat() and experiment.is_metric_flat:
        raise EdgewiseError(
            "The metric has no gradient on the clean run, as is so of any divergence from it, so the features' scores "
            "would be only rounding error. Use the metric kl."
        )
    return metric.objective(final)


def _probed(batch: Batch, final: FinalStream, corrupted: FinalStream, options: ScoringOptions) -> Iterator[Tensor]:
    """Σ u·logits for each probe u."""
    logits, lengths = batch.model.logits(final), [len(pair.answer) for pair in batch.pairs]
    probes = Probes(logits.detach(), batch.model.logits(corrupted), lengths)
    seeds = [probe_seed(pair, options.seed) for pair in batch.pairs]
    for number in range(options.probes):
        signs = RandomSigns(seeds, lengths, number, batch.model.vocab).on(logits.device)
        yield (logits * probes.from_signs(signs)).sum()


def _products(
    dictionary: Dictionary, x: Tensor, donor: Tensor, gradients: Sequence[Tensor], owners: Indices
) -> Float[Tensor, "gradient pair unit"]:
    """`owners` says which pair each token is of."""
    # The last layer leaves zeros at the tokens that nothing reads, and an autoencoder may divide by their length.
    is_read = gradients[0].any(-1)
    is_read[-1] = True  # it is scored, and so the autoencoder is never given nothing
    x, donor, rows = x[is_read], donor[is_read], torch.from_numpy(owners).to(x.device)[is_read]
    features = dictionary.encode(x).clone()  # it may have been made in inference mode
    change = dictionary.encode(donor) - features
    decoded = dictionary.decode(features.requires_grad_(), x, change != 0)
    if not decoded.requires_grad:
        raise EdgewiseError(
            f"No gradient passes through the `decode` of the {type(dictionary.coder).__name__}, so its features cannot "
            "be scored. Take `torch.no_grad`, `inference_mode` or `detach` out of it."
        )
    sums = x.new_zeros(len(gradients), owners[-1] + 1, dictionary.size + 1)
    for gradient, into in zip((each[is_read] for each in gradients), sums, strict=True):
        products = change * torch.autograd.grad(decoded, features, gradient, retain_graph=True)[0]
        into[:, :-1].index_add_(0, rows, products)
        into[:, -1].index_add_(0, rows, ((donor - x) * gradient).sum(-1) - products.sum(-1))
    return sums


@torch.no_grad()
def patch_features(
    experiment: Experiment, on_progress: ProgressCallback, patches: Sequence[Edits]
) -> tuple[list[Pair], Float[Tensor, "run pair"]]:
    """The pairs in their order here, and the metric of the clean run, of the corrupted run and under each patch."""
    pairs, values = list[Pair](), []
    for batch in experiment.batches(on_progress):
        donors, corrupted = _run_corrupted(batch, patches[0].dictionaries, to_the_end=True)
        run = _decoder(batch).record(batch.clean, batch.packed)
        metric, at = experiment.metric_on(batch, run.final_stream()), torch.tensor(True)
        rows = [metric(run.final_stream()), metric(corrupted)]
        rows += [metric(rerun_hooked(run, each.hooks(donors, at))) if each.mixes else rows[0] for each in patches]
        values.append(require_finite(torch.stack(rows), "values of the metric").cpu().double())
        pairs += batch.pairs
    return pairs, torch.cat(values, 1)


@torch.no_grad()
def _run_corrupted(batch: Batch, places: Collection[str], to_the_end: bool) -> tuple[dict[str, Tensor], FinalStream]:
    """The places' vectors at each token's counterpart, and the stream where the run stopped."""
    model, other, donors = _decoder(batch), batch.unaligned, dict[str, Tensor]()

    def note(place: str, x: Tensor) -> Tensor:
        donors[place] = other.lined_up(x) if other else x
        return x

    given = (other.packed, other.embedding) if other else (batch.packed, batch.corrupted)
    stop = None if to_the_end else max(map(place_depths(model).__getitem__, places))
    return donors, run_hooked(model, *given, {place: partial(note, place) for place in places}, stop=stop)


def _decoder(batch: Batch) -> Transformer:
    return cast("Transformer", batch.model)
