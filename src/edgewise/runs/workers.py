"""Where units of work run: in this process, or on Dask workers."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TypeVar

from edgewise.errors import EdgewiseError

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Pool:
    """Runs units in this process, one after another."""

    def run(self, units: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, T]]:
        """Each unit's key and result, as it finishes. Units are started in their order."""
        return ((key, unit()) for key, unit in units.items())


@contextmanager
def pool_of(workers: int | None, scheduler: str | None, *, every_gpu: bool = False) -> Iterator[Pool]:
    """This process; or `workers` new ones on this machine; or the workers of the Dask `scheduler`.

    A new worker sees one GPU, or with `every_gpu`, its share of them all.
    """
    if not workers and not scheduler:
        yield Pool()
        return
    if not find_spec("distributed"):
        raise EdgewiseError("Workers need Dask. Install it with: pip install 'dask[distributed]'")
    from edgewise.runs.cluster import connected, started

    with connected(scheduler) if scheduler else started(workers or 1, every_gpu) as pool:
        yield pool
