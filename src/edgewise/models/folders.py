"""Models in folders on this machine, before any is loaded."""

import json
from pathlib import Path
from typing import Any

SHIPPED = "dyck-2"
"""The checkpoint that comes with the package: two layers of three heads, trained on Dyck-(2, 8)."""


def folder_of(name: str | Path) -> Path | None:
    """None, for a name on the hub. A training run's folder stands for its last checkpoint."""
    if Path(name).exists():
        steps = [path.parent for path in Path(name).glob("checkpoints/step-*/config.json")]
        is_run = steps and (Path(name) / "run.json").is_file()
        return max(steps, key=lambda path: (len(path.name), path.name)) if is_run else Path(name)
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
