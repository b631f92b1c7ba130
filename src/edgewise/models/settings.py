"""A model's config as it is hashed, which is the same whatever defaults a later transformers adds or removes.

Stored runs hold digests of configs as transformers 5.27.1 wrote them, with its defaults. `config_defaults.json` has
that version's defaults for each class, and is never made again. A setting that a class has gained since counts only
if it is not at its default, and one that it has lost is put back.
"""

import json
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib.resources import files
from typing import Any

import transformers
from transformers import PreTrainedConfig

_RECORDED_VERSION = (5, 27)
_NOT_SETTINGS = (
    "transformers_version",
    "dtype",
    "use_cache",
    "architectures",
    "name_or_path",
    "_name_or_path",
    "quantization_config",
)


def hashed_settings(config: Any) -> dict[str, Any]:
    return _without_history(_as_recorded(config, config.to_diff_dict())) if isinstance(config, PreTrainedConfig) else {}


def _as_recorded(config: Any, written: dict[str, Any]) -> dict[str, Any]:
    # A class of the user's own changes with the library only in what it inherits.
    kind = next(each for each in type(config).__mro__ if each.__module__.startswith("transformers."))
    recorded, declared = _recorded(kind.__name__), declared_settings(kind)
    gained = (declared & written.keys()) - recorded["names"]
    defaults = _defaults(config, gained) if gained else {}
    settings = {key: value for key, value in written.items() if key not in defaults or defaults[key] != value}
    # Under an earlier version, stored digests lack what it did not have yet.
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= _RECORDED_VERSION:
        present = declared | vars(config).keys()
        settings = {key: value for key, value in recorded["defaults"].items() if key not in present} | settings
    for key, part in vars(config).items():
        if isinstance(part, PreTrainedConfig) and isinstance(settings.get(key), dict):
            settings[key] = _as_recorded(part, settings[key])
    return settings


def declared_settings(kind: Any) -> set[str]:
    """The class's fields, and the settings that it derives from them."""
    names = {field.name for field in fields(kind)}
    with suppress(Exception):  # some classes have no defaults, and refuse in their own ways
        names |= kind().to_dict().keys()
    return names


def _defaults(config: Any, names: set[str]) -> dict[str, Any]:
    """The values that these settings take if only the others are given. A default may follow from those."""
    others = {key: value for key, value in config.to_dict().items() if key not in names}
    with suppress(Exception):  # a config that cannot be built without them has no defaults for them
        return {key: value for key, value in type(config)(**others).to_dict().items() if key in names}
    return {}


def _recorded(class_name: str) -> dict[str, Any]:
    """The `defaults` that the class wrote, and the `names` of all its settings. A later class has only the base's."""
    table = _table()
    own, base = table.get(class_name, {}), table["PreTrainedConfig"]
    defaults = own.get("defaults", {})
    return {"defaults": defaults, "names": {*defaults, *own.get("others", ()), *base["others"], *base["defaults"]}}


@cache
def _table() -> dict[str, Any]:
    return json.loads((files("edgewise.models") / "config_defaults.json").read_bytes())


def _without_history(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(key): _without_history(value) for key, value in config.items() if key not in _NOT_SETTINGS}
