"""What a series of checkpoints shows, in plain sentences: those of `track`, and then those of `train`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from edgewise.circuits.graph import Graph
from edgewise.findings.circuit import highest_head, patching_findings
from edgewise.stats.estimates import LEVEL, Interval
from edgewise.stats.series import FORMED, LARGEST_FACTOR, MARGIN, NodeChange, Series
from edgewise.store.formation import CheckpointSummary, SweptModel, Tracked, Training
from edgewise.text import and_list, counted, listed

_NAMED = 3
_MOST_APPEARANCES = 6
_CLEAR_GAIN = 0.25  # in accuracy
_LEAST_COST = 0.001  # in nats, of ablating a head that matters


def track_findings(summary: Tracked) -> Iterator[str]:
    first, last = summary.checkpoints[0], summary.checkpoints[-1]
    yield " ".join([_what_changed(summary), *_accuracy(summary)])
    yield from _chat_format(summary)
    yield from _identical_weights(summary)
    yield from _directions(summary.overall.nodes, summary.graph)
    yield from _likeness(summary)
    if len(summary.checkpoints) > 2:
        yield from [when_it_formed(summary)] if summary.formed is not None else ()
        yield from _busiest_step(summary)
    yield from appearances(summary)
    if summary.overall.scale and not 1 / MARGIN < summary.overall.scale < MARGIN:
        yield (
            f"The scores as a whole {_moved(summary.overall.scale)}, going by the median node. Each node's change is "
            "measured beyond that."
        )
    if first.shared and last.shared and None not in (first.shared.value, last.shared.value):
        yield (
            f"The likeness of scores between subtasks went from {_estimate(first.shared)} to {_estimate(last.shared)}. "
            "Two samples of one subtask have 1, and unrelated inputs have 0."
        )
    elif first.stability and last.stability and None not in (first.stability.value, last.stability.value):
        yield f"Stability over the subtasks went from {_estimate(first.stability)} to {_estimate(last.stability)}."
    if summary.blocks > 1:
        yield (
            f"Every checkpoint was scored on the same {counted(summary.n, 'example')}. A node is scored as a whole. "
            f"It is named only if its score surely changed by a factor of over {MARGIN:g}, and the "
            f"chance of naming any wrongly is at most {LEVEL:.0%} in each comparison. A larger `--n` finds more."
        )


def when_it_formed(series: Series) -> str:
    points, formed = series.checkpoints, series.formed
    if len(points) == 1:
        return "One checkpoint cannot show when the scores settled."
    if points[0].likeness_to_last.corrected.high is None:
        return "The scores are too noisy to say when they settled. Give a larger `--n`."
    if formed is None:
        return f"The scores as a whole cannot be told from what they were at {points[0].label}."
    if formed >= len(points) - 1:
        return f"The scores had not settled by {points[-2].label}: they still changed from there to {points[-1].label}."
    return (
        f"The scores had settled by {points[formed].label}: from there on they are at least {FORMED:.0%} of the way "
        "from the first checkpoint's to the last's."
    )


def appearances(series: Series) -> Iterator[str]:
    """When the largest nodes of the last checkpoint got there."""
    largest = [(node.appears, node.node) for node in series.important if node.appears is not None][:_MOST_APPEARANCES]
    if not any(appears for appears, _ in largest):
        if largest and len(series.checkpoints) > 1:
            yield f"The largest nodes at the end matter from the start: {and_list([node for _, node in largest])}."
        return
    parts = [
        f"{and_list([node for _, node in group])} from {series.checkpoints[at].label if at else 'the start'}"
        for at, group in groupby(sorted(largest, key=lambda each: each[0]), lambda each: each[0])
    ]
    yield f"The largest nodes at the end have at least half of their final share of the scores: {'; '.join(parts)}."


def _what_changed(series: Series) -> str:
    span = f"From {series.checkpoints[0].label} to {series.checkpoints[-1].label}"
    if series.blocks < 2:
        return "The examples fill only one block, so no change can be told from noise. Give more examples."
    if changes := series.overall.nodes:
        return f"{span}, {len(changes):,} of the {len(series.nodes):,} nodes changed beyond noise. {_largest(changes)}"
    on_the_way = any(point.changed for point in series.checkpoints)
    return f"{span}, no node changed beyond noise{', although some did on the way' if on_the_way else ''}."


def _largest(changes: Sequence[NodeChange]) -> str:
    first, *others = changes[:_NAMED]
    then = [f"{change.node} {_moved(change.factor.value)}" for change in others]
    largest = (
        f"The largest change is in {first.node}, whose score {_moved(first.factor.value)} against the median node's."
    )
    return f"{largest} Next, {and_list(then)}." if then else largest


def _directions(changes: Sequence[NodeChange], graph: Graph) -> Iterator[str]:
    """Many changes are easier to take in as two groups."""
    if len(changes) <= _NAMED:
        return
    for verb, rose in ("fell", False), ("rose", True):
        if group := [change for change in changes if ((change.factor.value or 0) > 1) == rose]:
            before, after = sum(change.before for change in group), sum(change.after for change in group)
            yield (
                f"{counted(len(group), 'node')} {verb}, from {before:.1%} of all the scores to {after:.1%}."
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
    return f" By their scores, they lie mostly in {f'layer {low}' if low == high else f'layers {low} to {high}'}."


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


def _likeness(summary: Tracked) -> Iterator[str]:
    first, last = summary.checkpoints[0], summary.checkpoints[-1]
    if first.likeness_to_last.value is None or last.likeness_to_itself is None:
        return
    floor = summary.floor_likeness
    yield (
        f"Over all edges, the first scores' likeness to the last is ρ = {_estimate(first.likeness_to_last)}. "
        f"For scale, the last checkpoint has {last.likeness_to_itself:z.2f} with itself on other examples"
        + ("." if floor is None else f", and {floor:z.2f} with its scores for unrelated inputs.")
    )


def _busiest_step(series: Series) -> Iterator[str]:
    before, after = max(pairwise(series.checkpoints), key=lambda both: len(both[1].changed))
    if after.changed:
        yield f"The step at which most nodes changed is from {before.label} to {after.label}: {listed(after.changed)}."


def _estimate(estimate: Interval) -> str:
    if estimate.low is None or estimate.high is None:
        return f"{estimate.value:z.2f}"
    form = "z.3f" if estimate.high - estimate.low < 0.02 else "z.2f"
    return f"{estimate.value:{form}} (95%: {estimate.low:{form}} to {estimate.high:{form}})"


def training_findings(summary: Training, series: Series) -> Iterator[str]:
    last = summary.checkpoints[-1]
    yield f"{when_it_formed(series)} {_head_that_matters(last)}"
    yield from _convergence_findings(summary)
    yield from _dyck_findings(summary) if summary.arguments["language"] == "dyck" else _induction_findings(last)
    costs = ", ".join(f"{cost:.3f} for layer {i}" for i, cost in enumerate(last.layers.ablation_cost))
    yield f"Ablating a whole layer raises the loss by {costs}."
    yield from appearances(series)
    yield from _circuit_findings(summary.checkpoints)
    if summary.patching:
        yield from patching_findings(summary.patching)
    yield "This is one seed, and seeds can differ in their circuits. `--seed 0,1,2` trains several, in a new folder."


def sweep_findings(models: Sequence[SweptModel], target: float) -> Iterator[str]:
    reached = Counter(model.group for model in models if model.reached is not None)
    yield f"{reached.total()} of the {len(models)} models reached a gap of {target:g}."
    for group, members in groupby(models, lambda model: model.group):
        seeds = list(members)
        yield (
            f"{group}: {reached[group]} of {counted(len(seeds), 'seed')} "
            f"reached a gap of {target:g}, and {sum(seed.gap <= target for seed in seeds)} ended there. "
            f"At the end: {', '.join(f'{seed.gap:.4f}' for seed in seeds)}."
        )
    if strayed := [model.folder for model in models if model.strayed]:
        yield f"Checkpoints that were added later took another course in {', '.join(strayed)}. See each one's report."


def _head_that_matters(last: CheckpointSummary) -> str:
    """Heads can stand in for each other, so the second costliest is given too."""
    costs = np.array(last.heads["ablation_cost"], dtype=float)
    (layer, head), *others = sorted(np.ndindex(costs.shape), key=lambda place: -costs[place])
    if not costs[layer, head] >= _LEAST_COST:
        return f"No head matters yet: ablating any one of them raises the loss by under {_LEAST_COST} nats."
    second = "".join(f", against {costs[i, j]:.3f} for the next, a{i}.h{j}" for i, j in others[:1])
    return (
        f"The head that matters most is a{layer}.h{head} (head {head} of layer {layer}): ablating it raises the loss "
        f"by {costs[layer, head]:.3f} nats{second}."
    )


def _convergence_findings(summary: Training) -> Iterator[str]:
    last, target = summary.checkpoints[-1], summary.arguments["target_gap"]
    yield (
        f"After {counted(last.step, 'step', 'steps')} the gap is {last.gap:.4f} ± {last.gap_error:.4f} nats. That is "
        f"how far the model's expected loss is above the least that its language allows, {summary.floor:.5f}."
    )
    if summary.reached is None:
        yield (
            f"The gap never fell to {target:g}, so this model has not learnt all of its language. Its circuit may yet "
            "change."
        )
    else:
        yield f"The gap first fell to {target:g} by step {summary.reached:,}."
    for step in summary.strayed or ():
        yield (
            f"The checkpoint at step {step:,} was added later, and its training took another course than that of the "
            "ones after it, as it can on another device, number of threads or version. Read it as another seed's."
        )


def _dyck_findings(summary: Training) -> Iterator[str]:
    first, last = summary.checkpoints[0], summary.checkpoints[-1]
    if summary.arguments["k"] > 1:
        yield f"The likeliest closing bracket is the right one at {last.accuracy:.1%} of positions."
    layer, head = highest_head(-np.array(last.heads["copying"], dtype=float))
    scores = {name: values[layer][head] for name, values in last.heads.items()}
    yield (
        f"The lowest copying score is a{layer}.h{head}'s, {scores['copying']:.2f}. Its attention on the "
        f"matching open bracket is {scores['bracket_match_predicting']:.2f} where the closing one is "
        f"predicted, and {scores['bracket_match']:.2f} at the closing one itself."
    )
    assert last.layers.depth_correlation and last.layers.depth_probe and first.layers.depth_probe
    correlation, probe = last.layers.depth_correlation[0], last.layers.depth_probe[0]
    if correlation is not None and probe is not None:
        untrained = "" if first.step else f" (before training, {first.layers.depth_probe[0]:.2f})"
        yield (
            f"After layer 0, depth correlates with the first principal component at {correlation:.2f}, "
            f"and a linear probe reads it with R² = {probe:.2f}{untrained}."
        )


def _induction_findings(last: CheckpointSummary) -> Iterator[str]:
    layer, head = highest_head(np.array(last.heads["induction"], dtype=float))
    yield f"The highest induction score is a{layer}.h{head}'s, {last.heads['induction'][layer][head]:.2f}."
    unseen = last.accuracy_at_other_periods
    elsewhere = "" if unseen is None else f", and at {unseen:.0%} under periods that it never saw"
    yield f"The model is right at {last.accuracy:.0%} of repeated tokens{elsewhere}."


def _circuit_findings(checkpoints: Sequence[CheckpointSummary]) -> Iterator[str]:
    for by, stability in checkpoints[-1].stability.items():
        if stability.low is not None and stability.ceiling is not None:
            yield (
                f"Stability by {by} is {stability.value:.2f} (95%: {stability.low:.2f} to {stability.high:.2f}), "
                f"with a noise ceiling of {stability.ceiling:.2f}."
            )
    withheld = checkpoints[-1].withheld
    if withheld and withheld.other_accuracy is not None:
        yield (
            f"The likeliest closing bracket is right at {withheld.accuracy:.1%} of the withheld positions, and at "
            f"{withheld.other_accuracy:.1%} of the others."
        )
        if withheld.similarity.value is not None:
            yield f"The withheld subtasks' scores are like the others' to ρ = {withheld.similarity.value:.2f}."
