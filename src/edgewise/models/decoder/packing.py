"""A batch of tokens without padding, and the cache of the tokens before it.

Most of a model treats each token by itself. So a batch is packed into one [token] axis, and is put back into rows only
where a sublayer looks across tokens. Each token keeps its true position, so padding never shifts one.
Prompts are run into the cache through a trie, so that whatever two of them start with is computed once.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import NDArray
from torch import Tensor

from edgewise.models.tensors import FinalStream, Stream
from edgewise.models.tokenizer import Tokens, common_length

CachedState = tuple[Tensor, ...]
"""What a sublayer keeps of earlier tokens, such as keys and values. Each tensor is [row, ..., column, width]."""
_ROOT = -1  # the parent of the trie's first tokens


@dataclass(frozen=True, eq=False)
class KVSegment:
    """The cache of a stretch of earlier tokens. A segment of one row is shared by all rows."""

    positions: Int[Tensor, "row column"]  # −1 marks padding
    states: dict[int, CachedState]  # by the sublayer's number

    def select(self, rows: Tensor) -> "KVSegment":
        if len(self.positions) == 1:
            return self
        states = {key: tuple(x[rows.to(x.device)] for x in state) for key, state in self.states.items()}
        return KVSegment(self.positions[rows], states)

    def followed_by(self, later: "KVSegment") -> "KVSegment":
        states = {
            key: tuple(torch.cat(both, -2) for both in zip(state, later.states[key], strict=True))
            for key, state in self.states.items()
        }
        return KVSegment(torch.cat([self.positions, later.positions], 1), states)


KVCache = tuple[KVSegment, ...]


class PackedBatch:
    """`rows` of tokens, which start at the positions `starts` and follow the tokens in `cache`.

    The last `n_scored` tokens of each row are scored, and the last layer skips the others. Rows with the same
    number in `prefixes` have the same cache, and share the tokens that they start with. That is right only if no
    gradient is taken.
    """

    def __init__(
        self,
        rows: Sequence[Tokens],
        starts: Sequence[int],
        cache: KVCache,
        n_scored: Sequence[int],
        device: torch.device,
        prefixes: Sequence[int] | None = None,
    ) -> None:
        lengths, scored, columns = np.array(list(map(len, rows))), np.array(n_scored), np.arange(max(map(len, rows)))
        is_token, queries = columns < lengths[:, None], np.array(starts)[:, None] + columns
        tokens, cells = np.fromiter(chain.from_iterable(rows), np.int64), np.flatnonzero(is_token)
        grid = np.zeros(is_token.shape, np.int64)  # the packed token in each cell, and 0 in padding
        grid[is_token] = numbers = _in_trie(rows, prefixes) if prefixes else np.arange(len(tokens))
        if prefixes:  # a token that rows share is known by its first cell
            firsts = np.unique(numbers, return_index=True)[1]
            tokens, cells = tokens[firsts], cells[firsts]
        self.cache, self._is_full = cache, len(cells) == grid.size
        self._longest = int((lengths + starts).max())
        is_scored = is_token & (columns >= (lengths - scored)[:, None])
        arrays = tokens, queries.flat[cells], cells, grid[is_scored], grid, queries, np.where(is_token, queries, -1)
        self.tokens, self.positions, self._cells, self._scored, *grids = _in_one_copy(arrays, device)
        self._grid, self._queries, self.grid_positions = grids
        self._keys = torch.cat([*(s.positions.expand(len(rows), -1) for s in cache), self.grid_positions], 1)
        self.arguments: dict[object, Any] = {}  # the model's masks and position tables for this batch, once made
        self.stand_ins: dict[str, Callable[[Tensor], Tensor]] = {}  # for the MLPs whose neurons are read or replaced
        self._copies: dict[torch.device, PackedBatch] = {}

    def on(self, device: torch.device) -> "PackedBatch":
        """This batch for the layers on `device`. Their part of the cache is there already."""
        if device == self.tokens.device:
            return self
        if device not in self._copies:
            moved = self._copies[device] = copy.copy(self)
            vars(moved).update({name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)})
            moved._copies = {}
        return self._copies[device]

    def query_and_key_positions(self) -> tuple[Tensor, Tensor]:
        """As [row, 1, column, 1] and [row, 1, 1, key]. The cached keys come first, and padding is at −1."""
        return self._queries[:, None, :, None], self._keys[:, None, None]

    def to_rows(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """[batch, ..., token, width] → [batch, row, ..., column, width]"""
        if not self._is_full:
            x = x.index_select(-2, self._grid.flatten())
        x = x.unflatten(-2, self._grid.shape).movedim(-3, 1)
        return x.to(dtype or x.dtype, memory_format=torch.contiguous_format).contiguous()

    def from_rows(self, x: Tensor) -> Tensor:
        """[batch, row, ..., column, width] → [batch, token, ..., width]"""
        x = x.movedim(-2, 2).flatten(1, 2)
        return x if self._is_full else x.index_select(1, self._cells)

    def to_whole_rows(self, x: Tensor, key: int) -> Tensor:
        """[batch, token, width] → [batch × row, position, width], with the inputs that are cached under `key` first."""
        rows = self.to_rows(x)
        cached = (segment.states[key][0].expand(*rows.shape[:2], -1, -1) for segment in self.cache)
        joined = torch.cat([*cached, rows], 2).flatten(1, 2)
        return joined.index_select(1, self._key_at_position).view(-1, self._longest, x.shape[-1])

    def from_whole_rows(self, x: Tensor) -> Tensor:
        """[batch × row, position, width] → [batch, token, width]"""
        n_rows, width = self._grid.shape
        cells = self._cells // width * self._longest + self.positions
        return x.reshape(-1, n_rows * self._longest, x.shape[-1]).index_select(1, cells)

    @cached_property
    def _key_at_position(self) -> Tensor:
        """For each row and position, its place among all rows' keys. Past a row's end, any key will do."""
        in_order = self._keys.where(self._keys >= 0, self._longest).argsort(dim=1, stable=True)[:, : self._longest]
        return (in_order + torch.arange(len(in_order), device=in_order.device)[:, None] * self._keys.shape[1]).flatten()

    def at_scored(self, stream: Stream) -> FinalStream:
        return stream.index_select(-2, self.on(stream.device)._scored)

    def from_scored(self, final: FinalStream) -> Stream:
        """With zeros at the tokens that are not scored."""
        zeros = final.new_zeros(*final.shape[:-2], len(self.tokens), final.shape[-1])
        # `index_copy` would do as well, but older versions of PyTorch lack it on MPS, and some get it wrong there.
        return zeros.index_add_(-2, self.on(final.device)._scored, final)


def _in_trie(rows: Sequence[Tokens], prefixes: Sequence[int]) -> NDArray[np.int64]:
    """The packed token of each token of each row. They are numbered by their first appearance."""
    trie: dict[tuple[int, int], int] = {}
    numbers: list[int] = []
    for row, prefix in zip(rows, prefixes, strict=True):
        node = -2 - prefix  # no packed token has this number
        numbers += [node := trie.setdefault((node, token), len(trie)) for token in row]
    return np.array(numbers, np.int64)


def _in_one_copy(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Each copy to a GPU waits for all the work that is queued there."""
    joined = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int64)).to(device)
    parts = joined.split([x.size for x in arrays])
    return [part.view(x.shape) for part, x in zip(parts, arrays, strict=True)]


@dataclass(frozen=True, eq=False)
class Prefixes:
    """A trie of tokens that have been run. Each node has the cached state of one token, after those on its path."""

    run: Callable[[PackedBatch], KVSegment]
    device: torch.device
    nodes: Mapping[tuple[int, int], int] = field(default_factory=dict)  # by the parent and the token
    states: Mapping[int, CachedState] = field(default_factory=dict)  # each tensor is [node, ..., width]

    @property
    def n_bytes(self) -> int:
        return sum(x.nbytes for state in self.states.values() for x in state)

    def cache_of(self, rows: Sequence[Tokens]) -> KVCache:
        """The cache of `rows`. Whatever the trie lacks of them is run now."""
        paths = list(map(self._path, rows))
        is_complete = sum(map(len, paths)) == sum(map(len, rows))
        return self._cache_at(paths) if is_complete else self.with_rows(rows).cache_of(rows)

    def with_rows(self, rows: Sequence[Tokens]) -> "Prefixes":
        return self.with_start_of(rows)._extended(rows)

    def with_start_of(self, rows: Sequence[Tokens]) -> "Prefixes":
        return self._extended([rows[0][: _long_start(rows)]])

    def _path(self, row: Tokens) -> Tokens:
        """The nodes of as many of the row's first tokens as the trie has."""
        path, node = [], _ROOT
        for token in row:
            if (node := self.nodes.get((node, token), _ROOT)) == _ROOT:
                break
            path.append(node)
        return tuple(path)

    def _extended(self, rows: Sequence[Tokens]) -> "Prefixes":
        missing = [(row[len(path) :], path) for row in rows if len(path := self._path(row)) < len(row)]
        if not missing:
            return self
        rests, paths = zip(*missing, strict=True)
        starts, parents, nodes = list(map(len, paths)), [path[-1] if path else _ROOT for path in paths], {**self.nodes}
        packed = PackedBatch(rests, starts, self._cache_at(paths), [0] * len(rests), self.device, parents)
        for node, rest in zip(parents, rests, strict=True):  # in the order in which the batch packs its tokens
            for token in rest:
                node = nodes.setdefault((node, token), len(nodes))
        states, computed = {}, self.run(packed).states
        for key in list(computed):
            new = [packed.on(x.device).from_rows(x[None])[0] for x in computed.pop(key)]
            states[key] = tuple(map(torch.cat, zip(self.states[key], new, strict=True)) if self.nodes else new)
        return replace(self, nodes=nodes, states=states)

    def _cache_at(self, paths: Sequence[Tokens]) -> KVCache:
        cut = _long_start(paths)
        parts = (0, [paths[0][:cut]]), (cut, [path[cut:] for path in paths])
        return tuple(self._segment(start, rows) for start, rows in parts if any(rows))

    def _segment(self, start: int, paths: Sequence[Tokens]) -> KVSegment:
        width = max(map(len, paths))
        nodes = torch.tensor([path + (_ROOT,) * (width - len(path)) for path in paths], device=self.device)
        positions = torch.arange(start, start + width, device=self.device).where(nodes != _ROOT, -1)
        states = {
            key: tuple(x[nodes.to(x.device)].movedim(1, -2).contiguous() for x in state)
            for key, state in self.states.items()
        }
        return KVSegment(positions, states)


def _long_start(rows: Sequence[Tokens]) -> int:
    """The length of the start that all rows share, or 0 if it is too short to be run and held by itself."""
    shared = common_length(*rows)
    return shared if shared > max(1, max(map(len, rows)) / 4) else 0


class KeptPrefixes:
    """What a model remembers of the prompts that it has answered, so that scoring need not run their shots again."""

    def __init__(self) -> None:
        self._kept: Prefixes | None = None
        self._room: Callable[[], int] = int

    @contextmanager
    def keeping(self, room: Callable[[], int]) -> Iterator[None]:
        """Keep up to `room()` bytes. That is asked anew each time, since it shrinks when memory runs out."""
        self._room = room
        try:
            yield
        finally:
            self._kept, self._room = None, int

    def offer(self, *candidates: Prefixes) -> None:
        """Keep the first that fits, if any does."""
        self._kept = next((each for each in (*candidates, self._kept) if each and each.n_bytes < self._room()), None)

    def get(self) -> Prefixes | None:
        self.offer()
        return self._kept
