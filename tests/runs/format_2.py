"""Makes the stored results of format 2: `python -m tests.runs.format_2`. After a release, never run it again."""

import shutil
from contextlib import chdir
from pathlib import Path

import edgewise
from tests import tiny
from tests.runs.release_0_2 import LATER_STAGES, QUIET, discover, prune, train
from tests.tracked import track, without_head

FOLDER = Path(__file__).with_name("format-2")
KINDS = ["stability", "neurons", "compare", "discover", "explain", "track", "train"]


def stability(out):
    return edgewise.stability("dyck", out=out, partition="type", n=8, top=12, **LATER_STAGES, **QUIET)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    model, tokenizer = tiny.hugging_face("gpt2", layers=1), tiny.tokenizer()
    with chdir(FOLDER):
        for command in stability, discover, train:
            command(command.__name__)
        prune("stability", edges=10)
        options = {"digits": 1, "shots": 0, "n": 8, "tokenizer": tokenizer, **QUIET}
        edgewise.circuit("addition", model, out="neurons", neurons=True, **options)
        edgewise.compare([edgewise.circuit("addition", model, seed=seed, **options) for seed in (0, 1)], out="compare")
        edgewise.explain(
            "1 + 2 =", model, contrast="5 + 2 =", neurons=True, tokenizer=tokenizer, out="explain", **QUIET
        )
        track({0: model, 1: without_head(model, "a0.h0")}, tokenizer=tokenizer, out="track", device="cpu")
    for page in FOLDER.rglob("report.html"):
        page.unlink()  # it holds a megabyte of scripts, and `edgewise report` writes it again
