"""What a command prints: a result's tables and findings, or a dry run."""

from typing import TYPE_CHECKING

from edgewise.options.commands import CircuitOptions
from edgewise.terminal import Terminal, duration, names_in, names_of

if TYPE_CHECKING:
    from edgewise.report.figures import Table
    from edgewise.store.examples import SubtaskExamples
    from edgewise.studies.results import Result


def show_result(result: "Result", *more_tables: "Table") -> None:
    from edgewise.report.contents import closing_tables

    summary, terminal = result._record, Terminal(names_in(result.summary))
    for table in *closing_tables(summary), *more_tables:
        terminal.say("")
        terminal.tabulate(table.columns, table.rows, spaced=summary.command == "reproduce")
    for sentence in *summary.shown_findings, *(summary.notices or ()):
        terminal.say(sentence, wrap=True)
    if result.path:
        terminal.say(f"\nReport: {result.path / 'report.html'}")


def show_preview(options: CircuitOptions) -> None:
    from edgewise.pipeline.plan import plan_study

    plan = plan_study(options)
    from edgewise.pipeline.preview import preview  # it imports PyTorch, so any mistake has been reported first

    found, terminal = preview(plan), Terminal(names_of(plan.task))
    for title, rows in found.pairs.items():
        terminal.say(title)
        terminal.tabulate(("positions", "", "tokens"), rows)
    terminal.tabulate(("subtask", "examples", "pairs", "blocks", "tokens"), map(_subtask_row, found.subtasks))

    later = {
        "the floor": plan.ordinary_text,
        "the knockouts": plan.knockouts,
        "--refine": plan.scoring.refine,
        "--positions": plan.positions,
        "--verify": plan.verify,
        "--transfer": plan.transfer,
    }
    not_counted = ", ".join(["loading", *(stage for stage in later if later[stage])]) + " or the report"
    time = f"about {duration(found.seconds)}" if found.seconds >= 1 else "under a second"
    n_edges, device = len(plan.scoring.edge_numbers(found.model.graph)), found.model.record.device
    parts = ", ".join(f"{_bytes(size)} for {what}" for what, size in found.memory.items())
    for line in [
        *found.notices,
        f"\nMethod: {plan.scoring.method}, under {plan.scoring.metric_name}.",
        f"Time: {time} to score {n_edges:,} edges on one device ({device}), not counting {not_counted}.",
        f"Memory: about {_bytes(sum(found.memory.values()))} beyond PyTorch's own: {parts}.",
        "This was a dry run, so nothing was written.",
    ]:
        terminal.say(line)


def _subtask_row(drawn: "SubtaskExamples") -> tuple[str, ...]:
    from edgewise.pipeline.preview import span

    lengths = [len(pair.clean) for pair in drawn.known_pairs()]
    pairs = f"{len(lengths):,}" if drawn.pairs else "?"  # pairs that are made of responses are not known yet
    tokens = span(min(lengths), max(lengths)) if lengths else ""
    return drawn.name, f"{len(drawn.to_score):,}", pairs, str(drawn.n_filled_blocks()), tokens


def _bytes(size: int) -> str:
    decimals = 1 if size < 10 * 2**20 else 0
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.{decimals}f} MiB"
