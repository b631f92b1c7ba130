"""Prompts from templates, and answers from the words of classes. The rows are model-written."""

import re
import shlex

import pytest

from edgewise import EdgewiseError
from tests.tasks.files.test_layouts import in_memory, read, rows_of  # noqa: F401

FACTS = [{"subject": "cow", "object": "moo"}, {"subject": "owl", "object": "hoot"}]
CLAIMS = [{"statement": "Ice is cold.", "label": 1}, {"statement": "Ice is hot.", "label": 0}]


def texts(task):
    return [example.clean + "|" + example.answer for example in rows_of(task)]


def facts(template, rows=FACTS, column=(), **options):
    return in_memory(*rows, template=template, column=["answer=object", *column], **options)


def test_each_template_is_a_subtask_in_every_format(read):  # noqa: F811
    task = read(FACTS, template=["A {subject} goes", "{subject} ->"], column="answer=object")
    assert texts(task) == ["A cow goes| moo", "A owl goes| hoot", "cow ->| moo", "owl ->| hoot"]
    assert [(each.name, each.weight) for each in task.subtasks] == [("wording 1", 0.5), ("wording 2", 0.5)]
    assert not any("not read" in note for note in task.notes)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{{subject}}} {{}} {{x}} is", "{{0}} {} {x} is| moo"),
        ("{Its Name} and {a.b} and {meta.kind} and {x:>9} are", "Bo and c and d and e are| moo"),
        ("{subject}\n", "{0}\n|moo"),
        ("{a.b}+{a.b}=", "c+c=|moo"),
    ],
)
def test_braces_and_names_are_only_text(template, expected):
    row = {"subject": "{0}", "its name": "Bo", "a.b": "c", "meta": {"kind": "d"}, "x:>9": "e", "object": "moo"}
    assert texts(facts(template, [row])) == [expected]


@pytest.mark.parametrize("name", ["subject.__class__", "subject[0]", "subject!r", "subject:>9", "0", "subjct"])
def test_nothing_is_evaluated_and_an_unknown_column_is_refused_with_those_that_exist(name):
    with pytest.raises(EdgewiseError, match=f"no column named '{re.escape(name)}'.*'subject', 'object'"):
        facts(f"A {{{name}}} goes")


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        ("A {} goes", {}, "has {} by itself"),
        ("A {subject goes", {}, "has { by itself"),
        ("A cow goes", {}, "names no column"),
        (["{subject}"] * 2, {}, "given twice"),
        (["{subject}", "a {subject}"], {"random_cells": 2}, "each give the subtasks"),
        ("{subject}", {"column": ["clean=subject"]}, "each give the prompts"),
        ("{subject}", {"rows": [*FACTS, {"object": "baa"}]}, "row 3 has nothing under subject"),
        ("A {subject} goes", {"rows": [FACTS[0] | {"corrupted": "hen"}]}, "named corrupted_subject"),
    ],
)
def test_mistakes_are_refused(template, options, cause):
    with pytest.raises(EdgewiseError, match=re.escape(cause)):
        facts(template, **options)


@pytest.mark.parametrize(
    ("more", "template", "column"),
    [
        ({"corrupted_subject": "hen"}, "A {subject} goes", []),
        ({"other": "hen"}, "A {subject} goes", ["corrupted=other"]),
        ({"corrupted": "A hen goes"}, "A {subject} goes", []),
        ({"other": "A hen goes"}, "A {subject} goes", ["corrupted=other"]),
        ({"prompt": "cow", "corrupted": "hen"}, "A {prompt} goes", []),
    ],
)
def test_the_corrupted_prompt_is_in_the_same_wording(more, template, column):
    (example,) = rows_of(facts(template, [FACTS[0] | more], column))
    assert (example.clean, example.corrupted) == ("A cow goes", "A hen goes")


def test_columns_are_spans_and_shots_are_in_the_same_wording():
    rows = [*FACTS, {"subject": "a", "object": "b"}]
    task = facts(["{subject}:", "a {subject}, a {subject} goes"], rows, shots=1)
    example = next(task.candidates(task.subtasks[1], 2, seed=0, blocks=1))
    assert re.fullmatch(r"a (cow|owl), a \1 goes (moo|hoot)\na a, a a goes", example.clean)
    assert example.spans.characters() == {"subject": range(2, 3), "subject (2)": range(7, 8)}


def test_rows_that_any_wording_joins_are_one_cluster_in_all_of_them():
    rows = [{"subject": s, "place": p, "object": o, "kind": "k"} for s, p, o in ("axm", "byn", "azo", "cwp")]
    task = facts(["{subject} in {place}:", "{subject}:"], rows)
    assert [each.source.clusters for each in task.subtasks] == [[0, 1, 0, 2]] * 2
    by_object = facts(["{subject}:", "{place}:"], rows[:2], by="object").subtasks
    assert [(each.name, each.labels) for each in by_object[1:3]] == [
        ("m, wording 2", {"object": "m", "wording": 2}),
        ("n, wording 1", {"object": "n", "wording": 1}),
    ]


@pytest.mark.parametrize(
    ("classes", "words"),
    [((1, 0), {1: "Yes", 0: "No"}), ((1.0, 0.0), "1=Yes,0=No"), ((True, False), ["true=Yes", "False=No"])],
)
def test_classes_get_words_in_every_format(read, classes, words):  # noqa: F811
    rows = [row | {"label": label} for row, label in zip(CLAIMS, classes, strict=True)]
    task = read(rows, template="{statement} True?", words=words)
    assert texts(task) == ["Ice is cold. True?| Yes", "Ice is hot. True?| No"]
    assert [example.wrong_answer for example in rows_of(task)] == [" No", " Yes"]


def test_a_column_named_answer_can_be_part_of_the_prompt_and_spaces_around_a_cell_get_a_note():
    task = in_memory({"answer": " 4", "label": "1E+00"}, template="Is {answer} even?", words="1=Yes")
    assert texts(task) == ["Is  4 even?| Yes"] and "row 1 has a space around its cell under answer" in str(task.notes)


def test_a_class_without_a_word_is_refused():
    with pytest.raises(EdgewiseError, match=r"row 2 has, under label, the class '0'.*--words 0=WORD"):
        in_memory(*CLAIMS, template="{statement}", words="1=Yes")


def advised(error):
    words = shlex.split(re.search(r"as in (--.*?)( in place|\. If)", str(error))[1])
    options = {}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        options.setdefault(flag[2:], []).append(value)
    return options


@pytest.mark.parametrize("column", [[], ["clean=statement"], ["clean=statement", "answer=label"]])
def test_class_numbers_are_refused_with_flags_that_work(column):
    with pytest.raises(EdgewiseError, match="a template that asks for the class, and a word") as refusal:
        in_memory(*CLAIMS, column=column)
    assert texts(in_memory(*CLAIMS, **advised(refusal.value)))[1] == "Ice is hot. True or false? Answer:| False"
