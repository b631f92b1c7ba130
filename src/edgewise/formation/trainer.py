"""Next-token training under AdamW. A step's batch depends on the seed and the step alone, so a run resumes exactly."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from edgewise.formation.gradients import gradients_of
from edgewise.formation.languages import FIRST_SYMBOL, DyckSample, language_for
from edgewise.models.loading.attention_only import BOS, PAD, AttentionOnly, AttentionOnlyConfig
from edgewise.options.commands import TrainingOptions

Arrays = Mapping[str, np.ndarray]

_STEPS_PER_DRAW = 10  # their batches are sampled together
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


def is_withheld(training: TrainingOptions, sample: DyckSample) -> Bool[np.ndarray, "row position"]:
    """Marks every prediction in a withheld state. Leaving out only the closing brackets would teach that none comes."""
    chosen = np.isin(sample.depth, training.withhold_depths) | np.isin(sample.distance, training.withhold_distances)
    return np.asarray(chosen & (sample.depth > 0))
