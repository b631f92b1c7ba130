"""Groups among simulated sketches. Column 0 is the floor that all text has."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import adjusted_rand_score

from edgewise.stats.estimates import Estimate
from edgewise.stats.groups import (
    Sample,
    Separation,
    explanation,
    find_groups,
    gap_p_value,
    hold_out,
    map_of,
    marking_nodes,
    parts_with_gaps,
    placed_by_knockouts,
    typical_examples,
)


def sample_of(own, seed=0, clusters=None):
    """`own` is [example, some columns]: what each has beyond the floor and noise."""
    rng, clusters = np.random.default_rng(seed), np.arange(len(own)) if clusters is None else clusters
    sketches, floor = (rng.normal(0, 0.03, (n, 40)).astype(np.float32) for n in (len(own), 20))
    sketches[:, 1 : 1 + own.shape[1]] += own
    sketches[:, 0] += 1
    floor[:, 0] += 1
    return Sample(sketches, clusters, hold_out(clusters, seed), floor)


def knockouts_on(mechanisms):
    """Stands for the model. Two groups are distinct if one mechanism is most of each, and it is not the same."""

    def separate(groups):
        counts = [np.bincount(mechanisms[groups == number], minlength=9) for number in range(1, groups.max() + 1)]
        main = [each.argmax() if each.max() > 0.7 * each.sum() else None for each in counts]
        return [
            Separation(groups=(a, b), shared=Estimate(), gap_p=None, distinct=len({x, y} - {None}) == 2)
            for (a, x), (b, y) in combinations(enumerate(main, 1), 2)
        ]

    return separate


@pytest.mark.parametrize("sizes", [(30, 30), (150, 40, 24), (30,) * 7])
def test_the_number_of_groups_is_found_and_the_largest_comes_first(sizes):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    assert find_groups(sample_of(np.eye(len(sizes))[truth]), 0, knockouts_on(truth)).tolist() == (truth + 1).tolist()


def test_wordings_that_have_a_gap_are_merged_if_knockouts_do_not_part_them():
    wordings = np.repeat(np.arange(4), 30)
    sample = sample_of(np.eye(4)[wordings])
    assert parts_with_gaps(sample, 0).max() == 4
    assert adjusted_rand_score(wordings // 2, find_groups(sample, 0, knockouts_on(wordings // 2))) == 1
    assert find_groups(sample, 0, knockouts_on(0 * wordings)).max() == 1


def test_a_cloud_with_no_gap_is_cut_only_if_knockouts_part_its_halves():
    places = np.linspace(-1, 1, 80)
    sample, truth = sample_of(places[:, None]), (places > 0).astype(int)
    assert parts_with_gaps(sample, 0).max() == find_groups(sample, 0, knockouts_on(0 * truth)).max() == 1
    assert adjusted_rand_score(truth, find_groups(sample, 0, knockouts_on(truth))) > 0.7


@pytest.mark.parametrize(("gap_p", "distinct", "moves"), [(0.5, True, True), (0.01, True, False), (0.5, False, False)])
def test_without_a_gap_each_example_goes_to_the_group_whose_edges_it_needs(gap_p, distinct, moves):
    truth, sample = np.repeat([1, 2, 3], 20), sample_of(np.zeros((60, 1)))
    found = truth.copy()
    found[[0, 1, 20]] = 2, 2, 1
    pair = Separation(groups=(1, 2), shared=Estimate(), gap_p=gap_p, distinct=distinct)
    placed = placed_by_knockouts(sample, found, [pair], lambda groups, _: np.where(truth == 1, 0.9, 0.3)[groups < 3])
    assert placed.tolist() == (truth if moves else found).tolist()


def test_one_wide_cloud_seldom_shows_a_gap():
    samples = [sample_of(np.random.default_rng(seed).uniform(-1, 1, (80, 1)), seed) for seed in range(40)]
    assert sum(parts_with_gaps(sample, 0).max() > 1 for sample in samples) <= 2


def test_groups_that_only_one_half_has_show_no_gap():
    sample, truth = sample_of(np.full((80, 3), [1, 0, 0])), np.arange(80) % 2
    sample.sketches[~sample.held_out, 2:4] += 3 * np.eye(2)[truth[~sample.held_out]]
    assert parts_with_gaps(sample, 0).max() == 1


def test_rows_of_one_cluster_are_held_out_together_and_count_once():
    truth, clusters = np.repeat([0, 1], 60), np.arange(120) // 15
    sample = sample_of(np.eye(2)[truth], clusters=clusters)
    assert not set(clusters[sample.held_out]) & set(clusters[~sample.held_out]) and sample.held_out.sum() == 60
    assert parts_with_gaps(sample, 0).max() == 1
    assert parts_with_gaps(replace(sample, clusters=np.arange(120)), 0).max() == 2


def test_the_gap_is_two_binomial_tests():
    positions = np.array([0, 0, 1, 1, *[0.1] * 9, 0.4, 0.6, *[0.9] * 7, 2], np.float32)
    sample = Sample(positions[:, None], np.arange(23), np.arange(23) >= 4, np.zeros((0, 1)))
    expected = binomtest(2, 2 + 7, alternative="less").pvalue
    assert gap_p_value(sample, positions < 0.5, positions > 0.5) == pytest.approx(expected)


def test_the_tail_of_a_large_group_does_not_hide_the_gap_to_a_small_one():
    half = np.array([*[-0.05] * 35, *np.linspace(0.25, 0.45, 5), *[1] * 8], np.float32)
    positions, held_out = np.tile(half, 2), np.arange(96) >= 48
    sample = Sample(positions[:, None], np.arange(96), held_out, np.zeros((0, 1)))
    assert gap_p_value(sample, positions < 0.5, positions > 0.5) == pytest.approx(0.5**8)


def test_identical_examples_are_one_group_whatever_is_asked():
    sample = replace(sample_of(np.zeros((12, 1))), sketches=np.ones((12, 40), np.float32))
    separate = knockouts_on(np.arange(12) % 2)
    assert find_groups(sample, 0, separate).max() == find_groups(sample, 0, separate, count=3).max() == 1
    assert np.isfinite(map_of(sample.sketches, 1, 0)[1]).all()


def test_marking_nodes_must_hold_on_held_out_examples():
    members, sample = np.arange(80) < 40, sample_of(np.zeros((80, 1)))
    totals = np.random.default_rng(0).uniform(1, 1.1, (80, 4)).astype(np.float32)
    totals[members, :2] += 1
    totals[members & ~sample.held_out, 2] += 2
    (found,) = marking_nodes(sample, totals, ["input", "a0", "s0", "m0"], members)
    shares = totals[:, 1] / totals.sum(1)
    assert (found.node, found.share) == ("a0", pytest.approx(shares[members & sample.held_out].mean()))


def test_typical_examples_are_nearest_the_centre():
    sample = sample_of(np.array([[-2.0], [2], [0], [0], [0], [-2], [2], [9]]))
    sample = replace(sample, held_out=np.arange(8) > 2)
    assert set(typical_examples(sample, np.arange(8) < 7)) == {2, 3, 4}


def test_what_explains_the_groups_is_judged_on_held_out_examples():
    groups, held_out = np.repeat([1, 2, 3], [60, 30, 30]), np.arange(120) % 2 == 0

    def explained(values):
        return explanation("column", list(values), groups, held_out, True).explained

    assert explained(map(str, groups)) == explained((groups * 10 + np.arange(120) % 7).tolist()) == 1
    assert explained(map(str, groups == 2)) == pytest.approx(0.5)
    assert explained(map(str, range(120))) == 0  # a row's own name tells its group, and nothing of any other's
