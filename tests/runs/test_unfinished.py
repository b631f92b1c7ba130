"""A command that asked for too much, and was killed, does not keep its folder from the command that was meant."""

import signal
from functools import partial

import pytest

import edgewise
from edgewise import EdgewiseError, Example, Subtask, Task
from tests import seams
from tests.runs.rig import assert_refused, assert_same, ended, heard, in_default_folder, reproduction, study

pytestmark = pytest.mark.usefixtures("few_figures")


@pytest.mark.parametrize(("pieces", "left"), [(0, 18), (2, 12), (5, 18)], ids=["no work", "less", "more than meant"])
def test_the_n_that_was_meant_is_taken(tmp_path, whole, scored, start, pieces, left):
    ended(start(signal.SIGKILL, "scoring", pieces + 1, partial(study, n=90))[0])
    study(tmp_path / "run")
    assert len(scored) == left
    assert_same(edgewise.load(tmp_path / "run"), whole, exactly=True)


def test_the_larger_runs_work_is_kept_until_a_run_covers_it(tmp_path, scored, start):
    ended(start(signal.SIGKILL, "scoring", 6, partial(study, n=90))[0])
    study(tmp_path / "run")
    scored.clear()
    study(tmp_path / "run", n=18)
    assert scored == [*(("no-carry", i) for i in range(15, 18)), *(("carry", i) for i in range(9, 18))]
    assert len(list(tmp_path.glob("run/pieces/subtask-*"))) == 2
    assert_same(edgewise.load(tmp_path / "run"), study(n=18))


def test_a_finished_run_beneath_still_binds(tmp_path, whole, scored, start):
    study(tmp_path / "run", n=6)
    ended(start(signal.SIGKILL, "scoring", 4, partial(study, n=90))[0])
    with pytest.raises(EdgewiseError, match="n for 'no-carry', which there is 6 and can only grow"):
        study(tmp_path / "run", n=5)
    assert_same(study(tmp_path / "run"), whole, exactly=True)


def test_too_many_subtasks_can_be_taken_back(tmp_path, scored, start):
    options = {"partition": "digits", "n": 2}
    ended(start(signal.SIGKILL, "scoring", 5, partial(study, **options, digits=3))[0])
    study(tmp_path / "run", **options)
    assert {name for name, _ in scored} == {"2+2"}


def rows(letter):
    return Task("t", [Subtask("s", [Example(f"{i} {letter}", " 1", corrupted=f"{i} z") for i in range(12)])])


def test_an_unfinished_run_keeps_out_another_task(tmp_path, scored, start):
    ended(start(signal.SIGKILL, "scoring", 3, partial(study, task=rows("a")))[0])
    assert_refused(tmp_path, lambda: study(tmp_path / "run", rows("b")), "the pairs or blocks of 's'")
    assert_refused(tmp_path, lambda: study(tmp_path / "run", blocks=10), "the subtask 's', which this command lacks")
    assert_same(study(tmp_path / "run", rows("a"), n=2), study(task=rows("a"), n=2))


def test_without_out_an_unfinished_run_keeps_its_folder_from_other_and_smaller_ones(tmp_path, scored, start):
    ended(start(signal.SIGKILL, "scoring", 3, partial(in_default_folder, task=rows("a")))[0])
    others = {in_default_folder(tmp_path / "run", task=rows(letter), n=2).path for letter in "ab"}
    scored.clear()
    assert in_default_folder(tmp_path / "run", task=rows("a")).path not in others and len(scored) == 6


def test_any_mistake_can_be_mended_before_work_is_stored(tmp_path, whole, scored, start):
    ended(start(signal.SIGKILL, "scoring", 1, partial(reproduction, seed=3))[0])
    assert_same(study(tmp_path / "run"), whole, exactly=True)


def test_a_smaller_run_stays_out_of_a_default_folder_that_is_in_use(tmp_path, scored, start):
    _, pipe = start("wait", "scoring", 2, partial(in_default_folder, n=90))
    heard(pipe)
    assert in_default_folder(tmp_path / "run").path.name.endswith("-2")


@pytest.mark.parametrize(("mistake", "piece"), [({"n": 30}, 3), ({"n": 3}, 11), ({"accuracy_n": 30}, 3)])
def test_a_reproduction_takes_the_size_that_was_meant(tmp_path, scored, start, mistake, piece):
    """By its eleventh piece, its first part has finished."""
    ended(start(signal.SIGKILL, "scoring", piece, partial(reproduction, **mistake))[0])
    assert (tmp_path / "run/digits/summary.json").exists() == (piece == 11)
    reproduction(tmp_path / "run")
    assert_same(edgewise.load(tmp_path / "run/digits"), edgewise.load(reproduction(tmp_path / "new").path / "digits"))
    with pytest.raises(EdgewiseError, match="differs in: n"):
        reproduction(tmp_path / "run", n=1)


def test_a_run_that_was_stopped_while_its_page_was_drawn_binds_its_size(tmp_path, scored, start):
    ended(start(signal.SIGKILL, "written", 18)[0])
    assert not (tmp_path / "run/report.html").exists()
    assert_refused(tmp_path, lambda: study(tmp_path / "run", n=4), "can only grow")


def test_a_run_under_a_changed_function_that_is_stopped_leaves_the_finished_one_whole(tmp_path, scored, monkeypatch):
    def run(factor):
        return study(tmp_path, n=2, refine=2, metric=lambda logits, _: factor * logits[0, 5])

    first = run(1)
    with monkeypatch.context() as patch, pytest.raises(seams.Stopped):
        seams.stop_at(patch, "attention")
        run(2)
    assert edgewise.load(tmp_path).circuit().scores.equals(first.circuit().scores)
