"""Whether each group's circuit works on the others. It is made on examples that found the groups, and run on others."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import prune, top_edges
from edgewise.engine.pairs import Pair
from edgewise.pipeline.faithfulness import measure_circuits
from edgewise.pipeline.knockouts import Halves
from edgewise.progress import ProgressCallback
from edgewise.store.discovery import GroupTransfer
from edgewise.store.folder import Piece
from edgewise.store.store import Work
from edgewise.studies.discovery.scoring import SUBTASK
from edgewise.workers.model_workers import StoredJobs
from edgewise.workers.scorer import Scorer

ENOUGH = 0.8
"""The faithfulness at which a circuit is large enough."""
_SHARES = (0.003, 0.01, 0.03, 0.1, 0.3)
"""The sizes that are tried, as shares of all edges."""
_EXAMPLES = 16


def measure_transfer(groups: Sequence[Halves], top: int | None, jobs: StoredJobs) -> GroupTransfer:
    made = [Work([each.choosing, top], partial(_circuit, each, top)) for each in groups]
    circuits = [piece.tensors["edges"] for piece in jobs.map("Finding each group's circuit", "circuit", made)]
    runs = [
        Work([own, circuits], partial(_run_circuits, own, circuits))
        for own in (each.held_out[:_EXAMPLES] for each in groups)
    ]
    columns = jobs.map("Running each circuit on each group", "transfer", runs)
    faithfulness, error = (
        [[column.record[key][row] for column in columns] for row in range(len(circuits))]
        for key in ("faithfulness", "error")
    )
    return GroupTransfer(edges=list(map(len, circuits)), faithfulness=faithfulness, error=error)


def _circuit(group: Halves, top: int | None, scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    """The `top` edges, pruned, or else the smallest circuit that is faithful enough on the pairs that chose them."""
    graph = scorer.model.network.graph
    counts = [top] if top else [max(round(share * graph.n_edges), 1) for share in _SHARES]
    *smaller, largest = (prune(graph, top_edges(group.shares.mean, count)) for count in counts)
    if smaller:
        metrics = measure_circuits(scorer, {SUBTASK: group.choosing}, [1.0], smaller, on_progress)
        smaller = [mask for mask in smaller if (metrics.faithfulness(mask).faithfulness or 0) >= ENOUGH]
    return Piece({"edges": np.flatnonzero([*smaller, largest][0])}, {})


def _run_circuits(
    pairs: Sequence[Pair], circuits: Sequence[Indices], scorer: Scorer, on_progress: ProgressCallback
) -> Piece:
    if not pairs:
        return Piece({}, {key: [None] * len(circuits) for key in ("faithfulness", "error")})
    masks = [np.isin(np.arange(scorer.model.network.graph.n_edges), edges) for edges in circuits]
    found = list(map(measure_circuits(scorer, {SUBTASK: pairs}, [1.0], masks, on_progress).faithfulness, masks))
    return Piece({}, {key: [getattr(each, key) for each in found] for key in ("faithfulness", "error")})
