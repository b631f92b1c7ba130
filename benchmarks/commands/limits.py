"""What a small call may cost: on a loaded GPT-2 in plain forward passes, and from a cold start."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch
from huggingface_hub.constants import HF_HOME
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgewise
from benchmarks.measuring import GPT2, Row, gpt2, pairs, seconds
from edgewise.environment import environment

SMOL = "HuggingFaceTB/SmolLM2-135M"
BARE_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = (each.from_pretrained(sys.argv[1]) for each in (AutoModelForCausalLM, AutoTokenizer))
with torch.no_grad():
    model(**tokenizer(sys.argv[2], return_tensors="pt"))
"""


def ioi_rows(n: int) -> list[dict[str, str]]:
    return [
        {"clean": e.clean, "corrupted": e.corrupted, "answer": e.answer} for e in pairs("ioi", n).subtasks[0].source
    ]


def as_file(rows: list[dict[str, str]], path: Path) -> Path:
    path.write_text(json.dumps(rows))
    return path


def in_python(*arguments: object) -> None:
    """In a new process."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)


def small_calls() -> list[Row]:
    """The unit is Hugging Face's whole model on the one prompt, as a notebook calls it. Each round has a new pair."""
    first, later = _passes(GPT2, *gpt2(), ioi_rows(8), "a9.h9")
    other = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), AutoTokenizer.from_pretrained(SMOL)
    sums = [{"clean": f"{a} + 12 =", "corrupted": f"{a + 21} + 12 =", "answer": f" {a + 12}"} for a in range(30, 34)]
    _, on_other = _passes(SMOL, *other, sums, "a20.h3")
    return [
        Row("`circuit` on a new pair, with GPT-2 loaded and used before", later["score"], "passes", 15),
        Row("  its first use, which hashes it and scores its floor too", first["score"], "passes"),
        Row("  on a new sum, with SmolLM2-135M", on_other["score"], "passes"),
        Row("knocking out one head by `evaluate`, with three controls", later["evaluate"], "passes", 8),
        Row("  the first time", first["evaluate"], "passes", 8),
        Row("  on a sum, with SmolLM2-135M", on_other["evaluate"], "passes"),
        Row("  by `logits`, on GPT-2", later["logits"], "passes", 8),
    ]


def _passes(name: str, plain: Any, tokenizer: Any, rows: list[dict[str, str]], head: str) -> list[dict[str, float]]:
    """Each call's time in plain passes: on the first of the `rows`, and then its median on the others."""
    model = edgewise.PatchableModel(name, device="cpu")

    def one_round(row: dict[str, str]) -> dict[str, float]:
        tokens, runs = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(row["clean"])]]), []
        calls = {
            "plain": torch.no_grad()(lambda: plain(tokens, use_cache=False)),
            "score": lambda: runs.append(edgewise.circuit([row], model, progress=False)),
            "evaluate": lambda: edgewise.evaluate(runs[0], circuit=[head], knockout=True, progress=False),
            "logits": lambda: model.logits(row["clean"], ablate=[head]),
        }
        return {what: seconds(call) for what, call in calls.items()}

    first, *others = map(one_round, rows)
    later = {what: median(each[what] for each in others) for what in first}
    return [{what: taken / later["plain"] for what, taken in each.items()} for each in (first, later)]


def cold_start() -> list[Row]:
    """The model has been downloaded. The first round also bundles the page's scripts, as a user's first page does."""
    rows = ioi_rows(4)
    with TemporaryDirectory() as folder, environment({"XDG_CACHE_HOME": folder, "HF_HOME": HF_HOME}):
        command = "-m", "edgewise", "circuit", as_file(rows, Path(folder, "rows.json")), "--model", GPT2
        bare, ours = [], []
        for _ in range(4):
            bare.append(seconds(partial(in_python, "-c", BARE_SCRIPT, GPT2, rows[0]["clean"])))
            ours.append(seconds(partial(in_python, *command, "--device", "cpu", "--out", mkdtemp(dir=folder))))
    return [
        Row("`edgewise circuit` on four rows, over a bare script", min(ours[1:]) / min(bare[1:]), "×", 1.5),
        Row("  if it is the first page that this user writes", ours[0] / median(bare), "×"),
        Row("  that script, which loads GPT-2 and runs it once", min(bare[1:]), "s"),
    ]
