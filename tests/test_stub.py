"""Editors and mypy are told of the options that the functions take."""

import subprocess
import sys

from tests.stub import STUB, stub


def test_the_stub_is_current():
    assert STUB.read_text("utf-8") == stub(), "Run `python -m tests.stub`."


def test_mypy_catches_a_wrong_option(tmp_path):
    calls = ['"ioi", method="fisher", n=8, alpha=0.5', '"ioi", metod="fisher"', '"ioi", n="8"']
    program = "import edgewise\n" + "".join(f"edgewise.stability({call})\n" for call in calls)
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if "error:" in line]
    assert [line.split(":")[1] for line in errors] == ["3", "4"]
    assert '"metod"' in errors[0] and '"n"' in errors[1]
