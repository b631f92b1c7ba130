"""Whether each group's circuit works on the others. It is made on examples that found the groups, and run on others."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import prune, top_edges
from edgewise.engine.pairs import Pair, pairs_digest
from edgewise.pipeline.faithfulness import measure_circuits
from edgewise.pipeline.knockouts import Halves
from edgewise.progress import ProgressCallback
from edgewise.store.discovery import GroupTransfer
from edgewise.store.folder import Unit
from edgewise.store.store import StoredJobs
from edgewise.studies.discovery.scoring import SUBTASK
from edgewise.workers.scorer import Scorer

ENOUGH = 0.8
"""The faithfulness at which a circuit is large enough."""
_SHARES = (0.003, 0.01, 0.03, 0.1, 0.3)
"""The sizes that are tried, as shares of all edges."""
_EXAMPLES = 16


def measure_transfer(groups: Sequence[Halves], top: int | None, jobs: StoredJobs) -> GroupTransfer:
    names = [jobs.unit_name("circuit", pairs_digest(each.choosing), top) for each in groups]
    made = {name: partial(_circuit, each, top) for name, each in zip(names, groups, strict=True)}
    held_out = [each.held_out[:_EXAMPLES] for each in groups]
    found = jobs.run("Finding each group's circuit", made)
    circuits = [found[name].tensors["edges"] for name in names]

    names = [jobs.unit_name("transfer", pairs_digest(own), [edges.tolist() for edges in circuits]) for own in held_out]
    runs = {name: partial(_run_circuits, own, circuits) for name, own in zip(names, held_out, strict=True)}
    columns = jobs.run("Running each circuit on each group", runs)
    faithfulness, error = (
        [[columns[name].record[key][row] for name in names] for row in range(len(circuits))]
        for key in ("faithfulness", "error")
    )
    return GroupTransfer(edges=list(map(len, circuits)), faithfulness=faithfulness, error=error)


def _circuit(group: Halves, top: int | None, scorer: Scorer, on_progress: ProgressCallback) -> Unit:
    """The `top` edges, pruned, or else the smallest circuit that is faithful enough on the pairs that chose them."""
    graph = scorer.model.network.graph
    counts = [top] if top else [max(round(share * graph.n_edges), 1) for share in _SHARES]
    *smaller, largest = (prune(graph, top_edges(group.shares.mean, count)) for count in counts)
    if smaller:
        metrics = measure_circuits(scorer, {SUBTASK: group.choosing}, [1.0], smaller, on_progress)
        smaller = [mask for mask in smaller if (metrics.faithfulness(mask).faithfulness or 0) >= ENOUGH]
    return Unit({"edges": np.flatnonzero([*smaller, largest][0])}, {})


def _run_circuits(
    pairs: Sequence[Pair], circuits: Sequence[Indices], scorer: Scorer, on_progress: ProgressCallback
) -> Unit:
    if not pairs:
        return Unit({}, {key: [None] * len(circuits) for key in ("faithfulness", "error")})
    masks = [np.isin(np.arange(scorer.model.network.graph.n_edges), edges) for edges in circuits]
    found = list(map(measure_circuits(scorer, {SUBTASK: pairs}, [1.0], masks, on_progress).faithfulness, masks))
    return Unit({}, {key: [getattr(each, key) for each in found] for key in ("faithfulness", "error")})
