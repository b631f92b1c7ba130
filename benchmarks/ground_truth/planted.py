"""A small model whose mechanisms are known, because its weights are set by formula.

A prompt is four symbols and a marker. Each mechanism is a pair of heads: one in layer 0 fetches a symbol to the
marker, and one in layer 1 passes it on to the logits. The marker decides which mechanism acts.

    subtask   prompt     answer             heads
    A         "cafe?"    the first symbol   a0.h0, a1.h1
    B         "3051!"    the first symbol   a0.h0, a1.h1
    C         "3051#"    the third symbol   a0.h2, a1.h3

So A and B share a circuit and no token, while B and C share all but one token and no head. Noise on every weight
gives each of the other edges a small score, as in a trained model.
"""

import random
from functools import partial
from typing import Any

import torch

from edgewise import Example, Prompting, Subtask, Task
from edgewise.models.loading.attention_only import SPECIAL, AttentionOnly, AttentionOnlyConfig, symbol_tokenizer

LETTERS, DIGITS, MARKERS = "abcdefgh", "01234567", "?!#"
TOKENS = [*SPECIAL, *LETTERS, *DIGITS, *MARKERS]
HEADS, D_HEAD, CONTEXT, MARKER_AT = 4, 16, 16, 5
SHARPNESS = 60.0

# Where each kind of information starts in the residual stream.
SYMBOL, POSITION = len(SPECIAL), len(TOKENS)
FETCHED = POSITION + CONTEXT
ANSWER = FETCHED + D_HEAD
D_MODEL = ANSWER + D_HEAD


def task() -> Task:
    kinds = {"A": (LETTERS, "?", 0), "B": (DIGITS, "!", 0), "C": (DIGITS, "#", 2)}
    subtasks = [Subtask(name, partial(_example, *kind)) for name, kind in kinds.items()]
    return Task("planted", subtasks, prompting=Prompting(forced=True))


def _example(symbols: str, marker: str, place: int, rng: random.Random) -> Example:
    while True:
        clean, corrupted = ("".join(rng.choices(symbols, k=4)) + marker for _ in range(2))
        if clean[place] != corrupted[place]:
            return Example(clean, clean[place], corrupted=corrupted, wrong_answer=corrupted[place])


@torch.no_grad()
def model(noise: float = 0.03, seed: int = 0) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    sizes = {"num_attention_heads": HEADS, "head_dim": D_HEAD, "hidden_size": D_MODEL}
    made = AttentionOnly(
        AttentionOnlyConfig(vocab_size=len(TOKENS), max_position_embeddings=CONTEXT, norm=False, **sizes)
    ).eval()
    generator = torch.Generator().manual_seed(seed)
    for weight in made.parameters():
        weight.copy_(noise * torch.randn(weight.shape, generator=generator))
    made.embedding.weight[:, :POSITION] += torch.eye(len(TOKENS))
    made.positions.weight[:, POSITION:FETCHED] += torch.eye(CONTEXT)
    made.lm_head.weight[SYMBOL : SYMBOL + D_HEAD, ANSWER:] += 5 * torch.eye(D_HEAD)
    for markers, position, (fetcher, passer) in ("?!", 1, (0, 1)), ("#", 3, (2, 3)):
        _plant(made.layers[0], fetcher, markers, position, SYMBOL, FETCHED)
        _plant(made.layers[1], passer, markers, MARKER_AT, FETCHED, ANSWER)
    return made, symbol_tokenizer(TOKENS[len(SPECIAL) :])


def _plant(layer: Any, head: int, markers: str, position: int, reads: int, writes: int) -> None:
    """At one of `markers`, the head copies from `position`. Anywhere else it rests on the first token."""
    query, key, value = layer.qkv.weight.view(3, HEADS, D_HEAD, D_MODEL)[:, head]
    gain = SHARPNESS**0.5
    layer.qkv.bias.view(3, HEADS, D_HEAD)[0, head, 0] += gain / 2
    key[0, POSITION] += gain
    query[1, [TOKENS.index(marker) for marker in markers]] += gain
    key[1, POSITION + position] += gain
    value[:, reads : reads + D_HEAD] += torch.eye(D_HEAD)
    layer.out.weight.view(D_MODEL, HEADS, D_HEAD)[writes : writes + D_HEAD, head] += torch.eye(D_HEAD)
