from dataclasses import dataclass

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
    monkeypatch.setattr("edgewise.terminal._LOG_SECONDS", 0)  # so that quick work logs its progress too

    def run(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["edgewise", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run
