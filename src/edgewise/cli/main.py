"""The `edgewise` command."""

import atexit
import gc
import os
import sys

import typer

from edgewise.cli.commands import (
    analyze,
    circuit,
    compare,
    discover,
    evaluate,
    export,
    inspect,
    patch,
    prune,
    report,
    reproduce,
    stability,
    track,
    train,
)
from edgewise.errors import EdgewiseError
from edgewise.text import visible

app = typer.Typer(
    help="Does a network solve every version of a task with the same circuit? And how did it form?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    stability,
    circuit,
    discover,
    track,
    inspect,
    evaluate,
    prune,
    export,
    analyze,
    compare,
    train,
    patch,
    reproduce,
    report,
):
    app.command()(command)


def main() -> None:
    atexit.register(gc.freeze)  # or Python would spend over a second on PyTorch's objects as it exits
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except EdgewiseError as error:
        print(f"edgewise: {visible(str(error))}", file=sys.stderr)
        sys.exit(2)
