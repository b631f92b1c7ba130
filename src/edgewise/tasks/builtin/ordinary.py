"""Text that belongs to no task, which gives a Fisher study its floor. The text in ordinary.txt is model-written."""

import textwrap
from pathlib import Path
from random import Random

from edgewise.tasks.files.table import read_text

SHIPPED_TEXT = Path(__file__).with_name("ordinary.txt")
_READ_CHARACTERS = 200_000  # far more than the floor needs
_LINE_CHARACTERS = 160


def ordinary_lines(path: str | None = None) -> list[str]:
    """The distinct lines of a user's file, or of the shipped one, in a fixed random order. Long ones are wrapped."""
    text = read_text(Path(path) if path else SHIPPED_TEXT)[:_READ_CHARACTERS]
    lines = sorted({part for line in text.splitlines() for part in textwrap.wrap(line.strip(), _LINE_CHARACTERS)})
    return Random(0).sample(lines, len(lines))
