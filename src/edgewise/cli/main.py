"""The `edgewise` command. Each command's flags and its help are made from its model in options/commands.py."""

import atexit
import gc
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from importlib import metadata
from inspect import Parameter, Signature, cleandoc
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from edgewise.cli.commands import COMMANDS, Handler
from edgewise.errors import EdgewiseError
from edgewise.options.fields import Names, Numbers, Option, parse_numbers
from edgewise.options.groups import FIRST, OF_BUILT_INS
from edgewise.progress import saying_once
from edgewise.tasks.registry import BUILT_INS
from edgewise.text import visible

_PLACEHOLDERS: dict[Any, str] = {int: "N", float: "X", Numbers: "N,N", tuple[str, str]: "A B"}
_INDENT, _WIDEST = 22, 120
_ALLOCATIONS_PER_COLLECTION = 100_000  # with Python's 700, collecting takes a fifth of the time of PyTorch's import


def _parameter(option: Option, is_argument: bool) -> Parameter:
    """A flag has the first of its option's types. It defaults to None, so that the model sees only what was set."""
    kind = option.kinds[0]
    if kind in (Names, Numbers) or option.accepted in (Iterable[Any], Iterable[Any] | None):
        kind = list[str]
    elif kind is Any:
        kind = str
    is_required = is_argument or option.default is ...
    annotation: Any = Annotated[
        kind if is_required else kind | None, typer.Argument() if is_argument else typer.Option()
    ]
    default = Parameter.empty if is_required else None
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _add(app: typer.Typer, handler: Handler) -> None:
    flags = handler.flags()

    def run(**parsed: Any) -> None:
        given = {name: value for name, value in parsed.items() if value not in (None, [])}
        numbers = {name: parse_numbers(name, given[name]) for name in given if flags[name].annotation == Numbers}
        with saying_once():
            handler.run(**given | numbers)

    class WithOwnHelp(TyperCommand):
        words: list[str]

        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            self.words = list(args)  # `--help` acts before the task is parsed
            return super().parse_args(ctx, args)

        def format_help(self, ctx: Any, formatter: Any) -> None:
            task = next((word for word in self.words if word in BUILT_INS and "task" in flags), None)
            formatter.write("\n".join(_task_help(handler, task) if task else _help(handler)))

    parameters = [_parameter(option, name == handler.argument) for name, option in flags.items()]
    vars(run)["__signature__"] = Signature(parameters)
    summary = cleandoc(handler.run.__doc__ or "").partition("\n")[0]
    app.command(handler.kind.name, cls=WithOwnHelp, short_help=summary)(run)


def _help(handler: Handler) -> Iterator[str]:
    flags, name = handler.flags(), handler.kind.name
    argument = flags.pop(handler.argument)
    yield f"Usage: edgewise {name} {argument.name.upper()} [OPTIONS]"
    for paragraph in cleandoc(handler.run.__doc__ or "").split("\n\n"):
        yield from ("", *_wrapped(paragraph))
    about = _about(argument, has_default=False)
    if argument.name == "task":
        about = f"{about[:-1]}: {', '.join(BUILT_INS)}. For its own options: `edgewise {name} addition --help`."
    yield from ("", *_wrapped(f"{argument.name.upper()}: {about}"))

    shown = [
        each
        for each in sorted(flags.values(), key=lambda o: o.name != "model")
        if each.heading != OF_BUILT_INS or argument.name != "task"
    ]
    for heading in sorted(dict.fromkeys(each.heading for each in shown), key=lambda h: (h != FIRST, h == "Machines")):
        yield from _section(heading, [each for each in shown if each.heading == heading], handler)


def _task_help(handler: Handler, task: str) -> Iterator[str]:
    flags, name = handler.flags(), handler.kind.name
    own = [flags[each] for each in BUILT_INS[task][1] if each in flags]
    yield f"Usage: edgewise {name} {task} [OPTIONS]"
    yield from _section(f"Options of {task}", own, handler) if own else ("", f"{task} has no options of its own.")
    yield from ("", f"`edgewise {name} --help` lists the options that every task takes.")


def _section(heading: str, options: list[Option], handler: Handler) -> Iterator[str]:
    yield from ("", f"{heading}:")
    for option in options:
        has_default = handler.kind.has_defaults or option.name in handler.kind.own()
        usage = f"  {_usage(option)}"
        lines = _wrapped(_about(option, has_default), " " * _INDENT)
        yield from [usage + lines[0][len(usage) :], *lines[1:]] if len(usage) < _INDENT else [usage, *lines]


def _usage(option: Option) -> str:
    if option.kinds[0] is bool:
        return option.flag if option.default is False else option.flag.replace("--", "--[no-]")
    is_text = option.name in ("contrast", "answer") and option.kinds[0] is str
    word = "PATH" if option.is_path else "TEXT" if is_text else "NAME"
    return f"{option.flag} {_PLACEHOLDERS.get(option.kinds[0], word)}"


def _about(option: Option, has_default: bool) -> str:
    """Its help, with its choices and any default that the help does not tell."""
    default = option.default if has_default else None
    if option.choices:
        *others, last = (f"{each} (default)" if each == default else each for each in option.choices)
        what, _, more = str(option.help).removesuffix(".").partition(". ")
        return f"{what}: {', '.join(others)} or {last}." + (f" {more}." if more else "")
    if default is ... or not default:
        return str(option.help)
    return f"{str(option.help)[:-1]} (default {'on' if default is True else default})."


def _wrapped(text: str, indent: str = "") -> list[str]:
    width = min(max(shutil.get_terminal_size().columns, 60), _WIDEST)
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


app = typer.Typer(
    help="Does a network solve every version of a task with the same circuit? And how did it form?",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for each in COMMANDS:
    _add(app, each)


@app.callback(invoke_without_command=True)
def _before_a_command(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    if version:
        print(f"edgewise {metadata.version('edgewise')}")
        raise typer.Exit


def main() -> None:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)  # or Python would spend over a second on PyTorch's objects as it exits
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except EdgewiseError as error:
        print(f"edgewise: {visible(str(error))}", file=sys.stderr)
        sys.exit(2)
