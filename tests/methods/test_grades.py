"""Grading and comparing all of a batch's pairs at once, against one pair at a time."""

from dataclasses import replace
from random import Random

import pytest
import torch

from edgewise.engine.pairs import Pair
from edgewise.methods.interventions import against_wrong, are_right, total_variation

VOCAB = 3


def pairs():
    """Answers of several lengths, with and without wrong ones and sets of right ones."""
    rng = Random(0)

    def draw(least):
        return tuple(rng.choices(range(VOCAB), k=rng.randint(least, 3)))

    made = [Pair(i, (0,) * 4, (1,) * 4, draw(1), draw(0)) for i in range(30)]
    return [replace(each, answer=each.answer[:1], right=draw(1)) if each.index % 3 == 0 else each for each in made]


def slowly(pair, logits, forced):
    if forced and (contest := against_wrong(pair)):
        place, right, wrong = contest
        return max(logits[place, token] for token in right) > max(logits[place, token] for token in wrong)
    said = tuple(logits.argmax(-1).tolist())
    return said[0] in pair.right if pair.right else said == pair.answer


@pytest.mark.parametrize("forced", [False, True])
def test_each_pair_gets_its_own_grade_and_distance(forced):
    lengths = [len(pair.answer) for pair in pairs()]
    logits = torch.randn(6, sum(lengths), VOCAB, generator=torch.Generator().manual_seed(0))
    clean = logits[0].softmax(-1)
    grades, distances = are_right(pairs(), logits, forced), total_variation(clean, logits, lengths)
    for run, own in enumerate(logits):
        by_pair = list(zip(pairs(), own.split(lengths), clean.split(lengths), strict=True))
        assert grades[run].tolist() == [float(slowly(pair, x, forced)) for pair, x, _ in by_pair]
        expected = [1 - torch.minimum(x.softmax(-1), p).sum(-1).prod().item() for _, x, p in by_pair]
        assert distances[run].tolist() == pytest.approx(expected, abs=1e-6)
    assert 0.1 < grades.mean() < 0.9
