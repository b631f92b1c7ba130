"""Scores of sparse features, and exact runs with some of them patched.

With x the vector at an autoencoder's place, f its features, and Δ the corrupted value minus the clean one,

    c(feature) = Δf · ∂decode/∂f · ḡ,        c(error) = Δx · ḡ − Σ c(feature),        summed over positions

where ḡ is the mean of ∇L at that place, at m points spread evenly from x to x + Δx. So one place's scores add up to the
effect of patching it whole, up to the steps' error. That holds under a divergence too, whose gradient at x is zero.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.engine.batches import Batch
from edgewise.engine.edits import Edits
from edgewise.engine.pairs import Pair
from edgewise.methods.experiment import Experiment, Metric, require_finite
from edgewise.models.decoder.hooks import place_depths, rerun_hooked, run_hooked
from edgewise.models.decoder.transformer import Recording, Transformer
from edgewise.models.features import Dictionary
from edgewise.models.tensors import FinalStream
from edgewise.progress import ProgressCallback


def score(
    experiment: Experiment, batch: Batch, dictionaries: Mapping[str, Dictionary], steps: int
) -> Float[Tensor, "group unit"]:
    """The columns are each dictionary's features, and then its error."""
    run, donors, _ = _both_runs(batch, dictionaries, to_the_end=False)
    metric, scores = experiment.metric_on(batch, run.final_stream()), []
    groups = torch.from_numpy(batch.groups.repeat(batch.lengths))
    for place, dictionary in dictionaries.items():
        x, gradient = _mean_gradient(run, metric, place, donors[place], steps)
        # The last layer leaves zeros at the tokens that nothing reads, and an autoencoder may divide by their length.
        is_read = gradient.any(-1)
        is_read[-1] = True  # it is scored, and so the autoencoder is never given nothing
        x, donor, gradient, rows = (each.to(x.device)[is_read] for each in (x, donors[place], gradient, groups))
        clean = dictionary.encode(x)
        change = dictionary.encode(donor) - clean
        with torch.enable_grad():
            halfway = torch.add(clean, change, alpha=0.5).requires_grad_()
            (at_features,) = torch.autograd.grad(dictionary.decode(halfway, x, change != 0), halfway, gradient)
        products = change.mul_(at_features)
        of_error = ((donor - x) * gradient).sum(-1, keepdim=True) - products.sum(-1, keepdim=True)
        for part in products, of_error:
            sums = part.new_zeros(int(groups.max()) + 1, part.shape[1]).index_add_(0, rows, part)
            scores.append(sums.to(run.model.device))
        batch.on_progress(1 / len(dictionaries))
    return torch.cat(scores, 1)


@torch.enable_grad()
def _mean_gradient(run: Recording, metric: Metric, place: str, donor: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The clean vectors at `place`, and ḡ."""
    total, seen = torch.zeros_like(donor), dict[str, Tensor]()

    def move(share: float, x: Tensor) -> Tensor:
        seen.update(clean=x, moved=torch.lerp(x, donor, share).requires_grad_())
        return seen["moved"]

    for step in range(steps):
        final = rerun_hooked(run, {place: partial(move, (step + 0.5) / steps)})
        total += torch.autograd.grad(metric.objective(final), seen["moved"])[0]
    return seen["clean"], total / steps


@torch.no_grad()
def patch_features(
    experiment: Experiment, on_progress: ProgressCallback, patches: Sequence[Edits]
) -> tuple[list[Pair], Float[Tensor, "run pair"]]:
    """The pairs in their order here, and the metric of the clean run, of the corrupted run and under each patch."""
    pairs, values = list[Pair](), []
    for batch in experiment.batches(on_progress):
        run, donors, corrupted = _both_runs(batch, patches[0].dictionaries, to_the_end=True)
        metric, at = experiment.metric_on(batch, run.final_stream()), torch.tensor(True)
        rows = [metric(run.final_stream()), metric(corrupted)]
        rows += [metric(rerun_hooked(run, each.hooks(donors, at))) if each.mixes else rows[0] for each in patches]
        values.append(require_finite(torch.stack(rows), "values of the metric").cpu().double())
        pairs += batch.pairs
    return pairs, torch.cat(values, 1)


def _both_runs(
    batch: Batch, places: Mapping[str, Dictionary], to_the_end: bool
) -> tuple[Recording, dict[str, Tensor], FinalStream]:
    """The clean run; and of the corrupted one, the places' vectors at each token's counterpart, and its last stream."""
    model, other, donors = batch.model, batch.unaligned, dict[str, Tensor]()
    assert isinstance(model, Transformer)

    def note(place: str, x: Tensor) -> Tensor:
        donors[place] = other.lined_up(x) if other else x
        return x

    given = (other.packed, other.embedding) if other else (batch.packed, batch.corrupted)
    stop = None if to_the_end else max(map(place_depths(model).__getitem__, places))
    final = run_hooked(model, *given, {place: partial(note, place) for place in places}, stop=stop)
    return model.record(batch.clean, batch.packed), donors, final
