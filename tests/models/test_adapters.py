import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import edgewise
from edgewise import EdgewiseError
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.variants import METHODS, adapted, adopt, assert_same_scores, peft, scores, study

pytestmark = pytest.mark.unchecked_shapes


@pytest.fixture
def folder(tmp_path, saved):
    """An adapter's folder, with no tokenizer of its own."""
    model = adapted(tiny.hugging_face("llama", layers=2))
    model.peft_config["default"].base_model_name_or_path = saved("llama", layers=2)
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("method", METHODS)
def test_lora_scores_as_it_does_merged(method):
    model, merged = (adapted(tiny.hugging_face("llama", layers=2)) for _ in range(2))
    assert_same_scores(model.train(), merged.merge_and_unload(), method)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", peft.LoraConfig(r=2, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)),
        ("qwen3", peft.LoraConfig(r=2, target_modules="all-linear", use_dora=True)),
        ("pythia", peft.LoraConfig(r=2, target_modules=["embed_in", "dense"], modules_to_save=["final_layer_norm"])),
        ("mistral", peft.LoraConfig(r=2, target_modules=["lm_head", "k_proj"], task_type="CAUSAL_LM")),
        ("llama", peft.IA3Config()),
        ("llama", peft.LoHaConfig(r=2, target_modules=["q_proj", "o_proj"])),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_other_adapters_score_as_they_do_merged(family, config):
    model = adapted(tiny.hugging_face(family, layers=2), config)
    ours, plain = scores(model), scores(tiny.hugging_face(family, layers=2))
    merged = scores(model.merge_and_unload())
    assert (ours - merged).abs().max() < 1e-3 * merged.abs().max() < 0.1 * (plain - merged).abs().max()


def test_an_adapter_in_float32_stays_so_on_a_model_in_bfloat16():
    model = adopt(adapted(tiny.hugging_face("llama", layers=2).bfloat16()))
    assert model.transformer.sublayers[0].out.module.lora_A["default"].weight.dtype == torch.float32
    assert not model.traced.kept_whole


def test_whatever_changes_what_an_adapter_does_changes_the_digest():
    model = adapted(tiny.hugging_face("llama", layers=2))
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    layer = model.base_model.model.model.layers[1].mlp.up_proj
    digests = [adopt(tiny.hugging_face("llama", layers=2)).fingerprint, adopt(model).fingerprint]
    with model.disable_adapter():
        digests.append(adopt(model).fingerprint)
        assert_same_scores(model, tiny.hugging_face("llama", layers=2))
    assert adopt(model).fingerprint == digests[1]
    for change in (
        lambda: layer.set_scale("default", 0.5),
        lambda: layer.lora_B["default"].weight.data.mul_(2),
        lambda: model.set_adapter("other"),
        lambda: model.base_model.set_adapter(["default", "other"]),
    ):
        change()
        digests.append(adopt(model).fingerprint)
    assert len(set(digests)) == len(digests)


def test_a_folder_gives_the_adapter_on_its_base_model(folder, saved):
    state = torch.get_rng_state()
    model = load_model(folder)
    assert torch.equal(state, torch.get_rng_state())
    assert model.checksum == adopt(adapted(tiny.hugging_face("llama", layers=2))).checksum
    assert model.fingerprint == load_model(folder, dtype="bfloat16").fingerprint
    assert f"The adapter's base model is {saved('llama', layers=2)}." in str(edgewise.inspect(folder))


def test_an_adapter_beside_its_base_models_weights_is_applied(folder):
    expected = scores(folder)
    tiny.hugging_face("llama", layers=2).save_pretrained(folder)
    change_config(folder, base_model_name_or_path=None)
    assert (scores(folder) - expected).abs().max() < 1e-4 * expected.abs().max()


def test_a_run_on_an_adapter_grows_and_evaluates_until_the_adapter_changes(folder, tmp_path, capsys):
    study(folder, out=tmp_path / "run")
    grown = study(folder, n=4, out=tmp_path / "run", progress=True)
    assert "already holds 2 of the 4" in " ".join("".join(capsys.readouterr()).split())
    assert (grown.circuit().scores - scores(folder, n=4)).abs().max() < 1e-5
    options = {"random": 0, "progress": False, "tokenizer": tiny.tokenizer()}
    assert edgewise.evaluate(tmp_path / "run", 10**6, **options)["faithfulness"] == pytest.approx(1, abs=1e-4)
    change_config(folder, lora_alpha=3)
    with pytest.raises(EdgewiseError, match="not those that the run scored"):
        edgewise.evaluate(tmp_path / "run", 10, **options)


def test_random_weights_leave_the_adapter_out(folder):
    models = folder, adapted(tiny.hugging_face("llama", layers=2)), tiny.hugging_face("llama", layers=2)
    assert len({adopt(model, random_seed=0).checksum for model in models}) == 1


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "adds virtual tokens"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "adds virtual tokens"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "switched on by tokens"),
        (peft.PolyConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]), "needs a task's number"),
        (peft.LoraConfig(task_type="FEATURE_EXTRACTION"), "trained for FEATURE_EXTRACTION"),
    ],
)
def test_an_adapter_that_no_graph_describes_is_refused_in_memory_and_from_a_folder(tmp_path, config, cause):
    model = peft.get_peft_model(tiny.hugging_face("llama", layers=2), config)
    config.save_pretrained(tmp_path)
    for source in model, tmp_path:
        with pytest.raises(EdgewiseError, match=cause):
            adopt(source)


def test_an_adapter_that_would_unmerge_itself_or_has_a_hook_around_it_is_refused():
    model = adapted(tiny.hugging_face("llama", layers=2))
    with model.register_forward_hook(lambda *_: None), pytest.raises(EdgewiseError, match="PeftModel around the"):
        adopt(model)
    model.merge_adapter()
    assert_same_scores(model, adapted(tiny.hugging_face("llama", layers=2)))
    model.base_model.disable_adapter_layers()
    with pytest.raises(EdgewiseError, match=r"layers\.0\.self_attn\.q_proj is merged and also disabled"):
        adopt(model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model_name_or_path": None}, "does not name its base model"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base model of the adapter .* is missing"),
        ({"r": 3}, "size mismatch for .*lora_A"),
        ({"target_modules": ["q_proj"]}, "has no place for 24 weights"),
        ({"target_modules": ["nothing"]}, "nothing"),
        ({"peft_type": "UNHEARD_OF"}, "does not understand"),
    ],
)
def test_an_adapter_that_does_not_fit_its_base_model_is_refused(folder, changes, cause):
    change_config(folder, **changes)
    with pytest.raises(EdgewiseError, match=cause):
        adopt(folder)


def test_an_adapter_that_lacks_weights_or_is_its_own_base_is_refused(folder):
    file = folder / "adapter_model.safetensors"
    save_file({name: x.clone() for name, x in list(load_file(file).items())[1:]}, file)
    with pytest.raises(EdgewiseError, match="lacks 1 weights"):
        adopt(folder)
    change_config(folder, base_model_name_or_path=str(folder))
    with pytest.raises(EdgewiseError, match="is itself an adapter"):
        adopt(folder)
    file.unlink()
    with pytest.raises(EdgewiseError, match=r"has no adapter_model\.safetensors"):
        adopt(folder)


def test_without_peft_the_message_says_how_to_install_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(EdgewiseError, match=r"is an adapter.*`pip install peft`"):
        adopt(folder)
    tiny.hugging_face("llama", layers=2).save_pretrained(folder)
    with pytest.raises(EdgewiseError, match=r"has an adapter.*`pip install peft`"):
        adopt(folder)
