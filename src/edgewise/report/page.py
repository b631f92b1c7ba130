"""report.html, which is one file that needs no network; and a figure outside it, in a notebook or as a file.

A page is mailed, so it names files and folders without saying where they lie on this machine.
"""

import gzip
import os
import re
import shlex
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from jinja2.utils import htmlsafe_json_dumps
from pydantic import BaseModel

from edgewise.circuits.hard import HardCircuit
from edgewise.circuits.soft import SoftCircuit
from edgewise.errors import EdgewiseError
from edgewise.progress import step
from edgewise.report.circuit import drawing_of
from edgewise.report.contents import sections
from edgewise.report.figures import ALTAIR_LOCK, Figure, Section, Table
from edgewise.report.style import CONFIG
from edgewise.report.terms import TERMS
from edgewise.report.vega import vega_script
from edgewise.store.folder import write_file
from edgewise.store.summaries import Summary
from edgewise.tasks.files.labelled import is_image_path
from edgewise.text import FURTHER, NOTICES, to_csv, visible

if TYPE_CHECKING:
    import pandas as pd


_SCRIPTS = ("elements", "controls", "hover", "saving", "explorer", "page")
_MARKED_UP = re.compile(r"(`[-\w][-\w ,=./]*`|[\w.]+->[\w.]*\w(?:<\w+>)?|(?<!\w)' [^\s']+')")
_UNTOLD = "What could not be told"

_JSON: dict[str, Any] = {"separators": (",", ":"), "allow_nan": False}
_MOST_PLAIN_BYTES = 2_000_000
"""The charts of a page that has more data are compressed, to about a third."""

FORMATS = ("pdf", "svg", "png")
T = TypeVar("T")
_PATH_KEYS = {
    "base",
    "checkpoints",
    "data",
    "floor",
    "folder",
    "model",
    "sample",
    "source",
    "task",
    "tokenizer",
    "worked",
}
_NAMED_BY_PATH = {"checkpoints", "model", "task"}
_IN_A_SENTENCE = r"""(?:^|(?<=[\s'"`(]))(?:/{}+)+/[^\s/'"`]*[^\s/'"`.,:;)]"""
_WITH_SPACES, _WITHOUT_SPACES = (re.compile(_IN_A_SENTENCE.format(letter)) for letter in ("[^/]", r"[^\s/]"))


@step("Writing the report")
def render(summary: Summary) -> str:
    paths, lines = LocalPaths(summary), summary.commands.shell if summary.commands else ()
    commands = [shlex.join(map(paths.as_argument, shlex.split(line))) for line in lines]
    summary = paths.left_out_of(summary)
    groups = summary.model_dump(mode="json", include={"model", "arguments", "analysis"})
    settings = groups.get("model", {}) | groups.get("arguments", {}) | groups.get("analysis", {})
    settings = {name: _setting_text(value) for name, value in settings.items() if value not in (None, [])}
    shown = sections(summary)
    return _page(summary.title, shown, summary, _by_section(summary, shown), settings=settings, commands=commands)


def _by_section(summary: Summary, shown: Sequence[Section]) -> dict[str, list[str]]:
    """Every sentence but the leading findings. Under "" are the notices that qualify those, and stand with them."""
    placed, names, leading = summary.placed or {}, {section.name for section in shown[1:]}, summary.leading_findings
    notes = dict(summary).get("notes", [])
    by_section: dict[str, list[str]] = {"": [], FURTHER: [], NOTICES: [], _UNTOLD: []}
    for sentence in dict.fromkeys([*summary.shown_findings, *notes]):
        if sentence not in leading:
            section = placed[sentence] if placed.get(sentence) in names else _UNTOLD if sentence in notes else FURTHER
            by_section.setdefault(section, []).append(sentence)
    for notice in summary.notices or ():
        section = placed.get(notice, "")
        by_section.setdefault(section if section in ("", *names) else NOTICES, []).append(notice)
    return by_section


def render_figure(figure: Figure) -> str:
    return _page(figure.title, [figure], None, {})


def framed(page: str) -> str:
    """A page for a notebook. The frame keeps its scripts and styles apart, and the page sets the frame's height."""
    return f'<iframe srcdoc="{escape(page)}" style="width: 100%; height: 40rem; border: 0"></iframe>'


def _page(
    title: str, shown: Sequence[Section], summary: Summary | None, told: dict[str, list[str]], **more: object
) -> str:
    figures = [section for section in shown if isinstance(section, Figure)]
    as_json = htmlsafe_json_dumps(list(map(_for_script, figures)), **_JSON)
    packed = len(as_json) > _MOST_PLAIN_BYTES and b64encode(gzip.compress(as_json.encode(), 4, mtime=0)).decode()
    names = getattr(summary, "subtask_names", None) or ()
    return _template().render(
        title=title,
        summary=summary,
        sections=shown,
        told=told,
        further=FURTHER,
        closing=(NOTICES, _UNTOLD),
        terms=TERMS,
        names=names,
        figures=as_json,
        packed=packed,
        pieces=partial(_pieces, names=names),
        rows_of=_distinct_rows,
        vega=vega_script() if figures else "",
        scripts="\n".join((files("edgewise.report") / f"browser/{name}.js").read_text("utf-8") for name in _SCRIPTS),
        **more,
    )


def spec_of(figure: Figure, *, for_paper: bool = False) -> dict[str, Any]:
    """The Vega-Lite specification. The data bypasses Altair, which would take seconds to copy and validate it."""
    # As a part of a larger chart, it is converted without the user's Altair theme and data transformer.
    as_part = {"top_level": False, "pre_transform": False, "data": None}
    with ALTAIR_LOCK:
        chart = figure.paper() if for_paper and figure.paper else figure.chart
        spec = chart.to_dict(validate=False, context=as_part)
    params = {control.name: control.start for control in figure.controls} | dict(figure.lookups)
    params["on_page"] = not for_paper
    return {
        "data": {"name": next(iter(figure.data))},
        **spec,
        "params": [{"name": name, "value": value} for name, value in params.items()],
        "datasets": dict(figure.data),
        "config": CONFIG,
    }


def _for_script(figure: Figure) -> dict[str, Any]:
    passed_on = {name: getattr(figure, name) for name in ("name", "clicks", "opens", "explorer", "selecting")}
    return passed_on | {"spec": spec_of(figure), "tables": list(figure.tables.items())}


def _setting_text(value: object) -> object:
    return ", ".join(map(str, value)) if isinstance(value, list) else value


def _pieces(sentence: str, names: Sequence[str]) -> list[tuple[str, str]]:
    """A sentence as pieces of `text`, `code` and what stays `unbroken`. Backticks in a subtask's name are text."""

    def kind_and_text(piece: str) -> tuple[str, str]:
        if not _MARKED_UP.fullmatch(piece) or any(piece in name for name in names):
            return "text", piece
        return ("code", piece.strip("`")) if piece.startswith("`") else ("unbroken", piece)

    return list(map(kind_and_text, _MARKED_UP.split(sentence)))


def _distinct_rows(table: Table) -> tuple[list[Sequence[str]], list[list[int]]]:
    """Each row that a table has at any value of its control, and the numbers of its rows at each of those values."""
    assert table.control and table.rows_at
    rows: dict[object, tuple[int, Sequence[str]]] = {}

    def number(row: Sequence[str]) -> int:
        return rows.setdefault((*row, *(getattr(cell, "colour", None) for cell in row)), (len(rows), row))[0]

    numbers = [list(map(number, table.rows_at(value))) for value in table.control.values]
    return [row for _, row in rows.values()], numbers


@cache
def _template() -> Template:
    # Autoescaping, and `tojson` inside scripts, keep names and prompts from being read as markup.
    loader = PackageLoader("edgewise.report", "browser")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = _JSON
    environment.tests["figure"] = lambda section: isinstance(section, Figure)
    return environment.get_template("page.html")


@dataclass(frozen=True, repr=False)
class Chart:
    """One of a report's charts. A notebook shows it with its controls."""

    _figure: Figure

    def __repr__(self) -> str:
        return f"<Chart: {self._figure.title}>"

    def _repr_html_(self) -> str:
        return framed(render_figure(self._figure))

    @property
    def data(self) -> "dict[str, pd.DataFrame]":
        """The plotted values, for every choice of the controls, as tables by name."""
        import pandas as pd

        return {name: pd.DataFrame(rows) for name, rows in self._figure.plotted_values().items()}

    def to_dict(self) -> dict[str, Any]:
        """The Vega-Lite specification of the chart for paper, with its data."""
        return _printable(_labelled(spec_of(self._figure, for_paper=True), self._figure))

    def save(self, path: str | Path) -> None:
        """Write the chart for paper as PDF, SVG or PNG, by the suffix of `path`."""
        path = Path(path).expanduser()
        require_format(format := path.suffix.lower().removeprefix("."))
        spec = self.to_dict()
        if format == "svg":
            write_file(path, vl_convert.vegalite_to_svg(spec).encode())
        elif format == "pdf":
            write_file(path, vl_convert.vegalite_to_pdf(spec))
        else:
            write_file(path, vl_convert.vegalite_to_png(spec, scale=3))  # about 300 dots an inch on a page


def circuit_chart(circuit: SoftCircuit | HardCircuit) -> Chart:
    with ALTAIR_LOCK:
        return Chart(drawing_of(circuit))


def require_format(format: str) -> None:
    if format not in FORMATS:
        raise EdgewiseError(f"A figure cannot be saved as {format!r}. Choose from {', '.join(FORMATS)}.")


def write_figure(figure: Figure, folder: Path, format: str) -> None:
    """Write the picture, and a CSV file for each of its datasets."""
    Chart(figure).save(folder / f"{figure.name}.{format}")
    tables = figure.plotted_values()
    for name, rows in tables.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        stem = figure.name if len(tables) == 1 else f"{figure.name}.{name}"
        write_file(folder / f"{stem}.csv", to_csv(columns, ([row.get(c) for c in columns] for row in rows)))


def _labelled(spec: dict[str, Any], figure: Figure) -> dict[str, Any]:
    """Paper has no controls, so the chart says where they stand."""
    kept = [control for control in figure.controls if not figure.paper or control.name in figure.paper_keeps]
    kept = [control for control in kept if control.values and control.name not in figure.selecting]
    label = " · ".join(f"{control.label}: {control.text_of(control.start)}" for control in kept)
    if not label:
        return spec
    if title := spec.get("title"):
        return spec | {"title": (title if isinstance(title, dict) else {"text": title}) | {"subtitle": label}}
    return spec | {"title": {"text": label, "fontWeight": "normal", "limit": 700}}


def _printable(value: Any) -> Any:
    """A copy without control characters, which would make vl-convert end the process."""
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_printable, value))
    return visible(value) if isinstance(value, str) else value


class LocalPaths:
    """The absolute paths in a summary, each with the relative one that the page shows in its place."""

    def __init__(self, summary: Summary) -> None:
        paths = set(_paths_in(summary, "", ""))
        for notice in summary.notices or ():  # such as an adapter's base model, which has no field of its own
            for found in _paths_in_sentence(notice):
                if not any(path.startswith(f"{found} ") for path in paths):
                    paths.add(found)
        places = {Path(path) for path in paths}
        self._short = {path: _short(Path(path), places) for path in paths if Path(path).name}
        longest_first = "|".join(map(re.escape, sorted(self._short, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![\w./])(?:{longest_first})(?![\w-])")

    def left_out_of(self, value: T) -> T:
        """A copy of a text, or of a record with all its texts."""
        shorten = partial(self._pattern.sub, lambda found: self._short[found[0]])
        return _with_texts(value, shorten) if self._short else value

    def as_argument(self, word: str) -> str:
        """With `./`, a folder that the reader lacks is not taken for a model on the hub."""
        return f"./{self._short[word]}" if word in self._short else word


def _paths_in(value: Any, key: str, parent: str) -> Iterator[str]:
    if isinstance(value, str):
        is_path = key in _PATH_KEYS or (key == "name" and parent in _NAMED_BY_PATH) or is_image_path(value)
        if is_path and Path(value).is_absolute():
            yield value
    elif isinstance(value, BaseModel | dict):
        for name, item in dict(value).items():
            yield from _paths_in(item, name, key)
    elif _may_hold_text(value):
        for item in value:
            yield from _paths_in(item, key, parent)


def _paths_in_sentence(sentence: str) -> list[str]:
    """A space ends a path, unless it is part of a folder that exists."""
    spaced = [path for path in _WITH_SPACES.findall(sentence) if os.path.isdir(Path(path).parent)]  # noqa: PTH112
    return [*spaced, *_WITHOUT_SPACES.findall(sentence)]


def _short(path: Path, others: set[Path]) -> str:
    """From the working directory, if it lies there and that names nobody's home. Or else its shortest distinct end."""
    here = Path.cwd()
    if here in path.parents and here not in Path.home().parents:
        return path.relative_to(here).as_posix()
    ends = (path.parts[-kept:] for kept in range(1, len(path.parts)))
    distinct = (end for end in ends if not any(other != path and other.parts[-len(end) :] == end for other in others))
    return "/".join(next(distinct, path.parts[1:]))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return value if (changed := change(value)) == value else changed
    if isinstance(value, BaseModel):
        fields = {name: _with_texts(item, change) for name, item in value if item is not None}
        return value.model_copy(update={name: x for name, x in fields.items() if x is not getattr(value, name)})
    if isinstance(value, dict):
        return {_with_texts(name, change): _with_texts(item, change) for name, item in value.items()}
    return type(value)(_with_texts(item, change) for item in value) if _may_hold_text(value) else value


def _may_hold_text(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and not isinstance(value[0], float)
