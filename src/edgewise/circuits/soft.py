"""Soft circuits: a score for every edge, c(e) = L(edge e ablated) − L(clean)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from edgewise.arguments import checked
from edgewise.circuits.conventions import DEFAULT_TOP, DIVERGENCES
from edgewise.circuits.display import Drawing, draw_soft
from edgewise.circuits.graph import Graph, Indices
from edgewise.circuits.hard import HardCircuit, prune, top_edges
from edgewise.errors import EdgewiseError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class SoftCircuit:
    """The scores of a model's edges."""

    _graph: Graph
    _values: NDArray[np.float64]
    _sign: int
    """What a score is multiplied by to be positive where the edge helps: 1 under `kl`, −1 under `logit-diff`."""
    _edges: Indices | None = None
    """The edges that were scored, if not all were."""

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
        """For each source, the sum of the scores of the edges out of it.

        Under `eap` and `eap-ig` that is its own ablation, to first order. Fisher scores leave out how edges combine.
        """
        import pandas as pd

        graph = self._graph
        sums = np.bincount(graph.edge_sources, helpfulness(self) * self._sign)
        return pd.Series(sums, index=pd.Index(graph.sources, name="node"), name="score")

    @checked
    def top(self, k: int = DEFAULT_TOP, *, rank: str = "absolute", pruned: bool = True) -> HardCircuit:
        """The `k` edges of largest `absolute` score, or (`signed`) those that help most. Dead ends are pruned."""
        if rank not in ("absolute", "signed"):
            raise EdgewiseError(f"Edges are ranked by 'absolute' or 'signed' score, not {rank!r}.")
        helps = helpfulness(self)
        mask = top_edges(np.abs(helps) if rank == "absolute" else helps, k)
        return HardCircuit(self._graph, prune(self._graph, mask) if pruned else mask, self._values)

    def draw(self) -> Drawing:
        """The report's drawing of the top edges, to explore in a notebook or to `save` as a figure."""
        return draw_soft(self._graph, self._values, self._edges)


def helpfulness(circuit: SoftCircuit) -> NDArray[np.float64]:
    """Every edge's score, with the sign that is positive where the edge helps."""
    if circuit._edges is not None:
        raise EdgewiseError(f"This needs every edge's score, and only {len(circuit._edges)} chosen edges have one.")
    return circuit._values * circuit._sign


def helping_sign(metric: str) -> int:
    """The sign of the score of an edge that helps. Ablating it raises a divergence, and lowers any other metric."""
    return 1 if metric in DIVERGENCES else -1
