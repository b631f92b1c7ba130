"""The tables of a `circuit` or `stability` run. Most follow a control: the chosen subtask, or α."""

import math
import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from edgewise.report.family_tree import ShownFamily, alpha_slider, families_by_alpha, family_measure
from edgewise.report.figures import Control, choice
from edgewise.report.tables import MISSING, FormattedNumber, Table, format_interval, format_number
from edgewise.stats.results import CircuitOutline, StabilityStatistics, SubtaskRow
from edgewise.store.claims import AdditionReproduction
from edgewise.store.discovery import Group
from edgewise.store.summaries import ExamplePair, RunSummary

ExploredRun = RunSummary | AdditionReproduction

_WHOLE_TASK_EXAMPLES = 4


class MarkedText(str):
    parts: list[tuple[str, bool]]
    """Each stretch of the text, and whether the page highlights it."""


class PicturedText(str):
    image: str
    """A data URL, which the page shows in place of the text."""


def pictured(text: str, image: str) -> str:
    cell = PicturedText(text)
    cell.image = image
    return cell


class ColouredNumber(FormattedNumber):
    colour: str


def outlines_of(run: ExploredRun) -> list[CircuitOutline]:
    """The circuits of `subtask_picker`."""
    return [run, *run.side_by_side.circuits] if isinstance(run, StabilityStatistics) and run.side_by_side else [run]


def subtask_picker(run: ExploredRun) -> Control | None:
    """0 is the whole task. Only a run that compares its subtasks keeps each one's circuit in its summary."""
    if isinstance(run, StabilityStatistics) and run.side_by_side:
        return choice("subtask", "subtask", ["whole task", *run.names])
    return None


def examples_of(run: ExploredRun, circuit: int) -> list[ExamplePair]:
    """A subtask's pairs, or for the whole task the first of a few subtasks, evenly chosen."""
    by_subtask: dict[str, list[ExamplePair]] = {}
    for pair in run.examples or ():
        by_subtask.setdefault(pair.subtask, []).append(pair)
    if circuit:
        return by_subtask.get(run.subtasks[circuit - 1].name, [])
    chosen = list(by_subtask.values())[:: math.ceil(len(by_subtask) / _WHOLE_TASK_EXAMPLES) or 1]
    return [pair for pairs in chosen for pair in pairs[: _WHOLE_TASK_EXAMPLES // len(chosen)]]


def top_edges(run: ExploredRun) -> Table:
    def rows_at(circuit: int) -> list[list[str]]:
        return [[top.edge, format_number(top.score, ".4g")] for top in outlines_of(run)[circuit].top_edges[:20]]

    caption = "A score is the change in the metric when that edge is ablated."
    return Table("Top edges", caption, ["edge", "score"], rows_at(0), subtask_picker(run), rows_at)


def samples(run: ExploredRun) -> Table:
    grades = {True: "right", False: "wrong", None: MISSING}
    if not run.examples:
        rows = [[s.subtask, s.prompt, s.answer, s.response, grades[s.correct]] for s in run.samples]
        caption = "The first example of a few subtasks. In Python, `run.responses` has them all."
        return Table("Sample responses", caption, ["subtask", "prompt", "answer", "response", "graded"], rows)

    def rows_at(circuit: int) -> list[list[str]]:
        return [
            [pair.subtask, *_marked(pair), pair.answer, pair.response or MISSING, grades[pair.correct]]
            for pair in examples_of(run, circuit)
        ]

    caption = (
        "A few of the pairs that were scored, with their difference marked, and the model's response to the prompt. "
        "In Python, `run.responses` has every response."
    )
    if dict(run.arguments).get("metric") == "logit-diff":
        caption += " Where the right and the wrong answer start alike, the scored prompts go on with that start."
    columns = ["subtask", "prompt", "corrupted prompt", "answer", "response", "graded"]
    if isinstance(run, RunSummary) and run.model.classifier:
        caption = "A few of the pairs that were scored, and the model's class. In Python, `run.responses` has them all."
        columns = ["subtask", "input", "corrupted input", "label", "predicted", "graded"]
    return Table("Sample responses", caption, columns, rows_at(0), subtask_picker(run), rows_at)


def _marked(pair: ExamplePair) -> list[str]:
    if pair.images:
        return list(map(pictured, (pair.prompt, pair.corrupted), pair.images))
    if pair.prompt == pair.corrupted:  # under clean-to-clean patching, the response is what differs
        return [pair.prompt, "the same"]
    cells = [MarkedText(pair.prompt), MarkedText(pair.corrupted)]
    clean, corrupted = (re.findall(r"\w+|\W", cell) for cell in cells)
    stretches = SequenceMatcher(a=clean, b=corrupted).get_opcodes()
    cells[0].parts = [("".join(clean[i:j]), change != "equal") for change, i, j, _, _ in stretches]
    cells[1].parts = [("".join(corrupted[i:j]), change != "equal") for change, _, _, i, j in stretches]
    return list(cells)


def accuracy_columns(rows: Sequence[SubtaskRow | Group]) -> list[str]:
    return ["accuracy", *["answer beats wrong one"] * any(row.forced_accuracy is not None for row in rows)]


def accuracy_cells(rows: Sequence[SubtaskRow | Group], row: SubtaskRow | Group) -> list[str]:
    return [format_number(each, ".0%") for each in (row.accuracy, row.forced_accuracy)][: len(accuracy_columns(rows))]


def subtasks(stats: StabilityStatistics) -> Table:
    def mean_of_others(row: Sequence[float | None], subtask: int) -> str:
        others = [value for other, value in enumerate(row) if other != subtask and value is not None]
        return format_number(sum(others) / len(others) if others else None)

    matrices, by_alpha = {"to others": stats.similarity}, families_by_alpha(stats)
    caption = "Read a subtask's mean similarity to the others against its ceiling, which is its similarity to itself."
    if stats.shared:
        matrices["shared"] = stats.shared
        caption += " Shared is the likeness of their scores, from 0, as for any input, to 1."
    has_verdicts = stats.pairs.untested < stats.pairs.total
    figures = [
        [
            *(subtask.name, format_number(subtask.n, ","), *accuracy_cells(stats.subtasks, subtask)),
            format_number(subtask.ceiling),
            *(mean_of_others(matrix[i], i) for matrix in matrices.values()),
            format_number(stats.verdicts[i].count("different") if has_verdicts else None, "d"),
        ]
        for i, subtask in enumerate(stats.subtasks)
    ]

    def rows_at(alpha: float) -> list[list[str]]:
        numbers = {i: _numbered(n, family) for n, family in enumerate(by_alpha[alpha], 1) for i in family.members}
        return [[*row, numbers[i]] for i, row in enumerate(figures)]

    columns = ["subtask", "n", *accuracy_columns(stats.subtasks), "ceiling", *matrices, "differs from", "family"]
    control = alpha_slider(stats) if stats.sweep.links else None
    return Table("Subtasks", caption, columns, rows_at(stats.analysis.alpha), control, rows_at)


def families(stats: StabilityStatistics) -> Table:
    by_alpha, own_alpha, names = families_by_alpha(stats), stats.analysis.alpha, stats.names

    def rows_at(alpha: float) -> list[list[str]]:
        return [
            [
                _numbered(number, family),
                "; ".join(names[i] for i in family.members),
                f"{link.a} and {link.b}: {link.similarity:z.2f}" if (link := family.weakest_link) else MISSING,
                format_number(stats.families[number - 1].support if alpha == own_alpha else None, ".0%"),
            ]
            for number, family in enumerate(by_alpha[alpha], 1)
        ]

    caption = (
        f"A family is joined by a chain of pairs whose {family_measure(stats)} is α or more. Support is the share of "
        f"resamples that give the same family. It is measured only at α = {own_alpha:g}, which "
        "`edgewise analyze --alpha` changes."
    )
    columns, rows = ["family", "subtasks", "weakest link", "support"], rows_at(own_alpha) if stats.sweep.links else []
    return Table("Families", caption, columns, rows, alpha_slider(stats), rows_at)


def _numbered(number: int, family: ShownFamily) -> str:
    cell = ColouredNumber(number)
    cell.exact, cell.colour = {"": number}, family.colour
    return cell


def partitions(stats: StabilityStatistics) -> Table:
    rows = [
        [
            partition.by or "subtask",
            format_number(len(partition.cells), "d"),
            format_interval(partition.stability),
            format_number(partition.matched.stability if partition.matched else None),
            format_interval(partition.definition_4),
        ]
        for partition in stats.partitions
        if stats.stability.value is not None
    ]
    caption = "Pooled cells are less noisy, so compare partitions at matched n. Brackets hold 95% intervals."
    return Table("Stability by partition", caption, ["by", "cells", "stability", "at matched n", "Definition 4"], rows)
