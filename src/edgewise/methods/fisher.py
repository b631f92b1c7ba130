"""Fisher scores: the second-order term of KL(clean ‖ edge ablated), which is the first that is not zero.

With p the clean distribution at a scored token, and δ the first-order change in the logits from ablating edge e,

    KL ≈ ½ δᵀ F δ,        F = diag(p) − p pᵀ
    c(e) = mean over examples and probes u of  ½ (Δ · ∇ Σ u·logits)²,        where E[u uᵀ] = F

Δ and the gradient are EAP's, so each probe takes one backward pass. Positions are summed before squaring.
A node's score sums the products of the edges out of it before squaring too, since they can cancel.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from edgewise.engine.batches import Batch, chunks
from edgewise.engine.pairs import Pair
from edgewise.methods.experiment import Experiment, WithNodes, summing_to_zero
from edgewise.methods.large import by_source
from edgewise.methods.neurons import NeuronProducts
from edgewise.models.decoder.gradients import Gradients
from edgewise.models.devices import release_freed_memory
from edgewise.models.tensors import Buffers, FinalStream, Logits, Outputs
from edgewise.options.groups import ScoringOptions
from edgewise.records import digest

_PROBES_AT_ONCE = 4  # more probes are taken in turns, so that memory does not grow with them


def score(experiment: Experiment, batch: Batch, options: ScoringOptions) -> WithNodes:
    seeds = [probe_seed(pair, options.seed) for pair in batch.pairs]
    neurons = NeuronProducts(experiment, batch, each=torch.square)
    with neurons.ablated():
        ablated, corrupted_final = batch.run_corrupted()
    if experiment.constant is not None:
        ablated = experiment.ablated(batch)
    graph = batch.model.graph
    squares = batch.model.zeros(len(batch.pairs), batch.n_positions * graph.n_edges)
    node_squares = batch.model.zeros(len(batch.pairs), batch.n_positions * len(graph.sources))
    for first in range(0, options.probes, _PROBES_AT_ONCE):
        probes = range(options.probes)[first : first + _PROBES_AT_ONCE]
        with neurons.clean(), neurons.differentiated():
            clean, gradients = _probe_gradients(batch, corrupted_final, seeds, probes)
        release_freed_memory(batch.model.device)  # or the contraction's buffers would come on top of the activations
        delta, buffers = ablated - clean, Buffers()
        del clean
        # A few pairs at a time, since each pair has a whole vector of products for every probe.
        for some in chunks(range(len(batch.pairs)), batch.lengths.__getitem__, batch.tokens_at_once):
            pairs = slice(some[0], some[-1] + 1)
            products = batch.contract(delta, gradients, pairs, buffers)
            by_node = by_source(products.reshape(-1, graph.n_edges), graph)
            node_squares[pairs] += by_node.view(*products.shape[:2], -1).square_().sum(0)
            squares[pairs] += products.square_().sum(0)
            del products
        del delta, gradients, buffers
        release_freed_memory(batch.model.device)  # or the next activations would come on top of those buffers
    count = 2 * options.probes
    return WithNodes(squares.div_(count), node_squares.div_(count), neurons.mean(count))


@torch.enable_grad()
def _probe_gradients(
    batch: Batch, corrupted_final: FinalStream, seeds: Sequence[int], numbers: range
) -> tuple[Outputs, list[Gradients]]:
    """The clean run's outputs, and for each probe u the gradient of Σ u·logits."""
    model, lengths = batch.model, [len(pair.answer) for pair in batch.pairs]
    with ThreadPoolExecutor(1) as thread:  # a GPU would stand idle while the host drew the signs
        drawn = thread.map(lambda number: RandomSigns(seeds, lengths, number, model.vocab), numbers)
        run = model.record(batch.clean.detach().requires_grad_(), batch.packed)
        logits = model.logits(run.final_stream())
        corrupted = model.logits(corrupted_final)
        # Under zero or mean ablation a pair may have one input twice. Its d is then 0, and not the runs' rounding.
        if (is_same := np.repeat([pair.clean == pair.corrupted for pair in batch.pairs], lengths)).any():
            corrupted = logits.detach().where(torch.as_tensor(is_same, device=logits.device)[:, None], corrupted)
        probes = Probes(logits.detach(), corrupted, lengths)
        del corrupted
    gradients = [Gradients() for _ in numbers]
    for number, signs, into in zip(numbers, drawn, gradients, strict=True):
        objective = torch.dot(logits.flatten(), probes.from_signs(signs.on(logits.device)).flatten())
        into.add(objective, run, retain_graph=number != numbers[-1], at_writes=batch.unaligned is not None)
    return run.outputs(), gradients


def probe_seed(pair: Pair, seed: int) -> int:
    """A row keeps its probes wherever it stands in its list. An example that is drawn twice gets new ones."""
    draw = None if pair.is_row else pair.index
    return int(digest([seed, pair.subtask, draw, pair.clean, pair.corrupted]), 16)


class RandomSigns:
    """ε for one probe of each pair. NumPy draws the bits, so that they are the same on any device."""

    def __init__(self, seeds: Sequence[int], lengths: Sequence[int], probe: int, vocab: int) -> None:
        self._lengths, self._vocab, self._n_words = lengths, vocab, [-(-n * vocab // 64) for n in lengths]
        by_pair = zip(seeds, self._n_words, strict=True)
        self._words = np.hstack([np.random.PCG64([seed, probe]).random_raw(n) for seed, n in by_pair])

    def on(self, device: torch.device | str) -> Tensor:
        """As [scored, vocab]. The bits are unpacked on the device, since a large vocabulary has too many for a host."""
        masks = torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], dtype=torch.uint8, device=device)
        bits = (torch.as_tensor(self._words.view(np.uint8), device=device)[:, None] & masks).bool()
        by_pair = zip(bits.view(-1, 64).split(self._n_words), self._lengths, strict=True)
        used = torch.cat([own.flatten()[: n * self._vocab] for own, n in by_pair])
        return used.view(torch.int8).mul_(2).sub_(1).view(-1, self._vocab)


class Probes:
    """Makes the probes of a batch: u = √p·ε − p·Σ(√p·ε), with its own random signs ε at each scored token.

    Much of an edge's δ lies along d, the change in the logits that the whole corruption makes. So u·d is then set to
    its standard deviation, √(dᵀFd). That keeps E[u uᵀ] = F, and leaves no noise along d.

    A probe is continuous in the logits, so rounding on another device changes it little. That would not hold if the
    likeliest tokens were treated apart from the rest.
    """

    def __init__(self, clean_logits: Logits, corrupted_logits: Logits, lengths: Sequence[int]) -> None:
        """`lengths` says how many scored tokens each pair has."""
        self.p = clean_logits.softmax(-1)
        self._members = torch.as_tensor(np.eye(len(lengths)).repeat(lengths, 1)).to(self.p)  # [pair, scored]
        change = corrupted_logits - clean_logits
        change -= (self.p * change).sum(-1, keepdim=True)
        variance = self._sum_over_pair(self.p * change.square())
        self._direction = change.mul_(variance.rsqrt().where(variance > 0, 0))  # so that F d = p ⊙ d, and dᵀFd = 1

    def from_signs(self, signs: Tensor) -> Logits:
        weighted = self.p.sqrt() * signs
        probe = weighted - self.p * weighted.sum(-1, keepdim=True)
        probe.addcmul_(self.p * self._direction, 1 - self._sum_over_pair(probe * self._direction))
        return summing_to_zero(probe, self.p)

    def _sum_over_pair(self, x: Logits) -> Tensor:
        """At each token, the sum of `x` over the vocabulary and over all of its pair's tokens."""
        return self._members.T @ (self._members @ x.sum(-1, keepdim=True))
