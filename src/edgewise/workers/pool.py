"""Running jobs that need the model, in this process or on Dask workers. The driver of a cluster never loads it."""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar, TypeVarTuple
from uuid import uuid4

from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import located
from edgewise.options.groups import ModelSpec, ScoringOptions, WorkerOptions
from edgewise.options.loaded import Loaded
from edgewise.progress import ProgressCallback, ProgressDisplay, ignore_progress, progress_share
from edgewise.store.folder import Piece
from edgewise.store.store import Store, Work
from edgewise.tasks.files.labelled import is_in_memory

if TYPE_CHECKING:
    from edgewise.workers.scorer import Scorer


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
def pool_of(where: WorkerOptions, *, every_gpu: bool = False) -> Iterator[Pool]:
    """A worker that is started here sees one GPU, or with `every_gpu`, its share of them all."""
    if not where.workers and not where.scheduler:
        yield LocalPool()
        return
    if not find_spec("distributed") or (where.workers and not find_spec("cryptography")):
        raise EdgewiseError(
            "Workers need Dask and cryptography. Install them with: pip install 'dask[distributed]' cryptography"
        )
    from edgewise.workers.dask import connect, start_workers

    with start_workers(where.workers, every_gpu) if where.workers else connect(str(where.scheduler)) as pool:
        yield pool


Args = TypeVarTuple("Args")
Job = Callable[["Scorer", ProgressCallback], T]
"""Work that needs the model. It is pickled on its way to a worker."""


@dataclass(frozen=True, eq=False)
class _ModelRequest:
    """Goes with each job, and says which model it must run on."""

    spec: ModelSpec
    scope_id: str
    study_id: str
    expected: tuple[str, str] | None = None
    """The checksum and the dtype that the model had on the first worker."""


class _ModelCache:
    """The one model that a process holds. It is kept within one scope, since later its name may mean other weights."""

    def __init__(self) -> None:
        self._model_key: tuple[object, ...] = ()
        self._study_id = ""
        self.scorer: Scorer | None = None

    def scorer_for(self, request: _ModelRequest) -> "Scorer":
        from edgewise.workers.scorer import load_scorer

        spec, scoring = request.spec, request.spec.scoring
        seed = scoring.seed if scoring.random_weights else None
        key: tuple[object, ...] = (
            request.scope_id,
            spec.source,
            spec.tokenizer,
            spec.hardware,
            spec.precise,
            scoring.bos,
            scoring.chat,
            seed,
        )
        key += (spec.sample, scoring.layer_nodes, spec.drawn_in)
        if self.scorer and key != self._model_key:
            stays_loaded, self.scorer = self.scorer.lasting is not None, None
            if not stays_loaded:
                gc.collect()  # to make room for the next model
        if self.scorer is None:
            self.scorer = load_scorer(spec)
        elif request.study_id != self._study_id:
            self.scorer = replace(self.scorer, engine=replace(self.scorer.engine, options=scoring))
        self._model_key, self._study_id = key, request.study_id
        return self.scorer


@dataclass(frozen=True, eq=False)
class Scope:
    stack: ExitStack
    id: str = field(default_factory=lambda: uuid4().hex)
    cache: _ModelCache = field(default_factory=_ModelCache)
    pools: dict[tuple[WorkerOptions, bool], Pool] = field(default_factory=dict)

    def pool(self, where: WorkerOptions, every_gpu: bool) -> Pool:
        if (where, every_gpu) not in self.pools:
            self.pools[where, every_gpu] = self.stack.enter_context(pool_of(where, every_gpu=every_gpu))
        return self.pools[where, every_gpu]


_SCOPE = ContextVar[Scope | None]("scope", default=None)
_WORKER_CACHE = _ModelCache()


@contextmanager
def sharing_workers() -> Iterator[Scope]:
    """The studies within this scope share their workers, and load a model only once while it stays the same."""
    if scope := _SCOPE.get():
        yield scope
        return
    with ExitStack() as stack:
        scope = Scope(stack)
        stack.callback(_SCOPE.reset, _SCOPE.set(scope))
        yield scope


class ModelWorkers:
    """The processes that hold a study's model. Creating this loads the model on at least one of them."""

    def __init__(self, scope: Scope, spec: ModelSpec, where: WorkerOptions, progress: ProgressDisplay) -> None:
        from edgewise.workers.scorer import describe_model

        self._scope, self._spec, self._where, self.options = scope, spec, where, spec.scoring
        self.progress, self.is_remote = progress, bool(where.workers or where.scheduler)
        self._request = _ModelRequest(_sendable(spec, where) if self.is_remote else spec, scope.id, uuid4().hex)
        self._local_cache = None if self.is_remote else scope.cache
        self._pool = scope.pool(where, every_gpu=bool(spec.hardware.device_map))
        if self.is_remote:
            progress.say("Waiting for the workers to have the model.")
        # Each worker that is known to be there gets a job, so that they all load at once.
        jobs = dict.fromkeys(range(where.workers or 1), partial(describe_model, spec.precise))
        self.model = dict(self.run(jobs))[0].named_as_in(spec)
        self._request = replace(self._request, expected=(self.model.checksum, self.model.record.dtype))

    def in_float32(self) -> "ModelWorkers":
        """The same processes, which load the same weights in float32. Each holds one of the two at a time."""
        hardware = self._spec.hardware.replace(dtype="float32")
        spec = replace(self._spec, hardware=hardware, drawn_in=self.model.record.dtype)
        return ModelWorkers(self._scope, spec, self._where, self.progress)

    def call(self, function: Callable[["Scorer", *Args], T], *arguments: *Args) -> T:
        """`function(scorer, *arguments)`, in any one of the processes."""
        return dict(self.run({0: lambda scorer, _: function(scorer, *arguments)}))[0]

    def run(
        self, jobs: Mapping[K, Job[T]], on_progress: ProgressCallback = ignore_progress, costs: Mapping[K, float] = {}
    ) -> Iterator[tuple[K, T]]:
        """Yield each job's key and result as it finishes. Progress counts the jobs by their `costs`, or equally."""
        total = sum(costs.values()) or len(jobs)
        callbacks = {key: progress_share(on_progress, costs.get(key, 1) / total) for key in jobs}
        run_job = partial(_run_job, self._local_cache, self._request)
        calls = {
            key: partial(run_job, job, ignore_progress if self.is_remote else callbacks[key])
            for key, job in jobs.items()
        }
        for key, (result, smaller_batch) in self._pool.run(calls):
            if smaller_batch:
                self.progress.say(f"Memory ran out, so batches are now of {smaller_batch:,} tokens.")
            if self.is_remote:
                callbacks[key](1)
            yield key, result


@dataclass(frozen=True, eq=False)
class StoredJobs:
    """The workers and the store together. A stage needs no more to have its jobs run, or taken from the store."""

    workers: ModelWorkers
    store: Store

    @property
    def options(self) -> ScoringOptions:
        return self.workers.options

    def map(self, description: str, kind: str, work: Sequence[Work]) -> list[Piece]:
        """Each job is a `Job`. Those that the store lacks are run under a progress bar with this description."""

        def run(left: Mapping[str, Work]) -> Iterator[tuple[str, Piece]]:
            jobs, costs = {name: w.job for name, w in left.items()}, {name: w.cost for name, w in left.items()}
            with self.workers.progress.bar(description) as on_progress:
                yield from self.workers.run(jobs, on_progress, costs)

        return self.store.map(kind, work, run)

    def map_each(self, description: str, kind: str, work: Mapping[K, Sequence[Work]]) -> dict[K, list[Piece]]:
        """One `map` for the jobs of several subtasks."""
        pieces = iter(self.map(description, kind, list(chain(*work.values()))))
        return {key: list(islice(pieces, len(some))) for key, some in work.items()}


def _run_job(
    local_cache: _ModelCache | None, request: _ModelRequest, job: Job[T], on_progress: ProgressCallback
) -> tuple[T, int | None]:
    """The job's result, and the new batch size if it had to be lowered. A Dask worker has no `local_cache`."""
    source = request.spec.source
    if local_cache is None and isinstance(source, Path) and not source.exists():
        raise EdgewiseError(
            f"A worker has no folder {source}. Each worker loads the model itself, so put it at that path on "
            "every machine, or use a name on the hub."
        )
    scorer = (local_cache or _WORKER_CACHE).scorer_for(request)
    if request.expected not in (None, (scorer.model.checksum, scorer.model.dtype)):
        raise EdgewiseError(
            f"The workers loaded {scorer.model.name} with different weights or dtypes. Give every machine the same "
            "files or name a revision, and set `dtype` if only some have a GPU."
        )
    before = scorer.batch_tokens
    return job(scorer, on_progress), scorer.batch_tokens if scorer.batch_tokens < before else None


def _sendable(spec: ModelSpec, where: WorkerOptions) -> ModelSpec:
    """A worker has a working directory of its own, and none of this process's objects."""
    if is_in_memory(spec.sample or ""):
        raise EdgewiseError("Workers cannot reach inputs that are in memory. Give files of images, or use no workers.")
    if isinstance(spec.source, Loaded):
        raise EdgewiseError("Workers cannot reach a PatchableModel. Give its name or folder, or use no workers.")
    if not spec.is_named or not isinstance(spec.tokenizer, str | Path | None):
        raise EdgewiseError(
            "Each worker loads the model and the tokenizer itself, so give them as names or folders. "
            "`save_pretrained` makes a folder of one in memory."
        )
    if where.workers and str(spec.hardware.device).startswith("cuda:"):
        raise EdgewiseError("Each worker is given a GPU of its own. Choose among them with CUDA_VISIBLE_DEVICES.")
    return replace(spec, source=located(spec.source), tokenizer=spec.tokenizer and located(spec.tokenizer))
