"""`export`: a run's scores in formats that other tools read."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from edgewise.circuits.files import to_mib
from edgewise.errors import EdgewiseError
from edgewise.options.commands import ExportOptions
from edgewise.options.fields import command
from edgewise.options.groups import DEFAULT_TOP
from edgewise.store.folder import MARKER, SUMMARY, write_file
from edgewise.studies.results import Run, as_run
from edgewise.text import csv_lines


@command(ExportOptions)
def export(options: ExportOptions) -> None:
    """Write the scores as `csv` or as `mib` JSON; by default, as the name `to` suggests.

    CSV holds each subtask of a stability run, with any neurons after its edges. MIB's format holds one circuit, the
    whole task's or one `subtask`'s, and marks its `top` edges (200 by default), pruned, as `in_graph`.
    """
    run, to = as_run(options.run), Path(options.to).expanduser()
    subtask, top = options.subtask, options.top
    format = options.format or ("mib" if to.suffix.lower() == ".json" else "csv")
    if format == "csv" and top is not None:
        raise EdgewiseError("A CSV file holds every edge. `top` is for the format mib.")
    require_own_name(run, to)
    if format == "mib":
        soft = run.circuit(subtask)
        write_export(to, to_mib(soft, soft.top(DEFAULT_TOP if top is None else top)))
    else:
        run._scores.scored(subtask)  # refuses an unknown subtask before a file is begun
        write_export(to, _csv(run, subtask))


def require_own_name(run: Run, to: Path) -> None:
    """Refuse a file that would take the place of one that the run needs."""
    if run.path and to.resolve() in [path.resolve() for path in _own_files(run.path)]:
        raise EdgewiseError(f"{to} is one of the run's own files. Choose another name.")
    if str(to.resolve()) == run._record.arguments.task:
        raise EdgewiseError(f"{to} is the run's task. Choose another name.")


def write_export(to: Path, content: bytes | Iterable[bytes]) -> None:
    if to.is_fifo() or to.is_char_device():  # such as /dev/stdout, which must not be replaced
        with to.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
    else:
        write_file(to.resolve(), content)


def _own_files(folder: Path) -> list[Path]:
    return [folder / MARKER, folder / SUMMARY, folder / "report.html", *folder.glob("*/*.safetensors")]


def _csv(run: Run, subtask: str | None) -> Iterator[bytes]:
    """A destination's edges at a time, since the names of a large graph's edges take gigabytes."""
    graph, names = run._record.graph, [result.name for result in run._scores.scored(subtask)]
    is_labelled, neurons = run._record.command == "stability" and len(names) > 1, run._scores.neuron_names
    yield csv_lines([["name" if neurons else "edge", "score", "subtask"][: 2 + is_labelled]])
    for name in names if is_labelled else [subtask]:
        circuit = run.circuit(name)
        scores, label = iter(circuit._values), [name] * is_labelled
        for edges in [run._record.arguments.edges] if run._record.arguments.edges else graph.names_by_destination():
            yield csv_lines((edge, float(f"{next(scores):.9g}"), *label) for edge in edges)
        if neurons:
            of_neurons = circuit.neuron_scores.items()
            yield csv_lines((neuron, float(f"{score:.9g}"), *label) for neuron, score in of_neurons)
