"""How a saved run's time, memory and folder grow with its examples, on the CPU in float32."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import edgewise
from benchmarks.measuring import GPT2, Row, pairs, peak_gib, seconds

FEW = 35  # one full batch, and ten times as many are cut into several pieces


def scaling() -> list[Row]:
    taken, peaks, sizes = [], [], []
    for n in FEW, FEW, 10 * FEW:  # the first only warms up
        with TemporaryDirectory() as folder:
            options = {"out": folder, "device": "cpu", "accuracy_n": 0, "progress": False}
            taken.append(seconds(partial(edgewise.circuit, pairs("ioi", n), GPT2, **options)))
            sizes.append(sum(piece.stat().st_size for piece in Path(folder).glob("pieces/subtask-*")))
        peaks.append(peak_gib())
    return [
        Row(f"whole run of {10 * FEW} IOI pairs, GPT-2, over that for {FEW}", taken[2] / taken[1], "×", 11),
        Row("  peak memory", peaks[2] / peaks[1], "×", 1.1),
        Row("  the stored scores and pairs", sizes[2] / sizes[1], "×", 1.5),
    ]
