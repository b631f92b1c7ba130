"""The attention that is fused on CUDA, here on the CPU."""

import pytest
import torch
from torch.nn import functional

from edgewise.models.decoder import kernels
from edgewise.models.decoder.packing import PackedBatch
from tests import tiny
from tests.computations import METHODS

pytestmark = pytest.mark.unchecked_shapes

KERNEL = functional.scaled_dot_product_attention


@pytest.fixture
def fuse(monkeypatch):
    """Turns fusing on, with the given kernel. Gives the list that the queries of its calls are added to."""

    def start(kernel=KERNEL):
        calls = []
        monkeypatch.setattr(kernels, "_FUSED", {("cpu", x) for x in (torch.float64, torch.bfloat16, torch.float16)})
        monkeypatch.setattr(
            functional, "scaled_dot_product_attention", lambda q, *x, **named: calls.append(q) or kernel(q, *x, **named)
        )
        kernels._passes_trial.cache_clear()
        return calls

    yield start
    kernels._passes_trial.cache_clear()


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_every_computation_is_the_same_when_fused_and_takes_no_gradient_through_the_kernel(fuse, family):
    model = tiny.model(family).transformer
    chosen = [METHODS[name] for name in ("fisher", "exact", "circuits", "knockouts", "generation")]
    expected, calls = [each(model) for each in chosen], fuse()
    for computation, right in zip(chosen, expected, strict=True):
        before = len(calls)
        torch.testing.assert_close(computation(model), right, rtol=1e-9, atol=1e-12)
        assert len(calls) > before + 3
    assert not any(q.requires_grad for q in calls)


def test_a_soft_cap_is_never_fused(fuse):
    model, calls = tiny.model("gemma2").transformer, fuse()
    METHODS["generation"](model)
    assert not calls


def test_a_long_start_that_rows_share_is_not_copied_into_each(fuse):
    model = tiny.model("gpt2").transformer
    cache, calls = model.prefill([tuple(range(2, 40))] * 2), fuse()
    model.extend_cache(PackedBatch([(5,), (6,)], [38, 38], cache, [1, 1], model.device))
    assert not calls


def in_16_bits(q, k, v, attn_mask, scale):
    return (q @ k.mT * scale + attn_mask).softmax(-1) @ v


FAULTS = {
    "scores in 16 bits": in_16_bits,
    "no mask": lambda *given, attn_mask, scale: KERNEL(*given, scale=scale),
    "one row's mask": lambda *given, attn_mask, scale: KERNEL(*given, attn_mask=attn_mask[:1], scale=scale),
    "its own scale": lambda *given, attn_mask, scale: KERNEL(*given, attn_mask=attn_mask),
    "NaN": lambda *given, **named: KERNEL(*given, **named) * torch.nan,
}


@pytest.mark.parametrize("d_head", [8, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_trial_passes_the_kernel_and_no_faulty_one(fuse, dtype, d_head):
    for name, kernel in {"right": KERNEL, **FAULTS}.items():
        fuse(kernel)
        assert kernels.is_fused(torch.zeros(d_head, dtype=dtype), [], 1, 1) == (name == "right"), name


def test_a_kernel_that_fails_its_trial_changes_nothing(fuse):
    model = tiny.model("gemma3", "bfloat16").transformer
    right = METHODS["circuits"](model)
    fuse(FAULTS["no mask"])
    assert torch.equal(METHODS["circuits"](model), right)
