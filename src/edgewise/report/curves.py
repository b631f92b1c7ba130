"""What curves over training have in common: the axis of steps, and small panels."""

import altair as alt

from edgewise.report.style import layered


def log_steps(last: int) -> alt.X:
    """Logarithmic, but linear over the first steps so that step 0 has a place."""
    ticks = [10**power for power in range(1, len(str(last)))] or [last]
    x = alt.X("step:Q").scale(type="symlog", constant=10, domain=[0, last])
    return x.axis(values=[0, *ticks], format=",d")


def y_of(field: str) -> alt.Y:
    """A panel's title says what its y axis shows."""
    return alt.Y(f"{field}:Q", title=None)


def panel(title: str, *layers: alt.Chart) -> alt.LayerChart:
    """Three of these fit in a row."""
    return layered(*layers, width=180, height=120, title=title)
