"""The commands. Each calls the library, and prints its result."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import edgewise
from edgewise.circuits.conventions import DEFAULT_TOP
from edgewise.cli.flags import with_flags
from edgewise.cli.printing import show_preview, show_result
from edgewise.formation.settings import LISTS, SWEPT, JudgingOptions, TrainingOptions
from edgewise.methods.options import ScoringOptions
from edgewise.models.folders import SHIPPED
from edgewise.options import parse_numbers
from edgewise.runs.model_spec import DEFAULT_MODEL, HardwareOptions
from edgewise.runs.terminal import Terminal
from edgewise.runs.workers import ClusterOptions
from edgewise.stats.settings import COMPARED, AnalysisOptions, ComparisonOptions
from edgewise.studies.keywords import PatchKeywords, ReproduceKeywords, TrainKeywords
from edgewise.tasks.registry import BUILT_INS, TaskOptions

if TYPE_CHECKING:
    from edgewise.runs.output import NewIn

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
    from edgewise.report.tables import differences_table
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
    from edgewise.runs.output import NewIn  # `--help` need not wait for NumPy

    return out or NewIn(Path("runs"))
