"""MIB's two areas for every method, on GPT-2's IOI with MIB's corruption, under logit-diff and on unseen pairs."""

from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import edgewise
from benchmarks.measuring import GPT2, Row
from edgewise import Subtask, Task
from edgewise.circuits.hard import mask_on
from edgewise.engine.pairs import noisy_to_clean
from edgewise.methods.experiment import Experiment
from edgewise.methods.interventions import run_circuits
from edgewise.models.loading.language_model import load_model
from edgewise.options.fields import NewIn
from edgewise.studies.evaluate import PER_MILLE
from edgewise.tasks.builtin.completions import ioi

QUIET = {"device": "cpu", "progress": False}
PAIRS, EXACT_PAIRS = 128, 4


def mib_areas(only: Container[str] | None = None) -> Iterator[Row]:
    """`evaluate` keeps to a run's own metric, so the circuits that were found under kl are run here instead."""
    task, model = ioi(corruption="swap"), load_model(GPT2, device="cpu")
    examples = [next(task.candidates(task.subtasks[i % 8], i, seed=0, blocks=1)) for i in range(2 * PAIRS)]
    unseen = [
        noisy_to_clean(i, each, model.tokenizer, "logit-diff", "align") for i, each in enumerate(examples[PAIRS:])
    ]
    experiment = Experiment(model.transformer, unseen, "logit-diff", 512)

    def run(method: str, metric: str = "logit-diff", n: int = PAIRS) -> edgewise.Run:
        pooled, folder = Task("ioi-swap", [Subtask("all", examples[:n])]), NewIn(Path("runs/ground-truth"))
        return edgewise.circuit(pooled, GPT2, method=method, metric=metric, accuracy_n=0, out=folder, **QUIET)

    circuits = {
        "eap": lambda: run("eap").circuit(),
        "eap, with input->m0 first": lambda: _with_first(run("eap").circuit(), "input->m0"),
        "eap-ig": lambda: run("eap-ig").circuit(),
        "eap-ig, kl": lambda: run("eap-ig", "kl").circuit(),
        "fisher, kl": lambda: run("fisher", "kl").circuit(),
        "mask": lambda: edgewise.prune(run("eap-ig"), edges=200, seeds=1, held_out=8, **QUIET).mask,
        f"exact, on {EXACT_PAIRS} pairs": lambda: run("exact", n=EXACT_PAIRS).circuit(),
    }
    for name, circuit in circuits.items():
        if only and name not in only:
            continue
        cpr, cmd = areas(experiment, circuit())
        yield Row(f"CPR: {name}", cpr, "")
        yield Row(f"CMD, in hundredths: {name}", 100 * cmd, "")


def _with_first(soft: edgewise.SoftCircuit, edge: str) -> edgewise.SoftCircuit:
    """Under logit-diff, an edge that helps scores below zero."""
    return replace(soft, _values=soft.scores.mask(soft.scores.index == edge, -soft.scores.abs().max()).to_numpy())


def areas(experiment: Experiment, soft: edgewise.SoftCircuit) -> tuple[float, float]:
    graph, shares = experiment.model.graph, np.array(PER_MILLE) / 1000
    sizes = [graph.n_edges * share // 1000 for share in PER_MILLE]
    ranks = ["absolute"] if (soft.scores >= 0).all() else ["signed", "absolute"]  # then the two are the same
    circuits = [soft.top(0), *(soft.top(size, rank=rank) for rank in ranks for size in sizes)]
    means = run_circuits(experiment, [mask_on(graph, circuit) for circuit in circuits]).mean(1).numpy()
    curves = ((means[1:] - means[0]) / (means[-1] - means[0])).reshape(len(ranks), -1)
    return np.trapezoid(curves[0], shares), np.trapezoid(np.abs(1 - curves[-1]), shares)
