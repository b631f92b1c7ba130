"""Reading a user's file as text."""

from pathlib import Path

from edgewise.errors import EdgewiseError


def read_text(path: Path) -> str:
    """The file's text, less any byte-order mark, with every kind of line end as "\\n"."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise EdgewiseError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, CSV UTF-8).") from None
    except OSError as error:
        raise EdgewiseError(f"Cannot read {path}: {error.strerror}.") from None
