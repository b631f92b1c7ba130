"""What `track` names on a real model: zeroed heads, copies, rounded weights, sharper logits, and pure noise.

python -m benchmarks.tracking [MODEL] [N]
"""

import copy
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgewise
from edgewise.pipeline.held_out import scores_with_origins
from edgewise.stats.series import NodeBlocks, changes_between

SPLITS = 2000


def node_blocks(model, tokenizer, n):
    run = edgewise.circuit("ioi", model, tokenizer=tokenizer, method="fisher", n=n, accuracy_n=0, progress=False)
    return NodeBlocks.of(scores_with_origins(run._scores), run._record.graph), run._record.graph.sources


@torch.no_grad()
def changed_copy(model, change):
    model = copy.deepcopy(model)
    change(model)
    return model


def zero(head):
    layer, number = map(int, head[1:].split(".h"))

    def change(model):
        attention = model.transformer.h[layer].attn
        attention.c_proj.weight[number * attention.head_dim : (number + 1) * attention.head_dim] = 0

    return change


def round_weights(model):
    for weight in model.parameters():
        weight.copy_(weight.half())


def sharpen(model):
    model.transformer.ln_f.weight *= 1.5
    model.transformer.ln_f.bias *= 1.5


def false_alarms(blocks, names):
    """Different examples on the two sides are far noisier than paired ones, and no node differs."""
    rng, half, alarms = np.random.default_rng(0), len(blocks.weights) // 2, 0
    for _ in range(SPLITS):
        order = rng.permutation(len(blocks.weights))
        sides = (NodeBlocks(blocks.scores[rows], np.full(half, 1 / half)) for rows in (order[:half], order[-half:]))
        alarms += bool(changes_between(*sides, names).nodes)
    return alarms / SPLITS


def main(name="openai-community/gpt2", n=2):
    """The model must have GPT-2's architecture. `n` is for each of the eight subtasks of `ioi`."""
    model, tokenizer, n = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name), int(n)
    intact, names = node_blocks(model, tokenizer, n)
    heads = [names[i] for i in np.argsort(-intact.shares) if ".h" in names[i]]
    changes = {
        f"{head} zeroed": zero(head) for head in (heads[0], heads[len(heads) // 10], heads[len(heads) // 2], heads[-1])
    }
    changes |= {"a copy": lambda model: None, "rounded to float16": round_weights, "logits × 1.5": sharpen}
    for title, change in changes.items():
        found = changes_between(intact, node_blocks(changed_copy(model, change), tokenizer, n)[0], names)
        share = f" (a share of {intact.shares[names.index(title.split()[0])]:.4%})" if "zeroed" in title else ""
        first = [f"{each.node} × {each.factor.value:.2g}" for each in found.nodes[:3]]
        print(f"{title}{share}: scale {found.scale:.2f}, {len(found.nodes)} named, first {first}", flush=True)
    print(
        f"Any node is named in {false_alarms(intact, names):.1%} of {SPLITS:,} random splits of one model's examples."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
