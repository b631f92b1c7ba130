"""A model that its user keeps loaded, as the argument of a command. It stands for its name and how it was loaded."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from edgewise.errors import EdgewiseError

_DEFAULTS = {"tokenizer": None, "dtype": None, "bos": True, "chat": False}
"""The options of loading that decide results."""


class Loaded:
    """What the rest of edgewise knows of a `PatchableModel`. `load_scorer` gives its model in place of a new one."""

    _spec: Any
    """The `ModelSpec` that it was loaded by."""
    _held: Any
    """A `Held`."""


def origin_of(model: Any) -> Any:
    """The name, folder or module that a loaded model came from. Any other model is its own origin."""
    return model._held.origin if isinstance(model, Loaded) else model


def with_loading_options(keywords: Mapping[str, Any], declared: Collection[str]) -> dict[str, Any]:
    """A call's arguments, with what its loaded models were given for each option that the call leaves out."""
    given = {name: list(x) if name == "model" and isinstance(x, Iterator) else x for name, x in keywords.items()}
    models = list(named.values()) if isinstance(named := given.get("model"), Mapping) else named
    listed = models if isinstance(models, list | tuple) else [models]
    specs = [each._spec for each in (*listed, given.get("base")) if isinstance(each, Loaded)]
    settings = [{"tokenizer": spec.tokenizer, **dict(spec.scoring), **dict(spec.hardware)} for spec in specs]
    for name, default in _DEFAULTS.items():
        stated = [each[name] for each in settings if each[name] != default]
        if stated and name in declared and given.get(name) is None:
            if name in ("bos", "chat") and len(stated) < len(settings):
                raise EdgewiseError(f"The models were not all loaded with {name}={stated[0]}. Give `{name}=` for all.")
            given[name] = stated[0]
    return given
