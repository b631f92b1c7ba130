"""The data of the explorer beside a drawing, which scripts/explorer.js shows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgewise.circuits.graph import Graph
from edgewise.report.figures import Control, Row, rounded
from edgewise.store.summaries import ATTENDED_TOKENS

Circuit = Mapping[str, float]
"""Each edge's score, by the edge's name."""


@dataclass(frozen=True)
class Details:
    """What is known of some circuits beyond the edges that are drawn."""

    node_scores: Sequence[Sequence[float] | None] = ()  # [circuit, source]
    more_edges: Circuit = field(default_factory=dict)  # of the first circuit
    edges: Sequence[str] = ()  # the columns of `scores`
    scores: Sequence[Sequence[float]] = ()  # [circuit, edge]
    prompts: Sequence[Row] = ()  # each with the `circuits` that it is shown for
    no_prompts: str = ""  # why there are none


def explorer_data(
    circuits: Sequence[Circuit], graph: Graph, picker: Control | None, details: Details
) -> dict[str, Any]:
    known = [{**details.more_edges, **circuits[0]}, *circuits[1:]]
    has_every_edge = all(len(circuit) == graph.n_edges for circuit in circuits)
    node_scores, measure = details.node_scores, "Its score"
    if not any(node_scores):
        node_scores = [_sums_by_source(circuit, graph) for circuit in circuits]
        measure = "The sum over its edges out" + ("" if has_every_edge else " that are listed")
    in_table = set(details.edges)
    return {
        "picker": picker and picker.name,
        "nodes": graph.nodes,
        "node_scores": [list(map(rounded, row or ())) for row in node_scores],
        "node_measure": measure,
        "has_every_edge": has_every_edge,
        "edges": details.edges,
        "scores": details.scores or [[] for _ in circuits],
        "others": [{edge: rounded(x) for edge, x in circuit.items() if edge not in in_table} for circuit in known],
        "prompts": details.prompts or None,
        "no_prompts": details.no_prompts,
        "attended_tokens": ATTENDED_TOKENS,
    }


def _sums_by_source(circuit: Circuit, graph: Graph) -> list[float]:
    sums = defaultdict[str, float](float)
    for edge, score in circuit.items():
        sums[edge.partition("->")[0]] += score
    return [sums[source] for source in graph.sources]
