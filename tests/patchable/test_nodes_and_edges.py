"""Interventions equal plain hooks on the Hugging Face model."""

from contextlib import ExitStack

import pytest
import torch

import edgewise
from edgewise import EdgewiseError
from tests import tiny, twin
from tests.patchable.hooks import PROMPT, SOURCE, both, tokens_of

MODULES = {
    "gpt2": ("transformer.h.{}.attn.c_proj", "transformer.h.{}.mlp"),
    "pythia": ("gpt_neox.layers.{}.attention.dense", "gpt_neox.layers.{}.mlp"),
    "llama": ("model.layers.{}.self_attn.o_proj", "model.layers.{}.mlp"),
}


@torch.no_grad()
def hooked(family, tokens, other):
    """Head 0.1 is zeroed, head 2.0 is tripled, MLP 1 is halved, and head 1.2 and MLP 0 are patched from `other`."""
    model, (out, mlp), kept = both(family)[0], MODULES[family], {}

    def run(tokens, heads, mlps):
        def on_head(layer, head, change):
            def hook(module, args):
                x = args[0].unflatten(-1, (4, -1)).clone()
                x[:, :, head] = change(x[:, :, head])
                return x.flatten(-2)

            return model.get_submodule(out.format(layer)).register_forward_pre_hook(hook)

        with ExitStack() as hooks:
            for (layer, head), change in heads.items():
                hooks.enter_context(on_head(layer, head, change))
            for layer, change in mlps.items():
                module = model.get_submodule(mlp.format(layer))
                hooks.enter_context(module.register_forward_hook(lambda _, __, y, change=change: change(y)))
            return model(torch.tensor([tokens]), use_cache=False).logits[0]

    run(other, {(1, 2): lambda x: kept.setdefault("head", x)}, {0: lambda y: kept.setdefault("mlp", y)})
    heads = {(0, 1): lambda x: 0 * x, (2, 0): lambda x: 3 * x, (1, 2): lambda _: kept["head"]}
    return run(tokens, heads, {0: lambda _: kept["mlp"], 1: lambda y: y / 2})


CHANGES = {"ablate": "a0.h1", "scale": {"2.0": 3, "m1": 0.5}, "patch": ["a1.h2", "m0"], "source": SOURCE}


@pytest.mark.parametrize("family", MODULES)
def test_nodes_equal_plain_hooks(family):
    (source, model), tokens, other = both(family), tokens_of(PROMPT), tokens_of(SOURCE)
    torch.testing.assert_close(model.logits(PROMPT, **CHANGES), hooked(family, tokens, other), atol=2e-5, rtol=0)
    torch.testing.assert_close(model.logits(PROMPT), source(torch.tensor([tokens])).logits[0], atol=2e-5, rtol=0)
    reply = []
    for _ in range(4):
        reply.append(int(hooked(family, tokens + reply, other + reply)[-1].argmax()))
    assert model.generate(PROMPT, 4, **CHANGES) == tiny.tokenizer().decode(reply) != model.generate(PROMPT, 4)


@pytest.mark.parametrize(
    ("family", "node", "path"),
    [
        ("mamba", "s1", "backbone.layers.1.mixer"),
        ("mixtral", "m1", "model.layers.1.mlp"),
        ("deepseek_v3", "a1", "model.layers.1.self_attn.o_proj"),
    ],
)
@torch.no_grad()
def test_a_mixer_experts_and_whole_attention_equal_a_plain_hook(family, node, path):
    source, model = both(family)
    with source.get_submodule(path).register_forward_hook(lambda _, __, y: -2 * y):
        expected = source(torch.tensor([tokens_of(PROMPT)]), use_cache=False).logits[0]
    torch.testing.assert_close(model.logits(PROMPT, scale={node: -2}), expected, atol=2e-5, rtol=0)
    assert (model.logits(PROMPT) - expected).abs().max() > 1e-2


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_edges_and_circuits_equal_slow(family):
    source, model = both(family)
    clean, other = (twin.embed(source, tokens_of(text)) for text in (PROMPT, SOURCE))
    donated = twin.run(source, other)[1]
    zeros = {name: 0 * output for name, output in donated.items()}
    edges = ["input->a0.h1<v>", "a0.h1->a1.h3<k>", "input->m0", "m0->a2.h0<q>", "m0->logits", "a2.h0->logits"]
    for changes, ablated, is_ablated, amount in [
        ({"ablate": edges}, zeros, edges.__contains__, 1),
        ({"scale": dict.fromkeys(edges, 1.5)}, zeros, edges.__contains__, -0.5),
        ({"patch": edges, "source": SOURCE}, donated, edges.__contains__, 1),
        ({"keep": edges}, zeros, lambda edge: edge not in edges, 1),
        ({"keep": edges, "source": SOURCE}, donated, lambda edge: edge not in edges, 1),
    ]:
        expected = twin.run(source, clean, ablated, is_ablated, amount)[0].float()
        torch.testing.assert_close(model.logits(PROMPT, **changes), expected, atol=5e-5, rtol=0)


def test_generation_stops_at_the_context():
    model = edgewise.PatchableModel(tiny.hugging_face("gpt2", n_positions=24), tokenizer=tiny.tokenizer())
    assert model.generate("a" * 21, 50) == model.generate("a" * 21, 3) != model.generate("a" * 21, 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ablate": "a9.h0"}, "not a node"),
        ({"ablate": "logits"}, "no edge out"),
        ({"scale": {"logits": 2}}, "no edge out"),
        ({"ablate": [1.1]}, "is not text"),
        ({"patch": "m0"}, "needs a `source`"),
        ({"ablate": "m0", "source": SOURCE}, "used only by"),
        ({"patch": "m0", "source": "a" * 3000}, "past the model's context"),
        ({"patch": "m0", "source": [SOURCE]}, "one string"),
        ({"scale": ["m0"]}, "maps names to factors"),
        ({"scale": {"m0": float("inf")}}, "finite number"),
    ],
)
def test_what_cannot_be_done_is_named(changes, cause):
    with pytest.raises(EdgewiseError, match=cause):
        both("gpt2")[1].logits(PROMPT, **changes)
