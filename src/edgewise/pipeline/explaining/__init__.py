"""The stages of `explain`: the pair that a prompt makes, and its explanation."""
