"""Bad input is refused before PyTorch is imported, which takes seconds."""

import json
import shutil
import subprocess
import sys

import pytest

from edgewise.tasks.files.table import MAX_CHARACTERS
from tests.runs.format_1 import FOLDER

COMMANDS = {
    "circuit long.csv": "characters",
    "stability long.csv": "characters",
    "patch long.csv": "characters",
    "circuit long.csv --dry-run": "characters",
    "reproduce chain-of-thought --data long.csv": "characters",
    "circuit missing.csv": "is not a file",
    "circuit headless.csv": "headless.csv",
    "stability pairs.csv --column answer=gold": "gold",
    "stability addition --method guess": "Unknown method",
    "stability addition --pool-by colour": "colour",
    "circuit ioi --method fisher --floor missing.txt": "missing.txt",
    "patch pairs.csv --subtask other": "no subtask 'other'",
    "reproduce addition --digits 2": "3 digits or more",
    "reproduce dyck --seeds 0": "seeds must be",
    "train dyck --heads 0": "heads must be",
    "evaluate stored --circuit missing.json": "missing.json",
    "evaluate stored --top 5 --subtask other": "no subtask 'other'",
    "evaluate stored --top 5 --metric accuracy": "Unknown metric",
    "analyze missing": "is not a run's folder",
}
CALLS = {
    "edgewise.circuit('long.csv')": "characters",
    "edgewise.stability([{'clean': 'a'}])": "no other prompt",
    "edgewise.stability('pairs.csv', stesp=3)": "Did you mean 'steps'",
    "edgewise.patch('pairs.csv', blocks=3)": "does not apply",
    "edgewise.reproduce('chain-of-thought', data='long.csv')": "characters",
    "edgewise.train('dyck', k=99)": "at most",
}
PROGRAM = """
import contextlib, io, json, sys
import edgewise
from edgewise.cli.main import main

found = {}
for case in sys.argv[1:]:
    sys.argv, said = ["edgewise", *case.split()], io.StringIO()
    try:
        with contextlib.redirect_stderr(said):
            eval(case) if case.startswith("edgewise.") else main()
    except (SystemExit, edgewise.EdgewiseError) as stop:
        found[case] = [getattr(stop, "code", 2), said.getvalue() + str(stop), "torch" in sys.modules]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """One process tries them all, so the first case that fails is the one that imported PyTorch."""
    folder = tmp_path_factory.mktemp("bad")
    (folder / "pairs.csv").write_text("clean,corrupted,answer\na,b, 1\n")
    (folder / "long.csv").write_text(f"clean,corrupted,answer\n{'a' * (MAX_CHARACTERS + 1)},b, 1\n")
    (folder / "headless.csv").write_text("a,b\nc,d\n")
    shutil.copytree(FOLDER / "circuit", folder / "stored")
    program = f"import os, sys; sys.path[:] = {sys.path!r}; os.chdir({str(folder)!r})\n{PROGRAM}"
    done = subprocess.run([sys.executable, "-c", program, *COMMANDS, *CALLS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("case", "cause"), (COMMANDS | CALLS).items())
def test_bad_input_is_refused_without_pytorch(outcomes, case, cause):
    status, said, has_torch = outcomes[case]
    assert (status, has_torch) == (2, False) and cause in said
