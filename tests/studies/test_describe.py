"""Descriptions of nodes, against plain hooks on the Hugging Face model, and on a circuit that was planted."""

from random import Random

import numpy as np
import pytest
import torch
from torch import nn

import edgewise
from benchmarks.census.tiny_models import tiny_model
from benchmarks.ground_truth import planted
from edgewise import EdgewiseError
from tests import seams, tiny

MODULES = {
    "gpt2": ("transformer.h.{}.attn.c_proj", "transformer.h.{}.mlp"),
    "pythia": ("gpt_neox.layers.{}.attention.dense", "gpt_neox.layers.{}.mlp"),
    "llama": ("model.layers.{}.self_attn.o_proj", "model.layers.{}.mlp"),
}
QUIET = {"progress": False}


def rows(n=8, subtask="all"):
    rng, made = Random(0), []
    for first in "abcdefghijklmnop"[:n]:
        one, other = rng.sample("qrstuvw", 2)
        prompts = {"prompt": f"{first}:{one}xy=", "corrupted": f"{first}:{other}xy=", "spans": f"key={one}"}
        made.append(prompts | {"answer": one.upper(), "wrong_answer": other.upper(), "subtask": subtask})
    return made


@torch.no_grad()
def hooked(model, family, node, row, positions=slice(None)):
    """The last token's logits on the clean prompt, and with the node patched at `positions`."""
    (out, mlp), (layer, _, head), kept = MODULES[family], node[1:].partition(".h"), []

    def patch(x):
        kept.append(x)
        x, columns = x.clone(), slice(int(head) * x.shape[-1] // 4, (int(head) + 1) * x.shape[-1] // 4) if head else ...
        x[:, positions, columns] = kept[0][:, positions, columns]
        return x

    def logits(text):
        return model(torch.tensor([[0, *tiny.tokenizer().encode(text)]])).logits[0, -1].double()

    clean, module = logits(row["prompt"]), model.get_submodule((out if head else mlp).format(layer))
    hook = module.register_forward_pre_hook if head else module.register_forward_hook
    with hook(lambda _, given, *result: patch(result[0] if result else given[0])):
        logits(row["corrupted"])
        return clean, logits(row["prompt"])


def lead(logits, row):
    (right,), (wrong,) = (tiny.tokenizer().encode(row[column]) for column in ("answer", "wrong_answer"))
    return float(logits[right] - logits[wrong])


@pytest.mark.parametrize("family", MODULES)
def test_effects_and_attention_are_those_of_plain_hooks(family):
    model, table = tiny.hugging_face(family), rows()
    run = edgewise.circuit(table, model, tokenizer=tiny.tokenizer(), metric="logit-diff", method="eap", **QUIET)
    places = {"key": slice(3, 4), "after key": slice(4, 6), "last token": slice(6, 7)}
    for node in "a0.h1", "a1.h2", "m0", "m2":
        described = run.describe(node, n=8, **QUIET)
        place = described.places.index[0]
        for label, positions in ("patched whole", slice(None)), (f"patched at {place} alone", places[place]):
            effects = [
                np.subtract(*(lead(x, row) for x in hooked(model, family, node, row, positions))) for row in table
            ]
            value, low, high = described.effects.loc[label]
            assert value == pytest.approx(np.mean(effects), rel=1e-3, abs=1e-6)
            assert (high - low) / 2 == pytest.approx(2.365 * np.std(effects, ddof=1) / 8**0.5, rel=5e-3, abs=1e-6)
        if node == "m2":  # nothing comes after it
            assert described.effects.loc["patched for the output alone", "value"] == pytest.approx(
                described.effect, rel=1e-3
            )
        if node.startswith("a") and place != "after key":
            tokens = torch.tensor([[0, *tiny.tokenizer().encode(row["prompt"])] for row in table])
            pattern = model(tokens, output_attentions=True).attentions[int(node[1])][
                :, int(node[-1]), places[place].start
            ]
            expected = {"first token": slice(0, 1), "before key": slice(1, 3)} | places
            for name, share in described.attention["share"].items():
                assert share == pytest.approx(pattern[:, expected[name]].sum(1).mean().item(), rel=1e-3)
            assert described.attention["share"].sum() > 0.95


def test_the_promoted_tokens_are_those_whose_logits_fall_most_without_the_node(monkeypatch):
    model, (row,) = tiny.hugging_face("llama"), rows(1)
    run = edgewise.circuit([row], model, tokenizer=tiny.tokenizer(), metric="logit-diff", method="eap", **QUIET)
    clean, patched = hooked(model, "llama", "m2", row)
    corrupted = hooked(model, "llama", "m2", row | {"prompt": row["corrupted"]})[0]
    answers = tiny.tokenizer().encode(row["answer"] + row["wrong_answer"])
    plausible = torch.cat([clean.topk(100).indices, corrupted.topk(100).indices, torch.tensor(answers)]).unique()
    change = (clean - patched)[plausible] - (clean - patched)[plausible].mean()
    described = run.describe("m2", **QUIET)
    assert described.promotes["change"].tolist() == pytest.approx(change.topk(5).values.tolist(), rel=1e-3)
    assert described.suppresses["change"].tolist() == pytest.approx((-(-change).topk(5).values).tolist(), rel=1e-3)
    assert described.promotes.index[0] == tiny.model("llama").tokenizer.spelling(int(plausible[change.argmax()]))


@pytest.mark.parametrize(("family", "ablation"), [("gemma2", "corrupted"), ("pythia", "mean"), ("llama", "zero")])
def test_an_effect_is_that_of_knocking_out_every_edge_from_the_node(family, ablation):
    """The corrupted prompts are longer, and each subtask has a mean of its own."""
    table = [row | {"corrupted": f"zz{row['corrupted']}"} for name in "ab" for row in rows(4, name)]
    table = [row | {"prompt": row["subtask"] + row["prompt"]} for row in table]
    options = {"metric": "logit-diff", "method": "eap", "ablation": ablation, "tokenizer": tiny.tokenizer()}
    run = edgewise.circuit(table, tiny.hugging_face(family), **options, **QUIET)
    for node, direct in ("a1.h0", False), ("m0", False), ("a1.h0", True):
        edges = [f"{node}->logits"] if direct else [node]
        found = edgewise.evaluate(run, circuit=edges, knockout=True, random=0, **QUIET)
        effects = run.describe(node, n=8, **QUIET).effects["value"]
        effect = effects["patched for the output alone" if direct else "patched whole"]
        assert effect == pytest.approx(found["full"] - found["metric"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral"])
def test_a_neuron_or_an_expert_is_described_as_any_node_is(family):
    model = tiny.hugging_face(family) if family in tiny.CONFIGS else tiny_model(family)
    options = {"metric": "logit-diff", "method": "eap", "neurons": True, "tokenizer": tiny.tokenizer()}
    run = edgewise.circuit(rows(), model, **options, **QUIET)
    (stored,) = run.circuit().top_neurons(1)
    assert stored in run.tables["What the largest nodes do"]["node"].tolist()
    for neuron in stored, run.circuit().neuron_scores.filter(like="m0.").abs().idxmax():
        found = edgewise.evaluate(run, circuit=[neuron], knockout=True, random=0, **QUIET)
        assert run.describe(neuron, n=8, **QUIET).effect == pytest.approx(found["full"] - found["metric"], rel=2e-3)
    with pytest.raises(EdgewiseError, match="Those of m0 run from"):
        run.describe("m0.n9999", **QUIET)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    model, tokenizer = planted.model()
    out = tmp_path_factory.mktemp("planted")
    return edgewise.stability(planted.task(), model, tokenizer=tokenizer, n=32, out=out, **QUIET)


def test_the_findings_say_how_two_planted_circuits_differ(study):
    (finding,) = (each for each in study.findings if each.startswith("This is how"))
    assert ("In A, a" in finding or "In B, a" in finding) and "In C, a" in finding  # A and B have one circuit
    assert "promotes the answer" in finding
    own, other = study.describe("a1.h1", "A"), study.describe("a1.h1", "C")
    assert own.effect > 1 and abs(other.effect) < 0.1 * own.effect
    assert repr(other).startswith("a1.h1 does next to nothing here.")
    assert own.answers.loc["answer", "promoted"] == 1


def test_a_stored_description_needs_no_model_and_is_what_patching_gives_now(study, monkeypatch):
    loads, stored = seams.count_loads(monkeypatch), edgewise.load(study.path).describe("a1.h1", "A")
    assert not loads
    assert repr(stored) == repr(study.describe("a1.h1", "A", n=8, **QUIET))
    assert "<table" in stored._repr_html_()
    with pytest.raises(EdgewiseError, match="Give it again from Python"):
        edgewise.load(study.path).describe("a1.h1", "A", n=9)


@pytest.mark.parametrize(("node", "message"), [("input", "whole corruption"), ("a7.h0", "run from 'a0.h0' to")])
def test_what_is_no_inner_node_is_refused(study, node, message):
    with pytest.raises(EdgewiseError, match=message):
        study.describe(node)


def test_a_classifiers_node_is_described_by_the_classes_that_it_promotes():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(16, 4)
    labels = model(inputs).argmax(1).tolist()
    wrong = [(label + 1) % 3 for label in labels]
    table = [
        {"image": x, "label": a, "corrupted": -x, "wrong_answer": b}
        for x, a, b in zip(inputs, labels, wrong, strict=True)
    ]
    run = edgewise.circuit(table, model, metric="logit-diff", method="eap", **QUIET)
    change = (model[:2](inputs) - model[:2](-inputs))[:, 2] * (model[2].weight[labels, 2] - model[2].weight[wrong, 2])
    described = run.describe("0.n2", n=16, **QUIET)
    assert described.effect == pytest.approx(change.mean().item(), rel=1e-3)
    assert set(described.promotes.index) <= {"0", "1", "2"} and described.attention.empty


@pytest.mark.parametrize(("sign", "where"), [(-1, "where that helps the answer"), (1, "in some examples")])
def test_a_neuron_that_acts_both_ways_has_its_tokens_named(sign, where):
    """It writes "P" after "(" or after "[", and half of the rows have these the other way round."""
    model, (token,) = tiny.hugging_face("llama", layers=1), tiny.tokenizer().encode("P")
    layer = model.model.layers[0]
    layer.self_attn.o_proj.weight.data.zero_()
    layer.mlp.down_proj.weight.data[:, 0] = sign * model.lm_head.weight[token] / model.model.norm.weight
    table = [
        {"prompt": first + own, "corrupted": first + other, "answer": answer, "wrong_answer": wrong}
        for first, (own, other, answer, wrong) in zip("abcd", ["([PS", "[(SP"] * 2, strict=True)
    ]
    run = edgewise.circuit(table, model, tokenizer=tiny.tokenizer(), metric="logit-diff", method="eap", **QUIET)
    described = run.describe("m0.n0", **QUIET)
    assert described.promotes.loc["P", "examples"] == described.suppresses.loc["P", "examples"] == 0.5
    assert "'P'" in repr(described) and where in repr(described) and sign * described.effect < 0
