"""Which figures and tables each kind of summary gets, in the page's order.

The modules of the charts import Altair, so they are imported only if there is something to `draw`.
"""

from collections.abc import Iterator

from edgewise.report import discovery_tables, knockout_tables, run_tables, tables
from edgewise.report.figures import ALTAIR_LOCK, Figure
from edgewise.report.series_contents import series_sections
from edgewise.report.signs import as_shown
from edgewise.report.tables import Table
from edgewise.stats.results import StabilityStatistics
from edgewise.store.claims import AdditionReproduction, BooleanReproduction, ChainOfThoughtReproduction, Reproduction
from edgewise.store.discovery import DiscoverySummary
from edgewise.store.formation import DyckReproduction, SweepSummary, TrackSummary, TrainingSummary
from edgewise.store.summaries import ComparisonSummary, PatchSummary, RunSummary, StabilitySummary, Summary

Section = Figure | Table


def sections(summary: Summary, *, draw: bool = True) -> list[Section]:
    """The tables that have rows and, with `draw`, the figures."""
    with ALTAIR_LOCK:
        shown = list(_evidence(as_shown(summary), draw))
    if isinstance(summary, Reproduction):
        shown = [tables.claims(summary), *shown, *(Table(**dict(table)) for table in summary.tables)]
    return [section for section in shown if isinstance(section, Figure) or section.rows]


def closing_tables(summary: Summary) -> list[Table]:
    """The tables that a command prints before its findings."""
    if isinstance(summary, StabilitySummary):
        return [knockout_tables.groups_table(summary) if summary.knockouts else run_tables.subtasks(summary)]
    if isinstance(summary, RunSummary):
        return [run_tables.top_edges(as_shown(summary))]
    count = 2 if isinstance(summary, ChainOfThoughtReproduction) else 1  # its claims, and then its runs
    return [table for table in sections(summary, draw=False)[:count] if isinstance(table, Table)]


def _evidence(summary: Summary, draw: bool) -> Iterator[Section]:
    if draw:
        from edgewise.report import circuit, comparison, discovery, formation, pairs, patching, positions
    if isinstance(summary, StabilityStatistics):
        yield from _stability(summary, draw)
    match summary:
        case RunSummary():
            yield from () if isinstance(summary, StabilityStatistics) else _one_circuit(summary, draw)
            if draw and summary.positions:
                yield from positions.position_figures(summary.positions, dict(summary).get("differences", ()))
            yield from circuit.evidence_figures(summary) if draw else ()
            yield tables.verification(summary)
        case ComparisonSummary() | ChainOfThoughtReproduction():
            yield from comparison.comparison_figures(summary.runs, summary.pairs) if draw else ()
            yield tables.runs(summary.runs)
            if draw and isinstance(summary, ComparisonSummary):
                yield from pairs.pair_figures(summary.side_by_side)
                yield from circuit.compared_circuits(summary.side_by_side)
        case DiscoverySummary():
            yield discovery_tables.groups_table(summary)
            yield from [discovery.map_figure(summary)] if draw else ()
            yield discovery_tables.typical_table(summary)
            yield from [discovery.transfer_figure(summary, summary.transfer)] if draw and summary.transfer else ()
            yield from discovery_tables.evidence_tables(summary)
        case PatchSummary():
            yield from patching.patching_figures(summary.patching) if draw else ()
            yield tables.strongest_heads(summary.patching)
        case TrainingSummary():
            yield from (formation.gap_figure(summary), formation.head_scores_figure(summary)) if draw else ()
            yield tables.trained_heads(summary)
            yield from series_sections(summary.series, summary.graph, draw) if summary.series else ()
            yield from formation.checkpoint_figures(summary) if draw else ()
            if summary.follow_ups:
                yield tables.zeroed_positions(summary.follow_ups)
        case TrackSummary():
            yield from series_sections(summary, summary.graph, draw)
        case SweepSummary() | DyckReproduction():
            yield from formation.sweep_figures(summary.models) if draw else ()
            yield tables.swept_models(summary.models)
        case AdditionReproduction() if draw and summary.side_by_side and any(summary.circuits.values()):
            yield circuit.hard_circuits(summary.circuits, summary.side_by_side)
        case BooleanReproduction() if draw:
            yield comparison.contrasts(summary.contrasts, "without parentheses", "with parentheses")
            yield comparison.parentheses(summary.behaviours)


def _one_circuit(run: run_tables.ExploredRun, draw: bool) -> Iterator[Section]:
    if draw:
        from edgewise.report.circuit import explorer_figures

        yield from explorer_figures(run)
    yield from (run_tables.samples(run), run_tables.top_edges(run))


def _stability(stats: StabilityStatistics, draw: bool) -> Iterator[Section]:
    if draw:
        from edgewise.report import accuracy, comparison, families, knockouts, pairs, similarity, tsne

        yield from knockouts.knockout_figures(stats, dict(stats).get("graph"))
    yield from (knockout_tables.groups_table(stats), knockout_tables.verdicts_table(stats))
    if draw and stats.stability.value is not None:
        yield similarity.similarity_figure(stats)
        yield from pairs.pair_figures(stats.side_by_side, stats.differences)
    if isinstance(stats, RunSummary | AdditionReproduction):
        yield from _one_circuit(stats, draw)
    if draw and stats.sweep.links:
        yield families.families_figure(stats)
    yield run_tables.families(stats)
    if draw and stats.tsne:
        yield tsne.tsne_figure(stats)
    if draw and stats.contrast and stats.contrast.across.value is not None:
        group = "; ".join(stats.analysis.contrast)
        yield comparison.contrasts({group: stats.contrast}, "within these", "within the rest")
    yield run_tables.subtasks(stats)
    yield from accuracy.accuracy_figures(stats) if draw else ()
    if draw and isinstance(stats, RunSummary) and stats.transfer:
        yield similarity.transfer_figure(stats, stats.transfer)
    yield run_tables.partitions(stats)
