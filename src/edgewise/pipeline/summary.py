"""From a run's scores to its summary. This needs no model. The statistics themselves are in `stats/`."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from edgewise.circuits.soft import SoftCircuit, node_values, sign_sentence
from edgewise.findings.circuit import method_findings, position_findings
from edgewise.findings.interventions import curve_findings, transfer_findings, verification_findings
from edgewise.findings.similarity import findings
from edgewise.options.groups import AnalysisOptions
from edgewise.stats.accuracy import only_forced_shows_skill, wilson
from edgewise.stats.results import SubtaskRow
from edgewise.stats.similarity import noise_ceiling
from edgewise.stats.subtasks import SubtaskScores, pool
from edgewise.stats.summary import describe, summarise
from edgewise.stats.top_edges import mean_score, node_edges, outline
from edgewise.store.origins import scores_with_origins
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.store.summaries import (
    AnalysedCircuitSummary,
    CircuitSummary,
    Interventions,
    RunSummary,
    SampleResponse,
    StabilitySummary,
)
from edgewise.text import counted, listed

_SAMPLE_RESPONSES = 4


def summarise_run(run: RunScores, found: Interventions, analysis: AnalysisOptions | None) -> RunSummary:
    """Every figure that follows from the scores. With an `analysis`, that includes how the subtasks compare."""
    subtasks, circuit, is_circuit = scores_with_origins(run), run.circuit(), run.summary.command == "circuit"
    fields: dict[str, Any] = dict(run.summary) | dict(
        outline(circuit._values, run.graph, circuit._edges, node_values(circuit))
    )
    fields |= {name: getattr(found, name) for name in Interventions.model_fields}
    fields["stored_subtasks"] = [result.reference for result in run.subtasks if result.reference]
    fields["stored_floor"] = run.floor and run.floor.reference
    fields["caveats"] = {about: text for about, text in run.summary.caveats.items() if about != "verdicts"}
    if circuit._edges is None:
        fields["node_edges"] = node_edges(circuit._values, run.graph)
    if analysis:
        fields |= dict(summarise(subtasks, run.graph, analysis, run.floor_scores, found.knockouts))
    if is_circuit:
        whole = pool(subtasks, "all")
        fields |= {"accuracy": whole.accuracy, "ceiling": None if run.arguments.edges else noise_ceiling(whole.blocks)}
        forced = [result.record.forced_accuracy for result in run.scored()]
        fields["forced_accuracy"] = None if None in forced else float(run.weights() @ np.array(forced))
    rows = fields["subtasks"] if analysis else map(describe, subtasks)
    fields["subtasks"] = [_with_counts(run, row, result) for row, result in zip(rows, run.scored(), strict=True)]
    fields["samples"] = _sample_responses(run)

    summary: CircuitSummary | StabilitySummary
    if analysis:
        summary = (AnalysedCircuitSummary if is_circuit else StabilitySummary)(**fields)
        headline, *details = findings(summary, "neurons and channels" if run.graph.layers else "heads and MLPs")
    else:
        summary = CircuitSummary(**fields)
        headline, *details = _circuit_findings(run, subtasks, summary)
    details += _forced_findings(summary)
    details = [*_joined_blocks(run, subtasks), *details, *method_findings(summary), *verification_findings(summary)]
    if not run.lacks_node_scores:
        details += position_findings(summary.positions, circuit._sign, circuit._has_direction)
    details += [*transfer_findings(summary), *curve_findings(summary)]
    return summary.model_copy(update={"findings": [headline, *details]})


def effective_responses(run: RunScores) -> float | None:
    """How many independent responses the whole task's accuracy is worth, since it is a weighted mean."""
    totals = defaultdict[Hashable, float](float)
    for result, weight in zip(run.scored(), run.weights(), strict=True):
        if not result.record.responses:
            return None
        for key, count in _distinct_responses(run, result).items():
            totals[key] += weight * (count / len(result.record.responses))
    return float(1 / np.sum(np.square(list(totals.values()))))


def _distinct_responses(run: RunScores, result: SubtaskResult) -> Counter[Hashable]:
    """Rows of a list that have the same prompt get the same response, which counts once."""
    responses = enumerate(result.record.responses)
    return Counter(response.prompt if run.summary.task.listed else (result.name, i) for i, response in responses)


def _with_counts(run: RunScores, row: SubtaskRow, result: SubtaskResult) -> SubtaskRow:
    record = result.record
    counts = {
        "accuracy_n": len(record.responses),
        "no_answer": sum(response.extracted is None for response in record.responses),
        "response_tokens": fmean(response.tokens for response in record.responses) if record.responses else None,
        "scored_tokens": fmean(len(pair.answer) for pair in record.pairs),
        "resized": record.count_examples("resized"),
        "merged": record.count_examples("merged"),
        "left_out": record.left_out,
        "distinct_responses": len(_distinct_responses(run, result)),
    }
    forced = {} if record.forced_accuracy is None else {"forced_accuracy": record.forced_accuracy}
    return row.model_copy(update=counts | forced)


def _sample_responses(run: RunScores) -> list[SampleResponse]:
    """The first response in each of a few subtasks, evenly chosen."""
    firsts = [SampleResponse(subtask=s.name, **dict(first)) for s in run.scored() for first in s.record.responses[:1]]
    return firsts[:: math.ceil(len(firsts) / _SAMPLE_RESPONSES) or 1]


def _circuit_findings(run: RunScores, subtasks: Sequence[SubtaskScores], summary: CircuitSummary) -> Iterator[str]:
    circuit, method, metric = run.circuit(), run.arguments.method, run.arguments.metric
    yield _largest_edge(subtasks, circuit, summary)
    yield (
        f"Scored {counted(len(circuit._values), 'edge')} on {counted(summary.n, 'example')}, "
        f"by {method} under {metric}. {sign_sentence(method, metric)}"
    )
    if summary.accuracy is not None:
        accuracy = wilson(summary.accuracy, effective_responses(run))
        figure = f"{accuracy.value:.0%} (95% interval {accuracy.low:.0%} to {accuracy.high:.0%})"
        forced = summary.forced_accuracy
        prefers = "" if forced is None else f" It prefers the answer to the wrong answer in {forced:.0%} of examples."
        yield f"The model's accuracy is {figure}.{prefers}"
    if summary.ceiling is not None:
        yield f"Scores from as many fresh examples would rank the edges alike to about ρ = {summary.ceiling:.2f}."


def _forced_findings(summary: RunSummary) -> Iterator[str]:
    """Where accuracy alone would say that the model cannot do a subtask, and no figure of the whole task mends that."""
    rows = [row for row in summary.subtasks if only_forced_shows_skill(row.accuracy, row.forced_accuracy)]
    if rows and (len(summary.subtasks) > 1 or isinstance(summary, StabilitySummary)):
        least, most = min(row.forced_accuracy or 0 for row in rows), max(row.accuracy or 0 for row in rows)
        yield (
            f"In {listed([row.name for row in rows])}, the model prefers the answer to the wrong answer in at least "
            f"{least:.0%} of examples, though its own reply is the answer in at most {most:.0%}."
        )


def _largest_edge(subtasks: Sequence[SubtaskScores], circuit: SoftCircuit, summary: CircuitSummary) -> str:
    if not circuit._values.any():
        if circuit._edges is not None:
            return "Every chosen edge scores 0: ablating it leaves the metric as it was."
        return (
            "Every edge scores 0, so there is no circuit. Check that the corruption changes what the model predicts, "
            "and that the metric depends on that."
        )
    largest, sign = summary.top_edges[0], circuit._sign
    score = mean_score(subtasks, int(np.argmax(np.abs(circuit._values))))
    ends = sorted(sign * end for end in (score.low, score.high) if end is not None)
    interval = " (95% interval {:.3g} to {:.3g})".format(*ends) if ends else ""
    return f"The edge with the largest score is {largest.edge}, at {sign * (largest.score or 0):.3g}{interval}."


def _joined_blocks(run: RunScores, subtasks: Sequence[SubtaskScores]) -> Iterator[str]:
    """Blocks that share a prompt were joined, so that no example counts twice."""
    both = zip(subtasks, run.scored(), strict=True)
    if joined := [used.name for used, stored in both if len(used.blocks.counts) < len(stored.blocks.counts)]:
        yield (
            f"In {listed(joined)}, stored blocks have prompts in common, so they are counted as one. To keep more "
            "blocks, repeat the run's command."
        )
