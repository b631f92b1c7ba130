"""How an option is declared and checked, and how a command is made of groups of options.

An option is a field made by `option`, which holds its default, its help and its range. A `Command` is a model of its
own options and of shared groups. Its flags, its function's signature, the stub for editors and the command line that
a summary stores are all read from `Command.declared()`.
"""

import inspect
import os
import re
import reprlib
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache, reduce, wraps
from operator import or_
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, ParamSpec, Self, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from edgewise.errors import EdgewiseError
from edgewise.options.loaded import with_loading_options
from edgewise.progress import showing_steps, without_library_bars
from edgewise.records import Record

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound="Command")

Names = tuple[str, ...]
Numbers = tuple[int, ...]

REPEATED_IN = "runs/repeat"

_IN_WORDS: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Path: "a path",
    Names: "a string or a list of strings",
    Numbers: "a whole number or a list of them",
}
_BOUNDS = {"ge": "{} or more", "gt": "above {}", "le": "at most {}", "lt": "below {}"}
_MOST_LISTED = 100_000


@dataclass(frozen=True)
class Option:
    """All that is declared of one option. The model fills in its `name` and `annotation`."""

    default: Any
    help: str | None
    """None for an argument that only Python can give."""
    bounds: Mapping[str, float]
    choices: Names = ()
    accepts: Any = None
    """What Python may give, if the model's validator takes more than the annotation says."""
    heading: str = ""
    """What `--help` lists it under, if not under its group's."""
    is_stored: bool = True
    """False if it only says where the work is done or saved, so that the stored command leaves it out."""
    name: str = ""
    annotation: Any = None

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def kinds(self) -> tuple[Any, ...]:
        """The types that its value may have. The first is its flag's."""
        return _kinds(self.annotation)

    @property
    def accepted(self) -> Any:
        wider: dict[Any, Any] = {Names: str | Iterable[str], Numbers: int | Iterable[int]}
        return self.accepts or reduce(or_, (wider.get(kind, kind) for kind in self.kinds))

    @property
    def is_path(self) -> bool:
        return Path in _kinds(self.accepted)

    def refusal(self, value: object) -> EdgewiseError:
        if self.choices:
            return EdgewiseError(f"Unknown {self.name} {value!r}. Choose from {', '.join(self.choices)}.")
        kinds = [Path] if self.is_path else [kind for kind in self.kinds if kind in _IN_WORDS]
        limits = " and ".join(_BOUNDS[bound].format(limit) for bound, limit in self.bounds.items())
        wanted = " or ".join(_IN_WORDS[kind] for kind in kinds) + (f", {limits}" if limits else "")
        return EdgewiseError(f"{self.name} must be {wanted}, not {reprlib.repr(value)}.")


def option(
    default: Any = ...,
    help: str | None = None,
    *,
    choices: Names = (),
    accepts: Any = None,
    heading: str = "",
    is_stored: bool = True,
    **bounds: Any,
) -> Any:
    """A field. `bounds` are pydantic's `ge`, `gt`, `le` and `lt`. A text must be one of any `choices`."""
    declared: Any = {"option": Option(default, help, bounds, choices, accepts, heading, is_stored)}
    return Field(default, description=help, json_schema_extra=declared, **bounds)


class Options(BaseModel):
    """A group of options. It is strict, so `chat="false"` is refused and not taken as true."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    heading: ClassVar[str] = "Options"

    def __init__(self, **given: Any) -> None:
        own = self.own()
        _require_known(given, type(self).model_fields)
        values = {name: _plain(value, own[name].kinds) if name in own else value for name, value in given.items()}
        try:
            super().__init__(**values)
        except ValidationError as error:
            fault = error.errors()[0]
            if isinstance(raised := fault.get("ctx", {}).get("error"), EdgewiseError):
                raise raised from None
            name = str(fault["loc"][0])
            raise own[name].refusal(given[name]) from None

    def model_post_init(self, context: Any) -> None:
        for name, declared in self.own().items():
            value = getattr(self, name)
            if declared.choices and isinstance(value, str) and value not in declared.choices:
                raise declared.refusal(value)
        for message, applies in self.refusals().items():
            if applies:
                raise EdgewiseError(message)

    def refusals(self) -> Mapping[str, bool]:
        """Error messages about several options together, each with whether it applies."""
        return {}

    @classmethod
    @cache
    def own(cls) -> dict[str, Option]:
        return {
            name: replace(declared, name=name, annotation=field.annotation, heading=declared.heading or cls.heading)
            for name, field in cls.model_fields.items()
            if (declared := _extra(field).get("option"))
        }

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """From those of the `values` that are its own, such as a stored run's arguments."""
        return cls(**{name: value for name, value in values.items() if name in cls.model_fields})

    def replace(self, **changes: Any) -> Self:
        return type(self)(**dict(self) | changes)


def group(*only: str, without: Collection[str] = (), of: type[Options] | None = None, swept: Names = ()) -> Any:
    """A command's field for a shared group, whose other options keep their defaults and are refused.

    The `swept` options take several values, so that field holds only what was given `of` the group.
    """
    declared: Any = {"only": only, "without": without, "of": of, "swept": swept}
    return Field(json_schema_extra=declared)


class Commands(Record):
    """The POSIX `shell` commands that repeat a result, or else the names of the `objects` that only Python can give."""

    shell: list[str] = Field(default_factory=list)
    objects: list[str] = Field(default_factory=list)

    def then(self, later: "Commands") -> "Commands":
        """With a command that finds the run in `REPEATED_IN`. If it was given before, only its last place counts."""
        if objects := list(dict.fromkeys([*self.objects, *later.objects])):
            return Commands(objects=objects)
        first, *others = self.shell
        kept = [each for each in others if each not in later.shell]
        return Commands(shell=[first if others else f"{first} --out {REPEATED_IN}", *kept, *later.shell])


class Command(Options):
    """All the arguments of one public function, and of the command of the same `name`."""

    name: ClassVar[str]
    positional: ClassVar[Names] = ()
    """What Python may give by position. On the command line, only the first is."""
    has_defaults: ClassVar[bool] = True
    """False if its groups' options default to those of a run or of a recipe."""
    given: dict[str, Any]
    """The arguments that the caller set, as plain Python values."""

    @classmethod
    def of(cls, **keywords: Any) -> Self:
        """From a call's arguments. Where two groups have an option of one name, both get its value."""
        declared = cls.declared()
        for kind, _, _ in cls._groups().values():
            if unfit := [name for name in keywords if name in kind.own() and name not in declared]:
                raise EdgewiseError(f"The option {unfit[0]} does not apply to `{cls.name}`. Leave it out.")
        _require_known(keywords, declared)
        keywords = with_loading_options(keywords, declared)
        given = {name: _plain(value, declared[name].kinds) for name, value in keywords.items()}
        values = {name: each.default for name, each in declared.items() if each.default is not ...} | given
        groups = {
            field: {n: given[n] for n in names if n in given} if swept else kind.among({n: values[n] for n in names})
            for field, (kind, names, swept) in cls._groups().items()
        }
        own = {name: value for name, value in given.items() if name in cls.own()}
        return cls(**own, **groups, given=given)

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        """Every option that it takes. The first declaration of a name gives its default and its help."""
        declared = dict(cls.own())
        for kind, names, swept in cls._groups().values():
            for name in names:
                each = kind.own()[name]
                declared.setdefault(name, replace(each, annotation=Numbers) if name in swept else each)
        return declared

    @classmethod
    def _groups(cls) -> dict[str, tuple[type[Options], list[str], Names]]:
        groups = {}
        for name, field in cls.model_fields.items():
            if "only" in (extra := _extra(field)):
                kind: Any = extra["of"] or field.annotation
                taken = [each for each in extra["only"] or kind.own() if each not in extra["without"]]
                groups[name] = kind, taken, extra["swept"]
        return groups

    @classmethod
    def signature(cls) -> inspect.Signature:
        """That of its function. A default of `...` is the run's own, or the recipe's."""
        declared, parameter, parameters = cls.declared(), inspect.Parameter, []
        for name in dict.fromkeys([*cls.positional, *declared]):
            each = declared[name]
            default = parameter.empty if each.default is ... else each.default
            parameters.append(
                parameter(
                    name,
                    parameter.POSITIONAL_OR_KEYWORD if name in cls.positional else parameter.KEYWORD_ONLY,
                    default=default if cls.has_defaults or name in cls.own() else ...,
                    annotation=each.accepted,
                )
            )
        return inspect.Signature(parameters)

    def as_command(self, **pinned: Any) -> Commands:
        """The shell command with the options that were given, and with `pinned` values beside or in place of them."""
        declared, held = self.declared(), [*(dict(getattr(self, field)) for field in self._groups()), dict(self)]
        names = [name for name in declared if name in self.given and declared[name].is_stored]
        values = {name: next(each[name] for each in held if name in each) for name in names} | pinned
        values = {name: value for name, value in values.items() if value is not None}
        if objects := [name for name, value in values.items() if not (declared[name].help and _is_text(value))]:
            return Commands(objects=objects)
        first = values.pop(self.positional[0], declared[self.positional[0]].default)
        words = [*(first if isinstance(first, list) else [first]), *as_flags(values)]
        return Commands(shell=[shlex.join(["edgewise", self.name, *map(str, words)])])


def command(kind: type[C]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Makes a public function, or a method, of one whose last argument is a `Command`."""

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        written = inspect.signature(function)
        *before, _ = written.parameters.values()
        taken = [*before, *kind.signature().parameters.values()]
        signature = written.replace(parameters=taken)

        @wraps(function)
        def call(*args: Any, **keywords: Any) -> R:
            # An unknown keyword is left to the model, which says what may have been meant.
            unknown = {name: keywords.pop(name) for name in list(keywords) if name not in signature.parameters}
            given = signature.bind(*args, **keywords).arguments
            *leading, options = *(given.pop(each.name) for each in before), kind.of(**given, **unknown)
            is_shown = options.given.get("progress", True)
            with showing_steps(is_shown), nullcontext() if is_shown else without_library_bars():
                return function(*leading, options)

        vars(call).update(__signature__=signature, options=kind)
        return call

    return decorate


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Checks the plain arguments of a public function that is no command. It checks its whole numbers itself."""
    signature = inspect.signature(function)

    @wraps(function)
    def check_and_call(*args: P.args, **keywords: P.kwargs) -> R:
        given = signature.bind(*args, **keywords)
        for name, value in given.arguments.items():
            kinds = _kinds(annotation := signature.parameters[name].annotation)
            if kinds[0] is not int and all(kind in _IN_WORDS or kind is NoneType for kind in kinds):
                given.arguments[name] = checked_value(name, value, annotation)
        return function(*given.args, **given.kwargs)

    return check_and_call


def checked_value(name: str, value: Any, annotation: Any, **bounds: float) -> Any:
    """`value`, checked as an option of this type would be."""
    try:
        return _adapter(annotation, **bounds).validate_python(_plain(value, _kinds(annotation)), strict=True)
    except ValidationError:
        raise Option(..., None, bounds, name=name, annotation=annotation).refusal(value) from None


def whole_number(name: str, value: object, least: int = 0) -> int:
    return checked_value(name, value, int, ge=least)


@cache
def _adapter(annotation: Any, **bounds: Any) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[annotation, Field(**bounds)])


def _plain(value: Any, kinds: tuple[Any, ...]) -> Any:
    """NumPy's scalars as Python's, any path as a Path, and one name or number, or any list of them, as a tuple.

    PyTorch's dtypes and devices become their names.
    """
    if str in kinds and (type(value).__module__, type(value).__name__) in (("torch", "dtype"), ("torch", "device")):
        return str(value).removeprefix("torch.")
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, os.PathLike) and Path in kinds:
        return Path(value)
    if kinds[0] in (Names, Numbers) and value is not None and not isinstance(value, Mapping):
        items = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
        return tuple(_plain(item, (Any,)) for item in items)
    return value


def _is_text(value: object) -> bool:
    """Whether a command line can give it."""
    return all(map(_is_text, value)) if isinstance(value, tuple | list) else isinstance(value, str | Path | int | float)


def _kinds(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _extra(field: Any) -> dict[str, Any]:
    return field.json_schema_extra or {}


def _require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = get_close_matches(name, sorted(known), 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(sorted(known))}."
            raise EdgewiseError(f"There is no option {name!r} here. {hint}")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(values: Mapping[str, Any]) -> Iterator[str]:
    """The words of a command line that set these options."""
    for name, value in values.items():
        if isinstance(value, bool):
            yield flag_of(name if value else f"no_{name}")
        elif isinstance(value, tuple | list) and value and isinstance(value[0], int):
            yield from (flag_of(name), format_numbers(list(value)))
        elif value is not None:
            for each in value if isinstance(value, tuple | list) else [value]:
                yield from (flag_of(name), str(each))


def parse_numbers(name: str, texts: Iterable[str]) -> list[int]:
    """The whole numbers that texts such as `3`, `2,4` and `0-4` list."""
    numbers: list[int] = []
    for part in ",".join(texts).split(","):
        found = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        if not found or not 0 <= int(found[2] or found[1]) - int(found[1]) < _MOST_LISTED:
            raise EdgewiseError(f"{flag_of(name)} takes whole numbers, as in 3 or 2,4 or 0-4, not {part!r}.")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return numbers


def format_numbers(numbers: list[int]) -> str:
    """As `parse_numbers` reads them: 2,4 or 9-15."""
    is_range = len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1))
    return f"{numbers[0]}-{numbers[-1]}" if is_range else ",".join(map(str, numbers))


@dataclass(frozen=True)
class NewIn:
    """Asks for a folder under `parent` that is named after the run, or from `prune`, for a file there."""

    parent: Path
