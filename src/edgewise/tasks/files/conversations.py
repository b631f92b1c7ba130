"""Rows that are conversations. The last assistant's turn is the answer, and the turns before it are the prompt.

    OpenAI      messages: turns with a role and a content, which is text or a list of text parts
    Gemini      turns with a role and parts, and perhaps a systemInstruction
    ShareGPT    conversations: turns with from and value, and perhaps a column named system
    TRL         prompt and completion; or chosen and rejected, with or without a prompt

A conversation is known by the shape of its cell, which may have been saved as text.

Gemini's turns need `--column clean=contents`. A row borrows another's conversation as its corrupted prompt, unless
`corrupted` holds one, or holds the text that replaces the user's last turn. Tool calls, images and shots are refused.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from edgewise.tasks.examples import Conversation, Turn
from edgewise.tasks.files.cells import parsed
from edgewise.tasks.files.headers import CONVERSATIONS, Rank, normalize
from edgewise.tasks.files.table import Column, Table, from_numpy, is_blank, quoted

_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
}
_TOOLS = ("tool", "function", "function_call", "function_response", "tool_call", "observation", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_READ_KEYS = ("role", "content", "from", "value", "parts", "name", "weight")
_NOT_TEXT = ("tools", "functions", "image", "images", "video", "videos", "audio", "audios")
_SYSTEM = ("system", "system_prompt", "system_instruction", "systeminstruction")
_FIRST_CELLS = 6
_LIKE_TURNS = re.compile(r"""\s*\[?\s*\{.*?["'“](role|from)["'”]\s*:""", re.DOTALL)
_BETWEEN_OBJECTS = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")
_LAYOUT = '[{"role": "user", "content": "Say hi."}, {"role": "assistant", "content": "Hi"}]'
_ONLY_TEXT = "Only text between a user and an assistant can be scored."


def with_conversations(
    table: Table, chosen: Mapping[str, str], needs_answers: bool
) -> tuple[Table, dict[str, str]] | None:
    """The table with its turns as prompts and answers, and the columns that hold those. None if it has no turns."""
    table = table if "clean" in chosen else _with_dialects_joined(table)
    if (sources := _sources(table, chosen)) is None:
        return None
    _require_only_text(table)
    reader = _Reader(sources, needs_answers and chosen.get("answer") != "", defaultdict(list))
    rows = [reader.read(row) for row in table.rows]

    start = sources.prompt or sources.reply
    assert start
    titles = {
        "clean": start.title,
        "answer": sources.reply.title if sources.reply and sources.prompt else "last assistant turn",
        "corrupted": sources.corrupted and sources.corrupted.title,
        "wrong_answer": sources.rejected.title if sources.rejected else "last corrupted turn",
    }
    made = {}
    for role, title in titles.items():
        cells = {row: read[role] for row, read in enumerate(rows) if read.get(role) is not None}
        if title and cells and (role == "clean" or chosen.get("answer") != "" or role == "corrupted"):
            made[role] = start.with_cells(cells, title)
    spent = [sources.prompt, sources.reply, sources.rejected, sources.corrupted]
    columns = [*made.values(), *(column for column in table.columns if column not in spent)]
    notes = ["The prompts are conversations, so they go through the model's chat template.", *reader.notes(table)]
    filled = {"answer": ""} | dict(chosen) | {role: column.title for role, column in made.items()}
    also_read = [*table.also_read, *([sources.system.name] if sources.system else [])]
    return replace(table, columns=columns, json_key=None, notes=[*table.notes, *notes], also_read=also_read), filled


def _with_dialects_joined(table: Table) -> Table:
    """A file that was put together from several may have each row's turns under one header or another."""
    columns = [column for column in table.columns if column.name in CONVERSATIONS and _holds_turns(column)]
    given = [(row, cell) for column in columns for row, cell in column.cells.items() if _is_given(cell)]
    if len(columns) < 2 or len(dict(given)) < len(given):
        return table
    others = [column for column in table.columns if column not in columns]
    note = f"Each row's turns are under one of {quoted([c.title for c in columns])}, which are read as one column."
    return replace(table, columns=[columns[0].with_cells(dict(given)), *others], notes=[*table.notes, note])


@dataclass(frozen=True)
class _Sources:
    """The columns that a conversation is put together from. There is a `prompt`, a `reply`, or both."""

    prompt: Column | None
    reply: Column | None
    rejected: Column | None
    corrupted: Column | None
    system: Column | None


def _sources(table: Table, chosen: Mapping[str, str]) -> _Sources | None:
    by_name = {column.name: column for column in reversed(table.columns) if not column.is_empty()}
    taken = set(map(normalize, chosen.values()))
    if "correct_idx" in chosen or not taken - {""} <= {column.name for column in table.columns}:
        return None

    def named(*names: str) -> list[Column]:
        return [by_name[name] for name in names if name in by_name and name not in taken]

    def in_role(role: str, *names: str) -> list[Column]:
        """The user's choice, or else the columns of these names, and then those whose headers suggest the role."""
        if role in chosen:
            return [by_name[name]] if (name := normalize(chosen[role])) and name in by_name else []
        known = sorted((c for c in by_name.values() if c.role == role and c.rank <= Rank.SYNONYM), key=lambda c: c.rank)
        return named(*names, *(column.name for column in known))

    prompts, replies = in_role("clean", *CONVERSATIONS), in_role("answer", "chosen", "completion")
    whole, plain = list(filter(_holds_turns, prompts)), [column for column in prompts if not _holds_turns(column)]
    if any(column.role == "clean" for column in plain) and any(
        c.role == "answer" and not _holds_turns(c) for c in replies
    ):
        return None  # a table of plain prompts and answers, which has conversations beside them
    reply = next((each for each in replies if _holds_turns(each)), next(iter(replies), None))
    if not whole and not (reply and _holds_turns(reply)):
        return None
    if len(whole) > 1 and not (reply and reply.name == "chosen") and whole[1].name in CONVERSATIONS:
        raise table.header_error(
            f"has conversations under {whole[0].title} and {whole[1].title}. Choose one, as in --column "
            f"clean={whole[0].title}."
        )
    prompt = next(iter(whole or plain), None)
    if reply and _holds_turns(reply) and not any(_speaker(x) == "assistant" for x in _items(_first_cell(reply))[:1]):
        prompt = None  # the reply's cell repeats the turns before it
    elif reply and prompt and "answer" not in chosen and _speaker(_items(_first_cell(prompt))[-1]) == "assistant":
        reply = reply if _holds_turns(reply) else None
    corrupted = in_role("corrupted", *(f"corrupted_{name}" for name in (*CONVERSATIONS, "prompt")))
    others = in_role("wrong_answer", "rejected"), corrupted, named(*_SYSTEM)
    return _Sources(prompt, reply, *(next(iter(columns), None) for columns in others))


def _first_cell(column: Column) -> object:
    return next(filter(_is_turns, column.cells.values()), None)


def _holds_turns(column: Column) -> bool:
    """One cell is enough under a header such as messages. Otherwise it takes half of the first cells."""
    if column.name in CONVERSATIONS:
        return _first_cell(column) is not None
    first = list(islice((cell for cell in column.cells.values() if not is_blank(cell)), _FIRST_CELLS))
    return 2 * sum(map(_is_turns, first)) >= len(first) > 0


def _is_turns(cell: object) -> bool:
    """A text that starts as turns do counts, so that one which is cut short is refused and not scored as it stands."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and _LIKE_TURNS.match(cell):
        return True
    return any(isinstance(item, Mapping) and item.keys() & {"role", "from"} for item in _items(cell)[:1])


def _items(cell: object) -> Sequence[Any]:
    """A cell's list of turns. One turn may stand alone, and a list may lie in an object of its own."""
    value = parsed(cell)
    if value is None and isinstance(cell, str) and _LIKE_TURNS.match(cell):  # NumPy prints an array without commas
        value = parsed(_BETWEEN_OBJECTS.sub(lambda match: match[1] or ", ", cell))
    if isinstance(value, Mapping):
        value = next((from_numpy(value[name]) for name in CONVERSATIONS if name in value), [value])
    return value if isinstance(value, list | tuple) and value else [None]


def _speaker(item: object) -> str:
    written = str(item.get("role") or item.get("from") or "").strip().lower() if isinstance(item, Mapping) else ""
    return _SPEAKERS.get(written, written)


def _is_given(value: object) -> bool:
    """Parquet gives every turn the keys of all turns, with nothing under most."""
    value = from_numpy(value)
    return value not in ([], {}, "[]", "null") and not is_blank(value)


def _require_only_text(table: Table) -> None:
    for column in (each for each in table.columns if each.name in _NOT_TEXT):
        for row in (row for row, cell in column.cells.items() if _is_given(cell)):
            raise column.error(row, f"something that belongs in its prompt. {_ONLY_TEXT} Remove the row or the column.")


@dataclass(frozen=True)
class _Reader:
    sources: _Sources
    needs_answers: bool
    remarks: dict[str, list[int]]
    """Sentences for the user, each with the rows that it is about."""

    def read(self, row: int) -> dict[str, object]:
        """The row's cell in each role."""
        sources = self.sources
        start = sources.prompt or sources.reply
        assert start
        turns = self._turns(sources.prompt, row, "user") if sources.prompt else []
        if not turns and sources.prompt:
            raise sources.prompt.blank_error(row)
        answer = sources.reply.cells.get(row) if sources.reply else None
        if sources.reply and (_is_turns(answer) or not sources.prompt):
            before, answer = self._split(row, _joined(turns, self._turns(sources.reply, row, "assistant")))
            if before[: len(turns)] != turns:
                self.remarks[f"a {start.title} that is not read, since the reply has turns of its own"].append(row)
        elif sources.reply or turns[-1]["role"] == "assistant" or self.needs_answers:
            is_open = sources.reply and turns[-1]["role"] == "user"
            before, own = (turns, None) if is_open else self._split(row, turns)
            if sources.reply and own and [own] != sources.reply.spellings(row):
                self.remarks[f"a last assistant's turn, which gives way to {sources.reply.title!r}"].append(row)
            answer = answer if sources.reply else own
        else:
            before, answer = turns, None
        if self.needs_answers and not _is_given(answer):
            raise (sources.reply or start).error(
                row,
                "no assistant's turn to take as the answer. Add one, or remove the row. If a column holds the answers, "
                "give --column answer=HEADER. To score the model's own reply in every row, give --column answer= with "
                "nothing after it.",
            )
        corrupted, its_answer = self._corrupted(row, before)
        return {
            "clean": self._prompt(start, row, before),
            "answer": answer,
            "corrupted": corrupted,
            "wrong_answer": self._rejected(row, before) if sources.rejected else its_answer,
        }

    def notes(self, table: Table) -> Iterator[str]:
        for remark, rows in self.remarks.items():
            yield f"{table.locations[rows[0]]} has {remark} ({len(set(rows)):,} of {len(table.rows):,} rows)."

    def _split(self, row: int, turns: Sequence[Turn]) -> tuple[list[Turn], str | None]:
        """The turns before the last assistant's turn, and that one's text."""
        last = max((i for i, turn in enumerate(turns) if turn["role"] == "assistant"), default=len(turns))
        if last + 1 < len(turns):
            self.remarks["turns after the assistant's last, which are not read"].append(row)
        return list(turns[:last]), turns[last]["content"] if last < len(turns) else None

    def _prompt(self, column: Column, row: int, turns: Sequence[Turn]) -> Conversation:
        if not turns or turns[-1]["role"] != "user":
            raise column.error(
                row,
                "no user's turn straight before the answer. Add one, or join the assistant's turns that follow each "
                "other into one.",
            )
        if self.sources.system and (text := _system_text(self.sources.system, row)):
            system = {"role": "system", "content": text}
            if turns[0]["role"] == "system" and turns[0]["content"] != text:
                raise self.sources.system.error(row, f"another text than the system turn of {column.title}. Keep one.")
            turns = turns if turns[0]["role"] == "system" else [system, *turns]
        return Conversation.of(turns)

    def _rejected(self, row: int, before: list[Turn]) -> object:
        column = self.sources.rejected
        assert column
        if not _is_turns(cell := column.cells.get(row)):
            return cell
        own, answer = self._split(row, _joined(before, self._turns(column, row, "assistant")))
        if own != before:
            raise column.error(
                row,
                "another conversation than the one that leads to the answer. The two must differ only in the "
                "assistant's last turn. Remove the row. For a corrupted prompt, give --column corrupted=HEADER.",
            )
        return answer

    def _corrupted(self, row: int, before: list[Turn]) -> tuple[Conversation | None, str | None]:
        """The corrupted prompt and any answer that it has. Plain text takes the place of the user's last turn."""
        column = self.sources.corrupted
        if column is None or not (turns := self._turns(column, row, "user")):
            return None, None
        if not _is_turns(column.cells[row]):
            turns = [*before[:-1], *turns]
        turns, answer = self._split(row, turns) if turns[-1]["role"] == "assistant" else (turns, None)
        return self._prompt(column, row, turns), answer

    def _turns(self, column: Column, row: int, speaker: str) -> list[Turn]:
        """Plain text is one turn of `speaker`, except in a column of conversations."""
        cell = column.cells.get(row)
        if not _is_given(cell):
            return []
        if not _is_turns(cell) and (column is self.sources.corrupted or not _holds_turns(column)):
            return [{"role": speaker, "content": column.text(row) or ""}]
        items = _items(cell)
        if not all(isinstance(item, Mapping) for item in items):
            raise column.error(row, f"{str(cell)[:60]!r}, which is not a whole list of turns. Write it as {_LAYOUT}.")
        if isinstance(whole := parsed(cell), Mapping) and whole.keys() & CONVERSATIONS:
            others = [str(key) for key, value in whole.items() if key not in CONVERSATIONS and _is_given(value)]
            if media := {*others} & {*_NOT_TEXT}:
                raise column.error(row, f"{min(media)} beside its turns. {_ONLY_TEXT} Remove the row.")
            if others:
                self.remarks[f"{quoted(others)} beside its turns, which is not read"].append(row)
        turns = [self._turn(column, row, item) for item in items]
        if str(items[-1].get("weight")) in ("0", "0.0") and turns[-1]["role"] == "assistant":
            self.remarks["a last turn of weight 0, which is the answer all the same"].append(row)
        if len(kept := [turn for turn in turns if turn["content"].strip()]) < len(turns):
            self.remarks["an empty system turn, which is left out, so the template may add its own"].append(row)
        return kept

    def _turn(self, column: Column, row: int, item: Mapping[str, Any]) -> Turn:
        role, given = _speaker(item), {key: value for key, value in item.items() if _is_given(value)}
        if role in _TOOLS or given.keys() & {"tool_calls", "function_call"}:
            raise column.error(row, f"a tool call or its result. {_ONLY_TEXT} Remove the row.")
        if role not in _SPEAKERS:
            raise column.error(row, f"a turn whose role is {role[:40]!r}. Make it system, user or assistant.")
        if media := given.keys() & _NOT_TEXT:
            raise column.error(row, f"a turn with {min(media)}. {_ONLY_TEXT} Remove the row.")
        text = _text_of(column, row, given.get("content", given.get("value", given.get("parts"))))
        if not text.strip() and role != "system":
            raise column.error(row, f"a turn of the {role} that has no text. Fill it in, or remove the row.")
        if unread := [str(key) for key in given if key not in _READ_KEYS]:
            self.remarks[f"turns whose {quoted(unread)} is not read"].append(row)
        return {"role": role, "content": text} | ({"name": str(given["name"])} if "name" in given else {})


def _joined(before: Sequence[Turn], reply: Sequence[Turn]) -> list[Turn]:
    """A reply that does not start with the assistant is the whole conversation."""
    return [*before, *reply] if not reply or reply[0]["role"] == "assistant" else list(reply)


def _system_text(column: Column, row: int) -> str | None:
    """Anthropic's and Gemini's requests may hold it in parts."""
    value = parsed(column.cells.get(row))
    parts = from_numpy(value.get("parts")) if isinstance(value, Mapping) else value
    are_parts = isinstance(parts, list | tuple) and all(isinstance(x, Mapping) and "text" in x for x in parts)
    return _text_of(column, row, parts) if are_parts else column.text(row)


def _text_of(column: Column, row: int, content: object) -> str:
    """Text parts follow each other with nothing between them, as chat templates write them."""
    content, texts = from_numpy(content), []
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            if (kind := part.get("type") or ("text" if "text" in part else next(iter(part), ""))) not in _TEXT_PARTS:
                raise column.error(row, f"a part of the type {str(kind)[:40]!r}. {_ONLY_TEXT} Remove the row.")
            part = part.get("text")
        texts.append(
            part if isinstance(part, str) and not part.strip(" ") else column.with_cells({row: part}).text(row) or ""
        )
    text = "".join(texts)
    if found := re.search(r"^<(image|video|audio)>|<(image|video|audio)>$", text):
        raise column.error(row, f"{found[0]}, which stands for a file. {_ONLY_TEXT} Remove the row.")
    return text
