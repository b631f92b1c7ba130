"""Conversations in each published layout and format, and those that cannot be scored. The rows are model-written."""

import json

import numpy as np
import pandas as pd
import pytest

from edgewise import EdgewiseError
from edgewise.options.groups import TaskOptions
from edgewise.tasks.registry import resolve_task
from tests.tasks.files.test_layouts import in_memory, read, rows_of  # noqa: F401


def turns(*texts, system=None):
    start = [{"role": "system", "content": system}] if system else []
    return start + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


TALKS = [
    turns("Name a fruit.", "Fig"),
    turns('Say "é", {or} it\'s\n\\n.', "007", system="Be brief."),
    turns("I am Ida.", "Hello.", "Who am I?", "Ida"),
]
SHARE_GPT = {"system": "system", "user": "human", "assistant": "gpt"}
OTHER = [{"role": "assistant", "content": "No"}]


def in_parts(turn):
    return turn | {"content": [{"type": "text", "text": text} for text in (turn["content"][:2], turn["content"][2:])]}


def shared(talk):
    return [{"from": SHARE_GPT[turn["role"]], "value": turn["content"]} for turn in talk]


LAYOUTS = {
    "messages": lambda talk: {"messages": talk},
    "as JSON": lambda talk: {"id": "a", "messages": json.dumps(talk)},
    "parts": lambda talk: {"messages": [in_parts(turn) | {"weight": 1, "tool_calls": None} for turn in talk]},
    "beside a prompt": lambda talk: {"prompt": talk[0]["content"], "messages": talk},
    "ShareGPT": lambda talk: {"conversations": shared(talk)},
    "system column": lambda talk: {
        "conversations": shared([turn for turn in talk if turn["role"] != "system"]),
        "system": talk[0]["content"] if talk[0]["role"] == "system" else "",
    },
    "completion": lambda talk: {"prompt": talk[:-1], "completion": talk[-1:]},
    "text answer": lambda talk: {"prompt": talk[:-1], "answer": talk[-1]["content"]},
    "rejected": lambda talk: {"prompt": talk[:-1], "chosen": talk[-1:], "rejected": OTHER},
    "rejected whole": lambda talk: {"prompt": "x", "chosen": talk, "rejected": talk[:-1] + OTHER},
    "rejected alone": lambda talk: {"chosen": talk, "rejected": talk[:-1] + OTHER},
    "rejected turn": lambda talk: (
        {"conversations": shared(talk[:-1])} | {"chosen": shared(talk)[-1], "rejected": shared(OTHER)[0]}
    ),
}


def read_as(task):
    return [(example.clean.turns, example.answer) for example in rows_of(task)]


EXPECTED = [(talk[:-1], talk[-1]["content"]) for talk in TALKS]


def test_every_layout_gives_the_same_examples_in_every_format(read):  # noqa: F811
    for name, layout in LAYOUTS.items():
        task = read(list(map(layout, TALKS)))
        assert read_as(task) == EXPECTED, name
        assert {example.wrong_answer for example in rows_of(task)} == {"No" if "rejected" in name else None}, name


def test_bare_lists_arrays_saved_as_text_and_a_single_conversation_are_read(tmp_path):
    assert read_as(in_memory(*TALKS)) == EXPECTED
    pd.DataFrame({"messages": list(map(np.array, TALKS))}).to_csv(tmp_path / "a.csv")
    assert read_as(resolve_task(tmp_path / "a.csv", TaskOptions())) == EXPECTED
    for name in "one.json", "one.jsonl":
        (tmp_path / name).write_text(json.dumps({"messages": TALKS[1]}))
        assert read_as(resolve_task(tmp_path / name, TaskOptions())) == EXPECTED[1:2]


def test_a_corrupted_prompt_is_a_conversation_or_the_last_question():
    rows = {"messages": TALKS[2], "corrupted": "Who are you?"}, {"messages": TALKS[0], "corrupted": TALKS[1]}
    first, second = rows_of(in_memory(*rows))
    assert (first.corrupted.turns, first.wrong_answer) == (turns("I am Ida.", "Hello.", "Who are you?"), None)
    assert (second.corrupted.turns, second.wrong_answer) == EXPECTED[1]


def test_a_name_is_kept_and_what_is_not_read_is_named():
    asked, replied = TALKS[0]
    task = in_memory({"messages": [asked | {"name": "Al"}, replied | {"thinking": "Hm."}, asked], "topic": "food"})
    assert read_as(task) == [([asked | {"name": "Al"}], "Fig")]
    assert all(words in " ".join(task.notes) for words in ("'thinking' is not read", "turns after", "'topic'"))


def test_a_system_column_can_give_the_subtasks_and_a_control_character_gets_a_note():
    task = in_memory(*({"messages": turns("a\x00", "b"), "system": x} for x in "xy"), by="system")
    assert [each.name for each in task.subtasks] == ["x", "y"] and "control character" in str(task.notes)


def test_named_columns_and_plain_prompts_with_answers_come_first():
    row = {"messages": TALKS[0], "prompt": "a", "answer": " b"}
    assert [(e.clean, e.answer) for e in rows_of(in_memory(row))] == [("a", " b")]
    assert read_as(in_memory(row, column="clean=messages")) == EXPECTED[:1]
    assert read_as(in_memory(row, column=["clean=messages", "answer=prompt"])) == [(TALKS[0][:1], "a")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": turns("a")}, "no assistant's turn"),
        ({"messages": OTHER}, "no user's turn"),
        ({"messages": turns("a", "b") + OTHER}, "no user's turn"),
        ({"messages": turns("a", " ")}, "has no text"),
        ({"messages": []}, "nothing under messages"),
        ({"messages": [*turns("a"), {"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "a tool call"),
        ({"messages": [*turns("a"), {"role": "tool", "content": "1"}, *OTHER]}, "a tool call"),
        ({"messages": turns("a", "b"), "tools": [{"type": "function"}]}, "under tools"),
        ({"messages": turns([{"type": "image_url", "image_url": {}}], "b")}, "'image_url'"),
        ({"messages": turns("<image>\nWhat is this?", "b")}, "stands for a file"),
        ({"messages": [{"role": "narrator", "content": "a"}, *OTHER]}, "'narrator'"),
        ({"messages": json.dumps(TALKS[0])[:-9]}, "not a whole list of turns"),
        ({"messages": "Hello"}, "not a whole list of turns"),
        ({"messages": TALKS[0], "rejected": TALKS[1]}, "another conversation"),
    ],
)
def test_what_cannot_be_scored_is_refused_with_its_row(row, cause):
    with pytest.raises(EdgewiseError, match=f"row 2 has.*{cause}"):
        in_memory({"messages": TALKS[2]}, row | {"id": 1})


@pytest.mark.parametrize("header", ["messages", "prompt"])
def test_a_damaged_first_row_does_not_make_the_others_plain_text(header):
    with pytest.raises(EdgewiseError, match=r"row 1 has.*not a whole list of turns"):
        in_memory({header: "oops"}, *({header: json.dumps(talk)} for talk in TALKS))


def test_the_advice_on_missing_replies_works_and_shots_are_refused():
    rows = [{"messages": talk[:-1]} for talk in TALKS]
    with pytest.raises(EdgewiseError, match="--column answer= with nothing"):
        in_memory(*rows)
    examples = rows_of(in_memory(*rows, column="answer="))
    assert [(e.clean.turns, e.has_answer) for e in examples] == [(talk[:-1], False) for talk in TALKS]
    with pytest.raises(EdgewiseError, match="as earlier turns"):
        in_memory(*TALKS, shots=1)
