"""The tensors that every kind of model gives, and the names of their axes. The tests check every annotated shape.

token     the tokens of a batch, packed end to end without padding
scored    those of the tokens whose logits a metric reads
row       a sequence of the batch; `column` is a token's place in its row
head      a query head. Under grouped-query attention, each has its own copy of k and v.
qkv       3 × head: a layer's queries, then its keys, then its values
group     pairs of a batch whose scores are added together
...       leading axes, such as the patched variants of one batch that run at once
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

Stream = Float[Tensor, "... token d_model"]
Embedding = Float[Tensor, "... token input_width"]
"""What `input` gives: the start of the stream, and after it the embeddings that any layers have of their own."""
FinalStream = Float[Tensor, "... scored width"]
"""The residual stream after the last layer, at the scored tokens. A `Network` gives its logits in its place."""
Logits = Float[Tensor, "... scored vocab"]
QKV = Float[Tensor, "... token qkv d_head"]
Heads = Float[Tensor, "... token head d_head"]
Scores = Float[Tensor, "group edge"]


def widen(x: Tensor) -> Tensor:
    """`x` in float32 or wider, for whatever sums many terms or takes a difference."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def logits_cost(vocab: int, bytes_per_token: int) -> float:
    """How many tokens of a batch one token's logits count as. A metric holds about 8 float32 rows of the vocabulary."""
    return max(32 * vocab / bytes_per_token, 1.0)


def are_finite(values: Tensor) -> bool:
    """`isfinite` would write several tensors of their size. A NaN anywhere makes both ends NaN."""
    return not values.numel() or bool(torch.stack(values.aminmax()).isfinite().all())


def large_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """NumPy asks for huge pages where PyTorch does not, so that a large buffer takes far fewer faults to fill."""
    if device.type != "cpu" or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(dtype)


class Buffers:
    """Large tensors for work done in turns. Each turn reuses the last one's memory, which spares page faults."""

    def __init__(self) -> None:
        self._memory: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}

    def empty(self, use: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The result may share its memory with the last one for this `use`, which must no longer be needed."""
        key, size = (use, dtype, device), math.prod(shape)
        if key not in self._memory or len(self._memory[key]) < size:
            self._memory.pop(key, None)  # so that it is freed before the larger one is made
            self._memory[key] = large_empty((size,), dtype, device)
        return self._memory[key][:size].view(shape)


@dataclass(frozen=True, eq=False)
class Outputs:
    """What each source adds to the stream. Every tensor's first axis is the token."""

    parts: dict[str, Tensor]
    """By name, such as `input` or `m3`. `a3` has a layer's heads in head space, which is `n_heads` times smaller."""
    unmatched: dict[str, Tensor] = field(default_factory=dict)
    """For the outputs of an input of another length, which were taken at each clean token's counterpart.

    A head there also read tokens that are no counterpart, and read the others at other distances. So it gave more than
    it gives here with all of its inputs ablated, and this is the difference. It came from the input, and so is added to
    the head's output when the edge from `input` to its v is ablated. A head with no edge in then gives its corrupted
    output, and a run with no edge from `input` is the corrupted run. A mixer that is one node has one too.
    """

    def map(self, function: Callable[..., Tensor], *others: "Outputs") -> "Outputs":
        """With `others`, the function is of their parts too, and the result has nothing `unmatched`."""
        parts = {name: function(x, *(other.parts[name] for other in others)) for name, x in self.parts.items()}
        return Outputs(parts, {} if others else {name: function(x) for name, x in self.unmatched.items()})

    def __sub__(self, other: "Outputs") -> "Outputs":
        return Outputs(self.map(torch.sub, other).parts, self.unmatched)
