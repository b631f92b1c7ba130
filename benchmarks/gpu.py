"""The paper's two largest studies on one GPU in bfloat16, from Python, with nothing to download.

The weights are random, which changes no product's cost. A random model never ends its response, so each runs to
its limit: real ones are shorter.
"""

import argparse
import re
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import chain, islice, product
from statistics import fmean
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, Gemma2Config, PreTrainedTokenizerFast

import edgewise
from benchmarks.counts import grid_rows
from benchmarks.measuring import Row
from edgewise.recipes.reproduce import RECIPES
from edgewise.tasks import prompting
from edgewise.tasks.builtin.reasoning import ADDITION_PROMPTING, SPORTS_PROMPTING, WORKED, addition, sports

GB = 10**9
CARD = 40 * GB
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "gemma-2-2b": dict(zip(_SIZES, (26, 2304, 9216, 8, 4), strict=True), head_dim=256, vocab_size=256_000),
    "gemma-2-9b": dict(zip(_SIZES, (42, 3584, 14336, 16, 8), strict=True), head_dim=256, vocab_size=256_000),
    "tiny": dict(zip(_SIZES, (2, 16, 32, 2, 1), strict=True), head_dim=8, vocab_size=1000),
}
_TOKEN = r"\d|\n+| ?[A-Za-z]+| ?[^\sA-Za-z\d]| "


def gemma(shape: str, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(Gemma2Config(**SHAPES[shape]), dtype=torch.bfloat16)


def gemma_like_tokenizer(size: int) -> Any:
    """As Gemma's: a digit is a token, as is the space before it, and a word or a sign with its space."""
    problems = [*WORKED, *sports().subtasks[0].source]
    texts = [f"Q: {problem.question} {problem.answer} {problem.reasoning}\nA:" for problem in problems]
    texts += [ADDITION_PROMPTING.instruction, SPORTS_PROMPTING.instruction]
    texts.append(f"A: {prompting.THINK} {prompting.CONCLUDE} 0123456789 + =")
    known = sorted(set(re.findall(_TOKEN, "\n\n".join(texts))))
    words = (" q" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    tokens = islice(chain(special.values(), known, words), size)
    inner = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}))  # an unknown word is an error
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split(Regex(_TOKEN), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def _timed(
    task: edgewise.Task, shape: str, device: str, study: Any = edgewise.circuit, **options: Any
) -> tuple[edgewise.Run, float]:
    model, tokenizer = gemma(shape, device), gemma_like_tokenizer(SHAPES[shape]["vocab_size"])
    started = time.perf_counter()
    run = study(task, model, tokenizer=tokenizer, progress=False, **options)
    return run, time.perf_counter() - started


def addition_grid(method: str, knockouts: bool, limit: float, n: int | None, tiny: bool, sample: bool) -> list[Row]:
    paper = RECIPES["addition"].paper
    n, digits = n or paper["n"], 2 if tiny else paper["digits"]
    task = addition(digits=digits)
    if sample:  # each length comes once as the first operand and once as the second
        names = [f"{a}+{3 * a % digits + 1}" for a in range(1, digits + 1)]
        task = replace(task, subtasks=[each for each in task.subtasks if each.name in names])
    shape, device = ("tiny", "cpu") if tiny else ("gemma-2-2b", "cuda")
    run, seconds = _timed(task, shape, device, edgewise.stability, n=n, method=method, knockouts=knockouts)
    most = None if tiny or sample or n < paper["n"] else limit
    name = f"{method}: {run.summary['n']:,} pairs in {len(task.subtasks)} subtasks, with accuracy"
    return [
        Row(name + " and knockouts" * knockouts, seconds, "s", most),
        Row("  from tokenising to finished scores", run.summary["seconds"], "s"),
    ]


def chain_of_thought(n: int | None, tiny: bool, sample: bool) -> list[Row]:
    paper, task = RECIPES["chain-of-thought"].paper, sports()
    reasoning = replace(task.prompting, style="chain-of-thought")
    task = replace(task, subtasks=task.subtasks[:1] if sample else task.subtasks, prompting=reasoning)
    options = {"method": "eap-ig", "patching": "clean-to-clean", "n": n or paper["n"]}
    if tiny:
        return _responses(*_timed(task, "tiny", "cpu", max_new_tokens=4, **options))
    # Batches are sized to the room that is free, so all but 40 GB of the card is taken first.
    torch.cuda.empty_cache()
    ballast = torch.empty(max(torch.cuda.mem_get_info()[1] - CARD, 0), dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    rows = _responses(*_timed(task, "gemma-2-9b", "cuda", max_new_tokens=paper["max_new_tokens"], **options))
    free, total = torch.cuda.mem_get_info()
    outside = total - free - torch.cuda.memory_reserved()
    taken = torch.cuda.max_memory_reserved() + outside - len(ballast)
    return [
        *rows,
        Row("  peak memory, with CUDA's own and the allocator's spare", taken / GB, "GB", CARD / GB),
        Row("  peak memory in tensors", (torch.cuda.max_memory_allocated() - len(ballast)) / GB, "GB"),
    ]


def _responses(run: edgewise.Run, seconds: float) -> list[Row]:
    pairs = [pair for subtask in run._scores.subtasks for pair in subtask.record.pairs]
    return [
        Row(f"chain of thought: {run.summary['n']:,} responses, generated and scored", seconds, "s"),
        Row("  mean length of a prompt with its response", fmean(len(pair.clean) + 1 for pair in pairs), "tokens"),
        Row("  mean length of a response", fmean(len(pair.answer) for pair in pairs), "tokens"),
    ]


PARTS = {
    "fisher": partial(addition_grid, "fisher", False, 180),
    "knockouts": partial(addition_grid, "fisher", True, 300),
    "eap-ig": partial(addition_grid, "eap-ig", False, 600),
    "chain-of-thought": chain_of_thought,
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="Run the addition grid in one way, or the other study.")
    parser.add_argument("--n", type=int, help="Examples in each subtask. By default the paper's, 1,000 and 50.")
    parser.add_argument("--sample", action="store_true", help="Run an eighth of the grid, and one subtask of sports.")
    parser.add_argument("--tiny", action="store_true", help="Check this script on the CPU, with a tiny model.")
    parser.add_argument("--count", action="store_true", help="Count the grid's work, which needs no GPU.")
    given = parser.parse_args(arguments)
    if given.count:
        shape, n = "tiny" if given.tiny else "gemma-2-2b", given.n or RECIPES["addition"].paper["n"]
        model, tokenizer = gemma(shape, "meta"), gemma_like_tokenizer(SHAPES[shape]["vocab_size"])
        for row in grid_rows(model, tokenizer, n, "eap-ig" if given.only == "eap-ig" else "fisher"):
            print(row, flush=True)
        return 0
    if not given.tiny and not torch.cuda.is_available():
        parser.error("there is no CUDA device here. `--tiny --n 2` checks the script on the CPU.")
    print("CPU, tiny" if given.tiny else torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", sep=", ")
    rows = []
    for name in [given.only] if given.only else PARTS:
        rows += (measured := PARTS[name](given.n, given.tiny, given.sample))
        print(*measured, sep="\n", flush=True)
    return int(not all(row.passes for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
