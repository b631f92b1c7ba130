"""Each command on CUDA, against the same command on the CPU."""

import pytest
import torch
from torch import nn

import edgewise
from tests import networks
from tests.commands import COMMANDS, assert_alike

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
    pytest.mark.usefixtures("visible_gpu"),
    pytest.mark.unchecked_shapes,
]


@pytest.mark.parametrize("command", COMMANDS)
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
