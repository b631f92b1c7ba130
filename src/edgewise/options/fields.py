"""Dataclasses whose fields are options. Each default, its help and its check are written once, in the field."""

import inspect
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import Field, field, fields
from difflib import get_close_matches
from functools import wraps
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, ParamSpec, TypeVar, Union, cast, get_args, get_origin

from edgewise.errors import EdgewiseError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_MOST_LISTED = 100_000


def option(
    default: Any,
    help: str,
    *,
    choices: tuple[str, ...] = (),
    or_function: bool = False,
    least: int | None = None,
    is_path: bool = False,
) -> Any:
    """A field that is one of `choices` (or a function, with `or_function`), or a whole number of at `least` that."""
    listed = f" One of: {', '.join(choices)}." if choices else ""
    metadata = {
        "help": help + listed,
        "choices": choices,
        "or_function": or_function,
        "least": least,
        "is_path": is_path,
    }
    return field(default=default, metadata=metadata)


class Options:
    """A base for dataclasses whose fields are made by `option`. It checks their values."""

    def __post_init__(self) -> None:
        for _, setting in option_fields(type(self)):
            name, value = setting.name, getattr(self, setting.name)
            choices, least = setting.metadata["choices"], setting.metadata["least"]
            if value is None and setting.default is None:
                continue
            is_listed = isinstance(value, str) and value in choices
            if choices and not is_listed and not (setting.metadata["or_function"] and callable(value)):
                raise EdgewiseError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")
            if least is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
            elif setting.type == tuple[str, ...]:
                object.__setattr__(self, name, _names(name, value))
            else:
                value = checked_value(name, value, Path | str if setting.metadata["is_path"] else setting.type)
                object.__setattr__(self, name, str(value) if isinstance(value, Path) else value)


def _names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(each, str) for each in names):
        raise EdgewiseError(f"{name} must be a string or a list of strings, not {value!r}.")
    return names


def whole_number(name: str, value: object, least: int = 0) -> int:
    """Refuses anything but an integer, which may be one of NumPy's."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise EdgewiseError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def parse_numbers(name: str, texts: Iterable[str]) -> list[int]:
    """The whole numbers that texts such as `3`, `2,4` and `0-4` list."""
    numbers: list[int] = []
    for part in ",".join(texts).split(","):
        found = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        if not found or not 0 <= int(found[2] or found[1]) - int(found[1]) < _MOST_LISTED:
            raise EdgewiseError(f"--{name.replace('_', '-')} takes whole numbers, as in 3 or 2,4 or 0-4, not {part!r}.")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return numbers


def format_numbers(numbers: list[int]) -> str | None:
    """As `parse_numbers` reads them: 2,4 or 9-15."""
    is_range = len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1))
    return f"{numbers[0]}-{numbers[-1]}" if is_range else ",".join(map(str, numbers)) or None


def option_fields(*kinds: type, only: Collection[str] | None = None) -> Iterator[tuple[type, Field[Any]]]:
    """The fields of these dataclasses, each with its class. A name that several classes have is given once."""
    seen = set()
    for kind in kinds:
        for setting in fields(kind):
            if setting.name not in seen and (only is None or setting.name in only):
                seen.add(setting.name)
                yield kind, setting


def options_from(kind: type[T], keywords: Mapping[str, Any]) -> T:
    """An object of the dataclass `kind`, from those `keywords` that are its fields."""
    return kind(
        **{setting.name: keywords[setting.name] for _, setting in option_fields(kind) if setting.name in keywords}
    )


def split_options(keywords: Mapping[str, Any], *kinds: type) -> list[Any]:
    """One object of each of the dataclasses `kinds`. A keyword that none of them has is refused."""
    known = sorted(setting.name for _, setting in option_fields(*kinds))
    for name in keywords:
        if name not in known:
            near = get_close_matches(name, known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(known)}."
            raise EdgewiseError(f"There is no option {name!r} here. {hint}")
    return [options_from(kind, keywords) for kind in kinds]


def documented_options(*kinds: type, only: Collection[str] | None = None, defaults: bool = True) -> Callable[[F], F]:
    """Checks a function's arguments, and lists in its signature the fields of `kinds` that it takes as `**options`.

    The list is for `help` and for notebooks. Editors and mypy read the TypedDicts in `studies/keywords.py` instead.
    Without `defaults`, each default is shown as `...`, for a function that takes its defaults from elsewhere.
    """

    def decorate(function: F) -> F:
        signature, function = inspect.signature(function), cast("F", checked(function))
        *named, options = signature.parameters.values()
        added = [
            inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default if defaults else ...)
            for _, f in option_fields(*kinds, only=only)
            if f.name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*named, *added, options])  # type: ignore[attr-defined]
        return function

    return decorate


P = ParamSpec("P")
R = TypeVar("R")

_WORDS = {bool: "True or False", int: "a whole number", float: "a number", str: "a string", Path: "a path"}


def checked_value(name: str, value: Any, annotation: Any) -> Any:
    """`value`, with NumPy's scalars as Python's. A collection, or an object such as a run, is left to its reader."""
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if kinds[0] not in _WORDS or any(map(get_origin, kinds)):
        return value
    plain = value.item() if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () else value
    if Path in kinds and isinstance(plain, PathLike):
        return Path(plain)
    if any(_is_of(kind, plain) for kind in kinds):
        return plain
    wanted = [_WORDS[kind] for kind in kinds if kind in _WORDS and not (kind is str and Path in kinds)]
    raise EdgewiseError(f"{name} must be {' or '.join(wanted)}, not {reprlib.repr(value)}.")


def _is_of(kind: type, value: object) -> bool:
    if kind in (int, float):
        return isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    return isinstance(value, kind)


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """For a public function. It checks its whole numbers itself, with their range, and its `**options` by classes."""
    signature = inspect.signature(function)

    @wraps(function)
    def check_and_call(*args: P.args, **keywords: P.kwargs) -> R:
        given = signature.bind(*args, **keywords)
        for name, value in given.arguments.items():
            if (annotation := signature.parameters[name].annotation) not in (int, int | None):
                given.arguments[name] = checked_value(name, value, annotation)
        return function(*given.args, **given.kwargs)

    return check_and_call
