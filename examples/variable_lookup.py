"""A case study of one's own: does a model look up a variable by one circuit, wherever it was assigned?

python examples/variable_lookup.py [MODEL] [N]
"""

import random
import sys
from functools import partial

import edgewise
from edgewise import Problem, Prompting, Subtask, Task


def lookup(variables: int, asked: str, rng: random.Random) -> Problem:
    """Such as "p = 4; c = 9; k = 1; print(p)", whose answer is 4."""
    names, values = rng.sample("abcdkmnpqxyz", variables), rng.sample(range(10), variables)
    index = 0 if asked == "first" else -1
    code = "".join(f"{name} = {value}; " for name, value in zip(names, values, strict=True))
    return Problem(f"{code}print({names[index]})", str(values[index]))


# One subtask for each number of variables and each place of the one that is asked for. The labels give the
# accuracy grid, and the coarser partitions by either alone.
subtasks = [
    Subtask(f"{asked} of {count}", partial(lookup, count, asked), labels={"variables": count, "asked": asked})
    for count in (2, 3, 4, 5)
    for asked in ("first", "last")
]
task = Task("variable lookup", subtasks, prompting=Prompting(template="{question} # prints"), metric="logit-diff")

if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
    n = int(sys.argv[2]) if len(sys.argv) > 2 else 32

    # The claim: asking for the first variable takes another circuit than asking for the last.
    run = edgewise.stability(task, model, n=n, contrast="asked=first", out="runs/variable-lookup")
    print(run.subtasks[["accuracy", "ceiling", "family"]], *run.findings, sep="\n")

    # Circuits that look different can do the same work, so try one subtask's on fresh examples of another.
    circuit = run.circuit("first of 3").top(5000)
    for name in "first of 3", "last of 3":
        result = edgewise.evaluate(run, circuit=circuit, subtask=name, fresh=True, random=0)
        print(f"Faithfulness of the circuit of 'first of 3' on {name!r}: {result['faithfulness']:.2f}")
