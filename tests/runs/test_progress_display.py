"""What a log gets in place of a bar."""

from contextlib import ExitStack
from functools import partial
from time import monotonic

import pytest
from rich import progress

from edgewise.progress import ProgressDisplay, showing_steps, steps

HOURS_LEFT = ["4 hours", "3 hours", "2 hours", "2 hours", "90 minutes", "60 minutes", "30 minutes"]


@pytest.mark.parametrize(
    ("seconds", "lines"),
    [
        (1, []),
        (4, ["50%, about 16 s left"]),
        (30, ["12%, about 4 minutes left", "38%, about 2 minutes left"]),
        (1800, [f"{eighths / 8:.0%}, about {left} left" for eighths, left in enumerate(HOURS_LEFT, 1)]),
    ],
)
def test_a_log_gets_few_lines_and_none_for_quick_work(monkeypatch, capsys, seconds, lines):
    now = 0
    monkeypatch.setattr(progress, "Progress", partial(progress.Progress, get_time=lambda: now))
    with ProgressDisplay(shown=True).bar("Scoring") as on_progress:
        for _ in range(8):
            now += seconds
            on_progress(1 / 8)
    assert capsys.readouterr().err.splitlines() == [f"Scoring: {line}" for line in lines]


def test_a_short_step_within_long_work_takes_none_of_its_lines(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "Progress", partial(progress.Progress, get_time=lambda: now))
    with showing_steps(True), ProgressDisplay(shown=True).bar("Training") as on_training:
        now += 20
        with ProgressDisplay(shown=True).bar("Comparing") as on_comparing:
            now += 1
            on_comparing(0.5)
        on_training(0.25)
    assert capsys.readouterr().err.splitlines() == ["Training: 25%, about 63 s left"]


def test_a_log_gets_the_first_update_of_each_kind_and_then_ever_fewer(monkeypatch, capsys):
    now = 1
    monkeypatch.setattr("rich.console.monotonic", lambda: now)
    with showing_steps(True):
        for number in range(100):
            ProgressDisplay(shown=True).update("stored" if number < 50 else "next", f"step {number}")
            now += 1
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "step 0" and "step 50" in lines and 2 < len(lines) <= 5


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
    lines = ["Third: 25%, about 6 s left"] if shown == (True,) else []
    assert capsys.readouterr().err.splitlines() == lines
