"""Statistics of edge scores: arrays in, typed results out, and no prose.

`summary.py` computes every figure of a study. `verdicts.py` decides from knockouts whether two circuits differ.
"""
