"""A varied sample of the census, and everything else that a user does with a model whose nodes are of a new kind."""

import json
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch

import edgewise
from benchmarks.census import agreement
from benchmarks.census.__main__ import outcome
from benchmarks.census.tiny_models import tiny_model
from edgewise import EdgewiseError
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import intervene, knocked_out, run_alone, run_circuits
from edgewise.models.decoder.generation import Request, generate
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.loading.language_model import load_model
from tests import tiny

pytestmark = pytest.mark.unchecked_shapes

WITH_HEADS = [
    *("llama", "qwen3", "gemma2", "olmo2", "granite", "phi3", "starcoder2", "cohere", "gptj", "gpt_neo", "opt"),
    *("bloom", "falcon", "mixtral", "qwen3_moe", "gpt_oss", "jamba", "falcon-multi-query", "qwen3_next"),
    "granite_swa",  # its attention sinks make a head depend on k even at the first token
    *("gemma4_text", "gemma4-experts", "ergo"),  # a scaled stream, embeddings for each layer, and shared keys
]
WHOLE = ["bitnet", "deepseek_v3", "mamba", "mamba2", "qwen4_moe_text"]
ROWS = [
    {"clean": f"{i}ab=", "corrupted": f"{i}cd=", "answer": "1", "wrong_answer": "2", "subtask": "xy"[i % 2]}
    for i in range(8)
]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Importing some families makes transformers look for kernels on the hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("model_type", WITH_HEADS + WHOLE)
def test_every_method_equals_plain_hooks(model_type):
    row, details = outcome(model_type)
    assert row == ("Right, with whole sublayers" if model_type in WHOLE else "Right, with heads"), details


@pytest.mark.parametrize(
    ("model_type", "module"),
    [("opt-post-norm", "model.decoder.layers.0.self_attn_layer_norm"), ("zamba2", "shared_transformer")],
)
def test_what_is_not_a_sum_of_sublayers_is_refused_with_the_module_at_fault(model_type, module):
    row, details = outcome(model_type)
    assert row.startswith("Refused") and module in details


def test_the_census_notices_a_wrong_score(monkeypatch):
    weights = SplitAttention.input_weights
    monkeypatch.setattr(SplitAttention, "input_weights", lambda *each: [1.05 * x for x in weights(*each)])
    assert outcome("llama")[0] == "WRONG"


@pytest.fixture(
    scope="module", params=["jamba", "olmo2", "bloom", "deepseek_v3", "qwen3_next", "gemma4_text", "qwen4_moe_text"]
)
def model(request):
    return load_model(tiny_model(request.param), tiny.tokenizer())


@torch.no_grad()
def their_logits(model, tokens):
    return model.source(torch.tensor([tokens]), use_cache=False).logits[0, -1]


def test_the_full_circuit_is_the_clean_run_and_the_empty_one_the_corrupted_run(model):
    everything = np.ones(model.transformer.graph.n_edges, dtype=bool)
    experiment = Experiment(model.transformer, agreement.PAIRS, "logit-diff", 512)
    full, empty = run_circuits(experiment, [everything, ~everything])
    for found, side in (
        (full, "clean"),
        (empty, "corrupted"),
        (run_circuits(experiment.ablating("mean"), [everything])[0], "clean"),
    ):
        logits = [their_logits(model, getattr(pair, side)) for pair in agreement.PAIRS]
        expected = [x[pair.answer[0]] - x[pair.wrong[0]] for x, pair in zip(logits, agreement.PAIRS, strict=True)]
        torch.testing.assert_close(found.float(), torch.stack(expected), atol=1e-4, rtol=0)


def test_a_knockout_equals_the_circuit_of_all_other_edges(model):
    edges, experiment = (
        np.arange(model.transformer.graph.n_edges),
        Experiment(model.transformer, agreement.PAIRS, "kl", 512),
    )
    sets = [edges[first::7] for first in range(3)]
    fast = intervene(experiment, knocked_out, sets)
    assert fast[2:, 0].min() > 1e-3
    torch.testing.assert_close(
        fast, intervene(experiment, run_alone, [np.delete(edges, each) for each in sets]), atol=1e-5, rtol=0
    )


def test_generation_equals_one_token_at_a_time(model):
    requests = [Request(pair.clean, limit) for pair, limit in zip(agreement.PAIRS, [3, 1, 2], strict=False)]
    replies = generate(model.transformer, requests)
    guessed = [replace(each, draft=(reply[0] + 1, 5)) for each, reply in zip(requests, replies, strict=True)]
    assert generate(model.transformer, guessed) == replies  # nothing of a wrong draft stays in the cache
    for request, reply in zip(requests, replies, strict=True):
        expected = ()
        for _ in range(request.limit):
            expected += (int(their_logits(model, request.prompt + expected).argmax()),)
        assert reply == expected


def test_a_study_of_a_hybrid_is_stored_reported_evaluated_and_exported(tmp_path):
    options = {"tokenizer": tiny.tokenizer(), "progress": False}
    source = tiny_model("jamba")
    edgewise.stability(ROWS, source, method="fisher", refine=2, out=tmp_path / "run", **options)
    run = edgewise.load(tmp_path / "run")
    assert {name[0] for name in run.circuit().node_scores.index} == set("iams")
    assert run.charts and set(run.differences("x", "y")["kind"]) == {"edge", "head", "layer"}
    every_edge = list(run.circuit().scores.index)
    assert edgewise.evaluate(run, circuit=every_edge, random=0, model=source, **options)["faithfulness"] == 1
    edgewise.export(run, tmp_path / "scores.csv")
    assert "input->s0," in (tmp_path / "scores.csv").read_text()
    with pytest.raises(EdgewiseError, match="MIB's format describes only"):
        edgewise.export(run, tmp_path / "circuit.json")


def test_attention_that_is_kept_whole_is_named():
    run = edgewise.circuit(ROWS, tiny_model("deepseek_v3"), tokenizer=tiny.tokenizer(), steps=1, progress=False)
    assert "input->a0" in run.circuit().scores
    assert any("not split into heads, since q, k and v are not linear" in notice for notice in run.summary["notices"])


def test_patching_a_whole_sublayer_equals_a_hook_on_it(tmp_path):
    source, tokenizer = tiny_model("mamba"), tiny.tokenizer()
    edgewise.patch(ROWS[:1], source, tokenizer=tokenizer, out=tmp_path, progress=False)
    found = json.loads((tmp_path / "summary.json").read_text())["patching"]
    assert found["nodes"][1] == ["s1"] and "s1" in (tmp_path / "report.html").read_text()

    def difference(side):
        logits = source(torch.tensor([[0, *tokenizer.encode(ROWS[0][side])]]), use_cache=False).logits[0, -1]
        return (logits[tokenizer.encode("1")] - logits[tokenizer.encode("2")]).item()

    mixer, outputs, is_swapped = source.backbone.layers[1].mixer, [], torch.tensor([0, 0, 1, 1, 0]).bool()[:, None]
    with mixer.register_forward_hook(lambda _, __, output: outputs.append(output)):
        clean = difference("clean")
    with mixer.register_forward_hook(lambda _, __, output: outputs[0].where(is_swapped, output)):
        patched = difference("corrupted")
    expected = (patched - difference("corrupted")) / (clean - difference("corrupted"))
    assert found["heads"]["swap"]["recovery"][1] == [pytest.approx(expected, abs=1e-4)]
