"""What a small call may cost: on a loaded GPT-2 in plain forward passes, and from a cold start."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

import torch
from huggingface_hub.constants import HF_HOME

import edgewise
from benchmarks.measuring import GPT2, Row, gpt2, pairs, seconds
from edgewise.environment import environment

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
    (plain, tokenizer), model = gpt2(), edgewise.PatchableModel(GPT2, device="cpu")

    def one_round(row: dict[str, str]) -> dict[str, float]:
        tokens, runs = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(row["clean"])]]), []
        calls = {
            "plain": torch.no_grad()(lambda: plain(tokens, use_cache=False)),
            "score": lambda: runs.append(edgewise.circuit([row], model, progress=False)),
            "evaluate": lambda: edgewise.evaluate(runs[0], circuit=["a9.h9"], knockout=True, progress=False),
            "logits": lambda: model.logits(row["clean"], ablate=["a9.h9"]),
        }
        return {name: seconds(call) for name, call in calls.items()}

    first, *later = map(one_round, ioi_rows(8))
    passes = {name: median(each[name] / each["plain"] for each in later) for name in first}
    unit = median(each["plain"] for each in later)
    return [
        Row("`circuit` on a new pair, with GPT-2 loaded and used before", passes["score"], "passes", 15),
        Row("  its first use, which hashes it and scores its floor too", first["score"] / unit, "passes"),
        Row("knocking out one head by `evaluate`, with three controls", passes["evaluate"], "passes", 8),
        Row("  the first time", first["evaluate"] / unit, "passes"),
        Row("  by `logits`", passes["logits"], "passes", 8),
    ]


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
