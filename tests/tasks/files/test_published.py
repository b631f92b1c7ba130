"""Files laid out as published data sets are. Each is read rightly at once, or after its error's advice is followed.

All the rows are model-written. Only the layouts are other people's.
"""

import json
import re
import shlex
from dataclasses import replace

import pandas as pd
import pytest

from edgewise import EdgewiseError, Example
from edgewise.options.groups import TaskOptions
from edgewise.tasks.files.read import read_prompts
from edgewise.tasks.registry import resolve_task
from tests.tasks.files.test_layouts import SAVERS, rows_of


def advised(message):
    """The options that a message asks for, as a shell would pass them on."""
    flags = re.search(r"give (--(?:column|template) .*?)(?: in place of your --column flags)?\.(?: |$)", str(message))
    assert flags, message
    words, options = shlex.split(flags[1]), {}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        options.setdefault(flag.removeprefix("--"), []).append(value)
    return options


def read(source, **options):
    return resolve_task(source, TaskOptions(**options))


def followed(source, **options):
    with pytest.raises(EdgewiseError) as refusal:
        read(source, **options)
    return read(source, **advised(refusal.value))


def said(task):
    return " ".join(task.notes)


@pytest.fixture
def document(tmp_path):
    def save(data, name="mine.json"):
        (tmp_path / name).write_text(json.dumps(data))
        return tmp_path / name

    return save


@pytest.fixture(params=["csv", "json", "jsonl", "parquet", "by column", "frame"])
def saved_rows(request, tmp_path, document):
    def save(rows):
        if request.param == "by column":
            return document({key: [row[key] for row in rows] for key in rows[0]})
        if request.param == "frame":
            return pd.DataFrame(rows)
        SAVERS[request.param](rows, path := tmp_path / f"mine.{request.param}")
        return path

    return save


FACTS = [("Mount Orla", "Chile", "Nepal"), ("Lake Venn", "Sweden", "Kenya")]
EDITS = [
    {
        "case_id": number,
        "requested_rewrite": {
            "prompt": "{} lies in",
            "relation_id": "P17",
            "target_new": {"str": new, "id": "Q1"},
            "target_true": {"str": true, "id": "Q2"},
            "subject": subject,
        },
        "paraphrase_prompts": [f"You find {subject} in", f"{subject} belongs to"],
    }
    for number, (subject, true, new) in enumerate(FACTS)
]
EDITED = [Example(f"{subject} lies in", f" {true}", wrong_answer=f" {new}") for subject, true, new in FACTS]
GYM = [
    {"base": ["<|endoftext|>", "The", a, " by the gate", ""], "src": ["<|endoftext|>", "The", b, " by the gate", ""]}
    | {"base_type": "one", "src_type": "many", "base_label": x, "src_label": y, "task": "agreement"}
    for a, b, x, y in [(" owl", " owls", " is", " are"), (" cats", " cat", " were", " was")]
]
GYMNASTICS = [
    Example("The owl by the gate", " is", corrupted="The owls by the gate", wrong_answer=" are"),
    Example("The cats by the gate", " were", corrupted="The cat by the gate", wrong_answer=" was"),
]


def choice(thing, labels, key):
    prompt = f"The {thing} is red. Its colour?\n{labels[0]}. blue\n{labels[1]}. red\nAnswer:"
    return {"prompt": prompt, "choices": {"label": list(labels), "text": ["blue", "red"]}, "answerKey": key}


def passing(giver, taker, again):
    prompt = f"When {taker} and {giver} sat down, {again} gave tea to"
    return {"prompt": prompt, "choices": [taker, giver], "answerKey": int(again == taker)}


CHOICES = [
    choice(thing, "AB", 1)
    | {"noun_counterfactual": choice("hat", "AB", 1), "symbol_counterfactual": choice(thing, "XY", 1)}
    for thing in ("cup", "van")
]
PASSES = [
    passing(giver, taker, giver)
    | {"metadata": {"indirect_object": taker, "subject": giver, "object": "tea"}}
    | {"abc_counterfactual": passing(giver, taker, "Lu") | {"answerKey": -1}}
    | {"s2_io_flip_counterfactual": passing(giver, taker, taker)}
    for giver, taker in [("Ann", "Bo"), ("Cy", "Di")]
]
AT_ONCE = {
    "CounterFact": (EDITS, EDITED),
    "CausalGym": (GYM, GYMNASTICS),
    "scored choices": (
        [
            {"input": "Ice is", "target_scores": {"hot": 0, "cold": 1}},
            {"input": "Tea is", "target_scores": {"wet": 1, "dry": 0}},
        ],
        [Example("Ice is", " cold", wrong_answer=" hot"), Example("Tea is", " wet", wrong_answer=" dry")],
    ),
}
WITH_ADVICE = {
    "MIB's multiple choice": (
        CHOICES,
        [
            Example(r["prompt"], " B", corrupted=r["symbol_counterfactual"]["prompt"], wrong_answer=" Y")
            for r in CHOICES
        ],
    ),
    "MIB's indirect objects": (
        PASSES,
        [
            Example(r["prompt"], f" {x}", corrupted=r["s2_io_flip_counterfactual"]["prompt"], wrong_answer=f" {y}")
            for r in PASSES
            for x, y in [r["choices"]]
        ],
    ),
    "an edit in a list": ([row | {"requested_rewrite": [row["requested_rewrite"]]} for row in EDITS], EDITED),
    "flat facts": (
        [
            {"prompt": f"{s} lies in", "target_false": f" {y}", "target_true": f" {x}", "subject": s}
            for s, x, y in FACTS
        ],
        EDITED,
    ),
    "answers by their place": (
        [
            {"question": f"{s} lies in", "choices": [x, y][::step], "answer": int(step < 0)}
            for (s, x, y), step in zip(FACTS, (1, -1), strict=True)
        ],
        [Example(each.clean, each.answer) for each in EDITED],
    ),
    "an instruction and its input": (
        [
            {"instruction": "Negate.", "input": word, "output": other}
            for word, other in [("hot", "cold"), ("up", "down")]
        ],
        [Example("Negate. hot", " cold"), Example("Negate. up", " down")],
    ),
    "headers with spaces": (
        [{"Question": "Ice is", "Gold Answer": "cold"}, {"Question": "Tea is", "Gold Answer": "wet"}],
        [Example("Ice is", " cold"), Example("Tea is", " wet")],
    ),
}


@pytest.mark.parametrize("name", AT_ONCE)
def test_a_known_layout_needs_no_flags(name, saved_rows):
    rows, expected = AT_ONCE[name]
    assert rows_of(read(source := saved_rows(rows))) == expected
    assert [row.example for row in read_prompts(source).rows] == expected


@pytest.mark.parametrize("name", WITH_ADVICE)
def test_advice_gives_the_right_rows(name, saved_rows):
    rows, expected = WITH_ADVICE[name]
    assert [replace(row, fact=None) for row in rows_of(followed(saved_rows(rows)))] == expected


@pytest.mark.parametrize("name", ["CounterFact", "CausalGym", "MIB's multiple choice", "an edit in a list"])
@pytest.mark.parametrize("column", ["answer=nowhere", "clean=nowhere"])
def test_advice_mends_a_wrong_flag(name, column, document):
    rows, expected = (AT_ONCE | WITH_ADVICE)[name]
    assert rows_of(followed(document(rows), column=column)) == expected


def test_a_mistyped_header_is_mended_rather_than_replaced():
    rows = [{"prompt": "a=", "answer": "1", "second_answer": "2"}]
    assert rows_of(followed(rows, column="answer=second_anwser")) == [Example("a=", "2")]


def test_what_lies_beside_the_members_that_are_read_is_named():
    unread = "'case_id', 'requested_rewrite.relation_id', 'requested_rewrite.target_new.id', "
    assert f"not read: {unread}'requested_rewrite.target_true.id', 'paraphrase_prompts'." in said(read(EDITS))


def test_every_path_that_an_error_shows_can_be_read(saved_rows):
    source = saved_rows([{"clean": "a=", "x": [{"y": ["1", "2"]}, {"y": ["3", "4", "5"]}]}] * 2)
    with pytest.raises(EdgewiseError) as refusal:
        read(source, column="answer=z")
    paths = re.findall(r"'(x\.[^']*)'", str(refusal.value))
    answers = {path: rows_of(read(source, column=f"answer={path}"))[0].answer for path in paths}
    assert answers == {"x.0.y.0": "1", "x.0.y.-1": "2", "x.-1.y.0": "3", "x.-1.y.-1": "5"}
    assert "not read: 'x.0', 'x.1.y.0', 'x.1.y.2'." in said(read(source, column="answer=x.-1.y.-2"))


def test_one_of_several_prompts_or_a_list_of_words_is_never_guessed():
    for cell in ["Ice is", "Snow is"], ["Ice", "is"], [" Ice is", " Snow is"]:
        with pytest.raises(EdgewiseError, match=r"under prompt, a list.* 'prompt\.-1'.* clean=HEADER"):
            read([{"prompt": cell, "answer": " cold"}])


def test_a_slot_that_nothing_fills_is_named():
    assert "has {} or %s, which is read as written" in said(read([{"prompt": "%s is in", "answer": " Peru"}]))


def test_a_number_stays_the_answer_where_it_can_be_one():
    numbered = {"prompt": "0 cat, 1 fir. The tree:", "choices": ["cat", "fir"], "answer": 1}
    sums = {"prompt": "1-1=", "choices": ["1", "0"], "answer": 0}
    assert [rows_of(read([row]))[0].answer.strip() for row in (numbered, sums)] == ["1", "0"]
    with pytest.raises(EdgewiseError, match="from 0 or from 1"):
        read([numbered | {"prompt": "The tree is a"}])


SUMS = [{"clean": "1+1=", "answer": "2"}, {"clean": "1+2=", "answer": "3"}]
ADDED = [Example(**row) for row in SUMS]


@pytest.mark.parametrize(
    "data",
    [
        {"rows": SUMS, "keywords": ["a", "b", "c"]},
        {"rows": [{"clean": row["clean"]} for row in SUMS], "answers": ["2", "3"], "keywords": ["a"]},
        {"prompt": ["1+1=", "1+2="], "answer": ["2", "3"], "keywords": []},
        {"prompt": ["1+1=", "1+2="], "answer": ["2", "3"], "about": [{"label": 1}, {"label": 0}], "keywords": "a"},
        {"columns": ["clean", "answer"], "index": [0, 1], "data": [["1+1=", "2"], ["1+2=", "3"]], "keywords": {}},
    ],
)
def test_other_keys_are_named(data, document):
    for source in document(data | {"name": "sums"}), data | {"name": "sums"}:
        task = read(source)
        assert rows_of(task) == ADDED and "These keys of the file are not read: 'keywords', 'name'." in task.notes
        assert "'keywords', 'name'" in " ".join(read_prompts(source).notes)


@pytest.mark.parametrize("n_tested", [1, 2, 3])
def test_two_splits_are_never_mixed(n_tested, document):
    tested = [{"clean": f"5+{i}=", "answer": str(5 + i), "corrupted": "0+0="} for i in range(n_tested)]
    source = document({"train": SUMS, "test": tested})
    task, other = followed(source), read(source, column=["clean=test.clean", "answer=test.answer"])
    assert rows_of(task) == ([Example(**row) for row in tested] if n_tested > 2 else ADDED)
    assert ("'train'" if n_tested > 2 else "'test'") in said(task)
    assert len(rows_of(other)) == n_tested and "'train'" in said(other)


def test_rows_a_level_down(document):
    task = read(document({"about": {"version": 1}, "data": {"size": 2, "rows": SUMS}}))
    assert rows_of(task) == ADDED and "not read: 'about', 'data.size'." in said(task)
    task = followed(document({"data": {"train": SUMS, "test": SUMS[::-1]}}))
    assert rows_of(task) == ADDED and "'data.test'" in said(task)


def test_another_wording_of_an_edit_keeps_its_answer():
    (first, _) = rows_of(followed(EDITS, column="clean=paraphrase_prompts.-1"))
    assert (first.clean, first.answer, first.wrong_answer) == ("Mount Orla belongs to", " Chile", " Nepal")


def test_a_page_of_a_data_sets_viewer(document):
    page = {"features": [{"name": "clean"}], "rows": [{"row_idx": i, "row": row} for i, row in enumerate(SUMS)]}
    assert rows_of(followed(document(page))) == ADDED


def test_rows_under_their_own_names(document):
    source = document({"Mount Orla": {"Country": "Chile"}, "answer": {"Country": "Peru"}, "text": {"Country": "Fiji"}})
    task = read(source, template="{key}", column="answer=Country")
    assert [(e.clean, e.answer) for e in rows_of(task)] == [
        ("Mount Orla", " Chile"),
        ("answer", " Peru"),
        ("text", " Fiji"),
    ]


def test_big_benchs_prefixes_and_choices_make_the_prompt(document):
    examples = [{"input": "Is ice cold?", "target_scores": {"Yes": 1, "No": 0}}]
    (row,) = rows_of(task := read(document({"canary": "x", "examples": examples})))
    assert row == Example("Q: Is ice cold?\n  choice: No\n  choice: Yes\nA:", " Yes", wrong_answer=" No")
    assert "not read: 'canary'." in said(task)
    own = {"task_prefix": "Answer.", "example_output_prefix": "\n", "append_choices_to_input": False}
    (row,) = rows_of(read(document(own | {"examples": examples})))
    assert row == Example("Answer.\nQ: Is ice cold?\n", "Yes", wrong_answer="No")
    for other in 0, None:
        with pytest.raises(EdgewiseError, match=r"example 1 .* the same score"):
            read(document({"examples": [{"input": "a", "target_scores": {"b": 0, "c": other}}]}))


def test_a_relation_is_read_with_its_own_wording(document):
    samples = [{"subject": subject, "object": country} for subject, country, _ in FACTS]
    source = document({"name": "place", "prompt_templates": ["{}'s country is", "{} lies in"], "samples": samples})
    bare = read(source, column=["clean=subject", "answer=object"])
    assert "not read: 'name', 'prompt_templates'." in said(bare)
    for task in followed(source), read(source, **advised(said(bare))):
        assert [(e.clean, e.answer) for e in rows_of(task)] == [(f"{s}'s country is", f" {x}") for s, x, _ in FACTS]


PROMPTS = ["When Ann, and Bo left", 'He said "go; now" to', "2 + 2 ="]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(PROMPTS)),
        ("a.csv", "\n".join(["text", *PROMPTS])),
        ("a.csv", pd.DataFrame({"prompt": PROMPTS, "answer": "", "topic": "x"}).to_csv()),
        ("a.json", json.dumps(PROMPTS)),
        ("a.json", json.dumps({"name": "mine", "prompts": PROMPTS})),
        ("a.jsonl", "\n".join(json.dumps({"text": prompt, "meta": {"id": 1}}) for prompt in PROMPTS)),
    ],
)
def test_prompts_alone_are_a_task(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    task = read(tmp_path / name)
    assert rows_of(task) == rows_of(read(PROMPTS)) == list(map(Example, PROMPTS))
    assert "no answer" in said(task)


def test_a_table_that_seems_to_have_answers_is_scored_without_them_only_on_request():
    rows = [{"prompt": "Ice is", "output": "cold"}, {"prompt": "Tea is", "output": "wet"}]
    with pytest.raises(EdgewiseError, match=r"give --column answer=output\. .* give --column answer= with nothing"):
        read(rows)
    assert rows_of(read(rows, column="answer=")) == [Example("Ice is"), Example("Tea is")]


@pytest.mark.parametrize(("blank", "is_slip"), [([3], True), ([2, 9], True), ([27, 28, 29], True), ([1, 5, 9], False)])
def test_a_few_blank_answers_are_slips(blank, is_slip, tmp_path):
    lines = [f"{i}=,{'' if i in blank else i}" for i in range(30)]
    (path := tmp_path / "a.csv").write_text("\n".join(["clean,answer", *lines]))
    if is_slip:
        with pytest.raises(EdgewiseError, match=f"row {blank[0] + 2} has nothing under answer"):
            read(path)
    else:
        task = read(path)
        assert [i for i, row in enumerate(rows_of(task)) if not row.has_answer] == blank
        assert "row 3 has no answer (3 of 30 rows)" in said(task)


def test_cells_between_tabs_are_not_taken_for_whole_prompts(tmp_path):
    (path := tmp_path / "a.txt").write_text("Ice is\tcold\nTea is\twet\n")
    with pytest.raises(EdgewiseError, match="The first row must name the columns"):
        read(path)
