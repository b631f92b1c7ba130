"""The commands. Each calls the library, and prints its result."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import edgewise
from edgewise.circuits import DEFAULT_TOP, METRICS
from edgewise.cli.flags import with_flags
from edgewise.cli.printing import show_preview, show_result
from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import SHIPPED
from edgewise.options.commands import (
    DEFAULT_FAITHFULNESS,
    DISCOVERY_OPTIONS,
    LISTS,
    SWEPT,
    TRACK_OPTIONS,
    DiscoverKeywords,
    JudgingOptions,
    PatchKeywords,
    PruningOptions,
    ReproduceKeywords,
    TrackKeywords,
    TrainingOptions,
    TrainKeywords,
)
from edgewise.options.fields import parse_numbers
from edgewise.options.groups import (
    COMPARED,
    DEFAULT_MODEL,
    AnalysisOptions,
    ClusterOptions,
    ComparisonOptions,
    HardwareOptions,
    ScoringOptions,
    TaskOptions,
)
from edgewise.store.keys import NewIn
from edgewise.tasks.registry import BUILT_INS
from edgewise.terminal import Terminal

if TYPE_CHECKING:
    from edgewise.store.keys import NewIn


TaskName = Annotated[
    str, Argument(help=f"A file of examples, a folder of images, or a built-in task: {', '.join(BUILT_INS)}.")
]
ModelName = Annotated[
    str | None,
    Option(
        help=f"A hub name, name@revision, or a folder. By default {DEFAULT_MODEL}; for dyck, the built-in {SHIPPED}."
    ),
]
Folder = Annotated[Path, Argument(help="A run's folder.")]
Out = Annotated[Path | None, Option(help="The folder to write. By default one under runs/, named after the run.")]
Verify = Annotated[int, Option(help="Patch this many top edges, and as many random ones, exactly.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="Show a few pairs as tokens, the subtasks, and the time and memory. Write nothing.")
]
Positions = Annotated[bool, Option("--positions", help="Also split the scores by token position, or by named span.")]
SubtaskName = Annotated[str | None, Option(help="Only this subtask, rather than the whole task.")]


@with_flags(TaskOptions, ScoringOptions, AnalysisOptions, HardwareOptions, ClusterOptions)
def stability(
    task: TaskName,
    model: ModelName = None,
    out: Out = None,
    knockouts: Annotated[
        bool, Option(help="Test each verdict by knocking out edges. Without them, there is none.")
    ] = True,
    verify: Verify = 0,
    transfer: Annotated[bool, Option("--transfer", help="Run each subtask's --top edges on every subtask.")] = False,
    positions: Positions = False,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Say which subtasks a model solves with the same circuit, and prove it by knocking out edges."""
    stages: dict[str, Any] = {"knockouts": knockouts, "verify": verify, "transfer": transfer, "positions": positions}
    if dry_run:
        show_preview("stability", task, model, options, **stages)
    else:
        show_result(edgewise.stability(task, model, out=_folder_for(out), **stages, **options))


@with_flags(TaskOptions, ScoringOptions, HardwareOptions, ClusterOptions)
def circuit(
    task: TaskName,
    model: ModelName = None,
    out: Out = None,
    verify: Verify = 0,
    positions: Positions = False,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Score every edge of a model on a task."""
    if dry_run:
        show_preview("circuit", task, model, options, verify=verify, positions=positions)
    else:
        show_result(edgewise.circuit(task, model, out=_folder_for(out), verify=verify, positions=positions, **options))


def export(
    folder: Folder,
    to: Annotated[Path, Option(help="The file to write.")],
    format: Annotated[str | None, Option(help="csv or mib. By default mib for a .json file, else csv.")] = None,
    subtask: SubtaskName = None,
    top: Annotated[
        int | None, Option(help=f"For mib: mark this many edges, pruned, as in_graph (default {DEFAULT_TOP}).")
    ] = None,
) -> None:
    """Write a run's scores as CSV, or as the JSON of MIB and the EAP-IG library."""
    edgewise.export(folder, to, format=format, subtask=subtask, top=top)


@with_flags(AnalysisOptions)
def analyze(
    folder: Folder,
    between: Annotated[tuple[str, str] | None, Option(help="Also show where these two subtasks differ most.")] = None,
    **options: Any,
) -> None:
    """Redo a run's statistics and report with other settings. Loads no model."""
    from edgewise.report.pairs import differences_table
    from edgewise.studies.results import as_run

    stored = as_run(folder)
    for name in between or ():
        stored._scores.scored(name)  # refuses an unknown one before anything is rewritten
    run = edgewise.analyze(stored, save=True, **options)
    show_result(run, *([differences_table(run._differences(*between))] if between else []))


@with_flags(ComparisonOptions, only=COMPARED)
def compare(
    folders: Annotated[list[Path], Argument(help="Two or more runs' folders.")], out: Out = None, **options: Any
) -> None:
    """Compare the scores of runs that differ in model, checkpoint, prompting or task. Loads no model."""
    show_result(edgewise.compare(folders, out=_folder_for(out), **options))


def report(
    folder: Folder,
    figures: Annotated[
        str | None, Option(help="Also write each chart as pdf, svg or png, and its data as CSV, in figures/.")
    ] = None,
) -> None:
    """Write a run's report.html again, and show its findings."""
    from edgewise.studies.results import report_again

    show_result(report_again(folder, figures))
    if figures and (folder / "figures").is_dir():
        print(f"Figures: {folder / 'figures'}")


@with_flags(
    TrainingOptions, JudgingOptions, HardwareOptions, ClusterOptions, only=TrainKeywords.__optional_keys__, swept=SWEPT
)
def train(language: Annotated[str, Argument(help="dyck or induction.")], out: Out = None, **options: Any) -> None:
    """Train an attention-only model, and watch its circuit form.

    Several values, as in --heads 2,3 --seed 0-4, make a sweep. Periods, depths and steps are listed likewise.
    """
    options |= {name: parse_numbers(name, options[name]) for name in (*SWEPT, *LISTS) if name in options}
    show_result(edgewise.train(language, out=_folder_for(out), **options))


@with_flags(TaskOptions, ScoringOptions, HardwareOptions, only=PatchKeywords.__optional_keys__)
def patch(
    task: TaskName,
    model: ModelName = None,
    subtask: Annotated[str | None, Option(help="By default the first; for dyck, swapped brackets.")] = None,
    out: Out = None,
    **options: Any,
) -> None:
    """Patch clean activations into the corrupted run, and say how much of the logit difference each recovers."""
    show_result(edgewise.patch(task, model, subtask=subtask, out=_folder_for(out), **options))


@with_flags(TaskOptions, ScoringOptions, HardwareOptions, ClusterOptions, only=ReproduceKeywords.__optional_keys__)
def reproduce(
    recipe: Annotated[str, Argument(help="addition, boolean, chain-of-thought or dyck.")],
    model: Annotated[str | None, Option(help=f"By default the paper's, or with --quick, {DEFAULT_MODEL}.")] = None,
    quick: Annotated[bool, Option("--quick", help="A size for a laptop, rather than the publication's.")] = False,
    data: Annotated[Path | None, Option(help="Chain of thought: a BIG-Bench Hard task file.")] = None,
    seeds: Annotated[int | None, Option(help="Dyck: how many seeds to train each model with.")] = None,
    training_steps: Annotated[int | None, Option(help="Dyck: train every model for this long.")] = None,
    out: Out = None,
    **options: Any,
) -> None:
    """Redo a publication's experiments, and judge each of its claims.

    Whatever is not given is the recipe's own, and not the default that other commands have.
    """
    options |= {"data": data, "seeds": seeds, "training_steps": training_steps}
    show_result(edgewise.reproduce(recipe, model, quick=quick, out=_folder_for(out), **options))


@with_flags(HardwareOptions)
def inspect(
    model: Annotated[str, Argument(help="A hub name, name@revision, or a folder, of a model or an adapter.")],
    **options: Any,
) -> None:
    """Show a model's graph, the memory that a study of it needs, and the checks that it passes."""
    terminal = Terminal()
    for line in str(edgewise.inspect(model, **options)).splitlines():
        terminal.say(line, wrap=False)


def _folder_for(out: Path | None) -> "Path | NewIn":
    from edgewise.store.keys import NewIn  # `--help` need not wait for NumPy

    return out or NewIn(Path("runs"))


Prompts = Annotated[
    str, Argument(help=f"A file of prompts, with or without answers, or a built-in task: {', '.join(BUILT_INS)}.")
]


@with_flags(*DISCOVERY_OPTIONS, only=DiscoverKeywords.__optional_keys__)
def discover(task: Prompts, model: ModelName = None, out: Out = None, **options: Any) -> None:
    """Find the groups of prompts that a model solves with one circuit, and write them out as subtasks."""
    result = edgewise.discover(task, model, out=_folder_for(out), **options)
    show_result(result)
    assert result.path
    rows, terminal = str(result.path / result.summary["rows_file"]), Terminal()
    terminal.say(f"Rows with their subtasks: {rows}")
    if result.summary["n_groups"] > 1:
        from edgewise.studies.invocation import stability_of_groups

        terminal.say(f"Next: {stability_of_groups(rows, result.summary, options)}")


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
    from edgewise.store.evaluations import Curve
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


@with_flags(*TRACK_OPTIONS, only=TrackKeywords.__optional_keys__)
def track(
    task: TaskName,
    checkpoints: Annotated[
        Path | None, Option(help="A folder of numbered checkpoints or adapters, such as a trainer's output.")
    ] = None,
    model: Annotated[
        list[str] | None, Option(help="In place of that: a hub name, name@revision, or a folder. Repeat it, in order.")
    ] = None,
    base: Annotated[str | None, Option(help="The model that training started from. It goes first, as step 0.")] = None,
    tokenizer: Annotated[
        str | None, Option(help="For every checkpoint. By default the first one's that has one.")
    ] = None,
    out: Out = None,
    **options: Any,
) -> None:
    """Score the same examples on a series of checkpoints, and say which nodes changed and when."""
    series: dict[str, Any] = {"checkpoints": checkpoints, "base": base, "tokenizer": tokenizer}
    show_result(edgewise.track(task, model or None, out=_folder_for(out), **series | options))
