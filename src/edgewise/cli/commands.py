"""The commands, in the order of `edgewise --help`. Each calls the library with what was set, and prints its result."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import edgewise
from edgewise.errors import EdgewiseError
from edgewise.options.commands import (
    AnalyzeOptions,
    CircuitOptions,
    CompareOptions,
    DiscoverOptions,
    EvaluateOptions,
    ExportOptions,
    InspectOptions,
    PatchOptions,
    PruneOptions,
    ReproduceOptions,
    StabilityOptions,
    TrackOptions,
    TrainOptions,
)
from edgewise.options.explain import ExplainOptions
from edgewise.options.fields import Command, NewIn, Option, Options, option
from edgewise.options.groups import FIRST
from edgewise.progress import Terminal, duration, names_in, showing_steps, unsaid
from edgewise.tasks.task import names_of

if TYPE_CHECKING:
    from edgewise.pipeline.examples import SubtaskExamples
    from edgewise.report.figures import Table
    from edgewise.studies.costs import Time
    from edgewise.studies.results import Result


_IN_RUNS: dict[str, Any] = {"out": NewIn(Path("runs"))}
_MOST_MINOR_NOTICES = 3


@dataclass(frozen=True)
class Handler:
    run: Callable[..., None]
    """Its docstring opens the command's help."""
    kind: type[Command]
    more: type[Options]
    """The flags that its Python function lacks."""

    @property
    def argument(self) -> str:
        return self.kind.positional[0]

    def flags(self) -> dict[str, Option]:
        return {name: each for name, each in (self.kind.declared() | self.more.own()).items() if each.help}


COMMANDS: list[Handler] = []


def _handles(kind: type[Command], more: type[Options] = Options) -> Callable[[Callable[..., None]], None]:
    return lambda run: COMMANDS.append(Handler(run, kind, more))


class _DryRun(Options):
    dry_run: bool = option(False, "Show some pairs and the cost. Write nothing.", heading=FIRST)


class _Between(Options):
    between: tuple[str, str] | None = option(None, "Also show where these two subtasks differ most.")


class _Report(Command):
    name, positional = "report", ("folder",)

    folder: str = option(..., "A run's folder.")
    figures: str | None = option(None, "Also write each chart as pdf, svg or png, and its data as CSV, in figures/.")


@_handles(StabilityOptions, _DryRun)
def stability(dry_run: bool = False, **given: Any) -> None:
    """Say which subtasks a model solves with the same circuit, and prove it by knocking out edges."""
    if dry_run:
        show_preview(StabilityOptions.of(**given))
    else:
        show_result(edgewise.stability(**_IN_RUNS | given))


@_handles(CircuitOptions, _DryRun)
def circuit(dry_run: bool = False, **given: Any) -> None:
    """Score every edge of a model on a task."""
    if dry_run:
        show_preview(CircuitOptions.of(**given))
    else:
        show_result(edgewise.circuit(**_IN_RUNS | given))


@_handles(ExplainOptions)
def explain(**given: Any) -> None:
    """Find the nodes that carry one prompt's prediction, each at its token, and test their circuit."""
    show_result(edgewise.explain(**_IN_RUNS | given))


@_handles(DiscoverOptions)
def discover(**given: Any) -> None:
    """Find the groups of prompts that a model solves with one circuit, and write them out as subtasks."""
    result = edgewise.discover(**_IN_RUNS | given)
    show_result(result)
    assert result.path
    rows, terminal = str(result.path / result.summary["rows_file"]), Terminal()
    terminal.say(f"Rows with their subtasks: {rows}")
    if result.summary["n_groups"] > 1:
        next_command = DiscoverOptions.of(**given).stability_of(rows, result.summary["model"]["name"])
        terminal.say(f"Next: {next_command}")


@_handles(TrackOptions)
def track(**given: Any) -> None:
    """Score the same examples on a series of checkpoints, and say which nodes changed and when."""
    show_result(edgewise.track(**_IN_RUNS | given))


@_handles(InspectOptions)
def inspect(**given: Any) -> None:
    """Show a model's graph, the memory that a study of it needs, and the checks that it passes."""
    terminal = Terminal()
    for line in str(edgewise.inspect(**given)).splitlines():
        terminal.say(line, wrap=False)


@_handles(EvaluateOptions)
def evaluate(run: str, **given: Any) -> None:
    """Run a hard circuit with every other edge ablated, and print its faithfulness as JSON.

    The whole curve also goes into the run's report.
    """
    from edgewise.store.evaluations import Curve
    from edgewise.studies.evaluate import save_curve
    from edgewise.studies.results import as_run

    stored = as_run(run)
    result = edgewise.evaluate(stored, **given)
    print(json.dumps(result, indent=2, allow_nan=False), flush=True)
    if "curve" in result:
        try:
            save_curve(stored, Curve(**result), EvaluateOptions.of(run=run, **given))
        except EdgewiseError as error:  # a folder that is read-only or in use can still be evaluated
            print(f"edgewise: the curve is not in the report. {error}", file=sys.stderr)


@_handles(PruneOptions)
def prune(run: str, **given: Any) -> None:
    """Learn a small circuit for a run's task, and print its faithfulness on unseen examples as JSON."""
    given.setdefault("to", NewIn(Path(run).expanduser()))
    print(json.dumps(edgewise.prune(run, **given), indent=2, allow_nan=False))


@_handles(ExportOptions)
def export(**given: Any) -> None:
    """Write a run's scores as CSV, or as the JSON of MIB and the EAP-IG library."""
    edgewise.export(**given)


@_handles(AnalyzeOptions, _Between)
def analyze(run: str, between: tuple[str, str] | None = None, **given: Any) -> None:
    """Redo a run's statistics and report with other settings. Loads no model.

    Whatever is not given stays as it was.
    """
    from edgewise.report.pairs import differences_table
    from edgewise.studies.results import as_run

    stored = as_run(run)
    for name in between or ():
        stored._scores.scored(name)  # refuses an unknown one before anything is rewritten
    analysed = edgewise.analyze(stored, save=True, **given)
    show_result(analysed, *([differences_table(analysed._differences(*between))] if between else []))


@_handles(CompareOptions)
def compare(**given: Any) -> None:
    """Compare the scores of runs that differ in model, checkpoint, prompting or task. Loads no model."""
    show_result(edgewise.compare(**_IN_RUNS | given))


@_handles(TrainOptions)
def train(**given: Any) -> None:
    """Train an attention-only model, and watch its circuit form.

    Several values, as in --heads 2,3 --seed 0-4, make a sweep. Periods, depths and steps are listed likewise.
    """
    show_result(edgewise.train(**_IN_RUNS | given))


@_handles(PatchOptions)
def patch(**given: Any) -> None:
    """Patch clean activations into the corrupted run, and say how much of the logit difference each recovers."""
    show_result(edgewise.patch(**_IN_RUNS | given))


@_handles(ReproduceOptions)
def reproduce(**given: Any) -> None:
    """Redo a publication's experiments, and judge each of its claims.

    Whatever is not given is the recipe's own, and not the default that other commands have.
    """
    show_result(edgewise.reproduce(**_IN_RUNS | given))


@_handles(_Report)
def report(folder: str, figures: str | None = None) -> None:
    """Write a run's report.html again, and show its findings."""
    from edgewise.studies.results import report_again

    with showing_steps(True):
        show_result(report_again(folder, figures))
    if figures and Path(folder, "figures").is_dir():
        print(f"Figures: {Path(folder, 'figures')}")


def show_result(result: "Result", *more_tables: "Table") -> None:
    from edgewise.report.contents import closing_tables

    summary, terminal = result._record, Terminal(names_in(result.summary))
    for table in *closing_tables(summary), *more_tables:
        terminal.say("")
        terminal.tabulate(table.columns, table.rows, spaced=summary.command == "reproduce")
    notices = sorted(unsaid(summary.notices or ()), key=lambda notice: notice in (summary.placed or {}))
    most = sum(notice not in (summary.placed or {}) for notice in notices) + _MOST_MINOR_NOTICES
    if result.path and len(notices) > most + 1:
        notices[most:] = [f"The report has {len(notices) - most} more notices."]
    for sentence in *summary.leading_findings, *[""] * bool(notices), *notices:
        terminal.say(sentence, wrap=True)
    if result.path:
        terminal.say(f"\nReport: {result.path / 'report.html'}")


def show_preview(options: CircuitOptions) -> None:
    from edgewise.pipeline.plan import plan_study

    plan = plan_study(options)
    from edgewise.studies.dry_run import preview  # it imports PyTorch, so any mistake has been reported first

    found, terminal = preview(plan), Terminal(names_of(plan.task))
    for title, rows in found.pairs.items():
        terminal.say(title)
        terminal.tabulate(("positions", "", "tokens"), rows)
    terminal.tabulate(("subtask", "examples", "pairs", "blocks", "tokens"), map(_subtask_row, found.subtasks))

    parts = ", ".join(f"{_bytes(size)} for {what}" for what, size in found.memory.items())
    for line in [
        *found.notices,
        f"\nMethod: {plan.scoring.method}, under {plan.scoring.metric_name}, on {found.n_edges:,} edges.",
        _time_line(found.time, found.model.record.device),
        f"Memory: about {_bytes(sum(found.memory.values()))} beyond PyTorch's own: {parts}.",
        f"Disk: about {_bytes(found.disk)}.",
        "This was a dry run, so nothing was written.",
    ]:
        terminal.say(line)


def _time_line(time: "Time", device: str) -> str:
    total = sum(time.stages.values())
    stages = ", ".join(f"{duration(max(seconds, 1))} for {stage}" for stage, seconds in time.stages.items())
    at_most = f" Alike subtasks take further tests, up to {duration(total + time.if_alike)} in all."
    return f"Time: about {duration(total)} on one device ({device}): {stages}.{at_most * (time.if_alike >= 1)}"


def _subtask_row(drawn: "SubtaskExamples") -> tuple[str, ...]:
    from edgewise.pipeline.preview import span

    lengths = [len(pair.clean) for pair in drawn.known_pairs()]
    pairs = f"{len(lengths):,}" if drawn.pairs else "?"  # pairs that are made of responses are not known yet
    tokens = span(min(lengths), max(lengths)) if lengths else ""
    return drawn.name, f"{len(drawn.to_score):,}", pairs, str(drawn.n_filled_blocks()), tokens


def _bytes(size: int) -> str:
    decimals = 1 if size < 10 * 2**20 else 0
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.{decimals}f} MiB"
