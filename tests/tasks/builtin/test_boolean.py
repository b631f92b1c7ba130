import random
import re
from itertools import accumulate

import pytest

from edgewise.errors import EdgewiseError
from edgewise.tasks.builtin.reasoning import boolean, boolean_consistency

SETS = ["not", "not-and", "not-and-or"]


def evaluate(expression):
    """The slow twin of Python's `eval`, which the task calls: it rewrites the text until one word is left."""
    while inner := re.search(r"\( ([^()]+) \)", expression):
        expression = expression.replace(inner[0], str(evaluate(inner[1])))
    clauses = [clause.split(" and ") for clause in expression.split(" or ")]
    assert all(re.fullmatch("(not )*(True|False)", term) for terms in clauses for term in terms), expression
    return any(all(term.endswith("True") == (term.count("not") % 2 == 0) for term in terms) for terms in clauses)


def last_expression(prompt):
    return prompt.rpartition("\n")[2].removesuffix(" is")


def note_on_sizes(task):
    return next(note for note in task.notes if "few distinct expressions" in note)


@pytest.mark.parametrize("operators", SETS)
def test_expressions_fit_their_cells_and_are_balanced(operators):
    task = boolean(operators=operators, max_length=9, max_depth=6)
    assert len(task.subtasks) == (63 if operators == "not" else 49)
    assert any("has length 1 or 2" in note for note in task.notes) == (operators != "not")
    rng = random.Random(0)
    answers = []
    for subtask in task.subtasks:
        for _ in range(25):
            problem = subtask.source(rng)
            words = last_expression(problem.question).split(" ")
            assert str(evaluate(" ".join(words))) == problem.answer
            assert sum(word.isalpha() for word in words) == subtask.labels["length"]
            assert max(accumulate((w == "(") - (w == ")") for w in words)) == subtask.labels["depth"]
            assert set(words) <= {"True", "False", "(", ")", *operators.split("-")}
            assert operators == "not" or operators.split("-")[-1] in words
            answers.append(problem.answer)
    assert answers.count("True") / len(answers) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("operators", "length", "depth", "count"),
    [("not", 1, 0, 2), ("not", 3, 2, 12), ("not-and", 3, 1, 12), ("not-and", 4, 0, 8), ("not-and-or", 3, 2, 20)],
)
def test_small_cells_say_how_small(operators, length, depth, count):
    task = boolean(operators=operators, max_length=length, max_depth=depth)
    rng = random.Random(0)
    assert len({task.subtasks[-1].source(rng) for _ in range(600)}) == count
    assert note_on_sizes(task).endswith(f"length {length}, depth {depth} has {count}.")
    assert any("only 2 expressions" in note for note in task.notes) == (operators == "not")


def test_a_large_cell_has_no_note():
    assert "length 7, depth 2" not in note_on_sizes(boolean(max_length=7))


@pytest.mark.parametrize("operators", SETS)
def test_consistency_pairs_differ_only_in_parentheses(operators):
    task = boolean_consistency(operators=operators, n=150)
    without, within = task.subtasks
    assert boolean_consistency(operators=operators, n=5).subtasks[1].source == within.source[:5]
    changed = 0
    for index in range(150):
        (bare,), (nested,) = (task.candidates(s, index, seed=3, blocks=10) for s in (without, within))
        assert bare.clean.split("\n")[:-1] == nested.clean.split("\n")[:-1]
        assert "(" in last_expression(nested.clean)
        assert re.sub(r"\( | \)", "", last_expression(nested.clean)) == last_expression(bare.clean)
        for example in (bare, nested):
            assert example.answer == f" {evaluate(last_expression(example.clean))}"
            assert example.answer != example.wrong_answer == f" {evaluate(last_expression(example.corrupted))}"
            assert len(example.clean.split()) == len(example.corrupted.split())
        changed += bare.answer != nested.answer
    assert bool(changed) == (operators != "not")


@pytest.mark.parametrize("build", [boolean, boolean_consistency])
def test_operators_are_chosen_by_name_and_never_become_part_of_an_expression(build):
    """Expressions go through `eval`, and this is the only text that a user gives."""
    with pytest.raises(EdgewiseError, match="Unknown operators 'and'"):
        build(operators="and")
