"""Makes the stored run of format 1: `python -m tests.runs.format_1`. After a release, never run it again."""

import shutil
from pathlib import Path

import edgewise
from tests import tiny

FOLDER = Path(__file__).with_name("format-1")

if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    model = tiny.hugging_face("gpt2", n_layer=2, n_head=2)
    options = {"digits": 2, "shots": 0, "n": 4, "steps": 2, "top": 12, "verify": 3, "transfer": True, "device": "cpu"}
    edgewise.stability("addition", model, tokenizer=tiny.tokenizer(), out=FOLDER, **options)
    (FOLDER / "report.html").unlink()  # it holds a megabyte of scripts, and `edgewise report` writes it again
