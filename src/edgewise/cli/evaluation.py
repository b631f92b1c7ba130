"""The commands that run hard circuits: `evaluate` and `prune`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import edgewise
from edgewise.circuits.conventions import METRICS
from edgewise.cli.commands import Folder, SubtaskName
from edgewise.cli.flags import with_flags
from edgewise.errors import EdgewiseError
from edgewise.methods.mask_options import DEFAULT_FAITHFULNESS, PruningOptions
from edgewise.runs.model_spec import HardwareOptions
from edgewise.runs.output import NewIn

MovedModel = Annotated[str | None, Option(help="Where the model is, if not where the run found it.")]


@with_flags(HardwareOptions)
def evaluate(
    folder: Folder,
    top: Annotated[int | None, Option(help="Keep this many edges. Without it: the curve, CPR and CMD.")] = None,
    rank: Annotated[
        str, Option(help="Choose --top by absolute score, or (signed) by how much an edge helps.")
    ] = "absolute",
    circuit: Annotated[
        str | None,
        Option(
            help="Run this circuit instead: MIB's JSON, or heads and MLPs as in 'a9.h9,a10.h0,m*', or a file of those."
        ),
    ] = None,
    knockout: Annotated[bool, Option("--knockout", help="Ablate the circuit, and keep the rest.")] = False,
    subtask: SubtaskName = None,
    metric: Annotated[
        str | None, Option(help=f"What to judge by, if not the run's own metric. One of: {', '.join(METRICS)}.")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Run on examples that the scores have not seen.")] = False,
    random: Annotated[int, Option(help="Random circuits of the same size to run beside each.")] = 3,
    model: MovedModel = None,
    **options: Any,
) -> None:
    """Run a hard circuit with every other edge ablated, and print its faithfulness as JSON.

    The whole curve also goes into the run's report.
    """
    from edgewise.runs.evaluations import Curve
    from edgewise.studies.evaluate import save_curve
    from edgewise.studies.results import as_run

    run, options = as_run(folder), options | {"subtask": subtask, "fresh": fresh, "random": random, "model": model}
    result = edgewise.evaluate(run, top, circuit=circuit, rank=rank, knockout=knockout, metric=metric, **options)
    print(json.dumps(result, indent=2, allow_nan=False), flush=True)
    if top is None and circuit is None:
        try:
            save_curve(run, Curve(**result))
        except EdgewiseError as error:  # a folder that is read-only or in use can still be evaluated
            print(f"edgewise: the curve is not in the report. {error}", file=sys.stderr)


@with_flags(PruningOptions, HardwareOptions)
def prune(
    folder: Folder,
    faithfulness: Annotated[
        float | None,
        Option(help="Find the smallest circuit that is this faithful.", show_default=str(DEFAULT_FAITHFULNESS)),
    ] = None,
    edges: Annotated[int | None, Option(help="Find the best circuit of this size instead.")] = None,
    to: Annotated[
        Path | None, Option(help="The circuit's file, in MIB's JSON. By default pruned.json, then pruned-2.json.")
    ] = None,
    subtask: SubtaskName = None,
    model: MovedModel = None,
    **options: Any,
) -> None:
    """Learn a small circuit for a run's task, and print its faithfulness on unseen examples as JSON."""
    file = to or NewIn(folder.expanduser())
    result = edgewise.prune(folder, faithfulness, edges=edges, to=file, subtask=subtask, model=model, **options)
    print(json.dumps(result, indent=2, allow_nan=False))
