"""What the manual's examples find in their folder: tiny models under the real ones' names, and a reader's own files."""

import json
import re
from functools import cache, partial, wraps
from inspect import signature
from pathlib import Path

import numpy as np
import pandas as pd
import transformers
from PIL import Image

import edgewise
from edgewise.options.groups import DEFAULT_MODEL
from tests import networks, tiny

SHAPES = {
    "openai-community/gpt2": ("gpt2", 12, {"n_head": 12, "n_inner": 3072}),
    DEFAULT_MODEL: (
        "llama",
        30,
        {"hidden_size": 18, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536},
    ),
}
"""The real models' family, layers, heads and neurons, so that a node that they lack is refused."""
_LAYER = re.compile(r"\b(a|m|resid)(\d+)\b")

OTHERS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-70m@step1000",
    "EleutherAI/pythia-70m@step143000",
    "google/gemma-2-2b",
    "google/gemma-2-9b",
    "output/checkpoint-500",
    "output/checkpoint-1000",
]

_SIZES = {"n": 4, "digits": 2, "accuracy_n": 4, "max_length": 3, "max_depth": 1, "max_new_tokens": 4}
_OF_SOME_TASKS = {"addition": ["digits"], "chain-of-thought": ["max_new_tokens"]}
_ALWAYS = {
    "prune": {"steps": 2, "seeds": 1, "held_out": 8, "batch_size": 2},
    "train": {"steps": 3, "batch_size": 4, "d_head": 4, "n": 2, "checkpoints": [0]},
}


@cache
def _tokenizer():
    """It knows the built-in tasks' words, which makes their prompts a quarter as long as they are in bytes."""
    tasks = Path(edgewise.__file__).with_name("tasks")
    texts = [path.read_text() for path in (tasks / "ordinary.txt", *sorted(tasks.glob("builtin/*.py")))]
    return tiny.tokenizer().train_new_from_iterator(texts, 3000, show_progress=False)


def _save(folder, family="llama", seed=0, layers=1, **changes):
    tiny.hugging_face(family, seed, layers, vocab_size=len(_tokenizer()), **changes).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)


def save_models(folder):
    """A folder of a model's name is taken before the hub is asked."""
    for seed, name in enumerate([*SHAPES, *OTHERS]):
        _save(folder / name, seed=seed)
    classifiers = {
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("distilbert", networks.tokenizer()),
        "microsoft/resnet-50": ("resnet", transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})),
    }
    for name, (kind, reader) in classifiers.items():
        networks.hugging_face(kind).save_pretrained(folder / name)
        reader.save_pretrained(folder / name)


def with_models(text, saved, folder):
    """Puts the models into `folder`, and gives `text` with its layers numbered as the stand-ins' are.

    Where the text names nodes, its model has the real heads and neurons, in only the layers that are named.
    """
    layers = sorted({int(number) for _, number in _LAYER.findall(text)})
    shaped = [name for name in SHAPES if name in text] or [DEFAULT_MODEL]
    for config in saved.glob("*/*/config.json"):
        name = str(config.parent.relative_to(saved))
        (folder / name).parent.mkdir(exist_ok=True)
        if layers and name in shaped:
            family, depth, widths = SHAPES[name]
            assert layers[-1] < depth, f"{name} has no layer {layers[-1]}."
            _save(folder / name, family, layers=len(layers), **widths)
        else:
            (folder / name).symlink_to(saved / name)
    return _LAYER.sub(lambda found: f"{found[1]}{layers.index(int(found[2]))}", text)


def write_files(folder):
    """Model-written rows, in the layouts that the pages describe."""
    numbers = pd.Series(range(16))
    item, other, kind = "item " + numbers.astype(str), "thing " + numbers.astype(str), numbers // 8
    word = numbers.map(lambda i: "abcd"[i % 4])
    tables = {
        "pairs.csv": {"clean": item + " is", "answer": " " + word, "subtask": kind},
        "prompts.csv": {"prompt": item + " is"},
        "facts.csv": {"subject": item, "object": word},
        "claims.csv": {"statement": item + " is old.", "label": numbers % 2},
        "reviews.csv": {"text": item, "label": numbers % 2, "subtask": kind},
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(folder / name, index=False)
    pd.DataFrame({"question": item + " =", "gold": word, "digits": kind}).to_excel(folder / "sums.xlsx", index=False)
    pd.DataFrame(
        {
            "prompt": item + " goes to",
            "metadata": [{"indirect_object": "Ann", "subject": "Tom"}] * len(numbers),
            "s2_io_flip_counterfactual": [{"prompt": f"{each} goes to"} for each in other],
        }
    ).to_parquet(folder / "ioi.parquet")

    questions = [{"input": f"Is {i} odd?", "target": ("no", "yes")[i % 2]} for i in range(40)]
    (folder / "sports_understanding.json").write_text(json.dumps({"examples": questions}))
    worked = [f"Q: Is {i} odd?\nA: Let's think step by step. It is {i}. So the answer is yes." for i in (41, 43, 45)]
    (folder / "sports_understanding.txt").write_text("\n\n".join(["Judge it.", *worked]))

    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)):
        path = folder / "photos" / ("day", "night")[i // 6] / ("dog", "bird")[i % 2] / f"{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def shrink(patch):
    """Each public function checks the arguments that it is given, and then runs at small sizes, in this process."""
    for name in "circuit", "stability", "discover", "track", "patch", "reproduce", "prune", "train":
        function = getattr(edgewise, name)
        patch.setattr(edgewise, name, wraps(function)(partial(_call_shrunk, name, function)))


def _call_shrunk(name, function, *arguments, **keywords):
    given = signature(function).bind(*arguments, **keywords).arguments
    function.options.of(**given)
    tasks = [given.get(key) for key in ("task", "recipe", "prompting") if isinstance(given.get(key), str)]
    sized = [*given.keys() & _SIZES.keys(), *(key for task in tasks for key in _OF_SOME_TASKS.get(task, ()))]
    sized += ["n"] * (name not in ("prune", "discover")) + ["accuracy_n"] * (name == "reproduce")
    small = {key: min(given.get(key, _SIZES[key]), _SIZES[key]) for key in sized} | _ALWAYS.get(name, {})
    if given.get("recipe") == "addition":
        small["digits"] = 3  # the fewest that have the paper's families
    given.pop("workers", None)
    return function(**given | small)
