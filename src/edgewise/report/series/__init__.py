"""The charts and tables of models over training: those of `track`, of `train` and of a sweep."""
