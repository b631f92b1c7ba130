"""The speed and memory of scoring, on the CPU in float32. Times are ratios within one process."""

import random
import time

import numpy as np
import torch

import edgewise
from benchmarks.measuring import GPT2, Row, gpt2, pairs, peak_gib, plain_pass, seconds
from edgewise.circuits.graph import transformer_graph
from edgewise.circuits.hard import Mask, mask_on
from edgewise.circuits.soft import SoftCircuit
from edgewise.engine.pairs import clean_to_clean
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import run_circuits
from edgewise.methods.scoring import method_sums
from edgewise.models.loading.language_model import load_model
from edgewise.options.groups import DEFAULT_MODEL, ScoringOptions
from edgewise.studies.evaluate import PER_MILLE

QUIET = {"accuracy_n": 0, "progress": False, "device": "cpu"}
PASSES = "passes"


def addition() -> list[Row]:
    return _scoring("addition", 48, 4)[0]


def ioi() -> list[Row]:
    rows, run, plain = _scoring("ioi", 64, 12)
    model = load_model(GPT2, device="cpu").transformer
    graph, soft = model.graph, run.circuit()
    experiment = Experiment(model, run._scores.subtasks[0].record.pairs, "logit-diff", 512)
    one = [mask_on(graph, soft.top(1000))]
    curve = [mask_on(graph, soft.top(graph.n_edges * share // 1000)) for share in PER_MILLE]
    edges = np.random.default_rng(0).choice(graph.n_edges, 64, replace=False)
    return [
        *rows,
        Row("one circuit of 1,000 edges, with its corrupted run", _in_turns(experiment, one), PASSES, 2),
        Row(
            "each circuit of the 0.1% to 100% curve",
            seconds(lambda: run_circuits(experiment, curve)) / plain / len(curve),
            PASSES,
            2,
        ),
        Row(
            "each of 64 random edges, patched exactly",
            seconds(lambda: patch_exactly(experiment, edges)) / plain / len(edges),
            PASSES,
            0.7,
        ),
    ]


def _in_turns(experiment: Experiment, circuits: list[Mask]) -> float:
    """In plain passes. A run is so short that the machine's drift would decide, unless the unit is timed beside it."""
    (model, tokenizer), task, ours, plain = gpt2(), pairs("ioi", len(experiment.pairs)), [], []
    for _ in range(3):
        plain.append(plain_pass(model, tokenizer, task))
        ours += [seconds(lambda: run_circuits(experiment, circuits)) for _ in range(2)]
    return min(ours) / min(plain)


def _scoring(name: str, n: int, most: float) -> tuple[list[Row], edgewise.Run, float]:
    """With the plain pass's own kernel, since a faster one would let the engine slow down unseen."""
    torch.backends.mkldnn.enabled = False
    (model, tokenizer), task = gpt2(), pairs(name, n)
    before = plain_pass(model, tokenizer, task)
    runs = [edgewise.circuit(task, model, tokenizer=tokenizer, method="eap-ig", **QUIET) for _ in range(2)]
    run = min(runs, key=lambda run: run.summary["seconds"])  # as the unit is the best of several
    plain = min(before, plain_pass(model, tokenizer, task))
    rows = [
        Row(f"EAP-IG, GPT-2, {n} {name} pairs ({task.metric})", run.summary["seconds"] / plain, PASSES, most),
        Row("  the same, for each pair", run.summary["seconds"] / n, "s"),
    ]
    return rows, run, plain


def fisher() -> list[Row]:
    """The two methods take turns, and each is given its best of three."""
    (model, tokenizer), task = gpt2(), pairs("ioi", 64)
    scoring, whole = {"eap-ig": [], "fisher": []}, {"eap-ig": [], "fisher": []}
    for method in 3 * list(scoring):
        started = time.perf_counter()
        run = edgewise.circuit(task, model, tokenizer=tokenizer, method=method, metric="kl", **QUIET)
        whole[method].append(time.perf_counter() - started)
        scoring[method].append(run.summary["seconds"])
    return [
        Row("Fisher over EAP-IG, GPT-2, 64 ioi pairs (kl)", min(scoring["fisher"]) / min(scoring["eap-ig"]), "×", 0.6),
        Row("  the whole call, with the floor and loading", min(whole["fisher"]) / min(whole["eap-ig"]), "×"),
    ]


def fisher_memory() -> list[Row]:
    """The heap takes a few batches to reach its working size, so the smaller run has three."""
    peaks = []
    for n in 105, 1050:
        edgewise.circuit(pairs("ioi", n), GPT2, method="fisher", **QUIET)
        peaks.append(peak_gib())
    return [
        Row("peak memory, Fisher, GPT-2, 1,050 IOI pairs", peaks[1], "GiB", 2),
        Row("  as a multiple of that for 105", peaks[1] / peaks[0], "×", 1.1),
    ]


def memory() -> list[Row]:
    peaks = []
    for times in 1, 10:
        for name, n in ("ioi", 35), ("addition", 48):  # about one full batch of each
            edgewise.circuit(pairs(name, n * times), GPT2, method="eap-ig", **QUIET)
        peaks.append(peak_gib())
    return [
        Row("peak memory, GPT-2, 35 IOI and 48 addition pairs", peaks[0], "GiB", 2),
        Row("peak memory at ten times the pairs", peaks[1], "GiB", 2),
        Row("  as a multiple of the first", peaks[1] / peaks[0], "×", 1.1),
    ]


def long_response() -> list[Row]:
    model, rng = load_model(DEFAULT_MODEL, device="cpu"), random.Random(0)

    def tokens(n: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(100, 40_000), k=n))

    shared = tokens(280)
    made = [clean_to_clean(i, shared + tokens(20), tokens(200), model.tokenizer).placed("", 10) for i in range(4)]
    method_sums(Experiment(model.transformer, made, "kl", 512), ScoringOptions(method="eap-ig"))
    return [Row("peak memory, SmolLM2-135M, 200 tokens after 300", peak_gib(), "GiB", 3)]


def pruning() -> list[Row]:
    graph = transformer_graph(n_layers=32, n_heads=26, d_model=4096)
    soft = SoftCircuit(graph, np.random.default_rng(0).standard_cauchy(graph.n_edges), 1)
    taken = max(seconds(lambda k=k: soft.top(k)) for k in (200, graph.n_edges // 10))
    return [Row(f"selecting and pruning among {graph.n_edges:,} edges", taken, "s", 1)]
