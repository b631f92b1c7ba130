"""Stored runs hold digests of their models, so these values must never change."""

import pytest
import torch
import transformers
from torch import nn

from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.variants import adopt

# The starts of the fingerprint and the checksum, as the hand-written forward pass of version 0.1.0 gave them.
DIGESTS = {
    "gpt2": ("f53db60d7dbdb5c2", "ee867b588382cff3"),
    "pythia": ("e53d24a937016c8d", "248f26de10b709ea"),
    "neox-serial": ("7d1187b6289a698e", "82f6c5e2bd2fa16e"),
    "phi": ("abe340eb7ac9ed28", "0cceb729eb4f2f93"),
    "llama": ("930feac4cb375d1c", "7c886757d1d8a8de"),
    "llama3": ("170e65e1a92025ef", "306edeae7b9da343"),
    "mistral": ("e83313ef14c64a52", "f4efebdea48e4c43"),
    "qwen2": ("bdf470684288e384", "c3491e368e361ba3"),
    "qwen3": ("8a490f14db017a55", "7f54400e08238b66"),
    "gemma2": ("6e3d28bd101738de", "242572745b5d0c67"),
    "gemma3": ("08362335d387d9e2", "2a2b3440bc1d3ddc"),
    "attention-only": ("b01136e646d08ccd", "faaeabbec1f6781a"),
    "no-norm": ("a669782fcc1e7bac", "b06ed18d9d7b57ec"),
    "vision": ("ef252a54791d8a5c", "a95c830d9cb90777"),
    "dyck": ("ae6df02ce04bc579", "5182812e873f4b11"),
}


def gemma_3_with_vision():
    text = tiny.hugging_face("gemma3", final_logit_softcapping=None).config
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data.fill_(0.5)
    return adopt(tiny.randomised(model))


@pytest.mark.parametrize("name", DIGESTS)
def test_a_model_of_the_first_families_keeps_its_digests(name):
    others = {"vision": gemma_3_with_vision, "dyck": lambda: load_model("edgewise/dyck-2")}
    model = others[name]() if name in others else tiny.model(name, "float32")
    assert (model.fingerprint[:16], model.checksum[:16]) == DIGESTS[name]


def test_asking_for_hidden_states_does_not_change_the_digest():
    model = tiny.hugging_face("llama")
    model(torch.tensor([[3, 4]]), output_hidden_states=True)
    assert adopt(model).fingerprint[:16] == DIGESTS["llama"][0]


def scaling(factor):
    return lambda module, args, output: factor * output


def test_a_hook_that_is_added_changed_or_moved_changes_the_digest():
    model, digests = tiny.hugging_face("llama"), []
    rarely = [lambda _, x, y: y.clamp(max=1e3), lambda _, x, y: y.clamp(max=2e3)]  # neither acts on a typical input
    for layer, hook in (1, scaling(0.8)), (1, scaling(0.8)), (1, scaling(0.7)), (2, scaling(0.8)), *enumerate(rarely):
        with model.model.layers[max(layer, 1)].mlp.register_forward_hook(hook):
            digests.append(adopt(model).fingerprint)
    assert digests[0] == digests[1] and len({*digests, adopt(model).fingerprint}) == 6
    assert adopt(model).fingerprint[:16] == DIGESTS["llama"][0]


def test_a_replaced_module_changes_the_digest():
    digests = {DIGESTS["llama"][0]}
    for function in nn.Tanh(), nn.ReLU():
        model = tiny.hugging_face("llama")
        mlp = model.model.layers[1].mlp
        mlp.up_proj = nn.Sequential(mlp.up_proj, function)
        digests.add(adopt(model).fingerprint[:16])
    assert len(digests) == 3
