"""Pairs in batches, with the same calls on a batch whatever runs it.

A decoder's batch is packed. Before a pair's first difference Δ is zero, so those tokens are only cached. Any other
network takes its inputs whole.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.circuits.graph import Indices
from edgewise.engine.pairs import Pair, counterparts_around
from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.encoder import Encoder
from edgewise.models.classifiers.network import Inputs, Network, NetworkRunner, Pass
from edgewise.models.decoder.gradients import Gradients, add_edge_products
from edgewise.models.decoder.packing import PackedBatch, Prefixes
from edgewise.models.decoder.patching import knock_out, patch_edges
from edgewise.models.decoder.transformer import LONG_ROW, Recording, Transformer
from edgewise.models.decoder.weighted import CircuitRunner
from edgewise.models.tensors import Buffers, FinalStream, Outputs, Stream
from edgewise.models.tokenizer import common_length
from edgewise.progress import ProgressCallback, ProgressTally, ignore_progress, progress_share

T = TypeVar("T")
AnyNetwork = Transformer | Network
Runner = CircuitRunner | NetworkRunner


class Unaligned(NamedTuple):
    """A batch's corrupted inputs as they were written, where their tokens do not stand at the clean ones' places."""

    packed: Any
    embedding: Stream
    places: Tensor
    """Each clean token's counterpart among these tokens: as [token], or for an encoder as [example, token]."""

    def lined_up(self, x: Tensor) -> Tensor:
        """From a value at each corrupted token, to one at each clean token."""
        places = self.places.to(x.device)
        if places.ndim == 1:
            return x[places]
        return x.take_along_dim(places.view(len(places), *[1] * (x.ndim - 3), -1, 1), -2)


@dataclass(frozen=True, eq=False)
class Batch(ABC):
    model: AnyNetwork
    pairs: Sequence[Pair]
    packed: Any  # a Transformer's `PackedBatch`, or a Network's `Inputs`
    clean: Stream  # the embeddings
    corrupted: Stream  # at each clean token, the embedding of its counterpart
    lengths: Indices
    """How many of the batch's tokens each pair has."""
    groups: Indices
    """For each pair, the row of a method's scores that it is added to."""
    variants: int
    """How many patched copies of the batch to run at once."""
    tokens_at_once: int
    """How many tokens `contract` expands to d_model at once."""
    on_progress: ProgressCallback
    """Slow work may report fractions of the batch. The rest is reported when the batch is done."""
    positions: Indices | None = None
    """For scores by position, each token's position. A row of scores then has every edge at each position in turn."""
    n_positions: int = 1
    unaligned: Unaligned | None = None

    @cached_property
    @torch.no_grad()
    def clean_final(self) -> FinalStream:
        return self.model.final_stream(self.clean, self.packed)

    def run(self, embedding: Stream) -> tuple[Outputs, FinalStream]:
        return self.model.run(embedding, self.packed)

    def run_corrupted(self) -> tuple[Outputs, FinalStream]:
        """The model's own run on the corrupted inputs. The outputs are those at each clean token's counterpart."""
        if self.unaligned is None:
            return self.run(self.corrupted)
        return self.model.run_lined_up(
            self.unaligned.embedding, self.unaligned.packed, self.unaligned.lined_up, self.packed
        )

    @torch.enable_grad()
    def backward(
        self,
        embedding: Stream,
        objective: Callable[[FinalStream], Tensor],
        into: Gradients,
        added: Mapping[str, Tensor] = {},
    ) -> Recording | Pass:
        """Run from `embedding`, and add the objective's gradient at every destination `into` the sum.

        What is `added` under a sublayer's name goes into the stream with that sublayer's output.
        """
        run = self.model.record(embedding.detach().requires_grad_(), self.packed, added=added)
        into.add(objective(run.final_stream()), run, at_writes=self.unaligned is not None)
        return run

    @abstractmethod
    def contract(
        self, delta: Outputs, gradients: Sequence[Gradients], pairs: slice = slice(None), buffers: Buffers | None = None
    ) -> Float[Tensor, "gradient group edge"]:
        """Δ · ∇ for every edge, summed over the tokens of each group that `pairs` belong to."""

    @abstractmethod
    def patched(self, run: Any, delta: Outputs, edges: Indices) -> Iterator[tuple[Indices, FinalStream]]:
        """Repeat a recorded `run` with each edge patched. Yields some places in `edges`, and their final streams."""

    @abstractmethod
    def without(self, sets: Sequence[Indices], ablated: Outputs) -> Iterator[FinalStream]:
        """The final stream with each set of edges ablated and the rest kept, a few sets at a time."""

    @abstractmethod
    def runner(self, ablated: Outputs | None, once: bool, buffers: Buffers | None = None) -> Runner:
        """For runs with a weight on every edge. With no `ablated` outputs, those of the corrupted run are used."""

    @staticmethod
    @abstractmethod
    def cut(
        model: Any, pairs: Sequence[Pair], batch_tokens: int, on_progress: ProgressCallback, cache: bool
    ) -> "Iterator[Batch]":
        """The pairs in batches, with those of like length together."""

    @staticmethod
    @abstractmethod
    def shares_of_mean(model: Any, pairs: Sequence[Pair], batch_tokens: int) -> Iterator[Outputs]:
        """Terms that add up to each source's mean output over the pairs' clean tokens."""


def default_batch_tokens(model: AnyNetwork) -> int:
    """A CPU is as fast at 512 tokens as at more. On CUDA, a batch takes half of the fullest card's free memory."""
    free = [_free_bytes(device) for device in model.devices if device.type == "cuda"]
    return int(min(max(min(free) / 2 / model.bytes_per_token, 64), 16384)) if free else 512


def _free_bytes(device: torch.device) -> int:
    """Memory that PyTorch has cached is free too, though the driver counts it as taken."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def in_turns(groups: Iterable[Iterable[T]]) -> Iterator[T]:
    """The first of each group, then the second of each, and so on."""
    return (item for turn in zip_longest(*groups) for item in turn if item is not None)


def chunks(items: Iterable[T], cost: Callable[[T], float], budget: int | float) -> Iterator[list[T]]:
    """`items` in order, in the fewest chunks within `budget`, about equal in cost. A larger item goes alone."""
    listed = list(items)
    spent = list(accumulate(map(cost, listed), initial=0.0))
    # Filling chunks from the back gives the fewest, and the earliest place at which each one can end.
    earliest_ends, end = [], len(listed)
    while end:
        earliest_ends.append(end)
        end = min(bisect_left(spent, spent[end] - budget), end - 1)
    start = 0
    while start < len(listed):
        even_end = spent[start] + (spent[-1] - spent[start]) / len(earliest_ends)
        latest_end = bisect_right(spent, spent[start] + budget) - 1
        end = max(min(bisect_left(spent, even_end), latest_end), earliest_ends.pop(), start + 1)
        yield listed[start:end]
        start = end


def batches(
    model: AnyNetwork, pairs: Sequence[Pair], batch_tokens: int, on_progress: ProgressCallback, *, cache: bool
) -> Iterator[Batch]:
    """Zero and mean ablation change the tokens before a pair's first difference too, and so cannot `cache`."""
    return _kind_of_batch(model).cut(model, pairs, batch_tokens, on_progress, cache)


def mean_outputs(model: AnyNetwork, pairs: Sequence[Pair], batch_tokens: int) -> Outputs:
    """Each source's mean output over the pairs' clean tokens."""
    shares = _kind_of_batch(model).shares_of_mean(model, pairs, batch_tokens)
    return reduce(lambda total, share: total.map(torch.add, share), shares)


def _kind_of_batch(model: AnyNetwork) -> type[Batch]:
    return _DecoderBatch if isinstance(model, Transformer) else _WholeBatch


class _DecoderBatch(Batch):
    model: Transformer

    @staticmethod
    def cut(
        model: Transformer, pairs: Sequence[Pair], batch_tokens: int, on_progress: ProgressCallback, cache: bool
    ) -> Iterator[Batch]:
        starts = {pair: pair.start if cache else 0 for pair in pairs}
        shared, costs = common_length(*(pair.clean[:start] for pair, start in starts.items())), {}
        per_cached = model.cached_cost(max(starts.values()))
        for pair, start in starts.items():
            live = (pair.longest - start) * (1 + pair.longest / LONG_ROW)
            costs[pair] = live + len(pair.answer) * model.scored_cost + (start - shared) * per_cached
        # What all the batches start with is run once. If the pairs have only a few short prefixes, that is all of them.
        rows, known = list(dict.fromkeys(pair.clean[:start] for pair, start in starts.items())), model.prefixes()
        known = known.with_rows(rows) if sum(map(len, rows)) <= batch_tokens / 4 else known.with_start_of(rows)
        for chunk in chunks(
            sorted(pairs, key=lambda pair: len(pair.clean) - starts[pair]), costs.__getitem__, batch_tokens
        ):
            rows = [pair.clean[starts[pair] :] for pair in chunk]
            kv_cache = known.cache_of([pair.clean[: starts[pair]] for pair in chunk])
            packed = PackedBatch(
                rows, [starts[p] for p in chunk], kv_cache, [len(p.answer) for p in chunk], model.device
            )
            corrupted, unaligned = _corrupted(model, chunk, [starts[pair] for pair in chunk], packed, known)
            tally = ProgressTally(progress_share(on_progress, len(chunk) / len(pairs)))
            yield _DecoderBatch(
                model=model,
                pairs=chunk,
                packed=packed,
                clean=model.embed(packed.tokens, packed),
                corrupted=corrupted,
                lengths=np.array(list(map(len, rows))),
                groups=np.arange(len(chunk)),
                variants=max(int(2 * batch_tokens / sum(costs[pair] for pair in chunk)), 1),  # no gradients are kept
                tokens_at_once=max(batch_tokens // 3, 1),
                on_progress=tally,
                unaligned=unaligned,
            )
            tally(1 - tally.done)
            del kv_cache, packed, unaligned  # so that two batches' caches are never held at once

    @staticmethod
    def shares_of_mean(model: Transformer, pairs: Sequence[Pair], batch_tokens: int) -> Iterator[Outputs]:
        count = sum(len(pair.clean) for pair in pairs)
        for rows in chunks((pair.clean for pair in pairs), len, batch_tokens):
            packed = PackedBatch(rows, [0] * len(rows), (), list(map(len, rows)), model.device)
            outputs, _ = model.run(model.embed(packed.tokens, packed), packed)
            yield outputs.map(lambda x: x.sum(0, keepdim=True) / count)

    def contract(
        self, delta: Outputs, gradients: Sequence[Gradients], pairs: slice = slice(None), buffers: Buffers | None = None
    ) -> Float[Tensor, "gradient group edge"]:
        groups, first = self.groups[pairs], int(self.lengths[: pairs.start or 0].sum())
        members = np.unique(groups)[:, None] == groups.repeat(self.lengths[pairs])
        if self.positions is not None:
            at_position = np.arange(self.n_positions)[:, None] == self.positions[first : first + members.shape[1]]
            members = (members[:, None] & at_position).reshape(-1, members.shape[1])
        sums = self.model.zeros(len(gradients), len(members), self.model.graph.n_edges)
        buffers = buffers or Buffers()
        for start in range(0, members.shape[1], self.tokens_at_once):
            some = members[:, start : start + self.tokens_at_once]
            present = np.flatnonzero(some.any(1))  # the other groups' rows would only be multiplied by zero
            rows, tokens = slice(present[0], present[-1] + 1), slice(first + start, first + start + some.shape[1])
            marks = torch.as_tensor(some[rows]).to(sums)
            add_edge_products(self.model, delta, gradients, tokens, marks, buffers, sums[:, rows])
        return sums.view(len(gradients), len(members) // self.n_positions, -1)

    def patched(self, run: Recording, delta: Outputs, edges: Indices) -> Iterator[tuple[Indices, FinalStream]]:
        return patch_edges(run, delta, edges, self.variants)

    def without(self, sets: Sequence[Indices], ablated: Outputs) -> Iterator[FinalStream]:
        for some in chunks(sets, lambda _: 1, self.variants):
            yield knock_out(self.model, self.packed, self.clean, ablated, some)

    def runner(self, ablated: Outputs | None, once: bool, buffers: Buffers | None = None) -> Runner:
        if ablated is None and self.unaligned:
            ablated = self.run_corrupted()[0]
        return CircuitRunner(self.model, self.packed, ablated or self.corrupted, once, buffers)


def _corrupted(
    model: Transformer, pairs: Sequence[Pair], starts: Sequence[int], clean: PackedBatch, known: Prefixes
) -> tuple[Stream, Unaligned | None]:
    """A batch's `corrupted` and `unaligned`. The clean rows begin at `starts`."""
    if all(len(pair.clean) == len(pair.corrupted) for pair in pairs):
        tokens = [token for pair, start in zip(pairs, starts, strict=True) for token in pair.corrupted[start:]]
        return model.embed(clean.tokens.new_tensor(tokens), clean), None
    rows, firsts, places, n_before = [], [], list[int](), 0
    for pair, start in zip(pairs, starts, strict=True):
        first = min(start, len(pair.corrupted) - len(pair.answer))  # the clean prompt may start with all of this one
        places += [n_before + place - first for place in pair.counterparts[start:]]
        rows.append(pair.corrupted[first:])
        firsts.append(first)
        n_before += len(rows[-1])
    prefixes = [pair.corrupted[:first] for pair, first in zip(pairs, firsts, strict=True)]
    cache = clean.cache if firsts == starts else known.cache_of(prefixes)
    packed = PackedBatch(rows, firsts, cache, [len(pair.answer) for pair in pairs], model.device)
    unaligned = Unaligned(packed, model.embed(packed.tokens, packed), packed.tokens.new_tensor(places))
    return unaligned.lined_up(unaligned.embedding), unaligned


class _WholeBatch(Batch):
    model: Network

    @staticmethod
    def cut(
        model: Network, pairs: Sequence[Pair], batch_tokens: int, on_progress: ProgressCallback, cache: bool
    ) -> Iterator[Batch]:
        by_length = sorted(pairs, key=lambda pair: len(pair.clean))
        for chunk in chunks(by_length, lambda pair: model.cost_of(pair.longest), batch_tokens):
            clean = model.feed([(pair.clean, pair.inputs and pair.inputs[0]) for pair in chunk])
            corrupted = model.feed([(pair.corrupted, pair.inputs and pair.inputs[1]) for pair in chunk])
            tally, n = ProgressTally(progress_share(on_progress, len(chunk) / len(pairs))), len(chunk)
            embedding, places = model.embed(corrupted), _places_in_texts(model, chunk, clean, corrupted)
            unaligned = None if places is None else Unaligned(corrupted, embedding, places)
            embeddings = model.embed(clean), unaligned.lined_up(embedding) if unaligned else embedding
            yield _WholeBatch(
                model, chunk, clean, *embeddings, np.ones(n, np.int64), np.arange(n), 1, n, tally, unaligned=unaligned
            )
            tally(1 - tally.done)

    @staticmethod
    def shares_of_mean(model: Network, pairs: Sequence[Pair], batch_tokens: int) -> Iterator[Outputs]:
        count = sum(len(pair.clean) for pair in pairs)
        for batch in batches(model, pairs, 0, ignore_progress, cache=False):  # singly, so that no padding is counted
            weight = len(batch.pairs[0].clean) / count
            yield batch.run(batch.clean)[0].map(model.mean_of).map(partial(torch.mul, other=weight))

    def contract(
        self, delta: Outputs, gradients: Sequence[Gradients], pairs: slice = slice(None), buffers: Buffers | None = None
    ) -> Float[Tensor, "gradient group edge"]:
        own, at_taps = delta.map(lambda x: x[pairs]), (each.at_streams.items() for each in gradients)
        return torch.stack([self.model.edge_products(own, {k: x[pairs] for k, x in each}) for each in at_taps])

    def patched(self, run: Pass, delta: Outputs, edges: Indices) -> Iterator[tuple[Indices, FinalStream]]:
        return self.model.patch_edges(run, delta, edges)

    def without(self, sets: Sequence[Indices], ablated: Outputs) -> Iterator[FinalStream]:
        runner, n_edges = self.runner(ablated, once=False), self.model.graph.n_edges
        return (runner.run(np.bincount(edges, minlength=n_edges) == 0, self.clean)[None] for edges in sets)

    def runner(self, ablated: Outputs | None, once: bool, buffers: Buffers | None = None) -> Runner:
        return NetworkRunner(self.model, self.packed, ablated or self.run_corrupted()[0])


def _places_in_texts(network: Network, pairs: Sequence[Pair], clean: Inputs, corrupted: Inputs) -> Tensor | None:
    """None if every pair has one length, and any mask at one position."""
    ours, theirs = ([0] * len(pairs) if each.scored is None else each.scored.tolist() for each in (clean, corrupted))
    if ours == theirs and all(len(pair.clean) == len(pair.corrupted) for pair in pairs):
        return None
    if not (isinstance(network, Encoder) and network.is_read_at_one_token):
        raise EdgewiseError(
            "This model pools all of a text's tokens, so patching cannot turn a text into one of another length. Give "
            "each text a corrupted one with as many tokens, or leave the other pairs out with `--unequal skip`."
        )
    rows = [counterparts_around(p.clean, p.corrupted, *at) for p, *at in zip(pairs, ours, theirs, strict=True)]
    return torch.tensor([row + (0,) * (clean.values.shape[1] - len(row)) for row in rows])
