"""Attention that is split into heads. It is cut where edges enter (q, k and v) and where they leave (each head).

    stream → norm → projections → q, k, v → the model's own attention → heads → output projection → norm → write

Under grouped-query attention, several heads share a key and a value, but each has an edge of its own into them. The
model's attention then runs on a copy of the batch for each member of a group, and each head is taken from its copy.
Some families gate each head's output by one more projection of the query's own token. That gate reads the head's `<q>`.

A layer may use the keys and values of an earlier one. Its heads then have copies of their own of those too, which are
projected from the stream that the earlier layer read.
"""

from collections import UserDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from edgewise.models.copies import full_precision
from edgewise.models.decoder.packing import CachedState, PackedBatch
from edgewise.models.decoder.sublayers import Activations, Held, Norm, Sublayer
from edgewise.models.products import linear, plain_matrix
from edgewise.models.programs import BatchArguments, Finished, Program, map_leaves, until_finished
from edgewise.models.tensors import QKV, Buffers, Heads, Stream, widen

# On CUDA the gradient of `index_select` is slow, and is summed in no fixed order. A product with ones and zeros is
# neither, and gives the same values if all are finite. A CPU gains nothing by it.
_BY_PRODUCT = ("cuda",)


class Selection:
    """Picks some heads' vectors out of a tensor, in any order and any number of times."""

    def __init__(self, indices: Sequence[int], device: torch.device) -> None:
        self._indices = torch.tensor(indices, device=device)
        self._matrices: dict[torch.dtype, Tensor] = {}

    def __call__(self, x: Float[Tensor, "*batch head d_head"]) -> Float[Tensor, "*batch chosen d_head"]:
        if x.device.type not in _BY_PRODUCT:
            return x.index_select(-2, self._indices)
        if x.dtype not in self._matrices:
            self._matrices[x.dtype] = torch.eye(x.shape[-2], dtype=x.dtype, device=x.device)[self._indices]
        by_token = x.reshape(-1, *x.shape[-2:])
        chosen = torch.bmm(self._matrices[x.dtype].expand(len(by_token), -1, -1), by_token)
        return chosen.view(*x.shape[:-2], *chosen.shape[1:])


@dataclass(frozen=True, eq=False)
class Projection:
    """A linear module of any kind: plain, with an adapter, or quantised."""

    path: str
    module: Any
    like: Tensor
    """An input of one token, in the module's dtype and on its device."""
    d_out: int
    origin: str | None = None
    """Where one projection gives both k and v, its own path. `path` is then that of the module that takes this copy."""

    def __call__(self, x: Tensor) -> Tensor:
        with full_precision(x.dtype):
            return self.module(x.reshape(1, -1, x.shape[-1])).reshape(*x.shape[:-1], -1)

    @cached_property
    def bias(self) -> Tensor:
        return self(torch.zeros_like(self.like))

    def weight(self) -> Float[Tensor, "d_out d_in"]:
        """For any but a plain module, its backward pass gives the matrix. It is not kept, since it may be large."""
        if (matrix := plain_matrix(self.module)) is not None:
            return matrix
        with torch.enable_grad():
            x = self.like.new_zeros(self.d_out, len(self.like), requires_grad=True)
            return torch.autograd.grad(self(x).trace(), x)[0]


@dataclass(eq=False)
class AttentionCore:
    """The model's own code between the projections and the output projection, which are both cut out of it."""

    program: Program
    projected: dict[str, Tensor]
    """The projections' stand-ins return these, by their paths."""
    widths: dict[str, int]
    d_model: int
    works_in_place: bool = True
    """Some models clip the projections' outputs in place, and so must be given copies."""
    keys: Program | None = None
    """The earlier attention that makes its keys and values. That runs only until it has left them in its table."""

    def __call__(self, x: Tensor, arguments: BatchArguments) -> Tensor:
        """From the projections' outputs side by side, to the heads side by side."""
        parts = x.split(list(self.widths.values()), -1)
        self.projected.update(zip(self.widths, map(torch.clone, parts) if self.works_in_place else parts, strict=True))
        try:
            unused_input = x.new_zeros(()).expand(*x.shape[:2], self.d_model)
            if self.keys:
                table = until_finished(self.keys, unused_input, _with_table(arguments, self.keys, _FinishingTable()))
                arguments = _with_table(arguments, self.program, table)
            return until_finished(self.program, unused_input, arguments).reshape(*x.shape[:2], -1)
        finally:
            self.projected.clear()


class _FinishingTable(UserDict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        raise Finished(UserDict({key: value}))


def _with_table(arguments: BatchArguments, program: Program, table: UserDict[Any, Any]) -> BatchArguments:
    numbers = [call.number for call in program.calls if not call.function]
    return {**arguments, **{number: map_leaves(UserDict, lambda _: table, arguments[number]) for number in numbers}}


@dataclass(frozen=True, eq=False)
class SplitAttention(Sublayer):
    before: Program
    pre_norm: Norm
    projections: Sequence[Projection]
    core: AttentionCore
    out: Projection
    after: Program
    post_norm: Norm
    blocks: Sequence[int]
    """For each head's q, then k, then v, then any gate: which block of `d_head` columns of the projections it is."""
    n_heads: int
    has_shared_norm: bool
    """Whether a norm inside attention spans several heads."""
    keys_from: "SplitAttention | None"
    """The earlier layer whose keys and values it uses. All of its `projections` but the first are then that layer's."""

    @property
    def d_head(self) -> int:
        return len(self.out.like) // self.n_heads

    @property
    def group_size(self) -> int:
        return self.blocks.count(self.blocks[self.n_heads])

    @property
    def nodes(self) -> list[str]:
        return [f"{self.name}.h{head}" for head in range(self.n_heads)]

    @property
    def destinations(self) -> list[str]:
        return [f"{node}<{kind}>" for kind in "qkv" for node in self.nodes]

    @property
    def is_coupled(self) -> bool:
        return self.has_shared_norm or self.post_norm.scaled

    @property
    def readers(self) -> "list[tuple[SplitAttention, slice]]":
        """The parts of the qkv axis, each with the layer whose stream and norm it is projected from."""
        if not self.keys_from:
            return [(self, slice(0, len(self.blocks)))]
        return [(self, slice(0, self.n_heads)), (self.keys_from, slice(self.n_heads, len(self.blocks)))]

    def reader_of(self, place: int) -> "SplitAttention":
        return self.keys_from if self.keys_from and place >= self.n_heads else self

    def depth_of(self, place: int) -> int:
        return self.reader_of(place).n_read

    def beside(self, held: Held) -> Tensor | None:
        return held[self.keys_from.n_read] if self.keys_from else None

    def __call__(self, stream: Stream, packed: PackedBatch, beside: Tensor | None = None) -> Activations:
        read = stream.to(self.device)
        qkv = self.project(read, beside)
        activations = self.from_qkv(read, qkv, packed, per_head=qkv.requires_grad)
        return activations if beside is None else activations._replace(beside=beside)

    def project(self, stream: Stream, beside: Tensor | None = None) -> QKV:
        normed = self.before.by_token(stream)
        if self.keys_from and beside is not None:
            earlier = self.keys_from.before.by_token(beside.to(stream.dtype))
            shared = (projection(earlier).expand(*stream.shape[:-1], -1) for projection in self.projections[1:])
            outputs = [self.projections[0](normed), *shared]
        else:
            outputs = [projection(normed) for projection in self.projections]
        blocks = (torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]).unflatten(-1, (-1, self.d_head))
        return blocks if self._is_in_order else self._to_inputs(blocks)

    def project_each(self, streams: Iterable[Stream], inputs: Sequence[Sequence[int]], into: Sequence[Tensor]) -> None:
        """Project each stream to some heads' q, k or v, in their places in the matching [token, qkv, d_head].

        `streams` come in stacks of any size. `inputs` says which heads' each is, as indices along the qkv axis.
        """
        weights = self._block_weights()
        biases = torch.cat([projection.bias for projection in self.projections]).split(self.d_head)
        each_normed: Iterable[Tensor] = chain.from_iterable(map(self.before.by_token, streams))
        if self.keys_from:
            both = zip(chain.from_iterable(streams), inputs, strict=True)
            each_normed = (self.reader_of(indices[0]).before.by_token(stream) for stream, indices in both)
        for normed, indices, qkv in zip(each_normed, inputs, into, strict=True):
            for place in chain.from_iterable(map(self.places_of, indices)):
                qkv[:, place] = functional.linear(normed, weights[self.blocks[place]], biases[self.blocks[place]])

    def places_of(self, index: int) -> range:
        """The places along the qkv axis that one input fills. A second place is the gate of that q."""
        return range(index, len(self.blocks), 3 * self.n_heads)

    def attend(self, qkv: QKV, packed: PackedBatch, per_head: bool = True) -> tuple[Heads, CachedState]:
        """Without `per_head`, the heads of a group must have the same k and v, and get no gradients of their own."""
        assert self.layout
        copies, x = self.group_size if per_head else 1, qkv.reshape(-1, *qkv.shape[-3:])
        if not self._is_in_order:
            x = self._to_blocks[copies](x).unflatten(2, (copies, -1)).transpose(1, 2).flatten(0, 1)
        heads, state = self.layout.run(self.core, x.flatten(2), packed, self.number, copies)
        if copies > 1:  # from [variant, copy, token, key-value head, member of its group, d_head]
            heads = heads.unflatten(0, (-1, copies)).unflatten(-1, (-1, copies, self.d_head))
            heads = heads.diagonal(dim1=1, dim2=4).transpose(-1, -2)
        return heads.reshape(*qkv.shape[:-2], self.n_heads, self.d_head), state

    def from_qkv(self, read: Stream, qkv: QKV, packed: PackedBatch, per_head: bool = True) -> Activations:
        heads, state = self.attend(qkv, packed, per_head)
        attn_out = self.sum_heads(heads, packed)
        return Activations(read, self.after.by_token(attn_out), state, qkv, heads, attn_out)

    def sum_heads(self, heads: Heads, packed: PackedBatch) -> Stream:
        return self._where_needed(self.out, heads.flatten(-2), packed, self.out.d_out)

    def output(self, activations: Activations) -> Heads:
        """In head space, which is `n_heads` times smaller. A norm after attention scales each head by its 1/σ."""
        assert activations.heads is not None and activations.attn_out is not None
        heads = widen(activations.heads.detach())
        return (
            heads * self.post_norm.scale(activations.attn_out.detach())[..., None] if self.post_norm.scaled else heads
        )

    def expand(self, output: Tensor, into: Tensor) -> None:
        torch.bmm(output.to(into).transpose(0, 1), self.output_weights().to(into), out=into)

    def write_of(self, output: Tensor) -> Stream:
        """The biases belong to no head, and are the same in every run."""
        return self.in_stream(output) + self.out.bias * self.post_norm.gain + self.post_norm.bias

    def share_of(self, output: Tensor, amounts: Tensor) -> Tensor:
        return amounts.to(output)[..., None, :, None] * output

    def in_stream(self, output: Tensor) -> Stream:
        return linear(output.flatten(-2), self.output_weights().flatten(0, 1).T)

    def products(self, output: Tensor, gradient: Stream) -> Tensor:
        return (output * linear(gradient, self.output_weights().flatten(0, 1)).view_as(output)).sum(-1)

    def output_weights(self) -> Float[Tensor, "head d_head d_model"]:
        weights = widen(self.out.weight().T.unflatten(0, (self.n_heads, self.d_head)))
        return weights * self.post_norm.gain if self.after.calls else weights

    def input_weights(self, dtype: torch.dtype, buffers: Buffers) -> list[Float[Tensor, "_ d_head d_model"]]:
        """γ ⊙ W for q, k, v and any gate, centred if the norm is. Those of k and v have only the key-value heads."""
        matrices, n = [projection.weight() for projection in self.projections], self.n_heads
        heights = list(map(len, matrices))
        height, d_model = sum(heights), len(self.pre_norm.gain)
        # The matrix keeps its layout, since GPT-2's is stored transposed and would be slow to rearrange.
        if matrices[0].stride(0) < matrices[0].stride(1):
            whole = buffers.empty("weights", (d_model, height), dtype, self.device).T
        else:
            whole = buffers.empty("weights", (height, d_model), dtype, self.device)
        for number, (matrix, into) in enumerate(zip(matrices, whole.split(heights), strict=True)):
            norm = (self.keys_from if number and self.keys_from else self).pre_norm
            torch.mul(matrix, norm.gain.to(dtype), out=into)
            if norm.centred:
                into -= into.mean(-1, keepdim=True)
        weights = whole.unflatten(0, (-1, self.d_head))
        by_kind = (list(dict.fromkeys(self.blocks[start : start + n])) for start in range(0, len(self.blocks), n))
        return [weights[own[0] : own[-1] + 1] if _is_a_range(own) else weights[own] for own in by_kind]

    @cached_property
    def qkv_at_zero(self) -> Float[Tensor, "qkv d_head"]:
        """The part of q, k and v that comes from biases."""
        zero = torch.zeros_like(self.projections[0].like)[None]
        return self.project(zero, zero)[0]

    def _block_weights(self) -> list[Tensor]:
        return [block for projection in self.projections for block in projection.weight().split(self.d_head)]

    @cached_property
    def _is_in_order(self) -> bool:
        return self.blocks[0] == 0 and _is_a_range(self.blocks)

    @cached_property
    def _to_inputs(self) -> Selection:
        return Selection(self.blocks, self.device)

    @cached_property
    def _to_blocks(self) -> dict[int, Selection]:
        """By the number of copies of the batch. It fills each block of each copy from the qkv axis."""
        users = [[i for i, b in enumerate(self.blocks) if b == block] for block in range(max(self.blocks) + 1)]
        by_copy = [inputs[copy % len(inputs)] for copy in range(self.group_size) for inputs in users]
        return {copies: Selection(by_copy[: copies * len(users)], self.device) for copies in (1, self.group_size)}


def _is_a_range(numbers: Sequence[int]) -> bool:
    return list(numbers) == list(range(numbers[0], numbers[0] + len(numbers)))
