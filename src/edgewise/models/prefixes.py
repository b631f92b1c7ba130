"""Running prompts into a cache, so that whatever two of them start with is computed once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from edgewise.models.packing import CachedState, KVCache, KVSegment, PackedBatch
from edgewise.models.tokenizer import Tokens, common_length

_ROOT = -1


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
