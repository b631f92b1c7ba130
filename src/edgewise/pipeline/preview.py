"""Pairs as a reader sees them. No figure depends on this.

Before a run, that is a table's first pair as tokens, or a few pairs for `--dry-run`. In the report, it is a few
of each subtask's pairs, with what each head attends to on them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import torch

from edgewise.engine.batches import in_turns
from edgewise.engine.pairs import UNKNOWN_CLASS, Pair
from edgewise.engine.protocol import Engine
from edgewise.models.classifiers.readers import thumbnail
from edgewise.models.tokenizer import PART_OF_A_CHARACTER, Tokens
from edgewise.pipeline.examples import SubtaskExamples, shown_pairs
from edgewise.pipeline.pairs import make_pairs
from edgewise.progress import ProgressCallback
from edgewise.stats.top_edges import outline
from edgewise.store.folder import Piece
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.store.store import Work
from edgewise.store.summaries import ATTENDED_TOKENS, MOST_PATTERNS, ExamplePair
from edgewise.tasks.examples import Example
from edgewise.text import around_difference
from edgewise.workers.pool import ModelWorkers, StoredJobs
from edgewise.workers.scorer import Scorer

TokenRow = tuple[str, str, str]
"""Positions, a mark and tokens. The marks are words, so they need no colour."""

_SHOWN_PAIRS = 3
_MOST_TOKENS = 12  # of one stretch
_MOST_STRETCHES = 12  # of the pair that is shown before a run


def some_pairs(subtasks: Sequence[SubtaskExamples], workers: ModelWorkers) -> Iterator[tuple[str, list[TokenRow]]]:
    """One pair of each subtask comes before a second of any."""
    singles = [[drawn.subset([index]) for index in drawn.usable()[:_SHOWN_PAIRS]] for drawn in subtasks]
    for single in islice(in_turns(singles), _SHOWN_PAIRS):
        if stretches := workers.call(_stretches_of_example, single):
            yield f"Example {single.to_score[0] + 1} of subtask {single.name!r}", list(chain(*stretches))


def first_pair(subtasks: Sequence[SubtaskExamples], workers: ModelWorkers) -> str:
    singles = (drawn.subset([index]) for drawn in subtasks for index in drawn.usable())
    for single in islice(singles, _SHOWN_PAIRS):
        if stretches := workers.call(_stretches_of_example, single):
            return describe_first_pair(single.name, single.to_score[0], stretches)
    return "The first examples give no pair to show."


def describe_first_pair(subtask: str, index: int, stretches: list[list[TokenRow]]) -> str:
    if len(stretches) > _MOST_STRETCHES:
        stretches = [*stretches[: _MOST_STRETCHES // 2], [("...", "", "")], *stretches[-_MOST_STRETCHES // 2 :]]
    lines = [f"  {at:<10} {mark:<15}  {tokens}".rstrip() for rows in stretches for at, mark, tokens in rows]
    return "\n".join(
        [f"The first pair is example {index + 1} of subtask {subtask!r}. The model is given this:", *lines]
    )


def _stretches_of_example(scorer: Scorer, single: SubtaskExamples) -> list[list[TokenRow]]:
    """Nothing, if the example gives no pair. A pair that is made of the model's response has to wait for that."""
    pairs = make_pairs(scorer.with_options(examples="all"), single)[0]
    return list(stretches_of(pairs[0], single.examples[pairs[0].index], scorer)) if pairs else []


def stretches_of(pair: Pair, example: Example, scorer: Scorer) -> Iterator[list[TokenRow]]:
    """A stretch is neighbouring positions that all differ or all do not, and are all scored or all not."""
    if not scorer.engine.tokens_of(pair):
        texts = scorer.engine.texts_of(pair)
        clean, corrupted = repr(texts.prompt[:200]), repr(texts.corrupted[:200])
        label = [("", "SCORED: class", repr(texts.answer))] if texts.answer else []
        yield [("all", "DIFFERS: clean", clean), ("", "     corrupted", corrupted), *label]
        return
    spellings, first_scored = scorer.model.tokenizer.spellings, pair.prompt_length - 1
    against, taken = _corrupted_by_token(pair), 0
    written, other = spellings(pair.clean), spellings(pair.corrupted)
    known = () if UNKNOWN_CLASS in pair.answer else pair.answer
    following = spellings(pair.prompt_tokens[0] + known)[pair.prompt_length :]

    def of_answer(spelt: Iterable[str], answer: str | None) -> str:
        """A metric that compares two answers scores only the token at which they part."""
        return _quoted([f"(part of {answer})" if text == PART_OF_A_CHARACTER and answer else text for text in spelt])

    def alone(tokens: Tokens) -> list[str]:
        return [spellings((*pair.clean[-8:], token))[-1] for token in tokens]

    kinds = groupby(range(len(pair.clean)), lambda i: (against[i] != pair.clean[i : i + 1], i >= first_scored))
    for (differs, is_scored), group in kinds:
        start, *rest = group
        stop = start + len(rest) + 1
        rows = [(span(start, stop - 1), "DIFFERS: clean" if differs else "same", _quoted(written[start:stop]))]
        given, taken = taken, taken + sum(map(len, against[start:stop]))
        if differs:
            rows.append(("", "     corrupted", _quoted(other[given:taken]) or "(nothing)"))
        if is_scored:
            answer = of_answer(
                alone(pair.right) or following[start - first_scored : stop - first_scored],
                example.answer if example.has_answer else None,
            )
            answer = f"{answer}, the model's own" if pair.is_own_answer else answer or "any token"
            is_compared = scorer.options.metric in ("logit-diff", "prob-diff")
            rival = f" against {of_answer(alone(pair.wrong), example.wrong_answer)}" if is_compared else ""
            rows.append(("", "SCORED: next is", answer + rival))
        yield rows


def _corrupted_by_token(pair: Pair) -> list[Tokens]:
    """The corrupted input, cut into a piece for each clean token. A shared counterpart goes to the last one's."""
    places, pieces, taken = pair.counterparts, [], 0
    for place, following in zip(places, (*places[1:], None), strict=True):
        stop = place + (place != following)
        pieces.append(pair.corrupted[taken:stop])
        taken = stop
    return pieces


def span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}-{high}"


def _quoted(tokens: Sequence[str]) -> str:
    """Each token's text in quotes, with its spaces and escapes."""
    if len(tokens) > _MOST_TOKENS:
        return f"{_quoted(tokens[: _MOST_TOKENS // 3])} ... {_quoted(tokens[-_MOST_TOKENS // 2 :])}"
    return " ".join(map(repr, tokens))


_LONGEST_INPUT = 200
_MOST_CHARACTERS = 400


def example_pairs(run: RunScores, jobs: StoredJobs) -> list[ExamplePair]:
    """The stored piece has every head, and depends only on the pairs, so a run that grows keeps it."""
    chosen = {result.name: shown_pairs(result.record.pairs) for result in run.scored()}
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
    ranked = dict.fromkeys(node for node in in_turns(rankings) if node in numbers)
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
        fit_together = sum(lengths) <= scorer.batch_tokens and max(lengths) <= _LONGEST_INPUT
        found = []
        for batch in [pairs] if fit_together else [[pair] for pair in pairs]:
            found += scorer.engine.attention(batch, pooled=max(len(batch[0].clean) - _LONGEST_INPUT + 1, 1))
        return found

    largest = list[tuple[np.ndarray, np.ndarray]]()
    for pairs in chosen.values():
        largest += map(_largest, scorer.within_memory(pairs, read))
        on_progress(1 / len(chosen))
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
    if len(tokens) > _LONGEST_INPUT:
        tokens = [tokens[0], "…", *tokens[2 - _LONGEST_INPUT :]]
    prompt, corrupted = around_difference(texts.prompt, texts.corrupted, _MOST_CHARACTERS)
    fields = {"prompt": prompt, "corrupted": corrupted, "answer": texts.answer, "tokens": tokens}
    return fields | {"scored": min(len(pair.answer), len(tokens)), "images": images if images and all(images) else None}
