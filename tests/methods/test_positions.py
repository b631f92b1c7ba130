import numpy as np
import pytest
import torch

from edgewise.engine.positions import from_the_end
from edgewise.methods import scoring as positions
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import method_sums
from edgewise.options.groups import ScoringOptions
from tests import tiny, twin
from tests.methods.test_fisher import slow as slow_fisher

EDGES = ("input->a0.h1<k>", "a0.h2->a1.h3<v>", "m0->a2.h0<q>", "a1.h0->m2", "a2.h1->logits")


def in_turns(pair):
    """Positions whose tokens are not neighbours, and which differ between pairs."""
    return tuple("abc"[(at + pair.index) % 3] for at in range(len(pair.clean)))


def scored(family, pairs, options, naming=in_turns, batch_tokens=30):
    pairs = tiny.in_blocks(pairs, 2)
    experiment = Experiment(tiny.model(family).transformer, pairs, options.metric, batch_tokens)
    experiment = experiment.ablating(options.ablation)
    return experiment, positions.score_positions(experiment, options, {pair: naming(pair) for pair in pairs})


def only_at(name, pair, source):
    """The outputs that ablate an edge at one position: corrupted there, and clean at the other tokens."""
    clean, corrupted = (twin.run(source, twin.embed(source, row))[1] for row in (pair.clean, pair.corrupted))
    is_there = torch.tensor([own == name for own in in_turns(pair)])[:, None]
    return {node: corrupted[node].where(is_there, clean[node]) for node in clean}


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "pythia"])
@pytest.mark.parametrize(("method", "steps"), [("eap", None), ("eap-ig", 5), ("exact", None)])
def test_a_position_scores_as_the_twin_does_with_only_its_tokens_ablated(family, method, steps, monkeypatch):
    source, pairs = tiny.model(family).source, tiny.pairs((1,))[1:3]
    options = ScoringOptions(method=method, metric="logit-diff", edges=EDGES if method == "exact" else ())
    experiment, sums = scored(family, pairs, options)
    expected = torch.zeros(3, len(EDGES), dtype=torch.float64)
    for row, name in enumerate(sums.names):
        for pair in pairs:
            monkeypatch.setattr(twin, "ablated_outputs", lambda *_, n=name, p=pair: only_at(n, p, source))
            if method == "exact":
                clean, *patched = twin.patched(source, pair, "logit-diff", [(), *([edge] for edge in EDGES)])
                expected[row] += torch.stack(patched) - clean
            else:
                by_name = twin.attribution(source, pair, "logit-diff", steps)
                expected[row] += torch.tensor([by_name[edge] for edge in EDGES])
    found = sums.edges if method == "exact" else sums.edges[:, experiment.model.graph.edge_numbers(EDGES)]
    assert expected.abs().max(1).values.min() > 1e-4
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12)  # the sums are kept in float32


def test_a_fisher_score_at_a_position_is_the_fisher_score_of_ablating_only_there(monkeypatch):
    pair, options = tiny.pairs()[1], ScoringOptions(method="fisher", metric="kl")
    experiment, sums = scored("llama", [pair], options)
    source, edges = tiny.model("llama").source, experiment.model.graph.edge_numbers(EDGES)
    for row, name in enumerate(sums.names):
        monkeypatch.setattr(twin, "ablated_outputs", lambda *_, n=name: only_at(n, pair, source))
        np.testing.assert_allclose(sums.edges[row, edges], slow_fisher(source, pair, 2, EDGES), rtol=1e-6, atol=1e-14)


@pytest.mark.parametrize(("method", "ablation"), [("eap-ig", "corrupted"), ("eap", "mean"), ("eap", "zero")])
def test_positions_add_up_to_the_scores_in_every_block(method, ablation, monkeypatch):
    monkeypatch.setattr(positions, "_SCORES_AT_ONCE", 8000)  # so that the pairs are taken in turns
    options = ScoringOptions(method=method, metric="logit-diff", ablation=ablation)
    experiment, sums = scored("qwen3", tiny.pairs((1,)), options, from_the_end)
    whole, graph = method_sums(experiment, options)[0].numpy(), experiment.model.graph
    np.testing.assert_allclose(sums.edges.sum(0), whole.sum(0), atol=1e-6)
    np.testing.assert_allclose(sums.nodes.sum(1), [np.bincount(graph.edge_sources, row) for row in whole], atol=1e-6)
    assert sums.counts.tolist() == [3, 2]
    assert sums.names[-1] == "−1" and len(sums.names) == (7 if ablation == "corrupted" else 12)
