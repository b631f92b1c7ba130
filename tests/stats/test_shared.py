"""`shared` and the verdicts on size, on simulated scores whose true value is known."""

import json
import re

import numpy as np
import pytest
import torch

from edgewise.circuits.graph import transformer_graph
from edgewise.circuits.soft import Blocks
from edgewise.methods.scoring import profile_of
from edgewise.options.groups import AnalysisOptions
from edgewise.stats.comparison import Evidence, judge
from edgewise.stats.estimates import Estimate
from edgewise.stats.results import StabilityStatistics
from edgewise.stats.similarity import shared_circuits
from edgewise.stats.subtasks import SubtaskScores, merge_blocks
from tests.stats.studied import studied

GRAPH = transformer_graph(6, 6, 8)


class Simulation:
    """Fourth roots of scores are a floor, a subtask's own part and noise. Own parts correlate at exactly `shared`."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        centred = np.linalg.qr(np.c_[np.ones(GRAPH.n_edges), self.rng.normal(size=(GRAPH.n_edges, 12))])[0][:, 1:]
        self.floor, self.common, *self.others = centred.T * GRAPH.n_edges**0.5

    def own(self, shared):
        """A part whose correlation with `common` is `shared`."""
        return shared * self.common + (1 - shared**2) ** 0.5 * self.others.pop()

    def subtask(self, name, own, noise=0.7, counts=(3,) * 10, scale=1.0, **more):
        shape = len(counts), GRAPH.n_edges
        along = self.rng.normal(size=(len(counts), 1)) * self.others[0] * 0.4  # noise that the edges share
        roots = 20 + 1.5 * self.floor + own + noise * (self.rng.normal(size=shape) + along)
        scores = (scale * roots**4).astype(np.float32)
        return SubtaskScores(
            name, Blocks(scores, np.array(counts), profiles=profile_of(torch.tensor(scores)).numpy()), **more
        )


def slow(a, b, floor):
    """From the definition, with a correlation for every two blocks."""

    def r(x, y):
        terms = [
            (np.corrcoef(u.astype(float) ** 0.25, v.astype(float) ** 0.25)[0, 1], m * n)
            for i, (u, m) in enumerate(zip(x.scores, x.counts, strict=True))
            for j, (v, n) in enumerate(zip(y.scores, y.counts, strict=True))
            if x is not y or i != j
        ]
        return np.average([value for value, _ in terms], weights=[weight for _, weight in terms])

    def partial(x, y):
        return r(x, y) - r(x, floor) * r(y, floor) / r(floor, floor)

    return partial(a, b) / (partial(a, a) * partial(b, b)) ** 0.5


def test_fast_equals_slow_with_its_jackknife():
    world = Simulation()
    subtasks = [world.subtask("a", world.common, counts=[3] * 5), world.subtask("b", world.own(0.6), counts=[2] * 4)]
    samples = [*(subtask.blocks for subtask in subtasks), world.subtask("floor", 0, counts=[2] * 4).blocks]
    variance = 0
    for which, blocks in enumerate(samples):
        without = [Blocks(np.delete(blocks.scores, i, 0), blocks.counts[1:]) for i in range(len(blocks.counts))]
        deleted = [slow(*samples[:which], each, *samples[which + 1 :]) for each in without]
        variance += (len(deleted) - 1) * np.var(deleted)
    found = shared_circuits(subtasks, samples[-1])
    assert found.pair(0, 1).value == pytest.approx(slow(*samples), abs=1e-5)
    assert found.pair(0, 1).error == pytest.approx(variance**0.5, rel=1e-3)
    assert found.stability().error == pytest.approx(variance**0.5, rel=1e-3)
    uneven = world.subtask("c", world.own(0.5), counts=[1, 5, 2])
    assert shared_circuits([subtasks[0], uneven], samples[-1]).values[0, 1] == pytest.approx(
        slow(samples[0], uneven.blocks, samples[-1]), abs=1e-5
    )


@pytest.mark.parametrize("truth", [0, 0.5, 0.8, 1])
def test_the_interval_covers_the_truth_whatever_the_noise_and_scale(truth):
    found = []
    for seed in range(60):
        world = Simulation(seed)
        subtasks = [world.subtask("a", world.common, 0.4), world.subtask("b", world.own(truth), 1.2, scale=1e-6)]
        found.append(shared_circuits(subtasks, world.subtask("floor", 0).blocks).pair(0, 1))
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.9
    assert np.mean([each.value for each in found]) == pytest.approx(truth, abs=0.02)


def test_the_figure_does_not_drift_with_the_size_of_blocks_where_a_few_examples_dominate():
    """One example in ten has a thousand times the scores, on a circuit that both subtasks share."""
    world = Simulation()
    rare, floor = world.own(0), world.subtask("floor", 0).blocks

    def subtask(own):
        parts = [
            world.subtask("", own, counts=[1] * 360).blocks,
            world.subtask("", rare, counts=[1] * 40, scale=1e3).blocks,
        ]
        each = Blocks.from_tensors(
            {key: np.concatenate([p.tensors()[key] for p in parts]) for key in parts[0].tensors()}
        )
        return each.only(world.rng.permutation(400))

    each = subtask(world.common), subtask(world.own(0.5))
    by_size = [
        shared_circuits([SubtaskScores("", merge_blocks(one, n)) for one in each], floor).values[0, 1]
        for n in (20, 10, 4)
    ]
    few = shared_circuits([SubtaskScores("", one.only(slice(20))) for one in each], floor).pair(0, 1)
    assert np.ptp(by_size) < 0.005 and few.low < by_size[0] < few.high < 0.8


def estimate(*figures):
    return Estimate(**dict(zip(("value", "low", "high", "error"), figures, strict=False)))


def evidence(shared, p=None):
    return Evidence(similarity=estimate(0.95, 0.94, 0.96), ceilings=(0.97, 0.97), p_value=p, n=32, shared=shared)


def test_one_pair_of_many_is_not_called_different_by_chance():
    near, far = estimate(0.77, 0.745, 0.795, 0.012), estimate(0.7, 0.675, 0.725, 0.012)
    rest = [estimate(0.81, 0.785, 0.835, 0.012)] * 119

    def verdict(*pairs):
        return judge([evidence(shared) for shared in pairs], 0.2)[0].verdict

    assert (verdict(near), verdict(near, *rest), verdict(far, *rest)) == ("different", "too noisy", "different")


@pytest.mark.parametrize(
    ("shared", "verdict", "n_needed"),
    [
        (estimate(0.9, 0.8, 1.0, 0.045), "alike", None),
        (estimate(0.7, 0.61, 0.79, 0.04), "different", None),
        (estimate(0.84, 0.74, 0.94), "too noisy", 256),
        (estimate(0.8, 0.7, 0.9), "too noisy", None),
        (estimate(0.9), "untested", None),
    ],
)
@pytest.mark.parametrize("p", [1e-9, 0.9])
def test_verdicts_go_by_size_and_not_by_significance(shared, verdict, n_needed, p):
    (judged,) = judge([evidence(shared, p)], margin=0.2)
    assert (judged.verdict, judged.n_needed) == (verdict, n_needed)


def checked(world, subtasks, **settings):
    summary = studied(subtasks, GRAPH, AnalysisOptions(**settings), world.subtask("ordinary text", 0))
    sentences = StabilityStatistics.model_validate_json(json.dumps(summary.to_json(), allow_nan=False)).findings
    assert not re.search(r"\b(nan|None|inf)\b", " ".join([*sentences, *summary.notes]))
    return summary, sentences


def test_families_go_by_shared_and_the_raw_ones_stand_beside_them():
    world = Simulation()
    subtasks = [
        world.subtask(name, world.own(shared)) for name, shared in {"a": 1, "b": 0.95, "c": 0, "d": 0.99}.items()
    ]
    summary, sentences = checked(world, subtasks, contrast=["a", "b"])
    assert [family.members for family in summary.families] == [["a", "b", "d"], ["c"]]
    assert [family.members for family in summary.raw_families] == [["a", "b", "c", "d"]]
    assert summary.p_values[0][1] < 0.05 and summary.shared_low[0][1] > 0.8
    assert summary.sweep.counts[50] == 2 and np.diagonal(summary.shared).tolist() == [1] * 4
    assert summary.contrast.shared.within_b.value == summary.shared[2][3]
    assert summary.pairs.untested == 6 and not any("one circuit" in each for each in sentences[1:])


def test_a_subtask_that_is_only_the_floor_gets_no_figure():
    world = Simulation()
    summary, sentences = checked(
        world, [world.subtask("a", world.common), world.subtask("plain", 0), world.subtask("b", world.common)]
    )
    assert summary.shared[1] == [None] * 3
    assert summary.shared_low[0][2] > 0.8
    assert any("the 2 subtasks that can be compared form 1 family" in each for each in sentences)
    assert sentences[1].startswith("In plain, the scores cannot be told from those of ordinary text")


@pytest.mark.parametrize("blocks", [1, 2, 3, 40])
def test_few_blocks_and_many(blocks):
    world = Simulation()
    summary, _ = checked(world, [world.subtask(name, world.common, 0.1, counts=[1] * blocks) for name in "ab"])
    assert (summary.shared[0][1] is None) == (blocks == 1)
    assert summary.shared_low[0][1] is None if blocks < 3 else summary.shared_low[0][1] > 0.8


def test_constant_scores_get_no_figure():
    world = Simulation()
    flat = SubtaskScores(
        "flat", Blocks(zeros := np.zeros((4, GRAPH.n_edges), np.float32), np.full(4, 2), profiles=zeros)
    )
    summary, _ = checked(world, [flat, world.subtask("a", world.common), world.subtask("b", world.common)])
    assert summary.shared[1][0] is None and summary.shared_low[1][2] > 0.8
