"""Deciding which column holds the prompt, which the answer, and so on.

A column that the user named comes first, and the others go by their header's `Rank`. Two columns of equal rank that
disagree are refused. A column of lower rank that disagrees gets a note.

`stability` needs subtasks. Where no header names them, it takes the one unread column that divides the rows into large
enough groups, or the one such column with a name like `condition`. If several could, the user chooses with `--by`.

Headers match in any case, and with spaces or hyphens for underscores. One that only looks like answers, such as `gold`,
is refused until `--column answer=gold` reads it, or `--column answer=` says that there are none.
"""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import digits

from edgewise.errors import EdgewiseError
from edgewise.tasks.files.advice import advice, column_flags, contents, likely_columns, template_flags
from edgewise.tasks.files.cells import unread_members
from edgewise.tasks.files.headers import ROLES, TEXT_ANSWERS, TOKEN_ID_ANSWERS, Rank, normalize
from edgewise.tasks.files.table import MAX_CHARACTERS, Column, Table, from_numpy, place_in, quoted
from edgewise.tasks.task import MAX_SUBTASKS
from edgewise.text import and_list

Candidates = Mapping[str, Sequence[Column]]
"""For each role that the user left open, the columns whose headers suggest it."""

WITHOUT_ANSWERS = "To score every row without an answer, give --column answer= with nothing after it."

_LIKE_SUBTASKS = ("sub_task", "subtasks", "condition", "category", "group", "task", "type", "variant", "version")
_FEWEST_IN_A_GROUP = 4


@dataclass(frozen=True)
class Roles:
    columns: Mapping[str, Column]
    chosen: Collection[str]
    """The roles that the user filled with --column."""
    by: Mapping[str, Column]
    """The columns of --by, under the names that the user gave."""
    notes: Sequence[str]

    def describe(self, **descriptions: str) -> str:
        """A sentence on which column filled which role. `descriptions` are for roles with a special meaning here."""
        read = [(repr(c.title), descriptions.get(role, ROLES[role])) for role, c in self.columns.items()]
        if self.by:
            read.append((" with ".join(repr(column.title) for column in self.by.values()), "the subtask"))
        (title, role), *others = read
        kind = self.columns["clean"].kind
        return f"The {kind} {and_list([f'{title} is read as {role}', *map(' as '.join, others)])}."


def assign_roles(
    table: Table, chosen: Mapping[str, str], by: Sequence[str], one_subtask: bool, prompts_alone: bool = False
) -> Roles:
    """With `prompts_alone`, every column that gets no role has another use, even one that may hold the answers.

    An empty header for the answer says that there is none.
    """
    if not table.rows and not table.header_location:
        raise EdgewiseError(f"{table.source} has no rows. Add a row for each prompt.")
    columns = {role: _column_named(table, header, chosen, role) for role, header in chosen.items() if header}
    candidates = _candidates(table, chosen, subtasks_are_given=bool(by) or one_subtask)
    columns |= _best_columns(table, candidates, Rank.SYNONYM)
    if _missing_roles(columns):
        columns |= _best_columns(table, candidates, Rank.OTHER_TOOL, filled=columns)
    columns = _one_kind_of_answer(table, candidates, columns, chosen)
    _check_not_nested(table, columns, chosen)
    missing = _missing_roles(columns)
    if "clean" in missing or (missing and not prompts_alone and _may_have_answers(table, columns, chosen)):
        without = "" if "clean" in missing else f" {WITHOUT_ANSWERS}"
        raise _no_such_column(table, " or ".join(missing), advice(table, chosen, missing[0]) + without)

    by_names = {_column_named(table, name, chosen, "by"): name.strip() for name in by}
    used = [*columns.values(), *by_names]
    rivals = _rivals(table, candidates, columns, used)
    _check_rows(table, columns)
    _check_not_class_numbers(table, candidates, columns, rivals)
    notes = [*_rival_notes(table, candidates, columns, rivals), *(() if prompts_alone else _unread_notes(table, used))]
    notes += _other_key_notes(table, columns, chosen)
    ordered = {role: columns[role] for role in ROLES if role in columns}
    return Roles(ordered, chosen, {name: column for column, name in by_names.items()}, notes)


def dividing_column(table: Table, roles: Roles) -> str | None:
    """The header of the column that gives the subtasks of a table that names none, if it has such a column."""

    def divides(column: Column) -> bool:
        try:
            sizes = Counter(map(column.label, table.rows))
        except EdgewiseError:  # it holds objects or lists
            return False
        return None not in sizes and 1 < len(sizes) <= MAX_SUBTASKS and min(sizes.values()) >= _FEWEST_IN_A_GROUP

    spent = {"", *table.also_read, *(column.name for column in roles.columns.values())}
    unread = (each for each in table.columns if each.name not in spent and each.role in ("", "subtask"))
    able = [column for column in unread if not column.is_made and divides(column)]
    likely = [column for column in able if column.name in _LIKE_SUBTASKS] or able
    if likely[1:]:
        raise EdgewiseError(
            f"{table.source} has no column named subtask, and each of {quoted([each.title for each in likely])} could "
            f"divide its rows. Choose one, as in --by {shlex.quote(likely[0].title)}. For one circuit of all the rows, "
            "use `edgewise circuit`."
        )
    return likely[0].title if likely else None


def _candidates(table: Table, chosen: Mapping[str, str], subtasks_are_given: bool) -> Candidates:
    settled = {*chosen, "subtask"} if subtasks_are_given else set(chosen)
    if chosen.keys() & TOKEN_ID_ANSWERS:
        settled.update(TEXT_ANSWERS)
    elif "answer" in chosen:
        settled.update(TOKEN_ID_ANSWERS)
    taken = set(map(normalize, chosen.values()))
    free = [column for column in table.columns if column.name not in taken and column.role not in settled]
    return {role: [column for column in free if column.role == role] for role in ROLES}


def _best_columns(table: Table, candidates: Candidates, worst: Rank, filled: Collection[str] = ()) -> dict[str, Column]:
    # Once the answers are known to be text, no column of token ids is read, and the other way round.
    other_kind = TOKEN_ID_ANSWERS if "answer" in filled else TEXT_ANSWERS if "correct_idx" in filled else ()
    best = {}
    for role, columns in candidates.items():
        rank = min((column.rank for column in columns), default=Rank.LOOKALIKE)
        if rank <= worst and role not in (*filled, *other_kind):
            best[role] = _only_one(table, candidates, [column for column in columns if column.rank == rank])
    return best


def _column_named(table: Table, name: str, chosen: Mapping[str, str], role: str) -> Column:
    if columns := [column for column in table.columns if column.name == normalize(name)]:
        return _only_one(table, {}, columns)
    raise _no_such_column(table, repr(name), "Give --by one of those." if role == "by" else advice(table, chosen, role))


def _may_have_answers(table: Table, columns: Mapping[str, Column], chosen: Mapping[str, str]) -> bool:
    """Whether a table without a column of answers has signs of one, so that it is not just scored without them."""
    has_wrong_answers = bool(columns.keys() & {"wrong_answer", "incorrect_idx"})
    return "answer" not in chosen and (has_wrong_answers or "answer" in likely_columns(table, chosen))


def _check_not_nested(table: Table, columns: Mapping[str, Column], chosen: Mapping[str, str]) -> None:
    """A role's column must hold text. Answers may be lists of it."""
    for role, column in columns.items():
        cell = from_numpy(column.cells.get(0))
        is_list = isinstance(cell, list | tuple)
        is_object = isinstance(cell, Mapping) or (is_list and any(isinstance(x, Mapping | list) for x in cell))
        if role != "spans" and cell is not None and (is_object or (is_list and role in ("clean", "corrupted"))):
            problem = f"{'a list' if is_list else 'an object'}, where {ROLES[role]} must be text."
            raise column.error(0, f"{problem} The table holds {contents(table)} {advice(table, chosen, role)}")


def _only_one(table: Table, candidates: Candidates, columns: Sequence[Column]) -> Column:
    """The first of `columns`, which must agree in every row. Empty ones do not count."""
    first, *others = [column for column in columns if not column.is_empty()] or columns
    for other in others:
        if _difference(table, first, other):
            raise _conflict(table, candidates, first, other)
    return first


def _one_kind_of_answer(
    table: Table, candidates: Candidates, columns: Mapping[str, Column], chosen: Collection[str]
) -> dict[str, Column]:
    """`columns` with the right and wrong answers both as text, or both as token ids."""
    kept = dict(columns)
    if "correct_idx" in kept and "answer" in kept:
        if kept["answer"].rank != Rank.EXACT:
            raise _conflict(table, candidates, kept["answer"], kept["correct_idx"])
        del kept["correct_idx"]
    mismatched = "wrong_answer" if "correct_idx" in kept else "incorrect_idx"
    if mismatched in chosen and not _missing_roles(kept):
        raise EdgewiseError(
            f"--column {mismatched} does not go with the answers in {table.source}. Give the right and the wrong "
            "answers both as text, or both as token ids."
        )
    kept.pop(mismatched, None)
    return kept


def _missing_roles(filled: Collection[str]) -> list[str]:
    required = ["clean"] if "correct_idx" in filled else ["clean", "answer"]
    return [role for role in required if role not in filled]


def _check_rows(table: Table, columns: Mapping[str, Column]) -> None:
    """Making a long table's examples is slow, so a cell that is past the limit is refused before that."""
    if not table.rows:
        raise EdgewiseError(f"{table.source} has a header and no rows. Add a row for each prompt.")
    for column in columns.values():
        for row, cell in column.cells.items():
            if isinstance(cell, str) and len(cell) > MAX_CHARACTERS:
                column.text(row)  # raises the error


def _check_not_class_numbers(
    table: Table, candidates: Candidates, columns: Mapping[str, Column], rivals: Candidates
) -> None:
    """A column named label may hold the numbers of classes, so it does not outrank another that could be the answer."""
    column = columns.get("answer")
    if column is None or column.name != "label" or column not in candidates["answer"]:
        return
    if not all(len(text := each.strip()) == 1 and text.isdecimal() for r in table.rows for each in column.spellings(r)):
        return
    if rivals["answer"]:
        raise _conflict(table, candidates, column, rivals["answer"][0])


def _rivals(
    table: Table, candidates: Candidates, columns: Mapping[str, Column], used: Collection[Column]
) -> Candidates:
    """For each role, the unread columns that could have filled it, and would have given other examples."""
    kinds = (TOKEN_ID_ANSWERS, TEXT_ANSWERS) if "correct_idx" in columns else (TEXT_ANSWERS, TOKEN_ID_ANSWERS)
    rivals = {}
    for alike in ("clean",), ("corrupted",), ("subtask",), *zip(*kinds, strict=True):
        role, column = alike[0], columns.get(alike[0])
        unread = [rival for name in alike for rival in candidates[name] if rival not in used and not rival.is_empty()]
        rivals[role] = [rival for rival in unread if column is None or _difference(table, column, rival)]
    return rivals


def _rival_notes(
    table: Table, candidates: Candidates, columns: Mapping[str, Column], rivals: Candidates
) -> Iterator[str]:
    for role, unread in rivals.items():
        column = columns.get(role)
        for rival in unread:
            instead = f": {column.title!r} is. {_difference(table, column, rival)}" if column else "."
            yield (
                f"The column {rival.title!r} could be {ROLES[role]}, and is not read{instead} To read it, "
                f"give {_flags_to_read(candidates, rival)}."
            )


def _unread_notes(table: Table, used: Collection[Column]) -> Iterator[str]:
    if hidden := [column.title for column in table.hidden_columns if column in used]:
        yield f"These columns are hidden in the workbook, and are read all the same: {quoted(hidden)}."
    read, unread = {column.name for column in used}, []
    for column in table.columns:
        if any(name.startswith(f"{column.name}.") for name in read) and column not in used:
            unread += unread_members(column, read)
        elif column.name and column.name not in read:
            unread.append(column.header)
    if unread := [name for name in dict.fromkeys(unread) if normalize(name) not in table.also_read]:
        yield f"These columns are not read: {quoted(unread, most=40)}. See --column and --by."


def _other_key_notes(table: Table, columns: Mapping[str, Column], chosen: Mapping[str, str]) -> Iterator[str]:
    if table.other_keys:
        flags = template_flags(table, chosen) if columns["clean"].name == "subject" else None
        mend = f" To put each subject into a wording, give {flags} in place of your --column flags." if flags else ""
        yield f"These keys of the file are not read: {quoted(list(table.other_keys), most=40)}.{mend}"


def _difference(table: Table, first: Column, second: Column) -> str:
    """A sentence on the first row in which two columns differ, or "" if they agree."""
    for row, location in enumerate(first.locations):
        cells = first.spellings(row), second.spellings(row)
        if cells[0] != cells[1]:
            shown = (", ".join(repr(text[:40]) for text in texts[:3]) or "nothing" for texts in cells)
            return f"They differ in {place_in(table.source, location)}: {' against '.join(shown)}."
    return ""


def _flags_to_read(candidates: Candidates, column: Column) -> str:
    """Token ids come in pairs, so the flag for the right answer's ids comes with one for the wrong answer's."""
    columns = [column, *candidates["incorrect_idx"][:1]] if column.role == "correct_idx" else [column]
    return column_flags({column.role: column.title for column in columns})


def _conflict(table: Table, candidates: Candidates, first: Column, second: Column) -> EdgewiseError:
    difference = f" {_difference(table, first, second)}".rstrip()
    if first.name == second.name:
        return table.header_error(f"has more than one column named {first.name}.{difference} Keep one.")
    mend = f"Choose one, with {_flags_to_read(candidates, first)} or with {_flags_to_read(candidates, second)}."
    for label, other in (first, second), (second, first):
        texts = {text.strip() for row in table.rows for text in label.spellings(row)}
        if label.name == "label" and "0" in texts and texts <= set(digits):
            mend = (
                f"The digits look like the numbers of classes, so give {_flags_to_read(candidates, other)}. If the "
                "model should write them, name their column answer."
            )
    return table.header_error(
        f"has the columns {first.title} and {second.title}, and each could be {ROLES[first.role]}.{difference} {mend}"
    )


def _no_such_column(table: Table, name: str, mend: str) -> EdgewiseError:
    hint = " The first row must name the columns." if table.header_location else ""
    return table.header_error(f"has no column named {name}; it holds {contents(table)}{hint} {mend}")
