"""Which figures and tables each kind of summary gets, in the page's order.

They show an edge or a node that helps above zero under every metric.
A stored score is the change in the metric, so under `logit-diff` one that helps is below zero.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

from edgewise.circuits.soft import helping_sign
from edgewise.records import Record
from edgewise.report import circuit, comparison, discover, families, knockouts, pairs, positions, subtasks
from edgewise.report.explanation.sections import explanation_sections, strongest_nodes
from edgewise.report.figures import ALTAIR_LOCK, Figure, Section, Table
from edgewise.report.neurons import neuron_tables, top_neurons_table
from edgewise.report.series import sweep, track, train
from edgewise.stats.neurons import NeuronScore
from edgewise.stats.results import CircuitOutline, CoreEdge, Differences, EdgeScore, EdgeTable, Gap, StabilityStatistics
from edgewise.stats.top_edges import NodesByPosition, PositionGap
from edgewise.store.evaluations import VerifiedEdge
from edgewise.store.explanation import ExplanationSummary
from edgewise.store.formation import DyckReproduction, SweepSummary, TrackedCheckpoint, TrackSummary, TrainingSummary
from edgewise.store.summaries import (
    AdditionReproduction,
    BooleanReproduction,
    ChainOfThoughtReproduction,
    ComparisonSummary,
    DiscoverySummary,
    PatchSummary,
    Reproduction,
    RunSummary,
    StabilitySummary,
    Summary,
)

AnySummary = TypeVar("AnySummary", bound=Summary)
_SIGNED: dict[type[Record], tuple[str, ...]] = {
    EdgeScore: ("score",),
    NeuronScore: ("score",),
    CoreEdge: ("score",),
    CircuitOutline: ("node_scores", "node_edges"),
    EdgeTable: ("scores", "mean"),
    Gap: ("a", "b", "difference"),
    NodesByPosition: ("scores", "other_scores"),
    PositionGap: ("shares",),
    VerifiedEdge: ("estimate", "exact"),
    TrackedCheckpoint: ("top_edges",),
}
"""The fields of each kind of record that have a score's sign."""


def sections(summary: Summary) -> list[Section]:
    """The figures, and the tables that have rows."""
    with ALTAIR_LOCK:
        shown = list(_evidence(as_shown(summary)))
    if isinstance(summary, Reproduction):
        shown = [comparison.claims_table(summary), *shown, *(Table(**dict(table)) for table in summary.tables)]
    return [section for section in shown if isinstance(section, Figure) or section.rows]


def closing_tables(summary: Summary) -> Iterator[Table]:
    """The tables that a command prints before its findings."""
    if isinstance(summary, Reproduction):
        yield comparison.claims_table(summary)
    match summary:
        case StabilitySummary():
            yield knockouts.groups_table(summary) if summary.knockouts else subtasks.subtasks_table(summary)
        case RunSummary():
            yield circuit.top_edges_table(as_shown(summary))
        case ComparisonSummary() | ChainOfThoughtReproduction():
            yield comparison.runs_table(summary.runs)
        case DiscoverySummary():
            yield discover.groups_table(summary)
        case PatchSummary():
            yield positions.strongest_heads(summary.patching)
        case ExplanationSummary():
            yield strongest_nodes(summary)
        case TrainingSummary():
            yield train.trained_heads(summary)
        case TrackSummary():
            yield track.checkpoints_table(summary)
        case SweepSummary():
            yield sweep.swept_models(summary.models)
    if isinstance(summary, RunSummary) and (neurons := as_shown(summary).neurons):
        yield top_neurons_table(summary, neurons, 10)


def _evidence(summary: Summary) -> Iterator[Section]:
    if isinstance(summary, StabilityStatistics):
        yield from _stability(summary)
    match summary:
        case RunSummary():
            if not isinstance(summary, StabilityStatistics):
                yield from circuit.circuit_sections(summary)
            if summary.positions:
                yield from positions.position_figures(summary, summary.positions)
            yield from neuron_tables(summary)
            yield from circuit.evidence_sections(summary)
        case ComparisonSummary():
            yield from _comparison(summary)
        case ChainOfThoughtReproduction():
            yield from comparison.comparison_figures(summary.runs, summary.pairs)
            yield comparison.runs_table(summary.runs)
        case DiscoverySummary():
            yield from discover.discovery_sections(summary)
        case PatchSummary():
            yield from positions.patching_figures(summary.patching)
            yield positions.strongest_heads(summary.patching)
        case ExplanationSummary():
            yield from explanation_sections(summary)
        case TrainingSummary():
            yield from train.training_sections(summary)
        case TrackSummary():
            yield from track.series_sections(summary, summary.graph)
        case SweepSummary() | DyckReproduction():
            yield from sweep.sweep_figures(summary.models)
            yield sweep.swept_models(summary.models)
        case AdditionReproduction() if summary.side_by_side and any(summary.circuits.values()):
            yield circuit.hard_circuits(summary.circuits, summary.side_by_side)
        case BooleanReproduction():
            yield comparison.contrasts(summary.contrasts, "without parentheses", "with parentheses")
            yield comparison.parentheses(summary.behaviours)


def _comparison(summary: ComparisonSummary) -> Iterator[Section]:
    """The map of the nodes that differ leads, if the runs have one."""
    differences = {figure.name: figure for figure in pairs.pair_figures(summary.side_by_side)}
    if "head-differences" in differences and not any(pair.obstacle for pair in summary.pairs):
        yield differences.pop("head-differences")
    yield from comparison.comparison_figures(summary.runs, summary.pairs)
    yield comparison.zeros_table(summary.pairs)
    yield comparison.settings_table(summary.runs)
    yield comparison.runs_table(summary.runs)
    yield from differences.values()
    yield from circuit.compared_circuits(summary.side_by_side)


def _stability(stats: StabilityStatistics) -> Iterator[Section]:
    yield from knockouts.knockout_figures(stats, dict(stats).get("graph"))
    yield knockouts.groups_table(stats)
    yield knockouts.verdicts_table(stats)
    if stats.stability.value is not None:
        yield subtasks.similarity_figure(stats)
        yield from pairs.pair_figures(stats.side_by_side, stats.differences)
    if isinstance(stats, RunSummary | AdditionReproduction):
        yield from circuit.circuit_sections(stats)
    if stats.sweep.links:
        yield families.families_figure(stats)
    yield families.families_table(stats)
    if stats.tsne:
        yield families.tsne_figure(stats)
    if stats.contrast and stats.contrast.across.value is not None:
        group = "; ".join(stats.analysis.contrast)
        yield comparison.contrasts({group: stats.contrast}, "within these", "within the rest")
    yield subtasks.subtasks_table(stats)
    yield from subtasks.accuracy_figures(stats)
    if isinstance(stats, RunSummary) and stats.transfer:
        yield subtasks.transfer_figure(stats, stats.transfer)
    yield subtasks.partitions_table(stats)


def as_shown(summary: AnySummary) -> AnySummary:
    if not isinstance(summary, RunSummary | TrackSummary):
        return summary
    shown: AnySummary = summary
    if "nodes" in summary.caveats and isinstance(summary, RunSummary):
        shown = _without_nodes(summary)
    elif helping_sign(dict(summary.arguments)["metric"]) < 0:
        shown = _turned(summary)
    return shown


def _turned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_turned, value))
    if isinstance(value, dict):
        return {key: _turned(each) for key, each in value.items()}
    if not isinstance(value, Record):
        return value
    signed = {name for kind, names in _SIGNED.items() if isinstance(value, kind) for name in names}
    return value.model_copy(update={name: (_negated if name in signed else _turned)(each) for name, each in value})


def _negated(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _negated(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_negated, value))
    return value and -value


def _without_nodes(value: Any) -> Any:
    """An earlier release's sums over edges are not drawn as the nodes' scores."""
    if isinstance(value, list):
        return list(map(_without_nodes, value))
    if not isinstance(value, Record):
        return value
    update = {name: None if name in ("node_scores", "positions") else _without_nodes(each) for name, each in value}
    return value.model_copy(update=update | ({"heads": [], "layers": []} if isinstance(value, Differences) else {}))
