"""Examples as a model takes them: pairs, responses and batches. Start with protocol.py."""
