"""Checking a caller's arguments against their annotations, so that `chat="false"` is refused and not taken as true."""

import inspect
import reprlib
from collections.abc import Callable
from functools import wraps
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from edgewise.errors import EdgewiseError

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
