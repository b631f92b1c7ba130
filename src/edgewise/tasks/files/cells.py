"""What a cell means beyond its plain text: a list of answers, an object, named spans, or an answer that lost its space.

An object's members and a list's items are read by a dotted path, in which -1 is the last item. Spans are
`subject=Mary; verb=gave`, or an object or a list. Any list or object may have been saved as text.

Accuracy accepts any answer of a list, and `prob-diff` sets all the right ones against all the wrong. Other metrics read
the first of each.

A table's answers have lost their spaces if any of them clearly starts a new word, as "Paris" does after "is". Then each
gets a space, except where none can have stood: after white space or an opening bracket, before closing punctuation,
inside a number or a formula such as "1+1=", and in scripts without spaces. To complete a word, give an `Example`.
"""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Conversation, Example, Item, Spans, TokenId, question_of, with_answers
from edgewise.tasks.files.headers import normalize
from edgewise.tasks.files.table import MAX_CHARACTERS, Column, Table, from_numpy, is_blank

# Lists need a pattern because NumPy prints an array without commas, which Python would parse as one long string.
_VALUE = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d+(?:\.\d+)?(?![\d.])"""
_ITEM = rf"(?:np\.\w+\()?(?:{_VALUE})\)?"  # NumPy's scalars print as np.str_('a')
_LIST = re.compile(rf"\[\s*(?:{_ITEM}(?:\s*,\s*|\s+|(?=\])))*\]|\((?:{_ITEM},\s*)+(?:{_ITEM})?\)")
_FIRST_ROWS, _DEEPEST = range(20), 5


def with_path_columns(table: Table, names: Iterable[str]) -> Table:
    """`table` with a new column for each name, such as metadata.subject or choices.0, that leads into its cells."""
    columns = list(table.columns)
    for name in names:
        path = normalize(name)
        parents = [column for column in table.columns if path.startswith(column.name + ".")]
        if not parents or any(column.name == path for column in columns):
            continue
        cells = {}
        for row, location in enumerate(table.locations):
            values = [value for c in parents for value in _values_at(c.cells.get(row), path[len(c.name) + 1 :])]
            if len(values) > 1:
                raise EdgewiseError(f"{location} has more than one value at {name}. Keep one.")
            if values:
                cells[row] = values[0]
        if cells:
            columns.append(parents[0].with_cells(cells, header=name.strip()))
    return replace(table, columns=columns)


def available_paths(table: Table) -> list[str]:
    """The paths to the texts inside the first rows' cells, for an error to show. A list has its first and last item."""

    def paths(path: str, value: object, depth: int) -> Iterator[str]:
        members = list(members_of(value)) if depth < _DEEPEST else []
        if members and not isinstance(parsed(value), Mapping):
            members = [members[0], ("-1", members[-1][1])][: len(members)]
        for key, member in members:
            yield from paths(f"{path}.{key}", member, depth + 1)
        if depth and not members:
            yield path

    found = (
        path for c in table.columns if c.name for row in _FIRST_ROWS for path in paths(c.title, c.cells.get(row), 0)
    )
    return list(dict.fromkeys(islice(found, 20_000)))


def unread_members(column: Column, read: Collection[str]) -> list[str]:
    """The paths to what lies beside the members of `column` that are `read`, going by its first rows."""

    def unread(path: str, spellings: set[str], value: object) -> Iterator[str]:
        members = list(members_of(value))
        for number, (key, member) in enumerate(members):
            keys = [normalize(key)] if isinstance(parsed(value), Mapping) else [key, str(number - len(members))]
            names = {f"{start}.{each}" for start in spellings for each in keys}
            if names.isdisjoint(read):
                leads_on = any(name.startswith(f"{start}.") for name in read for start in names)
                yield from unread(f"{path}.{key}", names, member) if leads_on else [f"{path}.{key}"]

    found = (path for row in _FIRST_ROWS for path in unread(column.title, {column.name}, column.cells.get(row)))
    return list(dict.fromkeys(found))


def members_of(cell: object) -> Iterator[tuple[str, object]]:
    """An object's members, or a list's items by their numbers. Any other cell has none."""
    value = parsed(cell)
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    return ((str(key), member) for key, member in items)


def parse_answer_lists(column: Column, token_ids: bool) -> Column | None:
    """`column` with real lists in place of lists that were saved as text, or None if it has no such lists.

    An answer can itself be a text such as "[1, 2]". So that is a list only if the column holds token ids, or its header
    ends in "answers", or all its items start with the space that answers have.
    """
    texts = {row: cell for row, cell in column.cells.items() if isinstance(cell, str)}
    lists = {row: items for row, text in texts.items() if (items := _parse_list(text)) is not None}
    only_lists = all(row in lists or is_blank(cell) for row, cell in column.cells.items())
    if token_ids or column.name.endswith("answers"):
        quoted = [row for row, text in texts.items() if text.lstrip().startswith(("['", '["'))]
        for row in quoted:
            if row not in lists:
                problem = f'a list that is cut short or mistyped: {texts[row][:60]!r}. Write it as [" one", " two"].'
                raise column.error(row, problem)
        are_lists = bool(lists and (only_lists or token_ids or quoted))
    else:
        answers = [answer for items in lists.values() for answer in items]
        are_lists = bool(answers) and only_lists and all(answer.startswith(" ") for answer in answers)
    return column.with_cells({**column.cells, **lists}) if are_lists else None


def _values_at(value: object, path: str) -> Iterator[object]:
    """Everything at `path` inside `value`. There can be several, since a member's name may itself hold a dot."""
    value = parsed(value)
    members = [(normalize(key), member) for key, member in members_of(value)]
    if not isinstance(value, Mapping):
        members += [(str(number - len(members)), member) for number, (_, member) in enumerate(members)]
    for name, member in members:
        if name == path:
            yield member
        elif path.startswith(name + "."):
            yield from _values_at(member, path[len(name) + 1 :])


def parsed(cell: object) -> Any:
    """A cell's list or object, even if it was saved as text."""
    if not isinstance(cell, str):
        return from_numpy(cell)
    return _parse_literal(cell.strip()) if re.match(r"\s*(\[\s*)*\{|\s*\[\s*\[", cell) else _parse_list(cell)


def _parse_list(text: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy prints it, or None if `text` is not such a list."""
    text = text.strip()
    if len(text) > MAX_CHARACTERS or not _LIST.fullmatch(text):
        return None
    written = re.findall(rf"np\.\w+\(|({_VALUE})", text)
    items = [_parse_literal(item) if item[0] in "'\"" else item for item in written if item]
    return None if None in items else items


def _parse_literal(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=str, parse_float=str)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # noqa: SIM117
        with warnings.catch_warnings(action="ignore"):  # Python warns of a backslash that escapes nothing.
            return ast.literal_eval(text)
    return None


def with_spans(items: Sequence[Item], column: Column | None) -> Sequence[Item]:
    """`items` has one for each row."""
    if column is None:
        return items
    cells = (_parsed_spans(column.cells.get(row)) for row in range(len(items)))
    return [
        replace(item, spans=Spans(_last_text(question_of(item)), cell, location)) if cell else item
        for item, cell, location in zip(items, cells, column.locations, strict=True)
    ]


def _last_text(prompt: str) -> str:
    return prompt.turns[-1]["content"] if isinstance(prompt, Conversation) else prompt


def _parsed_spans(cell: object) -> object:
    """A cell that cannot be read is returned as it is, and `Spans` refuses it if it is ever used."""
    if is_blank(cell := from_numpy(cell)):
        return None
    if isinstance(cell, Mapping):  # Parquet gives every row the names of all rows
        return {name: from_numpy(value) for name, value in cell.items() if value is not None}
    if not isinstance(cell, str):
        return cell
    cell = cell.strip()
    if cell.startswith(("{", "[")):
        try:
            return _parsed_spans(ast.literal_eval(cell))  # JSON's quotes, or those that pandas writes
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return cell
    parts = [part.partition("=") for part in cell.split(";") if part.strip()]
    spans = {name.strip(): text for name, _, text in parts}
    return spans if len(spans) == len(parts) and all(equals for _, equals, _ in parts) else cell


_PUNCTUATION = ",;:.!?"
_CLOSERS = "\"')]\N{RIGHT DOUBLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}»"
_ENDS_A_WORD = _PUNCTUATION + _CLOSERS + "%…"


def with_leading_spaces(examples: Sequence[Example]) -> list[Example]:
    """Puts back the space between a prompt and its answer, which spreadsheets trim and people leave out.

    It is decided once for a table. If any answer is clearly a new word and has no space, the answers were trimmed, and
    each gets its space back, except where its own text shows that none was there. Otherwise all are read as written.
    """
    answers = ((e.clean, text) for e in examples for text in (e.answer, e.wrong_answer, *e.accepted, *e.rejected))
    if not any(starts_a_word(prompt, text) for prompt, text in answers if text and not isinstance(text, TokenId)):
        return list(examples)
    return list(map(_spaced, examples))


def with_bare_answers_spaced(example: Example) -> Example:
    """For answers that were written apart from their prompt, and so say nothing of the space between the two."""
    if isinstance(example.answer, TokenId):
        return example
    return _spaced(with_answers(example, lambda answer: answer.lstrip(" ") if example.clean[-1].isspace() else answer))


def _spaced(example: Example) -> Example:
    return with_answers(example, lambda answer: answer if _is_attached(example.clean, answer) else " " + answer)


def _is_attached(prompt: str, answer: str) -> bool:
    """Whether no space can have been trimmed from between the two."""
    if starts_a_word(prompt, answer):
        return False
    last, first = prompt[-1], answer[0]
    if last.isspace() or first.isspace() or _is_unspaced_script(last) or _is_unspaced_script(first):
        return True
    if first in _ENDS_A_WORD and not (first in "\"'" and len(answer) > 2 and answer[-1] == first):
        return True
    if first.isdecimal() and re.search(r"\d[.,:]?$", prompt):  # the number goes on, as in "17" and "32"
        return True
    if unicodedata.category(last) in ("Ps", "Pi") or re.search(r"""(^|\s)["'$£€#@]$""", prompt):
        return True
    if unicodedata.category(last)[0] in "LMN" or re.search(r"\*\*[^*]+\*\*$", prompt):  # a word, perhaps in bold
        return False
    if last in ",;:":  # the prompt's own use of the mark decides, as in "a,b,"
        return re.search(rf"{last}[^\s\d]*{last}$", prompt) is not None
    return last not in _ENDS_A_WORD and re.search(r"\s\W+$", prompt) is None  # as in "1+1=", but not "1 + 1 ="


def _is_unspaced_script(char: str) -> bool:
    script = unicodedata.name(char, "").partition(" ")[0]
    is_wide = unicodedata.east_asian_width(char) in "WF" and unicodedata.category(char)[0] != "S"
    return script in ("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN") or (is_wide and script != "HANGUL")


def starts_a_word(prompt: str, answer: str) -> bool:
    """Whether `answer` is clearly a new word after `prompt`, although no space parts them."""
    first = answer[0]
    if not (_is_cased(first) or _is_latin(first) or first in "0123456789"):
        return False
    prompt = unicodedata.normalize("NFC", prompt)
    if _is_latin(prompt[-1]) and _is_latin(first):
        return True
    if prompt[-1].isspace():
        return False
    *earlier, word = prompt.rsplit(maxsplit=1)
    if len(word) > 1 and all(map(_is_cased, word)):
        # "is" and "42" are two words, as are two in Cyrillic or Greek. "CO" and "2" are not.
        return bool(earlier) and (word.islower() or not first.isdecimal())
    # In prose, a whole word after a number, a bracket or an abbreviation is a new one, unlike the "th" of "4th".
    if earlier and re.match(r"[^\W\d_]{3}", answer) and re.search(r"(\w[)%\"”]|^\d+|^([A-Z]\.){2,})$", word):
        return True
    return _ends_a_clause(prompt.rstrip(_CLOSERS), first)


def _ends_a_clause(prompt: str, first: str) -> bool:
    """Whether the prompt ends in the punctuation of prose, unlike that of "a,b,", "12:" or "os."."""
    text = prompt.rstrip(_PUNCTUATION)
    before, mark = text.rstrip(_CLOSERS)[-1:], prompt[-1:]
    if text == prompt or not before.isalnum() or prompt.endswith("::") or (mark == "." and not first.isupper()):
        return False
    # An earlier use of this mark shows whether a space follows it. Between digits, it must be a list such as "1, 2,".
    escaped = re.escape(mark)
    if before.isdecimal() and first.isdecimal():
        return re.search(rf"\d{escaped} \d+$", text) is not None
    if following := re.findall(rf"{escaped}(?=( |[^\W\d]|(?<!\d.)\d))", text):
        return following[-1] == " "
    return len(text.split(maxsplit=1)) > 1 or (len(text) > 1 and text.isalpha() and text.istitle())


def _is_cased(char: str) -> bool:
    """The scripts that have capitals all put spaces between their words."""
    return char.lower() != char.upper() and char.isalpha()


def _is_latin(char: str) -> bool:
    return unicodedata.name(char, "").startswith("LATIN")
