"""A run's scores in formats that other tools read."""

import csv
import io
from pathlib import Path

from edgewise.circuits.mib import to_mib
from edgewise.errors import EdgewiseError
from edgewise.runs.folder import write_file
from edgewise.studies.results import Result, Run, as_run, scored_of
from edgewise.studies.settings import DEFAULT_TOP


def export(
    run: Result | str | Path,
    to: str | Path,
    *,
    format: str | None = None,
    subtask: str | None = None,
    top: int = DEFAULT_TOP,
) -> None:
    """Write the scores as `csv` or as `mib` JSON; by default, as the name `to` suggests.

    CSV holds each subtask of a stability run. MIB's format holds one circuit, the whole task's or one
    `subtask`'s, and marks its `top` edges, pruned, as `in_graph`.
    """
    run, to = as_run(run), Path(to).expanduser()
    format = format or ("mib" if to.suffix.lower() == ".json" else "csv")
    if format not in ("csv", "mib"):
        raise EdgewiseError(f"Unknown format {format!r}. Choose from csv, mib.")
    if run.path and to.resolve() in [path.resolve() for path in _own_files(run.path)]:
        raise EdgewiseError(f"{to} is one of the run's own files. Choose another name.")
    if format == "mib":
        soft = run.circuit(subtask)
        write_file(to, to_mib(soft, soft.top(top)).encode())
    else:
        write_file(to, _csv(run, subtask).encode())


def _own_files(folder: Path) -> list[Path]:
    return [folder / "run.json", folder / "summary.json", folder / "report.html", *folder.glob("subtasks/*")]


def _csv(run: Run, subtask: str | None) -> str:
    names = [each.name for each in scored_of(run, subtask)]
    several = run.summary["command"] == "stability" and len(names) > 1
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["edge", "score", "subtask"] if several else ["edge", "score"])
    for name in names if several else [subtask]:
        label = [_as_text(str(name))] if several else []
        writer.writerows([edge, f"{score:.9g}", *label] for edge, score in run.circuit(name).scores.items())
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + cell if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
