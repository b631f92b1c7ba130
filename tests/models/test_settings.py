"""A model's fingerprint under later versions of transformers, which are simulated by changing a config's class."""

import json

import pytest
import transformers
from transformers import PreTrainedConfig

from edgewise.models.loading import digests as settings
from tests import tiny
from tests.variants import adopt

SMALL = {"vocab_size": tiny.VOCAB, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
STORED = "4a2bc5db887e588d"
"""The start of this model's fingerprint in version 0.2.0, under transformers 5.27.1."""


def fingerprint(**changes):
    config = transformers.StableLmConfig(**SMALL, num_key_value_heads=2, intermediate_size=8, **changes)
    return adopt(tiny.randomised(constant(config))).fingerprint[:16]


def constant(config):
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data.fill_(0.5)
    return model


def upgrade(monkeypatch, kind, change):
    """Has each new config of that class pass through `change`."""
    init = kind.__init__

    def later_init(self, *arguments, **options):
        init(self, *arguments, **options)
        change(self, options)

    monkeypatch.setattr(kind, "__init__", later_init)


def test_a_stored_fingerprint_stays():
    assert fingerprint() == STORED


def test_a_new_setting_counts_only_away_from_its_default(monkeypatch):
    def gain(config, given):
        vars(config).setdefault("new_switch", False)
        vars(config).setdefault("new_width", 3 * config.hidden_size)

    upgrade(monkeypatch, transformers.StableLmConfig, gain)
    assert fingerprint() == fingerprint(new_switch=False, new_width=48) == STORED
    changed = [{"new_switch": True}, {"new_width": 5}, {"layer_norm_eps": 0.1}, {"of_the_checkpoint": 1}]
    assert len({STORED, *(fingerprint(**each) for each in changed)}) == 5


def test_a_setting_that_the_library_drops_is_put_back(monkeypatch):
    config, declared = transformers.StableLmConfig(**SMALL), settings.declared_settings
    before = settings.hashed_settings(config)
    del vars(config)["hidden_dropout"]
    monkeypatch.setattr(settings, "declared_settings", lambda kind: declared(kind) - {"hidden_dropout"})
    assert "hidden_dropout" not in config.to_diff_dict() and settings.hashed_settings(config) == before


def test_a_part_of_a_config_and_a_class_of_the_users_own_outlast_a_new_setting_too(monkeypatch):
    class Own(transformers.StableLmConfig):
        own_switch: bool = False

    kinds = Own, transformers.Gemma3Config
    before = [settings.hashed_settings(kind()) for kind in kinds]
    for kind in Own, transformers.StableLmConfig, transformers.Gemma3TextConfig:
        upgrade(monkeypatch, kind, lambda config, _: vars(config).setdefault("new_switch", False))
    assert all("new_switch" in json.dumps(kind().to_diff_dict()) for kind in kinds)
    assert [settings.hashed_settings(kind()) for kind in kinds] == before and before[0]["own_switch"] is False


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="only this version writes what was recorded")
@pytest.mark.parametrize("kind", ["bert", "vit", "resnet", "gpt_oss", "mamba", "llama4", "gemma3", "mixtral", None])
def test_under_the_recorded_version_the_hashed_settings_are_those_that_the_library_writes(kind):
    config = transformers.AutoConfig.for_model(kind, extra=3) if kind else PreTrainedConfig(num_attention_heads=2)
    assert settings.hashed_settings(config) == settings._without_history(config.to_diff_dict())
