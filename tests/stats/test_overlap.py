from dataclasses import replace
from itertools import compress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgewise.circuits.graph import transformer_graph
from edgewise.circuits.soft import Blocks, Origin
from edgewise.stats.subtasks import SubtaskScores, disjoint_blocks
from tests.stats.studied import compared, studied

GRAPH = transformer_graph(4, 4, 8)


def subtask(name, seed, noise):
    scores = np.random.default_rng(seed).normal(size=GRAPH.n_edges) + noise
    return SubtaskScores(name, Blocks(scores.astype(np.float32), np.full(len(noise), 4)))


def known(plain, rows=lambda block: [block]):
    """With the prompts that each block holds."""
    origins = [Origin(frozenset(rows(block))) for block in range(len(plain.blocks.counts))]
    return replace(plain, blocks=replace(plain.blocks, origins=origins))


NOISE = np.random.default_rng(0).normal(scale=3, size=(10, GRAPH.n_edges))


def test_noise_that_two_runs_share_does_not_pass_for_likeness():
    subtasks = {name: subtask("s", seed, NOISE) for name, seed in (("a", 1), ("b", 2))}
    unknown = compared({name: (GRAPH, [each]) for name, each in subtasks.items()})
    assert unknown.pairs[0].pooled.verdict == "alike"  # what it must not say
    found = compared({name: (GRAPH, [known(each)]) for name, each in subtasks.items()})
    assert found.pairs[0].pooled.verdict == "different"
    assert abs(found.pairs[0].pooled.similarity.value) < 0.1
    assert "opposite halves" in found.notes[0]


def test_two_subtasks_with_examples_in_common_get_the_figures_of_their_separate_blocks():
    a, b, other = subtask("a", 1, NOISE), subtask("b", 2, NOISE), subtask("c", 3, NOISE[::-1] * -0.1)
    found = studied([known(a), known(b), other], GRAPH)
    halves = studied([each.only(np.arange(10) % 2 == side) for side, each in enumerate((a, b))], GRAPH)
    for key in "similarity", "similarity_low", "similarity_high", "p_values", "corrected", "verdicts":
        assert getattr(found, key)[0][1] == getattr(found, key)[1][0] == getattr(halves, key)[0][1]
    assert found.similarity[0][2] == studied([a, other], GRAPH).similarity[0][1]
    assert found.overlapping == [("a", "b")] and "have prompts in common in a and b" in found.findings[1]
    pair_alone = studied([known(a), known(b)], GRAPH).stability
    assert pair_alone.error == pytest.approx(halves.stability.error)


def test_blocks_that_cannot_be_separated_give_no_figure():
    across = known(subtask("b", 2, NOISE), lambda block: range(10))  # each holds a row of every block of the other
    subtasks = [
        known(subtask("a", 1, NOISE)),
        across,
        *(subtask(name, 3, NOISE * scale) for name, scale in {"c": 1, "d": 2}.items()),
    ]
    found = studied(subtasks, GRAPH)
    assert (found.similarity[0][1], found.p_values[0][1], found.verdicts[0][1]) == (None, None, "untested")
    assert "cannot be separated, so there is no figure. To get one," in found.findings[1]
    assert found.stability.low is not None and found.tsne is None


@given(
    st.lists(st.lists(st.frozensets(st.integers(0, 40), max_size=3), min_size=1, max_size=8), min_size=2, max_size=4)
)
def test_separated_sides_share_nothing_and_give_up_no_block_needlessly(samples):
    made = [Blocks(np.zeros((len(each), 1)), np.ones(len(each), int), list(map(Origin, each))) for each in samples]
    if kept := disjoint_blocks(made[:1], made[1:]):
        held = [set().union(*compress(each, mask)) for each, mask in zip(samples, kept, strict=True)]
        sides = [set().union(*held[1:]), *[held[0]] * len(held[1:])]
        for each, mask, others in zip(samples, kept, sides, strict=True):
            assert [prompts.isdisjoint(others) for prompts in each] == mask.tolist()
