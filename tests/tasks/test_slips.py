import pytest

from edgewise.tasks.registry import TaskOptions, resolve_task


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ('France is, " Paris",Italy is', "a space before its double quotes"),
        ("France is,[' Paris'],Italy is", "looks like a list"),
        ('France is,"[5335, 1757]",Italy is', "looks like a list"),
        ("#NAME?,4,1 + 1 =", "a spreadsheet's error"),
        ('He said "no" [1],[],She said', None),
    ],
)
def test_a_likely_slip_is_named_with_its_row(tmp_path, row, note):
    (path := tmp_path / "pairs.csv").write_text(f"clean,answer,corrupted\n1,2,3\n{row}\n")
    notes = [each for each in resolve_task(path, TaskOptions()).notes if "read as written" in each]
    assert [note in each and "row 3" in each for each in notes] == [True] * bool(note)


def test_a_subtasks_name_does_not_depend_on_other_rows():
    rows = [{"clean": "a", "answer": "1", "corrupted": "b", "size": size} for size in ("1", "007", "2.5")]
    assert [subtask.name for subtask in resolve_task(rows, TaskOptions(by="size")).subtasks] == [
        "size=1",
        "size=2.5",
        "size=7",
    ]
