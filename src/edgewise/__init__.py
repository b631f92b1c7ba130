"""edgewise: circuit stability of transformers."""
