"""Pieces add up to the whole, and a larger run computes only what is new."""

from dataclasses import replace
from itertools import product

import pytest

import edgewise
from edgewise import EdgewiseError, Example, Problem, Prompting, Subtask, Task
from edgewise.circuits.graph import transformer_graph
from edgewise.engine.language import LanguageEngine
from edgewise.options.fields import NewIn
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.examples import draw_examples
from edgewise.pipeline.pieces import cut_subtask
from edgewise.store.summaries import ModelRecord
from edgewise.workers import pool as model_workers
from edgewise.workers.scorer import ModelInfo, Scorer
from tests import seams, tiny
from tests.runs.rig import assert_same, files, study


def listed(rows, **subtasks):
    return Task("t", [Subtask(name, each) for name, each in ({"s": rows} | subtasks).items()])


ROWS = [Example(f"{i} a", " 1", corrupted=f"{i} {'b' if i % 4 else 'a'}") for i in range(12)]  # each 4th is dropped
LONE = [Example(f"{i:02} a", f" {i % 3}") for i in range(12)]
REASONED = Task(
    "t",
    [Subtask("s", lambda rng: Problem(str(rng.randrange(99)), rng.choice("ab")))],
    prompting=Prompting(style="chain-of-thought", worked=[Problem("c", "no", reasoning="R.")]),
)
SETTINGS = {
    "joint-kl": {"metric": "joint-kl", "samples": 2},
    "wrong answers": {"examples": "wrong", "accuracy_n": 2},
    "clean-to-clean": {"patching": "clean-to-clean", "max_new_tokens": 3},
    "exact": {"method": "exact", "edges": ["a0.h1->m0", "input->logits"]},
    "zero": {"method": "eap", "metric": "logit-diff", "ablation": "zero"},
    "a block each": {"blocks": 100},
    "reasoned": {"task": REASONED, "max_new_tokens": 2},
    "empty blocks": {"task": listed(ROWS), "blocks": 4},
    "partners from a list": {"task": listed(LONE), "blocks": 2},
}


def fresh(**options):
    """A run in one piece a subtask."""
    with pytest.MonkeyPatch.context() as patch:
        seams.whole_pieces(patch)
        return study(**options)


@pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)
def test_a_larger_n_scores_only_the_new_examples(tmp_path, scored, options):
    study(tmp_path, **options, n=4)
    scored.clear()
    run = study(tmp_path, **options, n=8)
    assert scored == list(product([each.name for each in seams.stored(run)], range(4, 8)))
    assert_same(edgewise.load(tmp_path), fresh(**options, n=8))
    assert len(list(tmp_path.glob("pieces/subtask-*"))) == len(seams.stored(run))


def test_a_mean_is_over_the_whole_subtask_so_a_larger_n_is_redone(tmp_path, scored):
    options = {"method": "eap", "metric": "logit-diff", "ablation": "mean"}
    study(tmp_path, **options, n=4)
    scored.clear()
    run = study(tmp_path, **options)
    assert len(scored) == 18
    assert_same(run, fresh(**options))


def test_a_mean_is_the_same_when_a_run_resumes_with_other_cuts(tmp_path, scored, monkeypatch):
    options = {"method": "eap", "metric": "logit-diff", "ablation": "mean"}
    with monkeypatch.context() as patch, pytest.raises(seams.Stopped):
        seams.stop_at(patch, "scoring", 2)
        study(tmp_path, **options)
    scored.clear()
    run = fresh(out=tmp_path, **options)
    assert len(scored) == 15
    assert_same(run, fresh(**options))


def test_a_larger_accuracy_n_scores_nothing(tmp_path, scored):
    study(tmp_path, accuracy_n=2)
    scored.clear()
    run = study(tmp_path, accuracy_n=11)
    assert (scored, scored.asked) == ([], list(product(["no-carry", "carry"], range(2, 11))))
    assert_same(run, fresh(accuracy_n=11))


def test_a_response_is_redone_if_its_example_is_drawn_again_to_be_scored(tmp_path, scored):
    def example(rng):
        return Example(str(rng.randrange(200, 300)), " 1", corrupted="x" * rng.choice([3, 4, 5]))

    before = study(tmp_path, listed(example), n=2, accuracy_n=8).responses["prompt"].tolist()
    run = study(tmp_path, listed(example), n=8, accuracy_n=8)
    assert run.responses["prompt"].tolist() != before
    assert_same(run, fresh(task=listed(example), n=8))


def test_more_subtasks_are_added_wherever_they_fall(tmp_path, scored):
    options = {"partition": "digits", "n": 2}
    study(tmp_path, **options, digits=2)
    scored.clear()
    study(tmp_path, **options, digits=3)
    assert {name for name, _ in scored} == {"1+3", "2+3", "3+1", "3+2", "3+3"}
    assert_same(edgewise.load(tmp_path), fresh(**options, digits=3))


def test_rows_and_subtasks_can_be_appended_to_a_list_and_weights_changed(tmp_path, scored):
    study(tmp_path, listed(ROWS[:6], same=ROWS[:2]))
    scored.clear()
    task = listed(ROWS[:8], same=ROWS[:2], new=ROWS[:1])
    task = replace(task, subtasks=[replace(each, weight=2, labels={"a": 1}) for each in task.subtasks])
    study(tmp_path, task)
    assert scored == [("s", 6), ("s", 7), ("new", 0)]
    assert_same(edgewise.load(tmp_path), fresh(task=task))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"n": 4}, {"n": 3}, "n for 'no-carry', which there is 4 and can only grow"),
        ({"n": 2, "accuracy_n": 3}, {"n": 2}, "accuracy_n for 'no-carry', which there is 3"),
        ({"n": 2}, {"n": 3, "digits": 3}, "the pairs or blocks of 'no-carry'"),
        ({"n": 2}, {"n": 3, "seed": 1}, "differs in: seed"),
        (
            {"task": listed(ROWS[:2], more=ROWS[:2])},
            {"task": listed(ROWS[:2])},
            "the subtask 'more', which this command lacks",
        ),
        ({"task": listed(LONE[:6]), "blocks": 1}, {"task": listed(LONE), "blocks": 1}, "the pairs or blocks of 's'"),
    ],
)
def test_a_run_that_does_not_extend_the_folders_is_refused(tmp_path, scored, first, second, cause):
    study(tmp_path, **first)
    before = files(tmp_path)
    with pytest.raises(EdgewiseError, match=cause):
        study(tmp_path, **second)
    assert files(tmp_path) == before


def test_an_interrupted_larger_run_leaves_the_finished_one_whole_and_the_folder_free(tmp_path, scored, monkeypatch):
    first = study(tmp_path, listed(ROWS[:3]))
    heavier = Task("t", [Subtask("s", ROWS[:3], weight=2), Subtask("new", ROWS)])
    with monkeypatch.context() as patch, pytest.raises(seams.Stopped):
        seams.stop_at(patch, "scoring")
        study(tmp_path, heavier)
    assert_same(edgewise.load(tmp_path), first)
    assert_same(study(tmp_path, listed(ROWS[:5])), fresh(task=listed(ROWS[:5])))


@pytest.mark.parametrize("change", ["a setting", "less than bfloat16 holds"])
def test_a_changed_model_is_another_run(tmp_path, change):
    model = tiny.hugging_face("llama").bfloat16().float()
    options = {"tokenizer": tiny.tokenizer(), "out": tmp_path, "progress": False}
    edgewise.circuit(listed(ROWS[:2]), model, **options)
    if change == "a setting":
        other = tiny.hugging_face("llama", rope_theta=50.0)
        other.load_state_dict(model.state_dict())
    else:
        other = model
        other.model.norm.weight.data *= 1.0001
    with pytest.raises(EdgewiseError, match="differs in: model"):
        edgewise.circuit(listed(ROWS[:2]), other, **options)


def test_a_list_that_was_reordered_has_no_fresh_examples():
    run = study(task=listed(ROWS[:8]), n=4)
    assert any("Only the first 4 examples" in notice for notice in run.summary["notices"])
    assert edgewise.evaluate(run, 10, fresh=True, progress=False)["n"] == 3
    with pytest.raises(EdgewiseError, match="has changed since it was scored"):
        edgewise.evaluate(run, 10, fresh=True, task=listed(ROWS[7::-1]), progress=False)


def test_a_larger_run_finds_the_default_folder_and_a_smaller_one_gets_its_own(tmp_path, scored):
    paths = [study(NewIn(tmp_path), n=n).path for n in (2, 4, 3, 4, 3)]
    first, second = paths[0], paths[0].with_name(paths[0].name + "-2")
    assert (paths, len(scored)) == ([first, first, second, first, second], 2 * (4 + 3))


def test_scores_under_a_function_are_never_reused(tmp_path, scored):
    first, second = (study(tmp_path, n=2, metric=lambda logits, _, k=k: k * logits[0, 5]) for k in (1, 2))
    assert edgewise.load(tmp_path).circuit().scores.equals(second.circuit().scores)
    assert second.circuit().scores.to_numpy() == pytest.approx(2 * first.circuit().scores.to_numpy())


def test_pieces_that_finish_out_of_order_add_up_alike(scored, monkeypatch):
    in_order = study()
    seams.finish_in_reverse(monkeypatch)
    assert_same(study(), in_order, exactly=True)


def test_a_costly_total_is_written_seldom_but_always_at_its_end(tmp_path, scored, monkeypatch):
    written = []
    seams.small_pieces(monkeypatch, work_per_write=1e9)
    seams.watch_writes(monkeypatch, written.append)
    assert len(study(tmp_path, n=12).example_scores()) == 24
    assert [name.partition("-")[0] for name in written[1:-5]] == ["examples", "subtask"] * 4


@pytest.mark.parametrize(
    ("weights", "device", "method", "least", "most"),
    [(124e6, "cpu", "eap-ig", 100, 1000), (8e9, "cuda:0", "eap-ig", 500, 1500), (124e6, "cpu", "exact", 1, 1)],
)
def test_one_long_subtask_is_cut_by_the_size_of_the_model(weights, device, method, least, most):
    scoring, task = (
        ScoringOptions(metric="kl", method=method),
        listed(lambda rng: Example("a" * 12, " 1", corrupted="b" * 12)),
    )
    drawn = draw_examples(Scorer(LanguageEngine(tiny.model("gpt2"), scoring), 512), task, task.subtasks[0], range(1))
    many = range(3000)
    drawn = replace(
        drawn, to_score=many, examples=dict.fromkeys(many, drawn.examples[0]), pairs=dict.fromkeys(many, drawn.pairs[0])
    )
    record = ModelRecord(name="", source=None, revision=None, fingerprint="", device=device, dtype="float32")
    model = ModelInfo(record, "", transformer_graph(12, 12, 768), int(weights), [])
    spans = [span for span, _ in cut_subtask(drawn, scoring, model)]
    assert [index for span in spans for index in span] == list(many)
    assert least <= len(spans[0]) <= most


def test_the_studies_of_a_recipe_load_their_model_once(saved, monkeypatch):
    loads = seams.count_loads(monkeypatch)
    cases = [{"seed": 0}, {"seed": 1, "steps": 2}, {"bos": False}]
    with model_workers.sharing_workers():
        runs = [study(model=saved("gpt2"), n=2, **options) for options in cases]
    assert len(loads) == 2
    for run, options in zip(runs, cases, strict=True):
        assert_same(run, study(model=saved("gpt2"), n=2, **options), exactly=True)
