"""Graphs, soft and hard circuits, and their file formats. Knows no model.

`import edgewise` reads this module, so it imports nothing slow.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    import pandas as pd


class Drawing(Protocol):
    """A chart like those of `result.charts`. A notebook shows it with its controls."""

    @property
    def data(self) -> "dict[str, pd.DataFrame]": ...

    def to_dict(self) -> dict[str, Any]: ...

    def save(self, path: str | Path) -> None: ...


class Drawable:
    """A circuit draws nothing itself. The package's own `__init__.py` says what does."""

    _drawn_by: ClassVar[Callable[[Any], Drawing]]

    def draw(self) -> Drawing:
        """The report's drawing of this circuit, to explore in a notebook or to `save` as a figure."""
        return Drawable._drawn_by(self)
