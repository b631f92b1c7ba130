"""Time every statistic at the size of the paper's addition study: 64 subtasks × 10 blocks × 75,000 edges.

    python -m benchmarks.stats

Exits with status 1 past 2 minutes or 2 GiB. The peak is the whole process's, with the scores in it.
"""

import json
import resource
import sys
import time

from benchmarks.calibration import Sampling, World
from edgewise.circuits.graph import Graph
from edgewise.stats.cells import Cell
from edgewise.stats.findings import findings
from edgewise.stats.summary import summarise

MOST_SECONDS, MOST_GIB = 120, 2
GEMMA_2_2B = Graph(n_layers=26, n_heads=8, d_model=2304)


def addition_study(graph: Graph, digits: int, seed: int = 0) -> list[Cell]:
    """Three planted families: equal lengths, a longer first operand, and a longer second."""
    world = World(graph.n_edges, seed)
    common = world.signal()
    centres = {order: world.signal(common, 0.6) for order in (-1, 0, 1)}
    return [
        Cell(
            f"{a}+{b}",
            world.blocks(world.signal(centres[(a > b) - (a < b)], 0.98), Sampling(n=200)),
            labels={"a_digits": a, "b_digits": b},
            accuracy=0.95 ** (a + b) * (1.0 if a >= b else 0.5),
            prompt_tokens=4.0 * (a + b + max(a, b)),
        )
        for a in range(1, digits + 1)
        for b in range(1, digits + 1)
    ]


def main() -> int:
    cells = addition_study(GEMMA_2_2B, digits=8)
    start = time.perf_counter()
    summary = summarise(cells, GEMMA_2_2B)
    lines = findings(summary)
    size = len(json.dumps(summary, allow_nan=False))
    seconds = time.perf_counter() - start
    gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(*lines, sep="\n")
    print(f"\n{len(cells)} subtasks × 10 blocks × {GEMMA_2_2B.n_edges:,} edges; {size / 1e6:.2f} MB of JSON")
    print(f"{seconds:.1f} s (at most {MOST_SECONDS}), peak memory {gib:.2f} GiB (at most {MOST_GIB})")
    return 0 if seconds <= MOST_SECONDS and gib <= MOST_GIB else 1


if __name__ == "__main__":
    raise SystemExit(main())
