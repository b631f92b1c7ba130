"""The disk and memory of 10,000 examples on a graph of 720,658 edges, which is that of gemma-2-9b.

The model has that graph and is very narrow. Its first batch is really scored. After that the scores are random numbers,
and all that is done with them is real.
"""

import random
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import edgewise
from benchmarks.measuring import Row, peak_gib
from edgewise.methods import fisher
from edgewise.methods.experiment import WithNodes
from edgewise.models.loading.attention_only import symbol_tokenizer

EXAMPLES = 10_000
SYMBOLS = "abcdefghijklmnop"


def storage() -> list[Row]:
    sizes = {"num_hidden_layers": 42, "num_attention_heads": 16, "hidden_size": 32, "intermediate_size": 32}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(SYMBOLS) + 2, head_dim=4, **sizes)).eval()
    rng, batches, score = random.Random(0), count(), fisher.score
    prompts = ["".join(rng.choices(SYMBOLS, k=8)) for _ in range(EXAMPLES)]
    rows = [{"clean": prompt + "a", "corrupted": prompt + "b", "answer": "a"} for prompt in prompts]
    task = edgewise.Task("large", [edgewise.Subtask("all", [edgewise.Example(**row) for row in rows])])

    def simulated(experiment, batch, options):
        if next(batches) == 0:
            return score(experiment, batch, options)
        graph = batch.model.graph
        return WithNodes(*(torch.rand(len(batch.pairs), n) for n in (graph.n_edges, len(graph.sources))))

    with TemporaryDirectory() as folder, patch.object(fisher, "score", simulated):
        options = {"method": "fisher", "accuracy_n": 0, "device": "cpu", "progress": False}
        edgewise.circuit(task, model, tokenizer=symbol_tokenizer(list(SYMBOLS)), out=folder, **options)
        run = edgewise.load(folder)
        table = run.example_scores()
        on_disk = {path: path.stat().st_size / 1e9 for path in Path(folder).rglob("*") if path.is_file()}
    of_examples = sum(size for path, size in on_disk.items() if path.name.startswith("examples-"))
    return [
        Row(f"disk, {len(table):,} examples on {run._scores.graph.n_edges:,} edges", sum(on_disk.values()), "GB", 1),
        Row("  of which single examples' scores", of_examples, "GB"),
        Row("peak memory, with the report and the table", peak_gib() * 2**30 / 1e9, "GB", 2),
    ]
