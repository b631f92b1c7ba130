"""Networks that take whole inputs: MLPs and CNNs by their channels, and transformer encoders by their heads."""
