"""`edgewise discover`."""

from typing import Annotated, Any

from typer import Argument

import edgewise
from edgewise.cli.commands import ModelName, Out, _folder_for
from edgewise.cli.flags import with_flags
from edgewise.cli.printing import show_result
from edgewise.runs.terminal import Terminal
from edgewise.studies.discovery.options import DISCOVERY_OPTIONS, DiscoverKeywords
from edgewise.tasks.registry import BUILT_INS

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
