"""Whether each group's circuit works on the others. It is made on examples that found the groups, and run on others."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.circuits.hard import Mask, prune, top_edges
from edgewise.engine.pairs import Pair
from edgewise.progress import ProgressCallback, progress_share
from edgewise.runs.discovery import GroupTransfer
from edgewise.runs.folder import Unit
from edgewise.runs.scorer import Scorer
from edgewise.runs.scores import SubtaskRecord
from edgewise.runs.stored_jobs import StoredJobs
from edgewise.stats.clusters import Sample
from edgewise.studies.discovery.scoring import SUBTASK
from edgewise.studies.stages.circuits import measure_circuits
from edgewise.studies.stages.pieces import score_pairs

ENOUGH = 0.8
"""The faithfulness at which a circuit is large enough."""
_SHARES = (0.003, 0.01, 0.03, 0.1, 0.3)
"""The sizes that are tried, as shares of all edges."""
_EXAMPLES = 16


def measure_transfer(
    pairs: Sequence[Pair], sample: Sample, groups: Indices, top: int | None, jobs: StoredJobs
) -> GroupTransfer:
    def some(members: Mask) -> list[Pair]:
        """The units' numbers are in no order, so their first few are a random sample."""
        chosen = sorted(np.flatnonzero(members).tolist(), key=lambda i: (sample.units[i], pairs[i].clean))[:_EXAMPLES]
        units = np.unique(sample.units[chosen], return_inverse=True)[1].tolist()
        return [replace(pairs[i], index=index, unit=units[index]) for index, i in enumerate(chosen)]

    members = [groups == number for number in range(1, groups.max() + 1)]
    finding, held_out = ([some(each & half) for each in members] for half in (~sample.held_out, sample.held_out))
    names = [jobs.unit_name("circuit", repr(own), top) for own in finding]
    made = {name: partial(_circuit, own, top) for name, own in zip(names, finding, strict=True)}
    found = jobs.run("Finding each group's circuit", made)
    circuits = [found[name].tensors["edges"] for name in names]

    names = [jobs.unit_name("transfer", repr(own), [edges.tolist() for edges in circuits]) for own in held_out]
    runs = {name: partial(_run_circuits, own, circuits) for name, own in zip(names, held_out, strict=True)}
    columns = jobs.run("Running each circuit on each group", runs)
    faithfulness, error = (
        [[columns[name].record[key][row] for name in names] for row in range(len(circuits))]
        for key in ("faithfulness", "error")
    )
    return GroupTransfer(edges=list(map(len, circuits)), faithfulness=faithfulness, error=error)


def _circuit(pairs: list[Pair], top: int | None, scorer: Scorer, on_progress: ProgressCallback) -> Unit:
    """The `top` edges, pruned, or else the smallest circuit that is faithful enough on these same pairs."""
    graph, half = scorer.model.network.graph, progress_share(on_progress, 0.5)
    sizes = np.abs(score_pairs(scorer, SubtaskRecord(name=SUBTASK, pairs=pairs), 1, half).blocks.mean())
    counts = [top] if top else [max(round(share * graph.n_edges), 1) for share in _SHARES]
    *smaller, largest = (prune(graph, top_edges(sizes, count)) for count in counts)
    if smaller:
        metrics = measure_circuits(scorer, {SUBTASK: pairs}, [1.0], smaller, half)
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
