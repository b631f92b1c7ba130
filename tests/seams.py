"""The three places at which tests reach into a command: the store, the pool and the page.

Everything else that a test of a whole command does is a public call. So a redesign has only this file to mend.
"""

from collections import Counter
from itertools import count
from pathlib import Path

from edgewise.pipeline import exact, faithfulness, pieces, score
from edgewise.report import page
from edgewise.store.store import Store
from edgewise.workers.pool import Pool


class Stopped(Exception):
    """Stands for whatever ends a command halfway."""


def small_pieces(patch, work_per_write=0):
    """The store gets pieces of three examples, of one exact edge or of 16 circuits, and each is written at once."""

    def threes(drawn, *_):
        return [(range(i, min(i + 3, len(drawn.examples))), 1.0) for i in range(0, len(drawn.examples), 3)]

    patch.setattr(score, "cut_subtask", threes)
    patch.setattr(score, "_WORK_PER_WRITE", work_per_write)
    patch.setattr(exact, "tokens_per_piece", lambda *_: 0)
    patch.setattr(faithfulness, "tokens_per_piece", lambda _, least: least)


def whole_pieces(patch):
    """Undoes `small_pieces` for scoring."""
    patch.setattr(score, "cut_subtask", pieces.cut_subtask)


def watch_writes(patch, before=lambda name: None, after=lambda name: None):
    """Around the moment at which the store gives a whole file its name."""
    replace = Path.replace

    def watched(partial, path):
        before(Path(path).name)
        replace(partial, path)
        after(Path(path).name)

    patch.setattr(Path, "replace", watched)


def watch_work(patch, before=lambda kind, examples: None, after=lambda kind: None):
    """Around each job that the store has run, and each of the kind "scoring" that this process's pool runs.

    `examples` are those of a scoring job, with an item for each subtask.
    """
    map_work, run_jobs = Store.map, Pool.run

    def watched(kind, job, examples=()):
        return lambda *arguments: (before(kind, examples), job(*arguments), after(kind))[1]

    def map(store, kind, work, *run):
        return map_work(store, kind, [each._replace(job=watched(kind, each.job)) for each in work], *run)

    def run(pool, jobs, *more, **named):
        scoring = {
            key: [piece.drawn for piece in key] for key in jobs if type(key) is tuple and hasattr(key[0], "drawn")
        }
        jobs = {key: watched("scoring", job, scoring[key]) if key in scoring else job for key, job in jobs.items()}
        return run_jobs(pool, jobs, *more, **named)

    patch.setattr(Store, "map", map)
    patch.setattr(Pool, "run", run)


def count_work(patch):
    """Gives a Counter, which gets the kind of each job that is run."""
    counts = Counter()
    watch_work(patch, lambda kind, _: counts.update([kind]))
    return counts


def stop_at(patch, kind, number=1):
    """The command raises `Stopped` in place of this job of a kind."""
    numbers = count(1)

    def stop(own, _):
        if own == kind and next(numbers) >= number:
            raise Stopped

    watch_work(patch, stop)


def watch_checkpoints(patch, before):
    """Before the store saves each checkpoint of a training. `before` gets the steps that it lies between."""
    save = Store.save

    def watched(store, kind, inputs, state, *replacing):
        if kind == "checkpoint":
            before(state.record["since"], state.record["step"])
        return save(store, kind, inputs, state, *replacing)

    patch.setattr(Store, "save", watched)


def finish_in_reverse(patch):
    patch.setattr(Pool, "run", lambda _, jobs: ((key, jobs[key]()) for key in reversed(jobs)))


def no_page(patch):
    """Drawing the page takes longer than a tiny study."""
    patch.setattr(page, "render", lambda *_: "page")
