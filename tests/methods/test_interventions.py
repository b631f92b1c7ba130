from functools import cache
from itertools import product

import numpy as np
import pytest
import torch

from edgewise.circuits.hard import prune
from edgewise.engine.pairs import Pair
from edgewise.engine.responses import along_samples
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import run_circuits
from edgewise.models.loading.language_model import load_model
from tests import tiny, twin
from tests.tiny import log_likelihood, pairs_for

OTHER_CASES = [
    ("gpt2", "logit-diff", "zero"),
    ("pythia", "prob-diff", "mean"),
    ("gemma2", "kl", "mean"),
    ("gemma3", "logit-diff", "zero"),
    ("llama", log_likelihood, "corrupted"),
]
CASES = [*((family, "kl", "corrupted") for family in tiny.CONFIGS), *OTHER_CASES]


@pytest.mark.parametrize(("family", "metric", "ablation"), CASES)
def test_exact_patching_equals_slow(family, metric, ablation):
    model, pairs = tiny.model(family).transformer, pairs_for(metric)[:3]
    graph, rng = model.graph, np.random.default_rng(0)
    # One edge into a q, a k, a v and the MLP of each layer, and two into the logits.
    names = [name for i in range(3) for name in (f"a{i}.h1<q>", f"a{i}.h2<k>", f"a{i}.h3<v>", f"m{i}")]
    destinations = [
        graph.destinations.index(name) for name in [*names, "logits", "logits"] if name in graph.destinations
    ]
    edges = rng.permutation([graph.first_edge[d] + rng.integers(len(graph.reads[d])) for d in destinations])
    sets = [set(), *({graph.edge_name(edge)} for edge in edges)]
    values = torch.stack(
        [twin.patched(tiny.model(family).source, pair, metric, sets, ablation, pairs) for pair in pairs]
    )
    fast = patch_exactly(Experiment(model, tiny.in_blocks(pairs, 3), metric, 512).ablating(ablation), edges)
    torch.testing.assert_close(fast, values[:, 1:] - values[:, :1], atol=1e-10, rtol=0)


def test_exact_kl_in_float32_is_never_negative_and_resolves_small_effects():
    narrow, wide = (
        Experiment(tiny.model("llama", d).transformer, tiny.pairs(), "kl", 20) for d in ("float32", "float64")
    )
    edges = np.arange(wide.model.graph.n_edges)
    scores, expected = (patch_exactly(experiment, edges, amount=0.01) for experiment in (narrow, wide))
    assert expected.median() < 1e-5
    assert scores.min() >= 0
    assert ((scores - expected) / expected).abs().median() < 1e-3


@pytest.mark.parametrize(("family", "metric", "ablation"), CASES)
def test_circuits_equal_slow(family, metric, ablation):
    model, pairs = tiny.model(family).transformer, pairs_for(metric)[:3]
    names, rng = np.array(model.graph.edge_names()), np.random.default_rng(1)
    circuits = [rng.random(len(names)) < share for share in (0, 0.12, 0.25, 0.6, 1)]
    expected = [
        twin.patched(tiny.model(family).source, pair, metric, [set(names[~c]) for c in circuits], ablation, pairs)
        for pair in pairs
    ]
    experiment = Experiment(model, pairs, metric, 20).ablating(ablation)
    for as_knockouts in False, True:
        fast = run_circuits(experiment, circuits, as_knockouts=as_knockouts, with_clean=True)
        torch.testing.assert_close(fast, torch.stack(expected, 1)[[-1, 0, 1, 2, 3, 4]], atol=1e-10, rtol=0)


def test_the_full_circuit_is_the_clean_run_and_the_empty_one_the_corrupted_run(family):
    model, pairs = tiny.model(family, "float32"), pairs_for("logit-diff")
    every = np.ones(model.transformer.graph.n_edges, dtype=bool)
    values = run_circuits(Experiment(model.transformer, pairs, "logit-diff", 512), [every, ~every])
    for pair, ours in zip(pairs, values.T, strict=True):
        with torch.no_grad():
            logits = model.source(torch.tensor([pair.clean, pair.corrupted])).logits[:, -1].double()
        torch.testing.assert_close(ours, logits[:, pair.answer[0]] - logits[:, pair.wrong[0]], atol=2e-5, rtol=0)


def test_dead_ends_do_nothing():
    model = tiny.model("gpt2").transformer
    circuit = np.random.default_rng(3).random(model.graph.n_edges) < 0.2
    pruned = prune(model.graph, circuit)
    assert 0 < pruned.sum() < circuit.sum()
    before, after = run_circuits(Experiment(model, tiny.pairs(), "kl", 512), [circuit, pruned])
    torch.testing.assert_close(before, after, atol=1e-12, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_joint_kl_agrees_with_full_enumeration(family):
    source = tiny.hugging_face(family, vocab_size=4)
    model = load_model(source, tiny.tokenizer(), dtype="float64").transformer
    clean, corrupted, edge = (0, 1, 2, 3), (0, 1, 3, 2), "input->logits" if family == "gemma2" else "m0->m1"

    @cache
    def log_probabilities(start, ablated_edges):
        ablated = twin.run(source, twin.embed(source, corrupted + start))[1]
        logits = twin.run(source, twin.embed(source, clean + start), ablated, ablated_edges.__contains__)[0]
        return logits[3:].log_softmax(-1)

    def log_probability(continuation, ablated_edges):
        return log_probabilities(continuation[:-1], ablated_edges)[range(3), continuation].sum()

    sequences = list(product(range(4), repeat=3))
    pairs = along_samples(model, [Pair(0, (*clean, 0, 0), (*corrupted, 1, 1), (0, 0, 0))], 3000, "0", 4096)
    experiment = Experiment(model, pairs, "joint-kl", 4096)
    sampled = {
        frozenset([edge]): patch_exactly(experiment, model.graph.edge_numbers([edge])).item() / len(pairs),
        frozenset(model.graph.edge_names()): run_circuits(experiment, [np.zeros(model.graph.n_edges, bool)])
        .mean()
        .item(),
    }
    p = torch.stack([log_probability(sequence, ()) for sequence in sequences])
    for edges, estimate in sampled.items():
        q = torch.stack([log_probability(sequence, edges) for sequence in sequences])
        assert estimate == pytest.approx(float((p.exp() * (p - q)).sum()), rel=0.02)
    counts = torch.tensor([sum(pair.answer == sequence for pair in pairs) for sequence in sequences])
    assert ((counts - 3000 * p.exp()).abs() < 4 * (3000 * p.exp()).sqrt() + 1).all()
