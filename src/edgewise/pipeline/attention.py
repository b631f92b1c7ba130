"""A few of each subtask's pairs as text, and what each head attends to on them. This is only for the report."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch

from edgewise.engine.pairs import UNKNOWN_CLASS, Pair
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.classifiers.readers import thumbnail
from edgewise.models.decoder.transformer import attention_patterns, head_names
from edgewise.models.tokenizer import Tokenizer, Tokens
from edgewise.progress import ProgressCallback
from edgewise.stats.top_edges import outline
from edgewise.store.folder import Piece
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.store.store import Work
from edgewise.store.summaries import ATTENDED_TOKENS, MOST_PATTERNS, PAIRS_OF_A_SUBTASK, ExamplePair
from edgewise.text import around_difference
from edgewise.workers.model_workers import StoredJobs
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
    if isinstance(scorer.model, Classifier):
        shown = [_as_shown(pair, scorer.model) for pairs in chosen.values() for pair in pairs]
        nothing = np.zeros((len(shown), 0, ATTENDED_TOKENS), np.uint8)
        return Piece({"positions": nothing, "percents": nothing}, {"heads": [], "pairs": shown})
    model = scorer.model.transformer

    def read(pairs: Sequence[Pair], _: ProgressCallback) -> list[torch.Tensor]:
        lengths = [len(pair.clean) for pair in pairs]
        fit_together = sum(lengths) <= scorer.batch_tokens and max(lengths) <= _MOST_TOKENS
        found = []
        for batch in [pairs] if fit_together else [[pair] for pair in pairs]:
            rows, n_scored = [pair.clean for pair in batch], [len(pair.answer) for pair in batch]
            found += attention_patterns(model, rows, n_scored, pooled=max(len(rows[0]) - _MOST_TOKENS + 1, 1))
        return found

    largest = [_largest(each) for subtask, pairs in chosen.items() for each in scorer.within_memory(pairs, read)]
    on_progress(1)
    positions, percents = map(np.stack, zip(*largest, strict=True))
    texts = [_as_text(pair, scorer.model.tokenizer) for pairs in chosen.values() for pair in pairs]
    return Piece({"positions": positions, "percents": percents}, {"heads": head_names(model), "pairs": texts})


def _largest(weights: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """From [head, position], each head's largest weights: their places among the shown tokens, and their percents."""
    padded = torch.nn.functional.pad(weights, (0, ATTENDED_TOKENS))  # for an input of fewer tokens
    values, places = padded.topk(ATTENDED_TOKENS)
    return places.to(torch.int16).numpy(), (100 * values).round().clamp(0, 100).to(torch.uint8).numpy()


def _as_shown(pair: Pair, model: Classifier) -> dict[str, Any]:
    """A classifier's pair, which is shown without attention."""
    prompt, corrupted = around_difference(*model.texts_of(pair.inputs, pair.clean, pair.corrupted), _MOST_CHARACTERS)
    images = [thumbnail(name) for name in pair.inputs or ()]
    answer = "" if UNKNOWN_CLASS in pair.answer else model.class_name(pair.answer[0])
    fields = {"prompt": prompt, "corrupted": corrupted, "answer": answer, "tokens": [], "scored": 0}
    return fields | {"images": images if images and all(images) else None}


def _as_text(pair: Pair, tokenizer: Tokenizer) -> dict[str, Any]:
    clean = pair.clean
    # `decode` keeps a token's leading space, but gives nothing for a special token.
    tokens = [tokenizer.decode((token,), clean[:i]) or tokenizer.inner.decode(token) for i, token in enumerate(clean)]
    if len(tokens) > _MOST_TOKENS:
        tokens = [tokens[0], "…", *tokens[2 - _MOST_TOKENS :]]
    prompt, corrupted = map(tokenizer.decode, pair.prompt_tokens)
    prompt, corrupted = around_difference(prompt, corrupted, _MOST_CHARACTERS)
    answer, scored = tokenizer.decode(pair.answer, pair.prompt_tokens[0]), min(len(pair.answer), len(tokens))
    return {"prompt": prompt, "corrupted": corrupted, "answer": answer, "tokens": tokens, "scored": scored}
