"""Graphs, soft and hard circuits, and their file formats. Knows no model.

`--help` reads the names below, so this module imports nothing slow.
"""

DEFAULT_TOP = 200
DIVERGENCES = ("kl", "joint-kl")
METRICS = (*DIVERGENCES, "logit-diff", "prob-diff")
