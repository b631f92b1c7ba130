"""`discover`. Its stages are in stages.py."""

from typing import Any, Unpack

from edgewise.options.commands import DISCOVERY_OPTIONS, DiscoverKeywords
from edgewise.options.fields import documented_options
from edgewise.pipeline.plan import TaskSpec
from edgewise.store.keys import Out, require_free
from edgewise.studies.discovery.plan import plan_discovery
from edgewise.studies.results import Result
from edgewise.tasks.files.read import Prompts
from edgewise.terminal import ProgressDisplay


@documented_options(*DISCOVERY_OPTIONS, only=DiscoverKeywords.__optional_keys__)
def discover(
    task: TaskSpec,
    model: Any = None,
    *,
    tokenizer: Any = None,
    out: Out | None = None,
    progress: bool = True,
    **options: Unpack[DiscoverKeywords],
) -> Result:
    """Find the groups of prompts that `model` solves with one circuit. `summary["groups"]` has each row's group.

    `task` is a file, a DataFrame, or a list of prompts or of mappings, with or without answers and corrupted prompts.
    It may also be a `Task` or a built-in name, whose subtasks are then mixed. The other arguments are those of
    `circuit`, and `options` are the flags of `edgewise discover`.
    """
    plan = plan_discovery(task, model, tokenizer, options)
    require_free(out)
    display = ProgressDisplay(progress)
    for note in plan.source.notes if isinstance(plan.source, Prompts) else ():
        display.say(note)
    from edgewise.studies.discovery.stages import run_discovery  # it imports PyTorch, so any mistake is reported first

    return run_discovery(plan, out, display)
