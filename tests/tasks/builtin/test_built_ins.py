import pickle
import re
from collections import Counter

import pytest

from edgewise.errors import EdgewiseError
from edgewise.options.groups import TaskOptions
from edgewise.tasks.builtin.completions import CAPITALS, NAMES, greater_than, ioi, look_alikes
from edgewise.tasks.builtin.reasoning import ACTIONS, ATHLETES, WORKED, addition, sports
from edgewise.tasks.prompting import grade
from edgewise.tasks.registry import BUILT_INS, resolve_task


def examples(task, n):
    for subtask in task.subtasks:
        for index in range(n):
            yield subtask, next(task.candidates(subtask, index, seed=0, blocks=task.blocks_for(subtask, 2)))


def sums(example):
    """Every (a, b) of a pair, once its sum is checked."""
    for text in (example.clean + example.answer, example.corrupted + example.wrong_answer):
        instruction, *lines = text.split("\n")
        assert (instruction, len(lines)) == ("Solve the following arithmetic problems.", 4)
        for line in lines:
            a, b, total = re.fullmatch(r"([1-9]\d*) \+ ([1-9]\d*) = (\d+)", line).groups()
            assert int(a) + int(b) == int(total)
            yield a, b


def test_addition_by_digits():
    assert [subtask.name for subtask in addition(digits=2).subtasks] == ["1+1", "1+2", "2+1", "2+2"]
    for subtask, example in examples(addition(digits=8), 3):
        assert {(len(a), len(b)) for a, b in sums(example)} == {
            (subtask.labels["a_digits"], subtask.labels["b_digits"])
        }


@pytest.mark.parametrize("digits", [1, 3, 8])
def test_only_carrying_differs_between_the_carry_cells(digits):
    for subtask, example in examples(addition(digits=digits, partition="carry"), 8):
        for a, b in sums(example):
            # Each carry takes 9 off the sum of the digits.
            carries = sum(map(int, a + b)) != sum(map(int, str(int(a) + int(b))))
            assert (len(a), len(b), carries) == (digits, digits, subtask.name == "carry")


def test_column_reasoning_writes_the_sum():
    for _, example in examples(resolve_task("addition", TaskOptions(prompting="chain-of-thought")), 4):
        for shot in example.clean.split("\n")[1:-1]:
            steps, total = shot.split(" So the answer is ")
            written = "".join(re.findall(r"write (\d)", steps))[::-1]
            assert "1" * steps.endswith("carry 1.") + written + "." == total


def test_look_alikes_differ_only_in_their_answers_and_never_show_the_question():
    capitals = dict(CAPITALS)
    rules = {"add": lambda a, b: int(a) + int(b), "first": lambda a, _: a, "capital": capitals.get, "copy": str}
    for subtask, example in examples(look_alikes(), 20):
        for text in example.clean + example.answer, example.corrupted + example.wrong_answer:
            lines = [re.findall(r"\d|[A-Z]\w+", line) for line in text.split("\n")]
            assert all(str(rules[subtask.name.split()[0]](*question)) == answer for *question, answer in lines)
            assert lines[-1] not in lines[:-1]
        assert example.answer != example.wrong_answer


def test_ioi():
    assert ioi().metric == "logit-diff"
    for subtask, example in examples(ioi(), 20):
        clean, corrupted = ([w for w in p.split() if w in NAMES] for p in (example.clean, example.corrupted))
        roles = {example.answer[1:]: "A", example.wrong_answer[1:]: "B"}
        assert "".join(roles[name] for name in clean) + "A" == subtask.labels["order"]
        assert len(set(corrupted) - set(clean)) == 3
        assert sum(a != b for a, b in zip(example.clean.split(), example.corrupted.split(), strict=True)) == 3


def test_ioi_with_a_swap_changes_only_who_gives():
    for _, example in examples(resolve_task("ioi", TaskOptions(corruption="swap")), 5):
        changed = [
            pair for pair in zip(example.clean.split(), example.corrupted.split(), strict=True) if len({*pair}) > 1
        ]
        assert changed == [(example.wrong_answer[1:], example.answer[1:])]
        assert example.corrupted.count(example.answer) == 2
    with pytest.raises(EdgewiseError, match="new-names or swap, not 'abc'"):
        ioi(corruption="abc")


def test_greater_than():
    assert greater_than().metric == "prob-diff"
    for _, example in examples(greater_than(), 100):
        century, year = re.fullmatch(r"\D+(1[1-7])(\d\d)\D+\1", example.clean).groups()
        assert "02" <= year <= "98"
        assert example.corrupted == example.clean.replace(century + year, century + "01")
        assert example.accepted == tuple(f"{y:02}" for y in range(int(year) + 1, 100))
        assert example.rejected == tuple(f"{y:02}" for y in range(int(year) + 1))
        assert example.answer in example.accepted
        assert example.wrong_answer in example.rejected


def test_sports_is_true_to_its_table_and_gives_no_shortcut():
    task = sports()
    assert [subtask.size for subtask in task.subtasks] == [240] * 5
    problems = {problem.question: problem.answer for subtask in task.subtasks for problem in subtask.source}
    assert len(problems) == 1200
    athletes = {name: sport for sport, names in ATHLETES.items() for name in names}
    actions = {action: sport for sport, group in ACTIONS.items() for action in group}
    balance = Counter()
    for question, answer in problems.items():
        athlete, action = re.fullmatch(r'Is the following sentence plausible\? "(\S+ \S+) (.+)\."', question).groups()
        assert (athletes[athlete] == actions[action]) == (answer == "yes")
        balance.update(dict.fromkeys((athlete, action), 1 if answer == "yes" else -1))
    assert set(balance.values()) == {0}
    assert not any(name in problem.question for name in athletes for problem in WORKED)


@pytest.mark.parametrize("name", BUILT_INS)
def test_a_built_in_can_be_sent_to_a_worker_and_grades_its_own_answers(name):
    task = pickle.loads(pickle.dumps(resolve_task(name, TaskOptions())))
    for _, example in examples(task, 3):
        assert not example.clean.endswith(" ")
        assert grade(example.answer, example, task.prompting).correct
        assert not grade(example.wrong_answer, example, task.prompting).correct


def test_options_reach_the_task():
    def prompt(name, **options):
        return next(examples(resolve_task(name, TaskOptions(**options)), 1))[1].clean

    assert [prompt("addition", shots=shots).count("=") for shots in (0, 5)] == [1, 6]
    assert prompt("sports", prompting="zero-shot").count("Q:") == 1
    assert prompt("sports", prompting="chain-of-thought", shots=2).count("So the answer is") == 2
    task = resolve_task("boolean", TaskOptions(operators="not", max_length=2, max_depth=0))
    assert [subtask.name for subtask in task.subtasks] == ["length 1, depth 0", "length 2, depth 0"]
    task = resolve_task("sports", TaskOptions(random_cells=7), seed=1)
    assert task.notes == ("To keep the 7 cells equal, 3 of the 1200 problems went unused.",)
    assert task.subtasks != resolve_task("sports", TaskOptions(random_cells=7)).subtasks


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("adition", {}, "addition, boolean, dyck, greater-than, induction, ioi, look-alikes, sports"),
        ("ioi", {"shots": 0}, "--shots does not apply to ioi"),
        ("addition", {"max_depth": 1}, "--max-depth does not apply to addition, which takes --digits"),
        ("addition", {"digits": 9}, "1 to 8"),
        ("addition", {"partition": "size"}, "by digits or by carry"),
        ("addition", {"prompting": "zero-shot", "shots": 2}, "cannot have 2 shots"),
        ("boolean", {"max_depth": 7}, "--max-depth must be from 0 to 6"),
        ("boolean", {"max_length": 2}, "length of 3 or more"),
        ("boolean", {"operators": "xor"}, "not, not-and, not-and-or"),
        ("boolean", {"prompting": "chain-of-thought"}, "--worked"),
        ("sports", {"random_cells": 0}, "1 to 1200 cells"),
        ("sports", {"worked": "absent.txt"}, "Cannot read .*absent.txt"),
    ],
)
def test_bad_options_are_named(spec, options, message):
    with pytest.raises(EdgewiseError, match=message):
        resolve_task(spec, TaskOptions(**options))
