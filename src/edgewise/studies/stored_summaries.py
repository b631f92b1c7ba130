"""Telling which kind of result a stored summary.json holds."""

from typing import Any

from edgewise.store.claims import AdditionReproduction, BooleanReproduction, ChainOfThoughtReproduction
from edgewise.store.discovery import DiscoverySummary
from edgewise.store.formation import DyckReproduction, SweepSummary, TrackSummary, TrainingSummary
from edgewise.store.summaries import (
    AnalysedCircuitSummary,
    CircuitSummary,
    ComparisonSummary,
    PatchSummary,
    StabilitySummary,
    Summary,
)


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
    return kinds[kind].model_validate(stored)
