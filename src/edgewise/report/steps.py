"""What the charts over training share."""

from typing import Any

from edgewise.report.style import number
from edgewise.stats.plain import Json

PANEL: dict[str, Any] = {"width": 180, "height": 120}
"""Three fit in a row."""

SCORES = {
    "bracket_match": "bracket-match",
    "bracket_match_predicting": "bracket-match, predicting",
    "type_match": "type-match",
    "type_match_predicting": "type-match, predicting",
    "previous_token": "previous token",
    "induction": "induction",
    "copying": "copying",
    "ablation_cost": "cost of ablation (nats)",
}


def step_axis(last: int) -> Json:
    """Logarithmic, but for the first steps, so that step 0 has a place."""
    ticks = [0, *(10**power for power in range(1, len(str(last))))]
    scale = {"type": "symlog", "constant": 10, "domain": [0, last], "nice": False}
    return number("step", "step", scale=scale, axis={"values": ticks if last >= 10 else [0, last], "format": ",d"})


def gap_axis(title: str | None = "gap (nats)") -> Json:
    return number(
        "gap",
        title,
        scale={"type": "log", "nice": False, "padding": 8},
        axis={"format": "~g", "tickCount": 4, "labelSeparation": 4},
    )
