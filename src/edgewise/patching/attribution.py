"""Edge attribution patching: c(e) ≈ Δ · ∇L, summed over positions.

Δ is the source's ablated output minus its clean one, and ∇L is taken at the destination's input: on the clean
run (`eap`), or averaged over runs whose embeddings are corrupted + (k/m)(clean − corrupted), k < m (`eap-ig`).

1. Cache the tokens before a pair's first difference. Δ is zero there, so nothing else is needed of them.
2. Run the clean input, for its outputs and for the metric's reference.
3. Run each step forward and backward. Step 0 is the corrupted run, and so gives Δ.
4. The score is linear in the gradient: sum the steps' gradients, and contract with Δ once.
"""

import ctypes
import sys
from itertools import groupby

import torch
from torch import Tensor

from edgewise.errors import EdgewiseError
from edgewise.models.layers import widen
from edgewise.models.transformer import Outputs, Transformer
from edgewise.patching.batches import Batch
from edgewise.patching.experiment import Advance, Experiment, require_finite, unobserved
from edgewise.patching.gradients import Gradients
from edgewise.patching.metrics import Metric, bind

_RUNS_HELD = 8  # more steps than this are contracted in turns, so that memory does not grow with them
_CHUNKS = 3  # parts of a full batch that are expanded to d_model one after another


@torch.inference_mode(False)
@torch.no_grad()
def attribute(experiment: Experiment, steps: int | None, blocks: int, advance: Advance = unobserved) -> Tensor:
    """The scores summed over each block's pairs, as [block, edge]: by `eap-ig`, or with no `steps`, by `eap`."""
    model = experiment.model
    totals = model.final_norm.gain.new_zeros(blocks, model.graph.n_edges)
    is_flat = steps is None
    for batch in experiment.batches(blocks):
        if steps is None:
            is_flat &= _eap(experiment, batch, totals).is_flat()
        else:
            _eap_ig(experiment, batch, steps, totals)
        require_finite(totals, "edge scores")
        advance(len(batch.pairs) / len(experiment.pairs))
        del batch  # before the next one's cache is made
        _release_freed_memory()
    if is_flat:
        raise EdgewiseError(
            "The metric has no gradient on the clean run, as is so of any divergence from it, and eap would give "
            "only rounding error. Use the method eap-ig."
        )
    return totals.div_(steps or 1).cpu()


def _eap(experiment: Experiment, batch: Batch, totals: Tensor) -> Metric:
    model = experiment.model
    metric, gradients = bind(experiment.metric, model, batch), Gradients(model, len(batch.clean), 1)
    clean = _backward(model, batch, batch.clean, metric, gradients)
    _contract(experiment, batch, experiment.ablated(batch).map(torch.sub, clean), gradients, totals)
    return metric


def _eap_ig(experiment: Experiment, batch: Batch, steps: int, totals: Tensor) -> None:
    model, tokens = experiment.model, len(batch.clean)
    clean, stream = batch.run(model, batch.clean)
    metric = bind(experiment.metric, model, batch, stream)
    for first in range(0, steps, _RUNS_HELD):
        turn = range(first, min(first + _RUNS_HELD, steps))
        gradients = Gradients(model, tokens, len(turn))
        for step in turn:
            embedding = torch.lerp(widen(batch.corrupted), widen(batch.clean), step / steps)
            outputs = _backward(model, batch, embedding.to(batch.clean.dtype), metric, gradients)
            if step == 0:
                delta = outputs.map(torch.sub, clean)
                del clean
            del outputs
        _contract(experiment, batch, delta, gradients, totals)


@torch.enable_grad()
def _backward(model: Transformer, batch: Batch, embedding: Tensor, metric: Metric, into: Gradients) -> Outputs:
    """Run from `embedding`, add the gradients `into` the sum, and give the sources' outputs."""
    traces = list(model.trace(embedding.detach().requires_grad_(), batch.frame))
    outputs, last = Outputs.of(embedding, traces)
    into.add(metric.objective(last[batch.frame.read]), traces, last)
    return outputs


def _contract(experiment: Experiment, batch: Batch, delta: Outputs, gradients: Gradients, totals: Tensor) -> None:
    """Add Δ · ∇L, for every edge, to the total of each pair's block."""
    model, chunk = experiment.model, max(experiment.budget // _CHUNKS, 1)
    graph, spans = model.graph, _block_spans(batch, len(totals))
    for start in range(0, len(batch.clean), chunk):
        tokens = slice(start, start + chunk)
        sources = model.expand(delta, tokens)
        if model.final_norm.centred:  # every destination ignores the mean of the stream
            sources -= sources.mean(-1, keepdim=True)
        inside = [
            (block, slice(max(low - start, 0), high - start))
            for block, low, high in spans
            if low < tokens.stop and high > start
        ]
        for layer in range(graph.n_layers):
            first = graph.first_destination(layer)
            _add(totals, graph.first_edge[first], gradients.heads(layer, tokens), sources[: graph.reach[first]], inside)
        for layer, gradient in enumerate(gradients.mlps):
            mlp = graph.first_destination(layer) + 3 * graph.n_heads
            _add(totals, graph.first_edge[mlp], gradient[None, tokens], sources[: graph.reach[mlp]], inside)
        _add(totals, graph.first_edge[-2], gradients.logits[None, tokens], sources, inside)


def _add(totals: Tensor, first: int, gradients: Tensor, sources: Tensor, spans: list[tuple[int, slice]]) -> None:
    """Score the edges from `sources` to a run of destinations, whose first edge is `first`."""
    scores = totals[:, first : first + len(gradients) * len(sources)].unflatten(1, (len(gradients), -1))
    for block, tokens in spans:
        scores[block].addmm_(gradients[:, tokens].flatten(1), sources[:, tokens].flatten(1).T)


def _block_spans(batch: Batch, blocks: int) -> list[tuple[int, int, int]]:
    """Each block in the batch, with where its tokens start and stop."""
    spans = []
    for block, members in groupby(range(len(batch.pairs)), lambda i: batch.pairs[i].index % blocks):
        rows = list(members)
        spans.append((block, batch.bounds[rows[0]], batch.bounds[rows[-1] + 1]))
    return spans


def _release_freed_memory() -> None:
    """Batches of varying shapes leave holes in glibc's heap, and it would grow by a third over a long run."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
