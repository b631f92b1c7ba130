"""The ways in which a user can give a circuit: as an object, as names, or as a file of either."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from edgewise.circuits.graph import Graph
from edgewise.circuits.hard import HardCircuit, Selection, mask_on
from edgewise.circuits.mib import read_mib
from edgewise.circuits.soft import SoftCircuit
from edgewise.errors import EdgewiseError
from edgewise.tasks.files.table import read_bytes, read_unfenced

GivenCircuit = HardCircuit | Iterable[str] | str | Path

_FILE_NAME = re.compile(r".*[/\\].*|.*\.[a-z]{2,}", re.IGNORECASE)
_JSON_OBJECT = re.compile(rb"[^\w#]*\{")  # after any byte order mark


def read_circuit(graph: Graph, given: object) -> Selection:
    """Text is a file's name if there is such a file, or if it looks like one. Otherwise it lists names."""
    if isinstance(given, HardCircuit):
        return Selection.of_edges(graph, mask_on(graph, given))
    if isinstance(given, Path) or (isinstance(given, str) and _is_file_name(given)):
        return _read_file(graph, Path(given).expanduser())
    if not isinstance(given, Iterable):
        raise EdgewiseError(f"A circuit is a HardCircuit, the names of edges or nodes, or a file, not {given!r}.")
    return Selection.named(graph, _names_in(given, "The circuit") if isinstance(given, str) else given)


def unchosen_scores(given: object) -> SoftCircuit | None:
    """Those of a file of MIB's in which no edge is chosen yet, as in its importances.json."""
    path = Path(given).expanduser() if isinstance(given, str | Path) else None
    if not (path and os.path.isfile(path) and _JSON_OBJECT.match(read_bytes(path).getvalue())):  # noqa: PTH113
        return None
    soft, hard = read_mib(path)
    return None if hard.edges else soft


def _is_file_name(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text)) or os.path.isfile(text)  # noqa: PTH113  (Path fails on a long list)


def _read_file(graph: Graph, path: Path) -> Selection:
    """MIB's JSON, or names as plain text or as a JSON list."""
    if _JSON_OBJECT.match(read_bytes(path).getvalue()):
        if not (hard := read_mib(path)[1]).edges:
            raise EdgewiseError(
                f"{path} marks no edge as in_graph, so it holds scores and no circuit. Give `top` beside it to "
                "`evaluate`, which then takes that many edges by those scores, or use `read_mib(path)[0].top(k)`."
            )
        return read_circuit(graph, hard)
    text = read_unfenced(path)
    try:
        return Selection.named(graph, _names_in(text, "it"))
    except EdgewiseError as error:
        raise EdgewiseError(f"In {path}: {error}") from None


def _names_in(text: str, subject: str) -> list[str]:
    """Commas, semicolons, spaces, quotes and brackets separate names, and `#` starts a comment."""
    text = re.sub(r"\s*->\s*", "->", re.sub(r"#.*", "", text))
    if names := re.findall(r"""[^\s,;"'\[\]]+""", text):
        return names
    raise EdgewiseError(f"{subject} names no edge and no node.")
