"""Compact storage, forced on a small graph and held to the dense storage of the same scores."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import edgewise
from benchmarks.ground_truth import planted
from edgewise import EdgewiseError, Subtask, Task
from edgewise.circuits.compact import CompactBlocks, Half, added_by_half
from edgewise.circuits.soft import Blocks
from tests import seams

model = cache(planted.model)
N_EDGES = 81


def study(task=None, command=edgewise.stability, **options):
    network, tokenizer = model()
    return command(task or planted.task(), network, tokenizer=tokenizer, progress=False, **{"n": 24} | options)


@pytest.fixture(autouse=True)
def _no_page(monkeypatch):
    seams.no_page(monkeypatch)
    seams.no_attention_patterns(monkeypatch)


@pytest.fixture
def compact(monkeypatch):
    return lambda sampled=40, largest=24: seams.compact_storage(monkeypatch, sampled, largest)


def assert_close(ours, theirs):
    """Of two parts of summaries. A difference of figures near 1 has float32's rounding."""
    if isinstance(theirs, dict | list):
        assert len(ours) == len(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_close(ours[key], theirs[key])
    else:
        assert ours == (pytest.approx(theirs, rel=1e-3, abs=1e-5) if isinstance(theirs, float) else theirs)


def assert_same_circuits(run, expected):
    for name in (None, *expected.subtasks.index):
        for scores in "scores", "node_scores":
            ours, theirs = (getattr(each.circuit(name), scores) for each in (run, expected))
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6 * theirs.abs().max())


@pytest.mark.parametrize("options", [{}, {"method": "eap", "metric": "logit-diff"}], ids=str)
def test_the_verdicts_and_the_circuits_are_those_of_dense_storage(compact, tmp_path, options):
    dense = study(top=8, **options)
    compact()
    study(top=8, out=tmp_path, **options)
    run = edgewise.load(tmp_path)
    assert [each.blocks.scores.shape for each in seams.stored(run)] == [(10, 40)] * 3
    assert run.summary["verdicts"] == dense.summary["verdicts"] and {"alike", "different"} <= {
        *run.summary["verdicts"][0]
    }
    assert_same_circuits(run, dense)
    ours, theirs = run.differences("B", "C"), dense.differences("B", "C")
    assert ours["name"].tolist() == theirs["name"].tolist()
    np.testing.assert_allclose(ours["difference"], theirs["difference"], atol=1e-5)
    assert any(f"from 40 of the {N_EDGES} edges" in notice for notice in run.summary["notices"])


def test_with_room_for_every_edge_no_figure_changes(compact):
    """There are more blocks than the statistics take, labels to pool by, and samples that a batch can part."""
    subtasks = [
        Subtask(each.name, each.source, labels={"heads": int(each.name == "C")}) for each in planted.task().subtasks
    ]
    task = Task("t", subtasks, prompting=planted.task().prompting)
    options = {"n": 22, "blocks": 21, "top": 8, "refine": 2, "metric": "joint-kl", "samples": 2, "batch_tokens": 100}
    dense = study(task, **options, dtype="float64")
    compact(N_EDGES, N_EDGES)
    run = study(task, **options, dtype="float64")
    assert_same_circuits(run, dense)
    for key in "similarity", "shared", "p_values", "partitions", "core", "differences", "side_by_side", "dissociation":
        assert_close(run.summary[key], dense.summary[key])


def test_a_run_is_resumed_and_grown_without_scoring_anything_twice(compact, scored, tmp_path, monkeypatch):
    options = {"command": edgewise.circuit, "blocks": 4, "accuracy_n": 0}
    dense = study(n=7, **options)
    compact()
    fresh = study(n=7, **options)
    scored.clear()
    with monkeypatch.context() as patch, pytest.raises(seams.Stopped):
        seams.stop_at(patch, "scoring", 2)
        study(n=4, out=tmp_path, **options)
    assert scored.pop() == ("A", 3)  # the job that was stopped
    study(n=4, out=tmp_path, **options)
    grown = study(n=7, out=tmp_path, **options)
    assert sorted(each for each in scored if each[0] in "ABC") == [(name, i) for name in "ABC" for i in range(7)]
    assert_same_circuits(grown, dense)
    for ours, theirs in zip(seams.stored(grown), seams.stored(fresh), strict=True):
        np.testing.assert_allclose(ours.blocks.profiles, theirs.blocks.profiles, atol=1e-4)


def test_blocks_that_choose_alone_are_scored_again(compact, monkeypatch):
    """With few prompts only some of the even blocks choose, and the stored mean of all of them would leak."""

    def of_few(subtask):
        return Subtask(subtask.name, lambda rng: subtask.source(type(rng)(rng.randrange(12))))

    task, jobs = Task("t", list(map(of_few, planted.task().subtasks[1:]))), seams.count_work(monkeypatch)
    dense = study(task, n=40)
    compact(N_EDGES, N_EDGES)
    run = study(task, n=40)
    assert jobs["choosing"] and run.specific("B", "C").edges == dense.specific("B", "C").edges
    assert run.knockouts["damage"].tolist() == pytest.approx(dense.knockouts["damage"].tolist(), abs=1e-5, nan_ok=True)


def test_later_commands_give_of_a_compact_run_what_they_do_of_a_dense_one(compact, tmp_path):
    """Under this metric a score that helps is negative, so `compare` turns the edges' and the nodes' scores round."""
    options, quiet = (
        {"method": "eap", "metric": "logit-diff", "knockouts": False, "top": 8, "n": 12},
        {"progress": False},
    )
    other = study(**options, seed=1)

    def results(run):
        edgewise.export(run, tmp_path / "scores.csv")
        edgewise.export(run, tmp_path / "scores.json", top=8)
        compared, described = edgewise.compare([run, other]).summary, run.describe("a0.h3", "C", n=2, **quiet)
        return {
            "differences": compared["pairs"][0]["differences"],
            "side by side": compared["side_by_side"],
            "evaluated": dict(edgewise.evaluate(run, 8, random=1, **quiet)),
            "csv": pd.read_csv(tmp_path / "scores.csv").to_dict("list"),
            "mib": json.loads((tmp_path / "scores.json").read_text()),
            "described": repr(described),
            "examples": run.example_scores(**quiet).to_dict("list"),
            "of edges": run.example_scores(edges=["a1.h1->logits"], subtask="A", **quiet).to_dict("list"),
            "core": edgewise.analyze(run, top=4).summary["core"],
        }

    expected = results(study(**options))
    compact(40, N_EDGES)
    assert_close(results(study(**options)), expected)


def test_pruning_starts_from_the_examples_that_train(compact):
    """The prompts are those of a list, so that the three sets are cut from the run's own blocks."""
    task, options = planted.task(), {"command": edgewise.circuit, "method": "eap", "metric": "logit-diff"}
    rows = list(dict.fromkeys(next(task.candidates(task.subtasks[0], i, seed=0, blocks=1)) for i in range(24)))
    compact()
    run = study(Task("t", [Subtask("A", rows)], prompting=task.prompting), **options)
    sets = seams.sets_for_pruning(run, 100)
    training = [rows[pair.index] for pair in sets.training.pairs["A"]]
    alone = study(Task("t", [Subtask("A", training)], prompting=task.prompting), n=None, **options)
    assert len(training) < len(rows) and sets.choosing.n and sets.reporting.n
    np.testing.assert_allclose(sets.scores, alone.circuit().scores, atol=1e-5)
    assert {"a0.h0", "a1.h1"} <= {*edgewise.prune(run, edges=4, steps=4, progress=False).nodes}


def test_groups_are_found_and_checkpoints_tracked(compact):
    (network, tokenizer), lesioned = model(), planted.model()[0]
    lesioned.layers[1].out.weight.data.view(planted.D_MODEL, planted.HEADS, -1)[:, 3] *= 0.01
    compact(60)
    given = {"tokenizer": tokenizer, "n": 24, "progress": False}
    assert edgewise.discover(planted.task(), network, **given).summary["groups"] == [1, 1, 2] * 24
    tracked = edgewise.track(planted.task(), {"before": network, "after": lesioned}, **given)
    assert {*tracked.summary["checkpoints"][1]["changed"]} >= {"a0.h2", "a1.h3"}


def test_the_page_says_that_likeness_is_from_a_sample(compact, tmp_path, monkeypatch):
    monkeypatch.undo()
    compact()
    study(out=tmp_path, n=12, top=8)
    assert f"from 40 of the {N_EDGES} edges" in (tmp_path / "report.html").read_text()


def test_a_similarity_that_a_sample_cannot_give_is_refused_before_any_work(compact, monkeypatch):
    compact()
    run, jobs = study(n=2, knockouts=False), seams.count_work(monkeypatch)
    for refused in lambda: study(similarity="top-k"), lambda: edgewise.analyze(run, similarity="pearson"):
        with pytest.raises(EdgewiseError, match="estimated from a sample of them"):
            refused()
    assert not jobs


def test_an_earlier_release_s_run_has_every_edge_and_so_every_similarity(compact):
    earlier = edgewise.load(Path(__file__).parent / "release-0.2/stability")

    def results():
        analysed = edgewise.analyze(earlier, similarity="pearson")
        return analysed.summary["similarity"], edgewise.compare([earlier, earlier], similarity="top-k").summary["runs"]

    expected = results()
    compact()
    assert results() == expected


@pytest.mark.parametrize("seed", range(3))
def test_halves_keep_the_mean_and_lose_only_how_small_edges_vary(compact, seed):
    compact(sampled=50, largest=30)
    rng, n_edges = np.random.default_rng(seed), 400
    rows = (rng.standard_normal(n_edges) * rng.pareto(0.7, n_edges) * rng.normal(1, 0.3, (23, n_edges))).astype("f4")
    numbers, counts = np.arange(6), np.bincount(np.arange(23) % 6)
    dense = Blocks(np.array([rows[block::6].mean(0) for block in numbers]), counts)

    def compacted(rows):
        parts = (Half.of(row[None], np.array([i % 6]), np.ones(1, int)) for i, row in enumerate(rows))
        return CompactBlocks.of(dense.at(np.arange(50)), added_by_half(parts))

    blocks, by_size = compacted(rows), np.argsort(-np.abs(dense.mean()))
    np.testing.assert_allclose(blocks.mean(), dense.mean(), rtol=1e-5)
    np.testing.assert_allclose(blocks.at(by_size).mean(), dense.mean()[by_size], rtol=1e-5)
    np.testing.assert_allclose(blocks.at(by_size[:10]).scores, dense.scores[:, by_size[:10]], rtol=1e-5)
    assert 0 < np.abs(blocks.at(by_size).scores - dense.scores[:, by_size]).max() < abs(dense.mean()[by_size[15]])

    rows[1::2] = rng.permutation(rows[1::2], axis=1)
    even, same = blocks.only(slice(0, None, 2)), compacted(rows).only(slice(0, None, 2))
    assert np.array_equal(even.at(by_size).scores, same.at(by_size).scores) and np.array_equal(even.mean(), same.mean())
    with pytest.raises(EdgewiseError, match="even and of its odd blocks"):
        blocks.only(slice(3)).mean()
