"""Dask: starting workers on this machine or reaching a scheduler, and handing out units."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import dask.config
import torch
from distributed import Client, KilledWorker, Nanny, Scheduler, SpecCluster
from distributed.comm.core import CommClosedError

from edgewise.errors import EdgewiseError
from edgewise.runs.workers import K, Pool, T

HOST = "127.0.0.1"
_AHEAD = 2  # units sent out for each worker: one to run, and one so that it never waits for the driver
_ONE_AT_A_TIME = threading.Lock()
_ANY_SIZE = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


class DaskPool(Pool):
    def __init__(self, client: Client) -> None:
        self._client = client

    def run(self, units: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, T]]:
        """Only a few units are out at once, so that neither they nor their results pile up anywhere."""
        client, batch = self._client, uuid4().hex
        waiting = enumerate(units.items())
        out: dict[Any, K] = {}
        finished = SimpleQueue[Any]()
        try:
            while True:
                room = _AHEAD * max(self._workers(), 1) - len(out)
                for number, (key, unit) in islice(waiting, max(room, 0)):
                    future = client.submit(_alone, unit, key=f"edgewise-{batch}-{number}", priority=-number)
                    future.add_done_callback(finished.put)
                    out[future] = key
                if not out:
                    return
                try:
                    future = finished.get(timeout=1)
                except Empty:  # workers may have joined meanwhile
                    continue
                result, key = future.result(), out.pop(future)
                future.release()
                yield key, result
        except KilledWorker as error:
            raise EdgewiseError(
                "Each worker that was given one unit of work died on it, most likely for want of memory. Use fewer "
                "workers or a lower `batch_tokens`, and repeat the command to go on."
            ) from error
        except (CancelledError, CommClosedError) as error:
            raise EdgewiseError("The scheduler went away. Repeat the command to go on.") from error
        finally:
            for future in out:
                future.release()

    def _workers(self) -> int:
        with suppress(OSError):
            if self._client.status == "running":
                return len(self._client.nthreads())
        raise CommClosedError


@contextmanager
def connected(address: str) -> Iterator[Pool]:
    with dask.config.set(_ANY_SIZE):
        try:
            client = Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise EdgewiseError(f"Cannot reach a Dask scheduler at {address!r}: {error}") from error
        with client:
            yield DaskPool(client)


@contextmanager
def started(workers: int, every_gpu: bool) -> Iterator[Pool]:
    """Everything listens on `HOST` alone. Without a host, Dask finds its own address by probing an outside one."""
    threads = max(torch.get_num_threads() // workers, 1)
    # This replaces Dask's own list, whose one thread and eager trimming of the heap would slow a CPU worker.
    environment = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], threads)
    environment["HF_HUB_DISABLE_PROGRESS_BARS"] = 1  # the workers share a terminal
    settings = {
        "distributed.nanny.pre-spawn-environ": environment,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,
        "distributed.worker.preload": [*dask.config.get("distributed.worker.preload"), __name__],
    }
    quiet = {"host": HOST, "dashboard": False, "dashboard_address": f"{HOST}:0"}
    with ExitStack() as stack:
        stack.enter_context(
            _restoring([*environment, "PYTHONHASHSEED", "__DASK_PARENT_PID"])
        )  # Dask sets them in this process too
        stack.enter_context(dask.config.set(settings))
        scratch = stack.enter_context(TemporaryDirectory(prefix="edgewise-", ignore_cleanup_errors=True))
        stack.enter_context(dask.config.set({"temporary-directory": scratch}))
        worker = quiet | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
        nannies = {
            number: {"cls": Nanny, "options": worker | {"env": {"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}}}
            for number, gpus in enumerate(gpus_of(workers, _visible_gpus(), every_gpu))
        }
        scheduler = {"cls": Scheduler, "options": quiet | {"port": 0}}
        try:
            cluster = stack.enter_context(SpecCluster(nannies, scheduler, silence_logs=logging.CRITICAL))
        except RuntimeError as error:
            raise EdgewiseError(
                f"The workers did not start ({error}). Each imports your script, so keep the script's own work under "
                '`if __name__ == "__main__":`.'
            ) from error
        yield stack.enter_context(connected(cluster.scheduler_address))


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


def _alone(unit: Callable[[], T]) -> T:
    """A worker that was started with several threads still has one GPU."""
    with _ONE_AT_A_TIME:
        return unit()


@contextmanager
def _restoring(names: list[str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
