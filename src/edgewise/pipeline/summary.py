"""From a run's scores to its summary. This needs no model. The statistics themselves are in `stats/`."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from edgewise.circuits.compact import n_sampled
from edgewise.circuits.graph import is_large
from edgewise.circuits.soft import node_values
from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import (
    accuracy_findings,
    circuit_findings,
    curve_findings,
    example_notices,
    intervention_findings,
    joined_blocks,
    largest_edge,
    low_accuracy_notices,
    what_was_scored,
)
from edgewise.findings.neurons import neuron_findings
from edgewise.findings.nodes import difference_findings, writer_findings
from edgewise.findings.similarity import stability_notes
from edgewise.findings.stability import stability_findings
from edgewise.options.groups import AnalysisOptions
from edgewise.pipeline.held_out import scores_with_origins
from edgewise.pipeline.plan import Plan
from edgewise.stats.similarity import noise_ceiling
from edgewise.stats.subtasks import SubtaskScores, pool
from edgewise.stats.summary import MeasuredRun, describe, summarise
from edgewise.stats.top_edges import mean_score, node_edges, outline
from edgewise.stats.verdicts import clearest
from edgewise.store.evaluations import Curve
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.store.summaries import (
    WHOLE_RESPONSES,
    AnalysedCircuitSummary,
    CircuitSummary,
    Interventions,
    RunArguments,
    RunSummary,
    SampleResponse,
    ScoringSummary,
    StabilitySummary,
    TaskRecord,
    WholeTask,
)
from edgewise.text import beside

if TYPE_CHECKING:  # `analyze` imports no PyTorch
    from edgewise.pipeline.examples import SubtaskExamples
    from edgewise.workers.scorer import ModelInfo

_SAMPLE_RESPONSES = 4


def describe_run(
    plan: Plan,
    model: "ModelInfo",
    drawn: Sequence["SubtaskExamples"],
    results: Sequence[SubtaskResult],
    notes: Iterable[str],
) -> ScoringSummary:
    """What was scored, and what a reader should know of its examples. `notes` are further notices."""
    task = plan.task
    notices = list(example_notices(results, plan.scoring))
    if not any(result.blocks.n for result in results):
        raise EdgewiseError(" ".join(["There is nothing to score.", *notices]))
    if not plan.scoring.random_weights:
        is_free_text = not (model.record.classifier or task.prompting.forced or task.prompting.reasons)
        notices += low_accuracy_notices(results, can_force=is_free_text)
    if is_large(n_edges := model.graph.n_edges) and not plan.scoring.edges:
        notices += beside(
            "similarity",
            f"The likeness of scores is estimated from {n_sampled(n_edges):,} of the {n_edges:,} edges. That adds a "
            f"standard error of up to {n_sampled(n_edges) ** -0.5:.2g}, which its intervals leave out.",
        )
    weights = ", with random weights" if plan.scoring.random_weights else ""
    return ScoringSummary(
        command=plan.command,
        whole_nodes=plan.scoring.scores_whole_nodes or None,
        title=f"{task.name} on {model.record.name}{weights}",
        arguments=RunArguments(**plan.arguments),
        task=TaskRecord(
            name=task.name,
            listed=any(subtask.size for subtask in task.subtasks),
            sample=plan.model.sample,
            forced=list(task.prompting.choices) if task.prompting.forced else None,
        ),
        model=plan.model_record(model),
        graph=model.graph,
        n=sum(result.blocks.n for result in results),
        seconds=sum(each.seconds for each in drawn) + sum(result.record.seconds for result in results),
        subtask_names=[result.name for result in results],
        subtask_blocks={each.name: each.n_blocks for each in drawn},
        notices=[*model.notices, *task.notes, *notices, *notes],
    )


def summarise_run(run: RunScores, found: Interventions, analysis: AnalysisOptions | None) -> RunSummary:
    """Every figure that follows from the scores. With an `analysis`, that includes how the subtasks compare."""
    subtasks, circuit = _subtasks(run), run.circuit()
    drawn = outline(circuit._values, run.graph, circuit._edges, node_values(circuit))
    whole = _whole_task(run, subtasks) if run.summary.command == "circuit" else None

    kind: type[RunSummary]
    figures: dict[str, Any]
    described, explained = found.descriptions or (), list[str]()
    if analysis:
        measured = MeasuredRun(subtasks, run.graph, analysis, run.floor_scores)
        stats = summarise(measured, found.knockouts)
        kind = AnalysedCircuitSummary if whole else StabilitySummary
        figures = dict(stats, notes=stability_notes(stats, measured.sampling))
        headline, *details = stability_findings(stats, measured.sampling, run.graph)
        if different := stats.tests_called("different"):  # the headline's pair comes first
            explained += difference_findings([clearest(different), *different], described)
        else:
            details[:0] = writer_findings(described)
    else:
        assert whole
        kind, figures = CircuitSummary, {"subtasks": list(map(describe, subtasks))}
        largest = mean_score(subtasks, int(np.argmax(np.abs(circuit._values)))) if circuit._values.any() else None
        leading = [*writer_findings(described), largest_edge(run.arguments, drawn, largest)]  # an exact effect first
        headline, details = leading[0], [*leading[1:], *circuit_findings(whole, effective_responses(run))]

    both = zip(subtasks, run.scored(), strict=True)
    joined = [used.name for used, stored in both if len(used.blocks.counts) < len(stored.blocks.counts)]
    asked_for = [
        *(neuron_findings(found.neurons, analysis) if found.neurons else ()),
        *intervention_findings(found, run.arguments, not run.lacks_node_scores, figures.get("side_by_side")),
    ]
    if not analysis:
        scored = what_was_scored(run.summary, len(circuit._values))
        details += beside("Top edges", scored) if len(asked_for) > 1 else [scored]
    accuracies = accuracy_findings(figures["subtasks"]) if analysis or len(subtasks) > 1 else ()
    findings = [headline, *explained, *joined_blocks(joined), *accuracies, *details, *asked_for]
    fields = dict(run.summary) | {name: getattr(found, name) for name in Interventions.model_fields}
    fields |= dict(drawn) | dict(whole or {}) | figures
    fields |= {
        "node_edges": node_edges(circuit._values, run.graph) if circuit._edges is None else None,
        "samples": _sample_responses(run),
        "stored_subtasks": [result.reference for result in run.subtasks if result.reference],
        "stored_floor": run.floor and run.floor.reference,
        "findings": findings,
        "placed": {each: place for each, place in (run.summary.placed or {}).items() if each not in findings},
        "caveats": {about: text for about, text in run.summary.caveats.items() if about != "verdicts"},
    }
    return kind.model_validate(fields)


def with_curve(summary: RunSummary, curve: Curve) -> RunSummary:
    """A stored summary with one more curve, which replaces any of the same subtask, examples and metric."""
    earlier, metric = summary.curves or [], summary.arguments.metric
    curves = list({(each.subtask, each.fresh, each.metric_name): each for each in [*earlier, curve]}.values())
    # The curves' findings are the last, so the others are kept without computing their statistics again.
    others = summary.findings[: len(summary.findings) - len(list(curve_findings(earlier, metric)))]
    return summary.model_validate(dict(summary, curves=curves, findings=[*others, *curve_findings(curves, metric)]))


def _subtasks(run: RunScores) -> list[SubtaskScores]:
    both = zip(scores_with_origins(run), run.scored(), strict=True)
    return [replace(scores, counts=_counts(run, result)) for scores, result in both]


def _whole_task(run: RunScores, subtasks: Sequence[SubtaskScores]) -> WholeTask:
    pooled, forced = pool(subtasks, "all"), [result.record.forced_accuracy for result in run.scored()]
    return WholeTask(
        accuracy=pooled.accuracy,
        forced_accuracy=None if None in forced else float(run.weights() @ np.array(forced)),
        ceiling=None if run.arguments.edges else noise_ceiling(pooled.blocks),
    )


def effective_responses(run: RunScores) -> float | None:
    """How many independent responses the whole task's accuracy is worth, since it is a weighted mean."""
    totals = defaultdict[Hashable, float](float)
    for result, weight in zip(run.scored(), run.weights(), strict=True):
        if not (graded := len(result.record.graded)):
            return None
        for key, count in _distinct_responses(run, result).items():
            totals[key] += weight * (count / graded)
    return float(1 / np.sum(np.square(list(totals.values()))))


def _distinct_responses(run: RunScores, result: SubtaskResult) -> Counter[Hashable]:
    """Rows of a list that have the same prompt get the same response, which counts once."""
    responses = enumerate(result.record.graded)
    return Counter(response.prompt if run.summary.task.listed else (result.name, i) for i, response in responses)


def _counts(run: RunScores, result: SubtaskResult) -> dict[str, Any]:
    record = result.record
    # The later responses that ran to their end are mostly the right ones, and so are no fair sample.
    whole = record.responses[: WHOLE_RESPONSES if any(each.cut_short for each in record.responses) else None]
    counts = {
        "accuracy_n": len(record.graded),
        "no_answer": sum(response.extracted is None for response in record.graded),
        "response_tokens": fmean(response.tokens for response in whole) if whole else None,
        "scored_tokens": fmean(len(pair.answer) for pair in record.pairs),
        "resized": record.count_examples("resized"),
        "merged": record.count_examples("merged"),
        "left_out": record.left_out,
        "distinct_responses": len(_distinct_responses(run, result)),
    }
    forced = {} if record.forced_accuracy is None else {"forced_accuracy": record.forced_accuracy}
    return counts | forced


def _sample_responses(run: RunScores) -> list[SampleResponse]:
    """The first response in each of a few subtasks, evenly chosen."""
    firsts = [SampleResponse(subtask=s.name, **dict(first)) for s in run.scored() for first in s.record.responses[:1]]
    return firsts[:: math.ceil(len(firsts) / _SAMPLE_RESPONSES) or 1]
