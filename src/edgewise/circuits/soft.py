"""Soft circuits: a score for every edge, c(e) = L(edge e ablated) − L(clean)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from edgewise.circuits import Drawable
from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.hard import HardCircuit, prune, top_edges
from edgewise.errors import EdgewiseError
from edgewise.options.fields import checked
from edgewise.options.groups import DEFAULT_TOP, DIVERGENCES

if TYPE_CHECKING:
    import pandas as pd


NO_NODE_SCORES = (
    "An earlier release stored this run without its nodes' scores, and its edges' scores do not add up to them. "
    "Repeat the run's command, with the same `--out`, to score the nodes."
)


@dataclass(frozen=True, eq=False)
class SoftCircuit(Drawable):
    """The scores of a model's edges."""

    _graph: Graph
    _values: NDArray[np.float64]
    _sign: int
    """What a score is multiplied by to be positive where the edge helps: 1 under `kl`, −1 under `logit-diff`."""
    _edges: Indices | None = None
    """The edges that were scored, if not all were."""
    _nodes: NDArray[np.float64] | None = None
    """Each source's score, if it was scored as a whole."""
    _has_direction: bool = True
    """Whether a score's sign says if the edge helps. Scores that have no direction do not add up to a node's."""

    def __repr__(self) -> str:
        return f"<SoftCircuit: {len(self._values):,} edges>"

    @property
    def scores(self) -> "pd.Series[float]":
        """The score of each edge, by name."""
        import pandas as pd

        graph, edges = self._graph, self._edges
        names = graph.edge_names() if edges is None else [graph.edge_name(edge) for edge in edges.tolist()]
        return pd.Series(self._values, index=pd.Index(names, name="edge"), name="score", copy=True)

    @property
    def node_scores(self) -> "pd.Series[float]":
        """For each source, the score of ablating all the edges out of it together."""
        import pandas as pd

        helpfulness(self)  # refuses a circuit of chosen edges
        if (scores := node_values(self)) is None:
            raise EdgewiseError(NO_NODE_SCORES)
        return pd.Series(scores, index=pd.Index(self._graph.sources, name="node"), name="score", copy=True)

    @checked
    def top(self, k: int = DEFAULT_TOP, *, rank: str = "absolute", pruned: bool = True) -> HardCircuit:
        """The `k` edges of largest `absolute` score, or (`signed`) those that help most. Dead ends are pruned."""
        if rank not in ("absolute", "signed"):
            raise EdgewiseError(f"Edges are ranked by 'absolute' or 'signed' score, not {rank!r}.")
        if rank == "signed" and not self._has_direction:
            raise EdgewiseError(
                "These scores say how far an edge moves the prediction, and not whether it helps, so they have no "
                "signed ranking. Rank by 'absolute' score, or score a run under logit-diff or prob-diff."
            )
        helps = helpfulness(self)
        mask = top_edges(np.abs(helps) if rank == "absolute" else helps, k)
        return HardCircuit(self._graph, prune(self._graph, mask) if pruned else mask, helps)


def node_values(circuit: SoftCircuit) -> NDArray[np.float64] | None:
    """Each source's score, if it is known."""
    graph = circuit._graph
    if circuit._nodes is not None or circuit._edges is not None or not circuit._has_direction:
        return circuit._nodes
    return np.bincount(graph.edge_sources, circuit._values, len(graph.sources)).astype(np.float64)


def helpfulness(circuit: SoftCircuit) -> NDArray[np.float64]:
    """Every edge's score, with the sign that is positive where the edge helps."""
    if circuit._edges is not None:
        raise EdgewiseError(f"This needs every edge's score, and only {len(circuit._edges)} chosen edges have one.")
    return circuit._values * circuit._sign


def helping_sign(metric: str) -> int:
    """The sign of the score of an edge that helps. Ablating it raises a divergence, and lowers any other metric."""
    return 1 if metric in DIVERGENCES else -1
