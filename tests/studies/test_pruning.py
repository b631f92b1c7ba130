"""`prune`: its circuits, its three sets of examples, and going on after a stop."""

import json
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

import edgewise
from benchmarks.census.tiny_models import tiny_model
from edgewise import EdgewiseError, Example, Subtask, Task
from edgewise.findings.circuit import pruning_notices
from edgewise.pipeline import masks
from edgewise.progress import ignore_progress
from edgewise.store.evaluations import CircuitFaithfulness, SizeTried
from edgewise.store.folder import Folder
from edgewise.studies import prune as pruning
from tests import seams, tiny, twin

MODEL = tiny.model("gpt2")
GRAPH = MODEL.transformer.graph
QUICK = {"steps": 3, "held_out": 4, "progress": False}


@pytest.fixture(autouse=True)
def _no_page(monkeypatch):
    seams.no_page(monkeypatch)


def draw(rng):
    return Example(str(rng.randrange(3000, 4000)), "x", corrupted=str(rng.randrange(8000, 9000)), wrong_answer="y")


def study(task=None, model=MODEL.source, **options):
    task = task or Task("t", [Subtask("a", draw, weight=3), Subtask("b", draw)])
    options = {"steps": 1, "accuracy_n": 0, "progress": False, "tokenizer": MODEL.tokenizer.inner} | options
    return edgewise.circuit(task, model, **options)


def split_of(run, held_out=8, **objects):
    return seams.sets_for_pruning(run, held_out, **objects)


def prompts_in(examples):
    return {prompt for pairs in examples.pairs.values() for pair in pairs for prompt in pair.prompt_tokens}


def assert_disjoint(split):
    for a, b in combinations((split.training, split.choosing, split.reporting), 2):
        assert a.n and b.n and prompts_in(a).isdisjoint(prompts_in(b))


def rows(n, **more):
    return [{"clean": f"{i}ab=", "corrupted": f"{i}cd=", "answer": "1", "wrong_answer": "2", **more} for i in range(n)]


def test_the_circuit_beats_the_ranking_and_its_figures_are_those_of_the_unseen_examples(tmp_path):
    run = study(n=8)
    found = edgewise.prune(run, 0.8, to=tmp_path / "c.json", steps=25, held_out=16, progress=False)
    assert found["edges"] == len(found.circuit) < GRAPH.n_edges / 2
    assert found["faithfulness"] > max(found["unlearned"]["faithfulness"] + 0.05, 0.7)
    assert found["examples"] == {"training": 32, "choosing": 16, "reporting": 16}
    assert 0.3 < found["seeds"]["overlap"] <= 1 and len(found["seeds"]["faithfulness"]) == 2

    passing = [size["edges"] for size in found["sizes"] if size["faithfulness"] - 2 * size["error"] >= 0.8]
    assert found["edges"] == min(passing)
    soft, hard = edgewise.read_mib(tmp_path / "c.json")
    assert hard.edges == found.circuit.edges and soft.top(50).edges == found.mask.top(50, rank="signed").edges

    every, reporting = set(GRAPH.edge_names()), split_of(run, 16).reporting
    sums = (
        sum(twin.patched(MODEL.source, pair, "kl", [every - set(hard.edges), every]) for pair in pairs) / len(pairs)
        for pairs in reporting.pairs.values()
    )
    own, empty = sum(weight * each for weight, each in zip((0.75, 0.25), sums, strict=True))
    assert found["faithfulness"] == pytest.approx(float(1 - own / empty))
    assert json.loads(json.dumps(found, allow_nan=False)) == found


@pytest.mark.parametrize(
    ("faithfulness", "error", "least"),
    [
        (lambda edges: 1.3 if edges < 100 else 1.05, 0, 100),
        (lambda edges: edges / 200, 0, 180),
        (lambda edges: min(edges / 200, 1), 0.025, 190),
        (lambda edges: 0.95 if 25 <= edges <= 40 else 0.5, 0, 25),
        (lambda edges: 0.5, 0, GRAPH.n_edges),
    ],
    ids=["overshoot", "a narrow range", "a margin for noise", "not monotonic", "never"],
)
def test_the_size_is_the_smallest_that_is_near_the_whole_model_on_either_side(faithfulness, error, least, monkeypatch):
    def briefly(circuit):
        return SizeTried(edges=int(circuit.sum()), faithfulness=faithfulness(circuit.sum()), error=error)

    def search(never_large):
        monkeypatch.setattr(masks, "_NEVER_LARGE", never_large)
        scores, metrics = np.random.default_rng(0).random(GRAPH.n_edges), SimpleNamespace(briefly=briefly)
        return masks.smallest_faithful(GRAPH, scores, 0.9, lambda *_: metrics, ignore_progress)

    (circuit, sizes), (by_every_power, _) = search(64), search(GRAPH.n_edges)
    assert least <= circuit.sum() <= 1.1 * least and np.array_equal(circuit, by_every_power)
    assert (sizes[-1].edges > 64) == (least > 64)


def test_the_mask_is_the_mean_of_its_seeds_and_their_spread_is_that_of_their_own_circuits(tmp_path):
    run, options = study(n=2, out=tmp_path), QUICK | {"edges": 40, "learning_rate": 0.5}
    both = edgewise.prune(run, seed=3, **options)
    first, second = (edgewise.prune(run, seed=seed, seeds=1, **options | {"edges": both["edges"]}) for seed in (3, 4))
    mean = np.sqrt(first.mask.scores * second.mask.scores)
    np.testing.assert_allclose(both.mask.scores, mean / mean.max())
    assert both["seeds"]["overlap"] == first.circuit.overlap(second.circuit) < 1 and first["seeds"] is None
    assert both["seeds"]["faithfulness"] == pytest.approx([first["faithfulness"], second["faithfulness"]])


def test_drawn_examples_are_split_without_training_on_those_that_evaluate_calls_fresh():
    split = split_of(study(n=3))
    assert_disjoint(split)
    indices = [[pair.index for pair in each.pairs["a"]] for each in (split.training, split.choosing, split.reporting)]
    assert indices == [[0, 1, 2, 11, 12, 13, 14, 15], [4, 6, 8, 10], [3, 5, 7, 9]] and not split.notices


def test_a_file_that_was_scored_whole_is_split_by_block_and_the_mask_starts_from_the_training_rows():
    mirrored = [row | {"clean": row["corrupted"], "corrupted": row["clean"]} for row in rows(10)]
    split = split_of(study([*rows(20), *mirrored]))
    assert_disjoint(split)
    assert (split.training.n, split.choosing.n, split.reporting.n) == (18, 6, 6) and "split three" in split.notices[0]
    alone = study([[*rows(20), *mirrored][pair.index] for pair in split.training.pairs["all"]])
    np.testing.assert_allclose(split.scores, alone.circuit().scores, atol=1e-7)


@pytest.mark.parametrize("n", [None, 20])
def test_rows_borrow_their_corrupted_prompts_within_their_own_set(n):
    run = study([{"clean": f"{100 + i}=", "answer": str(i)} for i in range(60)], n=n, shots=0)
    assert_disjoint(split := split_of(run))
    assert bool(split.notices) == (n is None)


def test_a_prompt_that_another_subtask_trains_on_is_not_held_out():
    split = split_of(study([*rows(20, subtask="a"), *rows(22, subtask="b")[2:]]))
    assert_disjoint(split)
    assert any("Left out" in notice for notice in split.notices)


def test_a_run_whose_task_is_gone_is_split_by_block():
    assert "`task=`" in split_of(study(n=4), task=None).notices[0]


def test_too_few_rows_are_refused():
    with pytest.raises(EdgewiseError, match="three sets of examples"):
        edgewise.prune(study(rows(2)), **QUICK)


def test_a_stopped_training_goes_on_to_the_same_mask_and_no_stored_step_is_taken_again(tmp_path, monkeypatch):
    run, steps = study(n=4, out=tmp_path), []
    options = QUICK | {"steps": 5, "edges": 40}
    expected = edgewise.prune(study(n=4), **options)

    def counted(seed, number):
        steps.append((seed, number))
        if len(steps) == 9:
            raise KeyboardInterrupt

    seams.watch_masks(monkeypatch, counted)
    with pytest.raises(KeyboardInterrupt):
        edgewise.prune(run, **options)
    found = edgewise.prune(run, **options)
    assert found == expected and found.mask.scores.equals(expected.mask.scores)
    assert steps[9:] == [(1, 3), (1, 4)] and not list(tmp_path.glob("pieces/circuits-*"))

    def steps_taken(**changes):
        before = len(steps)
        edgewise.prune(run, **options | {"seeds": 1} | changes)
        return [number for _, number in steps[before:]]

    assert steps_taken(edges=60) == []
    assert steps_taken(steps=7) == [5, 6]
    assert steps_taken(steps=2) == [0, 1]
    assert steps_taken(steps=2, subtask="a") == [0, 1]
    for path in tmp_path.glob("pieces/mask-*"):
        if Folder(tmp_path).read_piece(f"pieces/{path.stem}").record["steps"] != 5:
            continue
        path.write_bytes(path.read_bytes()[:-9])
    assert steps_taken() == [2, 3, 4]
    run = study(n=5, out=tmp_path)  # a pruned run still grows, and then has other scores to start from
    assert steps_taken(steps=2) == [0, 1]


@pytest.mark.parametrize(
    "options",
    [{"method": "fisher", "ablation": "mean"}, {"metric": tiny.log_likelihood}, {"metric": "joint-kl", "samples": 2}],
    ids=["mean", "function", "joint-kl"],
)
def test_the_mask_does_not_depend_on_the_batches_or_their_cache(options):
    run = study(n=4, **{"steps": 5} | options)
    whole, small = (edgewise.prune(run, edges=50, seeds=1, batch_tokens=n, **QUICK) for n in (512, 1))
    np.testing.assert_allclose(small.mask.scores, whole.mask.scores, rtol=1e-2)


def test_a_graph_that_mib_cannot_describe_gets_a_file_that_evaluate_reads(tmp_path):
    run = study(model=tiny_model("jamba"), n=2)
    found = edgewise.prune(run, edges=12, to=tmp_path / "c.json", **QUICK)
    assert "MIB does not" in found["notices"][0] and found["edges"] > 0
    assert edgewise.evaluate(run, circuit=tmp_path / "c.json", random=0, progress=False)["edges"] == found["edges"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"faithfulness": 90}, "at most 1"),
        ({"faithfulness": float("nan")}, "above 0"),
        ({"faithfulness": 0.9, "edges": 5}, "not both"),
        ({"edges": 0}, "whole number"),
        ({"learning_rate": 0}, "above 0"),
        ({"stesp": 3}, "Did you mean 'steps'"),
        ({"subtask": "c"}, "no subtask 'c'"),
        ({"to": "."}, "Cannot write"),
        ({"to": f"{__file__}/c.json"}, "Cannot write"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_loaded(arguments, cause, monkeypatch, small):
    monkeypatch.delattr(pruning, "reload_scorer")
    with pytest.raises(EdgewiseError, match=cause):
        edgewise.prune(small, **arguments)


@pytest.fixture(scope="module")
def small():
    return study(n=1)


def test_a_notice_names_the_subtasks_that_are_far_from_a_target_that_the_task_meets():
    def notices(**by_subtask):
        result = CircuitFaithfulness(edges=5, metric=0, faithfulness=0.91, error=0.01, by_subtask=by_subtask)
        return list(pruning_notices(tiny.model("llama").transformer.graph, result, 0.9, False))

    (notice,) = notices(a=0.98, b=0.76, c=1.3, d=None)
    assert "far from it on b (0.76); c (1.30)." in notice
    assert not notices(a=0.98, b=0.85)
