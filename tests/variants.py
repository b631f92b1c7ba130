"""Tiny models with adapters or quantised weights, and what the tests of loading share."""

import copy
import sys
from dataclasses import is_dataclass

import pytest
import torch
import transformers

import edgewise
from edgewise.models.loading.language_model import load_model
from tests import tiny

with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)  # with it, importing bitsandbytes asks the hub for a kernel
    import bitsandbytes  # noqa: F401
    import peft

METHODS = {
    "eap": {"metric": "logit-diff"},
    "eap-ig": {"steps": 2},
    "fisher": {"probes": 1},
    "exact": {"edges": ["input->a0.h1<q>", "a0.h0->a1.h3<k>", "m0->a1.h1<v>", "a1.h2->m1", "a1.h0->logits"]},
}
QUANTISATIONS = {
    "int8": {"load_in_8bit": True},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
}
WIDE = {"layers": 2, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
"""bitsandbytes quantises blocks of 64 weights."""


def adopt(model, **options):
    return load_model(model, tiny.tokenizer(), **options)


def study(model, method="eap-ig", **options):
    settings = {"digits": 1, "n": 2, "accuracy_n": 0, "progress": False} | METHODS[method] | options
    return edgewise.circuit("addition", model, tokenizer=tiny.tokenizer(), method=method, **settings)


def scores(model, method="eap-ig", **options):
    return study(model, method, **options).circuit().scores


def assert_same_scores(model, twin, method="eap-ig", tolerance=1e-3):
    ours, theirs = scores(model, method), scores(twin, method)
    assert ours.index.equals(theirs.index)
    assert (ours - theirs).abs().max() < tolerance * theirs.abs().max()


def adapted(model, config=None, seed=1):
    """With an adapter whose weights are all random, so that it changes the model."""
    adapted = peft.get_peft_model(model, config or peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.5))
    generator = torch.Generator().manual_seed(seed)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.copy_(0.1 * torch.randn(weight.shape, generator=generator) + (weight.data == 1).all())
    return adapted.eval()


def quantised(folder, kind, family="llama"):
    tiny.hugging_face(family, **WIDE).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(**QUANTISATIONS[kind])
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def snapshot(x):
    """All that can be reached from a model, as plain values that can be compared."""
    if isinstance(x, torch.Tensor):
        data = x.data.flatten().contiguous().view(torch.uint8).numpy().tobytes()
        attributes = {name: value for name, value in vars(x).items() if name != "module"}
        return type(x), x.dtype, x.shape, x.data_ptr(), data, x.requires_grad, x.grad is None, snapshot(attributes)
    if isinstance(x, dict):
        return {key: snapshot(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return list(map(snapshot, x))
    if isinstance(x, torch.nn.Module) or is_dataclass(x) or type(x).__name__ == "QuantState":
        return type(x), snapshot(dict(vars(x)))
    return copy.copy(x) if isinstance(x, set) else x
