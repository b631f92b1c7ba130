"""`attribute`, against plain rewrites of each network's forward pass."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import edgewise
from edgewise import EdgewiseError
from edgewise.engine.pairs import UNKNOWN_CLASS, Pair
from edgewise.methods.experiment import Experiment
from edgewise.methods.fisher import Probes, RandomSigns, probe_seed
from edgewise.methods.interventions import knocked_out
from edgewise.models.classifiers.classifier import build_network
from edgewise.models.classifiers.network import Inputs, NetworkRunner
from tests import networks, tiny

LABELS = torch.tensor([2, 0, 1])


def log_likelihood(output):
    return output.log_softmax(-1)[torch.arange(3), LABELS]


class Twin:
    def __init__(self, name):
        self.model, self.plain, embed, self.clean, self.corrupted = networks.case(name)
        with torch.no_grad():
            self.start, self.other = embed(self.clean), embed(self.corrupted)
            self.intact, self.ablated = self.carried(self.start), self.carried(self.other)

    def run(self, change, start=None):
        return self.plain(self.model, self.start if start is None else start, lambda s, d, x: change(f"{s}->{d}", x))

    def carried(self, start):
        values = {}
        self.run(values.setdefault, start)
        return values

    def patched(self, edges):
        return self.run(lambda edge, x: self.ablated[edge] if edge in edges else x)

    def slopes(self, objective, start=None):
        """For each example and edge, the objective's slope as that edge's Δ is added to what it carries."""
        amounts = {edge: torch.zeros(3, dtype=torch.float64, requires_grad=True) for edge in self.intact}

        def nudged(edge, x):
            return x + amounts[edge].view(-1, *[1] * (x.ndim - 1)) * (self.ablated[edge] - self.intact[edge])

        slopes = torch.autograd.grad(objective(self.run(nudged, start)).sum(), list(amounts.values()))
        return pd.DataFrame(torch.stack(slopes, 1).numpy(), columns=list(amounts))

    def require(self, expected, metric, method, **options):
        scores = edgewise.attribute(self.model, self.clean, self.corrupted, metric, method, **options).scores
        assert sorted(scores.index) == sorted(expected.index)
        assert expected.abs().max() > 1e-7
        np.testing.assert_allclose(scores, expected[scores.index], rtol=0, atol=1e-5 * expected.abs().max())


@pytest.fixture(scope="module", params=["mlp", "cnn", "bert", "vit"])
def twin(request):
    return Twin(request.param)


def test_the_rewrite_is_the_model(twin):
    output = twin.model(twin.clean)
    torch.testing.assert_close(twin.patched(()), getattr(output, "logits", output))


@torch.no_grad()
def test_exact_patching_equals_the_rewrite(twin):
    clean = log_likelihood(twin.patched(()))
    expected = {edge: float((log_likelihood(twin.patched({edge})) - clean).mean()) for edge in twin.intact}
    twin.require(pd.Series(expected), log_likelihood, "exact")


@pytest.mark.parametrize("batch_tokens", [1, None])
def test_eap_equals_its_twin(twin, batch_tokens):
    twin.require(twin.slopes(log_likelihood).mean(), log_likelihood, "eap", batch_tokens=batch_tokens)


def test_eap_ig_equals_its_twin(twin):
    steps = [twin.slopes(log_likelihood, torch.lerp(twin.other, twin.start, k / 3)).mean() for k in range(3)]
    twin.require(sum(steps) / 3, log_likelihood, "eap-ig", steps=3)


def test_fisher_equals_its_twin(twin):
    with torch.no_grad():
        probes = Probes(twin.patched(()), twin.patched(set(twin.intact)), [1] * 3)
    length = 1 if twin.clean.is_floating_point() else twin.clean.shape[1]
    seeds = [probe_seed(Pair(i, (i,) * length, (3 + i,) * length, (UNKNOWN_CLASS,)), 0) for i in range(3)]
    drawn = [probes.from_signs(RandomSigns(seeds, [1] * len(seeds), k, 3).on("cpu")) for k in range(2)]
    twin.require(sum((twin.slopes(lambda z, u=u: z * u) ** 2).mean() for u in drawn) / 4, "kl", "fisher")


@pytest.mark.parametrize("ablation", ["zero", "mean"])
def test_other_ablations_equal_their_twins(twin, ablation):
    changed, axes = copy.copy(twin), (0, 1) if "a0.h0->n0a" in twin.intact or "a0.h0->m0" in twin.intact else 0
    changed.ablated = {edge: x.mean(axes, keepdim=True) * (ablation == "mean") for edge, x in twin.intact.items()}
    changed.require(changed.slopes(log_likelihood).mean(), log_likelihood, "eap", ablation=ablation)


def test_knockouts_equal_the_rewrite(twin):
    both = Inputs(torch.cat([twin.clean, twin.corrupted]))
    network, _ = build_network(twin.model, both[:4], None, torch.float64, None)
    network.feed = lambda rows: both[[tokens[0] for tokens, _ in rows]]
    experiment = Experiment(network, [Pair(i, (i,), (3 + i,), (0,)) for i in range(3)], "kl", 512)
    names = np.array(network.graph.edge_names())
    edges = np.arange(len(names))[::3]
    with torch.no_grad():
        (batch,) = experiment.batches()
        fast = torch.cat(list(knocked_out(experiment, batch, [edges])))
        torch.testing.assert_close(fast, torch.stack([twin.patched(set(names)), twin.patched(set(names[edges]))]))


def test_a_weighted_run_and_its_gradient_equal_the_rewrite(twin):
    network, _ = build_network(
        twin.model, Inputs(torch.cat([twin.clean, twin.corrupted])[:4]), None, torch.float64, None
    )
    clean, names = Inputs(twin.clean), network.graph.edge_names()
    with torch.no_grad():
        runner = NetworkRunner(network, clean, network.run(network.embed(Inputs(twin.corrupted)), clean)[0])
        corrupted = twin.model(twin.corrupted)
    torch.testing.assert_close(runner.run(np.zeros(len(names)), twin.start), getattr(corrupted, "logits", corrupted))

    weights = torch.rand(len(names), dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    expected = twin.run(lambda edge, x: torch.lerp(twin.ablated[edge], x, weights[names.index(edge)]))
    torch.testing.assert_close(runner.run(weights.detach().numpy(), twin.start), expected)
    gradient = runner.gradient(weights.detach().numpy(), twin.start, lambda z: log_likelihood(z).sum())
    np.testing.assert_allclose(gradient, torch.autograd.grad(log_likelihood(expected).sum(), weights)[0], atol=1e-9)


@pytest.mark.parametrize("layer_nodes", [1, 2])
def test_a_blocks_eap_score_is_the_sum_of_its_channels(layer_nodes):
    model, _, _, clean, corrupted = networks.case("cnn")
    fine, blocks = (
        edgewise.attribute(model, clean, corrupted, log_likelihood, layer_nodes=n).scores for n in (None, layer_nodes)
    )
    edge, among = ("stem->grouped", "[0-3]") if layer_nodes == 1 else ("stem.b1->grouped.b1", "[23]")
    assert blocks[edge] == pytest.approx(fine.filter(regex=rf"stem\.c{among}->grouped\.c{among}").sum())
    assert blocks.sum() == pytest.approx(fine.sum())
    assert "stem.b0->grouped.b1" not in blocks  # the convolution is grouped


def test_a_language_model_scores_as_in_a_study():
    model, tokenizer, texts = tiny.hugging_face("gpt2"), tiny.tokenizer(), [("abcd", "abed"), ("wxyz", "wayz")]
    rows = [{"clean": a, "corrupted": b, "answer": "!", "wrong_answer": "?"} for a, b in texts]
    options = {"tokenizer": tokenizer, "method": "eap", "metric": "logit-diff", "bos": False, "progress": False}
    expected = edgewise.circuit(rows, model, **options).circuit().scores
    clean, corrupted = (torch.tensor([tokenizer.encode(text) for text in side]) for side in zip(*texts, strict=True))
    right, wrong = tokenizer.encode("!?")
    for last in lambda out: out[:, -1], lambda out: out.logits[:, -1]:
        found = edgewise.attribute(model, clean, corrupted, lambda out, f=last: f(out)[:, right] - f(out)[:, wrong])
        np.testing.assert_allclose(found.scores, expected, atol=1e-5 * expected.abs().max())


def test_padding_changes_no_score():
    model, _, _, clean, corrupted = networks.case("bert")
    mask = torch.ones(3, 7, dtype=torch.long).index_fill(1, torch.tensor([5, 6]), 0)
    padded = ({"input_ids": torch.cat([x, x[:, :2]], 1), "attention_mask": mask} for x in (clean, corrupted))
    expected = edgewise.attribute(model, clean, corrupted, log_likelihood).scores
    np.testing.assert_allclose(edgewise.attribute(model, *padded, log_likelihood).scores, expected, atol=1e-9)


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(4, 6), function, nn.Linear(6, 3)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(1), "`cumsum` in its forward"),
        (nn.LayerNorm(6), "`layer_norm` in function"),
        (nn.Softmax(1), "`softmax`"),
        (lambda x: x.sort().values, "`sort`"),
        (lambda x: x - x.mean(1, keepdim=True), "`mean`"),
        (lambda x: x * float(x[0, 0]), "`float`"),
        (lambda x: x - x.mean(0), "the same output alone"),
        (nn.BatchNorm1d(6, track_running_stats=False), "Between"),
    ],
)
def test_what_the_tracer_does_not_understand_is_refused(function, message):
    with pytest.raises(EdgewiseError, match=message):
        edgewise.attribute(Between(function), torch.rand(3, 4), torch.rand(3, 4), log_likelihood)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"corrupted": torch.zeros(2, 4)}, "one shape"),
        ({"clean": torch.zeros(3, 5), "corrupted": torch.ones(3, 5)}, r"inputs of the shape \[5\]"),
        ({"metric": torch.sum}, "one number for each of the 3"),
        ({"metric": lambda out: out.argmax(1)}, "no gradient"),
        ({"metric": "logit-diff"}, "function of the model's output"),
        ({"method": "fisher"}, "estimates a KL divergence"),
        ({"shots": 2}, "no option 'shots'"),
        ({"model": nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), "metric": "kl", "method": "fisher"}, "logits are"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    usual = {
        "model": networks.mlp(),
        "clean": torch.rand(3, 4),
        "corrupted": torch.rand(3, 4),
        "metric": log_likelihood,
    }
    with pytest.raises(EdgewiseError, match=message):
        edgewise.attribute(**usual | arguments)


def test_a_single_output_is_given_to_the_metric_as_it_is():
    model, clean, corrupted = tiny.randomised(nn.Linear(2, 1)), torch.rand(3, 2), torch.rand(3, 2)
    scores = edgewise.attribute(model, clean, corrupted, lambda out: out[:, 0]).scores
    assert list(scores.index) == ["input.n0->logits", "input.n1->logits"]
    np.testing.assert_allclose(scores, (model.weight[0] * (corrupted - clean).mean(0)).detach(), atol=1e-6)


def test_the_model_and_the_inputs_are_left_as_they_were():
    model, clean, corrupted = networks.cnn().train(), torch.rand(3, 2, 4, 4), torch.rand(3, 2, 4, 4)
    before = copy.deepcopy([model.state_dict(), clean])
    edgewise.attribute(model, clean, corrupted, log_likelihood, dtype="float64")
    torch.testing.assert_close([model.state_dict(), clean], before, rtol=0, atol=0)
    assert model.training and all(weight.grad is None and weight.requires_grad for weight in model.parameters())
