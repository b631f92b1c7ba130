"""Series of tiny checkpoints."""

import copy

import torch

import edgewise
from tests import tiny

SMALL = {"digits": 1, "n": 6, "accuracy_n": 2, "progress": False}


def track(model=None, task="addition", **options):
    return edgewise.track(task, model, **(SMALL if task == "addition" else {"progress": False}) | options)


@torch.no_grad()
def without_head(model, head):
    """A copy of a tiny GPT-2 or Llama, whose head writes nothing."""
    model, (layer, number) = copy.deepcopy(model), map(int, head[1:].split(".h"))
    if model.config.model_type == "gpt2":
        model.transformer.h[layer].attn.c_proj.weight.unflatten(0, (4, -1))[number] = 0
    else:
        model.model.layers[layer].self_attn.o_proj.weight.unflatten(1, (4, -1))[:, number] = 0
    return model


def save(folder, models, tokenizer=True):
    """Each model in a folder of its name. Only the first gets a tokenizer, as if the trainer had been given none."""
    for number, (name, model) in enumerate(models.items()):
        model.save_pretrained(folder / name)
        if tokenizer and not number:
            tiny.tokenizer().save_pretrained(folder / name)
    return folder


def lesioned_series(folder):
    """Two copies, and then two with a head zeroed, and then two heads."""
    model = tiny.hugging_face("llama", layers=2)
    one = without_head(model, "a1.h2")
    steps = {50: model, 500: model, 1000: one, 1500: without_head(one, "a0.h1")}
    return save(folder, {f"checkpoint-{step}": each for step, each in steps.items()})
