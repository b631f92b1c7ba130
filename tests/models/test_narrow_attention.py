"""Attention in 16 bits, where a key's bias is far larger than the differences between keys."""

import pytest
import torch

from edgewise.models.decoder.packing import PackedBatch
from edgewise.models.loading.language_model import load_model
from tests import tiny

ROW = tuple(range(40, 52))


@torch.no_grad()
def with_large_biases():
    """In Qwen2 they lie in the dimensions that rotate most slowly, where they add the same to every key's score."""
    model = tiny.hugging_face("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    for layer in model.model.layers:
        for projection in layer.self_attn.q_proj, layer.self_attn.k_proj:
            projection.bias.view(-1, 8)[:, 3] = 64
            projection.weight.view(-1, 8, 24)[:, 3] = 0
    return model.bfloat16()


@pytest.mark.parametrize("cached", [0, 7])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_large_key_biases_do_not_swamp_attention(dtype, cached):
    source = with_large_biases().float()

    def logits(dtype):
        model = load_model(source, tiny.tokenizer(), dtype=dtype).transformer
        packed = PackedBatch([ROW[cached:]], [cached], model.prefill([ROW[:cached]]), [5], model.device)
        return model.logits(model.final_stream(model.embed(packed.tokens, packed), packed))

    expected = logits("float64")
    assert (logits(dtype) - expected).norm() / expected.norm() < 4 * torch.finfo(getattr(torch, dtype)).eps


def test_such_a_model_passes_the_check_on_loading_in_bfloat16():
    source = with_large_biases()
    assert load_model(source, tiny.tokenizer()).dtype == "bfloat16"
    assert source.config._attn_implementation == "eager"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_family_passes_the_check_in_16_bits(family, dtype):
    source, name = tiny.hugging_face(family).to(dtype), str(dtype).removeprefix("torch.")
    assert load_model(source, tiny.tokenizer(), dtype=name).transformer.dtype == dtype
