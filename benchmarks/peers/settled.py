"""The time to a settled answer on GPT-2's two-digit addition: `python -m benchmarks.peers.settled`.

An answer has settled when the scores of two samples of pairs agree at Spearman's ρ = 0.9. The samples double until
they do. If the largest does not, the pairs that it would take follow from Spearman and Brown's formula.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd

import edgewise
from benchmarks.measuring import Row, gpt2
from benchmarks.peers.__main__ import AUTO_CIRCUIT, ENVIRONMENTS, measure
from benchmarks.peers.environments import installed
from benchmarks.peers.jobs import Job, Pair
from benchmarks.peers.with_edgewise import as_task, task_pairs
from edgewise.circuits.graph import transformer_graph

CEILING, TARGET, PATCHED_EDGES = 0.9, 100, 100
GRAPH = transformer_graph(n_layers=12, n_heads=12, d_model=768)
loaded_gpt2 = cache(gpt2)
Scorer = Callable[[Sequence[Pair]], tuple[pd.Series, float]]
"""Gives the mean scores of some pairs, and the seconds that they took."""


@dataclass(frozen=True)
class Settling:
    n: int
    """The pairs in each of the two last samples."""
    rho: float
    seconds_per_pair: float

    @property
    def pairs_needed(self) -> float:
        if self.rho >= CEILING:
            return self.n
        return self.n * CEILING * (1 - self.rho) / ((1 - CEILING) * self.rho) if self.rho > 0 else math.inf

    @property
    def seconds(self) -> float:
        return self.pairs_needed * self.seconds_per_pair

    def __str__(self) -> str:
        mark = "" if self.rho >= CEILING else " (extrapolated)"
        return f"{self.rho:.2f} at {self.n} | {self.pairs_needed:,.0f}{mark} | {self.seconds:,.1f}"


def settle(score: Scorer, available: Sequence[Pair], sizes: Sequence[int]) -> Settling:
    """The even pairs are one sample, and the odd pairs the other. Each pair is scored once."""
    totals, seconds, done = [0.0, 0.0], 0.0, 0
    for n in sizes:
        for sample in 0, 1:
            scores, taken = score(available[sample::2][done:n])
            totals[sample] += scores * (n - done)
            seconds += taken
        found, done = Settling(n, totals[0].corr(totals[1], method="spearman"), seconds / (2 * n)), n
        if found.rho >= CEILING:
            break
    return found


def with_edgewise(method: str, metric: str, given: Sequence[Pair]) -> tuple[pd.Series, float]:
    """Exact patching scores some random edges, and its time is scaled up to all of them."""
    task = as_task("addition", given)
    (model, tokenizer), options = loaded_gpt2(), {"accuracy_n": 0, "progress": False, "device": "cpu"}
    if method == "exact":
        options["edges"] = np.random.default_rng(0).choice(GRAPH.edge_names(), PATCHED_EDGES, replace=False).tolist()
    run = edgewise.circuit(task, model, tokenizer=tokenizer, method=method, metric=metric, **options)
    scores = run.circuit().scores.dropna()
    return scores, run.summary["seconds"] * GRAPH.n_edges / len(scores)


def with_peer(method: str, given: Sequence[Pair]) -> tuple[pd.Series, float]:
    python = installed(AUTO_CIRCUIT, ENVIRONMENTS.resolve())
    result = measure(AUTO_CIRCUIT, python, Job("addition", method, "logit-diff", len(given), given))
    return pd.Series(result.scores["logit-diff"]), result.seconds * len(given)


def main() -> int:
    available = task_pairs("addition", 256)
    found: dict[tuple[str, str, str], Settling] = {}

    def show(tool: str, method: str, metric: str, settling: Settling) -> None:
        found[tool, method, metric] = settling
        print(f"| {tool} | `{method}` | `{metric}` | {settling} |", flush=True)

    print("| tool | method | metric | ρ, at so many pairs | pairs needed | seconds |\n" + "| --- " * 6 + "|")
    for method in "fisher", "exact":
        show("edgewise", method, "kl", settle(partial(with_edgewise, method, "kl"), available, (2, 4, 8, 16)))
    for method in "eap", "eap-ig":
        show(AUTO_CIRCUIT, method, "logit-diff", settle(partial(with_peer, method), available, (32,)))
        show("edgewise", method, "logit-diff", settle(partial(with_edgewise, method, "logit-diff"), available, (32,)))
    show("edgewise", "eap-ig", "kl", settle(partial(with_edgewise, "eap-ig", "kl"), available, (128,)))
    # The peer's call has no KL. It is given the pairs that edgewise's EAP-IG needs, at its own cost for each.
    cost = found[AUTO_CIRCUIT, "eap-ig", "logit-diff"].seconds_per_pair
    show(AUTO_CIRCUIT, "eap-ig", "kl", replace(found["edgewise", "eap-ig", "kl"], seconds_per_pair=cost))

    ours = found["edgewise", "fisher", "kl"].seconds
    fastest = min(settling.seconds for (tool, _, _), settling in found.items() if tool == AUTO_CIRCUIT)
    rows = [
        Row(
            "The peer over Fisher scores, under kl",
            found[AUTO_CIRCUIT, "eap-ig", "kl"].seconds / ours,
            "×",
            least=TARGET,
        ),
        Row("The same, with the peer's fastest method and metric", fastest / ours, "×"),
    ]
    print("", *rows, sep="\n")
    return int(not all(row.passes for row in rows))


if __name__ == "__main__":
    sys.exit(main())
