"""Time a knockout and a cached forward pass in edgewise, TransformerLens and nnsight, and print a Markdown table."""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import CalledProcessError
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks.measuring import GPT2, pairs
from benchmarks.peers.__main__ import ENVIRONMENTS, KEEP_FREED_MEMORY, LENS, ROOT
from benchmarks.peers.environments import installed, run, version
from benchmarks.peers.notebook_calls import Rows, swept_heads

PEERS = LENS, "nnsight"
PROMPTS, ROUNDS = 16, 2
TOLERANCE = 1e-4
JOBS = {
    "head": ("Knocking out a head", 1),
    "edge": ("Knocking out an edge", 1),
    "sweep": ("Knocking out {edges} edges in turn", 2),
    "stream": ("Keeping the stream", 1),
    "nodes": ("Keeping every node's output", 1),
}
"""Each one's title, and how many times as long as edgewise the fastest peer should take.

One pass has the same products in every tool. Only a sweep has some to save, since its runs have a start in common.
"""

Measured = Mapping[tuple[str, int], tuple[float, Sequence[Tensor]]]


def main() -> int:
    given, pythons = _pairs(), {peer: installed(peer, ENVIRONMENTS.resolve()) for peer in PEERS}
    pythons = {"edgewise": Path(sys.executable), **pythons}
    rounds = [{tool: _measure(tool, python, given) for tool, python in pythons.items()} for _ in range(ROUNDS)]
    rows = list(table_rows(rounds))
    header = ("work", "edgewise, ms", *(f"{peer} {version(peer)}" for peer in PEERS), "target", "largest difference")
    print(*(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows)), sep="\n")
    return int(any(cell.endswith(("MISSED", "DIFFERS")) for row in rows for cell in row))


def table_rows(rounds: Sequence[Mapping[str, Measured]]) -> Iterator[tuple[str, ...]]:
    """Each tool is given its best round."""
    for key, (_, ours) in rounds[0]["edgewise"].items():
        (title, target), n = JOBS[key[0]], key[1]
        best = {tool: min(each[tool][key][0] for each in rounds) for tool, own in rounds[0].items() if key in own}
        ratios = {peer: best[peer] / best["edgewise"] for peer in PEERS if peer in best}
        difference = max(largest_difference(ours, rounds[0][peer][key][1], key[0] == "sweep") for peer in ratios)
        yield (
            f"{title.format(edges=len(swept_heads(n)))}, {n} prompt{'s' * (n > 1)}",
            f"{1000 * best['edgewise']:.0f}",
            *(f"{ratios[peer]:.2f} ×" if peer in ratios else "" for peer in PEERS),
            f"{target}: {'met' if min(ratios.values()) >= target else 'MISSED'}",
            f"{difference:.0e}{'' if difference <= TOLERANCE else ' DIFFERS'}",
        )


def largest_difference(ours: Sequence[Tensor], theirs: Sequence[Tensor], are_effects: bool) -> float:
    """Of any one vector, relative to its length. A shift of all logits changes nothing, so vectors are centred.

    Effects are compared in logits. They are small differences of logits near 100, and have the rounding of those.
    """
    worst = 0.0
    for a, b in zip(ours, theirs, strict=True):
        if a.shape != b.shape or not (a + b).isfinite().all():
            return float("inf")
        change, size = ((x - x.mean(-1, keepdim=True)).norm(dim=-1) for x in (a - b, a))
        worst = max(worst, float(((a - b).abs() if are_effects else change / size).max()))
    return worst


def _pairs() -> Rows:
    """IOI pairs of one length, so that the peers need no padding."""
    tokenizer, by_length = AutoTokenizer.from_pretrained(GPT2), defaultdict(list)
    for example in pairs("ioi", 8 * PROMPTS).subtasks[0].source:
        row = {name: getattr(example, name) for name in ("clean", "corrupted", "answer", "wrong_answer")}
        by_length[len(tokenizer.encode(example.clean)), len(tokenizer.encode(example.corrupted))].append(row)
    return max(by_length.values(), key=len)[:PROMPTS]


def _measure(tool: str, python: Path, rows: Rows) -> Measured:
    print(f"knockouts and activations: {tool}", file=sys.stderr)
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src")} | (KEEP_FREED_MEMORY if tool in PEERS else {})
    with TemporaryDirectory() as folder:
        command = [python, "-m", "benchmarks.peers.notebook_calls", tool, result := Path(folder, "result.pt")]
        try:
            run(command, input=json.dumps(rows), cwd=ROOT, env=variables)
        except CalledProcessError as error:
            sys.exit(error.stderr)
        return torch.load(result)


if __name__ == "__main__":
    sys.exit(main())
