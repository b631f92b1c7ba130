"""`python -m benchmarks [NAME ...]`: each benchmark in a process of its own, so that peak memory is its own."""

import multiprocessing
import os
import sys

from benchmarks import engine, explaining, large_graph, many_subtasks, pruning, report, scaling, stats, training
from benchmarks.commands import limits, table
from benchmarks.neurons import cost

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        engine.ioi,
        engine.addition,
        engine.fisher,
        engine.memory,
        engine.fisher_memory,
        engine.long_response,
        engine.pruning,
        pruning.prune_ioi,
        scaling.scaling,
        stats.statistics,
        report.report,
        many_subtasks.many_subtasks,
        many_subtasks.many_subtasks_page,
        training.against_autograd,
        explaining.explain,
        cost.neurons,
        cost.neurons_memory,
        limits.small_calls,
        limits.cold_start,
        table.commands,
    )
}

ON_REQUEST = {"large_graph": large_graph.large_graph, "compact_verdicts": large_graph.compact_verdicts}
"""Each takes several minutes, and runs only if it is named."""

if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    known = BENCHMARKS | ON_REQUEST
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"Unknown benchmark {unknown.pop()}. Choose from {', '.join(known)}.")
    missed = False
    for name in sys.argv[1:] or BENCHMARKS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            for row in pool.apply(known[name]):
                print(row, flush=True)
                missed |= not row.passes
    sys.exit(missed)
