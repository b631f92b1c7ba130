"""Models in folders on this machine, before any is loaded."""

import json
from pathlib import Path
from typing import Any

SHIPPED = "dyck-2"
"""The checkpoint that comes with the package: two layers of three heads, trained on Dyck-(2, 8)."""


def folder_of(name: str | Path) -> Path | None:
    """None, for a name on the hub."""
    if Path(name).exists():
        return Path(name)
    return Path(__file__).with_name(SHIPPED) if name == SHIPPED else None


def language_of(model: Any) -> dict[str, Any]:
    """What `train` trained a checkpoint on. Of any other model, nothing."""
    if not isinstance(model, str | Path):
        return getattr(getattr(model, "config", None), "language", None) or {}
    folder = folder_of(model)
    try:
        return (folder and json.loads((folder / "config.json").read_bytes()).get("language")) or {}
    except (OSError, ValueError):
        return {}  # loading the model says what is wrong with it
