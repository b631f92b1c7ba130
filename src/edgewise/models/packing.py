"""A batch of tokens without padding, and the cache of the tokens before it.

Most of a model treats each token by itself. So a batch is packed into one [token] axis, and is put back into rows only
where a sublayer looks across tokens. Each token keeps its true position, so padding never shifts one.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from edgewise.models.tensors import FinalStream, Stream
from edgewise.models.tokenizer import Tokens

CachedState = tuple[Tensor, ...]
"""What a sublayer keeps of earlier tokens, such as keys and values. Each tensor is [row, ..., column, width]."""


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
        tensor = partial(torch.tensor, dtype=torch.long, device=device)
        width = max(map(len, rows))
        grid, cells = _pack(rows, width, prefixes or range(len(rows)))
        self.cache = cache
        self._grid, self._cells = tensor(grid), tensor(cells)
        self._is_full = len(cells) == self._grid.numel()
        self._longest = max(start + len(row) for start, row in zip(starts, rows, strict=True))
        self.tokens = tensor([rows[cell // width][cell % width] for cell in cells])
        self._scored = tensor([grid[i][len(rows[i]) - n + j] for i, n in enumerate(n_scored) for j in range(n)])

        columns = torch.arange(width, device=device)
        self._queries = tensor(starts)[:, None] + columns
        self.positions = self._queries.flatten()[self._cells]
        self.grid_positions = self._queries.where(columns < tensor([len(row) for row in rows])[:, None], -1)
        self._keys = torch.cat([*(s.positions.expand(len(rows), -1) for s in cache), self.grid_positions], 1)
        self.arguments: dict[object, Any] = {}  # the model's masks and position tables for this batch, once made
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

    def to_rows(self, x: Tensor) -> Tensor:
        """[batch, ..., token, width] → [batch, row, ..., column, width]"""
        if not self._is_full:
            x = x.index_select(-2, self._grid.flatten())
        return x.unflatten(-2, self._grid.shape).movedim(-3, 1).contiguous()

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


def _pack(rows: Sequence[Tokens], width: int, prefixes: Sequence[int]) -> tuple[list[list[int]], list[int]]:
    """The packed token in each cell of the grid (0 in padding), and the first cell of each packed token."""
    grid = [[0] * width for _ in rows]
    cells: list[int] = []
    trie: dict[tuple[int, int], int] = {}
    for i, row in enumerate(rows):
        node = -2 - prefixes[i]  # no packed token has this number
        for j, token in enumerate(row):
            grid[i][j] = node = trie.setdefault((node, token), len(cells))
            if node == len(cells):
                cells.append(i * width + j)
    return grid, cells
