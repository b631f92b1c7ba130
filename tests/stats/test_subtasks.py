import numpy as np
import pytest

from benchmarks.calibration import Sampling
from edgewise.circuits.blocks import Blocks
from edgewise.errors import EdgewiseError
from edgewise.options.groups import AnalysisOptions
from edgewise.stats.subtasks import SubtaskScores, merge_blocks, pool


def test_settings_all_have_help():
    assert all(field.json_schema_extra["option"].help.endswith(".") for field in AnalysisOptions.model_fields.values())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("alpha", 1.5),
        ("alpha", float("nan")),
        ("similarity", "kendall"),
        ("top", 0),
        ("margin", 0),
        ("epsilon", 0),
        ("seed", -1),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(EdgewiseError, match=name):
        AnalysisOptions(**{name: value})


def test_bad_subtasks_are_refused(world):
    blocks = world.blocks(world.signal())
    with pytest.raises(EdgewiseError, match="weight"):
        SubtaskScores("a", blocks, weight=0)
    with pytest.raises(EdgewiseError, match="not finite"):
        SubtaskScores("a", Blocks(blocks.scores * np.nan, blocks.counts))
    with pytest.raises(EdgewiseError, match="no examples"):
        SubtaskScores("a", Blocks(blocks.scores[:0], blocks.counts[:0]))
    with pytest.raises(EdgewiseError, match="different graphs"):
        pool([SubtaskScores("a", blocks), SubtaskScores("b", Blocks(blocks.scores[:, :5], blocks.counts))], "ab")


def test_merging_deals_blocks_in_turn(world):
    blocks = world.blocks(world.signal(), Sampling(n=45, blocks=45))
    merged = merge_blocks(blocks)
    assert merged.counts.tolist() == [3] * 5 + [2] * 15
    np.testing.assert_allclose(merged.scores[1], blocks.scores[[1, 21, 41]].astype(float).mean(0), rtol=1e-6)


def test_a_pooled_block_is_the_weighted_mean_of_its_subtasks_blocks(world):
    a = SubtaskScores("a", world.blocks(world.signal()), 3, {"x": 1, "y": 1}, 0.8, 10)
    b = SubtaskScores("b", world.blocks(world.signal(), Sampling(n=100)), 1, {"x": 1, "y": 2}, 0.4, 30)
    both = pool([a, b], "x=1")
    expected = 0.75 * a.blocks.scores.astype(float) + 0.25 * b.blocks.scores
    np.testing.assert_allclose(both.blocks.scores, expected, rtol=1e-6)
    assert (both.blocks.n, both.weight, both.labels, both.prompt_tokens) == (140, 4, {"x": 1}, 15)
    assert both.accuracy == pytest.approx(0.7)
    assert pool([a, SubtaskScores("c", b.blocks)], "ac").accuracy is None


def test_subtasks_dealt_differently_pool_to_the_exact_mean(world):
    a = SubtaskScores("a", world.blocks(world.signal(), Sampling(n=13)), 1)
    b = SubtaskScores("b", world.blocks(world.signal(), Sampling(n=50, blocks=7)), 4)
    both = pool([a, b], "ab").blocks
    assert (len(both.counts), both.n) == (7, 63)
    expected = 0.2 * a.blocks.mean() + 0.8 * b.blocks.mean()
    np.testing.assert_allclose(both.mean() / world.scales, expected / world.scales, atol=1e-6)
