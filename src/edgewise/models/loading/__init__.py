"""From a name, a folder or a module in memory to a loaded language model, and the digests that identify it."""
