"""report.html: one file that needs no network."""

from functools import cache

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from edgewise.report.contents import sections
from edgewise.report.figures import Figure
from edgewise.runs.folder import Json


def render(summary: Json) -> str:
    shown = sections(summary)
    settings = {**summary.get("model", {}), **summary.get("arguments", {}), **summary.get("analysis", {})}
    return _template().render(
        summary=summary,
        sections=shown,
        figures=(figures := [section for section in shown if isinstance(section, Figure)]),
        vega=_vega() if figures else "",
        settings={name: value for name, value in settings.items() if value not in (None, [])},
    )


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
