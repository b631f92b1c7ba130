"""How a training step's batch is cut into parts, which the threads take in turn, and each part into slices."""

import math

_SLICE = 1024  # the most tokens that go through both passes together, so that they stay in the cache
_SHARE = 2 / 3  # Each round of parts takes about this share of the sequences that are left.


def slice_size(n_sequences: int, context: int, n_threads: int) -> int:
    """How many sequences go through the passes together. Every thread can have the same number of such slices."""
    rounds = math.ceil(n_sequences / (n_threads * max(_SLICE // context, 1)))
    return math.ceil(n_sequences / (n_threads * rounds))


def part_sizes(n_sequences: int, per_slice: int, n_threads: int) -> list[int]:
    """Large parts and then small ones, so that threads finish together even if their cores differ in speed."""
    left, sizes = n_sequences, list[int]()
    while left:
        size = per_slice * max(round(_SHARE * left / (n_threads * per_slice)), 1)
        for _ in range(n_threads):
            sizes.append(min(size, left))
            left -= sizes[-1]
    return [size for size in sizes if size]
