"""A sublayer: a part of the model that reads the residual stream once, and adds one vector to it at each token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgewise.models.layouts import Layout
from edgewise.models.packing import CachedState, PackedBatch
from edgewise.models.programs import Program
from edgewise.models.tensors import Stream, widen


class Activations(NamedTuple):
    """What one sublayer computed. Only attention that is split into heads has the last three."""

    read: Stream  # a view of the stream for this sublayer alone, so that its gradient is this sublayer's alone
    write: Stream
    state: CachedState = ()
    qkv: Tensor | None = None
    heads: Tensor | None = None
    attn_out: Tensor | None = None  # before any norm that follows attention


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

    @property
    def path(self) -> str:
        """The path of its main module, which is its attention or else its largest."""
        modules = self.program.modules
        return max(modules, key=lambda path: ("Attention" in type(modules[path]).__name__, _size(modules[path])))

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

    def __call__(self, stream: Stream, packed: PackedBatch) -> Activations:
        read = stream.to(self.device)[...]
        if self.layout is None:
            return Activations(read, self._where_needed(self.program.by_token, read, packed, read.shape[-1]))
        write, state = self.layout.run(self.program, read.reshape(-1, *read.shape[-2:]), packed, self.number)
        return Activations(read, write.view_as(read).to(read.dtype), state)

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
