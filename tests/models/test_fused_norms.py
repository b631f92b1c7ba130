"""The norms that are fused on CUDA, here on the CPU."""

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from edgewise.models import copies as fused_norms
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.computations import METHODS


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    tiny.model("llama"), tiny.model("gemma3")  # these are cached, and so must be made without it
    monkeypatch.setattr(fused_norms, "_FUSING_DEVICES", ("cpu",))


def is_fused(module):
    return "forward" in vars(module)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_every_norm_is_fused_and_the_scores_stay(family, dtype):
    source = tiny.hugging_face(family)
    model = load_model(source, tiny.tokenizer(), dtype=dtype)
    norms = [each for each in model.transformer.embedder.model.modules() if "RMSNorm" in type(each).__name__]
    assert len(norms) > 6 and all(map(is_fused, norms))
    assert not any(map(is_fused, source.modules()))
    found, right = (METHODS["eap-ig"](each.transformer).double() for each in (model, tiny.model(family)))
    assert (found - right).norm() / right.norm() < {"float64": 1e-12, "float32": 1e-5, "bfloat16": 0.1}[dtype]


@pytest.mark.parametrize(
    "weights", [[50.0] * 64, [1000.0] + [0.0] * 63, [-1.0] + [0.5] * 63], ids=["large", "one", "off"]
)
@pytest.mark.parametrize(("kind", "offset"), [(Gemma3RMSNorm, 1), (LlamaRMSNorm, 0)])
def test_the_gain_is_right_in_bfloat16_whatever_its_size(kind, offset, weights):
    norm = kind(64).bfloat16().requires_grad_(False)
    norm.weight.copy_(torch.tensor(weights))
    fused_norms.fuse_norms(norm)
    assert is_fused(norm)
    assert torch.equal(norm(torch.ones(64).bfloat16()), (torch.tensor(weights) + offset).bfloat16())


class CentredRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class GatedRMSNorm(LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class OutsideRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [CentredRMSNorm, GatedRMSNorm, OutsideRMSNorm])
def test_another_kind_of_norm_is_left_alone(kind, dtype):
    norm = kind(32).to(dtype)
    fused_norms.fuse_norms(norm)
    assert not is_fused(norm)


def test_a_wider_stream_gets_the_modules_own_result():
    own, fused, x = LlamaRMSNorm(32).bfloat16(), LlamaRMSNorm(32).bfloat16(), torch.linspace(-1, 2, 32)
    fused_norms.fuse_norms(fused)
    assert is_fused(fused) and torch.equal(fused(x), own(x))
