"""From a table's rows to examples. A row is a pair of prompts, unless the file is one of two published kinds.

Those are the EAP-IG library's greater-than pairs, and the tasks of BIG-Bench Hard (Suzgun et al. 2023), whose prompt
files are read here too.

Answers under `correct_idx` and `incorrect_idx` are token ids, and are scored as they are, with no shots and no chat
template. They fit only the tokenizer that they came from, so a run shows their text, and refuses ids that seem to be
another tokenizer's.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from edgewise.errors import EdgewiseError
from edgewise.tasks.builtin.completions import YEARS
from edgewise.tasks.examples import OWN_ANSWER, Conversation, Example, Item, Problem, TokenId
from edgewise.tasks.files.advice import column_flags
from edgewise.tasks.files.cells import parse_answer_lists, with_bare_answers_spaced, with_leading_spaces
from edgewise.tasks.files.headers import TEXT_ANSWERS, TOKEN_ID_ANSWERS, normalize
from edgewise.tasks.files.roles import Roles
from edgewise.tasks.files.table import Column, Table, read_unfenced
from edgewise.tasks.prompting import CONCLUDE, QA_SEPARATOR, QA_TEMPLATE, THINK, Prompting

_GREATER_THAN_NOTE = (
    "These are read as the EAP-IG library's greater-than pairs: a row's number is the year that the prompt starts "
    "from, and every later one is right. To read it as the answer, give --column answer=HEADER."
)
_BBH_NOTE = "These are read as a BIG-Bench Hard task's questions. For whole prompts, call the list `prompts`."
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\xa0\xad\u200b\u202f\u2060\ufeff]")
_LIKE_A_LIST = "a cell that looks like a list"
_TYPOS: dict[str, Callable[[str], object]] = {
    "a no-break space, or an invisible or control character": _INVISIBLE.search,
    "accents apart from their letters (not Unicode's NFC)": lambda text: not unicodedata.is_normalized("NFC", text),
    "a cell with a space before its double quotes": re.compile(r'(?m)^ +".*"$').search,
    _LIKE_A_LIST: re.compile(r"""(?m)^\[(['"].*['"]|\d+(, \d+)+)\]$""").search,
    "a conversation's turns in a column of plain text": re.compile(r"""(?m)^\[\s*\{\s*["'](role|from)["']""").search,
    "a spreadsheet's error in place of a cell": re.compile(r"(?m)^#(NAME\?|(REF|VALUE|DIV/0|NUM)!|N/A)$").search,
}


class Examples(NamedTuple):
    items: Sequence[Item]
    """One for each row."""
    notes: Sequence[str]
    """How the rows were read. The first says which column filled which role."""
    last_notes: Iterable[str] = ()  # shown after those on columns and subtasks
    prompting: Prompting = Prompting()
    metric: str = "kl"


def read_examples(table: Table, roles: Roles, lends_prompts: bool = True, bare_answers: bool = False) -> Examples:
    """`lends_prompts` is whether a row without a corrupted prompt will take another row's prompt for it.

    `bare_answers` were written apart from their prompts, as those of a template are.
    """
    if is_bbh(table, roles.columns):
        written = [_example(table, roles.columns, row) for row in table.rows]
        if blank := [row for row in table.rows if not written[row].has_answer]:
            raise roles.columns["answer"].blank_error(blank[0])
        problems, prompting = as_problems(written)
        notes = [roles.describe(clean="the question"), *table.notes]
        return Examples(problems, notes, [*typo_notes(table, written), _BBH_NOTE], prompting)

    columns, list_notes = dict(roles.columns), []
    for role in (*TEXT_ANSWERS, *TOKEN_ID_ANSWERS):
        if role in columns and (lists := parse_answer_lists(columns[role], token_ids=role in TOKEN_ID_ANSWERS)):
            columns[role] = lists
            list_notes.append(f"The cells under {lists.title!r} are read as lists of answers.")

    if years := _greater_than(table, columns, roles):
        description = roles.describe(answer="the starting year", correct_idx="the starting year")
        return Examples(years, [description, _GREATER_THAN_NOTE, *table.notes], metric="prob-diff")
    if "correct_idx" in columns and "incorrect_idx" not in columns and "correct_idx" not in roles.chosen:
        title = columns["correct_idx"].title
        raise table.header_error(
            f"has {title} and no incorrect_idx, so it may not hold token ids. If it does, give "
            f"{column_flags({'correct_idx': title})}; if it holds the answers' text, {column_flags({'answer': title})}."
        )
    written = [_example(table, columns, row) for row in table.rows]
    if written[-1].corrupted is None:
        check_is_no_total(table, written[-1].clean)
    if isinstance(written[0].clean, Conversation):
        examples = written  # the chat template decides what goes before a reply
    elif bare_answers:
        examples = written = list(map(with_bare_answers_spaced, written))
    else:
        examples = with_leading_spaces(written)
    pair_notes = _pair_notes(table, columns, written, examples, lends_prompts)
    notes = [roles.describe(), *pair_notes, *table.notes, *list_notes]
    return Examples(examples, notes, typo_notes(table, written))


def _example(table: Table, columns: Mapping[str, Column], row: int) -> Example:
    if table.header_location:
        check_is_data(table.locations[row], columns, row)
    clean, corrupted = (columns[role].text(row) if role in columns else None for role in ("clean", "corrupted"))
    if clean is None:
        raise columns["clean"].blank_error(row)
    read, answer_roles = (_token_id, TOKEN_ID_ANSWERS) if "correct_idx" in columns else (Column.texts, TEXT_ANSWERS)
    right, wrong = (read(columns[role], row) if role in columns else () for role in answer_roles)
    if not right:
        return Example(clean, OWN_ANSWER, corrupted=corrupted)
    example = Example(clean, right[0], corrupted=corrupted, wrong_answer=next(iter(wrong), None))
    return replace(example, accepted=right, rejected=wrong) if len(right) > 1 or len(wrong) > 1 else example


def _token_id(column: Column, row: int) -> tuple[str, ...]:
    text = ", ".join(column.spellings(row)).strip()
    if not text:
        raise column.blank_error(row)
    number = re.fullmatch(r"([0-9]{1,12})(\.0*)?", text)
    if not number:
        raise EdgewiseError(
            f"{column.locations[row]} has {text[:40]!r} under {column.title}, which must hold one token's id: a whole "
            "number, 0 or more. For answers as text, give --column answer=HEADER."
        )
    return (TokenId.of(int(number[1])),)


def check_is_no_total(table: Table, last_prompt: str) -> None:
    if normalize(last_prompt[:20]).rstrip(":") in ("total", "grand_total"):
        raise EdgewiseError(
            f"{table.locations[-1]} looks like a spreadsheet's total. Remove it, or move it up if it is a prompt."
        )


def check_is_data(location: str, columns: Mapping[str, Column], row: int) -> None:
    """Refuses a spreadsheet's row whose cells hold layout rather than data."""
    cells = {role: str(column.cells.get(row)) for role, column in columns.items()}
    if all(normalize(cell[:200]) == columns[role].name for role, cell in cells.items()):
        raise EdgewiseError(f"{location} repeats the header. Remove the row.")
    if all(re.fullmatch(r" *:?-{3,}:? *", cell) for cell in cells.values()):
        raise EdgewiseError(f"{location} is a rule of dashes, as in a Markdown table. Remove the row.")
    # Where only some separators are followed by a space, that space cannot be told from one in the text.
    padding = {"clean": (" ",), "corrupted": (" ",), "answer": ("  ", ' "'), "wrong_answer": ("  ", ' "')}
    for role, column in columns.items():
        if column.header.startswith(" ") and cells[role].startswith(padding.get(role, ())):
            raise EdgewiseError(
                f"{location} has a space after the separator before {column.title}, as the header does. Spaces count "
                "as text, so remove those that only follow a separator, in the header too."
            )


def _greater_than(table: Table, columns: Mapping[str, Column], roles: Roles) -> list[Example] | None:
    """The examples of an EAP-IG greater-than file, whose label is the 32 of "from 1732 to 17". None for other files."""
    role = "correct_idx" if "correct_idx" in columns else "answer"
    if columns.keys() - {"subtask", "spans"} != {"clean", "corrupted", role} or role in roles.chosen:
        return None
    if columns[role].name not in ("label", "correct_idx"):
        return None
    examples = []
    for row in table.rows:
        clean, corrupted = columns["clean"].text(row) or "", columns["corrupted"].text(row) or ""
        start, century = (columns[role].label(row) or "").zfill(2), clean[-2:]
        if not (century.isdecimal() and start in YEARS[:-1] and century + start in clean):
            return None
        if not (corrupted.endswith(century) and f"{century}01" in corrupted):
            return None
        rest, later = YEARS[: int(start) + 1], YEARS[int(start) + 1 :]
        example = Example(clean, later[0], corrupted=corrupted, wrong_answer=start, accepted=later, rejected=rest)
        examples.append(example)
    return examples


def typo_notes(table: Table, examples: Sequence[Example]) -> Iterator[str]:
    """On text that is probably a mistake, or that tokenises differently from how it looks."""

    def plain(prompt: str) -> str:
        return "\n".join(turn["content"] for turn in prompt.turns) if isinstance(prompt, Conversation) else prompt

    texts = ["\n".join((plain(e.clean), e.answer, plain(e.corrupted or ""), e.wrong_answer or "")) for e in examples]
    for typo, is_in in _TYPOS.items():
        if rows := [location for location, text in zip(table.locations, texts, strict=True) if is_in(text)]:
            fix = ' For lists of answers, end their header in "answers".' if typo == _LIKE_A_LIST else ""
            yield f"{rows[0]} has {typo}, which is read as written ({len(rows):,} of {len(examples):,} rows).{fix}"


def _pair_notes(
    table: Table,
    columns: Mapping[str, Column],
    written: Sequence[Example],
    examples: Sequence[Example],
    lends_prompts: bool,
) -> Iterator[str]:
    """`written` has the rows as they are in the table, and `examples` has them with their answers' spaces put back."""

    def rows(count: int) -> str:
        return f"{count:,} of {len(examples):,} rows"

    if count := sum(before != after for before, after in zip(written, examples, strict=True)):
        yield f"The answers were trimmed, so a space was put between the prompt and its answer in {rows(count)}."
    is_padded = table.header_location and "answer" in columns and columns["answer"].header.startswith(" ")
    if is_padded and (count := sum(e.answer.startswith(" ") for e in written)):
        yield f"The space after the separator is read as the start of the answer in {rows(count)}."
    if lends_prompts and "corrupted" in columns and (count := sum(e.corrupted is None for e in examples)):
        yield f"{rows(count)} have no corrupted prompt, and borrow another row's prompt."
    if "wrong_answer" in columns and (count := sum(e.wrong_answer is None for e in examples)):
        yield f"{rows(count)} have no wrong answer."
    if count := sum(e.clean.endswith(" ") for e in examples):
        yield f"In {rows(count)} the prompt ends in a space, which most tokenizers keep apart from the answer's word."
    if count := sum(e.answer.strip() != "" and e.answer[-1] in " \t" for e in examples):
        yield f"In {rows(count)} the answer ends in a space, which is scored as part of it."
    if count := sum(bool(e.accepted) for e in examples):
        yield (
            f"{rows(count)} have several right or wrong answers. prob-diff sets them all against each other; the "
            "other metrics read only the first of each."
        )


_LAYOUT = Prompting(template=QA_TEMPLATE, separator=QA_SEPARATOR)
_WORKED = re.compile(
    rf"\s*(?P<question>\S.*?)\s*\nA: *{re.escape(THINK)} *(?P<reasoning>\s*\S.*?) *"
    rf"{CONCLUDE} +(?P<answer>[^\n]+?)\.?\s*",
    re.DOTALL,
)


def is_bbh(table: Table, columns: Mapping[str, Column]) -> bool:
    """Whether the file is `{"examples": [{"input", "target"}]}`, whose inputs are questions rather than prompts."""
    has_no_pairs = {"answer"} <= columns.keys() <= {"clean", "answer", "subtask", "spans"}
    return table.json_key == "examples" and has_no_pairs and columns["clean"].name == "input"


def as_problems(examples: Sequence[Example]) -> tuple[list[Problem], Prompting]:
    if several := next((example for example in examples if example.accepted), None):
        raise EdgewiseError(
            f"A BIG-Bench Hard example has one target, and {several.clean[:60]!r} has several. Keep the first."
        )
    problems = [Problem(example.clean, example.answer.strip() or example.answer) for example in examples]
    answers = sorted({problem.answer for problem in problems})
    choices = tuple(answers) if len(answers) == 2 and all(answer.isalpha() for answer in answers) else ()
    return problems, replace(_LAYOUT, style="few-shot", choices=choices)


def read_worked(path: str | Path) -> Prompting:
    """A chain-of-thought prompt file: its instruction and its worked examples, without its canary."""
    lines = read_unfenced(Path(path)).split("\n")
    text = "\n".join(line.rstrip() for line in lines if "canary guid" not in line.lower())
    text = text.replace(THINK.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}"), THINK)
    head, *blocks = re.split(r"^Q:", text, flags=re.MULTILINE)
    layout = f'"Q: <question>", then on a new line "A: {THINK} <reasoning> {CONCLUDE} <answer>."'
    if not blocks:
        raise EdgewiseError(f"{path} has no worked examples. Write each as {layout}")
    worked = []
    for number, block in enumerate(blocks, 1):
        match = _WORKED.fullmatch(block)
        if not match or block.count(THINK) > 1:
            hint = " It holds no-break spaces: make them plain ones." if "\xa0" in block else ""
            raise EdgewiseError(f"{path}, worked example {number} must have the form {layout}{hint}")
        worked.append(Problem(match["question"], match["answer"], reasoning=match["reasoning"]))
    instruction = re.split(r"^-{3,}$", head, flags=re.MULTILINE)[-1].strip()
    return replace(_LAYOUT, instruction=instruction, style="chain-of-thought", worked=worked)
