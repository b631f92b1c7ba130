"""Plain gradients, integrated ones and RelP against exact patching, on neurons and on edges.

Exact patching is slow, so it is done for each estimate's largest few. Then each one's top neurons are patched together,
on other pairs. Arguments such as `GPT-2,ioi` choose among the cases.
"""

import sys
from contextlib import nullcontext
from random import Random

import numpy as np
import torch
from scipy.stats import pearsonr

from benchmarks.ground_truth.tasks import MODELS, examples
from benchmarks.neurons.relp import relp
from edgewise.engine.pairs import Pair
from edgewise.methods.exact import patch_exactly
from edgewise.methods.experiment import Experiment
from edgewise.methods.neurons import neurons_knocked_out, patch_neurons
from edgewise.methods.scoring import score_blocks
from edgewise.models.loading.language_model import LanguageModel, load_model
from edgewise.options.groups import ScoringOptions
from edgewise.tasks.builtin.completions import look_alikes

CHOOSING = ["SmolLM2,agreement", "GPT-2,agreement", "SmolLM2,capital", "GPT-2,ioi"]
HELD_OUT = ["GPT-2,capital"]
"""It was first run after the defaults had been chosen."""
PAIRS, UNSEEN, LARGEST, TOGETHER = 12, 16, 25, (10, 100, 1000)
ESTIMATES = {
    "logit-diff": {"plain": ("eap", False), "integrated": ("eap-ig", False), "RelP": ("eap", True)},
    "kl": {"plain": ("fisher", False), "integrated": ("eap-ig", False), "RelP": ("fisher", True)},
}
"""For each metric, each estimate's method, and whether its gradients are RelP's."""


def pairs_of(task: str, model: LanguageModel) -> list[Pair]:
    if task == "capital":
        draw = next(each.source for each in look_alikes().subtasks if each.name == task)
        drawn = list({each.answer: each for each in (draw(Random(i)) for i in range(500))}.values())
    else:
        drawn = examples(task, PAIRS + UNSEEN)
    inner, pairs = model.tokenizer.inner, []
    for i, example in enumerate(drawn[: PAIRS + UNSEEN]):
        prompts = ((inner.bos_token_id, *inner.encode(text)) for text in (example.clean, example.corrupted))
        answers = (tuple(inner.encode(text)[:1]) for text in (example.answer, example.wrong_answer))
        pairs.append(Pair(i, *prompts, *answers))
    return pairs


@torch.no_grad()
def compare(model_name: str, task: str) -> None:
    loaded = load_model(MODELS[model_name], device="cpu")
    model, pairs = loaded.transformer, pairs_of(task, loaded)
    unseen = Experiment(model, pairs[PAIRS:], "logit-diff", 512)
    for metric, estimates in ESTIMATES.items():
        experiment, neurons, edges = Experiment(model, pairs[:PAIRS], metric, 512), {}, {}
        for name, (method, is_relp) in estimates.items():
            with relp(model) if is_relp else nullcontext():
                blocks = score_blocks(experiment, ScoringOptions(method=method, metric=metric, neurons=True))[""].blocks
            neurons[name], edges[name] = blocks.of_neurons().mean(), blocks.mean()
        chosen = _largest(neurons)
        exact = torch.cat([patch_neurons(experiment, batch, chosen) for batch in experiment.batches()]).mean(0).numpy()
        for name, scores in neurons.items():
            signed = scores[chosen] if metric == "logit-diff" else np.abs(scores[chosen])
            moved = ", ".join(f"{share:.2f}" for share in _moved(unseen, scores))
            print(
                f"| {model_name}, {task} | neurons, {metric} | {name} | {_agreement(signed, exact)} | {moved} |",
                flush=True,
            )
        if metric == "logit-diff":
            first = model.graph.edge_numbers(["input->m0"])
            chosen = np.append(first, np.setdiff1d(_largest(edges), first))
            exact = patch_exactly(experiment, chosen)[0].numpy() / PAIRS
            for name, scores in edges.items():
                of_first = f"input->m0 {scores[first[0]]:.2f}, exactly {exact[0]:.2f}"
                rest = _agreement(scores[chosen[1:]], exact[1:])
                print(f"| {model_name}, {task} | edges, {metric} | {name} | {rest} | {of_first} |", flush=True)


def _largest(estimates: dict[str, np.ndarray]) -> np.ndarray:
    return np.unique([np.argsort(-np.abs(scores))[:LARGEST] for scores in estimates.values()])


def _agreement(estimated: np.ndarray, exact: np.ndarray) -> str:
    error = np.abs(estimated - exact).sum() / np.abs(exact).sum()
    return f"{len(exact)} | {pearsonr(estimated, exact).statistic:.3f} | {error:.2f}"


def _moved(experiment: Experiment, scores: np.ndarray) -> list[float]:
    """The share of the way from the clean logit difference to the corrupted one."""
    sets, changes = [np.argsort(-np.abs(scores))[:k] for k in TOGETHER], 0
    for batch in experiment.batches():
        metric = experiment.metric_on(batch)
        values = metric(torch.cat(list(neurons_knocked_out(experiment, batch, sets))))
        changes += (values - metric(batch.run(batch.clean)[1])).sum(1)
    return (changes[1:] / changes[0]).tolist()


if __name__ == "__main__":
    print(
        f"| model, task | scores | gradients | patched | Pearson's r | relative error | moved by the top {TOGETHER} |"
    )
    for case in sys.argv[1:] or CHOOSING + HELD_OUT:
        compare(*case.split(","))
