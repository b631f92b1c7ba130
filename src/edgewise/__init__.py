"""edgewise: does a transformer solve every version of a task with the same circuit?

Each public name is imported on first use, so that `edgewise --help` needs no PyTorch. Editors and mypy read
`__init__.pyi`, which `python -m tests.stub` writes from these names and their options.
"""

from typing import Any

import lazy_loader

from edgewise.circuits import Drawable, Drawing

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "circuits.files": ["read_mib"],
        "circuits.hard": ["HardCircuit"],
        "circuits.soft": ["SoftCircuit"],
        "errors": ["EdgewiseError"],
        "recipes.reproduce": ["reproduce"],
        "studies.compare": ["compare"],
        "studies.direct": ["attribute", "inspect"],
        "studies.discover": ["discover"],
        "studies.evaluate": ["evaluate", "Evaluated", "Pruned"],
        "studies.explain": ["explain"],
        "studies.export": ["export"],
        "studies.patch": ["patch"],
        "studies.patchable": ["PatchableModel"],
        "studies.prune": ["prune"],
        "studies.results": ["Result", "Run", "load"],
        "studies.stability": ["analyze", "circuit", "stability"],
        "studies.track": ["track"],
        "studies.train": ["train"],
        "tasks.examples": ["Example", "Problem"],
        "tasks.prompting": ["Prompting"],
        "tasks.task": ["Subtask", "Task"],
    },
)


def _draw(circuit: Any) -> Drawing:
    from edgewise.report.page import circuit_chart  # scoring must work without the plotting libraries

    return circuit_chart(circuit)


Drawable._drawn_by = _draw
