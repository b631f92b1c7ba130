"""The parts of a decoder: its sublayers, its norms and its unembedding.

A sublayer reads the residual stream once, and adds one vector to it at each token:

    stream after = carry ⊙ stream + write,   where the carry is a constant, and in most models 1.

A norm's gain, bias and kind are measured from what it does, so it does not matter how a model stores or writes it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from edgewise.circuits.graph import MIXTURE, STATE_SPACE
from edgewise.models.decoder.layouts import EMBEDDING, Layout
from edgewise.models.decoder.packing import CachedState, PackedBatch
from edgewise.models.products import plain_matrix
from edgewise.models.programs import Program, tensors_in
from edgewise.models.tensors import FinalStream, Logits, Stream, widen

_LARGE, _SMALL = 2.0**6, 2.0**-9  # a norm's probes, far above and near √ε, whose sizes 16 bits hold exactly

Held = Mapping[int, Tensor]
"""What a run keeps for later sublayers: its embedding under `EMBEDDING`, and by depth the streams of shared keys."""


class Activations(NamedTuple):
    """What one sublayer computed. Only attention that is split into heads has qkv, heads and attn_out."""

    read: Stream  # a view of the stream for this sublayer alone, so that its gradient is this sublayer's alone
    write: Stream
    state: CachedState = ()
    qkv: Tensor | None = None
    heads: Tensor | None = None
    attn_out: Tensor | None = None  # before any norm that follows attention
    beside: Tensor | None = None  # what `Sublayer.beside` gave


@dataclass(frozen=True, eq=False)
class Sublayer:
    """An MLP, a mixture of experts, a state-space mixer, or attention that is kept whole. It is one node."""

    name: str
    number: int
    n_read: int
    """How many sublayers have written to the stream that it reads. In a parallel block, that is less than `number`."""
    is_last: bool
    """Whether no later sublayer looks across tokens, so that only its output at the scored tokens matters."""
    device: torch.device
    program: Program
    layout: Layout | None
    """None if it treats each token by itself."""
    carry: Tensor | None
    columns: slice | None
    """Which of the embedding's columns it takes beside the stream. They arrive by its edge from `input`."""

    @property
    def path(self) -> str:
        """The path of its main module, which is its attention or else its largest."""
        modules = self.program.modules
        return max(modules, key=lambda path: ("Attention" in type(modules[path]).__name__, _size(modules[path])))

    @property
    def kind(self) -> str | None:
        """What it is, where its name does not say."""
        modules = self.program.modules.values()
        if self.name[0] == "m" and any("expert" in part for each in modules for part, _ in each.named_children()):
            return MIXTURE
        if self.name[0] == "s" and any("Mamba" in type(each).__name__ for each in modules):
            return STATE_SPACE
        return None

    @property
    def nodes(self) -> list[str]:
        return [self.name]

    @property
    def destinations(self) -> list[str]:
        return [self.name]

    @property
    def is_coupled(self) -> bool:
        """Whether the input of one of its nodes changes the outputs of the others."""
        return False

    def depth_of(self, place: int) -> int:
        """How many sublayers have written to the stream that one of its `destinations` reads."""
        return self.n_read

    def beside(self, held: Held) -> Tensor | None:
        """What it takes other than the stream at its own depth."""
        return None if self.columns is None else held[EMBEDDING][..., self.columns].to(self.device)

    def carried(self, stream: Stream) -> Stream:
        """What is left of the stream when the write is added to it."""
        stream = stream.to(self.device)
        return stream if self.carry is None else (stream * self.carry).to(stream.dtype)

    def __call__(self, stream: Stream, packed: PackedBatch, beside: Tensor | None = None) -> Activations:
        x = read = stream.to(self.device)[...]
        if beside is not None:
            x = torch.cat([read, beside.to(read).expand(*read.shape[:-1], -1)], -1)
        if self.layout is None:
            by_token = packed.stand_ins.get(self.name, self.program.by_token)
            return Activations(read, self._where_needed(by_token, x, packed, read.shape[-1]), beside=beside)
        write, state = self.layout.run(self.program, x.reshape(-1, *x.shape[-2:]), packed, self.number)
        return Activations(read, write.view_as(read).to(read.dtype), state, beside=beside)

    def output(self, activations: Activations) -> Tensor:
        """What it adds to the stream, in the form that `expand` takes."""
        return widen(activations.write.detach())

    def expand(self, output: Tensor, into: Tensor) -> None:
        """Write each node's output as a vector in the stream, `into` [node, token, d_model]."""
        into[0].copy_(output)

    def write_of(self, output: Tensor) -> Stream:
        """All that the sublayer adds to the stream when its nodes give `output`."""
        return output

    def share_of(self, output: Tensor, amounts: Tensor) -> Tensor:
        """`output`, with each node's part times its number in `amounts` [..., node]."""
        return amounts.to(output)[..., None] * output

    def in_stream(self, output: Tensor) -> Stream:
        """What a change of the nodes' outputs by `output` adds to the stream."""
        return output

    def products(self, output: Tensor, gradient: Stream) -> Tensor:
        """Each node's part of `output` times a `gradient` in the stream, as [token, node]."""
        return (output * gradient).sum(-1, keepdim=True)

    def _where_needed(self, function: Callable[[Tensor], Tensor], x: Tensor, packed: PackedBatch, width: int) -> Stream:
        if not self.is_last:
            return function(x)
        scored = packed.at_scored(x)
        return packed.from_scored(function(scored) if scored.numel() else x.new_zeros(*scored.shape[:-1], width))


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@dataclass(frozen=True, eq=False)
class Norm:
    """gain ⊙ x̂ + bias, where x̂ = x/σ (RMSNorm), or (x − mean)/σ if `centred` (LayerNorm), or x if not `scaled`."""

    gain: Tensor  # in float32 or wider, as the bias is
    bias: Tensor
    eps: float
    centred: bool
    scaled: bool

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centred else x

    def scale(self, x: Tensor) -> Tensor:
        """1/σ, as [..., 1] in float32 or wider."""
        if not self.scaled:
            return self.gain.new_ones(*x.shape[:-1], 1)
        x, wide = self.centre(widen(x)) if self.centred else x, self.gain.dtype
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, wide))
        return torch.rsqrt(length.square() / x.shape[-1] + self.eps)

    def __call__(self, x: Tensor) -> Tensor:
        return self.centre(widen(x)) * self.scale(x) * self.gain + self.bias


def measure_norm(function: Callable[[Tensor], Tensor], like: Tensor) -> Norm:
    """The norm that `function` would be, if it is one. The caller checks that on real inputs."""
    signs = widen(like.new_ones(like.shape[-1]))
    signs[1::2] = -1
    unit = (signs - signs.mean()) / signs.std(correction=0)
    probes = torch.stack([0 * unit, _SMALL * unit, _LARGE * unit, 2 * _LARGE * unit, _LARGE * (unit + 1)])
    bias, *results = widen(function(probes.to(like.dtype)))
    small, large, larger, shifted = ((result - bias) / unit for result in results)
    centred = bool((shifted - large).norm() < 0.1 * large.norm())
    if larger.norm() > 1.5 * large.norm():
        return Norm(large / _LARGE, bias, 0.0, centred, scaled=False)
    # A probe of size s gives gain · s / √(s² + ε), so two sizes give both.
    ratio = float(small @ large / (large @ large)) ** 2
    eps = max((_SMALL * _LARGE) ** 2 * (1 - ratio) / (ratio * _LARGE**2 - _SMALL**2), 1e-30)
    return Norm(large * math.hypot(_LARGE, eps**0.5) / _LARGE, bias, eps, centred, scaled=True)


class Unembedding:
    """From the final stream to the logits, by the model's own final norm, unembedding and any later cap or scale."""

    def __init__(self, program: Program, model: Any, device: torch.device) -> None:
        self.program, self.device = program, device
        last = [call for call in program.calls if not call.function][-1]
        self._module, product = (
            program.modules[last.path],
            next(x for x in program.output.ancestors() if x.call is last),
        )
        self._before, self._after = Program.of(product.inputs()[0], model), Program.of(program.output, model, product)
        is_plain = isinstance(self._module, nn.Linear) and plain_matrix(self._module) is not None
        is_elementwise = all(call.function and not tensors_in(call.arguments) for call in self._after.calls)
        self._has_rows = is_plain and is_elementwise

    def __call__(self, final: FinalStream) -> Logits:
        final = final.to(self.device)
        if not self._has_rows:
            return widen(self.program.by_token(final))
        return self._after.by_token(widen(self._module(self._before.by_token(final))))

    def only(self, final: FinalStream, tokens: Int[Tensor, "scored k"]) -> Float[Tensor, "... scored k"]:
        """The logits of `tokens`. Where the unembedding is a plain matrix, only their rows of it are used."""
        final, tokens = final.to(self.device), tokens.to(self.device)
        if not self._has_rows:
            return self(final).gather(-1, tokens.expand(*final.shape[:-1], -1))
        weight, bias = self._module.weight, self._module.bias
        logits = torch.einsum("...nd,nkd->...nk", widen(self._before.by_token(final)), widen(weight[tokens]))
        return self._after.by_token(logits if bias is None else logits + bias[tokens])
