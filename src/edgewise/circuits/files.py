"""Circuits in files and in text: MIB's JSON, and lists of the names of edges or nodes.

That JSON is also the EAP-IG library's. There, a positive score means that the edge helps.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgewise.circuits.graph import Graph, GraphLists, TransformerShape, graph_to_json, shape_of, transformer_graph
from edgewise.circuits.hard import HardCircuit, Selection, mask_on
from edgewise.circuits.soft import SoftCircuit, helpfulness, helping_sign
from edgewise.errors import EdgewiseError
from edgewise.options.fields import checked
from edgewise.options.groups import METRICS

_FILE_NAME = re.compile(r".*[/\\].*|.*\.(?!mid$|error$)[a-z]{2,}", re.IGNORECASE)  # `m3.error` is a name
_JSON_OBJECT = re.compile(rb"[^\w#]*\{")  # after any byte order mark
_CODE_FENCE = re.compile(r"^```.*", re.MULTILINE)  # of names that were copied from a chat or a README


def to_mib(soft: SoftCircuit, hard: HardCircuit) -> Iterator[bytes]:
    if shape_of(soft._graph) is None:
        raise EdgewiseError("MIB's format describes only transformers whose layers are all alike. Export CSV instead.")
    return to_circuit_file(soft, hard)


def to_circuit_file(soft: SoftCircuit, hard: HardCircuit) -> Iterator[bytes]:
    """MIB's JSON, a destination's edges at a time, since a large graph's would take tens of gigabytes as objects.

    For a graph that MIB cannot describe, `cfg` holds its lists, and only edgewise reads the file.
    """
    graph, nodes, shape = soft._graph, set(hard.nodes), shape_of(soft._graph)
    scores, mask = helpfulness(soft), mask_on(graph, hard)
    opening = {
        "cfg": _cfg(shape) if shape else graph_to_json(graph),
        "nodes": {name: {"in_graph": name in nodes} for name in graph.nodes},
        "edges": {},
    }
    yield json.dumps(opening).removesuffix("}}").encode()
    for destination, names in enumerate(graph.names_by_destination()):
        edges = zip(names, *(each[graph.edges_into(destination)].tolist() for each in (scores, mask)), strict=True)
        listed = json.dumps({name: {"score": score, "in_graph": kept} for name, score, kept in edges}, allow_nan=False)
        yield (", " * (destination > 0) + listed[1:-1]).encode()
    yield b"}}"


def _cfg(shape: TransformerShape) -> dict[str, int]:
    return {
        "n_layers": shape.n_layers,
        "n_heads": shape.n_heads,
        "parallel_attn_mlp": shape.parallel,
        "d_model": shape.d_model,
        **({} if shape.mlps else {"attn_only": True}),
    }


@checked
def read_mib(path: str | Path, *, metric: str = "logit-diff") -> tuple[SoftCircuit, HardCircuit]:
    """A file's scores, with the sign that they have under `metric`, and the edges that it marks `in_graph`."""
    if metric not in METRICS:
        raise EdgewiseError(f"Unknown metric {metric!r}. Choose from {', '.join(METRICS)}.")
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
        cfg, edges = document["cfg"], document["edges"]
        graph = _listed_graph(cfg, len(edges)) if "sources" in cfg else _regular_graph(cfg, len(edges))
        scores, kept = ([edge[key] for edge in edges.values()] for key in ("score", "in_graph"))
    except KeyError as error:
        raise EdgewiseError(f"{path} is not a circuit in MIB's format: it lacks the key {error}.") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise EdgewiseError(f"{path} cannot be read as a circuit in MIB's format: {error}") from error
    if not all(flag in (True, False) for flag in kept):
        raise EdgewiseError(f"In {path}, each in_graph must be true or false.")
    if not all(type(score) in (int, float) for score in scores) or not np.isfinite(scores).all():
        raise EdgewiseError(f"In {path}, each score must be a finite number.")
    if graph is None or len(edges) != graph.n_edges:
        raise EdgewiseError(f"{path} lists {len(edges):,} edges, which are not all those of the graph in its cfg.")
    order, sign = np.argsort(graph.edge_numbers(edges)), helping_sign(metric)
    soft = SoftCircuit(graph, np.array(scores, dtype=float)[order] * sign, sign)
    return soft, HardCircuit(graph, np.array(kept, dtype=bool)[order])


def _regular_graph(cfg: dict[str, Any], n_edges: int) -> Graph | None:
    """None if it would have far more than `n_edges`, so that a graph of absurd size is not built."""
    n_layers, n_heads, d_model, parallel = (cfg[key] for key in ("n_layers", "n_heads", "d_model", "parallel_attn_mlp"))
    if not all(type(size) is int and size > 0 for size in (n_layers, n_heads, d_model)):
        raise ValueError("n_layers, n_heads and d_model must be whole numbers above zero.")
    if parallel not in (True, False):
        raise ValueError("parallel_attn_mlp must be true or false.")
    if n_layers * n_heads > n_edges:
        return None
    return transformer_graph(n_layers, n_heads, d_model, bool(parallel), not cfg.get("attn_only"))


def _listed_graph(cfg: dict[str, Any], n_edges: int) -> Graph | None:
    graph = GraphLists.model_validate(cfg).graph()
    return graph if sum(len(range(len(graph.sources))[s.start : s.stop]) for s in graph.reads) == n_edges else None


def read_circuit(graph: Graph, given: object, kind: type[Selection] = Selection) -> Selection:
    """Text is a file's name if there is such a file, or if it looks like one. Otherwise it lists names."""
    if isinstance(given, HardCircuit):
        return Selection.of_edges(graph, mask_on(graph, given))
    if isinstance(given, Path) or (isinstance(given, str) and _is_file_name(given)):
        return _read_file(graph, Path(given).expanduser(), kind)
    if (names := listed_names(given)) is None:
        raise EdgewiseError(f"A circuit is a HardCircuit, the names of edges or nodes, or a file, not {given!r}.")
    return kind.named(graph, names)


def listed_names(given: object) -> list[Any] | None:
    """None for a file or a `HardCircuit`."""
    if isinstance(given, str):
        return None if _is_file_name(given) else _names_in(given, "The circuit")
    return list(given) if isinstance(given, Iterable) else None


def unchosen_scores(given: object) -> SoftCircuit | None:
    """Those of a file of MIB's in which no edge is chosen yet, as in its importances.json."""
    path = Path(given).expanduser() if isinstance(given, str | Path) else None
    if not (path and os.path.isfile(path) and _JSON_OBJECT.match(_bytes_of(path))):  # noqa: PTH113
        return None
    soft, hard = read_mib(path)
    return None if hard.edges else soft


def _is_file_name(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text)) or os.path.isfile(text)  # noqa: PTH113  (Path fails on a long list)


def _read_file(graph: Graph, path: Path, kind: type[Selection]) -> Selection:
    """MIB's JSON, or names as plain text or as a JSON list."""
    if _JSON_OBJECT.match(content := _bytes_of(path)):
        if not (hard := read_mib(path)[1]).edges:
            raise EdgewiseError(
                f"{path} marks no edge as in_graph, so it holds scores and no circuit. Give `top` beside it to "
                "`evaluate`, which then takes that many edges by those scores, or use `read_mib(path)[0].top(k)`."
            )
        return read_circuit(graph, hard)
    try:
        return kind.named(graph, _names_in(_CODE_FENCE.sub("", content.decode("utf-8-sig")), "it"))
    except UnicodeDecodeError:
        raise EdgewiseError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except EdgewiseError as error:
        raise EdgewiseError(f"In {path}: {error}") from None


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise EdgewiseError(f"Cannot read {path}: {error.strerror}.") from None


def _names_in(text: str, subject: str) -> list[str]:
    """Commas, semicolons, spaces, quotes and brackets separate names, and `#` starts a comment."""
    text = re.sub(r"\s*->\s*", "->", re.sub(r"#.*", "", text))
    if names := re.findall(r"""[^\s,;"'\[\]]+""", text):
        return names
    raise EdgewiseError(f"{subject} names no edge and no node.")
