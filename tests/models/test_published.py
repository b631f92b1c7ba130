"""Checkpoints as their publishers save them: inside a multimodal class, or in a quantised format."""

import gc
import json
import weakref

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import edgewise
from benchmarks.census.agreement import TOLERANCE, disagreements, logits_error
from benchmarks.census.published import publish
from benchmarks.census.tiny_models import tiny_model
from edgewise import EdgewiseError
from edgewise.models.loading.language_model import load_model, load_tokenizer
from tests import tiny
from tests.variants import adopt, scores, snapshot, study

pytestmark = pytest.mark.unchecked_shapes


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Importing some families makes transformers look for kernels on the hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def change_weights(folder, change):
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("model_type", ["mistral3", "llama4", "mllama", "qwen2_5_vl"])
def test_a_multimodal_model_is_the_same_from_its_folder_and_in_memory_and_keeps_no_tower(model_type, tmp_path):
    model = publish(tiny_model(model_type), tmp_path)
    before, named, in_memory = snapshot(model), load_model(tmp_path), adopt(model)
    assert max(disagreements(named).values()) < TOLERANCE
    assert max(logits_error(named, model), logits_error(in_memory, model)) < 1e-5
    assert named.checksum == in_memory.checksum and snapshot(model) == before
    kept = " ".join(name for name, _ in named.source.named_parameters())
    assert not any(word in kept for word in ("vision", "visual", "projector", "cross_attn"))


def test_a_model_whose_prompt_attends_both_ways_is_refused_from_its_folder(tmp_path):
    publish(tiny_model("paligemma"), tmp_path)
    with pytest.raises(EdgewiseError, match="attend both ways"):
        load_model(tmp_path)


def test_a_chat_template_that_only_the_processor_has_is_used(tmp_path):
    tiny.tokenizer(chat_template=None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT}))
    assert load_tokenizer(tmp_path).chat_template == tiny.CHAT


def test_the_towers_weights_are_freed(tmp_path, monkeypatch):
    publish(tiny_model("mistral3"), tmp_path)
    load, storages = transformers.AutoModelForMultimodalLM.from_pretrained, []

    def watching(*arguments, **options):
        model, report = load(*arguments, **options)
        storages.extend(weakref.ref(x.untyped_storage()) for x in model.model.vision_tower.parameters())
        return model, report

    monkeypatch.setattr(transformers.AutoModelForMultimodalLM, "from_pretrained", watching)
    model = load_model(tmp_path)
    gc.collect()
    assert storages and not any(storage() for storage in storages) and model.fingerprint


@pytest.mark.parametrize("model_type", ["mistral3", "llama4"])
def test_a_text_weight_that_is_missing_is_never_left_random(model_type, tmp_path):
    publish(tiny_model(model_type), tmp_path)
    last = "language_model.model.layers.3.self_attn.o_proj.weight"
    change_weights(tmp_path, lambda weights: {name: x for name, x in weights.items() if name != last})
    with pytest.raises(EdgewiseError, match=r"lacks 1 weights: .*layers\.3\.self_attn\.o_proj"):
        load_model(tmp_path)


def test_a_checkpoint_whose_tower_was_cut_out_is_read_by_the_class_for_text(tmp_path):
    model = publish(tiny_model("llama4"), tmp_path)
    change_weights(tmp_path, lambda weights: {name: x for name, x in weights.items() if "language_model" in name})
    assert logits_error(load_model(tmp_path), model) < 1e-5


def test_a_multimodal_folder_is_evaluated_and_gets_random_weights(tmp_path):
    publish(tiny_model("mistral3"), tmp_path)
    run = study(tmp_path)
    assert edgewise.evaluate(run, 10**6, random=0, progress=False)["faithfulness"] == pytest.approx(1, abs=1e-4)
    first, again, own = (load_model(tmp_path, random_seed=seed).checksum for seed in (0, 0, None))
    assert first == again != own


@pytest.mark.parametrize(
    ("model_type", "number_format"), [("gpt_oss", "mxfp4"), ("ministral3", "fp8"), ("qwen3_moe", "fp8-blocks")]
)
def test_a_quantised_folder_is_dequantised_even_where_its_kernels_could_run(
    model_type, number_format, tmp_path, monkeypatch
):
    plain = tiny_model(model_type, published=True)
    rounded = publish(plain, tmp_path, number_format)
    for quantiser in "mxfp4.Mxfp4HfQuantizer", "finegrained_fp8.FineGrainedFP8HfQuantizer":  # a GPU passes this check
        monkeypatch.setattr(f"transformers.quantizers.quantizer_{quantiser}.validate_environment", lambda *_, **__: 0)
    model = load_model(tmp_path)
    assert logits_error(model, rounded) < 1e-5 < 1e-3 < logits_error(model, plain)
    assert f"dequantised from {number_format.partition('-')[0]}" in model.notices[0]


def test_a_model_in_memory_on_quantised_kernels_is_refused_with_a_mend_that_works(tmp_path, monkeypatch):
    rounded = publish(tiny_model("qwen3"), tmp_path, "fp8-blocks")
    quantiser = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantiser}.validate_environment", lambda *_, **__: 0)
    with pytest.raises(EdgewiseError, match=r"no true gradient.*=FineGrainedFP8Config\(dequantize=True\)"):
        adopt(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    config = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert logits_error(adopt(model), rounded) < 1e-5


def test_scales_that_would_be_misplaced_or_ignored_are_refused(tmp_path):
    publish(tiny.hugging_face("qwen3", layers=1, intermediate_size=12), tmp_path, "fp8-blocks")
    with pytest.raises(EdgewiseError, match=r"mlp\.down_proj\.weight has the shape \[24, 12\].*whole number of blocks"):
        load_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "other"}}))
    with pytest.raises(EdgewiseError, match=r"has no place for 7 weights: .*weight_scale_inv"):
        load_model(tmp_path)


def test_pytorchs_own_dtypes_and_devices_are_taken(saved):
    run = study(saved("llama", layers=2), dtype=torch.float64, device=torch.device("cpu"))
    assert run.summary["model"]["dtype"] == "float64"
    assert run.circuit().scores.equals(scores(saved("llama", layers=2), dtype="float64"))
    with pytest.raises(EdgewiseError, match=r"Unknown dtype 'int8'\. Choose from float32"):
        study(saved("llama", layers=2), dtype=torch.int8)


def test_without_progress_the_libraries_show_no_bars_and_keep_the_users_settings(tmp_path, capsys, monkeypatch):
    publish(tiny.hugging_face("llama", layers=1), tmp_path)
    hub, hidden = huggingface_hub.utils, []
    monkeypatch.setattr(transformers.utils.logging, "_tqdm_active", True)
    capsys.readouterr()

    def noting(logits, target):
        hidden.append(hub.are_progress_bars_disabled())
        return logits.sum()

    with hub.disable_progress_bars("mine"):
        before = hub.are_progress_bars_disabled(), True
        study(tmp_path, "eap", metric=noting)
        assert capsys.readouterr().err == "" and hidden[0]
        assert (hub.are_progress_bars_disabled(), hub.are_progress_bars_disabled("mine")) == before
    load_model(tmp_path)
    assert "Loading weights" in capsys.readouterr().err
