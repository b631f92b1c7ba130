"""A figure: one Vega-Lite definition that gives the interactive chart, the one for a paper, and their data.

Users' text belongs in data, in a scale's domain, or in the title of a chart or an axis. Vega-Lite pastes field
names and field titles into expressions, so it must never go there, nor into an expression. Controls and filters
refer to subtasks and circuits by number.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from edgewise.report.style import THEME
from edgewise.stats.plain import Json


@dataclass(frozen=True)
class Control:
    """A choice among values. Figures of one page that have a control with the same name and values move together."""

    name: str
    """What expressions call the chosen value."""
    label: str
    values: Sequence[float]
    texts: Sequence[str]
    """What is shown for each value."""
    start: float
    is_slider: bool


def slider(name: str, label: str, values: Sequence[float], start: float, form: str = "g") -> Control:
    values = sorted({*values, start})
    return Control(name, label, values, [format(value, form) for value in values], start, is_slider=True)


def choice(name: str, label: str, texts: Sequence[str], start: int = 0, *, is_slider: bool = False) -> Control:
    """Its value is the number of the chosen text."""
    return Control(name, label, range(len(texts)), texts, start, is_slider)


@dataclass(frozen=True)
class Figure:
    name: str
    """Names its files, so it is never made from users' text."""
    title: str
    caption: str
    """How to read it."""
    chart: Json
    """Vega-Lite over the names in `data`. A chart that names none gets the first."""
    data: Mapping[str, Sequence[Json]]
    """Rows by name. Lists in a row stand for as many rows, which a chart flattens once it has filtered."""
    controls: Sequence[Control] = ()
    still: Json | None = None
    """The chart for paper, such as panels in place of a slider. By default `chart`, with the controls at rest."""
    clicks: Mapping[str, str] = field(default_factory=dict)
    """Clicking a mark sets each of these controls to the named field of its row."""
    names: Sequence[str] = ()
    """Users' text that expressions can refer to, as `names[2]`."""

    def definition(self, *, still: bool = False) -> Json:
        starts = {control.name: control.start for control in self.controls} | {"names": list(self.names)}
        return {
            "data": {"name": next(iter(self.data))},
            **(self.still if still and self.still else self.chart),
            "params": [{"name": name, "value": value} for name, value in starts.items()],
            "datasets": dict(self.data),
            "config": THEME,
        }
