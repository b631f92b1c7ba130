"""What the tests of runs share, and what their subprocesses do."""

import os
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import edgewise
from edgewise.studies import ledger, results, stages
from edgewise.studies.setup import stored_pairs
from tests import tiny

OPTIONS = {"digits": 2, "partition": "carry", "n": 9, "blocks": 4, "steps": 1, "progress": False}
"""Two subtasks, of three pieces each."""


def in_small_pieces(patch):
    """Pieces of three examples, each stored at once; and no page is drawn."""

    def threes(drawn, *_):
        return [(range(i, min(i + 3, len(drawn.examples))), 1.0) for i in range(0, len(drawn.examples), 3)]

    patch.setattr(stages, "cut", threes)
    patch.setattr(ledger, "_WORK_PER_WRITE", 0)
    patch.setattr(results, "_page", lambda summary: "page")


def study(out=None, task="addition", model=None, **options):
    options = (OPTIONS if task == "addition" else {"steps": 1, "progress": False}) | options
    if options.get("method", "eap-ig") != "eap-ig":
        del options["steps"]
    if model is None:
        model, options["tokenizer"] = tiny.model("gpt2").source, tiny.model("gpt2").tokenizer.inner
    return edgewise.circuit(task, model, out=out, **options)


def assert_same(run, expected, exactly=False):
    """Every block, pair and response. Other batches add in another order, which float32 shows at about 1e-7."""
    assert [each.name for each in run._subtasks] == [each.name for each in expected._subtasks]
    for own, other in zip(run._subtasks, expected._subtasks, strict=True):
        rounding = 0 if exactly else 1e-5 * np.abs(other.blocks.scores).max(initial=0)
        np.testing.assert_allclose(own.blocks.scores, other.blocks.scores, rtol=0, atol=rounding)
        assert own.blocks.counts.tolist() == other.blocks.counts.tolist()
        assert stored_pairs(own) == stored_pairs(other)
        for key in "responses", "left_out", "drawn", "weight", "labels":
            assert own.record[key] == other.record[key]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def victim(out, act, moment, count, pipe=None):
    """A run that does `act` when it comes to `moment` for the `count`th time. It exits as the command does."""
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

    def around(owner, name, before, after):
        function = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments: (reach(before), function(*arguments), reach(after))[1])

    signal.signal(signal.SIGINT, signal.default_int_handler)
    around(Path, "replace", "written", "renamed")
    around(stages, "score", "scoring", "scored")
    try:
        study(out)
    except KeyboardInterrupt:
        sys.exit(130)
    except edgewise.EdgewiseError as error:
        pipe.send(str(error))
        sys.exit(2)
