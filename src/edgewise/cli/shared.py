"""The arguments that several commands take, and how they end."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import edgewise
from edgewise.models.folders import SHIPPED
from edgewise.studies.settings import DEFAULT_MODEL
from edgewise.tasks.registry import BUILT_INS

TaskName = Annotated[str, Argument(help=f"A file of pairs, or a built-in task: {', '.join(BUILT_INS)}.")]
ModelName = Annotated[
    str | None,
    Option(
        help=f"A hub name, name@revision, or a folder. By default {DEFAULT_MODEL}; for dyck, the built-in {SHIPPED}."
    ),
]
Folder = Annotated[Path, Argument(help="A run's folder.")]
Out = Annotated[Path | None, Option(help="The folder to write. By default one under runs/, named after the run.")]
Verify = Annotated[int, Option(help="Patch this many top edges, and as many random ones, exactly.")]
SubtaskName = Annotated[str | None, Option(help="Only this subtask, rather than the whole task.")]


def folder_for(out: Path | None) -> Any:
    from edgewise.runs.folder import NewIn

    return out or NewIn(Path("runs"))


def finish(result: "edgewise.Result", *tables: Any) -> None:
    from edgewise.cli.closing import show

    show(result, *tables)
