"""∇L at every destination's input, summed over runs, without a copy of the stream for each head.

A head reads q = W(γ ⊙ x̂ + β) + b, with x̂ = x/σ (centred first, under LayerNorm). If δ is the gradient at q,

    ∇ₓL = (γ ⊙ Wᵀδ) / σ  −  x̂ · (δ · (q − Wβ − b)) / (σ · d_model),

with the first term centred under LayerNorm. That term is linear in δ/σ, so runs are summed in head space and
expanded to d_model once. The second is one number for each head, times that run's x̂.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from edgewise.models.layers import widen
from edgewise.models.transformer import Trace, Transformer


class Gradients:
    def __init__(self, model: Transformer, tokens: int, runs: int) -> None:
        """Room for `runs` calls of `add`."""
        graph, zeros = model.graph, model.final_norm.gain.new_zeros
        self.model, self.runs = model, 0
        layers, inputs = range(graph.n_layers), 3 * graph.n_heads
        self._heads = [zeros(tokens, inputs, block.attention.d_head) for block in model.blocks]  # Σ δ/σ
        self._along = [zeros(tokens, inputs, runs) for _ in layers]  # the second term's numbers
        self._standard = [zeros(tokens, runs, graph.d_model) for _ in layers]  # x̂
        self.mlps = [zeros(tokens, graph.d_model) for _ in layers if graph.mlps]
        self.logits = zeros(tokens, graph.d_model)

    def add(self, objective: Tensor, traces: Sequence[Trace], last: Tensor) -> None:
        """Add one run's gradients. `last` is the stream that the logits read."""
        taps = [last, *(trace.qkv for trace in traces), *(trace.mlp_input for trace in traces[: len(self.mlps)])]
        at_logits, *found = torch.autograd.grad(objective, taps)
        self.logits += at_logits
        with torch.no_grad():
            for layer, (trace, block) in enumerate(zip(traces, self.model.blocks, strict=True)):
                standard, scale = block.attention.norm.standardise(trace.stream)
                delta = widen(found[layer]).flatten(1, 2) * scale[..., None]
                moving = widen(trace.qkv).flatten(1, 2) - block.attention.at_zero
                self._heads[layer] += delta
                if block.attention.norm.scaled:
                    self._along[layer][..., self.runs] = (delta * moving).sum(-1) / standard.shape[-1]
                    self._standard[layer][:, self.runs] = standard
            for total, gradient in zip(self.mlps, found[len(traces) :], strict=True):
                total += gradient
        self.runs += 1

    def heads(self, layer: int, tokens: slice) -> Tensor:
        """The summed gradient at each head's q, k and v input, as [3 × head, token, d_model].

        It leaves out the centring of the first term: centring Δ instead gives the same product, for less work.
        """
        attention = self.model.blocks[layer].attention
        summed = self._heads[layer][tokens].transpose(0, 1)
        gradient = summed.new_empty(*summed.shape[:2], self.model.graph.d_model)
        for weights, delta, into in zip(attention.input_weights(), summed.chunk(3), gradient.chunk(3), strict=True):
            # Heads that share a key-value head share its weights, and so one product.
            delta, into = (x.unflatten(0, (len(weights), -1)).flatten(1, 2) for x in (delta, into))
            torch.bmm(delta, weights * attention.norm.gain, out=into)
        gradient.transpose(0, 1).baddbmm_(self._along[layer][tokens], self._standard[layer][tokens], alpha=-1)
        return gradient
