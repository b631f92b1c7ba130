"""The checks that every model passes before it is scored. The model's own forward pass is the truth in each."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgewise.errors import EdgewiseError
from edgewise.models.heads import SplitAttention
from edgewise.models.layouts import EMBEDDING, Layout
from edgewise.models.packing import KVSegment, PackedBatch
from edgewise.models.patching import CircuitRunner
from edgewise.models.programs import Program
from edgewise.models.sublayers import Sublayer
from edgewise.models.tensors import widen
from edgewise.models.tracing import Trace
from edgewise.models.transformer import Transformer

TOLERANCE = {torch.float64: 1e-4, torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
"""The error that any one token may have, relative to its vector's length. docs/models.md has what rounding gives."""

_MOST_ROUNDING = 0.02  # the most that is put down to rounding in a sublayer that is unusually sensitive to it
_PROBE_LENGTH = 16
_LONGEST_WINDOW = 1024  # a longer sliding window would take too long to cross


class Mismatch(Exception):
    """Its message says what differs from the model's own forward pass."""


def probe_tokens(config: Any, vocab: int, context: int) -> Tensor:
    """[1, position]: ordinary tokens, and enough of them to cross a sliding window where that is affordable."""
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size"))
    crossed = [window + 8 for window in windows if isinstance(window, int) and window <= _LONGEST_WINDOW]
    length = min(max([_PROBE_LENGTH, *crossed]), context)
    ids = np.random.default_rng(0).integers(vocab // 8 + 2, vocab // 2 + 2, length) % vocab
    return torch.from_numpy(ids)[None]


def relative_errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each token. A vector that is nearly zero is measured against a typical one."""
    ours, theirs = widen(ours).to(theirs.device), widen(theirs)
    sizes = theirs.norm(dim=-1)
    return (
        ((ours - theirs).norm(dim=-1) / (sizes + 0.1 * sizes.median()).clamp(min=1e-30)).nan_to_num(torch.inf).flatten()
    )


class TrialBatch:
    """The traced input as the shorter row of a batch of two, with its first tokens cached.

    A part of the model gives the traced output here only if padding, the cache and the other row leave it alone.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, length, device = trace, trace.tokens.shape[1], trace.tokens.device
        cut = length // 3
        # Each part lists the traced positions that fill its tokens. The other row repeats only the first few, so that
        # it does not have the same mean, nor pad the traced row with the very token that came next.
        other, ours = [-i % max(cut, 1) for i in range(length)], list(range(length - 1))
        self._parts = [other[: cut + 1], ours[:cut]], [other[cut + 1 :], ours[cut:]]
        first, second = ([tuple(trace.tokens[0, row].tolist()) for row in part] for part in self._parts)
        self._first = PackedBatch(first, [0, 0], (), [0, 0], device)
        self._cache = KVSegment(self._first.grid_positions, {})
        self._second = PackedBatch(second, [cut + 1, cut], (self._cache,), [0, 0], device)
        self._tolerance = TOLERANCE[trace.embedding.dtype]

    def check_embedding(self, layout: Layout) -> float:
        self._cache.states[EMBEDDING] = (self._first.to_rows(self._first.tokens[None, :, None])[0],)
        return self._compare("the embedding", layout.embed(self._second.tokens, self._second), self._trace.embedding)

    def check(self, read: Tensor, plain: Program, sublayer: Sublayer) -> float:
        """`read` is the stream that the sublayer read in the traced run, and `plain` its program as it ran there."""
        sublayer, traced = replace(sublayer, is_last=False), sublayer.program.output.traced
        assert traced is not None
        first, second = (read[0, [*other, *ours]] for other, ours in self._parts)
        self._cache.states[sublayer.number] = sublayer(first, self._first).state
        with torch.enable_grad():  # as two variants with gradients, which is the most that is asked of a sublayer
            activations = sublayer(torch.stack([second.flip(0), second]).requires_grad_(), self._second)
        # In 16 bits, rounding can send a few tokens to other experts.
        quantile = 0.8 if sublayer.name.startswith("m") and read.element_size() == 2 else 1.0
        compare = partial(self._compare, traced=traced, rounding=lambda: _effect_of_rounding(plain, read))
        error = compare("its output", activations.write[1].detach(), quantile=quantile)
        if isinstance(sublayer, SplitAttention):
            self._compare("its norm", sublayer.pre_norm(second), sublayer.before.by_token(read))
            heads = sublayer.output(activations)[1]
            error = max(error, compare("the sum of its heads", sublayer.write_of(heads)))
            inputs, qkv = [0, 3 * sublayer.n_heads - 1], sublayer.project(second)
            qkv[:, inputs] = 0
            sublayer.project_each([second[None]], [inputs], [qkv])
            self._compare("a head's projection", qkv.flatten(1), sublayer.project(read).flatten(2))
        return error

    def _compare(
        self, what: str, ours: Tensor, traced: Tensor, quantile: float = 1.0, rounding: Callable[[], float] = float
    ) -> float:
        positions = self._parts[1][1]
        error = float(
            relative_errors(ours[-len(positions) :], traced[0, positions])
            .cpu()
            .quantile(quantile, interpolation="lower")
        )
        if error > self._tolerance and error > min(10 * rounding(), _MOST_ROUNDING):
            raise Mismatch(f"{what} is {error:.1%} off the model's own, in a batch with padding and another example")
        return error


def _effect_of_rounding(program: Program, read: Tensor) -> float:
    """How far the model's own output moves when its input changes in the last bit, which Pythia magnifies."""
    signs = torch.randn(read.shape, generator=torch.Generator().manual_seed(0)).sign().to(read)
    return float(relative_errors(program(read * (1 + torch.finfo(read.dtype).eps * signs)), program(read)).max())


@torch.no_grad()
def check_whole(model: Transformer, trace: Trace) -> dict[str, float]:
    """The error of each check on the model as a whole, by what it shows."""
    clean = tuple(trace.tokens[0].tolist())
    n = min(len(clean), _PROBE_LENGTH) - 2
    # The second row shares a cached prefix with the first, and has other tokens after it.
    rows, cache = [clean[-n:], clean[:n][:0:-1]], model.prefill([clean[:-n]] * 2)
    packed = PackedBatch(rows, [len(clean) - n] * 2, cache, [n, 0], model.device)
    embedding, corrupted = (model.embed(tokens, packed) for tokens in (packed.tokens, packed.tokens.roll(1)))
    outputs, final = model.run(embedding, packed)
    assert trace.final_stream.traced is not None
    writes = (each.write_of(outputs.parts[each.name]).to(model.device) for each in model.sublayers)
    every_edge = np.ones(model.graph.n_edges, dtype=bool)
    compared = {
        "The sources add up to the stream": (packed.at_scored(sum(writes, outputs.parts["input"])), final),
        "The unembedding gives the model's logits": (
            model.logits(trace.final_stream.traced[0, -n:]),
            trace.logits[0, -n:],
        ),
        "The logits equal the model's own": (model.logits(final), trace.logits[0, -n:]),
        "Patching every edge gives the other run": (
            CircuitRunner(model, packed, corrupted).run(every_edge, embedding),
            final,
        ),
    }
    errors = {}
    for number, (claim, (ours, theirs)) in enumerate(compared.items()):
        ours, theirs = (widen(x) - widen(x).mean(-1, keepdim=True) for x in (ours, theirs))
        errors[claim] = float(relative_errors(ours, theirs).median())
        # In 16 bits, rounding grows from layer to layer in the last two. There the checks of each sublayer decide.
        is_decisive = number < 2 or model.dtype.itemsize > 2
        if is_decisive and errors[claim] > TOLERANCE[model.dtype]:
            raise EdgewiseError(f"The model fails a check by {errors[claim]:.1%}: {claim.lower()}.")
    return errors
