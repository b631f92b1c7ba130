"""Attention patterns against Hugging Face's own `output_attentions`."""

import pytest
import torch

from benchmarks.census.tiny_models import tiny_model
from edgewise.models.decoder.attention import attention_from, attention_patterns, head_names
from edgewise.models.loading.language_model import load_model
from tests import tiny


def assert_patterns_match(source, transformer):
    pairs = tiny.pairs()  # they start alike and differ in length
    rows, n_scored = [pair.clean for pair in pairs], [len(pair.answer) for pair in pairs]
    for row, n, patterns in zip(rows, n_scored, attention_patterns(transformer, rows, n_scored), strict=True):
        with torch.no_grad():
            layers = source(torch.tensor([row]), output_attentions=True).attentions
        expected = torch.cat([layer[0, :, -n:].mean(1) for layer in layers if layer is not None])
        assert len(expected) == len(head_names(transformer)) > 0
        torch.testing.assert_close(patterns, expected.to(patterns), atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", [name for name, (kind, _) in tiny.CONFIGS.items() if kind != "attention_only"])
def test_the_patterns_are_the_models_own(family):
    assert_patterns_match(tiny.hugging_face(family), tiny.model(family).transformer)


def test_pooled_positions_get_the_sum_of_their_attention():
    model, row = tiny.model("llama").transformer, tuple(range(2, 22))
    (every,), (pooled,) = (attention_patterns(model, [row], [2], n) for n in (1, 6))
    torch.testing.assert_close(pooled, torch.cat([every[:, :1], every[:, 1:7].sum(1, True), every[:, 7:]], 1))


def test_any_token_can_be_the_query():
    rows, queries = [tuple(range(2, 22)), (2, 3, 4, 9, 8)], [(0, 17), (1, 2), (1, 4), (0, 0)]
    (pattern,) = attention_from(tiny.model("llama").transformer, rows, queries, ["a1.h2"]).values()
    for own, (row, at) in zip(pattern, queries, strict=True):
        expected = tiny.hugging_face("llama")(torch.tensor([rows[row]]), output_attentions=True).attentions[1][0, 2, at]
        torch.testing.assert_close(own[: len(expected)], expected.detach().to(own), atol=2e-5, rtol=0)
        assert not own[len(expected) :].any()


@pytest.mark.parametrize(
    "model_type",
    ["gptj", "bloom", "falcon-multi-query", "gpt_oss", "qwen3_next", "olmo2"],
    ids=["padded", "alibi", "one key for all heads", "attention sinks", "gated, among other mixers", "shared norm"],
)
def test_so_are_those_of_unusual_attention(model_type, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = tiny_model(model_type)
    assert_patterns_match(source, load_model(source, tiny.tokenizer()).transformer)
