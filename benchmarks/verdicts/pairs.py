"""Pairs of subtasks that look alike and do different things, or look different and do the same. All are model-written.

What a pair does is not the truth about its circuits. That comes from audit.py.
"""

import random
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from benchmarks.ground_truth.tasks import PREAMBLE, agreement
from edgewise import Example, Subtask
from edgewise.tasks.builtin.completions import CAPITALS, FIRST_OPERANDS, SUMS, copied, few_shot, ioi, look_alikes
from edgewise.tasks.prompting import prefixed


def _problems(text: str) -> list[tuple[str, ...]]:
    return [tuple(entry.split()) for entry in text.split(",")]


ANTONYMS = _problems(
    "hot cold, big small, fast slow, high low, good bad, rich poor, wet dry, early late, strong weak, happy sad, "
    "long short, thick thin, open closed, full empty, black white, north south, east west, up down, true false, "
    "day night, win lose, buy sell, push pull, love hate, first last, hard soft, clean dirty, inside outside"
)
PASTS = _problems(
    "go went, eat ate, see saw, take took, give gave, make made, keep kept, tell told, sit sat, fall fell, run ran, "
    "sing sang, write wrote, speak spoke, drive drove, fly flew, grow grew, know knew, think thought, bring brought, "
    "catch caught, teach taught, find found, hold held, meet met, sleep slept, stand stood, throw threw"
)
_NOUNS = (
    "cat dog car book tree house bird door river chair road song star hand ship king farm lake room wall game horse"
)
PLURALS = [(noun, f"{noun}s") for noun in _NOUNS.split()]
LANGUAGES = _problems(
    "France French, Germany German, Spain Spanish, Italy Italian, Japan Japanese, China Chinese, Russia Russian, "
    "Poland Polish, Greece Greek, Sweden Swedish, Denmark Danish, Norway Norwegian, Finland Finnish, Turkey Turkish, "
    "Korea Korean, Brazil Portuguese, Egypt Arabic, England English, Hungary Hungarian, Vietnam Vietnamese"
)
COUNTRIES = [(city, country) for country, city in CAPITALS]
COMPARATIVES = _problems(
    "big bigger, small smaller, fast faster, slow slower, old older, young younger, long longer, short shorter, "
    "high higher, low lower, warm warmer, cold colder, strong stronger, weak weaker, deep deeper, dark darker, "
    "light lighter, hard harder, soft softer, rich richer, wide wider, safe safer"
)
FRENCH = _problems(
    "dog chien, cat chat, house maison, water eau, book livre, bread pain, night nuit, day jour, red rouge, "
    "white blanc, black noir, man homme, woman femme, world monde, hand main, sea mer, king roi, life vie, "
    "time temps, city ville, wine vin, love amour"
)
_SEQUENCES = (
    "January February March April May June July August September October November December",
    "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "one two three four five six seven eight nine ten",
)
SUCCESSORS = [both for words in map(str.split, _SEQUENCES) for both in pairwise(words)]


def _behind_preamble(draw, rng: random.Random) -> Example:
    return prefixed(PREAMBLE, draw(rng))


def _subtasks() -> dict[str, Subtask]:
    relations = {
        "antonym": ANTONYMS,
        "capital": CAPITALS,
        "language": LANGUAGES,
        "past": PASTS,
        "plural": PLURALS,
        "successor": SUCCESSORS,
        "predecessor": [both[::-1] for both in SUCCESSORS],
        "country": COUNTRIES,
        "comparative": COMPARATIVES,
        "French": FRENCH,
        "copy city": copied(COUNTRIES),
        "copy adjective": copied(COMPARATIVES),
        "copy English": copied(FRENCH),
        "copy word": copied(ANTONYMS),
        "copy country": copied(CAPITALS),
        "copy verb": copied(PASTS),
        "copy noun": copied(PLURALS),
        "copy item": copied(SUCCESSORS),
    }
    forms = {"": " {} ->", " colon": " {}:", " equals": " {} =", " in a list": "* {} |"}
    names = {each.name: each for each in ioi(corruption="swap").subtasks}
    subtasks = [
        *(few_shot(name + form, text, own) for name, own in relations.items() for form, text in forms.items()),
        *look_alikes().subtasks,
        few_shot("antonym in words", "The opposite of {} is", ANTONYMS, shots=2),
        few_shot("capital in words", "The capital of {} is", CAPITALS, shots=2),
        few_shot("country in words", "The city of {} is in", COUNTRIES, shots=2),
        few_shot("language in words", "People in {} speak", LANGUAGES, shots=2),
        few_shot("French in words", "The French word for {} is", FRENCH, shots=2),
        few_shot("past in words", "The past tense of {} is", PASTS, shots=2),
        few_shot("second operand", "{} + {} =", [(a, b, b) for a, b, _ in SUMS], shots=6),
        few_shot("first operand in words", "{} plus {} equals", FIRST_OPERANDS, shots=6),
        Subtask("agreement", agreement),
        Subtask("agreement behind a preamble", partial(_behind_preamble, agreement)),
        *(
            replace(names[f"{name} ABBA"], name=f"IOI {name}", labels={})
            for name in ("arrived", "left", "waited", "met")
        ),
    ]
    return {subtask.name: subtask for subtask in subtasks}


SUBTASKS = _subtasks()


class Case(NamedTuple):
    model: str
    a: str
    b: str
    is_rewording: bool
    is_for_choosing: bool
    """Whether the verdict's settings were chosen on it. The other half is for reporting."""


_CHOOSING = {
    ("SmolLM2", False): [
        ("add", "first operand"), ("add", "second operand"), ("capital", "copy country"), ("language", "copy country"),
        ("antonym", "copy word"), ("successor", "copy item"), ("past", "copy verb"), ("plural", "copy noun"),
        ("capital", "language"), ("antonym", "past"),
    ],
    ("GPT-2", False): [
        ("antonym", "copy word"), ("capital", "copy country"), ("successor", "copy item"), ("past", "copy verb"),
        ("antonym", "capital"), ("language", "copy country"), ("plural", "successor"), ("past", "language"),
    ],
    ("SmolLM2", True): [
        ("antonym", "antonym colon"), ("past", "past equals"), ("add", "add in words"),
        ("first operand", "first operand in words"), ("capital", "capital colon"), ("language", "language in a list"),
        ("capital", "capital in words"), ("antonym", "antonym in words"), ("copy word", "copy word in a list"),
        ("plural", "plural colon"),
    ],
    ("GPT-2", True): [
        ("IOI arrived", "IOI met"), ("IOI left", "IOI waited"), ("capital", "capital in a list"),
        ("capital colon", "capital in words"), ("past", "past colon"), ("agreement", "agreement behind a preamble"),
        ("copy country", "copy country equals"), ("copy noun", "copy noun colon"), ("language", "language equals"),
        ("successor", "successor in a list"),
    ],
}  # fmt: skip
_REPORTING = {
    ("SmolLM2", False): [
        ("add in words", "first operand in words"), ("first operand", "second operand"), ("country", "copy city"),
        ("comparative", "copy adjective"), ("successor", "predecessor"), ("French", "copy English"),
        ("antonym", "comparative"), ("capital colon", "country colon"),
    ],
    ("GPT-2", False): [
        ("country", "copy city"), ("comparative", "copy adjective"), ("capital colon", "language colon"),
        ("successor equals", "copy item equals"), ("past colon", "successor colon"), ("country", "plural"),
    ],
    ("SmolLM2", True): [
        ("country", "country in words"), ("comparative", "comparative in a list"), ("French", "French in words"),
        ("successor", "successor equals"), ("past colon", "past in words"), ("copy country", "copy country colon"),
        ("language colon", "language in words"), ("antonym equals", "antonym in a list"),
    ],
    ("GPT-2", True): [
        ("country", "country colon"), ("comparative", "comparative equals"), ("plural", "plural in a list"),
        ("language", "language in words"), ("IOI arrived", "IOI waited"), ("copy word colon", "copy word in a list"),
    ],
}  # fmt: skip

CASES = [
    Case(model, a, b, is_rewording, is_for_choosing=half is _CHOOSING)
    for half in (_CHOOSING, _REPORTING)
    for (model, is_rewording), pairs in half.items()
    for a, b in pairs
]
