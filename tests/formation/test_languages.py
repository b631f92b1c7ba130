import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from edgewise.formation.languages import FIRST_SYMBOL, Dyck, Induction
from edgewise.models.loading.attention_only import BOS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
dycks = st.builds(Dyck, st.integers(1, 4), st.integers(1, 6), st.integers(4, 20), st.sampled_from([0.2, 0.5, 0.9]))


def scan(row):
    """The stack of open brackets' positions after each token. It fails on an invalid sequence."""
    stack, stacks = [], [[]]
    for position, token in enumerate(row[1:], 1):
        if (token - FIRST_SYMBOL) % 2 == 0:
            stack.append(position)
        else:
            assert row[stack.pop()] == token - 1
        stacks.append(list(stack))
    return stacks


def dyck_probabilities(language):
    """Of every sequence, from the post's description of the generator."""
    found = {((BOS,), ()): 1.0}
    for _ in range(language.context):
        longer = {}
        for (row, stack), p in found.items():
            opening = 1 if not stack else 0 if len(stack) == language.m else language.p_open
            for token in range(FIRST_SYMBOL, FIRST_SYMBOL + 2 * language.k, 2) if opening else ():
                longer[(*row, token), (*stack, token)] = p * opening / language.k
            if opening < 1:
                longer[(*row, stack[-1] + 1), stack[:-1]] = p * (1 - opening)
        found = longer
    return {row: p for (row, _), p in found.items()}


def induction_probabilities(language):
    found, size = Counter(), len(language.symbols)
    for period in language.periods:
        for cycle in product(range(FIRST_SYMBOL, FIRST_SYMBOL + size), repeat=period):
            found[BOS, *(cycle * language.context)[: language.context]] += size**-period / len(language.periods)
    return found


SMALL = [
    (Dyck(1, 3, 9), dyck_probabilities),
    (Dyck(2, 2, 6, 0.3), dyck_probabilities),
    (Dyck(3, 1, 5), dyck_probabilities),
    (Induction("abc", (3,), 7), induction_probabilities),
    (Induction("ab", (2, 3, 4, 6), 12), induction_probabilities),
]


@seeded
@given(dycks, st.integers(0, 99))
def test_dyck_samples_are_valid_and_annotated_as_a_stack_scan_finds(language, seed):
    sample = language.sample(np.random.default_rng(seed), 5)
    targets = sample.targets()
    for i, row in enumerate(sample.tokens.tolist()):
        stacks = scan(row)
        assert row[0] == BOS and len(row) == language.context + 1
        assert max(map(len, stacks)) <= language.m and max(row) < FIRST_SYMBOL + 2 * language.k
        assert sample.depth[i].tolist() == [len(stack) for stack in stacks[:-1]]
        assert sample.distance[i].tolist() == [t + 1 - s[-1] if s else 0 for t, s in enumerate(stacks[:-1])]
        assert sample.type[i].tolist() == [(row[s[-1]] - FIRST_SYMBOL) // 2 if s else -1 for s in stacks[:-1]]
        closings = [t for t in range(1, len(row)) if len(stacks[t]) < len(stacks[t - 1])]
        matches = [(t, stacks[t - 1][-1]) for t in closings]
        same_type = [(t, s) for t in closings for s in range(t) if row[s] == row[t] - 1]
        for name, links in ("bracket_match", matches), ("type_match", same_type):
            assert np.argwhere(targets[name][i]).tolist() == [[t, s] for t, s in links if t < language.context]
            assert np.argwhere(targets[f"{name}_predicting"][i]).tolist() == [[t - 1, s] for t, s in links]


@pytest.mark.parametrize(("language", "probabilities"), SMALL)
def test_samples_distribution_and_entropy_agree_with_a_list_of_every_sequence(language, probabilities):
    exact = probabilities(language)
    assert language.entropy() == pytest.approx(-sum(p * math.log(p) for p in exact.values()) / language.context, 1e-12)

    sample = language.sample(np.random.default_rng(0), 20_000)
    counts = Counter(map(tuple, sample.tokens.tolist()))
    assert set(counts) <= set(exact)
    assert chisquare([counts[row] for row in exact], [20_000 * p for p in exact.values()]).pvalue > 0.001

    truth = sample.distribution()
    np.testing.assert_allclose(truth.sum(-1), 1)
    along = np.take_along_axis(truth, sample.tokens[:, 1:, None], -1).prod((1, 2))
    np.testing.assert_allclose(along, [exact[tuple(row)] for row in sample.tokens.tolist()])


@pytest.mark.parametrize(("k", "entropy"), [(1, 0.59297), (2, 0.96108), (3, 1.17642)])
def test_the_entropies_at_the_posts_settings(k, entropy):
    assert Dyck(k, 8, 64).entropy() == pytest.approx(entropy, abs=5e-6)


@seeded
@given(st.sets(st.integers(2, 8), min_size=1), st.integers(0, 99))
def test_an_induction_target_is_the_token_after_the_last_occurrence_and_so_the_answer(periods, seed):
    sample = Induction("abcdef", tuple(periods), 16).sample(np.random.default_rng(seed), 4)
    rows, queries, keys = np.nonzero(sample.targets()["induction"])
    assert set(sample.period) <= periods
    assert len(rows) == (15 - sample.period).sum()
    assert (sample.tokens[rows, keys - 1] == sample.tokens[rows, queries]).all()
    assert (sample.tokens[rows, keys] == sample.tokens[rows, queries + 1]).all()
