"""The product that picks heads on CUDA, run on the CPU against `index_select` and the plain scores."""

import pytest
import torch

from edgewise.models.decoder import heads as selection
from tests import tiny
from tests.computations import METHODS


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_product_gives_the_very_values_and_their_gradient(monkeypatch, dtype):
    monkeypatch.setattr(selection, "_BY_PRODUCT", ("cpu",))
    x = torch.randn(2, 5, 4, 3, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
    found, right = selection.Selection([2, 0, 2, 2], x.device)(x), x[..., [2, 0, 2, 2], :]
    assert torch.equal(found, right)
    weights = torch.arange(right.numel()).view_as(right).to(dtype) % 7
    assert torch.equal(*(torch.autograd.grad(each, x, weights)[0] for each in (found, right)))


@pytest.mark.parametrize("family", ["pythia", "llama3", "gemma2"])
@pytest.mark.parametrize("method", ["eap-ig", "exact"])
def test_the_scores_are_the_same_by_the_product(monkeypatch, family, method):
    model = tiny.model(family).transformer
    right = METHODS[method](model)
    monkeypatch.setattr(selection, "_BY_PRODUCT", ("cpu",))
    torch.testing.assert_close(METHODS[method](model), right, rtol=1e-9, atol=1e-12)
