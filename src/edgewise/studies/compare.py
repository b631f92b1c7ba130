"""`compare`: runs side by side, with no model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from edgewise.circuits.soft import helping_sign
from edgewise.errors import EdgewiseError
from edgewise.findings.similarity import comparison_findings
from edgewise.options.commands import CompareOptions
from edgewise.options.fields import command
from edgewise.pipeline.summary import effective_responses
from edgewise.records import digest
from edgewise.stats import comparison
from edgewise.stats.results import RunRow
from edgewise.stats.subtasks import Subtasks
from edgewise.store.keys import Key
from edgewise.store.origins import common_corrupted_prompt, scores_with_origins
from edgewise.store.scores import RunScores
from edgewise.store.store import open_store
from edgewise.store.summaries import ComparisonSummary
from edgewise.studies.results import Result, Run, as_run, publish, with_command
from edgewise.text import and_list

Runs = Sequence[Result | str | Path] | Mapping[str, Result | str | Path]

_WHAT_A_SCORE_IS = ("method", "metric", "ablation", "patching", "steps")


@command(CompareOptions)
def compare(options: CompareOptions) -> Result:
    """Compare the scores of runs that differ in model, checkpoint, prompting or task. A mapping names them."""
    named = _open_runs(options.runs)
    scores = {name: run._scores for name, run in named.items()}
    for run in scores.values():
        run.require_every_edge()
        run.require_sound(floor=True)

    by_position = not all(run.knows_rows for run in scores.values())
    statistics = comparison.compare(
        {name: (run.graph, _helping_above_zero(run, by_position)) for name, run in scores.items()},
        options.analysis,
        {name: run.floor_scores for name, run in scores.items()},
        lambda a, b: _obstacle(scores[a], scores[b]),
    )
    rows = [_with_details(row, named[row.name]) for row in statistics.runs]
    statistics = statistics.model_copy(update={"runs": rows})
    findings = [*comparison_findings(statistics), *_caveats(list(scores.values()))]
    summary = ComparisonSummary(command="compare", title=" against ".join(named), findings=findings, **dict(statistics))

    identity = {"command": "compare", "runs": digest([[row.name, row.arguments, row.model] for row in rows])}
    with open_store(options.out, "compare", Key(identity)) as store:
        summary = with_command(summary, options, runs=[row.folder for row in rows])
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
    return [replace(each, blocks=replace(each.blocks, scores=-each.blocks.scores)) for each in subtasks]


def _with_details(row: RunRow, run: Run) -> RunRow:
    def mean(values: Sequence[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    details = {
        "response_tokens": mean([subtask.response_tokens for subtask in run._record.subtasks]),
        "scored_tokens": mean([subtask.scored_tokens for subtask in run._record.subtasks]),
        "accuracy_n": effective_responses(run._scores),
        "folder": run.path and str(run.path.resolve()),
        "arguments": run._record.arguments.to_json(),
        "model": run._record.model.to_json(),
    }
    return row.model_copy(update=details)


def _obstacle(a: RunScores, b: RunScores) -> str | None:
    """Why a verdict between two runs would mislead, if it would."""
    ours, theirs = a.arguments.to_json(), b.arguments.to_json()
    if differing := [name for name in _WHAT_A_SCORE_IS if ours.get(name) != theirs.get(name)]:
        settings = and_list([f"`--{name}` ({ours.get(name)} against {theirs.get(name)})" for name in differing])
        return f"They differ in {settings}, which gives different scores for one model and task. Score both alike."
    if a.floor is None and (a.arguments.refine or 0) != (b.arguments.refine or 0):
        return "Exact scores in only one would pass for a difference, so give both the same `--refine`."
    if common_corrupted_prompt(a) != common_corrupted_prompt(b):
        return (
            "All rows of a run have one corrupted prompt, which the other run does not keep to, so any difference "
            "could be that prompt's alone. Give each row a corrupted prompt of its own."
        )
    return None


def _caveats(runs: Sequence[RunScores]) -> Iterator[str]:
    if len({run.arguments.refine or 0 for run in runs}) > 1:
        yield "These runs differ in `--refine`, which moves their raw similarity, but not the likeness of scores."
