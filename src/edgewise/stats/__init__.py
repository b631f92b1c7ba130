"""Similarity, stability, families, tests and fits. Arrays in, numbers out."""
