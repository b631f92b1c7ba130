"""What all methods share: the loop over batches, and the sums of their scores by block, by example and by position.

A method is a file with a function `score(experiment, batch, options)`, and an entry in `METHODS`. The function returns
a tensor [pair, edge]. The rows are added up by block, and a little of each is kept: a score for each source, and a
sketch of its profile. A method whose edges' scores do not add up to their source's returns `WithNodes`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgewise.circuits.compact import CompactBlocks, sampled_edges
from edgewise.circuits.graph import Graph, Indices, is_large
from edgewise.circuits.soft import Blocks, ExampleScores, PositionSums
from edgewise.engine.batches import Batch, chunks
from edgewise.engine.pairs import Pair
from edgewise.engine.positions import TokenNames, in_order
from edgewise.methods.experiment import Experiment, WithNodes, edges_and_nodes, score_function
from edgewise.methods.large import HalvesCollector, by_source
from edgewise.methods.neurons import NeuronSums
from edgewise.models.devices import release_freed_memory
from edgewise.models.tensors import Scores
from edgewise.options.groups import ScoringOptions
from edgewise.progress import ProgressCallback, ignore_progress, progress_share

PROFILE_POWER = 0.25
"""Logarithms would let the many edges that do nothing decide how alike two circuits are, and the scores themselves
would leave it to a handful. docs/figures.md has the evidence for this choice."""

_BYTES_PER_SCORE = 16  # about four copies, in float32
_LEAST_ROOM = 2**27
_BATCHES_PER_RELEASE = 2  # the batch after a release is some 7% slower, since it must fault all its pages in again
BUCKETS = 4096
_SCORES_AT_ONCE = 2**24
"""A batch has a score for each pair, position and edge. This bounds their number, whatever the graph's size."""

OnBatch = Callable[[Sequence[Pair], Scores, Tensor | None, Tensor | None], None]
"""Is given a batch's pairs, their scores, and their profiles and their nodes' scores if those are made."""


class BlockScores(NamedTuple):
    """The mean scores of the blocks that a subtask's pairs fall into, those blocks' numbers, and each example's row."""

    blocks: Blocks
    numbers: Indices
    examples: ExampleScores
    neurons: list[tuple[str, int]] | None = None
    """Each MLP and its number of neurons, if they were scored."""


def score_blocks(
    experiment: Experiment,
    options: ScoringOptions,
    on_progress: ProgressCallback = ignore_progress,
    sketches: bool = False,
    every_edge: bool = True,
) -> dict[str, BlockScores]:
    """For each subtask that has a pair in the experiment. Pairs of several subtasks can share a batch.

    Profiles and their sketches are made under Fisher's method, and with `sketches` under any.
    A large graph gives `CompactBlocks`, or without `every_edge` only their sample.
    """
    graph, columns = experiment.model.graph, np.arange(len(options.edges)) if options.edges else None
    collectors = defaultdict[str, ExampleCollector](lambda: ExampleCollector(graph, columns))
    row_of = block_rows(experiment.pairs)
    node_sums: list[Tensor] = []
    is_compact = columns is None and is_large(graph.n_edges)
    halves = HalvesCollector() if is_compact and every_edge else None

    def collect(pairs: Sequence[Pair], scores: Scores, profiles: Tensor | None, nodes: Tensor | None) -> None:
        if halves:
            halves.add(pairs, scores)
        if is_compact and nodes is None:
            nodes = by_source(scores, graph)
        if nodes is not None:
            node_sums[:] = node_sums or [nodes.new_zeros(len(row_of), nodes.shape[1])]
            of_pairs = [row_of[pair.subtask, pair.block] for pair in pairs]
            node_sums[0].index_add_(0, torch.tensor(of_pairs, device=nodes.device), nodes)
        for name in dict.fromkeys(pair.subtask for pair in pairs):
            own = [i for i, pair in enumerate(pairs) if pair.subtask == name]
            rows = slice(None) if len(own) == len(pairs) else own
            own_profiles, own_nodes = (None if each is None else each[rows] for each in (profiles, nodes))
            collectors[name].add([pairs[i] for i in own], scores[rows], own_profiles, own_nodes)

    score = partial(score_function(options.method_name), options=options)
    neurons = NeuronSums(experiment.model, row_of, score) if options.neurons else None
    has_profiles, kept = options.has_floor or sketches, sampled_edges(graph.n_edges) if is_compact else slice(None)
    sums = sum_blocks(experiment, neurons or score, on_progress, profiles=has_profiles, on_batch=collect, kept=kept)
    counts, results = pairs_in_blocks(experiment.pairs), {}
    for name, examples in collectors.items():
        numbers = [block for subtask, block in row_of if subtask == name]
        rows = slice(row_of[name, numbers[0]], row_of[name, numbers[-1]] + 1)
        scores, *profiles = (total[rows].numpy() for total in sums)
        nodes = node_sums[0][rows].cpu().numpy() if node_sums else None
        by_neuron = neurons.sums[rows].numpy() if neurons else None
        blocks = Blocks.from_sums(scores, counts[rows], profiles[0] if profiles else None, nodes, by_neuron)
        by_example = replace(blocks, counts=blocks.counts // options.samples)  # each example gives that many pairs
        if halves:
            by_example = CompactBlocks.of(by_example, halves.result(name, options.samples))
        results[name] = BlockScores(
            by_example, np.array(numbers, np.int64), examples.result(), neurons.sizes if neurons else None
        )
    return results


def score_examples(
    experiment: Experiment,
    options: ScoringOptions,
    on_progress: ProgressCallback = ignore_progress,
    edges: Sequence[str] = (),
) -> ExampleScores:
    """Each example's totals and sketch, under any method. With `edges`, their scores take the place of both."""
    graph, columns = experiment.model.graph, None
    if edges and options.is_exact:
        options, columns = options.replace(edges=tuple(edges)), np.arange(len(edges))
    elif edges:
        columns = graph.edge_numbers(edges)
    examples, score = ExampleCollector(graph, columns), partial(score_function(options.method_name), options=options)
    kept = sampled_edges(graph.n_edges) if columns is None else columns
    sum_blocks(experiment, score, on_progress, profiles=not edges, on_batch=examples.add, kept=kept)
    return examples.result()


def method_sums(experiment: Experiment, options: ScoringOptions) -> list[Tensor]:
    """`sum_blocks` for the method that the options name."""
    score = partial(score_function(options.method_name), options=options)
    return sum_blocks(experiment, score, ignore_progress, profiles=options.has_floor)


@torch.inference_mode(False)
@torch.no_grad()
def sum_blocks(
    experiment: Experiment,
    score: Callable[[Experiment, Batch], Scores | WithNodes],
    on_progress: ProgressCallback,
    by_block: bool = False,
    profiles: bool = False,
    on_batch: OnBatch | None = None,
    kept: Indices | slice = slice(None),
) -> list[Tensor]:
    """The scores summed over each block's pairs, as [block, edge]; and with `profiles`, the pairs' profiles too.

    There is a row for each block that has a pair, in order of subtask and block, and a column for each `kept` edge.
    With `by_block`, `score` adds up the pairs of each of `batch.groups` itself, and there are no rows for `on_batch`.
    """
    sums: list[Tensor] = []
    row_of = block_rows(experiment.pairs)
    done = count(1)  # `enumerate` would hold on to each batch while the next is made
    for batch in experiment.batches(on_progress) if by_block else _batches_whose_rows_fit(experiment, on_progress):
        blocks = np.array([row_of[pair.subtask, pair.block] for pair in batch.pairs])
        if by_block:
            blocks, groups = np.unique(blocks, return_inverse=True)
            batch = replace(batch, groups=groups)
        scores, nodes = edges_and_nodes(score(experiment, batch))
        summed = scores[:, kept]
        sums = sums or [scores.new_zeros(len(row_of), summed.shape[1]) for _ in range(2 if profiles else 1)]
        rows = torch.tensor(blocks.tolist(), device=scores.device)
        sums[0].index_add_(0, rows, summed)
        own_profiles = profile_of(summed) if profiles else None
        if own_profiles is not None:
            sums[1].index_add_(0, rows, own_profiles)
        if on_batch:
            on_batch(batch.pairs, scores, own_profiles, nodes)
        del batch, scores, summed, own_profiles  # before the next batch's cache is made
        if next(done) % _BATCHES_PER_RELEASE == 0:
            release_freed_memory(experiment.model.device)
    return [total.cpu() for total in sums]


def _batches_whose_rows_fit(experiment: Experiment, on_progress: ProgressCallback) -> Iterator[Batch]:
    """The pairs' rows of scores take no more memory than a batch's activations, which are freed before they are made.

    That limits the batches only of a model that is very narrow for its number of edges.
    """
    model, pairs = experiment.model, experiment.pairs
    room = max(experiment.batch_tokens * model.bytes_per_token, _LEAST_ROOM)
    for some in chunks(pairs, lambda _: _BYTES_PER_SCORE * model.graph.n_edges, room):
        yield from replace(experiment, pairs=some).batches(progress_share(on_progress, len(some) / len(pairs)))


def pairs_in_blocks(pairs: Sequence[Pair]) -> Indices:
    """How many pairs each row of `sum_blocks` adds up."""
    row_of = block_rows(pairs)
    return np.bincount([row_of[pair.subtask, pair.block] for pair in pairs])


def block_rows(pairs: Sequence[Pair]) -> dict[tuple[str, int], int]:
    """The row of `sum_blocks` for each subtask and block."""
    return {block: row for row, block in enumerate(sorted({(pair.subtask, pair.block) for pair in pairs}))}


def profile_of(scores: Tensor, power: float = PROFILE_POWER) -> Tensor:
    """Each row of `scores`, as a vector whose product with another's is the correlation of their fourth roots.

    A profile has no scale, so every example counts alike. stats/similarity.py compares subtasks by their mean profiles.
    """
    roots = scores.abs().pow_(power)
    roots -= roots.mean(-1, keepdim=True)
    lengths = roots.norm(dim=-1, keepdim=True)
    return roots.div_(lengths.where(lengths > 0, 1))


class ExampleCollector:
    """Takes the scores of batch after batch. With `columns`, those of the scores are kept in place of totals."""

    def __init__(self, graph: Graph, columns: Indices | None = None) -> None:
        self._graph, self._columns = graph, columns
        self._indices: list[int] = []
        self._totals: list[NDArray[np.float32]] = []
        self._sketches: list[NDArray[np.float32]] = []

    def add(self, pairs: Sequence[Pair], scores: Tensor, profiles: Tensor | None, nodes: Tensor | None) -> None:
        self._indices += [pair.index for pair in pairs]
        if self._columns is None and nodes is not None:
            totals = nodes
        elif self._columns is None:
            totals = by_source(scores, self._graph)
        else:
            totals = scores[:, torch.from_numpy(self._columns).to(scores.device)]
        self._totals.append(totals.float().cpu().numpy())
        if profiles is not None:
            self._sketches.append(sketch_of(profiles).float().cpu().numpy())

    def result(self) -> ExampleScores:
        """Under joint-kl an example has a pair for each of its samples, and its row is their mean."""
        indices, samples = np.unique(self._indices, return_counts=True)
        order = np.argsort(self._indices, kind="stable")

        def by_example(batches: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
            rows = np.concatenate(batches)[order]
            if len(rows) == len(indices):
                return rows
            return np.asarray(np.add.reduceat(rows, samples.cumsum() - samples) / samples[:, None], np.float32)

        sketches = by_example(self._sketches).astype(np.float16) if self._sketches else None
        return ExampleScores(indices, by_example(self._totals), sketches)


def sketch_of(profiles: Tensor) -> Tensor:
    """From [row, edge] to [row, bucket], by a count sketch.

    Each edge gets a random sign, and is added to the bucket `edge mod 4096`. The product of two sketches is then an
    unbiased estimate of the product of the two profiles, with a standard error of about 1/64. It is far smaller for two
    profiles that are alike, and there is none on a graph with fewer edges than buckets.
    """
    signed = profiles * torch.from_numpy(_signs(profiles.shape[1])).to(profiles.device)
    if signed.shape[1] <= BUCKETS:
        return signed
    rounds, rest = divmod(signed.shape[1], BUCKETS)
    sketches = signed[:, : rounds * BUCKETS].unflatten(1, (rounds, BUCKETS)).sum(1)
    sketches[:, :rest] += signed[:, rounds * BUCKETS :]
    return sketches


@lru_cache(1)
def _signs(n_edges: int) -> NDArray[np.int8]:
    """Stored sketches depend on these. NumPy promises never to change the numbers that a RandomState gives."""
    return np.where(np.random.RandomState(0).random_sample(n_edges) < 0.5, 1, -1).astype(np.int8)


@torch.inference_mode(False)
@torch.no_grad()
def score_positions(
    experiment: Experiment,
    options: ScoringOptions,
    token_names: Mapping[Pair, TokenNames],
    on_progress: ProgressCallback = ignore_progress,
) -> PositionSums:
    """Scores by position: c(e, p) = L(edge e ablated at the tokens of position p) − L(clean).

    Every method estimates this as it does c(e), with Δ set to zero at the other tokens. Under `eap` and `eap-ig` the
    positions' scores add up to c(e). Fisher and exact scores do not, since they include how positions act together.
    Under the default ablation nothing differs before a pair's first difference, so those tokens have no position.
    """
    graph, pairs = experiment.model.graph, experiment.pairs
    first = {pair: pair.start if experiment.constant is None else 0 for pair in pairs}
    names = in_order((pair, token_names[pair], first[pair]) for pair in pairs)
    score, edges = score_function(options.method_name), options.edge_numbers(graph)
    sources = torch.from_numpy(graph.edge_sources[edges])
    by_edge = torch.zeros(len(names), len(edges), dtype=torch.float64)
    counts = np.bincount([pair.block for pair in pairs])
    by_node = torch.zeros(len(counts), len(names), len(graph.sources), dtype=torch.float64)

    for some in chunks(pairs, lambda _: len(names) * len(edges), _SCORES_AT_ONCE):
        for batch in replace(experiment, pairs=some).batches(progress_share(on_progress, len(some) / len(pairs))):
            positions = np.array([names.index(name) for p in batch.pairs for name in token_names[p][first[p] :]])
            batch = replace(batch, positions=positions, n_positions=len(names))
            scores, nodes = edges_and_nodes(score(experiment, batch, options))
            for i, (pair, own) in enumerate(zip(batch.pairs, scores.cpu().unflatten(1, by_edge.shape), strict=True)):
                by_edge += own
                if nodes is None:
                    by_node[pair.block].index_add_(1, sources, own.double())
                else:
                    by_node[pair.block] += nodes[i].cpu().view(by_node.shape[1:])
            del batch, scores  # before the next batch's cache is made
            release_freed_memory(experiment.model.device)
    return PositionSums(names, by_edge.float().numpy(), by_node.float().numpy(), counts)
