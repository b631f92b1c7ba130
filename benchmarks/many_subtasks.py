"""Studies of 200 subtasks: a whole run on a tiny model, and the statistics and page on a graph of GPT-2's size."""

from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

import edgewise
from benchmarks.measuring import Row, peak_gib, seconds
from benchmarks.report import drawing_times, example_pairs, simulated_knockouts, simulated_summary
from benchmarks.stats import addition_study
from edgewise.circuits.graph import transformer_graph
from edgewise.report.page import render
from edgewise.stats.top_edges import node_edges
from edgewise.store.summaries import StabilitySummary
from tests import tiny

FEW, MANY = 20, 200
GPT2_GRAPH = transformer_graph(n_layers=12, n_heads=12, d_model=768)
_TESTED_PARTNERS = 3  # about as many as the tiny model's run gives each subtask


def wordings(count: int, rows: int = 24) -> list[dict[str, str]]:
    rng = Random(0)
    return [
        {"subtask": f"wording {i}", "clean": f"{i}: {a} =", "corrupted": f"{i}: {a + 500} =", "answer": f" {a % 2}"}
        for i in range(count)
        for a in rng.sample(range(100, 500), rows)
    ]


def many_subtasks() -> list[Row]:
    model, peaks, taken = tiny.hugging_face("gpt2", layers=2), [], []
    for count in FEW, MANY:
        with TemporaryDirectory() as folder:
            options = {"tokenizer": tiny.tokenizer(), "out": folder, "device": "cpu", "progress": False}
            taken.append(seconds(partial(edgewise.stability, wordings(count), model, **options)))
            peaks.append(peak_gib())
            summary, page = (Path(folder, name).stat().st_size / 1e6 for name in ("summary.json", "report.html"))
    return [
        Row(f"whole run of {MANY} subtasks × 110 edges, over that of {FEW}", taken[1] / taken[0], "×", 10),
        Row(f"  peak memory, {peaks[1]:.2f} GiB over {peaks[0]:.2f}", peaks[1] / peaks[0], "×", 2),
        Row("  its summary", summary, "MB", 10),
        Row("  its page", page, "MB", 10),
    ]


def gpt2_summary() -> StabilitySummary:
    """Each knockout has edges of its own, drawn at random, so they compress worse than a real run's."""
    subtasks = addition_study(GPT2_GRAPH, digits=15)[:MANY]
    pairs = [(a, b) for a in range(MANY) for b in range(a + 1, min(a + 1 + _TESTED_PARTNERS, MANY))]
    tests = [
        simulated_knockouts(
            subtasks[a].name, subtasks[b].name, (0.9, *[Random(i).uniform(0.1, 0.9)] * 2, 0.9), GPT2_GRAPH, seed=i
        )
        for i, (a, b) in enumerate(pairs)
    ]
    examples = [pair for subtask in subtasks for pair in example_pairs(subtask.name, MANY, GPT2_GRAPH)]
    more = {"examples": examples, "node_edges": node_edges(subtasks[0].blocks.mean(), GPT2_GRAPH)}
    return simulated_summary(subtasks, GPT2_GRAPH, tests=tests).model_copy(update=more)


def many_subtasks_page() -> list[Row]:
    summary = gpt2_summary()
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "report.html")
        path.write_bytes(render(summary).encode())
        return [
            Row(f"report, {MANY} subtasks × {GPT2_GRAPH.n_edges:,} edges", path.stat().st_size / 1e6, "MB", 10),
            Row("  its summary", len(summary.model_dump_json()) / 1e6, "MB"),
            *drawing_times(playwright, path),
        ]
