"""Running a model on held-out sequences, with its activations in reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from edgewise.formation.languages import FIRST, Language
from edgewise.models.attention_only import AttentionOnly

TOKENS = 2**15
_SLICE = 2048  # tokens, on a CPU

Edit = Callable[[int, Tensor], Tensor]
"""From a layer's number and an activation there, what to go on with."""


def _unedited(layer: int, activation: Tensor) -> Tensor:
    return activation


@dataclass(frozen=True, eq=False)
class Observed:
    logits: Tensor  # [row, position, vocab]
    streams: Tensor  # [row, layer, position, d_model], as each layer reads it and then after the last
    heads: Tensor  # [row, layer, position, head, d_head]
    scores: dict[str, Tensor]  # each [layer, head]


class HeldOut:
    """The same sequences for every seed and checkpoint, from a stream of random numbers that training never uses."""

    def __init__(self, language: Language, device: torch.device, tokens: int | None = None) -> None:
        self.language, self.device = language, device
        self.sample = language.sample(np.random.default_rng([0]), max((tokens or TOKENS) // language.context, 2))
        self.tokens = torch.as_tensor(self.sample.tokens, device=device)
        self._truth = torch.as_tensor(self.sample.distribution())

    def fewer(self, language: Language) -> "HeldOut":
        """An eighth as many sequences, for measurements on the side."""
        return HeldOut(language, self.device, TOKENS // 8)

    @cached_property
    def _targets(self) -> tuple[list[str], Tensor]:
        """The scores' names, and [row, query × key, score]: what attention there adds to each."""
        places = np.arange(self.language.context)
        previous = np.broadcast_to(places[:, None] - places == 1, (len(self.tokens), len(places), len(places)))
        targets = self.sample.targets() | {"previous_token": previous}
        shares = [keys / np.float32(max(keys.any(-1).sum(), 1)) for keys in targets.values()]
        return list(targets), torch.as_tensor(np.stack(shares, -1), device=self.device).flatten(1, 2)

    def scores(self, patterns: Tensor, rows: slice = slice(None)) -> dict[str, Tensor]:
        """The mean attention of each head on each kind of target, from patterns [row, head, query, key]."""
        names, shares = self._targets
        return dict(zip(names, (patterns.flatten(2) @ shares[rows].to(patterns)).sum(0).T, strict=True))

    def even_scores(self) -> dict[str, float]:
        """Those of a head that attends evenly to every token so far."""
        seen = torch.ones(self.language.context, self.language.context, device=self.device).tril()
        even = (seen / seen.sum(1, keepdim=True)).expand(len(self.tokens), 1, -1, -1)
        return {name: float(score) for name, score in self.scores(even).items()}

    @torch.no_grad()
    def observe(self, model: AttentionOnly, stream: Edit = _unedited) -> Observed:
        streams, heads, logits = [], [], []
        scores: dict[str, Tensor] = {}
        for rows in self._slices():
            x = [stream(0, model.embed(self.tokens[rows, :-1]))]
            z, patterns = [], []
            for i, layer in enumerate(model.layers):
                pattern, own = layer.attend(x[-1])
                x.append(stream(i + 1, x[-1] + layer.out(own.flatten(2))))
                z.append(own)
                patterns.append(pattern)
            for name, score in self.scores(torch.cat(patterns, 1), rows).items():
                scores[name] = scores.get(name, 0) + score.view(len(patterns), -1)
            streams.append(torch.stack(x, 1))
            heads.append(torch.stack(z, 1))
            logits.append(model.finish(x[-1], len(model.layers)))
        return Observed(torch.cat(logits), torch.cat(streams), torch.cat(heads), scores)

    @torch.no_grad()
    def logits(self, model: AttentionOnly) -> Tensor:
        return self.map(lambda rows: model(self.tokens[rows, :-1]).logits)

    def map(self, function: Callable[[slice], Tensor]) -> Tensor:
        return torch.cat([function(rows) for rows in self._slices()])

    def gaps(self, logits: Tensor) -> Tensor:
        """[row, position]: KL(true ‖ model), whose mean is the expected loss less the floor."""
        return (torch.xlogy(self._truth, self._truth) - self._truth * logits.cpu().double().log_softmax(-1)).sum(-1)

    def gap(self, logits: Tensor) -> float:
        return float(self.gaps(logits).mean())

    def loss(self, logits: Tensor) -> float:
        return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.tokens[:, 1:].flatten()))

    def closes_rightly(self, logits: Tensor) -> Tensor:
        """[row, position]: whether the likeliest closing bracket is the one that can come."""
        return logits[..., FIRST + 1 :: 2].argmax(-1).cpu() == self._truth[..., FIRST + 1 :: 2].argmax(-1)

    def _slices(self) -> Iterator[slice]:
        size = max(_SLICE // self.language.context, 1) if self.tokens.is_cpu else len(self.tokens)
        return (slice(start, start + size) for start in range(0, len(self.tokens), size))
