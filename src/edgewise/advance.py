"""How work tells of its progress, with no knowledge of who watches."""

from collections.abc import Callable

Advance = Callable[[float], None]
"""Is told how much of the work, as a fraction of it, has just been done."""


def unobserved(fraction: float) -> None:
    """An `Advance` for work that nobody watches."""


def part(advance: Advance, share: float) -> Advance:
    """For work that is `share` of the whole."""
    return lambda fraction: advance(fraction * share)
