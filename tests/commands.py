"""Each command on a tiny language model, as a function from where it runs to a few arrays of its results."""

import numpy as np
import torch

import edgewise
from tests import tiny
from tests.patchable.coders import TopK

SMALL = {"digits": 2, "n": 8, "shots": 1, "progress": False}


def numbers(table):
    return table.select_dtypes("number").fillna(0)


def stability(model, **place):
    run = edgewise.stability("addition", model, method="fisher", refine=4, verify=3, transfer=True, **SMALL, **place)
    return run.circuit().scores, run.shared.fillna(0), numbers(run.example_scores())


def positions(model, **place):
    return [
        numbers(
            edgewise.circuit("addition", model, method="eap-ig", positions=True, **SMALL, **place).position_scores()
        )
    ]


def evaluate(model, **place):
    run = edgewise.circuit("addition", model, method="eap-ig", **SMALL, **place)
    circuits = {"top": 150}, {"top": 10, "knockout": True}
    return [edgewise.evaluate(run, random=1, progress=False, **each, **place)["faithfulness"] for each in circuits]


def prune(model, **place):
    run = edgewise.circuit("addition", model, method="eap-ig", **SMALL, **place)
    return [edgewise.prune(run, edges=100, steps=4, seeds=1, held_out=4, progress=False, **place).mask.scores]


def discover(model, **place):
    return [edgewise.discover("addition", model, groups=2, **SMALL, **place).summary["groups"]]


def track(model, **place):
    models = [tiny.hugging_face("llama", seed) for seed in (0, 1)]
    tracked = edgewise.track("addition", models, tokenizer=tiny.tokenizer(), **SMALL, **place)
    return [tracked.summary["checkpoints"][1]["likeness_to_first"]["corrected"]["value"]]


def intervene(model, **place):
    patchable = edgewise.PatchableModel(model, **place)
    reply = patchable.generate("1 + 2 =", 4, ablate=["m0"])
    return patchable.logits("1 + 2 =", ablate=["a1.h2"]).cpu(), list(map(ord, reply))


def read(model, **place):
    patchable, change = edgewise.PatchableModel(model, **place), {"patch": ["m0.n3", "resid1"], "source": "34 + 5 ="}
    found = patchable.activations("1 + 2 =", ["a2.h1", "resid2", "m2.n*"], at=-1, add={"m1": torch.ones(24)}, **change)
    return [*(each.cpu() for each in found.values()), patchable.attention("1 + 2 =", "a2.h1", at=-1, **change)]


def explain(model, **place):
    result = edgewise.explain("12 + 3 =", model, contrast="4 + 5 =", neurons=True, progress=False, **place)
    by_default = edgewise.explain("one two three", model, progress=False, **place)
    parts = result.summary["sites"], result.summary["edges"], result.summary["neurons"], by_default.summary["sites"]
    return [[each["effect"] for each in part] for part in parts]


def neurons(model, **place):
    run = edgewise.circuit("addition", model, neurons=True, **SMALL, **place)
    knocked_out = edgewise.evaluate(run, neurons=10, knockout=True, random=1, progress=False, **place)
    described = [numbers(run.describe(name).effects) for name in ("a1.h2", "m1.n3")]
    return run.circuit().neuron_scores, knocked_out["faithfulness"], *described


def features(model, **place):
    spliced = edgewise.PatchableModel(model, **place).with_features({"resid1": TopK(24)})  # it stays on the CPU
    found = spliced.score_features("addition", **SMALL)
    return numbers(found.top(5).to_frame()), numbers(found.evaluate(top=[2]))


def patch(model, **place):
    return [edgewise.patch("addition", model, **SMALL, **place).summary["patching"]["stream"]["recovery"]]


def assert_alike(found, right, limit=1e-5):
    """Scores are stored in float32, whatever they were computed in."""
    for ours, theirs in zip(found, right, strict=True):
        ours, theirs = (np.asarray(x, float) for x in (ours, theirs))
        assert np.linalg.norm(ours - theirs) < limit * np.linalg.norm(theirs)


COMMANDS = stability, positions, evaluate, prune, discover, track, intervene, read, explain, neurons, features, patch
