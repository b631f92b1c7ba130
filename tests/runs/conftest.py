import multiprocessing

import pytest
import torch

from tests import seams
from tests.runs import rig


@pytest.fixture(scope="module")
def whole():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the subprocesses, so that every bit is the same
    with pytest.MonkeyPatch.context() as patch:
        rig.in_small_pieces(patch)
        run = rig.study()
    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def start(tmp_path):
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(
        ["tests.runs.rig", "transformers.models.gpt2.modeling_gpt2", "edgewise.pipeline.summary"]
    )

    def start(act, moment, count, work=rig.study):
        ours, theirs = context.Pipe()
        started.append(context.Process(target=rig.victim, args=(tmp_path / "run", act, moment, count, theirs, work)))
        started[-1].start()
        return started[-1], ours

    yield start
    for process in started:
        process.kill()
        process.join()


@pytest.fixture
def scored(monkeypatch):
    """Cuts work into small pieces, and lists each (subtask, example) that is scored, and each that is `asked`."""
    rig.in_small_pieces(monkeypatch)

    class Seen(list):
        asked: list

        def clear(self):
            self[:], self.asked = [], []

    def note(_, examples):
        seen.extend((drawn.name, index) for drawn in examples for index in drawn.to_score)
        seen.asked.extend((drawn.name, index) for drawn in examples for index in drawn.to_grade)

    seen = Seen()
    seen.clear()
    seams.watch_work(monkeypatch, note)
    return seen
