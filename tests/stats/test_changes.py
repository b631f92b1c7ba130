import numpy as np
import pytest
from scipy import stats

from edgewise.circuits.graph import transformer_graph
from edgewise.circuits.soft import Blocks
from edgewise.stats.series import MARGIN, NodeBlocks, SplitCircuit, changes_between
from edgewise.stats.subtasks import SubtaskScores

NAMES = tuple(f"m{i}" for i in range(150))


def nodes(rng, blocks=10):
    """Nodes differ by orders of magnitude, and so do blocks."""
    return np.exp(rng.normal(0, 2, len(NAMES)) + rng.normal(0, 1, (blocks, len(NAMES))) + rng.normal(0, 1, (blocks, 1)))


def changes(before, after):
    weights = np.full(len(before), 1 / len(before))
    return changes_between(NodeBlocks(before, weights), NodeBlocks(after, weights), NAMES)


def named(before, after):
    return [change.node for change in changes(before, after).nodes]


def test_the_test_is_students_with_a_margin_and_holms_correction():
    rng = np.random.default_rng(0)
    before = nodes(rng)
    after = 7 * before * np.exp(rng.normal(0, 0.2, before.shape)) * np.where(np.arange(150) == 4, 2, 1)
    d = np.log(after / before) - np.median(np.log(after / before), axis=1, keepdims=True)
    p = sum(stats.ttest_1samp(d[:, 4], side * np.log(MARGIN), alternative="greater").pvalue for side in (1, -1))
    found = changes(before, after)
    (change,) = found.nodes
    assert (change.node, change.p_value) == ("m4", pytest.approx(150 * p))
    interval = np.exp(stats.ttest_1samp(d[:, 4], 0).confidence_interval())
    assert [change.factor.low, change.factor.high] == pytest.approx(interval)
    assert found.scale == pytest.approx(7, rel=0.03)


@pytest.mark.parametrize("blocks", [2, 4, 10, 80])
@pytest.mark.parametrize("noise", ["normal", "heavy"])
def test_false_alarms_are_controlled_over_all_nodes(blocks, noise):
    """Two thirds of the nodes have moved by as much as they may without being named."""
    rng, alarms = np.random.default_rng(1), 0
    for _ in range(200):
        before = nodes(rng, blocks)
        errors = rng.normal(size=before.shape) if noise == "normal" else rng.standard_t(3, before.shape)
        alarms += bool(named(before, before * np.exp(0.5 * errors) * MARGIN ** (np.arange(150) % 3 - 1.0)))
    assert stats.binomtest(alarms, 200, 0.05, alternative="greater").pvalue > 0.01


def test_pairing_finds_what_other_examples_would_hide():
    rng = np.random.default_rng(2)
    before = nodes(rng)
    after = before * np.exp(rng.normal(0, 0.1, before.shape)) * np.where(np.arange(150) == 9, 1.7, 1)
    assert named(before, after) == ["m9"]
    assert named(before, np.roll(after, 1, axis=0)) == []


def test_neither_scale_nor_rounding_nor_the_loss_of_another_node_is_a_nodes_change():
    rng = np.random.default_rng(3)
    before = nodes(rng)
    before[:, 0], before[:, 1], before[:, 2] = 9 * before.sum(axis=1), 1e-14, 0
    assert named(before, before) == named(before, before * np.exp(rng.normal(3, 1, (10, 1)))) == []
    assert named(before, before * (1 + 1e-3 * rng.normal(size=150))) == []  # the same error in every block
    after = before.copy()
    after[:, 0], after[:, 1], after[:, 2] = 0, 1e-12, 1e-15
    assert named(before, after) == ["m0"]  # although every other node's share is now ten times as large


def test_the_loss_of_a_small_node_comes_before_a_wobble_of_a_large_one_and_after_its_fall():
    before = np.tile(np.r_[300.0, 300, 2, np.full(147, 3)], (3, 1))
    assert named(before, before * np.r_[1.3, 0.2, 0, np.ones(147)]) == ["m1", "m2", "m0"]


def test_one_block_or_no_scores_name_nothing():
    before = nodes(np.random.default_rng(4), 1)
    assert named(before, before * (np.arange(150) > 0)) == named(np.zeros((3, 150)), np.zeros((3, 150))) == []


def subtask(scores, name="all", weight=1.0):
    return SubtaskScores(name, Blocks(scores.astype(np.float32), np.full(len(scores), 3)), weight)


def test_a_nodes_share_counts_the_edges_out_of_it_by_the_subtasks_weights():
    graph = transformer_graph(1, 2, 8)
    only = {edge: np.tile(np.array(graph.edge_names()) == edge, (2, 1)) for edge in ("a0.h1->m0", "m0->logits")}
    blocks = NodeBlocks.of([subtask(-5.0 * only["a0.h1->m0"], "a", 3), subtask(only["m0->logits"], "b")], graph)
    assert dict(zip(graph.sources, blocks.shares, strict=True)) == {"input": 0, "a0.h0": 0, "a0.h1": 0.75, "m0": 0.25}


def test_likeness_is_spearmans_rho_across_the_halves():
    rng = np.random.default_rng(5)
    a = (rng.normal(size=300) + rng.normal(size=(6, 300))).astype(np.float32)
    b = (a + rng.normal(size=300)).astype(np.float32)

    def across(x, y):
        return np.mean([stats.spearmanr(x[i::2].mean(0), y[1 - i :: 2].mean(0)).statistic for i in (0, 1)])

    found = SplitCircuit([subtask(a)]).likeness(SplitCircuit([subtask(b)]))
    assert found.value == pytest.approx(across(a, b), abs=1e-5) and found.low < found.value < found.high
    assert found.corrected.value == pytest.approx(across(a, b) / np.sqrt(across(a, a) * across(b, b)), abs=1e-5)


def test_noise_that_checkpoints_share_is_not_likeness_and_copies_are_exactly_alike():
    rng = np.random.default_rng(6)
    noise = 4 * rng.normal(size=(10, 5000))
    a, b = (noise + rng.normal(size=5000) for _ in range(2))
    ours, theirs = SplitCircuit([subtask(a)]), SplitCircuit([subtask(b)])
    assert stats.spearmanr(a.mean(0), b.mean(0)).statistic > 0.5 and abs(ours.likeness(theirs).value) < 0.05
    itself = ours.likeness(ours)
    assert itself.value < 0.3 and (itself.corrected.value, itself.corrected.low) == pytest.approx((1, 1))
    assert SplitCircuit([subtask(a[:1])]).likeness(SplitCircuit([subtask(b[:1])])).value is None
