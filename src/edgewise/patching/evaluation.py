"""Running a hard circuit, with every other edge ablated.

A destination's input is the fully ablated stream plus, for each kept edge into it, its source's output in this
run minus its ablated one. So only nodes with a kept path to the logits are computed, and the ablated run is
shared by all circuits.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask, reaching_logits
from edgewise.models.frame import Frame
from edgewise.models.layers import widen
from edgewise.models.transformer import Outputs, Transformer
from edgewise.patching.experiment import Advance, Experiment, require_finite, unobserved
from edgewise.patching.metrics import bind


@torch.no_grad()
def run_circuits(experiment: Experiment, circuits: Sequence[Mask], advance: Advance = unobserved) -> Tensor:
    """The metric of each circuit on each pair, as [circuit, pair], with the pairs in order of index."""
    model = experiment.model
    values, indices = [], []
    for batch in experiment.batches():
        ablated = experiment.ablated(batch)
        streams = _ablated_streams(model, ablated, batch.frame)
        metric = bind(experiment.metric, model, batch)
        results = []
        for circuit in circuits:
            wiring = _Wiring(model, circuit, ablated.embedding)
            results.append(metric(_run(model, wiring, batch.clean, ablated, streams, batch.frame)))
            advance(len(batch.pairs) / len(experiment.pairs) / len(circuits))
        values.append(require_finite(torch.stack(results), "values of the metric").cpu().double())
        indices += [pair.index for pair in batch.pairs]
    return torch.cat(values, 1)[:, np.argsort(indices, kind="stable")]


def _ablated_streams(model: Transformer, ablated: Outputs, frame: Frame) -> list[Tensor]:
    """With every edge ablated: the stream before each layer's attention and its MLP, and the last one."""
    streams = [ablated.embedding]
    for block, heads, mlp in zip(model.blocks, ablated.heads, ablated.mlps, strict=True):
        attention = block.attention
        added = widen(attention.out(heads.flatten(1).to(model.embedding.dtype)))
        attended = streams[-1] + (added * attention.post_norm.gain if attention.post_norm else added)
        streams += [streams[-1] if block.parallel else attended, attended + mlp]
    return streams


class _Wiring:
    """A circuit's live sources, and how far each one's output is from its ablated one."""

    def __init__(self, model: Transformer, circuit: Mask, like: Tensor) -> None:
        self.graph = model.graph
        # A norm after attention scales each head by the sum of all, so there a head acts even with no edge out.
        coupled = model.blocks[0].attention.post_norm is not None
        self.live = reaching_logits(model.graph, circuit, coupled)[:-1]
        self._rank = np.append(0, np.cumsum(self.live))
        self._changes = like.new_empty(self._rank[-1], *like.shape)
        self._circuit = circuit

    def write(self, first: int, change: Tensor) -> None:
        """Record the next live sources, from source `first` on."""
        self._changes[self._rank[first] : self._rank[first] + len(change)] = change

    def read(self, destinations: Indices, stream: Tensor) -> Tensor:
        """The inputs [destination, token, d_model] of destinations that all read the ablated `stream`."""
        sources = np.flatnonzero(self.live[: self.graph.reach[destinations[0]]])
        kept = torch.as_tensor(self._circuit[self.graph.first_edge[destinations, None] + sources]).to(stream)
        inputs = torch.addmm(stream.flatten(), kept, self._changes[: len(sources)].flatten(1))
        return inputs.unflatten(1, stream.shape)


def _run(
    model: Transformer,
    wiring: _Wiring,
    clean: Tensor,
    ablated: Outputs,
    streams: Sequence[Tensor],
    frame: Frame,
) -> Tensor:
    """The last stream at the scored tokens."""
    graph, dtype, n_heads = model.graph, clean.dtype, model.graph.n_heads
    if wiring.live[0]:
        wiring.write(0, (clean - ablated.embedding)[None])
    for layer, block in enumerate(model.blocks):
        source, destination, attention = (
            graph.first_source(layer),
            graph.first_destination(layer),
            block.attention,
        )
        live = np.flatnonzero(wiring.live[source : source + n_heads])
        if len(live):
            inputs = (np.arange(3)[:, None] * n_heads + live).ravel()
            qkv = clean.new_zeros(len(clean), 3 * n_heads, attention.d_head)
            for part in np.array_split(
                inputs, 3
            ):  # q, k and v in turn, to hold a third of the streams at once
                read = wiring.read(destination + part, streams[2 * layer]).to(dtype)
                qkv[:, part] = attention.project_each(read, torch.as_tensor(part)).transpose(0, 1)
            heads = attention.mix(qkv.unflatten(1, (3, n_heads)), frame).heads
            if attention.post_norm:
                heads = block.write(heads, frame)[1]
            change = (heads - ablated.heads[layer])[:, live].transpose(0, 1)
            wiring.write(source, change @ attention.output_weights()[live])
        if wiring.live[source + n_heads]:
            read = wiring.read(np.array([destination + 3 * n_heads]), streams[2 * layer + 1]).to(dtype)
            wiring.write(source + n_heads, block.feed(read, frame) - ablated.mlps[layer])
    return wiring.read(np.array([len(graph.destinations) - 1]), streams[-1])[0, frame.read].to(dtype)
