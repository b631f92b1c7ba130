"""The two kinds of section, which serve the page, notebooks, the terminal and files: a figure and a table.

A figure is an Altair chart with its data and controls. A table is text, and has no rows if it does not apply.

Users' text may go into data, a scale's domain, or the title of a chart or an axis. It must never go into an
expression, nor into a field's name or title, which Vega-Lite pastes into expressions. So controls and filters
refer to subtasks and circuits by number. In a tooltip's title, `{first}` stands for the text of the control `first`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING, Any

from edgewise.stats.estimates import Interval
from edgewise.stats.results import SubtaskRow
from edgewise.store.summaries import Group

if TYPE_CHECKING:
    import pandas as pd
    from altair.typing import ChartType


Row = dict[str, Any]
"""A row of a chart's data. One that holds lists stands for several rows, which keeps the page small."""

Datasets = Mapping[str, Sequence[Row]]

ALTAIR_LOCK = Lock()
"""Held while charts are built, since Altair turns its validation off and on for all threads as it copies one."""

MISSING = "–"


@dataclass(frozen=True)
class Control:
    """A slider, a menu or a search box. Controls of one page that have the same name and texts move together."""

    name: str  # what the chart's expressions call the chosen value
    label: str
    values: Sequence[float]  # a search box has none: its value is whatever was typed
    texts: Sequence[str]  # shown in place of the values
    start: float | str
    is_slider: bool

    @cached_property
    def cells(self) -> Sequence[str | int]:
        """The texts as a table holds them. A slider's steps are numbers, without the commas of "1,000"."""
        digits = [text.replace(",", "") for text in self.texts]
        return list(map(int, digits)) if self.is_slider and all(map(str.isdecimal, digits)) else self.texts

    def text_of(self, value: float | str) -> str:
        return value if isinstance(value, str) else self.texts[self.values.index(value)]


def slider(name: str, label: str, values: Sequence[float], start: float) -> Control:
    values = sorted({*values, start})
    return Control(name, label, values, [f"{value:g}" for value in values], start, is_slider=True)


def choice(name: str, label: str, texts: Sequence[str], start: int = 0, *, is_slider: bool = False) -> Control:
    """A control whose value is the index of the chosen text."""
    return Control(name, label, range(len(texts)), texts, start, is_slider)


def search_box(name: str, label: str) -> Control:
    return Control(name, label, (), (), "", is_slider=False)


@dataclass(frozen=True)
class Figure:
    name: str  # also of its files, so never users' text
    title: str
    caption: str
    chart: "ChartType"
    data: Datasets  # a chart that names no dataset draws the first
    controls: Sequence[Control] = ()
    paper: "Callable[[], ChartType] | None" = None  # builds the chart for paper, if it differs from `chart`
    lookups: Mapping[str, Any] = field(default_factory=dict)  # lists for expressions, as in `names[2]`
    clicks: Sequence[str] = ()  # the page's controls that a click on a mark sets, from its fields of the same names
    opens: str | None = None  # the figure that shows what comes of such a click, if this one does not
    prompts: Mapping[str, Sequence[tuple[str, str | None]]] = field(default_factory=dict)
    """By subtask, a prompt to show above the chart, as stretches of text with the names that the chart has for them."""
    paper_keeps: Sequence[str] = ()  # the controls that `paper` still obeys, rather than showing every choice
    exported: Callable[[], Datasets] | None = None  # gives the plotted values, if the chart computes them from `data`
    explorer: Mapping[str, Any] | None = None  # what explorer.js shows beside a drawing
    tables: Mapping[str, Sequence[str]] = field(default_factory=lambda: {"": ()})
    """The page's CSV files, each with the tooltips' titles that name one of its rows. A mark goes into the first file
    whose titles it has, and marks that agree in them make one row. Marks that are all of one kind need no titles."""
    selecting: Sequence[str] = ()  # the controls that move only a `selection`, and so are no part of what is saved

    def plotted_values(self) -> dict[str, list[Row]]:
        """The tables for CSV files, which hold every choice of the controls."""
        datasets = self.exported() if self.exported else self.data
        return {name: named(rows, *self.controls) for name, rows in datasets.items()}


def named(rows: Iterable[Row], *controls: Control) -> list[Row]:
    """Plain rows, with a menu's label and text in place of its number, and without the fields that start with "_"."""
    menus = {control.name: control for control in controls if isinstance(control.values, range)}

    def columns(row: Row) -> Iterator[tuple[str, Any]]:
        for name, value in row.items():
            if name in menus and isinstance(value, int):
                if (label := menus[name].label) == name or label not in row:
                    yield label, menus[name].cells[value]
            elif not name.startswith("_"):
                yield name, value

    return [dict(columns(row)) for row in _flattened(rows)]


def _flattened(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        lists = {column: value for column, value in row.items() if isinstance(value, list)}
        for values in zip(*lists.values(), strict=True) if lists else [()]:
            yield row | dict(zip(lists, values, strict=True))


def rounded(value: float | None) -> float | None:
    """Four digits are all that a chart can show, and keep the page small."""
    return None if value is None else float(f"{value:.4g}")


class FormattedNumber(str):
    exact: dict[str, float]
    """The unrounded value and the ends of its interval, by the suffix of their columns in `Table.frame`."""


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    control: Control | None = None
    """On the page, the table follows this control. `rows` are those at its start."""
    rows_at: Callable[[Any], Sequence[Sequence[str]]] | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return self.title

    def frame(self) -> "pd.DataFrame":
        """The table with unrounded numbers, and the ends of an interval in columns of their own."""
        import pandas as pd

        rows = [
            {
                column + suffix: value
                for column, cell in zip(self.columns, row, strict=True)
                for suffix, value in getattr(cell, "exact", {"": cell}).items()
            }
            for row in self.rows
        ]
        return pd.DataFrame(rows)


Section = Figure | Table


def format_number(value: float | None, spec: str = ".2f") -> str:
    return _formatted(MISSING if value is None else _without_negative_zero(format(value, spec)), {"": value})


def format_interval(interval: Interval, spec: str = ".2f") -> str:
    value, low, high = interval.value, interval.low, interval.high
    text = format_number(value, spec) + (
        "" if low is None else f" ({format_number(low, spec)} to {format_number(high, spec)})"
    )
    return _formatted(text, {"": value, " low": low, " high": high})


def format_p(p: float | None) -> str:
    return _formatted("< 0.001" if p is not None and p < 0.001 else format_number(p, ".3f"), {"": p})


def _without_negative_zero(text: str) -> str:
    return text.removeprefix("-") if not text.strip("-0.%") else text


def _formatted(text: str, exact: dict[str, float | None]) -> str:
    number = FormattedNumber(text)
    number.exact = {suffix: math.nan if value is None else value for suffix, value in exact.items()}
    return number


class MarkedText(str):
    parts: list[tuple[str, bool]]
    """Each stretch of the text, and whether the page highlights it."""


class PicturedText(str):
    image: str
    """A data URL, which the page shows in place of the text."""


def pictured(text: str, image: str) -> str:
    cell = PicturedText(text)
    cell.image = image
    return cell


class ColouredNumber(FormattedNumber):
    colour: str


def accuracy_columns(rows: Sequence[SubtaskRow | Group]) -> list[str]:
    return ["accuracy", *["answer beats wrong one"] * any(row.forced_accuracy is not None for row in rows)]


def accuracy_cells(rows: Sequence[SubtaskRow | Group], row: SubtaskRow | Group) -> list[str]:
    return [format_number(each, ".0%") for each in (row.accuracy, row.forced_accuracy)][: len(accuracy_columns(rows))]
