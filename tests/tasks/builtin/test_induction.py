import pytest

from edgewise import EdgewiseError
from edgewise.options.groups import TaskOptions
from edgewise.tasks.registry import resolve_task


def induction(**options):
    return resolve_task("induction", TaskOptions(**options))


@pytest.mark.parametrize("partition", ["repeated", "period"])
@pytest.mark.parametrize(("periods", "allowed"), [(None, {32}), (2, {2}), ("3,9-20", {3, *range(9, 21)})])
def test_the_answer_is_one_period_back_and_only_that_symbol_is_corrupted(partition, periods, allowed):
    task, seen = induction(symbols=3, periods=periods, partition=partition), set()
    for subtask in task.subtasks:
        low, _, high = subtask.name.removeprefix(partition).partition("-")
        for index in range(40):
            example = next(task.candidates(subtask, index, seed=0, blocks=1))
            clean, corrupted = example.clean.split(), example.corrupted.split()
            (repeated,) = (i for i, (a, b) in enumerate(zip(clean, corrupted, strict=True)) if a != b)
            period = len(clean) - repeated
            assert clean[period:] == clean[:repeated] and {*clean, *corrupted} <= set("abc")
            assert (example.answer, example.wrong_answer) == (f" {clean[-period]}", f" {corrupted[-period]}")
            assert int(low) <= {"repeated": repeated, "period": period}[partition] <= int(high or low)
            seen.add(period)
    assert seen == allowed


def test_the_cells():
    def names(**options):
        return [subtask.name.split()[1] for subtask in induction(**options).subtasks]

    assert names() == ["1", "2-3", "4-7", "8-15", "16-31"] and names(periods=[5, 2]) == ["1", "2-3", "4"]
    assert names(periods="8-16", partition="period") == ["8-9", "10-11", "12-13", "14-15", "16"]
    assert TaskOptions(periods=range(8, 33)).periods == "8-32"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"symbols": 1}, "from 2 to 62 symbols"),
        ({"periods": "1-4"}, "from 2 to half the context, 32"),
        ({"periods": 7, "context": 12}, "half the context, 6"),
        ({"periods": "many"}, "--periods takes whole numbers"),
        ({"periods": [2.5]}, "--periods takes whole numbers"),
        ({"partition": "depth"}, "Choose from repeated, period"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(EdgewiseError, match=message):
        induction(**options)
