"""The roles that a column can have, such as the prompt or the answer, and the headers that suggest each role."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from functools import lru_cache


class Rank(IntEnum):
    """How surely a header means its role, surest first."""

    EXACT = 0
    SYNONYM = 1
    OTHER_TOOL = 2  # Read only in a table that would otherwise lack a prompt or an answer.
    LOOKALIKE = 3  # Never read unless the user asks, but a note mentions it.


ROLES = {
    "clean": "the prompt",
    "answer": "the answer",
    "corrupted": "the corrupted prompt",
    "wrong_answer": "the wrong answer",
    "subtask": "the subtask",
    "correct_idx": "the answer's token id",
    "incorrect_idx": "the wrong answer's token id",
    "spans": "the named spans",
}
TEXT_ANSWERS = ("answer", "wrong_answer")
TOKEN_ID_ANSWERS = ("correct_idx", "incorrect_idx")

CONVERSATIONS = ("messages", "conversations", "conversation")

_SYNONYMS = {
    "clean": "prompt input",
    "answer": "target label answers",
    "corrupted": "corrupt counterfactual",
    "wrong_answer": "wrong_answers",
    "spans": "seq_labels",
}
_OTHER_TOOLS = {
    "clean": "clean_prefix clean_prompt",
    "answer": "clean_answer correct_answer right_answer expected_answer",
    "corrupted": "patch_prefix corrupted_prompt corrupt_prompt",
    "wrong_answer": "patch_answer corrupted_answer incorrect_answer",
    "correct_idx": "clean_answer_idx",
    "incorrect_idx": "corrupted_answer_idx",
}
_LOOKALIKES = {
    "clean": "clean_text clean_input raw_input question sentence text",
    "answer": "answer_text gold expected completion targets raw_output",
    "corrupted": "corrupted_hard corrupted_text corrupted_input counterfactual_prompt",
    "wrong_answer": "corrupted_answers incorrect_answers corrupt_answer counterfactual_answer distractor",
    "subtask": "sub_task subtasks",
    "correct_idx": "answer_idx answers_idx answer_token_id correct_id target_idx label_idx",
    "incorrect_idx": "wrong_answer_idx corrupted_answers_idx wrong_idx incorrect_id",
}
_HEADERS = {
    header: (role, rank)
    for rank, by_role in zip(Rank, ({role: role for role in ROLES}, _SYNONYMS, _OTHER_TOOLS, _LOOKALIKES), strict=True)
    for role, headers in by_role.items()
    for header in headers.split()
}
_LIKE_ANSWERS = re.compile(
    r"\w+_(answers?|completion|continuation)|answers?_\(.+\)|(correct|expected|gold|target)_(token|word|output|response)"
)
_LIKE_WRONG_ONES = re.compile("wrong|incorrect|corrupt|counterfactual|false|foil|patch")
_PANDAS_INDEX = re.compile(r"unnamed:_\d+(\.\d+)?|index_level_\d+")


@lru_cache(maxsize=1024)
def normalize(header: str) -> str:
    """The header in lower case, with underscores between words. That of an index saved by pandas becomes empty.

    The minus of a path such as choices.-1 stays.
    """
    text = unicodedata.normalize("NFKC", header).replace('"', "").casefold()
    name = re.sub(r"(?!(?<=\.)-\d)[\s_-]+", "_", text).strip("_")
    return "" if _PANDAS_INDEX.fullmatch(name) else name


def suggested_role(header: str) -> tuple[str, Rank]:
    """The role is empty for an unknown header. "answer.1", pandas' name for a second "answer", is a lookalike."""
    name = normalize(header)
    role, rank = _HEADERS.get(re.sub(r"\.\d+$", "", name), ("", Rank.LOOKALIKE))
    if not role and _LIKE_ANSWERS.fullmatch(name):
        role = "wrong_answer" if _LIKE_WRONG_ONES.search(name) else "answer"
    return role, rank if name in _HEADERS else Rank.LOOKALIKE


def expected_headers(chosen: Mapping[str, str], by: Iterable[str]) -> dict[str, str]:
    """Every header that could be read, with its role. A path such as metadata.subject needs the column metadata."""
    known = {header: role for header, (role, rank) in _HEADERS.items() if rank < Rank.LOOKALIKE}
    named = {normalize(header): "subtask" for header in by} | {normalize(h): role for role, h in chosen.items()}
    parents = {path[: dot.start()]: "" for path in named for dot in re.finditer(r"(?<=.)\.", path)}
    return {name: role for name, role in (parents | known | named).items() if name}


class HeadersOfPrompts(dict[str, str]):
    """The expected headers of a table that may hold prompts alone, so that the prompts' header is enough to find."""

    @staticmethod
    def beside(expected: Mapping[str, str]) -> "HeadersOfPrompts":
        others = [*_LOOKALIKES["clean"].split(), "prompts", "inputs", "questions", "sentences", "texts"]
        preferences = dict.fromkeys(("chosen", "rejected"), "")
        return HeadersOfPrompts({**dict.fromkeys([*others, *CONVERSATIONS], "clean"), **preferences, **expected})


def count_headers(cells: Iterable[object], expected: Collection[str]) -> int:
    """Two make a header row. Where the prompts' header is enough, it counts as two."""
    found = [name for cell in cells if (name := normalize(str(cell)[:1000])) in expected]
    return len(found) + (isinstance(expected, HeadersOfPrompts) and "clean" in map(expected.get, found))


def is_header_row(cells: Iterable[object], expected: Collection[str]) -> bool:
    return count_headers(cells, expected) > 1
