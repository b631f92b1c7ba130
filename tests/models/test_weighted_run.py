"""A run with a weight on every edge, and its gradient, against the slow twin."""

import numpy as np
import pytest
import torch

from benchmarks.census.tiny_models import tiny_model
from edgewise.methods.experiment import Experiment
from edgewise.models.decoder import weighted as mixing
from edgewise.models.decoder.weighted import CircuitRunner
from edgewise.models.loading.language_model import load_model
from tests import tiny, twin

CASES = [
    *((family, "corrupted") for family in ("gpt2", "pythia", "llama", "qwen3", "gemma2", "no-norm")),
    ("phi", "mean"),
    ("gemma3", "zero"),
]


def random_weights(graph, share):
    rng = np.random.default_rng(0)
    is_used = (rng.random(graph.n_edges) < share) | (graph.edge_sources == 0)
    is_used[graph.edge_numbers([f"{graph.sources[-1]}->logits"])] = True
    return rng.uniform(-0.2, 1.2, graph.n_edges) * is_used


def value_and_gradient(experiment, weights):
    (batch,) = experiment.batches()
    ablated = batch.corrupted if experiment.constant is None else experiment.ablated(batch)
    runner, metric = CircuitRunner(batch.model, batch.packed, ablated), experiment.metric_on(batch)
    return float(metric(runner.run(weights, batch.clean)).sum()), runner.gradient(
        weights, batch.clean, metric.objective
    )


@pytest.mark.parametrize(("share", "one_by_one"), [(0.12, True), (1, False)])
@pytest.mark.parametrize(("family", "ablation"), CASES)
def test_values_and_gradients_equal_slow(family, ablation, share, one_by_one, monkeypatch):
    monkeypatch.setattr(mixing, "_SPARSE", 0.5 * one_by_one)
    model, pairs = tiny.model(family), tiny.pairs()[1:3]
    graph, source = model.transformer.graph, model.source
    weights = random_weights(graph, share)
    leaf, total = torch.tensor(weights, requires_grad=True), 0
    amounts = dict(zip(graph.edge_names(), 1 - leaf, strict=True))
    for pair in pairs:
        clean, ablated = twin.embed(source, pair.clean), twin.ablated_outputs(source, pair, ablation, pairs)
        logits = twin.run(source, clean, ablated, lambda edge: True, amounts)[0]
        total = total + twin.measure("kl", pair, logits, twin.run(source, clean)[0])
    expected = torch.autograd.grad(total, leaf)[0].numpy() * (weights != 0)

    value, gradient = value_and_gradient(Experiment(model.transformer, pairs, "kl", 512).ablating(ablation), weights)
    assert value == pytest.approx(total.item(), abs=1e-10)
    assert np.count_nonzero(expected) >= 5
    np.testing.assert_allclose(gradient, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("model_type", ["jamba", "olmo2", "deepseek_v3", "qwen3_next", "gemma4_text"])
def test_gradients_equal_finite_differences_where_the_twin_has_no_hooks(model_type):
    """State-space mixers and experts, a norm across heads, whole attention, gated heads, and a scaled stream."""
    model = load_model(tiny_model(model_type), tiny.tokenizer(), dtype="float64").transformer
    experiment = Experiment(model, tiny.pairs((1,))[2:4], "logit-diff", 512)
    weights = random_weights(model.graph, 0.6)
    direction = 1e-6 * np.random.default_rng(1).normal(size=len(weights)) * (weights != 0)
    (above, _), (below, gradient) = (value_and_gradient(experiment, weights + sign * direction) for sign in (1, -1))
    assert gradient @ direction == pytest.approx((above - below) / 2, rel=1e-3)


def test_runners_that_share_their_memory_give_what_a_new_one_does():
    experiment = Experiment(tiny.model("gpt2").transformer, tiny.pairs()[:3], "kl", 1)
    for batch, share in zip(experiment.batches(), (1, 0.12, 0.6), strict=True):
        weights, objective = random_weights(batch.model.graph, share), experiment.metric_on(batch).objective
        shared, new = experiment.runner_on(batch), CircuitRunner(batch.model, batch.packed, batch.corrupted)
        final = shared.run(weights, batch.clean)
        found, expected = (runner.gradient(weights / 2, batch.clean, objective) for runner in (shared, new))
        np.testing.assert_allclose(found, expected, atol=1e-12, rtol=0)
        torch.testing.assert_close(final, new.run(weights, batch.clean), atol=1e-12, rtol=0)


def test_the_gradient_in_16_bits_is_near_that_in_64():
    weights = random_weights(tiny.model("llama").transformer.graph, 1)
    experiments = (
        Experiment(tiny.model("llama", d).transformer, tiny.pairs(), "kl", 512) for d in ("bfloat16", "float64")
    )
    narrow, wide = (value_and_gradient(experiment, weights)[1] for experiment in experiments)
    assert np.corrcoef(narrow, wide)[0, 1] > 0.98
