import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import edgewise
from benchmarks.census.agreement import TOLERANCE, disagreements
from edgewise import EdgewiseError
from edgewise.models import devices
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.sublayers import Sublayer
from edgewise.models.decoder.tracing import trace_decoder
from edgewise.models.loading import language_model as loading
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.variants import METHODS, adapted, adopt, assert_same_scores, quantised, scores, snapshot, study

pytestmark = pytest.mark.unchecked_shapes


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}, {"random_weights": True}])
def test_a_model_in_memory_is_left_as_it_was_found(family, options):
    model = tiny.hugging_face(family, layers=2, attention_dropout=0.5).train()
    model.config._attn_implementation = "sdpa"
    model.lm_head.eval().weight.requires_grad_(False)
    before = snapshot(model), model.config.to_dict(), torch.get_rng_state().tolist()
    found = scores(model, **options)
    assert (snapshot(model), model.config.to_dict(), torch.get_rng_state().tolist()) == before
    assert model.config._attn_implementation == "sdpa"
    assert found.equals(scores(tiny.hugging_face(family, layers=2), **options))  # so dropout played no part


@pytest.mark.parametrize("kind", [None, "int8", "nf4"])
def test_an_adapted_and_quantised_model_is_left_as_it_was_found_even_by_a_call_that_raises(tmp_path, kind):
    model = adapted(quantised(tmp_path, kind) if kind else tiny.hugging_face("llama", layers=2)).train()
    calls_left = [float("inf")]

    def failing(*_):
        calls_left[0] -= 1
        if calls_left[0] < 0:
            raise ZeroDivisionError

    model.base_model.model.model.layers[1].mlp.register_forward_hook(failing)
    before = snapshot(model)
    for method in reversed(METHODS):
        run = study(model, method, accuracy_n=int(method == "eap"))
        assert snapshot(model) == before
    edgewise.evaluate(run, 3, random=0, progress=False)
    calls_left[0] = 1000
    adopt(model)
    while_loading = 1000 - calls_left[0]
    for n_calls in 0, 2, while_loading + 1:  # in the trace, in the checks, and in scoring
        calls_left[0] = n_calls
        with pytest.raises((EdgewiseError, ZeroDivisionError)):
            study(model)
        assert snapshot(model) == before


def test_a_folder_gives_the_same_model_in_float32_whatever_it_was_saved_in(tmp_path, family):
    tiny.hugging_face(family, layers=2).bfloat16().save_pretrained(tmp_path)
    loaded, rounded = adopt(tmp_path, device="cpu"), adopt(tiny.hugging_face(family, layers=2).bfloat16().float())
    assert (loaded.dtype, loaded.checksum) == ("float32", rounded.checksum)


def test_a_model_made_in_inference_mode_can_be_scored():
    with torch.inference_mode():
        model = tiny.hugging_face("llama")
    assert scores(model).equals(scores(tiny.hugging_face("llama")))


def test_gemma_3_with_vision_is_scored_as_its_text_model():
    text = tiny.hugging_face("gemma3", final_logit_softcapping=None)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    both = transformers.AutoModelForCausalLM.from_config(config)
    both.model.language_model.load_state_dict(text.model.state_dict())
    assert scores(both).equals(scores(text))


def test_random_weights_are_new_and_seeded():
    model = tiny.hugging_face("llama")
    first, again, other = (adopt(model, random_seed=seed) for seed in (0, 0, 1))
    assert len({first.fingerprint, again.fingerprint, other.fingerprint, adopt(model).fingerprint}) == 3


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_the_device_is_chosen_in_order(monkeypatch, cuda, mps, chosen):
    asked, one = [], torch.ones(1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch, "ones", lambda size, device: asked.append(device) or one)
    devices.device_of(None)
    assert asked == [chosen]


@pytest.mark.parametrize(("family", "changes"), [("phi", {"qk_layernorm": True}), ("gemma2", {"attention_bias": True})])
def test_a_setting_that_changes_a_familys_arithmetic_is_scored(family, changes):
    assert max(disagreements(adopt(tiny.hugging_face(family, **changes))).values()) < TOLERANCE


def test_a_hook_inside_a_sublayer_is_scored_as_part_of_it():
    hooked, scaled = tiny.hugging_face("llama"), tiny.hugging_face("llama")
    hooked.model.layers[1].mlp.register_forward_hook(lambda _, x, y: 0.8 * y)
    hooked.model.layers[2].self_attn.v_proj.register_forward_hook(lambda _, x, y: 0.8 * y)
    hooked.model.layers[2].mlp.register_full_backward_hook(lambda _, x, y: (0 * x[0],))  # this one is left out
    for module in scaled.model.layers[1].mlp.down_proj, scaled.model.layers[2].self_attn.v_proj:
        for weight in module.parameters():
            weight.data *= 0.8
    assert_same_scores(hooked, scaled)


def hook(path, function):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda _, x, y: function(y))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (hook("model.layers.1", lambda y: y + torch.ones(24)), r"passes through model\.layers\.1,.* a hook"),
        (hook("model.layers.1", lambda y: 0 * y), r"model\.layers\.2\.self_attn.* multiplied by zero"),
        (hook("model.layers.1.mlp", lambda y: y + y.mean((0, 1))), r"model\.layers\.1\.mlp .* another example"),
        (hook("model.layers.1.mlp", lambda y: y.flatten(0, 1).cumsum(0).view_as(y)), r"layers\.1\.mlp cannot be run"),
        (hook("model.layers.2.mlp", lambda y: y + y.roll(-1, 1)), r"model\.layers\.2\.mlp cannot be run as a node"),
        (hook("model.layers.0.self_attn.k_proj", lambda y: y.flip(1)), r"model\.layers\.0\.self_attn cannot be run"),
        (hook("model.embed_tokens", lambda y: y + y.roll(-1, 1)), "embedding cannot be run"),
        (lambda m: m.model.norm.weight.data.fill_(float("nan")), "NaN"),
        (lambda m: m.model.layers[0].to("meta"), r"model\.layers\.0.*offloaded"),
    ],
    ids=["steered", "erased", "pooled", "leaking", "looking ahead", "keys ahead", "embedding ahead", "nan", "meta"],
)
def test_a_changed_model_is_refused_with_the_module_at_fault(change, cause):
    model = tiny.hugging_face("llama")
    change(model)
    before = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
    with pytest.raises(EdgewiseError, match=cause):
        adopt(model)
    assert [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()] == before


def test_a_post_norm_model_is_refused_with_its_first_norm():
    config = transformers.OpenAIGPTConfig(vocab_size=tiny.VOCAB, n_embd=16, n_layer=2, n_head=2)
    with pytest.raises(EdgewiseError, match=r"transformer\.h\.0\.ln_1.*post-norm"):
        adopt(transformers.OpenAIGPTLMHeadModel(config))


def test_attention_that_looks_ahead_is_refused():
    model = tiny.hugging_face("gemma3", use_bidirectional_attention=True)
    with pytest.raises(EdgewiseError, match="attend both ways"):
        adopt(model)
    with pytest.raises(EdgewiseError, match=r"model\.layers\.0\.self_attn cannot be run"):
        trace_decoder(model)


@pytest.mark.parametrize(("name", "path"), [("m1", "mlp"), ("a1", "self_attn")])
def test_an_error_of_10_percent_in_one_sublayer_is_caught_in_bfloat16(monkeypatch, name, path):
    def with_error(run):
        def call(sublayer, *arguments):
            activations = run(sublayer, *arguments)
            return activations._replace(write=1.1 * activations.write) if sublayer.name == name else activations

        return call

    model = tiny.hugging_face("llama").bfloat16()
    adopt(model)
    for kind in Sublayer, SplitAttention:
        monkeypatch.setattr(kind, "__call__", with_error(kind.__call__))
    with pytest.raises(EdgewiseError, match=rf"model\.layers\.1\.{path} .* is (8|9|10)\.\d% off"):
        adopt(model)


def test_what_is_no_causal_model_or_has_no_tokenizer_is_named():
    with pytest.raises(EdgewiseError, match="A LlamaModel gives no logits"):
        adopt(tiny.hugging_face("llama").model)
    with pytest.raises(EdgewiseError, match="Pass `tokenizer=`"):
        load_model(tiny.hugging_face("llama"))
    with pytest.raises(EdgewiseError, match="do not belong together"):
        scores(tiny.hugging_face("llama", vocab_size=30))


def test_missing_weights_are_not_drawn_at_random(tmp_path):
    tiny.hugging_face("phi").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if k != "lm_head.bias"}, tmp_path / "model.safetensors")
    with pytest.raises(EdgewiseError, match=r"lacks 1 weights: lm_head\.bias"):
        adopt(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"), [({"num_hidden_layers": 2}, "no place for"), ({"intermediate_size": 8}, "wrong shape")]
)
def test_a_config_that_does_not_fit_its_weights_is_refused(tmp_path, change, cause):
    tiny.hugging_face("llama").save_pretrained(tmp_path)
    tiny.hugging_face("llama", **change).config.save_pretrained(tmp_path)
    with pytest.raises(EdgewiseError, match=cause):
        adopt(tmp_path)


def test_a_tokenizer_can_be_named_and_a_missing_one_is_named(tmp_path, saved):
    tiny.hugging_face("gpt2").save_pretrained(tmp_path)
    assert load_model(tmp_path, saved("gpt2")).tokenizer.encode("a") == tiny.model("gpt2").tokenizer.encode("a")
    with pytest.raises(EdgewiseError, match="holds no tokenizer"):
        load_model(tmp_path)


def test_a_pad_token_without_an_embedding_gives_way_to_eos():
    assert load_model(tiny.hugging_face("gpt2"), tiny.tokenizer(pad_token="[PAD]")).tokenizer.pad == 1


@pytest.mark.parametrize(
    ("kind", "device", "precise", "dtype"),
    [
        ("llama", "cuda", False, "bfloat16"),
        ("llama", "cuda", True, "float32"),
        ("gpt_neox", "cuda", False, "float32"),
        ("llama", "mps", False, "float32"),
    ],
)
def test_bfloat16_is_the_default_only_where_it_is_safe(kind, device, precise, dtype):
    assert loading.default_dtype(transformers.AutoConfig.for_model(kind), torch.device(device), precise) == dtype


@pytest.mark.parametrize(
    ("family", "options", "notices"),
    [
        ("pythia", {"dtype": "bfloat16"}, ["In bfloat16, the scores"]),
        ("llama", {"dtype": "bfloat16", "verify": 2}, ["In bfloat16, the exact"]),
        ("llama", {"dtype": "bfloat16"}, []),
        ("pythia", {"random_weights": True}, ["The weights are random"]),
    ],
)
def test_a_run_says_where_its_weights_are_rounded_or_random(saved, family, options, notices):
    run = edgewise.circuit("addition", saved(family), digits=1, n=1, accuracy_n=0, progress=False, **options)
    assert len(run.summary["notices"]) == len(notices)
    assert all(map(str.startswith, run.summary["notices"], notices))
    assert edgewise.evaluate(run, 500, random=0, progress=False)["faithfulness"] == 1
