"""What an error about columns says: all that the table holds, and the flags that read it.

A column is offered only if its name says what it holds, and once its cells have been read in that role. Otherwise the
advice has the word HEADER, and the user chooses. Flags are quoted as a shell takes them.
"""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches

from edgewise.errors import EdgewiseError
from edgewise.tasks.files.cells import available_paths, parsed, with_path_columns
from edgewise.tasks.files.headers import CONVERSATIONS, ROLES, TEXT_ANSWERS, Rank, normalize, suggested_role
from edgewise.tasks.files.objects import is_template_list
from edgewise.tasks.files.published import column_at, with_cells_as_meant, with_known_columns
from edgewise.tasks.files.table import Table, quoted

_MORE_NAMES = {
    "clean": ["prompts", "inputs", "questions", "sentences", "texts", "instruction"],
    "answer": [
        *("indirect_object", "target_true", "answerkey", "answer_key", "object", "output", "outputs", "response"),
        *("chosen", "ideal", "ground_truth"),
    ],
}
"""Beside the known headers, likeliest first. They are too common to get a note in a table that lacks nothing."""
_RIVALS = {"indirect_object": ["subject"], "target_true": ["target_false", "target_new"], "chosen": ["rejected"]}
"""The wrong answers that go with these answers in MIB, in CounterFact and in preference data."""
_TEXTS_OF_TURNS = ("content", "value", "content.0.text", "parts.0.text", "parts.0")
_USUAL_COUNTERFACTUALS = ("s2_io_flip_counterfactual", "symbol_counterfactual")
"""Of MIB's several for each row, those that its circuit track uses."""
_BEFORE_A_QUESTION = ("instruction", "context", "passage")
"""Beside one of these, an input or a question is only the end of the prompt."""
_AFTER_AN_INSTRUCTION = ("input", "context")
_TRIED_ROWS, _SHOWN_PATHS, _LONGEST_PATH = 1000, 60, 200


def column_flags(chosen: Mapping[str, str]) -> str:
    return " ".join(f"--column {shlex.quote(f'{role}={header}')}" for role, header in chosen.items())


def contents(table: Table) -> str:
    """What follows "it holds", to the end of the sentence."""
    held = quoted([column.header for column in table.columns if not column.is_made]) or "nothing"
    if paths := available_paths(table):
        held += f", and inside those {quoted(paths, _SHOWN_PATHS, _LONGEST_PATH)}"
    others = f" The file's other keys are {quoted(list(table.other_keys))}." if table.other_keys else ""
    return f"{held}.{others}"


def advice(table: Table, chosen: Mapping[str, str], role: str) -> str:
    """How to read a table that has no column for `role`, or none by the name that the user gave."""
    made = {column.title for column in table.columns if column.is_made}
    instead = " in place of your --column flags" if {*chosen.values()} - made else ""
    if flags := template_flags(table, chosen):
        return f"To read it, give {flags}{instead}."
    if "clean" not in chosen and (path := path_to_turns(table)):
        return f"To read its conversations, {'add' if instead else 'give'} {column_flags({'clean': path})}."
    found = likely_columns(table, chosen)
    if "clean" not in found:
        return "Name the prompts' column, as in --column clean=HEADER, or make them from the columns with --template."
    needed = {each: path for each, path in found.items() if each in chosen or not _is_read_anyway(path, each)}
    needed = {each: path for each, path in needed.items() if path not in made}
    filled = [column for column in table.columns if not column.is_empty()]
    parts = [column.title for column in filled if column.name in _BEFORE_A_QUESTION]
    if is_instruction := _leaf(found["clean"]) == "instruction":
        parts = [found["clean"], *(column.title for column in filled if column.name in _AFTER_AN_INSTRUCTION)]
    elif _leaf(found["clean"]) in ("input", "question"):
        parts.append(found["clean"])
    if len(parts) > 1 and "clean" not in chosen and (is_instruction or parts[-1] == found["clean"]):
        template = " ".join(f"{{{title}}}" for title in parts)
        others = {each: path for each, path in needed.items() if each != "clean"}
        return f"To read it, give {f'--template {shlex.quote(template)} {column_flags(others)}'.strip()}{instead}."
    if role not in found or not needed:
        return f"Name the one to read, as in --column {role}=HEADER."
    return f"To read it, give {column_flags(needed)}{instead}."


def is_beside_an_instruction(name: str, others: Iterable[str]) -> bool:
    """Alpaca and Dolly leave such a column blank where the instruction says it all."""
    return name in _AFTER_AN_INSTRUCTION and "instruction" in others


def path_to_turns(table: Table) -> str | None:
    """The first column, or member of one, that holds conversations and is not read as such by its header."""
    paths = available_paths(table)
    for path in paths:
        start, _, key = path.rpartition(".0.")
        if key in ("role", "from") and any(f"{start}.0.{text}" in paths for text in _TEXTS_OF_TURNS):
            return None if normalize(start) in CONVERSATIONS or _is_read_anyway(start, "clean") else start
    return None


def _is_read_anyway(path: str, role: str) -> bool:
    suggested, rank = suggested_role(path)
    return suggested == role and rank <= Rank.SYNONYM


def template_flags(table: Table, chosen: Mapping[str, str]) -> str | None:
    """For a relation, whose rows are subjects and objects, and whose wordings are under another key."""
    templates = next((value for value in table.other_keys.values() if is_template_list(value)), None)
    names = {column.name for column in table.columns}
    if not (isinstance(templates, list) and {"subject", "object"} <= names) or names & {"clean", "prompt"}:
        return None
    answer = chosen["answer"] if normalize(chosen.get("answer", "")) in names - {""} else "object"
    return f"--template {shlex.quote(templates[0].replace('{}', '{subject}'))} {column_flags({'answer': answer})}"


def likely_columns(table: Table, chosen: Mapping[str, str]) -> dict[str, str]:
    """The user's choices that can be read, and the likeliest column for each role that needs a flag."""
    found = {role: header for role, header in chosen.items() if not header or _reads(table, {role: header}, role)}
    paths = [*(column.title for column in table.columns if column.name), *available_paths(table)]

    def take(role: str, options: Iterator[str] | Sequence[str]) -> None:
        free = (path for path in options if normalize(path) not in map(normalize, found.values()))
        if role not in found and (path := next((x for x in free if _reads(table, found | {role: x}, role)), None)):
            found[role] = path

    for role, header in chosen.items():  # it may be mistyped
        take(role, get_close_matches(header, paths, n=1, cutoff=0.85) if not column_at(table, header) else [])
    found |= with_known_columns(table, found)[1]
    own = [path for path in paths if not _is_counterfactual(path) and _takes_every_item(table, path)]
    take("clean", _by_likelihood(own, "clean"))
    if "clean" not in found:
        return found
    # Two lists of equal length may be two splits, so what goes with a nested prompt lies in the same object.
    start, leaf = found["clean"].rpartition(".")[0], _leaf(found["clean"])
    start = "" if found["clean"].rpartition(".")[2].lstrip("-").isdecimal() else start  # one of a row's wordings
    near = [path for path in own if path.startswith(f"{start}.") or not start or "." not in path]
    if "correct_idx" not in found:
        take("answer", _by_likelihood(near, "answer"))

    others = [path for path in paths if _is_counterfactual(path) and _leaf(path) == leaf and ".-1" not in path]
    take("corrupted", sorted(others, key=lambda path: not path.startswith(_USUAL_COUNTERFACTUALS)))
    if start:
        take("corrupted", _by_likelihood([path for path in near if "." in path], "corrupted"))
    if answer := found.get("answer"):
        rivals = [answer.replace(_leaf(answer), name) for name in _RIVALS.get(_leaf(answer), ())]
        if other := found.get("corrupted", "").rpartition(".")[0]:
            rivals += [f"{other}.{answer.removeprefix(f'{start}.')}"] if other != start else []
        take("wrong_answer", [*rivals, *_by_likelihood([x for x in near if start and "." in x], "wrong_answer")])
    return {role: found[role] for role in ROLES if role in found}


def _leaf(path: str) -> str:
    """The last name in a path. CounterFact keeps each text under `str`."""
    names = [name for name in normalize(path).split(".") if name != "str" and not name.lstrip("-").isdecimal()]
    return names[-1] if names else ""


def _is_counterfactual(path: str) -> bool:
    parents = normalize(path).rpartition(".")[0]
    return "counterfactual" in parents or "corrupt" in parents


def _takes_every_item(table: Table, path: str) -> bool:
    """One item of a longer list may be one row of many, or one answer of several."""
    parts = path.split(".")
    numbered = [i for i, part in enumerate(parts) if i and part.lstrip("-").isdecimal()]
    lists = filter(None, (column_at(table, ".".join(parts[:i])) for i in numbered))
    return all(len(parsed(cell) or ()) <= 1 for column in lists for cell in column.cells.values())


def _by_likelihood(paths: Sequence[str], role: str) -> list[str]:
    """Where there is a `raw_input`, an `input` is only the part of it that varies."""
    more, ranks = _MORE_NAMES.get(role, []), {}
    for path in paths:
        suggested, rank = suggested_role(leaf := _leaf(path))
        if suggested == role:
            ranks[path] = -1 if leaf.startswith("raw_") else int(rank)
        elif leaf in more:
            ranks[path] = len(Rank) + more.index(leaf)
    return sorted(ranks, key=lambda path: (ranks[path], path.count(".")))


def _reads(table: Table, chosen: Mapping[str, str], role: str) -> bool:
    """Whether the first rows give text in this role. Every one needs a prompt."""
    try:
        column = column_at(with_cells_as_meant(with_path_columns(table, chosen.values()), chosen), chosen[role])
        if column is None or role == "spans":
            return column is not None
        read = column.texts if role in TEXT_ANSWERS else column.text if role in ("clean", "corrupted") else column.label
        cells = [read(row) for row in table.rows[:_TRIED_ROWS]]
    except EdgewiseError:
        return False
    is_nested = isinstance(first := column.cells.get(0), str) and isinstance(parsed(first), Mapping) and role != "clean"
    return not is_nested and (all if role == "clean" else any)(cells)
