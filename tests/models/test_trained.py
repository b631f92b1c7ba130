"""Models and adapters as they come out of training."""

import copy
import re
from dataclasses import replace

import huggingface_hub
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from safetensors.torch import load_file, save_file

import edgewise
from benchmarks.census.agreement import TOLERANCE, disagreements, logits_error
from benchmarks.census.published import publish
from benchmarks.census.tiny_models import tiny_model
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.variants import adapted, adopt, peft, snapshot, study

pytestmark = [
    pytest.mark.unchecked_shapes,
    pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:`gradient_checkpointing:FutureWarning"),
]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def trained(model, folder):
    """`trainer.model` after one step in mixed precision, with gradient checkpointing."""
    settings = {"bf16": True, "use_cpu": True, "max_steps": 1, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(folder, save_strategy="no", disable_tqdm=True, **settings)
    model.gradient_checkpointing_enable()
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}])
    trainer.train()
    return trainer.model


@pytest.fixture
def train(tmp_path):
    with torch.random.fork_rng():
        yield lambda model: trained(model, tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)


def llama():
    return tiny.hugging_face("llama", layers=2, attention_dropout=0.5)


def track(models, **options):
    result = edgewise.track("addition", models, digits=1, n=2, accuracy_n=0, progress=False, **options)
    return [each["model"]["fingerprint"] for each in result.summary["checkpoints"]]


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_layers(model):
    model.model.layers = torch.nn.ModuleList(torch.compile(layer, backend="eager") for layer in model.model.layers)
    return model


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


WRAPPERS = {
    "trainer": lambda model, train: train(model),
    "two trainers": lambda model, train: train(compiled_forward(train(model))),
    "parallel": lambda model, train: torch.nn.DataParallel(torch.compile(train(model), backend="eager")),
    "layers": lambda model, _: compiled_layers(model.train()),
    "in place": lambda model, _: compiled_in_place(model.train()),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_model_in_trainings_wrappers_is_its_plain_self_and_is_left_as_it_was(wrapper, train):
    with torch.compiler.set_stance("force_eager"):
        model, plain = WRAPPERS[wrapper](llama(), train), llama()
    for ours, theirs in zip(plain.parameters(), model.parameters(), strict=True):
        ours.data.copy_(theirs)
    before, loaded, twin = snapshot(model), adopt(model), adopt(plain)
    assert loaded.checksum == twin.checksum
    assert loaded.traced.logits.equal(twin.traced.logits)
    if wrapper == "trainer":
        assert max(disagreements(replace(loaded, source=plain)).values()) < TOLERANCE
        assert study(model).circuit().scores.equals(study(plain).circuit().scores)
    assert snapshot(model) == before and any(module.training for module in model.modules())


def test_trainers_models_are_tracked(train, tmp_path):
    publish(llama(), tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = [torch.nn.DataParallel(train(load(tmp_path / "base"))), train(adapted(load(tmp_path / "base")))]
    assert track(models) == [adopt(model).fingerprint for model in models]


def with_pad_token(base, folder, config, size=tiny.VOCAB + 1, seed=1, **saving):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    with torch.random.fork_rng():
        model.resize_token_embeddings(size)
    model = adapted(model, copy.deepcopy(config), seed)
    model.save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "settings", "saves_embeddings", "size"),
    [
        ("llama", {}, True, tiny.VOCAB + 1),
        ("qwen3", {}, True, tiny.VOCAB - 2),  # resizing to the tokenizer cuts the rows that were padding
        ("qwen3", {"modules_to_save": ["embed_tokens", "lm_head"]}, True, tiny.VOCAB + 6),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}, True, tiny.VOCAB + 1),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}, False, tiny.VOCAB + 1),
        ("llama", {"trainable_token_indices": [tiny.VOCAB]}, False, tiny.VOCAB + 1),
    ],
)
def test_an_adapter_that_was_trained_with_other_tokens_is_the_model_that_was_trained(
    family, settings, saves_embeddings, size, saved, tmp_path
):
    config = peft.LoraConfig(r=2, **settings)
    model = with_pad_token(saved(family, layers=2), tmp_path, config, size, save_embedding_layers=saves_embeddings)
    loaded = load_model(tmp_path)
    assert logits_error(loaded, model) < (1e-6 if saves_embeddings else 1e-4)
    assert any("mean of the others" in notice for notice in loaded.notices) != saves_embeddings
    assert loaded.checksum == load_model(tmp_path).checksum
    if "target_modules" in settings:
        assert max(disagreements(loaded).values()) < TOLERANCE


def test_every_table_of_tokens_grows_without_random_rows(tmp_path):
    publish(tiny_model("gemma4"), tmp_path / "base")
    model = with_pad_token(
        tmp_path / "base",
        tmp_path,
        peft.LoraConfig(r=2, target_modules=r".*language.*q_proj"),
        save_embedding_layers=True,
    )
    loaded = load_model(tmp_path)
    assert logits_error(loaded, model) < 1e-5 and "mean of the others" in loaded.notices[1]
    with torch.random.fork_rng():
        torch.manual_seed(1)
        assert load_model(tmp_path).checksum == loaded.checksum


def test_a_new_token_that_the_adapter_does_not_touch_is_left_out(saved, tmp_path):
    model = with_pad_token(saved("llama", layers=2), tmp_path, peft.LoraConfig(r=2), save_embedding_layers=False)
    loaded, tokens = load_model(tmp_path), torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(loaded.source(tokens).logits, model(tokens).logits[..., :-1])
    assert loaded.tokenizer.pad == loaded.tokenizer.inner.eos_token_id


def test_adapters_with_a_pad_token_are_tracked_from_their_base(saved, tmp_path):
    base, folders = saved("llama", layers=2), [tmp_path / f"checkpoint-{step}" for step in (1, 2)]
    for seed, folder in enumerate(folders):
        with_pad_token(base, folder, peft.LoraConfig(r=2), seed=seed)
    assert track([base, *folders]) == [load_model(each).fingerprint for each in (base, *folders)]


def on_multimodal(model_type, folder, auto=transformers.AutoModelForMultimodalLM, **settings):
    publish(tiny_model(model_type), folder / "base")
    model = adapted(auto.from_pretrained(folder / "base"), peft.LoraConfig(r=2, **settings))
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    ("model_type", "auto"),
    [
        ("qwen3_5", transformers.AutoModelForMultimodalLM),
        ("qwen3_5", transformers.AutoModelForCausalLM),
        ("mllama", transformers.AutoModelForCausalLM),
    ],
)
def test_an_adapter_on_either_class_of_a_multimodal_checkpoint_is_the_model_that_was_trained(
    model_type, auto, tmp_path
):
    model = on_multimodal(model_type, tmp_path, auto, target_modules="all-linear")
    assert logits_error(load_model(tmp_path / "adapter"), model) < 1e-5


def test_an_adapter_on_a_multimodal_class_equals_plain_hooks_and_is_tracked(tmp_path):
    model = on_multimodal("mistral3", tmp_path, target_modules=["q_proj", "o_proj"], task_type="CAUSAL_LM")
    loaded = load_model(tmp_path / "adapter")
    assert max(disagreements(loaded).values()) < TOLERANCE and logits_error(loaded, model) < 1e-5
    assert track([tmp_path / "base", tmp_path / "adapter", model])[1:] == [loaded.fingerprint] * 2


def test_an_adapter_with_the_paths_of_an_earlier_transformers_is_read(tmp_path):
    model = on_multimodal(
        "mistral3", tmp_path, target_modules=r".*language_model.*[qv]_proj", modules_to_save=["lm_head"]
    )
    file, old = tmp_path / "adapter/adapter_model.safetensors", {}
    for name, weight in load_file(file).items():
        name = name.replace("model.model.language_model.", "model.language_model.model.")
        old[re.sub(r"\.lm_head", ".language_model.lm_head", name)] = weight.clone()
    file.unlink()
    save_file(old, file)
    model.peft_config["default"].target_modules = r"language_model\.model\..*[qv]_proj"
    model.peft_config["default"].save_pretrained(tmp_path / "adapter")
    assert logits_error(load_model(tmp_path / "adapter"), model) < 1e-5
