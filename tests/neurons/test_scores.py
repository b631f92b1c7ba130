"""Neurons' scores under every method, against plain hooks; and through the store."""

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError
from edgewise.engine.pairs import Pair
from edgewise.methods.experiment import Experiment
from edgewise.methods.fisher import Probes, RandomSigns, probe_seed
from edgewise.methods.scoring import score_blocks
from edgewise.options.groups import ScoringOptions
from tests import tiny
from tests.neurons.hooks import ROWS, hooked, loaded, units_of

pytestmark = pytest.mark.unchecked_shapes

PAIRS = [
    Pair(0, (0, 40, 41, 42, 43), (0, 40, 51, 52, 43), (7,), (8,)),
    Pair(1, (0, 60, 61, 62), (0, 70, 62), (9,), (10,), resized=True, block=1),
]
DENSE, GATED, EXPERTS = "dense", "with a norm after it", "experts, and a shared one"


def ours(kind, pairs, **options):
    options = ScoringOptions(neurons=True, **options)
    experiment = Experiment(loaded(kind).transformer, pairs, options.metric, 512).ablating(options.ablation)
    return torch.from_numpy(score_blocks(experiment, options)[""].blocks.neurons)


@torch.no_grad()
def ablated_values(source, pair, pairs, ablation):
    if ablation == "corrupted":
        return {name: x[list(pair.counterparts)] for name, x in hooked(source, pair.corrupted)[1].items()}
    runs = [hooked(source, each.clean)[1] for each in pairs]
    means = {name: torch.cat([run[name] for run in runs]).mean(0) * (ablation == "mean") for name in runs[0]}
    return {name: x.expand(len(pair.clean), *x.shape) for name, x in means.items()}


def products(source, pair, ablated, objective, share=1.0):
    """Δ · ∇, on the run whose embedding is that `share` of the way from the corrupted one to the clean one."""
    embed, clean = source.get_input_embeddings(), hooked(source, pair.clean)[1]
    ends = embed(torch.tensor([[pair.corrupted[i] for i in pair.counterparts], pair.clean]))
    logits, values = hooked(source, pair.clean, embedding=torch.lerp(*ends, share).detach().requires_grad_())
    gradients = torch.autograd.grad(objective(logits[-1]), list(values.values()))
    return torch.stack([((ablated[x] - clean[x]) * g).sum() for x, g in zip(values, gradients, strict=True)]).detach()


def difference(pair):
    return lambda logits: logits[pair.answer[0]] - logits[pair.wrong[0]]


def assert_same(ours, expected):
    assert expected.abs().max() > 1e-5
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


@pytest.mark.parametrize("ablation", ["corrupted", "mean", "zero"])
@pytest.mark.parametrize("kind", [GATED, EXPERTS])
def test_eap(kind, ablation):
    source = loaded(kind).source
    expected = [products(source, p, ablated_values(source, p, PAIRS, ablation), difference(p)) for p in PAIRS]
    assert_same(ours(kind, PAIRS, method="eap", metric="logit-diff", ablation=ablation), torch.stack(expected))


@pytest.mark.parametrize("kind", [DENSE, EXPERTS])
def test_integrated_gradients(kind):
    source, pair = loaded(kind).source, PAIRS[0]
    ablated = ablated_values(source, pair, PAIRS, "corrupted")
    expected = sum(products(source, pair, ablated, difference(pair), k / 3) for k in range(3)) / 3
    assert_same(ours(kind, [pair], method="eap-ig", metric="logit-diff", steps=3)[0], expected)


@pytest.mark.parametrize("kind", [DENSE, EXPERTS])
def test_fisher(kind):
    """Five probes take two turns."""
    source = loaded(kind).source
    for pair, scores in zip(PAIRS, ours(kind, PAIRS, method="fisher", metric="kl", probes=5), strict=True):
        probes = Probes(*(hooked(source, x)[0][-1:].detach() for x in (pair.clean, pair.corrupted)), [1])
        signs = (RandomSigns([probe_seed(pair, 0)], [1], i, tiny.VOCAB).on("cpu") for i in range(5))
        ablated = ablated_values(source, pair, PAIRS, "corrupted")
        squares = [products(source, pair, ablated, probes.from_signs(each)[0].dot) ** 2 for each in signs]
        assert_same(scores, sum(squares) / 10)


@torch.no_grad()
def test_exact():
    source, scores = loaded(GATED).source, ours(GATED, PAIRS, method="exact", metric="logit-diff")
    for pair, own in zip(PAIRS, scores, strict=True):
        ablated, metric = ablated_values(source, pair, PAIRS, "corrupted"), difference(pair)
        masks = torch.eye(len(own), dtype=torch.bool)[::9, None].expand(-1, len(pair.clean), -1)
        patched = torch.stack([metric(hooked(source, pair.clean, ablated, mask)[0][-1]) for mask in masks])
        assert_same(own[::9], patched - metric(hooked(source, pair.clean)[0][-1]))


def study(n, **options):
    options |= {"tokenizer": tiny.tokenizer(), "accuracy_n": 0, "progress": False, "blocks": 2}
    return edgewise.circuit(ROWS, loaded(DENSE).source, n=n, **options)


def test_a_run_that_is_grown_and_opened_again_has_the_scores_of_one_made_at_once(tmp_path):
    study(3, neurons=True, out=tmp_path)
    study(6, neurons=True, out=tmp_path)
    grown, whole, plain = edgewise.load(tmp_path).circuit(), study(6, neurons=True).circuit(), study(6).circuit()
    scores = grown.neuron_scores
    assert list(scores.index) == list(units_of(loaded(DENSE).source))
    np.testing.assert_allclose(scores, whole.neuron_scores, rtol=1e-3, atol=1e-6 * scores.max())
    assert grown.top_neurons(5) == list(scores.nlargest(5).index)
    assert whole.scores.equals(plain.scores)
    with pytest.raises(EdgewiseError, match="--neurons"):
        plain.top_neurons()
    with pytest.raises(EdgewiseError, match="differs in: neurons"):
        study(6, out=tmp_path)


def test_a_model_without_neurons_is_refused():
    with pytest.raises(EdgewiseError, match="no MLP"):
        edgewise.circuit(ROWS, tiny.hugging_face("attention-only", layers=1), tokenizer=tiny.tokenizer(), neurons=True)
