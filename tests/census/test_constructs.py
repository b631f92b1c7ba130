"""Scaled streams, lanes, layers' own embeddings and shared keys, in all that the census itself does not run."""

from functools import cache

import numpy as np
import pytest
import torch

import edgewise
from benchmarks.census import agreement
from benchmarks.census.tiny_models import tiny_model
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import intervene, knocked_out, run_alone
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.census.test_census import ROWS
from tests.computations import attribute

TYPES = ["gemma4_text", "qwen4_moe_text"]


@cache
def loaded(model_type):
    return load_model(tiny_model(model_type), tiny.tokenizer())


def test_shared_keys_read_the_stream_of_the_layer_that_makes_them():
    graph = loaded("gemma4_text").transformer.graph
    reads = dict(zip(graph.destinations, graph.reads, strict=True))
    assert reads["a3.h0<k>"] == reads["a3.h2<v>"] == reads["a1.h0<k>"] and reads["a2.h1<k>"] == range(1)
    assert graph.sources[reads["a3.h0<q>"][-1]] == "e2" and graph.n_layers == 4


def test_heads_whose_keys_and_values_have_one_projection_have_an_edge_into_each():
    model = load_model(tiny_model("gemma4-keys-as-values"), tiny.tokenizer())
    assert not model.traced.kept_whole and max(agreement.disagreements(model).values()) < agreement.TOLERANCE


@pytest.mark.parametrize("model_type", TYPES)
def test_a_donor_on_every_edge_gives_the_other_prompts_own_logits(model_type):
    source = loaded(model_type).source
    found = edgewise.PatchableModel(source, tokenizer=tiny.tokenizer()).logits("abcd", keep=[], source="xbyd")
    expected = source(torch.tensor([[0, *tiny.tokenizer().encode("xbyd")]])).logits[0].detach()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", TYPES)
def test_a_knockout_under_mean_ablation_equals_the_circuit_of_all_other_edges(model_type):
    model = loaded(model_type).transformer
    experiment, edges = (
        Experiment(model, agreement.PAIRS[:2], "kl", 512).ablating("mean"),
        np.arange(model.graph.n_edges),
    )
    sets = [edges[::7], edges[model.graph.edge_sources == 0][1::2]]
    fast = intervene(experiment, knocked_out, sets)
    assert fast[2:, 0].min() > 1e-3
    slow = intervene(experiment, run_alone, [np.delete(edges, each) for each in sets])
    torch.testing.assert_close(fast, slow, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model_type", TYPES)
def test_scores_in_16_bits_are_near_those_in_32(model_type):
    models = loaded(model_type), load_model(tiny_model(model_type), tiny.tokenizer(), dtype="bfloat16")
    wide, narrow = (
        attribute(Experiment(m.transformer, agreement.PAIRS, "logit-diff", 512), None, 1)[0] for m in models
    )
    assert np.corrcoef(wide, narrow)[0, 1] > 0.98


def test_a_hook_that_scales_the_stream_is_followed():
    source = tiny_model("llama")
    source.model.layers[1].register_forward_hook(lambda _, __, y: -0.6 * y)
    assert max(agreement.disagreements(load_model(source, tiny.tokenizer())).values()) < agreement.TOLERANCE


def test_factors_whose_product_is_tiny_are_followed_in_float32():
    source = tiny_model("gemma4_unified_text")
    for layer in source.model.layers:
        layer.layer_scalar.fill_(1e-8)
        layer.input_layernorm.eps = source.model.norm.eps = 1e-20
    models = (load_model(source, tiny.tokenizer(), dtype=dtype).transformer for dtype in ("float32", "float64"))
    narrow, wide = (attribute(Experiment(m, agreement.PAIRS[:2], "logit-diff", 512), None, 1)[0] for m in models)
    assert np.abs(np.asarray(narrow - wide)).max() < 1e-3 * np.abs(np.asarray(wide)).max()


def test_the_census_notices_a_scale_that_is_left_out(monkeypatch):
    model = load_model(tiny_model("beam"), tiny.tokenizer())
    monkeypatch.setattr(Transformer, "to_depth", lambda _, x, depth: x)
    assert min(agreement.disagreements(model).values()) > agreement.TOLERANCE


@pytest.mark.unchecked_shapes
@pytest.mark.parametrize("model_type", TYPES)
def test_commands_report_a_layers_own_embedding(model_type, tmp_path):
    options = {"tokenizer": tiny.tokenizer(), "progress": False}
    edgewise.circuit(ROWS[:2], tiny_model(model_type), steps=1, out=tmp_path / "circuit", **options)
    assert "own embedding of the tokens" in (tmp_path / "circuit/report.html").read_text()
    found = edgewise.patch(ROWS[:1], tiny_model(model_type), **options).summary["patching"]
    assert len(found["heads"]["swap"]["recovery"][1]) == {"gemma4_text": 4, "qwen4_moe_text": 1}[model_type]
