"""Flags from the fields of the options classes, so that each default and its help are written once."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import Field
from functools import wraps
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from edgewise.options.fields import option_fields

Command = Callable[..., None]


def with_flags(
    *kinds: type, only: Collection[str] | None = None, swept: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Gives a command's `**options` a flag for each field of `kinds`. It receives only those that the user set."""
    flags = {
        setting.name: _flag(kind, setting, setting.name in swept) for kind, setting in option_fields(*kinds, only=only)
    }

    def decorate(command: Command) -> Command:
        @wraps(command, assigned=("__name__", "__doc__"))
        def run(**given: Any) -> None:
            command(**{name: value for name, value in given.items() if name not in flags or value not in (None, [])})

        *named, _ = inspect.signature(command).parameters.values()
        run.__signature__ = inspect.Signature([*named, *flags.values()])  # type: ignore[attr-defined]
        return run

    return decorate


def _flag(kind: type, setting: Field[Any], is_swept: bool) -> inspect.Parameter:
    """A field that takes several types gets a flag of the first, and a tuple or a sweep one that can be repeated."""
    first: Any = get_args(setting.type)[0] if get_origin(setting.type) in (Union, UnionType) else setting.type
    value = list[str] if is_swept or get_origin(first) is tuple else first
    default = False if setting.default in (None, ()) else str(setting.default).lower()
    panel = "Sweeps" if is_swept else kind.__name__.removesuffix("Options")
    option = typer.Option(help=setting.metadata["help"], show_default=default, rich_help_panel=panel)
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[value | None, option]
    )
