"""The public interface, as lines of text. `python -m tests.interface` adds the new ones to interface.txt."""

import inspect
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path

from typer.main import get_command

import edgewise
from edgewise.cli.main import app

PROMISED = Path(__file__).with_name("interface.txt")
INTERNAL = {"Prompting.reasons", "Prompting.stop", "Subtask.size", "Task.blocks_for", "Task.candidates"}
OPERATORS = ("__sub__", "__and__", "__or__")


def interface() -> list[str]:
    return sorted({*_python(), *_commands()})


def _python() -> Iterator[str]:
    for name in edgewise.__all__:
        value = getattr(edgewise, name)
        yield name
        if inspect.isfunction(value) or value.__module__.startswith("edgewise.tasks"):  # users make those classes
            yield from _parameters(name, value)
        if is_dataclass(value):
            members = {field.name: None for field in fields(value)} | dict(inspect.getmembers(value))
            yield from (f"{name}.{each}" for each in OPERATORS if each in members)
            for member in (each for each in members if each[0] != "_" and f"{name}.{each}" not in INTERNAL):
                yield f"{name}.{member}"
                if inspect.isfunction(members[member]):
                    yield from _parameters(f"{name}.{member}", members[member])


def _parameters(name: str, function) -> Iterator[str]:
    parameters = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    for place, each in enumerate(parameters):
        position = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({each.replace(annotation=each.empty)}){position}"


def _commands() -> Iterator[str]:
    for name, command in get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"edgewise {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))


if __name__ == "__main__":
    promised = PROMISED.read_text().splitlines() if PROMISED.exists() else []
    PROMISED.write_text("".join(f"{line}\n" for line in sorted({*promised, *interface()})))
