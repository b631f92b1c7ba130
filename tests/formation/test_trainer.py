import itertools
import math
import time

import numpy as np
import pytest
import torch
from torch.nn import functional

from edgewise.formation import gradients, passes
from edgewise.formation.gradients import add_by_autograd, fold, gradients_of
from edgewise.formation.languages import FIRST_SYMBOL, language_for
from edgewise.formation.trainer import Trainer, batches
from edgewise.models.loading.attention_only import BOS
from edgewise.options.commands import TrainingOptions
from tests import tiny

pytestmark = pytest.mark.usefixtures("visible_gpu")

CPU = torch.device("cpu")
DEVICES = [CPU, *[torch.device("cuda")] * torch.cuda.is_available()]
SMALL = {"context": 12, "d_head": 4, "batch_size": 7}


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


def plain_loss(model, tokens, loss_weights):
    return (
        functional.cross_entropy(model(tokens[:, :-1]).logits.mT, tokens[:, 1:], reduction="none") * loss_weights
    ).sum()


def by_device(model, tokens, loss_weights):
    with gradients_of(model) as add_gradient:
        add_gradient(tokens, loss_weights)


@pytest.mark.parametrize(
    ("device", "add_gradient"), [*[(device, by_device) for device in DEVICES], (CPU, add_by_autograd)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm": False},
        {"layers": 1},
        {"layers": 3, "d_model": 10, "withhold_depths": 2},
        {"language": "induction"},
        {"language": "induction", "symbols": 3},
        {"k": 3},  # too many symbols for a table of scores
        {"k": 3, "layers": 1, "norm": False},
        {"context": 97},  # too many positions for one, and halves that differ in length
        {"context": 31},
        {"batch_size": 1},
        {"d_head": 12, "d_model": 36},  # arrays of different uses have one shape
        {"d_head": 2, "d_model": 18},
    ],
    ids=str,
)
def test_the_gradient_is_that_of_the_plain_model(options, device, add_gradient, threads, monkeypatch):
    monkeypatch.setattr(gradients, "_SLICE", 3 * (SMALL | options)["context"])  # several slices, the last one short
    training = TrainingOptions(**SMALL | options)
    model = tiny.randomised(Trainer(training, CPU).model).double().to(device)
    tokens, loss_weights = next(batches(training, range(1), device))
    expected = torch.autograd.grad(plain_loss(model, tokens, loss_weights.double()), list(model.parameters()))
    add_gradient(model, tokens, loss_weights.double())
    assert torch.get_num_threads() == threads
    for weight, wanted in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(weight.grad, wanted, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize(("options", "looked_up"), [({}, True), ({"k": 3}, False), ({"context": 97}, False)], ids=str)
def test_scores_are_looked_up_only_while_their_table_is_small(options, looked_up):
    assert (("score table", 0) in fold(Trainer(TrainingOptions(**options), CPU).model)) == looked_up


def test_the_default_batch_is_shared_in_parts_that_shrink():
    assert gradients.slice_size(256, 64, 2) == 16
    assert gradients.part_sizes(256, 16, 2) == [80, 80, 32, 32, 16, 16]


@pytest.mark.parametrize("context", [12, 24, 64, 192, 2000])
def test_threads_on_equal_cores_get_equal_shares_in_whole_slices(context):
    for n_sequences, n_threads in itertools.product([1, 7, 48, 256], range(1, 17)):
        per_slice = gradients.slice_size(n_sequences, context, n_threads)
        sizes, done = gradients.part_sizes(n_sequences, per_slice, n_threads), np.zeros(n_threads, int)
        for size in sizes:
            done[done.argmin()] += size
        assert done.sum() == n_sequences
        assert per_slice == 1 or per_slice * context <= gradients._SLICE
        assert all(size % per_slice == 0 for size in sizes[:-1])
        # Only rounding is left over, of under one sequence for each slice.
        assert done.max() - n_sequences / n_threads < math.ceil(done.max() / per_slice)


@pytest.mark.parametrize(("position", "token"), [(0, FIRST_SYMBOL), (3, BOS)])
def test_a_sequence_that_the_tables_lack_is_refused(position, token):
    training = TrainingOptions(**SMALL)
    tokens, loss_weights = next(batches(training, range(1), CPU))
    tokens[2, position] = token
    with pytest.raises(AssertionError, match="no such row"):
        by_device(Trainer(training, CPU).model, tokens, loss_weights)


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_the_gradient_is_the_same_to_the_bit_whichever_thread_is_late(threads, monkeypatch):
    monkeypatch.setattr(gradients, "_SLICE", SMALL["context"])
    training, on_time, found = TrainingOptions(**SMALL | {"batch_size": 32}), passes.Passes.gradient, []
    for late_part in 0, 1:
        started = itertools.count()

        def delayed(*arguments, started=started, late_part=late_part):
            time.sleep(0.2 * (next(started) == late_part))
            return on_time(*arguments)

        monkeypatch.setattr(passes.Passes, "gradient", delayed)
        model = Trainer(training, CPU).model
        by_device(model, *next(batches(training, range(1), CPU)))
        found.append([weight.grad.numpy() for weight in model.parameters()])
    np.testing.assert_equal(*found)


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_training_follows_a_plain_loop(device):
    training = TrainingOptions(**SMALL, learning_rate=0.003, weight_decay=0.5)
    trainer, plain = Trainer(training, device), Trainer(training, CPU).model
    optimizer = torch.optim.AdamW(plain.parameters(), 0.003, weight_decay=0.5)
    for tokens, _ in batches(training, range(15), CPU):
        optimizer.zero_grad()
        functional.cross_entropy(plain(tokens[:, :-1]).logits.mT, tokens[:, 1:]).backward()
        optimizer.step()
    trainer.run_to(15)
    # Logits, since the keys' bias has no gradient but rounding error, which Adam follows and attention ignores.
    torch.testing.assert_close(
        trainer.model.cpu()(tokens[:, :-1]).logits, plain(tokens[:, :-1]).logits, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("stop", [0, 10, 13])
def test_a_restored_trainer_goes_on_to_the_same_weights(stop, device):
    whole, first, second = (Trainer(TrainingOptions(**SMALL), device) for _ in range(3))
    whole.run_to(25)
    first.run_to(stop)
    second.restore(stop, first.state())
    second.run_to(25)
    np.testing.assert_equal(second.state(), whole.state())


def test_first_weights_are_seeded_and_as_in_transformer_lens():
    before = torch.get_rng_state()
    states = [Trainer(TrainingOptions(seed=seed), CPU).state() for seed in (0, 0, 1)]
    assert torch.equal(before, torch.get_rng_state())
    np.testing.assert_equal(states[0], states[1])
    for name, weight in states[0].items():
        if weight.ndim == 2:
            assert weight.std() == pytest.approx(0.8 / 96**0.5, rel=0.1)
            assert (weight != states[2][name]).all()
        else:
            assert (weight == name.endswith("norm.weight")).all()


def test_every_step_and_seed_has_its_own_batch():
    drawn = [t for seed in (0, 1) for t, _ in batches(TrainingOptions(**SMALL, seed=seed), range(25), CPU)]
    assert len({tokens.numpy().tobytes() for tokens in drawn}) == 50


def test_withheld_states_have_no_share_of_the_loss():
    training = TrainingOptions(**SMALL, withhold_depths=[3], withhold_distances=range(4))
    tokens, loss_weights = next(batches(training, range(1), CPU))
    sample = language_for(training).sample(np.random.default_rng([1, 0, 0]), 70)
    assert tokens.tolist() == sample.tokens[:7].tolist()
    counted = (sample.depth[:7] == 0) | ((sample.depth[:7] != 3) & (sample.distance[:7] > 3))
    np.testing.assert_allclose(loss_weights, counted / counted.sum(), rtol=1e-6)
