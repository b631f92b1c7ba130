"""`track`: the same examples on each of a series of checkpoints, and how the scores change along them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

from edgewise.options.commands import TRACK_OPTIONS, TrackKeywords
from edgewise.options.fields import documented_options
from edgewise.pipeline.plan import TaskSpec
from edgewise.store.keys import Out, require_free
from edgewise.studies.results import Result, publish
from edgewise.workers.model_workers import sharing_workers


@documented_options(*TRACK_OPTIONS, only=TrackKeywords.__optional_keys__)
def track(
    task: TaskSpec,
    model: Iterable[Any] | Mapping[Any, Any] | None = None,
    *,
    checkpoints: str | Path | None = None,
    base: Any = None,
    tokenizer: Any = None,
    out: Out | None = None,
    progress: bool = True,
    **options: Unpack[TrackKeywords],
) -> Result:
    """Score the same examples on each of a series of checkpoints, and say what changed and when.

    `checkpoints` is a folder of numbered checkpoints or adapters. Or else `model` lists them: hub names,
    `name@revision`, folders, or models in memory. A mapping gives each a name or a step. `base` is the model that
    training started from, which goes first. `options` are the flags of `edgewise track`.
    """
    from edgewise.studies.tracking_plan import plan_tracking

    plan = plan_tracking(task, model, checkpoints, base, tokenizer, options)
    require_free(out)
    # These import PyTorch, which takes seconds, so any mistake in the plan has been reported by now.
    from edgewise.studies.checkpoint_runs import CheckpointRuns
    from edgewise.studies.series import summarise_series

    with plan.open_store(out) as store, sharing_workers() as scope:
        summary = summarise_series(plan, CheckpointRuns(plan, scope, store.folder, progress))
        return Result(summary, publish(summary, store.folder))
