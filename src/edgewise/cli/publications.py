"""The commands that train models and redo the publications' experiments."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import edgewise
from edgewise.cli.flags import with_flags
from edgewise.cli.shared import Out, finish, folder_for
from edgewise.studies.settings import DEFAULT_MODEL, RECIPE_OPTIONS, Cluster, Hardware, Scoring
from edgewise.tasks.registry import TaskOptions


@with_flags(TaskOptions, Scoring, Hardware, Cluster, only=RECIPE_OPTIONS)
def reproduce(
    recipe: Annotated[str, Argument(help="addition, boolean or chain-of-thought.")],
    model: Annotated[str | None, Option(help=f"By default the paper's, or with --quick, {DEFAULT_MODEL}.")] = None,
    quick: Annotated[bool, Option("--quick", help="A size for a laptop, rather than the paper's.")] = False,
    data: Annotated[Path | None, Option(help="Chain of thought: a BIG-Bench Hard task file.")] = None,
    out: Out = None,
    **options: Any,
) -> None:
    """Run one of the circuit stability paper's case studies, and judge each of its claims."""
    finish(edgewise.reproduce(recipe, model, quick=quick, data=data, out=folder_for(out), **options))
