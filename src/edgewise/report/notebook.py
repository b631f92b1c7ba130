"""What `draw()` of a soft or a hard circuit gives: the report's own drawing, as a chart by itself."""

from collections.abc import Sequence

from edgewise.circuits.graph import Graph, Indices
from edgewise.report.charts import Chart
from edgewise.report.circuit import FLOW, edge_scores
from edgewise.report.drawing import MOST_EDGES, circuits_figure, unscored_figure
from edgewise.report.explorer import Details
from edgewise.report.figures import ALTAIR_LOCK
from edgewise.stats.subtasks import Floats
from edgewise.stats.top_edges import node_edges, outline


def soft_circuit_chart(graph: Graph, scores: Floats, edges: Indices | None, nodes: Floats | None) -> Chart:
    drawn = outline(scores, graph, edges, nodes)
    details = Details([drawn.node_scores], node_edges(scores, graph) if edges is None else {})
    with ALTAIR_LOCK:
        return Chart(circuits_figure("circuit", "The circuit", FLOW, [edge_scores(drawn)], graph, details=details))


def hard_circuit_chart(graph: Graph, edges: Sequence[str], scores: Sequence[float] | None) -> Chart:
    title = f"A circuit of {len(edges):,} {'edge' if len(edges) == 1 else 'edges'}"
    with ALTAIR_LOCK:
        if scores is None:
            return Chart(unscored_figure("circuit", title, FLOW, edges, graph))
        circuit = dict(zip(edges, scores, strict=True))
        return Chart(circuits_figure("circuit", title, FLOW, [circuit], graph, edges_shown=MOST_EDGES))
