"""circuitkit's edge attribution, called below its task and report layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from circuitkit.backends.eap.attribute import attribute
from circuitkit.backends.eap.graph import Graph
from torch import Tensor

from benchmarks.measuring import peak_gib
from benchmarks.peers.hooked import hooked_gpt2
from benchmarks.peers.jobs import STEPS, Job, Pair, Result, batches, serve, timed, token

BATCH_TOKENS = 128


def measure(job: Job) -> Result:
    model = hooked_gpt2()
    model.embed.requires_grad_(job.method == "eap")  # its EAP starts the backward pass's graph from there
    graph = Graph.from_model(model)
    seconds, _ = timed(partial(score, model, graph, job), job.pairs)
    return Result(seconds, peak_gib(), {job.metric: {name: edge.score.item() for name, edge in graph.edges.items()}})


def score(model: Any, graph: Any, job: Job, pairs: Sequence[Pair]) -> None:
    # Its path is k = 1 … m and edgewise's k = 0 … m − 1. With the prompts exchanged, the points are the same
    # and Δ changes sign. The KL is taken from the first prompt's logits, so there they cannot be exchanged.
    exchanged = (job.method, job.metric) == ("eap-ig", "logit-diff")
    loader = []
    for batch in batches(pairs, model.tokenizer, BATCH_TOKENS):
        clean, corrupted = [p.clean for p in batch], [p.corrupted for p in batch]
        labels = torch.tensor([[token(model.tokenizer, a) for a in (p.answer, p.wrong_answer)] for p in batch])
        loader.append((corrupted, clean, labels.flip(1)) if exchanged else (clean, corrupted, labels))
    method, metric = {"eap": "EAP", "eap-ig": "EAP-IG-inputs"}[job.method], {"kl": _kl, "logit-diff": _diff}[job.metric]
    attribute(model, graph, loader, metric, method, ig_steps=STEPS, quiet=True)


def _diff(logits: Tensor, clean_logits: Tensor, lengths: Tensor, labels: Tensor) -> Tensor:
    right, wrong = logits[:, -1].gather(1, labels).T
    return (right - wrong).sum()


def _kl(logits: Tensor, clean_logits: Tensor, lengths: Tensor, labels: Tensor) -> Tensor:
    patched, clean = logits[:, -1].log_softmax(-1), clean_logits[:, -1].clone().log_softmax(-1)
    return (clean.exp() * (clean - patched)).sum()


if __name__ == "__main__":
    serve(measure)
