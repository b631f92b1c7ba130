"""The report of the paper's addition study, on a graph of Gemma-2-9B's size."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, Playwright, sync_playwright

from benchmarks.measuring import Row, seconds
from benchmarks.stats import addition_study
from edgewise.circuits.graph import Graph
from edgewise.circuits.shapes import transformer_graph
from edgewise.report.nodes import heads
from edgewise.report.page import render
from edgewise.runs.example_pairs import ATTENDED_TOKENS, MOST_PATTERNS, PAIRS_OF_A_SUBTASK, ExamplePair
from edgewise.runs.summaries import StabilitySummary
from edgewise.stats.findings import findings
from edgewise.stats.settings import DEFAULT, AnalysisOptions
from edgewise.stats.subtasks import SubtaskScores
from edgewise.stats.summary import summarise
from edgewise.stats.top_edges import node_edges, outline, side_by_side

GEMMA_2_9B = transformer_graph(n_layers=42, n_heads=16, d_model=3584)
SMALL = transformer_graph(n_layers=4, n_heads=4, d_model=8)


def simulated_summary(
    subtasks: list[SubtaskScores], graph: Graph = SMALL, analysis: AnalysisOptions = DEFAULT
) -> StabilitySummary:
    """A stability run of these scores, with no model behind it."""
    stats = summarise(subtasks, graph, analysis)
    arguments = dict.fromkeys(["task", "method", "metric", "ablation", "patching"], "simulated")
    arguments |= dict.fromkeys(["shots", "prompting", "worked"]) | {"edges": [], "samples": 1, "blocks": 10, "seed": 0}
    return StabilitySummary(
        **dict(stats) | {"subtasks": [row.model_copy(update={"accuracy_n": row.n}) for row in stats.subtasks]},
        **dict(outline(subtasks[0].blocks.mean(), graph)),
        command="stability",
        title=f"A simulated study of {len(subtasks)} subtasks",
        findings=findings(stats),
        arguments=arguments,
        task={"name": "simulated", "listed": False},
        model=dict.fromkeys(["name", "source", "revision", "fingerprint", "device", "dtype"], "simulated"),
        graph=graph,
        n=stats.subtasks[0].n,
        seconds=0,
        stored_subtasks=[],
        samples=[],
    )


def large_summary() -> StabilitySummary:
    """The circuits are of the large graph. The statistics, whose size does not depend on it, are of a small one."""
    subtasks = addition_study(GEMMA_2_9B, digits=8)
    circuits = dict(outline(subtasks[0].blocks.mean(), GEMMA_2_9B))
    circuits |= {"graph": GEMMA_2_9B, "side_by_side": side_by_side(subtasks, GEMMA_2_9B, DEFAULT.top)}
    circuits["node_edges"] = node_edges(subtasks[0].blocks.mean(), GEMMA_2_9B)
    circuits["examples"] = [pair for subtask in subtasks for pair in example_pairs(subtask.name, len(subtasks))]
    return simulated_summary(addition_study(SMALL, digits=8)).model_copy(update=circuits)


def example_pairs(subtask: str, n_subtasks: int) -> list[ExamplePair]:
    """Eight-digit sums with three shots, and as many attention patterns as a run keeps."""
    prompt = "Solve the following arithmetic problems." + "\n12345678 + 12345678 = 24691356" * 4
    texts = {
        "subtask": subtask,
        "prompt": prompt,
        "corrupted": prompt.replace("8", "7"),
        "answer": "1",
        "response": "1",
    }
    kept = heads(GEMMA_2_9B)[: MOST_PATTERNS // (n_subtasks * PAIRS_OF_A_SUBTASK)]
    attention = {head: [(100 + i, 12) for i in range(ATTENDED_TOKENS)] for head, _, _ in kept}
    return [
        ExamplePair(**texts, correct=True, tokens=list(prompt), scored=8, attention=attention)
        for _ in range(PAIRS_OF_A_SUBTASK)
    ]


def chromium() -> str | None:
    """The headless shell is the same engine without the browser's own window, and so takes a fifth less time."""
    return next(filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "chromium-browser"])), None)


def launch(playwright: Playwright, *more_flags: str) -> Browser:
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    flags += ["--disable-lcd-text"]  # coloured fringes spoil a screenshot
    return playwright.chromium.launch(executable_path=chromium(), args=[*flags, *more_flags])


def report() -> list[Row]:
    summary = large_summary()
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "report.html")
        written = seconds(lambda: path.write_bytes(render(summary).encode()))
        page = launch(playwright).new_page()

        def draw() -> None:
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-state=drawn]")

        def choose() -> None:
            page.locator("#similarity [data-control=second]").select_option(index=40)
            page.wait_for_selector("body[data-state=drawn]")

        return [
            Row(f"report, 64 subtasks × {GEMMA_2_9B.n_edges:,} edges", path.stat().st_size / 1e6, "MB", 10),
            Row("  writing it", written, "s"),
            Row("  opening it, until every chart is drawn", seconds(draw), "s", 3),
            Row("  redrawing it for another pair", seconds(choose), "s"),
        ]
