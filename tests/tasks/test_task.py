import os
import random
import subprocess
import sys
from itertools import count

import pytest

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Example, Problem
from edgewise.tasks.prompting import Prompting
from edgewise.tasks.task import Subtask, Task, split_at_random

FEW_SHOT = Prompting(instruction="Go.", template="{question} =", style="few-shot")


def numbered(answers):
    return [Problem(f"q{i}", str(answer)) for i, answer in enumerate(answers)]


def candidates(source, index=0, *, prompting=FEW_SHOT, seed=0, blocks=1, name="s"):
    subtask = Subtask(name, source)
    return list(Task("t", [subtask], prompting=prompting).candidates(subtask, index, seed=seed, blocks=blocks))


def questions(prompt):
    return [int(line.split()[0][1:]) for line in prompt.split("\n")[1:]]


def endless(size):
    problems = numbered(i % 3 for i in range(size))
    return lambda rng: rng.choice(problems)


@pytest.mark.parametrize("size", [5, 8, 500])
def test_candidates_differ_only_in_their_partner(size):
    source = endless(size)
    for index in range(15):
        found = candidates(source, index)
        assert len({(e.clean, e.answer) for e in found}) == 1
        assert len({e.corrupted for e in found}) == len(found) <= 50
        for example in found:
            *shots, question = questions(example.clean)
            *same_shots, partner = questions(example.corrupted)
            assert shots == same_shots
            assert len({*shots, question, partner}) == 5
            assert f" {question % 3}" == example.answer != example.wrong_answer == f" {partner % 3}"
    assert len(found) == 50 or size < 500


def test_an_example_depends_on_seed_name_and_index():
    source = endless(500)
    first = candidates(source)
    assert candidates(source, blocks=7) == first
    for changed in ({"seed": 1}, {"name": "other"}, {"index": 1}):
        assert questions(candidates(source, **changed)[0].clean)[:3] != questions(first[0].clean)[:3]


def test_examples_are_the_same_in_every_process_and_need_no_heavy_import():
    script = (
        "import sys; from edgewise.tasks.builtin import completions, reasoning\n"
        "assert 'numpy' not in sys.modules\n"  # only the options, which the registry takes, bring NumPy
        "from edgewise.tasks.registry import *\n"
        "for name in BUILT_INS:\n"
        "    task = resolve_task(name, TaskOptions())\n"
        "    print(list(task.candidates(task.subtasks[-1], 3, seed=1, blocks=2)))\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    one, two = (
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": salt})
        for salt in "12"
    )
    assert one == two
    assert b"Solve the following" in one


def test_candidates_are_drawn_lazily():
    drawn = count()
    subtask = Subtask("s", lambda rng: Problem(f"q{(i := next(drawn))}", str(i)))
    next(Task("t", [subtask]).candidates(subtask, 0, seed=0, blocks=1))
    assert next(drawn) == 2


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("prompting", [FEW_SHOT, Prompting(instruction="Go.", template="{question} =")])
def test_a_list_lends_only_within_the_most_blocks_that_it_can_fill(seed, prompting):
    rng = random.Random(seed)
    answers = [0, 1] + [int(rng.random() < 0.25) for _ in range(rng.randrange(3, 50))]
    subtask = Subtask("s", numbered(answers))
    task = Task("t", [subtask], prompting=prompting)
    need = 5 if prompting is FEW_SHOT else 2
    blocks = task.blocks_for(subtask, 10)
    assert blocks == max(
        n for n in range(1, 11) if all(len(set(answers[b::n])) == 2 and len(answers[b::n]) >= need for b in range(n))
    )
    for index in range(len(answers)):
        found = list(task.candidates(subtask, index, seed=seed, blocks=blocks))
        assert found
        for example in found:
            assert questions(example.clean)[-1] == index
            used = {*questions(example.clean), *questions(example.corrupted)}
            assert len(used) == need
            assert {number % blocks for number in used} == {index % blocks}


def test_a_small_subtask_repeats_a_shot_before_it_shows_the_question():
    (example,) = candidates(numbered("aba"))
    assert questions(example.clean) == [2, 2, 2, 0]


def test_a_ready_pair_comes_once_from_a_list_and_is_redrawn_from_a_function():
    pair = Example(" a {b} ", "c", corrupted="d ")
    assert candidates([pair], prompting=Prompting()) == [pair]
    redrawn = candidates(lambda rng: Example(str(rng.random()), "c", corrupted="d"), prompting=Prompting())
    assert len({example.clean for example in redrawn}) == 50
    subtask = Subtask("s", [Example(f"a{i}", "c", corrupted=f"d{i}") for i in range(4)])
    assert [Task("t", [subtask]).blocks_for(subtask, n) for n in (3, 10)] == [3, 4]


def test_a_partner_has_no_accepted_answer_and_a_given_wrong_answer_stays():
    rows = [Example("a", " 1", wrong_answer=" 9", accepted=[" 1", " 2"]), Example("b", " 2"), Example("c", " 3")]
    assert [(e.corrupted, e.wrong_answer) for e in candidates(rows, prompting=Prompting())] == [("c", " 9")]


@pytest.mark.parametrize("source", [numbered("aaa"), lambda rng: Problem(str(rng.random()), "a")])
def test_a_subtask_with_one_answer_is_refused(source):
    with pytest.raises(EdgewiseError, match=r"Subtask 's' .* other than 'a'"):
        candidates(source)


def random_cells(problems, n, seed):
    return split_at_random(Task("t", [Subtask("all", problems)]), n, seed).subtasks


@pytest.mark.parametrize("n", [1, 2, 5, 23])
def test_random_cells_are_disjoint_equal_and_seeded(n):
    problems = numbered(range(23))
    cells = random_cells(problems, n, 0)
    assert [cell.size for cell in cells] == [23 // n] * n
    assert len({problem for cell in cells for problem in cell.source}) == 23 // n * n
    assert cells == random_cells(problems, n, 0) != random_cells(problems, n, 1)


ONE = Subtask("s", numbered("aa"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Problem("1 + 1", 2), "answer must be a string"),
        (lambda: Example("", "a"), "clean prompt"),
        (lambda: Example("a", "b", accepted="bc"), "list of strings"),
        (lambda: Subtask("s", []), "not empty"),
        (lambda: Subtask("s", [("q", "a")]), "a Problem or an Example"),
        (lambda: Subtask("s", ONE.source, weight=float("nan")), "weight"),
        (lambda: Subtask("s", ONE.source, weight=0), "weight"),
        (lambda: Subtask("s", ONE.source, labels={"a": [1]}), "labels"),
        (lambda: Task("t", []), "one or more"),
        (lambda: Task("t", [ONE, ONE]), "2 subtasks named 's'"),
        (lambda: Task("t", [ONE], prompting="few-shot"), "Prompting"),
        (lambda: Task("t", [ONE]).blocks_for(ONE, 10), "other than 'a'"),
        (lambda: candidates(lambda rng: ("q", "a")), "a Problem or an Example"),
        (lambda: candidates(ONE.source, 2), "no example 2"),
        (lambda: random_cells(ONE.source, 3, 0), "1 to 2 cells"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(EdgewiseError, match=message):
        make()
