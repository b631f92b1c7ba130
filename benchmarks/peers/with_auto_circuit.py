"""auto-circuit's gradients of edge masks: at 0, which is EAP, or integrated over five points from 0 to 1."""

import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from auto_circuit.data import load_datasets_from_json
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.utils.graph_utils import patchable_model

from benchmarks.measuring import peak_gib
from benchmarks.peers.hooked import hooked_gpt2
from benchmarks.peers.jobs import STEPS, Job, Pair, Result, batches, serve, timed

BATCH_TOKENS = {"ioi": 64, "addition": 256}
NAMES = {
    "Resid Start": "input",
    "Resid End": "logits",
    r"MLP (\d+)": r"m\1",
    r"A(\d+)\.(\d+)": r"a\1.h\2",
    r"\.([QKV])": r"<\1>",
}


def measure(job: Job) -> Result:
    model = patchable_model(hooked_gpt2(), factorized=True, slice_output="last_seq", separate_qkv=True)
    seconds, scores = timed(partial(score, model, job), job.pairs)
    named = {_name(edge.name): edge.prune_score(scores).item() for edge in model.edges}
    return Result(seconds, peak_gib(), {"logit-diff": named})


def score(model: Any, job: Job, pairs: Sequence[Pair]) -> dict[str, torch.Tensor]:
    points, path = (1, {"mask_val": 0.0}) if job.method == "eap" else (STEPS, {"integrated_grad_samples": STEPS - 1})
    totals = dict.fromkeys(model.patch_masks, 0.0)
    for batch in batches(pairs, model.wrapped_model.tokenizer, BATCH_TOKENS[job.task]):
        loader = _loader(model.wrapped_model, batch)
        model.kv_caches = {len(batch): loader.kv_cache}
        gradients = mask_gradient_prune_scores(model, loader, None, "logit", "avg_diff", **path)
        for module, gradient in gradients.items():  # of minus the batch's mean, summed over the points
            totals[module] -= gradient * len(batch) / (len(pairs) * points)
    return totals


def _loader(model: Any, batch: Sequence[Pair]) -> Any:
    """One for each batch: a loader caches its first batch's prefixes for all, and here the prefixes differ."""
    prompts = [
        {"clean": p.clean, "corrupt": p.corrupted, "answers": [p.answer], "wrong_answers": [p.wrong_answer]}
        for p in batch
    ]
    sizes = {"batch_size": len(batch), "train_test_size": (len(batch), 0)}
    with TemporaryDirectory() as folder:
        path = Path(folder, "prompts.json")
        path.write_text(json.dumps({"prompts": prompts}))
        return load_datasets_from_json(model, path, torch.device("cpu"), tail_divergence=True, **sizes)[0]


def _name(name: str) -> str:
    for theirs, ours in NAMES.items():
        name = re.sub(theirs, ours, name)
    return name.lower()


if __name__ == "__main__":
    serve(measure)
