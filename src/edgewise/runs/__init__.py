"""The run folder, and the processes that work on it."""
