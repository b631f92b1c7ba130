"""Which figures and tables a series of checkpoints gets, on the pages of `track` and of `train`."""

from collections.abc import Iterator

from edgewise.circuits.graph import Graph
from edgewise.report.figures import Figure
from edgewise.report.series_tables import changes_table, checkpoints_table, has_changes
from edgewise.report.tables import Table
from edgewise.stats.series import Series
from edgewise.store.formation import TrackSummary


def series_sections(series: Series, graph: Graph, draw: bool) -> Iterator[Figure | Table]:
    if draw:
        from edgewise.report import series as charts  # it imports Altair
    if draw and any(point.accuracy is not None or point.likeness_to_itself for point in series.checkpoints):
        yield charts.course_figure(series)
    yield checkpoints_table(series)
    if has_changes(series):
        yield from [charts.changes_figure(series, graph)] if draw else ()
        yield changes_table(series)
    if draw and series.important:
        yield charts.nodes_figure(series)
    if draw and isinstance(series, TrackSummary):
        yield charts.tracked_circuit_figure(series)
