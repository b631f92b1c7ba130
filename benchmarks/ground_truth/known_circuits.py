"""How well each method recovers circuits that are known: one by construction, and two from papers on GPT-2."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import pandas as pd
from sklearn.metrics import roc_auc_score

import edgewise
from benchmarks.ground_truth import planted
from benchmarks.measuring import GPT2, Row
from edgewise.options.fields import NewIn

QUIET = {"device": "cpu", "progress": False}
NOISES, SEEDS = (0.03, 0.08), range(3)

# Under the default ablation the planted heads' queries and keys are the same in both prompts, and so need no edge.
PLANTED_EDGES = {
    "A": {"input->a0.h0<v>", "a0.h0->a1.h1<v>", "a1.h1->logits"},
    "C": {"input->a0.h2<v>", "a0.h2->a1.h3<v>", "a1.h3->logits"},
}


def _heads(text: str) -> set[str]:
    return {"a{}.h{}".format(*head.split(".")) for head in text.split()}


NAME_MOVERS, DUPLICATE_TOKEN_HEADS = _heads("9.9 10.0 9.6"), _heads("0.1 0.10 3.0")
PUBLISHED_NODES = {
    # Wang et al. 2022: also the backup and negative name movers, S-inhibition, induction and previous-token heads.
    "ioi": NAME_MOVERS
    | DUPLICATE_TOKEN_HEADS
    | _heads("10.10 10.6 10.2 10.1 11.2 9.7 9.0 11.9  10.7 11.10  7.3 7.9 8.6 8.10  5.5 5.8 5.9 6.9  2.2 4.11"),
    # Hanna et al. 2023
    "greater-than": _heads("0.1 0.3 0.5 5.5 6.1 6.9 7.10 8.11 9.1") | {f"m{i}" for i in (0, 1, 2, 3, 8, 9, 10, 11)},
}


def _methods(own_metric: str) -> list[tuple[str, str]]:
    return [("eap", own_metric), ("eap-ig", own_metric), ("eap-ig", "kl"), ("fisher", "kl"), ("mask", "kl")]


def _auroc(scores: pd.Series, known: set[str]) -> float:
    return roc_auc_score(scores.index.isin(known), scores.abs())


def planted_edges() -> Iterator[Row]:
    """The mean over models with different noise on their weights, and over the two mechanisms."""
    for noise in NOISES:
        for method, metric in *_methods("logit-diff"), ("exact", "kl"):
            areas = [area for seed in SEEDS for area in planted_areas(method, metric, noise, seed)]
            yield Row(f"AUROC over edges, noise {noise}: {method}, {metric}", fmean(areas), "")


def planted_areas(method: str, metric: str, noise: float, seed: int) -> Iterator[float]:
    model, tokenizer = planted.model(noise, seed)
    options = {"method": "eap-ig" if method == "mask" else method, "metric": metric, "n": 32, "accuracy_n": 0}
    run = edgewise.circuit(planted.task(), model, tokenizer=tokenizer, **options, **QUIET)
    for subtask, edges in PLANTED_EDGES.items():
        learned = partial(edgewise.prune, run, edges=len(edges), subtask=subtask, seeds=1, held_out=16, **QUIET)
        yield _auroc((learned().mask if method == "mask" else run.circuit(subtask)).scores, edges)


def published_nodes() -> Iterator[Row]:
    """A node's rank is that of the summed magnitudes of the edges out of it. Wang et al. name only heads."""
    for task, own_metric in ("ioi", "logit-diff"), ("greater-than", "prob-diff"):
        known = PUBLISHED_NODES[task]
        for method, metric in _methods(own_metric):
            edges = _on_gpt2(task, method, metric).scores.abs()
            nodes = edges.groupby(lambda edge: edge.partition("->")[0]).sum()
            nodes = nodes.filter(like=".h") if task == "ioi" else nodes.drop("input")
            found = len(known & set(nodes.nlargest(len(known)).index))
            yield Row(f"{task}, {method}, {metric}: AUROC over nodes", _auroc(nodes, known), "")
            yield Row(f"  known nodes among the top {len(known)}", found, "")


def _on_gpt2(task: str, method: str, metric: str) -> edgewise.SoftCircuit:
    if method == "mask":  # the run of benchmarks.pruning, whose masks are kept
        folder = Path("runs", f"{task}-kl")
        if not (folder / "summary.json").exists():
            edgewise.circuit(task, GPT2, method="eap-ig", metric="kl", accuracy_n=0, out=folder, **QUIET)
        return edgewise.prune(folder, edges=200, **QUIET).mask
    return _run(task, method=method, metric=metric).circuit()


def _run(task: str, **options: object) -> edgewise.Run:
    """On 64 pairs."""
    n, folder = 8 if task == "ioi" else 16, NewIn(Path("runs/ground-truth"))
    return edgewise.circuit(task, GPT2, n=n, accuracy_n=0, out=folder, **QUIET, **options)


def known_positions() -> Iterator[Row]:
    """Each head's score at the position where Wang et al. place it, as a share of its scores at all positions."""
    for corruption, (method, metric) in product(("new-names", "swap"), [("eap-ig", "logit-diff"), ("fisher", "kl")]):
        sizes = _run("ioi", method=method, metric=metric, corruption=corruption, positions=True).position_scores().abs()
        for heads, position in (NAME_MOVERS, "last token"), (DUPLICATE_TOKEN_HEADS, "S2"):
            for head in sorted(heads):
                # At a name's first mention a0.h1 attends to that name itself, so it also carries any new name.
                least = None if (head, corruption) == ("a0.h1", "new-names") else 0.5
                share = sizes.loc[head, position] / sizes.loc[head].sum()
                yield Row(f"{corruption}, {method}: {head} at {position}", share, "", least=least)
