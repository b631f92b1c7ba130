"""Activations, attention, and interventions at single tokens and on neurons, against plain hooks."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import edgewise
from edgewise import EdgewiseError
from tests import tiny, twin
from tests.patchable.hooks import KINDS, PROMPT, SOURCE, assert_close, both, hooked, only_at, tokens_of

pytestmark = pytest.mark.unchecked_shapes


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def vector(model, seed=0):
    return torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(seed))


def changes_and_hooks(source, other_tokens):
    """One intervention of every kind. In the mixture, m1 and m2 have four experts, and then a shared one's neurons."""
    donor, one, other = hooked(source, other_tokens)[1], vector(source), vector(source, 1)
    changes = {
        "ablate": "a0.h1, m0.n3, m2.n1",
        "scale": {"1.0": 3, "m1.n0": -2, "m1.n1": 4, "m1.n20": 2, "resid1.mid": 0.8, "input": 0.9},
        "patch": ["a1.h2", "m0.n1", "m1.n2", "m1.n3", "m1.n20", "m2.n0"],
        "add": {"resid1": one, "a1.h3": other.numpy(), "m0": other.tolist(), "m0.n22": 1.5, "a1": one},
        "source": SOURCE,
    }
    hooks = {name: lambda _, name=name: donor[name] for name in changes["patch"]}
    hooks |= dict.fromkeys(["a0.h1", "m0.n3", "m2.n1"], torch.zeros_like)
    hooks |= {name.replace("1.0", "a1.h0"): lambda x, by=by: by * x for name, by in changes["scale"].items()}
    hooks |= {name: lambda x, y=y: x + torch.as_tensor(y) for name, y in changes["add"].items()}
    return changes, hooks | {"m1.n20": lambda _: 2 * donor["m1.n20"]}


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_changed_and_read_at_chosen_tokens_equals_plain_hooks(kind):
    source, model = both(KINDS[kind])
    changes, hooks = changes_and_hooks(source, tokens_of(SOURCE))
    results = [hooked(source, tokens_of(PROMPT))[0]]
    for at, positions in (None, slice(None)), (1, [1]), ([-1, "=c"], [3, 4, 6]):
        expected, values = hooked(source, tokens_of(PROMPT), {k: only_at(positions, f) for k, f in hooks.items()})
        assert_close(model.logits(PROMPT, **changes, at=at), expected)
        assert_close(model.logits(PROMPT, **changes, at=at, last=2), expected[-2:])
        for name, ours in model.activations(PROMPT, list(values), **changes, at=at).items():
            assert_close(ours, values[name])
        assert all((expected - earlier).abs().max() > 0.01 for earlier in results)
        results.append(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_each_neuron_and_the_stream_can_be_patched_alone(kind):
    source, model = both(KINDS[kind])
    donor, plain = hooked(source, tokens_of(SOURCE))[1], model.logits(PROMPT)
    own = hooked(source, tokens_of(PROMPT))[1]
    busiest = max((f"m1.n{i}" for i in range(4)), key=lambda name: (donor[name] - own[name])[1].abs().sum())
    for name in busiest, "resid1", "resid0.mid", "a0", "input":
        expected = hooked(source, tokens_of(PROMPT), {name: only_at([1], lambda _, name=name: donor[name])})[0]
        assert_close(model.logits(PROMPT, patch=name, source=SOURCE, at="a"), expected)
        assert (expected - plain).abs().max() > 1e-3
    assert_close(*(model.logits(PROMPT, patch=name, source=SOURCE) for name in ("m0.n*", "m0")))


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_edges_at_chosen_tokens_equal_slow(family):
    source, model = both(family)
    clean, other = (twin.embed(source, tokens_of(text)) for text in (PROMPT, SOURCE))
    edges = ["input->a0.h1<v>", "a0.h1->a1.h3<k>", "input->m0", "m0->a2.h0<q>", "m0->logits", "a2.h0->logits"]
    amount = torch.tensor([0, 1, 0, 0, 0, 1, 0.0]).double()[:, None]
    expected = twin.run(source, clean, twin.run(source, other)[1], edges.__contains__, amount)[0]
    assert_close(model.logits(PROMPT, patch=edges, source=SOURCE, at=[1, -2]), expected)


@pytest.mark.parametrize("family", ["gemma2", "qwen2_moe", "gemma4_text"])
def test_every_edge_out_of_a_node_is_that_node_whatever_else_is_changed(family):
    source, model = both(family)
    graph = edgewise.attribute(source, torch.tensor([[0, 5]]), torch.tensor([[0, 6]]), "kl", "eap-ig", steps=1)
    others = {"add": {"resid1": vector(source), "a0": vector(source, 1)}, "scale": {"m0.n20": 3}, "at": slice(1, 6)}
    for node, prompt in ("input", SOURCE + "xy"), ("a0.h1", "y+"), ("m1", SOURCE):
        edges = [name for name in graph.scores.index if name.startswith(f"{node}->")]
        by_node = model.logits(PROMPT, patch=node, source=prompt, **others)
        assert_close(model.logits(PROMPT, patch=edges, source=prompt, **others), by_node)
        assert (by_node - model.logits(PROMPT, **others)).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize(
    ("at", "positions", "patches"),
    [
        ([2, -1], [2, 6], True),
        (slice(-1, None), slice(6, None), False),
        (slice(7, None), slice(7, None), True),
        (slice(8, None), slice(8, None), False),
    ],
)
def test_generated_tokens_are_changed_only_under_an_open_slice(family, at, positions, patches):
    (source, model), reply = both(family), []
    for _ in range(4):
        donor = hooked(source, tokens_of(SOURCE) + reply)[1]["m0"] if patches else None
        hooks = {"resid1": lambda x: x + 10 * vector(source), "m0": lambda x, y=donor: x if y is None else y}
        logits = hooked(source, tokens_of(PROMPT) + reply, {k: only_at(positions, f) for k, f in hooks.items()})[0]
        reply.append(int(logits[-1].argmax()))
    changes = {"add": {"resid1": 10 * vector(source)}} | ({"patch": "m0", "source": SOURCE} if patches else {})
    expected = tiny.tokenizer().decode(reply, skip_special_tokens=True)
    assert model.generate(PROMPT, 4, **changes, at=at) == expected != model.generate(PROMPT, 4)


def test_a_state_space_model_generates_over_its_cache():
    (source, model), tokens = both("mamba"), tokens_of(PROMPT)
    with source.get_submodule("backbone.layers.0.mixer").register_forward_hook(lambda _, __, y: -2 * y):
        for _ in range(4):
            tokens = [*tokens, int(source(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax())]
    assert model.generate(PROMPT, 4, scale={"s0": -2}) == tiny.tokenizer().decode(tokens[-4:])


def test_a_list_of_prompts_gives_what_each_gives_alone():
    model = edgewise.PatchableModel(both("llama")[0], tokenizer=tiny.tokenizer(), batch_tokens=16)
    prompts, sources = [PROMPT, "abc", "ab=cd+ef"], [SOURCE, "vwxyz", "x=cd+ef"]
    changes, names = {"patch": ["input->m1", "m0.n*", "a1.h0"], "at": ["b", -1]}, ["m2", "m1.n3", "resid3"]
    together = (
        call(prompts, *args, source=sources, **changes) for call, *args in [(model.logits,), (model.activations, names)]
    )
    for prompt, source, logits, values in zip(prompts, sources, *together, strict=True):
        assert_close(logits, model.logits(prompt, source=source, **changes))
        torch.testing.assert_close(values, model.activations(prompt, names, source=source, **changes))
    assert model.generate(prompts, 2) == [model.generate(prompt, 2) for prompt in prompts]


def test_one_name_gives_a_tensor_and_a_pattern_a_dict():
    model = both("gpt2")[1]
    assert model.activations(PROMPT, "1.2").shape == (7, 24)
    assert model.activations(PROMPT, "m1.n*")[:, 5].equal(model.activations(PROMPT, "m1.n5"))
    assert list(model.activations(PROMPT, "m*.n*")) == ["m0.n*", "m1.n*", "m2.n*"]
    assert list(model.activations(PROMPT, "resid*")) == ["resid0", "resid1", "resid2", "resid3"]
    assert len(model.activations(PROMPT)) == 1 + 3 * (4 + 1)
    experts = both("qwen2_moe")[1].activations(PROMPT, ["m1.n*", "m1.n1"])
    assert_close(experts["m1.n*"][:, 1], experts["m1.n1"].norm(dim=-1))


def test_no_later_layer_than_is_asked_for_is_run():
    def work(call, *args, **changes):
        with FlopCounterMode(display=False) as counter:
            call(PROMPT, *args, **changes)
        return counter.get_total_flops()

    source, model = both("gpt2")
    plain = work(lambda prompt: source(torch.tensor([tokens_of(prompt)])))
    assert work(model.logits) <= plain < work(model.logits, ablate="a1.h1") < 1.02 * plain
    assert work(model.activations, "resid1") < plain / 3


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_attention_is_the_models_own_under_an_intervention(family):
    source, model = both(family)
    last = source.get_submodule(
        "transformer.h.0.mlp" if family == "gpt2" else "model.layers.0.post_feedforward_layernorm"
    )
    with last.register_forward_hook(lambda _, __, y: 0 * y):
        expected = source(torch.tensor([tokens_of(PROMPT)]), output_attentions=True).attentions[1][0]
    tables = model.attention(PROMPT, "a1", ablate="m0")
    assert_close(torch.stack([torch.tensor(table.to_numpy()) for table in tables.values()]), expected)
    assert list(tables["a1.h2"].index) == list(tables["a1.h2"].columns) == model.tokens(PROMPT) == ["<s>", *PROMPT]

    plain, changed = (model.attention(PROMPT, "a1.*", **changes) for changes in ({}, {"ablate": "m0->a1.h1<k>"}))
    assert [name for name in plain if (plain[name] - changed[name]).abs().max(axis=None) > 1e-4] == ["a1.h1"]


def test_the_top_tokens_are_those_of_the_logits():
    model = both("llama")[1]
    table, (best, ids) = (
        model.top_tokens(PROMPT, 3, ablate="m0"),
        model.logits(PROMPT, ablate="m0")[-1].softmax(-1).topk(3),
    )
    assert (list(table.id), list(table.probability)) == (ids.tolist(), pytest.approx(best.tolist(), abs=1e-6))
    assert list(table.columns) == ["token", "probability", "logit", "id"]


@pytest.mark.parametrize(
    ("chat", "prompt", "at", "expected"),
    [
        (False, "1 + 1 = 2", "1", ["1", " 1"]),
        (False, "1 + 1 = 2", " + 1", [" +", " 1"]),
        (False, "a1750 1", "1", [" 1"]),
        (False, "<s>a猫b", "猫", ["猫 (1/3)", "猫 (2/3)", "猫 (3/3)"]),
        (True, "ks", "s", ["s"]),
    ],
)
def test_a_piece_of_text_stands_for_the_whole_tokens_of_each_occurrence(chat, prompt, at, expected):
    model = edgewise.PatchableModel(both("gpt2")[0], tokenizer=tiny.tokenizer(), chat=True) if chat else both("gpt2")[1]
    is_kept = model.activations(prompt, "input", ablate="input", at=at).any(1)
    assert [token for token, kept in zip(model.tokens(prompt), is_kept, strict=True) if not kept] == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"at": 1}, "this call has none"),
        ({"ablate": "m0", "at": 7}, "has 7 tokens"),
        ({"ablate": "m0", "at": []}, "none of the prompt's"),
        ({"ablate": "m0", "at": slice(7, None)}, "none of the prompt's"),
        ({"ablate": "m0", "at": "z"}, "whole tokens"),
        ({"ablate": "m0", "at": 1.0}, "takes tokens' indices"),
        ({"ablate": "m0.n96"}, "m0.n0 to m0.n95"),
        ({"ablate": "m7.n*"}, "not a neuron"),
        ({"ablate": "resid4"}, "'resid0' to 'resid3'"),
        ({"ablate": "m0.error"}, "needs an autoencoder"),
        ({"patch": "m0", "source": "a\udcff"}, "not a character"),
        ({"keep": "m0.n1"}, "takes edges and nodes"),
        ({"add": {"m0": [1.0, 2.0]}}, "a vector of 24 finite numbers, and is of shape"),
        ({"add": {"m0.n1": float("nan")}}, "a finite number"),
        ({"add": {"m0->logits": 1}}, "no output of its own"),
    ],
)
def test_what_cannot_be_done_is_named(changes, cause):
    with pytest.raises(EdgewiseError, match=cause):
        both("gpt2")[1].logits(PROMPT, **changes)
