"""`prune`: the smallest circuit that does a run's task, from a learned mask and judged on held-out examples."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import combinations, count
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from edgewise.circuits.files import to_circuit_file
from edgewise.circuits.graph import Graph
from edgewise.circuits.hard import HardCircuit, Mask, pruned_to_size
from edgewise.circuits.soft import SoftCircuit, helpfulness
from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import pruning_notices
from edgewise.options.commands import PruneOptions, PruningOptions
from edgewise.options.fields import NewIn, command
from edgewise.pipeline.reloading import reload_scorer, reload_task
from edgewise.progress import ProgressCallback, ProgressDisplay
from edgewise.stats.estimates import Floats
from edgewise.store.evaluations import ExampleCounts, PruningDetails, SeedSpread, SizeTried
from edgewise.store.folder import lock
from edgewise.studies.evaluate import Pruned
from edgewise.studies.export import require_own_name, write_export
from edgewise.studies.results import Run, as_run

if TYPE_CHECKING:
    from edgewise.pipeline.faithfulness import CircuitMetrics
    from edgewise.pipeline.held_out import Split
    from edgewise.workers.scorer import Scorer


@command(PruneOptions)
def prune(options: PruneOptions) -> Pruned:
    """Find the smallest circuit whose `faithfulness` is at least this (0.9 by default), or the best one of `edges`.

    A mask over the edges is trained from the run's scores, and is kept in the run's folder, so that another size needs
    no training. `to` names a file for the circuit, in MIB's JSON. For a run from disk that was given its `model`,
    `tokenizer`, `task` or `metric` as an object, give that again.
    """
    run, subtask, to = as_run(options.run), options.subtask, options.to
    objects = options.objects(run._python_objects)
    helpfulness(run.circuit(subtask))  # refuses an unknown subtask, and a run that scored only some edges
    if to is not None:
        to = to if isinstance(to, NewIn) else Path(to).expanduser()
        _require_writable(run, to.parent / "pruned.json" if isinstance(to, NewIn) else to)
    # A folder that is read-only can still be pruned, and nothing in it can be lost.
    with lock(run.path) if run.path and os.access(run.path, os.W_OK) else nullcontext():
        scorer = reload_scorer(run._record, run._scores, objects, options.hardware)
        return _prune(
            run, scorer, objects, subtask, options.goal, options.pruning, to, ProgressDisplay(options.progress)
        )


def _prune(
    run: Run,
    scorer: "Scorer",
    objects: Mapping[str, Any],
    subtask: str | None,
    goal: float | int,
    pruning: PruningOptions,
    to: Path | NewIn | None,
    display: ProgressDisplay,
) -> Pruned:
    from edgewise.pipeline.masks import train_masks
    from edgewise.pipeline.redraw import split_examples

    split = split_examples(scorer, partial(reload_task, run._record, objects), run._scores, subtask, pruning.held_out)
    with display.bar(f"Training masks on {split.training.n:,} examples") as on_progress:
        masks = train_masks(scorer, split, pruning, run.path, on_progress)
    graph, scores = run._record.graph, np.mean(masks, axis=0)
    circuit, sizes, others, metrics = _choose_and_measure(run, scorer, split, masks, goal, display)
    hard, soft = HardCircuit(graph, circuit), SoftCircuit(graph, np.exp(scores - scores.max()), 1)
    path = None if to is None else _write(to, b"".join(to_circuit_file(soft, hard)))

    result = metrics.in_detail(circuit)
    notices = [*pruning_notices(graph, result, goal, path is not None), *split.notices, *scorer.model.notices]
    if isinstance(to, NewIn) and path and path.name != "pruned.json":
        notices.append(f"pruned.json holds another circuit, so this one is in {path.name}.")
    details = PruningDetails(
        target=goal if isinstance(goal, float) else None,
        subtask=subtask,
        file=str(path) if path else None,
        nodes=hard.nodes,
        examples=ExampleCounts(
            training=split.training.n, choosing=split.choosing.n if sizes else 0, reporting=split.reporting.n
        ),
        unlearned=metrics.briefly(others[0]),
        seeds=_seed_spread(graph, others[1:], metrics),
        sizes=sizes,
    )
    return Pruned(result.to_json() | metrics.evaluation(True, notices).to_json() | details.to_json(), hard, soft)


def _require_writable(run: Run, path: Path) -> None:
    """A file that cannot be written is refused before any training."""
    require_own_name(run, path)
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    is_stream = path.is_fifo() or path.is_char_device()
    if path.is_dir() or not (is_stream or (folder.is_dir() and os.access(folder, os.W_OK))):
        raise EdgewiseError(f"Cannot write {path}. As `to`, give a file in a folder that can be written to.")


def _write(to: Path | NewIn, content: bytes) -> Path:
    """A file that the user did not name never replaces another circuit: after pruned.json comes pruned-2.json."""
    if isinstance(to, NewIn):
        folder = to.parent
        paths = (folder / ("pruned.json" if number == 1 else f"pruned-{number}.json") for number in count(1))
        to = next(path for path in paths if not path.exists() or (path.is_file() and path.read_bytes() == content))
    write_export(to, content)
    return to


def _choose_and_measure(
    run: Run, scorer: "Scorer", split: "Split", masks: Sequence[Floats], goal: float | int, display: ProgressDisplay
) -> tuple[Mask, list[SizeTried], list[Mask], "CircuitMetrics"]:
    """The circuit; the sizes that were tried; the run's and each seed's circuit of its size; and how they all do."""
    from edgewise.pipeline.faithfulness import measure_circuits, store_for
    from edgewise.pipeline.masks import smallest_faithful

    graph, scores, choosing, reporting = run._record.graph, np.mean(masks, axis=0), split.choosing, split.reporting
    forced = run._record.task.forced
    with store_for(scorer, run.path) as store:

        def on_choosing(circuits: Sequence[Mask], on_progress: ProgressCallback) -> "CircuitMetrics":
            return measure_circuits(scorer, choosing.pairs, choosing.weights, circuits, on_progress, store)

        if isinstance(goal, int):
            circuit, sizes = pruned_to_size(graph, scores, goal), list[SizeTried]()
        else:
            with display.bar(f"Choosing the size on {choosing.n:,} other examples") as on_progress:
                circuit, sizes = smallest_faithful(graph, scores, goal, on_choosing, on_progress)
        others = [pruned_to_size(graph, values, int(circuit.sum())) for values in (np.abs(split.scores), *masks)]
        with display.bar(f"Testing the circuit on {reporting.n:,} unseen examples") as on_progress:
            metrics = measure_circuits(
                scorer, reporting.pairs, reporting.weights, [circuit, *others], on_progress, store, forced
            )
    return circuit, sizes, others, metrics


def _seed_spread(graph: Graph, masks: Sequence[Mask], metrics: "CircuitMetrics") -> SeedSpread | None:
    if len(masks) < 2:
        return None
    pairs = list(combinations((HardCircuit(graph, mask) for mask in masks), 2))
    nodes = [({"input", "logits", *a.nodes}, {"input", "logits", *b.nodes}) for a, b in pairs]
    return SeedSpread(
        overlap=fmean(a.overlap(b) for a, b in pairs),
        node_overlap=fmean(len(a & b) / len(a | b) for a, b in nodes),
        faithfulness=[metrics.faithfulness(mask).faithfulness for mask in masks],
    )
