"""Progress bars and notices, on standard error."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich import progress

from edgewise.progress import ProgressCallback
from edgewise.runs.terminal import Terminal

_LOG_SECONDS = 10


class ProgressDisplay(Terminal):
    def __init__(self, shown: bool, names: Iterable[str] = ()) -> None:
        super().__init__(names, stderr=True, quiet=not shown)

    @contextmanager
    def bar(self, description: str) -> Iterator[ProgressCallback]:
        """A bar that is full when the fractions that it was given add up to 1.

        A log gets a line at each tenth instead, unless its last line is only a few seconds old.
        """
        console = self._console
        is_live = not console.quiet and (console.is_terminal or console.is_jupyter)
        bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("left"),
            progress.TimeRemainingColumn(),
            console=console,
            disable=not is_live,
            speed_estimate_period=3600,
            redirect_stdout=False,
        )
        number = bars.add_task(description, total=1)
        bars.advance(number, 0)  # the first sample of speed
        task, logged_at = bars.tasks[0], 0.0

        def on_progress(fraction: float) -> None:
            nonlocal logged_at
            before, elapsed = int(task.completed * 10), task.elapsed or 0
            bars.advance(number, fraction)
            if not is_live and before < int(task.completed * 10) < 10 and elapsed >= logged_at + _LOG_SECONDS:
                logged_at, left = elapsed, elapsed * (1 / task.completed - 1)
                self.say(f"{description}: {task.completed:.0%}, about {duration(left)} left")

        if not is_live:
            yield on_progress
            return
        with bars:
            yield on_progress
            bars.update(number, completed=1)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
