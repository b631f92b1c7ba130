"""report.html: one file that needs no network."""

import re
import shlex
from collections.abc import Sequence
from functools import cache, partial
from html import escape
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from edgewise.report.contents import Section, sections
from edgewise.report.figures import Figure
from edgewise.report.local_paths import LocalPaths
from edgewise.report.tables import Table
from edgewise.report.terms import Glossary
from edgewise.store.summaries import Summary

_SCRIPTS = ("elements", "controls", "hover", "saving", "explorer", "page")
_MARKED_UP = re.compile(r"(`[-\w][-\w ,=./]*`|[\w.]+->[\w.]*\w(?:<\w+>)?)")


class Invocation(NamedTuple):
    """The shell `commands` that repeat a result, or else the names of the `objects` that only Python can give."""

    commands: Sequence[str] = ()
    objects: Sequence[str] = ()


def render(summary: Summary, invocation: Invocation | None = None) -> str:
    paths = LocalPaths(summary)
    summary = paths.left_out_of(summary)
    if invocation:
        commands = [shlex.join(map(paths.as_argument, shlex.split(command))) for command in invocation.commands]
        invocation = invocation._replace(commands=commands)
    groups = summary.model_dump(mode="json", include={"model", "arguments", "analysis"})
    settings = groups.get("model", {}) | groups.get("arguments", {}) | groups.get("analysis", {})
    settings = {name: _setting_text(value) for name, value in settings.items() if value not in (None, [])}
    return _page(summary.title, sections(summary), summary, settings=settings, invocation=invocation)


def render_figure(figure: Figure) -> str:
    return _page(figure.title, [figure], None)


def framed(page: str) -> str:
    """A page for a notebook. The frame keeps its scripts and styles apart, and the page sets the frame's height."""
    return f'<iframe srcdoc="{escape(page)}" style="width: 100%; height: 40rem; border: 0"></iframe>'


def _page(title: str, shown: Sequence[Section], summary: Summary | None, **more: object) -> str:
    figures = [section for section in shown if isinstance(section, Figure)]
    return _template().render(
        title=title,
        summary=summary,
        sections=shown,
        figures=list(map(_for_script, figures)),
        glossary=Glossary(summary),
        pieces=partial(_pieces, names=getattr(summary, "subtask_names", None) or ()),
        rows_of=_distinct_rows,
        vega=_vega() if figures else "",
        scripts="\n".join((files("edgewise.report") / f"scripts/{name}.js").read_text("utf-8") for name in _SCRIPTS),
        **more,
    )


def _for_script(figure: Figure) -> dict[str, Any]:
    return {"name": figure.name, "spec": figure.spec(), "clicks": figure.clicks, "explorer": figure.explorer}


def _setting_text(value: object) -> object:
    return ", ".join(map(str, value)) if isinstance(value, list) else value


def _pieces(sentence: str, names: Sequence[str]) -> list[tuple[str, str]]:
    """A sentence as pieces of `text`, `code` and the names of an `edge`. Backticks in a subtask's name are text."""

    def kind_and_text(piece: str) -> tuple[str, str]:
        if not _MARKED_UP.fullmatch(piece) or any(piece in name for name in names):
            return "text", piece
        return ("code", piece.strip("`")) if piece.startswith("`") else ("edge", piece)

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
    environment = Environment(loader=PackageLoader("edgewise.report", ""), autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.tests["figure"] = lambda section: isinstance(section, Figure)
    return environment.get_template("page.html")


@cache
def _vega() -> str:
    """Vega and the newest Vega-Lite that vl-convert bundles, which also draws the files for paper."""
    import vl_convert

    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
