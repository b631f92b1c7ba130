"""The mask's own arithmetic, against autograd and PyTorch's Adam."""

import numpy as np
import pytest
import torch

from edgewise.circuits.hard import prune, pruned_to_size, top_edges
from edgewise.methods import masks
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import run_circuits
from edgewise.methods.masks import MaskState, TrainingBatch, score_gradient, size_and_batch, soft_mask
from tests import tiny

RNG = np.random.default_rng(0)
SCORES, SLOPES = RNG.normal(size=(2, 50))


def test_the_gradient_passes_through_the_threshold(monkeypatch):
    monkeypatch.setattr(masks, "_LEAST_WEIGHT", 0)
    assert soft_mask(SCORES, 7).sum() == pytest.approx(7)
    expected = [SLOPES @ (soft_mask(SCORES + d, 7) - soft_mask(SCORES - d, 7)) / 2e-5 for d in 1e-5 * np.eye(50)]
    np.testing.assert_allclose(score_gradient(SCORES, 7, lambda weights: SLOPES), expected, atol=1e-6)


def test_a_step_is_adams():
    state = MaskState.starting_from(SCORES)
    assert np.argmax(state.scores) == np.argmax(np.abs(SCORES))
    scores = torch.tensor(state.scores, requires_grad=True)
    adam = torch.optim.Adam([scores], 0.1, (masks._MOMENTUM, masks._VARIANCE_MOMENTUM), eps=1e-30)
    for step, gradient in enumerate(RNG.normal(size=(4, 50)) * (SLOPES > 0)):
        state, scores.grad = state.after_step(gradient, step, 0.1), torch.tensor(gradient)
        adam.step()
    np.testing.assert_allclose(state.scores, scores.detach(), atol=1e-12)


def test_steps_cover_sizes_log_uniformly_and_batches_by_their_probability():
    probabilities = [0.5, 0.2, 0.2, 0.1]
    sizes, batches = np.array([size_and_batch(step, 0, 32768, probabilities) for step in range(200)]).T
    by_both = np.histogram2d(np.log2(sizes), batches, [[4, 8, 12], range(5)])[0]
    np.testing.assert_allclose(by_both, 100 * np.array([probabilities] * 2), atol=3)
    assert by_both.sum() == 200 and size_and_batch(0, 1, 32768, probabilities)[0] != sizes[0]


def test_the_loss_is_the_distance_from_the_whole_model_on_either_side():
    experiment = Experiment(tiny.model("gpt2").transformer, tiny.pairs((1,)), "logit-diff", 512)
    (batch,), n_edges = experiment.batches(), experiment.model.graph.n_edges
    circuit, training = np.arange(n_edges) % 5 > 0, TrainingBatch.of(experiment, batch)
    own, full = run_circuits(experiment, [circuit, np.ones(n_edges, bool)])
    assert (own > full).any() and (own < full).any()
    assert training.loss(training.runner.run(circuit, batch.clean).requires_grad_()).item() == pytest.approx(
        float((own - full).abs().sum())
    )


@pytest.mark.parametrize("size", [1, 20, 10**6])
def test_a_size_counts_the_edges_that_are_left_after_pruning(size):
    graph = tiny.model("gpt2").transformer.graph
    values = RNG.random(graph.n_edges)
    circuits = [prune(graph, top_edges(values, k)) for k in range(graph.n_edges + 1)]
    expected = [circuit for circuit in circuits if circuit.sum() <= size][-1]
    assert np.array_equal(pruned_to_size(graph, values, size), expected)
