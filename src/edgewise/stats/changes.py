"""Which nodes' scores differ between two checkpoints that were scored on the same examples.

With x and y a node's score in one block of examples, before and after,

    d = log(y / x) − the median of that over the block's nodes.

The ratio cancels what the examples themselves do to a node's score, and the median cancels a change of overall scale.
A share of the total would not do: when a large node shrinks, every other node's share grows.

Any change to the weights moves every node a little, and pairing would show that with enough examples. So a node is
named only if the mean of d is surely beyond ± log MARGIN, by Student's t over blocks and Holm's correction over nodes.
"""

import math

import numpy as np
from scipy.special import stdtr, stdtrit

from edgewise.records import Number, Record
from edgewise.stats.estimates import LEVEL, Interval
from edgewise.stats.jackknife import deviations
from edgewise.stats.paired import NodeBlocks
from edgewise.stats.subtasks import Floats

MARGIN = 1.25
LARGEST_FACTOR = 1000.0
"""A greater change counts as this one, so that a node which falls to zero has a finite d."""
NEGLIGIBLE = 1e-8
"""A node with a smaller share at both checkpoints is never named, since its score may be nothing but rounding."""
_ORDER_POWER = 0.25
"""Changes are ordered by how far the fourth root of the node's share moves. Shares themselves would put every wobble of
a large node before the loss of a small head, and their logarithms would put nodes first that never mattered."""


class NodeChange(Record):
    node: str
    before: float
    """The node's share of all nodes' scores."""
    after: float
    factor: Interval
    """What its score was multiplied by in a typical block, beyond the factor of the median node."""
    p_value: float
    """After Holm's correction."""


class Changes(Record):
    scale: Number
    """What the median node's score was multiplied by."""
    nodes: list[NodeChange]
    """Those that changed beyond noise, largest change first."""


def changes_between(before: NodeBlocks, after: NodeBlocks, names: tuple[str, ...]) -> Changes:
    """With a single block there is no test, and no node is named."""
    weights, larger_shares = before.weights, np.maximum(before.shares, after.shares)
    tested = np.flatnonzero(larger_shares > NEGLIGIBLE)
    d, log_scales = _log_ratios(before.scores[:, tested], after.scores[:, tested])
    scale = math.exp(weights @ log_scales)
    if len(weights) < 2:
        return Changes(scale=scale, nodes=[])

    means = weights @ d
    left_out = (means - weights[:, None] * d) / (1 - weights[:, None])
    errors = np.linalg.norm(deviations(left_out, weights), axis=0).clip(min=1e-12)
    df, margin = max(1 / (weights @ weights) - 1, 1), math.log(MARGIN)
    p = _holm(stdtr(df, (margin - np.abs(means)) / errors) + stdtr(df, (-margin - np.abs(means)) / errors))

    sizes = larger_shares[tested] ** _ORDER_POWER * -np.expm1(-_ORDER_POWER * np.abs(means))
    reaches = stdtrit(df, 1 - LEVEL / 2) * errors
    nodes = [
        NodeChange(
            node=names[tested[i]],
            before=before.shares[tested[i]],
            after=after.shares[tested[i]],
            factor=Interval(
                value=np.exp(means[i]), low=np.exp(means[i] - reaches[i]), high=np.exp(means[i] + reaches[i])
            ),
            p_value=p[i],
        )
        for i in np.argsort(-sizes, kind="stable").tolist()
        if p[i] <= LEVEL
    ]
    return Changes(scale=scale, nodes=nodes)


def _log_ratios(before: Floats, after: Floats) -> tuple[Floats, Floats]:
    """d, as [block, node]; and each block's median, over the nodes that have a score on both sides."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.log(after / before)
    medians = np.ma.median(np.ma.masked_invalid(ratios), axis=1).filled(0) if ratios.size else np.zeros(len(ratios))
    limit = math.log(LARGEST_FACTOR)
    return np.nan_to_num((ratios - medians[:, None]).clip(-limit, limit)), medians


def _holm(p: Floats) -> Floats:
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1)
