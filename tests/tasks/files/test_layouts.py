"""Files in the layouts that researchers publish: rival columns, nested objects, lists in cells and trimmed spaces."""

import json

import numpy as np
import pandas as pd
import pytest

from edgewise import EdgewiseError, Example
from edgewise.options.groups import TaskOptions
from edgewise.tasks.registry import resolve_task

SAVERS = {
    "csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    "json": lambda rows, path: path.write_text(json.dumps(rows)),
    "jsonl": lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))),
    "parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "xlsx": lambda rows, path: pd.DataFrame(rows).to_excel(path, index=False),
}


@pytest.fixture(params=[*SAVERS, "frame", "mappings"])
def read(request, tmp_path):
    """Reads rows after they have been saved in each format."""

    def read(rows, **options):
        if request.param in SAVERS:
            SAVERS[request.param](rows, source := tmp_path / f"mine.{request.param}")
        else:
            source = pd.DataFrame(rows) if request.param == "frame" else rows
        return resolve_task(source, TaskOptions(**options))

    return read


def in_memory(*rows, **options):
    return resolve_task(list(rows), TaskOptions(**options))


def rows_of(task):
    return [example for subtask in task.subtasks for example in subtask.source]


GENDER = [
    {"clean": f"The {a} sang as", "corrupted": f"The {b} sang as", "clean_answer_idx": i, "corrupted_answer_idx": j}
    | {"label": label}
    for a, b, i, j, label in [("niece", "nephew", 673, 339, 0), ("duke", "duchess", 339, 673, 1)]
]


def test_class_numbers_beside_token_ids_are_not_taken_for_the_answers(read):
    flags = "--column correct_idx=clean_answer_idx --column incorrect_idx=corrupted_answer_idx"
    with pytest.raises(EdgewiseError, match=f"columns label and clean_answer_idx.* '0' against '673'.* {flags}"):
        read(GENDER)
    chosen = read(GENDER, column=flags.split()[1::2])
    unlabelled = read([{key: cell for key, cell in row.items() if key != "label"} for row in GENDER])
    for task in chosen, unlabelled:
        assert [(e.answer.number, e.wrong_answer.number) for e in rows_of(task)] == [(673, 339), (339, 673)]
    assert [e.answer for e in rows_of(read(GENDER, column="answer=label"))] == [" 0", " 1"]


def test_class_numbers_with_no_rival_are_refused_until_they_are_named_the_answers():
    with pytest.raises(EdgewiseError, match="numbers of classes"):
        in_memory({"clean": "a=", "label": 0}, {"clean": "b=", "label": 1})
    task = in_memory({"clean": "a=", "answer": "0"}, {"clean": "b=", "answer": "1"})
    assert [e.answer.strip() for e in rows_of(task)] == ["0", "1"]


@pytest.mark.parametrize(
    ("role", "first", "second"),
    [
        ("clean", "prompt", "input"),
        ("clean", "clean_prefix", "clean_prompt"),
        ("answer", "target", "label"),
        ("corrupted", "corrupt", "counterfactual"),
        ("wrong_answer", "wrong_answer", "Wrong Answer"),
        ("subtask", "subtask", "Subtask"),
    ],
)
def test_columns_of_equal_rank_are_read_if_they_agree_and_refused_if_not(role, first, second, read):
    others = {name: "1=" for name in ("clean", "answer") if name != role}
    same = {**others, first: "2=", second: "2="}
    assert read([same]).subtasks == read([{**others, role: "2="}]).subtasks
    assert read([same | {first: ""}]).subtasks == read([same]).subtasks
    with pytest.raises(EdgewiseError, match=r"(each could be|more than one column).* '2=' against '3='"):
        read([same, same | {second: "3="}])


@pytest.mark.parametrize(
    ("used", "rival", "flag"),
    [
        ("clean", "prompt", "clean"),
        ("clean", "question", "clean"),
        ("answer", "label", "answer"),
        ("answer", "answer.1", "answer"),
        ("answer", "correct_answer", "answer"),
        ("answer", "correct_idx", "correct_idx"),
        ("corrupted", "counterfactual", "corrupted"),
        ("wrong_answer", "patch_answer", "wrong_answer"),
        ("wrong_answer", "incorrect_idx", "incorrect_idx"),
        ("subtask", "sub_task", "subtask"),
    ],
)
def test_a_lesser_column_that_disagrees_is_named_and_changes_no_pair(used, rival, flag, read):
    row = {"clean": "a=", "answer": "1", "corrupted": "b=", "wrong_answer": "2", "subtask": "s"}
    task = read([row | {rival: "7"}])
    assert task.subtasks == read([row]).subtasks
    assert f"{rival!r} could be" in task.notes[1] and f"{row[used]!r} against '7'" in task.notes[1]
    assert f"--column {flag}={rival}." in task.notes[1]
    assert not any("could be" in note for note in read([row | {rival: row[used]}]).notes)


def test_another_tools_name_adds_nothing_to_a_table_that_is_whole_without_it():
    task = in_memory({"clean": "a=", "answer": "1", "corrupted": "b=", "corrupted_answer": "2"})
    assert rows_of(task) == [Example("a=", "1", corrupted="b=")]
    assert "--column wrong_answer=corrupted_answer" in task.notes[1]


def test_a_chosen_wrong_answer_is_never_dropped():
    with pytest.raises(EdgewiseError, match="--column wrong_answer does not go with"):
        in_memory({"clean": "a", "correct_idx": 1, "incorrect_idx": 2, "x": "b"}, column="wrong_answer=x")


def test_prefix_and_patch_columns_are_known_by_name(read):
    rows = [
        {"clean_prefix": f"The {a}", "patch_prefix": f"The {b}", "clean_answer": x, "patch_answer": y, "case": case}
        for a, b, x, y, case in [("owls", "owl", " are", " is", "plural"), ("fox", "foxes", " has", " have", "one")]
    ]
    task = read(rows, by="case")
    assert {subtask.name: subtask.source for subtask in task.subtasks} == {
        "plural": (Example("The owls", " are", corrupted="The owl", wrong_answer=" is"),),
        "one": (Example("The fox", " has", corrupted="The foxes", wrong_answer=" have"),),
    }
    assert task.notes == (
        "The column 'clean_prefix' is read as the prompt, 'clean_answer' as the answer, 'patch_prefix' as the "
        "corrupted prompt, 'patch_answer' as the wrong answer and 'case' as the subtask.",
    )


def test_the_first_note_names_the_columns_of_every_kind_of_task(tmp_path):
    (path := tmp_path / "a.json").write_text('{"examples": [{"input": "a", "target": 1}, {"input": "b", "target": 2}]}')
    assert resolve_task(path, TaskOptions()).notes[0] == (
        "The column 'input' is read as the question and 'target' as the answer."
    )
    years = in_memory({"clean": "From 1604 to 16", "corrupted": "From 1601 to 16", "label": 4})
    assert "'label' as the starting year" in years.notes[0]
    ids = in_memory({"clean": "a", "corrupted": "b", "correct_idx": 1, "incorrect_idx": 2})
    assert ids.notes[0].endswith(
        "'correct_idx' as the answer's token id and 'incorrect_idx' as the wrong answer's token id."
    )


MIB = [
    {
        "prompt": f"{io_name} met {subject}, and {subject} waved to",
        "choices": [io_name, subject],
        "metadata": {"indirect_object": io_name, "subject": subject, "template": {"order": order}},
        "s2_io_flip_counterfactual": {"prompt": f"{io_name} met {subject}, and {io_name} waved to"},
    }
    for io_name, subject, order in [("Ada", "O'Neil", "ABB"), ("Kim", "Joe", "BAB")]
]


@pytest.mark.parametrize("answers", [("metadata.indirect_object", "Metadata.Subject"), ("choices.0", "choices.1")])
def test_a_dotted_path_leads_into_objects_and_lists(answers, read):
    column = {"answer": answers[0], "wrong_answer": answers[1], "corrupted": "s2_io_flip_counterfactual.prompt"}
    task = read(MIB, column=column, by="metadata.template.order")
    assert [subtask.name for subtask in task.subtasks] == ["ABB", "BAB"]
    assert rows_of(task)[0] == Example(
        "Ada met O'Neil, and O'Neil waved to",
        " Ada",
        corrupted="Ada met O'Neil, and Ada waved to",
        wrong_answer=" O'Neil",
    )
    assert f"{answers[0]!r} as the answer" in task.notes[0]


@pytest.mark.parametrize("column", [None, "answer=metadata.object"])
def test_a_missing_column_lists_the_paths_that_there_are(column, read):
    with pytest.raises(EdgewiseError, match=r"no column named .*'metadata\.subject'.*counterfactual\.prompt'"):
        read(MIB, column=column)


def test_one_path_may_lead_on_from_another():
    row = {"clean": "a=", "meta": {"choices": ["1", "2"]}}
    task = in_memory(row, column="answer=meta.choices", by="meta.choices.1")
    assert [subtask.name for subtask in task.subtasks] == ["meta.choices.1=2"]


def test_a_path_that_gives_no_one_text_is_named():
    with pytest.raises(EdgewiseError, match=r"row 1 has, under metadata, an object.*'metadata\.subject'"):
        in_memory(*MIB, column="answer=metadata")
    with pytest.raises(EdgewiseError, match=r"row 2 has nothing under metadata\.subject"):
        in_memory(MIB[0], MIB[1] | {"metadata": None}, column="answer=metadata.subject")
    with pytest.raises(EdgewiseError, match=r"row 1 has more than one value at a\.b\.c"):
        in_memory({"clean": "x", "a": {"b.c": "1", "b": {"c": "2"}}}, column="answer=a.b.c")


ANSWERS = [" it's", ' "so"', " a, b", " é😀", " \\n", " np.str_(1)"]
PRINTED = {
    "python": repr,
    "json": json.dumps,
    "tuple": lambda items: repr(tuple(items)),
    "numpy": lambda items: str(np.array(items)),
    "numpy scalars": lambda items: repr(list(np.array(items))),
}


@pytest.mark.parametrize("header", ["answers", "answer"])
@pytest.mark.parametrize("printed", PRINTED)
def test_a_list_saved_as_text_is_that_list(printed, header, read):
    def rows(spell):
        cells = [(ANSWERS * 2, [" x", " y"]), ([" one"], [" z"])]
        return [{"clean": "a", "corrupted": "b", header: spell(r), "wrong_answers": spell(w)} for r, w in cells]

    task = read(rows(PRINTED[printed]))
    assert rows_of(task) == rows_of(in_memory(*rows(list)))
    assert rows_of(task)[0].accepted == tuple(ANSWERS * 2)
    assert f"The cells under {header!r} are read as lists of answers." in task.notes


def test_lists_of_numbers_and_empty_lists_survive_pandas(read):
    rows = [{"clean": "a=", "corrupted": "b=", "answers": [2, 10], "wrong_answers": w} for w in ([], [3])]
    assert [(e.accepted, e.wrong_answer) for e in rows_of(read(rows))] == [(("2", "10"), None), (("2", "10"), "3")]


@pytest.mark.parametrize(
    ("header", "answer"), [("answer", "['a', 'b']"), ("answer", "[1, 2]"), ("answer", "[]"), ("answers", "(1)")]
)
def test_an_answer_that_could_be_the_text_of_a_list_stays_text(header, answer):
    assert rows_of(in_memory({"clean": "sorted(x) =", "corrupted": "y =", header: answer}))[0].answer == answer


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("We sailed to the capital of Chile,", "Santiago"),
        ("It cost 1,000 euros in 1990,", "but"),
        ("However,", "we"),
        ("Q: Is it wet?\nA:", "yes"),
        ("Answer:", "4"),
        ("Who wrote it?", "Ann"),
        ("It rained; we stayed;", "they"),
        ("Ann left early.", "She"),
        ('He said, "Go."', "Then"),
        ("1, 2, 3,", "4"),
        ("The war ended in", "1945"),
        ("Her third play (staged in 1998)", "won"),
        ("She flew to the U.K.", "last"),
        ("The flood of 1953", "was"),
        ("Столица Франции это", "Париж"),
    ],
)
def test_a_new_word_gets_its_space(prompt, answer):
    task = in_memory({"clean": prompt, "corrupted": "x", "answer": answer, "wrong_answer": answer + "s"})
    assert rows_of(task) == [Example(prompt, f" {answer}", corrupted="x", wrong_answer=f" {answer}s")]


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("a,b,", "c"),
        ("Next come a,b,", "c"),
        ("Well, it cost 1,", "000"),
        ("Note: we met at 12:", "30"),
        ("import os\nos.", "path"),
        ("using std::", "vector"),
        ("The gas is CO", "2"),
        ("She came 4", "th"),
        ("The angle is 2π", "r"),
        ("from 1732 to 17", "33"),
        ("1 + 1 =", "2"),
        ('He said, "', "Go"),
        ("It ends, ", "here"),
        ("It ends", "."),
        ("日本 の首都は", "東京"),
    ],
)
def test_what_may_belong_together_is_left_as_written(prompt, answer):
    task = in_memory({"clean": prompt, "corrupted": "x", "answer": answer})
    assert rows_of(task)[0].answer == answer


@pytest.mark.parametrize(
    ("prompt", "answer", "space"),
    [
        ("Her third play (staged in 1998)", "won", " "),
        ("She flew to the U.K.", "in", " "),
        ("Prices rose by 5%", "in", " "),
        ("The price was", "$5", " "),
        ("She whispered", '"now"', " "),
        ("It rained.", "then", " "),
        ("**The word is**", "yes", " "),
        ("1 + 1 =", "2", " "),
        ("1+1=", "2", ""),
        ("from 1732 to 17", "33", ""),
        ("We met at 12:", "30", ""),
        ("Next come a,b,", "c", ""),
        ('He said, "', "Go", ""),
        ("It costs $", "5", ""),
        ("It is well-", "known", ""),
        ("It ends", ".", ""),
        ("That is Ann", "'s", ""),
        ("It ends,\n", "here", ""),
        ("日本 の首都は", "東京", ""),
    ],
)
def test_one_trimmed_answer_shows_that_the_whole_table_was_trimmed(prompt, answer, space):
    rows = [{"clean": "The bus leaves at", "answer": "dawn"}, {"clean": prompt, "answer": answer}]
    for order in rows, rows[::-1]:
        read = {row.clean: row.answer for row in rows_of(resolve_task(order, TaskOptions()))}
        assert read == {"The bus leaves at": " dawn", prompt: space + answer}


def test_a_space_that_may_be_padding_is_kept_and_noted(tmp_path):
    (path := tmp_path / "a.csv").write_text("clean, answer\n1+1=, 2\n1+2=, 3\n")
    task = resolve_task(path, TaskOptions())
    assert rows_of(task)[0].answer == " 2" and "The space after the separator is read" in task.notes[1]
