"""Tables that mix layouts or have two readings, and the advice of their errors. The rows are model-written."""

import json
import re
import shlex

import pytest

from edgewise import EdgewiseError
from edgewise.options.groups import TaskOptions
from edgewise.tasks.registry import resolve_task
from tests.tasks.files.test_conversations import read_as, shared, turns
from tests.tasks.files.test_layouts import in_memory, rows_of
from tests.tasks.files.test_wordings import CLAIMS, FACTS, facts, texts

TALK = turns("Name a fruit.", "Fig")
WORDS = ["1=yes", "0=no"]


def advised(source, **options):
    """The task that is read once the flags in the error's advice are added."""
    with pytest.raises(EdgewiseError) as refusal:
        resolve_task(source, TaskOptions(**options))
    flags = shlex.split(re.search(r"(?:give|as in) (--.*?)(?: in place of|\.(?: |$))", str(refusal.value))[1])
    for flag, value in zip(flags[::2], flags[1::2], strict=True):
        options.setdefault(flag[2:], []).append(value)
    return resolve_task(source, TaskOptions(**options))


def has_note(task, text):
    return any(text in note for note in task.notes)


def test_advice_names_no_column_that_the_flags_made():
    assert texts(advised(FACTS, template=["A {subject} goes"])) == ["A cow goes| moo", "A owl goes| hoot"]
    task = advised([{"text": row["statement"], "label": row["label"]} for row in CLAIMS], words=WORDS)
    assert [(e.answer, e.wrong_answer) for e in rows_of(task)] == [(" yes", " no"), (" no", " yes")]


@pytest.mark.parametrize("header", ["input", "context"])
def test_an_instruction_may_have_no_input(header):
    rows = [
        {"instruction": "Greet:", header: "", "output": "Hi"},
        {"instruction": "Add:", header: "1 and 2 is", "output": "3"},
    ]
    task = advised(rows)
    assert texts(task) == ["Greet: |Hi", "Add: 1 and 2 is| 3"]
    assert has_note(task, f"1 of 2 rows have no {header}")
    assert [list(e.spans.characters()) for e in rows_of(task)] == [["instruction"], ["instruction", header]]
    with pytest.raises(EdgewiseError, match=f"nothing under {header}"):
        in_memory(*rows, template=f"Q: {{{header}}}", column="answer=output")


def test_plain_preferences_are_not_scored_without_their_answers():
    (example,) = rows_of(advised([{"prompt": "Ice is", "chosen": " cold", "rejected": " hot"}]))
    assert (example.answer, example.wrong_answer) == (" cold", " hot")


def test_columns_may_lie_under_the_name_of_a_split(tmp_path):
    splits = {"train": {"prompt": ["a", "b", "c"], "answer": [" d", " e", " f"]}}
    splits["test"] = {"prompt": ["g", "h"], "answer": [" i", " j"]}
    (path := tmp_path / "splits.json").write_text(json.dumps(splits))
    assert texts(advised(path)) == ["a| d", "b| e", "c| f"]
    task = resolve_task(path, TaskOptions(column=["clean=test.prompt", "answer=test.answer"]))
    assert texts(task) == ["g| i", "h| j"]
    assert has_note(task, "'train.prompt'")


def test_a_prompt_with_a_slot_gets_its_subject_in_a_template_too():
    row = {"prompt": "A {} goes", "corrupted": "A {} eats", "subject": "cow", "answer": "moo"}
    (example,) = rows_of(in_memory(row, template="Fact: {prompt}"))
    assert (example.clean, example.corrupted) == ("Fact: A cow goes", "Fact: A cow eats")


def test_a_corrupted_cell_is_put_into_its_template_exactly_once():
    row = {"prompt": "cow", "corrupted": "A hen goes", "object": "moo"}
    assert rows_of(facts("A {prompt} goes", [row]))[0].corrupted == "A hen goes"
    row = {"subject": "Peru", "other": "Tunis", "kind": "land", "object": "Lima"}
    assert rows_of(facts("{subject} is", [row], ["corrupted=other"]))[0].corrupted == "Tunis is"
    with pytest.raises(EdgewiseError, match="named corrupted_subject, with no --column corrupted"):
        facts("The {kind} {subject} has", [row], ["corrupted=other"])
    task = facts(["The {kind} {subject} has", "A {kind} has"], [row | {"corrupted_subject": "Mali"}])
    assert [e.corrupted for e in rows_of(task)] == ["The land Mali has", None]
    assert has_note(task, "No column corrupts 'A {kind} has'")


def test_rows_that_the_file_marks_as_one_fact_stay_one_in_several_wordings():
    rows = [FACTS[0] | {"same_fact": 1}, FACTS[1], {"subject": "heifer", "object": "moo", "same_fact": 1}]
    task = facts(["A {subject} goes", "{subject} ->"], rows)
    assert [each.source.clusters for each in task.subtasks] == [[0, 1, 0]] * 2


def test_a_wrong_class_without_a_word_is_refused():
    rows = [row | {"wrong_answer": wrong} for row, wrong in zip(CLAIMS, (0, 2), strict=True)]
    with pytest.raises(EdgewiseError, match="Add --words 2=WORD"):
        in_memory(*rows, template="{statement} So:", words=WORDS)
    task = in_memory(*rows, template="{statement} So:", words=[*WORDS, "2=maybe"])
    assert [e.wrong_answer for e in rows_of(task)] == [" no", " maybe"]


def test_choices_in_a_template():
    rows = [{"q": q, "choices": ["x", "y"], "answer": place} for place, q in enumerate("pq")]
    assert has_note(in_memory(*rows, template="{q} A) {choices.0} B) {choices.1} So:"), "--words 0=A")
    assert texts(in_memory(*rows, template="{q} is", words=["0=1", "1=0"])) == ["p is| 1", "q is| 0"]
    with pytest.raises(EdgewiseError, match=r"as in choices\.0"):
        in_memory(*rows, template="{q} {choices}")


def in_gemini(talk):
    roles = {"user": "user", "assistant": "model"}
    return [{"role": roles[turn["role"]], "parts": [{"text": turn["content"]}]} for turn in talk]


def test_advice_finds_turns_under_any_header():
    for row in {"dialog": TALK}, {"body": {"messages": TALK}}, {"chat": shared(TALK)}:
        assert read_as(advised([row])) == [(TALK[:1], "Fig")]
    expected = [(turns("Name a fruit.", system="Be brief."), "Fig")]
    parts = [{"type": "text", "text": "Be brief."}]
    assert read_as(advised([{"systemInstruction": {"parts": parts}, "contents": in_gemini(TALK)}])) == expected
    assert read_as(in_memory({"system": parts, "messages": TALK})) == expected


def test_rows_may_be_in_different_dialects():
    task = in_memory({"messages": TALK}, {"conversations": shared(turns("Name a nut.", "Pecan"))})
    assert read_as(task) == [(TALK[:1], "Fig"), (turns("Name a nut."), "Pecan")]


def test_classes_beside_conversations_need_words():
    task = advised([{"messages": turns(row["statement"]), "label": row["label"]} for row in CLAIMS])
    assert [e.answer for e in rows_of(task)] == ["True", "False"]


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        ([{"messages": turns("Hi."), "answer": "a"}, {"messages": TALK, "answer": "b"}], "gives way to 'answer'"),
        ([{"prompt": "Hi.", "chosen": TALK[1:]}, {"prompt": "Ho.", "chosen": TALK}], "a prompt that is not read"),
        ([{"input": {"messages": TALK, "system": "Be brief."}}], "'system' beside its turns"),
        ([{"messages": [{"role": "system", "content": ""}, *TALK]}], "an empty system turn"),
        ([{"prompt": "Hi.", "answer": "a", "corrupted": json.dumps(TALK)}], "turns in a column of plain text"),
    ],
)
def test_what_is_left_out_of_a_conversation_is_named(rows, note):
    assert has_note(in_memory(*rows), note)


def test_tools_inside_a_request_are_refused():
    with pytest.raises(EdgewiseError, match="tools beside its turns"):
        in_memory({"input": {"messages": TALK, "tools": [{"name": "search"}]}})


def test_a_part_that_is_only_spaces_is_kept():
    parts = [{"type": "text", "text": text} for text in ("a", "  ", "b")]
    assert read_as(in_memory({"messages": turns(parts, "c")})) == [(turns("a  b"), "c")]
