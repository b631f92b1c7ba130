"""The statistics of simulated scores together with their notes and findings, as a summary has them."""

from edgewise.findings.compare import comparison_findings, comparison_notes
from edgewise.findings.similarity import stability_notes
from edgewise.findings.stability import stability_findings
from edgewise.options.groups import DEFAULT, ComparisonOptions
from edgewise.stats.comparison import common_examples, compare
from edgewise.stats.summary import MeasuredRun, summarise


def studied(subtasks, graph, analysis=DEFAULT, floor=None, knockouts=None):
    run = MeasuredRun(subtasks, graph, analysis, floor)
    stats = summarise(run, knockouts)
    said = {"notes": stability_notes(stats, run.sampling), "findings": stability_findings(stats, run.sampling, graph)}
    return stats.model_copy(update=said)


def compared(runs):
    """`runs` has each one's graph and subtasks, by its name."""
    measured = [MeasuredRun(scores, graph, ComparisonOptions(), name=name) for name, (graph, scores) in runs.items()]
    stats = compare(measured)
    notes = list(comparison_notes(stats, {run.name: run.sampling for run in measured}, common_examples(measured)))
    return stats.model_copy(update={"notes": notes, "findings": comparison_findings(stats, notes)})
