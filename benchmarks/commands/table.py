"""Every command, from the command line and from Python, beside its arithmetic, as the lines of a Markdown table."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands.arithmetic import Arithmetic
from benchmarks.commands.cases import Calls, Case
from benchmarks.commands.limits import in_python
from benchmarks.measuring import seconds

HEADER = ("command", "input", "command line, s", "Python, s", "arithmetic, s", "Python ÷ arithmetic")
_LEAST = 0.005


@dataclass(frozen=True)
class Line:
    """It has no limit: the table is there to show the next gap."""

    text: str
    passes = True

    def __str__(self) -> str:
        return self.text


def commands(only: Collection[str] = ()) -> list[Line]:
    """`only` has commands, or cases such as `circuit-small`."""
    arithmetic = Arithmetic()
    with TemporaryDirectory() as folder:
        calls = Calls(Path(folder))
        chosen = [case for case in calls.cases if not only or {case.command, case.name} & {*only}]
        rows = [HEADER, ("---",) * len(HEADER), *(_row(case, calls, arithmetic) for case in chosen)]
    rates = f"Products run at {arithmetic.flops / 1e9:.0f} GFLOP/s, and read {arithmetic.bandwidth / 1e9:.0f} GB/s."
    return [*(Line(f"| {' | '.join(row)} |") for row in rows), Line(""), Line(rates)]


def _row(case: Case, calls: Calls, arithmetic: Arithmetic) -> tuple[str, ...]:
    least = arithmetic.of(calls.function(case))  # this also does the imports that the timed call would
    warm, cold = seconds(calls.function(case)), seconds(partial(in_python, *calls.command_line(case)))
    is_counted = least >= _LEAST and case.command != "train"  # whose steps run in other threads
    compared = (f"{least:.2f}", f"{warm / least:.1f}") if is_counted else ("", "")
    return f"`{case.command}`" if case.size == "small" else "", case.about, f"{cold:.1f}", f"{warm:.2f}", *compared
