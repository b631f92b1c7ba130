"""Subtasks whose relation is known beforehand. All their text is model-written."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import edgewise
from edgewise import Example, Subtask, Task
from edgewise.options.fields import NewIn
from edgewise.tasks.builtin.completions import ioi
from edgewise.tasks.builtin.reasoning import addition
from edgewise.tasks.prompting import prefixed

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M"}
NOUNS = ("author", "pilot", "farmer", "teacher", "doctor", "singer", "driver", "painter", "lawyer", "student", "guard")
LINKS = ("near the", "behind the", "beside the", "who met the", "who called the", "next to the")
PREAMBLE = (
    "The ferry left the harbour a little after sunrise, and the gulls followed it for most of the morning. On deck, "
    "a woman was sketching the cliffs while her neighbour slept under a newspaper. Nothing else happened that day.\n"
)


def scored(model: str, subtasks: Mapping[str, Sequence[Example]], **options: object) -> edgewise.Run:
    """By Fisher scores, unless `options` name another method."""
    task = Task(" ".join(subtasks), [Subtask(name, own) for name, own in subtasks.items()])
    fixed = {"method": "fisher", "accuracy_n": 0, "device": "cpu", "progress": False}
    # A run deletes the exact scores that it does not use, so one that has them gets a folder of its own.
    folder = Path("runs/ground-truth", "refined" if "refine" in options else "")
    return edgewise.circuit(task, MODELS[model], out=NewIn(folder), **fixed | options)


def examples(name: str, n: int) -> list[Example]:
    """Whole prompts of `addition` (two-digit numbers), `ioi` or `agreement`. No two examples share a prompt."""
    task = {"addition": addition(digits=2), "ioi": ioi()}.get(name) or Task(name, [Subtask(name, agreement)])
    subtasks = task.subtasks[-1:] if name == "addition" else task.subtasks
    drawn = (next(task.candidates(subtasks[i % len(subtasks)], i, seed=0, blocks=1)) for i in range(10 * n))
    return list({frozenset([each.clean, each.corrupted]): each for each in drawn}.values())[:n]


def behind_preamble(plain: Sequence[Example]) -> list[Example]:
    return [prefixed(PREAMBLE, example) for example in plain]


def agreement(rng: random.Random) -> Example:
    """Subject-verb agreement across another noun. The corrupted prompt has the subject in the other number."""
    (subject, other), link = rng.sample(NOUNS, 2), rng.choice(LINKS)
    rest = f"{link} {other}{rng.choice(['', 's'])}"
    singular = Example(f"The {subject} {rest}", " is", corrupted=f"The {subject}s {rest}", wrong_answer=" are")
    plural = replace(singular, clean=singular.corrupted, corrupted=singular.clean, answer=" are", wrong_answer=" is")
    return rng.choice([singular, plural])
