"""A figure with its uncertainty, as summary.json stores it."""

from edgewise.records import Number, Record


class Interval(Record):
    """A figure with its 95% confidence interval."""

    value: Number = None
    low: Number = None
    high: Number = None


class Estimate(Interval):
    error: Number = None  # the standard error


LEVEL = 0.05
"""Every test is judged at this level, and every interval has the confidence 1 − LEVEL."""
