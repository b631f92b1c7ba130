"""The truth about a pair: the D of two masks that are trained to raise it, on examples that no verdict sees.

1. Score many further examples of both subtasks, and start each mask from the ranking of their own edges.
2. Knock out a soft mask over all edges on a batch of both, and take a step of Adam that raises the damage to the mask's
   own subtask and lowers the damage to the other.
3. Knock out each mask's top edges on yet other examples.
"""

import json
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import torch
from scipy.stats import rankdata

from benchmarks.ground_truth.tasks import MODELS
from benchmarks.verdicts.pairs import SUBTASKS, Case
from edgewise import Task
from edgewise.circuits.hard import top_edges
from edgewise.engine.batches import Batch
from edgewise.engine.pairs import Pair
from edgewise.methods import fisher
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import intervene, knocked_out, total_variation
from edgewise.methods.masks import TEMPERATURE, MaskState, soft_mask
from edgewise.options.groups import HardwareOptions, ModelSpec, ScoringOptions
from edgewise.pipeline.examples import draw_examples
from edgewise.stats.verdicts import FIRST_RATIO, Shares
from edgewise.workers.scorer import Scorer, load_scorer

FOLDER = Path("runs/verdicts/audits")
TRAINING, TESTING, IN_A_BATCH = 96, 48, 8
"""Examples of each subtask."""
SEEN = 96
"""Verdicts are made on a subtask's first examples. The audit has no prompt of so many."""
EDGES, STEPS, LEARNING_RATE = 100, 24, 0.25


def audit(case: Case) -> dict[str, float]:
    """D and its standard error, and the D of the ranking that the masks start from. They are kept under runs/."""
    path = FOLDER / f"{case.model}, {case.a}, {case.b}.json"
    if not path.exists():
        result = _audited(_scorer(case.model), case)
        FOLDER.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


@cache
def _scorer(model: str) -> Scorer:
    scoring = ScoringOptions(method="fisher", metric="kl", probes=1)
    return load_scorer(ModelSpec(MODELS[model], None, scoring, HardwareOptions(device="cpu")))


def _audited(scorer: Scorer, case: Case) -> dict[str, float]:
    a, b = (_unseen_pairs(scorer, name, side) for side, name in enumerate((case.a, case.b)))
    experiment = Experiment(scorer.model.network, [], "kl", batch_tokens=4096)
    mixed = ([*a[i : i + IN_A_BATCH], *b[i : i + IN_A_BATCH]] for i in range(0, TRAINING, IN_A_BATCH))
    with torch.no_grad():
        batches = [_MixedBatch(experiment, next(replace(experiment, pairs=pairs).batches())) for pairs in mixed]
        scores = np.array([batch.mean_scores(scorer) for batch in batches])
    shares = [Shares.of(scores[:, side], are_divergences=True) for side in (0, 1)]
    starts = [_starting_scores(shares[side], shares[1 - side]) for side in (0, 1)]
    trained = [_trained(start, side, batches) for side, start in enumerate(starts)]

    sets = [np.flatnonzero(top_edges(each, EDGES)) for each in (*trained, *starts)]
    on_a, on_b = (
        intervene(replace(experiment, pairs=own[TRAINING:]), knocked_out, sets)[1:, 0].numpy() for own in (a, b)
    )
    (value, error), (ranking, _) = (_dissociation(on_a[[0, i, i + 1]], on_b[[0, i + 1, i]]) for i in (1, 3))
    return {"value": value, "error": error, "ranking": ranking}


def _unseen_pairs(scorer: Scorer, name: str, side: int) -> list[Pair]:
    """No two have a prompt in common. A pair's `block` says which side it is of."""
    subtask = SUBTASKS[name]
    chunks = (draw_examples(scorer, Task(name, [subtask]), subtask, range(i, i + SEEN)) for i in count(0, SEEN))
    seen = {prompt for pair in next(chunks).known_pairs() for prompt in pair.prompt_tokens}

    def is_new(pair: Pair) -> bool:
        was_new = seen.isdisjoint(pair.prompt_tokens)
        seen.update(pair.prompt_tokens)
        return was_new

    pairs = filter(is_new, chain.from_iterable(drawn.known_pairs() for drawn in chunks))
    return [replace(pair, block=side, is_row=True) for pair in islice(pairs, TRAINING + TESTING)]


class _MixedBatch:
    def __init__(self, experiment: Experiment, batch: Batch) -> None:
        model = batch.model
        self._experiment, self._batch, self._runner = experiment, batch, experiment.runner_on(batch)
        self._sides = torch.tensor([pair.block for pair in batch.pairs])
        clean = model.logits(model.final_stream(batch.clean, batch.packed)).softmax(-1)
        self._distance = partial(total_variation, clean, lengths=[len(pair.answer) for pair in batch.pairs])
        corrupted = self._distance(model.logits(batch.run_corrupted()[1]))
        self._scales = torch.stack([corrupted[self._sides == side].sum() for side in (0, 1)])[self._sides]

    def mean_scores(self, scorer: Scorer) -> list[np.ndarray]:
        scores = fisher.score(self._experiment, self._batch, scorer.options).edges
        return [scores[self._sides == side].mean(0).numpy() for side in (0, 1)]

    def gradient(self, mask: np.ndarray, side: int) -> np.ndarray:
        """That of the damage to the other side minus the damage to `side`, in how far each edge is knocked out."""
        weights = torch.where(self._sides == side, -1, 1) / self._scales

        def loss(final: torch.Tensor) -> torch.Tensor:
            return weights @ self._distance(self._batch.model.logits(final))

        return -self._runner.gradient(1 - 0.999 * mask, self._batch.clean, loss)  # a weight of 0 has no gradient


def _starting_scores(own: Shares, other: Shares) -> np.ndarray:
    """The ranking's edges come first. Those that it rules out stay within reach, if they are large."""
    by_excess, by_size = rankdata(-own.excess_over(other, FIRST_RATIO)), rankdata(-own.mean)
    return -np.log(np.minimum(by_excess, 3 * EDGES + by_size))


def _trained(start: np.ndarray, side: int, batches: list[_MixedBatch]) -> np.ndarray:
    state = MaskState(start, *np.zeros((2, len(start))))
    for step in range(STEPS):
        mask = soft_mask(state.scores, EDGES)
        at_mask, slopes = batches[step % len(batches)].gradient(mask, side), mask * (1 - mask) / TEMPERATURE
        state = state.after_step(slopes * (at_mask - slopes @ at_mask / slopes.sum()), step, LEARNING_RATE)
    return state.scores


def _dissociation(on_a: np.ndarray, on_b: np.ndarray) -> tuple[float, float]:
    """Each is [3, example]: the distance of the corruption, and those without its own edges and without the other's."""
    value = variance = 0.0
    for corrupted, own, other in on_a, on_b:
        gap = (own - other).sum() / corrupted.sum()
        value += gap / 2
        variance += np.var(own - other - gap * corrupted, ddof=1) * len(own) / corrupted.sum() ** 2 / 4
    return float(value), float(np.sqrt(variance))
