from dataclasses import replace

import numpy as np
import pytest
import torch

from edgewise.errors import EdgewiseError
from edgewise.methods import scoring
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.options.groups import ScoringOptions
from tests import tiny, twin
from tests.computations import attribute
from tests.tiny import log_likelihood, pairs_for


def slow(family, pairs, *arguments):
    model = tiny.model(family).transformer
    each = [twin.attribution(tiny.model(family).source, pair, *arguments) for pair in pairs]
    assert sorted(each[0]) == sorted(model.graph.edge_names())
    return torch.tensor([[scores[name] for name in model.graph.edge_names()] for scores in each], dtype=torch.float64)


@pytest.mark.parametrize(("metric", "steps"), [("kl", 3), ("logit-diff", None)])
def test_fast_equals_slow(family, metric, steps):
    model, pairs = tiny.model(family).transformer, pairs_for(metric)
    fast = attribute(Experiment(model, pairs, metric, 512), steps, n_blocks=len(pairs))
    torch.testing.assert_close(fast, slow(family, pairs, metric, steps), atol=1e-10, rtol=0)


@pytest.mark.parametrize(
    ("metric", "steps"), [("logit-diff", 11), ("prob-diff", 2), (log_likelihood, 2), (log_likelihood, None)]
)
def test_every_metric_and_more_steps_than_are_held(metric, steps):
    family = "phi"
    model, pairs = tiny.model(family).transformer, pairs_for(metric)
    fast = attribute(Experiment(model, pairs, metric, 512), steps, n_blocks=len(pairs))
    torch.testing.assert_close(fast, slow(family, pairs, metric, steps), atol=1e-10, rtol=0)


@pytest.mark.parametrize("ablation", ["zero", "mean"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_zero_and_mean_ablation(family, ablation):
    model, pairs = tiny.model(family).transformer, pairs_for("logit-diff")
    fast = attribute(Experiment(model, pairs, "logit-diff", 20).ablating(ablation), None, n_blocks=len(pairs))
    torch.testing.assert_close(fast, slow(family, pairs, "logit-diff", None, ablation, pairs), atol=1e-10, rtol=0)


def test_a_pair_may_differ_from_its_first_token_or_only_after_a_scored_one():
    model, (first, second, *_) = tiny.model("qwen3").transformer, tiny.pairs()
    pairs = [replace(first, corrupted=(9, *first.corrupted[1:])), replace(second, corrupted=(*second.clean[:-1], 9))]
    for chosen in pairs, pairs[:1]:
        fast = attribute(Experiment(model, chosen, "kl", 512), 2, n_blocks=len(chosen))
        torch.testing.assert_close(fast, slow("qwen3", chosen, "kl", 2), atol=1e-10, rtol=0)


@pytest.mark.parametrize("batch_tokens", [1, 13, 30])
def test_scores_do_not_depend_on_batches_or_order(batch_tokens):
    model, pairs = tiny.model("gpt2").transformer, tiny.pairs()
    each = attribute(Experiment(model, pairs, "kl", 512), 2, n_blocks=5)
    blocks = attribute(Experiment(model, pairs[::-1], "kl", batch_tokens), 2, n_blocks=2)
    torch.testing.assert_close(blocks, torch.stack([each[0::2].sum(0), each[1::2].sum(0)]), atol=1e-12, rtol=0)


def test_eap_is_the_slope_of_a_vanishing_exact_patch(family):
    model = tiny.model(family).transformer
    experiment, edges = (Experiment(model, pairs_for("logit-diff"), "logit-diff", 512), np.arange(model.graph.n_edges))
    up, down = (patch_exactly(experiment, edges, amount=amount) for amount in (1e-5, -1e-5))
    torch.testing.assert_close(attribute(experiment, None, 1), (up - down) / 2e-5, atol=1e-7, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "pythia", "qwen3", "gemma2"])
def test_edges_out_of_input_add_up_to_the_change_in_the_metric(family):
    model, pair = tiny.model(family).transformer, pairs_for("logit-diff")[2]
    clean, corrupted = twin.patched(
        tiny.model(family).source, pair, "logit-diff", [set(), set(model.graph.edge_names())]
    )

    def total(steps):
        scores = attribute(Experiment(model, [pair], "logit-diff", 512), steps, 1)[0]
        return scores[model.graph.edge_sources == 0].sum()

    # The steps are a left Riemann sum. Its error is that of its two ends, over 2m, and a rest that falls as 1/m².
    ends = (total(1) - total(None)) / 2
    coarse, fine = (abs(total(steps) - ends / steps - (corrupted - clean)) for steps in (2, 64))
    assert fine < coarse / 100
    assert fine < 0.001 * abs(corrupted - clean)


def test_bfloat16_scores_are_summed_in_float32():
    model, pair = tiny.model("llama", "bfloat16").transformer, tiny.pairs()[0]
    one = attribute(Experiment(model, [pair], "kl", 1), 1, 1)
    many = attribute(Experiment(model, [pair] * 37, "kl", 1), 1, 1)
    assert many.dtype == torch.float32
    assert (many / 37 - one).norm() < 1e-5 * one.norm()  # bfloat16's own rounding is 4e-3
    exact = attribute(Experiment(tiny.model("llama").transformer, [pair], "kl", 1), 1, 1)
    assert (one - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    experiment = Experiment(tiny.model("gpt2").transformer, tiny.pairs(), "kl", 512)
    with mode():
        inside = attribute(experiment, 2, 1)
    torch.testing.assert_close(inside, attribute(experiment, 2, 1), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda logits, target: (-logits.abs()).sqrt().sum(), "NaN or infinite"),
        (lambda logits, target: logits, "one number"),
        (lambda logits, target: 1.0, "one number"),
        (lambda logits, target: logits.argmax().double(), "no gradient"),
    ],
)
def test_a_metric_that_gives_no_score_is_named(metric, message):
    with pytest.raises(EdgewiseError, match=message):
        attribute(Experiment(tiny.model("gpt2").transformer, tiny.pairs(), metric, 512), 2, 1)


def test_eap_refuses_a_function_that_is_flat_on_the_clean_run():
    def divergence(logits, target):
        return -(target.clean_logits.softmax(-1) * logits.log_softmax(-1)).sum()

    with pytest.raises(EdgewiseError, match="Use the method eap-ig"):
        attribute(Experiment(tiny.model("gpt2", "float32").transformer, tiny.pairs(), divergence, 20), None, 1)


def test_eap_takes_a_function_that_is_flat_on_only_some_batches():
    model, pairs = tiny.model("gpt2").transformer, tiny.pairs()

    def flat_but_for_one(logits, target):
        return logits[0, 5] * (target.answer.tolist() == list(pairs[0].answer))

    scores = attribute(Experiment(model, pairs, flat_but_for_one, 1), None, len(pairs))
    assert (scores.norm(dim=1) > 0).tolist() == [True, False, False, False, False]


def test_the_rows_of_a_narrow_model_are_scored_a_few_at_a_time(monkeypatch):
    def by_example():
        experiment = Experiment(tiny.model("gpt2").transformer, tiny.pairs(), "kl", 512)
        return scoring.score_blocks(experiment, ScoringOptions(method="eap-ig", metric="kl", steps=1))[""].examples

    expected, add, sizes = by_example(), scoring.ExampleCollector.add, []
    monkeypatch.setattr(scoring, "_BYTES_PER_SCORE", 2**40)
    monkeypatch.setattr(scoring.ExampleCollector, "add", lambda *given: (sizes.append(len(given[1])), add(*given)))
    np.testing.assert_allclose(by_example().totals, expected.totals, rtol=1e-5)
    assert sizes == [1] * 5
