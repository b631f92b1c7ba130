"""The commands that score a model on a task."""

from typing import Annotated, Any

from typer import Option

import edgewise
from edgewise.cli.flags import with_flags
from edgewise.cli.shared import ModelName, Out, TaskName, Verify, finish, folder_for
from edgewise.stats.settings import Analysis
from edgewise.studies.settings import DEFAULT_MODEL, Cluster, Hardware, Scoring
from edgewise.tasks.registry import TaskOptions


@with_flags(TaskOptions, Scoring, Analysis, Hardware, Cluster)
def stability(
    task: TaskName,
    model: ModelName = DEFAULT_MODEL,
    out: Out = None,
    verify: Verify = 0,
    transfer: Annotated[bool, Option("--transfer", help="Run each subtask's --top edges on every subtask.")] = False,
    **options: Any,
) -> None:
    """Find each subtask's circuit, and say how alike they are, given their noise."""
    finish(edgewise.stability(task, model, out=folder_for(out), verify=verify, transfer=transfer, **options))


@with_flags(TaskOptions, Scoring, Hardware, Cluster)
def circuit(
    task: TaskName, model: ModelName = DEFAULT_MODEL, out: Out = None, verify: Verify = 0, **options: Any
) -> None:
    """Score every edge of a model on a task."""
    finish(edgewise.circuit(task, model, out=folder_for(out), verify=verify, **options))
