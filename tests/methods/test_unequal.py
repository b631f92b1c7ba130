"""Pairs of any two lengths, against the model's own output on each prompt and against the slow twin."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from benchmarks.census.tiny_models import tiny_model
from edgewise.engine.pairs import Pair
from edgewise.engine.positions import from_the_end
from edgewise.engine.responses import along_samples
from edgewise.methods.activations import patch_activations
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import intervene, knocked_out, run_alone
from edgewise.methods.scoring import method_sums, score_positions
from edgewise.models.loading.language_model import load_model
from edgewise.options.groups import ScoringOptions
from tests import tiny, twin
from tests.computations import attribute
from tests.methods.test_fisher import slow as slow_fisher

FAMILIES = ["gpt2", "pythia", "gemma2", "llama"]
EDGES = ["input->a0.h1<v>", "input->a1.h2<v>", "input->a1.h2<k>", "input->a2.h0<v>", "a0.h3->m1", "a1.h1->logits"]
PAIRS = [
    Pair(0, (0, 5, 6, 7, 8), (0, 5, 9, 10, 11, 7, 8), (12,), (13,)),
    Pair(1, (0, 5, 9, 10, 11, 7, 8, 4), (0, 5, 6, 7, 8, 3), (12, 4), (13,)),
    Pair(2, (0, 5, 6, 7), (0, 5, 20, 21, 5, 6, 7), (12,), (13,)),
    Pair(3, (0, 5, 6, 7), (0, 5), (12,), (13,)),
    Pair(4, (0, 5, 6, 7), (0, 5, 9, 7), (12,), (13,)),
]


def random_pairs(seed, count=12):
    """Few tokens make shared text, repeats, and prompts that start or end with the whole of the other."""
    rng, pairs = Random(seed), []

    def draw(least, most):
        return tuple(rng.choices(range(2, 6), k=rng.randint(least, most)))

    while len(pairs) < count:
        start, end, answer = draw(0, 4), draw(0, 3), draw(1, 3)
        clean, corrupted = (start + draw(0, 6) + end for _ in range(2))
        if clean and corrupted and clean != corrupted:
            tail = draw(len(answer) - 1, len(answer) - 1)
            pairs.append(Pair(len(pairs), clean + answer[:-1], corrupted + tail, answer, (7,)))
    return pairs


@torch.no_grad()
def own_logits(model, pairs, side):
    rows = ((getattr(pair, side), len(pair.answer)) for pair in pairs)
    return torch.cat([model.source(torch.tensor([row]), use_cache=False).logits[0, -n:] for row, n in rows])


def loaded(family):
    if family in tiny.CONFIGS:
        return tiny.model(family)
    return load_model(tiny_model(family), tiny.tokenizer(), dtype="float64")


@pytest.mark.parametrize(("seed", "family"), list(enumerate([*tiny.CONFIGS, "mamba", "olmo2", "gemma4_text"])))
def test_the_empty_circuit_is_the_corrupted_prompts_own_run_and_the_whole_graph_the_clean_ones(seed, family):
    model = loaded(family)
    graph, experiment = model.transformer.graph, Experiment(model.transformer, random_pairs(seed), "kl", 80)
    cases = [(np.zeros(graph.n_edges, bool), "corrupted"), (graph.edge_sources > 0, "corrupted")]
    for batch in experiment.batches():
        runner = experiment.runner_on(batch)
        for circuit, side in [*cases, (np.ones(graph.n_edges, bool), "clean")]:
            *_, knocked = knocked_out(experiment, batch, [np.flatnonzero(~circuit)])
            for final in runner.run(circuit, batch.clean), knocked[0]:
                expected = own_logits(model, batch.pairs, side).double()
                torch.testing.assert_close(model.transformer.logits(final), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("seed", "method"), list(enumerate(["eap", "eap-ig", "fisher", "exact"])))
def test_tokens_before_the_first_difference_score_zero(seed, method):
    """They are not cached here, so their scores are computed."""
    model, pairs = tiny.model("llama").transformer, [*random_pairs(seed), PAIRS[3]]
    metric = tiny.log_likelihood if method == "eap" else "kl"
    options = ScoringOptions(method=method, metric=metric, edges=tuple(EDGES) if method == "exact" else ())

    class Uncached(Pair):
        start = 0

    names = {
        Uncached(**vars(pair)): tuple("same" if at < pair.start else "later" for at in range(len(pair.clean)))
        for pair in pairs
    }
    sums = score_positions(Experiment(model, list(names), metric, 80), options, names)
    assert sums.names == ["same", "later"]
    assert np.abs(sums.edges[0]).max() < 1e-12 and np.abs(sums.edges[1]).max() > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("metric", "steps"), [("kl", 3), (tiny.log_likelihood, None)])
def test_estimates_equal_slow(family, metric, steps):
    model = tiny.model(family)
    slow = [twin.attribution(model.source, pair, metric, steps) for pair in PAIRS]
    expected = [[each[name] for name in model.transformer.graph.edge_names()] for each in slow]
    for batch_tokens in 1, 512:
        fast = attribute(Experiment(model.transformer, PAIRS, metric, batch_tokens), steps, n_blocks=len(PAIRS))
        np.testing.assert_allclose(fast, expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_patched_runs_equal_slow(family):
    model = tiny.model(family)
    graph, experiment = model.transformer.graph, Experiment(model.transformer, tiny.in_blocks(PAIRS, 5), "kl", 512)
    slow = torch.stack([twin.patched(model.source, pair, "kl", [[edge] for edge in EDGES]) for pair in PAIRS])
    torch.testing.assert_close(patch_exactly(experiment, graph.edge_numbers(EDGES)), slow, atol=1e-10, rtol=0)

    names, edges = np.array(graph.edge_names()), np.random.default_rng(0).permutation(graph.n_edges)[::2]
    sets = [set(names[edges]), {*names} - {*names[edges]}]
    slow = torch.stack([twin.distances(model.source, pair, sets) for pair in PAIRS], 1)
    fast = torch.stack([intervene(experiment, each, [edges])[2, 0] for each in (knocked_out, run_alone)])
    torch.testing.assert_close(fast, slow, atol=1e-10, rtol=0)


def test_fisher_scores_equal_slow():
    model, options = tiny.model("llama"), ScoringOptions(method="fisher", metric="kl")
    fast = method_sums(Experiment(model.transformer, tiny.in_blocks(PAIRS[:3], 3), "kl", 512), options)[0]
    slow = np.stack([slow_fisher(model.source, pair, 2, EDGES) for pair in PAIRS[:3]])
    np.testing.assert_allclose(fast[:, model.transformer.graph.edge_numbers(EDGES)], slow, rtol=1e-6, atol=1e-14)


@pytest.mark.parametrize("family", ["gemma2", "mamba", "gemma4_text"])
def test_a_masks_gradient_is_that_of_its_run(family):
    experiment, rng = Experiment(loaded(family).transformer, PAIRS, "kl", 512), np.random.default_rng(0)
    (batch,) = experiment.batches()
    runner, metric = experiment.runner_on(batch), experiment.metric_on(batch)
    weights, direction = rng.uniform(0.1, 0.9, (2, experiment.model.graph.n_edges))
    high, low = (float(metric(runner.run(weights + h * direction, batch.clean)).sum()) for h in (1e-6, -1e-6))
    gradient = runner.gradient(weights, batch.clean, metric.objective)
    assert gradient @ direction == pytest.approx((high - low) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_an_added_sentence_enters_by_the_edges_from_the_input_though_no_embedding_differs(family):
    model, pair = loaded(family), PAIRS[2]
    experiment, graph = Experiment(model.transformer, [pair], "logit-diff", 512), model.transformer.graph
    clean, corrupted = (own_logits(model, [pair], side)[0, 12:14].diff() for side in ("clean", "corrupted"))
    scores = attribute(experiment, 200, n_blocks=1)[0]
    assert float(scores[graph.edge_sources == 0].sum()) == pytest.approx(float(clean - corrupted), rel=0.02)


def test_positions_add_up_to_the_scores():
    experiment = Experiment(tiny.model("gpt2").transformer, PAIRS, "kl", 512)
    options = ScoringOptions(method="eap-ig", metric="kl")
    sums = score_positions(experiment, options, {pair: from_the_end(pair) for pair in PAIRS})
    np.testing.assert_allclose(sums.edges.sum(0), method_sums(experiment, options)[0][0], atol=1e-6)


@torch.no_grad()
def test_activation_patching_equals_hooks_on_the_corrupted_prompt_as_written():
    model = tiny.model("llama")
    # Each pair has, for its last three clean positions, the corrupted position that is patched.
    cases = {
        PAIRS[0]: {2: 4, 3: 5, 4: 6},
        Pair(1, (0, 5, 9, 10, 8), (0, 5, 6, 8), (12,), (13,)): {2: None, 3: 2, 4: 3},
    }
    found = patch_activations(Experiment(model.transformer, list(cases), "logit-diff", 512), model.tokenizer)

    def patched(module, pair, at, columns=slice(None)):
        seen = []

        def swap(_, inputs):
            seen.append(inputs[0].clone())
            if len(seen) == 2 and cases[pair][at] is not None:
                seen[1][0, cases[pair][at], columns] = seen[0][0, at, columns]
            return seen[-1], *inputs[1:]

        with module.register_forward_pre_hook(swap):
            return -float([own_logits(model, [pair], side) for side in ("clean", "corrupted")][1][0, 12:14].diff())

    def values(recovery):
        return found.corrupted + np.multiply(recovery.recovery, found.clean - found.corrupted)

    layers = model.source.model.layers
    stream = [[np.mean([patched(layer, pair, at) for pair in cases]) for at in (2, 3, 4)] for layer in layers]
    np.testing.assert_allclose(values(found.stream), stream, atol=1e-5)
    head = [np.mean([patched(layer.self_attn.o_proj, pair, 4, slice(8, 16)) for pair in cases]) for layer in layers]
    np.testing.assert_allclose(values(found.heads["prediction"])[:, 1], head, atol=1e-5)


def test_samples_follow_the_whole_of_each_prompt():
    (sampled,) = along_samples(tiny.model("gpt2").transformer, PAIRS[1:2], 1, "seed", 512)
    assert sampled.prompt_tokens == ((0, 5, 9, 10, 11, 7, 8), (0, 5, 6, 7, 8))
    assert sampled.clean[-1] == sampled.corrupted[-1] == sampled.answer[0]


def test_llama_4s_scores_do_not_depend_on_the_batch():
    """It scales some layers' queries by their position, here from the 50th token on, past any trial batch."""
    source = tiny_model("llama4_text")
    for layer in source.model.layers:
        vars(layer.self_attn).update(floor_scale=50, attn_scale=1.0, attn_temperature_tuning=True, use_rope=False)
    model, start = load_model(source, tiny.tokenizer(), dtype="float64"), tuple(range(30, 80))
    pairs = [
        *tiny.pairs(),
        replace(PAIRS[4], index=5, clean=start + PAIRS[4].clean, corrupted=start + PAIRS[4].corrupted),
    ]
    alone, together = (attribute(Experiment(model.transformer, pairs, "kl", n), 2, n_blocks=6) for n in (1, 512))
    torch.testing.assert_close(alone, together, atol=1e-10, rtol=0)
    (batch,) = Experiment(model.transformer, pairs, "kl", 512).batches()
    ours = model.transformer.logits(batch.run(batch.clean)[1])
    torch.testing.assert_close(ours, own_logits(model, batch.pairs, "clean").double(), atol=1e-4, rtol=0)
