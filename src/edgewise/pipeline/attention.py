"""A few of each subtask's pairs as text, and what each head attends to on them. This is only for the report."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch

from edgewise.engine.pairs import Pair
from edgewise.engine.protocol import Engine
from edgewise.models.classifiers.readers import thumbnail
from edgewise.models.tokenizer import Tokens
from edgewise.progress import ProgressCallback
from edgewise.stats.top_edges import outline
from edgewise.store.folder import Piece
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.store.store import Work
from edgewise.store.summaries import ATTENDED_TOKENS, MOST_PATTERNS, PAIRS_OF_A_SUBTASK, ExamplePair
from edgewise.text import around_difference
from edgewise.workers.pool import StoredJobs
from edgewise.workers.scorer import Scorer

_MOST_TOKENS = 200
_MOST_CHARACTERS = 400


def example_pairs(run: RunScores, jobs: StoredJobs) -> list[ExamplePair]:
    """The stored piece has every head, and depends only on the pairs, so a run that grows keeps it."""
    chosen = {result.name: _first_pairs(result.record.pairs) for result in run.scored()}
    (piece,) = jobs.map(
        "Reading the heads' attention", "attention", [Work(list(chosen.items()), partial(_read, chosen))]
    )
    texts, room = piece.record["pairs"], MOST_PATTERNS // len(piece.record["pairs"])
    of_whole_task, number, examples = _nodes_by_rank(run, None), 0, []
    for result in run.scored():
        heads = _heads_to_keep(piece.record["heads"], room, _nodes_by_rank(run, result.name), of_whole_task)
        for pair in chosen[result.name]:
            positions, percents = piece.tensors["positions"][number], piece.tensors["percents"][number]
            attention = {head: _nonzero(positions[i], percents[i]) for head, i in heads.items()}
            examples.append(ExamplePair(**texts[number] | _response(result, pair), attention=attention))
            number += 1
    return examples


def _first_pairs(pairs: Iterable[Pair]) -> list[Pair]:
    """Each has another prompt."""
    by_prompt: dict[Tokens, Pair] = {}
    for pair in pairs:
        if len(by_prompt) < PAIRS_OF_A_SUBTASK:
            by_prompt.setdefault(pair.prompt_tokens[0], pair)
    return list(by_prompt.values())


def _nodes_by_rank(run: RunScores, subtask: str | None) -> list[str]:
    """The ends of a circuit's drawn edges, from the largest edge down."""
    circuit = run.circuit(subtask)
    top = outline(circuit._values, run.graph, circuit._edges).top_edges
    return [end.partition("<")[0] for each in top for end in each.edge.split("->")]


def _heads_to_keep(heads: Sequence[str], room: int, *rankings: Sequence[str]) -> dict[str, int]:
    """Each head with its number. If there is no room for all, those that come first in any of the `rankings`."""
    numbers = {head: number for number, head in enumerate(heads)}
    if len(heads) <= room:
        return numbers
    ranked = dict.fromkeys(node for node in chain(*zip_longest(*rankings)) if node in numbers)
    return {head: numbers[head] for head in list(ranked)[:room]}


def _nonzero(positions: np.ndarray, percents: np.ndarray) -> list[tuple[int, int]]:
    return [(at, percent) for at, percent in zip(positions.tolist(), percents.tolist(), strict=True) if percent]


def _response(result: SubtaskResult, pair: Pair) -> dict[str, Any]:
    fields = {"subtask": result.name, "response": None, "correct": None}
    if pair.index >= len(result.record.responses):
        return fields
    graded = result.record.responses[pair.index]
    return fields | {"answer": graded.answer, "response": graded.response, "correct": graded.correct}


def _read(chosen: Mapping[str, Sequence[Pair]], scorer: Scorer, on_progress: ProgressCallback) -> Piece:
    """The job that a worker does. Its tensors are [pair, head, `ATTENDED_TOKENS`]."""

    def read(pairs: Sequence[Pair], _: ProgressCallback) -> list[torch.Tensor]:
        lengths = [len(pair.clean) for pair in pairs]
        fit_together = sum(lengths) <= scorer.batch_tokens and max(lengths) <= _MOST_TOKENS
        found = []
        for batch in [pairs] if fit_together else [[pair] for pair in pairs]:
            found += scorer.engine.attention(batch, pooled=max(len(batch[0].clean) - _MOST_TOKENS + 1, 1))
        return found

    largest = [_largest(each) for subtask, pairs in chosen.items() for each in scorer.within_memory(pairs, read)]
    on_progress(1)
    positions, percents = map(np.stack, zip(*largest, strict=True))
    texts = [_as_shown(pair, scorer.engine) for pairs in chosen.values() for pair in pairs]
    return Piece({"positions": positions, "percents": percents}, {"heads": scorer.engine.head_names(), "pairs": texts})


def _largest(weights: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """From [head, position], each head's largest weights: their places among the shown tokens, and their percents."""
    padded = torch.nn.functional.pad(weights, (0, ATTENDED_TOKENS))  # for an input of fewer tokens
    values, places = padded.topk(ATTENDED_TOKENS)
    return places.to(torch.int16).numpy(), (100 * values).round().clamp(0, 100).to(torch.uint8).numpy()


def _as_shown(pair: Pair, engine: Engine) -> dict[str, Any]:
    texts, tokens, images = engine.texts_of(pair), engine.tokens_of(pair), list(map(thumbnail, pair.inputs or ()))
    if len(tokens) > _MOST_TOKENS:
        tokens = [tokens[0], "…", *tokens[2 - _MOST_TOKENS :]]
    prompt, corrupted = around_difference(texts.prompt, texts.corrupted, _MOST_CHARACTERS)
    fields = {"prompt": prompt, "corrupted": corrupted, "answer": texts.answer, "tokens": tokens}
    return fields | {"scored": min(len(pair.answer), len(tokens)), "images": images if images and all(images) else None}
