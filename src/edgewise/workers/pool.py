"""Where jobs run: in this process, or on Dask workers."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Protocol, TypeVar

from edgewise.errors import EdgewiseError
from edgewise.options.groups import ClusterOptions

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Pool(Protocol):
    """A `DaskPool` sends jobs to workers. The code here, which a `LocalPool` takes, runs them in this process."""

    def run(
        self, jobs: Mapping[K, Callable[[], T]], then: Callable[[K], Callable[[], T] | None] = lambda key: None
    ) -> Iterator[tuple[K, T]]:
        """Start the jobs in their order, and yield each one's key and result as it finishes.

        Once a result has been taken, `then` may give another job for its key. That goes before all that are waiting.
        """
        for key, first in jobs.items():
            job: Callable[[], T] | None = first
            while job:
                yield key, job()
                job = then(key)


class LocalPool(Pool):
    pass


@contextmanager
def pool_of(cluster: ClusterOptions, *, every_gpu: bool = False) -> Iterator[Pool]:
    """A worker that is started here sees one GPU, or with `every_gpu`, its share of them all."""
    if not cluster.workers and not cluster.scheduler:
        yield LocalPool()
        return
    if not find_spec("distributed") or (cluster.workers and not find_spec("cryptography")):
        raise EdgewiseError(
            "Workers need Dask and cryptography. Install them with: pip install 'dask[distributed]' cryptography"
        )
    from edgewise.workers.cluster import connect, start_workers

    with start_workers(cluster.workers, every_gpu) if cluster.workers else connect(str(cluster.scheduler)) as pool:
        yield pool
