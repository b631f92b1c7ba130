"""What a series of checkpoints shows, in plain sentences."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from edgewise.circuits.graph import Graph
from edgewise.stats.estimates import LEVEL, Interval
from edgewise.stats.series import FORMED, LARGEST_FACTOR, MARGIN, NodeChange, Point, Series
from edgewise.store.formation import Tracked, Training
from edgewise.text import MOST_NAMES, and_list, beside, counted, listed

_MOST_APPEARANCES = 6
_CLEAR_GAIN = 0.25  # in accuracy


def track_findings(summary: Tracked, method: str, training: Training | None = None) -> Iterator[str]:
    """`training` is the run of `train` that made these checkpoints, if one did."""
    yield " ".join([_what_changed(summary), *_accuracy(summary)])
    yield from _chat_format(summary)
    yield from _identical_weights(summary)
    if len(summary.checkpoints) > 2 and summary.formed is not None:
        yield " ".join([when_it_formed(summary, method), *_against_training(summary, training)])
    if directions := list(_directions(summary.overall.nodes, summary.graph)):
        yield f"{'; '.join(directions)}."
    if summary.overall.scale and not 1 / MARGIN < summary.overall.scale < MARGIN:
        yield (
            f"The scores as a whole {_moved(summary.overall.scale)}, going by the median node. Each node's change is "
            "measured beyond that."
        )
    yield from beside("Checkpoints", *_similarity(summary), *_between_subtasks(summary), *_busiest_step(summary))
    yield from appearances(summary)
    if summary.blocks > 1:
        yield from beside(
            "Nodes that changed",
            f"Every checkpoint was scored on the same {counted(summary.n, 'example')}. A node is scored as a whole. "
            f"It is named only if its score surely changed by a factor of over {MARGIN:g}, and the "
            f"chance of naming any wrongly is at most {LEVEL:.0%} in each comparison. A larger `--n` finds more.",
        )


def when_it_formed(series: Series, method: str) -> str:
    """It names the method, since each has scores of its own, which settle in their own time."""
    points = series.checkpoints
    if len(points) == 1:
        return "One checkpoint cannot show when the scores settled."
    if points[0].likeness_to_last.corrected.high is None:
        return "The scores are too noisy to say when they settled. Give a larger `--n`."
    if series.formed is None:
        return f"The scores as a whole cannot be told from what they were at {points[0].label}."
    if not series.settled:
        return f"The scores had not settled by {points[-2].label}: they still changed from there to {points[-1].label}."
    return (
        f"The {method} scores had settled by {series.settled.label}: from there on they are at least "
        f"{FORMED:.0%} of the way from the first checkpoint's to the last's."
    )


def _against_training(series: Series, training: Training | None) -> Iterator[str]:
    if not (training and (theirs := training.series)):
        return
    if (theirs.settled and theirs.settled.step) != (series.settled and series.settled.step):
        found = f"gave {theirs.settled.label}" if theirs.settled else "found no such step"
        yield (
            f"`train` {found} for these checkpoints, since it goes by other scores: the exact ones under "
            f"{training.metric}, which `track` gives with just `--method exact --n {training.arguments['n']}`."
        )


def appearances(series: Series) -> list[str]:
    """When the largest nodes of the last checkpoint got there."""
    largest = [node for node in series.important if node.appears is not None][:_MOST_APPEARANCES]
    starts = {node.node: series.checkpoints[node.appears].label if node.appears else None for node in largest}
    if not starts or len(series.checkpoints) == 1:
        return []
    nodes = series.in_order(starts)
    if not any(starts.values()):
        return beside("nodes", f"The largest nodes at the end matter from the start: {and_list(nodes)}.")
    parts = "; ".join(f"{and_list(list(group))} from {at or 'the start'}" for at, group in groupby(nodes, starts.get))
    return beside("nodes", f"The largest nodes at the end have at least half of their final share: {parts}.")


def changed_nodes(series: Series, point: Point) -> str:
    """The few that changed most since the checkpoint before, and how many more did."""
    return listed([*series.in_order(point.changed[:MOST_NAMES]), *point.changed[MOST_NAMES:]])


def _what_changed(series: Series) -> str:
    span = f"From {series.checkpoints[0].label} to {series.checkpoints[-1].label}"
    if series.blocks < 2:
        return "The examples fill only one block, so no change can be told from noise. Give more examples."
    if changes := series.overall.nodes:
        return f"{span}, {len(changes):,} of the {len(series.nodes):,} nodes changed beyond noise. {_largest(changes)}"
    on_the_way = any(point.changed for point in series.checkpoints)
    return f"{span}, no node changed beyond noise{', although some did on the way' if on_the_way else ''}."


def _largest(changes: Sequence[NodeChange]) -> str:
    first, *others = changes[:MOST_NAMES]
    then = [f"{change.node} {_moved(change.factor.value)}" for change in others]
    largest = (
        f"The largest change is in {first.node}, whose score {_moved(first.factor.value)} against the median node's."
    )
    return f"{largest} Next, {and_list(then)}." if then else largest


def _directions(changes: Sequence[NodeChange], graph: Graph) -> Iterator[str]:
    """Many changes are easier to take in as two groups."""
    if len(changes) <= MOST_NAMES:
        return
    for verb, rose in ("fell", False), ("rose", True):
        if group := [change for change in changes if ((change.factor.value or 0) > 1) == rose]:
            before, after = sum(change.before for change in group), sum(change.after for change in group)
            yield (
                f"{counted(len(group), 'node')} {verb}, from {before:.1%} of all the scores to {after:.1%}"
                + _where(group, graph)
            )


def _where(changes: Sequence[NodeChange], graph: Graph) -> str:
    """The layers that hold the middle four fifths of these nodes' scores. The input is in no layer."""
    layer_of = dict(zip(graph.nodes, graph.node_layers.tolist(), strict=True))
    placed = [(layer_of[each.node], max(each.before, each.after)) for each in changes if layer_of[each.node] >= 0]
    if len(placed) < 2:
        return ""
    layers, shares = zip(*placed, strict=True)
    low, high = np.quantile(layers, [0.1, 0.9], weights=shares, method="inverted_cdf")
    if high - low > 0.75 * (graph.n_layers - 1):  # so wide a range locates nothing
        return ""
    return f", mostly in {f'layer {low}' if low == high else f'layers {low} to {high}'}"


def _moved(factor: float | None) -> str:
    assert factor
    size = max(factor, 1 / factor)
    if size > 0.999 * LARGEST_FACTOR:
        return "rose from almost nothing" if factor > 1 else "fell to almost nothing"
    times = f"{size:.1f}" if size < 10 else f"{size:.0f}"
    return f"rose {times}-fold" if factor > 1 else f"fell {times}-fold"


def _accuracy(summary: Tracked) -> Iterator[str]:
    first, last, change = summary.checkpoints[0].accuracy, summary.checkpoints[-1].accuracy, summary.accuracy_change
    if first is None or last is None or change is None:
        return
    if not change.gained + change.lost:
        yield f"Accuracy stayed at {last:.0%}."
    else:
        doubt = ", which is within noise" if change.p_value > LEVEL else ""
        yield f"Accuracy went from {first:.0%} to {last:.0%}{doubt}."


def _chat_format(summary: Tracked) -> Iterator[str]:
    first, last = summary.checkpoints[0], summary.checkpoints[-1]
    if first.plain_accuracy is None or first.accuracy is None:
        return
    if first.plain_accuracy - first.accuracy < _CLEAR_GAIN:
        meaning = "So these examples do not show that the format is what it lacks."
    else:
        how = "only" if first.plain_accuracy > (last.accuracy or 0) - _CLEAR_GAIN else "partly"
        meaning = (
            f"So it fails {how} because it does not know the chat format, and the changes since may come from learning "
            "that format rather than the task."
        )
    yield (
        f"At {first.label}, accuracy is {first.accuracy:.0%} in the chat template, and {first.plain_accuracy:.0%} on "
        f"the same examples as plain text. {meaning}"
    )


def _identical_weights(summary: Tracked) -> Iterator[str]:
    for original in summary.checkpoints:
        if copies := [each.name for each in summary.checkpoints if each.same_weights_as == original.name]:
            names = and_list([original.name, *copies])
            yield f"{names} have identical weights. If they should differ, the series is at fault."


def _similarity(summary: Tracked) -> Iterator[str]:
    first, last = summary.checkpoints[0], summary.checkpoints[-1]
    if first.likeness_to_last.value is None or last.likeness_to_itself is None:
        return
    floor = summary.floor_likeness
    yield (
        f"The first scores' similarity to the last is {_estimate(first.likeness_to_last)}. "
        f"For scale, the last checkpoint has {last.likeness_to_itself:z.2f} with itself on other examples"
        + ("." if floor is None else f", and {floor:z.2f} with its scores for unrelated inputs.")
    )


def _between_subtasks(series: Series) -> Iterator[str]:
    first, last = series.checkpoints[0], series.checkpoints[-1]
    if first.shared and last.shared and None not in (first.shared.value, last.shared.value):
        before, after = _estimate(first.shared), _estimate(last.shared)
        yield f"The likeness of scores between subtasks went from {before} to {after}."
    elif first.stability and last.stability and None not in (first.stability.value, last.stability.value):
        yield f"Stability over the subtasks went from {_estimate(first.stability)} to {_estimate(last.stability)}."


def _busiest_step(series: Series) -> Iterator[str]:
    before, after = max(pairwise(series.checkpoints), key=lambda both: len(both[1].changed))
    if after.changed and len(series.checkpoints) > 2:
        yield f"The step with most changes is from {before.label} to {after.label}: {changed_nodes(series, after)}."


def _estimate(estimate: Interval) -> str:
    if estimate.low is None or estimate.high is None:
        return f"{estimate.value:z.2f}"
    form = "z.3f" if estimate.high - estimate.low < 0.02 else "z.2f"
    return f"{estimate.value:{form}} (95%: {estimate.low:{form}} to {estimate.high:{form}})"
