"""Checking estimated scores by intervention: the top edges and as many random ones are patched exactly."""

from functools import partial

import numpy as np
from torch import Tensor

from edgewise.advance import Advance, part
from edgewise.circuits.conventions import DIVERGENCES
from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import top_edges
from edgewise.patching.exact import patch_exactly
from edgewise.patching.experiment import Experiment
from edgewise.stats.cells import Floats, probabilities
from edgewise.stats.plain import Json
from edgewise.studies.progress import Progress
from edgewise.studies.results import Run, cells_of, graph_of, scored_of
from edgewise.studies.setup import Setup, stored_pairs


def verification(run: Run, setup: Setup, count: int, by_subtask: bool, progress: Progress) -> list[Json]:
    """For each subtask's circuit, or for the whole task's."""
    graph, rng = graph_of(run), np.random.default_rng(setup.scoring.seed)
    # An exact divergence is never negative, while eap-ig shares it out with both signs.
    by_magnitude = setup.scoring.metric in DIVERGENCES
    checked = []
    with progress.bar("Verifying by exact patching") as advance:
        for name in [subtask.name for subtask in scored_of(run)] if by_subtask else [None]:
            estimates = run.circuit(name)._values
            is_top = top_edges(np.abs(estimates), count)
            edges = np.append(np.flatnonzero(is_top), rng.permutation(np.flatnonzero(~is_top))[:count])
            exact = np.zeros(len(edges))
            for subtask, weight in zip(scored_of(run, name), probabilities(cells_of(run, name)), strict=True):
                pairs, share = stored_pairs(subtask), subtask.blocks.n / run.summary["n"]
                sums = setup.measure(subtask.name, pairs, partial(_patched, edges), part(advance, share))
                exact += weight * sums[0].numpy() / len(pairs)
            estimate, top = estimates[edges], is_top[edges]
            compared = np.abs(estimate) if by_magnitude else estimate
            groups = {"all": np.ones_like(top), "top": top, "random": ~top}
            checked.append(
                {
                    "subtask": name,
                    "by_magnitude": by_magnitude,
                    **{key: _agreement(compared[group], exact[group], by_magnitude) for key, group in groups.items()},
                    "edges": [
                        {"edge": graph.edge_name(edge), "top": t, "estimate": a, "exact": b}
                        for edge, t, a, b in zip(*(x.tolist() for x in (edges, top, estimate, exact)), strict=True)
                    ],
                }
            )
    return checked


def _patched(edges: Indices, experiment: Experiment, advance: Advance) -> Tensor:
    return patch_exactly(experiment, edges, 1, advance)


def _agreement(estimate: Floats, exact: Floats, by_magnitude: bool) -> Json:
    from scipy.stats import spearmanr

    varies = len(exact) > 2 and np.ptp(estimate) > 0 and np.ptp(exact) > 0
    return {
        "edges": len(exact),
        "spearman": float(spearmanr(estimate, exact).statistic) if varies else None,
        "pearson": float(np.corrcoef(estimate, exact)[0, 1]) if varies else None,
        "same_sign": float(np.mean(np.sign(estimate) == np.sign(exact))) if len(exact) and not by_magnitude else None,
    }
