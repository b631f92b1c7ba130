"""report.html: one file that needs no network."""

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from edgewise.report.charts import figures
from edgewise.report.tables import main_tables, other_tables
from edgewise.runs.folder import Json


def render(summary: Json) -> str:
    # Autoescaping, and `tojson` inside scripts, keep names and prompts from being read as markup.
    environment = Environment(loader=PackageLoader("edgewise.report", ""), autoescape=True, undefined=StrictUndefined)
    drawn = list(figures(summary))
    settings = {**summary.get("model", {}), **summary.get("arguments", {}), **summary.get("analysis", {})}
    return environment.get_template("page.html").render(
        summary=summary,
        main_tables=list(main_tables(summary)),
        other_tables=[table for table in other_tables(summary) if table.rows],
        figures=drawn,
        vega=vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;") if drawn else "",
        settings={name: value for name, value in settings.items() if value not in (None, [])},
    )
