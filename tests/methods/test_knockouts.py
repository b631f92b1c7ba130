"""Knockouts and circuits that run alone, against the slow twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import intervene, knocked_out, run_alone
from tests import tiny, twin

CASES = [*((family, "corrupted") for family in tiny.CONFIGS), ("gpt2", "zero"), ("gemma2", "mean"), ("pythia", "mean")]


@pytest.mark.parametrize(("family", "ablation"), CASES)
def test_distances_equal_slow(family, ablation):
    model, pairs = tiny.model(family), tiny.pairs()[:3]
    names, rng = np.array(model.transformer.graph.edge_names()), np.random.default_rng(0)
    sets = [rng.permutation(len(names))[:size] for size in (0, 1, 12, len(names) // 2, len(names))]
    without = [set(names[edges]) for edges in sets]
    slow = [set(), set(names), *without, *({*names} - each for each in without)]
    expected = torch.stack([twin.distances(model.source, pair, slow, ablation, pairs) for pair in pairs], 1)
    assert expected[4].min() > 1e-4
    for batch_tokens in 20, 512:  # one set at a time, and all at once
        experiment = Experiment(model.transformer, pairs, "kl", batch_tokens).ablating(ablation)
        fast = torch.cat([intervene(experiment, knocked_out, sets), intervene(experiment, run_alone, sets)[2:]])
        torch.testing.assert_close(fast[:, 0], expected, atol=1e-10, rtol=0)


def test_an_answer_is_right_if_every_token_is_the_likeliest_or_when_forced_if_it_beats_the_wrong_one():
    model, (first, *_) = tiny.model("llama"), tiny.pairs((2,))
    with torch.no_grad():
        ranked = model.source(torch.tensor([first.clean])).logits[0, -2:].argsort(descending=True).tolist()
    (best, second, third, *_), (best_after, second_after, *_) = ranked
    pairs = [
        replace(first, answer=(best, best_after), wrong=(second,), right=()),
        replace(first, answer=(best, second_after), wrong=(best, best_after), right=()),
        replace(first, answer=(second, best_after), wrong=(third,), right=()),
        replace(first, answer=(third, best_after), wrong=(second,), right=(third, best)),
    ]
    experiment = Experiment(model.transformer, pairs, "kl", 512)
    assert intervene(experiment, knocked_out, [])[0, 1].tolist() == [1, 0, 0, 1]
    assert intervene(experiment, knocked_out, [], forced=True)[0, 1].tolist() == [1, 0, 1, 1]
