"""Dask: starting workers on this machine or reaching a scheduler, and handing out jobs.

Each of `--workers` sees one GPU, or under `--device-map` an equal share of them, and they divide the CPU's threads.
That cluster listens on 127.0.0.1, with no dashboard, and its TLS admits only the holder of a key that is made for the
command.

The driver waits for its first worker without limit, since a job may be long in a queue. Workers whose weights or dtypes
differ stop the run, and so does a piece that four workers die on. A function of the user's is pickled, so the workers
need its module.
"""

import asyncio
import logging
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, wait
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, TypeVar
from uuid import uuid4

import dask.config
import torch
from dask.utils import parse_timedelta
from distributed import Client, KilledWorker, Nanny, Scheduler, Security, SpecCluster
from distributed.comm.core import CommClosedError

from edgewise.environment import environment
from edgewise.errors import EdgewiseError

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

HOST = "127.0.0.1"
_JOBS_PER_WORKER = 2  # one to run, and one so that it never waits for the driver
_ONE_AT_A_TIME = threading.Lock()
_ANY_SIZE = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
# Everything listens on `HOST` alone. Without a host, Dask finds its own address by probing an outside one.
_LOCAL_ONLY = {"host": HOST, "dashboard": False, "dashboard_address": f"{HOST}:0"}
_LOCAL_CONFIG = {
    # Dask's own list has one thread and eager trimming of the heap, which would slow a CPU worker.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.multiprocessing-method": "spawn",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}
_WORKER_TIMEOUT = "edgewise.worker-timeout"  # a key of Dask's configuration


class DaskPool:
    def __init__(self, client: Client) -> None:
        self._client = client
        timeout = dask.config.get(_WORKER_TIMEOUT, "60s")
        try:
            self._timeout = parse_timedelta(timeout)
        except (KeyError, ValueError):
            raise EdgewiseError(f"{_WORKER_TIMEOUT} is a time, such as 90s or 30m, not {timeout!r}.") from None
        self._has_had_workers = False
        self._empty_since: float | None = None

    def run(
        self, jobs: Mapping[K, Callable[[], T]], then: Callable[[K], Callable[[], T] | None] = lambda key: None
    ) -> Iterator[tuple[K, T]]:
        """Only a few jobs are pending at once, so that neither they nor their results pile up anywhere."""
        client = self._client
        loop: Any = client.loop
        waiting, places = deque(jobs.items()), {key: number for number, key in enumerate(jobs)}
        pending: dict[Any, tuple[K, Any]] = {}  # for each result that is awaited, its job's key and Dask's future
        try:
            while True:
                room = _JOBS_PER_WORKER * max(self._workers(), 1) - len(pending)
                for key, job in [waiting.popleft() for _ in range(min(room, len(waiting)))]:
                    future = client.submit(_one_at_a_time, job, key=f"edgewise-{uuid4().hex}", priority=-places[key])
                    # Not `future.result()`, which never returns if the last worker dies while it holds the result.
                    fetching = client.gather(future, asynchronous=True)
                    pending[asyncio.run_coroutine_threadsafe(fetching, loop.asyncio_loop)] = key, future
                if not pending:
                    return
                finished = wait(pending, timeout=1, return_when=FIRST_COMPLETED).done  # meanwhile workers come and go
                for fetched in [each for each in pending if each in finished]:
                    result, (key, future) = fetched.result(), pending.pop(fetched)
                    future.release()
                    yield key, result
                    if following := then(key):
                        waiting.appendleft((key, following))
        except KilledWorker as error:
            raise EdgewiseError(
                "Each worker that was given one piece of work died on it, most likely for want of memory. Use fewer "
                "workers or a lower `batch_tokens`, and repeat the command to go on."
            ) from error
        except (CancelledError, CommClosedError) as error:
            raise EdgewiseError("The scheduler went away. Repeat the command to go on.") from error
        finally:
            for fetched, (_, future) in pending.items():
                fetched.cancel()
                future.release()

    def _workers(self) -> int:
        """How many workers there are. The first may be long in a job queue, so only after it does the timeout apply."""
        count = self._count()
        if count:
            self._has_had_workers, self._empty_since = True, None
        elif self._has_had_workers:
            self._empty_since = self._empty_since or monotonic()
            if monotonic() - self._empty_since > self._timeout:
                raise EdgewiseError(
                    f"All the workers are gone, and none has come back in {self._timeout:g} seconds. Start new ones, "
                    "and repeat the command to go on. To wait longer, set DASK_EDGEWISE__WORKER_TIMEOUT=30m."
                )
        return count

    def _count(self) -> int:
        with suppress(OSError):
            if self._client.status == "running":
                return len(self._client.nthreads())
        raise CommClosedError


class _Nanny(Nanny):
    """Gives a worker its environment from the moment that its process starts.

    Dask sets `env` only after the process has imported the user's script. If that script touches CUDA, the worker has
    by then seen every GPU, and PyTorch has chosen its number of threads.
    """

    def __init__(self, *arguments: Any, spawning: asyncio.Lock, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._spawning = spawning

    async def instantiate(self) -> Any:
        async with self._spawning:  # a process inherits this one's environment, so they are spawned one by one
            with environment(self.env):
                starting = asyncio.ensure_future(super().instantiate())
                while not starting.done() and not self.pid:
                    await asyncio.wait([starting], timeout=0.01)
        return await starting


@contextmanager
def connect(address: str, security: Security | None = None) -> Iterator[DaskPool]:
    """With no `security`, any certificates are those of Dask's configuration."""
    with dask.config.set(_ANY_SIZE):
        try:
            client = Client(address, set_as_default=False, security=security)
        except (OSError, TypeError, ValueError) as error:  # a TypeError says that certificates are missing
            raise EdgewiseError(f"Cannot reach a Dask scheduler at {address!r}: {error}") from error
        with client:
            yield DaskPool(client)


@contextmanager
def start_workers(count: int, every_gpu: bool) -> Iterator[DaskPool]:
    with ExitStack() as stack:
        # Dask sets these in this process too, and they are put back afterwards.
        variables = {name: os.environ.get(name) for name in ("PYTHONHASHSEED", "__DASK_PARENT_PID")}
        stack.enter_context(environment(variables))
        scratch = stack.enter_context(TemporaryDirectory(prefix="edgewise-", ignore_cleanup_errors=True))
        preload = [*dask.config.get("distributed.worker.preload"), __name__]
        own_config = {"temporary-directory": scratch, "distributed.worker.preload": preload}
        stack.enter_context(dask.config.set(_LOCAL_CONFIG | own_config))
        # Whoever can talk to these ports can run code, so each asks for a key that only these processes have.
        security = Security.temporary()
        listening = _LOCAL_ONLY | {"protocol": "tls", "security": security}
        scheduler = {"cls": Scheduler, "options": listening | {"port": 0}}
        workers = _worker_specs(count, every_gpu, listening)
        try:
            cluster = SpecCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL)
            stack.enter_context(cluster)
        except RuntimeError as error:
            raise EdgewiseError(
                f"The workers did not start ({error}). Each imports your script, so keep the script's own work under "
                '`if __name__ == "__main__":`.'
            ) from error
        yield stack.enter_context(connect(cluster.scheduler_address, security))


def _worker_specs(count: int, every_gpu: bool, listening: dict[str, Any]) -> dict[int, dict[str, Any]]:
    threads = max(torch.get_num_threads() // count, 1)
    variables = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], threads)
    variables["HF_HUB_DISABLE_PROGRESS_BARS"] = 1  # the workers share a terminal
    options = {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL, "spawning": asyncio.Lock()}
    specs = {}
    for number, gpus in enumerate(gpus_of(count, _visible_gpus(), every_gpu)):
        env = variables | ({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {})
        specs[number] = {"cls": _Nanny, "options": listening | options | {"env": env}}
    return specs


def dask_setup(worker: object) -> None:
    """Dask calls this in each new worker. Ctrl-C reaches them all, and is the driver's to act on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def gpus_of(workers: int, gpus: list[str], every_gpu: bool) -> list[str]:
    """Each worker's CUDA_VISIBLE_DEVICES. More workers than GPUs share them in turn."""
    shares = [gpus[number % len(gpus) :: workers] if gpus else [] for number in range(workers)]
    return [",".join(share if every_gpu and workers < len(gpus) else share[:1]) for share in shares]


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else list(map(str, range(count)))


def _one_at_a_time(job: Callable[[], T]) -> T:
    """A worker that was started with several threads still has one GPU."""
    with _ONE_AT_A_TIME:
        return job()
