"""What activation patching found, in plain sentences."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from edgewise.methods.patching_result import PatchingResult
from edgewise.text import counted


def patching_findings(result: PatchingResult) -> Iterator[str]:
    """The answer comes first, and then what it is a share of."""
    metric = f"the metric ({result.metric})" if result.metric else "the metric"
    is_noise = abs(result.clean - result.corrupted) <= 2 * (result.difference_error or 0)
    if not is_noise:
        strongest = [_strongest(result, place) for place in result.heads]
        first, *others = (sentence for _, sentence in sorted(strongest, key=lambda each: -each[0]))
        yield f"{first} of the difference that the corrupted prompts make to {metric}."
        yield from (f"{sentence}." for sentence in others)
    yield (
        f"Over {counted(result.n, 'pair', 'pairs')}, {metric} is {result.clean:z.3g} on the clean prompts and "
        f"{result.corrupted:z.3g} on the corrupted ones."
    )
    if is_noise:
        yield "That difference is within its noise, so recoveries, which are shares of it, mean little."
    if example := result.example:
        texts = example.clean, example.corrupted, example.answer, example.wrong_answer
        clean, corrupted, answer, wrong = (json.dumps(text, ensure_ascii=False) for text in texts)
        against = f" rather than {wrong}" if example.wrong_answer else ""
        yield f"One pair's clean prompt is {clean}, its corrupted one {corrupted}, and its answer {answer}{against}."


def _strongest(result: PatchingResult, place: str) -> tuple[float, str]:
    """The highest recovery of a head that is patched at `place`, and the sentence that reports it."""
    heads = result.heads[place]
    layer, head = highest_head(heads.recovery)
    recovery, error = heads.recovery[layer][head] or 0.0, heads.error[layer][head]
    spread = "" if error is None else f" ± {100 * error:.0f}"
    name = result.node_name(layer, head)
    return recovery, f"Patched at the {place}, {name} recovers the most: {100 * recovery:z.0f}{spread}%"


def highest_head(scores: Any) -> tuple[int, int]:
    """The layer and the head with the highest score. `scores` has a row, of any length, for each layer."""
    layer = int(np.argmax([np.max(row, initial=-np.inf) for row in scores]))
    return layer, int(np.argmax(scores[layer]))
