import pytest

from edgewise.studies import stages
from tests.runs import rig


@pytest.fixture
def scored(monkeypatch):
    """Cuts work into small pieces, and lists each (subtask, example) that is scored, and each that is `asked`."""
    rig.in_small_pieces(monkeypatch)
    score = stages.score

    class Seen(list):
        asked: list

        def clear(self):
            self[:], self.asked = [], []

    def counting(drawn, *arguments):
        seen.extend((drawn.name, index) for index in drawn.indices)
        seen.asked.extend((drawn.name, index) for index in drawn.asked)
        return score(drawn, *arguments)

    seen = Seen()
    seen.clear()
    monkeypatch.setattr(stages, "score", counting)
    return seen
