"""The metrics' names, and the size of a hard circuit. `--help` reads this module, so it imports nothing."""

DEFAULT_TOP = 200
DIVERGENCES = ("kl", "joint-kl")
METRICS = (*DIVERGENCES, "logit-diff", "prob-diff")
