"""`edgewise prune` with its defaults on GPT-2's IOI and greater-than, under kl: `python -m benchmarks.pruning`.

prune      the command's time and peak memory, and its circuit's size and faithfulness on unseen pairs
ranking    the fewest of EAP-IG's top edges that are as faithful as the target, on those same pairs
knockout   what is left without the circuit, and without random circuits of its size
published  the heads of Wang et al. 2022 and Hanna et al. 2023, run alone and knocked out
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import edgewise
from benchmarks.ground_truth.known_circuits import PUBLISHED_NODES
from benchmarks.measuring import GPT2, Row
from edgewise.circuits.hard import Mask, mask_on
from edgewise.methods.experiment import Experiment
from edgewise.options.commands import PruningOptions
from edgewise.options.groups import HardwareOptions
from edgewise.pipeline.redraw import split_examples
from edgewise.pipeline.reloading import reload_scorer, reload_task
from edgewise.studies.results import as_run

TASKS, TARGET = ("ioi", "greater-than"), 0.9
# So that speed is not bought with a worse circuit.
MOST_EDGES, LEAST_FAITHFUL = {"ioi-kl": 535}, {"ioi-kl": 0.925}  # the second is 0.93 before rounding


def prune_ioi() -> list[Row]:
    """The part that `make bench` runs."""
    with TemporaryDirectory() as runs:
        return [replace(row, name=f"prune on IOI: {row.name}") for row in prune(scored(Path(runs), "ioi"))[:4]]


def scored(runs: Path, task: str) -> Path:
    folder = runs / f"{task}-kl"
    if not (folder / "summary.json").exists():
        flags = ["--model", GPT2, "--method", "eap-ig", "--metric", "kl", "--accuracy-n", "0", "--out", str(folder)]
        subprocess.run([sys.executable, "-m", "edgewise", "circuit", task, *flags], check=True, stdout=sys.stderr)
    return folder


def prune(folder: Path) -> list[Row]:
    for earlier in [*folder.glob("pieces/mask-*"), *folder.glob("pruned*.json")]:
        earlier.unlink()  # or nothing would be trained, and an older circuit would be knocked out
    command = [sys.executable, "-m", "edgewise", "prune", folder, "--faithfulness", str(TARGET), "--device", "cpu"]
    started = time.perf_counter()
    with (folder / "printed.json").open("w") as printed, subprocess.Popen(command, stdout=printed) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    minutes, found = (time.perf_counter() - started) / 60, json.loads((folder / "printed.json").read_text())
    least = LEAST_FAITHFUL.get(folder.name, TARGET)
    return [
        Row("time", minutes, "minutes", 4),
        Row("peak memory", usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20), "GiB", 4),
        Row("the circuit", found["edges"], "edges", MOST_EDGES.get(folder.name)),
        Row(f"its faithfulness on unseen pairs (± {found['error']:.3f})", found["faithfulness"], "", least=least),
        Row("that of as many of EAP-IG's top edges", found["unlearned"]["faithfulness"], ""),
        Row("the overlap of two seeds' circuits", found["seeds"]["overlap"], ""),
    ]


@torch.no_grad()
def ranking(folder: Path) -> list[Row]:
    """EAP-IG has every advantage: no margin, the better ranking, and a size chosen on the pairs that judge it."""
    run = as_run(folder)
    scorer, soft, graph = (
        reload_scorer(run._record, run._scores, {}, HardwareOptions(device="cpu")),
        run.circuit(),
        run._record.graph,
    )
    by_subtask = split_examples(
        scorer, partial(reload_task, run._record, {}), run._scores, None, PruningOptions().held_out
    ).reporting.pairs
    experiment = Experiment(scorer.model.transformer, [p for pairs in by_subtask.values() for p in pairs], "kl", 512)
    batches = [(batch, experiment.runner_on(batch), experiment.metric_on(batch)) for batch in experiment.batches()]

    def divergence(circuit: Mask) -> float:
        return sum(float(metric(runner.run(circuit, batch.clean)).sum()) for batch, runner, metric in batches)

    most, needed = (1 - TARGET) * divergence(mask_on(graph, soft.top(0))), {}
    for rank in ["absolute"] if (soft.scores >= 0).all() else ["absolute", "signed"]:
        failing, passing = 32, min(needed.values(), default=graph.n_edges)
        if needed and divergence(mask_on(graph, soft.top(passing, rank=rank))) > most:
            continue
        while passing > 1.03 * failing:
            k = round((failing * passing) ** 0.5)
            failing, passing = (
                (failing, k) if divergence(mask_on(graph, soft.top(k, rank=rank))) <= most else (k, passing)
            )
        needed[rank] = passing
    least, rank = min((len(soft.top(k, rank=rank)), rank) for rank, k in needed.items())
    rows = [Row(f"EAP-IG's better ranking ({rank}) needs", least, "edges")]
    if (folder / "printed.json").exists():
        edges = json.loads((folder / "printed.json").read_text())["edges"]
        rows.append(Row("the circuit, as a share of that", edges / least, "", 0.5))
    return rows


def knockout(folder: Path) -> list[Row]:
    left = edgewise.evaluate(folder, circuit=folder / "pruned.json", knockout=True, fresh=True, device="cpu")
    return [
        Row("left without the circuit", left["faithfulness"], "", 0.2),
        Row("left without a random circuit, at the least", min(left["random"]), "", least=0.8),
    ]


def published(folder: Path) -> list[Row]:
    """Wang et al. name only heads, and keep every MLP."""
    nodes, rows = sorted(PUBLISHED_NODES[folder.name.removesuffix("-kl")]), []
    mlps = [] if "m0" in nodes else ["m*"]
    for name, circuit, is_knockout in ("alone", nodes + mlps, False), ("knocked out", nodes, True):
        found = edgewise.evaluate(folder, circuit=circuit, knockout=is_knockout, random=1, device="cpu")
        rows.append(Row(f"{name}, {found['edges']:,} edges (± {found['error']:.3f})", found["faithfulness"], ""))
        rows.append(Row("  as many random nodes", found["random"][0], ""))
    found = json.loads((folder / "printed.json").read_text())["nodes"]
    return [*rows, Row(f"of these {len(nodes)} nodes, the learned circuit has", len(set(nodes) & set(found)), "")]


def main() -> None:
    parts = {part.__name__: part for part in (prune, ranking, knockout, published)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where the scores are kept")
    parser.add_argument("--task", choices=TASKS, action="append")
    parser.add_argument("--only", choices=parts, action="append")
    arguments, passed = parser.parse_args(), True
    for task in arguments.task or TASKS:
        folder = scored(arguments.runs, task)
        for name in arguments.only or parts:
            rows = parts[name](folder)
            print(f"{task}: {name}", *rows, sep="\n  ", flush=True)
            passed &= all(row.passes for row in rows)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
