"""What the tests of runs share, and what their subprocesses do."""

import errno
import os
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import edgewise
from edgewise.options.fields import NewIn
from tests import seams, tiny

PATIENCE = 120
OPTIONS = {"digits": 2, "partition": "carry", "n": 9, "shots": 1, "blocks": 4, "steps": 1, "progress": False}
"""Two subtasks, of three pieces each."""


def shallow_model():
    """How runs are stored does not depend on the model's depth, and their time does."""
    return tiny.model("gpt2", layers=1, n_head=8)


def in_small_pieces(patch):
    """Pieces of three examples, each stored at once; and no page is drawn."""

    seams.small_pieces(patch)
    seams.no_page(patch)


def without_flock(patch):
    """As on Lustre that is mounted without it. Leases are short."""

    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    patch.setattr("fcntl.flock", flock)
    seams.short_leases(patch)


def study(out=None, task="addition", model=None, **options):
    options = (OPTIONS if task == "addition" else {"steps": 1, "progress": False}) | options
    if options.get("method", "eap-ig") != "eap-ig":
        del options["steps"]
    if model is None:
        model, options["tokenizer"] = shallow_model().source, shallow_model().tokenizer.inner
    return edgewise.circuit(task, model, out=out, **options)


def checked(out=None, **options):
    """A study with every later stage: a floor, and then refining, verifying and transfer."""
    later = {"method": "fisher", "refine": 1, "verify": 2, "transfer": True, "top": 12, "n": 4}
    tiny_model = {"model": shallow_model().source, "tokenizer": shallow_model().tokenizer.inner}
    options = {k: v for k, v in OPTIONS.items() if k != "steps"} | later | (options or tiny_model)
    return edgewise.stability("addition", out=out, **options)


def reproduction(out, **options):
    """Nine subtasks in its first part, and two in its second."""
    model, sizes = shallow_model(), {"digits": 3, "n": 2, "accuracy_n": 2, "steps": 1, "progress": False}
    return edgewise.reproduce("addition", model.source, tokenizer=model.tokenizer.inner, out=out, **sizes | options)


def in_default_folder(parent, **options):
    return study(NewIn(parent), **options)


def curve(out):
    """Of a run that the folder already holds."""
    model = shallow_model()
    return edgewise.evaluate(out, model=model.source, tokenizer=model.tokenizer.inner, progress=False)


def patched(out, n=6):
    """A pair in each batch."""
    return edgewise.patch("dyck", out=out, n=n, batch_tokens=1, device="cpu", progress=False)


def study_without_flock(out):
    without_flock(pytest.MonkeyPatch())
    study(out)


def assert_same(run, expected, exactly=False):
    """Every block, pair and response. Other batches add in another order, which float32 shows at about 1e-7."""
    for own, other in zip(seams.stored(run), seams.stored(expected), strict=True):
        rounding = 0 if exactly else 1e-5 * np.abs(other.blocks.scores).max(initial=0)
        np.testing.assert_allclose(own.blocks.scores, other.blocks.scores, rtol=0, atol=rounding)
        assert own.blocks.counts.tolist() == other.blocks.counts.tolist()
        for key in "name", "pairs", "responses", "left_out", "drawn", "weight", "labels":
            assert getattr(own, key) == getattr(other, key)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(folder, command, cause):
    """And the folder is untouched, but for a dead process's lock."""
    before = files(folder)
    with pytest.raises(edgewise.EdgewiseError, match=cause):
        command()
    assert {path.name for path, _ in before.items() ^ files(folder).items()} <= {".lock"}


def ended(process):
    process.join(PATIENCE)
    return process.exitcode


def heard(pipe):
    assert pipe.poll(PATIENCE)
    return pipe.recv()


def victim(out, act, moment, count, pipe=None, work=study):
    """Does `act` when `work` comes to `moment` for the `count`th time. It exits as the command does.

    A moment is "written", "renamed", a kind of job, or "after" and such a kind.
    """
    patch, seen = pytest.MonkeyPatch(), []
    torch.set_num_threads(1)
    in_small_pieces(patch)

    def reach(here):
        seen.append(here)
        if here != moment or seen.count(here) != count:
            return
        if act == "wait":
            pipe.send("waiting")
            pipe.recv()
        elif act == "fill":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        else:
            os.kill(os.getpid(), act)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    seams.watch_writes(patch, lambda _: reach("written"), lambda _: reach("renamed"))
    seams.watch_work(patch, lambda kind, _: reach(kind), lambda kind: reach(f"after {kind}"))
    try:
        work(out)
    except KeyboardInterrupt:
        sys.exit(130)
    except edgewise.EdgewiseError as error:
        pipe.send(str(error))
        sys.exit(2)
