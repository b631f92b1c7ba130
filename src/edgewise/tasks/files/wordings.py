"""Prompts that are made of a row's columns by `--template`, and answers that are made of its class by `--words`.

A template is text with a column's name in braces, and with {{ or }} for a brace itself. All that stands between two
braces is that name, so nothing is evaluated. Each template gives one *wording* of the table.

- The answer gets its leading space, and each column is a named span.
- The corrupted prompt is another row's in the same wording, unless a column `corrupted_subject` stands in for
  `{subject}`.
- A row is one fact in all of its wordings, so it counts once, and never both chooses edges and tests them. In any file,
  a column `same_fact` links rows in that way.
"""

import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import MAX_SPANS, Example, Item, Spans, corrupted_of, question_of
from edgewise.tasks.files.advice import column_flags, contents, is_beside_an_instruction
from edgewise.tasks.files.headers import Rank, normalize
from edgewise.tasks.files.published import column_at, with_prompts_as_meant
from edgewise.tasks.files.table import Column, Table, is_blank, quoted
from edgewise.tasks.files.to_examples import check_is_data, check_is_no_total
from edgewise.tasks.pairing import connected_groups

SAME_FACT = "same_fact"
"""The header of a column whose equal cells mark rows as wordings of one fact. `discover` writes it."""

_LONGEST_WORD = 20
_PIECE = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+")
_CLASS_HEADERS = ("label", "labels", "class")


@dataclass(frozen=True)
class Template:
    text: str
    names: Sequence[str]
    """The column in each slot."""
    around: Sequence[str]
    """The text before each slot, and after the last."""

    @staticmethod
    def parse(text: str) -> "Template":
        names, around = [], [""]
        for piece in _PIECE.findall(text):
            if piece in ("{", "}") or (piece[0] == "{" and not piece[1:-1].strip() and piece != "{{"):
                raise EdgewiseError(
                    f"The template {text!r} has {piece} by itself. Put a column's name between braces, as in "
                    "{subject}. For a brace that is text, write it twice."
                )
            if piece[0] == "{" and piece != "{{":
                names.append(piece[1:-1].strip())
                around.append("")
            else:
                around[-1] += piece[0] if piece in ("{{", "}}") else piece
        if not names:
            raise EdgewiseError(f"The template {text!r} names no column. Put one between braces, as in {{subject}}.")
        return Template(text, names, around)

    def fill(self, values: Iterable[str]) -> tuple[str, dict[str, tuple[int, int]]]:
        """The prompt, and the characters of each slot. A column that comes again is numbered."""
        prompt, spans, seen = self.around[0], {}, Counter[str]()
        for name, value, after in zip(self.names, values, self.around[1:], strict=True):
            seen[name] += 1
            if value:
                spans[name if seen[name] == 1 else f"{name} ({seen[name]})"] = len(prompt), len(prompt) + len(value)
            prompt += value + after
        return prompt, spans

    def may_have_made(self, text: str) -> bool:
        """Whether `text` starts or ends in the template's own words, with the spaces that part them from a slot."""
        start, end = self.around[0].lstrip(), self.around[-1].rstrip()
        return bool((start and text.lstrip().startswith(start)) or (end and text.rstrip().endswith(end)))


class MadeColumn(Column):
    kind, is_made = "template", True


class WordColumn(Column):
    kind = "words"


class OtherWordColumn(WordColumn):
    is_made = True


@dataclass(frozen=True)
class Wording:
    """A table that has its prompts and answers as text."""

    table: Table
    chosen: Mapping[str, str]
    spans: Sequence[Mapping[str, tuple[int, int]]] = ()
    """For each row, where the template's columns stand in its prompt."""
    words: Sequence[str] = ()
    """Every answer, if those are the words of classes."""

    @property
    def has_bare_answers(self) -> bool:
        """Whether the answers were written apart from the prompts, so that no space can have been put before them."""
        return bool(self.spans or self.words)

    def with_spans(self, items: Sequence[Item]) -> Sequence[Item]:
        if not self.spans or len(self.spans[0]) > MAX_SPANS:
            return items
        placed = zip(items, self.spans, self.table.locations, strict=True)
        return [replace(item, spans=Spans(question_of(item), spans, location)) for item, spans, location in placed]


def columns_of(templates: Sequence[Template]) -> list[str]:
    return list(dict.fromkeys(name for template in templates for name in template.names))


def worded(plain: Wording, templates: Sequence[Template], by: Sequence[str]) -> list[Wording]:
    """One wording for each template. The columns that went into the prompts get no role unless they are asked for."""
    table, chosen = plain.table, dict(plain.chosen)
    if "clean" in chosen:
        raise EdgewiseError(
            f"--template and --column clean each give the prompts. Leave the second out, and write "
            f"{{{chosen['clean']}}} in the template."
        )
    if not table.columns:
        raise EdgewiseError(f"{table.source} has no rows. Add a row for each prompt.")
    twins = [column.name for column in table.columns if column.role == "corrupted"]
    table = with_prompts_as_meant(table, [*columns_of(templates), *twins])
    columns = {name: _named(table, name) for name in columns_of(templates)}
    optional = [name for name in columns if is_beside_an_instruction(normalize(name), map(normalize, columns))]
    for row in table.rows if table.header_location else ():
        check_is_data(table.locations[row], columns, row)
    if table.rows:
        check_is_no_total(table, next(iter(columns.values())).text(table.rows[-1]) or "")
    others = _corrupted_columns(table, chosen, columns, templates)
    if others:
        chosen.pop("corrupted", None)
    spent, asked = {c.name for c in (*columns.values(), *others.values())}, {*map(normalize, [*chosen.values(), *by])}
    unspent = [
        column
        for column in table.columns
        if column.name not in spent - asked or not column.role or column.name in ("answer", "subtask")
    ]
    notes = [*table.notes, *_notes(templates, others), *_cell_notes(table, columns, optional)]

    def values(template: Template, row: int, twins: Mapping[str, Column]) -> Iterator[str]:
        for name in template.names:
            text = (name in twins and twins[name].text(row)) or columns[name].text(row) or ""
            if not text and (name not in optional or len(template.names) == 1):
                raise columns[name].blank_error(row)
            yield text

    def wording(template: Template) -> Wording:
        filled = [template.fill(values(template, row, {})) for row in table.rows]
        made = {"clean": MadeColumn(template.text, dict(enumerate(text for text, _ in filled)), table.locations, "")}
        if changed := [name for name in template.names if name in others]:
            rows = [row for row in table.rows if any(others[name].text(row) for name in changed)]
            cells = {row: template.fill(values(template, row, others))[0] for row in rows}
            header = " with ".join(dict.fromkeys(others[name].title for name in changed))
            made["corrupted"] = MadeColumn(f"the template with {header}", cells, table.locations, "")
        own = replace(table, columns=[*unspent, *made.values()], notes=notes, also_read=[*table.also_read, *spent])
        titles = {role: column.title for role, column in made.items()}
        return replace(plain, table=own, chosen=chosen | titles, spans=[spans for _, spans in filled])

    return list(map(wording, templates))


def _named(table: Table, name: str) -> Column:
    """Headers that differ only in case or spacing are told apart by their exact spelling."""
    alike = [column for column in table.columns if column.name and column.name == normalize(name)]
    found = [column for column in alike if column.title == name] or alike
    if len(found) > 1:
        raise table.header_error(f"has more than one column named {name}. Keep one.")
    if not found:
        raise table.header_error(
            f"has no column named {name!r}, which the template asks for; it holds {contents(table)} Put a column "
            "between the braces. For a brace that is text, write it twice."
        )
    return found[0]


def _corrupted_columns(
    table: Table, chosen: Mapping[str, str], columns: Mapping[str, Column], templates: Sequence[Template]
) -> dict[str, Column]:
    """For some of the templates' columns, the one that takes its place in the corrupted prompt."""
    if is_chosen := "corrupted" in chosen:
        given = column_at(table, chosen["corrupted"])
    else:
        spellings = ("corrupted_{}", "{}_corrupted", "corrupt_{}", "counterfactual_{}")
        found = ((name, column_at(table, each.format(name))) for each in reversed(spellings) for name in columns)
        if twins := {name: column for name, column in found if column}:
            return twins
        known = (c for c in table.columns if c.role == "corrupted" and c.rank < Rank.LOOKALIKE and not c.is_empty())
        given = next((column for column in known if column not in columns.values()), None)
    if given is None:
        return {}
    prompts = [name for name, column in columns.items() if column.role == "clean" and column.rank < Rank.LOOKALIKE]
    texts = [text for row in table.rows for text in given.spellings(row)]
    are_whole = all(any(template.may_have_made(text) for template in templates) for text in texts)
    if are_whole and len(prompts) == 1:  # They only seem whole if the prompts' own cells do too.
        own = (text for row in table.rows for text in columns[prompts[0]].spellings(row))
        are_whole = not any(template.may_have_made(text) for text in own for template in templates)
    if not are_whole and (len(prompts) == 1 or (len(columns) == 1 and is_chosen)):
        return {(prompts or list(columns))[0]: given}
    are_parts = 2 * sum(text.isalnum() and len(text) < _LONGEST_WORD for text in texts) > len(texts)
    if len(templates) == 1 and (are_whole or (is_chosen and not are_parts)):
        return {}
    name = next((name for name, column in columns.items() if column.name == "subject"), next(iter(columns)))
    raise table.header_error(
        f"has corrupted prompts under {given.title}, which must be worded as the clean ones are. Give what takes the "
        f"place of {{{name}}} in a column named corrupted_{name}{', with no --column corrupted' * is_chosen}. Or "
        f"remove {'that flag' if is_chosen else given.title}, and each row borrows another's prompt."
    )


def _notes(templates: Sequence[Template], others: Mapping[str, Column]) -> Iterator[str]:
    if len(templates) > 1:
        each = "; ".join(f"{number} is {template.text!r}" for number, template in enumerate(templates, 1))
        yield f"Each row is put into every template, and counts once. Wording {each}."
    for name, column in others.items():
        yield f"In the corrupted prompt, {column.title!r} takes the place of {{{name}}}."
    for template in (each for each in templates if others and others.keys().isdisjoint(each.names)):
        yield f"No column corrupts {template.text!r}, so there each row borrows another's prompt."
    if any("\\n" in template.text for template in templates):
        yield "The template's \\n is read as a backslash and an n. For a line break, write $'…\\n…' in the shell."


def _cell_notes(table: Table, columns: Mapping[str, Column], optional: Sequence[str]) -> Iterator[str]:
    for name, column in columns.items():
        if name in optional and (count := sum(not column.text(row) for row in table.rows)):
            yield f"{count:,} of {len(table.rows):,} rows have no {column.title}, so their slot for it is left empty."
        if rows := [row for row in table.rows if (text := column.text(row) or "") != text.strip(" ")]:
            yield (
                f"{table.locations[rows[0]]} has a space around its cell under {column.title}, which goes into the "
                f"prompt ({len(rows):,} of {len(table.rows):,} rows)."
            )


def with_facts(wordings: Sequence[Sequence[Item]], table: Table) -> list[Sequence[Item]]:
    """Each wording's rows, marked so that those of one fact count once, and are held out together.

    Rows that share a prompt in any wording are one fact, so that every wording has the same clusters and blocks.
    """
    column = next((each for each in table.columns if each.name == SAME_FACT), None)
    facts = [column.label(row) if column else None for row in table.rows]
    if len(wordings) > 1:
        baselines = {next(iter(each)) for each in ({*map(corrupted_of, items)} for items in wordings) if len(each) == 1}
        prompts = (
            [*map(question_of, row), *{*map(corrupted_of, row)} - baselines] for row in zip(*wordings, strict=True)
        )
        linked = zip(prompts, facts, strict=True)
        groups = connected_groups([*(x.strip() for x in texts if x), *[(fact,)] * bool(fact)] for texts, fact in linked)
        first = {group: question_of(wordings[0][row]) for row, group in reversed(list(enumerate(groups)))}
        facts = [first[group] for group in groups]
    return [
        [replace(x, fact=fact) if fact and isinstance(x, Example) else x for x, fact in zip(items, facts, strict=True)]
        for items in wordings
    ]


def parse_words(choices: Sequence[str]) -> dict[str, str]:
    """Each class's word, from texts such as "1=True", or "1=True,0=False"."""
    words: dict[str, str] = {}
    for choice in choices:
        parts = choice.split(",")
        for part in parts if all("=" in each for each in parts) else [choice]:
            name, _, word = part.partition("=")
            if not name.strip() or not word.strip():
                raise EdgewiseError(f"--words takes CLASS=WORD, as in 1=True, not {choice!r}.")
            if words.setdefault(_class_of(name), word.rstrip()) != word.rstrip():
                raise EdgewiseError(f"--words gives the class {name.strip()} two words. Keep one.")
    return words


def _class_of(text: str) -> str:
    """pandas saves 1 as 1.0 in a column with a gap, and each format has its own spelling of true."""
    text = unicodedata.normalize("NFKC", text).strip()
    if re.fullmatch(r"[-+]?[0-9]{1,9}(\.0*)?(E\+00)?", text):
        return str(int(float(text)))
    return text.lower() if text.lower() in ("true", "false") else text


def with_words(plain: Wording, words: Mapping[str, str]) -> Wording:
    """With each class's word as the answer. Where there are two words, the other is the wrong answer."""
    table, chosen = plain.table, dict(plain.chosen)
    classes = _class_column(table, chosen)
    if classes is None:
        raise table.header_error(
            f"has no column of classes for --words; it holds {contents(table)} Name it, as in --column answer=HEADER."
        )

    def in_words(column: Column) -> Column:
        labels = {row: label for row in table.rows if (label := column.label(row))}
        for row, label in labels.items():
            if _class_of(label) not in words:
                flag = shlex.quote(f"{_class_of(label)[:40]}=WORD")
                raise column.error(row, f"the class {label[:40]!r}, which has no word. Add --words {flag}.")
        cells = {row: words[_class_of(label)] for row, label in labels.items()}
        return WordColumn(column.header, cells, column.locations, column.advice)

    made = {classes: in_words(classes)}
    wrong = column_at(table, chosen.get("wrong_answer", "wrong_answer"))
    if wrong and _holds_classes(wrong, words):
        made[wrong] = in_words(wrong)
    columns, distinct = [made.get(column, column) for column in table.columns], list(dict.fromkeys(words.values()))
    if len(distinct) == 2 and not wrong and "wrong_answer" not in chosen:
        other = {row: distinct[word == distinct[0]] for row, word in made[classes].cells.items()}
        columns.append(OtherWordColumn(header := "the other word", other, table.locations, ""))
        chosen["wrong_answer"] = header
    chosen["answer"] = classes.title
    return Wording(replace(table, columns=columns), chosen, words=tuple(word.strip() for word in distinct))


def _holds_classes(column: Column, words: Mapping[str, str]) -> bool:
    """A class may itself be a word, as True is. Then the column holds words if all of its cells are."""
    held = {text.strip() for row in column.cells for text in column.spellings(row)}
    are_classes = [_class_of(text) in words for text in held]
    return all(are_classes) or (any(are_classes) and not held <= {word.strip() for word in words.values()})


def _class_column(table: Table, chosen: Mapping[str, str]) -> Column | None:
    names = [chosen["answer"]] if "answer" in chosen else [*_CLASS_HEADERS, "answer", "target"]
    return next(filter(None, (column_at(table, name) for name in names if name)), None)


def require_no_classes(table: Table, chosen: Mapping[str, str], has_template: bool) -> None:
    """Refuses to have a language model write a class's number, unless the user has made that the prompts' next word."""
    column = _class_column(table, chosen)
    if column is None or column.name == "answer" or chosen.keys() & {"correct_idx"}:
        return
    classes = {_class_of(text) for row in table.rows for text in column.spellings(row)}
    are_numbers = all(re.fullmatch(r"-?\d", each) for each in classes) and "0" in classes
    if len(classes) < 2 or not (are_numbers or classes == {"true", "false"}):
        return
    known = [c for c in table.columns if c.role == "clean" and c.rank < Rank.LOOKALIKE]
    has_rivals = any(c.role in ("answer", "correct_idx") and c.name != column.name for c in table.columns)
    prompts = column_at(table, chosen["clean"]) if "clean" in chosen else next(iter(known), None)
    if "answer" in chosen:
        texts = [text for row in table.rows for text in prompts.spellings(row)] if prompts and not has_template else []
        if not are_numbers or 2 * sum(text.rstrip().endswith((".", "!")) for text in texts) <= len(texts):
            return
    elif column.name not in _CLASS_HEADERS or has_rivals or (not are_numbers and (prompts or has_template)):
        return
    raise _classes_error(table, column, prompts, has_template, bool(chosen))


def _classes_error(
    table: Table, column: Column, prompts: Column | None, has_template: bool, has_flags: bool
) -> EdgewiseError:
    classes = sorted({_class_of(text) for row in table.rows for text in column.spellings(row)}, reverse=True)
    is_binary = len(classes) == 2 and classes[1] in ("0", "false")
    words = ["True", "False"] if is_binary else ["WORD"] * len(classes)
    flags = " ".join(
        f"--words={c}={w}" if c[0] == "-" else f"--words {c}={w}" for c, w in zip(classes, words, strict=True)
    )
    if column.name not in _CLASS_HEADERS:
        flags += f" {column_flags({'answer': column.title})}"
    needs = "a word for each class"
    if not has_template:
        texts = (c for c in table.columns if c.name and c is not column)
        longest = max(texts, key=lambda c: sum(len(str(x)) for x in c.cells.values() if not is_blank(x)), default=None)
        name = source.title if (source := prompts or longest) else "HEADER"
        template = f"{{{name}}} {'True or false? Answer:' if is_binary else 'Class:'}"
        needs, flags = f"a template that asks for the class, and {needs}", f"--template {shlex.quote(template)} {flags}"
    return EdgewiseError(
        f"The answers under {column.title!r} are {quoted(classes[::-1])}, which may be the numbers of classes. A "
        f"language model needs {needs}, as in {flags}{' in place of your --column flags' * has_flags}. If the model "
        "should write those very answers, name their column answer."
    )
