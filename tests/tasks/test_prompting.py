from dataclasses import replace

import pytest

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Example, Problem
from edgewise.tasks.prompting import Prompting
from edgewise.tasks.task import Subtask, Task

PROBLEMS = [Problem("Is {question} {0}?", "yes"), Problem("Other?", "no")]
QA = Prompting(
    instruction="Use {x}.",
    template="Q: {question} {y}\nA: ",
    separator="\n\n",
    worked=[Problem("Wet?", "yes", reasoning="It rains.")],
)


def first(prompting, source=PROBLEMS):
    subtask = Subtask("s", source)
    return next(Task("t", [subtask], prompting=prompting).candidates(subtask, 0, seed=0, blocks=1))


@pytest.mark.parametrize(
    ("style", "shot", "end"),
    [
        ("zero-shot", "", ""),
        ("few-shot", "Q: Wet? {y}\nA: yes\n\n", ""),
        (
            "chain-of-thought",
            "Q: Wet? {y}\nA: Let's think step by step. It rains. So the answer is yes.\n\n",
            " Let's think step by step.",
        ),
    ],
)
def test_layouts(style, shot, end):
    prompting = replace(QA, style=style)
    assert first(prompting) == Example(
        "Use {x}.\n\n" + shot + "Q: Is {question} {0}? {y}\nA:" + end,
        " yes",
        corrupted="Use {x}.\n\n" + shot + "Q: Other? {y}\nA:" + end,
        wrong_answer=" no",
    )
    assert prompting.reasons == bool(end)
    assert prompting.stop == ("\n\nQ:",)


def test_an_answer_that_starts_a_line_has_no_space():
    assert first(Prompting(template="{question}\n")).answer == "yes"


def test_shots_go_before_both_prompts_of_a_ready_pair():
    pairs = [Example("1=", "1", corrupted="2="), Example("2=", "2", corrupted="1="), Example("3=", "3")]
    assert first(Prompting(style="few-shot", shots=1), pairs) == Example("3=3\n1=", "1", corrupted="3=3\n2=")


def test_stop_strings():
    assert Prompting(template="{question} =").stop == ("\n",)
    assert Prompting().stop == Prompting(style="few-shot", separator=" ").stop == ()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"template": "Q:"}, "exactly once"),
        ({"style": "cot"}, "zero-shot, few-shot, chain-of-thought"),
        ({"shots": 2}, "Set the style to few-shot"),
        ({"style": "few-shot", "shots": 0}, "choose zero-shot"),
        ({"style": "few-shot", "shots": -1}, "whole number"),
        ({"style": "few-shot", "shots": 3, "worked": PROBLEMS}, "only 2 worked"),
        ({"style": "chain-of-thought", "worked": PROBLEMS}, "with reasoning"),
        ({"style": "chain-of-thought"}, "with reasoning"),
        ({"worked": ["text"]}, "list of Problems"),
        ({"choices": "yes"}, "list of strings"),
    ],
)
def test_bad_prompting_is_named(fields, message):
    with pytest.raises(EdgewiseError, match=message):
        first(Prompting(**fields))
