"""Each command on CUDA, against the same command on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

import edgewise
from tests import networks, tiny

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
    pytest.mark.usefixtures("visible_gpu"),
    pytest.mark.unchecked_shapes,
]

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


def assert_alike(found, right, limit=1e-5):
    """Scores are stored in float32, whatever they were computed in."""
    for ours, theirs in zip(found, right, strict=True):
        ours, theirs = (np.asarray(x, float) for x in (ours, theirs))
        assert np.linalg.norm(ours - theirs) < limit * np.linalg.norm(theirs)


@pytest.mark.parametrize("command", [stability, positions, evaluate, prune, discover, track, intervene])
def test_a_command_on_a_language_model(saved, command):
    assert_alike(*(command(saved("llama"), device=device, dtype="float64") for device in ("cuda", "cpu")))


@pytest.mark.parametrize("method", ["eap-ig", "fisher", "exact"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "bert", "vit"])
def test_a_classifier(name, method):
    model, _, _, clean, corrupted = networks.case(name)
    options = {"method": method, "metric": "kl"}
    assert_alike(*([edgewise.attribute(model, clean, corrupted, device=d, **options).scores] for d in ("cuda", "cpu")))


def test_a_study_of_a_cnn_in_float32_that_is_wide_enough_for_tensor_cores():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers = nn.Conv2d(3, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
        model, inputs = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3)), torch.randn(24, 3, 32, 32)

    def study(**place):
        run = edgewise.circuit((inputs, torch.arange(24) % 3), model, metric="logit-diff", progress=False, **place)
        return run.circuit().scores, edgewise.evaluate(run, top=1000, random=0, progress=False, **place)["faithfulness"]

    assert_alike(study(device="cuda"), study(device="cpu", dtype="float64"), 1e-4)
