"""What the methods need of a network that takes whole inputs, such as a classifier. `Transformer` has the same calls.

The network runs by its own `forward`, which is watched and patched as it goes. A tensor's first axis is the example.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgewise.circuits.graph import Graph, Indices
from edgewise.errors import EdgewiseError
from edgewise.models.copies import full_precision
from edgewise.models.programs import tensors_in
from edgewise.models.tensors import Outputs, logits_cost
from edgewise.models.tokenizer import Tokens


@dataclass(frozen=True, eq=False)
class Inputs:
    values: Tensor
    """The network's first argument: token ids, pixels or features."""
    keywords: Mapping[str, Tensor] = field(default_factory=dict)
    scored: Tensor | None = None
    """For a masked language model, the position of each example's mask."""

    def __getitem__(self, rows: slice | list[int]) -> "Inputs":
        keywords = {name: x[rows] for name, x in self.keywords.items()}
        return Inputs(self.values[rows], keywords, None if self.scored is None else self.scored[rows])


Feed = Callable[[Sequence[tuple[Tokens, str | None]]], Inputs]
"""Makes a batch from each example's tokens, and the name of its image or tensor if it is one."""


class Patch(NamedTuple):
    weights: Tensor
    """For each edge: 1 keeps it, and 0 gives it its source's `ablated` output."""
    ablated: Outputs


@dataclass(frozen=True, eq=False)
class Pass:
    """One forward pass, kept so that it can be differentiated or patched."""

    embedding: Tensor
    inputs: Inputs
    taps: Mapping[str, Tensor]
    """The tensors at which the destinations' gradients are taken."""
    outputs: Callable[[], Outputs]
    logits: Tensor

    def final_stream(self) -> Tensor:
        return self.logits


class Network(ABC):
    graph: Graph
    feed: Feed
    bytes_per_token = 1_500_000
    """Batches are counted in tokens of this size, which is what one of GPT-2's takes."""

    def __init__(self, module: Any, sample: Inputs) -> None:
        """`module` is a working copy."""
        weight = next(module.parameters())
        self.module, self.device, self.dtype, self.devices = module, weight.device, weight.dtype, [weight.device]
        self.output_shape = tuple(output_of(module, sample).shape[1:])
        self.vocab = self.own_logits(sample).shape[1]
        """The number of classes."""
        self.values_per_token = 0.0
        """How many numbers a pass keeps for each token. An image or a tensor counts as one token."""

    @abstractmethod
    def embed(self, inputs: Inputs) -> Tensor:
        """What the sources named `input` give. EAP-IG's path runs between two of these."""

    @abstractmethod
    def record(
        self, embedding: Tensor, inputs: Inputs, patch: Patch | None = None, *, added: Mapping[str, Tensor] = {}
    ) -> Pass:
        """Run from `embedding`. The `inputs` give everything else, such as the attention mask.

        What is `added` under a part's name, in the form of its output, goes into the stream with that.
        """

    @abstractmethod
    def edge_products(self, delta: Outputs, gradients: Mapping[str, Tensor]) -> Tensor:
        """Δ · ∇ as [example, edge], from the gradient at each of a pass's taps."""

    @property
    def scored_cost(self) -> float:
        return logits_cost(self.vocab, self.bytes_per_token)

    def cost_of(self, n_tokens: int) -> float:
        """How many tokens of a batch an input counts as. Scoring holds about four copies of what one pass keeps."""
        return max(4 * self.dtype.itemsize * self.values_per_token * n_tokens / self.bytes_per_token, 1.0)

    def kept_cost(self, n_tokens: int, n_cached: int, n_scored: int) -> float:
        return self.cost_of(n_tokens)

    def keeping_prefixes(self, room: Callable[[], int]) -> AbstractContextManager[None]:
        """A whole input shares nothing with another, so nothing is kept."""
        return nullcontext()

    def mean_of(self, output: Tensor) -> Tensor:
        """What one example's output adds to the mean that ablates an edge."""
        return output

    def run(self, embedding: Tensor, inputs: Inputs) -> tuple[Outputs, Tensor]:
        run = self.record(embedding, inputs)
        return run.outputs(), run.logits

    def run_lined_up(
        self, embedding: Tensor, own: Inputs, line_up: Callable[[Tensor], Tensor], inputs: Inputs
    ) -> tuple[Outputs, Tensor]:
        """`run` on the inputs `own`, with the outputs brought by `line_up` to the tokens of `inputs`."""
        outputs, logits = self.run(embedding, own)
        return outputs.map(line_up), logits

    def final_stream(self, embedding: Tensor, inputs: Inputs) -> Tensor:
        return self.record(embedding, inputs).logits

    def logits(self, final: Tensor) -> Tensor:
        """A pass ends at the logits, since the last layer costs little here."""
        return final

    def logits_of(self, final: Tensor, classes: Tensor) -> Tensor:
        return final.gather(-1, classes.expand(*final.shape[:-1], -1))

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def own_logits(self, inputs: Inputs) -> Tensor:
        """As [example, class]. A single output z stands for two classes, with the logits 0 and z."""
        output = output_of(self.module, inputs)
        if inputs.scored is not None:
            output = output[torch.arange(len(output)), inputs.scored]
        logits = output.reshape(len(output), -1)
        return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits

    def patch_edges(self, run: Pass, delta: Outputs, edges: Indices) -> Iterator[tuple[Indices, Tensor]]:
        """Repeat `run` for each edge, with `delta` added to what it carries. Yields as `patching.patch_edges` does."""
        ablated = Outputs(run.outputs().map(torch.add, delta).parts, delta.unmatched)
        for number, edge in enumerate(edges.tolist()):
            weights = self.zeros(self.graph.n_edges) + 1
            weights[edge] = 0
            yield np.array([number]), self.record(run.embedding, run.inputs, Patch(weights, ablated)).logits[None]


@dataclass(frozen=True, eq=False)
class NetworkRunner:
    """Runs one batch with a weight on every edge, as `CircuitRunner` does for a language model."""

    network: Network
    inputs: Inputs
    ablated: Outputs

    @torch.no_grad()
    def run(self, weights: NDArray[Any], embedding: Tensor) -> Tensor:
        return self._logits(torch.as_tensor(weights).to(embedding), embedding)

    @torch.enable_grad()
    def gradient(
        self, weights: NDArray[Any], embedding: Tensor, objective: Callable[[Tensor], Tensor]
    ) -> NDArray[np.float64]:
        leaf = torch.tensor(weights).to(embedding).requires_grad_()
        (gradient,) = torch.autograd.grad(objective(self._logits(leaf, embedding)), leaf)
        return gradient.cpu().double().numpy()

    def _logits(self, weights: Tensor, embedding: Tensor) -> Tensor:
        return self.network.record(embedding, self.inputs, Patch(weights, self.ablated)).logits


def weights_of(patch: Patch | None, edges: slice) -> Tensor | None:
    """None if the patch leaves these edges alone."""
    if patch is None or not (patch.weights.requires_grad or (patch.weights[edges] != 1).any()):
        return None
    return patch.weights[edges]


def output_of(module: Any, inputs: Inputs) -> Tensor:
    with full_precision(next(module.parameters()).dtype):
        result = module(inputs.values, **inputs.keywords)
    found = tensors_in(result.get("logits", result) if isinstance(result, dict) else getattr(result, "logits", result))
    if not found or found[0].shape[:1] != inputs.values.shape[:1]:
        raise EdgewiseError(f"The {type(module).__name__} must give a tensor with one row for each example.")
    return found[0]
