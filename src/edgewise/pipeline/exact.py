"""`--refine` and `--verify`: patching chosen edges exactly, to replace their estimated scores or to test them.

An edge that is refined in one subtask is refined in all. `shared`, the knockouts and single examples' scores keep the
estimates. Refined edges agree with exact patching by construction, so verify more edges than you refine.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import top_edges
from edgewise.circuits.soft import Blocks
from edgewise.engine.batches import chunks
from edgewise.engine.pairs import Pair
from edgewise.methods.exact import layers_to_run, patch_exactly
from edgewise.methods.scoring import pairs_in_blocks
from edgewise.options.groups import DIVERGENCES
from edgewise.pipeline.pieces import tokens_per_piece
from edgewise.pipeline.plan import Plan
from edgewise.progress import ProgressCallback
from edgewise.records import digest
from edgewise.stats.estimates import Floats
from edgewise.stats.similarity import ranks
from edgewise.store.evaluations import Agreement, Verification, VerifiedEdge
from edgewise.store.folder import Piece
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.store.store import Work
from edgewise.workers.pool import StoredJobs
from edgewise.workers.scorer import ModelInfo, Scorer


def refine(run: RunScores, plan: Plan, jobs: StoredJobs) -> tuple[RunScores, int]:
    """Replace the largest scores with exact ones: the whole task's largest, or in a stability study each subtask's.

    An edge that is refined in one subtask is refined in all. Otherwise the error of its estimate would pass for a
    difference between them. Profiles, and so `shared`, stay those of the estimates. Also gives how many edges that is.
    """
    largest = [top_edges(np.abs(run.circuit(name)._values), plan.scoring.refine) for name in _circuit_names(run, plan)]
    edges = np.flatnonzero(np.any(largest, axis=0))
    exact = _exact_scores(f"Refining {len(edges):,} edges", dict.fromkeys(run.scored(), edges), plan, jobs)
    return replace(run, subtasks=[each.with_exact_scores(exact.get(each, ())) for each in run.subtasks]), len(edges)


def verify(run: RunScores, plan: Plan, jobs: StoredJobs) -> list[Verification]:
    """Compare the scores of each circuit's top edges, and of as many random ones, with their exact scores."""
    rng, chosen = np.random.default_rng(plan.scoring.seed), {}
    for name in _circuit_names(run, plan):
        is_top = top_edges(np.abs(run.circuit(name)._values), plan.verify)
        chosen[name] = np.append(np.flatnonzero(is_top), rng.permutation(np.flatnonzero(~is_top))[: plan.verify])
    by_subtask = {result: edges for name, edges in chosen.items() for result in run.scored(name)}
    pieces = _exact_scores("Verifying by exact patching", by_subtask, plan, jobs)

    checks = []
    for name, edges in chosen.items():
        exact = [result.with_exact_scores(pieces[result]).blocks.mean()[edges] for result in run.scored(name)]
        checks.append(_verification(run, name, edges, run.weights(name) @ exact, plan.verify))
    return checks


def _circuit_names(run: RunScores, plan: Plan) -> Sequence[str | None]:
    """Each subtask's name in a stability study, and otherwise None, which stands for the whole task."""
    return [result.name for result in run.scored()] if plan.analysis else [None]


def _exact_scores(
    description: str, edges: Mapping[SubtaskResult, Indices], plan: Plan, jobs: StoredJobs
) -> dict[SubtaskResult, list[Piece]]:
    """For each subtask, pieces that each hold some of its `edges` and their `scores` as [block, edge]."""
    if plan.exact_dtype(jobs.workers.model):
        jobs = replace(jobs, workers=jobs.workers.in_float32())
    model, work = jobs.workers.model, {}
    for result, chosen in edges.items():
        pairs = result.record.pairs
        about = digest([pairs, model.record.dtype])
        work[result] = [
            Work([about, some], partial(_patch, pairs, some), cost)
            for some, cost in _cut_edges(np.sort(chosen), pairs, model)
        ]
    return jobs.map_each(description, "exact", work)


def _cut_edges(edges: Indices, pairs: Sequence[Pair], model: ModelInfo) -> Iterator[tuple[Indices, float]]:
    """Each piece's edges, and its cost in tokens. Neighbouring edges share their batches."""
    tokens = sum(len(pair.clean) - pair.start for pair in pairs)
    costs = tokens * layers_to_run(model.graph, edges) / (model.graph.n_layers + 1)
    for places in chunks(range(len(edges)), costs.__getitem__, tokens_per_piece(model, 16 * tokens)):
        yield edges[places], float(costs[places].sum())


def _patch(pairs: Sequence[Pair], edges: Indices, scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    sums = scorer.measure(pairs, lambda each, step: patch_exactly(each, edges, step), on_progress)
    return Piece({"edges": edges, "scores": Blocks.from_sums(sums.numpy(), pairs_in_blocks(pairs)).scores}, {})


def _verification(run: RunScores, subtask: str | None, edges: Indices, exact: Floats, n_top: int) -> Verification:
    # An exact divergence is never negative, while eap-ig shares it out with both signs.
    by_magnitude = run.arguments.metric in DIVERGENCES
    estimate, is_top = run.circuit(subtask)._values[edges], np.arange(len(edges)) < n_top
    compared = np.abs(estimate) if by_magnitude else estimate
    return Verification(
        subtask=subtask,
        by_magnitude=by_magnitude,
        all=_agreement(compared, exact, by_magnitude),
        top=_agreement(compared[is_top], exact[is_top], by_magnitude),
        random=_agreement(compared[~is_top], exact[~is_top], by_magnitude),
        edges=[
            VerifiedEdge(edge=run.graph.edge_name(edge), top=i < n_top, estimate=estimate[i], exact=exact[i])
            for i, edge in enumerate(edges.tolist())
        ],
    )


def _agreement(estimate: Floats, exact: Floats, by_magnitude: bool) -> Agreement:
    varies = len(exact) > 2 and np.ptp(estimate) > 0 and np.ptp(exact) > 0
    ratios = estimate[exact != 0] / exact[exact != 0]
    return Agreement(
        edges=len(exact),
        spearman=np.corrcoef(ranks(estimate), ranks(exact))[0, 1] if varies else None,
        pearson=np.corrcoef(estimate, exact)[0, 1] if varies else None,
        same_sign=np.mean(np.sign(estimate) == np.sign(exact)) if len(exact) and not by_magnitude else None,
        median_ratio=np.median(ratios) if len(ratios) else None,
    )
