"""`analyze`: a run's statistics again, under other options and with no model."""

from dataclasses import replace
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.options.commands import AnalyzeOptions
from edgewise.options.fields import command
from edgewise.options.groups import SIMILARITIES, AnalysisOptions
from edgewise.pipeline.summary import summarise_run
from edgewise.store.folder import locked
from edgewise.store.summaries import StabilitySummary
from edgewise.studies.results import Result, Run, as_run, publish, with_later_command


@command(AnalyzeOptions)
def analyze(options: AnalyzeOptions) -> Run:
    """Redo a run's statistics with other options, the flags of `edgewise analyze`; the rest stay as they were.

    With `save`, its summary.json and report.html are replaced. Its scores never are.
    """
    run = options.run
    if not options.save:
        run = as_run(run)
        return _analysed(run, run, options)
    if (path := run.path if isinstance(run, Result) else run) is None:
        raise EdgewiseError("This run has no folder to be saved in. Give the study an `out`.")
    with locked(path) as folder:
        stored = as_run(path)  # the folder may have gained examples or a curve since the caller's run was made
        analysed = _analysed(stored, run if isinstance(run, Run) else stored, options)
        publish(analysed._record, folder)
        return analysed


def _analysed(run: Run, earlier: Run, options: AnalyzeOptions) -> Run:
    """Options that are not given are those of the `earlier` run."""
    before: dict[str, Any] = {"seed": run._record.arguments.seed}
    if isinstance(earlier._record, StabilitySummary):
        before = dict(earlier._record.analysis)
        if "similarity" not in options.given and before["similarity"] not in SIMILARITIES:
            raise EdgewiseError(f"The run was analysed with the {before['similarity']}. Give a `similarity`.")
    run._scores.require_every_edge()
    analysis = AnalysisOptions(**before | {name: value for name, value in options.analysis if name in options.given})
    analysis.check({result.name: result.record.labels for result in run._scores.subtasks})
    # The earlier run may have been analysed again in memory, which the stored commands know nothing of.
    stored = dict(getattr(run._record, "analysis", None) or AnalysisOptions(seed=run._record.arguments.seed))
    unsaved = {name: value for name, value in before.items() if value != stored[name] and name not in options.given}
    summary = summarise_run(run._scores, run._record, analysis)
    summary = with_later_command(summary, run._record.commands, options, **unsaved)
    return Run(summary, run.path, replace(run._scores, summary=summary), earlier._python_objects)
