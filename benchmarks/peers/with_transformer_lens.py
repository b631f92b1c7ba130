"""TransformerLens's own edge attribution patching, and a step of training on its native model."""

import time
from collections import Counter
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

from benchmarks.measuring import GPT2, gpt2, peak_gib, seconds
from benchmarks.peers.jobs import WARM_UP, Job, Pair, Result, serve, token
from edgewise.formation.trainer import batches, config_for
from edgewise.options.commands import TrainingOptions

NAMES = {
    "embed": "input",
    "attn_head_out": "a{layer}.h{head}",
    "mlp_out": "m{layer}",
    "mlp_in": "m{layer}",
    "logits": "logits",
    **{f"{letter}_input": f"a{{layer}}.h{{head}}<{letter}>" for letter in "qkv"},
}
SLICES = (256, 128, 64, 32)
"""Rows for each forward and backward pass. Smaller slices stay in the processor's cache."""


def measure(job: Job) -> Result:
    if job.task == "dyck":
        return Result(step_seconds(SLICES[:1] if job.method == "training" else SLICES), peak_gib())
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


def step_seconds(slices: tuple[int, ...]) -> float:
    """As edgewise's is timed, on its sampler's batches, in the slices that were fastest in a short trial."""
    training = TrainingOptions()
    config = {
        "n_layers": training.layers,
        "n_heads": training.heads,
        "d_model": training.width,
        "d_head": training.d_head,
        "n_ctx": training.context,
        "d_vocab": config_for(training).vocab_size,
    }
    model = TransformerBridge.boot_native(config | {"attn_only": True, "normalization_type": "LN"}, device="cpu")
    optimizer = torch.optim.AdamW(
        model.train().parameters(), training.learning_rate, weight_decay=training.weight_decay, fused=True
    )
    losses: list[float] = []

    def ten_steps(rows: int) -> None:
        for tokens, _ in batches(training, range(len(losses), len(losses) + 10), torch.device("cpu")):
            optimizer.zero_grad()
            for part in tokens.split(rows):
                loss = cross_entropy(model(part[:, :-1]).flatten(0, 1), part[:, 1:].flatten())
                (loss * len(part) / len(tokens)).backward()
            optimizer.step()
            losses.append(loss.item())

    ten_steps(SLICES[0])
    best = min(slices, key=lambda rows: seconds(partial(ten_steps, rows)))
    taken = median(seconds(partial(ten_steps, best)) for _ in range(5)) / 10
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"The loss did not fall: from {losses[0]} to {losses[-1]}.")
    return taken


if __name__ == "__main__":
    serve(measure)
