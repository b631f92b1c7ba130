"""A figure outside the page: in a notebook, as a file for a paper, and as data."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vl_convert

from edgewise.errors import EdgewiseError
from edgewise.report.figures import Figure
from edgewise.report.page import framed, render_figure
from edgewise.store.folder import write_file
from edgewise.text import to_csv, visible

if TYPE_CHECKING:
    import pandas as pd

FORMATS = ("pdf", "svg", "png")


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
        return _printable(_labelled(self._figure.spec(for_paper=True), self._figure))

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
    label = " · ".join(f"{control.label}: {control.text_of(control.start)}" for control in kept if control.values)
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
