"""Makes the stored results of format 1: `python -m tests.runs.format_1`. After a release, never run it again."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import edgewise
from tests import seams, tiny

FOLDER = Path(__file__).with_name("format-1")
SWEEP = {"seed": [0, 1], "m": 2, "context": 8, "heads": 2, "d_head": 2, "batch_size": 4, "checkpoints": [0], "n": 4}

# The second half repeats the first two rows, and has the next two the other way round.
_BRACKETS = [("(", "["), ("(()", "[()"), ("([]", "[[]"), ("()(", "()[")]
ROWS = [
    {"clean": clean, "corrupted": corrupted, "answer": ")" if i < 6 else "]"}
    for i, (clean, corrupted) in enumerate([*_BRACKETS, *_BRACKETS[:2], *(pair[::-1] for pair in _BRACKETS[2:])])
]


def as_format_1(run, edit=lambda pair: pair, without=()):
    """A run of this version, opened as if an earlier release had stored it.

    That stored each pair as `edit` gives it, and its summary had none of the keys `without`.
    """

    def as_once_stored(pair):
        kept = {key: value for key, value in pair.items() if key not in ("subtask", "block", "cluster", "is_row")}
        return edit(kept | {"unit": pair["cluster"] if pair["is_row"] else None})

    def edited(reference):
        return seams.edit_piece(run.path, reference, lambda x: x | {"pairs": list(map(as_once_stored, x["pairs"]))})

    summary = {key: value for key, value in run.summary.items() if key not in without}
    summary["stored_subtasks"] = list(map(edited, summary["stored_subtasks"]))
    if floor := summary.get("stored_floor"):
        summary["stored_floor"] = edited(floor)
    for name, content in ("summary.json", summary), ("run.json", json.loads((run.path / "run.json").read_text())):
        (run.path / name).write_text(json.dumps(content | {"format": 1}))
    return edgewise.load(run.path)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    model = tiny.hugging_face("gpt2", n_layer=2, n_head=2)
    options = {"digits": 2, "shots": 0, "n": 4, "steps": 2, "top": 12, "tokenizer": tiny.tokenizer(), "device": "cpu"}
    with chdir(FOLDER):
        edgewise.stability("addition", model, out="stability", verify=3, transfer=True, **options)
        seeds = {f"seed {seed}": edgewise.stability("addition", model, seed=seed, **options) for seed in (0, 1)}
        edgewise.compare(seeds, out="compare")
        edgewise.train("dyck", out="sweep", steps=3, device="cpu", **SWEEP)
        edgewise.patch("dyck", out="patch", n=2, device="cpu")
        edgewise.circuit("dyck", out="circuit", n=2, partition="type", device="cpu")
        edgewise.circuit(ROWS, "edgewise/dyck-2", out="repeats", device="cpu")
        edgewise.evaluate("circuit", None, save=True, device="cpu")
    for page in FOLDER.rglob("report.html"):
        page.unlink()  # it holds a megabyte of scripts, and `edgewise report` writes it again
