"""Summing up scores, with no model: a run's own summary, `analyze` and `compare`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from edgewise.errors import EdgewiseError
from edgewise.options import deal
from edgewise.runs.folder import Folder, Json, Out, claimed, digest
from edgewise.stats import comparison
from edgewise.stats.ceilings import ceiling
from edgewise.stats.cells import pool
from edgewise.stats.findings import comparison_findings, counted, findings
from edgewise.stats.settings import SIMILARITIES, Analysis
from edgewise.stats.summary import describe, summarise
from edgewise.studies.results import Result, Run, as_run, cells_of, graph_of, header, publish, scored_of
from edgewise.studies.settings import DEFAULT_TOP

_LISTED_EDGES = 20


def analyze(run: Result | str | Path, *, save: bool = False, **options: Any) -> Run:
    """Redo a run's statistics with other `options`, the flags of `edgewise analyze`; the rest stay as they were.

    With `save`, its summary.json and report.html are replaced. Its scores never are.
    """
    run = as_run(run)
    before = {"seed": run.summary["arguments"]["seed"], **run.summary.get("analysis", {})}
    if "similarity" not in options and before.get("similarity", "spearman") not in SIMILARITIES:
        raise EdgewiseError(f"The run was analysed with the {before['similarity']}. Give a `similarity`.")
    if save and run.path is None:
        raise EdgewiseError("This run has no folder to be saved in. Give the study an `out`.")
    _require_whole(run)
    (analysis,) = deal(before | options, Analysis)
    analysis.check({subtask.name: subtask.record["labels"] for subtask in run._subtasks})
    summary = summed_up(run, analysis)
    return replace(run, summary=summary, path=publish(summary, Folder(run.path)) if save and run.path else run.path)


def compare(
    runs: Sequence[Result | str | Path] | Mapping[str, Result | str | Path], *, out: Out | None = None, **options: Any
) -> Result:
    """Set runs side by side that differ in model, checkpoint, prompting or task. A mapping names them."""
    (analysis,) = deal(options, Analysis)
    if isinstance(runs, str | Path | Result):
        raise EdgewiseError("A comparison takes a list of two or more runs.")
    opened = list(map(as_run, runs.values() if isinstance(runs, Mapping) else runs))
    named = dict(zip(runs if isinstance(runs, Mapping) else _names(opened), opened, strict=True))
    for run in opened:
        _require_whole(run)
    scored = {name: (graph_of(run), cells_of(run)) for name, run in named.items()}
    figures = comparison.compare(scored, analysis, {name: _origin(run) for name, run in named.items()})
    for row, run in zip(figures["runs"], opened, strict=True):
        for key in "response_tokens", "scored_tokens":
            lengths = [subtask[key] for subtask in run.summary["subtasks"] if subtask[key] is not None]
            row[key] = fmean(lengths) if lengths else None
        row |= {"arguments": run.summary["arguments"], "model": run.summary["model"]}
    said = comparison_findings(figures)
    if len({run.circuit()._sign for run in opened}) > 1:
        said.append(
            "These runs' metrics give a helpful edge opposite signs, so signed similarities between them are reversed."
        )
    summary = header("compare", " against ".join(named)) | figures | {"findings": said}
    identity = {
        "command": "compare",
        "runs": digest([[row["name"], row["arguments"], row["model"]] for row in figures["runs"]]),
    }
    with claimed(out, "compare", identity) as folder:
        return Result(summary, publish(summary, folder))


def summed_up(run: Run, analysis: Analysis | None) -> Json:
    """The run's summary with every figure that follows from its scores; with no `analysis`, those of `circuit`."""
    cells, graph = cells_of(run), graph_of(run)
    if analysis:
        figures = summarise(cells, graph, analysis)
        said = findings(figures)
    else:
        figures = {"subtasks": list(map(describe, cells)), **_one_circuit(run)}
        said = list(_circuit_findings(run, figures))
    for row, scored in zip(figures["subtasks"], scored_of(run), strict=True):
        row |= scored.counts()
    summary = run.summary | figures
    return summary | {"findings": [*said, *_verification_findings(summary), *_transfer_findings(summary)]}


def _one_circuit(run: Run) -> Json:
    soft, graph, whole = run.circuit(), graph_of(run), pool(cells_of(run), "all")
    largest = np.argsort(-np.abs(soft._values), kind="stable")[:_LISTED_EDGES]
    edges = largest if soft._edges is None else soft._edges[largest]
    is_whole = soft._edges is None
    return {
        "accuracy": whole.accuracy,
        "ceiling": ceiling(whole.blocks) if is_whole else None,
        "top_edges": [
            {"edge": graph.edge_name(e), "score": float(soft._values[i])} for i, e in zip(largest, edges, strict=True)
        ],
        "circuits": {f"top {DEFAULT_TOP}, pruned": soft.top().edges} if is_whole else {},
    }


def _circuit_findings(run: Run, figures: Json) -> Iterator[str]:
    arguments, soft, first = run.summary["arguments"], run.circuit(), figures["top_edges"][0]
    yield (
        f"Scored {counted(len(soft._values), 'edge', 'edges')} on {counted(run.summary['n'], 'example', 'examples')}, "
        f"by {arguments['method']} under {arguments['metric']}. An edge that helps scores "
        f"{'above' if soft._sign > 0 else 'below'} zero."
    )
    yield f"The largest score is that of {first['edge']}: {first['score']:.3g}."
    if figures["accuracy"] is not None:
        yield f"The model's accuracy is {figures['accuracy']:.0%}."
    if figures["ceiling"] is not None:
        yield f"Scores from as many fresh examples would rank the edges alike to about ρ = {figures['ceiling']:.2f}."


def _verification_findings(summary: Json) -> Iterator[str]:
    checks = summary.get("verification", [])
    for key, edges in ("top", "top edges"), ("random", "random edges"):
        if known := [check[key]["spearman"] for check in checks if check[key]["spearman"] is not None]:
            what = "estimates' magnitudes" if checks[0]["by_magnitude"] else "estimates"
            over = f" (the median over {len(known)} subtasks)" if len(known) > 1 else ""
            agree = f"agree with exact patching at ρ = {median(known):.2f}{over}."
            yield f"On {checks[0][key]['edges']} {edges}, the {what} {agree}"


def _transfer_findings(summary: Json) -> Iterator[str]:
    if transfer := summary.get("transfer"):
        values = np.array(transfer["faithfulness"], dtype=float)
        own, others = (
            part[np.isfinite(part)] for part in (values.diagonal(), values[~np.eye(len(values), dtype=bool)])
        )
        if len(own) and len(others):
            yield (
                f"On fresh examples, a subtask's top {transfer['top']:,} edges have a mean faithfulness of "
                f"{own.mean():.2f} on that subtask and {others.mean():.2f} on the others."
            )
            if own.mean() < 0.25:
                yield "Circuits this small do too little of their own work to say much about transfer. Raise `--top`."


def _origin(run: Run) -> tuple[str, int | None]:
    """What decides a run's problems, whatever its model and its prompting. A list's are the same under any seed."""
    task = run.summary["task"]
    return task["name"], None if task["listed"] else run.summary["arguments"]["seed"]


def _names(runs: Sequence[Run]) -> list[str]:
    """Each run's folder, or else its title, numbered where those are not enough."""
    names = [run.path.resolve().name if run.path else run.summary["title"] for run in runs]
    return [f"{name} ({i + 1})" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _require_whole(run: Run) -> None:
    if run.summary["arguments"]["edges"]:
        raise EdgewiseError("Statistics need every edge's score, and this run patched only chosen edges.")
