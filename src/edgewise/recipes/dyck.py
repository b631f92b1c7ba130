"""The Dyck post's models and claims. Each claim has the post's figures in brackets, and the rule by which it is judged.

Two models are added to the post's, one with varying periods and one with distances withheld.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from edgewise.formation.languages import Dyck
from edgewise.recipes.claims import by_seed, falls, in_every_seed, is_highest, judge, tally
from edgewise.store.formation import DyckReproduction, FollowUps, Outcome, SweptModel, TrainingSummary
from edgewise.store.summaries import Claim, StoredTable
from edgewise.text import beside

POST_STEPS = 5000
MAIN = "Dyck-2, 3 heads"
HEAD_COUNTS = (2, 3, 4, 5, 6)
DEPTHS = (8, 16, 32)
_GAP_WINDOW = 500  # steps
_SWEEP = {"steps": 8000, "checkpoints": (100, 300, 1000, 3000, 5000)}

GROUPS: dict[str, dict[str, Any]] = {
    MAIN: {},
    "Dyck-2, 2 heads": {"heads": 2, "steps": 20_000},
    "Dyck-3, 3 heads": {"k": 3},
    "Dyck-1, 2 heads": {"k": 1, "heads": 2},
    "Dyck-1, 3 heads": {"k": 1},
    "induction, one period": {"language": "induction"},
    "induction, periods 8-32": {"language": "induction", "periods": range(8, 33)},
    "distances 9-15 withheld": {"withhold_distances": range(9, 16)},
    **{f"sweep, {heads} heads": {"heads": heads, **_SWEEP} for heads in HEAD_COUNTS},
    **{f"sweep, m = {m}": {"m": m, "context": 6 * m, **_SWEEP} for m in DEPTHS},
}
"""Each is trained with several seeds, with these changes to the defaults of `TrainingOptions`."""

QUICK: dict[str, Any] = {"steps": 300, "batch_size": 32, "checkpoints": (0, 100), "n": 10}


NEAR_ZERO = 0.005
"""The largest gap that the post calls near zero. Once, for two heads, it calls 0.0047 not converged."""
INERT = 0.01
"""A layer whose ablation costs less loss than this does nothing."""
FLIP = -0.3
"""A copying score below this is strongly negative: the head turns an open bracket into its closing one."""
_PROBES = "a probe's R² before training, and after each trained layer"


def folder_name(group: str, seed: int) -> str:
    return re.sub(r"\W+", "-", f"{group.lower()} seed {seed}")


class Seeds:
    """One model as several seeds trained it, at the last checkpoint up to `step`. An array's first axis is the seed."""

    def __init__(self, summaries: Sequence[TrainingSummary], step: float = math.inf) -> None:
        self.summaries = summaries
        self.checkpoints = [[c for c in summary.checkpoints if c.step <= step][-1] for summary in summaries]

    def at(self, step: int) -> "Seeds":
        return Seeds(self.summaries, step)

    @property
    def gap(self) -> np.ndarray:
        """The median over the last 500 steps, since the gap wavers under a constant learning rate."""
        curves = zip(self.summaries, self.checkpoints, strict=True)
        return np.array([median(p.gap for p in s.curve if c.step - _GAP_WINDOW < p.step <= c.step) for s, c in curves])

    def figure(self, name: str) -> np.ndarray:
        return np.array([getattr(checkpoint, name) for checkpoint in self.checkpoints], dtype=float)

    def layers(self, name: str) -> np.ndarray:
        """[seed, layer]"""
        return np.array([getattr(checkpoint.layers, name) for checkpoint in self.checkpoints], dtype=float)

    def heads(self, score: str) -> np.ndarray:
        """[seed, layer, head]"""
        return np.array([checkpoint.heads[score] for checkpoint in self.checkpoints], dtype=float)

    def recovery(self, place: str) -> np.ndarray:
        """[seed, layer, position] for the `stream`, and [seed, layer, head] at the `swap` or the `prediction`."""
        results = [summary.patching for summary in self.summaries if summary.patching]
        return np.array([(r.stream if place == "stream" else r.heads[place]).recovery for r in results], dtype=float)


def judged(models: Mapping[str, Seeds], arguments: dict[str, Any]) -> DyckReproduction:
    about_models, caveats = list(model_claims(models)), []
    if arguments["quick"] or "training_steps" in arguments:
        about_models = [judge(claim.claim, claim.measured) for claim in about_models]
        caveats.append("These are not the post's budgets, so no claim about a trained model is judged.")
    claims = [*language_claims(), *about_models]
    return DyckReproduction(
        command="reproduce",
        title="Circuit formation in Dyck-(k, m)",
        arguments=arguments,
        claims=claims,
        findings=[tally(claims), *caveats, *beside("outcomes", *_beyond_the_post(models))],
        tables=[_heads_table(models[MAIN]), _width_table(models["Dyck-2, 2 heads"], models[MAIN])],
        models=[
            SweptModel.of(summary, folder_name(group, summary.arguments["seed"]), group)
            for group, seeds in models.items()
            for summary in seeds.summaries
        ],
    )


def _heads_table(seeds: Seeds) -> StoredTable:
    scores = ("bracket_match", "bracket_match_predicting", "type_match", "previous_token", "copying")
    figures = np.stack([*map(seeds.heads, scores), seeds.recovery("swap"), seeds.recovery("prediction")], -1)
    rows = [
        [str(seeds.summaries[i].arguments["seed"]), f"a{layer}.h{head}", *(f"{x:.2f}" for x in figures[i, layer, head])]
        for i, layer, head in np.ndindex(figures.shape[:3])
    ]
    columns = ["bracket-match", "predicting", "type-match", "previous token", "copying", "at swap", "at prediction"]
    caption = "The last two columns are the shares of the logit difference that patching a head recovers."
    return StoredTable(title=f"The heads of {MAIN}", caption=caption, columns=["seed", "head", *columns], rows=rows)


def _width_table(two_heads: Seeds, three_heads: Seeds) -> StoredTable:
    early = [two_heads.at(POST_STEPS)] * (two_heads.checkpoints[0].step > POST_STEPS)
    rows = [
        [
            f"{seeds.summaries[0].arguments['heads']} heads, {seeds.checkpoints[0].step:,} steps",
            by_seed(seeds.gap),
            by_seed(seeds.layers("depth_correlation")[:, 0]),
            by_seed(seeds.heads("copying")[:, 1]),
            by_seed(seeds.heads("type_match")[:, 1].max(1)),
        ]
        for seeds in (*early, two_heads, three_heads)
    ]
    columns = ["model", "median gap", "depth correlation", "copying in layer 1", "highest type-match"]
    caption = f"The median is over the last {_GAP_WINDOW} steps, here and in the claims. Semicolons part the seeds."
    return StoredTable(title="Two heads against three", caption=caption, columns=columns, rows=rows)


def _beyond_the_post(models: Mapping[str, Seeds]) -> Iterator[str]:
    for group in "induction, one period", "induction, periods 8-32":
        yield (
            f"{group.capitalize()}: the highest induction scores in layers 0 and 1 are "
            f"{by_seed(models[group].heads('induction').max(2))}, and the accuracy under unseen periods is "
            f"{by_seed(models[group].figure('accuracy_at_other_periods'))}."
        )
    for group in MAIN, "distances 9-15 withheld":
        last = models[group].checkpoints
        yield (
            f"{group.capitalize()}: at distances 9-15 the closing bracket's accuracy is "
            f"{by_seed(checkpoint.subtasks['distance 9-15'].accuracy for checkpoint in last)}, and stability by "
            f"distance is {by_seed(checkpoint.stability['distance'].value for checkpoint in last)}."
        )


def language_claims() -> Iterator[Claim]:
    entropies, shares = [Dyck(k, 8, 64).entropy() for k in (1, 2, 3)], Dyck(1, 8, 64).depth_shares()[[0, 8]].tolist()
    for claim, exact, post in (
        ("The floors are 0.595, 0.961 and 1.176 for k = 1, 2, 3.", entropies, [0.595, 0.961, 1.176]),
        ("0.103 of positions are at depth 0, and 0.041 at depth 8.", shares, [0.103, 0.041]),
    ):
        measured = f"exactly (rule: within {NEAR_ZERO}): {', '.join(f'{x:.5f}' for x in exact)}"
        yield judge(claim, measured, holds=np.allclose(exact, post, rtol=0, atol=NEAR_ZERO), fails=True)


def model_claims(models: Mapping[str, Seeds]) -> Iterator[Claim]:
    yield from _shortcuts(models["induction, one period"], models["Dyck-1, 2 heads"], models["Dyck-1, 3 heads"])
    yield from _two_stages(models[MAIN], models["Dyck-3, 3 heads"])
    yield from _patching(models[MAIN])
    yield from _readout_head(models[MAIN])
    yield from _width(models[MAIN], models["Dyck-2, 2 heads"])
    yield from _follow_ups(models[MAIN])
    yield from _head_sweep({heads: models[f"sweep, {heads} heads"] for heads in HEAD_COUNTS})
    yield from _depth_sweep({m: models[f"sweep, m = {m}"] for m in DEPTHS})


def _shortcuts(induction: Seeds, two_heads: Seeds, three_heads: Seeds) -> Iterator[Claim]:
    yield _reaches_entropy("Repeated tokens are learnt (gap 0).", induction)
    yield _layer_1_is_inert("Repeated tokens are solved by layer 0 alone.", induction)
    yield _reaches_entropy("Dyck-1, 2 heads: the model reaches the floor (−0.0007).", two_heads)
    yield _layer_1_is_inert("Dyck-1: layer 1 is inert.", two_heads)

    claim = "Dyck-1: every bracket-match score is below 0.05, and every previous-token score below 0.04."
    match, previous = (two_heads.heads(score).max((1, 2)) for score in ("bracket_match", "previous_token"))
    yield in_every_seed(claim, "the highest of each", np.c_[match, previous], (match < 0.05) & (previous < 0.04))

    claim, copying = "Dyck-1: layer 0 flips brackets (copying −1.06, −0.74).", two_heads.heads("copying")[:, 0]
    yield in_every_seed(claim, f"copying in layer 0 (rule: all < {FLIP})", copying, copying.max(1) < FLIP)

    claim = "Dyck-1: the first component does not follow depth (0.029, 0.044)."
    r = two_heads.layers("depth_correlation")
    yield in_every_seed(claim, "after layers 0 and 1 (rule: both < 0.2)", r, r.max(1) < 0.2)

    what, r2 = f"{_PROBES} (rule: neither gains 0.1)", _probes(two_heads)
    yield in_every_seed("Dyck-1 is solved without tracking depth.", what, r2, r2.max(1) < r2[:, 0] + 0.1)

    claim = "Dyck-1, 3 heads: the model has not converged at 5,000 steps (0.033)."
    yield in_every_seed(claim, f"median gap (rule: > {NEAR_ZERO})", three_heads.gap, three_heads.gap > NEAR_ZERO)
    yield _layer_1_is_inert("Dyck-1, 3 heads: it has the same solution, with layer 1 inert.", three_heads)


def _two_stages(dyck_2: Seeds, dyck_3: Seeds) -> Iterator[Claim]:
    yield _reaches_entropy("Dyck-2, 3 heads: the model reaches the floor (0.0003).", dyck_2)
    yield _reaches_entropy("Dyck-3: the model reaches the floor (0.0034).", dyck_3)
    what, cost = f"loss from ablating it (rule: ≥ {INERT})", np.r_[_layer_1_cost(dyck_2), _layer_1_cost(dyck_3)]
    yield in_every_seed("Dyck-2 and Dyck-3 use layer 1.", what, cost, cost >= INERT)

    for claim, seeds in (
        ("Dyck-2: the first component follows depth after layer 0 only (0.747, 0.060).", dyck_2),
        ("Dyck-3: likewise (0.656, 0.060).", dyck_3),
    ):
        r = seeds.layers("depth_correlation")
        yield in_every_seed(claim, "after layers 0 and 1 (rule: ≥ 0.6, < 0.2)", r, (r[:, 0] >= 0.6) & (r[:, 1] < 0.2))
    what, r2 = f"{_PROBES} (rule: layer 0 gains 0.1)", _probes(dyck_2)
    yield in_every_seed("Dyck-2: layer 0 builds a linear code of depth.", what, r2, r2[:, 1] >= r2[:, 0] + 0.1)

    claim, match = "Dyck-2: layer 1 matches types more than layer 0 (0.31, 0.49).", dyck_2.heads("type_match").max(2)
    yield in_every_seed(claim, "the highest type-match in layers 0 and 1", match, match[:, 1] > match[:, 0])
    yield _one_head_flips("Dyck-2: one head of layer 1 holds the flip (copying 0.02, 0.07, −0.91).", dyck_2)

    claim, copying = "Dyck-3: the flip is spread over layer 1 (−0.42, −0.15, −0.35).", dyck_3.heads("copying")[:, 1]
    what = f"copying in layer 1 (rule: the sum is < {FLIP}, and the lowest under ⅔ of the total size)"
    yield in_every_seed(claim, what, copying, (copying.sum(1) < FLIP) & ~_is_concentrated(copying))

    claim = "Type-match falls from Dyck-2 to Dyck-3 (0.49, 0.28)."
    yield is_highest(claim, "the highest in layer 1", match[:, 1], dyck_3.heads("type_match")[:, 1].max(1))


def _patching(dyck_2: Seeds) -> Iterator[Claim]:
    claim = "Swapping the bracket reverses the logit difference (±7.32)."
    runs = np.array([[s.patching.clean, s.patching.corrupted] for s in dyck_2.summaries if s.patching])
    yield in_every_seed(claim, "clean and corrupted", runs, (runs[:, 0] > 0) & (runs[:, 1] < 0))

    stream = dyck_2.recovery("stream")[:, 1]
    prediction, swap, elsewhere = stream[:, -1], stream[:, 0], abs(stream[:, 1:-1]).max(1)
    yield in_every_seed(
        "Layer 1 reads the type at the prediction (0.85), a little at the swap (0.20), and nowhere else.",
        "recovery there, there, and the most elsewhere (rule: ≥ 0.5, from 0.05 to 0.5, < 0.1)",
        np.c_[prediction, swap, elsewhere],
        (prediction >= 0.5) & (swap >= 0.05) & (swap < 0.5) & (elsewhere < 0.1),
    )
    for layer, post, least in (1, "1.02", 0.9), (0, "0.79", 0.5):
        claim = f"At the prediction, one head of layer {layer} recovers most of the difference ({post})."
        heads = dyck_2.recovery("prediction")[:, layer]
        yield in_every_seed(claim, f"each head's recovery (rule: one ≥ {least})", heads, heads.max(1) >= least)

    claim, heads = "At the swap, heads of layer 0 recover much of it (0.28, 0.43, 0.02).", dyck_2.recovery("swap")[:, 0]
    yield in_every_seed(claim, "each head's recovery (rule: ≥ 0.5 together)", heads, heads.sum(1) >= 0.5)


def _readout_head(dyck_2: Seeds) -> Iterator[Claim]:
    """The readout head is the head of layer 1 that recovers the most at the prediction."""
    recovery = dyck_2.recovery("prediction")[:, 1]
    is_readout = np.arange(recovery.shape[1]) == recovery.argmax(1)[:, None]

    def below_others(claim: str, what: str, score: str, of_others: Callable[..., np.ndarray]) -> Claim:
        scores = dyck_2.heads(score)[:, 1]
        readout, others = scores[is_readout], of_others(scores[~is_readout].reshape(len(scores), -1), axis=1)
        return in_every_seed(claim, what, np.c_[readout, others], readout < others)

    for score, post in ("copying", "−0.91"), ("type_match", "0.37 against 0.49"):
        claim = f"The head of layer 1 that recovers the most has its lowest {score.replace('_', '-')} score ({post})."
        yield below_others(claim, "its score, and the lowest of the others'", score, np.min)
    claim = "Attention would have picked the wrong head (bracket-match 0.001 against 0.070)."
    yield below_others(claim, "its bracket-match, and the highest of the others'", "bracket_match", np.max)
    claim = "That is so too where the bracket is predicted, which the post does not measure."
    what = "its bracket-match, predicting, and the highest of the others'"
    yield below_others(claim, what, "bracket_match_predicting", np.max)


def _width(three_heads: Seeds, two_heads: Seeds) -> Iterator[Claim]:
    early = two_heads.at(POST_STEPS)
    claim = "At 5,000 steps, 2 heads are further from the floor than 3 (0.0047, 0.0003)."
    yield is_highest(claim, "median gap", early.gap, three_heads.gap)
    claim = "2 heads come nearer the floor from 5,000 to 20,000 steps (0.0047, 0.0010)."
    yield falls(claim, "median gap", early.gap, two_heads.gap)
    yield _reaches_entropy("At 20,000 steps, 2 heads reach the floor (0.0010).", two_heads)
    claim = "The depth correlation is higher with 3 heads than with 2 (0.747, 0.385)."
    yield is_highest(claim, "after layer 0", _correlation(three_heads), _correlation(two_heads))
    claim = "With 2 heads it falls from 5,000 to 20,000 steps (0.611, 0.385)."
    yield falls(claim, "after layer 0", _correlation(early), _correlation(two_heads))
    yield _one_head_flips("With 2 heads too, one holds the flip (−0.26, −1.32).", two_heads)


def _follow_ups(dyck_2: Seeds) -> Iterator[Claim]:
    runs = [summary.follow_ups for summary in dyck_2.summaries if summary.follow_ups]
    what = "layer 1's bracket-match as a share of the intact model's, and the least under 19 controls"
    for control, claim in (
        ("random", "Ablating the depth component lowers bracket-match (0.068 to 0.064, 0.055 to 0.042)."),
        ("same_size", "It does so more than a random change of the same size."),
    ):
        shares = np.array([_depth_ablation(run, control) for run in runs])
        yield in_every_seed(claim, what, shares, shares[:, 0] < np.minimum(shares[:, 1], 1))

    for score, claim, least in (
        ("bracket_match", "Without positions, bracket-match rises (0.068 to 0.102, 0.055 to 0.113).", 1),
        ("type_match", "Without positions, type-match falls only modestly (0.50 to 0.36).", 0.5),
    ):
        what = f"layer 1's as a share of the intact model's, and the share that even attention has (rule: ≥ {least})"
        even = [summary.even_scores[score] * summary.arguments["heads"] for summary in dyck_2.summaries]
        intact, zeroed = np.array([[_total(run.intact, score), _total(run.no_positions, score)] for run in runs]).T
        yield in_every_seed(claim, what, np.c_[zeroed / intact, even / intact], zeroed / intact >= least)

    claim = "So matching goes by content more than by position."
    what = "accuracy beyond distance 1, with positions and without (rule: half its margin over chance is left)"
    accuracy = np.array([[run.intact.accuracy, run.no_positions.accuracy] for run in runs], dtype=float)
    yield in_every_seed(claim, what, accuracy, accuracy[:, 1] - 0.5 >= (accuracy[:, 0] - 0.5) / 2)


def _head_sweep(models: Mapping[int, Seeds]) -> Iterator[Claim]:
    claim = "The readout is most concentrated at 3 heads (0.80, against 0.66, 0.56, 0.58, 0.55 at 2, 4, 5, 6)."
    concentration = {heads: seeds.figure("readout_concentration") for heads, seeds in models.items()}
    yield is_highest(claim, "in that order", concentration.pop(3), *concentration.values())
    claim = "The depth correlation falls from 2 heads to 6 (0.70, 0.43)."
    yield is_highest(claim, "after layer 0", _correlation(models[2]), _correlation(models[6]))

    claim = "At every head count, most seeds reach the floor (14 of 15)."
    reached = [seeds.gap <= NEAR_ZERO for seeds in models.values()]
    counts = ", ".join(f"{r.sum()} of {len(r)}" for r in reached)
    measured = f"seeds with a median gap ≤ {NEAR_ZERO}, at 2 to 6 heads: {counts}"
    yield judge(claim, measured, holds=all(r.mean() > 0.5 for r in reached), fails=True)


def _depth_sweep(models: Mapping[int, Seeds]) -> Iterator[Claim]:
    claim = "The depth correlation is higher at m = 8 than at 16 and 32 (0.74, 0.57, 0.56)."
    yield is_highest(claim, "after layer 0", *map(_correlation, models.values()))
    for (m, seeds), post in zip(models.items(), ("−0.001", "0.001", "0.005"), strict=True):
        yield _reaches_entropy(f"At m = {m} the model reaches the floor ({post}).", seeds)


def _reaches_entropy(claim: str, seeds: Seeds) -> Claim:
    return in_every_seed(claim, f"median gap (rule: ≤ {NEAR_ZERO})", seeds.gap, seeds.gap <= NEAR_ZERO)


def _layer_1_is_inert(claim: str, seeds: Seeds) -> Claim:
    cost = _layer_1_cost(seeds)
    return in_every_seed(claim, f"loss from ablating layer 1 (rule: < {INERT})", cost, cost < INERT)


def _one_head_flips(claim: str, seeds: Seeds) -> Claim:
    what, copying = f"copying in layer 1 (rule: one < {FLIP}, and ⅔ of the total size)", seeds.heads("copying")[:, 1]
    return in_every_seed(claim, what, copying, (copying.min(1) < FLIP) & _is_concentrated(copying))


def _is_concentrated(copying: np.ndarray) -> np.ndarray:
    return -copying.min(1) >= 2 / 3 * abs(copying).sum(1)


def _layer_1_cost(seeds: Seeds) -> np.ndarray:
    return seeds.layers("ablation_cost")[:, 1]


def _correlation(seeds: Seeds) -> np.ndarray:
    return seeds.layers("depth_correlation")[:, 0]


def _probes(seeds: Seeds) -> np.ndarray:
    """The best R² before training comes first, since even an untrained layer's average of the brackets shows depth."""
    return np.c_[seeds.at(0).layers("depth_probe").max(1), seeds.layers("depth_probe")]


def _depth_ablation(run: FollowUps, control: str) -> np.ndarray:
    """Bracket-match without the first component, and its least under any control, as shares of the intact model's."""
    ablation = run.depth_directions["component"]
    least = min(_total(outcome, "bracket_match") for outcome in getattr(ablation, control))
    return np.array([_total(ablation.ablated, "bracket_match"), least]) / _total(run.intact, "bracket_match")


def _total(outcome: Outcome, score: str) -> float:
    """The sum of an attention score over layer 1's heads."""
    return sum(getattr(outcome, score))
