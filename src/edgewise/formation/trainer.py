"""Next-token training under AdamW, from one checkpoint to the next, and measuring the model and its subtasks there.

A step's batch depends on the seed and the step alone, so a run resumes exactly.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import lru_cache, partial
from statistics import fmean
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from edgewise.circuits.soft import Blocks
from edgewise.engine.pairs import Pair, nearest_in_length, noisy_to_clean
from edgewise.errors import EdgewiseError
from edgewise.formation.diagnostics import (
    HeldOut,
    Logits,
    diagnose,
    follow_ups,
    patch_swapped_brackets,
    shown_attention,
)
from edgewise.formation.gradients import gradients_of
from edgewise.formation.languages import FIRST_SYMBOL, Dyck, DyckSample, Language, is_withheld, language_for
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import block_rows, pairs_in_blocks
from edgewise.models.decoder.tracing import trace_decoder
from edgewise.models.devices import checked_device
from edgewise.models.loading.attention_only import BOS, PAD, AttentionOnly, AttentionOnlyConfig, symbol_tokenizer
from edgewise.models.tokenizer import Tokenizer
from edgewise.options.commands import TrainingOptions
from edgewise.stats.similarity import noise_ceiling, similarities
from edgewise.stats.subtasks import SubtaskScores
from edgewise.store.folder import Piece
from edgewise.store.formation import (
    CheckpointRecord,
    CurvePoint,
    LastInterventions,
    PartitionStability,
    SubtaskFigures,
    Withheld,
)
from edgewise.tasks.builtin.completions import DYCK_PARTITIONS, dyck, induction_example, span_of
from edgewise.tasks.task import Subtask, Task
from edgewise.workers.scorer import scoring_trial

Arrays = Mapping[str, np.ndarray]

_STEPS_PER_DRAW = 10  # their batches are sampled together
_CURVE_STEPS = 50  # the gap is measured this often, and at every checkpoint
Circuits = Mapping[str, list[SubtaskScores]]
"""For each partition, the scores of its subtasks."""

_N_BLOCKS = 10
_BLOCKS = "blocks."
_LARGE_BLOCK_BYTES = 32_000_000
_MOMENTS = ("exp_avg", "exp_avg_sq")


def config_for(training: TrainingOptions) -> AttentionOnlyConfig:
    language = language_for(training)
    return AttentionOnlyConfig(
        vocab_size=FIRST_SYMBOL + len(language.symbols),
        max_position_embeddings=training.context,
        num_hidden_layers=training.layers,
        num_attention_heads=training.heads,
        head_dim=training.d_head,
        hidden_size=training.width,
        norm=training.norm,
        language={"name": training.language, **asdict(language)},
        bos_token_id=BOS,
        pad_token_id=PAD,
    )


class Trainer:
    def __init__(self, training: TrainingOptions, device: torch.device) -> None:
        self.training, self.device, self.step = training, device, 0
        # Once glibc has freed a block this large, it keeps smaller ones for reuse, which spares each step page faults.
        torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(training.seed)
            self.model = AttentionOnly(config_for(training)).to(device)
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), training.learning_rate, weight_decay=training.weight_decay, fused=True
        )

    def state(self) -> Arrays:
        """A copy of the weights, named `model.*`, and of AdamW's two moments."""
        state = {}
        for name, weight in self.model.named_parameters():
            state[f"model.{name}"] = weight
            state |= {f"{kind}.{name}": self._optimizer.state[weight][kind] for kind in _MOMENTS if self.step}
        return {name: value.detach().cpu().numpy().copy() for name, value in state.items()}

    def restore(self, step: int, state: Arrays) -> None:
        self.step = step
        for name, weight in self.model.named_parameters():
            weight.detach().copy_(torch.tensor(state[f"model.{name}"]))
            if step:
                moments = {kind: torch.tensor(state[f"{kind}.{name}"], device=self.device) for kind in _MOMENTS}
                self._optimizer.state[weight] = moments | {"step": weight.new_tensor(step)}

    def run_to(self, step: int) -> None:
        with gradients_of(self.model) as add_gradient:
            for tokens, loss_weights in batches(self.training, range(self.step, step), self.device):
                self._optimizer.zero_grad()
                add_gradient(tokens, loss_weights)
                self._optimizer.step()
                self.step += 1


def batches(training: TrainingOptions, steps: range, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each step's tokens [row, context + 1], and the weights [row, context] of its predictions, which sum to 1."""
    language, size = language_for(training), training.batch_size
    for step in steps:
        draw, index = divmod(step, _STEPS_PER_DRAW)
        if index == 0 or step == steps.start:
            sample = language.sample(np.random.default_rng([1, training.seed, draw]), _STEPS_PER_DRAW * size)
            counted = np.ones_like(sample.tokens[:, 1:], dtype=bool)
            if isinstance(sample, DyckSample) and (training.withhold_depths or training.withhold_distances):
                counted = ~is_withheld(training, sample)
            tokens = torch.as_tensor(sample.tokens, device=device).unflatten(0, (_STEPS_PER_DRAW, size))
            loss_weights = torch.as_tensor(counted, device=device).unflatten(0, (_STEPS_PER_DRAW, size)).float()
            loss_weights /= loss_weights.sum((1, 2), keepdim=True)
        yield tokens[index], loss_weights[index]


@torch.inference_mode(False)
@torch.enable_grad()
def next_checkpoint(training: TrainingOptions, device_name: str | None, earlier: Piece | None, step: int) -> Piece:
    """Trains from `earlier` to `step`. The piece has the trainer's state, each subtask's scores and the figures."""
    trainer, held_out, notices = _restored(training, device_name, earlier)
    model, since = trainer.model, trainer.step
    curve, seconds = _train(trainer, held_out, step)
    cache, circuits = held_out.run_with_cache(model), subtask_circuits(model, held_out.language, training.n)
    record = CheckpointRecord(
        **dict(diagnose(model, held_out, cache)),
        step=step,
        subtasks=subtask_figures(held_out, cache.logits),
        stability={by: partition_stability(subtasks) for by, subtasks in circuits.items() if len(subtasks) > 1},
        withheld=withheld_figures(training, held_out, cache.logits, circuits),
        attention=shown_attention(model, cache),
        circuits={s.name: s.blocks.mean().tolist() for subtasks in circuits.values() for s in subtasks},
        since=since,
        curve=curve,
        seconds=seconds,
        device=str(trainer.device),
        notices=list(notices) or None,
    )
    return Piece({**trainer.state(), **_block_arrays(circuits)}, record.to_json())


@torch.inference_mode(False)
@torch.enable_grad()
def intervene(training: TrainingOptions, device_name: str | None, checkpoint: Piece) -> Piece:
    """The post's experiments on a Dyck model."""
    trainer, held_out, _ = _restored(training, device_name, checkpoint)
    assert isinstance(held_out.language, Dyck)
    found = LastInterventions(
        follow_ups=follow_ups(trainer.model, held_out) if training.layers > 1 else None,
        patching=patch_swapped_brackets(trainer.model, held_out.language) if training.k > 1 else None,
    )
    return Piece({}, found.to_json())


def blocks_in(checkpoint: Piece) -> dict[str, Blocks]:
    """Each subtask's scores, by block of examples."""
    arrays, names = checkpoint.tensors, checkpoint.record["circuits"]
    return {name: Blocks(arrays[f"{_BLOCKS}{name}"], arrays[f"{_BLOCKS}{name}.counts"]) for name in names}


def _restored(
    training: TrainingOptions, device_name: str | None, checkpoint: Piece | None
) -> tuple[Trainer, HeldOut, Sequence[str]]:
    """The last item is the notices about the device."""
    device, notices = checked_device(device_name, _training_trial)
    trainer = Trainer(training, device)
    if checkpoint:
        trainer.restore(checkpoint.record["step"], checkpoint.tensors)
    return trainer, HeldOut(language_for(training), device), notices


def _block_arrays(circuits: Circuits) -> Arrays:
    return {
        f"{_BLOCKS}{subtask.name}{suffix}": array
        for subtasks in circuits.values()
        for subtask in subtasks
        for suffix, array in (("", subtask.blocks.scores), (".counts", subtask.blocks.counts))
    }


def _train(trainer: Trainer, held_out: HeldOut, step: int) -> tuple[list[CurvePoint], float]:
    """Trains up to `step`. Gives the gaps on the way, and the seconds that training alone took."""
    curve, seconds = [], 0.0
    for stop in (*range((trainer.step // _CURVE_STEPS + 1) * _CURVE_STEPS, step, _CURVE_STEPS), step):
        started = perf_counter()
        trainer.run_to(stop)
        trainer.model.lm_head.bias.cpu()  # waits for the device
        seconds += perf_counter() - started
        curve.append(CurvePoint(step=stop, gap=held_out.gap(held_out.logits(trainer.model))))
        if not math.isfinite(curve[-1].gap):
            raise EdgewiseError(f"Training diverged by step {stop:,}. Lower the learning rate, and use a new folder.")
    return curve, seconds


def _training_trial(device: torch.device) -> list[Tensor]:
    """Trains, diagnoses and scores a tiny model, so that a device's results can be checked against the CPU's."""
    training = TrainingOptions(m=2, context=8, heads=2, d_head=4, batch_size=8, steps=2)
    trainer, held_out = Trainer(training, device), HeldOut(language_for(training), device, tokens=256)
    trainer.run_to(training.steps)
    cache = held_out.run_with_cache(trainer.model)
    copying = np.array(diagnose(trainer.model, held_out, cache).heads["copying"], dtype=np.float32)
    # AdamW's first moments are averages of the gradients. The weights themselves barely move in two steps.
    moments = np.hstack([value.ravel() for name, value in trainer.state().items() if name.startswith("exp_avg.")])
    return [cache.logits, torch.as_tensor(copying), torch.as_tensor(moments), *scoring_trial(device)]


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
    blocks, pairs = min(_N_BLOCKS, n), []
    for task, subtask in subtasks:
        for index in range(n):
            example = nearest_in_length(task.candidates(subtask, index, seed=0, blocks=blocks), tokenizer, task.metric)
            if isinstance(pair := noisy_to_clean(index, example, tokenizer, task.metric, "error"), Pair):
                pairs.append(pair.placed(subtask.name, blocks))
    return pairs
