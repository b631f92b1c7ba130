"""What a study gives back, and how it is saved and opened again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from pydantic import ValidationError

from edgewise.circuits.hard import HardCircuit
from edgewise.circuits.soft import SoftCircuit, helpfulness
from edgewise.errors import EdgewiseError
from edgewise.options.commands import DescribeOptions, ExampleScoresOptions
from edgewise.options.fields import REPEATED_IN, Command, Commands, checked, command
from edgewise.options.groups import AnalysisOptions
from edgewise.records import Matrix
from edgewise.report.figures import Figure, Table
from edgewise.stats.results import Differences, PairTest
from edgewise.stats.top_edges import differences
from edgewise.stats.verdicts import KNOCKOUT_COLUMNS, knockout_rows
from edgewise.store.explanation import ExplanationSummary
from edgewise.store.folder import SUMMARY, Folder, locked, write_file
from edgewise.store.formation import DyckReproduction, SweepSummary, TrackSummary, TrainingSummary
from edgewise.store.legacy import read_scores, upgrade_summary
from edgewise.store.scores import RunScores, position_table
from edgewise.store.summaries import (
    AdditionReproduction,
    AnalysedCircuitSummary,
    BooleanReproduction,
    ChainOfThoughtReproduction,
    CircuitSummary,
    ComparisonSummary,
    DiscoverySummary,
    ModelRecord,
    PatchSummary,
    RunSummary,
    StabilitySummary,
    Summary,
)
from edgewise.studies.describe import Description, describe
from edgewise.studies.example_scores import ExampleSource
from edgewise.text import visible

if TYPE_CHECKING:
    import pandas as pd

    from edgewise.report.page import Chart


S = TypeVar("S", bound=Summary)

_AS_RECORDED = {"task", "model", "method", "checkpoints", "base", "tokenizer", "data", "worked"}


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """What any study found. A notebook shows its report."""

    _record: Summary
    path: Path | None
    """The folder that it is saved in, if it is."""

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return self._record.to_json()

    @property
    def findings(self) -> list[str]:
        """What was found and what could not be told, in plain sentences."""
        return self._record.shown_findings

    @property
    def tables(self) -> "dict[str, pd.DataFrame]":
        """The report's tables, by title."""
        from edgewise.report.contents import sections

        return {table.title: table.frame() for table in sections(self._record) if isinstance(table, Table)}

    @property
    def charts(self) -> "dict[str, Chart]":
        """The report's charts, by the names of their files."""
        from edgewise.report.contents import sections
        from edgewise.report.page import Chart

        return {figure.name: Chart(figure) for figure in sections(self._record) if isinstance(figure, Figure)}

    def __repr__(self) -> str:
        return visible("\n".join([self._record.title, *self.findings]))

    def _repr_html_(self) -> str:
        from edgewise.report.page import framed

        return framed(_page(self._record))


@dataclass(frozen=True, eq=False, repr=False)
class Run(Result):
    """The scores of a task's subtasks on one model."""

    _record: RunSummary
    _scores: RunScores
    _python_objects: Mapping[str, Any] = field(default_factory=dict)
    """The caller's own task, model, tokenizer or metric, which a folder cannot hold."""

    @checked
    def circuit(self, subtask: str | None = None) -> SoftCircuit:
        """One subtask's soft circuit, or the whole task's, which is their weighted mean."""
        return self._scores.circuit(subtask)

    @checked
    def position_scores(self, subtask: str | None = None, *, edges: bool = False) -> "pd.DataFrame":
        """For a run with `positions=True`: a column for each position, and a row for each node, or for each edge."""
        folder = Folder.open(self.path) if self.path and not self._scores.positions else None
        return position_table(self._scores, self._record.positions, folder, subtask, edges)

    @checked
    def differences(self, a: str, b: str) -> "pd.DataFrame":
        """The edges, heads and layers in which two subtasks' circuits differ most, with standard errors."""
        gaps = self._differences(a, b)
        by_kind = {"edge": gaps.edges, "head": gaps.heads, "layer": gaps.layers}
        return frame([{"kind": kind, **gap.to_json()} for kind, listed in by_kind.items() for gap in listed])

    @property
    def subtasks(self) -> "pd.DataFrame":
        """A row for each subtask: n, accuracy, noise ceiling, family and more."""
        return frame([row.to_json() for row in self._record.subtasks]).set_index("name")

    @property
    def dissociation(self) -> "pd.DataFrame":
        """D for each two subtasks: 0 if no knockout tells them apart, and 1 if each needs edges of its own for all of
        its job. It is NaN for a pair that was not tested."""
        self._tests()
        return self._by_subtask(self._statistics().dissociation)

    @property
    def knockouts(self) -> "pd.DataFrame":
        """A row for each set of edges on each subtask that it was knocked out on, with random edges as a `control`.

        The set is that which `edges_of` seems to need and `against` does not.
        """

        return frame([row for test in self._tests() for row in knockout_rows(test)], columns=KNOCKOUT_COLUMNS)

    @property
    def neuron_overlap(self) -> "pd.DataFrame":
        """For a run with `neurons=True`, how far each two subtasks use the same MLPs and the same neurons."""
        from edgewise.report.neurons import pairs_table

        if not (self._record.neurons and self._record.neurons.pairs):
            raise EdgewiseError("This run compares no subtasks' neurons. Run `stability` with `--neurons`.")
        return pairs_table(self._record.neurons).frame()

    @checked
    def specific(self, a: str, b: str) -> HardCircuit:
        """The edges that subtask `a` seems to need and `b` does not. `knockouts` says what losing them does to each."""
        graph, scores = self._record.graph, helpfulness(self.circuit(a))
        self._scores.scored(b)
        for test in self._tests():
            if {*test.names} == {a, b}:
                edges = graph.edge_numbers(test.sides[test.names.index(a)].edges)
                return HardCircuit(graph, graph.mask_of(edges), scores)
        raise EdgewiseError(f"{a!r} was not tested against {b!r}. Run `stability` on a task of two such subtasks.")

    @property
    def similarity(self) -> "pd.DataFrame":
        """The paper's similarity K of each two subtasks' scores."""
        return self._by_subtask(self._statistics().similarity)

    @property
    def shared(self) -> "pd.DataFrame":
        """The likeness of each two subtasks' Fisher scores: 0 at the floor of any text, and 1 at the noise ceiling."""
        if self._scores.floor is None:
            raise EdgewiseError('Only a run with method="fisher" has the floor that `shared` is measured from.')
        return self._by_subtask(self._statistics().shared)

    @property
    def responses(self) -> "pd.DataFrame":
        """Each prompt that accuracy was measured on, with the model's response and its grade."""
        return frame([{"subtask": s.name, **r.to_json()} for s in self._scores.subtasks for r in s.record.responses])

    @command(DescribeOptions)
    def describe(self, options: DescribeOptions) -> Description:
        """What a `node` does on one `subtask`, or on the whole task: its exact effect, the tokens that it promotes and
        suppresses, where it acts, and for a head what it attends to.

        A run stores this for its largest nodes. For any other, or on `n` examples, the model is loaded. The other
        options are for that, and are those of `evaluate`.
        """
        return describe(self._record, self._scores, self._python_objects, options)

    @command(ExampleScoresOptions)
    def example_scores(self, options: ExampleScoresOptions) -> "pd.DataFrame":
        """A row for each scored example: its `subtask`, its number as `example`, `prompt`, `answer` and `correct`.

        Then comes a column for each node, with its score on that example, as in `node_scores`. With `edges`
        there is a column for each of those instead, and the model is loaded to score the examples again. The other
        options are for that, and are those of `evaluate`.
        """
        source = ExampleSource(self._record, self._scores, self.path, self._python_objects)
        return source.table(options)

    def _differences(self, a: str, b: str) -> Differences:
        (first,), (second,), record = self._scores.scored(a), self._scores.scored(b), self._record
        analysis = (
            AnalysisOptions(top=record.analysis.top) if isinstance(record, StabilitySummary) else AnalysisOptions()
        )
        return differences(first.scores, second.scores, record.graph, analysis)

    def _tests(self) -> list[PairTest]:
        if self._record.knockouts is None:
            raise EdgewiseError("This run has no knockouts. Run `stability`, and leave its knockouts on.")
        return self._record.knockouts

    def _statistics(self) -> StabilitySummary:
        if not isinstance(self._record, StabilitySummary):
            raise EdgewiseError("A circuit run compares no subtasks. `analyze(run)` does, with no model.")
        return self._record

    def _by_subtask(self, matrix: Matrix | None) -> "pd.DataFrame":
        names = self._statistics().names
        return frame(matrix, index=names, columns=names, dtype=float)


@checked
def load(path: str | Path) -> Result:
    """Open a saved result, with no model. That of `circuit` or `stability` is a `Run`."""
    folder = Folder.open(path)
    summary = read_summary(folder)
    if isinstance(summary, RunSummary):
        scores = read_scores(folder, summary)
        return Run(cast("RunSummary", scores.summary), folder.path, scores)
    return Result(summary, folder.path)


def as_run(run: Result | str | Path) -> Run:
    if not isinstance(run, Result | str | PathLike):
        raise EdgewiseError(f"Give a run of `circuit` or `stability`, or its folder, not {run!r}.")
    result = run if isinstance(run, Result) else load(run)
    if not isinstance(result, Run):
        raise EdgewiseError(
            f"{result.path or 'This'} is the result of `{result._record.command}`, which holds no scores "
            "of its own. Give a run of `circuit` or `stability`."
        )
    return result


def with_command(summary: S, call: Command, **pinned: Any) -> S:
    """Stores the command that `call` stands for, with what it left to the machine or to a default that may change.

    Paths are as the summary's arguments have them, since those are the ones that a page shortens.
    """
    arguments = dict(getattr(summary, "arguments", {}))
    for name in _AS_RECORDED & arguments.keys() & call.declared().keys():
        if arguments[name] and not isinstance(call.given.get(name), Mapping):  # a mapping also names its models
            pinned[name] = arguments[name]
    if isinstance(model := getattr(summary, "model", None), ModelRecord):
        is_pinned = model.source and model.revision
        source = f"{str(model.source).partition('@')[0]}@{model.revision}" if is_pinned else model.source
        pinned |= {"model": source or object(), **({"tokenizer": object()} if model.own_tokenizer else {})}
        # A run with an `exact_dtype` was given no dtype, and one that is given would hold for its exact patches too.
        if not model.exact_dtype and (model.device, model.dtype) != ("cpu", "float32"):
            pinned["dtype"] = model.dtype
    return summary.model_copy(update={"commands": call.as_command(**dict(sorted(pinned.items())))})


def with_later_command(summary: S, earlier: Commands | None, call: Command, **pinned: Any) -> S:
    """For what `analyze` or `evaluate` adds to a run. An earlier release stored no command for it to follow."""
    commands = earlier and earlier.then(call.as_command(run=REPEATED_IN, **pinned))
    return summary.model_copy(update={"commands": commands})


def publish(summary: Summary, folder: Folder | None) -> Path | None:
    """Write summary.json and report.html."""
    if folder is None:
        return None
    folder.finish(summary.to_json())
    write_file(folder.path / "report.html", _page(summary).encode())
    return folder.path


def report_again(path: str | Path, format: str | None = None) -> Result:
    """Write a stored result's page again. With a `format`, also write each chart and its data under figures/."""
    from edgewise.report.contents import sections
    from edgewise.report.page import require_format, write_figure

    if format is not None:
        require_format(format)
    with locked(path) as folder:
        summary = read_summary(folder)
        write_file(folder.path / "report.html", _page(summary).encode())
        for figure in sections(summary):
            if format and isinstance(figure, Figure):
                write_figure(figure, folder.path / "figures", format)
    return Result(summary, folder.path)


def _page(summary: Summary) -> str:
    # Scoring must work without the plotting libraries loaded.
    from edgewise.report.page import render

    return render(summary)


def frame(rows: Any, **layout: Any) -> "pd.DataFrame":
    import pandas as pd  # it is slow to import, and many programs ask for no table

    return pd.DataFrame(rows, **layout)


def read_summary(folder: Folder) -> Summary:
    try:
        return summary_from_json(folder.summary())
    except (ValidationError, KeyError, TypeError) as error:
        at = f" at {'.'.join(map(str, error.errors()[0]['loc']))!r}" if isinstance(error, ValidationError) else ""
        raise EdgewiseError(f"{folder.path / SUMMARY} is damaged{at}. Repeat the run's command.") from error


def summary_from_json(stored: dict[str, Any]) -> Summary:
    kinds: dict[str, type[Summary]] = {
        "circuit": AnalysedCircuitSummary if "analysis" in stored else CircuitSummary,
        "stability": StabilitySummary,
        "compare": ComparisonSummary,
        "discover": DiscoverySummary,
        "explain": ExplanationSummary,
        "patch": PatchSummary,
        "track": TrackSummary,
        "train": SweepSummary if "models" in stored else TrainingSummary,
        "addition": AdditionReproduction,
        "boolean": BooleanReproduction,
        "chain-of-thought": ChainOfThoughtReproduction,
        "dyck": DyckReproduction,
    }
    kind = stored["arguments"]["recipe"] if stored["command"] == "reproduce" else stored["command"]
    return kinds[kind].model_validate(upgrade_summary(stored))
