"""One real local cluster serves the first test's many checks, since each worker takes seconds to import PyTorch."""

import os
import signal
import socket
import sys
from contextlib import suppress

import dask.config
import numpy as np
import psutil
import pytest

import edgewise
from edgewise import EdgewiseError, Example, Subtask, Task
from edgewise.workers import dask as cluster
from edgewise.workers import pool as model_workers
from tests import seams, tiny
from tests.runs import rig
from tests.runs.rig import assert_same, study

pytestmark = pytest.mark.usefixtures("few_figures")

WATCH = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        if log := os.environ.get("SOCKET_LOG"):
            with open(log, "a") as file:
                print(os.getpid(), arguments[1][0], file=file)
            if arguments[1][0] not in ("127.0.0.1", "::1"):
                raise OSError("The test lets nothing leave this machine.")

sys.addaudithook(watch)
"""


def test_two_workers_give_the_scores_of_one_process(tmp_path, saved, monkeypatch):
    rig.in_small_pieces(monkeypatch)
    model = {"model": os.path.relpath(saved("gpt2", layers=1)), "n": 12, "verify": 2}
    more = {"transfer": True, "top": 12, **rig.OPTIONS, **model, "n": 4}
    expected, compared = study(**model), edgewise.stability("addition", **more)

    seams.wrap_loading(monkeypatch, lambda _: None)  # the driver must load no model
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-ab12")
    monkeypatch.setenv("SOCKET_LOG", str(tmp_path / "sockets"))
    exec(WATCH, {})
    environment, held_model = dict(os.environ), seams.finder_of_model()

    def state():
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], id(held_model())

    with (
        suppress(KeyboardInterrupt),
        dask.config.set({"distributed.worker.preload": [WATCH]}),
        model_workers.sharing_workers() as scope,
    ):
        run = study(tmp_path / "run", **model, workers=2)
        assert_same(edgewise.load(tmp_path / "run"), expected)
        assert run.summary["model"] == expected.summary["model"]
        (client,) = map(seams.client_of, scope.pools.values())
        before = client.run(state)
        pids, gpus, _ = zip(*before.values(), strict=True)
        assert (len({*pids, os.getpid()}), sorted(gpus)) == (3, ["3", "GPU-ab12"])

        with pytest.raises(EdgewiseError, match=r"Cannot reach a Dask scheduler.*TLS configuration"):
            edgewise.stability("addition", **more, scheduler=client.scheduler.address)
        keys = {"key": client.security.tls_client_key, "cert": client.security.tls_client_cert}
        with dask.config.set({"distributed.comm.tls.ca-file": keys["cert"], "distributed.comm.tls.client": keys}):
            found = edgewise.stability("addition", **more, scheduler=client.scheduler.address).summary
        os.kill(pids[0], signal.SIGINT)
        assert client.run(state) == before  # each still holds the model that it first loaded
        for key, values in {
            "similarity": lambda each: each,
            "transfer": lambda each: each["faithfulness"],
            "verification": lambda each: [edge["exact"] for edge in each[1]["edges"]],
        }.items():
            assert np.ptp(values(found[key])) > 1e-4
            np.testing.assert_allclose(values(found[key]), values(compared.summary[key]), atol=1e-5)

        with pytest.raises(EdgewiseError, match=r"^Example 1 of subtask 's': The input has 3,001 tokens"):
            study(task=Task("t", [Subtask("s", lambda _: Example("x" * 3000, "1", corrupted="y"))]), **model, workers=2)

        alive = [pids[0]]

        def killing(name):
            if alive and name.startswith("subtask"):
                os.kill(alive.pop(), signal.SIGKILL)

        seams.watch_writes(monkeypatch, killing)
        assert_same(study(tmp_path / "again", **model, workers=2), expected)
        assert not alive
        raise KeyboardInterrupt

    assert not any(map(psutil.pid_exists, pids))
    assert not [child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())]
    assert dict(os.environ) == environment
    contacts = [line.split() for line in (tmp_path / "sockets").read_text().splitlines()]
    assert {int(pid) for pid, _ in contacts} >= {*pids, os.getpid()}
    assert {address for _, address in contacts} <= {"127.0.0.1", "::1"}  # importing urllib3 binds the second


@pytest.mark.parametrize(
    ("count", "gpus", "every", "expected"),
    [
        (2, "0123", False, ["0", "1"]),
        (5, "45", False, ["4", "5", "4", "5", "4"]),
        (2, "0123", True, ["0,2", "1,3"]),
        (3, "01", True, ["0", "1", "0"]),
        (2, "", False, ["", ""]),
    ],
)
def test_gpus_are_dealt_in_turn(count, gpus, every, expected):
    assert cluster.gpus_of(count, list(gpus), every) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workers": 2}, "give them as names or folders"),
        ({"model": "name", "tokenizer": tiny.tokenizer(), "workers": 2}, "give them as names or folders"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
        ({"scheduler": 8786}, "scheduler must be a string"),
        ({"scheduler": ""}, "scheduler is an address"),
        ({"model": "name", "workers": 2, "device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_cannot_go_to_workers_is_refused(options, cause):
    with pytest.raises(EdgewiseError, match=cause):
        study(**options)


def test_without_dask_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(EdgewiseError, match=r"dask\[distributed\]"):
        study(model="name", workers=2)


def test_a_scheduler_that_does_not_answer_is_named():
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(EdgewiseError, match="Cannot reach a Dask scheduler"):
            study(model="name", scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}")


def test_a_worker_without_the_folder_or_with_other_weights_gives_no_number(saved, monkeypatch):
    def on_a_worker(folder):
        seams.work_as_a_worker(monkeypatch, folder, tiny.model("gpt2", "float32").checksum)

    on_a_worker(saved("gpt2"))
    with pytest.raises(EdgewiseError, match="with different weights"):
        on_a_worker(saved("gpt2", 1))
    with pytest.raises(EdgewiseError, match="A worker has no folder"):
        on_a_worker(saved("gpt2") + "-elsewhere")
