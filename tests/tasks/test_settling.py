"""A reply that is cut short has the grade that any continuation of it would have."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import Prompting, grade
from edgewise.tasks.settling import CUT_SHORT, is_settled

LINES = Prompting(template="{question} =")
QUESTIONS = Prompting(template="Q: {question}\nA:", separator="\n\n")
RUN_ON = Prompting(template="a1 {question}", separator="")  # its stop string can start inside a word
PROMPTINGS = [Prompting(), LINES, QUESTIONS, RUN_ON]
ANSWERS = [" 1", " 12", "1.2", " a", " a b", " ab", "A", "猫", "\n", " a.", " yes"]
PIECES = [*"112 .,\n\nabAQ:猫\u0301", "a1", " the answer is ", " yes", "\n\nQ:"]


@pytest.mark.parametrize(
    ("text", "settled"),
    [
        *((text, False) for text in ["", " \n", " 9", " 91", " 91.", " 91,", " abc"]),
        *((text, True) for text in [" 8", " 92", " 912", " 91\n", " 91. ", " 91.5", " abc ", " abc7"]),
    ],
)
def test_a_number(text, settled):
    assert is_settled(text, Example("q", " 91"), LINES, chat=False) == settled


def test_only_a_choice_that_starts_the_reply_settles_it():
    example, prompting = Example("q", " no"), replace(QUESTIONS, choices=("no", "no way", "yes"))
    texts = [" Yes,", " no.", " no", " no w", " I say no.", " nobody"]
    for chat in False, True:
        assert [is_settled(text, example, prompting, chat) for text in texts] == [True, True] + [False] * 4
    assert not is_settled(" yes.", example, QUESTIONS, chat=True)


def test_no_continuation_changes_a_settled_grade():
    rng, seen = random.Random(0), Counter()
    for _ in range(4000):
        answers, chat = rng.sample(ANSWERS, 3), rng.random() < 0.2
        example = Example("q", answers[0], accepted=answers[: rng.choice([0, 0, 2])])
        prompting = replace(rng.choice(PROMPTINGS), choices=answers if rng.random() < 0.3 else ())
        whole = rng.choice(["", *answers]) + "".join(rng.choices(PIECES, k=2))
        text = whole[: rng.randint(1, len(whole))]
        if not is_settled(text, example, prompting, chat):
            continue
        now = grade(text + CUT_SHORT, example, prompting, chat)
        seen[now.correct, now.answer is None, bool(prompting.choices)] += 1
        rests = [each[i:] for each in (*answers, *prompting.stop) for i in range(len(each))]
        for rest in "", *rests, *("".join(rng.choices(PIECES + answers, k=k % 3 + 1)) for k in range(15)):
            later = grade(text + rest, example, prompting, chat)
            assert (later.correct, later.answer is None) == (now.correct, now.answer is None), (text, rest, example)
            if now.correct or prompting.choices:
                assert later.answer == now.answer
    assert len(seen) == 5 and min(seen.values()) > 20
