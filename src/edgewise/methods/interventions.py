"""Testing sets of edges by running the model with them alone, or with them knocked out.

A circuit's faithfulness is the metric with every other edge ablated. A knockout's damage is how far the prediction
moves:

    TV(p, q) = ½ Σ |p − q|  at one token,        1 − Π (1 − TV)  over an answer of several

The total variation distance needs no label, and is at most 1 for each example. A KL divergence has no bound, so a few
examples decide its mean, and a knockout that takes most of the accuracy can be a small part of the corruption's.
Either kind of run is also graded, by its logits at the scored tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask
from edgewise.engine.batches import Batch
from edgewise.engine.pairs import UNKNOWN_CLASS, Pair
from edgewise.methods.experiment import Experiment, require_finite
from edgewise.methods.neurons import with_neurons
from edgewise.models.tensors import FinalStream, Logits
from edgewise.models.tokenizer import Tokens
from edgewise.progress import ProgressCallback, ignore_progress

Measure = Callable[[FinalStream], Tensor]
"""Gives a number, or a row of numbers, for each pair of its batch."""
Edges = Indices | Mask
"""A few edges by their numbers, to be knocked out, or a circuit to be run alone."""
Intervention = Callable[[Experiment, Batch, Sequence[Any]], Iterator[FinalStream]]
"""Gives the final streams of the run with every edge ablated, and then of a run for each set, a few at a time."""
Contest = tuple[int, Tokens, Tokens]
"""A place among the scored tokens, the tokens that are right there, and those that one of them must beat."""

_MOST_KNOCKED_OUT = 2000  # each such edge is added by itself, and many more would cost more than a circuit's run


@torch.no_grad()
def run_circuits(
    experiment: Experiment,
    circuits: Sequence[Mask],
    on_progress: ProgressCallback = ignore_progress,
    measure_on: Callable[[Experiment, Batch], Measure] = Experiment.metric_on,
    as_knockouts: bool = False,
    with_clean: bool = False,
) -> Float[Tensor, "circuit pair ..."]:
    """The pairs are in order of their `index`. `as_knockouts` gives the same, and sooner if `are_knockouts`.

    `with_clean` puts the clean run first. That is the circuit of every edge, and `measure_on` has usually made it.
    """
    values, indices, run = [], [], _by_knockouts if as_knockouts else _by_runner
    if len(circuits[0]) > experiment.model.graph.n_edges:
        run = with_neurons
    for batch in experiment.batches(on_progress):
        measure = measure_on(experiment, batch)
        results = [measure(batch.clean_final)] if with_clean else []
        for final in run(experiment, batch, circuits):
            results.append(measure(final))
            batch.on_progress(1 / len(circuits))
        values.append(require_finite(torch.stack(results), "values of the metric").cpu().double())
        indices += [pair.index for pair in batch.pairs]
    return torch.cat(values, 1)[:, np.argsort(indices, kind="stable")]


def are_knockouts(circuits: Sequence[Mask]) -> bool:
    """Whether each circuit but the empty one lacks only a few edges, and some do lack any."""
    lacking = [len(each) - int(np.count_nonzero(each)) for each in circuits if each.any()]
    return 0 < max(lacking, default=0) <= min(_MOST_KNOCKED_OUT, len(circuits[0]) // 2)


def _by_runner(experiment: Experiment, batch: Batch, circuits: Sequence[Mask]) -> Iterator[FinalStream]:
    runner = experiment.runner_on(batch, once=len(circuits) == 1)
    return (runner.run(circuit, batch.clean) for circuit in circuits)


def _by_knockouts(experiment: Experiment, batch: Batch, circuits: Sequence[Mask]) -> Iterator[FinalStream]:
    sets = [np.flatnonzero(~circuit) for circuit in circuits if circuit.any()]
    finals = chain.from_iterable(knocked_out(experiment, batch, sets))
    of_empty = next(finals)
    return (next(finals) if circuit.any() else of_empty for circuit in circuits)


def metric_and_grades(experiment: Experiment, batch: Batch, forced: Sequence[Tokens] | None = None) -> Measure:
    """For each pair: the metric; and whether it is right, agrees with the model, and beats the wrong answer.

    If replies are forced, `forced` has the tokens of any choices.
    """
    model, clean = batch.model, batch.clean_final
    metric = experiment.metric_on(batch, clean)

    def likeliest(logits: Logits) -> list[tuple[int, ...]]:
        return [tuple(row.tolist()) for row in logits.argmax(-1).cpu().split(metric.lengths)]

    models_own = likeliest(model.logits(clean))

    def measure(final: FinalStream) -> Tensor:
        values, logits = metric.with_logits(final)
        agrees = values.new_tensor([said == own for said, own in zip(likeliest(logits), models_own, strict=True)])
        right = are_right(batch.pairs, logits[None], forced is not None, forced or ())[0]
        beats_wrong = are_right(batch.pairs, logits[None], forced=True)[0]
        return torch.stack([values, right.to(values), agrees, beats_wrong.to(values)], 1)

    return measure


def knocked_out(experiment: Experiment, batch: Batch, sets: Sequence[Indices]) -> Iterator[FinalStream]:
    """Each set is ablated, and the rest of the model is kept."""
    if experiment.constant is None:
        ablated, final = batch.run_corrupted()
        yield final[None]
    else:
        ablated = experiment.ablated(batch)
        yield from run_alone(experiment, batch, [])
    yield from batch.without(sets, ablated)


def run_alone(experiment: Experiment, batch: Batch, sets: Sequence[Edges]) -> Iterator[FinalStream]:
    """Each set is kept, and the rest of the model is ablated."""
    runner = experiment.runner_on(batch)
    circuits = map(batch.model.graph.mask_of, [np.zeros(0, np.int64), *sets])
    return (runner.run(circuit, batch.clean)[None] for circuit in circuits)


@torch.no_grad()
def intervene(
    experiment: Experiment,
    intervention: Intervention,
    sets: Sequence[Edges],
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
        logits = model.logits(batch.clean_final)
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
    return 1 - _by_pair(kept, lengths).prod(-1)


def _by_pair(x: Float[Tensor, "... scored"], lengths: Sequence[int]) -> Float[Tensor, "... pair token"]:
    """Each pair's values, padded with ones. A loop over the pairs would keep a GPU waiting."""
    columns, counts = np.arange(max(lengths)), np.array(lengths)[:, None]
    places = np.where(columns < counts, counts.cumsum(0) - counts + columns, -1)
    return functional.pad(x, (0, 1), value=1)[..., torch.from_numpy(places).to(x.device)]


def are_right(
    pairs: Sequence[Pair], logits: Logits, forced: bool, choices: Sequence[Tokens] = ()
) -> Float[Tensor, "run pair"]:
    """Each token of the answer must be the likeliest, given those before it. A `forced` one need only beat its rivals.

    Those are the wrong answer, or the other choices. `choices` has their tokens in each way that they can be spaced.
    """
    lengths, likeliest = [len(pair.answer) for pair in pairs], logits.argmax(-1)
    firsts = list(accumulate(lengths, initial=0))

    def padded(rows: Sequence[Tokens]) -> Tensor:
        """A token that is listed again changes no maximum."""
        width = max(map(len, rows))
        return likeliest.new_tensor([row + row[:1] * (width - len(row)) for row in rows])

    is_answer = likeliest == likeliest.new_tensor([token for pair in pairs for token in pair.answer])
    grades = _by_pair(is_answer.to(logits.dtype), lengths).amin(-1)
    if sets := {i: pair.right for i, pair in enumerate(pairs) if pair.right}:
        said = likeliest[:, [firsts[i] for i in sets], None]
        grades[:, list(sets)] = (said == padded(list(sets.values()))).any(-1).to(grades)
    found = (_against_choices(pair, choices) or against_wrong(pair) for pair in pairs if forced)
    if contests := {i: contest for i, contest in enumerate(found) if contest}:
        places, rights, wrongs = zip(*contests.values(), strict=True)
        at = likeliest.new_tensor([[firsts[i] + place] for i, place in zip(contests, places, strict=True)])
        right, wrong = (logits[:, at, padded(tokens)].amax(-1) for tokens in (rights, wrongs))
        grades[:, list(contests)] = (right > wrong).to(grades)
    return grades


def against_wrong(pair: Pair) -> Contest | None:
    """Where the answer and the wrong answer first differ, if they do."""
    if UNKNOWN_CLASS in pair.answer + pair.wrong:
        return None
    if pair.right:
        return (0, pair.right, pair.wrong) if pair.wrong else None
    both = enumerate(zip(pair.answer, pair.wrong, strict=False))
    return next(((place, (right,), (wrong,)) for place, (right, wrong) in both if right != wrong), None)


def _against_choices(pair: Pair, choices: Sequence[Tokens]) -> Contest | None:
    for place, token in enumerate(pair.answer):
        for tokens in choices:
            if token in tokens and (others := tuple(other for other in tokens if other != token)):
                return place, (token,), others
    return None
