"""Each diagnostic on weights, patterns or streams that are built to have a known value."""

import copy
import math

import numpy as np
import pytest
import torch

from edgewise.formation.diagnostics import (
    HeldOut,
    ablation_costs,
    copying_scores,
    depth_correlation,
    depth_probe,
    diagnose,
    follow_ups,
    orthogonal_to,
    subtract,
)
from edgewise.formation.languages import FIRST_SYMBOL, language_for
from edgewise.formation.trainer import Trainer, subtask_figures
from edgewise.options.commands import TrainingOptions
from tests import tiny
from tests.formation.test_languages import scan

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def built(rows=200, **options):
    training = TrainingOptions(**{"context": 12, "m": 4, "heads": 2, "d_head": 6} | options)
    return Trainer(training, CPU).model, HeldOut(language_for(training), CPU, rows * 12)


def zeroed(**options):
    model, held_out = built(norm=False, **options)
    for weight in model.parameters():
        weight.zero_()
    return model, held_out


def attending(held_out, key_of):
    """One head's pattern, all of which is on `key_of(row, stacks, query)`."""
    rows = held_out.tokens.tolist()
    keys = [[key_of(row, scan(row), t) for t in range(12)] for row in rows]
    return torch.eye(12)[torch.tensor(keys)][:, None]


def scores_of(held_out, key_of):
    return {
        name: round(float(score), 4) for name, score in held_out.attention_scores(attending(held_out, key_of)).items()
    }


def test_match_scores_tell_the_closing_position_from_the_predicting_one():
    held_out = built()[1]
    predicting = scores_of(held_out, lambda row, stacks, t: stacks[t][-1] if stacks[t] else 0)
    assert predicting["bracket_match_predicting"] == predicting["type_match_predicting"] == 1
    assert predicting["bracket_match"] == 0
    closing = scores_of(held_out, lambda row, stacks, t: stacks[t - 1][-1] if t and stacks[t - 1] else 0)
    assert closing["bracket_match"] == closing["type_match"] == 1
    assert closing["bracket_match_predicting"] == 0


def test_a_head_on_the_first_bracket_of_the_type_matches_type_and_seldom_the_bracket():
    held_out = built()[1]
    scores = scores_of(held_out, lambda row, stacks, t: row.index(row[t] - 1) if t and row[t] % 2 else 0)
    closings = [(row, scan(row), t) for row in held_out.tokens.tolist() for t in range(1, 12) if row[t] % 2]
    first = np.mean([stacks[t - 1][-1] == row.index(row[t] - 1) for row, stacks, t in closings])
    assert scores["type_match"] == 1
    assert scores["bracket_match"] == pytest.approx(first, abs=1e-4) and 0.1 < first < 0.9


def test_even_attention_has_the_harmonic_previous_token_score():
    model, held_out = zeroed()
    expected = sum(1 / (t + 1) for t in range(1, 12)) / 11
    assert held_out.even_scores()["previous_token"] == pytest.approx(expected, 1e-5)
    for name, score in held_out.run_with_cache(model).attention_scores.items():
        torch.testing.assert_close(score, torch.full((2, 2), held_out.even_scores()[name]))


@pytest.mark.parametrize("language", ["dyck", "induction"])
@pytest.mark.parametrize(
    ("back", "name", "other"), [(1, "previous_token", "induction"), (5, "induction", "previous_token")]
)
def test_weights_that_attend_a_fixed_way_back(language, back, name, other):
    model, held_out = zeroed(d_head=12, language=language)
    model.positions.weight[:, :12] = torch.eye(12)
    q, k, _ = model.layers[1].qkv.weight.unflatten(0, (3, 2, 12))[:, 0]
    q[:, :12], k[:, :12] = 200 * torch.eye(12), torch.eye(12).roll(back, 0)
    heads = diagnose(model, held_out, held_out.run_with_cache(model)).heads
    assert heads[name][1][0] == pytest.approx(1, abs=1e-5)
    # The first `back` positions have nothing so far behind them, and attend evenly.
    assert heads[other][1][0] == pytest.approx(sum(1 / (t + 1) for t in range(1, back)) / 11, abs=1e-5)
    assert max(heads[name][0][0], heads[name][1][1]) < 0.25


def test_copying_is_one_for_the_identity_and_minus_one_for_the_flip():
    model, held_out = zeroed()
    model.embedding.weight[:, :6] = model.lm_head.weight[:, 6:] = torch.eye(6)
    values, out = model.layers[1].qkv.weight.unflatten(0, (3, 2, 6))[2], model.layers[1].out.weight
    values[0, :, :6] = values[1, :, :6] = torch.eye(6)
    out[6:, :6], out[6:, 6:] = torch.eye(6), 3 * torch.eye(6)[[1, 0, 3, 2, 5, 4]]
    assert copying_scores(model, held_out.language).tolist() == [[0, 0], [1, -3]]
    assert diagnose(model, held_out, held_out.run_with_cache(model)).readout_concentration == 0.75
    repeats = language_for(TrainingOptions(language="induction", symbols=4))
    torch.testing.assert_close(copying_scores(model, repeats), torch.tensor([[0, 0], [1, -1.0]]))


def test_the_probe_finds_depth_where_the_first_component_does_not():
    depth = torch.as_tensor(built(rows=2000)[1].sample.depth)
    noise = torch.randn(*depth.shape, 3, generator=torch.Generator().manual_seed(0))
    stream = torch.stack([5 - 2 * depth, 0.1 * noise[..., 0], 0.1 * noise[..., 1]], -1)
    assert depth_correlation(stream, depth) == pytest.approx(1, abs=1e-6)
    hidden = stream * torch.tensor([1, 500, 1])
    assert depth_correlation(hidden, depth) < 0.03
    r_squared, direction = depth_probe(hidden, depth)
    assert r_squared == pytest.approx(1, abs=1e-6) and direction[0] == pytest.approx(-1, abs=1e-6)
    blurred = torch.stack([depth + depth.float().std() * noise[..., 2], 0.1 * noise[..., 0]], -1)
    assert depth_probe(blurred, depth)[0] == pytest.approx(0.5, abs=0.02)
    assert depth_correlation(blurred, depth) == pytest.approx(0.5**0.5, abs=0.02)
    assert depth_probe(torch.randn(40, 12, 200, generator=torch.Generator().manual_seed(0)), depth[:40])[0] < 0


@pytest.mark.parametrize("language", ["dyck", "induction"])
def test_the_gap_is_zero_for_the_truth_and_the_loss_less_the_floor_for_a_guess(language):
    held_out = built(rows=4000, language=language)[1]
    truth = torch.as_tensor(held_out.sample.distribution()).log().clamp(min=-1000)
    assert held_out.gap(truth) == pytest.approx(0, abs=1e-12)
    assert held_out.loss(truth) == pytest.approx(held_out.language.entropy(), abs=0.005)
    guess = math.log(truth.shape[-1])
    assert held_out.gap(torch.zeros_like(truth)) == pytest.approx(guess - held_out.language.entropy(), abs=0.005)


def test_accuracy_is_kept_apart_by_subtask():
    held_out = built()[1]
    logits = torch.as_tensor(held_out.sample.distribution()).log().clamp(min=-1000)
    far = torch.as_tensor(held_out.sample.distance == 3)
    logits[far] = logits[far][:, [0, 1, FIRST_SYMBOL, FIRST_SYMBOL + 3, FIRST_SYMBOL + 2, FIRST_SYMBOL + 1]]
    figures = subtask_figures(held_out, logits)
    assert [figures[f"distance {d}"].accuracy for d in ("1", "3", "5-7")] == [1, 0, 1]
    assert figures["distance 1"].gap == pytest.approx(0, abs=1e-12) and figures["distance 3"].gap > 100
    assert figures["depth 2"].accuracy == pytest.approx(1 - far.numpy()[held_out.sample.depth == 2].mean())


def test_ablation_costs_are_those_of_a_hook_and_zero_for_a_head_that_writes_nothing():
    model, held_out = built()
    tiny.randomised(model).layers[0].out.weight[:, :6] = 0
    heads, layers = ablation_costs(model, held_out, held_out.run_with_cache(model))

    def cost(layer, columns):
        def ablate(module, inputs):
            x = inputs[0].clone()
            x[..., columns] = x[..., columns].mean(0)
            return x

        with model.layers[layer].out.register_forward_pre_hook(ablate):
            ablated = model(held_out.tokens[:, :-1]).logits
        return held_out.gap(ablated) - held_out.gap(held_out.logits(model))

    np.testing.assert_allclose(heads, [[cost(i, slice(6)), cost(i, slice(6, 12))] for i in (0, 1)], atol=1e-6)
    np.testing.assert_allclose(layers, [cost(i, slice(12)) for i in (0, 1)], atol=1e-6)
    assert heads[0, 0] == pytest.approx(0, abs=1e-7) and heads[1].abs().min() > 1e-4


def test_an_ablated_direction_is_constant_and_its_controls_are_orthogonal():
    generator = torch.Generator().manual_seed(0)
    stream, u = torch.randn(9, 5, 6, generator=generator) + 3, torch.ones(6) / 6**0.5
    mean, controls = stream.mean((0, 1)), orthogonal_to(u, generator)
    ablated = subtract(stream, mean, u, u)
    torch.testing.assert_close(ablated @ u, (mean @ u).expand(9, 5))
    torch.testing.assert_close(ablated @ controls.T, stream @ controls.T)
    torch.testing.assert_close((subtract(stream, mean, u, controls[0]) - stream).norm(), (ablated - stream).norm())


def test_follow_ups_match_models_with_the_change_built_in():
    model, held_out = built(rows=341)  # the follow-ups' own number
    cache = held_out.run_with_cache(tiny.randomised(model))
    found, blind = follow_ups(model, held_out), copy.deepcopy(model)
    blind.positions.weight.zero_()
    assert found.intact.gap == pytest.approx(held_out.gap(cache.logits))
    assert found.no_positions.gap == pytest.approx(held_out.gap(held_out.logits(blind)), 1e-5)
    np.testing.assert_allclose(
        found.no_positions.type_match, held_out.run_with_cache(blind).attention_scores["type_match"][1], 1e-5
    )

    far = held_out.sample.distance > 1
    guesses = held_out.logits(blind)[..., [3, 5]].argmax(-1).numpy()
    assert found.no_positions.accuracy == pytest.approx((guesses == held_out.sample.type)[far].mean())

    stream = cache.streams[:, 1]
    centred = stream - stream.mean((0, 1))
    u = torch.linalg.svd(centred.flatten(0, 1), full_matrices=False).Vh[0]
    expected = held_out.gap(model.finish(stream - centred @ torch.outer(u, u), 1))
    assert found.depth_directions["component"].ablated.gap == pytest.approx(expected, 1e-4)
    assert expected != pytest.approx(found.intact.gap, 1e-3)
