"""What a command prints when it is done."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from edgewise.report import tables
from edgewise.report.contents import closing_tables
from edgewise.report.text import visible

if TYPE_CHECKING:
    from edgewise.studies.results import Result


def show(result: "Result", *more: tables.Table) -> None:
    console = Console(markup=False, highlight=False, emoji=False)  # names and prompts are the user's text
    for table in *closing_tables(result.summary), *more:
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, leading="claims" in result.summary)
        for column in table.columns:
            drawn.add_column(visible(column), overflow="fold")
        for row in table.rows:
            drawn.add_row(*map(visible, row))
        console.print("", drawn, "", sep="")
    for sentence in [*result.findings, *result.summary.get("notices", ())]:
        console.print(visible(sentence))
    if result.path:
        console.print(f"\nReport: {result.path / 'report.html'}", soft_wrap=True)
