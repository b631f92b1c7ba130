"""The folder that a command writes to, the work that is kept in it, and the records of its results."""
