"""`train`: one model or a sweep, from checkpoint to checkpoint."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.findings.train import sweep_findings
from edgewise.options.commands import SWEPT, TrainingOptions, TrainOptions
from edgewise.options.fields import Numbers, checked_value, command
from edgewise.options.groups import WorkerOptions
from edgewise.progress import ProgressDisplay
from edgewise.store.formation import SweepSummary, SweptModel, TrainingSummary
from edgewise.store.store import Key, Out, open_store, part_of
from edgewise.studies.results import Result, publish, with_command
from edgewise.tasks.builtin.completions import BRACKETS, SYMBOLS
from edgewise.workers.pool import pool_of


@command(TrainOptions)
def train(options: TrainOptions) -> Result:
    """Train an attention-only model on `dyck` or `induction`, and measure its heads and circuits as they form.

    The options are the flags of `edgewise train`. A list for `k`, `m`, `heads` or `seed` makes a sweep. Checkpoints are
    kept only in `out`, whose path then serves as a `model` for the other functions.
    """
    sweep, progress = Sweep(options.language, options.training), ProgressDisplay(options.progress)
    run = partial(
        train_models,
        target_gap=options.target_gap,
        device=options.hardware.device,
        where=options.pool,
        progress=progress,
    )
    if not sweep.axes:
        [(model, path)] = run([(sweep.trainings[0], options.out)])
        return Result(model, path)

    key = _key(sweep.shared, sweep.grid)
    with open_store(options.out, f"train {options.language} sweep", key, progress.say) as store:
        trained = run([(each, part_of(store.folder, sweep.folder_name(each))) for each in sweep.trainings])
        summary = with_command(_summarise_sweep(sweep, [model for model, _ in trained], options.target_gap), options)
        return Result(summary, publish(summary, store.folder))


def train_models(
    models: Sequence[tuple[TrainingOptions, Out | None]],
    target_gap: float,
    device: str | None,
    where: WorkerOptions,
    progress: ProgressDisplay,
) -> list[tuple[TrainingSummary, Path | None]]:
    """Locks each model's folder, trains what is not stored there yet, and writes its summary and report."""
    # This imports PyTorch, which takes seconds, so any mistake in the options has been reported by now.
    from edgewise.formation.checkpoints import TrainingRun, summarise_training, title_of

    with ExitStack() as locks:
        runs = []
        for training, out in models:
            opened = open_store(out, f"train {title_of(training)}", _key(training.arguments, {}), progress.say)
            runs.append(TrainingRun(training, locks.enter_context(opened)))
        total, missing = sum(run.training.steps for run in runs), sum(run.missing_steps() for run in runs)
        if total > missing:
            progress.say(f"{total - missing:,} of the {total:,} steps are stored already.")

        # A job takes one model to its next checkpoint. Models finish in their order, several at a time on workers.
        with pool_of(where) as pool, progress.bar(f"Training for {missing:,} steps") as on_progress:
            jobs = {run: job for run in runs if (job := run.next_job(device))}
            for run, result in pool.run(jobs, then=lambda run: run.next_job(device)):
                before = run.step
                run.take(result)
                on_progress((run.step - before) / max(missing, 1))

        summaries = [
            with_command(summarise_training(run, target_gap), TrainOptions.of_one(run.training, target_gap))
            for run in runs
        ]
        return [(summary, publish(summary, run.store.folder)) for summary, run in zip(summaries, runs, strict=True)]


def _key(arguments: Mapping[str, Any], grid: Mapping[str, list[int]]) -> Key:
    """A run may gain steps and checkpoints, and a sweep may gain values. One model has no `grid`."""
    free = ("steps", "checkpoints", *grid)
    fixed = {"command": "train", "sweep": bool(grid)} | {k: v for k, v in arguments.items() if k not in free}
    return Key(fixed, {"steps": arguments["steps"]} | {f"{axis} {value}": 1 for axis in grid for value in grid[axis]})


class Sweep:
    """A training for each combination of the values of k, m, heads and seed. There may be only one.

    `grid` has the values of each of those options, and `axes` only the options that have several. `shared` has the
    arguments in which all the trainings agree.
    """

    def __init__(self, language: str, options: Mapping[str, Any]) -> None:
        given = {name: _distinct(name, options[name]) for name in SWEPT if name in options}
        if empty := [name for name, values in given.items() if not values]:
            raise EdgewiseError(f"{empty[0]} needs one value or more.")
        self.language = language
        self.axes = {name: values for name, values in given.items() if len(values) > 1}
        self.trainings: list[TrainingOptions] = []
        for values in product(*given.values()):
            chosen = dict(zip(given, values, strict=True))
            context = {"context": 6 * chosen["m"]} if "m" in self.axes else {}
            self.trainings.append(TrainingOptions(**{**context, **options, **chosen, "language": language}))
        if max(each.k for each in self.trainings) > len(BRACKETS):
            raise EdgewiseError(f"k can be {len(BRACKETS)} at most.")
        if self.trainings[0].symbols > len(SYMBOLS):
            raise EdgewiseError(f"There can be {len(SYMBOLS)} symbols at most.")

        first = self.trainings[0].arguments
        self.grid = {name: given.get(name, [first[name]]) for name in SWEPT if name in first}
        self.shared = {k: v for k, v in first.items() if all(other.arguments[k] == v for other in self.trainings)}

    def folder_name(self, training: TrainingOptions) -> str:
        return "-".join(f"{name}-{getattr(training, name)}" for name in self.grid)


def _distinct(name: str, given: object) -> list[int]:
    return list(dict.fromkeys(checked_value(name, given, Numbers)))


def _summarise_sweep(sweep: Sweep, summaries: Sequence[TrainingSummary], target_gap: float) -> SweepSummary:
    models = []
    for training, summary in zip(sweep.trainings, summaries, strict=True):
        group = ", ".join(f"{axis}={getattr(training, axis)}" for axis in sweep.axes if axis != "seed")
        models.append(SweptModel.of(summary, sweep.folder_name(training), group or summary.title))
    checkpoints = sorted({step for model in models for step in model.arguments["checkpoints"]})
    return SweepSummary(
        command="train",
        title=f"A sweep over {', '.join(sweep.axes)} on {sweep.language}",
        arguments=sweep.shared | sweep.axes | {"checkpoints": checkpoints, "target_gap": target_gap},
        models=models,
        findings=list(sweep_findings(models, target_gap)),
    )
