"""report.html: one file that needs no network."""

from collections.abc import Sequence
from functools import cache
from html import escape

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from edgewise.report.contents import Section, sections
from edgewise.report.figures import Figure
from edgewise.stats.plain import Json


def render(summary: Json) -> str:
    settings = {**summary.get("model", {}), **summary.get("arguments", {}), **summary.get("analysis", {})}
    shown = {name: value for name, value in settings.items() if value not in (None, [])}
    return _page(summary["title"], sections(summary), summary=summary, settings=shown)


def render_figure(figure: Figure) -> str:
    return _page(figure.title, [figure], summary=None)


def framed(page: str) -> str:
    """For a notebook. The frame keeps the page's scripts and styles to itself, and the page sets its height."""
    return f'<iframe srcdoc="{escape(page)}" style="width: 100%; height: 40rem; border: 0"></iframe>'


def _page(title: str, shown: Sequence[Section], **more: object) -> str:
    figures = [section for section in shown if isinstance(section, Figure)]
    return _template().render(title=title, sections=shown, figures=figures, vega=_vega() if figures else "", **more)


@cache
def _template() -> Template:
    # Autoescaping, and `tojson` inside scripts, keep names and prompts from being read as markup.
    environment = Environment(loader=PackageLoader("edgewise.report", ""), autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.tests["figure"] = lambda section: isinstance(section, Figure)
    return environment.get_template("page.html")


@cache
def _vega() -> str:
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
