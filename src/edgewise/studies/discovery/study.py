"""`discover`. Its stages are in stages.py."""

from edgewise.options.commands import DiscoverOptions
from edgewise.options.fields import command
from edgewise.store.output import require_free
from edgewise.studies.discovery.plan import plan_discovery
from edgewise.studies.results import Result
from edgewise.tasks.files.read import Prompts
from edgewise.terminal import ProgressDisplay


@command(DiscoverOptions)
def discover(options: DiscoverOptions) -> Result:
    """Find the groups of prompts that `model` solves with one circuit. `summary["groups"]` has each row's group.

    `task` is a file, a DataFrame, or a list of prompts or of mappings, with or without answers and corrupted prompts.
    It may also be a `Task` or a built-in name, whose subtasks are then mixed. The other arguments are those of
    `circuit`, and the flags of `edgewise discover`.
    """
    plan = plan_discovery(options)
    require_free(options.out)
    display = ProgressDisplay(options.progress)
    for note in plan.source.notes if isinstance(plan.source, Prompts) else ():
        display.say(note)
    from edgewise.studies.discovery.stages import run_discovery  # it imports PyTorch, so any mistake is reported first

    return run_discovery(plan, options.out, display)
