from dataclasses import replace

import numpy as np
import pytest
import torch

from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.fisher import Probes, RandomSigns, probe_seed
from tests import computations, tiny, twin


def fast(model, pairs, probes, batch_tokens=512, ablation="corrupted", blocks=None):
    experiment = Experiment(model, pairs, "kl", batch_tokens).ablating(ablation)
    return computations.fisher(experiment, probes, blocks or len(pairs))[0]


def slow(model, pair, probes, edges, ablation="corrupted", pairs=()):
    """½ (u · δ)², averaged over the pair's own probes, from each edge's δ as a whole vector of logits."""
    p, changes = twin.logit_changes(model, pair, edges, ablation, pairs)
    clean, corrupted = (twin.run(model, twin.embed(model, row))[0][-len(p) :] for row in (pair.clean, pair.corrupted))
    fisher, root = (torch.block_diag(*map(matrix, p)) for matrix in (twin.fisher_matrix, twin.fisher_root))
    d, squares = (corrupted - clean).flatten(), []
    for number in range(probes):
        u = root @ RandomSigns([probe_seed(pair, 0)], [len(p)], number, p.shape[1]).on("cpu").flatten().double()
        u += ((d @ fisher @ d).sqrt() - u @ d) * fisher @ d / (d @ fisher @ d)
        squares.append((changes.flatten(1) @ u) ** 2 / 2)
    return torch.stack(squares).mean(0)


def some_edges(graph):
    """One into every destination, so that each kind of input and each layer is tried."""
    return graph.first_edge[:-1] + np.random.default_rng(0).integers(np.diff(graph.first_edge))


def test_fast_equals_slow(family):
    model, pairs = tiny.model(family).transformer, tiny.pairs()
    edges = some_edges(model.graph)
    expected = slow(tiny.model(family).source, pairs[1], 2, list(map(model.graph.edge_name, edges)))
    assert expected.max() > 1e-4
    torch.testing.assert_close(fast(model, pairs, 2)[1, edges], expected, atol=1e-12, rtol=1e-9)


@pytest.mark.parametrize("ablation", ["corrupted", "zero", "mean"])
def test_every_ablation_and_more_probes_than_are_held(ablation):
    model, pairs = tiny.model("gpt2").transformer, tiny.pairs()
    edges = some_edges(model.graph)[::3]
    names = list(map(model.graph.edge_name, edges))
    expected = slow(tiny.model("gpt2").source, pairs[2], 5, names, ablation, pairs)
    torch.testing.assert_close(fast(model, pairs, 5, 20, ablation)[2, edges], expected, atol=1e-12, rtol=1e-9)


@pytest.mark.parametrize("corruption", [0.0, 1.0])
def test_probes_have_the_fisher_matrix_as_their_covariance(corruption):
    """Over every choice of signs for two tokens of four logits, also where the corruption changes no logit."""
    logits, change = torch.randn(2, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    probes = Probes(logits, logits + corruption * change, [2])
    signs = torch.cartesian_prod(*[torch.tensor([-1, 1])] * 8).view(-1, 2, 4)
    each = torch.stack([probes.from_signs(own).flatten() for own in signs])
    expected = torch.block_diag(*map(twin.fisher_matrix, logits.softmax(-1)))
    torch.testing.assert_close(each.T @ each / len(each), expected, atol=1e-15, rtol=0)
    assert (each @ change.flatten()).std() < 1e-15 if corruption else (each @ change.flatten()).std() > 0.1


def test_many_probes_give_the_quadratic_form():
    """The pair has three scored tokens, so this fails if they share their signs."""
    model, pair, probes = tiny.model("llama").transformer, tiny.pairs()[1], 20
    edges = some_edges(model.graph)[::2]
    p, changes = twin.logit_changes(tiny.model("llama").source, pair, list(map(model.graph.edge_name, edges)))
    expected = sum(((changes[:, t] @ twin.fisher_matrix(p[t])) * changes[:, t]).sum(1) for t in range(len(p))) / 2
    copies = [replace(pair, index=index) for index in range(100)]
    found = fast(model, copies, probes, 2048, blocks=1)[0, edges] / len(copies)
    # A square of a sum of random signs has a variance of at most twice its squared mean. This allows four errors.
    torch.testing.assert_close(found, expected, atol=1e-15, rtol=4 * (2 / probes / len(copies)) ** 0.5)


def test_the_quadratic_form_is_the_kl_of_a_vanishing_exact_patch():
    model, pair, amount = tiny.model("gemma2").transformer, tiny.pairs()[1], 1e-4
    edges = some_edges(model.graph)[::2]
    p, changes = twin.logit_changes(tiny.model("gemma2").source, pair, list(map(model.graph.edge_name, edges)))
    expected = sum(((changes[:, t] @ twin.fisher_matrix(p[t])) * changes[:, t]).sum(1) for t in range(len(p))) / 2
    exact = patch_exactly(Experiment(model, [pair], "kl", 512), edges, amount=amount)[0]
    torch.testing.assert_close(exact / amount**2, expected, atol=1e-12, rtol=10 * amount)


@pytest.mark.parametrize("batch_tokens", [1, 13, 30])
def test_scores_do_not_depend_on_batches_or_order(batch_tokens):
    model, pairs = tiny.model("gpt2").transformer, tiny.pairs()
    each, blocks = fast(model, pairs, 2), fast(model, pairs[::-1], 2, batch_tokens, blocks=2)
    torch.testing.assert_close(blocks, torch.stack([each[0::2].sum(0), each[1::2].sum(0)]), atol=1e-12, rtol=0)


def test_a_blocks_profile_is_the_sum_of_its_pairs_standardised_fourth_roots():
    model, pairs = tiny.model("gpt2").transformer, tiny.pairs()
    roots = fast(model, pairs, 5).numpy() ** 0.25
    each = (roots - roots.mean(1, keepdims=True)) / roots.std(1, keepdims=True) / roots.shape[1] ** 0.5
    profiles = computations.fisher(Experiment(model, pairs, "kl", 30), 5, 2)[1]
    np.testing.assert_allclose(profiles, [each[0::2].sum(0), each[1::2].sum(0)], atol=1e-9)


def test_bfloat16_scores_are_squared_and_summed_in_float32():
    pairs = tiny.pairs()
    rounded, exact = (fast(tiny.model("llama", dtype).transformer, pairs, 2) for dtype in ("bfloat16", "float64"))
    assert rounded.dtype == torch.float32
    assert (rounded - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    model = tiny.model("gpt2").transformer
    with mode():
        inside = fast(model, tiny.pairs(), 1)
    torch.testing.assert_close(inside, fast(model, tiny.pairs(), 1), atol=0, rtol=0)


def test_a_probe_ignores_a_shift_of_all_logits_even_if_the_probabilities_do_not_add_up_to_one():
    logits, corrupted = torch.randn(2, 3, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    probes = Probes(logits, corrupted, [3])
    probes.p *= 1 + 1e-5  # as a softmax over a large vocabulary is rounded in float32
    assert probes.from_signs(RandomSigns([0], [3], 0, 50).on("cpu")).sum(-1).abs().max() < 1e-8
