import sys

import pytest
import torch
from torch import nn

import edgewise
from edgewise import EdgewiseError
from tests import tiny
from tests.variants import (
    METHODS,
    QUANTISATIONS,
    WIDE,
    adapted,
    adopt,
    assert_same_scores,
    bitsandbytes,
    quantised,
    scores,
    snapshot,
    study,
)

pytestmark = pytest.mark.unchecked_shapes


def plain_twin(model):
    """The same weights in plain layers, read from the library's own forward pass. In training it rounds no input."""
    twin = tiny.hugging_face("llama", **WIDE)
    for path, layer in model.train().named_modules():
        if type(layer).__module__.startswith("bitsandbytes"):
            twin.get_submodule(path).weight.data = (layer(torch.eye(layer.in_features)) - layer.bias).T.detach().clone()
    return twin


@pytest.mark.parametrize(("kind", "method"), [("fp4", "eap"), *((k, m) for k in ("int8", "nf4") for m in METHODS)])
def test_quantised_weights_score_as_plain_layers_with_their_values(tmp_path, kind, method):
    assert_same_scores(quantised(tmp_path, kind), plain_twin(quantised(tmp_path, kind)), method)


def test_an_8_bit_copy_ranks_edges_like_the_original(tmp_path):
    ours, original = scores(quantised(tmp_path, "int8"), "fisher"), scores(tiny.hugging_face("llama", **WIDE), "fisher")
    assert 0.98 < ours.corr(original, "spearman") < 1


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_lora_on_quantised_weights_scores_as_on_their_values(tmp_path, kind):
    assert_same_scores(adapted(quantised(tmp_path, kind)), adapted(plain_twin(quantised(tmp_path, kind))))


@pytest.mark.parametrize("kind", QUANTISATIONS)
def test_a_quantised_folder_grows_and_evaluates(tmp_path, kind, capsys):
    model, folder = quantised(tmp_path / "plain", kind), tmp_path / "model"
    model.save_pretrained(folder)
    digests = {adopt(folder).fingerprint, adopt(model).fingerprint, adopt(folder, dtype="float64").fingerprint}
    assert len(digests) == 1 and adopt(tmp_path / "plain").fingerprint not in digests
    study(folder, out=tmp_path / "run")
    grown = study(folder, n=4, out=tmp_path / "run", progress=True)
    assert "already holds 2 of the 4" in " ".join("".join(capsys.readouterr()).split())
    expected = scores(model, n=4)
    assert (grown.circuit().scores - expected).abs().max() < 1e-4 * expected.abs().max()
    result = edgewise.evaluate(tmp_path / "run", 10**6, random=0, progress=False, tokenizer=tiny.tokenizer())
    assert result["faithfulness"] == pytest.approx(1, abs=1e-4)
    assert adopt(folder, random_seed=0).checksum == adopt(tmp_path / "plain", random_seed=0).checksum


def test_an_8_bit_model_is_the_same_after_its_owner_has_run_it(tmp_path):
    model = quantised(tmp_path, "int8")
    before = adopt(model)
    model(torch.tensor([[3, 4]]))
    assert adopt(model).checksum == before.checksum
    assert 1e-3 < before.kernel_error < 2e-2  # the library rounds the input to 8 bits


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_4_bit_weights_that_were_rearranged_for_a_cpu_are_read_and_left_so(tmp_path, kind):
    model = quantised(tmp_path, kind)
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data, _ = bitsandbytes.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    before = snapshot(model)
    assert_same_scores(model, quantised(tmp_path, kind), tolerance=0.05)  # rearranging rounds the scales to bfloat16
    assert snapshot(model) == before


class Int8Linear(nn.Module):
    """A quantised layer of a library that edgewise does not know."""

    def __init__(self, linear, backward):
        super().__init__()
        self.in_features, self.backward, self.bias = linear.in_features, backward, linear.bias
        self.register_buffer("codes", (linear.weight.data * 100).round().to(torch.int8))

    def forward(self, x):
        return nn.functional.linear(self.backward(x), self.codes / 100, self.bias)


def with_unknown_layer(backward):
    model = tiny.hugging_face("llama")
    attention = model.model.layers[1].self_attn
    attention.v_proj = Int8Linear(attention.v_proj, backward)
    return model


def test_a_layer_of_another_library_runs_its_own_code():
    model, twin = with_unknown_layer(lambda x: x), tiny.hugging_face("llama")
    twin.model.layers[1].self_attn.v_proj.weight.data = model.model.layers[1].self_attn.v_proj.codes / 100
    assert_same_scores(model, twin)


@pytest.mark.parametrize("backward", [torch.Tensor.detach, lambda x: (x + x.detach()) / 2])
def test_a_quantised_layer_without_a_true_gradient_is_refused(backward):
    with pytest.raises(EdgewiseError, match=r"quantised layer model\.layers\.1\.self_attn\.v_proj, a Int8Linear"):
        adopt(with_unknown_layer(backward))


def test_without_bitsandbytes_the_message_says_how_to_install_it(tmp_path, monkeypatch):
    quantised(tmp_path / "plain", "int8").save_pretrained(tmp_path / "model")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(EdgewiseError, match=r"is quantised.*`pip install bitsandbytes`"):
        adopt(tmp_path / "model")
