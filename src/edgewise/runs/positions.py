"""How scores by position are stored, and read back as a table."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from edgewise.circuits.positions import PositionSums
from edgewise.circuits.soft import NO_NODE_SCORES
from edgewise.errors import EdgewiseError
from edgewise.runs.folder import Folder, Unit
from edgewise.runs.scores import RunScores
from edgewise.runs.summaries import UnitReference

if TYPE_CHECKING:
    import pandas as pd


def to_unit(sums: PositionSums) -> Unit:
    return Unit({"edges": sums.edges, "nodes": sums.nodes, "counts": sums.counts}, {"names": list(sums.names)})


def from_unit(unit: Unit) -> PositionSums:
    return PositionSums(unit.record["names"], **unit.tensors)


def position_table(run: RunScores, folder: Folder | None, subtask: str | None, by_edge: bool) -> "pd.DataFrame":
    """A run that was opened from its `folder` reads these scores only now, since they are as large as all the rest."""
    import pandas as pd

    if (record := run.summary.positions) is None:
        raise EdgewiseError("This run has no scores by position. Repeat its command with `--positions`.")
    if run.lacks_node_scores and not by_edge:
        raise EdgewiseError(NO_NODE_SCORES)
    graph, means = run.graph, []
    for result in run.scored(subtask):
        sums = run.positions.get(result.name) or _read(folder, record.units, result.name, record.names)
        means.append(sums.mean_edges().T if by_edge else sums.nodes.sum(axis=0).T / sums.counts.sum())
    names = list(run.arguments.edges) or graph.edge_names() if by_edge else list(graph.sources)
    index = pd.Index(names, name="edge" if by_edge else "node")
    return pd.DataFrame(np.tensordot(run.weights(subtask), means, 1), index, pd.Index(record.names, name="position"))


def _read(
    folder: Folder | None, units: Mapping[str, Sequence[UnitReference]], subtask: str, names: Sequence[str]
) -> PositionSums:
    assert folder is not None
    parts = []
    for reference in units[subtask]:
        unit = folder.read_unit(reference.unit)
        if unit is None or unit.checksum != reference.checksum:
            path = folder.unit_path(reference.unit)
            raise EdgewiseError(f"{path} is missing, damaged or changed. Repeat the run's command to mend it.")
        parts.append(from_unit(unit))
    return PositionSums.total(parts, names)
