"""What a log gets in place of a bar."""

from contextlib import ExitStack
from functools import partial
from time import monotonic

import pytest
from rich import progress

from edgewise.progress import ProgressDisplay, showing_steps, steps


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


@pytest.mark.parametrize("shown", [(), (True,), (False,), (False, True), (True, False)])
def test_slow_steps_reach_the_log_though_no_single_loop_is_long(monkeypatch, capsys, shown):
    now = monotonic() + 2
    monkeypatch.setattr(progress, "Progress", partial(progress.Progress, get_time=lambda: now))
    monkeypatch.setattr("edgewise.progress.monotonic", lambda: now)
    with ExitStack() as commands:
        for each in shown:
            commands.enter_context(showing_steps(each))
        for stage in "First", "Second", "Third":
            for _ in steps(range(4), stage):
                for _ in steps(range(2), "Inner"):
                    now += 1
    lines = ["Second: 25%, about 6 s left", "Third: 50%, about 4 s left"] if shown == (True,) else []
    assert capsys.readouterr().err.splitlines() == lines
