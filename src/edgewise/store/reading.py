"""Reading summary.json as the record of its command, whichever release stored it."""

from typing import Any

from pydantic import ValidationError

from edgewise.errors import EdgewiseError
from edgewise.store.claims import AdditionReproduction, BooleanReproduction, ChainOfThoughtReproduction
from edgewise.store.discovery import DiscoverySummary
from edgewise.store.folder import SUMMARY, Folder
from edgewise.store.formation import DyckReproduction, SweepSummary, TrackSummary, TrainingSummary
from edgewise.store.legacy import upgrade_summary
from edgewise.store.summaries import (
    AnalysedCircuitSummary,
    CircuitSummary,
    ComparisonSummary,
    PatchSummary,
    StabilitySummary,
    Summary,
)


def read_summary(folder: Folder) -> Summary:
    try:
        return summary_from_json(folder.summary())
    except (ValidationError, KeyError, TypeError) as error:
        at = f" at {'.'.join(map(str, error.errors()[0]['loc']))!r}" if isinstance(error, ValidationError) else ""
        raise EdgewiseError(f"{folder.path / SUMMARY} is damaged{at}. Repeat the run's command.") from error


def summary_from_json(stored: dict[str, Any]) -> Summary:
    kinds: dict[str, type[Summary]] = {
        "circuit": AnalysedCircuitSummary if "analysis" in stored else CircuitSummary,
        "stability": StabilitySummary,
        "compare": ComparisonSummary,
        "discover": DiscoverySummary,
        "patch": PatchSummary,
        "track": TrackSummary,
        "train": SweepSummary if "models" in stored else TrainingSummary,
        "addition": AdditionReproduction,
        "boolean": BooleanReproduction,
        "chain-of-thought": ChainOfThoughtReproduction,
        "dyck": DyckReproduction,
    }
    kind = stored["arguments"]["recipe"] if stored["command"] == "reproduce" else stored["command"]
    return kinds[kind].model_validate(upgrade_summary(stored))
