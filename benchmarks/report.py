"""The report of the paper's addition study, on a graph of Gemma-2-9B's size."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import Browser, Playwright, sync_playwright

from benchmarks.measuring import Row, seconds
from benchmarks.stats import addition_study
from edgewise.circuits.graph import Graph, transformer_graph
from edgewise.findings.similarity import stability_notes
from edgewise.findings.stability import stability_findings
from edgewise.options.groups import DEFAULT, AnalysisOptions
from edgewise.report.nodes import heads
from edgewise.report.page import render
from edgewise.stats.results import PairTest
from edgewise.stats.subtasks import SubtaskScores
from edgewise.stats.summary import MeasuredRun, summarise
from edgewise.stats.top_edges import node_edges, outline_of, side_by_side
from edgewise.stats.verdicts import OWN_EDGES, HeldOut, KnockedOut, Outcome, Shares, dissociate, pairs_to_test
from edgewise.store.summaries import ATTENDED_TOKENS, MOST_PATTERNS, PAIRS_OF_A_SUBTASK, ExamplePair, StabilitySummary

GEMMA_2_9B = transformer_graph(n_layers=42, n_heads=16, d_model=3584)
SMALL = transformer_graph(n_layers=4, n_heads=4, d_model=8)


def simulated_knockouts(
    a: str,
    b: str,
    damage: Sequence[float],
    graph: Graph = SMALL,
    kept: tuple[float, float] | None = (0.9, 0.9),
    n: int = 16,
    seed: int = 0,
) -> PairTest:
    """`damage` is that of a's edges to a and to b, and then of b's edges to a and to b.

    `kept` is how much of each one's prediction its own circuit keeps, and the other's.
    """
    rng = np.random.default_rng(seed)
    examples, right = HeldOut(np.ones(n), np.arange(n)), Outcome(np.zeros(n), np.ones(n))

    def outcome(mean: float) -> Outcome:
        distances = mean + min(mean, 1 - mean) * rng.uniform(-1, 1, n)
        return Outcome(distances, (distances < 0.5).astype(float))

    def side(name: str, own: float, other: float) -> KnockedOut:
        edges = list(
            map(graph.edge_name, rng.permutation(graph.n_edges)[: 5 if graph is SMALL else OWN_EDGES].tolist())
        )
        return KnockedOut(name, edges, n, examples, right, outcome(own), outcome(other), len(edges), right)

    test = dissociate(side(a, damage[0], damage[2]), side(b, damage[3], damage[1]))
    alone = kept and examples.alone(10, *(outcome(1 - each) for each in kept))
    return test.model_copy(update={"sides": tuple(each.model_copy(update={"alone": alone}) for each in test.sides)})


def simulated_summary(
    subtasks: list[SubtaskScores],
    graph: Graph = SMALL,
    analysis: AnalysisOptions = DEFAULT,
    tests: Sequence[PairTest] = (),
) -> StabilitySummary:
    """A stability run of these scores, with no model behind it."""
    pairs = pairs_to_test([Shares.of(each.blocks.scores, False) for each in subtasks])
    tests = tests or [
        simulated_knockouts(
            subtasks[a].name, subtasks[b].name, (0.9, 0.1, 0.1, 0.9) if (a + b) % 2 else [0.1] * 4, graph
        )
        for a, b in sorted(pairs)
    ]
    run = MeasuredRun([replace(each, counts={"accuracy_n": each.blocks.n}) for each in subtasks], graph, analysis)
    stats = summarise(run, tests)
    arguments = dict.fromkeys(["task", "method", "ablation", "patching"], "simulated") | {"metric": "kl"}
    arguments |= dict.fromkeys(["shots", "prompting", "worked"]) | {"edges": [], "samples": 1, "blocks": 10, "seed": 0}
    return StabilitySummary(
        **dict(stats),
        **dict(outline_of(subtasks[0].blocks, graph)),
        command="stability",
        title=f"A simulated study of {len(subtasks)} subtasks",
        findings=stability_findings(stats, run.sampling, graph),
        notes=stability_notes(stats, run.sampling),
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
    circuits = dict(outline_of(subtasks[0].blocks, GEMMA_2_9B))
    circuits |= {"graph": GEMMA_2_9B, "side_by_side": side_by_side(subtasks, GEMMA_2_9B, DEFAULT.top)}
    circuits["node_edges"] = node_edges(subtasks[0].blocks.mean(), GEMMA_2_9B)
    circuits["examples"] = [pair for subtask in subtasks for pair in example_pairs(subtask.name, len(subtasks))]
    return simulated_summary(addition_study(SMALL, digits=8)).model_copy(update=circuits)


def example_pairs(subtask: str, n_subtasks: int, graph: Graph = GEMMA_2_9B) -> list[ExamplePair]:
    """Eight-digit sums with three shots, and as many attention patterns as a run keeps."""
    prompt = "Solve the following arithmetic problems." + "\n12345678 + 12345678 = 24691356" * 4
    texts = {
        "subtask": subtask,
        "prompt": prompt,
        "corrupted": prompt.replace("8", "7"),
        "answer": "1",
        "response": "1",
    }
    kept, rng = heads(graph)[: MOST_PATTERNS // (n_subtasks * PAIRS_OF_A_SUBTASK)], Random(subtask)

    def pattern() -> list[tuple[int, int]]:
        return [(token, rng.randrange(1, 25)) for token in rng.sample(range(len(prompt)), ATTENDED_TOKENS)]

    return [
        ExamplePair(
            **texts, correct=True, tokens=list(prompt), scored=8, attention={head: pattern() for head, *_ in kept}
        )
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
        return [
            Row(f"report, 64 subtasks × {GEMMA_2_9B.n_edges:,} edges", path.stat().st_size / 1e6, "MB", 10),
            Row("  writing it", written, "s"),
            *drawing_times(playwright, path),
        ]


def drawing_times(playwright: Playwright, path: Path) -> list[Row]:
    page = launch(playwright).new_page()

    def draw() -> None:
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-state=drawn]")

    def choose() -> None:
        page.locator("#similarity [data-control=second]").select_option(index=40)
        page.wait_for_selector("body[data-state=drawn]")

    return [
        Row("  opening it, until every chart is drawn", seconds(draw), "s", 3),
        Row("  redrawing it for another pair", seconds(choose), "s"),
    ]
