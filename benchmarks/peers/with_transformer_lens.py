"""TransformerLens's own edge attribution patching, and a step of training on its native model."""

import statistics
import time
from collections import Counter
from functools import partial
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

from benchmarks.measuring import GPT2, gpt2, peak_gib, seconds
from benchmarks.peers.jobs import WARM_UP, Job, Pair, Result, serve, token

NAMES = {
    "embed": "input",
    "attn_head_out": "a{layer}.h{head}",
    "mlp_out": "m{layer}",
    "mlp_in": "m{layer}",
    "logits": "logits",
    **{f"{letter}_input": f"a{{layer}}.h{{head}}<{letter}>" for letter in "qkv"},
}
DYCK = {"n_layers": 2, "n_heads": 3, "d_model": 96, "d_head": 32, "n_ctx": 64, "d_vocab": 6}
BATCH = 256
SLICES = (256, 128, 64, 32)
"""Rows for each forward and backward pass. Smaller slices stay in the processor's cache."""


def measure(job: Job) -> Result:
    if job.method == "training":
        return Result(step_seconds(), peak_gib())
    weights, tokenizer = gpt2()
    weights.set_attn_implementation("eager")
    model = TransformerBridge.boot_transformers(GPT2, hf_model=weights, tokenizer=tokenizer, device="cpu").eval()
    model.requires_grad_(False).embed.requires_grad_(True)  # it needs a graph, but takes no weight's gradient
    scores: Counter[str] = Counter()
    score(model, WARM_UP)
    taken = 0.0
    for pair in job.pairs:  # it scores one pair at a time in any case
        started = time.perf_counter()
        by_position = score(model, pair)
        taken += time.perf_counter() - started
        for (source, destination), value in by_position.items():
            scores[f"{_name(source)}->{_name(destination)}"] += value / len(job.pairs)
        del by_position
    return Result(taken / len(job.pairs), peak_gib(), {job.metric: dict(scores)})


def score(model: Any, pair: Pair) -> dict[tuple[Any, Any], float]:
    """It takes the gradient on the second prompt and Δ towards the first, so the corrupted one goes first."""
    right, wrong = token(model.tokenizer, pair.answer), token(model.tokenizer, pair.wrong_answer)
    prompts = (model.to_tokens(text, prepend_bos=True) for text in (pair.corrupted, pair.clean))
    config = EdgeAttributionConfig(granularity="edge")
    return attribution_patch(model, *prompts, lambda out: out[0, -1, right] - out[0, -1, wrong], config).edge_scores


def _name(node: Any) -> str:
    return NAMES[node.kind].format(layer=node.layer, head=node.head)


def step_seconds() -> float:
    """The median of 30 steps, in the slices that were fastest in a short trial."""
    model = TransformerBridge.boot_native({**DYCK, "attn_only": True, "normalization_type": "LN"}, device="cpu").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01, fused=True)
    tokens = torch.randint(2, DYCK["d_vocab"], (BATCH, DYCK["n_ctx"]), generator=torch.Generator().manual_seed(0))
    losses = []

    def step(rows: int) -> None:
        optimizer.zero_grad()
        for part in tokens.split(rows):
            loss = model(part, return_type="loss")
            (loss * rows / BATCH).backward()
        optimizer.step()
        losses.append(loss.item())

    def median(rows: int, steps: int) -> float:
        return statistics.median(seconds(partial(step, rows)) for _ in range(steps))

    taken = median(min(SLICES, key=partial(median, steps=5)), 30)
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"The loss did not fall: from {losses[0]} to {losses[-1]}.")
    return taken


if __name__ == "__main__":
    serve(measure)
