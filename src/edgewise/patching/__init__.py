"""Token pairs, metrics, accuracy, attribution, exact patching and circuit evaluation."""
