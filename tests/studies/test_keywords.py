"""The keywords that editors and mypy are told of are the options that the functions take."""

import inspect
import subprocess
import sys

import pytest

import edgewise
from edgewise.options import commands as keywords


@pytest.mark.parametrize(
    ("name", "others"),
    [
        *((name, set()) for name in ("circuit", "stability", "patch", "analyze", "compare", "train")),
        ("evaluate", {"model", "tokenizer", "task"}),
        ("reproduce", {"data", "seeds", "training_steps"}),
    ],
)
def test_a_functions_keywords_are_the_fields_of_its_options(name, others):
    function = getattr(edgewise, name)
    code = inspect.unwrap(function).__code__
    written = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    from_fields = set(inspect.signature(function).parameters) - {*written, "options"}
    assert getattr(keywords, f"{name.title()}Keywords").__optional_keys__ == from_fields | others


def test_mypy_catches_a_wrong_option(tmp_path):
    calls = ['"ioi", method="fisher", n=8, alpha=0.5', '"ioi", metod="fisher"', '"ioi", n="8"']
    program = "import edgewise\n" + "".join(f"edgewise.stability({call})\n" for call in calls)
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if "error:" in line]
    assert [line.split(":")[1] for line in errors] == ["3", "4"]
    assert '"metod"' in errors[0] and '"n"' in errors[1]
