"""Cutting work into pieces that take about a minute each, by a rough count of the tokens that pass through the model.

The cuts depend on no clock, so a run that is resumed adds up the same pieces as one that never stopped.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from edgewise.engine.batches import chunks
from edgewise.engine.pairs import Pair
from edgewise.options.groups import ScoringOptions
from edgewise.store.examples import SubtaskExamples
from edgewise.tasks.prompting import Prompting
from edgewise.workers.scorer import ModelInfo

T = TypeVar("T")

_FULL_BATCH = 512
_MOST_JOINED = 16
_MOST_SUMS = 2**25  # of blocks and edges, which stay on the device however small a batch is made
_LONG_RESPONSE = 128
_COST_OF_GENERATED_TOKEN = 8  # it waits for the weights, and so costs as much as several tokens in a batch


def cut_subtask(drawn: SubtaskExamples, options: ScoringOptions, model: ModelInfo) -> Iterator[tuple[range, float]]:
    """Each piece's examples, and its cost in tokens."""
    passes = options.passes(model.graph)
    costs = [_cost_of_example(drawn, index, options, passes) for index in range(len(drawn.examples))]
    least = 0 if options.is_exact else _FULL_BATCH * passes  # exact patching fills its batches with edges instead
    for piece in chunks(range(len(costs)), costs.__getitem__, tokens_per_piece(model, least)):
        yield range(piece[0], piece[-1] + 1), sum(costs[index] for index in piece)


def joined(pieces: Sequence[T], cost: Callable[[T], float], options: ScoringOptions, model: ModelInfo) -> list[list[T]]:
    """Pieces in the groups that share their batches. A small subtask fills a CPU's batch, but not a GPU's.

    Mean ablation differs by subtask, as may whether a metric function is flat. Exact patching fills batches with edges.
    """
    if not has_large_batches(model) or options.ablation == "mean" or callable(options.metric) or options.is_exact:
        return [[piece] for piece in pieces]
    budget = tokens_per_piece(model, 0) / 4  # so a subtask of several pieces is never joined with itself
    least_cost = budget * max(1 / _MOST_JOINED, options.blocks * model.graph.n_edges / _MOST_SUMS)
    return list(chunks(pieces, lambda piece: max(cost(piece), least_cost), budget))


def has_large_batches(model: ModelInfo) -> bool:
    return model.record.device.startswith("cuda")


def tokens_per_piece(model: ModelInfo, least: float) -> float:
    """Below some number of parameters, a model is no faster for being smaller."""
    flops_per_minute, smallest_model = (3e15, 3e8) if has_large_batches(model) else (1e13, 1e7)
    return max(flops_per_minute / 2 / max(model.n_parameters, smallest_model), least)


def response_limit(options: ScoringOptions, prompting: Prompting) -> int | None:
    """The most tokens in a response, or None if it only needs room for the answer."""
    is_long = options.is_own_response or prompting.reasons or options.chat
    return options.max_new_tokens or (_LONG_RESPONSE if is_long else None)


def _cost_of_example(drawn: SubtaskExamples, index: int, options: ScoringOptions, passes: float) -> float:
    response_tokens = response_limit(options, drawn.prompting) or 4
    response_cost = len(drawn.examples[index].clean) / 3 + _COST_OF_GENERATED_TOKEN * response_tokens
    if index in drawn.partners:
        return (1 + len(drawn.partners[index])) * response_cost + options.samples * passes * response_tokens
    cost = 1 + (response_cost if index in drawn.to_grade or options.examples != "all" else 0)
    if isinstance(pair := drawn.pairs.get(index), Pair):
        cached = pair.start if options.ablation == "corrupted" else 0
        cost += options.samples * (cached + passes * (len(pair.clean) - cached))
    return cost
