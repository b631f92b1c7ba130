"""`compare`: runs side by side, with no model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from edgewise.circuits.compact import CompactBlocks, compacted
from edgewise.circuits.soft import helping_sign
from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import low_accuracy_notices
from edgewise.findings.compare import comparison_findings, comparison_notes, low_accuracy_in, obstacle
from edgewise.options.commands import CompareOptions
from edgewise.options.fields import command
from edgewise.pipeline.held_out import common_corrupted_prompt, scores_with_origins
from edgewise.pipeline.summary import effective_responses
from edgewise.records import digest
from edgewise.stats import comparison
from edgewise.stats.subtasks import Subtasks, SubtaskScores
from edgewise.stats.summary import MeasuredRun
from edgewise.store.scores import RunScores
from edgewise.store.store import Key, open_store
from edgewise.store.summaries import ComparisonSummary
from edgewise.studies.results import Result, Run, as_run, publish, with_command

Runs = Sequence[Result | str | Path] | Mapping[str, Result | str | Path]


@command(CompareOptions)
def compare(options: CompareOptions) -> Result:
    """Compare the scores of runs that differ in model, checkpoint, prompting or task. A mapping names them."""
    named = _open_runs(options.runs)
    scores = {name: run._scores for name, run in named.items()}
    for run in scores.values():
        run.require_every_edge()
        run.require_sound(floor=True)

    by_position = not all(run.knows_rows for run in scores.values())
    is_any_compact = any(isinstance(run.scored()[0].blocks, CompactBlocks) for run in scores.values())

    def in_common_form(subtask: SubtaskScores, run: RunScores) -> SubtaskScores:
        return replace(subtask, blocks=compacted(subtask.blocks, run.graph)) if is_any_compact else subtask

    measured = [
        MeasuredRun(
            [in_common_form(each, run) for each in _helping_above_zero(run, by_position)],
            run.graph,
            options.analysis,
            run.floor_scores and in_common_form(run.floor_scores, run),
            name,
            **_details(named[name]),
        )
        for name, run in scores.items()
    ]
    obstacles = {(a, b): _obstacle(scores[a], scores[b]) for a, b in combinations(scores, 2)}
    stats = comparison.compare(measured, obstacles)
    notes = list(
        comparison_notes(stats, {run.name: run.sampling for run in measured}, comparison.common_examples(measured))
    )
    findings = comparison_findings(stats, notes)
    notices = low_accuracy_in({name: any(low_accuracy_notices(run.subtasks, False)) for name, run in scores.items()})
    summary = ComparisonSummary(
        command="compare", title=" against ".join(named), findings=findings, notices=notices, notes=notes, **dict(stats)
    )

    identity = {"command": "compare", "runs": digest([[row.name, row.arguments, row.model] for row in stats.runs])}
    with open_store(options.out, "compare", Key(identity)) as store:
        summary = with_command(summary, options, runs=[row.folder for row in stats.runs])
        return Result(summary, publish(summary, store.folder))


def _open_runs(runs: Runs) -> dict[str, Run]:
    """Unless it is given a name, a run goes by its folder or else its title, numbered where that is not enough."""
    if isinstance(runs, str | Path | Result) or not isinstance(runs, Iterable):
        raise EdgewiseError("A comparison takes a list of two or more runs.")
    if isinstance(runs, Mapping):
        return {name: as_run(run) for name, run in runs.items()}
    opened = list(map(as_run, runs))
    names = [run.path.resolve().name if run.path else run._record.title for run in opened]
    return {f"{name} ({i + 1})" if names.count(name) > 1 else name: opened[i] for i, name in enumerate(names)}


def _helping_above_zero(run: RunScores, by_position: bool) -> Subtasks:
    """With one sign under every metric, so that runs which agree on what helps have a positive similarity."""
    subtasks = scores_with_origins(run, by_position)
    if helping_sign(run.arguments.metric) > 0:
        return subtasks
    return [replace(each, blocks=-each.blocks) for each in subtasks]


def _details(run: Run) -> dict[str, Any]:
    def mean(values: Sequence[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    return {
        "response_tokens": mean([subtask.response_tokens for subtask in run._record.subtasks]),
        "scored_tokens": mean([subtask.scored_tokens for subtask in run._record.subtasks]),
        "accuracy_n": effective_responses(run._scores),
        "folder": run.path and str(run.path.resolve()),
        "task": run._record.task.name,
        "arguments": run._record.arguments.to_json(),
        "model": run._record.model.to_json(),
    }


def _obstacle(a: RunScores, b: RunScores) -> str | None:
    return obstacle(
        a.arguments, b.arguments, a.floor is not None, common_corrupted_prompt(a) == common_corrupted_prompt(b)
    )
