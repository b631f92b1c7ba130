"""Causal language models. tracing.py finds a model's sublayers, and transformer.py runs them over a cache."""
