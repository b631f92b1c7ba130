"""On a file system without flock, a live run keeps its folder and a dead one does not."""

import errno
import os
import signal
import socket

import pytest

import edgewise
from edgewise import EdgewiseError
from edgewise.store.folder import locked
from tests.runs import rig
from tests.runs.rig import assert_same, ended, heard, study


@pytest.fixture(autouse=True)
def no_flock(monkeypatch):
    rig.without_flock(monkeypatch)


@pytest.mark.parametrize(
    "left",
    [lambda text: text, lambda text: text.replace(socket.gethostname(), "another-node"), lambda text: ""],
    ids=["on this machine", "on another machine", "before it wrote its name"],
)
def test_a_dead_processs_marker_is_taken_over(tmp_path, whole, scored, start, left):
    ended(start(signal.SIGKILL, "after scoring", 5, rig.study_without_flock)[0])
    markers = list(tmp_path.glob("run/.l*"))
    assert any(socket.gethostname() in path.read_text() for path in markers)
    for path in markers:
        path.write_text(left(path.read_text()))
    assert_same(study(tmp_path / "run"), whole, exactly=True)
    assert len(scored) == 6 and not list(tmp_path.glob("run/.l*"))


def test_a_live_run_keeps_its_folder(tmp_path, scored, start):
    process, pipe = start("wait", "scoring", 2, rig.study_without_flock)
    heard(pipe)
    with pytest.raises(EdgewiseError, match="in use by another run"):
        study(tmp_path / "run")
    pipe.send("go on")
    assert ended(process) == 0


def test_a_run_that_was_suspended_until_it_lost_the_folder_stops_writing(tmp_path, scored, start):
    study(tmp_path / "run", n=3)
    process, pipe = start("wait", "scoring", 1, rig.study_without_flock)
    heard(pipe)
    os.kill(process.pid, signal.SIGSTOP)
    with locked(tmp_path / "run"):
        os.kill(process.pid, signal.SIGCONT)
        assert not pipe.poll(1)  # by now it has tried to touch its lease
        pipe.send("go on")
        assert "lost its lock" in heard(pipe)
        assert ended(process) == 2 and (tmp_path / "run/.lease").exists()
    assert len(list(tmp_path.glob("run/pieces/subtask-*"))) == 2


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_each_way_of_lacking_flock_gets_a_lease(tmp_path, scored, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    assert edgewise.load(study(tmp_path, n=1).path).summary["n"] == 2
