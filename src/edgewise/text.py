"""Text for people: counts and lists as English, and users' text shortened, or escaped for what would act on it."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence


class Placed(str):
    section: str


def beside(section: str, *sentences: str) -> list[str]:
    """Findings or notices that do not lead a page. They stand by the figure of this name, or the table of this title.

    A summary notes the places of the sentences that it is given.
    """
    placed = list(map(Placed, sentences))
    for sentence in placed:
        sentence.section = section
    return list(placed)


FURTHER, NOTICES = "Further findings", "Notices"
"""The sections that have only sentences."""


def copied(notices: Iterable[str], placed: Mapping[str, str] | None) -> list[str]:
    """Another summary's notices. Those that were `placed` there do not lead here either."""
    return [beside(NOTICES, each)[0] if each in (placed or {}) else each for each in notices]


def visible(text: str) -> str:
    """Write control characters out, since a terminal would obey them, and XML cannot hold them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], text)


def common_start(a: str, b: str) -> int:
    """How many characters two texts start with alike."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def around_difference(a: str, b: str, most: int) -> tuple[str, str]:
    """At most `most` characters of two texts, around where they first differ. An ellipsis marks what is left out."""
    start = max(min(common_start(a, b) - most // 2, len(a) - most), 0)
    a, b = ("…" * (start > 0) + text[start : start + most] + "…" * (start + most < len(text)) for text in (a, b))
    return a, b


def to_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    return csv_lines([columns]) + csv_lines(rows)


def csv_lines(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)  # with the default line ending, a cell with a carriage return is quoted too
    writer.writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode()


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


MOST_NAMES = 3


def counted(count: int, one: str, many: str = "") -> str:
    """Such as "1 edge" or "1,200 edges". `many` is for a plural that does not just add an s."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def listed(names: Sequence[str]) -> str:
    """Such as "a; b; c and 2 more". Semicolons keep apart names that contain a comma or an "and"."""
    rest = len(names) - MOST_NAMES
    return "; ".join(names[:MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def and_list(names: Sequence[str]) -> str:
    """Such as "a, b and c". Semicolons keep apart names that contain a comma."""
    *others, last = names
    if others and any(", " in name for name in names):
        return f"{'; '.join(others)}; and {last}"
    return f"{', '.join(others)} and {last}" if others else last
