"""What a log gets in place of a bar."""

from functools import partial

import pytest
from rich import progress

from edgewise.progress import ProgressDisplay


@pytest.mark.parametrize(
    ("seconds", "lines"),
    [
        (1, []),
        (4, ["38%, about 20 s left", "75%, about 8 s left"]),
        (600, [f"{eighths / 8:.0%}, about {80 - 10 * eighths} minutes left" for eighths in range(1, 8)]),
    ],
)
def test_a_log_gets_a_line_at_each_tenth_but_none_for_quick_work(monkeypatch, capsys, seconds, lines):
    now = 0
    monkeypatch.setattr(progress, "Progress", partial(progress.Progress, get_time=lambda: now))
    with ProgressDisplay(shown=True).bar("Scoring") as on_progress:
        for _ in range(8):
            now += seconds
            on_progress(1 / 8)
    assert capsys.readouterr().err.splitlines() == [f"Scoring: {line}" for line in lines]
