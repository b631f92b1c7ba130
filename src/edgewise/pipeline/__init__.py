"""The stages that every command shares: examples, pairs, scores, knockouts and held-out examples."""
