"""The three places at which tests reach into a command: the store, the pool and the page.

Everything else that a test of a whole command does is a public call. So a redesign has only this file to mend.
"""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import torch

from edgewise.circuits import compact, graph
from edgewise.engine import language, responses
from edgewise.formation import diagnostics
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.loading import language_model
from edgewise.options.groups import HardwareOptions, ModelSpec, ScoringOptions
from edgewise.pipeline import exact, faithfulness, knockouts, masks, pairs, pieces, positions, preview, score
from edgewise.pipeline.redraw import split_examples
from edgewise.pipeline.reloading import reload_scorer, reload_task
from edgewise.progress import ProgressDisplay
from edgewise.report import page
from edgewise.store import folder
from edgewise.store.store import Store
from edgewise.workers import pool
from edgewise.workers.pool import Pool
from edgewise.workers.scorer import Scorer


class Stopped(Exception):
    """Stands for whatever ends a command halfway."""


# The store: what it holds, and the size of its pieces.


def stored(run):
    """What is kept of each subtask, whether or not the run has a folder."""
    return list(map(_as_stored, run._scores.subtasks))


def stored_floor(run):
    return _as_stored(run._scores.floor)


def _as_stored(result):
    """`by_block` gives the pairs of each block, and `examples` single examples' scores that are not in a folder."""
    return SimpleNamespace(
        **dict(result.record), blocks=result.blocks, examples=result.examples, by_block=result.pairs_by_block
    )


def sets_for_pruning(run, held_out, **objects):
    """The stored and fresh pairs that `prune` would have for `training`, `choosing` and `reporting`."""
    scorer = reload_scorer(run._record, run._scores, run._python_objects, HardwareOptions())
    task = partial(reload_task, run._record, run._python_objects | objects)
    return split_examples(scorer, task, run._scores, None, held_out)


def edit_piece(path, reference, edit):
    """Replaces a piece's JSON by `edit` of it. `reference` is as summary.json has it, and the new one is returned."""
    opened = folder.Folder(path)
    piece = opened.read_piece(reference["unit"])
    return opened.write_piece(piece.name, folder.Piece(piece.tensors, edit(piece.record))).reference.to_json()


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


def tokens_in_a_piece(patch, tokens):
    """Of knockouts, or of scores by position."""
    for stage in knockouts, positions:
        patch.setattr(stage, "tokens_per_piece", lambda *_: tokens)


def join_pieces(patch, most_sums=None):
    """Small subtasks share their batches as on a GPU, with room for so many sums of a block and an edge."""
    patch.setattr(pieces, "has_large_batches", lambda _: True)
    if most_sums:
        patch.setattr(pieces, "_MOST_SUMS", most_sums)


def compact_storage(patch, sampled, largest):
    """Every graph counts as large. Its blocks keep so many sampled edges, and so many of the largest."""
    patch.setattr(graph, "MOST_DENSE_EDGES", 0)
    patch.setattr(compact, "SAMPLED_EDGES", sampled)
    patch.setattr(compact, "LARGEST_EDGES", largest)


def short_leases(patch):
    patch.setattr(folder, "_LEASE_SECONDS", 3.0)
    patch.setattr(folder, "_TOUCH_SECONDS", 0.05)


def watch_writes(patch, before=lambda name: None, after=lambda name: None):
    """Around the moment at which the store gives a whole file its name."""
    replace = Path.replace

    def watched(partial, path):
        before(Path(path).name)
        replace(partial, path)
        after(Path(path).name)

    patch.setattr(Path, "replace", watched)


def watch_checkpoints(patch, before):
    """Before the store saves each checkpoint of a training. `before` gets the steps that it lies between."""
    _watch_saves(patch, "checkpoint", lambda _, record: before(record["since"], record["step"]))


def watch_masks(patch, before):
    """Every step of a mask's training is saved, and `before` gets its seed and its number first."""
    patch.setattr(masks, "_SECONDS_PER_WRITE", 0)
    _watch_saves(patch, "mask", lambda seed, record: before(seed, record["steps"] - 1))


def _watch_saves(patch, watched_kind, before):
    save = Store.save

    def watched(store, kind, inputs, state, replacing=""):
        if kind == watched_kind:
            before(inputs, state.record)
        return save(store, kind, inputs, state, replacing)

    patch.setattr(Store, "save", watched)


# The pool: its jobs, and the model that a worker loads and runs.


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


def finish_in_reverse(patch):
    patch.setattr(Pool, "run", lambda _, jobs: ((key, jobs[key]()) for key in reversed(jobs)))


def count_knockouts(patch):
    """Gives a list, which gets the number of sets of edges times that of pairs, for each job that tests a verdict."""
    runs = []
    _before(
        patch, knockouts, "intervene", lambda experiment, _, sets, *__: runs.append(len(sets) * len(experiment.pairs))
    )
    return runs


def no_floor(patch):
    patch.setattr(pairs, "draw_floor", lambda *_: None)


def few_sequences(patch):
    """For the tests that follow a training."""
    patch.setattr(diagnostics, "TOKENS", 1024)
    patch.setattr(diagnostics, "CONTROLS", 2)


def wrap_loading(patch, wrapper):
    """`wrapper` decorates the function that loads a language model from its source, its tokenizer and keywords."""
    patch.setattr(language, "load_model", wrapper(language.load_model))


def count_loads(patch):
    """Gives a list, which gets the source of each language model that this process loads."""
    loads = []
    _before(patch, language, "load_model", lambda source, _: loads.append(source))
    return loads


def no_digests(patch):
    """A model is known by its name, and its weights are not hashed."""
    patch.setattr(language_model, "digest_of", lambda source, *_: source.name_or_path)


def dtypes_as_on(patch, device):
    """A model gets the dtype that it would on this device."""
    default = language_model.default_dtype
    patch.setattr(language_model, "default_dtype", lambda config, _, precise: default(config, device, precise))


def watch_pairs(patch, before):
    """`before` gets the pairs of each experiment that the model is run in."""
    _before(patch, Scorer, "measure", lambda _, some, *__: before(some))


def watch_batches(patch, before):
    """`before` gets the number of tokens in each batch that a language model takes."""
    _before(patch, Transformer, "embed", lambda _, tokens, *__: before(len(tokens)))


def watch_progress(patch):
    """Gives a list, which gets for each bar a list of the fractions that it is advanced by."""
    bars = []
    patch.setattr(ProgressDisplay, "bar", lambda *_, **__: bars.append([]) or nullcontext(bars[-1].append))
    return bars


def watch_replies(patch, before):
    """`before` gets the tokens of each batch of prompts that the model is to reply to."""
    _before(patch, responses, "generate", lambda _, requests: before([each.prompt for each in requests]))


def script_replies(patch, reply):
    """The model replies with this function of its prompt's tokens, for as long as it is allowed to."""

    def allowed(request):
        whole, is_enough = reply(request.prompt), request.is_enough or (lambda _: False)
        starts = (whole[:n] for n in range(1, len(whole) + 1))
        return next(each for each in starts if len(each) == request.limit or request.stops(each) or is_enough(each))

    patch.setattr(responses, "generate", lambda _, requests: list(map(allowed, requests)))


def plain_replies(patch, source):
    """The slow twin of generation: Hugging Face's model writes each reply whole, a token at a time, with no draft."""

    def whole(request):
        reply = ()
        while not reply or not (len(reply) == request.limit or request.stops(reply)):
            logits = source(torch.tensor([request.prompt + reply])).logits[0, -1].tolist()
            allowed = request.allowed if request.allowed and not reply else range(len(logits))
            reply += (max(allowed, key=logits.__getitem__),)
        return reply

    patch.setattr(responses, "generate", lambda _, requests: list(map(whole, requests)))


def _before(patch, owner, name, before):
    function = getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **named: (before(*given), function(*given, **named))[1])


def forked_workers(patch):
    """They fork from the server that has been started, and so need not import PyTorch."""
    from edgewise.workers import dask

    patch.setitem(dask._LOCAL_CONFIG, "distributed.worker.multiprocessing-method", "forkserver")


def client_of(dask_pool):
    return dask_pool._client


def finder_of_model():
    """Gives a function for a worker to call, which gives the model that it holds. It need not import this file."""

    def find():
        from edgewise.workers.pool import _WORKER_CACHE

        return _WORKER_CACHE.scorer.model

    return find


def work_as_a_worker(patch, source, checksum):
    """This process does an empty job on the model in a folder, after another worker has found this checksum."""
    patch.setattr(pool, "_WORKER_CACHE", pool._ModelCache())
    spec = ModelSpec(Path(source), None, ScoringOptions(), HardwareOptions())
    pool._run_job(None, pool._ModelRequest(spec, "scope", "study", (checksum, "float32")), lambda *_: None, print)


# The page.


def no_page(patch):
    """Drawing the page takes longer than a tiny study."""
    patch.setattr(page, "render", lambda *_: "page")


def no_figures(patch, but_first=False):
    """Pages keep their findings and footers. With `but_first`, the first of each kind keeps its figures too."""
    seen, sections = Counter(), page.sections

    def of_the_first(summary):
        seen[type(summary)] += 1
        return sections(summary) if but_first and seen[type(summary)] == 1 else []

    patch.setattr(page, "sections", of_the_first)


def no_attention_patterns(patch):
    patch.setattr(preview, "example_pairs", lambda *_: [])


def most_attention_patterns(patch, most):
    patch.setattr(preview, "MOST_PATTERNS", most)
