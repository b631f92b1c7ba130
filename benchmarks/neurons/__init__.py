"""How well neurons are scored, and what that costs. docs/neurons.md has the figures."""
