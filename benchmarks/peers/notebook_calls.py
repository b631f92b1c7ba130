"""Each tool's way to knock out a part of GPT-2, and to keep its activations. Each is imported in its own process.

Every call goes from some IOI pairs, all of one length, to a list of tensors with a row for each clean prompt. The sweep
ablates some edges out of `m0` in turn, from the corrupted prompt. It gives one row: each edge's mean effect.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.measuring import GPT2, gpt2, seconds

Rows = list[dict[str, str]]
Calls = dict[str, Callable[[Rows], Any]]
LAYERS, HEADS, D_HEAD = 12, 12, 64
LAYER, HEAD = 9, 9
_SECONDS = 0.6  # for which each call is repeated


def swept_heads(n_pairs: int) -> list[tuple[int, int]]:
    """Every later head on one pair, and one head of each layer on more, so that both are about as much work."""
    return list(product(range(1, LAYERS), range(HEADS) if n_pairs == 1 else [HEAD]))


def edgewise_calls() -> Calls:
    import edgewise

    model, head = edgewise.PatchableModel(GPT2, device="cpu"), f"a{LAYER}.h{HEAD}"

    def sweep(rows: Rows) -> list[float]:
        edges = [f"m0->a{layer}.h{head}<v>" for layer, head in swept_heads(len(rows))]
        run = edgewise.circuit(
            rows, model, method="exact", metric="logit-diff", edges=edges, accuracy_n=0, progress=False
        )
        return run.circuit().scores[edges].tolist()

    return {
        "sweep": sweep,
        "head": lambda rows: model.logits(_clean(rows), ablate=head, last=1),
        "edge": lambda rows: model.logits(_clean(rows), ablate=f"m0->{head}<v>", last=1),
        "stream": lambda rows: model.activations(_clean(rows), [f"resid{layer + 1}" for layer in range(LAYERS)]),
        "nodes": lambda rows: model.activations(_clean(rows), ["a*", "m*"]),
    }


def edgewise_in_common_form(job: str, by_prompt: Any) -> list[Tensor]:
    if job == "sweep":
        return [torch.tensor([by_prompt])]
    if job in ("head", "edge"):
        return [torch.stack(by_prompt)]
    by_name = {name: torch.stack([each[name] for each in by_prompt]) for name in by_prompt[0]}
    if job == "stream":
        return list(by_name.values())
    heads = [torch.stack([by_name[f"a{layer}.h{head}"] for head in range(HEADS)], 2) for layer in range(LAYERS)]
    return [x for layer in range(LAYERS) for x in (heads[layer], by_name[f"m{layer}"])]


def transformer_lens_calls() -> Calls:
    """Each head's own input and output are switched on only for the call that needs them."""
    from transformer_lens.model_bridge import TransformerBridge

    weights, tokenizer = gpt2()
    model = TransformerBridge.boot_transformers(GPT2, hf_model=weights, tokenizer=tokenizer, device="cpu").eval()

    def tokens(rows: Rows, *, results: bool = False, inputs: bool = False) -> Tensor:
        model.set_use_attn_result(results)
        model.set_use_split_qkv_input(inputs)
        return _ids(tokenizer, rows)

    def head(rows: Rows) -> list[Tensor]:
        hooks = [(f"blocks.{LAYER}.attn.hook_z", lambda z, hook: z.index_fill_(2, torch.tensor([HEAD]), 0))]
        return [model.run_with_hooks(tokens(rows), fwd_hooks=hooks, logits_to_keep=1)]

    def edge(rows: Rows) -> list[Tensor]:
        kept, only = [], torch.eye(HEADS)[HEAD, :, None]
        hooks = [
            ("blocks.0.hook_mlp_out", lambda x, hook: kept.append(x)),
            (f"blocks.{LAYER}.attn.hook_v_input", lambda x, hook: x - only * kept[0][:, :, None]),
        ]
        return [model.run_with_hooks(tokens(rows, inputs=True), fwd_hooks=hooks, logits_to_keep=1)]

    def sweep(rows: Rows) -> list[Tensor]:
        """One batch has a clean copy of the prompts, and a copy for each edge."""
        clean, name, heads = tokens(rows, inputs=True), "blocks.0.hook_mlp_out", swept_heads(len(rows))
        both = torch.cat([clean, _ids(tokenizer, rows, "corrupted")])
        ours, theirs = model.run_with_cache(both, names_filter=name, stop_at_layer=1)[1][name].chunk(2)

        def ablate(x: Tensor, hook: Any) -> Tensor:
            x = x.clone()
            for copy, (layer, head) in zip(x.split(len(rows))[1:], heads, strict=True):
                if layer == hook.layer():
                    copy[:, :, head] += theirs - ours
            return x

        hooks = [(f"blocks.{layer}.attn.hook_v_input", ablate) for layer in range(1, LAYERS)]
        logits = model.run_with_hooks(clean.repeat(1 + len(heads), 1), fwd_hooks=hooks, logits_to_keep=1)
        logits, each = logits.view(1 + len(heads), len(rows), -1), range(len(rows))
        right, wrong = (_ids(tokenizer, rows, column)[:, 1] for column in ("answer", "wrong_answer"))
        leads = (logits[:, each, right] - logits[:, each, wrong]).mean(1)
        return [(leads[1:] - leads[0])[None]]

    def cached(ids: Tensor, *places: str) -> list[Tensor]:
        names = [f"blocks.{layer}.{place}" for layer in range(LAYERS) for place in places]
        _, cache = model.run_with_cache(ids, names_filter=names, logits_to_keep=1)
        return [cache[name] for name in names]

    return {
        "head": head,
        "edge": edge,
        "sweep": sweep,
        "stream": lambda rows: cached(tokens(rows), "hook_resid_post"),
        "nodes": lambda rows: cached(tokens(rows, results=True), "attn.hook_result", "hook_mlp_out"),
    }


def nnsight_calls() -> Calls:
    """It reaches modules, so a head's output is computed here. It has no edges."""
    import nnsight

    weights, tokenizer = gpt2()
    model = nnsight.NNsight(weights)

    def head(rows: Rows) -> list[Tensor]:
        with model.trace(_ids(tokenizer, rows), use_cache=False, logits_to_keep=1):
            model.transformer.h[LAYER].attn.c_proj.input[..., HEAD * D_HEAD : (HEAD + 1) * D_HEAD] = 0
            logits = nnsight.save(model.output.logits)
        return [logits]

    def stream(rows: Rows) -> list[Tensor]:
        kept = []
        with model.trace(_ids(tokenizer, rows), use_cache=False) as tracer:
            for block in model.transformer.h:
                kept.append(block.output)
            tracer.stop()
        return kept

    def nodes(rows: Rows) -> list[Tensor]:
        kept = []
        with model.trace(_ids(tokenizer, rows), use_cache=False) as tracer:
            for block in model.transformer.h:
                z, matrix = block.attn.c_proj.input.unflatten(-1, (HEADS, -1)), block.attn.c_proj.weight
                kept.append(torch.einsum("bthk,hkd->bthd", z, matrix.unflatten(0, (HEADS, -1))))
                kept.append(block.mlp.output)
            tracer.stop()
        return kept

    return {"head": head, "stream": stream, "nodes": nodes}


def _clean(rows: Rows) -> list[str]:
    return [row["clean"] for row in rows]


def _ids(tokenizer: Any, rows: Rows, column: str = "clean") -> Tensor:
    encoded = tokenizer([row[column] for row in rows])["input_ids"]
    return torch.tensor([[tokenizer.bos_token_id, *ids] for ids in encoded])


@torch.no_grad()
def measure(tool: str, rows: Rows) -> dict[tuple[str, int], tuple[float, list[Tensor]]]:
    """By job and number of prompts: the median seconds after a first call, and that call's last two rows."""
    calls = {"edgewise": edgewise_calls, "transformer-lens": transformer_lens_calls, "nnsight": nnsight_calls}[tool]()
    results = {}
    for (job, call), some in product(calls.items(), (rows[:1], rows)):
        values = edgewise_in_common_form(job, call(some)) if tool == "edgewise" else call(some)
        values, times = [x[-2:].clone() for x in values], []
        while sum(times) < _SECONDS:
            times.append(seconds(partial(call, some)))
        results[job, len(some)] = median(times), values
    return results


if __name__ == "__main__":
    torch.save(measure(sys.argv[1], json.load(sys.stdin)), sys.argv[2])
