"""What a training run, a sweep and activation patching found, in plain sentences."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from edgewise.stats.findings import counted
from edgewise.stats.plain import Json

ALIKE = 0.8
"""A circuit counts as formed from the checkpoint after which its likeness to the last stays above this."""


def training_findings(summary: Json) -> Iterator[str]:
    last, target = summary["checkpoints"][-1], summary["arguments"]["target_gap"]
    yield (
        f"After {counted(last['step'], 'step', 'steps')} the gap is {last['gap']:.4f} ± {last['gap_error']:.4f} nats, "
        f"above a floor of {summary['floor']:.5f}. The loss less the floor, which has label noise, is "
        f"{summary['loss_minus_floor']:+.4f}."
    )
    if summary["reached"] is None:
        yield f"The gap never fell to {target:g}, so this model has not learnt all of its language."
    else:
        yield f"The gap first fell to {target:g} by step {summary['reached']:,}."
    for step in summary["strayed"]:
        yield (
            f"The checkpoint at step {step:,} was added later, and its training took another course than that of the "
            "ones after it, as it can on another device, number of threads or version. Read it as another seed's."
        )
    yield from (_dyck if summary["arguments"]["language"] == "dyck" else _induction)(last, summary)
    costs = ", ".join(f"{cost:.3f} for layer {i}" for i, cost in enumerate(last["layers"]["ablation_cost"]))
    yield f"Ablating a whole layer raises the loss by {costs}."
    unlike = [i for i, point in enumerate(summary["checkpoints"]) if (point["likeness"] or 0) < ALIKE]
    if unlike and unlike[-1] + 2 < len(summary["checkpoints"]):
        step = summary["checkpoints"][unlike[-1] + 1]["step"]
        yield f"From step {step:,} on, the circuit ranks its edges as the last one does, to ρ ≥ {ALIKE}."
    for by, own in last["stability"].items():
        if own["low"] is not None and own["ceiling"] is not None:
            yield (
                f"Stability by {by} is {own['value']:.2f} (95%: {own['low']:.2f} to {own['high']:.2f}), "
                f"with a noise ceiling of {own['ceiling']:.2f}."
            )
    if (unseen := last["withheld"]) and unseen["other_accuracy"] is not None:
        yield (
            f"The likeliest closing bracket is right at {unseen['accuracy']:.1%} of the withheld positions, and at "
            f"{unseen['other_accuracy']:.1%} of the others."
        )
        if unseen["similarity"]["value"] is not None:
            yield f"The withheld subtasks' circuits are like the others' to ρ = {unseen['similarity']['value']:.2f}."
    if summary["patching"]:
        yield from patching_findings(summary["patching"])
    yield "This is one seed, and seeds can differ in their circuits. `--seed 0,1,2` trains several, in a new folder."


def sweep_findings(models: Sequence[Json]) -> Iterator[str]:
    target = models[0]["arguments"]["target_gap"]
    arrived = sum(model["reached"] is not None for model in models)
    yield f"{arrived} of the {len(models)} models reached a gap of {target:g}."
    for group, members in groupby(models, lambda model: model["group"]):
        seeds = list(members)
        gaps = [model["gap"] for model in seeds]
        reached = sum(model["reached"] is not None for model in seeds)
        yield (
            f"{group}: {reached} of {counted(len(seeds), 'seed', 'seeds')} "
            f"reached a gap of {target:g}, and {sum(gap <= target for gap in gaps)} ended there. "
            f"At the end: {', '.join(f'{gap:.4f}' for gap in gaps)}."
        )
    if strayed := [model["folder"] for model in models if model["strayed"]]:
        yield f"Checkpoints that were added later took another course in {', '.join(strayed)}. See each one's report."


def patching_findings(found: Json) -> Iterator[str]:
    difference, error = found["clean"] - found["corrupted"], found["difference_error"]
    yield (
        f"Over {counted(found['n'], 'pair', 'pairs')}, the metric is {found['clean']:.3g} on the clean prompts and "
        f"{found['corrupted']:.3g} on the corrupted ones."
    )
    if abs(difference) <= 2 * (error or 0):
        yield "That difference is within its noise, so recoveries, which are shares of it, mean little."
        return
    for place, heads in found["heads"].items():
        layer, head = best(heads["recovery"])
        spread = "" if heads["error"][layer][head] is None else f" ± {100 * heads['error'][layer][head]:.0f}"
        yield (
            f"Patched at the {place}, a{layer}.h{head} recovers the most: "
            f"{100 * heads['recovery'][layer][head]:.0f}{spread}% of the difference."
        )


def best(scores: Sequence[Sequence[float]]) -> tuple[int, int]:
    """The layer and number of the head with the highest score."""
    return divmod(int(np.argmax(scores)), len(scores[0]))


def _dyck(last: Json, summary: Json) -> Iterator[str]:
    heads, layers = last["heads"], last["layers"]
    if summary["arguments"]["k"] > 1:
        yield f"The likeliest closing bracket is the right one at {last['accuracy']:.1%} of positions."
    layer, head = best(np.negative(heads["copying"]).tolist())
    yield (
        f"The lowest copying score is a{layer}.h{head}'s, {heads['copying'][layer][head]:.2f}. Its attention on the "
        f"matching open bracket is {heads['bracket_match_predicting'][layer][head]:.2f} where the closing one is "
        f"predicted, and {heads['bracket_match'][layer][head]:.2f} at the closing one itself."
    )
    correlation, probe = layers["depth_correlation"][0], layers["depth_probe"][0]
    if correlation is not None and probe is not None:
        first = summary["checkpoints"][0]
        untrained = "" if first["step"] else f" (before training, {first['layers']['depth_probe'][0]:.2f})"
        yield (
            f"After layer 0, depth correlates with the first principal component at {correlation:.2f}, "
            f"and a linear probe reads it with R² = {probe:.2f}{untrained}."
        )


def _induction(last: Json, summary: Json) -> Iterator[str]:
    layer, head = best(last["heads"]["induction"])
    yield f"The highest induction score is a{layer}.h{head}'s, {last['heads']['induction'][layer][head]:.2f}."
    others = last.get("accuracy_at_other_periods")
    elsewhere = "" if others is None else f", and at {others:.0%} under periods that it never saw"
    yield f"The model is right at {last['accuracy']:.0%} of repeated tokens{elsewhere}."
