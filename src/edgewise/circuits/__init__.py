"""Graphs, soft and hard circuits, and their file formats. Knows no model."""
