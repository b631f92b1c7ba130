"""Scores by position: c(e, p) = L(edge e ablated at the tokens of position p) − L(clean).

Every method estimates this as it does c(e), with Δ set to zero at the other tokens. Under `eap` and `eap-ig` the
positions' scores add up to c(e). Fisher and exact scores do not, since they include how positions act together.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from edgewise.circuits.blocks import PositionSums
from edgewise.engine.batches import chunks
from edgewise.engine.memory import release_freed_memory
from edgewise.engine.pairs import Pair
from edgewise.engine.positions import TokenNames, in_order
from edgewise.methods.experiment import Experiment, edges_and_nodes, score_function
from edgewise.options.groups import ScoringOptions
from edgewise.progress import ProgressCallback, ignore_progress, progress_share

_SCORES_AT_ONCE = 2**24
"""A batch has a score for each pair, position and edge. This bounds their number, whatever the graph's size."""


@torch.inference_mode(False)
@torch.no_grad()
def score_positions(
    experiment: Experiment,
    options: ScoringOptions,
    token_names: Mapping[Pair, TokenNames],
    n_blocks: int,
    on_progress: ProgressCallback = ignore_progress,
) -> PositionSums:
    """Under the default ablation nothing differs before a pair's first difference, so those tokens have no position."""
    graph, pairs = experiment.model.graph, experiment.pairs
    first = {pair: pair.start if experiment.constant is None else 0 for pair in pairs}
    names = in_order((pair, token_names[pair], first[pair]) for pair in pairs)
    score, edges = score_function(options.method_name), options.edge_numbers(graph)
    sources = torch.from_numpy(graph.edge_sources[edges])
    by_edge = torch.zeros(len(names), len(edges), dtype=torch.float64)
    by_node = torch.zeros(n_blocks, len(names), len(graph.sources), dtype=torch.float64)

    for some in chunks(pairs, lambda _: len(names) * len(edges), _SCORES_AT_ONCE):
        for batch in replace(experiment, pairs=some).batches(progress_share(on_progress, len(some) / len(pairs))):
            positions = np.array([names.index(name) for p in batch.pairs for name in token_names[p][first[p] :]])
            batch = replace(batch, positions=positions, n_positions=len(names))
            scores, nodes = edges_and_nodes(score(experiment, batch, options))
            for i, (pair, own) in enumerate(zip(batch.pairs, scores.cpu().unflatten(1, by_edge.shape), strict=True)):
                by_edge += own
                if nodes is None:
                    by_node[pair.block(n_blocks)].index_add_(1, sources, own.double())
                else:
                    by_node[pair.block(n_blocks)] += nodes[i].cpu().view(by_node.shape[1:])
            del batch, scores  # before the next batch's cache is made
            release_freed_memory(experiment.model.device)
    counts = np.bincount([pair.block(n_blocks) for pair in pairs], minlength=n_blocks)
    return PositionSums(names, by_edge.float().numpy(), by_node.float().numpy(), counts)
