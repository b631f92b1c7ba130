"""The check of MPS against the CPU. A simulated device stands in for MPS, with one kernel broken at a time."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import edgewise
from edgewise import EdgewiseError
from edgewise.formation import trainer as checkpoints
from edgewise.formation.trainer import _training_trial
from edgewise.models import devices
from edgewise.models.programs import tensors_in
from edgewise.workers.scorer import scoring_trial
from tests.elsewhere import CPU, ELSEWHERE, simulated
from tests.formation import small

pytestmark = pytest.mark.unchecked_shapes

OPTIONS = {"digits": 1, "n": 2, "steps": 2, "progress": False}


class Broken(TorchDispatchMode):
    def __init__(self, kernel, fault):
        super().__init__()
        self.kernel, self.fault = kernel, fault

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if self.kernel not in operation.__name__ or ELSEWHERE not in (x.device for x in tensors_in(args)):
            return result
        if self.fault is None:
            raise NotImplementedError(f"The operator '{self.kernel}' is not implemented for the MPS device. If you…")
        return result.mul_(self.fault)


@cache
def on_cpu(trial):
    return trial(CPU)


@pytest.fixture
def default_device(monkeypatch):
    """Each test has its own verdicts, but they share the CPU's side of a trial."""
    fault = devices._fault.__wrapped__

    def fault_of(device, trial):
        return fault(device, lambda where: on_cpu(trial) if where == CPU else trial(where))

    monkeypatch.setattr(devices, "_fault", cache(fault_of))
    monkeypatch.setattr(devices, "device_of", lambda name: CPU if name == "cpu" else ELSEWHERE)
    monkeypatch.setattr(devices, "_CHECKED", (ELSEWHERE.type,))
    monkeypatch.setattr(checkpoints, "scoring_trial", lambda _: [])  # training's trial ends with it, once more
    adamw = torch.optim.AdamW  # the simulated device has no fused kernels
    monkeypatch.setattr(torch.optim, "AdamW", lambda *arguments, fused, **options: adamw(*arguments, **options))

    @contextmanager
    def with_kernel(kernel="none", fault=None):
        with simulated(), Broken(kernel, fault):
            yield

    return with_kernel


@pytest.mark.parametrize("trial", [scoring_trial, _training_trial])
def test_a_sound_device_is_kept_even_if_it_lacks_index_copy(default_device, trial):
    state = torch.get_rng_state()
    with default_device("index_copy"):
        assert devices.checked_device(None, trial) == (ELSEWHERE, [])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("kernel", "fault", "said"),
    [
        ("index_add", None, "'index_add' is not implemented for the MPS device. The CPU"),
        ("softmax_backward", 0.0, "off the CPU's"),
        ("bmm", torch.nan, "NaN"),
    ],
)
def test_a_default_device_that_fails_gives_way_to_the_cpu_with_a_notice(default_device, saved, kernel, fault, said):
    expected = edgewise.circuit("addition", saved("llama", layers=1), device="cpu", **OPTIONS)
    with default_device(kernel, fault):
        devices.checked_device(None, scoring_trial)
    run = edgewise.circuit("addition", saved("llama", layers=1), **OPTIONS)
    assert run.circuit().scores.equals(expected.circuit().scores)
    assert run.summary["model"]["device"] == "cpu"
    assert said in run.summary["notices"][0] and "The CPU was used instead" in run.summary["notices"][0]


def test_a_device_that_was_asked_for_is_refused_if_it_fails(default_device, saved):
    folder = saved("llama", layers=1)
    with default_device("bmm", 0.5):
        for place in {"device": "mps"}, {"device_map": "auto"}:
            with pytest.raises(EdgewiseError, match=r"failed a check.*on the device cpu"):
                edgewise.circuit("addition", folder, **place, **OPTIONS)


def test_training_falls_back_too(default_device):
    with default_device("bmm", 0.5):
        devices.checked_device(None, _training_trial)
    summary = small.train(device=None, steps=2, checkpoints=[0]).summary
    assert summary["devices"] == ["cpu"]
    assert ["off the CPU's. The CPU was used instead" in notice for notice in summary["notices"]] == [True]
