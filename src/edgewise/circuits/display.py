"""How a circuit draws itself. The drawing is made in `report/`, which is loaded only when one is asked for.

This is the one place where a folder calls one below it, as a pandas table calls its plotting back end.
"""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgewise.circuits.graph import Graph, Indices

if TYPE_CHECKING:
    import pandas as pd


class Drawing(Protocol):
    """A chart like those of `result.charts`. A notebook shows it with its controls."""

    @property
    def data(self) -> "dict[str, pd.DataFrame]": ...

    def to_dict(self) -> dict[str, Any]: ...

    def save(self, path: str | Path) -> None: ...


def draw_soft(
    graph: Graph, scores: NDArray[np.float64], edges: Indices | None, nodes: NDArray[np.float64] | None
) -> Drawing:
    """`edges` are the numbers of those that were scored, or None if all were."""
    return import_module("edgewise.report.circuit").soft_circuit_chart(graph, scores, edges, nodes)


def draw_hard(graph: Graph, edges: Sequence[str], scores: Sequence[float] | None) -> Drawing:
    return import_module("edgewise.report.circuit").hard_circuit_chart(graph, edges, scores)
