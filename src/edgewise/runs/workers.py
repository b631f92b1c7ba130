"""Where units of work run."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Pool:
    """Runs units in this process, one after another."""

    def run(self, units: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, T]]:
        """Each unit's key and result, as it finishes."""
        return ((key, unit()) for key, unit in units.items())


@contextmanager
def pool_of(workers: int | None, scheduler: str | None) -> Iterator[Pool]:
    yield Pool()
