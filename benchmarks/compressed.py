"""`python -m benchmarks.compressed`: SmolLM2-135M with a LoRA adapter, and in 8 bits, on a few addition pairs.

Exits with status 1 if the adapter does not score as it does merged, or if the 8-bit copy ranks edges differently.
"""

import sys
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import edgewise
from benchmarks.measuring import pairs
from edgewise.options.groups import DEFAULT_MODEL

N = 4
METHODS = ("fisher", "eap-ig")


def load(**options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32, device_map="cpu", **options)


def circuits(model: Any) -> list[edgewise.SoftCircuit]:
    task = pairs("addition", N)
    return [edgewise.circuit(task, model, method=each, accuracy_n=0, progress=False).circuit() for each in METHODS]


def relative_error(ours: edgewise.SoftCircuit, theirs: edgewise.SoftCircuit) -> float:
    return float((((ours.scores - theirs.scores) ** 2).sum() / (theirs.scores**2).sum()) ** 0.5)


def with_random_lora(model: Any) -> Any:
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return adapted


def main() -> int:
    original, model = circuits(load()), with_random_lora(load())
    adapted, merged = circuits(model), circuits(model.merge_and_unload())
    print("| relative error of a LoRA model's scores | against it merged | against no adapter |\n| --- | --- | --- |")
    errors = list(map(relative_error, adapted, merged))
    for method, error, change in zip(METHODS, errors, map(relative_error, adapted, original), strict=True):
        print(f"| `{method}` | {error:.1e} | {change:.2f} |", flush=True)

    print("\n| 8 bits against float32 | Spearman's ρ, all edges | top 200 in common |\n| --- | --- | --- |")
    overlaps, narrow = [], circuits(load(quantization_config=BitsAndBytesConfig(load_in_8bit=True)))
    for method, ours, theirs in zip(METHODS, narrow, original, strict=True):
        overlaps.append(ours.top(200, pruned=False).containment(theirs.top(200, pruned=False)))
        print(f"| `{method}` | {ours.scores.corr(theirs.scores, 'spearman'):.3f} | {overlaps[-1]:.0%} |")
    return int(max(errors) > 1e-3 or min(overlaps) < 0.8)


if __name__ == "__main__":
    sys.exit(main())
