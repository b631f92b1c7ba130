"""An example is known by its content, and is evidence only once."""

import random
import re
from itertools import pairwise, product

import numpy as np
import pandas as pd
import pytest

import edgewise
from edgewise import EdgewiseError, Example, Problem, Prompting, Subtask, Task
from edgewise.engine.language import LanguageEngine
from edgewise.engine.pairs import Pair, RowPlace
from edgewise.options.groups import ScoringOptions, TaskOptions
from edgewise.pipeline.examples import draw_examples
from edgewise.pipeline.held_out import Linking, count_once
from edgewise.pipeline.redraw import draw_fresh
from edgewise.tasks.pairing import connected_groups
from edgewise.tasks.registry import resolve_task
from edgewise.workers.scorer import Scorer
from tests import seams, tiny
from tests.runs.format_1 import as_format_1
from tests.runs.rig import assert_same

METHODS = {"eap-ig": {"steps": 1}, "fisher": {"method": "fisher"}}


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    seams.no_page(monkeypatch)


def population(n, seed=0):
    """Rows of one kind, with no prompt twice."""
    numbers = random.Random(seed).sample(range(10_000, 100_000), 2 * n)
    pairs = zip(numbers[::2], numbers[1::2], strict=True)
    return [{"clean": f"{a}=", "corrupted": f"{b}=", "answer": str(a % 10), "wrong_answer": "x"} for a, b in pairs]


def study(rows, function=edgewise.stability, method="eap-ig", **options):
    model, fixed = tiny.model("gpt2", "float32"), {"accuracy_n": 0, "progress": False}
    return function(rows, model.source, tokenizer=model.tokenizer.inner, **fixed | METHODS[method] | options)


def saved_as(path, rows):
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


def pooled(*runs):
    compared = edgewise.compare(list(runs))
    return compared.summary["pairs"][0]["pooled"], " ".join(compared.findings)


@pytest.mark.parametrize("method", METHODS)
def test_repeated_rows_give_the_result_of_the_distinct_ones(method):
    rows = population(36)
    once = study(rows, method=method, random_cells=3)
    for repeated in rows * 10, [row for row in rows for _ in range(10)]:
        found = study(repeated, method=method, random_cells=3).summary
        for key in "subtasks", "similarity", "p_values", "verdicts":
            assert found[key] == once.summary[key]
        assert any(note.startswith("324 of 360 rows repeat an earlier row") for note in found["notices"])


def test_repeats_do_not_add_to_a_subtasks_weight():
    rows = [row | {"subtask": "ab"[i % 2]} for i, row in enumerate(population(8))]
    assert study([*rows, *rows[:1] * 9]).subtasks["weight"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("method", "fixed"), list(product(METHODS, ["clean", "corrupted"])))
def test_one_prompt_with_many_partners_gets_no_verdict(method, fixed):
    rows = population(40)
    rows = [row | {"subtask": f"s{i % 2}", fixed: rows[i % 2][fixed]} for i, row in enumerate(rows)]
    found = study(rows, method=method).summary
    assert [(each["n"], each["blocks"], each["ceiling"]) for each in found["subtasks"]] == [(20, 1, None)] * 2
    assert found["verdicts"][0][1] == "untested"
    assert any("its 20 rows count as 1 in intervals and tests" in note for note in found["notices"])


def test_a_corrupted_prompt_that_the_whole_task_has_joins_no_rows():
    found = study([row | {"corrupted": "00000="} for row in population(20)], random_cells=2).summary
    assert [each["blocks"] for each in found["subtasks"]] == [10, 10]
    assert found["overlapping"] == [] and found["p_values"][0][1] > 0.05


@pytest.mark.parametrize("options", [{"steps": 1}, {"method": "fisher"}, {"method": "exact", "edges": ["m0->logits"]}])
def test_rows_that_share_a_prompt_are_scored_into_one_block(options):
    """Each pair is written both ways round, as files of minimal pairs often are."""
    rows = population(6)
    both_ways = [*rows, *(row | {"clean": row["corrupted"], "corrupted": row["clean"]} for row in rows)]
    model = tiny.model("gpt2")

    def blocks(some):
        run = edgewise.circuit(some, model.source, tokenizer=model.tokenizer.inner, progress=False, **options)
        return seams.stored(run)[0].blocks

    found = blocks(both_ways)
    assert found.counts.tolist() == [2] * 6
    np.testing.assert_allclose(found.scores[4], blocks(both_ways[4::6]).mean(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_a_comparison_knows_a_file_by_its_content(tmp_path, method):
    rows = population(60)

    def run(name, some=rows, **options):
        return study(saved_as(tmp_path / name, some), edgewise.circuit, method, **options)

    first = run("pairs.csv")
    equal, _ = pooled(first, run("pairs.csv"))
    assert equal["n"] == 30
    assert pooled(first, run("renamed.csv"))[0] == equal
    for other, n in (run("pairs.csv", blocks=5), 24), (run("pairs.csv", random.Random(0).sample(rows, 60)), 18):
        fewer, said = pooled(first, other)
        assert fewer["n"] == n and "blocks that share none" in said
        assert fewer["similarity"]["value"] < equal["similarity"]["high"] < 0.995
    for other in run("pairs.csv", blocks=9), run("pairs.csv", blocks=1):
        found, said = pooled(first, other)
        assert (found["similarity"]["value"], found["verdict"]) == (None, "untested")
        assert "cannot be separated" in said and "the same `--blocks`" in said and "opposite halves" not in said
    assert pooled(first, run("pairs.csv", population(60, seed=1)))[0]["n"] == 60  # the same name, and other rows
    assert 30 < pooled(first, run("partly.csv", [*rows[:3], *population(57, seed=1)]))[0]["n"] < 60


def test_rows_are_known_under_another_prompting():
    rows = population(20)
    assert pooled(*(study(rows, edgewise.circuit, chat=chat) for chat in (False, True)))[0]["n"] == 10


def test_draws_are_known_under_other_blocks_and_as_rows_of_a_file():
    def draw(rng):
        return Example(f"{rng.randrange(10**6):06}=", "1", corrupted=f"{rng.randrange(10**6):06}=")

    def run(name="drawn", source=draw, **options):
        return study(Task(name, [Subtask("all", source)]), edgewise.circuit, n=20, **options)

    first, task = run(), Task("drawn", [Subtask("all", draw)])
    written = [next(task.candidates(task.subtasks[0], i, seed=0, blocks=1)) for i in range(20)]
    assert [pooled(first, other)[0]["n"] for other in (run(seed=1), run("renamed"), run("file", written))] == [
        20,
        10,
        10,
    ]
    assert pooled(first, run(blocks=1))[0]["verdict"] == "untested"


@pytest.mark.parametrize("seed", range(6))
def test_no_way_of_writing_one_population_is_called_different_or_surer_than_it_is(tmp_path, seed):
    """Rows are repeated, reordered, renamed and dealt into other blocks, at random."""
    rng, rows, method = random.Random(seed), population(48, seed), list(METHODS)[seed % 2]

    def rewritten(name, some, function, **options):
        some = [row for row in some for _ in range(rng.choice([1, 1, 2, 10]))]
        some = rng.sample(some, len(some)) if rng.random() < 0.5 else some
        blocks = rng.choice([1, 3, 5, 9, 10, 48])
        return study(saved_as(tmp_path / name, some), function, method, blocks=blocks, **options)

    cells = rewritten("cells.csv", rows, edgewise.stability, random_cells=2).summary
    assert cells["verdicts"][0][1] != "different"
    assert [each["n"] for each in cells["subtasks"]] == [24, 24]

    # Two samples that share no row can be no more similar than one is to itself, so a figure above that counts twice.
    whole = study(rows, edgewise.circuit, method, blocks=48)
    for _ in range(3):
        kept = rng.sample(rows, rng.choice([24, 48])) if rng.random() < 0.5 else rows
        found, said = pooled(whole, rewritten(rng.choice(["a.csv", "b.csv"]), kept, edgewise.circuit))
        assert found["verdict"] != "different"
        assert (found["similarity"]["value"] or 0) < whole.summary["ceiling"]
        assert "examples in common" in said


def test_subtasks_that_overlap_are_not_made_alike_by_it():
    rows = population(30)
    overlapping = [row | {"subtask": name} for name, some in (("a", rows[:25]), ("b", rows[5:])) for row in some]
    found = study(overlapping).summary
    assert found["overlapping"] == [["a", "b"]]
    assert found["similarity"][0][1] < max(each["ceiling"] for each in found["subtasks"])


def test_fresh_rows_share_no_prompt_with_a_scored_one():
    rows = [Example(row["clean"], row["answer"], corrupted=row["corrupted"]) for row in population(8)]
    turned = [Example(row.corrupted, "1", corrupted=row.clean) for row in rows]
    task = Task("rows", [Subtask("a", [*rows[:2], turned[1], rows[4], *rows[2:4]]), Subtask("b", rows[4:])])
    scorer = Scorer(LanguageEngine(tiny.model("gpt2"), ScoringOptions(metric="kl")), 512)
    assert {
        name: list(each.to_score) for name, each in draw_fresh(scorer, task, {"a": 2, "b": 2}).subtasks.items()
    } == {
        "a": [4, 5],
        "b": [2, 3],
    }
    with pytest.raises(EdgewiseError, match="each of the rest shares a prompt with a scored one"):
        draw_fresh(scorer, Task("rows", [Subtask("a", [*rows, *turned])]), {"a": 8})


@pytest.mark.parametrize("options", [{}, {"shots": 2}, {"chat": True}])
def test_fresh_rows_neither_were_nor_borrow_a_scored_rows_partner(options):
    rows = [{"clean": row["clean"], "answer": row["answer"]} for row in population(60)]
    task = resolve_task(rows, TaskOptions(shots=options.get("shots")))
    scorer = Scorer(LanguageEngine(tiny.model("gpt2"), ScoringOptions(metric="kl", chat="chat" in options)), 512)

    def questions(sample):
        return {re.findall(r"\d{5}=", text)[-1] for e in sample.examples.values() for text in (e.clean, e.corrupted)}

    fresh = draw_fresh(scorer, task, {"all": 20}).subtasks["all"]
    assert len(fresh.to_score) == 20
    assert questions(fresh).isdisjoint(questions(draw_examples(scorer, task, task.subtasks[0], range(20))))


def test_a_subtask_with_too_few_fresh_rows_to_be_each_others_partners_gets_no_figure():
    rows = [Problem(row["clean"], row["answer"]) for row in population(66)]
    run = study(Task("t", [Subtask("few", rows[:6]), Subtask("many", rows[6:])]), n=5, transfer=True)
    assert [[each is None for each in row] for row in run.summary["transfer"]["faithfulness"]] == [[True, False]] * 2
    found = edgewise.evaluate(run, 50, fresh=True, random=0, progress=False)
    assert list(found["subtasks"]) == ["many"] and "no figure on fresh examples for few" in found["notices"][0]
    with pytest.raises(EdgewiseError, match="no figure on fresh examples for few"):
        edgewise.evaluate(run, 50, subtask="few", fresh=True, random=0, progress=False)


def cell(size, offset=100, paired=False):
    def draw(rng):
        number = offset + rng.randrange(size)
        corrupted = f"{rng.randrange(500, 900)}=" if paired else None
        return Example(f"{number}=", str(number % 10), corrupted=corrupted)

    return Subtask(f"of {size}", draw)


@pytest.mark.parametrize(("shots", "paired"), [(0, False), (2, False), (0, True)])
def test_a_fresh_draw_is_no_scored_problem(shots, paired):
    task = Task(
        "t",
        [cell(30, paired=paired), cell(3, 200, paired)],
        prompting=Prompting(style="few-shot" if shots else "zero-shot", shots=shots),
    )
    scorer = Scorer(LanguageEngine(tiny.model("gpt2"), ScoringOptions(metric="kl")), 512)
    fresh = draw_fresh(scorer, task, {"of 30": 20, "of 3": 20})
    samples = fresh.subtasks["of 30"], draw_examples(scorer, task, task.subtasks[0], range(20))
    new, scored = ([re.findall(r"\d{3}=", each.clean)[-1] for each in sample.examples.values()] for sample in samples)
    assert len(new) == 20 and set(new).isdisjoint(scored) and list(fresh.subtasks) == ["of 30"]


def test_prune_reports_on_no_problem_that_it_trained_or_chose_on():
    task = Task("t", [cell(40), cell(3, 200)])
    run = study(task, edgewise.circuit, n=12)
    split = seams.sets_for_pruning(run, 32)
    sets = [split.training, split.choosing, split.reporting]
    prompts = [{pair.clean for pairs in each.pairs.values() for pair in pairs} for each in sets]
    assert all(prompts) and len(set.union(*prompts)) == sum(map(len, prompts))
    assert list(split.reporting.pairs) == ["of 40"]


def test_an_earlier_releases_pairs_get_their_blocks_only_where_the_stored_sizes_leave_no_doubt(tmp_path):
    def reopened(n_rows, dropped, blocks):
        rows = [row | {"corrupted": row["clean"]} if i in dropped else row for i, row in enumerate(population(n_rows))]
        run = study(rows, edgewise.circuit, blocks=blocks, out=tmp_path / str(n_rows))
        return seams.stored(run)[0], seams.stored(as_format_1(run, without=["subtask_blocks"]))[0]

    new, old = reopened(6, (2, 4), blocks=3)
    assert old.pairs == new.pairs
    assert [[pair.index for pair in block] for block in old.by_block()] == [[0, 3], [1], [5]]

    # The rows 0, 1, 3 and 4 fill the blocks 0 and 1 equally, whether they were dealt into two blocks or into three.
    new, old = reopened(5, (2,), blocks=3)
    assert [[pair.index for pair in block] for block in new.by_block()] == [[0, 3], [1, 4]]
    with pytest.raises(EdgewiseError, match="does not record which examples"):
        old.by_block()


@pytest.mark.parametrize(
    ("linking", "expected"),
    [(Linking.NEITHER, [0, 0, 1, 2, 3, 4]), (Linking.CLEAN, [0, 0, 0, 1, 2, 3]), (Linking.BOTH, [0, 0, 0, 0, 1, 2])],
)
def test_rows_are_linked_by_their_text_and_by_the_tokens_asked_for_and_draws_by_nothing(linking, expected):
    def pair(index, clean, corrupted, text=None, subtask="a"):
        return Pair(index, (clean,), (corrupted,), (9,)).placed(subtask, 2, text and RowPlace(index, (text,)))

    same_text, same_clean, borrower = pair(0, 3, 4, "x", "b"), pair(1, 1, 5, "y"), pair(2, 6, 1, "z")
    pairs = [
        pair(0, 1, 2, "x"),
        same_text,
        same_clean,
        borrower,
        pair(0, 1, 2, subtask="c"),
        pair(1, 1, 2, subtask="c"),
    ]
    assert count_once(pairs, linking).tolist() == expected


def test_rows_that_are_not_scored_join_none_until_a_run_grows_to_them(tmp_path):
    rows = population(12)
    bridges = [a | {"clean": a["corrupted"], "corrupted": b["clean"]} for a, b in pairwise(rows)]
    small = study([*rows, *bridges], edgewise.circuit, n=12, out=tmp_path)
    assert small.subtasks["blocks"].item() == 10 and not any(
        "share a prompt" in each for each in small.summary["notices"]
    )
    grown = study([*rows, *bridges], edgewise.circuit, n=14, out=tmp_path)
    assert seams.stored(grown)[0].blocks.counts.tolist() == [5, *[1] * 9]
    assert_same(grown, study([*rows, *bridges], edgewise.circuit, n=14))
    assert study([*rows, *bridges], random_cells=2).summary["verdicts"][0][1] != "different"


def test_runs_that_each_have_their_own_one_corrupted_prompt_get_no_verdict():
    rows = population(40)
    runs = [study([row | {"corrupted": rows[i]["corrupted"]} for row in rows[i::2]], edgewise.circuit) for i in (0, 1)]
    found, said = pooled(*runs)
    assert found["verdict"] == "untested" and "could be that prompt's alone" in said
    assert any("Every row has the same corrupted prompt" in each for each in runs[0].summary["notices"])


def test_accuracy_is_no_surer_for_the_same_rows_under_more_names():
    def accuracy(names):
        run = study(
            [row | {"subtask": name} for name in names for row in population(6)], edgewise.circuit, accuracy_n=6
        )
        return next(each for each in run.findings if "accuracy is" in each)

    assert accuracy("abcd") == accuracy("a")


def test_a_function_that_draws_from_few_rows_is_named():
    rows = [Example(row["clean"], "1", corrupted=row["corrupted"]) for row in population(3)]
    run = study(Task("few", [Subtask("a", lambda rng: rng.choice(rows))]), edgewise.circuit, n=20)
    assert any("20 examples have only 3 different prompts" in each for each in run.summary["notices"])


def test_errors_of_faithfulness_patching_and_accuracy_count_rows_with_one_prompt_once():
    """Rows that differ only in their wrong answer give the same values under kl."""
    rows = population(6)
    many = [row | {"wrong_answer": wrong} for row in rows for wrong in "wxyz"]

    def errors(some):
        run = study(some, edgewise.circuit, accuracy_n=None)
        model = tiny.model("gpt2", "float32")
        patched = edgewise.patch(some, model.source, tokenizer=model.tokenizer.inner, metric="kl", progress=False)
        return [
            edgewise.evaluate(run, 150, random=0, progress=False)["error"],
            patched.summary["patching"]["difference_error"],
            run.subtasks["distinct_responses"].item(),
        ]

    assert min(errors(rows)) > 0
    assert errors(many) == pytest.approx(errors(rows), rel=1e-3)


def test_a_chain_of_shared_keys_joins_a_group():
    rng = random.Random(0)
    for _ in range(200):
        keys = [set(rng.sample(range(25), rng.randrange(3))) for _ in range(12)]
        linked = np.array([[a is b or bool(a & b) for b in keys] for a in keys])
        groups = connected_groups(keys)
        assert (np.equal.outer(groups, groups) == np.linalg.matrix_power(linked, len(keys))).all()
        assert list(dict.fromkeys(groups)) == list(range(max(groups) + 1))
