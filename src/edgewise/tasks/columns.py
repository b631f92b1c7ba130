"""Which of a table's columns holds what."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from edgewise.errors import EdgewiseError
from edgewise.tasks.tables import Table, column_name

ROLES = {
    "clean": ("prompt", "input"),
    "answer": ("target", "label", "answers"),
    "corrupted": ("corrupt", "counterfactual"),
    "wrong_answer": ("wrong_answers",),
    "subtask": (),
    "correct_idx": (),
    "incorrect_idx": (),
}
"""What a column can hold, with the other headers that mean the same."""
AS_TEXT, AS_IDS = ("answer", "wrong_answer"), ("correct_idx", "incorrect_idx")


@dataclass(frozen=True)
class Columns:
    """The keys of the columns that are read."""

    roles: Mapping[str, Hashable]
    by: Mapping[str, Hashable]
    """Those that partition the rows, by the name that the user gave."""
    unread: Sequence[str]


def column_choices(column: object) -> tuple[str, ...]:
    """The option `column`, from a mapping, a string or a list, as strings such as "answer=gold"."""
    if isinstance(column, Mapping):
        column = [f"{role}={title}" for role, title in column.items()]
    chosen: dict[str, str] = {}
    for choice in names("column", column):
        name, _, title = choice.partition("=")
        role = next((role for role, others in ROLES.items() if column_name(name) in (role, *others)), None)
        if role is None or not title.strip():
            raise EdgewiseError(
                f"--column takes NAME=HEADER, as in answer=gold, not {choice!r}. NAME is one of {', '.join(ROLES)}."
            )
        if chosen.setdefault(role, title) != title:
            raise EdgewiseError(f"--column gives {role} two headers, {chosen[role]!r} and {title!r}. Keep one.")
    if chosen.keys() & AS_TEXT and chosen.keys() & AS_IDS:
        raise EdgewiseError("--column names answers both as text and as token ids. Keep one kind.")
    return tuple(f"{role}={title}" for role, title in chosen.items())


def names(option: str, value: object) -> tuple[str, ...]:
    values = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(each, str) and each.strip() for each in values):
        raise EdgewiseError(f"--{option} takes a string that is not empty, or a list of them, not {value!r}.")
    return tuple(map(str, values))


def wanted(chosen: Mapping[str, str], by: Iterable[str]) -> set[str]:
    """Every header that could be read."""
    usual = (name for role, others in ROLES.items() for name in (role, *others))
    return {*usual, *map(column_name, (*chosen.values(), *by))}


def find_columns(table: Table, chosen: Mapping[str, str], by: Sequence[str], pooled: bool) -> Columns:
    """A `chosen` header comes first, then a role's own name, then another that means the same.

    The column subtask is not read where the rows are partitioned `by` others, or are to be `pooled`.
    """
    where = table.header or table.source
    headers = {key: column_name(title) for key, title in table.titles.items()}

    def named(name: str) -> Hashable:
        keys = [key for key, header in headers.items() if header == column_name(name)]
        if not keys:
            raise _missing(table, repr(name), "")
        if len(keys) > 1:
            raise EdgewiseError(f"{where} has more than one column named {name}. Keep one.")
        return keys[0]

    roles = {role: named(title) for role, title in chosen.items()}
    free = {header for key, header in headers.items() if key not in roles.values()}
    skipped = {*chosen, *(("subtask",) if by or pooled else ())}
    if chosen.keys() & AS_IDS:
        skipped.update(AS_TEXT)
    elif "answer" in chosen or "answer" in free:
        skipped.update(AS_IDS)
    for role, others in ROLES.items():
        found = [role] if role in free else [name for name in others if name in free]
        if role in skipped or not found:
            continue
        if len(found) > 1:
            raise _rivals(where, role, found, f"{role}={found[0]}")
        roles[role] = named(found[0])
    if "correct_idx" in roles:
        if "answer" in roles:
            text = headers[roles["answer"]]
            raise _rivals(where, "answer", [text, "correct_idx"], f"answer={text} or --column correct_idx=correct_idx")
        roles.pop("wrong_answer", None)
    else:
        roles.pop("incorrect_idx", None)

    lacking = [role for role in ("clean", "answer") if role not in roles]
    if lacking := [role for role in lacking if role != "answer" or "correct_idx" not in roles]:
        raise _missing(table, " or ".join(lacking), f" Name the one to read, as in --column {lacking[-1]}=HEADER.")
    parts = {named(name): name.strip() for name in by}
    used = {*roles.values(), *parts}
    unread = [title for key, title in table.titles.items() if key not in used and headers[key]]
    return Columns(roles, {name: key for key, name in parts.items()}, unread)


def _missing(table: Table, name: str, mend: str) -> EdgewiseError:
    found = ", ".join(repr(title[:40]) for title in list(table.titles.values())[:20]) or "nothing"
    first = " The first row must name the columns." if table.header else ""
    return EdgewiseError(f"{table.header or table.source} has no column named {name}; it holds {found}.{first}{mend}")


def _rivals(where: str, role: str, found: Sequence[str], choice: str) -> EdgewiseError:
    return EdgewiseError(
        f"{where} has the columns {' and '.join(found)}, and each could be {role}. Choose one, as in --column {choice}."
    )
