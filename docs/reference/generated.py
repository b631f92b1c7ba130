"""The Sphinx extension that writes the reference from the code, where a page has `<!-- generated: PART -->`."""

import ast
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from itertools import chain
from typing import Any, get_args

from typer.testing import CliRunner

from edgewise.cli.commands import COMMANDS
from edgewise.cli.main import app
from edgewise.records import Record
from edgewise.store import evaluations, explanation, formation, summaries
from edgewise.tasks.registry import BUILT_INS

RULES = {
    "Files": "tasks.files.text_formats tasks.files.typed_formats tasks.files.objects tasks.files.roles "
    "tasks.files.cells tasks.files.wordings tasks.files.conversations tasks.files.published tasks.files.to_examples "
    "tasks.files.labelled",
    "Examples": "tasks.prompting tasks.pairing models.tokenizer engine.pairs engine.positions engine.responses "
    "pipeline.examples pipeline.pairs pipeline.held_out pipeline.redraw",
    "Scores": "methods.experiment methods.fisher methods.eap_ig methods.exact pipeline.exact methods.neurons "
    "methods.features circuits.compact",
    "Interventions": "stats.verdicts pipeline.knockouts stats.neurons methods.interventions methods.masks "
    "methods.activations methods.nodes methods.one_prompt.baseline methods.one_prompt.sites engine.edits",
    "Statistics": "stats.similarity stats.estimates stats.significance stats.families stats.top_edges "
    "stats.comparison stats.groups stats.series recipes.claims",
    "Models": "models.decoder.tracing models.decoder.stream models.decoder.heads models.decoder.neurons "
    "models.loading.pretrained models.loading.adapters models.quantised models.loading.digests "
    "models.classifiers.classifier models.classifiers.channels models.classifiers.encoder",
    "Training": "formation.languages formation.diagnostics formation.checkpoints studies.checkpoint_runs",
    "Runs": "store.store store.folder pipeline.pieces workers.dask",
}
"""The modules whose docstrings hold rules that a user may need, by subject."""

RECORDS = {
    "stability": [summaries.StabilitySummary],
    "circuit": [summaries.CircuitSummary],
    "explain": [explanation.ExplanationSummary],
    "discover": [summaries.DiscoverySummary],
    "track": [formation.TrackSummary],
    "compare": [summaries.ComparisonSummary],
    "patch": [summaries.PatchSummary],
    "train": [formation.TrainingSummary, formation.SweepSummary],
    "reproduce": [
        summaries.AdditionReproduction,
        summaries.BooleanReproduction,
        summaries.ChainOfThoughtReproduction,
        formation.DyckReproduction,
    ],
    "evaluate": [evaluations.Evaluation, evaluations.CircuitFaithfulness, evaluations.Curve],
    "prune": [evaluations.PruningDetails],
}
"""What each command stores, or prints as JSON."""


def commands() -> Iterator[str]:
    for handler in COMMANDS:
        yield f"## {handler.kind.name}"
        yield _help(handler.kind.name)


def tasks() -> Iterator[str]:
    for name, (build, _) in BUILT_INS.items():
        task = build()
        yield f"## {name}"
        yield _markdown(build.__doc__)
        yield f"Its metric is `{task.metric}`, and its subtasks are {', '.join(f'`{s.name}`' for s in task.subtasks)}."
        yield _help("stability", name)


def rules() -> Iterator[str]:
    for subject, names in RULES.items():
        yield f"## {subject}"
        for name in names.split():
            yield f"### `{name.replace('.', '/')}.py`"
            yield _markdown(import_module(f"edgewise.{name}").__doc__)


def summary() -> Iterator[str]:
    """Each command's summary, and then every record that those are made of."""
    yield "\n".join(f"- `{command}`: {', '.join(map(_link, records))}" for command, records in RECORDS.items())
    records = list(dict.fromkeys(chain(*RECORDS.values())))
    for record in records:  # the list grows as the records that these hold are found
        bases = [base for base in record.__bases__ if base.model_fields]
        held = {name: list(_records_in(field.annotation)) for name, field in record.model_fields.items()}
        records += dict.fromkeys(each for each in [*bases, *chain(*held.values())] if each not in records)

        yield f"({_label(record)})=\n## {record.__name__}"
        yield _markdown(vars(record).get("__doc__"))
        if bases:
            yield f"It has the keys of {' and '.join(map(_link, bases))}."
        yield "\n".join(
            f"- **`{name}`** ({_type(kind, held[name])}) {_markdown(about)}"
            for name, kind, about in _own_fields(record)
            if not record.model_fields[name].exclude
        )


def _records_in(annotation: Any) -> Iterator[type[Record]]:
    for argument in get_args(annotation):
        yield from _records_in(argument)
    if not get_args(annotation) and inspect.isclass(annotation) and issubclass(annotation, Record):
        yield annotation


def _own_fields(record: type[Record]) -> Iterator[tuple[str, str, str]]:
    """Each one's name, its type, and the docstring below it or else the comment beside it."""
    source = inspect.getsource(record)
    body = ast.parse(source).body[0].body
    for field, after in zip(body, [*body[1:], None], strict=True):
        if isinstance(field, ast.AnnAssign) and field.target.id in record.model_fields:
            comment = source.splitlines()[field.end_lineno - 1].partition("  # ")[2]
            about = after.value.value if isinstance(after, ast.Expr) else comment
            yield field.target.id, ast.unparse(field.annotation), " ".join(about.split())


def _type(annotation: str, records: list[type[Record]]) -> str:
    links = {record.__name__: _link(record) for record in records}
    plain = re.sub(r"^IfPresent\[(.*)\]$", r"\1, in some results", annotation)
    return re.sub(r"\w+", lambda found: links.get(found[0], found[0]), _markdown(plain))


def _label(record: type) -> str:
    return f"{record.__module__}.{record.__name__}".replace(".", "-").lower()


def _link(record: type) -> str:
    return f"[{record.__name__}](#{_label(record)})"


def _help(*words: str) -> str:
    shown = CliRunner().invoke(app, [*words, "--help"], env={"COLUMNS": "100"}, catch_exceptions=False)
    return f"```text\n{shown.output}```"


def _markdown(docstring: str | None) -> str:
    """A docstring is plain text with `code`. A paragraph that is indented or laid out in columns stays as it is."""

    def converted(paragraph: str) -> str:
        if re.search(r"^ {4}|\S {2,}\S", paragraph, re.MULTILINE):
            return f"```text\n{paragraph}\n```"
        return re.sub(r"(`.*?`)|([*_<\[|])", lambda found: found[1] or f"\\{found[2]}", paragraph)

    return "\n\n".join(map(converted, inspect.cleandoc(docstring or "").split("\n\n")))


PARTS = {part.__name__: part for part in (commands, tasks, rules, summary)}


def filled(page: str) -> str:
    return re.sub(r".*<!-- generated: (\w+) -->", lambda found: "\n\n".join(PARTS[found[1]]()), page)


def setup(sphinx: Any) -> None:
    def fill(_: Any, name: str, source: list[str]) -> None:
        source[0] = filled(source[0])

    def without_internals(_: Any, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
        """The package's docstring is for its developers, and a descriptor's is not about its attribute."""
        if what == "module" or (what == "attribute" and lines[:1] == [type(value).__doc__]):
            lines.clear()

    def with_dots(_: Any, what: str, name: str, value: Any, options: Any, signature: str | None, returned: str) -> Any:
        return signature and signature.replace("=Ellipsis", "=..."), returned

    sphinx.connect("source-read", fill)
    sphinx.connect("autodoc-process-signature", with_dots)
    sphinx.connect("autodoc-process-docstring", without_internals)
