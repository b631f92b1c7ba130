"""Published data sets whose cells stand for other text than they hold.

    CounterFact          a prompt with {} in place of the row's subject
    CausalGym            a prompt as a list of its spans
    MIB, MMLU            an answer as its place among the row's choices
    BIG-bench            answers with scores, and a prompt whose prefixes are the file's other keys

Each is known by the shape of its cells, so it is read alike in every format, and under any path. A note says what was
done.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from edgewise.tasks.files.cells import members_of, parsed, with_path_columns
from edgewise.tasks.files.headers import TEXT_ANSWERS, Rank, normalize
from edgewise.tasks.files.table import Column, Table, is_blank, spellings


class Reading(NamedTuple):
    """A column's cells as they are meant."""

    cells: Mapping[int, object]
    note: str
    also_read: str = ""
    """The name of another column that went into them."""


_PROMPTS = ("clean", "corrupted")
_EDIT = {"clean": "prompt", "answer": "target_true.str", "wrong_answer": "target_new.str"}
_PAIR = {"clean": "input.raw_input", "answer": "input.raw_output"}
_KNOWN = [
    {role: f"requested_rewrite.{path}" for role, path in _EDIT.items()},
    {"clean": "base", "answer": "base_label", "corrupted": "src", "wrong_answer": "src_label"},
    _PAIR | {"corrupted": "counterfactual_inputs.0.raw_input", "wrong_answer": "counterfactual_inputs.0.raw_output"},
    _PAIR,
    {"clean": "raw_input", "answer": "raw_output"},
]
"""The columns of CounterFact, of CausalGym and of MIB's causal variable track, which need no flags."""
_SLOT = re.compile(r"\{\}|%s")
_SLOT_FOR_A_WORD = re.compile(r"(\{\}|%s)('s)? [^\W\d]")
_START_OF_TEXT = "<|endoftext|>"
_BIG_BENCH = {
    "task_prefix": "",
    "example_input_prefix": "\nQ: ",
    "choice_prefix": "\n  choice: ",
    "example_output_prefix": "\nA: ",
    "append_choices_to_input": True,
}
"""The keys that shape a prompt, with BIG-bench's defaults."""


def with_layout(table: Table, chosen: Mapping[str, str]) -> tuple[Table, dict[str, str]]:
    """The table with its cells as they are meant, and `chosen` with the columns that its layout adds."""
    table, filled = _with_scored_answers(*with_known_columns(table, chosen))
    return with_cells_as_meant(table, filled), filled


def column_at(table: Table, path: str) -> Column | None:
    return next((each for each in with_path_columns(table, [path]).columns if each.name == normalize(path)), None)


def _fills(table: Table, role: str) -> bool:
    return any(column.role == role and column.rank < Rank.LOOKALIKE for column in table.columns)


def with_known_columns(table: Table, chosen: Mapping[str, str]) -> tuple[Table, dict[str, str]]:
    """Only for a table that no header gives answers, and whose user has chosen no other prompt or answer."""
    for paths in [] if _fills(table, "answer") or _fills(table, "correct_idx") or "correct_idx" in chosen else _KNOWN:
        agrees = all(normalize(chosen.get(role) or paths[role]) == paths[role] for role in ("clean", "answer"))
        has_prompts = any(column.name in ("clean", "prompt") for column in table.columns) and "clean" not in chosen
        if agrees and not has_prompts and all(column_at(table, path) for path in paths.values()):
            # The wrong answer is the corrupted prompt's, so it goes with neither another such prompt nor no answers.
            is_changed = chosen.get("answer") == "" or ("corrupted" in chosen and "corrupted" in paths)
            added = {role: path for role, path in paths.items() if not (role == "wrong_answer" and is_changed)}
            return with_path_columns(table, added.values()), added | dict(chosen)
    return table, dict(chosen)


def with_cells_as_meant(table: Table, chosen: Mapping[str, str]) -> Table:
    named = {normalize(header): role for role, header in chosen.items() if header}

    def role_of(column: Column) -> str | None:
        if column.kind != "column":
            return "made" if column.kind == "template" else None
        is_known = column.rank < Rank.LOOKALIKE and column.role not in chosen
        return named.get(column.name) or (column.role if is_known else None)

    table = with_prompts_as_meant(table, [column.name for column in table.columns if role_of(column) in _PROMPTS])
    prompts = next((column for column in table.columns if role_of(column) in ("clean", "made")), None)
    answers = [column.name for column in table.columns if role_of(column) in TEXT_ANSWERS]
    return _changed(table, answers, lambda table, column: _chosen_by_place(table, column, prompts))


def with_prompts_as_meant(table: Table, headers: Iterable[str]) -> Table:
    """For the columns that hold prompts, or that a template makes them of."""
    names = set(map(normalize, headers))
    return _changed(_changed(table, names, _joined_spans), names, _with_subject)


def _changed(table: Table, names: Collection[str], read: Callable[[Table, Column], Reading | None]) -> Table:
    found = {each: reading for each in table.columns if each.name in names and (reading := read(table, each))}
    return replace(
        table,
        columns=[each.with_cells(found[each].cells) if each in found else each for each in table.columns],
        notes=[*table.notes, *(reading.note for reading in found.values())],
        also_read=[*table.also_read, *(reading.also_read for reading in found.values())],
    )


def _beside(table: Table, column: Column, *names: str) -> Column | None:
    """The first of `names` that is a member of the same object as `column`."""
    parent = column.title[: column.title.rfind(".") + 1]
    return next(filter(None, (column_at(table, parent + name) for name in names)), None)


def _filled_cells(column: Column) -> dict[int, object]:
    return {row: cell for row, cell in column.cells.items() if not is_blank(cell)}


def _joined_spans(table: Table, column: Column) -> Reading | None:
    """Spans bring their own spaces, which tells them from a list of words or of whole prompts."""
    lists = {}
    for row, cell in _filled_cells(column).items():
        is_text = isinstance(cell, str) and column.name not in ("base", "src")
        spans = None if is_text else parsed(cell)
        if not isinstance(spans, list | tuple) or not all(isinstance(span, str) for span in spans):
            return None
        lists[row] = [span for span in spans if span]
    texts = {row: spans[spans[:1] == [_START_OF_TEXT] :] for row, spans in lists.items()}
    later = [span for spans in texts.values() for span in spans[1:]]
    if 2 * sum(span[0] == " " for span in later) <= len(later) or all(x[0][0] == " " for x in lists.values() if x):
        return None
    start = f" The {_START_OF_TEXT} that starts them gives way to the model's own BOS." if texts != lists else ""
    note = f"The lists under {column.title!r} are read as the spans of a prompt, and joined.{start}"
    return Reading({row: "".join(spans) for row, spans in texts.items()}, note)


def _with_subject(table: Table, column: Column) -> Reading | None:
    cells = _filled_cells(column)
    if not cells or not all(isinstance(cell, str) and len(_SLOT.findall(cell)) == 1 for cell in cells.values()):
        return None
    subjects = _beside(table, column, "subject", "entity")
    if subjects is None:
        if not all(_SLOT_FOR_A_WORD.search(str(cell)) for cell in cells.values()):
            return None
        advice = "If it stands for a word, write whole prompts, or make them from the columns with --template."
        return Reading(cells, f"Each prompt under {column.title!r} has {{}} or %s, which is read as written. {advice}")
    filled = {}
    for row, cell in cells.items():
        if (subject := subjects.text(row)) is None:
            raise subjects.blank_error(row)
        filled[row] = subject.join(_SLOT.split(str(cell)))
    note = f"The slot in each prompt under {column.title!r} is filled with the row's {subjects.title!r}."
    return Reading(filled, note, subjects.name)


def _chosen_by_place(table: Table, column: Column, prompts: Column | None) -> Reading | None:
    """A number may be the answer itself, if the prompt lists the choices or the choices are numbers."""
    places = {row: ",".join(spellings(cell)).strip() for row, cell in _filled_cells(column).items()}
    if not places or not all(re.fullmatch(r"-?[0-9]{1,2}", place) for place in places.values()):
        return None
    is_key = column.name.replace("_", "").endswith("answerkey")
    choices = _beside(table, column, *(["choices.label"] if is_key else []), "choices", "options", "endings")
    if choices is None or choices.name == column.name or column.name.startswith(f"{choices.name}."):
        return None
    listed = {row: parsed(choices.cells.get(row)) for row in places}
    if not all(isinstance(items, list | tuple) for items in listed.values()):
        return None
    if not is_key:
        shown = {row: "".join(prompts.spellings(row)) if prompts else "" for row in places}
        are_shown = all(item.strip() in shown[row] for row in places for item in spellings(listed[row]))
        are_items = all(place in map(str.strip, spellings(listed[row])) for row, place in places.items())
        if are_shown and not are_items and not all(place in shown[row] for row, place in places.items()):
            note = (
                f"The numbers under {column.title!r} are the answers as written, though the prompts do not number the "
                f"{choices.title}. For letters, give --words 0=A --words 1=B and so on."
            )
            return Reading(column.cells, note)
        if are_shown or are_items:
            return None
        if "0" not in places.values():
            raise column.error(
                next(iter(places)),
                f"a number, which may count the items of {choices.title} from 0 or from 1. Put the answers' text in a "
                "column named answer.",
            )
    for row, place in places.items():
        if not 0 <= int(place) < len(listed[row]):
            raise column.error(row, f"{place}, which is no place in {choices.title}, counting from 0. Mend the row.")
    note = f"The numbers under {column.title!r} are read as places in {choices.title!r}, counting from 0."
    return Reading({row: listed[row][int(place)] for row, place in places.items()}, note, choices.name)


def _with_scored_answers(table: Table, chosen: dict[str, str]) -> tuple[Table, dict[str, str]]:
    """The choices with the highest score are a row's answers, and the others are its wrong answers."""
    column = next((each for each in table.columns if each.name == "target_scores"), None)
    is_wanted = normalize(chosen["answer"]) == "target_scores" if "answer" in chosen else not _fills(table, "answer")
    if column is None or not is_wanted:
        return table, chosen
    scores = {row: _scores(column, row) for row in table.rows}
    space = ""
    if table.json_key == "examples" and "clean" not in chosen:
        table, space = _with_big_bench_prompts(table, scores)
    right = {row: [space + x for x in own if own[x] == max(own.values())] for row, own in scores.items()}
    wrong = {row: [space + x for x in own if own[x] < max(own.values())] for row, own in scores.items()}
    rivals = column.with_cells(wrong, f"the rest of {column.title}")
    columns = [column.with_cells(right) if each is column else each for each in table.columns]
    note = f"Under {column.title!r}, the choices with the highest score are read as the answers."
    table = replace(table, columns=[*columns, rivals], notes=[*table.notes, note])
    return table, {"answer": column.title, "wrong_answer": rivals.title} | chosen


def _scores(column: Column, row: int) -> dict[str, float]:
    """Parquet gives every row the choices of all rows, with no score for those that are not its own."""
    cell = parsed(column.cells.get(row))
    given = {choice: "".join(spellings(score)) for choice, score in members_of(cell) if not is_blank(score)}
    if not (isinstance(cell, Mapping) and given and all(re.fullmatch(r"-?\d+(\.\d+)?", x) for x in given.values())):
        raise column.error(row, 'no choices with scores. Write them as in {"yes": 1, "no": 0}.')
    scores = {choice: float(score) for choice, score in given.items()}
    if len(set(scores.values())) == 1 and (len(scores) > 1 or max(scores.values()) <= 0):
        raise column.error(row, "the same score for every choice. Score the right one higher, or remove the row.")
    return scores


def _with_big_bench_prompts(table: Table, scores: Mapping[int, Mapping[str, float]]) -> tuple[Table, str]:
    """Also gives the space that an answer starts with. The choices are sorted, since files put the right one first."""
    inputs = next((column for column in table.columns if column.name == "input"), None)
    if inputs is None:
        return table, ""
    start, before, choice, end, lists_choices = (table.other_keys.get(k, value) for k, value in _BIG_BENCH.items())
    prompts = {}
    for row, own in scores.items():
        choices = "".join(f"{choice}{each}" for each in sorted(own)) if lists_choices else ""
        if question := inputs.text(row):
            prompts[row] = f"{start or ''}{before or ''}{question}{choices}{end or ''}".lstrip("\n").rstrip(" ")
    note = "The prompts are laid out as in BIG-bench, with the file's prefixes" + ", and sorted choices" * bool(
        lists_choices
    )
    return replace(
        table,
        columns=[column.with_cells(prompts) if column is inputs else column for column in table.columns],
        notes=[*table.notes, f"{note}. For the inputs alone, give --column clean=input."],
        other_keys={key: value for key, value in table.other_keys.items() if key not in _BIG_BENCH},
    ), " " * str(end).endswith(" ")
