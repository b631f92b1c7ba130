"""A study on a graph of a 70B model's shape, whose widths are tiny; and what compact storage changes on GPT-2."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import edgewise
from benchmarks.measuring import GPT2, Row, peak_gib, seconds
from benchmarks.verdicts.pairs import SUBTASKS
from edgewise.circuits import compact, graph
from edgewise.options.commands import StabilityOptions
from edgewise.pipeline.plan import plan_study
from edgewise.studies.dry_run import preview
from edgewise.tasks.builtin.completions import ioi


def save_model(path: Path, layers: int = 80) -> None:
    """The weights are random, and large enough that a corrupted prompt changes the prediction."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    heads = {"num_hidden_layers": layers, "num_attention_heads": 64, "num_key_value_heads": 8}
    widths = {"hidden_size": 128, "head_dim": 4, "intermediate_size": 256, "vocab_size": len(tokenizer)}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**heads, **widths, **ids, initializer_range=0.08)).save_pretrained(path)
    tokenizer.save_pretrained(path)


def study_options(model: Path) -> dict[str, Any]:
    """Under the default metric, and so with Fisher scores and their floor."""
    return {"task": edgewise.Task("ioi", ioi().subtasks[:3]), "model": model, "n": 12, "device": "cpu"}


def large_graph(layers: int = 80) -> list[Row]:
    torch.set_num_threads(2)
    with TemporaryDirectory() as folder:
        model, out = Path(folder, "model"), Path(folder, "run")
        save_model(model, layers)
        started = perf_counter()
        expected = preview(plan_study(StabilityOptions.of(**study_options(model))))
        dry, sizes, is_done = perf_counter() - started, [0], Event()
        watcher = Thread(target=_watch_size, args=(out, sizes, is_done), daemon=True)
        watcher.start()
        taken = seconds(partial(edgewise.stability, **study_options(model), out=out, progress=False))
        is_done.set()
        watcher.join()
        peak, page, run = peak_gib(), (out / "report.html").stat().st_size, edgewise.load(out)
    alone = sum(test["sides"][0].get("alone") is not None for test in run.summary["knockouts"])
    longest = sum(expected.time.stages.values()) + expected.time.if_alike
    return [
        Row(f"study of 3 subtasks × 12 examples, {expected.n_edges:,} edges", taken / 60, "minutes", 15),
        Row("  peak memory", peak, "GiB", 6),
        Row("  most on disk at any time", max(sizes) / 2**30, "GiB", 1.5),
        Row("  its page", page / 1e6, "MB", 10),
        Row("  pairs whose circuits were also run alone", alone, "", least=1),
        Row("  its dry run, over the study", dry / taken, "×", 0.1),
        Row("  the time, over the longest that the dry run gave", taken / longest, "×", 1.5, 0.5),
        Row("  the disk, over what the dry run gave", sizes[-1] / expected.disk, "×", 1.1, 0.9),
    ]


def _watch_size(folder: Path, sizes: list[int], is_done: Event) -> None:
    """The last size is taken after the work is done."""
    is_last = False
    while not is_last:
        is_last = is_done.wait(0.1)
        with suppress(FileNotFoundError):  # a file was renamed meanwhile
            sizes.append(sum(path.stat().st_size for path in folder.rglob("*")))


def compact_verdicts(methods: tuple[str, ...] = ("fisher", "eap-ig")) -> list[Row]:
    """The blocks keep the shares of GPT-2's edges that they do of the smallest large graph: an eighth, and a 64th."""
    names, rows = ("country", "country colon", "plural", "plural in a list"), []
    for method in methods:
        task, options = edgewise.Task("wordings", [SUBTASKS[name] for name in names]), {"method": method, "n": 20}
        study = partial(edgewise.stability, task, GPT2, **options, accuracy_n=0, device="cpu", progress=False)
        dense = study()
        with patch.object(graph, "MOST_DENSE_EDGES", 0), patch.multiple(compact, SAMPLED_EDGES=4096, LARGEST_EDGES=512):
            rows += _compared(method, study(), dense)
    return rows


def _compared(method: str, ours: edgewise.Run, dense: edgewise.Run) -> list[Row]:
    pairs = np.triu_indices(len(dense.subtasks), 1)
    verdicts, expected = (np.array(run.summary["verdicts"])[pairs] for run in (ours, dense))
    names = dense.subtasks.index
    overlaps = [ours.specific(a, b).overlap(dense.specific(a, b)) for a in names for b in names if a != b]
    errors = (
        [gap["error"] for each in run.summary["side_by_side"]["pairs"] for gap in each["edges"]]
        for run in (ours, dense)
    )

    def change(figure: str) -> float:
        return float((getattr(ours, figure) - getattr(dense, figure)).abs().max(axis=None))

    return [
        Row(
            f"compact storage on GPT-2, {method}: verdicts that change, of {len(verdicts)}",
            sum(verdicts != expected),
            "",
            0,
        ),
        *(Row(f"  pairs that are {kind}", sum(expected == kind), "", least=1) for kind in ("alike", "different")),
        Row("  largest change of D", 100 * change("dissociation"), "/ 100"),
        Row("  least overlap of the edges that are knocked out", min(overlaps), ""),
        Row("  largest change of a difference's standard error", 100 * np.abs(np.divide(*errors) - 1).max(), "%"),
        Row("  largest change of similarity, by a sample of 4,096", 100 * change("similarity"), "/ 100"),
        *([Row("  and of `shared`", 100 * change("shared"), "/ 100")] if method == "fisher" else []),
    ]
