"""`train`: one model or a sweep, from checkpoint to checkpoint.

PyTorch takes seconds to import, so the modules that need it are imported only once the options have been checked.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from edgewise.formation.settings import Sweep
from edgewise.options.commands import TrainingOptions, TrainOptions
from edgewise.options.fields import command
from edgewise.options.groups import ClusterOptions
from edgewise.store.formation import TrainingSummary
from edgewise.store.keys import Out
from edgewise.studies.results import Result, publish, with_command
from edgewise.terminal import ProgressDisplay
from edgewise.workers.pool import pool_of

if TYPE_CHECKING:
    from edgewise.formation.resuming import TrainingRun


@command(TrainOptions)
def train(options: TrainOptions) -> Result:
    """Train an attention-only model on `dyck` or `induction`, and measure its heads and circuits as they form.

    The options are the flags of `edgewise train`. A list for `k`, `m`, `heads` or `seed` makes a sweep. Checkpoints are
    kept only in `out`, whose path then serves as a `model` for the other functions.
    """
    sweep, shown = Sweep(options.language, options.training), ProgressDisplay(options.progress)
    out, device, cluster = options.out, options.hardware.device, options.cluster

    if not sweep.axes:
        [(model, path)] = train_models([(sweep.trainings[0], out)], options.target_gap, device, cluster, shown)
        return Result(model, path)

    from edgewise.formation.resuming import open_training
    from edgewise.formation.summary import summarise_sweep

    with open_training(out, f"{options.language} sweep", sweep.shared, sweep.grid) as store:
        folder = store.folder
        models = [(t, folder.path / sweep.folder_name(t) if folder else None) for t in sweep.trainings]
        trained = train_models(models, options.target_gap, device, cluster, shown)
        summary = summarise_sweep(sweep, [model for model, _ in trained], options.target_gap)
        summary = with_command(summary, options)
        return Result(summary, publish(summary, folder))


def train_models(
    models: Sequence[tuple[TrainingOptions, Out | None]],
    target_gap: float,
    device: str | None,
    cluster: ClusterOptions,
    progress: ProgressDisplay,
) -> list[tuple[TrainingSummary, Path | None]]:
    """Claims each model's folder, trains what is not stored there yet, and writes its summary and report."""
    from edgewise.formation.resuming import TrainingRun, open_training
    from edgewise.formation.summary import summarise_run, title_of

    with ExitStack() as locks:
        runs = [
            TrainingRun(
                training, locks.enter_context(open_training(out, title_of(training), training.arguments, {})).folder
            )
            for training, out in models
        ]
        _train_to_the_end(runs, device, cluster, progress)
        summaries = [
            with_command(
                summarise_run(run.training, run.records, run.blocks, target_gap),
                TrainOptions.of_one(run.training, target_gap),
            )
            for run in runs
        ]
        return [(summary, publish(summary, run.folder)) for summary, run in zip(summaries, runs, strict=True)]


def _train_to_the_end(
    runs: "Sequence[TrainingRun]", device: str | None, cluster: ClusterOptions, progress: ProgressDisplay
) -> None:
    """A job takes one model to its next checkpoint. Models finish in their order, several at a time on workers."""
    total, missing = sum(run.training.steps for run in runs), sum(run.missing_steps() for run in runs)
    if total > missing:
        progress.say(f"{total - missing:,} of the {total:,} steps are stored already.")
    with pool_of(cluster) as pool, progress.bar(f"Training for {missing:,} steps") as on_progress:
        jobs = {run: job for run in runs if (job := run.resume(device))}
        for run, checkpoint in pool.run(jobs, then=lambda run: run.resume(device)):
            on_progress((checkpoint.record.step - run.step) / max(missing, 1))
            run.store(checkpoint)
