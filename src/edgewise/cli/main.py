"""The `edgewise` command."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import edgewise
from edgewise.cli.flags import with_flags
from edgewise.errors import EdgewiseError
from edgewise.stats.settings import Analysis
from edgewise.studies.settings import DEFAULT_MODEL, DEFAULT_TOP, RECIPE_OPTIONS, Hardware, Scoring
from edgewise.tasks.registry import BUILT_INS, TaskOptions

app = typer.Typer(
    help="Does a transformer solve every version of a task with the same circuit?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

TaskName = Annotated[str, Argument(help=f"A file of pairs, or a built-in task: {', '.join(BUILT_INS)}.")]
ModelName = Annotated[str, Option(help="A hub name, name@revision, or a folder.")]
Folder = Annotated[Path, Argument(help="A run's folder.")]
Out = Annotated[Path | None, Option(help="The folder to write. By default one under runs/, named after the run.")]
Verify = Annotated[int, Option(help="Patch this many top edges, and as many random ones, exactly.")]
SubtaskName = Annotated[str | None, Option(help="Only this subtask, rather than the whole task.")]


@app.command()
@with_flags(TaskOptions, Scoring, Analysis, Hardware)
def stability(
    task: TaskName,
    model: ModelName = DEFAULT_MODEL,
    out: Out = None,
    verify: Verify = 0,
    transfer: Annotated[bool, Option("--transfer", help="Run each subtask's --top edges on every subtask.")] = False,
    **options: Any,
) -> None:
    """Find each subtask's circuit, and say how alike they are, given their noise."""
    _show(edgewise.stability(task, model, out=_folder(out), verify=verify, transfer=transfer, **options))


@app.command()
@with_flags(TaskOptions, Scoring, Hardware)
def circuit(
    task: TaskName, model: ModelName = DEFAULT_MODEL, out: Out = None, verify: Verify = 0, **options: Any
) -> None:
    """Score every edge of a model on a task."""
    _show(edgewise.circuit(task, model, out=_folder(out), verify=verify, **options))


@app.command()
@with_flags(Hardware)
def evaluate(
    folder: Folder,
    top: Annotated[int | None, Option(help="Keep this many edges. Without it: the curve, CPR and CMD.")] = None,
    rank: Annotated[
        str, Option(help="Choose --top by absolute score, or (signed) by how much an edge helps.")
    ] = "absolute",
    circuit: Annotated[Path | None, Option(help="Run the circuit in this MIB JSON file instead.")] = None,
    subtask: SubtaskName = None,
    fresh: Annotated[bool, Option("--fresh", help="Run on examples that the scores have not seen.")] = False,
    random: Annotated[int, Option(help="Random circuits of the same size to run beside each.")] = 3,
    model: Annotated[str | None, Option(help="Where the model is, if not where the run found it.")] = None,
    **options: Any,
) -> None:
    """Run a hard circuit with every other edge ablated, and print its faithfulness as JSON."""
    if circuit and top is not None:
        raise EdgewiseError("Give --top or --circuit, not both.")
    kept = edgewise.read_mib(circuit)[1] if circuit else top
    result = edgewise.evaluate(
        folder, kept, rank=rank, subtask=subtask, fresh=fresh, random=random, model=model, **options
    )
    print(json.dumps(result, indent=2, allow_nan=False))


@app.command()
def export(
    folder: Folder,
    to: Annotated[Path, Option(help="The file to write.")],
    format: Annotated[str | None, Option(help="csv or mib. By default mib for a .json file, else csv.")] = None,
    subtask: SubtaskName = None,
    top: Annotated[int, Option(help="For mib: mark this many edges, pruned, as in_graph.")] = DEFAULT_TOP,
) -> None:
    """Write a run's scores as CSV, or as the JSON of MIB and the EAP-IG library."""
    edgewise.export(folder, to, format=format, subtask=subtask, top=top)


@app.command()
@with_flags(Analysis)
def analyze(
    folder: Folder,
    between: Annotated[tuple[str, str] | None, Option(help="Also show where these two subtasks differ most.")] = None,
    **options: Any,
) -> None:
    """Redo a run's statistics and report with other settings. Loads no model."""
    from edgewise.report.tables import differences_table
    from edgewise.studies.results import differences_of

    run = edgewise.analyze(folder, save=True, **options)
    _show(run, *([differences_table(differences_of(run, *between))] if between else []))


@app.command()
@with_flags(Analysis, only=("similarity", "top", "margin", "seed"))
def compare(
    folders: Annotated[list[Path], Argument(help="Two or more runs' folders.")], out: Out = None, **options: Any
) -> None:
    """Compare runs that differ in model, checkpoint, prompting or task. Loads no model."""
    _show(edgewise.compare(folders, out=_folder(out), **options))


@app.command()
@with_flags(TaskOptions, Scoring, Hardware, only=RECIPE_OPTIONS)
def reproduce(
    recipe: Annotated[str, Argument(help="addition, boolean or chain-of-thought.")],
    model: Annotated[str | None, Option(help=f"By default the paper's, or with --quick, {DEFAULT_MODEL}.")] = None,
    quick: Annotated[bool, Option("--quick", help="A size for a laptop, rather than the paper's.")] = False,
    data: Annotated[Path | None, Option(help="Chain of thought: a BIG-Bench Hard task file.")] = None,
    out: Out = None,
    **options: Any,
) -> None:
    """Run one of the circuit stability paper's case studies, and judge each of its claims."""
    _show(edgewise.reproduce(recipe, model, quick=quick, data=data, out=_folder(out), **options))


@app.command()
def report(folder: Folder) -> None:
    """Write a run's report.html again, and show its findings."""
    from edgewise.studies.results import report_again

    _show(report_again(folder))


def _folder(out: Path | None) -> Any:
    from edgewise.runs.folder import NewIn

    return out or NewIn(Path("runs"))


def _show(result: "edgewise.Result", *tables: Any) -> None:
    from edgewise.cli.closing import show

    show(result, *tables)


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except EdgewiseError as error:
        print(f"edgewise: {error}", file=sys.stderr)
        sys.exit(2)
