"""Every statistic at the size of the paper's addition study."""

from benchmarks.calibration import Sampling, World
from benchmarks.measuring import Row, peak_gib, seconds
from edgewise.circuits.graph import Graph, transformer_graph
from edgewise.findings.stability import stability_findings
from edgewise.stats.subtasks import SubtaskScores
from edgewise.stats.summary import MeasuredRun, summarise

GEMMA_2_2B = transformer_graph(n_layers=26, n_heads=8, d_model=2304)


def addition_study(graph: Graph, digits: int, seed: int = 0) -> list[SubtaskScores]:
    """Three planted families: equal lengths, a longer first operand, and a longer second."""
    world = World(graph.n_edges, seed)
    common = world.signal()
    centres = {order: world.signal(common, 0.6) for order in (-1, 0, 1)}
    return [
        SubtaskScores(
            f"{a}+{b}",
            world.blocks(world.signal(centres[(a > b) - (a < b)], 0.98), Sampling(n=200)),
            labels={"a_digits": a, "b_digits": b},
            accuracy=0.95 ** (a + b) * (1.0 if a >= b else 0.5),
            prompt_tokens=4.0 * (a + b + max(a, b)),
        )
        for a in range(1, digits + 1)
        for b in range(1, digits + 1)
    ]


def statistics() -> list[Row]:
    subtasks = addition_study(GEMMA_2_2B, digits=8)

    def study() -> list[str]:
        run = MeasuredRun(subtasks, GEMMA_2_2B)
        return stability_findings(summarise(run), run.sampling, GEMMA_2_2B)

    taken = seconds(study)
    return [
        Row(f"all statistics, 64 subtasks × 10 blocks × {GEMMA_2_2B.n_edges:,} edges", taken, "s", 120),
        Row("  their peak memory, with the scores and PyTorch loaded", peak_gib(), "GiB", 2),
    ]
