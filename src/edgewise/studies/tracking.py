"""`track`: the same examples on each of a series of checkpoints, and how the scores change along them."""

from edgewise.options.commands import TrackOptions
from edgewise.options.fields import command
from edgewise.store.keys import require_free
from edgewise.studies.results import Result, publish, with_command
from edgewise.workers.model_workers import sharing_workers


@command(TrackOptions)
def track(options: TrackOptions) -> Result:
    """Score the same examples on each of a series of checkpoints, and say what changed and when.

    `checkpoints` is a folder of numbered checkpoints or adapters. Or else `model` lists them: hub names,
    `name@revision`, folders, or models in memory. A mapping gives each a name or a step. `base` is the model that
    training started from, which goes first. The other options are the flags of `edgewise track`.
    """
    from edgewise.studies.tracking_plan import plan_tracking

    plan = plan_tracking(options)
    require_free(options.out)
    # These import PyTorch, which takes seconds, so any mistake in the plan has been reported by now.
    from edgewise.studies.checkpoint_runs import CheckpointRuns
    from edgewise.studies.series import summarise_series

    with plan.open_store(options.out) as store, sharing_workers() as scope:
        summary = summarise_series(plan, CheckpointRuns(plan, scope, store.folder, options.progress))
        summary = with_command(summary, options)
        return Result(summary, publish(summary, store.folder))
