"""The JSON of the MIB benchmark and the EAP-IG library. There, a positive score means that the edge helps."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from edgewise.circuits import METRICS
from edgewise.circuits.graph import Graph, GraphLists, TransformerShape, graph_to_json, shape_of, transformer_graph
from edgewise.circuits.hard import HardCircuit, mask_on
from edgewise.circuits.soft import SoftCircuit, helpfulness, helping_sign
from edgewise.errors import EdgewiseError
from edgewise.options.fields import checked


def to_mib(soft: SoftCircuit, hard: HardCircuit) -> str:
    if shape_of(soft._graph) is None:
        raise EdgewiseError("MIB's format describes only transformers whose layers are all alike. Export CSV instead.")
    return to_circuit_file(soft, hard)


def to_circuit_file(soft: SoftCircuit, hard: HardCircuit) -> str:
    """MIB's JSON. For a graph that MIB cannot describe, `cfg` holds its lists, and only edgewise reads the file."""
    graph, nodes, shape = soft._graph, set(hard.nodes), shape_of(soft._graph)
    edges = zip(graph.edge_names(), helpfulness(soft).tolist(), mask_on(graph, hard).tolist(), strict=True)
    document = {
        "cfg": _cfg(shape) if shape else graph_to_json(graph),
        "nodes": {name: {"in_graph": name in nodes} for name in graph.nodes},
        "edges": {name: {"score": score, "in_graph": kept} for name, score, kept in edges},
    }
    return json.dumps(document, allow_nan=False)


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
