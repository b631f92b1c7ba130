"""Finding the table in one JSON object, or in a mapping in memory.

    {"examples": [{...}, ...]}            rows under a key
    {"prompt": [...], "answer": [...]}    lists of equal length, which are columns; their cells may be objects
    {"Oslo": {...}, "Lima": {...}}        a row under each key, which becomes its cell in the column `key`
    pandas' layouts "split" and "columns"

Whatever else the object holds is kept as the table's `other_keys`, so that it is named.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.tasks.files.headers import count_headers, is_header_row, normalize, suggested_role
from edgewise.tasks.files.table import Table, check_row_count, table_of_columns, table_of_mappings
from edgewise.text import and_list

Lists = Mapping[str, Sequence[Any]]

_SPANS = "seq_labels"
"""auto-circuit's names for the tokens of every row."""
_MOST_COLUMNS = 100


def is_row(value: object, expected: Collection[str]) -> bool:
    return isinstance(value, Mapping) and is_header_row(value, expected)


def is_template_list(value: object) -> bool:
    """Wordings with a slot for the subject, such as a relation's `prompt_templates`."""
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) and "{}" in each for each in value)


def table_of_list(source: str, rows: Sequence[Any], expected: Collection[str], advice: str) -> Table:
    check_row_count(source, len(rows))
    return table_of_mappings(source, ((f"example {n}", row) for n, row in enumerate(rows, 1)), advice, expected)


def table_of_object(
    source: str, data: Mapping[str, Any], expected: Mapping[str, str], advice: str, is_line: bool = False
) -> Table | None:
    """None if `data` is a single row, which a line of JSON Lines is likelier to be."""
    match data:
        case {"columns": list(headers), "data": list(rows)} if rows and all(isinstance(row, list) for row in rows):
            if all(len(row) == len(headers) for row in rows):
                table = table_of_columns(source, headers, list(zip(*rows, strict=True)), advice)
                return _with_other_keys(table, data, ["columns", "data", "index"])
    data = data if is_row(data, set(expected)) else _with_nested_rows(data, expected)
    if data and all(isinstance(value, Mapping) for value in data.values()):
        return _table_of_objects(source, data, expected, advice)

    lists = {key: value for key, value in data.items() if isinstance(value, list | tuple) and not _is_chat(value)}
    of_rows = [key for key, value in lists.items() if value and isinstance(value[0], Mapping)]
    if not lists or _is_one_row(data, [] if is_line else of_rows, expected):
        return None
    if len(of_rows) == 1 and _holds_the_rows(of_rows[0], lists, expected):
        return _table_under_key(source, data, of_rows[0], expected, advice)
    length = _length_of_columns(source, lists, of_rows, expected)
    columns = {key: value for key, value in lists.items() if len(value) == length}
    return _with_other_keys(table_of_columns(source, columns, list(columns.values()), advice), data, columns)


def _with_other_keys(table: Table, data: Mapping[str, Any], read: Collection[str]) -> Table:
    return replace(table, other_keys={key: value for key, value in data.items() if key not in read})


def _with_nested_rows(data: Mapping[str, Any], expected: Collection[str]) -> Mapping[str, Any]:
    """Rows or columns may lie a level down, as under data.train. Those members get their paths as their keys."""

    def are_rows(value: object) -> bool:
        return isinstance(value, list) and len(value) > 1 and is_row(value[0], expected)

    def are_columns(value: Mapping[str, Any]) -> bool:
        lengths = {len(each) if isinstance(each, list) else 0 for each in value.values()}
        has_prompts = any(suggested_role(key)[0] == "clean" for key in value)
        return has_prompts and len(value) > 1 and len(lengths) == 1 and min(lengths) > 1

    if any(map(are_rows, data.values())):
        return data
    members: dict[str, Any] = {}
    for key, value in data.items():
        has_rows = isinstance(value, Mapping) and (any(map(are_rows, value.values())) or are_columns(value))
        members |= {f"{key}.{name}": member for name, member in value.items()} if has_rows else {key: value}
    return members


def _is_chat(items: Sequence[Any]) -> bool:
    """The turns of one conversation are a cell, and not rows."""
    turns = ({"role", "content"}, {"from", "value"})
    return bool(items) and isinstance(items[0], Mapping) and any(keys <= items[0].keys() for keys in turns)


def _is_one_row(data: Mapping[str, Any], of_rows: Sequence[str], expected: Mapping[str, str]) -> bool:
    texts = [normalize(key) for key, value in data.items() if isinstance(value, str)]
    has_prompt = any(expected.get(name) == "clean" for name in texts)
    is_described = is_row(data, set(expected)) and any(name in expected for name in texts)
    has_lists = any(expected.get(normalize(key)) == "clean" and isinstance(data[key], list | tuple) for key in data)
    has_rows = any(is_row(data[key][0], expected) for key in of_rows)
    holds_objects = any(_holds_objects(value) for value in data.values())
    return not (has_lists or has_rows) and (is_described or (has_prompt and not holds_objects))


def _holds_objects(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(x, Mapping) or _holds_objects(x) for x in value[:1])


def _starts_a_path(key: str, expected: Collection[str]) -> bool:
    return any(name.startswith(normalize(key) + ".") for name in expected)


def _holds_the_rows(key: str, lists: Lists, expected: Mapping[str, str]) -> bool:
    """Whether the members of this list's objects are the columns. Otherwise the list is one column itself."""
    others = {name: value for name, value in lists.items() if name != key}
    as_long = [value for value in others.values() if len(value) == len(lists[key]) and not is_template_list(value)]
    is_one_of_many = len(as_long) > 1 and not is_row(lists[key][0], set(expected))
    named = [expected[name] for name in map(normalize, others) if name in expected and name != _SPANS]
    if is_one_of_many or any(map(_holds_objects, as_long)) or _starts_a_path(key, expected):
        return False
    return is_row(lists[key][0], expected) and not _has_own_prompts(others, expected) if named else True


def _has_own_prompts(lists: Lists, expected: Mapping[str, str]) -> bool:
    return any(expected.get(normalize(key)) == "clean" and not is_template_list(value) for key, value in lists.items())


def _table_under_key(source: str, data: Mapping[str, Any], key: str, expected: Collection[str], advice: str) -> Table:
    """Any other list that is as long as the rows is one more column."""
    rows = data[key]
    shared = {_SPANS: data[_SPANS]} if data.get(_SPANS) else {}
    beside = {
        name: value
        for name, value in data.items()
        if isinstance(value, list | tuple) and len(value) == len(rows) > 1 and not is_template_list(value)
        if name not in (key, *shared) and name not in rows[0]
    }
    joined = [
        {**shared, **row, **{name: value[i] for name, value in beside.items()}} if isinstance(row, Mapping) else row
        for i, row in enumerate(rows if shared or beside else ())
    ]
    table = replace(table_of_list(source, joined or rows, expected, advice), json_key=key)
    return _with_other_keys(table, data, [key, *shared, *beside])


def _length_of_columns(source: str, lists: Lists, of_rows: Sequence[str], expected: Mapping[str, str]) -> int:
    """That of the lists which the user or their headers name, or else of the longest."""
    chosen = [key for key in lists if _starts_a_path(key, expected)]
    named = [key for key in lists if normalize(key) in expected and key != _SPANS]
    # A header such as "questions" is only a guess at the prompts, so it yields to any that is read.
    read = [key for key in named if expected[normalize(key)] != "clean" or suggested_role(key)[0]]
    keys = list(dict.fromkeys([*chosen, *read])) or named[:1]
    if len({len(lists[key]) for key in keys}) > 1:
        lengths = and_list([f"{len(lists[key]):,} under {key!r}" for key in keys])
        raise EdgewiseError(f"{source} has columns of unequal lengths: {lengths}. Give each a cell for every row.")
    return max(len(lists[key]) for key in keys or of_rows or lists)


def _table_of_objects(source: str, data: Mapping[str, Any], expected: Collection[str], advice: str) -> Table:
    inner = dict.fromkeys(label for member in data.values() for label in member)
    has_headers = len(data) < _MOST_COLUMNS and is_header_row(data, expected) and not count_headers(inner, expected)
    if has_headers or all(str(label).isdecimal() for label in inner):  # pandas' layout "columns"
        return table_of_columns(source, data, [list(map(column.get, inner)) for column in data.values()], advice)
    is_numbered = all(key.isdecimal() for key in data)  # pandas' layout "index"
    header = "key_" if "key" in inner else "key"
    rows = [row if is_numbered else {header: key, **row} for key, row in data.items()]
    return table_of_list(source, rows, expected, advice)
