import pytest

from edgewise.tasks.builtin.completions import BRACKETS, DYCK_PARTITIONS, dyck, span_of, swapped_brackets


def drawn(task, subtask, n=30):
    return [next(task.candidates(subtask, index, seed=0, blocks=1)) for index in range(n)]


def state(text, m):
    """The depth, distance and type at the end of a valid prefix, and the bracket that closes it."""
    stack, closing = [], dict(BRACKETS)
    for position, bracket in enumerate(text):
        if bracket in closing:
            stack.append(position)
        else:
            assert closing[text[stack.pop()]] == bracket
        assert len(stack) <= m
    pair = text[stack[-1]] + closing[text[stack[-1]]]
    return {"depth": len(stack), "distance": len(text) - stack[-1], "type": BRACKETS.index(pair)}, pair[1]


@pytest.mark.parametrize("partition", DYCK_PARTITIONS)
@pytest.mark.parametrize(("k", "m", "context"), [(2, 8, 64), (5, 2, 10), (3, 32, 192)])
def test_examples_lie_in_their_cell_and_differ_in_the_open_bracket_alone(partition, k, m, context):
    task = dyck(k, m, context, partition)
    for subtask in task.subtasks:
        for example in drawn(task, subtask, 10):
            (where, closing), (_, other) = state(example.clean, m), state(example.corrupted, m)
            assert where[partition] in span_of(subtask, k, m) and len(example.clean) < context
            assert (example.answer, example.wrong_answer) == (closing, other) and closing != other
            assert sum(a != b for a, b in zip(example.clean, example.corrupted, strict=True)) == 1


def test_cells_that_hardly_occur_are_left_out():
    assert [subtask.name for subtask in dyck(m=1, partition="distance").subtasks] == ["distance 1"]
    assert [subtask.name for subtask in dyck(m=8, context=4).subtasks] == ["depth 1", "depth 2", "depth 3"]


def test_with_one_type_the_corrupted_prompt_is_another_of_the_same_length():
    task = dyck(k=1)
    examples = drawn(task, task.subtasks[3])
    assert task.metric == "kl" and all(len(e.clean) == len(e.corrupted) for e in examples)
    assert sum(e.clean != e.corrupted for e in examples) > 25


def test_the_posts_prompts():
    task = swapped_brackets()
    pairs = {(e.clean, e.corrupted, e.answer, e.wrong_answer) for e in drawn(task, task.subtasks[0], 300)}
    assert len(pairs) == 32 and ("[()()()()", "(()()()()", "]", ")") in pairs
