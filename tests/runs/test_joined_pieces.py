"""Small subtasks that share their batches, as on a GPU, against scoring each by itself."""

import numpy as np
import pytest

from edgewise import Example, Subtask, Task
from tests import seams, tiny
from tests.runs import rig

GRID = {"partition": "digits", "n": 5, "blocks": 3}


@pytest.fixture
def joining(monkeypatch):
    """Call it to have pieces joined. It gives a list, which gets the subtasks of each job that has several."""
    jobs = []

    def note(_, examples):
        if len(examples) > 1:
            jobs.append([each.name for each in examples])

    def start(most_sums=None):
        seams.join_pieces(monkeypatch, most_sums)
        seams.watch_work(monkeypatch, note)
        return jobs

    return start


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "fisher", "accuracy_n": 7},
        {"metric": "joint-kl", "samples": 2},
        {"patching": "clean-to-clean", "max_new_tokens": 3, "accuracy_n": 2},
    ],
    ids=str,
)
def test_each_subtask_gets_what_it_gets_alone(joining, options):
    options = GRID | {"dtype": "float64"} | options
    alone = rig.study(**options)
    jobs, together = joining(), rig.study(**options)
    assert jobs == [["1+1", "1+2", "2+1", "2+2"]]
    rig.assert_same(together, alone)
    for own, other in zip(seams.stored(together), seams.stored(alone), strict=True):
        (ours,), (theirs,) = own.examples, other.examples
        assert (ours.indices.tolist(), ours.texts) == (theirs.indices.tolist(), theirs.texts)
        np.testing.assert_allclose(ours.totals, theirs.totals, rtol=1e-5, atol=1e-9)
        if other.blocks.profiles is not None:
            np.testing.assert_allclose(own.blocks.profiles, other.blocks.profiles, atol=1e-6)


def test_subtasks_may_have_other_numbers_of_blocks_and_no_pair_at_all(joining):
    def rows(n, corrupted):
        return [Example(f"{i} is", " x", corrupted=corrupted.format(i)) for i in range(n)]

    sources = {"two": rows(2, "{} as"), "none": rows(3, "{} is "), "six": rows(6, "{} in")}
    task = Task("t", [Subtask(*each) for each in sources.items()])
    alone = rig.study(task=task)
    jobs, together = joining(), rig.study(task=task)
    assert jobs == [["two", "none", "six"]] and [each.blocks.n for each in seams.stored(together)] == [2, 0, 6]
    rig.assert_same(together, alone)


def test_a_run_that_grows_joins_what_is_new(joining, tmp_path):
    expected, jobs = rig.study(**GRID), joining()
    rig.study(tmp_path, **GRID | {"n": 3})
    rig.assert_same(rig.study(tmp_path, **GRID), expected)
    assert len(jobs) == 2


@pytest.mark.parametrize("options", [{"method": "fisher", "ablation": "mean"}, {"metric": tiny.log_likelihood}])
def test_what_differs_by_subtask_keeps_them_apart(joining, options):
    jobs = joining()
    rig.study(**GRID, **options)
    assert not jobs


def test_fewer_subtasks_are_joined_where_their_sums_are_large(joining):
    jobs = joining(most_sums=2.5 * GRID["blocks"] * rig.shallow_model().transformer.graph.n_edges)
    rig.study(**GRID)
    assert jobs == [["1+1", "1+2"], ["2+1", "2+2"]]
