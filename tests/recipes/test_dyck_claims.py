"""The rules, on summaries that hold the post's own figures, and on ones that contradict them."""

from types import SimpleNamespace as Fields

from edgewise.recipes.claims import FAILED, HELD
from edgewise.recipes.dyck import DEPTHS, HEAD_COUNTS, MAIN, Seeds, language_claims, model_claims


def point(step, gap, depth=(0.5, 0.06), cost=1.0, probe=0.9, concentration=0.5, **heads):
    layers = Fields(depth_correlation=depth, depth_probe=[probe, probe], ablation_cost=[1, cost])
    return Fields(step=step, gap=gap, layers=layers, heads=heads, readout_concentration=concentration)


def seeds(*points, **more):
    every = [point(0, 1, probe=0.5), *points]
    return Seeds([Fields(checkpoints=every, curve=every, arguments={"heads": 3}, **more)] * 2)


def main(last, logits, stream, swap, prediction, ablated, control, blind):
    def outcome(bracket_match, type_match=1.35, accuracy=1.0):
        return Fields(bracket_match=[bracket_match], type_match=[type_match], accuracy=accuracy)

    component = Fields(ablated=outcome(ablated), random=[outcome(control)], same_size=[outcome(control)])
    heads = {"swap": Fields(recovery=[swap, [0, 0, 0]]), "prediction": Fields(recovery=prediction)}
    return seeds(
        last,
        even_scores={"bracket_match": 0.05, "type_match": 0.29},
        patching=Fields(clean=logits, corrupted=-logits, stream=Fields(recovery=[[1, 0, 0], stream]), heads=heads),
        follow_ups=Fields(
            intact=outcome(0.123), depth_directions={"component": component}, no_positions=outcome(*blind)
        ),
    )


def sweeps(gap, concentrations, by_heads, by_depth):
    return {
        f"sweep, {count} heads": seeds(point(8000, gap, (depth, 0), concentration=share))
        for count, share, depth in zip(HEAD_COUNTS, concentrations, by_heads, strict=True)
    } | {f"sweep, m = {m}": seeds(point(8000, gap, (depth, 0))) for m, depth in zip(DEPTHS, by_depth, strict=True)}


def test_every_claim_holds_on_the_posts_figures():
    matching = [[0.016, 0.079, 0.045], [0.070, 0.055, 0.001]]
    heads = {
        "bracket_match": matching,
        "bracket_match_predicting": matching,
        "type_match": [[0.27, 0.31, 0.28], [0.49, 0.49, 0.37]],
        "copying": [[-0.09, -0.10, -0.07], [0.02, 0.07, -0.91]],
    }
    shortcut = {"bracket_match": [[0.04]], "previous_token": [[0.03]], "copying": [[-1.06, -0.74]]}
    three = {"type_match": [[0] * 3, [0.28, 0.23, 0.20]], "copying": [[0] * 3, [-0.42, -0.15, -0.35]]}
    groups = {
        "induction, one period": seeds(point(5000, 0, cost=0)),
        "Dyck-1, 2 heads": seeds(point(5000, 0, (0.029, 0.044), cost=0, probe=0.5, **shortcut)),
        "Dyck-1, 3 heads": seeds(point(5000, 0.033, cost=0)),
        "Dyck-3, 3 heads": seeds(point(5000, 0.0034, (0.656, 0.06), **three)),
        "Dyck-2, 2 heads": seeds(
            point(5000, 0.0047, (0.611, 0)), point(20_000, 0.001, (0.385, 0), copying=[[0, 0], [-0.26, -1.32]])
        ),
        MAIN: main(
            point(5000, 0.0003, (0.747, 0.06), **heads),
            logits=7.32,
            stream=[0.2, 0, 0.85],
            swap=[0.28, 0.43, 0.02],
            prediction=[[0.79, -0.02, 0.03], [-0.01, -0.02, 1.02]],
            ablated=0.106,
            control=0.123,
            blind=(0.215, 1.0, 0.9),
        ),
    } | sweeps(0.001, (0.66, 0.8, 0.56, 0.58, 0.55), (0.7, 0.65, 0.54, 0.4, 0.43), (0.74, 0.57, 0.56))
    assert [claim for claim in [*language_claims(), *model_claims(groups)] if claim.verdict != HELD] == []


def test_every_claim_about_a_model_can_fail():
    matching = [[0, 0, 0], [0.1, 0.1, 0.9]]
    heads = {
        "bracket_match": matching,
        "bracket_match_predicting": matching,
        "type_match": [[0.9, 0.9, 0.9], [0.1, 0.1, 0.2]],
        "copying": [[0, 0, 0], [0.1, -0.1, 1.3]],
    }
    counter = {"bracket_match": [[0.5]], "previous_token": [[0.03]], "copying": [[-1, 0.1]]}
    three = {"type_match": [[0] * 3, [0.5] * 3], "copying": [[0] * 3, [-0.01, -0.01, 0.02]]}
    groups = {
        "induction, one period": seeds(point(5000, 1)),
        "Dyck-1, 2 heads": seeds(point(5000, 0.1, (0.9, 0.9), **counter)),
        "Dyck-1, 3 heads": seeds(point(5000, 0)),
        "Dyck-3, 3 heads": seeds(point(5000, 0.1, (0.7, 0.7), cost=0, **three)),
        "Dyck-2, 2 heads": seeds(
            point(5000, 0.01, (0.3, 0)), point(20_000, 0.02, (0.4, 0), copying=[[0, 0], [0.1, 1.3]])
        ),
        MAIN: main(
            point(5000, 0.1, (0.2, 0.06), cost=0, probe=0.55, **heads),
            logits=-1,
            stream=[0, 0, 1],
            swap=[0.1, 0.1, 0.1],
            prediction=[[0.3, 0.3, 0.3], [0.3, 0.3, 0.4]],
            ablated=0.106,
            control=0.1,
            blind=(0.05, 0.5, 0.64),
        ),
    } | sweeps(0.1, (0.9, 0.8, 0.5, 0.5, 0.5), (0.4, 0.5, 0.5, 0.5, 0.7), (0.5, 0.4, 0.6))
    assert [claim for claim in model_claims(groups) if claim.verdict != FAILED] == []
