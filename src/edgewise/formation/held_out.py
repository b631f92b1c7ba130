"""Running a model on held-out sequences, and scoring its predictions and its attention there."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from edgewise.formation.languages import FIRST_SYMBOL, Language
from edgewise.models.loading.attention_only import AttentionOnly

TOKENS = 2**15
_CPU_BATCH_TOKENS = 2048

Logits = Float[Tensor, "row position vocab"]
Stream = Float[Tensor, "row position d_model"]
HeadScores = Float[Tensor, "layer head"]

StreamHook = Callable[[int, Tensor], Tensor]
"""Is given a layer's number and the residual stream that it would read, and returns the stream to read instead."""


@dataclass(frozen=True, eq=False)
class Activations:
    logits: Logits
    streams: Float[Tensor, "row stage position d_model"]  # as each layer reads it, and then after the last
    heads: Float[Tensor, "row layer position head d_head"]
    attention_scores: dict[str, HeadScores]


class HeldOut:
    """The same sequences for every seed and checkpoint, from a stream of random numbers that training never uses."""

    def __init__(self, language: Language, device: torch.device, tokens: int | None = None) -> None:
        self.language, self.device = language, device
        self.sample = language.sample(np.random.default_rng([0]), max((tokens or TOKENS) // language.context, 2))
        self.tokens = torch.as_tensor(self.sample.tokens, device=device)
        self._truth = torch.as_tensor(self.sample.distribution())
        size = max(_CPU_BATCH_TOKENS // language.context, 1) if self.tokens.is_cpu else len(self.tokens)
        self.batches = [slice(start, start + size) for start in range(0, len(self.tokens), size)]

    def smaller(self, language: Language) -> "HeldOut":
        """An eighth as many tokens of `language`, for secondary measurements."""
        return HeldOut(language, self.device, TOKENS // 8)

    @torch.no_grad()
    def logits(self, model: AttentionOnly) -> Logits:
        return torch.cat([model(self.tokens[rows, :-1]).logits for rows in self.batches])

    @torch.no_grad()
    def run_with_cache(self, model: AttentionOnly, hook: StreamHook = lambda layer, stream: stream) -> Activations:
        streams, heads, logits = [], [], []
        scores: dict[str, Tensor] = {}
        for rows in self.batches:
            x, z, patterns = [hook(0, model.embed(self.tokens[rows, :-1]))], [], []
            for i, layer in enumerate(model.layers):
                pattern, output = layer.attend(x[-1])
                x.append(hook(i + 1, x[-1] + layer.out(output.flatten(2))))
                z.append(output)
                patterns.append(pattern)
            for name, score in self.attention_scores(torch.cat(patterns, 1), rows).items():
                scores[name] = scores.get(name, 0) + score.view(len(patterns), -1)
            streams.append(torch.stack(x, 1))
            heads.append(torch.stack(z, 1))
            logits.append(model.finish(x[-1], len(model.layers)))
        return Activations(torch.cat(logits), torch.cat(streams), torch.cat(heads), scores)

    def gaps(self, logits: Logits) -> Float[Tensor, "row position"]:
        """KL(true ‖ model). Its mean is the expected loss minus the floor."""
        return (torch.xlogy(self._truth, self._truth) - self._truth * logits.cpu().double().log_softmax(-1)).sum(-1)

    def gap(self, logits: Logits) -> float:
        return float(self.gaps(logits).mean())

    def loss(self, logits: Logits) -> float:
        return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.tokens[:, 1:].flatten()))

    def closes_correctly(self, logits: Logits) -> Bool[Tensor, "row position"]:
        """Whether the likeliest closing bracket is the one that the language allows."""
        closing = slice(FIRST_SYMBOL + 1, None, 2)
        return logits[..., closing].argmax(-1).cpu() == self._truth[..., closing].argmax(-1)

    def attention_scores(
        self, patterns: Float[Tensor, "row head query key"], rows: slice = slice(None)
    ) -> dict[str, Tensor]:
        """Each head's mean attention on each kind of target. With `rows`, the part of that mean which they give."""
        names, weights = self._target_weights
        return dict(zip(names, (patterns.flatten(2) @ weights[rows].to(patterns)).sum(0).T, strict=True))

    def even_scores(self) -> dict[str, float]:
        """The attention scores of a head that attends evenly to every token so far."""
        causal = torch.ones(self.language.context, self.language.context, device=self.device).tril()
        even = (causal / causal.sum(1, keepdim=True)).expand(len(self.tokens), 1, -1, -1)
        return {name: float(score) for name, score in self.attention_scores(even).items()}

    @cached_property
    def _target_weights(self) -> tuple[list[str], Tensor]:
        """The scores' names, and the weight [row, query × key, score] of each attention probability in each score."""
        pos = np.arange(self.language.context)
        previous = np.broadcast_to(pos[:, None] - pos == 1, (len(self.tokens), len(pos), len(pos)))
        targets = self.sample.targets() | {"previous_token": previous}
        weights = [keys / np.float32(max(keys.any(-1).sum(), 1)) for keys in targets.values()]
        return list(targets), torch.as_tensor(np.stack(weights, -1), device=self.device).flatten(1, 2)
