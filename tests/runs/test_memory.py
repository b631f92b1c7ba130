"""The errors are the allocators' own. They are provoked by batches past a size, since the models here are tiny."""

import pytest
import torch

import edgewise
from edgewise import EdgewiseError, Example, Subtask, Task
from tests import seams
from tests.runs.rig import assert_same, in_small_pieces, study


def on_the_cpu():
    torch.empty(2**60, dtype=torch.uint8)


def in_onednn():
    raise RuntimeError("could not create a primitive")


def on_cuda():
    raise torch.OutOfMemoryError("CUDA ran short.")


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # each takes longer than a tiny run


@pytest.fixture
def room(monkeypatch):
    """Makes a batch of more than so many tokens fail, and lists the size of each that did."""
    failed, jobs = [], seams.count_work(monkeypatch)

    def limit(most, fail=on_the_cpu):
        def limited(tokens):
            if jobs["scoring"] and tokens > most:  # not while the model is checked
                failed.append(tokens)
                fail()

        jobs.clear()
        seams.watch_batches(monkeypatch, limited)
        return failed

    return limit


def task(*lengths):
    rows = [Example(f"{i}" + "a" * n, " 1", corrupted="b" * (n + 1), wrong_answer=" 2") for i, n in enumerate(lengths)]
    return Task("t", [Subtask(name, rows) for name in ("first", "second")])


@pytest.mark.parametrize(
    ("fail", "options"),
    [
        (on_cuda, {}),
        (in_onednn, {}),
        (on_the_cpu, {"metric": "joint-kl"}),
        (on_the_cpu, {"method": "eap", "metric": "logit-diff", "ablation": "mean"}),
    ],
)
def test_the_batch_is_halved_once_and_for_all(room, saved, capsys, fail, options):
    options |= {"task": task(*[20] * 8), "accuracy_n": 0, "batch_tokens": 256}
    options |= {"model": saved("gpt2")}
    expected = study(**options)
    failed = room(100, fail)
    assert_same(study(**options, progress=True), expected)
    assert failed
    assert capsys.readouterr().err.count("Memory ran out, so batches are now of") == 1  # not in the second subtask


@pytest.mark.parametrize("is_compact", [False, True])
def test_progress_stands_still_while_work_is_done_again(room, monkeypatch, is_compact):
    """The short rows' batches fit, and have been counted by the time that one of the long rows does not."""
    if is_compact:
        seams.compact_storage(monkeypatch, sampled=20, largest=10)
    bars, failed = seams.watch_progress(monkeypatch), room(75)
    study(task=task(*[5] * 10, 38, 38), accuracy_n=0, batch_tokens=100)
    assert failed and all(min(each) > -1e-9 and sum(each) == pytest.approx(1) for each in bars)


def test_an_example_that_cannot_fit_is_named_after_one_try_of_the_rest(room):
    failed = room(60)
    with pytest.raises(EdgewiseError, match="Example 3 of subtask 'first', with 82 tokens, does not fit in memory"):
        study(task=task(5, 5, 80, 5), accuracy_n=0)
    assert failed[1:] == [81] * 9  # alone, at each budget from 256 down to 1


def test_responses_are_generated_in_smaller_batches_too(monkeypatch):
    expected, most = study(task=task(5, 5, 80, 5)), 82
    seams.watch_replies(monkeypatch, lambda prompts: sum(map(len, prompts)) > most and on_the_cpu())
    assert_same(study(task=task(5, 5, 80, 5)), expected)
    most = 81
    with pytest.raises(EdgewiseError, match="The response to example 3 of subtask 'first' does not fit"):
        study(task=task(5, 5, 80, 5))


def test_another_error_is_not_taken_for_want_of_memory(room):
    failed = room(0, lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        study()
    assert len(failed) == 1


def test_evaluation_goes_on_in_smaller_batches(room):
    options = {"task": task(*[20] * 8), "accuracy_n": 0}
    expected = study(**options)
    faithfulness = edgewise.evaluate(expected, 15, random=0, progress=False)["faithfulness"]
    assert 0.01 < abs(faithfulness) < 0.99
    failed = room(100)
    study(task=task(5), accuracy_n=0)  # from its scoring on, the limit holds
    assert not failed
    assert edgewise.evaluate(expected, 15, random=0, progress=False)["faithfulness"] == pytest.approx(
        faithfulness, 1e-4
    )
    assert failed


def test_verification_goes_on_in_smaller_batches(room, monkeypatch):
    in_small_pieces(monkeypatch)
    options = {"task": task(*[20] * 8), "accuracy_n": 0, "verify": 2}
    expected = [edge["exact"] for edge in study(**options).summary["verification"][0]["edges"]]
    failed = room(100)  # a piece of three fits, and the whole subtask that is verified does not
    found = [edge["exact"] for edge in study(**options).summary["verification"][0]["edges"]]
    assert failed
    assert found == pytest.approx(expected, abs=1e-5)
