"""Progress: how work reports it, and how a terminal shows it, beside tables and sentences.

What is printed may hold users' text, so it gets no markup, no control character, and nothing that cannot be encoded.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate
from time import monotonic
from typing import TypeVar

from rich import box, progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from edgewise.text import visible

T = TypeVar("T")

ProgressCallback = Callable[[float], None]
"""Is called with the fraction of the work that has just been done. The fractions add up to 1."""


def ignore_progress(fraction: float) -> None:
    """The callback for work that nobody watches."""


def progress_share(on_progress: ProgressCallback, share: float) -> ProgressCallback:
    """The callback for a step that is `share` of the whole work."""
    return lambda fraction: on_progress(fraction * share)


@dataclass
class ProgressTally:
    """A progress callback that remembers how much it has passed on."""

    on_progress: ProgressCallback
    done: float = 0.0

    def __call__(self, fraction: float) -> None:
        self.done += fraction
        self.on_progress(fraction)


@contextmanager
def without_library_bars() -> Iterator[None]:
    """Hides the bars of transformers and of the hub. Their own switches would forget what the user had set."""
    from huggingface_hub.utils.tqdm import progress_bar_states
    from transformers.utils.logging import set_tqdm_hook

    states, hook = dict(progress_bar_states), set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    progress_bar_states.update(dict.fromkeys([*states, "_global"], False))
    try:
        yield
    finally:
        set_tqdm_hook(hook)
        progress_bar_states.clear()
        progress_bar_states.update(states)


LONGEST = 48
_LONGEST_WORD, _GAP = 24, 2
_NAMING = ("name", "subtask", "labels", "subtask_names")
"""The keys of a summary under which the user's names stand."""


_SAID = ContextVar[set[str] | None]("said", default=None)


@contextmanager
def saying_once() -> Iterator[None]:
    """The scope of a command, whose closing notices leave out what it said while it worked."""
    token = _SAID.set(set())
    try:
        yield
    finally:
        _SAID.reset(token)


def unsaid(sentences: Iterable[str]) -> list[str]:
    return [sentence for sentence in sentences if sentence not in (_SAID.get() or ())]


def _widths(columns: Sequence[Sequence[str]], room: int) -> list[int]:
    """Of the columns that fit. Each gets its longest word, and spare room goes to the cells before the headers."""
    least = [min(max(map(cell_len, " ".join(column).split()), default=1), _LONGEST_WORD) for column in columns]
    ends = [total - 1 for total in accumulate(width + _GAP for width in least)]
    widths = least[: max(sum(end <= room for end in ends), 2)]
    spare = room - ends[len(widths) - 1]
    for start in 1, 0:
        wanted = [max(map(cell_len, column[start:]), default=0) for column in columns]
        while spare > 0 and (short := [i for i, width in enumerate(widths) if width < wanted[i]]):
            widths[max(short, key=lambda i: wanted[i] / widths[i])] += 1
            spare -= 1
    return widths


class Terminal:
    def __init__(self, names: Iterable[str] = (), *, stderr: bool = False, quiet: bool = False) -> None:
        """`names` are the user's, to be shortened where they are long. Files keep them whole."""
        self._short = shortener(names)
        self._console = Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)

    def say(self, text: str, *, wrap: bool = False) -> None:
        if (said := _SAID.get()) is not None and not self._console.quiet:
            said.add(text)
        self._console.print(self._printable(text), soft_wrap=not wrap)

    def tabulate(self, columns: Sequence[str], rows: Iterable[Sequence[str]], *, spaced: bool = False) -> None:
        """No word or number is broken, unless it is very long. Columns with no room go in a second table."""
        header, *cells = lines = [list(map(self._printable, line)) for line in (columns, *rows)]
        count = len(widths := _widths(list(zip(*lines, strict=True)), self._console.width))
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, leading=spaced, padding=(0, 1, 0, 0))
        for title, width in zip(header, widths, strict=False):
            table.add_column(title, overflow="fold", width=width)
        for row in cells:
            table.add_row(*row[:count])
        self._console.print(table, "", sep="")
        if header[count:]:
            rest = [[line[0], *line[count:]] for line in lines]
            self.tabulate(rest[0], rest[1:], spaced=spaced)

    def _printable(self, text: str) -> str:
        encoding = self._console.encoding
        return visible(self._short(text)).encode(encoding, "backslashreplace").decode(encoding)


def shortener(names: Iterable[str]) -> Callable[[str], str]:
    """Shortens each long one of `names` wherever a text has it, bare or quoted. No two get the same short form."""
    short, taken = {}, Counter[str]()
    for name in sorted({name for name in names if len(name) > LONGEST}):
        for spelling in dict.fromkeys([name, repr(name)[1:-1]]):
            ends = f"{spelling[: LONGEST // 2]}...{spelling[-LONGEST // 3 :]}"
            taken[ends] += 1
            short[spelling] = ends if taken[ends] == 1 else f"{ends} #{taken[ends]}"
    if not short:
        return str
    longest_first = re.compile("|".join(map(re.escape, sorted(short, key=len, reverse=True))))
    return lambda text: longest_first.sub(lambda found: short[found[0]], text)


def names_in(value: object, is_name: bool = False) -> Iterator[str]:
    """In a summary of any kind. A model's name is a path that the user may need whole."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from () if key == "model" else names_in(each, is_name or key in _NAMING)
    elif isinstance(value, list):
        for each in value:
            yield from names_in(each, is_name)
    elif is_name and isinstance(value, str):
        yield value


_QUIET_SECONDS = 1
_FIRST_PAUSE, _LONGEST_PAUSE = 15, 1800  # between the lines of a log, in seconds
_LEAST_LEFT = 5  # seconds, or a log's few lines would go to short steps within a long one


@dataclass
class _Watch:
    """What a command has shown of its progress so far."""

    is_shown: bool
    quiet_since: float = field(default_factory=monotonic)
    logged_at: float | None = None
    pause: float = _FIRST_PAUSE
    is_in_steps: bool = False
    kinds_logged: set[str] = field(default_factory=set)

    def may_log(self, now: float) -> bool:
        """If so, the next line has to wait three times as long."""
        if is_due := now >= (self.logged_at or 0) + self.pause:
            self.logged_at, self.pause = now, min(3 * self.pause, _LONGEST_PAUSE)
        return is_due


_WATCH = ContextVar[_Watch | None]("watch", default=None)


@contextmanager
def showing_steps(shown: bool) -> Iterator[None]:
    """The scope of a command, within which slow `steps` get a bar. One within another goes by both."""
    token = _WATCH.set((_WATCH.get() or _Watch(True)) if shown else _Watch(False))
    try:
        yield
    finally:
        _WATCH.reset(token)


def steps(items: Collection[T], description: str) -> Iterator[T]:
    """The items of a loop that needs no model. It gets a passing bar once the command has been quiet for a second.

    Of loops within loops, only the outermost counts.
    """
    watch = _WATCH.get()
    if watch is None or not watch.is_shown or watch.is_in_steps:
        yield from items
        return
    with ExitStack() as stack:
        watch.is_in_steps, on_progress = True, None
        stack.callback(setattr, watch, "is_in_steps", False)
        for done, item in enumerate(items):
            if not on_progress and monotonic() >= watch.quiet_since + _QUIET_SECONDS:
                bar = stack.enter_context(ProgressDisplay(True).bar(description, passing=True))
                on_progress = progress_share(bar, 1 / (len(items) - done))
            yield item
            if on_progress:
                on_progress(1)


@contextmanager
def step(description: str) -> Iterator[None]:
    """The same for work that cannot say how far it has come."""
    for _ in steps([None], description):
        yield


class ProgressDisplay(Terminal):
    def __init__(self, shown: bool, names: Iterable[str] = ()) -> None:
        super().__init__(names, stderr=True, quiet=not shown)

    @property
    def _is_live(self) -> bool:
        return not self._console.quiet and (self._console.is_terminal or self._console.is_jupyter)

    def update(self, kind: str, text: str) -> None:
        """Say how far a command has come. A log gets the first line of each kind, and then as few as of a bar."""
        watch = _WATCH.get() or _Watch(False)
        watch.logged_at = watch.logged_at or self._console.get_time()
        if self._is_live or kind not in watch.kinds_logged or watch.may_log(self._console.get_time()):
            watch.kinds_logged.add(kind)
            self.say(text)

    @contextmanager
    def bar(self, description: str, passing: bool = False) -> Iterator[ProgressCallback]:
        """A bar that is full when the fractions that it was given add up to 1. A `passing` one then goes away.

        A log gets a line at some tenths instead, and waits three times as long after each line that a command writes.
        """
        console, is_live = self._console, self._is_live
        bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("left"),
            progress.TimeRemainingColumn(),
            console=console,
            disable=not is_live,
            transient=passing,
            speed_estimate_period=3600,
            redirect_stdout=False,
        )
        number = bars.add_task(description, total=1)
        bars.advance(number, 0)  # the first sample of speed
        task, watch = bars.tasks[0], _WATCH.get() or _Watch(False)
        if watch.logged_at is None:
            watch.logged_at = task.start_time

        def on_progress(fraction: float) -> None:
            before, now = int(task.completed * 10), bars.get_time()
            bars.advance(number, fraction)
            if not passing:
                watch.quiet_since = monotonic()
            if is_live or not before < int(task.completed * 10) < 10:
                return
            if (left := (task.elapsed or 0) * (1 / task.completed - 1)) >= _LEAST_LEFT and watch.may_log(now):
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
