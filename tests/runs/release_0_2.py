"""Makes the stored results of version 0.2.0: `python -m tests.runs.release_0_2`. After a release, never run it again.

They are in format 1, and have the kinds of result and of stage that version 0.1.0 lacked.
"""

import shutil
from contextlib import chdir
from pathlib import Path

import edgewise
from tests import tiny
from tests.formation.small import few_sequences
from tests.tracked import track, without_head

FOLDER = Path(__file__).with_name("release-0.2")
QUIET = {"device": "cpu", "progress": False}
LATER_STAGES = {"refine": 2, "verify": 2, "transfer": True, "positions": True}


def stability(out):
    options = {"partition": "type", "method": "fisher", "metric": "kl", "n": 4, "top": 12}
    return edgewise.stability("dyck", out=out, **options, **LATER_STAGES, **QUIET)


def prune(folder, edges):
    return edgewise.prune(folder, edges=edges, steps=5, seeds=1, held_out=4, **QUIET)


def discover(out):
    return edgewise.discover("dyck", out=out, n=12, partition="type", groups=2, top=12, **QUIET)


def train(out, steps=3):
    options = {"m": 2, "context": 8, "heads": 2, "d_head": 2, "batch_size": 4, "checkpoints": [0], "n": 4}
    with few_sequences():
        return edgewise.train("dyck", out=out, steps=steps, **options, **QUIET)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    with chdir(FOLDER):
        for command in stability, discover, train:
            command(command.__name__)
        prune("stability", edges=10)
        model = tiny.hugging_face("gpt2", layers=1)
        track({0: model, 1: without_head(model, "a0.h0")}, tokenizer=tiny.tokenizer(), out="track", device="cpu")
    for page in FOLDER.rglob("report.html"):
        page.unlink()  # it holds a megabyte of scripts, and `edgewise report` writes it again
