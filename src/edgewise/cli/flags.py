"""Flags from the fields of settings classes, so that each default and its help are written once."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

Command = Callable[..., None]


def with_flags(*kinds: type, only: Collection[str] | None = None) -> Callable[[Command], Command]:
    """Gives a command's `**options` the flags of `kinds`. It receives only those that the user set."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        added: dict[str, inspect.Parameter] = {}
        for kind in kinds:
            for setting in fields(kind):
                if only is None or setting.name in only:
                    added.setdefault(setting.name, _parameter(setting, kind.__name__.removesuffix("Options")))

        def run(**given: Any) -> None:
            options = {name: given.pop(name) for name in added}
            command(
                **given,
                **{k: tuple(v) if isinstance(v, list) else v for k, v in options.items() if v not in (None, [])},
            )

        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = inspect.Signature([*own, *added.values()])  # type: ignore[attr-defined]
        return run

    return decorate


def _parameter(setting: Field[Any], panel: str) -> inspect.Parameter:
    kind: Any = get_args(setting.type)[0] if get_origin(setting.type) in (Union, UnionType) else setting.type
    kind = list[str] if get_origin(kind) is tuple else kind
    shown = False if setting.default in (None, ()) else str(setting.default).lower()
    option = typer.Option(help=setting.metadata["help"], show_default=shown, rich_help_panel=panel)
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )
