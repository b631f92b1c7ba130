"""A summary as its figures and tables show it: an edge or a node that helps is above zero under every metric.

A stored score is the change in the metric, so under `logit-diff` one that helps is below zero.
"""

from typing import Any, TypeVar

from edgewise.circuits.soft import helping_sign
from edgewise.records import Record
from edgewise.stats.positions import NodesByPosition, PositionGap
from edgewise.stats.results import CircuitOutline, CoreEdge, Differences, EdgeScore, EdgeTable, Gap
from edgewise.store.evaluations import VerifiedEdge
from edgewise.store.formation import TrackedCheckpoint, TrackSummary
from edgewise.store.summaries import RunSummary, Summary

AnySummary = TypeVar("AnySummary", bound=Summary)

_SIGNED: dict[type[Record], tuple[str, ...]] = {
    EdgeScore: ("score",),
    CoreEdge: ("score",),
    CircuitOutline: ("node_scores", "node_edges"),
    EdgeTable: ("scores", "mean"),
    Gap: ("a", "b", "difference"),
    NodesByPosition: ("scores",),
    PositionGap: ("shares",),
    VerifiedEdge: ("estimate", "exact"),
    TrackedCheckpoint: ("top_edges",),
}
"""The fields of each kind of record that have a score's sign."""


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
