"""Each command's small and large input. A case may take the folder that an earlier one wrote."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgewise
from benchmarks.commands.limits import as_file, ioi_rows
from benchmarks.measuring import GPT2
from edgewise.options.fields import as_flags

PYTHIA = "EleutherAI/pythia-70m"
SHORT = "When Mary and John went to the store, John gave a drink to"
LONG = "The day was long, and the road into town was dusty and slow. " * 2 + SHORT


@dataclass(frozen=True)
class RunOf:
    """A copy of the folder of an earlier case, so that nothing is resumed."""

    case: str


@dataclass(frozen=True)
class Case:
    command: str
    size: str
    about: str
    first: Any
    """The command's one argument."""
    flags: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.command}-{self.size}"


def cases(folder: Path) -> Iterator[Case]:
    four, many = (as_file(ioi_rows(n), folder / f"{n}.json") for n in (4, 32))
    gpt2, pythia, series = {"model": GPT2}, {"model": PYTHIA}, {"model": [PYTHIA, _changed_copy(folder / "changed")]}
    few_pairs, many_pairs, few_subtasks, many_subtasks = (
        RunOf(f"{command}-{size}") for command in ("circuit", "stability") for size in ("small", "large")
    )
    sizes = {
        "circuit": [("GPT-2, 4 pairs", four, gpt2), ("GPT-2, 32 pairs", many, gpt2)],
        "stability": [
            ("Pythia-70m, 2 subtasks of 8", "addition", pythia | {"digits": 1, "partition": "carry", "n": 8}),
            ("Pythia-70m, 4 subtasks of 20", "addition", pythia | {"digits": 2, "n": 20}),
        ],
        "discover": [
            ("Pythia-70m, 16 prompts", "ioi", pythia | {"n": 2}),
            ("Pythia-70m, 64 prompts", "ioi", pythia | {"n": 8}),
        ],
        "explain": [("GPT-2, 15 tokens", SHORT, gpt2), ("GPT-2, 45 tokens", LONG, gpt2)],
        "patch": [
            ("Pythia-70m, 1 pair", "ioi", pythia | {"n": 1}),
            ("Pythia-70m, 12 pairs", "ioi", pythia | {"n": 12}),
        ],
        "evaluate": [
            ("GPT-2, a head knocked out on 4 pairs", few_pairs, {"circuit": "a9.h9", "knockout": True}),
            ("GPT-2, 1,000 edges on 32 pairs", many_pairs, {"top": 1000}),
        ],
        "prune": [
            ("Pythia-70m, 4 steps", few_subtasks, {"edges": 100, "seeds": 1, "steps": 4, "held_out": 8}),
            ("Pythia-70m, 20 steps", many_subtasks, {"seeds": 1, "steps": 20, "held_out": 16}),
        ],
        "track": [("2 × Pythia-70m, 4 pairs", four, series), ("2 × Pythia-70m, 32 pairs", many, series)],
        "train": [
            ("Dyck-2, 10 steps", "dyck", {"steps": 10, "n": 4}),
            ("Dyck-2, 50 steps", "dyck", {"steps": 50, "n": 4, "checkpoints": (0, 25)}),
        ],
        "reproduce": [("Pythia-70m, 9 subtasks of 2", "addition", pythia | {"digits": 3, "n": 2, "accuracy_n": 2})],
        "inspect": [("Pythia-70m", PYTHIA, {}), ("GPT-2", GPT2, {})],
        "compare": [
            ("2 runs of GPT-2", [few_pairs, many_pairs], {}),
            ("4 runs of Pythia-70m", [many_subtasks, few_subtasks] * 2, {}),
        ],
        "analyze": [("2 subtasks", few_subtasks, {"top": 100}), ("4 subtasks", many_subtasks, {"top": 100})],
        "report": [("one circuit", few_pairs, {}), ("4 subtasks", many_subtasks, {})],
        "export": [
            ("GPT-2's edges as CSV", few_pairs, {"to": folder / "scores.csv"}),
            ("GPT-2's edges as MIB's JSON", many_pairs, {"to": folder / "circuit.json"}),
        ],
    }
    for command, inputs in sizes.items():
        yield from (Case(command, size, *each) for size, each in zip(("small", "large"), inputs, strict=False))


@torch.no_grad()
def _changed_copy(folder: Path) -> str:
    """A second checkpoint, in which one MLP writes half as much."""
    model = AutoModelForCausalLM.from_pretrained(PYTHIA)
    model.gpt_neox.layers[3].mlp.dense_4h_to_h.weight /= 2
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(PYTHIA).save_pretrained(folder)
    return str(folder)


class Calls:
    """Gets a case ready to be run, either way. What it returns does only the work that is timed."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, dict[str, Path]()
        self._models = dict[str, edgewise.PatchableModel]()
        self._cases = {case.name: case for case in cases(folder)}
        self.cases = list(self._cases.values())

    def command_line(self, case: Case) -> list[object]:
        first, flags = self._arguments(case)
        return ["-m", "edgewise", case.command, *(first if isinstance(first, list) else [first]), *as_flags(flags)]

    def function(self, case: Case) -> Callable[[], object]:
        """With its models loaded, and with nothing kept from an earlier call but their digests."""
        first, flags = self._arguments(case)
        if case.command == "report":
            return lambda: edgewise.load(first)._repr_html_()
        function = getattr(edgewise, case.command)
        declared = function.options.declared()
        given = self._cases[case.first.case].flags if isinstance(case.first, RunOf) else flags
        if case.command == "inspect":
            first = self._loaded(first)
        elif "model" in declared and "model" in given:
            flags["model"] = self._loaded(given["model"])
        flags |= {name: value for name, value in {"progress": False, "save": True}.items() if name in declared}
        if case.command == "evaluate":
            del flags["save"]  # only a curve is saved
        return lambda: function(first, **flags)

    def _arguments(self, case: Case) -> tuple[Any, dict[str, Any]]:
        flags = dict(case.flags)
        declared = {} if case.command == "report" else getattr(edgewise, case.command).options.declared()
        if "out" in declared:
            flags["out"] = self._written[case.name] = Path(mkdtemp(dir=self._folder))
        if "device" in declared:
            flags["device"] = "cpu"
        return self._with_copies(case.first), flags

    def _with_copies(self, given: Any) -> Any:
        if isinstance(given, list):
            return list(map(self._with_copies, given))
        if not isinstance(given, RunOf):
            return given
        if given.case not in self._written:
            self.function(self._cases[given.case])()
        return shutil.copytree(self._written[given.case], Path(mkdtemp(dir=self._folder), "run"))

    def _loaded(self, name: Any) -> Any:
        if isinstance(name, list):
            return list(map(self._loaded, name))
        if name not in self._models:
            self._models[name] = edgewise.PatchableModel(name, device="cpu")
            edgewise.circuit(ioi_rows(1), self._models[name], method="eap-ig", progress=False)._repr_html_()
        self._models[name]._held.results.clear()
        return self._models[name]
