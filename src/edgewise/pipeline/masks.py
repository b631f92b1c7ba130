"""Training masks, a step at a time, and storing them in the run's folder. methods/masks.py has the algorithm.

A step's batch and size follow from its seed and its number alone, so a training that is resumed ends as one that never
stopped does, and a longer one can go on from a shorter one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil
from pathlib import Path
from time import monotonic

import numpy as np
import torch

from edgewise.circuits.graph import Graph
from edgewise.circuits.hard import Mask, pruned_to_size
from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.methods.experiment import Experiment, require_finite
from edgewise.methods.masks import ByEdge, MaskState, TrainingBatch, score_gradient, size_and_batch
from edgewise.models.tensors import Buffers
from edgewise.options.commands import PruningOptions
from edgewise.pipeline.faithfulness import CircuitMetrics
from edgewise.pipeline.held_out import ExampleSet, Split
from edgewise.progress import ProgressCallback, progress_share
from edgewise.records import digest
from edgewise.stats.estimates import Floats
from edgewise.store.evaluations import SizeTried
from edgewise.store.folder import Folder, Piece
from edgewise.store.store import Store
from edgewise.workers.scorer import Scorer

_SECONDS_PER_WRITE = 15
_CACHED_BATCHES = 8  # a token's ablated run takes a fifth of the memory that scoring it does


@torch.inference_mode(False)
def train_masks(
    scorer: Scorer, split: Split, options: PruningOptions, path: Path | None, on_progress: ProgressCallback
) -> list[ByEdge]:
    """Each seed's scores. A mask that the folder at `path` holds is not trained again."""
    model, scoring, start = scorer.model, scorer.options, MaskState.starting_from(split.scores)
    trainer = _Trainer(scorer, split.training, options)
    identity = [
        *(model.checksum, model.dtype, scoring.metric_name, scoring.ablation),
        *(digest(list(split.training.pairs.items())), split.training.weights, start.scores),
        *(options.batch_size, options.learning_rate),
    ]
    store = Store(Folder(path) if path and scoring.is_reusable else None, digest(identity), is_optional=True)
    masks, on_step = [], progress_share(on_progress, 1 / (options.seeds * options.steps))
    for seed in range(options.seed, options.seed + options.seeds):
        stored = store.latest("mask", seed, lambda p: p.record["steps"] if p.record["steps"] <= options.steps else None)
        state, done = (MaskState(**stored.tensors), stored.record["steps"]) if stored else (start, 0)
        saved, saved_at = "", monotonic()
        on_step(done)
        for step in range(done, options.steps):
            state = trainer.step(state, seed, step)
            if monotonic() - saved_at >= _SECONDS_PER_WRITE or step + 1 == options.steps:
                saved = store.save("mask", seed, Piece(state._asdict(), {"steps": step + 1}), replacing=saved).name
                saved_at = monotonic()
            on_step(1)
        masks.append(state.scores)
    return masks


class _Trainer:
    """Each step takes one of a fixed list of groups of pairs, so that their clean and ablated runs can be kept."""

    def __init__(self, scorer: Scorer, examples: ExampleSet, options: PruningOptions) -> None:
        self._scorer, self._examples, self._options = scorer, examples, options
        self._groups: list[tuple[str, Sequence[Pair]]] = []
        self._probabilities: list[float] = []
        for (name, pairs), weight in zip(examples.pairs.items(), examples.weights, strict=True):
            n_groups = ceil(len(pairs) / options.batch_size)
            self._groups += [(name, pairs[i::n_groups]) for i in range(n_groups)]
            self._probabilities += [weight * len(pairs[i::n_groups]) / len(pairs) for i in range(n_groups)]
        self._cache: dict[tuple[str, tuple[Pair, ...]], list[TrainingBatch]] = {}
        self._cached_at, self._room, self._buffers = 0, 0.0, Buffers()

    def step(self, state: MaskState, seed: int, step: int) -> MaskState:
        size, group = size_and_batch(step, seed, len(state.scores), self._probabilities)
        gradient = score_gradient(state.scores, size, partial(self._gradient, *self._groups[group]))
        return state.after_step(gradient, step, self._options.learning_rate)

    def _gradient(self, name: str, pairs: Sequence[Pair], weights: ByEdge) -> ByEdge:
        scorer, whole = self._scorer, self._examples.pairs[name]
        # Under mean ablation, the mean is that of all the subtask's training pairs.
        mean = scorer.cached(f"mean of {name}", None, lambda: scorer.measure(whole, lambda each, _: each.constant))

        def gradient(experiment: Experiment, _: ProgressCallback) -> ByEdge:
            return np.sum([batch.gradient(weights) for batch in self._batches(name, experiment)], axis=0) / len(pairs)

        return require_finite(torch.from_numpy(scorer.measure(pairs, gradient, mean=mean)), "gradients").numpy()

    def _batches(self, name: str, experiment: Experiment) -> Iterable[TrainingBatch]:
        if self._cached_at != experiment.batch_tokens:  # it has been halved, since memory ran out
            self._cache, self._buffers = {}, Buffers()
            self._cached_at, self._room = experiment.batch_tokens, _CACHED_BATCHES * experiment.batch_tokens
        key, experiment = (name, tuple(experiment.pairs)), replace(experiment, buffers=self._buffers)
        if key not in self._cache:
            made = (TrainingBatch.of(experiment, batch) for batch in experiment.batches())
            if (cost := sum(_cached_tokens(experiment, pair) for pair in experiment.pairs)) > self._room:
                return made
            self._cache[key], self._room = list(made), self._room - cost
        return self._cache[key]


def _cached_tokens(experiment: Experiment, pair: Pair) -> float:
    n_cached = pair.start if experiment.constant is None else 0
    return experiment.model.kept_cost(len(pair.clean), n_cached, len(pair.answer))


Measure = Callable[[Sequence[Mask], ProgressCallback], CircuitMetrics]

_MARGIN = 2  # standard errors, so that the circuit is likely to reach the target on other examples too
_NEVER_LARGE = 1024  # edges


def smallest_faithful(
    graph: Graph, scores: Floats, target: float, measure: Measure, on_progress: ProgressCallback
) -> tuple[Mask, list[SizeTried]]:
    """The circuit, and every size that was tried.

    Faithfulness need not rise with size. So this tries the powers of two, and then twice narrows the step, to about
    4%, where a smaller circuit than the best so far may pass. The largest powers cost the most, and are tried only
    if no other passes.
    """
    tried = dict[int, SizeTried]()

    def best_after(sizes: Iterable[int], share_of_work: float) -> int:
        sizes = sorted(sizes, reverse=True)  # so that the first circuit's working memory is enough for the others
        if circuits := [pruned_to_size(graph, scores, size) for size in sizes]:
            metrics = measure(circuits, progress_share(on_progress, share_of_work))
            tried.update(zip(sizes, map(metrics.briefly, circuits), strict=True))
        else:
            on_progress(share_of_work)
        return min((size for size, result in tried.items() if _passes(result, target)), default=graph.n_edges)

    powers, large = [2**power for power in range(graph.n_edges.bit_length())], max(graph.n_edges / 16, _NEVER_LARGE)
    best = best_after((size for size in powers if size <= large), 0.4)
    best = best_after((size for size in powers if large < size < best), 0.1)
    for _ in range(2):
        best = best_after(_sizes_to_try(tried, best), 0.25)
    distinct = {result.edges: result for result in tried.values() if result.edges}
    return pruned_to_size(graph, scores, best), [distinct[edges] for edges in sorted(distinct)]


def _sizes_to_try(tried: Mapping[int, SizeTried], best: int) -> list[int]:
    """Just below `best`, and within the first step that jumps from falling short to overshooting."""
    smaller = sorted(size for size in tried if size < best)
    jumps = [(a, b) for a, b in pairwise(smaller) if (tried[a].faithfulness or 0) < 1 < (tried[b].faithfulness or 0)]
    steps = [*jumps[:1], (max(smaller, default=best), best)]
    return sorted({round(size) for step in steps for size in np.geomspace(*step, 5)} - {*tried, best})


def _passes(result: SizeTried, target: float) -> bool:
    """To overshoot is as much an error as to fall short."""
    if result.faithfulness is None:
        raise EdgewiseError(
            "Ablating every edge does not change the metric on these examples, so there is no circuit to find. "
            "Check that the corrupted prompts change the model's answer."
        )
    return abs(1 - result.faithfulness) + _MARGIN * (result.error or 0) <= 1 - target
