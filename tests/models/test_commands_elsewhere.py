"""Commands on a simulated device, which fails as a GPU does on a tensor that was left on the CPU."""

import pytest
from torch import nn

from edgewise.models.loading import language_model
from tests import commands, seams
from tests.elsewhere import ELSEWHERE, simulated

pytestmark = pytest.mark.unchecked_shapes

QUICK = "intervene", "read", "explain", "neurons", "features", "patch"
"""The simulated device is slow, so the other commands are left to test_cuda_commands.py."""


@pytest.mark.parametrize("name", QUICK)
def test_a_command_gives_the_same_results(saved, monkeypatch, name):
    command, load = getattr(commands, name), language_model._saved_model

    def load_elsewhere(*arguments):
        """Hugging Face would load nothing onto this device."""
        model, notices = load(*arguments[:-1], None)
        for module in model.modules():
            for key, weight in module.named_parameters(recurse=False):
                setattr(module, key, nn.Parameter(weight.detach().to(ELSEWHERE), requires_grad=False))
        return model.to(ELSEWHERE), notices

    seams.no_digests(monkeypatch)  # they are made in other threads, which lack the device
    right = command(saved("llama"), device="cpu", dtype="float64")
    monkeypatch.setattr(language_model, "_saved_model", load_elsewhere)
    with simulated():
        found = command(saved("llama"), device=ELSEWHERE.type, dtype="float64")
    commands.assert_alike(found, right)
