"""What is measured of each subtask at a checkpoint: its accuracy, and its exact circuit by the usual engine."""

from collections.abc import Mapping
from functools import lru_cache, partial
from statistics import fmean

import numpy as np

from edgewise.circuits.soft import Blocks
from edgewise.engine.pairs import Pair, nearest_in_length, noisy_to_clean
from edgewise.formation.diagnostics import HeldOut, Logits
from edgewise.formation.languages import FIRST_SYMBOL, Dyck, DyckSample, Language, is_withheld
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import block_rows, pairs_in_blocks
from edgewise.models.decoder.tracing import trace_decoder
from edgewise.models.loading.attention_only import BOS, AttentionOnly, symbol_tokenizer
from edgewise.models.tokenizer import Tokenizer
from edgewise.options.commands import TrainingOptions
from edgewise.stats.similarity import noise_ceiling, similarities
from edgewise.stats.subtasks import SubtaskScores
from edgewise.store.formation import PartitionStability, SubtaskFigures, Withheld
from edgewise.tasks.builtin.sequences import DYCK_PARTITIONS, dyck, induction_example, span_of
from edgewise.tasks.task import Subtask, Task

_BLOCKS = 10

Circuits = Mapping[str, list[SubtaskScores]]
"""For each partition, the scores of its subtasks."""


@lru_cache
def tasks_of(language: Language) -> dict[str, Task]:
    """A task for each partition. The first one stands for the whole language."""
    if isinstance(language, Dyck):
        return {by: dyck(language.k, language.m, language.context, by) for by in DYCK_PARTITIONS}
    source = partial(induction_example, language.symbols, language.periods)
    return {"repeat": Task("induction", [Subtask("repeat", source)], metric="logit-diff")}


def subtask_circuits(model: AttentionOnly, language: Language, n: int) -> Circuits:
    """Scores every edge exactly, on `n` examples of each subtask. A subtask that has no usable pair is left out."""
    tasks, pairs = tasks_of(language), _pairs(language, n)
    transformer = trace_decoder(model).transformer
    batch_tokens = 8192 if model.device.type == "cuda" else 2048  # few enough for many models to share a GPU
    experiment = Experiment(transformer, pairs, next(iter(tasks.values())).metric, batch_tokens)
    sums, counts = patch_exactly(experiment, np.arange(transformer.graph.n_edges)).numpy(), pairs_in_blocks(pairs)
    owners = np.array([subtask for subtask, _ in block_rows(pairs)])
    return {
        by: [
            SubtaskScores(subtask.name, Blocks.from_sums(sums[own], counts[own]))
            for subtask in task.subtasks
            if (own := owners == subtask.name).any()
        ]
        for by, task in tasks.items()
    }


def partition_stability(subtasks: list[SubtaskScores]) -> PartitionStability:
    ceilings = [value for subtask in subtasks if (value := noise_ceiling(subtask.blocks)) is not None]
    return PartitionStability(**dict(similarities(subtasks).stability()), ceiling=fmean(ceilings) if ceilings else None)


def subtask_figures(held_out: HeldOut, logits: Logits) -> dict[str, SubtaskFigures]:
    """Each Dyck subtask's closing-bracket accuracy and gap, over all its held-out positions."""
    if not isinstance(held_out.sample, DyckSample):
        return {}
    correct, gaps = held_out.closes_correctly(logits).double(), held_out.gaps(logits)
    return {
        name: SubtaskFigures(accuracy=float(correct[positions].mean()), gap=float(gaps[positions].mean()))
        for name, positions in _subtask_positions(held_out).items()
    }


def withheld_figures(
    training: TrainingOptions, held_out: HeldOut, logits: Logits, circuits: Circuits
) -> Withheld | None:
    sample = held_out.sample
    if not isinstance(sample, DyckSample) or not is_withheld(training, sample).any():
        return None
    withheld, positions = is_withheld(training, sample), _subtask_positions(held_out)
    trained, correct = ~withheld & (sample.depth > 0), held_out.closes_correctly(logits).numpy()
    subtasks = circuits["distance" if training.withhold_distances else "depth"]
    is_mostly_withheld = np.array([2 * withheld[positions[s.name]].sum() > positions[s.name].sum() for s in subtasks])
    similarity = similarities(subtasks)
    across = similarity.pair_weights(np.flatnonzero(is_mostly_withheld), np.flatnonzero(~is_mostly_withheld))
    return Withheld(
        subtasks=[subtasks[i].name for i in np.flatnonzero(is_mostly_withheld)],
        accuracy=correct[withheld].mean(),
        gap=held_out.gaps(logits).numpy()[withheld].mean(),
        other_accuracy=correct[trained].mean() if trained.any() else None,
        similarity=similarity.mean(across),
    )


def _subtask_positions(held_out: HeldOut) -> dict[str, np.ndarray]:
    """For each subtask, a mask [row, position] of the held-out predictions that belong to it."""
    language = held_out.language
    assert isinstance(language, Dyck)
    return {
        subtask.name: np.isin(getattr(held_out.sample, by), span_of(subtask, language.k, language.m))
        for by, task in tasks_of(language).items()
        for subtask in task.subtasks
    }


@lru_cache
def _pairs(language: Language, n: int) -> list[Pair]:
    """The pairs that `stability` draws at seed 0. No two partitions have a subtask of the same name."""
    tokenizer = Tokenizer(symbol_tokenizer(language.symbols), BOS, frozenset(), FIRST_SYMBOL + len(language.symbols))
    subtasks = [(task, subtask) for task in tasks_of(language).values() for subtask in task.subtasks]
    blocks, pairs = min(_BLOCKS, n), []
    for task, subtask in subtasks:
        for index in range(n):
            example = nearest_in_length(task.candidates(subtask, index, seed=0, blocks=blocks), tokenizer, task.metric)
            if isinstance(pair := noisy_to_clean(index, example, tokenizer, task.metric, "error"), Pair):
                pairs.append(pair.placed(subtask.name, blocks))
    return pairs
