"""Exact patching, the paper's Definition 3: c(e) = L(edge e ablated) − L(clean).

To ablate an edge, its source's Δ, the ablated output minus the clean one, is added to its destination's input.
Under a divergence each node is also patched as a whole, since its edges' scores have no sign and cannot cancel.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from edgewise.circuits.graph import Graph, Indices
from edgewise.engine.batches import Batch
from edgewise.methods.experiment import Experiment, WithNodes
from edgewise.methods.neurons import patch_neurons
from edgewise.methods.scoring import sum_blocks
from edgewise.models.decoder.neurons import neurons_of
from edgewise.models.tensors import Outputs, Scores
from edgewise.options.groups import ScoringOptions
from edgewise.progress import ProgressCallback, ignore_progress, progress_share


def score(experiment: Experiment, batch: Batch, options: ScoringOptions) -> WithNodes:
    edges = options.edge_numbers(batch.model.graph)
    amounts: list[float | Tensor] = [1.0]
    if batch.positions is not None:
        amounts = list(torch.from_numpy(np.arange(batch.n_positions)[:, None] == batch.positions).float())
        batch = replace(batch, on_progress=progress_share(batch.on_progress, 1 / batch.n_positions))
    scores = torch.cat([_score_edges(experiment, batch, edges, amount) for amount in amounts], 1)
    nodes, neurons = None, None
    if options.scores_whole_nodes:
        nodes = torch.cat([_score_nodes(experiment, batch, amount) for amount in amounts], 1)
    if experiment.scores_neurons:
        neurons = patch_neurons(experiment, batch, np.arange(len(neurons_of(batch.model).names)))
    return WithNodes(scores, nodes, neurons)


def _score_nodes(experiment: Experiment, batch: Batch, amount: float | Tensor) -> Tensor:
    """[pair, source]: the change in the metric when all the edges out of a source are ablated together."""
    clean, final = batch.run(batch.clean)
    metric = experiment.metric_on(batch, final)
    ablated = clean.map(torch.add, _scaled(experiment.ablated(batch) - clean, amount))
    graph = batch.model.graph
    edges_out = [np.flatnonzero(graph.edge_sources == source) for source in range(len(graph.sources))]
    return (torch.cat(list(map(metric, batch.without(edges_out, ablated)))) - metric(final)).cpu().double().T


def _scaled(delta: Outputs, amount: float | Tensor) -> Outputs:
    """In place."""
    return delta.map(
        lambda x: x.movedim(0, -1).mul_(torch.as_tensor(amount, dtype=x.dtype, device=x.device)).movedim(-1, 0)
    )


def _score_edges(experiment: Experiment, batch: Batch, edges: Indices, amount: float | Tensor = 1.0) -> Scores:
    """`amount` scales Δ, at every token or at each."""
    clean = batch.model.record(batch.clean, batch.packed)
    metric = experiment.metric_on(batch, clean.final_stream())
    baseline = metric(clean.final_stream())
    delta = _scaled(experiment.ablated(batch) - clean.outputs(), amount)
    patched_runs = batch.patched(clean, delta, edges)
    del delta  # `patched` keeps its own, expanded copy
    work, groups = layers_to_run(batch.model.graph, edges), torch.from_numpy(batch.groups)
    scores = torch.zeros(int(groups.max()) + 1, len(edges), dtype=torch.float64)
    for chosen, final in patched_runs:
        scores[:, chosen] = scores[:, chosen].index_add(0, groups, (metric(final) - baseline).cpu().double().T)
        batch.on_progress(work[chosen].sum() / work.sum())
    return scores


def patch_exactly(
    experiment: Experiment,
    edges: Indices,
    on_progress: ProgressCallback = ignore_progress,
    amount: float = 1.0,
) -> Scores:
    """The scores of `edges`, summed over each block's pairs. `amount` scales each patch."""
    score_batch = partial(_score_edges, edges=edges, amount=amount)
    return sum_blocks(experiment, score_batch, on_progress, by_block=True)[0]


def layers_to_run(graph: Graph, edges: Indices) -> Indices:
    """For each edge, how many layers its patched run takes. The logits count as one."""
    return graph.n_layers + 1 - graph.node_layers[graph.destination_nodes[graph.ends_of(edges)[1]]]
