import random
from dataclasses import replace

import pytest

from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import Grade, Prompting, grade

DIRECT = Prompting(template="{question} =")
CHOICES = Prompting(template="Q: {question}\nA:", separator="\n\n", choices=("yes", "no"))
THINKING = replace(CHOICES, style="chain-of-thought")
NOTHING = Grade(None, None, False)


@pytest.mark.parametrize(
    ("answer", "response", "expected"),
    [
        (" 91", " 91", Grade("91", 1, True)),
        (" 91", " 91.\n", Grade("91", 1, True)),
        (" 91", "\n 91\n2", Grade("91", 2, True)),
        (" 91", " 91, so", Grade("91", 1, True)),
        (" 91", " 912", Grade("912", 1, False)),
        (" 91", " 91.5", Grade("91.5", 1, False)),
        (" 91", " 91,000.", Grade("91,000", 1, False)),
        (" 91", " 91st", Grade("91st", 1, False)),
        (" 91", " 92 or 91", Grade("92", 1, False)),
        (" 91", " \n", NOTHING),
        (" New York", " New Delhi is", Grade("New Delhi", 1, False)),
        (" Paris", " paris", Grade("paris", 1, False)),
        (" Рим", " Римский", Grade("Римский", 1, False)),
        ("東京", "東京です", Grade("東京", 0, True)),
        ("91", "91です", Grade("91", 0, True)),
        ("九", "九十", Grade("九十", 0, False)),
        ("แมว", "แมวครับ", Grade("แมว", 0, True)),
        ("\n", "\nx", Grade("\n", 0, True)),
    ],
)
def test_direct_answers(answer, response, expected):
    assert grade(response, Example("q", answer), DIRECT) == expected


def test_a_number_is_right_only_if_it_is_accepted():
    rng = random.Random(0)
    example = Example("q", "5", accepted=("5", "12"))
    for number in range(130):
        space, tail = rng.choice(["", " ", "\n"]), rng.choice(["", ".", "\n7", ", and"])
        expected = Grade(str(number), len(space), number in (5, 12))
        assert grade(f"{space}{number}{tail}", example, DIRECT) == expected


@pytest.mark.parametrize(
    ("prompting", "response", "expected"),
    [
        (CHOICES, " Yes, there is no doubt.", Grade("yes", 1, True)),
        (CHOICES, "Sure! **NO**", Grade("no", 8, False)),
        (CHOICES, "I see no flaw, so the answer is yes", Grade("yes", 32, True)),
        (CHOICES, "Nobody's eyes know", NOTHING),
        (CHOICES, "Either yes or no", NOTHING),
        (CHOICES, " Hm.\n\nQ: Next?\nA: yes", NOTHING),
        (THINKING, " He has no bat. So the answer is yes.", Grade("yes", 33, True)),
        (THINKING, " The answer is: **No**.\n\nQ: So the answer is yes.", Grade("no", 18, False)),
        (THINKING, " The answer is hard. So the answer is yes", Grade("yes", 38, True)),
        (THINKING, " yes", NOTHING),
        (THINKING, " yes. So the answer is unclear.", NOTHING),
        (replace(THINKING, choices=()), " no. So the answer is yes.", Grade("yes", 22, True)),
        (replace(THINKING, choices=()), " So the answer is", NOTHING),
    ],
)
def test_choices_and_chains_of_thought(prompting, response, expected):
    assert grade(response, Example("q", " yes"), prompting) == expected
