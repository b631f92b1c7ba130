"""`--help` is short, starts with what a newcomer needs, and leaves no flag out."""

import re
from importlib.metadata import version

import pytest

from edgewise.cli.commands import COMMANDS
from edgewise.tasks.registry import BUILT_INS


def flags_in(text):
    return [flag.replace("[no-]", "") for flag in re.findall(r"^  (--\S+)", text, re.MULTILINE)]


def test_stabilitys_help_fits_on_two_screens(edgewise, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = edgewise("stability", "--help").out
    assert len(text.splitlines()) <= 85 and max(map(len, text.splitlines())) <= 80
    assert flags_in(text)[:2] == ["--model", "--out"] and "--digits" not in text
    assert "`edgewise stability addition --help`" in " ".join(text.split())


def test_the_version_is_that_of_the_package(edgewise):
    assert edgewise("--version").out == f"edgewise {version('edgewise')}\n"
    assert "--version" in edgewise("--help").out and "<bool>" not in edgewise("--help").out


def test_a_built_in_task_has_a_help_of_its_own(edgewise):
    assert flags_in(edgewise("stability", "addition", "--help").out)[:2] == ["--digits", "--partition"]
    assert "no options of its own" in edgewise("circuit", "greater-than", "--help").out


@pytest.mark.parametrize("handler", COMMANDS, ids=lambda handler: handler.kind.name)
def test_every_flag_is_in_some_help(edgewise, handler):
    tasks = [[task] for task in BUILT_INS if handler.argument == "task"]
    text = "".join(edgewise(handler.kind.name, *words, "--help").out for words in [[], *tasks])
    assert {*flags_in(text)} == {each.flag for name, each in handler.flags().items() if name != handler.argument}
    assert not re.search(r"<bool>|default: \(|None|Ellipsis", text)
