"""`python -m benchmarks.real_scores`: the statistics, and bfloat16, on real scores of SmolLM2-135M.

Its runs are kept under runs/, so a second call redoes only the statistics. Exits with status 1 if more than 7%
of the splits of one subtask are called different, or if addition and IOI are not.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import edgewise
from benchmarks.measuring import pairs
from edgewise.circuits.soft import Blocks
from edgewise.options.fields import NewIn
from edgewise.stats.significance import same_circuit_p
from edgewise.stats.similarity import noise_ceiling
from edgewise.stats.subtasks import merge_blocks

N = 512
SPLITS = 100
REPEATS = 10


def score(name: str, n: int, **options: object) -> edgewise.Run:
    fixed = {"method": "eap-ig", "accuracy_n": 0, "device": "cpu"}
    return edgewise.circuit(pairs(name, n), out=NewIn(Path("runs")), **fixed, **options)


def main() -> int:
    addition = score("addition", N, blocks=N)
    each, rng = addition._scores.subtasks[0].scores.blocks, np.random.default_rng(0)

    def disjoint(*sizes: int) -> list[Blocks]:
        parts = np.split(rng.permutation(N), np.cumsum(sizes))[:-1]
        return [merge_blocks(Blocks(each.scores[part], each.counts[part]), 10) for part in parts]

    print("| n | ceiling | ρ between two disjoint samples |\n| --- | --- | --- |")
    for n in (16, 32, 64, 128, 256, 512):
        estimate = np.mean([noise_ceiling(*disjoint(n)) for _ in range(REPEATS)])
        twice = [disjoint(n, n) for _ in range(REPEATS if 2 * n <= N else 0)]
        retest = f"{np.mean([spearmanr(a.mean(), b.mean()).statistic for a, b in twice]):.2f}" if twice else "–"
        print(f"| {n} | {estimate:.2f} | {retest} |", flush=True)

    print(f"\n| split of one subtask | p < 0.05, of {SPLITS} |\n| --- | --- |")
    alarms = []
    for sizes in (32, 32), (256, 256), (32, 480):
        alarms.append(np.mean([same_circuit_p(*disjoint(*sizes)) < 0.05 for _ in range(SPLITS)]))
        print(f"| {sizes[0]} against {sizes[1]} | {alarms[-1]:.0%} |", flush=True)

    wide = {"addition": score("addition", 32), "ioi": score("ioi", 32)}
    compared = edgewise.compare({"addition": wide["addition"], "IOI": score("ioi", 32, metric="kl")})
    print("", *compared.findings, sep="\n")

    print("\n| bfloat16 against float32 | ρ, all edges | ρ, top 1,000 | top 200 in common |\n| --- | --- | --- | --- |")
    for name, run in wide.items():
        exact, rounded = run.circuit(), score(name, 32, dtype="bfloat16").circuit()
        a, b = exact.scores, rounded.scores
        top = a.abs().nlargest(1000).index
        common = exact.top(pruned=False).containment(rounded.top(pruned=False))
        print(f"| {name} | {a.corr(b, 'spearman'):.3f} | {a[top].corr(b[top], 'spearman'):.3f} | {common:.0%} |")
    return int(max(alarms) > 0.07 or compared.summary["pairs"][0]["pooled"]["verdict"] != "different")


if __name__ == "__main__":
    sys.exit(main())
