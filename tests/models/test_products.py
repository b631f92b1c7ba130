"""The choice between PyTorch's two kernels for a matrix product on a CPU."""

import pytest
import torch
from torch.nn import functional

from edgewise.models import products
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.computations import METHODS

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.fixture
def rows_given(monkeypatch):
    """oneDNN wins, at any size. This is the number of rows of each product that it is given."""
    tiny.model("gpt2"), tiny.model("llama")  # these are cached, and so must be made without it
    given, kernel = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(products, "is_onednn_faster", lambda threads: True)
    monkeypatch.setattr(products, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda x, *others: given.append(len(x)) or kernel(x, *others)
    )
    return given


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("shape", [(8, 24), (3, 7, 24), (1, 150, 24), (24,), (0, 24)])
@pytest.mark.parametrize("weight", [noise(40, 24), noise(24, 40).T, noise(40, 48)[:, ::2]], ids=["rows", "T", "gaps"])
def test_a_product_and_its_gradient_are_those_in_float64(rows_given, shape, weight):
    def with_gradient(linear, x, weight, bias):
        y = linear(x.requires_grad_(), weight, bias).clamp_(max=3)  # some models work in place
        return y, torch.autograd.grad(y.square().sum(), x)[0]

    arguments = noise(*shape), weight, noise(80)[::2]
    found = with_gradient(products.linear, *arguments)
    right = with_gradient(functional.linear, *(x.detach().double() for x in arguments))
    torch.testing.assert_close(found, right, check_dtype=False, atol=2e-4, rtol=1e-5)
    assert len(rows_given) == (2 if len(shape) > 1 and shape[0] and 1 in weight.stride() else 0)


def test_a_weight_that_needs_a_gradient_gets_one(rows_given):
    x, weight = noise(8, 24), noise(40, 24).requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(products.linear(x, weight).sum(), weight)[0][0], x.sum(0))


def test_few_shapes_are_compiled(rows_given):
    for rows in range(4, 513, 3):
        products.linear(torch.ones(rows, 2), torch.ones(2, 2))
        assert rows <= rows_given[-1] <= max(rows + 7, 1.125 * rows)
    assert len(set(rows_given)) == 32


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_scores_stay_and_the_users_model_is_unchanged(rows_given, family):
    source = tiny.hugging_face(family)
    before = list(map(type, source.modules()))
    model = load_model(source, tiny.tokenizer(), dtype="float32").transformer
    rows_given.clear()
    found = METHODS["eap-ig"](model).double()
    assert len(rows_given) > 50 and list(map(type, source.modules())) == before
    rows_given.clear()
    right = METHODS["eap-ig"](tiny.model(family).transformer)
    assert not rows_given and (found - right).norm() / right.norm() < 1e-5


def test_pytorchs_own_switch_keeps_its_default(rows_given, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    products.linear(noise(8, 24), noise(40, 24))
    assert not rows_given


def test_under_autocast_the_product_is_pytorchs_own():
    x, weight = noise(8, 400), noise(300, 400)
    products.is_onednn_faster.cache_clear()
    with torch.autocast("cpu"):
        torch.testing.assert_close(products.linear(x, weight), functional.linear(x, weight), atol=0, rtol=0)


def test_a_tiny_model_needs_no_trial(monkeypatch):
    monkeypatch.setattr(products, "is_onednn_faster", pytest.fail)
    assert load_model(tiny.hugging_face("gpt2"), tiny.tokenizer(), dtype="float32").transformer.dtype == torch.float32


@pytest.mark.parametrize(
    ("default", "onednn", "is_faster"),
    [
        ([2.2], [1], True),
        ([1], [1.8], False),
        ([1.2], [1], False),
        ([9, 9, 1], [1], False),
        ([2], [1.5] * 9 + [1], True),
    ],
    ids=["faster", "slower", "within the margin", "the default is disturbed", "oneDNN is disturbed for long"],
)
def test_the_choice_needs_a_margin_and_ignores_disturbed_rounds(monkeypatch, default, onednn, is_faster):
    def seconds(product, *_):
        times = default if product is functional.linear else onednn
        return times.pop(0) if len(times) > 1 else times[0]

    monkeypatch.setattr(products, "_seconds", seconds)
    state = torch.get_rng_state()
    assert products.is_onednn_faster.__wrapped__(2) == is_faster
    assert torch.equal(torch.get_rng_state(), state)


def test_a_kernel_with_other_results_is_never_chosen(monkeypatch):
    monkeypatch.setattr(products, "_seconds", lambda product, *_: 9 if product is functional.linear else 1)
    monkeypatch.setattr(products, "_by_onednn", lambda x, weight: functional.linear(x.bfloat16().float(), weight))
    assert not products.is_onednn_faster.__wrapped__(1)
