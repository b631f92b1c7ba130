from dataclasses import dataclass
from itertools import count

import pytest

from edgewise.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def edgewise(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder. It must end with the status that is expected."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")
    # The clock of a progress bar runs fast, so that quick work logs its progress too.
    monkeypatch.setattr("rich.console.monotonic", count(step=10).__next__)

    def run(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["edgewise", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run
