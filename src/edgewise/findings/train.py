"""What a training run or a sweep shows, in plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from edgewise.findings.circuit import highest_head, patching_findings
from edgewise.findings.track import appearances, when_it_formed
from edgewise.stats.series import Series
from edgewise.store.formation import CheckpointSummary, SweptModel, Training
from edgewise.text import and_list, beside, counted

_LEAST_COST = 0.001  # in nats, of ablating a head that matters
_MOST_GROUPS = 3  # of a sweep, that each get a leading finding


def training_findings(summary: Training, series: Series) -> Iterator[str]:
    last = summary.checkpoints[-1]
    yield f"{when_it_formed(series, 'exact')} {_head_that_matters(last)}"
    yield from _convergence_findings(summary)
    yield from _dyck_findings(summary) if summary.arguments["language"] == "dyck" else _induction_findings(last)
    costs = ", ".join(f"{cost:.3f} for layer {i}" for i, cost in enumerate(last.layers.ablation_cost))
    yield from beside("layers", f"Ablating a whole layer raises the loss by {costs}.")
    yield from appearances(series)
    if series.settled:
        yield from beside(
            "Checkpoints",
            "By default `track` goes by Fisher scores, which can settle at another step. With "
            f"`--method exact --n {summary.arguments['n']}` it has the scores of this page.",
        )
    yield from beside("subtasks", *_stability_findings(last))
    yield from _withheld_findings(last)
    if summary.patching:
        yield from beside("patched-heads", *patching_findings(summary.patching))
    yield "This is one seed, and seeds can differ in their circuits. `--seed 0,1,2` trains several, in a new folder."


def sweep_findings(models: Sequence[SweptModel], target: float) -> Iterator[str]:
    reached = Counter(model.group for model in models if model.reached is not None)
    groups = {group: list(members) for group, members in groupby(models, lambda model: model.group)}
    best = min(models, key=lambda model: model.gap)
    yield (
        f"{reached.total()} of the {len(models)} models came within {target:g} nats of the least possible loss. The "
        f"lowest gap at the end is {best.gap:.4f}, for {best.group} with seed {best.arguments['seed']}."
    )
    each_group = [
        f"{group}: {reached[group]} of {counted(len(seeds), 'seed')} "
        f"reached a gap of {target:g}, and {sum(seed.gap <= target for seed in seeds)} ended there. "
        f"At the end: {', '.join(f'{seed.gap:.4f}' for seed in seeds)}."
        for group, seeds in groups.items()
    ]
    yield from each_group if len(groups) <= _MOST_GROUPS else beside("The models", *each_group)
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
    course = (
        f"It never fell to {target:g}, so this model has not learnt all of its language. Its circuit may yet change."
        if summary.reached is None
        else f"It first fell to {target:g} by step {summary.reached:,}."
    )
    yield (
        f"After {counted(last.step, 'step', 'steps')} the gap is {last.gap:.4f} ± {last.gap_error:.4f} nats: that is "
        f"how far the loss is above the least possible, {summary.floor:.5f}. {course}"
    )
    if steps := [f"{step:,}" for step in summary.strayed or ()]:
        yield (
            f"What was added later, at step {and_list(steps)}, took another course in training than the checkpoints "
            "after it, as it can on another device, number of threads or version. Read it as another seed's."
        )


def _dyck_findings(summary: Training) -> Iterator[str]:
    first, last = summary.checkpoints[0], summary.checkpoints[-1]
    if summary.arguments["k"] > 1:
        yield f"The likeliest closing bracket is the right one at {last.accuracy:.1%} of positions."
    layer, head = highest_head(-np.array(last.heads["copying"], dtype=float))
    scores = {name: values[layer][head] for name, values in last.heads.items()}
    yield from beside(
        "head-scores",
        f"The lowest copying score is a{layer}.h{head}'s, {scores['copying']:.2f}. Its attention on the "
        f"matching open bracket is {scores['bracket_match_predicting']:.2f} where the closing one is "
        f"predicted, and {scores['bracket_match']:.2f} at the closing one itself.",
    )
    assert last.layers.depth_correlation and last.layers.depth_probe and first.layers.depth_probe
    correlation, probe = last.layers.depth_correlation[0], last.layers.depth_probe[0]
    if correlation is not None and probe is not None:
        untrained = "" if first.step else f" (before training, {first.layers.depth_probe[0]:.2f})"
        yield from beside(
            "layers",
            f"After layer 0, depth correlates with the first principal component at {correlation:.2f}, "
            f"and a linear probe reads it with R² = {probe:.2f}{untrained}.",
        )


def _induction_findings(last: CheckpointSummary) -> Iterator[str]:
    layer, head = highest_head(np.array(last.heads["induction"], dtype=float))
    yield f"The highest induction score is a{layer}.h{head}'s, {last.heads['induction'][layer][head]:.2f}."
    unseen = last.accuracy_at_other_periods
    elsewhere = "" if unseen is None else f", and at {unseen:.0%} under periods that it never saw"
    yield f"The model is right at {last.accuracy:.0%} of repeated tokens{elsewhere}."


def _stability_findings(last: CheckpointSummary) -> Iterator[str]:
    for by, stability in last.stability.items():
        if stability.low is not None and stability.ceiling is not None:
            yield (
                f"Stability by {by} is {stability.value:.2f} (95%: {stability.low:.2f} to {stability.high:.2f}), "
                f"with a noise ceiling of {stability.ceiling:.2f}."
            )


def _withheld_findings(last: CheckpointSummary) -> Iterator[str]:
    withheld = last.withheld
    if withheld and withheld.other_accuracy is not None:
        yield (
            f"The likeliest closing bracket is right at {withheld.accuracy:.1%} of the withheld positions, and at "
            f"{withheld.other_accuracy:.1%} of the others."
        )
        if (similarity := withheld.similarity.value) is not None:
            yield from beside("withheld", f"The similarity of the withheld subtasks to the others is {similarity:.2f}.")
