import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import Sampling, World
from edgewise.circuits.soft import Blocks
from edgewise.options.groups import AnalysisOptions
from edgewise.stats.similarity import corrected, noise_ceiling


def test_the_ceiling_of_two_blocks_is_spearman_and_browns(world):
    blocks = world.blocks(world.signal(), Sampling(blocks=2))
    r = stats.spearmanr(*blocks.scores).statistic
    assert noise_ceiling(blocks) == pytest.approx(2 * r / (1 + r))


@pytest.mark.parametrize("counts", [[4] * 10, [4, 36], [13, 13, 14], [1] * 40])
def test_the_ceiling_of_gaussian_scores_is_their_reliability(counts):
    rng, counts = np.random.default_rng(0), np.array(counts)
    noise = rng.standard_normal((len(counts), 40_000)) * np.sqrt(40 / counts)[:, None]
    blocks = Blocks((rng.standard_normal(40_000) + noise).astype(np.float32), counts)
    assert noise_ceiling(blocks, AnalysisOptions(similarity="pearson")) == pytest.approx(0.5, abs=0.02)


def test_noise_alone_has_no_ceiling_to_correct_by():
    world = World(5_000, seed=0, shared=0)
    own = noise_ceiling(world.blocks(0 * world.signal()))
    assert 0 <= own < 0.1
    assert corrected(0.05, own) is None
    assert (corrected(0.3, 0.6), corrected(0.7, 0.6)) == (0.5, 1)
